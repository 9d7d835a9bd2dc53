//! Numbers the archive's locations, regions and communicators, and writes their definitions.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use weft_proto::schema::{Function, RankRun};
use weft_proto::*;

use super::library::{Globals, UNDEFINED};
use super::mpi;
use super::survey::Survey;
use crate::{Error, labels};

/// `OTF2_Paradigm`.
pub(super) mod paradigm {
    pub const USER: u8 = 1;
    pub const OPENMP: u8 = 3;
    pub const MPI: u8 = 4;
    pub const CUDA: u8 = 5;
    pub const OPENCL: u8 = 19;
    pub const HIP: u8 = 23;
}

/// `OTF2_RegionRole`.
pub(super) mod role {
    pub const FUNCTION: u8 = 1;
    pub const WRAPPER: u8 = 2;
    pub const PARALLEL: u8 = 5;
    pub const BARRIER: u8 = 15;
    pub const TASK: u8 = 20;
    pub const TASK_CREATE: u8 = 21;
    pub const TASK_WAIT: u8 = 22;
    pub const ONE_TO_ALL: u8 = 23;
    pub const ALL_TO_ONE: u8 = 24;
    pub const ALL_TO_ALL: u8 = 25;
    pub const OTHER_COLLECTIVE: u8 = 26;
    pub const FILE_IO: u8 = 27;
    pub const POINT_TO_POINT: u8 = 28;
    pub const RMA: u8 = 29;
    pub const DATA_TRANSFER: u8 = 30;
    pub const ARTIFICIAL: u8 = 31;
}

/// `OTF2_GroupType`: the locations that a paradigm's ranks stand for, and a list of those ranks.
const ALL_LOCATIONS: u8 = 4;
const SOME_RANKS: u8 = 5;
/// A definition must fit in a chunk.
const MAX_TEXT: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Region {
    Call(FunctionId),
    Polls(FunctionId),
    Work(FrameId),
    Task(FrameId),
    /// With the API that enqueued it.
    Command(CommandKind, NameId, Api),
}

#[derive(Clone, Copy)]
pub(super) enum Location {
    Thread(ThreadId),
    Queue(QueueId),
}

/// A communicator, less the members that are not in the archive.
pub(super) struct Comm {
    pub id: u32,
    name: String,
    /// Places in the list of every rank. The second is an inter-communicator's other group.
    groups: [Vec<u64>; 2],
    /// Each world rank's rank in its group.
    pub ranks: FxHashMap<u32, u32>,
    /// Whether its members are known. If not, it has them all.
    pub exact: bool,
}

pub(super) struct Catalogue<'a> {
    pub definitions: &'a Definitions,
    pub span: (Nanos, Nanos),
    /// Each with its number of events.
    pub locations: Vec<(Location, u64)>,
    pub places: FxHashMap<ThreadId, usize>,
    /// Each process's job, which is named by its first process.
    jobs: FxHashMap<ProcessId, ProcessId>,
    /// Each job's ranks: their place in the list of every rank, and their location.
    ranks: BTreeMap<(ProcessId, u32), (u64, u64)>,
    regions: FxHashMap<Region, u32>,
    /// Teams are communicators too, and take the first ids.
    teams: Vec<Vec<ThreadId>>,
    comms: FxHashMap<(ProcessId, CommId), Comm>,
}

impl<'a> Catalogue<'a> {
    pub fn new(trace: &'a Trace, survey: &Survey) -> Self {
        let (definitions, teams) = (trace.definitions(), survey.teams.clone());
        let (locations, places, jobs, ranks, regions, comms) = Default::default();
        let mut this =
            Self { definitions, span: trace.span(), locations, places, jobs, ranks, regions, teams, comms };
        let mut first_of_job = FxHashMap::default();
        for (id, threads) in &survey.processes {
            let process = &definitions.processes[*id];
            if let Some(rank) = process.rank {
                let job = *first_of_job.entry(&process.job).or_insert(*id);
                let place = this.ranks.len() as u64;
                this.jobs.insert(*id, job);
                this.ranks.entry((job, rank)).or_insert((place, this.locations.len() as u64));
            }
            for &thread in threads {
                this.places.insert(thread, this.locations.len());
                this.locations.push((Location::Thread(thread), 0));
            }
        }
        this
    }

    pub fn region(&mut self, region: Region) -> u32 {
        let next = self.regions.len() as u32;
        *self.regions.entry(region).or_insert(next)
    }

