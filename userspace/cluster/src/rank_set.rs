//! Notes which ranks ran on this node, to tell which ran elsewhere.

use std::collections::{BTreeMap, BTreeSet};

use weft_proto::schema;

/// The programs by which launchers start ranks on other nodes.
const AGENTS: [&str; 6] = ["srun", "ssh", "rsh", "blaunch", "qrsh", "pbs_tmrsh"];

/// The ranks of a launched job that a recording did not see.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Missed {
    /// Which they are. Empty if it saw no rank at all, and so does not know how many there were.
    pub ranks: Vec<u32>,
    /// The job's size, or 0.
    pub size: u32,
    /// The program of a rank that it did see.
    pub program: Option<String>,
}

#[derive(Default)]
struct World {
    size: u32,
    seen: BTreeSet<u32>,
    /// Known once a process has used MPI.
    program: Option<String>,
}

/// The ranks that a recording has seen, of each MPI job.
#[derive(Default)]
pub struct RankSet {
    worlds: BTreeMap<String, World>,
    saw_agent: bool,
}

impl RankSet {
    /// Notes a process that has ended. `place` is its rank in the MPI job `job`, and that job's size.
    pub fn note(&mut self, process: &schema::Process, job: &str, place: Option<(u32, u32)>) {
        self.saw_agent |= AGENTS.contains(&process.name.as_str());
        // Any process has a job of its own, and only a few of those are worth remembering.
        let Some((rank, size)) = place else { return };
        let is_placed =
            ["OMPI_COMM_WORLD_RANK", "PMI_RANK"].iter().any(|it| process.variables.contains_key(*it));
        if is_placed || process.rank.is_some() {
            let world = self.worlds.entry(job.into()).or_default();
            world.size = size;
            world.seen.insert(rank);
            if world.program.is_none() && process.rank.is_some() {
                world.program = process.command.first().cloned();
            }
        }
    }

    /// The first job that has ranks elsewhere.
    pub fn missed(&self) -> Option<Missed> {
        let missed = |world: &World| {
            let ranks: Vec<_> = (0..world.size).filter(|rank| !world.seen.contains(rank)).collect();
            (!ranks.is_empty()).then(|| Missed { ranks, size: world.size, program: world.program.clone() })
        };
        let saw_none = self.saw_agent && self.worlds.is_empty();
        self.worlds.values().find_map(missed).or(saw_none.then(Missed::default))
    }
}
