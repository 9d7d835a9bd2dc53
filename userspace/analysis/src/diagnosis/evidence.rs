//! All that is known of one job, which its findings and actions are made from.

use std::collections::BTreeMap;

use weft_model::WaitKind;
use weft_proto::*;

use super::activity::Activity;
use super::delays::{Delays, Tally, WaitPlace};
use super::jobs::{Job, Jobs};
use super::naming::Cost;
use super::sums::Sums;
use super::tallies::CallTally;
use super::usage::{ThreadUsage, Worker};
use super::work::Work;

/// How far a process's ancestry is followed. A damaged trace can make it a cycle.
const MAX_GENERATIONS: usize = 64;

/// Costs by index into [`Delays::causes`].
pub(crate) type CauseCosts = BTreeMap<u32, f64>;

#[derive(Clone, Copy)]
pub(crate) struct Evidence<'a> {
    pub sums: &'a Sums,
    pub delays: &'a Delays,
    pub work: &'a Work,
    pub definitions: &'a Definitions,
    pub jobs: &'a Jobs,
    /// The job's place among those.
    pub index: usize,
}

impl<'a> Evidence<'a> {
    pub fn job(&self) -> &'a Job {
        &self.jobs.all[self.index]
    }

    pub fn workers(&self) -> &'a [Worker] {
        &self.job().workers
    }

    pub fn run_ns(&self) -> Nanos {
        self.job().run_ns
    }

    pub fn threads(&self) -> u64 {
        self.job().threads().max(1)
    }

    pub fn worker(&self, process: ProcessId) -> Option<&'a Worker> {
        let workers = self.workers();
        workers.binary_search_by_key(&process, |worker| worker.process).ok().map(|index| &workers[index])
    }

    /// `process`, its parent, and so on. In a damaged trace, this may never end.
    pub fn ancestry(&self, process: ProcessId) -> impl Iterator<Item = ProcessId> + use<'a> {
        let processes = &self.definitions.processes;
        std::iter::successors(Some(process), |&id| Some(processes[id].parent_id()))
            .take_while(|id| id.is_some())
    }

    /// Whether `process` is the job's own: a worker, a descendant of one, or any process of a plain job.
    pub fn owns(&self, process: ProcessId) -> bool {
        self.jobs.of_process(process) == Some(self.index)
            || self.ancestry(process).take(MAX_GENERATIONS).any(|id| self.worker(id).is_some())
    }

    /// Whether `thread` counts for this job. The largest has those of the processes that are in none.
    pub fn has(&self, thread: ThreadId) -> bool {
        self.jobs.all.len() == 1
            || self.jobs.of_process(self.definitions.process_of(thread)).unwrap_or(self.jobs.largest)
                == self.index
    }

    /// Whether the sleeps of `thread` and its calls on files are this job's own. A parallel job's helpers' are not.
    pub fn is_member(&self, thread: ThreadId) -> bool {
        let works = self.sums.usage.threads.get(thread.index()).is_some_and(|it| it.works);
        self.jobs.of_process(self.definitions.process_of(thread)) == Some(self.index)
            && (works || self.job().is_plain)
    }

    pub fn is_working(&self, thread: ThreadId) -> bool {
        self.worker(self.definitions.process_of(thread))
            .is_some_and(|it| it.threads.binary_search(&thread).is_ok())
    }

    pub fn working_threads(&self) -> impl Iterator<Item = (ThreadId, &'a ThreadUsage)> + use<'a> {
        let usage = &self.sums.usage;
        self.workers().iter().flat_map(|worker| &worker.threads).map(|&id| (id, &usage.threads[id.index()]))
    }

    pub fn host_of(&self, thread: ThreadId) -> &'a schema::Host {
        &self.definitions.hosts[self.definitions.processes[self.definitions.process_of(thread)].host_id()]
    }

    pub fn name_of(&self, function: FunctionId) -> &'a str {
        &self.definitions.functions[function].name
    }

    /// Each worker's calls by function and site, under its first thread.
    pub fn calls(&self) -> impl Iterator<Item = (ThreadId, FunctionId, FrameId, &'a CallTally)> + use<'a> {
        let tallies = &self.sums.tallies;
        self.workers().iter().flat_map(|worker| {
            let calls = tallies.calls.get(worker.process.index()).into_iter().flat_map(|it| it.iter());
            calls.map(|((function, site), tally)| (worker.threads[0], function, site, tally))
        })
    }

    /// The time of its working threads in each activity that is `wanted`.
    pub fn time_in(&self, wanted: impl Fn(Activity) -> bool) -> Vec<Cost> {
        let of_thread = |(id, _)| self.work.of_thread(id).map(move |(activity, ns)| (id, activity, ns));
        self.working_threads().flat_map(of_thread).filter(|cost| wanted(cost.1)).collect()
    }

    /// Adds the costs of the job's causes of the waits in `tally`.
    pub fn add_costs(&self, costs: &mut CauseCosts, tally: &Tally) {
        let own = tally.costs.iter().filter(|(id, _)| self.has(self.delays.causes[*id as usize].thread));
        own.for_each(|(id, cost)| *costs.entry(id).or_default() += cost);
    }

    /// The causes of its waits that are `wanted`.
    pub fn causes_of(&self, wanted: impl Fn(WaitKind, FunctionId) -> bool) -> CauseCosts {
        let mut costs = CauseCosts::new();
        let chosen = self
            .delays
            .tallies
            .iter()
            .filter(|(WaitPlace { kind, function, .. }, _)| wanted(*kind, *function));
        chosen.for_each(|(_, tally)| self.add_costs(&mut costs, tally));
        costs
    }

    /// `costs` by thread and activity.
    pub fn spelled_out(&self, costs: &CauseCosts) -> Vec<Cost> {
        let causes = costs.iter().map(|(&id, &cost)| (&self.delays.causes[id as usize], cost));
        causes.map(|(delay, cost)| (delay.thread, delay.activity, cost)).collect()
    }

    /// The CPUs that a thread is confined to, if that is fewer than its host has.
    pub fn pinning(&self, id: ThreadId) -> Option<(HostId, &'a [u32])> {
        let (thread, process) =
            (&self.definitions.threads[id], &self.definitions.processes[self.definitions.process_of(id)]);
        let binding = if thread.binding.is_empty() { &process.binding } else { &thread.binding };
        (1..self.host_of(id).cpus.len()).contains(&binding.len()).then_some((process.host_id(), binding))
    }

    /// The [pinnings](Self::pinning) that more working threads have than they have CPUs, with the number of threads.
    pub fn crowded_pinnings(&self) -> BTreeMap<(HostId, &'a [u32]), usize> {
        let mut sharers = BTreeMap::new();
        for pinning in self.working_threads().filter_map(|(id, _)| self.pinning(id)) {
            *sharers.entry(pinning).or_default() += 1;
        }
        sharers.retain(|(_, cpus), threads| *threads > cpus.len());
        sharers
    }
}
