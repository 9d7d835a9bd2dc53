//! Merges one host's streams into time order, as far as the watermarks allow.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::chunk::Chunk;
use crate::columns::MAX_TIME;
use crate::decoder::Decoder;
use crate::event::{Event, Kind};
use crate::ids::*;
use crate::remap::Remap;
use crate::schema::{ChunkKind, StreamKind};
use crate::tournament::Tournament;

/// The low bits of a key hold its source's index. Above them is its stream, and above that its time.
const INDEX_BITS: u32 = 28;

/// A chunk that failed its checks: its stream, its sequence number and its first time.
pub(crate) type Damaged = (u64, u64, Nanos);

struct Source {
    /// Chunks stay compressed until their turn.
    waiting: VecDeque<Chunk>,
    decoder: Option<Box<Decoder>>,
    /// Until its first chunk is decoded, this has only that chunk's start.
    next: Event,
    is_started: bool,
    stream: u64,
    /// The sequence number and first time of the chunk being read.
    chunk: (u64, Nanos),
}

impl Source {
    /// Loads `next`. A damaged chunk reads as a loss of unknown size, so that nothing rests on the hole.
    #[inline(never)]
    fn advance(&mut self, remap: &Remap, damaged: &mut Vec<Damaged>) -> bool {
        loop {
            if let Some(decoder) = &mut self.decoder {
                if let Some((time, kind)) = decoder.next(remap) {
                    (self.next.time, self.next.kind) = (time.max(self.next.time), kind);
                    return true;
                }
                if self.end_chunk(damaged) {
                    return true;
                }
            }
            let Some(chunk) = self.waiting.pop_front() else { return false };
            self.chunk = (chunk.header.sequence, chunk.header.first_ns);
            match Decoder::of(&chunk) {
                Some(decoder) => self.decoder = Some(Box::new(decoder)),
                None => return self.lose(chunk.header.first_ns, chunk.header.span_ns, damaged),
            }
        }
    }

    /// Appends `next` to `batch`, and the events after it that come before `until`. Returns whether it has more.
    #[inline]
    fn give(
        &mut self,
        batch: &mut Vec<Event>,
        length: usize,
        until: Nanos,
        remap: &Remap,
        damaged: &mut Vec<Damaged>,
    ) -> bool {
        batch.push(self.next);
        self.decoder.as_mut().is_some_and(|decoder| decoder.fill(batch, length, until, &mut self.next, remap))
            || self.end_chunk(damaged)
            || self.advance(remap, damaged)
    }

    /// Drops the decoder, which has given all that it can. Returns whether that leaves a loss in `next`.
    fn end_chunk(&mut self, damaged: &mut Vec<Damaged>) -> bool {
        self.decoder.take().is_some_and(|decoder| !decoder.is_done()) && self.lose(0, 0, damaged)
    }

    #[cold]
    fn lose(&mut self, first: Nanos, span_ns: Nanos, damaged: &mut Vec<Damaged>) -> bool {
        damaged.push((self.stream, self.chunk.0, self.chunk.1));
        self.next.time = first.saturating_add(span_ns).min(MAX_TIME).max(self.next.time);
        self.next.kind = Kind::Lost { count: 0, span_ns: span_ns.min(self.next.time) };
        true
    }
}

#[derive(Default)]
pub(crate) struct Merger {
    sources: Vec<Source>,
    unused: Vec<u32>,
    /// The source of each stream that has events to give.
    active: FxHashMap<u64, u32>,
    order: Tournament,
    pub watermark: Nanos,
    pub damaged: Vec<Damaged>,
}

impl Merger {
    pub fn push(&mut self, chunk: Chunk, remap: &Remap) {
        match chunk.header.kind() {
            ChunkKind::Events => self.push_events(chunk, remap),
            ChunkKind::Watermark => self.watermark = self.watermark.max(chunk.header.first_ns),
            ChunkKind::End => self.release_all(),
            _ => {}
        }
    }

    /// Loads the streams' decoders into the CPU cache, if the next `count` events are likely to come from every stream.
    /// With only a few streams, they are cached already.
    pub fn warm(&self, count: usize) {
        if (16..=count / 4).contains(&self.sources.len()) {
            let decoders = self.sources.iter().filter_map(|source| source.decoder.as_ref());
            std::hint::black_box(decoders.fold(0, |sum, decoder| sum ^ decoder.warm()));
        }
    }

    pub fn release_all(&mut self) {
        self.watermark = Nanos::MAX;
    }

    fn push_events(&mut self, chunk: Chunk, remap: &Remap) {
        let header = chunk.header;
        let key = (header.stream as u64) << 32 | u64::from(header.stream_id);
        if let Some(&index) = self.active.get(&key) {
            return self.sources[index as usize].waiting.push_back(chunk);
        }
        let thread = match header.stream() {
            StreamKind::Host | StreamKind::Cpu | StreamKind::Queue => ThreadId::NONE,
            _ => ThreadId(remap.threads.get(header.stream_id)),
        };
        let (time, host) = (header.first_ns.min(MAX_TIME), HostId(remap.hosts.get(header.host)));
        let next = Event { time, host, thread, kind: Kind::ThreadEnd {} };
        let waiting = VecDeque::from([chunk]);
        let source = Source { waiting, decoder: None, next, is_started: false, stream: key, chunk: (0, 0) };
        let index = self.unused.pop().unwrap_or(self.sources.len() as u32);
        let rank = key.min(u64::MAX >> INDEX_BITS) << INDEX_BITS | u64::from(index);
        self.order.set(index as usize, (source.next.time, rank));
        self.active.insert(key, index);
        match self.sources.get_mut(index as usize) {
            Some(slot) => *slot = source,
            None => self.sources.push(source),
        }
    }

    /// Appends the next events before the watermark to `batch`, until that has `length`.
    #[inline]
    pub fn fill(&mut self, batch: &mut Vec<Event>, length: usize, remap: &Remap) {
        while let Some((time, rank)) = self.order.least().filter(|_| batch.len() < length) {
            let index = rank as usize % (1 << INDEX_BITS);
            if time >= self.watermark {
                return;
            }
            let source = &mut self.sources[index];
            let has_more = if std::mem::replace(&mut source.is_started, true) {
                // A stream goes on for as long as it comes before all others.
                let (rival_time, rival_rank) = self.order.least_but(index);
                let until = rival_time.saturating_add((rank < rival_rank).into());
                source.give(batch, length, until.min(self.watermark), remap, &mut self.damaged)
            } else {
                source.next.time = 0;
                source.advance(remap, &mut self.damaged)
            };
            if has_more {
                self.order.set(index, (source.next.time, rank));
            } else {
                self.order.remove(index);
                self.active.remove(&source.stream);
                self.unused.push(index as u32);
            }
        }
    }
}
