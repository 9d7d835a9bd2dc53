//! Adds up each thread's time, and decides which of it is the parallel program's.

mod merge;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use weft_model::*;
use weft_proto::*;

use crate::diagnosis::folded::add_pair;
use crate::diagnosis::tallies::add;
use crate::summary::TimeSplit;

/// Time by the API that it was spent in. The program's own code counts as `Api::Unknown`.
pub(crate) type ByApi = PerApi<Nanos>;

fn on_devices(times: &ByApi) -> Nanos {
    times.of_devices().fold(0, |sum, ns| sum.saturating_add(*ns))
}

/// A thread's part in the analysed run.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Analysed {
    pub time: ByApi,
    pub waits: ByApi,
    /// The time that gaps hide.
    pub hidden_ns: Nanos,
    pub interrupt_ns: FxHashMap<NameId, Nanos>,
    /// By the thread that held the CPU: the time lost in its own code, and in all.
    pub preempted: FxHashMap<ThreadId, (Nanos, Nanos)>,
    /// By system call: how often and how long it slept in its own code, and how long uninterruptibly.
    pub blocked: FxHashMap<FunctionId, (u64, Nanos, Nanos)>,
    /// By system call: its sleeps that are known to have been for storage, in any code.
    on_storage: FxHashMap<FunctionId, Nanos>,
    /// By function: its waits for locks that were too brief to log.
    pub brief_waits: FxHashMap<FunctionId, Nanos>,
    /// Its wait for its first message.
    pub first_receive_ns: Option<Nanos>,
    /// An aggregate's figures, which do not follow from its sums.
    #[serde(skip)]
    folded: Option<Box<Figures>>,
}

/// What some threads add to their [`Worker`]: the largest of each time, and the sum of each part of the split.
#[derive(Clone, Default)]
struct Figures {
    elapsed_ns: Nanos,
    hidden_ns: Nanos,
    in_mpi_ns: Nanos,
    most_useful_ns: Nanos,
    split: TimeSplit,
}

impl Figures {
    fn merge(&mut self, more: &Self) {
        self.elapsed_ns = self.elapsed_ns.max(more.elapsed_ns);
        self.hidden_ns = self.hidden_ns.max(more.hidden_ns);
        self.in_mpi_ns = self.in_mpi_ns.max(more.in_mpi_ns);
        self.most_useful_ns = self.most_useful_ns.max(more.most_useful_ns);
        let (split, more) = (&mut self.split, &more.split);
        add(&mut split.useful_ns, more.useful_ns);
        add(&mut split.mpi_ns, more.mpi_ns);
        add(&mut split.mpi_wait_ns, more.mpi_wait_ns);
        add(&mut split.openmp_ns, more.openmp_ns);
        add(&mut split.openmp_wait_ns, more.openmp_wait_ns);
        add(&mut split.opencl_ns, more.opencl_ns);
        add(&mut split.device_wait_ns, more.device_wait_ns);
    }
}

impl Analysed {
    pub fn total(&self) -> Nanos {
        self.time.iter().fold(0, |sum, (_, ns)| sum.saturating_add(*ns))
    }

    /// The part of its [sleeps](Self::blocked) in `syscall` that was for storage.
    pub fn storage_ns(&self, syscall: FunctionId) -> Nanos {
        let (_, asleep_ns, stalled_ns) = self.blocked.get(&syscall).copied().unwrap_or_default();
        self.on_storage.get(&syscall).map_or(stalled_ns, |&ns| ns.min(asleep_ns))
    }

    /// Its time in its own code and in device calls.
    pub fn useful(&self) -> Nanos {
        self.time[Api::Unknown].saturating_add(on_devices(&self.time))
    }

    fn figures(&self) -> Figures {
        if let Some(figures) = &self.folded {
            return Figures::clone(figures);
        }
        let inside = |api: Api| self.time[api].saturating_sub(self.waits[api]);
        let waited = |api: Api| self.waits[api].min(self.time[api]);
        let device_ns = on_devices(&self.time);
        let device_wait_ns = on_devices(&self.waits).min(device_ns);
        Figures {
            elapsed_ns: self.total(),
            hidden_ns: self.hidden_ns,
            in_mpi_ns: self.time[Api::Mpi],
            most_useful_ns: self.useful(),
            split: TimeSplit {
                threads: 1,
                useful_ns: self.time[Api::Unknown],
                mpi_ns: inside(Api::Mpi),
                mpi_wait_ns: waited(Api::Mpi),
                openmp_ns: inside(Api::Openmp),
                // A worker's idle time begins before the thread does, so it can exceed the time in OpenMP.
                openmp_wait_ns: self.waits[Api::Openmp],
                opencl_ns: device_ns - device_wait_ns,
                device_wait_ns,
            },
        }
    }
}

