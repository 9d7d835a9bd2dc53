//! Hands each event to the part of the model that it concerns.

use rustc_hash::FxHashMap;
use weft_proto::*;

use crate::collectives::{Collectives, Start};
use crate::device::Devices;
use crate::gaps::Gaps;
use crate::grown;
use crate::line::{Item, Line, MAX_HOLD_NS};
use crate::messages::{Context, Envelope, Messages};
use crate::openmp::OpenMp;
use crate::output::*;
use crate::ranks::{Ranks, Slot};
use crate::scheduler::Cpu;
use crate::threads::{Op, Process, Thread};

/// Everything that is still open in a trace, as of the last event.
#[derive(Default)]
pub struct Model {
    pub(crate) start: Nanos,
    /// Events before `start` were left out.
    pub(crate) cut: bool,
    /// Each host's events may begin at a different time.
    pub(crate) staggered: bool,
    /// Definitions may still change.
    live: bool,
    pub(crate) threads: Vec<Thread>,
    pub(crate) processes: Vec<Process>,
    pub(crate) cpus: FxHashMap<(HostId, u32), Cpu>,
    /// For each host, how many gaps now hide its scheduler events.
    pub(crate) deaf: Vec<u32>,
    pub(crate) line: Line,
    pub(crate) ranks: Ranks,
    pub(crate) messages: Messages,
    pub(crate) collectives: Collectives,
    pub(crate) openmp: OpenMp,
    pub(crate) devices: Devices,
    pub(crate) gaps: Gaps,
    next_chores: Nanos,
    known_processes: usize,
}

/// Runs a model over the selected part of `trace`.
pub fn read(trace: &Trace, observer: &mut impl Observer) {
    let (mut model, definitions) = (Model::for_trace(trace), trace.definitions());
    trace.events().for_each(|event| model.push(&event, definitions, observer));
    model.finish(trace.span().1, definitions, observer);
}

impl Model {
    /// A model of a recording that began at `start`, and is still going on.
    pub fn live(start: Nanos) -> Self {
        Self { start, live: true, ..Default::default() }
    }

    /// A model for the selected events of `trace`. If some were lost, it reads them once to find where.
    pub fn for_trace(trace: &Trace) -> Self {
        let (definitions, start) = (trace.definitions(), trace.span().0);
        let staggered =
            trace.files().iter().any(|file| file.ending.is_some_and(|end| end.events_from_ns != 0));
        let mut model =
            Self { start, cut: staggered || start > trace.whole_span().0, staggered, ..Default::default() };
        for (id, _) in definitions.processes.iter() {
            grown(&mut model.processes, id.index()).excluded = !trace.selects(id);
            model.slot(id, definitions);
        }
        model.ranks.all.iter_mut().for_each(|rank| rank.uncertain |= model.cut);
        if trace.files().iter().any(|file| file.lost_events > 0) {
            for event in trace.events() {
                if let Kind::Lost { span_ns, .. } = event.kind {
                    model.gaps.announce(&event, span_ns, definitions);
                }
            }
        }
        model
    }

    /// Collective calls whose other members could not be identified.
    pub fn unmatched_collectives(&self) -> u64 {
        self.collectives.unmatched
    }

    #[inline]
    pub(crate) fn slot(&mut self, id: ProcessId, definitions: &Definitions) -> Option<Slot> {
        let process = grown(&mut self.processes, id.index());
        if process.slot.is_none() && !process.excluded && definitions.processes[id].traced {
            process.slot = self.ranks.register(id, definitions);
        }
        process.slot
    }

    /// Picks up the ranks that have become known.
    pub(crate) fn find_ranks(&mut self, definitions: &Definitions) {
        self.known_processes = definitions.processes.bound();
        if self.live {
            definitions.processes.iter().for_each(|(id, _)| _ = self.slot(id, definitions));
        }
    }

