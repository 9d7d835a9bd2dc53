//! Nests a thread's calls, and settles what each one did when it ends.

use weft_proto::*;

use crate::collectives::Start;
use crate::line::{Draft, Item, Ticket};
use crate::messages::{Arrival, Envelope, Request, unreceived, unsent};
use crate::model::Model;
use crate::openmp::need;
use crate::output::*;
use crate::ranks::Slot;
use crate::threads::{Frame, Op, Polling, Shape};

const MAX_DEPTH: usize = 1024;
const MAX_OPS: usize = 1 << 20;

/// Polls with less than this between them leave no room for work.
const TIGHT_POLL_NS: Nanos = 400;
/// What the recorder may take between one run of polls and the next.
const POLL_SEAM_NS: Nanos = 5_000;

impl Model {
    pub(crate) fn push_frame(&mut self, mut frame: Frame, definitions: &Definitions) -> &mut Frame {
        let (id, time) = (frame.origin.thread, frame.origin.time);
        if self.threads[id.index()].frames.len() >= MAX_DEPTH {
            self.abandon_frames(id, 0, time, definitions);
        }
        let thread = &mut self.threads[id.index()];
        if let Some(outer) = thread.frames.last() {
            (frame.within, frame.seat) = (outer.within, outer.seat);
        }
        if frame.api == Api::User {
            frame.within = frame.origin.function;
        }
        (frame.first_op, frame.resumed, thread.lost) = (thread.ops.len(), time, false);
        frame.paused = self.processes[thread.process.index()].paused;
        thread.frames.push_mut(frame)
    }

    /// Takes off the innermost frame that is `wanted`. Those inside it have ended unseen.
    pub(crate) fn pop_frame(
        &mut self,
        id: ThreadId,
        time: Nanos,
        wanted: impl Fn(&Frame) -> bool,
        definitions: &Definitions,
    ) -> Option<Frame> {
        let depth = self.threads[id.index()].frames.iter().rposition(wanted)?;
        self.abandon_frames(id, depth + 1, time, definitions);
        self.threads[id.index()].frames.pop()
    }

