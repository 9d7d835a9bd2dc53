//! What is unmatched at one rank. No step walks through all of it, since a program may post thousands of receives ahead.

use std::collections::VecDeque;
use std::hash::{Hash, Hasher};

use rustc_hash::{FxHashMap, FxHashSet};
use weft_proto::{ANY_TAG, Bytes, CommId, Nanos, RequestId, ThreadId, WorldRank};

use super::channels::Channels;
use super::ranks::{Ranks, Slot};
use crate::output::{Origin, Point};
use crate::reorder::SyncId;
use crate::small_map::SmallMap;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub comm: CommId,
    pub source: WorldRank,
    pub tag: i32,
}

impl Default for Envelope {
    /// That of a receive whose posting was not seen.
    fn default() -> Self {
        Self { comm: CommId::NONE, source: WorldRank::UNKNOWN, tag: ANY_TAG }
    }
}

impl Hash for Envelope {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        let place = u64::from(self.comm.0) << 24 ^ self.source.0 as u64;
        state.write_u64(place ^ (self.tag as u64) << 36);
    }
}

impl Envelope {
    pub fn is_exact(self) -> bool {
        self.source.known().is_some() && self.tag != ANY_TAG && self.comm.is_some()
    }

    pub fn admits(self, other: Self) -> bool {
        (self.comm == other.comm || !self.comm.is_some())
            && (self.source == other.source || self.source.known().is_none())
            && (self.tag == other.tag || self.tag == ANY_TAG)
    }
}

pub(crate) struct Send {
    pub order: u64,
    pub sender: Slot,
    pub origin: Origin,
    pub bytes: Bytes,
    pub paused: bool,
    /// It was cancelled and then freed, so only a receive can show that it took place.
    pub may_be_cancelled: bool,
    /// Its sender may keep an [`Unposted`] for it.
    pub was_unposted: bool,
}

impl Send {
    /// Whether it can be what `arrival` received, if the clocks are within `tolerance`. Where nothing is missing, the
    /// order `is_certain`, and the sizes need not agree.
    #[inline(always)]
    pub fn fits(&self, arrival: &Arrival, tolerance: Nanos, is_certain: bool) -> bool {
        let sizes = self.bytes.known().zip(arrival.bytes.known());
        self.origin.time <= arrival.time.saturating_add(tolerance)
            && (is_certain || sizes.is_none_or(|(sent, received)| sent == received))
    }
}

/// A send, as its sender knows it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Outgoing {
    pub order: u64,
    pub receiver: Slot,
    pub envelope: Envelope,
    pub bytes: u64,
    /// The posting of its receive, if that was certain when it started.
    pub post: Option<Point>,
}

/// What has been learned since of a send that had no such receive, and whose sender has not finished with it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Unposted {
    pub bytes: u64,
    pub post: Option<Point>,
    pub held: SyncId,
}

#[derive(Clone, Copy)]
pub(crate) struct Post {
    pub order: u64,
    pub envelope: Envelope,
    pub origin: Option<Origin>,
    /// Its request was freed, so it takes a message and no call shows that.
    pub is_freed: bool,
}

/// The end of a receive.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub origin: Origin,
    pub time: Nanos,
    pub peer: WorldRank,
    pub tag: i32,
    pub bytes: Bytes,
    pub sync: SyncId,
    pub paused: bool,
}

/// A started operation.
#[derive(Clone, Copy)]
pub(crate) enum Request {
    Send(Outgoing),
    Receive(Post),
}

impl Request {
    /// Whom it awaits.
    pub fn peer(&self, ranks: &Ranks) -> WorldRank {
        match self {
            Self::Send(send) => ranks.all[send.receiver].world,
            Self::Receive(post) => post.envelope.source,
        }
    }

    /// The thread that is known to have posted the receive of a send.
    pub fn poster(&self) -> Option<ThreadId> {
        if let Self::Send(send) = self { send.post.map(|post| post.thread) } else { None }
    }
}

impl Default for Request {
    /// No send has this order.
    fn default() -> Self {
        Self::Send(Outgoing::default())
    }
}

