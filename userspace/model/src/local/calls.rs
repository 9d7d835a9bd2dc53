//! Nests a thread's calls, and settles what each one did when it ends.

use weft_proto::*;

use super::threads::{Frame, Op, Shape};
use super::{Local, Peers};
use crate::mpi_event::{CallEnd, MpiEvent, MpiKind};
use crate::output::*;
use crate::reorder::{PendingSync, SyncId};

const MAX_DEPTH: usize = 1024;
const MAX_OPS: usize = 1 << 20;

/// Whether a call sends, receives, starts, waits or is a collective of MPI's. Only these have fast paths.
#[inline(always)]
pub(super) fn is_mpi_communication(api: Api, role: Role) -> bool {
    api.passes_messages() && matches!(role, Role::PointToPoint | Role::Start | Role::Wait | Role::Collective)
}

impl<P: Peers> Local<P> {
    #[inline(always)]
    pub(crate) fn push_frame(&mut self, mut frame: Frame, definitions: &Definitions) -> &mut Frame {
        let (id, time) = (frame.origin.thread, frame.origin.time);
        if self.threads[id.index()].frames.len() >= MAX_DEPTH {
            self.abandon_frames(id, 0, time, definitions);
        }
        let thread = &mut self.threads[id.index()];
        let outer = thread.frames.last();
        if let Some(outer) = outer {
            (frame.within, frame.seat) = (outer.within, outer.seat);
        }
        // An operator that another one calls is a detail of that one.
        if frame.api.is_phase()
            && !(frame.api == Api::Operator && outer.is_some_and(|it| it.api == Api::Operator))
        {
            frame.within = frame.origin.function;
        }
        (frame.first_op, frame.resumed, thread.lost) = (thread.ops.len(), time, false);
        frame.paused = self.processes[thread.process.index()].paused;
        thread.frames.push(frame)
    }

    /// Takes off the innermost frame of `level`. Those inside it have ended unseen.
    pub(crate) fn pop_frame(
        &mut self,
        id: ThreadId,
        time: Nanos,
        level: Level,
        definitions: &Definitions,
    ) -> Option<Frame> {
        let depth = self.threads[id.index()].frames.depth_of(level)?;
        self.abandon_frames(id, depth + 1, time, definitions);
        self.threads[id.index()].frames.pop_inside(depth)
    }

    #[inline]
    pub(crate) fn abandon_frames(
        &mut self,
        id: ThreadId,
        depth: usize,
        time: Nanos,
        definitions: &Definitions,
    ) {
        while let Some(frame) = self.threads[id.index()].frames.pop_inside(depth) {
            if frame.shape == Shape::Call {
                self.end_call(Frame { partial: true, ..frame }, None, time, false, definitions);
            }
        }
    }

    #[inline(always)]
    pub(crate) fn enter(&mut self, origin: Origin, entry: Entry, definitions: &Definitions) {
        let (id, function) = (origin.thread, &definitions.functions[origin.function]);
        let (api, role) = (function.api(), function.role());
        let process = self.threads[id.index()].process;
        self.first_call(process, definitions);
        // What a thread did before its first call is known only now: it was in none.
        let thread = &mut self.threads[id.index()];
        thread.lost &= entry == Entry::AlreadyOpen || !self.cut;
        self.cut_slice(id, origin.time);
        if role == Role::Finalize && api == Api::Mpi {
            self.threads_of(process).into_iter().for_each(|worker| self.end_idle(worker, origin.time));
        }
        if role == Role::WorkShare {
            self.enter_work_share(origin, definitions);
        }
        let partial = entry == Entry::AlreadyOpen;
        self.push_frame(Frame { origin, api, role, partial, ..Default::default() }, definitions);
        if role == Role::Finalize && api == Api::Mpi && !partial {
            self.mpi_step(id, Bytes(0), MpiKind::Finalize, definitions);
        }
    }

    /// A process that joined late may have received, unseen, what was sent to it before this.
    #[inline]
    pub(crate) fn first_call(&mut self, process: ProcessId, definitions: &Definitions) {
        if !std::mem::replace(&mut self.processes[process.index()].has_called, true)
            && (definitions.processes[process].joined_late || self.staggered)
        {
            self.lose_messages(process, definitions);
        }
    }

    #[inline(always)]
    pub(crate) fn exit(
        &mut self,
        id: ThreadId,
        time: Nanos,
        function: FunctionId,
        result: i32,
        outcome: Outcome,
        definitions: &Definitions,
    ) {
        self.cut_slice(id, time);
        let frames = &mut self.threads[id.index()].frames;
        if let Some(top) = frames.last()
            && (top.shape, top.origin.function, result, outcome)
                == (Shape::Call, function, 0, Outcome::Returned)
            && is_mpi_communication(top.api, top.role)
            && self.end_mpi_call(id, time, definitions)
        {
            return;
        }
        self.exit_in_general(id, time, function, result, outcome, definitions);
    }

