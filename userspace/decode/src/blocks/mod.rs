//! Moves one thread's blocks from its buffer to the trace. It reads their notes, and leaves their records alone.

mod notes;

use std::ops::RangeInclusive;
use std::sync::{Mutex, PoisonError};

use rustc_hash::FxHashMap;
use weft_proto::{Batch, BlockLayout, FrameId, Kind, Lane, Nanos, Outcome, StreamKind};
use weft_wire::buffer::{Block, Corrupt, POLL_RUNS, Reader, SLOTS};
use weft_wire::note::Note;

use self::notes::{Notes, Scope};
use crate::calls::{Context, ProcessCalls, Shared};
use crate::clock::TickClock;
use crate::output::{Output, ThreadStreams};

/// A batch of this size is compressed while it is still in the cache.
const BATCH_BYTES: usize = 192 << 10;
/// A block takes no more records once its deadline is this far past, unless its thread was stopped in a wrapper.
const SETTLING: Nanos = 20_000_000;
/// What a stub takes to count a call. That is too little for a wrapper to time.
const COUNT_NS: Nanos = 1;

/// How far to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The blocks that are closed.
    Closed,
    /// Also the notes so far, even if they are newer than the clock's last reading.
    Notes,
    /// Also the open block if it can take no more, and write all that has been read.
    Flush,
    /// Everything: the thread, or the recording, ended at this time.
    End(Nanos),
}

/// Where one thread's blocks go.
pub struct Drain<'a, 'b> {
    /// What all processes share. It is locked only to look up a note or to add a finished chunk.
    pub trace: &'a Mutex<(&'b mut Output, &'b mut Shared)>,
    /// The thread's process.
    pub process: &'a mut ProcessCalls,
    /// The thread's streams.
    pub streams: &'a mut ThreadStreams,
    /// Nothing newer than its last reading is read, since the process's mappings are known only up to then.
    pub clock: &'a TickClock,
}

impl Drain<'_, '_> {
    fn with<T>(&mut self, work: impl FnOnce(&mut Scope) -> T) -> T {
        let (out, shared) = &mut *self.trace.lock().unwrap_or_else(PoisonError::into_inner);
        let cx = &mut Context { out, streams: self.streams, clock: self.clock, lane: Lane::Inline };
        work(&mut Scope { process: self.process, shared, cx })
    }

    /// The readings and the times of `ticks`, which the program may have overwritten.
    fn convert(&self, ticks: RangeInclusive<u64>) -> (Vec<(u64, Nanos)>, RangeInclusive<Nanos>) {
        let last = self.clock.now().min(*ticks.end());
        let ticks = last.min(*ticks.start())..=last;
        (self.clock.readings(&ticks), self.clock.time(*ticks.start())..=self.clock.time(last))
    }
}

/// What a thread's wrappers have cost it since the last time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spent(pub Nanos);

/// One thread's buffer, as far as it has been read.
pub struct Blocks {
    reader: Reader,
    notes: Notes,
    /// How many words of the oldest block's notes have been read, and what they say.
    notes_read: usize,
    layout: BlockLayout,
    /// That block, as it was when it went into a batch while still open.
    taken: Option<Block>,
    batch: Batch,
    /// Each counter's count and ticks at the last look, and when that was.
    counts: FxHashMap<u16, (u64, u64)>,
    counted_at: Nanos,
    spent: u64,
}

impl Blocks {
    /// Reads a buffer that was made at `time`.
    pub fn new(reader: Reader, time: Nanos) -> Self {
        let (notes, notes_read, layout, taken, batch, counts, spent) = Default::default();
        Self { reader, notes, notes_read, layout, taken, batch, counts, counted_at: time, spent }
    }

    /// The buffer.
    pub fn reader(&self) -> &Reader {
        &self.reader
    }

