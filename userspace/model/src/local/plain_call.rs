//! The fast path for an MPI call that returns with nothing else happening meanwhile. It needs no frame.

use weft_proto::*;

use super::calls::is_mpi_communication;
use super::{Local, Peers};
use crate::mpi_event::{CallEnd, MpiEvent, MpiKind};
use crate::output::*;
use crate::reorder::MpiObserver;

/// Such a call, which the model has moved past.
pub(crate) struct PlainCall<'a> {
    /// The thread's slice up to the entry. It may be empty.
    before: Slice,
    origin: Origin,
    /// The events between the entry and the exit.
    steps: &'a [Event],
    exit: Nanos,
}

impl<P: Peers> Local<P> {
    /// Moves past the call that `events` start with, if it is plain.
    #[inline(always)]
    pub fn take_plain_call<'a>(
        &mut self,
        events: &'a [Event],
        definitions: &Definitions,
    ) -> Option<PlainCall<'a>> {
        let (&Event { time, host, thread: id, ref kind }, rest) = events.split_first()?;
        let Kind::Enter { function, site, stack, entry: Entry::PathInferred | Entry::PathUnwound } = *kind
        else {
            return None;
        };
        let (api, role) = (definitions.functions[function].api(), definitions.functions[function].role());
        if !is_mpi_communication(api, role) {
            return None;
        }
        let count = rest.iter().position(|it| it.thread != id || MpiKind::of_step(&it.kind).is_none())?;
        let (steps, last) = (&rest[..count], &rest[count]);
        let returns = matches!(last.kind, Kind::Exit { function: ended, result: 0, outcome: Outcome::Returned }
            if ended == function && last.thread == id && last.time >= time);

        let (thread, exit) = (self.threads.get_mut(id.index())?, last.time);
        let (from, process) = (thread.since?, self.processes.get(thread.process.index())?);
        let is_plain = returns
            && from <= time
            && thread.frames.is_empty()
            && thread.ops.is_empty()
            && thread.syscall.is_none()
            && !(thread.lost || thread.worker)
            && (thread.sched != Sched::Unknown || !definitions.hosts[host].switches)
            && process.has_called
            && !self.gaps.is_near(exit, definitions)
            && exit < self.next_expiry
            && self.buffer.is_empty();
        if !is_plain {
            return None;
        }
        let before = Slice {
            thread: id,
            from,
            to: time,
            scope: Scope::Code { after: thread.after, within: FunctionId::NONE },
            syscall: FunctionId::NONE,
            sched: thread.sched,
            paused: process.paused,
        };
        (thread.since, thread.after, thread.slept_ns, thread.polling) = (Some(exit), site, 0, None);
        self.now = exit;
        Some(PlainCall { before, origin: Origin { thread: id, time, function, site, stack }, steps, exit })
    }
}

impl PlainCall<'_> {
    /// Gives its results, and returns how many events it had.
    #[inline(always)]
    pub fn give(
        self,
        definitions: &Definitions,
        observer: &mut impl Observer,
        log: &mut impl MpiObserver,
    ) -> usize {
        let Self { before: before @ Slice { paused, .. }, origin, steps, exit } = self;
        if before.from < before.to {
            observer.slice(&before, definitions);
        }
        if origin.time < exit {
            let scope = Scope::Call(origin.function);
            observer.slice(&Slice { from: origin.time, to: exit, scope, ..before }, definitions);
        }
        let event =
            |time, position, kind| MpiEvent { time, origin, position, is_hidden: false, paused, kind };
        let (mut bytes, mut is_to_settle) = (0u64, false);
        for (position, step) in (0..).zip(steps) {
            if let Some((kind, moved)) = MpiKind::of_step(&step.kind) {
                (bytes, is_to_settle) = (bytes.saturating_add(moved), is_to_settle || !kind.starts_request());
                log.mpi(&event(step.time, position, kind));
            }
        }
        if is_to_settle {
            let (count, from, earlier) = (steps.len() as u32, origin.time, (origin.time, 0));
            let end = CallEnd { count, from, earlier, bytes, failed: false, can_wait: true };
            log.mpi(&event(exit, 0, MpiKind::End(end)));
        }
        let call = Call { origin, exit, depth: 0, bytes, wait_ns: 0, failed: false, partial: false, paused };
        observer.call(&call, definitions);
        steps.len() + 2
    }
}
