//! Encodes a shard's synchronisation points.
//!
//! A record has the step from the last record's time, the number of its shape, and its fields. Those times never fall,
//! and every other time in a record counts back from its own. A shape is a head and the ids of a call. They follow its
//! number where that is first used.

use weft_proto::varint::{Encoder, Output};
use weft_proto::*;

use super::head;
use crate::FlatMap;
use crate::mpi_event::{MpiEvent, MpiKind};
use crate::output::*;
use crate::reorder::{MpiObserver, PendingSync, SyncObserver};
use crate::system::Sleep;

/// Small, because the matcher holds a block of every shard.
const BLOCK_BYTES: usize = 4000;

/// What the next record's fields are relative to.
#[derive(Default)]
struct Previous {
    time: Nanos,
    request: RequestId,
    barrier: u64,
    shapes: FlatMap<(u128, u32), u32>,
    shape_count: u32,
}

pub(super) struct SyncWriter<F> {
    block: Encoder,
    store: F,
    previous: Previous,
}

/// Writes a few fields of a record.
struct Fields<'a> {
    out: Output<'a>,
    previous: &'a mut Previous,
}

fn flag(is_set: bool, flag: u32) -> u32 {
    if is_set { flag } else { 0 }
}

impl<F: FnMut(&[u8])> SyncWriter<F> {
    pub fn new(store: F) -> Self {
        Self { block: Encoder::default(), store, previous: Previous::default() }
    }

    #[cold]
    pub fn flush(&mut self) {
        if !self.block.bytes().is_empty() {
            (self.store)(self.block.bytes());
            self.block.clear();
        }
    }

    #[inline(always)]
    fn fields(&mut self) -> Fields<'_> {
        Fields { out: self.block.output(), previous: &mut self.previous }
    }

    /// Starts a record of the call `origin`.
    #[inline(always)]
    fn begin(&mut self, head: u32, time: Nanos, origin: &Origin) -> Fields<'_> {
        if self.block.length() >= BLOCK_BYTES {
            self.flush();
        }
        let mut fields = self.fields();
        let time = time.max(fields.previous.time);
        // A step of 0 is what the reader finds past the end of a block.
        fields.out.put(time - fields.previous.time + 1);
        fields.previous.time = time;
        fields.shape(head, origin);
        fields
    }

    /// Starts the record of a step of an MPI call.
    #[inline(always)]
    fn begin_step(&mut self, kind: u32, has_extra: bool, event: &MpiEvent) -> Fields<'_> {
        let flags = flag(event.paused, head::PAUSED) | flag(event.is_hidden, head::HIDDEN);
        let position = event.position.min(head::POSITION_LIMIT);
        let head = kind | flags | flag(has_extra, head::EXTRA) | position << head::POSITION_SHIFT;
        let mut fields = self.begin(head, event.time, &event.origin);
        if position == head::POSITION_LIMIT {
            fields.out.put(event.position - position);
        }
        fields
    }
}

impl Fields<'_> {
    #[inline(always)]
    fn time(&mut self, time: Nanos) {
        self.out.put_signed(self.previous.time.wrapping_sub(time) as i64);
    }

    #[inline(always)]
    fn shape(&mut self, head: u32, origin: &Origin) {
        let ids = [origin.thread.0, origin.function.0, origin.site.0, origin.stack.0];
        let key = (ids.iter().fold(0, |key, &id| key << 32 | u128::from(id)), head);
        if let Some(&number) = self.previous.shapes.get(key) {
            return self.out.put(number);
        }
        std::hint::cold_path();
        let number = self.previous.shape_count;
        (*self.previous.shapes.entry(key), self.previous.shape_count) = (number, number + 1);
        [number, head].into_iter().chain(ids).for_each(|field| self.out.put(field));
    }

    /// A time that is not after the record's.
    #[inline(always)]
    fn earlier(&mut self, time: Nanos) {
        self.out.put(self.previous.time.wrapping_sub(time));
    }

    #[inline(always)]
    fn envelope(&mut self, comm: CommId, peer: WorldRank, tag: i32) {
        self.out.put(comm.0);
        self.out.put_signed(peer.0);
        self.out.put_signed(tag);
    }

    /// Requests are numbered in order, so each is stored as its step from the last.
    #[inline(always)]
    fn request(&mut self, request: RequestId) {
        if request.is_some() {
            let last = std::mem::replace(&mut self.previous.request, request);
            self.out.put_signed(request.0.wrapping_sub(last.0) as i32);
        }
    }

    /// An unknown size becomes 0.
    #[inline(always)]
    fn bytes(&mut self, bytes: Bytes) {
        self.out.put(bytes.0.wrapping_add(1));
    }

    #[inline(always)]
    fn broken_waits(&mut self, (from, ns): (Nanos, Nanos)) {
        self.time(from);
        self.out.put(ns);
    }
}