    /// `comm`, unless `process` is no rank.
    pub fn comm(&mut self, process: ProcessId, comm: CommId) -> Option<&Comm> {
        let (job, id) = (*self.jobs.get(&process)?, (self.teams.len() + self.comms.len()) as u32);
        Some(self.comms.entry((job, comm)).or_insert_with(|| {
            let known = &self.definitions.communicators[comm];
            let everyone = self.ranks.range((job, 0)..=(job, u32::MAX)).map(|(&(_, rank), _)| rank);
            let exact = !known.members.is_empty();
            let first: Vec<_> =
                if exact { RankRun::unpack(&known.members).collect() } else { everyone.collect() };
            let (mut groups, mut ranks) = ([Vec::new(), Vec::new()], FxHashMap::default());
            for (group, members) in groups.iter_mut().zip([first, RankRun::unpack(&known.remote).collect()]) {
                for rank in members {
                    if let Some(&(place, _)) =
                        self.ranks.get(&(job, rank)).filter(|_| !ranks.contains_key(&rank))
                    {
                        ranks.insert(rank, group.len() as u32);
                        group.push(place);
                    }
                }
            }
            Comm { id, name: labels::communicator(self.definitions, comm), groups, ranks, exact }
        }))
    }

    pub fn write(&self, globals: &mut Globals) -> Result<(), Error> {
        let (from, to) = self.span;
        let wall = self.definitions.wall_clocks.first().map_or(u64::MAX, |clock| {
            let then = self.definitions.shift(clock.host_id()).apply(clock.monotonic_ns);
            clock.realtime_ns.wrapping_add(from).wrapping_sub(then)
        });
        globals.WriteClockProperties(1_000_000_000, from, to.saturating_sub(from), wall)?;
        let out = &mut Definer { globals, strings: FxHashMap::default(), groups: 0 };
        self.write_locations(out)?;
        self.write_regions(out)?;
        self.write_comms(out)
    }

    fn write_locations(&self, out: &mut Definer) -> Result<(), Error> {
        let definitions = self.definitions;
        let [machine, node] = [out.string("machine")?, out.string("node")?];
        out.globals.WriteSystemTreeNode(0, machine, machine, UNDEFINED)?;
        for (id, host) in definitions.hosts.iter() {
            let name = out.string(&host.name)?;
            out.globals.WriteSystemTreeNode(id.0, name, node, 0)?;
        }
        // Both a group's and a location's type: 1 for the host's, and 2 for a device's.
        let mut groups = FxHashMap::default();
        for (id, &(location, events)) in self.locations.iter().enumerate() {
            let (kind, process, name) = match location {
                Location::Thread(id) => {
                    (1, definitions.process_of(id), format!("thread {}", definitions.threads[id].tid))
                }
                Location::Queue(id) => {
                    (2, definitions.queues[id].process_id(), labels::queue(definitions, id))
                }
            };
            if !groups.contains_key(&(kind, process)) {
                let (suffix, creator) = match kind {
                    1 => ("", UNDEFINED),
                    _ => (" devices", groups.get(&(1, process)).copied().unwrap_or(UNDEFINED)),
                };
                let name = out.string(&(labels::process(definitions, process) + suffix))?;
                out.globals.WriteLocationGroup(
                    groups.len() as u32,
                    name,
                    kind,
                    definitions.processes[process].host,
                    creator,
                )?;
                groups.insert((kind, process), groups.len() as u32);
            }
            let name = out.string(&name)?;
            out.globals.WriteLocation(id as u64, name, kind, events, groups[&(kind, process)])?;
        }
        Ok(())
    }

    fn write_regions(&self, out: &mut Definer) -> Result<(), Error> {
        let definitions = self.definitions;
        for (id, region) in self.regions.iter().map(|(region, id)| (*id, *region)).collect::<BTreeMap<_, _>>()
        {
            let (name, role, paradigm, frame) = match region {
                Region::Call(id) => {
                    let function = &definitions.functions[id];
                    (function.name.clone(), role_of(function), paradigm_of(function.api()), FrameId::NONE)
                }
                Region::Polls(id) => {
                    let function = &definitions.functions[id];
                    (labels::polls(function), role::ARTIFICIAL, paradigm_of(function.api()), FrameId::NONE)
                }
                Region::Work(body) => (definitions.frame_name(body), role::PARALLEL, paradigm::OPENMP, body),
                Region::Task(body) => (definitions.frame_name(body), role::TASK, paradigm::OPENMP, body),
                Region::Command(kind, name, api) => {
                    let role = if kind == CommandKind::Kernel { role::FUNCTION } else { role::DATA_TRANSFER };
                    (labels::command(definitions, kind, name).into(), role, paradigm_of(api), FrameId::NONE)
                }
            };
            let source = definitions.frames[frame].locations.first().cloned().unwrap_or_default();
            // Scalasca knows an MPI call by this.
            let file = if paradigm == paradigm::MPI { "MPI" } else { &source.file };
            let [name, about, file] = [out.string(&name)?, out.string("")?, out.string(file)?];
            out.globals.WriteRegion(
                id,
                name,
                name,
                about,
                role,
                paradigm,
                0,
                file,
                source.line,
                source.line,
            )?;
        }
        Ok(())
    }

