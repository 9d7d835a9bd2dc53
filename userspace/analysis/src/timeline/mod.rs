//! What each thread did and when, in a few bytes for each slice.
//!
//! The first step writes a timeline for each thread. The second step works on synchronisation points, and reads a
//! thread's timeline only as far as a wait or a replay needs it.

mod cursors;
mod record;
#[cfg(test)]
mod tests;
mod writer;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weft_model::{Scope, grown};
use weft_proto::*;

pub(crate) use self::cursors::{Cursors, Step};
pub(crate) use self::writer::TimelineWriter;
use crate::diagnosis::activity::Activity;
use crate::store::{Extent, Store};

/// A slice of this many sampling periods has enough samples of its own to be judged by them.
pub(crate) const LONG_SLICE_PERIODS: u64 = 2;

/// All the slices in which one thread did one thing.
#[derive(Serialize, Deserialize)]
pub(crate) struct Strand {
    pub thread: ThreadId,
    pub activity: Activity,
    pub scope: Scope,
    pub paused: bool,
    /// It lies before `MPI_Init` returned, or after `MPI_Finalize` was called.
    pub is_outside: bool,
    pub total_ns: Nanos,
}

impl Strand {
    pub fn is_analysed(&self) -> bool {
        !self.paused && !self.is_outside
    }
}

/// A library's function, a path on which it was called, and its time there.
pub(crate) type CallPath = (FunctionId, StackId, Nanos);

/// One thread's timeline, in the ids and the clock of its file.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Timeline {
    thread: ThreadId,
    span: Option<(Nanos, Nanos)>,
    works: bool,
    strands: Vec<Strand>,
    /// The samples in short slices: a strand, a stack and a count.
    pooled: Vec<(u32, StackId, u64)>,
    calls: Vec<CallPath>,
    blocks: Vec<Extent>,
}

/// Where one file's blocks lie, and what their ids and times are in the whole trace.
pub(crate) struct FileBlocks {
    pub store: Arc<Store>,
    pub ids: Translation,
    pub shift: ClockShift,
}

/// One thread's timeline, in the whole trace.
#[derive(Default)]
pub(crate) struct Life {
    /// Its first and last moment.
    pub span: Option<(Nanos, Nanos)>,
    /// It has called a runtime to do parallel work.
    pub works: bool,
    /// Its part of [`Timelines::strands`].
    pub strands: Range<usize>,
    pub calls: Vec<CallPath>,
    file: usize,
    blocks: Vec<Extent>,
}

#[derive(Default)]
pub(crate) struct Timelines {
    pub files: Vec<FileBlocks>,
    /// By thread.
    pub lives: Vec<Life>,
    pub strands: Vec<Strand>,
    /// The samples in short slices: a strand, a stack and a count.
    pub pooled: Vec<(usize, StackId, u64)>,
}

impl Timelines {
    /// Adds a timeline of the file `file`.
    pub fn add(&mut self, file: usize, timeline: Timeline) {
        let (FileBlocks { ids, shift, .. }, first) = (&self.files[file], self.strands.len());
        let thread = ids.id(timeline.thread);
        let translate = |strand: Strand| Strand {
            thread,
            activity: ids.id(strand.activity),
            scope: ids.id(strand.scope),
            ..strand
        };
        self.strands.extend(timeline.strands.into_iter().map(translate));
        let pooled = timeline.pooled.into_iter();
        self.pooled
            .extend(pooled.map(|(strand, stack, count)| (first + strand as usize, ids.id(stack), count)));
        *grown(&mut self.lives, thread.index()) = Life {
            span: timeline.span.map(|(from, to)| (shift.apply(from), shift.apply(to))),
            works: timeline.works,
            strands: first..self.strands.len(),
            calls: timeline
                .calls
                .into_iter()
                .map(|(function, stack, ns)| (ids.id(function), ids.id(stack), ns))
                .collect(),
            file,
            blocks: timeline.blocks,
        };
    }

    /// Whether every block so far could be read.
    pub fn check(&self) -> io::Result<()> {
        self.files.iter().try_for_each(|file| file.store.check())
    }
}