    pub(crate) fn mpi<'a>(
        &'a mut self,
        definitions: &'a Definitions,
    ) -> (&'a mut Messages, &'a mut Collectives, Context<'a>) {
        (
            &mut self.messages,
            &mut self.collectives,
            Context { ranks: &mut self.ranks, line: &mut self.line, definitions },
        )
    }

    /// Takes the next event.
    #[inline]
    pub fn push(&mut self, event: &Event, definitions: &Definitions, observer: &mut impl Observer) {
        self.apply(event, definitions);
        self.line.deliver(event.time, definitions, observer);
    }

    /// Brings the results up to `now`, before which no event is still to come.
    pub fn advance(&mut self, now: Nanos, definitions: &Definitions, observer: &mut impl Observer) {
        self.catch_up(now, definitions);
        self.find_ranks(definitions);
        self.living().into_iter().for_each(|id| self.cut_slice(id, now));
        self.line.deliver(now, definitions, observer);
    }

    /// Ends all that is open at `end`, and gives the last results.
    pub fn finish(&mut self, end: Nanos, definitions: &Definitions, observer: &mut impl Observer) {
        self.catch_up(end, definitions);
        self.living().into_iter().for_each(|id| self.end_thread(id, end, definitions));
        let (messages, _, mut context) = self.mpi(definitions);
        (0..context.ranks.all.len()).for_each(|slot| messages.gap(slot, &mut context));
        self.devices.finish(&mut self.line);
        self.line.deliver(Nanos::MAX, definitions, observer);
    }

    pub(crate) fn living(&self) -> Vec<ThreadId> {
        self.processes.iter().flat_map(|process| &process.threads).copied().collect()
    }

    #[inline]
    pub(crate) fn catch_up(&mut self, now: Nanos, definitions: &Definitions) {
        if self.known_processes != definitions.processes.bound() {
            self.find_ranks(definitions);
        }
        if self.gaps.is_due(now, definitions) {
            self.cross_edges(now, definitions);
        }
        if now >= self.next_chores {
            self.next_chores = now.saturating_add(MAX_HOLD_NS / 4);
            self.devices.expire(now, &mut self.line);
        }
    }

    fn apply(&mut self, event: &Event, definitions: &Definitions) {
        let Event { time, host, thread: id, kind } = *event;
        self.catch_up(time, definitions);
        match kind {
            Kind::Switch { cpu, prev, state, next } => {
                self.switch(time, (host, cpu), prev, state, next, definitions)
            }
            Kind::Wake { thread, target_cpu, .. } => self.wake(time, thread, target_cpu, definitions),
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
                        &mut self.line,
                    );
                }
            }
            Kind::Lost { span_ns, .. } if !id.is_some() => self.lose(event, span_ns, definitions),
            _ if !self.admit(id, time, matches!(kind, Kind::ThreadBegin { .. }), definitions) => {}
            Kind::Lost { span_ns, .. } => self.lose(event, span_ns, definitions),
            Kind::ThreadBegin { state, cpu } => {
                // Scheduler events that came first know better than a reading of /proc.
                if self.threads[id.index()].sched == Sched::Unknown && definitions.hosts[host].switches {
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
                self.apply_to_thread(id, time, kind, definitions);
            }
        }
    }

    fn apply_to_thread(&mut self, id: ThreadId, time: Nanos, kind: Kind, definitions: &Definitions) {
        let process = self.threads[id.index()].process;
        let here = Origin { thread: id, time, ..Default::default() };
        match kind {
            Kind::Enter { function, site, stack, entry } => {
                self.enter(Origin { function, site, stack, ..here }, entry, definitions)
            }
            Kind::Exit { function, result, outcome } => {
                self.exit(id, time, function, result, outcome, definitions)
            }
            Kind::Polls { function, count, busy_ns, span_ns, .. } if definitions.is_counted(&kind) => {
                let origin =
                    Origin { thread: id, time: time.saturating_sub(span_ns), function, ..Default::default() };
                let paused = self.process_mut(id).paused;
                self.line.push(Item::Counted(Counted {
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
            Kind::Send { comm, peer, tag, bytes, request } => {
                let origin = self.inside_call(id, time, bytes);
                self.send(origin, Envelope { comm, source: peer, tag }, bytes, request, definitions);
            }
            Kind::Post { comm, peer, tag, request } => {
                let origin = self.inside_call(id, time, Bytes(0));
                self.post(origin, Envelope { comm, source: peer, tag }, request, definitions);
            }
            Kind::Received { request, peer, tag, bytes } => {
                self.defer(id, Op::Received { request, peer, tag, bytes })
            }
            Kind::Completed { request } => self.defer(id, Op::Completed(request)),
            Kind::Dropped { request, cancelled } => self.drop_request(id, request, cancelled, definitions),
            Kind::Probed { comm, peer, tag } => {
                self.defer(id, Op::Probed(Envelope { comm, source: peer, tag }))
            }
            Kind::Collective { comm, pattern, root, sent, received, request } => {
                self.inside_call(id, time, sent);
                let (origin, blocking) = (self.inside_call(id, time, received), !request.is_some());
                let bytes = sent.known().max(received.known()).unwrap_or(0);
                if comm.is_some() {
                    self.start_collective(
                        Start { origin, comm, pattern, root, bytes, blocking },
                        request,
                        definitions,
                    );
                } else {
                    self.collectives.unmatched += 1;
                }
            }
            Kind::Moved { bytes } => _ = self.inside_call(id, time, bytes),
            Kind::Fork { team, body, requested } => self.fork(id, team, body, requested),
            Kind::WorkBegin { team, body } => self.begin_work(id, time, team, body, definitions),
            Kind::WorkEnd { .. } => self.end_work(id, time, definitions),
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
                    after,
                    run,
                    paused,
                };
                let serial = self.devices.enqueue(process, command, definitions, &mut self.line);
                self.defer(id, Op::Enqueued(serial));
                if blocking {
                    self.defer(id, Op::Awaits(serial));
                }
            }
            Kind::Depends { command } => {
                let Some(other) = self.devices.serial(process, command) else { return };
                let thread = &self.threads[id.index()];
                let own = thread
                    .ops
                    .get(thread.frames.last().map_or(0, |call| call.first_op)..)
                    .unwrap_or_default();
                match own.iter().rev().take(2).find(|op| matches!(op, Op::Enqueued(_))) {
                    Some(&Op::Enqueued(serial)) => self.devices.depend(serial, other),
                    _ => self.defer(id, Op::Awaits(other)),
                }
            }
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
            Kind::Sample { stack, in_kernel, .. } => {
                let (thread, owner) = (&self.threads[id.index()], &self.processes[process.index()]);
                let scope = if owner.blind == [0; 6] { thread.scope() } else { Scope::Unknown };
                let faulting =
                    in_kernel && thread.syscall.is_none() && definitions.hosts[thread.host].syscalls;
                self.line.push(Item::Sample(Sample {
                    thread: id,
                    time,
                    stack,
                    scope,
                    faulting,
                    paused: owner.paused,
                }));
            }
            _ => {}
        }
    }
}
