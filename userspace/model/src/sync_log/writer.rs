//! Encodes a shard's synchronisation points.
//!
//! A record has its head, the step from the last record's time, its call and its fields. Those times never fall, and
//! every other time in a record counts back from its own.

use rustc_hash::FxHashMap;
use weft_proto::varint::{Encoder, Output};
use weft_proto::*;

use super::head;
use crate::mpi_event::{MpiEvent, MpiKind};
use crate::output::*;
use crate::reorder::{PendingSync, SyncObserver};

/// Small, because the matcher holds a block of every shard.
const BLOCK_BYTES: usize = 4000;

/// An [`Origin`]'s four ids.
type SiteKey = (u64, u64);

/// Numbers the call sites of each thread. That of no call is 0.
struct Sites {
    numbers: FxHashMap<SiteKey, u32>,
    /// For each site, the one that followed it last time. Programs loop, so this mostly spares a look-up.
    followers: Vec<(SiteKey, u32)>,
    last: u32,
}

impl Sites {
    #[inline(always)]
    fn number(&mut self, key: SiteKey) -> u32 {
        let (expected, number) = self.followers[self.last as usize];
        self.last = if expected == key { number } else { self.look_up(key) };
        self.last
    }

    #[inline(never)]
    fn look_up(&mut self, key: SiteKey) -> u32 {
        let number = *self.numbers.entry(key).or_insert_with(|| {
            self.followers.push(Default::default());
            self.followers.len() as u32 - 1
        });
        self.followers[self.last as usize] = (key, number);
        number
    }
}

/// What the next record's fields are relative to.
struct Previous {
    time: Nanos,
    call: (SiteKey, Nanos),
    request: RequestId,
    sites: Sites,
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

#[inline(always)]
fn site_key(origin: &Origin) -> SiteKey {
    let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
    (pair(origin.thread.0, origin.function.0), pair(origin.site.0, origin.stack.0))
}

fn flag(is_set: bool, flag: u64) -> u64 {
    if is_set { flag } else { 0 }
}

impl<F: FnMut(&[u8])> SyncWriter<F> {
    pub fn new(store: F) -> Self {
        let none = Default::default();
        let sites = Sites { numbers: FxHashMap::from_iter([none]), followers: vec![none], last: 0 };
        let previous = Previous { time: 0, call: Default::default(), request: RequestId::NONE, sites };
        Self { block: Encoder::default(), store, previous }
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

    /// Starts a record of the call `origin`, or else of the last record's.
    #[inline(always)]
    fn begin(&mut self, head: u64, time: Nanos, origin: Option<&Origin>) -> Fields<'_> {
        if self.block.bytes().len() >= BLOCK_BYTES {
            self.flush();
        }
        let mut fields = self.fields();
        let step = time.saturating_sub(fields.previous.time);
        let new_origin = origin.filter(|origin| (site_key(origin), origin.time) != fields.previous.call);
        fields
            .out
            .put(head | flag(step == 0, head::SAME_TIME) | flag(new_origin.is_none(), head::SAME_ORIGIN));
        if step > 0 {
            fields.out.put(step);
            fields.previous.time = time;
        }
        if let Some(origin) = new_origin {
            fields.previous.call = (site_key(origin), origin.time);
            fields.origin(origin);
        }
        fields
    }
}

impl Fields<'_> {
    #[inline(always)]
    fn time(&mut self, time: Nanos) {
        self.out.put_signed(self.previous.time.wrapping_sub(time) as i64);
    }

    /// A site's first use has its ids after its number.
    #[inline(always)]
    fn origin(&mut self, origin: &Origin) {
        let known = self.previous.sites.followers.len();
        let number = self.previous.sites.number(site_key(origin));
        self.out.put(number);
        if number as usize == known {
            std::hint::cold_path();
            for id in [origin.thread.0, origin.function.0, origin.site.0, origin.stack.0] {
                self.out.put(id);
            }
        }
        self.time(origin.time);
    }

    #[inline(always)]
    fn envelope(&mut self, comm: CommId, peer: WorldRank, tag: i32) {
        self.out.put(comm.0);
        self.out.put_signed(peer.0);
        self.out.put_signed(tag);
    }

