//! Reads the selected events of a trace's files, and merges them.

use std::sync::atomic::Ordering;

use crate::definitions::ClockShift;
use crate::event::Event;
use crate::ids::*;
use crate::merge::Merger;
use crate::remap::Remap;
use crate::scan::{Holes, Origin, Scanner};
use crate::schema::{ChunkHeader, ChunkKind};
use crate::tournament::Tournament;
use crate::trace::{FileInfo, Trace};

/// A file is decoded this many events at a time, while the state of its streams is in the cache.
const BATCH: usize = 256;

pub(crate) struct FileEvents<'a> {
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
    ) -> Self {
        let scanner = Scanner::open(origin).ok().map(|mut scanner| {
            // A file that is still being written has no definitions for what came since it was opened.
            scanner.size = scanner.size.min(info.size);
            scanner
        });
        let (shift, (merger, holes, batch)) = (*trace.definitions().shift(info.host), Default::default());
        let mut file = Self { trace, info, remap, shift, from, to, scanner, merger, holes, batch, given: 0 };
        file.merger.damaged = u64::from(file.scanner.is_none());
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
        self.batch.clear();
        self.given = 0;
        self.merger.warm(BATCH);
        while self.batch.len() < BATCH {
            if let Some(mut event) = self.merger.pop(self.remap) {
                event.time = self.shift.apply(event.time);
                if (self.from..=self.to).contains(&event.time) {
                    self.batch.push(event);
                }
            } else if !self.read_chunk() {
                self.info.damaged_events.fetch_max(self.merger.damaged, Ordering::Relaxed);
                return;
            }
        }
    }

    fn read_chunk(&mut self) -> bool {
        let Some(scanner) = &mut self.scanner else { return false };
        let wanted = |header: &ChunkHeader| {
            header.kind() == ChunkKind::Events
                && self.shift.apply(header.first_ns) <= self.to
                && self.shift.apply(header.first_ns.saturating_add(header.span_ns)) >= self.from
                && (header.process == 0
                    || self.trace.selects(ProcessId(self.remap.processes.get(header.process))))
        };
        let next = scanner.next(wanted);
        if let (Ok(Some(chunk)), 1..) = (&next, self.info.skipped_bytes)
            && let Some(hole) = self.holes.before(&chunk.header).filter(|hole| wanted(&hole.header))
        {
            self.merger.push(hole, self.remap);
        }
        match next {
            Ok(Some(chunk)) if chunk.header.kind() == ChunkKind::Events && !wanted(&chunk.header) => {}
            Ok(Some(chunk)) => self.merger.push(chunk, self.remap),
            end => {
                self.merger.damaged += u64::from(end.is_err());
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
            Some(time) => self.order.set(index, u128::from(time) << 64 | index as u128),
            None => self.order.remove(index),
        }
    }
}

impl Iterator for Events<'_> {
    type Item = Event;

    #[inline]
    fn next(&mut self) -> Option<Event> {
        let index = self.order.least()? as u64 as usize;
        let file = &mut self.files[index];
        let event = file.batch[file.given];
        file.given += 1;
        self.enter(index, Some(event.time));
        Some(event)
    }
}
