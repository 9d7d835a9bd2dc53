//! Splits a trace's working processes into jobs: each MPI job with those that it spawns, each other process that uses a
//! traced API, and the plain programs.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use weft_proto::{Definitions, Nanos, ProcessId, ThreadId};

use super::tallies::add;
use super::usage::{ThreadUsage, Usage, Worker};

/// Past this many, the smallest jobs are analysed as one.
const MAX_JOBS: usize = 32;
/// Of a whole system, this many plain programs are judged, each if it is active for one part in this many of the time.
const MAX_PROGRAMS: usize = 24;
const ACTIVE_PARTS: u64 = 50;

pub(crate) struct Job {
    /// In the order of their ids.
    pub workers: Vec<Worker>,
    /// Its analysed time, and when that begins.
    pub run_ns: Nanos,
    pub start: Nanos,
    pub is_mpi: bool,
    /// No process uses a traced API, so its workers are the threads that ran most.
    pub is_plain: bool,
    /// Its processes that have no such thread, if it is plain.
    others: Vec<ProcessId>,
    /// It is one command's processes in one control group, among all those of a whole system.
    pub is_program: bool,
    /// It is such a program, and its stacks and paths were not read.
    pub is_anonymous: bool,
    /// It stands for all the jobs past [`MAX_JOBS`].
    pub is_rest: bool,
}

impl Job {
    fn of(mut workers: Vec<Worker>, usage: &Usage, definitions: &Definitions) -> Self {
        workers.sort_by_key(|worker| worker.process);
        let start = |worker: &Worker| {
            let lives = worker.threads.iter().filter_map(|id| usage.threads[id.index()].life);
            lives.map(|(from, _)| from).min().unwrap_or(0).max(usage.phase(worker.process).begun)
        };
        Self {
            run_ns: workers.iter().map(|worker| worker.elapsed_ns).max().unwrap_or(0),
            start: workers.iter().map(start).min().unwrap_or(0),
            is_mpi: workers.iter().any(|worker| definitions.processes[worker.process].rank.is_some()),
            is_plain: false,
            others: Vec::new(),
            is_program: false,
            is_anonymous: false,
            is_rest: false,
            workers,
        }
    }

    /// The plain program of `threads`, which lasts for `span`.
    fn plain(
        threads: &[ThreadId],
        (start, end): (Nanos, Nanos),
        usage: &Usage,
        definitions: &Definitions,
    ) -> Self {
        let of = |id: &ThreadId| &usage.threads[id.index()];
        let most = threads.iter().map(|id| of(id).active_ns()).max().unwrap_or(0);
        let is_busy = |id, thread: &ThreadUsage| {
            thread.active_ns() >= most / 4 || thread.active_ns() >= usage.lifetime(id) / 2
        };
        let workers = usage.group(|id, thread| threads.binary_search(&id).is_ok() && is_busy(id, thread));
        let others = threads.iter().map(|id| of(id).process).collect();
        let (run_ns, is_mpi) = (end - start, false);
        Self { run_ns, start, is_mpi, is_plain: true, others, ..Self::of(workers, usage, definitions) }
    }

    pub fn threads(&self) -> u64 {
        self.workers.iter().map(|worker| u64::from(worker.split.threads)).sum()
    }

    fn size(&self) -> Nanos {
        self.run_ns.saturating_mul(self.threads())
    }
}

pub(crate) struct Jobs {
    /// In the order of their starts, and then a whole system's plain programs, busiest first. There is always one,
    /// which may have no workers.
    pub all: Vec<Job>,
    /// The parallel one with the most threads' time, or else the first.
    pub largest: usize,
    /// The time in which at least one is analysed.
    pub analysed_ns: Nanos,
    by_process: FxHashMap<ProcessId, usize>,
}

impl Jobs {
    pub fn of(usage: &Usage, span: (Nanos, Nanos), definitions: &Definitions) -> Self {
        let (mut groups, families) = (BTreeMap::<_, Vec<_>>::new(), families(usage, definitions));
        // No launcher names a singleton's job, so each repeat of a rank is in the next.
        let mut unnamed: FxHashMap<u32, u32> = FxHashMap::default();
        for worker in usage.workers() {
            let process = &definitions.processes[worker.process];
            let key = match process.rank {
                Some(rank) if process.job.is_empty() => {
                    Ok(("", *unnamed.entry(rank).and_modify(|repeats| *repeats += 1).or_default()))
                }
                Some(_) => Ok((family(&families, &process.job), 0)),
                None => Err(worker.process),
            };
            groups.entry(key).or_default().push(worker);
        }
        let mut all = Vec::from_iter(groups.into_values().map(|it| Job::of(it, usage, definitions)));
        all.sort_by_key(|job| job.start);
        let analysed_ns = if all.is_empty() { Nanos::MAX } else { covered(&all, usage) }.min(span.1 - span.0);
        if all.len() > MAX_JOBS {
            all.sort_by_key(|job| Reverse(job.size()));
            let rest = all.drain(MAX_JOBS - 1..).flat_map(|job| job.workers).collect();
            all.push(Job { is_rest: true, ..Job::of(rest, usage, definitions) });
        }
        all.sort_by_key(|job| job.start);
        let parallel = all.len();
        if definitions.is_whole_system() {
            all.extend(programs(&all, usage, span, definitions));
        }
        if all.is_empty() {
            let threads = usage.living();
            let threads =
                Vec::from_iter(threads.map(|(id, _)| id).filter(|_| !definitions.is_whole_system()));
            all.push(Job::plain(&threads, span, usage, definitions));
        }
        let members = all.iter().enumerate().flat_map(|(index, job)| {
            let workers = job.workers.iter().map(|worker| worker.process);
            workers.chain(job.others.iter().copied()).map(move |process| (process, index))
        });
        let largest = (0..parallel).rev().max_by_key(|&index| all[index].size()).unwrap_or(0);
        Self { by_process: members.collect(), largest, analysed_ns, all }
    }

