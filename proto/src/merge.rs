//! Merges one host's streams into time order, as far as the watermarks allow.

use std::collections::VecDeque;
use std::ops::Range;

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

/// A stream is decoded this many events at a time, however finely it is interleaved with others.
const AHEAD: usize = 32;

/// A chunk that failed its checks: its stream, its sequence number and its first time.
pub(crate) type Damaged = (u64, u64, Nanos);

struct Source {
    /// Chunks stay compressed until their turn.
    waiting: VecDeque<Chunk>,
    decoder: Option<Box<Decoder>>,
    /// Events with its host and thread. Those in `unread` are its next.
    ahead: Vec<Event>,
    unread: Range<usize>,
    /// The time of the last event that has been decoded.
    time: Nanos,
    stream: u64,
    /// The sequence number and first time of the chunk being read.
    chunk: (u64, Nanos),
}

impl Source {
    /// Decodes its next events, and returns whether it has any. A damaged chunk reads as a loss of unknown size, so that
    /// nothing rests on the hole.
    #[inline(never)]
    fn advance(&mut self, remap: &Remap, damaged: &mut Vec<Damaged>) -> bool {
        self.ahead.resize(AHEAD, self.ahead[0]);
        loop {
            let lost = match &mut self.decoder {
                Some(decoder) if self.unread.end == AHEAD => {
                    self.unread = 0..decoder.fill(&mut self.ahead, remap);
                    let events = &mut self.ahead[self.unread.clone()];
                    events.iter_mut().take_while(|it| it.time < self.time).for_each(|it| it.time = self.time);
                    let Some(last) = events.last() else { continue };
                    self.time = last.time;
                    return true;
                }
                Some(_) => self.decoder.take().filter(|decoder| !decoder.is_done()).map(|_| (0, 0)),
                None => {
                    let Some(chunk) = self.waiting.pop_front() else { return false };
                    self.chunk = (chunk.header.sequence, chunk.header.first_ns);
                    (self.decoder, self.unread) = (Decoder::of(&chunk).map(Box::new), AHEAD..AHEAD);
                    self.decoder.is_none().then_some((chunk.header.first_ns, chunk.header.span_ns))
                }
            };
            if let Some((first, span_ns)) = lost {
                damaged.push((self.stream, self.chunk.0, self.chunk.1));
                self.time = first.saturating_add(span_ns).min(MAX_TIME).max(self.time);
                let kind = Kind::Lost { count: 0, span_ns: span_ns.min(self.time) };
                (self.ahead[0].time, self.ahead[0].kind, self.unread) = (self.time, kind, 0..1);
                return true;
            }
        }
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
        let (waiting, ahead) =
            (VecDeque::from([chunk]), vec![Event { time, host, thread, kind: Kind::ThreadEnd {} }]);
        let source =
            Source { waiting, decoder: None, ahead, unread: 0..0, time: 0, stream: key, chunk: (0, 0) };
        let index = self.unused.pop().unwrap_or(self.sources.len() as u32);
        let rank = key.min(u64::MAX >> INDEX_BITS) << INDEX_BITS | u64::from(index);
        self.order.set(index as usize, (time, rank));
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
            // A stream goes on for as long as it comes before all others.
            let (rival_time, rival_rank) = self.order.least_but(index);
            let until = rival_time.saturating_add((rank < rival_rank).into()).min(self.watermark);
            let unread = &source.ahead[source.unread.clone()];
            let unread = &unread[..unread.len().min(length - batch.len())];
            let count = if unread.last().is_some_and(|last| last.time < until) {
                batch.extend_from_slice(unread);
                unread.len()
            } else {
                unread.iter().take_while(|event| event.time < until).map(|event| batch.push(*event)).count()
            };
            source.unread.start += count;
            if !source.unread.is_empty() || source.advance(remap, &mut self.damaged) {
                self.order.set(index, (source.ahead[source.unread.start].time, rank));
            } else {
                source.ahead = Vec::new();
                self.order.remove(index);
                self.active.remove(&source.stream);
                self.unused.push(index as u32);
            }
        }
    }
}
