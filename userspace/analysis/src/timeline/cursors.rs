//! Reads the timelines of many threads, each as far as is asked.

use weft_proto::{ClockShift, Nanos, StackId, ThreadId};

use super::{FileBlocks, Life, Timelines, record};
use crate::store::Extent;

/// One record of a timeline.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    /// `strand` is an index into [`Timelines::strands`]. If it `ends_synced`, it stands for a [`Self::Synced`] too.
    Slice { strand: usize, from: Nanos, to: Nanos, ends_synced: bool },
    /// It lies in the next slice.
    Sample { time: Nanos, stack: StackId, is_own_code: bool },
    /// A call has ended that another thread may have awaited.
    Synced(Nanos),
    /// `MPI_Init` has returned.
    Initialised(Nanos),
}

/// The time of the step after a timeline's last.
const NEVER: Nanos = Nanos::MAX;

/// Stands at the next step of a timeline, which it has decoded already.
#[derive(Default)]
struct Cursor<'a> {
    /// That step's time, its record's tag, and its value.
    due: Nanos,
    tag: u32,
    value: u32,
    /// Where the last slice that was given ends, and where the last that was decoded does on its host's clock.
    end: Nanos,
    host_end: Nanos,
    block: Vec<u8>,
    /// How much of that has been read.
    position: usize,
    /// Copies from its [`Life`] and its file, which most reads then need not touch.
    first_strand: usize,
    shift: Option<&'a ClockShift>,
    /// Its file, and the blocks that are still to come.
    file: Option<&'a FileBlocks>,
    blocks: &'a [Extent],
}

impl<'a> Cursor<'a> {
    /// At the start of a timeline, which reads as empty unless it `is_wanted`.
    fn new(timelines: &'a Timelines, life: &'a Life, is_wanted: bool) -> Self {
        let mut cursor = Self::default();
        if life.span.is_some() && is_wanted {
            let file = &timelines.files[life.file];
            (cursor.file, cursor.blocks, cursor.first_strand) =
                (Some(file), &life.blocks, life.strands.start);
            (cursor.shift, cursor.end) = (Some(&file.shift).filter(|it| !it.is_none()), file.shift.apply(0));
        }
        cursor.decode();
        cursor
    }

    #[inline(always)]
    fn slice(&self) -> Option<(usize, Nanos, Nanos)> {
        (self.tag >= record::LONG_SLICE).then_some((
            self.first_strand + self.value as usize / 2,
            self.end,
            self.due,
        ))
    }

    /// Gives `each` the step that it stands at, and moves on.
    #[inline(always)]
    fn step(&mut self, each: &mut impl FnMut(Step)) {
        match self.slice() {
            Some((strand, from, to)) => {
                self.end = to;
                each(Step::Slice {
                    strand,
                    from,
                    to,
                    ends_synced: self.value as u8 & record::ENDS_SYNCED != 0,
                });
            }
            None => {
                std::hint::cold_path();
                let (time, is_own_code) = (self.due, self.value & 1 == 1);
                match (self.tag, self.file) {
                    (record::SAMPLE, Some(file)) => {
                        each(Step::Sample { time, stack: file.ids.id(StackId(self.value >> 1)), is_own_code })
                    }
                    (record::SYNCED, _) => each(Step::Synced(time)),
                    _ => each(Step::Initialised(time)),
                }
            }
        }
        self.decode();
    }

    #[inline(always)]
    fn on_trace(&self, host_time: Nanos) -> Nanos {
        self.shift.map_or(host_time, |shift| shift.apply(host_time))
    }

    #[inline(always)]
    fn decode(&mut self) {
        let Some(word) = self.block.get(self.position..self.position + 4).and_then(|it| it.first_chunk())
        else {
            return self.decode_long();
        };
        let word = u32::from_le_bytes(*word);
        let tag = word % (1 << record::TAG_BITS);
        if tag < record::FIRST_SHORT_SLICE {
            return self.decode_long();
        }
        (self.tag, self.value, self.position) = (tag, tag - record::FIRST_SHORT_SLICE, self.position + 4);
        self.host_end += Nanos::from(word >> record::TAG_BITS);
        self.due = self.on_trace(self.host_end);
    }

    /// The same for a long record, or the first of a block.
    #[cold]
    #[inline(never)]
    fn decode_long(&mut self) {
        while self.position >= self.block.len() {
            let (Some(file), Some(&block)) = (self.file, self.blocks.split_off_first()) else {
                return *self = Self { due: NEVER, ..Default::default() };
            };
            self.block.clear();
            file.store.read(block, &mut self.block);
            self.position = 0;
        }
        let (tag, value, host_time) = record::long(&self.block[self.position..]);
        if tag >= record::FIRST_SHORT_SLICE && self.position + 4 <= self.block.len() {
            return self.decode();
        }
        (self.tag, self.value, self.due) = (tag, value, self.on_trace(host_time));
        self.position += record::LONG_BYTES;
        if matches!(tag, record::LONG_SLICE | record::JUMP) {
            self.host_end = host_time;
        }
        if tag == record::JUMP {
            self.end = self.due;
            self.decode();
        }
    }
}

impl Timelines {
    /// Gives `each` all the steps of one thread.
    #[inline(always)]
    pub fn steps(&self, thread: ThreadId, mut each: impl FnMut(Step)) {
        let mut cursor = Cursor::new(self, &self.lives[thread.index()], true);
        while cursor.due != NEVER {
            cursor.step(&mut each);
        }
    }
}

/// By thread.
pub(crate) struct Cursors<'a>(Vec<Cursor<'a>>);

impl<'a> Cursors<'a> {
    /// At the start of each timeline that is `wanted`. The others read as empty.
    pub fn new(timelines: &'a Timelines, wanted: impl Fn(&Life) -> bool) -> Self {
        let cursor = |life| Cursor::new(timelines, life, wanted(life));
        Self(timelines.lives.iter().map(cursor).collect())
    }

    /// Whether `thread` has steps to give that end by `time`.
    #[inline(always)]
    pub fn is_due(&self, thread: ThreadId, time: Nanos) -> bool {
        self.0.get(thread.index()).is_some_and(|cursor| cursor.due <= time)
    }

    /// Gives `each` those steps.
    #[inline(always)]
    pub fn advance(&mut self, thread: ThreadId, time: Nanos, mut each: impl FnMut(Step)) {
        let Some(cursor) = self.0.get_mut(thread.index()) else { return };
        while cursor.due <= time.min(NEVER - 1) {
            cursor.step(&mut each);
        }
    }

    /// Gives `each` the strand, start and end of the slices that end by `time`, and of the one after, which stays to
    /// be given again. The other steps are dropped.
    #[inline(always)]
    pub fn slices_through(
        &mut self,
        thread: ThreadId,
        time: Nanos,
        mut each: impl FnMut(usize, Nanos, Nanos),
    ) {
        let Some(cursor) = self.0.get_mut(thread.index()) else { return };
        while cursor.due != NEVER {
            if let Some((strand, from, to)) = cursor.slice() {
                each(strand, from, to);
                if to > time {
                    return;
                }
            }
            cursor.step(&mut drop);
        }
    }
}
