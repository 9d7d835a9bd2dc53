//! Follows MPI requests from their start to their completion, on whichever thread that is.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use weft_apis::Status;
use weft_proto::{ANY_TAG, Bytes, CommId, Kind, Nanos, Pattern, RequestId, WorldRank};
use weft_wire::mpi::Collective;

use super::Context;
use super::communicators::Comm;

/// With completions going unseen, the requests that share a handle would pile up.
const MAX_SHARING: usize = 1 << 16;

#[derive(Clone, Copy)]
pub struct Send {
    pub comm: CommId,
    pub peer: WorldRank,
    pub tag: i32,
    pub bytes: Bytes,
}

#[derive(Clone)]
pub struct Receive {
    pub comm: CommId,
    /// Kept only to look up the source of a wildcard.
    pub members: Option<Arc<Comm>>,
    pub peer: WorldRank,
    pub tag: i32,
}

impl Receive {
    /// The true source, tag and size.
    #[inline]
    pub fn resolve(&self, status: Option<Status>) -> (WorldRank, i32, Bytes) {
        let Some(status) = status else { return (self.peer, self.tag, Bytes::UNKNOWN) };
        let peer = self.members.as_ref().map_or(self.peer, |comm| comm.peer(status.source));
        (peer, if self.tag == ANY_TAG { status.tag.max(ANY_TAG) } else { self.tag }, status.bytes.into())
    }

    #[inline]
    pub fn received(&self, request: RequestId, status: Option<Status>) -> Kind {
        let (peer, tag, bytes) = self.resolve(status);
        Kind::Received { request, peer, tag, bytes }
    }

    #[inline]
    pub fn post(&self, request: RequestId) -> Kind {
        Kind::Post { comm: self.comm, peer: self.peer, tag: self.tag, request }
    }
}

/// What a call or a persistent request starts. With `MPI_PROC_NULL` that is nothing.
#[derive(Clone, Default)]
pub struct Operation {
    pub send: Option<Send>,
    pub receive: Option<Receive>,
    pub collective: Option<(CommId, Collective)>,
}

/// A request in flight: the id of its send or collective, and of its receive.
pub struct Active {
    pub ids: [RequestId; 2],
    pub receive: Option<Receive>,
    pub cancelling: bool,
}

#[derive(Default)]
pub struct Requests {
    last: RequestId,
    /// By handle, the oldest and then the others: libraries give one handle to all that finish at once.
    active: FxHashMap<u64, (Active, VecDeque<Active>)>,
    pub persistent: FxHashMap<u64, Operation>,
    /// The messages that matching probes have claimed.
    pub claimed: FxHashMap<u64, (RequestId, Receive)>,
    /// How many threads are in a call that may free handles.
    pub completing: u32,
}

impl Requests {
    pub fn new_id(&mut self) -> RequestId {
        self.last.advance()
    }

    /// Writes the events of an operation's start. A blocking one has no request.
    #[inline]
    pub fn start(
        &mut self,
        cx: &mut Context,
        time: Nanos,
        operation: &Operation,
        blocking: bool,
    ) -> [RequestId; 2] {
        let mut id = |needed: bool| if needed && !blocking { self.new_id() } else { RequestId::NONE };
        let ids =
            [id(operation.send.is_some() || operation.collective.is_some()), id(operation.receive.is_some())];
        if let Some(receive) = &operation.receive {
            cx.emit(time, receive.post(ids[1]));
        }
        if let Some(Send { comm, peer, tag, bytes }) = operation.send {
            cx.emit(time, Kind::Send { comm, peer, tag, bytes, request: ids[0] });
        }
        if let Some((comm, Collective { pattern, root, sent, received })) = operation.collective {
            let (pattern, root) = (Pattern::ALL[pattern as usize], WorldRank(root));
            let (sent, received) = (Bytes(sent), Bytes(received));
            cx.emit(time, Kind::Collective { comm, pattern, root, sent, received, request: ids[0] });
        }
        ids
    }

    /// Notes that `handle` now stands for the operation with `ids`.
    #[inline]
    pub fn activate(
        &mut self,
        cx: &mut Context,
        time: Nanos,
        handle: u64,
        ids: [RequestId; 2],
        receive: Option<Receive>,
    ) {
        let new = Active { ids, receive, cancelling: false };
        let mut entry = match self.active.entry(handle) {
            Entry::Vacant(entry) => {
                entry.insert((new, VecDeque::new()));
                return;
            }
            Entry::Occupied(entry) => entry,
        };
        let (oldest, others) = entry.get_mut();
        // A receive's handle is never shared. Unless another thread is just freeing it, its end went unseen.
        let is_stale = (oldest.receive.is_some() || new.receive.is_some()) && self.completing == 0;
        if is_stale || others.len() >= MAX_SHARING {
            let (oldest, others) = entry.insert((new, VecDeque::new()));
            others.into_iter().chain([oldest]).for_each(|stale| stale.drop_unseen(cx, time, false));
        } else {
            others.push_back(new);
        }
    }

    /// The oldest request behind `handle`, which is then no longer in flight.
    #[inline]
    pub fn take(&mut self, handle: u64) -> Option<Active> {
        let Entry::Occupied(mut entry) = self.active.entry(handle) else { return None };
        Some(match entry.get_mut().1.pop_front() {
            Some(next) => std::mem::replace(&mut entry.get_mut().0, next),
            None => entry.remove().0,
        })
    }

    pub fn cancel(&mut self, handle: u64) {
        if let Some((oldest, _)) = self.active.get_mut(&handle) {
            oldest.cancelling = true;
        }
    }

    /// After a loss, any handle may have been freed and used again.
    pub fn forget_active(&mut self) {
        self.active.clear();
        self.claimed.clear();
        self.completing = 0;
    }
}

impl Active {
    /// Writes the events of its completion.
    #[inline]
    pub fn complete(self, cx: &mut Context, time: Nanos, status: Option<Status>) {
        // With no word on whether a cancel worked, claim no message.
        if self.cancelling && status.and_then(|status| status.cancelled).unwrap_or(self.receive.is_some()) {
            return self.drop_unseen(cx, time, true);
        }
        if self.ids[0].is_some() {
            cx.emit(time, Kind::Completed { request: self.ids[0] });
        }
        if let Some(receive) = &self.receive {
            // The status of a combined send and receive is not to be relied on.
            cx.emit(time, receive.received(self.ids[1], status.filter(|_| !self.ids[0].is_some())));
        }
    }

    pub fn drop_unseen(&self, cx: &mut Context, time: Nanos, cancelled: bool) {
        for request in self.ids.into_iter().filter(|id| id.is_some()) {
            cx.emit(time, Kind::Dropped { request, cancelled });
        }
    }
}