    #[inline]
    pub(crate) fn abandon_frames(
        &mut self,
        id: ThreadId,
        depth: usize,
        time: Nanos,
        definitions: &Definitions,
    ) {
        while self.threads[id.index()].frames.len() > depth
            && let Some(frame) = self.threads[id.index()].frames.pop()
        {
            if frame.shape == Shape::Call {
                self.end_call(Frame { partial: true, ..frame }, None, time, false, definitions);
            }
        }
    }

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
        let partial = entry == Entry::AlreadyOpen;
        self.push_frame(Frame { origin, api, role, partial, ..Default::default() }, definitions);
        if role == Role::Finalize && api == Api::Mpi && !partial {
            let (comm, pattern, root) = (CommId::NONE, Pattern::Barrier, WorldRank::ANY);
            self.start_collective(
                Start { origin, comm, pattern, root, bytes: 0, blocking: true },
                RequestId::NONE,
                definitions,
            );
        }
    }

    /// A process that joined late may have received, unseen, what was sent to it before this.
    #[inline]
    fn first_call(&mut self, process: ProcessId, definitions: &Definitions) {
        if !std::mem::replace(&mut self.processes[process.index()].has_called, true)
            && (definitions.processes[process].joined_late || self.staggered)
        {
            self.lose_messages(process, definitions);
        }
    }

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
        let closes = matches!(&frames[..], [.., call, last] if last.shape == Shape::Closing && call.origin.function == function);
        let closing = frames.pop_if(|_| closes);
        let ours = |frame: &Frame| frame.shape == Shape::Call && frame.origin.function == function;
        let failed = result != 0 || outcome == Outcome::Unwound;
        match self.pop_frame(id, time, ours, definitions) {
            Some(mut frame) => {
                frame.partial |= matches!(outcome, Outcome::Unseen | Outcome::StillOpen);
                self.end_call(frame, closing, time, failed, definitions);
            }
            // Its entry was cut off, but what it received must still leave the channels.
            None if self.threads[id.index()].frames.is_empty() => {
                let origin = Origin { thread: id, time, function, ..Default::default() };
                self.settle(
                    &Frame { origin, partial: true, ..Default::default() },
                    time,
                    failed,
                    None,
                    definitions,
                );
                self.threads[id.index()].lost = false;
            }
            None => {}
        }
    }

    fn end_call(
        &mut self,
        mut frame: Frame,
        closing: Option<Frame>,
        time: Nanos,
        failed: bool,
        definitions: &Definitions,
    ) {
        let (Frame { origin, role, paused, .. }, id) = (frame, frame.origin.thread);
        let (exit, thread) = (time.max(origin.time), &mut self.threads[id.index()]);
        let (process, acted) = (thread.process, thread.ops.len() > frame.first_op);
        let mut draft =
            Draft { origin, from: frame.resumed.min(exit), to: exit, paused, ..Default::default() };
        draft.earlier = (origin.time, frame.earlier_ns);
        if role == Role::Poll && !acted {
            self.note_polls(origin, exit, 1, exit - origin.time, definitions);
        } else if !matches!(role, Role::Other | Role::WorkShare) {
            (thread.after, thread.slept_ns) = (origin.site, 0);
            if let Some(polling) = thread.polling.take().filter(|_| role == Role::Poll) {
                let seamless =
                    origin.time.saturating_sub(polling.to) <= self.poll_gap(id, definitions) + POLL_SEAM_NS;
                draft.from = if seamless { polling.from.min(origin.time) } else { origin.time };
                let last = if seamless { 0 } else { polling.to - polling.from };
                draft.earlier = (polling.origin.time.min(draft.from), polling.earlier_ns + last);
            }
        }
        if frame.forked.is_some() {
            self.join(process, &frame, closing, exit);
        }
        if role == Role::Init && frame.api == Api::Mpi {
            self.processes[process.index()].begun = Some(exit);
            self.find_ranks(definitions);
        }
        if acted || matches!(role, Role::TeamBarrier | Role::TaskWait) {
            let sound = !frame.partial && !failed && !self.processes[process.index()].is_blind(frame.api);
            let team_need = match role {
                Role::TeamBarrier if sound => Some(self.leave_barrier(process, &frame)),
                Role::TaskWait if sound => Some(self.processes[process.index()].last_task_end)
                    .filter(|end| end.thread != id && end.time > frame.resumed)
                    .map(|end| need(WaitKind::OmpTaskWait, end)),
                _ => None,
            };
            let ticket = if sound { self.line.open(draft) } else { None };
            team_need.into_iter().for_each(|need| self.line.need(ticket, need));
            frame.bytes = frame.bytes.saturating_add(self.settle(&frame, exit, failed, ticket, definitions));
            if matches!(role, Role::TeamBarrier | Role::TaskWait | Role::LockAcquire) {
                let need = self.line.draft(ticket).and_then(|draft| draft.needs.first().copied());
                self.openmp.book(process, &frame, exit, need);
            }
        }
        let (depth, Frame { bytes, partial, .. }) = (self.threads[id.index()].frames.len() as u32, frame);
        self.line.push(Item::Call(Call { origin, exit, depth, bytes, wait_ns: 0, failed, partial, paused }));
    }

    /// Carries out what happened inside a call, and returns the bytes that it received.
    fn settle(
        &mut self,
        frame: &Frame,
        time: Nanos,
        failed: bool,
        ticket: Ticket,
        definitions: &Definitions,
    ) -> u64 {
        let (id, origin) = (frame.origin.thread, frame.origin);
        let (process, mut ops) =
            (self.threads[id.index()].process, std::mem::take(&mut self.threads[id.index()].ops));
        let (slot, own) =
            (self.matching_slot(id, definitions), ops.get(frame.first_op..).unwrap_or_default());
        let (mut posted, mut received) = (None, None);
        for &op in own {
            match op {
                Op::Acquires(lock) => self
                    .openmp
                    .acquire(process, lock, id)
                    .into_iter()
                    .for_each(|need| self.line.need(ticket, need)),
                Op::Enqueued(serial) if failed => self.devices.retract(serial, &mut self.line),
                Op::Awaits(serial) => self.devices.wait_for(serial, ticket, &mut self.line),
                Op::Collective(place) => self.collectives.finish(place, ticket, &mut self.line),
                Op::Started(RequestId::NONE, Request::Receive(post)) => posted = Some(post),
                Op::Received { request, peer, tag, bytes } => {
                    received = Some(received.unwrap_or(0u64).saturating_add(bytes.known().unwrap_or(0)));
                    let arrival = Arrival { origin, time, peer, tag, bytes, ticket, paused: frame.paused };
                    let Some(slot) = slot else {
                        let envelope = Envelope { comm: CommId::NONE, source: peer, tag };
                        self.line.message(unsent(world_rank(process, definitions), envelope, None, &arrival));
                        continue;
                    };
                    let post = match self.messages.recall(slot, request) {
                        Some(Request::Receive(post)) => Some(post),
                        _ => posted.take_if(|_| !request.is_some()),
                    };
                    let (messages, _, mut context) = self.mpi(definitions);
                    messages.receive(slot, post, arrival, &mut context);
                }
                _ => slot
                    .into_iter()
                    .for_each(|slot| self.settle_request(slot, op, frame, failed, ticket, definitions)),
            }
        }
        if let Some(slot) = slot {
            let (messages, _, mut context) = self.mpi(definitions);
            posted
                .into_iter()
                .for_each(|post| messages.forget(slot, Request::Receive(post), failed, &mut context));
            if received.is_some() && !context.ranks.all[slot].uncertain {
                messages.mark_wrong_order(slot, ticket, context.line);
            }
        }
        ops.truncate(frame.first_op);
        self.threads[id.index()].ops = ops;
        received.unwrap_or(0)
    }

    fn settle_request(
        &mut self,
        slot: Slot,
        op: Op,
        frame: &Frame,
        failed: bool,
        ticket: Ticket,
        definitions: &Definitions,
    ) {
        let (messages, collectives, mut context) = self.mpi(definitions);
        match op {
            Op::Started(id, request) if failed => {
                messages.recall(slot, id);
                messages.forget(slot, request, true, &mut context);
            }
            Op::Started(RequestId::NONE, Request::Send(order)) => {
                messages.complete(slot, order, ticket, context.line)
            }
            Op::Completed(id) => match messages.recall(slot, id) {
                Some(Request::Send(order)) => messages.complete(slot, order, ticket, context.line),
                Some(receive) => messages.forget(slot, receive, false, &mut context),
                None => collectives
                    .recall(slot, id)
                    .into_iter()
                    .for_each(|place| collectives.finish(place, ticket, context.line)),
            },
            Op::Probed(envelope) => messages.probe(slot, envelope, frame.origin.time, ticket, context.line),
            _ => {}
        }
    }

    /// The rank of the thread's process, unless a gap now hides its calls.
    fn matching_slot(&mut self, id: ThreadId, definitions: &Definitions) -> Option<Slot> {
        let process = self.threads[id.index()].process;
        self.slot(process, definitions).filter(|_| !self.processes[process.index()].is_blind(Api::Mpi))
    }

    /// Adds `bytes` to the thread's open call, and returns that call's entry.
    pub(crate) fn inside_call(&mut self, id: ThreadId, time: Nanos, bytes: Bytes) -> Origin {
        let Some(call) = self.threads[id.index()].call_mut() else {
            return Origin { thread: id, time, ..Default::default() };
        };
        call.bytes = call.bytes.saturating_add(bytes.known().unwrap_or(0));
        call.origin
    }

    pub(crate) fn defer(&mut self, id: ThreadId, op: Op) {
        let ops = &mut self.threads[id.index()].ops;
        if ops.len() < MAX_OPS {
            ops.push(op);
        }
    }

    fn started(&mut self, id: ThreadId, slot: Slot, request_id: RequestId, request: Request) {
        if request_id.is_some() {
            self.messages.remember(slot, request_id, request);
        }
        self.defer(id, Op::Started(request_id, request));
    }

    /// `envelope` names the receiver.
    pub(crate) fn send(
        &mut self,
        origin: Origin,
        envelope: Envelope,
        bytes: Bytes,
        request: RequestId,
        definitions: &Definitions,
    ) {
        let (id, peer) = (origin.thread, envelope.source);
        let source = world_rank(self.threads[id.index()].process, definitions);
        let message =
            unreceived(peer, Envelope { source, ..envelope }, origin, bytes, self.process_mut(id).paused);
        let Some(slot) = self.matching_slot(id, definitions) else { return self.line.message(message) };
        let (messages, _, mut context) = self.mpi(definitions);
        match messages.send(slot, message, &mut context) {
            Some(send) => self.started(id, slot, request, send),
            None if !request.is_some() => self.defer(id, Op::Elsewhere(peer)),
            None => {}
        }
    }

    pub(crate) fn post(
        &mut self,
        origin: Origin,
        envelope: Envelope,
        request: RequestId,
        definitions: &Definitions,
    ) {
        if let Some(slot) = self.matching_slot(origin.thread, definitions) {
            let (messages, _, mut context) = self.mpi(definitions);
            let post = messages.post(slot, envelope, origin, &mut context);
            self.started(origin.thread, slot, request, post);
        }
    }

    pub(crate) fn drop_request(
        &mut self,
        id: ThreadId,
        request: RequestId,
        cancelled: bool,
        definitions: &Definitions,
    ) {
        let Some(slot) = self.matching_slot(id, definitions) else { return };
        let (messages, collectives, mut context) = self.mpi(definitions);
        if !messages.drop_request(slot, request, cancelled, &mut context)
            && let Some(place) = collectives.recall(slot, request)
        {
            collectives.finish(place, None, context.line);
        }
    }

    pub(crate) fn start_collective(&mut self, start: Start, request: RequestId, definitions: &Definitions) {
        let id = start.origin.thread;
        let Some(slot) = self.matching_slot(id, definitions) else {
            self.collectives.unmatched += u64::from(start.comm.is_some());
            return;
        };
        let (_, collectives, mut context) = self.mpi(definitions);
        match collectives.start(slot, start, &mut context) {
            Some(place) if request.is_some() => collectives.remember(slot, request, place),
            Some(place) => self.defer(id, Op::Collective(place)),
            None => {}
        }
    }

    /// The most that can lie between two polls of a loop that does nothing else.
    fn poll_gap(&self, id: ThreadId, definitions: &Definitions) -> Nanos {
        let thread = &self.threads[id.index()];
        let probed = definitions.processes[thread.process].lane() == Lane::Uprobe;
        TIGHT_POLL_NS
            + if probed { definitions.hosts[thread.host].probe_cost_ns.min(1_000_000) * 2 } else { 0 }
    }

    /// Notes failed polls from `origin` to `end`, and says whether they were a loop that does nothing else.
    fn note_polls(
        &mut self,
        origin: Origin,
        end: Nanos,
        count: u64,
        busy_ns: Nanos,
        definitions: &Definitions,
    ) -> bool {
        let gap = self.poll_gap(origin.thread, definitions);
        let thread = &mut self.threads[origin.thread.index()];
        let between = end - origin.time - busy_ns;
        let tight = between <= count.saturating_mul(gap);
        let polling = thread.polling.get_or_insert(Polling {
            origin,
            from: origin.time,
            to: origin.time,
            earlier_ns: 0,
        });
        let slept = std::mem::take(&mut thread.slept_ns);
        if tight && origin.time <= polling.to + gap + POLL_SEAM_NS {
            polling.to = polling.to.max(end);
        } else {
            // A loop that sleeps between its polls is waiting all the same.
            let idle = if tight { slept.min(origin.time - polling.to) } else { busy_ns + slept.min(between) };
            let earlier_ns = polling.earlier_ns + (polling.to - polling.from) + idle;
            let from = if tight { origin.time } else { end };
            (polling.from, polling.to) = (from, end);
            polling.earlier_ns = earlier_ns.min(from.saturating_sub(polling.origin.time));
        }
        tight
    }

    pub(crate) fn polls(
        &mut self,
        origin: Origin,
        end: Nanos,
        count: u64,
        busy_ns: Nanos,
        definitions: &Definitions,
    ) {
        let (id, busy_ns) = (origin.thread, busy_ns.min(end - origin.time));
        self.first_call(self.threads[id.index()].process, definitions);
        let counted = self.threads[id.index()].polling.map_or(0, |polling| polling.to);
        let tight = self.note_polls(origin, end, count, busy_ns, definitions);
        let from = if tight { origin.time.max(counted).min(end) } else { end - busy_ns };
        let thread = &mut self.threads[id.index()];
        let (misplaced_ns, sched) = (thread.since.unwrap_or(0).clamp(from, end) - from, thread.sched);
        thread.lost = false;
        self.cut_slice(id, from);
        self.cut_as(id, end, Scope::Call(origin.function), sched);
        let paused = self.process_mut(id).paused;
        self.line.push(Item::Polls(Polls { origin, end, count, busy_ns, misplaced_ns, paused }));
    }
}

fn world_rank(process: ProcessId, definitions: &Definitions) -> WorldRank {
    let rank = definitions.processes[process].rank.and_then(|rank| i32::try_from(rank).ok());
    rank.map_or(WorldRank::UNKNOWN, WorldRank)
}