    fn write_comms(&self, out: &mut Definer) -> Result<(), Error> {
        if !self.ranks.is_empty() {
            let locations: Vec<_> = self.ranks.values().map(|&(_, location)| location).collect();
            out.group(ALL_LOCATIONS, paradigm::MPI, &locations)?;
        }
        if !self.teams.is_empty() {
            out.group(ALL_LOCATIONS, paradigm::OPENMP, &(0..self.places.len() as u64).collect::<Vec<_>>())?;
        }
        for (id, team) in self.teams.iter().enumerate() {
            let members: Vec<_> = team.iter().map(|thread| self.places[thread] as u64).collect();
            let (name, group) =
                (out.string("OpenMP team")?, out.group(SOME_RANKS, paradigm::OPENMP, &members)?);
            out.globals.WriteComm(id as u32, name, group, UNDEFINED, 0)?;
        }
        for comm in self.comms.values().map(|comm| (comm.id, comm)).collect::<BTreeMap<_, _>>().into_values()
        {
            let (name, first) =
                (out.string(&comm.name)?, out.group(SOME_RANKS, paradigm::MPI, &comm.groups[0])?);
            if comm.groups[1].is_empty() {
                out.globals.WriteComm(comm.id, name, first, UNDEFINED, 0)?;
            } else {
                let second = out.group(SOME_RANKS, paradigm::MPI, &comm.groups[1])?;
                out.globals.WriteInterComm(comm.id, name, first, second, UNDEFINED, 0)?;
            }
        }
        Ok(())
    }
}

/// Writes strings and groups ahead of their first use.
struct Definer<'a, 'b> {
    globals: &'a mut Globals<'b>,
    strings: FxHashMap<String, u32>,
    groups: u32,
}

impl Definer<'_, '_> {
    fn string(&mut self, text: &str) -> Result<u32, Error> {
        if !self.strings.contains_key(text) {
            self.globals
                .WriteString(self.strings.len() as u32, &text[..text.floor_char_boundary(MAX_TEXT)])?;
            self.strings.insert(text.into(), self.strings.len() as u32);
        }
        Ok(self.strings[text])
    }

    fn group(&mut self, kind: u8, paradigm: u8, members: &[u64]) -> Result<u32, Error> {
        let name = self.string("")?;
        self.globals.WriteGroup(self.groups, name, kind, paradigm, members)?;
        self.groups += 1;
        Ok(self.groups - 1)
    }
}

fn paradigm_of(api: Api) -> u8 {
    match api {
        Api::Mpi | Api::Gloo => paradigm::MPI,
        Api::Openmp => paradigm::OPENMP,
        Api::Opencl => paradigm::OPENCL,
        Api::Cuda | Api::Nccl => paradigm::CUDA,
        Api::Hip => paradigm::HIP,
        Api::Unknown | Api::Syscall | Api::User | Api::Range | Api::Operator => paradigm::USER,
    }
}

fn role_of(function: &Function) -> u8 {
    match (function.role(), mpi::collective(&function.name)) {
        (Role::Collective | Role::Start, Some((_, role))) => role,
        (Role::PointToPoint | Role::Start | Role::Probe, _) => role::POINT_TO_POINT,
        (Role::OneSided, _) => role::RMA,
        (Role::FileIo, _) => role::FILE_IO,
        (Role::TeamBarrier, _) => role::BARRIER,
        (Role::TaskCreate, _) => role::TASK_CREATE,
        (Role::TaskWait, _) => role::TASK_WAIT,
        _ if function.api() == Api::Openmp || function.api().drives_devices() => role::WRAPPER,
        _ => role::FUNCTION,
    }
}
