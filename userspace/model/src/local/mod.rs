//! Follows what happens within processes: calls, scheduler states, OpenMP teams and device commands.
//!
//! It needs no event of another process, apart from the scheduler's. Whatever involves a peer goes to [`Peers`].

mod calls;
mod device;
mod gaps;
mod handovers;
mod openmp;
mod plain_call;
mod polls;
mod scheduler;
mod sleeps;
mod status;
mod threads;

use rustc_hash::FxHashMap;
use weft_proto::*;

use self::device::Devices;
use self::gaps::Gaps;
pub use self::gaps::hides_waits;
use self::openmp::OpenMp;
use self::scheduler::Cpu;
use self::threads::{Op, Process, Thread};
use crate::grown;
use crate::in_use::InUse;
use crate::mpi_event::{MpiEvent, MpiKind};
use crate::output::*;
use crate::reorder::{Item, MAX_HOLD_NS, ReorderBuffer};

/// Takes the MPI events: a matcher, or a log for one that runs later.
pub(crate) trait Peers {
    fn push(&mut self, event: &MpiEvent, buffer: &mut ReorderBuffer, definitions: &Definitions);

    /// A process has left `MPI_Init`, so its rank may have become known.
    fn initialised(&mut self, _: &Definitions) {}

    /// Takes a slice, which need not go through `buffer` if that is empty.
    #[inline(always)]
    fn slice(&mut self, slice: &Slice, buffer: &mut ReorderBuffer) {
        buffer.push(Item::Slice(*slice));
    }

    /// The same for a call.
    #[inline(always)]
    fn call(&mut self, call: &Call, buffer: &mut ReorderBuffer) {
        buffer.push(Item::Call(*call));
    }

    /// And for a region.
    fn region(&mut self, region: &Region, buffer: &mut ReorderBuffer) {
        buffer.push(Item::Region(region.clone()));
    }

    /// What is in `buffer` will get no more dependencies unless it is held, so it may go out.
    #[inline(always)]
    fn flush(&mut self, _: &mut ReorderBuffer) {}
}

/// Everything that is still open within the processes, as of the last event.
#[derive(Default)]
pub(crate) struct Local<P> {
    start: Nanos,
    /// Events before `start` were left out.
    cut: bool,
    /// Each host's events may begin at a different time.
    staggered: bool,
    /// The time of the last event.
    now: Nanos,
    threads: Vec<Thread>,
    processes: Vec<Process>,
    cpus: FxHashMap<(HostId, u32), Cpu>,
    /// For each host, how many gaps now hide its scheduler events.
    sched_gaps: Vec<u32>,
    openmp: OpenMp,
    devices: Devices,
    gaps: Gaps,
    next_expiry: Nanos,
    pub buffer: ReorderBuffer,
    pub peers: P,
}

/// Whether each host's events may begin at a different time, as in flight recordings.
fn is_staggered(trace: &Trace) -> bool {
    trace.files().iter().any(|file| file.ending.is_some_and(|end| end.events_from_ns != 0))
}

/// Whether events before the selected ones are missing.
pub(crate) fn is_cut(trace: &Trace) -> bool {
    is_staggered(trace) || trace.span().0 > trace.whole_span().0
}

impl<P: Peers> Local<P> {
    /// For a recording that began at `start`.
    pub fn new(start: Nanos, peers: P) -> Self {
        let Local::<()> { threads, processes, cpus, sched_gaps, openmp, devices, gaps, buffer, .. } =
            Local::default();
        let (cut, staggered, now, next_expiry) = Default::default();
        Self {
            start,
            cut,
            staggered,
            now,
            threads,
            processes,
            cpus,
            sched_gaps,
            openmp,
            devices,
            gaps,
            next_expiry,
            buffer,
            peers,
        }
    }