    /// Requests are numbered in order, so each is stored as its step from the last. 0 stands for none.
    #[inline(always)]
    fn request(&mut self, request: RequestId) {
        if !request.is_some() {
            return self.out.put(0u32);
        }
        let last = std::mem::replace(&mut self.previous.request, request);
        let step = i64::from(request.0.wrapping_sub(last.0) as i32);
        self.out.put_signed(if step < 0 { step } else { step + 1 });
    }

    /// An unknown size becomes 0.
    #[inline(always)]
    fn bytes(&mut self, bytes: Bytes) {
        self.out.put(bytes.0.wrapping_add(1));
    }

    #[inline(always)]
    fn waiting(&mut self, from: Nanos, (earlier_from, earlier_ns): (Nanos, Nanos)) {
        self.time(from);
        self.out.put(earlier_ns);
        if earlier_ns > 0 {
            self.time(earlier_from);
        }
    }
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
        let mut fields = self.begin(kind | flags, event.time, Some(&event.origin));
        fields.out.put(event.position);
        match event.kind {
            MpiKind::Send { comm, peer, tag, bytes, request } => {
                fields.envelope(comm, peer, tag);
                fields.bytes(bytes);
                fields.request(request);
            }
            MpiKind::Post { comm, peer, tag, request } => {
                fields.envelope(comm, peer, tag);
                fields.request(request);
            }
            MpiKind::Received { request, peer, tag, bytes } => {
                fields.request(request);
                fields.out.put_signed(peer.0);
                fields.out.put_signed(tag);
                fields.bytes(bytes);
            }
            MpiKind::Completed { request } => fields.request(request),
            MpiKind::Dropped { request, cancelled } => {
                fields.request(request);
                fields.out.put(cancelled);
            }
            MpiKind::Probed { comm, peer, tag } => fields.envelope(comm, peer, tag),
            MpiKind::Collective { comm, pattern, root, bytes, request } => {
                fields.out.put(comm.0);
                fields.out.put(pattern as u64);
                fields.out.put_signed(root.0);
                fields.out.put(bytes);
                fields.request(request);
            }
            MpiKind::Finalize => {}
            MpiKind::End(end) => {
                fields.time(event.time);
                fields.out.put(u64::from(end.count) << 2 | flag(end.failed, 2) | flag(end.can_wait, 1));
                fields.waiting(end.from, end.earlier);
                fields.out.put(end.bytes);
            }
            MpiKind::Gap(process) => fields.out.put(process.0),
        }
    }

    fn sync(&mut self, sync: &PendingSync) {
        let head = head::LOCAL_SYNC | flag(sync.paused, head::PAUSED);
        let mut fields = self.begin(head, sync.to, Some(&sync.origin));
        fields.time(sync.to);
        fields.waiting(sync.from, sync.earlier);
        fields.out.put(sync.needs.len() as u64);
        drop(fields);
        for need in &sync.needs {
            let (source, number) = match need.source {
                Source::Thread => (0, None),
                Source::Collective(id) => (1, Some(id)),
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

    fn team_barrier(&mut self, barrier: &Collective) {
        let mut fields = self.begin(head::TEAM_BARRIER, 0, None);
        fields.out.put(barrier.id);
        fields.out.put(barrier.members.len() as u64);
        drop(fields);
        barrier.members.iter().for_each(|member| self.fields().origin(member));
    }

    fn command(&mut self, command: &Command) {
        let head = head::COMMAND | flag(command.paused, head::PAUSED);
        let mut fields = self.begin(head, command.origin.time, Some(&command.origin));
        fields.out.put(command.serial);
        for id in [command.id.0, command.queue.0, command.kind as u32, command.name.0, command.memory as u32]
        {
            fields.out.put(id);
        }
        fields.bytes(command.bytes);
        fields.out.put(command.blocking);
        fields.out.put(command.run.map_or(0, |run| run.timing as u64 + 1));
        command.run.iter().flat_map(|run| [run.start, run.end]).for_each(|time| fields.time(time));
        fields.out.put(command.after.len() as u64);
        drop(fields);
        command.after.iter().for_each(|older| self.fields().out.put(command.serial - older));
    }
}
