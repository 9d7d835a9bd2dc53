//! What the decoder of each API is given.

use weft_apis::{Arg, Function};
use weft_proto::{Kind, Lane, Nanos};
use weft_wire::raw;

use crate::clock::TickClock;
use crate::output::{Output, ThreadStreams};

/// Where one thread's events go.
pub struct Context<'a> {
    /// The recording.
    pub out: &'a mut Output,
    /// The thread's part of it.
    pub streams: &'a mut ThreadStreams,
    /// Converts the inline library's times.
    pub clock: &'a TickClock,
    /// The lane that the record came by.
    pub lane: Lane,
}

impl Context<'_> {
    /// Adds an event to the thread's calls.
    #[inline(always)]
    pub fn emit(&mut self, time: Nanos, kind: Kind) {
        let stream = self.streams.calls(self.out, self.lane);
        self.out.writer.push(stream, time, kind);
    }

    /// Notes that `count` of those were dropped from `since` to `time`.
    pub fn lose(&mut self, since: Nanos, time: Nanos, count: u64) {
        let stream = self.streams.calls(self.out, self.lane);
        self.out.lose(stream, since, time, count);
    }
}

/// A call, as its entry record describes it.
pub struct Call<'a> {
    pub row: &'static Function,
    pub time: Nanos,
    pub args: &'a [u64],
    pub blocks: &'a [u64],
}

impl Call<'_> {
    /// The parameter at `position`. Above a 32-bit parameter's own bits lies garbage.
    #[inline(always)]
    pub fn at(&self, position: usize) -> u64 {
        self.args.get(position).copied().unwrap_or(0)
    }

    /// The parameter `arg`, if the function has it.
    #[inline(always)]
    pub fn get(&self, arg: Arg) -> Option<u64> {
        self.args.get(self.row.position(arg)?).copied()
    }

    /// The `int` parameter `arg`.
    #[inline(always)]
    pub fn int(&self, arg: Arg) -> Option<i32> {
        self.get(arg).map(|value| value as i32)
    }

    /// What the parameter at `position` pointed to. Empty if it was null or unreadable, and perhaps cut short.
    #[inline(always)]
    pub fn memory(&self, position: usize) -> &[u8] {
        raw::block(self.blocks, position)
    }
}

/// A call's end.
pub struct Returned<'a> {
    pub time: Nanos,
    pub result: u64,
    pub blocks: &'a [u64],
}

impl Returned<'_> {
    /// What the parameter at `position` points to now.
    #[inline(always)]
    pub fn memory(&self, position: usize) -> &[u8] {
        raw::block(self.blocks, position)
    }
}

/// The 32-bit integers in `bytes`.
pub fn ints(bytes: &[u8]) -> impl ExactSizeIterator<Item = i32> + Clone {
    bytes.as_chunks().0.iter().map(|int| i32::from_ne_bytes(*int))
}