    /// For the selected processes of `trace` that are `wanted`.
    pub fn for_trace(trace: &Trace, wanted: impl Fn(ProcessId) -> bool, peers: P) -> Self {
        let (definitions, mut local) = (trace.definitions(), Self::new(trace.span().0, peers));
        local.cut = is_cut(trace);
        local.staggered = is_staggered(trace);
        for (id, _) in definitions.processes.iter() {
            grown(&mut local.processes, id.index()).excluded = !(trace.selects(id) && wanted(id));
        }
        for event in trace.losses() {
            if let Kind::Lost { span_ns, .. } = event.kind {
                local.gaps.announce(&event, span_ns, definitions);
            }
        }
        local
    }

    /// Ends every thread's slice at `now`, before which no event is still to come.
    pub fn cut_slices(&mut self, now: Nanos) {
        self.living().into_iter().for_each(|id| self.cut_slice(id, now));
    }

    /// Ends all that is open at `end`.
    pub fn finish(&mut self, end: Nanos, definitions: &Definitions) {
        self.catch_up(end, definitions);
        self.living().into_iter().for_each(|id| self.end_thread(id, end, definitions));
        self.devices.finish(&mut self.buffer);
    }

    /// Adds the ids that it still names. A process's open regions count only while it `is_running`.
    pub fn mark(&self, is_running: impl Fn(ProcessId) -> bool, used: &mut InUse) {
        for id in self.living() {
            let thread = &self.threads[id.index()];
            used.threads.insert(id);
            if let Sched::Runnable(holder) = thread.sched {
                used.threads.insert(holder);
            }
            used.threads.extend(thread.sleep.as_ref().map(|open| open.sleep.woken.thread));
            used.threads.extend(thread.idle.map(|(_, fork)| fork.thread));
            used.threads.extend(thread.released.map(|(_, need)| need.met.thread));
        }
        used.threads.extend(self.cpus.values().map(|cpu| cpu.holder));
        used.processes.extend(self.gaps.awaited_processes());
        self.buffer.mark(used);
        self.openmp.mark(is_running, used);
    }

    /// Forgets the threads and processes that `folding` has replaced in `definitions`.
    pub fn fold(&mut self, folding: &Folding, definitions: &Definitions) {
        folding.threads.keys().for_each(|id| *grown(&mut self.threads, id.index()) = Thread::default());
        folding.processes.keys().for_each(|id| *grown(&mut self.processes, id.index()) = Process::default());
        folding.processes.values().for_each(|id| grown(&mut self.processes, id.index()).excluded = true);
        for process in &mut self.processes {
            process.last_handover.thread = folding.thread(process.last_handover.thread);
            process.asks_for_gil = folding.thread(process.asks_for_gil);
            process.last_task_end.thread = folding.thread(process.last_task_end.thread);
        }
        self.openmp.fold(folding);
        self.devices.fold(folding, definitions);
        self.gaps.fold(folding, definitions);
    }

    pub(crate) fn living(&self) -> Vec<ThreadId> {
        self.processes.iter().flat_map(|process| &process.threads).copied().collect()
    }

    /// Does what falls due by `now`.
    #[inline]
    pub fn catch_up(&mut self, now: Nanos, definitions: &Definitions) {
        self.now = now;
        if self.gaps.is_due(now, definitions) {
            self.cross_edges(now, definitions);
        }
        if now >= self.next_expiry {
            self.next_expiry = now.saturating_add(MAX_HOLD_NS / 4);
            self.devices.expire(now, &mut self.buffer);
        }
    }

    /// Takes the next event.
    #[inline]
    pub fn push(&mut self, event: &Event, definitions: &Definitions) {
        let (time, id) = (event.time, event.thread);
        self.catch_up(time, definitions);
        let is_plain = self.threads.get(id.index()).is_some_and(|it| {
            it.since.is_some() && (it.sched != Sched::Unknown || !definitions.hosts[event.host].switches)
        });
        if !(is_plain && self.apply_call_event(event, definitions)) {
            self.apply(event, definitions);
        }
    }