/// The ended threads that one [`ThreadUsage`] stands for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Aggregate {
    threads: u64,
    /// The most that were alive at one time, with the others of their process. Summed over processes.
    at_once: u32,
    /// The analysed times of the processes that they ended with, summed.
    pub processes_ns: Nanos,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ThreadUsage {
    pub process: ProcessId,
    /// Its first and last moment.
    pub life: Option<(Nanos, Nanos)>,
    pub on_cpu_ns: Nanos,
    pub runnable_ns: Nanos,
    pub blocked_ns: Nanos,
    /// The parts of `blocked_ns` in which it waited for storage, and for a lock, a pipe or a server.
    pub storage_ns: Nanos,
    pub held_up_ns: Nanos,
    /// The time in which the scheduler's events do not show its state.
    pub unseen_ns: Nanos,
    pub interrupt_ns: Nanos,
    pub minor_faults: u64,
    pub major_faults: u64,
    pub library_calls: u64,
    /// How often and how long it was in each system call.
    pub syscalls: FlatMap<FunctionId, (u64, Nanos)>,
    /// It has taken part in the work of a traced runtime.
    pub works: bool,
    pub last_cpu: Option<u32>,
    pub ready_since: Nanos,
    pub migrations: u64,
    /// Its waits for the CPUs that it moved to.
    pub migration_ns: Nanos,
    pub analysed: Analysed,
    #[serde(skip)]
    pub aggregate: Option<Aggregate>,
}

impl ThreadUsage {
    /// The time in which it ran, or would have but for a CPU or for storage.
    pub fn active_ns(&self) -> Nanos {
        self.on_cpu_ns.saturating_add(self.runnable_ns).saturating_add(self.storage_ns)
    }