    /// Whether only the open block is left, with nothing in it that is newer than the tick `now`. If the thread has
    /// ended, [`Progress::End`] then moves no event to an earlier time.
    pub fn has_caught_up(&self, now: u64) -> bool {
        let block = match self.reader.block() {
            Ok(Some(block)) => block,
            none => return none.is_ok(),
        };
        let mut words = Vec::new();
        self.reader.copy_notes(&block, self.notes_read, &mut words);
        let mut rest = &words[..];
        let mut notes = std::iter::from_fn(|| Note::decode(&mut rest));
        let is_new = |note| matches!(note, Note::Layer { time, .. } | Note::Cuda { time, .. } if time > now);
        !block.is_closed && block.last <= now && !notes.any(is_new)
    }

    /// Reads on.
    pub fn drain(&mut self, drain: &mut Drain, progress: Progress) -> Result<Spent, Corrupt> {
        let read = self.read_blocks(drain, progress);
        if read.is_err() || matches!(progress, Progress::Flush | Progress::End(_)) {
            self.write_batch(drain);
        }
        let open = read?;
        let now = drain.clock.time(drain.clock.now());
        let counted = match progress {
            // A thread's counts must come before its end.
            Progress::End(time) => {
                self.finish(drain, open, time);
                self.write_counts(drain, time.saturating_sub(1))
            }
            _ => self.write_counts(drain, now),
        };
        let spent = self.reader.header().spent.load(std::sync::atomic::Ordering::Relaxed);
        let ticks = spent.saturating_sub(std::mem::replace(&mut self.spent, spent));
        Ok(Spent(drain.clock.span(ticks).saturating_add(counted.saturating_mul(COUNT_NS)).min(now)))
    }

    /// Returns the block that is still open.
    fn read_blocks(&mut self, drain: &mut Drain, progress: Progress) -> Result<Option<Block>, Corrupt> {
        let is_end = matches!(progress, Progress::End(_));
        // A busy thread must not keep the reader here.
        for _ in 0..*SLOTS.end() {
            let Some(block) = self.reader.block()? else { break };
            let is_new = block.last > drain.clock.now();
            if is_new && !is_end && progress != Progress::Notes {
                break;
            }
            if !self.read_notes(drain, &block, is_end)? {
                return Ok(Some(block));
            }
            let is_settled =
                || drain.clock.time(block.deadline) + SETTLING < drain.clock.time(drain.clock.now());
            if is_end || !is_new && (block.is_closed || progress == Progress::Flush && is_settled()) {
                self.take(drain, block);
            }
            if !block.is_closed || is_new && !is_end {
                return Ok(Some(block));
            }
            self.reader.release();
            (self.notes_read, self.taken) = (0, None);
            self.layout.templates.clear();
            self.layout.open.clear();
        }
        Ok(None)
    }

    /// Returns whether it has read all. A time that the clock cannot convert yet is left for the next round.
    fn read_notes(&mut self, drain: &mut Drain, block: &Block, is_end: bool) -> Result<bool, Corrupt> {
        let mut words = Vec::new();
        self.reader.copy_notes(block, self.notes_read, &mut words);
        self.layout.start = block.start;
        if let Some(Note::Lost { count, since }) = Note::decode(&mut &words[..]) {
            self.write_batch(drain);
            let span = drain.convert(since..=block.start).1;
            drain.with(|scope| scope.cx.lose(*span.start(), *span.end(), count.into()));
        }
        if words.is_empty() {
            return Ok(true);
        }
        drain.with(|scope| {
            let mut rest = &words[..];
            while let left @ 1.. = rest.len() {
                match Note::decode(&mut rest).ok_or(Corrupt)? {
                    Note::Layer { time, .. } | Note::Cuda { time, .. }
                        if time > scope.cx.clock.now() && !is_end =>
                    {
                        return Ok(false);
                    }
                    note => self.notes.take(scope, &mut self.layout, note),
                }
                self.notes_read += left - rest.len();
            }
            Ok(true)
        })
    }

    fn copy(&self, block: &Block, batch: &mut Batch) {
        batch.push(&self.layout, block.last, block.events, |codes, times| {
            self.reader.copy_records(block, codes, times)
        });
    }

