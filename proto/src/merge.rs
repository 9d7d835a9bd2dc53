//! Merges one host's streams into time order, as far as the watermarks allow.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::chunk::Chunk;
use crate::decoder::Decoder;
use crate::event::{Event, Kind};
use crate::ids::*;
use crate::remap::Remap;
use crate::schema::{ChunkKind, StreamKind};
use crate::tournament::Tournament;

/// The low bits of a key hold its source's index. Above them is its stream, and above that its time.
const INDEX_BITS: u32 = 28;

struct Source {
    /// Chunks stay compressed until their turn.
    waiting: VecDeque<Chunk>,
    decoder: Option<Decoder>,
    next: Event,
    stream: u64,
}

impl Source {
    /// Loads `next`. A damaged chunk reads as a loss of unknown size, so that nothing rests on the hole.
    #[inline]
    fn advance(&mut self, remap: &Remap, damaged: &mut u64) -> bool {
        loop {
            if let Some(decoder) = &mut self.decoder {
                if let Some((time, kind)) = decoder.next(remap) {
                    (self.next.time, self.next.kind) = (time.max(self.next.time), kind);
                    return true;
                }
                if self.decoder.take().is_some_and(|decoder| !decoder.is_done()) {
                    return self.lose(0, 0, damaged);
                }
            }
            let Some(chunk) = self.waiting.pop_front() else { return false };
            match Decoder::of(&chunk) {
                Some(decoder) => self.decoder = Some(decoder),
                None => return self.lose(chunk.header.first_ns, chunk.header.span_ns, damaged),
            }
        }
    }

    #[cold]
    fn lose(&mut self, first: Nanos, span_ns: Nanos, damaged: &mut u64) -> bool {
        *damaged += 1;
        self.next.time = first.saturating_add(span_ns).min(crate::columns::MAX_TIME).max(self.next.time);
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
    pub damaged: u64,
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

    /// Prepares the cache for about `count` events, if they are likely to come from every stream.
    pub fn warm(&self, count: usize) {
        if self.sources.len() * 4 <= count {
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
        let next =
            Event { time: 0, host: HostId(remap.hosts.get(header.host)), thread, kind: Kind::ThreadEnd {} };
        let mut source = Source { waiting: VecDeque::from([chunk]), decoder: None, next, stream: key };
        if !source.advance(remap, &mut self.damaged) {
            return;
        }
        let index = self.unused.pop().unwrap_or(self.sources.len() as u32);
        let rank = key.min(u64::MAX >> INDEX_BITS) << INDEX_BITS | u64::from(index);
        self.order.set(index as usize, u128::from(source.next.time) << 64 | u128::from(rank));
        self.active.insert(key, index);
        match self.sources.get_mut(index as usize) {
            Some(slot) => *slot = source,
            None => self.sources.push(source),
        }
    }

    /// The next event before the watermark.
    #[inline]
    pub fn pop(&mut self, remap: &Remap) -> Option<Event> {
        let key = self.order.least()?;
        let (time, rank) = ((key >> 64) as Nanos, key as u64);
        let index = rank as usize % (1 << INDEX_BITS);
        if time >= self.watermark {
            return None;
        }
        let source = &mut self.sources[index];
        let event = source.next;
        if !source.advance(remap, &mut self.damaged) {
            self.order.remove(index);
            self.active.remove(&source.stream);
            self.unused.push(index as u32);
        } else if source.next.time != time {
            self.order.set(index, u128::from(source.next.time) << 64 | u128::from(rank));
        }
        Some(event)
    }
}