    /// The index of the job that `process` works in.
    pub fn of_process(&self, process: ProcessId) -> Option<usize> {
        self.by_process.get(&process).copied()
    }

    /// The workers of the jobs that use a traced API.
    pub fn parallel_workers(&self) -> impl Iterator<Item = &Worker> {
        self.all.iter().filter(|job| !job.is_plain).flat_map(|job| &job.workers)
    }
}

/// The time in which at least one of `jobs` is analysed, which are in order. Those that a live model has merged are
/// taken to have run one after the other.
fn covered(jobs: &[Job], usage: &Usage) -> Nanos {
    let (mut reached, mut sum) = (0, 0);
    for job in jobs {
        let threads = job.workers.iter().flat_map(|worker| &worker.threads);
        match threads.filter_map(|id| Some(usage.threads[id.index()].aggregate?.processes_ns)).max() {
            Some(merged_ns @ 1..) => add(&mut sum, merged_ns),
            _ => {
                let end = job.start.saturating_add(job.run_ns);
                add(&mut sum, end.saturating_sub(job.start.max(reached)));
                reached = end.max(reached);
            }
        }
    }
    sum
}

/// The name of the first job of a family.
fn family<'a>(families: &BTreeMap<&'a str, &'a str>, job: &'a str) -> &'a str {
    std::iter::successors(Some(job), |job| families.get(job).copied()).last().unwrap_or(job)
}

/// Joins the MPI jobs that wait for each other's messages, as a spawned one and its parent do.
fn families<'a>(usage: &Usage, definitions: &'a Definitions) -> BTreeMap<&'a str, &'a str> {
    let mut families = BTreeMap::new();
    for ((waiter, cause), _) in usage.message_waits.iter() {
        let [waiter, cause] = [waiter, cause].map(|id| &definitions.processes[id]);
        if waiter.spawned || cause.spawned {
            let [first, second] = [waiter, cause].map(|process| family(&families, &process.job));
            families.extend((first != second).then_some((first, second)));
        }
    }
    families
}

/// The plain programs of a whole system that are worth a look, besides the `parallel` jobs.
fn programs(parallel: &[Job], usage: &Usage, span: (Nanos, Nanos), definitions: &Definitions) -> Vec<Job> {
    let taken =
        FxHashSet::from_iter(parallel.iter().flat_map(|job| &job.workers).map(|worker| worker.process));
    let mut groups: BTreeMap<_, (Vec<ThreadId>, Nanos, Nanos)> = BTreeMap::new();
    for (id, thread) in usage.living() {
        let process = &definitions.processes[thread.process];
        if !process.kernel_thread
            && !definitions.is_recorder(thread.process)
            && !taken.contains(&thread.process)
        {
            let (threads, active_ns, held_up_ns) =
                groups.entry((process.host, &process.cgroup, &process.name)).or_default();
            threads.push(id);
            add(active_ns, thread.active_ns());
            add(held_up_ns, thread.held_up_ns);
        }
    }
    let least = (span.1 - span.0) / ACTIVE_PARTS;
    let mut groups =
        Vec::from_iter(groups.into_values().filter(|(_, active, held_up)| *active.max(held_up) > least));
    groups.sort_by_key(|(_, active_ns, held_up_ns)| Reverse(active_ns.saturating_add(held_up_ns / 10)));
    let job = |(threads, ..): (Vec<ThreadId>, _, _)| {
        let lives = threads.iter().filter_map(|id| usage.threads[id.index()].life);
        let life = lives.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or(span);
        let is_anonymous =
            threads.iter().all(|&id| definitions.processes[definitions.process_of(id)].modules.is_empty());
        Job { is_program: true, is_anonymous, ..Job::plain(&threads, life, usage, definitions) }
    };
    groups.into_iter().take(MAX_PROGRAMS).map(job).collect()
}
