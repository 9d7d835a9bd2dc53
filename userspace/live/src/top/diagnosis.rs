//! What follows from a snapshot: which ranks are alike, which are odd, and who holds up whom.

use std::collections::{BTreeMap, BTreeSet};

use weft_analysis::units;

use super::snapshot::{Call, Process, Snapshot};

/// A call that has lasted this long holds its rank up.
const STUCK_NS: u64 = 750_000_000;
/// How many held-up ranks' causes are spelled out.
const MOST_LINES: usize = 3;

/// Whether every member of a communicator has to make the call `name`. An untraced call has only its name.
fn is_collective(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let words = [
        "barrier",
        "bcast",
        "reduce",
        "gather",
        "scatter",
        "alltoall",
        "scan",
        "finalize",
        "comm_split",
        "comm_dup",
    ];
    name.starts_with("mpi_") && words.iter().any(|word| name.contains(word))
}

/// Such as `ranks 0-3` or `5 processes`.
pub fn who(processes: &[&Process]) -> String {
    let ranks: Vec<_> = processes.iter().filter_map(|process| process.rank).collect();
    match processes {
        [process] => process.who(),
        _ if ranks.len() == processes.len() => units::ranks(&ranks),
        _ => format!("{} processes", processes.len()),
    }
}

impl Process {
    fn stuck(&self) -> Option<&Call> {
        self.call.as_ref().filter(|call| call.for_ns >= STUCK_NS)
    }

    /// Such as `in MPI_Recv at main ring.c:20`.
    pub fn whereabouts(&self) -> String {
        match (&self.call, self.stack.last()) {
            (Some(call), _) if call.site.is_empty() => format!("in {}", call.name),
            (Some(call), _) => format!("in {} at {}", call.name, call.site),
            (None, Some(function)) => format!("in {function}"),
            (None, None) => "in no traced call".into(),
        }
    }
}

/// The ranks that a process waits for.
#[derive(Default)]
struct Awaited {
    ranks: Vec<u32>,
    /// They are a conclusion, not the call's arguments.
    inferred: bool,
}

impl Snapshot {
    /// The processes with the same stack, most first.
    pub fn groups(&self) -> Vec<Vec<&Process>> {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for process in &self.processes {
            let call = process.call.as_ref().map(|call| (&call.name, &call.site));
            groups.entry((call, &process.stack)).or_default().push(process);
        }
        let mut groups: Vec<_> = groups.into_values().collect();
        groups.sort_by_key(|group| (std::cmp::Reverse(group.len()), group[0].rank, group[0].pid));
        groups
    }

    /// The few that are elsewhere while most are held up at one place. Ranks that move are never odd for
    /// being caught at different places.
    pub fn odd(&self) -> Vec<&Process> {
        let groups = self.groups();
        let Some((most, others)) = groups.split_first() else { return Vec::new() };
        let is_held_up = most.iter().all(|process| process.stuck().is_some());
        if !is_held_up || most.len() * 2 <= self.processes.len() {
            return Vec::new();
        }
        let mut odd: Vec<_> = others.iter().flatten().copied().collect();
        odd.sort_by_key(|process| (process.rank, process.pid));
        odd
    }

    fn awaited(&self, process: &Process) -> Awaited {
        let Some(call) = &process.call else { return Awaited::default() };
        let elsewhere =
            self.processes.iter().filter(|other| other.call.as_ref().is_none_or(|its| its.name != call.name));
        if is_collective(&call.name) && (call.from_stack || !call.waits_for.is_empty()) {
            // A node's recorder sees neither the other nodes' ranks arrive, nor those that came before it did.
            let mut ranks: Vec<_> = elsewhere.filter_map(|other| other.rank).collect();
            ranks.retain(|rank| call.from_stack || call.waits_for.binary_search(rank).is_ok());
            if !ranks.is_empty() || call.from_stack {
                return Awaited { ranks, inferred: call.from_stack };
            }
        }
        let has_one_peer = call.from_stack && call.name.starts_with("MPI_") && process.world_size == 2;
        match process.rank {
            Some(rank @ (0 | 1)) if has_one_peer && process.stuck().is_some() => {
                Awaited { ranks: vec![1 - rank], inferred: true }
            }
            _ => Awaited { ranks: call.waits_for.clone(), inferred: false },
        }
    }

