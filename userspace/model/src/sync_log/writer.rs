//! Encodes a shard's synchronisation points.
//!
//! A record has its head, the step from the last record's time, its call and its fields. Those times never fall, and
//! every other time in a record counts back from its own.

use rustc_hash::FxHashMap;
use weft_proto::varint::Encoder;
use weft_proto::*;

use super::head;
use crate::mpi_event::{MpiEvent, MpiKind};
use crate::output::*;
use crate::reorder::{PendingSync, SyncObserver};

/// Small, because the matcher holds a block of every shard.
const BLOCK_BYTES: usize = 4000;

pub(super) struct SyncWriter<F> {
    out: Encoder,
    store: F,
    time: Nanos,
    origin: Origin,
    request: RequestId,
    /// Numbers the call sites of each thread, from 1.
    sites: FxHashMap<(ThreadId, FunctionId, FrameId, StackId), u32>,
}

impl<F: FnMut(&[u8])> SyncWriter<F> {
    pub fn new(store: F) -> Self {
        Self {
            out: Encoder::default(),
            store,
            time: 0,
            origin: Origin::default(),
            request: RequestId::NONE,
            sites: FxHashMap::default(),
        }
    }

    pub fn flush(&mut self) {
        if !self.out.bytes().is_empty() {
            (self.store)(self.out.bytes());
            self.out.clear();
        }
    }

    #[inline(always)]
    fn begin(&mut self, mut head: u64, time: Nanos, origin: &Origin) {
        if self.out.bytes().len() >= BLOCK_BYTES {
            self.flush();
        }
        let step = time.saturating_sub(self.time);
        let is_same_origin = std::mem::replace(&mut self.origin, *origin) == *origin;
        head |=
            if step == 0 { head::SAME_TIME } else { 0 } | if is_same_origin { head::SAME_ORIGIN } else { 0 };
        self.out.put(head);
        if step > 0 {
            self.out.put(step);
            self.time = time;
        }
        if !is_same_origin {
            self.put_origin(origin);
        }
    }

    #[inline(always)]
    fn put_time(&mut self, time: Nanos) {
        self.out.put_signed(self.time.wrapping_sub(time) as i64);
    }

    /// A site's first use has the number 0, and then its ids.
    #[inline]
    fn put_origin(&mut self, &Origin { thread, time, function, site, stack }: &Origin) {
        match self.sites.get(&(thread, function, site, stack)) {
            Some(&number) => self.out.put(number),
            None => {
                self.sites.insert((thread, function, site, stack), self.sites.len() as u32 + 1);
                [0, thread.0, function.0, site.0, stack.0].into_iter().for_each(|id| self.out.put(id));
            }
        }
        self.put_time(time);
    }

    #[inline(always)]
    fn put_envelope(&mut self, comm: CommId, peer: WorldRank, tag: i32) {
        self.out.put(comm.0);
        self.out.put_signed(peer.0);
        self.out.put_signed(tag);
    }

    /// Requests are numbered in order, so each is stored as its step from the last. 0 stands for none.
    #[inline(always)]
    fn put_request(&mut self, request: RequestId) {
        if !request.is_some() {
            return self.out.put(0u32);
        }
        let step = i64::from(request.0.wrapping_sub(std::mem::replace(&mut self.request, request).0) as i32);
        self.out.put_signed(if step < 0 { step } else { step + 1 });
    }

    /// An unknown size becomes 0.
    #[inline(always)]
    fn put_bytes(&mut self, bytes: Bytes) {
        self.out.put(bytes.0.wrapping_add(1));
    }

    #[inline(always)]
    fn put_waiting(&mut self, from: Nanos, (earlier_from, earlier_ns): (Nanos, Nanos)) {
        self.put_time(from);
        self.out.put(earlier_ns);
        if earlier_ns > 0 {
            self.put_time(earlier_from);
        }
    }
}

fn flag(is_set: bool, flag: u64) -> u64 {
    if is_set { flag } else { 0 }
}

