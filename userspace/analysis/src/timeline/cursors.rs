//! Reads the timelines of many threads, each as far as is asked.

use weft_proto::varint::Decoder;
use weft_proto::{Nanos, StackId, ThreadId};

use super::{FileBlocks, Life, Timelines, tag};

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
    /// The time of the next step. Before the first is read, 0.
    due: Nanos,
    input: Decoder,
    block: usize,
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
        life: &Life,
        file: &FileBlocks,
        until: [Nanos; 2],
        mut each: impl FnMut(Step),
    ) -> Option<Step> {
        let (mut host_end, mut end, shift) = (self.host_end, self.end, file.shift);
        let next = loop {
            if self.input.is_done() {
                let Some(&block) = life.blocks.get(self.block) else {
                    *self = Self { due: NEVER, ..Default::default() };
                    return None;
                };
                file.store.read(block, self.input.refill());
                self.block += 1;
                continue;
            }
            let start = self.input.position();
            let tag = self.input.number();
            if let Some(code) = tag.checked_sub(tag::FIRST_STRAND) {
                let host_to = host_end.wrapping_add(self.input.number());
                let (strand, to) = (life.strands.start + code as usize / 2, shift.apply(host_to));
                let slice =
                    Step::Slice { strand, from: end, to, ends_synced: code as u8 & tag::ENDS_SYNCED != 0 };
                if to > until[0] {
                    break (start, to, Some(slice));
                }
                (host_end, end) = (host_to, to);
                each(slice);
                continue;
            }
            let host_time = host_end.wrapping_add_signed(self.input.signed());
            let time = shift.apply(host_time);
            let step = match tag {
                tag::JUMP => {
                    (host_end, end) = (host_time, time);
                    continue;
                }
                _ if time > until[1] => break (start, time, None),
                tag::SAMPLE => {
                    let sample = self.input.number();
                    let stack = file.ids.id(StackId((sample >> 1) as u32));
                    Step::Sample { time, stack, is_own_code: sample & 1 == 1 }
                }
                tag::SYNCED => Step::Synced(time),
                _ => Step::Initialised(time),
            };
            each(step);
        };
        self.input.go_back(next.0);
        (self.host_end, self.end, self.due) = (host_end, end, next.1);
        next.2
    }
}

pub(crate) struct Cursors<'a> {
    timelines: &'a Timelines,
    cursors: Vec<Cursor>,
}

impl<'a> Cursors<'a> {
    /// At the start of each timeline that is `wanted`. The others read as empty.
    pub fn new(timelines: &'a Timelines, wanted: impl Fn(&Life) -> bool) -> Self {
        let cursor = |life: &Life| match life.span {
            Some(_) if wanted(life) => {
                Cursor { end: timelines.files[life.file].shift.apply(0), ..Default::default() }
            }
            _ => Cursor { due: NEVER, ..Default::default() },
        };
        Self { timelines, cursors: timelines.lives.iter().map(cursor).collect() }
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
        let life = &self.timelines.lives[thread.index()];
        self.cursors[thread.index()].advance(life, &self.timelines.files[life.file], until, each)
    }
}