    /// Takes the events that make up most of a trace, and returns whether `event` is one.
    fn apply_call_event(&mut self, event: &Event, definitions: &Definitions) -> bool {
        let (time, id) = (event.time, event.thread);
        match event.kind {
            Kind::Enter { function, site, stack, entry } => {
                self.enter(Origin { thread: id, time, function, site, stack }, entry, definitions)
            }
            Kind::Exit { function, result, outcome } => {
                self.exit(id, time, function, result, outcome, definitions)
            }
            Kind::Fork { team, body, requested } => self.fork(id, team, body, requested),
            Kind::WorkBegin { team, body } => self.begin_work(id, time, team, body, definitions),
            Kind::WorkEnd { .. } => self.end_work(id, time, definitions),
            ref other => match MpiKind::of_step(other) {
                Some((step, bytes)) => self.mpi_step(id, Bytes(bytes), step, definitions),
                None => return false,
            },
        }
        true
    }

    #[inline(never)]
    fn apply(&mut self, event: &Event, definitions: &Definitions) {
        let Event { time, host, thread: id, kind } = *event;
        match kind {
            Kind::Switch { cpu, prev, state, next } => {
                self.switch(time, (host, cpu), prev, state, next, definitions)
            }
            Kind::Wake { waker, thread, target_cpu, .. } => {
                self.wake(time, thread, target_cpu, definitions);
                self.note_waker(thread, Point { time, thread: waker }, definitions);
            }
            Kind::Interrupt { cpu, name, span_ns, .. } => self.interrupt(time, (host, cpu), name, span_ns),
            Kind::Executed { queue, command, timing, fit, start, end, .. } => {
                let [start, end] = [start, end].map(|at| definitions.device_to_trace(host, fit, at));
                if let Some(serial) = self.devices.serial(definitions.queues[queue].process_id(), command) {
                    // Whatever a clock says, the command had ended when the host learned of it.
                    let end = end.min(time.saturating_add(definitions.fits[fit].error_ns.min(MAX_HOLD_NS)));
                    self.devices.executed(
                        serial,
                        Run { timing, start: start.min(end), end },
                        time,
                        &mut self.buffer,
                    );
                }
            }
            // It says nothing of the thread that carries it.
            Kind::Resident { .. } | Kind::KernelStack { .. } => {}
            Kind::Lost { span_ns, .. } if !id.is_some() => self.lose(event, span_ns, definitions),
            _ if !self.admit(id, time, matches!(kind, Kind::ThreadBegin { .. }), definitions) => {}
            Kind::Lost { span_ns, .. } => self.lose(event, span_ns, definitions),
            Kind::Blocked { on, object, stack, kernel } => self.block(id, time, on, (object, stack, kernel)),
            Kind::Woken { by } => self.note_channel(id, by),
            Kind::ThreadBegin { state, cpu } => {
                self.threads[id.index()].is_new = state == State::Runnable;
                // Scheduler events that came first know better than a reading of /proc.
                if self.threads[id.index()].sched == Sched::Unknown && definitions.hosts[host].switches {
                    if state == State::Running {
                        self.displace_holder(time, (host, cpu), id, definitions);
                    }
                    self.schedule(id, time, Sched::Unknown, state, (state == State::Running).then_some(cpu));
                }
            }
            _ => {
                let thread = &mut self.threads[id.index()];
                if thread.sched == Sched::Unknown
                    && definitions.hosts[host].switches
                    && kind != (Kind::ThreadEnd {})
                {
                    thread.sched = Sched::Running;
                }
                if !self.apply_call_event(event, definitions) {
                    self.apply_to_thread(id, time, kind, definitions);
                }
            }
        }
    }

