//! Reads the selected events of a trace's files, and merges them.

use crate::chunk::Chunk;
use crate::definitions::ClockShift;
use crate::event::Event;
use crate::file_info::FileInfo;
use crate::ids::*;
use crate::merge::{Damaged, Merger};
use crate::remap::Remap;
use crate::scan::{Holes, Origin, Scanner};
use crate::schema::{ChunkHeader, ChunkKind};
use crate::tournament::Tournament;
use crate::trace::Trace;

/// A file is decoded this many events at a time, while the state of its streams is in the cache.
const BATCH: usize = 256;

/// Stands for the rest of a file that can no longer be read.
const UNREADABLE: Damaged = (u64::MAX, 0, 0);

/// Which of the selected chunks to read.
#[derive(Clone, Copy)]
pub(crate) enum Part<'a> {
    All,
    /// Those of some processes, and those of no process.
    Processes(&'a (dyn Fn(ProcessId) -> bool + Sync)),
    /// Those that have a `Lost` event.
    Losses,
}

pub(crate) struct FileEvents<'a> {
    part: Part<'a>,
    trace: &'a Trace,
    info: &'a FileInfo,
    remap: &'a Remap,
    shift: ClockShift,
    from: Nanos,
    to: Nanos,
    scanner: Option<Scanner>,
    merger: Merger,
    holes: Holes,
    batch: Vec<Event>,
    /// How much of the batch has been given out.
    given: usize,
}

impl<'a> FileEvents<'a> {
    pub fn new(
        trace: &'a Trace,
        info: &'a FileInfo,
        origin: &Origin,
        remap: &'a Remap,
        (from, to): (Nanos, Nanos),
        part: Part<'a>,
    ) -> Self {
        let scanner = Scanner::open(origin).ok().map(|mut scanner| {
            // A file that is still being written has no definitions for what came since it was opened.
            scanner.size = scanner.size.min(info.size);
            scanner
        });
        let (shift, (merger, holes, batch)) = (*trace.definitions().shift(info.host), Default::default());
        let mut file =
            Self { part, trace, info, remap, shift, from, to, scanner, merger, holes, batch, given: 0 };
        file.merger.damaged.extend(file.scanner.is_none().then_some(UNREADABLE));
        file
    }

    /// The time of the next event.
    #[inline]
    fn peek(&mut self) -> Option<Nanos> {
        if self.given == self.batch.len() {
            self.refill();
        }
        self.batch.get(self.given).map(|event| event.time)
    }

    #[inline(never)]
    fn refill(&mut self) {
        let mut batch = std::mem::take(&mut self.batch);
        batch.clear();
        self.append(&mut batch, BATCH);
        (self.batch, self.given) = (batch, 0);
    }

    /// Decodes events into `batch` until it has `length`, or there are no more.
    fn append(&mut self, batch: &mut Vec<Event>, length: usize) {
        while batch.len() < length {
            let first = batch.len();
            self.merger.fill(batch, length, self.remap);
            if batch.len() == first && !self.read_chunk() {
                return self.info.note_damage(&self.merger.damaged);
            }
            if !self.shift.is_none() {
                batch[first..].iter_mut().for_each(|event| event.time = self.shift.apply(event.time));
            }
            let (from, span) = (self.from, self.to.saturating_sub(self.from));
            let is_outside = |event: &Event| event.time.wrapping_sub(from) > span;
            if batch[first..].iter().any(is_outside) {
                batch.extract_if(first.., |event| is_outside(event)).for_each(drop);
            }
        }
    }

    fn read_chunk(&mut self) -> bool {
        let Some(scanner) = &mut self.scanner else { return false };
        let process = |header: &ChunkHeader| ProcessId(self.remap.processes.get(header.process));
        let wanted = |header: &ChunkHeader| {
            let is_in_part = match self.part {
                Part::All => true,
                Part::Processes(wanted) => !process(header).is_some() || wanted(process(header)),
                Part::Losses => header.lost > 0,
            };
            header.kind() == ChunkKind::Events
                && is_in_part
                && self.shift.apply(header.first_ns) <= self.to
                && self.shift.apply(header.first_ns.saturating_add(header.span_ns)) >= self.from
                && (header.process == 0 || self.trace.selects(process(header)))
        };
        let next = scanner.next(wanted);
        if let Ok(Some(Chunk { header, .. })) = &next
            && header.kind() == ChunkKind::Events
            && match self.part {
                Part::All => true,
                Part::Processes(wanted) => wanted(process(header)),
                Part::Losses => false,
            }
        {
            self.trace.progress().advance(scanner.last.0);
        }
        if let (Ok(Some(chunk)), 1..) = (&next, self.info.skipped_bytes)
            && let Some(hole) = self.holes.before(&chunk.header).filter(|hole| wanted(&hole.header))
        {
            self.merger.push(hole, self.remap);
        }
        match next {
            Ok(Some(chunk)) if chunk.header.kind() == ChunkKind::Events && !wanted(&chunk.header) => {}
            Ok(Some(chunk)) => self.merger.push(chunk, self.remap),
            end => {
                self.merger.damaged.extend(end.is_err().then_some(UNREADABLE));
                self.scanner = None;
                self.merger.release_all();
            }
        }
        true
    }
}

/// The events of a [`Trace`], in time order.
pub struct Events<'a> {
    files: Vec<FileEvents<'a>>,
    /// Each file's next time, and below that its index.
    order: Tournament,
}

impl<'a> Events<'a> {
    pub(crate) fn new(files: impl IntoIterator<Item = FileEvents<'a>>) -> Self {
        let mut events = Self { files: files.into_iter().collect(), order: Tournament::default() };
        (0..events.files.len()).for_each(|index| events.enter(index, None));
        events
    }

    /// Gives a file its place in the order, which was by the time `was`.
    #[inline]
    fn enter(&mut self, index: usize, was: Option<Nanos>) {
        match self.files[index].peek() {
            next if next == was => {}
            Some(time) => self.order.set(index, (time, index as u64)),
            None => self.order.remove(index),
        }
    }
}

impl Events<'_> {
    /// Replaces `batch` by the next events: at least `length` while there are so many, and perhaps a few hundred more.
    /// Returns whether there were any. For one file, that is faster than iterating.
    pub fn next_batch(&mut self, batch: &mut Vec<Event>, length: usize) -> bool {
        batch.clear();
        if let [file] = &mut self.files[..] {
            batch.extend(file.batch.drain(..).skip(std::mem::take(&mut file.given)));
            file.append(batch, length);
            if batch.is_empty() {
                self.order.remove(0);
            }
        } else {
            batch.extend(self.take(length));
        }
        !batch.is_empty()
    }
}

impl Iterator for Events<'_> {
    type Item = Event;

    #[inline]
    fn next(&mut self) -> Option<Event> {
        let index = self.order.least()?.1 as usize;
        let file = &mut self.files[index];
        // It has no event at hand after `next_batch`.
        file.peek()?;
        let event = file.batch[file.given];
        file.given += 1;
        self.enter(index, Some(event.time));
        Some(event)
    }
}
