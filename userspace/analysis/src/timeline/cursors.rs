//! Reads the timelines of many threads, each as far as is asked.

use weft_proto::{Nanos, StackId, ThreadId};

use super::{FileBlocks, Life, Timelines, record};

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

#[derive(Default)]
struct Cursor {
    thread: ThreadId,
    /// Copies from its [`Life`] and its file, which most reads then need not touch.
    first_strand: usize,
    is_shifted: bool,
    /// The time of the next step. Before the first is read, 0.
    due: Nanos,
    block: Vec<u8>,
    /// How much of that has been read, and how many blocks.
    position: usize,
    blocks: usize,
    /// The end of the last slice, on its host's clock and on the trace's.
    host_end: Nanos,
    end: Nanos,
}

impl Cursor {
    /// Gives `each` the slices up to `until[0]` and the other steps up to `until[1]`. Returns the slice that it has
    /// stopped at, if it has stopped at one.
    #[inline(always)]
    fn advance(
        &mut self,
        timelines: &Timelines,
        until: [Nanos; 2],
        mut each: impl FnMut(Step),
    ) -> Option<Step> {
        let Self { thread, first_strand, is_shifted, mut host_end, mut end, .. } = *self;
        let file = || &timelines.files[timelines.lives[thread.index()].file];
        let mut unread = &self.block[self.position..];
        let (due, slice) = loop {
            let Some((word, mut rest)) = unread.split_first_chunk() else {
                if !self.load(&timelines.lives[thread.index()], file()) {
                    return None;
                }
                unread = &self.block;
                continue;
            };
            let word = u32::from_le_bytes(*word);
            let tag = word % (1 << record::TAG_BITS);
            let (value, host_time) = match tag.checked_sub(record::FIRST_SHORT_SLICE) {
                Some(code) => (code, host_end + Nanos::from(word >> record::TAG_BITS)),
                None => {
                    std::hint::cold_path();
                    let (value, host_time);
                    (value, host_time, rest) = record::split_long(rest)?;
                    (value, host_time)
                }
            };
            let time = if is_shifted { file().shift.apply(host_time) } else { host_time };
            if tag >= record::LONG_SLICE {
                let (strand, ends_synced) =
                    (first_strand + value as usize / 2, value as u8 & record::ENDS_SYNCED != 0);
                let slice = Step::Slice { strand, from: end, to: time, ends_synced };
                if time > until[0] {
                    break (time, Some(slice));
                }
                (host_end, end) = (host_time, time);
                each(slice);
            } else {
                std::hint::cold_path();
                match tag {
                    record::JUMP => (host_end, end) = (host_time, time),
                    _ if time > until[1] => break (time, None),
                    record::SAMPLE => each(Step::Sample {
                        time,
                        stack: file().ids.id(StackId(value >> 1)),
                        is_own_code: value & 1 == 1,
                    }),
                    record::SYNCED => each(Step::Synced(time)),
                    _ => each(Step::Initialised(time)),
                }
            }
            unread = rest;
        };
        self.position = self.block.len() - unread.len();
        (self.host_end, self.end, self.due) = (host_end, end, due);
        slice
    }

    /// Moves on to the next block, and returns whether there is one.
    #[cold]
    fn load(&mut self, life: &Life, file: &FileBlocks) -> bool {
        let Some(&block) = life.blocks.get(self.blocks) else {
            *self = Self { due: NEVER, ..Default::default() };
            return false;
        };
        self.block.clear();
        file.store.read(block, &mut self.block);
        (self.position, self.blocks) = (0, self.blocks + 1);
        true
    }
}

pub(crate) struct Cursors<'a> {
    timelines: &'a Timelines,
    cursors: Vec<Cursor>,
}

impl<'a> Cursors<'a> {
    /// At the start of each timeline that is `wanted`. The others read as empty.
    pub fn new(timelines: &'a Timelines, wanted: impl Fn(&Life) -> bool) -> Self {
        let cursor = |(thread, life): (u32, &Life)| match life.span {
            Some(_) if wanted(life) => {
                let shift = &timelines.files[life.file].shift;
                let (first_strand, is_shifted, end) = (life.strands.start, !shift.is_none(), shift.apply(0));
                Cursor { thread: ThreadId(thread), first_strand, is_shifted, end, ..Default::default() }
            }
            _ => Cursor { due: NEVER, ..Default::default() },
        };
        Self { timelines, cursors: (0..).zip(&timelines.lives).map(cursor).collect() }
    }

    /// Whether `thread` has steps to give that end by `time`.
    #[inline(always)]
    pub fn is_due(&self, thread: ThreadId, time: Nanos) -> bool {
        self.cursors.get(thread.index()).is_some_and(|cursor| cursor.due <= time.min(NEVER - 1))
    }

    /// Gives `each` those steps.
    #[inline(always)]
    pub fn advance(&mut self, thread: ThreadId, time: Nanos, each: impl FnMut(Step)) {
        if self.is_due(thread, time) {
            self.read(thread, [time; 2], each);
        }
    }

    /// The next slice of `thread`, which stays to be given. The other steps before it are dropped.
    #[inline]
    pub fn next_slice(&mut self, thread: ThreadId) -> Option<Step> {
        self.is_due(thread, NEVER).then(|| self.read(thread, [0, NEVER], drop))?
    }

    #[inline(always)]
    fn read(&mut self, thread: ThreadId, until: [Nanos; 2], each: impl FnMut(Step)) -> Option<Step> {
        self.cursors[thread.index()].advance(self.timelines, until, each)
    }
}
