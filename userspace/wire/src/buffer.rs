//! The memory that one thread of a traced program shares with the recorder: a header, and a pool of blocks.
//!
//! The thread fills one block at a time, and always takes the lowest free slot. So a buffer occupies only as
//! many pages as the recorder's delay calls for. The program can overwrite any of this at any time, so the
//! recorder copies before it looks, and trusts nothing.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use crate::layout::MAX_FUNCTIONS;

/// The size of the [`Header`], which the slots follow.
pub const HEADER_BYTES: usize = 48 << 10;
/// The size of a slot: a `BlockHeader`, then the block's codes, times and notes.
pub const SLOT_BYTES: usize = 64 << 10;
/// How many slots a buffer can have. The last of them takes what is lost while all others are full.
pub const SLOTS: std::ops::RangeInclusive<usize> = 3..=128;
/// How many call sites' failed polls can be summed at once.
pub const POLL_RUNS: usize = 4;
/// How many threads without a buffer a header can name.
pub const UNRECORDED: usize = 64;

pub(crate) const CODES: std::ops::Range<usize> = 64..28 << 10;
pub(crate) const TIMES: std::ops::Range<usize> = 28 << 10..44 << 10;
pub(crate) const NOTES: std::ops::Range<usize> = 44 << 10..SLOT_BYTES;

/// The size of a buffer of `slots` slots.
pub fn size(slots: usize) -> usize {
    HEADER_BYTES + slots * SLOT_BYTES
}

/// A run of failed polls that has no record yet. It is shared so that it outlives a crash.
#[repr(C)]
#[allow(missing_docs)]
pub struct PollRun {
    pub function: AtomicU64,
    pub site: AtomicU64,
    /// 0 if the run is unused.
    pub count: AtomicU64,
    pub busy: AtomicU64,
    pub first: AtomicU64,
    pub last: AtomicU64,
}

/// A [`PollRun`] that has ended. Times are in ticks.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Polled {
    pub function: u16,
    pub site: u64,
    pub count: u64,
    pub busy: u64,
    pub first: u64,
    pub last: u64,
}

/// The calls of one function that were counted and not logged. It only grows.
#[repr(C)]
pub struct Counter {
    /// How many there were.
    pub count: AtomicU64,
    /// The ticks that they waited, where any was timed.
    pub busy: AtomicU64,
}

/// Keeps what one side writes off the cache lines that the other side writes.
#[repr(C, align(128))]
struct CacheLine<T>(T);

/// What the recorder writes.
#[repr(C)]
pub struct Orders {
    /// [`ABANDONED`], or the bits of the APIs whose calls are only to be counted.
    pub control: AtomicU32,
    /// How many blocks it is done with.
    released: AtomicU64,
}

/// The bit of [`Orders::control`] that has the calls of `api` only counted.
pub const fn budget_bit(api: weft_apis::Api) -> u32 {
    1 << api as u32
}

/// The value of [`Orders::control`] once the recorder has stopped reading.
pub const ABANDONED: u32 = u32::MAX;

/// The start of a buffer.
#[repr(C)]
pub struct Header {
    /// How many blocks have been started.
    pub(crate) started: AtomicU64,
    /// The thread's id in its own PID namespace, set before its first block.
    pub tid: AtomicU32,
    /// Set by the thread when it ends.
    pub closed: AtomicU32,
    /// The ticks that the wrappers have taken, by their own measure.
    pub spent: AtomicU64,
    /// When the present loss began, or 0.
    pub(crate) losing_since: AtomicU64,
    /// Its events, apart from those in the last slot.
    pub(crate) lost: AtomicU64,
    /// How many of `counted` are in use.
    counting: AtomicU32,
    /// How many other threads of the process could not be recorded.
    pub unrecorded_count: AtomicU32,
    orders: CacheLine<Orders>,
    /// The slots of the latest blocks, by their numbers.
    pub(crate) slots: [AtomicU8; *SLOTS.end()],
    /// The runs of failed polls.
    pub polls: [PollRun; POLL_RUNS],
    /// The first of the unrecorded threads, each as a reason << 32 | its id.
    pub unrecorded: [AtomicU64; UNRECORDED],
    /// The functions whose counters are in use.
    counted: [AtomicU16; MAX_FUNCTIONS],
    /// By function.
    pub counters: [Counter; MAX_FUNCTIONS],
}