    fn apply_to_thread(&mut self, id: ThreadId, time: Nanos, kind: Kind, definitions: &Definitions) {
        let process = self.threads[id.index()].process;
        let here = Origin { thread: id, time, ..Default::default() };
        match kind {
            Kind::Polls { function, count, busy_ns, span_ns, .. } if definitions.is_counted(&kind) => {
                let origin =
                    Origin { thread: id, time: time.saturating_sub(span_ns), function, ..Default::default() };
                let paused = self.process_mut(id).paused;
                self.buffer.push(Item::Counted(Counted {
                    origin,
                    count,
                    wait_ns: busy_ns.min(span_ns),
                    paused,
                }));
            }
            Kind::Polls { function, site, count, busy_ns, span_ns } => {
                let origin = Origin { time: time.saturating_sub(span_ns), function, site, ..here };
                self.polls(origin, time, count.min(u32::MAX.into()), busy_ns, definitions);
            }
            Kind::Control { level } => {
                for thread in self.threads_of(process) {
                    self.cut_slice(thread, time);
                    self.end_idle(thread, time);
                }
                let process = self.process_mut(id);
                if std::mem::replace(&mut process.paused, level == 0) {
                    process.begun = Some(time);
                }
            }
            Kind::Dropped { request, cancelled } => {
                self.tell_peers(here, 0, MpiKind::Dropped { request, cancelled }, definitions)
            }
            Kind::Probed { comm, peer, tag } => {
                self.mpi_step(id, Bytes(0), MpiKind::Probed { comm, peer, tag }, definitions)
            }
            Kind::Moved { bytes } => _ = self.inside_call(id, time, bytes),
            Kind::TaskBegin { body } => self.begin_task(id, time, body, definitions),
            Kind::TaskEnd { .. } => self.end_task(id, time, definitions),
            Kind::Lock { lock } => match self.threads[id.index()].call_mut() {
                Some(call) if call.role == Role::LockRelease => {
                    self.openmp.release(process, lock, call.origin.point())
                }
                Some(_) => self.defer(id, Op::Acquires(lock)),
                None => {}
            },
            Kind::Enqueue { queue, command, kind, name, bytes, memory, blocking } => {
                let (origin, paused) = (self.inside_call(id, time, bytes), self.process_mut(id).paused);
                let (after, run) = (Vec::new(), None);
                let command = Command {
                    serial: 0,
                    id: command,
                    origin,
                    queue,
                    kind,
                    name,
                    bytes,
                    memory,
                    blocking,
                    group: None,
                    after,
                    run,
                    paused,
                };
                let serial = self.devices.enqueue(process, command, definitions, &mut self.buffer);
                self.defer(id, Op::Enqueued(serial));
                if blocking {
                    self.defer(id, Op::Awaits(serial));
                }
            }
            Kind::Depends { command } => {
                let Some(other) = self.devices.serial(process, command) else { return };
                match self.threads[id.index()].just_enqueued() {
                    Some(serial) => self.devices.depend(serial, other),
                    None => self.defer(id, Op::Awaits(other)),
                }
            }
            Kind::DeviceCollective { comm } => self.threads[id.index()]
                .just_enqueued()
                .into_iter()
                .for_each(|it| self.devices.set_group(it, comm)),
            Kind::AwaitQueue { queue } => {
                self.threads[id.index()].ops.extend(self.devices.drain(queue).map(Op::Awaits))
            }
            Kind::ThreadEnd {} => self.end_thread(id, time, definitions),
            Kind::SyscallEnter { function } => {
                self.cut_slice(id, time);
                self.end_syscall(id, time, true, false);
                self.threads[id.index()].syscall = Some(Origin { function, ..here });
            }
            Kind::SyscallExit { result, .. } => {
                self.cut_slice(id, time);
                self.end_syscall(id, time, false, (-4095..0).contains(&result));
            }
            Kind::Accessed { access, file, stack, bytes } => {
                self.access(Origin { stack, ..here }, access, file, bytes)
            }
            Kind::Sample { stack, in_kernel, .. } => {
                self.buffer.push(Item::Sample(self.sample(id, time, stack, in_kernel, definitions)))
            }
            Kind::Counter { counter, stack, count } => {
                let sample = self.sample(id, time, stack, false, definitions);
                self.buffer.push(Item::Counter(CounterSample { sample, counter, count }))
            }
            _ => {}
        }
    }
}