impl<F: FnMut(&[u8])> MpiObserver for SyncWriter<F> {
    #[inline(always)]
    fn mpi(&mut self, event: &MpiEvent) {
        let entry = event.origin.time;
        match event.kind {
            MpiKind::Send { comm, peer, tag, bytes, request } => {
                let mut fields = self.begin_step(head::SEND, request.is_some(), event);
                fields.earlier(entry);
                fields.envelope(comm, peer, tag);
                fields.bytes(bytes);
                fields.request(request);
            }
            MpiKind::Post { comm, peer, tag, request } => {
                let mut fields = self.begin_step(head::POST, request.is_some(), event);
                fields.earlier(entry);
                fields.envelope(comm, peer, tag);
                fields.request(request);
            }
            MpiKind::Received { request, peer, tag, bytes } => {
                let mut fields = self.begin_step(head::RECEIVED, request.is_some(), event);
                fields.request(request);
                fields.out.put_signed(peer.0);
                fields.out.put_signed(tag);
                fields.bytes(bytes);
            }
            MpiKind::Completed { request } => {
                self.begin_step(head::COMPLETED, request.is_some(), event).request(request)
            }
            MpiKind::Collective { comm, pattern, root, bytes, request } => {
                let mut fields = self.begin_step(head::COLLECTIVE, request.is_some(), event);
                fields.earlier(entry);
                fields.envelope(comm, root, pattern as i32);
                fields.out.put(bytes);
                fields.request(request);
            }
            MpiKind::End(end) => {
                let is_usual = (end.from, end.earlier.1, end.failed, end.can_wait) == (entry, 0, false, true)
                    && event.time >= self.previous.time;
                let mut fields = self.begin_step(head::END, !is_usual, event);
                fields.earlier(entry);
                fields.out.put(end.count);
                fields.out.put(end.bytes);
                if !is_usual {
                    fields.time(event.time);
                    fields.time(end.from);
                    fields.broken_waits(end.earlier);
                    fields.out.put(flag(end.failed, 2) | flag(end.can_wait, 1));
                }
            }
            MpiKind::Dropped { request, cancelled } => {
                let mut fields = self.begin_step(head::DROPPED, request.is_some(), event);
                fields.request(request);
                fields.out.put(cancelled);
            }
            MpiKind::Probed { comm, peer, tag } => {
                let mut fields = self.begin_step(head::PROBED, false, event);
                fields.earlier(entry);
                fields.envelope(comm, peer, tag);
            }
            MpiKind::Finalize => self.begin_step(head::FINALIZE, false, event).earlier(entry),
            MpiKind::Gap(process) => self.begin_step(head::GAP, false, event).out.put(process.0),
        }
    }
}

impl<F: FnMut(&[u8])> SyncObserver for SyncWriter<F> {
    #[inline(always)]
    fn sync(&mut self, sync: &PendingSync) {
        let is_broken = sync.earlier.1 > 0;
        let head = head::LOCAL_SYNC | flag(sync.paused, head::PAUSED) | flag(is_broken, head::EXTRA);
        let mut fields = self.begin(head, sync.to, &sync.origin);
        fields.earlier(sync.origin.time);
        fields.earlier(sync.to);
        fields.earlier(sync.from);
        if is_broken {
            fields.broken_waits(sync.earlier);
        }
        fields.out.put(sync.needs.len() as u64);
        drop(fields);
        for need in &sync.needs {
            let (source, number) = match need.source {
                Source::Thread => (0, None),
                Source::Collective(id) => (1, Some(self.previous.barrier.wrapping_sub(id))),
                Source::Command(serial) => (2, Some(serial)),
            };
            let mut fields = self.fields();
            fields.out.put((need.kind as u64) << 2 | source);
            if let Some(number) = number {
                fields.out.put(number);
            }
            fields.time(need.met.time);
            fields.out.put(need.met.thread.0);
        }
    }

    fn sleep(&mut self, sleep: &Sleep) {
        let mut fields =
            self.begin(head::SLEEP | flag(sleep.paused, head::PAUSED), sleep.resumed, &sleep.origin);
        [sleep.origin.time, sleep.woken.time, sleep.resumed]
            .into_iter()
            .for_each(|time| fields.earlier(time));
        [sleep.kind as u32, sleep.woken.thread.0, sleep.object.0]
            .into_iter()
            .for_each(|id| fields.out.put(id));
        [sleep.ns, sleep.wake_ns].into_iter().for_each(|ns| fields.out.put(ns));
    }

    fn collective(&mut self, barrier: &Collective) {
        let mut fields = self.begin(head::TEAM_BARRIER, 0, &Origin::default());
        fields.previous.barrier = barrier.id;
        fields.out.put(barrier.members.len() as u64);
        drop(fields);
        for member in &barrier.members {
            let mut fields = self.fields();
            fields.shape(head::MEMBER, member);
            fields.time(member.time);
        }
    }

    fn command(&mut self, command: &Command) {
        let head = head::COMMAND | flag(command.paused, head::PAUSED);
        let mut fields = self.begin(head, command.origin.time, &command.origin);
        fields.earlier(command.origin.time);
        fields.out.put(command.serial);
        for id in [command.id.0, command.queue.0, command.kind as u32, command.name.0, command.memory as u32]
        {
            fields.out.put(id);
        }
        fields.bytes(command.bytes);
        fields.out.put(command.blocking);
        fields.out.put(command.group.is_some());
        command.group.into_iter().for_each(|comm| fields.out.put(comm.0));
        fields.out.put(command.run.map_or(0, |run| run.timing as u64 + 1));
        command.run.iter().flat_map(|run| [run.start, run.end]).for_each(|time| fields.time(time));
        fields.out.put(command.after.len() as u64);
        drop(fields);
        command.after.iter().for_each(|older| self.fields().out.put(command.serial - older));
    }
}