impl<F: FnMut(&[u8])> SyncObserver for SyncWriter<F> {
    #[inline(always)]
    fn mpi(&mut self, event: &MpiEvent) {
        let kind = match event.kind {
            MpiKind::Send { .. } => head::SEND,
            MpiKind::Post { .. } => head::POST,
            MpiKind::Received { .. } => head::RECEIVED,
            MpiKind::Completed { .. } => head::COMPLETED,
            MpiKind::Dropped { .. } => head::DROPPED,
            MpiKind::Probed { .. } => head::PROBED,
            MpiKind::Collective { .. } => head::COLLECTIVE,
            MpiKind::Finalize => head::FINALIZE,
            MpiKind::End(_) => head::END,
            MpiKind::Gap(_) => head::GAP,
        };
        let flags = flag(event.paused, head::PAUSED) | flag(event.is_hidden, head::HIDDEN);
        self.begin(kind | flags, event.time, &event.origin);
        self.out.put(event.position);
        match event.kind {
            MpiKind::Send { comm, peer, tag, bytes, request } => {
                self.put_envelope(comm, peer, tag);
                self.put_bytes(bytes);
                self.put_request(request);
            }
            MpiKind::Post { comm, peer, tag, request } => {
                self.put_envelope(comm, peer, tag);
                self.put_request(request);
            }
            MpiKind::Received { request, peer, tag, bytes } => {
                self.put_request(request);
                self.out.put_signed(peer.0);
                self.out.put_signed(tag);
                self.put_bytes(bytes);
            }
            MpiKind::Completed { request } => self.put_request(request),
            MpiKind::Dropped { request, cancelled } => {
                self.put_request(request);
                self.out.put(cancelled);
            }
            MpiKind::Probed { comm, peer, tag } => self.put_envelope(comm, peer, tag),
            MpiKind::Collective { comm, pattern, root, bytes, request } => {
                self.out.put(comm.0);
                self.out.put(pattern as u64);
                self.out.put_signed(root.0);
                self.out.put(bytes);
                self.put_request(request);
            }
            MpiKind::Finalize => {}
            MpiKind::End(end) => {
                self.put_time(event.time);
                self.out.put(u64::from(end.count) << 2 | flag(end.failed, 2) | flag(end.can_wait, 1));
                self.put_waiting(end.from, end.earlier);
                self.out.put(end.bytes);
            }
            MpiKind::Gap(process) => self.out.put(process.0),
        }
    }

    fn sync(&mut self, sync: &PendingSync) {
        self.begin(head::LOCAL_SYNC | flag(sync.paused, head::PAUSED), sync.to, &sync.origin);
        self.put_time(sync.to);
        self.put_waiting(sync.from, sync.earlier);
        self.out.put(sync.needs.len() as u64);
        for need in &sync.needs {
            let (source, number) = match need.source {
                Source::Thread => (0, None),
                Source::Collective(id) => (1, Some(id)),
                Source::Command(serial) => (2, Some(serial)),
            };
            self.out.put((need.kind as u64) << 2 | source);
            number.into_iter().for_each(|number| self.out.put(number));
            self.put_time(need.met.time);
            self.out.put(need.met.thread.0);
        }
    }

    fn team_barrier(&mut self, barrier: &Collective) {
        let origin = self.origin;
        self.begin(head::TEAM_BARRIER, 0, &origin);
        self.out.put(barrier.id);
        self.out.put(barrier.members.len() as u64);
        barrier.members.iter().for_each(|member| self.put_origin(member));
    }

    fn command(&mut self, command: &Command) {
        self.begin(head::COMMAND | flag(command.paused, head::PAUSED), command.origin.time, &command.origin);
        self.out.put(command.serial);
        [command.id.0, command.queue.0, command.kind as u32, command.name.0, command.memory as u32]
            .into_iter()
            .for_each(|field| self.out.put(field));
        self.put_bytes(command.bytes);
        self.out.put(command.blocking);
        self.out.put(command.after.len() as u64);
        command.after.iter().for_each(|older| self.out.put(command.serial - older));
        self.out.put(command.run.map_or(0, |run| run.timing as u64 + 1));
        command.run.iter().flat_map(|run| [run.start, run.end]).for_each(|time| self.put_time(time));
    }
}