/// What every message needs comes first, so that it takes few cache lines.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Mailbox {
    pub requests: SmallMap<RequestId, Request>,
    pub unposted: SmallMap<u64, Unposted>,
    pub channels: Channels,
    pub unreceived: Unreceived,
    pub wildcards: Wildcards,
    /// Channels whose matching awaits an older wildcard.
    pub blocked: FxHashSet<Envelope>,
    /// The send that was last freed.
    pub freed_send: Option<Box<(RequestId, Outgoing)>>,
}

/// The order and start time of the sends in all of a mailbox's channels, for finding the oldest.
#[derive(Default)]
pub(crate) struct Unreceived {
    /// A send that has gone has no time. The first has not gone.
    sends: VecDeque<(u64, Option<Nanos>)>,
    gone: usize,
}

impl Unreceived {
    #[inline]
    pub fn push(&mut self, send: &Send) {
        self.sends.push_back((send.order, Some(send.origin.time)));
    }

    #[inline(always)]
    pub fn remove(&mut self, order: u64) {
        if self.sends.pop_front_if(|first| first.0 == order).is_some() {
            while self.sends.pop_front_if(|first| first.1.is_none()).is_some() {
                self.gone -= 1;
            }
        } else {
            self.remove_later(order);
        }
    }

    #[inline(never)]
    fn remove_later(&mut self, order: u64) {
        if let Ok(index) = self.sends.binary_search_by_key(&order, |send| send.0) {
            self.gone += usize::from(self.sends[index].1.take().is_some());
            if self.gone > self.sends.len() / 2 + 16 {
                self.sends.retain(|send| send.1.is_some());
                self.gone = 0;
            }
        }
    }

    pub fn oldest_time(&self) -> Option<Nanos> {
        self.sends.front()?.1
    }
}

/// The receives whose source, tag or communicator is open, in order for each such envelope.
#[derive(Default)]
pub(crate) struct Wildcards {
    posts: FxHashMap<Envelope, VecDeque<Post>>,
    count: usize,
}

impl Wildcards {
    /// An unknown source admits the same as `MPI_ANY_SOURCE`.
    fn key(envelope: Envelope) -> Envelope {
        Envelope { source: envelope.source.known().map_or(WorldRank::ANY, |_| envelope.source), ..envelope }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn push(&mut self, post: Post) {
        self.posts.entry(Self::key(post.envelope)).or_default().push_back(post);
        self.count += 1;
    }

    /// Removes `post`, and says whether it was the oldest of its envelope. Only such a one blocks a channel.
    pub fn remove(&mut self, post: &Post) -> bool {
        let key = Self::key(post.envelope);
        let Some(posts) = self.posts.get_mut(&key) else { return false };
        let Ok(index) = posts.binary_search_by_key(&post.order, |other| other.order) else { return false };
        posts.remove(index);
        self.count -= 1;
        if posts.is_empty() {
            self.posts.remove(&key);
        }
        index == 0
    }

    /// Whether one that was posted before `order` could take a message with `envelope`.
    #[inline(always)]
    pub fn has_rival(&self, envelope: Envelope, order: u64) -> bool {
        self.count > 0 && self.find_rival(envelope, order)
    }

    #[inline(never)]
    fn find_rival(&self, envelope: Envelope, order: u64) -> bool {
        let opened = |bits: u8| Envelope {
            comm: if bits & 1 == 0 { envelope.comm } else { CommId::NONE },
            source: if bits & 2 == 0 { envelope.source } else { WorldRank::ANY },
            tag: if bits & 4 == 0 { envelope.tag } else { ANY_TAG },
        };
        let oldest = |bits| self.posts.get(&opened(bits))?.front();
        (1..8).filter_map(oldest).any(|rival| rival.order < order)
    }

    pub fn remove_communicators(&mut self, communicators: &FxHashSet<CommId>) {
        let removed = self.posts.extract_if(|envelope, _| communicators.contains(&envelope.comm));
        self.count -= removed.map(|(_, posts)| posts.len()).sum::<usize>();
    }

    pub fn iter(&self) -> impl Iterator<Item = &Post> {
        self.posts.values().flatten()
    }
}
