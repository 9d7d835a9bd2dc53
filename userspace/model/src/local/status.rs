//! Says what each thread is doing now, and for whom it waits.

use std::ops::Range;

use weft_proto::{Role, ThreadId};

use super::threads::{Frame, Op, Shape, Thread};
use super::{Local, Peers};
use crate::output::*;

impl<P: Peers> Local<P> {
    /// Every living thread, with the threads and queues that it waits for, and the places of its call's operations.
    pub fn status(&self) -> impl Iterator<Item = (Status, Range<usize>)> {
        self.living().into_iter().map(|id| {
            let thread = &self.threads[id.index()];
            let open = thread.frames.iter().rev().find(|frame| frame.shape != Shape::Closing);
            let open = open.filter(|frame| frame.shape == Shape::Call && !frame.api.is_phase());
            let polling =
                thread.polling.filter(|polling| polling.from < polling.to).map(|polling| polling.origin);
            let call = open.map(|frame| frame.origin).or(polling);
            let ops = thread.frames.last().map_or(0, |frame| frame.first_op)..thread.ops.len();
            let waits_for = self.awaited(id, thread, ops.start);
            let syscall = thread.syscall.unwrap_or_default().function;
            (Status { thread: id, call, syscall, sched: thread.sched, waits_for }, ops)
        })
    }

    fn awaited(&self, id: ThreadId, thread: &Thread, first_op: usize) -> Vec<Peer> {
        let peer = |op: &Op| match *op {
            Op::Acquires(lock) => self.openmp.holder(thread.process, lock).map(Peer::Thread),
            Op::Awaits(serial) => self.devices.pending_on(serial).map(Peer::Queue),
            Op::Mpi { .. } | Op::Enqueued(_) => None,
        };
        let mut peers: Vec<_> = thread.ops.iter().skip(first_op).filter_map(peer).collect();
        let at_barrier = |frame: &Frame| frame.shape == Shape::Closing || frame.role == Role::TeamBarrier;
        if let Some(top) = thread.frames.last().filter(|frame| at_barrier(frame)) {
            let working = |other: &ThreadId| {
                *other != id
                    && self.threads[other.index()].frames.last().is_some_and(|frame| !at_barrier(frame))
            };
            peers.extend(self.team_of(thread.process, top).into_iter().filter(working).map(Peer::Thread));
        }
        peers
    }
}