    /// How many threads it stands for.
    pub fn count(&self) -> u64 {
        self.aggregate.map_or(1, |aggregate| aggregate.threads)
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Phase {
    /// When `MPI_Init` returned.
    pub begun: Nanos,
    /// When it called `MPI_Finalize`.
    pub ended: Option<Nanos>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Usage {
    pub threads: Vec<ThreadUsage>,
    pub phases: Vec<Phase>,
    /// Waits for messages, by waiting and causing process.
    pub message_waits: FlatMap<(ProcessId, ProcessId), Nanos>,
}

/// A process of the parallel program.
pub(crate) struct Worker {
    pub process: ProcessId,
    pub threads: Vec<ThreadId>,
    /// The analysed time of its busiest thread.
    pub elapsed_ns: Nanos,
    pub hidden_ns: Nanos,
    /// The most that one thread spent in MPI.
    pub in_mpi_ns: Nanos,
    /// The most that one thread spent in its own code and in device calls.
    pub most_useful_ns: Nanos,
    pub split: TimeSplit,
}

/// Whether the analysed run begins when `function` returns.
#[inline]
pub(crate) fn starts_run(function: &schema::Function) -> bool {
    function.api().passes_messages() && function.role() == Role::Init
}

/// Whether it ends when `function` is called.
#[inline]
pub(crate) fn ends_run(function: &schema::Function) -> bool {
    (function.api(), function.role()) == (Api::Mpi, Role::Finalize)
}

impl Usage {
    /// The threads that have been seen.
    pub fn living(&self) -> impl Iterator<Item = (ThreadId, &ThreadUsage)> {
        (0..).map(ThreadId).zip(&self.threads).filter(|(_, thread)| thread.life.is_some())
    }

    #[inline(always)]
    pub fn thread(&mut self, id: ThreadId, definitions: &Definitions) -> &mut ThreadUsage {
        let thread = grown(&mut self.threads, id.index());
        if !thread.process.is_some() {
            thread.process = definitions.process_of(id);
            grown(&mut self.phases, thread.process.index());
        }
        thread
    }

    /// How long a thread has lived. 0 for a bystander.
    pub fn lifetime(&self, id: ThreadId) -> Nanos {
        self.threads.get(id.index()).and_then(|thread| thread.life).map_or(0, |(from, to)| to - from)
    }

    pub fn phase(&self, process: ProcessId) -> Phase {
        self.phases.get(process.index()).copied().unwrap_or_default()
    }

    /// Whether the process of `thread` has called `MPI_Finalize`.
    pub fn has_ended(&self, thread: ThreadId, definitions: &Definitions) -> bool {
        self.phase(definitions.process_of(thread)).ended.is_some()
    }

    pub fn event(&mut self, event: &Event, definitions: &Definitions) {
        match event.kind {
            Kind::Faults { minor, major } => {
                let thread = self.thread(event.thread, definitions);
                thread.minor_faults = thread.minor_faults.saturating_add(minor);
                thread.major_faults = thread.major_faults.saturating_add(major);
            }
            Kind::Wake { thread, .. } => self.thread(thread, definitions).ready_since = event.time,
            Kind::Switch { cpu, prev, state, next } => {
                self.thread(prev, definitions).ready_since =
                    if state == State::Runnable { event.time } else { Nanos::MAX };
                let next = self.thread(next, definitions);
                if next.last_cpu.replace(cpu).is_some_and(|last| last != cpu) {
                    next.migrations += 1;
                    next.migration_ns =
                        next.migration_ns.saturating_add(event.time.saturating_sub(next.ready_since));
                }
            }
            _ => {}
        }
    }

    #[inline(always)]
    pub fn slice(&mut self, slice: &Slice, definitions: &Definitions) {
        if self.add_running_slice(slice, definitions).is_none() {
            self.add_any_slice(*slice, definitions);
        }
    }

    /// The fast path, for a slice in the midst of the analysed run in which nothing holds its thread up.
    #[inline(always)]
    fn add_running_slice(&mut self, slice: &Slice, definitions: &Definitions) -> Option<()> {
        let api = match slice.scope {
            Scope::Code { .. } => Api::Unknown,
            Scope::Call(function) => Some(&definitions.functions[function])
                .filter(|function| !matches!(function.role(), Role::Init | Role::Finalize))?
                .api()
                .account(),
            Scope::Pool => Api::Openmp,
            Scope::Unknown => return None,
        };
        let thread = self.threads.get_mut(slice.thread.index())?;
        let (life, phase) = (thread.life.as_mut()?, self.phases.get(thread.process.index())?);
        let is_analysed = !slice.paused && phase.begun <= slice.from && phase.ended.is_none();
        (is_analysed && matches!(slice.sched, Sched::Running | Sched::Unknown)).then(|| {
            let ns = slice.to - slice.from;
            life.1 = slice.to;
            *(if slice.sched == Sched::Running { &mut thread.on_cpu_ns } else { &mut thread.unseen_ns }) +=
                ns;
            thread.analysed.time[api] += ns;
        })
    }

    #[inline(never)]
    fn add_any_slice(&mut self, slice: Slice, definitions: &Definitions) {
        let process = self.thread(slice.thread, definitions).process;
        let (thread, phase) = (&mut self.threads[slice.thread.index()], &mut self.phases[process.index()]);
        let ns = slice.to - slice.from;
        thread.life = Some((thread.life.map_or(slice.from, |life| life.0), slice.to));
        match slice.sched {
            Sched::Unknown => thread.unseen_ns += ns,
            Sched::Running => thread.on_cpu_ns += ns,
            Sched::Interrupted(_) => {
                (thread.on_cpu_ns, thread.interrupt_ns) = (thread.on_cpu_ns + ns, thread.interrupt_ns + ns)
            }
            Sched::Runnable(_) => thread.runnable_ns += ns,
            Sched::Asleep | Sched::Stalled => thread.blocked_ns += ns,
        }
        let (api, role) = match slice.scope {
            Scope::Call(function) => {
                (definitions.functions[function].api().account(), definitions.functions[function].role())
            }
            Scope::Pool => (Api::Openmp, Role::Other),
            Scope::Code { .. } | Scope::Unknown => (Api::Unknown, Role::Other),
        };
        if (api, role) == (Api::Mpi, Role::Finalize) {
            phase.ended.get_or_insert(slice.from);
        }
        let ns = slice.to.min(phase.ended.unwrap_or(Nanos::MAX)).saturating_sub(slice.from.max(phase.begun));
        if slice.paused || ns == 0 || (api, role) == (Api::Mpi, Role::Init) {
            return;
        }
        let (analysed, own) = (&mut thread.analysed, matches!(slice.scope, Scope::Code { .. }));
        *(if slice.scope == Scope::Unknown { &mut analysed.hidden_ns } else { &mut analysed.time[api] }) +=
            ns;
        match slice.sched {
            Sched::Interrupted(name) if own => *analysed.interrupt_ns.entry(name).or_default() += ns,
            Sched::Runnable(holder) if slice.scope != Scope::Pool => {
                let lost = analysed.preempted.entry(holder).or_default();
                *lost = (lost.0 + if own || slice.scope == Scope::Unknown { ns } else { 0 }, lost.1 + ns);
            }
            Sched::Asleep | Sched::Stalled if own || role == Role::FileIo => {
                let slept = analysed.blocked.entry(slice.syscall).or_default();
                *slept =
                    (slept.0 + 1, slept.1 + ns, slept.2 + if slice.sched == Sched::Stalled { ns } else { 0 });
            }
            _ => {}
        }
    }

    #[inline(always)]
    pub fn call(&mut self, call: &Call, definitions: &Definitions) {
        let (function, thread) =
            (&definitions.functions[call.origin.function], self.thread(call.origin.thread, definitions));
        if !matches!(function.api(), Api::Syscall | Api::Unknown) {
            thread.library_calls = thread.library_calls.saturating_add(1);
            thread.works |= function.role() != Role::Other;
        } else if !call.paused {
            add_pair(thread.syscalls.entry(call.origin.function), (1, call.exit - call.origin.time));
        }
        let process = thread.process;
        if starts_run(function) {
            self.begin_run(process, call.exit);
        }
    }

    #[cold]
    fn begin_run(&mut self, process: ProcessId, begun: Nanos) {
        self.phases[process.index()] = Phase { begun, ended: None };
        let own = self.threads.iter_mut().filter(|thread| thread.process == process);
        own.for_each(|thread| thread.analysed = Analysed::default());
    }

    /// Whether `sleep` has a length, and lies in the analysed run.
    pub fn is_analysed(&self, sleep: &Sleep, definitions: &Definitions) -> bool {
        let process = definitions.process_of(sleep.origin.thread);
        let Phase { begun, ended } = self.phase(process);
        !sleep.paused && sleep.ns > 0 && (begun..ended.unwrap_or(Nanos::MAX)).contains(&sleep.origin.time)
    }

    pub fn sleep(&mut self, sleep: &Sleep, definitions: &Definitions) {
        let is_analysed = self.is_analysed(sleep, definitions);
        let thread = self.thread(sleep.origin.thread, definitions);
        match sleep.kind {
            SleepKind::Storage | SleepKind::Fault => {
                add(&mut thread.storage_ns, sleep.ns);
                if is_analysed {
                    add(thread.analysed.on_storage.entry(sleep.origin.function).or_default(), sleep.ns);
                }
            }
            // `vfork` waits uninterruptibly, and not for storage.
            SleepKind::Join if is_analysed => {
                _ = thread.analysed.on_storage.entry(sleep.origin.function).or_default()
            }
            SleepKind::Other
            | SleepKind::Timer
            | SleepKind::Condition
            | SleepKind::Join
            | SleepKind::Request => {}
            _ => add(&mut thread.held_up_ns, if sleep.is_for_thread() { sleep.ns } else { 0 }),
        }
    }

    pub fn counted(&mut self, counted: &Counted, definitions: &Definitions) {
        let (thread, function) = (self.thread(counted.origin.thread, definitions), counted.origin.function);
        thread.works |= definitions.functions[function].role() != Role::Other;
        if definitions.functions[function].api() == Api::Syscall {
            add_pair(thread.syscalls.entry(function), (counted.count, counted.wait_ns));
        }
        let analysed = &mut thread.analysed;
        let waited = counted.wait_ns.min(analysed.time[Api::Unknown]);
        if waited > 0 {
            analysed.time[Api::Unknown] -= waited;
            add(&mut analysed.time[Api::Openmp], waited);
            add(&mut analysed.waits[Api::Openmp], waited);
            add(analysed.brief_waits.entry(function).or_default(), waited);
        }
    }

    pub fn polls(&mut self, polls: &Polls, definitions: &Definitions) {
        let thread = self.thread(polls.origin.thread, definitions);
        (thread.library_calls, thread.works) = (thread.library_calls.saturating_add(polls.count), true);
        let time = &mut thread.analysed.time;
        let moved = if polls.paused { 0 } else { polls.misplaced_ns.min(time[Api::Unknown]) };
        time[Api::Unknown] -= moved;
        time[definitions.functions[polls.origin.function].api()] += moved;
    }

    /// The part of `wait` that lies in the analysed run.
    #[inline(always)]
    pub fn wait(&mut self, wait: &Wait, definitions: &Definitions) -> Option<Wait> {
        let process = self.thread(wait.origin.thread, definitions).process;
        let (phase, mut wait) = (self.phases[process.index()], *wait);
        let analysed = &mut self.threads[wait.origin.thread.index()].analysed;
        if wait.kind == WaitKind::WaitAtFinalize {
            analysed.time[Api::Mpi] = analysed.time[Api::Mpi].saturating_add(wait.ns);
        } else if phase.ended.is_some_and(|ended| wait.to > ended) || wait.to <= phase.begun {
            return None;
        } else if wait.from < phase.begun {
            (wait.from, wait.ns) = (phase.begun, wait.to - phase.begun);
        }
        let waited = &mut analysed.waits[wait.kind.api()];
        *waited = waited.saturating_add(wait.ns);
        if wait.kind <= WaitKind::LateReceiver {
            analysed.first_receive_ns.get_or_insert(if wait.kind == WaitKind::LateReceiver {
                0
            } else {
                wait.ns
            });
            add(self.message_waits.entry((process, definitions.process_of(wait.cause))), wait.ns);
        }
        Some(wait)
    }

    /// The processes that use a traced API, with the threads that do. Launchers and idle helpers are none.
    pub fn workers(&self) -> Vec<Worker> {
        self.group(|_, thread| thread.works)
    }

    pub fn group(&self, wanted: impl Fn(ThreadId, &ThreadUsage) -> bool) -> Vec<Worker> {
        let threads = self.threads.iter().enumerate().map(|(id, thread)| (ThreadId(id as u32), thread));
        let mut threads: Vec<_> =
            threads.filter(|(id, thread)| thread.life.is_some() && wanted(*id, thread)).collect();
        threads.sort_by_key(|(id, thread)| (thread.process, *id));
        threads.chunk_by(|a, b| a.1.process == b.1.process).map(Worker::of).collect()
    }
}

impl Worker {
    fn of(threads: &[(ThreadId, &ThreadUsage)]) -> Self {
        let mut figures = Figures::default();
        threads.iter().for_each(|(_, thread)| figures.merge(&thread.analysed.figures()));
        let at_once = most_at_once(threads.iter().map(|(_, thread)| *thread));
        Self {
            process: threads[0].1.process,
            threads: threads.iter().map(|(id, _)| *id).collect(),
            elapsed_ns: figures.elapsed_ns,
            hidden_ns: figures.hidden_ns,
            in_mpi_ns: figures.in_mpi_ns,
            most_useful_ns: figures.most_useful_ns,
            split: TimeSplit { threads: at_once, ..figures.split },
        }
    }
}

/// The most of `threads` that were alive at one time.
fn most_at_once<'a>(threads: impl Iterator<Item = &'a ThreadUsage>) -> u32 {
    let (mut most, mut changes) = (0, Vec::new());
    for thread in threads {
        match (thread.aggregate, thread.life) {
            (Some(aggregate), _) => most = aggregate.at_once.max(most),
            (None, Some((from, to))) => changes.extend([(from, 1), (to, -1)]),
            (None, None) => {}
        }
    }
    changes.sort_unstable();
    let alive = changes.iter().scan(0, |alive: &mut i32, (_, change)| {
        *alive += change;
        Some(alive.unsigned_abs())
    });
    alive.fold(most, u32::max)
}