const _: () = assert!(size_of::<Header>() <= HEADER_BYTES && size_of::<BlockHeader>() <= CODES.start);

impl Header {
    /// What the recorder has asked for.
    #[inline(always)]
    pub fn orders(&self) -> &Orders {
        &self.orders.0
    }

    pub(crate) fn released(&self) -> u64 {
        self.orders.0.released.load(Acquire)
    }

    /// Counts a call of `function` that took `busy` ticks. Only the buffer's thread may.
    #[inline(always)]
    pub fn count(&self, function: u16, busy: u64) {
        let Some(counter) = self.counters.get(usize::from(function)) else { return };
        let count = counter.count.load(Relaxed);
        if count == 0 {
            let used = self.counting.load(Relaxed);
            self.counted.get(used as usize).into_iter().for_each(|place| place.store(function, Relaxed));
            self.counting.store(used.wrapping_add(1), Release);
        }
        counter.busy.store(counter.busy.load(Relaxed).wrapping_add(busy), Relaxed);
        counter.count.store(count.wrapping_add(1), Relaxed);
    }

    /// Each counter in use: its function, count and busy ticks.
    pub fn counts(&self) -> impl Iterator<Item = (u16, u64, u64)> {
        self.counted.iter().take(self.counting.load(Acquire) as usize).filter_map(|function| {
            let function = function.load(Relaxed);
            let counter = self.counters.get(usize::from(function))?;
            Some((function, counter.count.load(Relaxed), counter.busy.load(Relaxed)))
        })
    }

    /// Empties the run of polls that ended first.
    pub fn take_oldest_polls(&self) -> Option<Polled> {
        let used = self.polls.iter().filter(|run| run.count.load(Acquire) > 0);
        let run = used.min_by_key(|run| run.last.load(Relaxed))?;
        let [function, site, count, busy, first, last] =
            [&run.function, &run.site, &run.count, &run.busy, &run.first, &run.last]
                .map(|it| it.load(Relaxed));
        run.count.store(0, Relaxed);
        Some(Polled { function: function as u16, site, count, busy, first, last })
    }
}

/// The start of a slot. Times are in ticks.
#[repr(C)]
pub(crate) struct BlockHeader {
    /// Where its codes, times and notes end, in 16 bits each. Stored last, so that they hold whole records.
    pub ends: AtomicU64,
    /// The time of its last record.
    pub last: AtomicU64,
    /// Its calls << 32 | its events.
    pub tally: AtomicU64,
    /// The time from which its first record counts.
    pub start: AtomicU64,
    /// A record of a later time goes in another block.
    pub deadline: AtomicU64,
}

/// A mapped buffer.
#[derive(Clone, Copy)]
pub struct Memory {
    start: NonNull<u8>,
    pub(crate) slots: usize,
}

// SAFETY: it is shared between processes anyway, and only reached through atomics and raw copies.
unsafe impl Send for Memory {}

impl Memory {
    /// # Safety
    /// `start` is a page-aligned mapping of `size(slots)` bytes, with `slots` in [`SLOTS`], that cannot shrink
    /// and outlives every use of the result.
    pub unsafe fn new(start: NonNull<u8>, slots: usize) -> Self {
        Self { start, slots }
    }

    /// Its header.
    #[inline(always)]
    pub fn header(&self) -> &Header {
        // SAFETY: the constructor requires a live mapping, and every field is atomic.
        unsafe { self.start.cast().as_ref() }
    }

    /// The address of a slot. An index past the end gives the last.
    pub(crate) fn slot(&self, index: usize) -> *mut u8 {
        self.start.as_ptr().wrapping_add(size(index.min(self.slots - 1)))
    }

    fn block_header(&self, index: usize) -> &BlockHeader {
        // SAFETY: as in `header`.
        unsafe { &*self.slot(index).cast() }
    }
}

