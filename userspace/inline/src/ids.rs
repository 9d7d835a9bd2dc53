//! Numbers requests and teams within the process. A thread takes many at a time, so threads seldom meet here.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

const BATCH: u32 = 1024;
/// Uprobes count from 1 for a process until the library is injected, so the library starts far from there.
const FIRST_WHEN_INJECTED: u32 = 1 << 30;

static NEXT: AtomicU32 = AtomicU32::new(0);

/// A thread's unused ids.
#[derive(Default)]
pub struct Ids(Range<u32>);

impl Ids {
    /// An id, which is never 0. They wrap around.
    #[inline(always)]
    pub fn take(&mut self) -> u32 {
        self.0.next().unwrap_or_else(|| self.refill())
    }

    /// The id that [`Self::take`] will give, if the thread has one left.
    #[inline(always)]
    pub fn peek(&self) -> Option<u32> {
        self.0.clone().next()
    }

    /// Takes the id that [`Self::peek`] has given.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.0.start += 1;
    }

    #[cold]
    fn refill(&mut self) -> u32 {
        let first = NEXT.fetch_add(BATCH, Relaxed);
        self.0 = first + 2..first + (BATCH - 1);
        first + 1
    }
}

/// The library has joined a running program.
pub fn injected() {
    NEXT.fetch_max(FIRST_WHEN_INJECTED, Relaxed);
}