    /// The block's events, and those that would end what it leaves open.
    fn decode(&self, drain: &Drain, block: &Block) -> (Vec<(Nanos, Kind)>, Vec<Kind>) {
        let mut alone = Batch::default();
        self.copy(block, &mut alone);
        let Some((readings, span)) = alone.ticks().map(|ticks| drain.convert(ticks)) else {
            let endings = self.layout.open.iter().filter_map(|event| event.ending(Outcome::StillOpen));
            return (Vec::new(), endings.collect());
        };
        alone.decode(&readings, span, Outcome::StillOpen)
    }

    fn take(&mut self, drain: &mut Drain, block: Block) {
        let earlier = self.taken.replace(block);
        match earlier {
            None => {
                let mut batch = std::mem::take(&mut self.batch);
                self.copy(&block, &mut batch);
                self.batch = batch;
            }
            Some(earlier) if earlier.events >= block.events => return,
            // Its thread was stopped between reading the clock and writing, so the rest must go one by one.
            Some(earlier) => {
                self.write_batch(drain);
                let rest = self.decode(drain, &block).0.into_iter().skip(earlier.events as usize);
                drain.with(|scope| rest.for_each(|(time, event)| scope.cx.emit(time, event)));
            }
        }
        let calls = block.calls.saturating_sub(earlier.map_or(0, |earlier| earlier.calls));
        drain.with(|scope| scope.cx.out.calls = scope.cx.out.calls.saturating_add(calls.into()));
        if self.batch.size() >= BATCH_BYTES {
            self.write_batch(drain);
        }
    }

    fn write_batch(&mut self, drain: &mut Drain) {
        if let Some((readings, span)) = self.batch.ticks().map(|ticks| drain.convert(ticks)) {
            let packed = self.batch.pack(&readings, span);
            drain.with(|Scope { cx, .. }| {
                let stream = cx.streams.calls(cx.out, cx.lane);
                cx.out.writer.push_batch(stream, packed);
            });
        }
    }

    /// Writes the calls that were counted since the last time, and returns how many they were.
    fn write_counts(&mut self, drain: &mut Drain, time: Nanos) -> u64 {
        let span_ns = time.saturating_sub(std::mem::replace(&mut self.counted_at, time));
        let mut all = 0u64;
        for (function, total, busy) in self.reader.header().counts() {
            let before = self.counts.insert(function, (total, busy)).unwrap_or_default();
            let (count, busy) = (total.saturating_sub(before.0), busy.saturating_sub(before.1));
            if count > 0 || busy > 0 {
                all = all.saturating_add(count);
                drain.with(|scope| {
                    let (function, Context { out, streams, clock, .. }) =
                        (scope.called(function), &mut *scope.cx);
                    let busy_ns = clock.span(busy).min(span_ns);
                    out.calls = out.calls.saturating_add(count);
                    let event = Kind::Polls { function, site: FrameId::NONE, count, busy_ns, span_ns };
                    streams.push(out, StreamKind::Samples, time, event);
                });
            }
        }
        all
    }

    /// Writes what the thread had yet to: its last polls, the ends of its open calls, and a loss that lasted.
    fn finish(&mut self, drain: &mut Drain, open: Option<Block>, end: Nanos) {
        let endings = open.map(|block| self.decode(drain, &block).1).unwrap_or_default();
        let polls =
            Vec::from_iter(std::iter::from_fn(|| self.reader.header().take_oldest_polls()).take(POLL_RUNS));
        drain.with(|scope| {
            let clock = scope.cx.clock;
            for run in polls {
                let (time, function) = (clock.time(run.last).min(end), scope.called(run.function));
                let site = scope.shared.code.frame(
                    scope.cx.out,
                    &scope.process.sites.space,
                    run.site.wrapping_sub(1),
                );
                let span_ns = time.saturating_sub(clock.time(run.first));
                let busy_ns = clock.span(run.busy).min(span_ns);
                scope.cx.out.calls = scope.cx.out.calls.saturating_add(run.count);
                scope.cx.emit(time, Kind::Polls { function, site, count: run.count, busy_ns, span_ns });
            }
            endings.into_iter().rev().for_each(|ending| scope.cx.emit(end, ending));
            if let Some((since, count)) = self.reader.loss() {
                scope.cx.lose(clock.time(since).min(end), end, count);
            }
        });
    }
}