/// The buffer's positions are impossible, so the program has overwritten it.
#[derive(Debug, PartialEq, Eq)]
pub struct Corrupt;

/// The oldest block that the recorder has not released, as far as it was published at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    slot: usize,
    /// The bytes of its codes, times and notes.
    lengths: [usize; 3],
    /// The thread has gone on to another.
    pub is_closed: bool,
    /// The time from which its first record counts.
    pub start: u64,
    /// The time of its last record.
    pub last: u64,
    /// It takes no record of a later time.
    pub deadline: u64,
    /// How many calls it holds.
    pub calls: u32,
    /// How many events.
    pub events: u32,
}

/// The recorder's side of a buffer.
pub struct Reader {
    memory: Memory,
    released: u64,
}

impl Reader {
    /// Reads `memory` from its first block on.
    pub fn new(memory: Memory) -> Self {
        Self { memory, released: 0 }
    }

    /// The shared header.
    pub fn header(&self) -> &Header {
        self.memory.header()
    }

    /// How many blocks are waiting, the open one included.
    pub fn waiting(&self) -> usize {
        self.header().started.load(Acquire).wrapping_sub(self.released).min(self.memory.slots as u64) as usize
    }

    /// The oldest block.
    pub fn block(&self) -> Result<Option<Block>, Corrupt> {
        let header = self.header();
        let waiting = header.started.load(Acquire).wrapping_sub(self.released);
        if waiting == 0 {
            return Ok(None);
        }
        let slot = usize::from(header.slots[self.released as usize % header.slots.len()].load(Relaxed));
        let block = self.memory.block_header(slot);
        let ends = block.ends.load(Acquire);
        let areas = [CODES, TIMES, NOTES];
        let lengths: [usize; 3] = std::array::from_fn(|at| usize::from((ends >> (16 * at)) as u16));
        let fits = lengths.iter().zip(&areas).all(|(length, area)| *length <= area.len());
        if waiting >= self.memory.slots as u64 || slot >= self.memory.slots || !fits {
            return Err(Corrupt);
        }
        let tally = block.tally.load(Relaxed);
        Ok(Some(Block {
            slot,
            lengths,
            is_closed: waiting > 1,
            start: block.start.load(Relaxed),
            last: block.last.load(Relaxed),
            deadline: block.deadline.load(Relaxed),
            calls: (tally >> 32) as u32,
            events: tally as u32,
        }))
    }

    fn append<T>(&self, block: &Block, bytes: std::ops::Range<usize>, out: &mut Vec<T>) {
        let count = bytes.len() / size_of::<T>();
        out.reserve(count);
        // SAFETY: `block` checked that the range lies in the slot, `out` has the room, and the callers' integers
        // can have any bits.
        unsafe {
            let from = self.memory.slot(block.slot).add(bytes.start);
            from.copy_to_nonoverlapping(out.as_mut_ptr().add(out.len()).cast(), count * size_of::<T>());
            out.set_len(out.len() + count);
        }
    }

    /// Appends the block's codes and times.
    pub fn copy_records(&self, block: &Block, codes: &mut Vec<u8>, times: &mut Vec<u8>) {
        self.append(block, CODES.start..CODES.start + block.lengths[0], codes);
        self.append(block, TIMES.start..TIMES.start + block.lengths[1], times);
    }

    /// Appends the words of its notes, from the word `from` on.
    pub fn copy_notes(&self, block: &Block, from: usize, words: &mut Vec<u64>) {
        let end = NOTES.start + block.lengths[2];
        self.append(block, (NOTES.start + from * 8).min(end)..end, words);
    }

    /// Gives the oldest block's slot back to the thread.
    pub fn release(&mut self) {
        self.released += 1;
        self.header().orders().released.store(self.released, Release);
    }

    /// If the thread is losing events now: since when, and how many.
    pub fn loss(&self) -> Option<(u64, u64)> {
        let (header, spill) = (self.header(), self.memory.block_header(self.memory.slots - 1));
        let count = header.lost.load(Relaxed).saturating_add((spill.tally.load(Relaxed) as u32).into());
        Some((header.losing_since.load(Acquire), count)).filter(|(since, _)| *since != 0)
    }
}
