//! The flight recorder's recent past: its events, and the ended definitions that they may name.

use std::borrow::Cow;
use std::collections::{BTreeSet, VecDeque};
use std::ops::RangeInclusive;

use weft_proto::schema::{ChunkKind, Communicator, DefinitionSet};
use weft_proto::{Chunk, Nanos};

use super::under_way::{UnderWay, stream_of};

/// A short-lived thread leaves chunks with bodies below this size, which compress well only together.
const SMALL_BODY_BYTES: usize = 2048;
const CHUNKS_PER_BUNDLE: RangeInclusive<usize> = 16..=256;

/// The time of a chunk's last event.
pub fn last_time(chunk: &Chunk) -> Nanos {
    chunk.header.first_ns.saturating_add(chunk.header.span_ns)
}

#[derive(Clone, Copy, PartialEq)]
enum Content {
    /// Events or a watermark, as the recorder gave them.
    Chunk,
    /// A bundle of those.
    Bundle,
    /// A [`DefinitionSet`] of what only earlier entries name.
    Ended,
}

struct Entry {
    content: Content,
    /// Its last time is that of the latest event that it holds or defines something for.
    chunk: Chunk,
}

impl Entry {
    fn packed(content: Content, mut chunk: Chunk, last: Nanos) -> Self {
        chunk.header.first_ns = last;
        Self { content, chunk }
    }

    fn cost(&self) -> u64 {
        (self.chunk.body.len() + size_of::<Self>()) as u64
    }

    fn chunks(&self) -> Vec<Cow<'_, Chunk>> {
        match self.content {
            Content::Chunk => vec![Cow::Borrowed(&self.chunk)],
            Content::Bundle => self.chunk.unbundle().map(Cow::Owned).collect(),
            Content::Ended => Vec::new(),
        }
    }

    fn definitions(&self) -> Option<DefinitionSet> {
        (self.content == Content::Ended).then(|| self.chunk.message()).flatten()
    }
}

#[derive(Default)]
pub struct Window {
    entries: VecDeque<Entry>,
    /// How many of the last entries are small chunks.
    small: usize,
    bytes: u64,
    /// What was under way after the chunks that have been dropped.
    pub before: UnderWay,
    /// The ended communicators that only `before` still names.
    lingering: Vec<Communicator>,
    /// Events from this time on are all here.
    pub from: Nanos,
}

impl Window {
    fn add(&mut self, entry: Entry) {
        let unpacked = entry.chunk.body.len().max(entry.chunk.header.raw_size as usize);
        let is_small = entry.content == Content::Chunk && unpacked < SMALL_BODY_BYTES;
        if !is_small || self.small == *CHUNKS_PER_BUNDLE.end() {
            self.bundle();
        }
        self.small += usize::from(is_small);
        self.bytes += entry.cost();
        self.entries.push_back(entry);
    }

    /// Ends the run of small chunks, and compresses it if it is long enough.
    fn bundle(&mut self) {
        let count = std::mem::take(&mut self.small);
        if CHUNKS_PER_BUNDLE.contains(&count) {
            let small = self.entries.split_off(self.entries.len() - count);
            self.bytes -= small.iter().map(Entry::cost).sum::<u64>();
            let last = small.iter().map(|entry| last_time(&entry.chunk)).max().unwrap_or(0);
            let bundle = Chunk::bundle(small.into_iter().map(|entry| entry.chunk));
            self.add(Entry::packed(Content::Bundle, bundle, last));
        }
    }

    /// Adds events or a watermark.
    pub fn push(&mut self, chunk: Chunk) {
        self.add(Entry { content: Content::Chunk, chunk });
    }

    /// Keeps `ended` for as long as the chunks so far. None of them names it after `time`.
    pub fn push_ended(&mut self, ended: &DefinitionSet, time: Nanos) {
        self.add(Entry::packed(Content::Ended, Chunk::of(ChunkKind::Definitions, ended), time));
    }

    /// Drops what precedes `horizon`, and as much more as it takes to stay within `bytes`. Returns the
    /// processes whose definitions went with that.
    pub fn trim(&mut self, horizon: Nanos, bytes: u64) -> BTreeSet<u32> {
        self.from = self.from.max(horizon);
        let mut processes = BTreeSet::new();
        while let Some(entry) =
            self.entries.pop_front_if(|entry| last_time(&entry.chunk) < self.from || self.bytes > bytes)
        {
            self.bytes -= entry.cost();
            self.from = self.from.max(last_time(&entry.chunk) + 1);
            for chunk in entry.chunks() {
                self.before.follow(stream_of(&chunk.header), chunk.events(), |_, _| {});
            }
            if let Some(ended) = entry.definitions() {
                self.before.forget_threads(&ended.threads.iter().map(|thread| thread.id).collect());
                let named = self.before.communicators();
                self.lingering.extend(ended.communicators);
                self.lingering.retain(|comm| named.contains(&comm.id.into()));
                processes.extend(ended.processes.iter().map(|process| process.id));
            }
        }
        self.small = self.small.min(self.entries.len());
        processes
    }

    /// Its events and watermarks.
    pub fn chunks(&self) -> impl Iterator<Item = Cow<'_, Chunk>> {
        self.entries.iter().flat_map(Entry::chunks)
    }

    /// The ended definitions, latest first, so that a process comes before its threads.
    pub fn ended(&self) -> impl Iterator<Item = DefinitionSet> {
        let lingering = DefinitionSet { communicators: self.lingering.clone(), ..Default::default() };
        self.entries.iter().rev().filter_map(Entry::definitions).chain([lingering])
    }
}
