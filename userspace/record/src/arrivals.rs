//! Takes in the processes that no traced one starts, and keeps count of a job's ranks.

use weft_cluster::{Missed, RankSet, batch};
use weft_proto::{Nanos, ProcessId, schema};
use weft_wire::layout::{STACKS, TRACED};

use crate::recording::Recording;
use crate::session::counting::note_missing;
use crate::sources::Sources;
use crate::sources::perf::Refusal;
use crate::table::{Process, ProcessTable};
use crate::{Options, Target, clock, privileges, procfs};

/// How often `/proc` is searched for a job's new processes.
const SEARCH_PERIOD: Nanos = 1_000_000_000;

#[derive(Default)]
pub struct Arrivals {
    /// How many ranks have ended.
    pub ranks: u64,
    seen: RankSet,
    last_search: Nanos,
    /// What the last search found and left for its parent's events to bring.
    awaited: Vec<u32>,
}

/// Whether this user may record `pid`.
pub fn may_record(pid: u32) -> bool {
    privileges::only_user().is_none_or(|uid| procfs::owner(pid) == Some(uid))
}

/// Has the kernel report on `pid`, and on all that it starts.
pub fn follow(recording: &mut Recording, sources: &mut Sources, pid: u32) {
    if let Some(kernel) = &sources.kernel {
        if !kernel.flags().mark(pid, TRACED | STACKS) {
            recording
                .out
                .notice(ProcessId::NONE, format!("Process {pid} is not recorded: too many are already."));
        }
    } else if let Some(perf) = &mut sources.perf {
        // A thread may exit between the listing and here.
        let is_gone = |refusal: &Refusal| matches!(refusal, Refusal::Open(it) if it.raw_os_error() == Some(libc::ESRCH));
        let mut refusals = procfs::tids(pid).into_iter().filter_map(|tid| perf.follow(tid).err());
        match refusals.find(|refusal| !is_gone(refusal)) {
            Some(refusal) if !perf.is_open() => {
                sources.perf = None;
                note_no_perf(recording, false, &refusal);
            }
            Some(refusal) if !std::mem::replace(&mut perf.is_partial, true) => {
                note_partial_perf(recording, &refusal)
            }
            _ => {}
        }
        sources.counters.retain_mut(|source| {
            let mut refusals = procfs::tids(pid).into_iter().filter_map(|tid| source.perf.follow(tid).err());
            let refusal = refusals.find(|refusal| !is_gone(refusal));
            // Nobody has asked for the page faults.
            let told = refusal.as_ref().filter(|_| !source.counter.is_page_faults());
            told.into_iter().for_each(|refusal| note_missing(recording, source.counter.name(), refusal));
            refusal.is_none()
        });
    }
}

/// Says what is missing without perf events, and why.
pub fn note_no_perf(recording: &mut Recording, has_bpf: bool, refusal: &Refusal) {
    let (what, (cause, fix)) = (if has_bpf { "" } else { "scheduling or " }, refusal.explain());
    let text = format!(
        "No {what}stack samples, and a brief process that the inline library does not reach can go unnoticed: {cause}. {fix}"
    );
    recording.out.notice(ProcessId::NONE, text);
}

/// A thread with no switches would seem never to leave its CPU, so the switches of all are given up.
fn note_partial_perf(recording: &mut Recording, refusal: &Refusal) {
    let (reason, fix) = refusal.explain();
    let text = format!("No scheduling, and stack samples of only some threads: {reason}. {fix}");
    recording.out.notice(ProcessId::NONE, text);
    let (name, from_ns) = ("Stack samples of some threads".into(), recording.host.start_ns);
    recording.out.writer.define(schema::Omission { host: 1, name, reason, from_ns, ..Default::default() });
    recording.host.switches = false;
    recording.publish_host();
}

/// Takes in `roots` and their descendants. A child that was forked before its parent was followed shows up on the
/// next pass.
pub fn adopt_trees(
    recording: &mut Recording,
    table: &mut ProcessTable,
    sources: &mut Sources,
    roots: &[u32],
) {
    for _ in 0..4 {
        let mut new = procfs::with_descendants(roots);
        new.retain(|&pid| !table.contains(pid) && may_record(pid) && procfs::is_alive(pid));
        if new.is_empty() {
            break;
        }
        new.iter().for_each(|&pid| follow(recording, sources, pid));
        new.iter().for_each(|&pid| table.adopt(recording, pid, true));
    }
}

impl Arrivals {
    /// Takes in the node's other ranks, and a batch job's new steps.
    pub fn take(
        &mut self,
        options: &Options,
        recording: &mut Recording,
        table: &mut ProcessTable,
        sources: &mut Sources,
        now: Nanos,
    ) {
        let new = match &options.target {
            Target::Job(id) => self.search(id, table, now),
            _ => Vec::new(),
        };
        let mut take_in = |pid, is_held| {
            if !table.contains(pid) {
                follow(recording, sources, pid);
                if is_held {
                    table.adopt_held(recording, pid)
                } else {
                    table.adopt(recording, pid, true)
                }
                table.adopt_threads(recording, pid, clock::now());
            }
        };
        options.door.iter().for_each(|door| door.admit(|pid| take_in(pid, true)));
        new.into_iter().for_each(|pid| take_in(pid, false));
    }

    fn search(&mut self, job: &str, table: &ProcessTable, now: Nanos) -> Vec<u32> {
        if !table.processes.is_empty() && now.saturating_sub(self.last_search) < SEARCH_PERIOD {
            return Vec::new();
        }
        self.last_search = now;
        let found = batch::find(job, |pid| !table.contains(pid) && may_record(pid));
        // A traced process's new child is on its way already, unless it was forked as its parent was taken in.
        let is_due = |&pid: &u32| {
            self.awaited.contains(&pid)
                || procfs::Stat::read(pid, pid).is_some_and(|stat| !table.contains(stat.parent))
        };
        let (new, awaited) = found.into_iter().map(|(pid, _)| pid).partition(is_due);
        self.awaited = awaited;
        new
    }

    /// Counts a process that has ended.
    pub fn note(&mut self, process: &Process) {
        let placement = &process.calls.mpi.placement;
        self.seen.note(&process.about, &placement.job, placement.rank.zip(placement.size));
        self.ranks += u64::from(process.about.rank.is_some());
    }

    /// The ranks that a launched command ran elsewhere.
    pub fn missed(&self, options: &Options) -> Option<Missed> {
        self.seen.missed().filter(|_| matches!(options.target, Target::Launch(_)) && options.job.is_none())
    }
}