    /// Such as `rank 3`, or nothing if the process is in no call that waits.
    pub fn awaited_text(&self, process: &Process) -> String {
        let (Some(call), awaited) = (&process.call, self.awaited(process)) else { return String::new() };
        let probably = if awaited.inferred { "probably " } else { "" };
        let ranks =
            (!awaited.ranks.is_empty()).then(|| format!("{probably}{}", units::ranks(&awaited.ranks)));
        let names: Vec<_> = ranks.into_iter().chain(call.also_for.iter().take(2).cloned()).collect();
        if names.is_empty() && call.from_stack && process.stuck().is_some() {
            "unknown".into()
        } else {
            names.join(", ")
        }
    }

    /// Sentences on a job that is held up. None for one that moves.
    pub fn diagnosis(&self) -> Vec<String> {
        let stuck: Vec<_> = self.processes.iter().filter(|process| process.stuck().is_some()).collect();
        let Some(least) = stuck.iter().filter_map(|process| Some(process.stuck()?.for_ns)).min() else {
            return Vec::new();
        };
        let waits: BTreeMap<_, _> =
            stuck.iter().filter_map(|process| Some((process.rank?, self.awaited(process)))).collect();
        let mut lines = Vec::new();
        if stuck.len() == self.processes.len() {
            let how = if stuck.iter().any(|process| process.stuck().is_some_and(|call| call.from_stack)) {
                "been seen to leave"
            } else {
                "left"
            };
            lines.push(format!("Hung: no process has {how} its call for {}.", units::duration(least)));
        }
        if let Some(cycle) = cycle(&waits) {
            let is_inferred = cycle.iter().any(|rank| waits[rank].inferred);
            let mut names: Vec<_> =
                cycle.iter().chain(&cycle[..1]).map(|rank| format!("rank {rank}")).collect();
            if names.len() > 8 {
                names.splice(4..names.len() - 2, ["…".to_string()]);
            }
            let kind = if is_inferred { "Probable deadlock" } else { "Deadlock" };
            lines.push(format!("{kind}: {} waits for {}.", names[0], names[1..].join(", which waits for ")));
        }
        let awaited: BTreeSet<_> = waits.values().flat_map(|awaited| &awaited.ranks).collect();
        let is_cause = |process: &&Process| {
            process.stuck().is_none() && process.rank.is_some_and(|rank| awaited.contains(&rank))
        };
        for cause in self.processes.iter().filter(is_cause).take(MOST_LINES) {
            let is_held = |awaited: &Awaited| cause.rank.is_some_and(|rank| awaited.ranks.contains(&rank));
            let held: Vec<_> =
                waits.iter().filter(|(_, awaited)| is_held(awaited)).map(|(rank, _)| *rank).collect();
            let probably = if held.iter().any(|rank| waits[rank].inferred) { "probably " } else { "" };
            lines.push(format!(
                "Held up: {}, {probably}by {}, which is {}.",
                units::ranks(&held),
                cause.who(),
                cause.whereabouts()
            ));
        }
        let (odd, several_hosts) = (self.odd(), self.hosts().len() > 1);
        for process in odd.iter().take(MOST_LINES) {
            let host = if several_hosts { format!(" on {}", process.host) } else { String::new() };
            lines.push(format!("Odd: {}{host} is {}.", process.who(), process.whereabouts()));
        }
        if odd.len() > MOST_LINES {
            lines.push(format!("Also odd: {}.", who(&odd[MOST_LINES..])));
        }
        lines
    }
}

/// Held-up ranks of which each waits for the next.
fn cycle(waits: &BTreeMap<u32, Awaited>) -> Option<Vec<u32>> {
    // Dropping, again and again, the ranks that wait for none of the rest leaves only ways into a cycle.
    let mut left: BTreeSet<_> = waits.keys().copied().collect();
    let next =
        |left: &BTreeSet<u32>, rank: &u32| waits[rank].ranks.iter().copied().find(|peer| left.contains(peer));
    loop {
        let free: Vec<_> = left.iter().copied().filter(|rank| next(&left, rank).is_none()).collect();
        if free.is_empty() {
            break;
        }
        left.retain(|rank| free.binary_search(rank).is_err());
    }
    let mut path = vec![*left.first()?];
    loop {
        let rank = next(&left, path.last()?)?;
        match path.iter().position(|&earlier| earlier == rank) {
            Some(start) => return Some(path.split_off(start)),
            None => path.push(rank),
        }
    }
}
