//! What the local model tells the matcher: the steps of MPI calls that involve another process.

use weft_proto::{Bytes, CommId, Kind, Nanos, Pattern, ProcessId, RequestId, WorldRank};

use crate::output::Origin;

/// From this size on, every common MPI holds a message back until its receive is posted.
pub const RENDEZVOUS_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy)]
pub(crate) struct MpiEvent {
    pub time: Nanos,
    /// The call that it is in.
    pub origin: Origin,
    /// Its place in the thread's stack of operations that are settled when their call ends. For an `End`, the place
    /// of the call's first.
    pub position: u32,
    /// A gap hides some of the process's MPI calls, so none can be matched.
    pub is_hidden: bool,
    /// `MPI_Pcontrol` had stopped the analysis.
    pub paused: bool,
    pub kind: MpiKind,
}

/// The first kinds are those of [`weft_proto::Kind`].
#[derive(Clone, Copy)]
pub(crate) enum MpiKind {
    Send {
        comm: CommId,
        peer: WorldRank,
        tag: i32,
        bytes: Bytes,
        request: RequestId,
    },
    Post {
        comm: CommId,
        peer: WorldRank,
        tag: i32,
        request: RequestId,
    },
    Received {
        request: RequestId,
        peer: WorldRank,
        tag: i32,
        bytes: Bytes,
    },
    Completed {
        request: RequestId,
    },
    Dropped {
        request: RequestId,
        cancelled: bool,
    },
    Probed {
        comm: CommId,
        peer: WorldRank,
        tag: i32,
    },
    Collective {
        comm: CommId,
        pattern: Pattern,
        root: WorldRank,
        bytes: u64,
        request: RequestId,
    },
    /// `MPI_Finalize` begins, which is a barrier of the whole job.
    Finalize,
    End(CallEnd),
    /// The process may have sent or received messages unseen.
    Gap(ProcessId),
}

impl MpiKind {
    /// What `event` is, if it starts or completes a message or a collective, and how many bytes it is known to move.
    #[inline(always)]
    pub fn of_step(event: &Kind) -> Option<(Self, u64)> {
        let known = |bytes: Bytes| bytes.known().unwrap_or(0);
        Some(match *event {
            Kind::Send { comm, peer, tag, bytes, request } => {
                (Self::Send { comm, peer, tag, bytes, request }, known(bytes))
            }
            Kind::Post { comm, peer, tag, request } => (Self::Post { comm, peer, tag, request }, 0),
            Kind::Received { request, peer, tag, bytes } => {
                (Self::Received { request, peer, tag, bytes }, known(bytes))
            }
            Kind::Completed { request } => (Self::Completed { request }, 0),
            Kind::Collective { comm, pattern, root, sent, received, request } => {
                let (sent, received) = (known(sent), known(received));
                let bytes = sent.max(received);
                (Self::Collective { comm, pattern, root, bytes, request }, sent.saturating_add(received))
            }
            _ => return None,
        })
    }

    /// Whether it only starts a request, so that its call's end matters only if that call fails.
    #[inline]
    pub fn starts_request(&self) -> bool {
        matches!(self, Self::Send { request, .. } | Self::Post { request, .. } | Self::Collective { request, .. }
            if request.is_some())
    }
}

/// The end of a call that has operations to settle.
#[derive(Clone, Copy)]
pub(crate) struct CallEnd {
    /// How many places of the stack they take.
    pub count: u32,
    /// When its last unbroken stretch of waiting began.
    pub from: Nanos,
    /// The start of the stretches before that, and their sum.
    pub earlier: (Nanos, Nanos),
    pub bytes: u64,
    pub failed: bool,
    /// It was seen whole and succeeded, so its waits are known.
    pub can_wait: bool,
}