    /// What [`Self::end_call`] comes to for the innermost call, a successful one of MPI's, if it has no operation of
    /// another API. Returns whether it has none.
    #[inline(always)]
    fn end_mpi_call(&mut self, id: ThreadId, time: Nanos, definitions: &Definitions) -> bool {
        let thread = &mut self.threads[id.index()];
        let Some(frame) = thread.frames.last().filter(|frame| !frame.forked.is_some()) else { return false };
        let ops = thread.ops.get(frame.first_op..).unwrap_or_default();
        let mut is_to_settle = false;
        for op in ops {
            let Op::Mpi { starts_request } = op else { return false };
            is_to_settle |= !starts_request;
        }
        let (Frame { origin, bytes, partial, paused, first_op, .. }, exit) =
            (*frame, time.max(frame.origin.time));
        if is_to_settle {
            let is_hidden = self.processes[thread.process.index()].has_gap_in(Api::Mpi);
            let (from, earlier) = (frame.resumed.min(exit), (origin.time, frame.earlier_ns));
            let can_wait = !partial && !is_hidden;
            let kind = MpiKind::End(CallEnd {
                count: ops.len() as u32,
                from,
                earlier,
                bytes,
                failed: false,
                can_wait,
            });
            let event = MpiEvent { time: exit, origin, position: first_op as u32, is_hidden, paused, kind };
            self.peers.push(&event, &mut self.buffer, definitions);
        }
        let depth = thread.frames.len() - 1;
        thread.frames.truncate(depth);
        thread.ops.truncate(first_op);
        (thread.after, thread.slept_ns, thread.polling) = (origin.site, 0, None);
        let call =
            Call { origin, exit, depth: depth as u32, bytes, wait_ns: 0, failed: false, partial, paused };
        self.peers.call(&call, &mut self.buffer);
        true
    }

    #[inline(never)]
    fn exit_in_general(
        &mut self,
        id: ThreadId,
        time: Nanos,
        function: FunctionId,
        result: i32,
        outcome: Outcome,
        definitions: &Definitions,
    ) {
        let frames = &mut self.threads[id.index()].frames;
        let closes = matches!(&frames[..], [.., call, last] if last.shape == Shape::Closing && call.origin.function == function);
        let closing = frames.pop_if(|_| closes);
        let failed = result != 0 || outcome == Outcome::Unwound;
        match self.pop_frame(id, time, Level::Call(function), definitions) {
            Some(mut frame) => {
                frame.partial |= matches!(outcome, Outcome::Unseen | Outcome::StillOpen);
                self.end_call(frame, closing, time, failed, definitions);
            }
            // Its entry was cut off, but what it received must still leave the channels.
            None if self.threads[id.index()].frames.is_empty() => {
                let origin = Origin { thread: id, time, function, ..Default::default() };
                let frame = Frame { origin, partial: true, ..Default::default() };
                let pending = PendingSync { origin, from: time, to: time, ..Default::default() };
                self.settle(&frame, &pending, failed, false, None, definitions);
                self.threads[id.index()].lost = false;
            }
            None => {}
        }
    }

    fn end_call(
        &mut self,
        frame: Frame,
        closing: Option<Frame>,
        time: Nanos,
        failed: bool,
        definitions: &Definitions,
    ) {
        let (Frame { origin, role, paused, .. }, id) = (frame, frame.origin.thread);
        let (exit, thread) = (time.max(origin.time), &mut self.threads[id.index()]);
        let (process, acted) = (thread.process, thread.ops.len() > frame.first_op);
        let mut pending =
            PendingSync { origin, from: frame.resumed.min(exit), to: exit, paused, ..Default::default() };
        pending.earlier = (origin.time, frame.earlier_ns);
        if role == Role::Poll && !acted {
            self.note_polls(origin, exit, 1, exit - origin.time, definitions);
        } else if !matches!(role, Role::Other | Role::WorkShare) {
            (thread.after, thread.slept_ns) = (origin.site, 0);
            if let Some(polling) = thread.polling.take().filter(|_| role == Role::Poll) {
                self.add_failed_polls(&mut pending, polling, definitions);
            }
        }
        if frame.forked.is_some() {
            self.join(process, &frame, closing.as_ref(), exit);
        }
        if role == Role::Init && frame.api.passes_messages() {
            self.processes[process.index()].begun = Some(exit);
            self.peers.initialised(definitions);
        }
        let handed_over = if role == Role::WorkShare { self.handover(&frame, definitions) } else { None };
        if acted || matches!(role, Role::TeamBarrier | Role::TaskWait) || handed_over.is_some() {
            let sound = !frame.partial && !failed && !self.processes[process.index()].has_gap_in(frame.api);
            let team_need = match role {
                Role::TeamBarrier if sound => Some(self.leave_barrier(process, &frame)),
                Role::TaskWait if sound => Some(self.processes[process.index()].last_task_end)
                    .filter(|end| end.thread != id && end.time > frame.resumed)
                    .map(|end| Dependency::on_thread(WaitKind::OmpTaskWait, end, 0)),
                _ => handed_over.filter(|_| sound),
            };
            let ops = self.threads[id.index()].ops.get(frame.first_op..).unwrap_or_default();
            let is_local = team_need.is_some() || ops.iter().any(|op| !matches!(op, Op::Mpi { .. }));
            let sync = if sound && is_local { self.buffer.open(&pending) } else { None };
            team_need.into_iter().for_each(|need| self.buffer.depend(sync, need));
            self.settle(&frame, &pending, failed, sound && !is_local, sync, definitions);
            if matches!(role, Role::TeamBarrier | Role::TaskWait | Role::LockAcquire | Role::WorkShare) {
                let need = self.buffer.pending(sync).and_then(|pending| pending.needs.first().copied());
                self.openmp.book(process, &frame, exit, need);
            }
        }
        let (depth, Frame { bytes, partial, .. }) = (self.threads[id.index()].frames.len() as u32, frame);
        let thread = &mut self.threads[id.index()];
        thread.released.take_if(|(outside, _)| *outside >= thread.frames.len());
        let call = Call { origin, exit, depth, bytes, wait_ns: 0, failed, partial, paused };
        self.peers.call(&call, &mut self.buffer);
    }

