//! Decides which ended communicators, threads and processes a running recording still keeps apart.
//!
//! The longest-lived keep their own rows, so a job's ranks and workers do. The others are folded into
//! aggregates: definitions that no event names, and that take over their sums.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use weft_model::{InUse, Model};
use weft_proto::schema::{Process, Thread};
use weft_proto::{Definitions, EndedTasks, Folding, Live, Nanos, ProcessId, ThreadId};

use super::folded::FoldCounts;
use super::usage::Usage;

/// Besides the main threads of the processes that are kept.
const KEPT_THREADS: usize = 512;
/// Of traced processes without a rank, and again of bystanders.
const KEPT_PROCESSES: usize = 128;
const KEPT_JOBS: usize = 16;
/// The earlier programs of one running process.
const KEPT_IMAGES: usize = 16;
/// Past this many aggregates, processes of new names share one.
const NAMED_AGGREGATES: usize = 256;
/// With more ended communicators than this awaiting a rank's calls, those calls are not coming.
const AWAITED_COMMUNICATORS: usize = 1 << 14;

/// Frees the ended communicators on which nothing is open.
pub(crate) fn evict_communicators(live: &mut Live, model: &mut Model) {
    let (used, mut awaited, mut abandoned) = (model.in_use().communicators, 0, FxHashSet::default());
    live.remove_communicators(|comm, _| {
        if !used.contains(&comm) {
            model.forget_communicator(comm);
            return true;
        }
        awaited += 1;
        awaited > AWAITED_COMMUNICATORS && abandoned.insert(comm)
    });
    model.abandon_communicators(&abandoned, live.definitions());
}

/// Processes that are kept or folded together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Unit<'a> {
    /// The ranks of an MPI job.
    Job(&'a str),
    /// The programs that one process ran, by its pid and birth.
    Traced(u32, Nanos),
    Bystander(ProcessId),
}

/// What the processes of an aggregate have in common.
#[derive(PartialEq, Eq, Hash)]
struct Likeness {
    name: String,
    cgroup: String,
    traced: bool,
    kernel_thread: bool,
    rank: Option<u32>,
    lane: i32,
    exit_status: Option<i32>,
    exited: bool,
}

/// One round of folding.
#[derive(Default)]
pub(crate) struct Plan {
    pub folding: Folding,
    /// The folded programs that their processes replaced by an exec.
    pub superseded: FxHashSet<ProcessId>,
    pub counts: FoldCounts,
}

#[derive(Default)]
pub(crate) struct Eviction {
    ended_threads: FxHashSet<ThreadId>,
    ended_processes: FxHashSet<ProcessId>,
    /// By process, and by whether the threads did parallel work.
    thread_aggregates: FxHashMap<(ProcessId, bool), ThreadId>,
    process_aggregates: FxHashMap<Likeness, ProcessId>,
}

impl Eviction {
    /// Chooses what to fold now that `ended` has, and defines the aggregates that this takes.
    pub fn plan(&mut self, ended: EndedTasks, used: &InUse, usage: &Usage, live: &mut Live) -> Plan {
        self.ended_threads.extend(ended.threads);
        self.ended_processes.extend(ended.processes);
        let mut plan = Plan::default();
        for (id, last) in self.surplus_processes(used, usage, live.definitions()) {
            self.ended_processes.remove(&id);
            plan.folding.processes.insert(id, self.process_aggregate(last.unwrap_or(id), live));
            match last {
                Some(last) if last == id && live.definitions().processes[id].traced => {
                    plan.counts.processes += 1
                }
                Some(last) if last == id => plan.counts.bystanders += 1,
                Some(_) => _ = plan.superseded.insert(id),
                None => plan.counts.processes += 1,
            }
        }
        let definitions = live.definitions();
        let is_folded = |process| plan.folding.processes.contains_key(&process);
        let mut threads: Vec<_> =
            self.ended_threads.extract_if(|&id| is_folded(definitions.process_of(id))).collect();
        threads.extend(self.thread_aggregates.extract_if(|key, _| is_folded(key.0)).map(|(_, id)| id));
        for id in self.surplus_threads(used, usage, definitions) {
            self.ended_threads.remove(&id);
            plan.counts.threads += u64::from(definitions.processes[definitions.process_of(id)].traced);
            threads.push(id);
        }
        for id in threads {
            let process = plan.folding.process(live.definitions().process_of(id));
            let works = usage.threads.get(id.index()).is_some_and(|thread| thread.works);
            let aggregate = self.thread_aggregates.entry((process, works)).or_insert_with(|| {
                live.add_thread(Thread {
                    process: process.0,
                    name: "ended threads".into(),
                    ..Default::default()
                })
            });
            plan.folding.threads.insert(id, *aggregate);
        }
        plan
    }