    /// Carries out what happened inside a call. `sync` is its interval, unless it can wait for a peer, and the matcher
    /// makes one.
    #[inline]
    fn settle(
        &mut self,
        frame: &Frame,
        pending: &PendingSync,
        failed: bool,
        can_wait_for_peer: bool,
        sync: SyncId,
        definitions: &Definitions,
    ) {
        let id = frame.origin.thread;
        let thread = &mut self.threads[id.index()];
        let (process, mut has_mpi_to_settle) = (thread.process, false);
        let ops = thread.ops.get(frame.first_op..).unwrap_or_default();
        for &op in ops {
            match op {
                Op::Mpi { starts_request } => has_mpi_to_settle |= failed || !starts_request,
                Op::Acquires(lock) => {
                    let released = self.openmp.acquire(process, lock, id);
                    released.into_iter().for_each(|need| self.buffer.depend(sync, need));
                }
                Op::Enqueued(serial) if failed => self.devices.retract(serial, &mut self.buffer),
                Op::Enqueued(_) => {}
                Op::Awaits(serial) => self.devices.wait_for(serial, sync, &mut self.buffer),
            }
        }
        let count = ops.len() as u32;
        thread.ops.truncate(frame.first_op);
        if has_mpi_to_settle {
            let PendingSync { origin, from, to, earlier, paused, .. } = *pending;
            let end =
                CallEnd { count, from, earlier, bytes: frame.bytes, failed, can_wait: can_wait_for_peer };
            let is_hidden = self.processes[process.index()].has_gap_in(Api::Mpi);
            let (position, kind) = (frame.first_op as u32, MpiKind::End(end));
            let event = MpiEvent { time: to, origin, position, is_hidden, paused, kind };
            self.peers.push(&event, &mut self.buffer, definitions);
        }
    }

    /// Adds `bytes` to the thread's open call, and returns that call's entry.
    #[inline(always)]
    pub(crate) fn inside_call(&mut self, id: ThreadId, time: Nanos, bytes: Bytes) -> Origin {
        let Some(call) = self.threads[id.index()].call_mut() else {
            return Origin { thread: id, time, ..Default::default() };
        };
        call.bytes = call.bytes.saturating_add(bytes.known().unwrap_or(0));
        call.origin
    }

    #[inline(always)]
    pub(crate) fn defer(&mut self, id: ThreadId, op: Op) {
        let ops = &mut self.threads[id.index()].ops;
        if ops.len() < MAX_OPS {
            ops.push(op);
        }
    }

    /// Passes on a step of the thread's open MPI call, which moves `bytes`.
    #[inline(always)]
    pub(crate) fn mpi_step(&mut self, id: ThreadId, bytes: Bytes, kind: MpiKind, definitions: &Definitions) {
        let origin = self.inside_call(id, self.now, bytes);
        let position = self.threads[id.index()].ops.len() as u32;
        self.defer(id, Op::Mpi { starts_request: kind.starts_request() });
        self.tell_peers(origin, position, kind, definitions);
    }

    #[inline(always)]
    pub(crate) fn tell_peers(
        &mut self,
        origin: Origin,
        position: u32,
        kind: MpiKind,
        definitions: &Definitions,
    ) {
        let process = self.process_mut(origin.thread);
        let (is_hidden, paused) = (process.has_gap_in(Api::Mpi), process.paused);
        let event = MpiEvent { time: self.now, origin, position, is_hidden, paused, kind };
        self.peers.push(&event, &mut self.buffer, definitions);
    }

    /// Tells the matcher that `process` may have sent or received messages unseen.
    pub(crate) fn lose_messages(&mut self, process: ProcessId, definitions: &Definitions) {
        if !self.processes.get(process.index()).is_some_and(|process| process.excluded) {
            let (time, origin, kind) = (self.now, Origin::default(), MpiKind::Gap(process));
            let event = MpiEvent { time, origin, position: 0, is_hidden: false, paused: false, kind };
            self.peers.push(&event, &mut self.buffer, definitions);
        }
    }
}