    /// The threads that have ended, keep their rows, and can cause no further wait.
    pub fn finished_threads<'a>(&'a self, used: &'a InUse) -> impl Iterator<Item = ThreadId> {
        self.ended_threads.difference(&used.threads).copied()
    }

    fn surplus_threads(&self, used: &InUse, usage: &Usage, definitions: &Definitions) -> Vec<ThreadId> {
        let is_main = |id: ThreadId| {
            let process = &definitions.processes[definitions.process_of(id)];
            process.traced && definitions.threads[id].tid == process.pid
        };
        let free =
            self.ended_threads.iter().copied().filter(|&id| !used.threads.contains(&id) && !is_main(id));
        let mut threads: Vec<_> = free.collect();
        threads.sort_unstable_by_key(|&id| (Reverse(usage.lifetime(id)), id));
        threads.split_off(threads.len().min(KEPT_THREADS))
    }

    /// The processes to fold, each with the last program that its pid ran, unless that is still running.
    fn surplus_processes(
        &self,
        used: &InUse,
        usage: &Usage,
        definitions: &Definitions,
    ) -> Vec<(ProcessId, Option<ProcessId>)> {
        let mut free: FxHashMap<ProcessId, Nanos> =
            self.ended_processes.difference(&used.processes).map(|&id| (id, 0)).collect();
        let aggregates: FxHashSet<_> = self.thread_aggregates.values().collect();
        for (id, thread) in definitions.threads.iter().filter(|(id, _)| !aggregates.contains(id)) {
            if !self.ended_threads.contains(&id) || used.threads.contains(&id) {
                free.remove(&thread.process_id());
            } else if let Some(longest) = free.get_mut(&thread.process_id()) {
                *longest = usage.lifetime(id).max(*longest);
            }
        }
        let (mut surplus, mut over) = (Vec::new(), [const { Vec::new() }; 3]);
        for (unit, members) in units(definitions) {
            let ended = members.iter().filter(|(id, _)| free.contains_key(id));
            let lifetime = ended.clone().map(|(id, _)| free[id]).max();
            match (unit, ended.clone().count()) {
                (Unit::Job(_), count) if count == members.len() => over[0].push((lifetime, members)),
                (Unit::Traced(..), count) if count == members.len() => over[1].push((lifetime, members)),
                (Unit::Bystander(_), 1) => over[2].push((lifetime, members)),
                (Unit::Traced(..), count) if count > KEPT_IMAGES => {
                    surplus.extend(ended.map(|&(id, _)| (id, None)))
                }
                (Unit::Job(_), _) => {
                    // These are of earlier jobs with the same name: a running job's own ranks are in use.
                    let running: FxHashSet<_> = members
                        .iter()
                        .filter(|(id, _)| !free.contains_key(id))
                        .map(|(_, last)| last)
                        .collect();
                    let earlier: Vec<_> = ended.filter(|(_, last)| !running.contains(last)).collect();
                    if earlier.len() > KEPT_PROCESSES {
                        surplus.extend(earlier.into_iter().map(|&(id, last)| (id, Some(last))));
                    }
                }
                _ => {}
            }
        }
        for (mut units, kept) in over.into_iter().zip([KEPT_JOBS, KEPT_PROCESSES, KEPT_PROCESSES]) {
            units.sort_by_key(|(lifetime, _)| Reverse(*lifetime));
            let members = units.into_iter().skip(kept).flat_map(|(_, members)| members);
            surplus.extend(members.map(|(id, last)| (id, Some(last))));
        }
        surplus
    }

    /// The aggregate of the processes that are like `id`.
    fn process_aggregate(&mut self, id: ProcessId, live: &mut Live) -> ProcessId {
        let process = &live.definitions().processes[id];
        let Process { host, traced, kernel_thread, rank, lane, exit_status, exited, .. } = *process;
        let (name, cgroup) = (process.name.clone(), process.cgroup.clone());
        let mut likeness = Likeness { name, cgroup, traced, kernel_thread, rank, lane, exit_status, exited };
        if self.process_aggregates.len() >= NAMED_AGGREGATES
            && !self.process_aggregates.contains_key(&likeness)
        {
            (likeness.name, likeness.cgroup) = ("[others]".into(), String::new());
        }
        if let Some(&aggregate) = self.process_aggregates.get(&likeness) {
            return aggregate;
        }
        let aggregate = Process {
            host,
            // Processes with one pid and birth would be taken for programs of one process.
            birth_ns: self.process_aggregates.len() as u64 + 1,
            name: likeness.name.clone(),
            command: vec![likeness.name.clone(), "(ended processes)".into()],
            traced,
            kernel_thread,
            rank,
            job: rank.map(|_| "ended jobs".into()).unwrap_or_default(),
            lane,
            modules: process.modules.clone(),
            cgroup: likeness.cgroup.clone(),
            exit_status,
            exited,
            ..Default::default()
        };
        *self.process_aggregates.entry(likeness).or_insert(live.add_process(aggregate))
    }
}

/// Every process but the aggregates, with the last program that its pid ran.
fn units(definitions: &Definitions) -> BTreeMap<Unit<'_>, Vec<(ProcessId, ProcessId)>> {
    let (mut images, mut units) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    for (id, process) in definitions.processes.iter().filter(|(_, process)| process.pid != 0) {
        match process.traced {
            true => images.entry((process.pid, process.birth_ns)).or_default().push((process.exec_count, id)),
            false => units.entry(Unit::Bystander(id)).or_default().push((id, id)),
        }
    }
    for ((pid, birth_ns), images) in images {
        let last = images.iter().max().map_or(ProcessId::NONE, |&(_, id)| id);
        let mut processes = images.iter().map(|&(_, id)| &definitions.processes[id]);
        let unit = match processes.find(|process| process.rank.is_some()) {
            Some(rank) => Unit::Job(&rank.job),
            None => Unit::Traced(pid, birth_ns),
        };
        units.entry(unit).or_default().extend(images.into_iter().map(|(_, id)| (id, last)));
    }
    units
}
