//! A ring of raw records in shared memory. It is public API that weft's own threads do not use: see
//! `weft_wire::buffer` for theirs.
//!
//! The writer never waits: a record that does not fit is dropped and counted. The reader copies records
//! out before it looks at them, because the program can change them at any time.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::layout::{LOST, PAD, REPEAT};
use crate::raw::Head;

/// The size of the header, which the records follow.
pub const HEADER_BYTES: usize = 4096;
/// The most that a ring may hold.
pub const MAX_DATA_BYTES: usize = 64 << 20;
/// How many call sites' failed polls can be folded at once.
pub const FOLDS: usize = 4;

/// A run of failed polls that has no record yet. It is here so that it outlives a crash.
#[repr(C)]
#[allow(missing_docs)]
pub struct Fold {
    pub function: AtomicU64,
    pub site: AtomicU64,
    pub count: AtomicU64,
    pub busy: AtomicU64,
    pub first: AtomicU64,
    pub last: AtomicU64,
}

#[repr(C, align(128))]
struct Line<T>(T);

/// The start of the shared memory.
#[repr(C)]
pub struct Header {
    /// Words written and read so far, each on a cache line of its own.
    written: Line<AtomicU64>,
    read: Line<AtomicU64>,
    /// Set by the recorder when it stops reading.
    pub abandoned: AtomicU32,
    /// The thread's id in its own PID namespace, set before its first record.
    pub tid: AtomicU32,
    /// Set by the thread when it ends.
    pub closed: AtomicU32,
    /// Records dropped since the last `LOST` record.
    pub dropped: AtomicU64,
    /// When the first of them was.
    pub dropped_since: AtomicU64,
    folds: Line<[Fold; FOLDS]>,
}

impl Header {
    /// The runs of polls. Those with a count of 0 are unused.
    #[inline(always)]
    pub fn folds(&self) -> &[Fold; FOLDS] {
        &self.folds.0
    }

    /// Empties the run that ended first, and returns the function, time and body of its `POLLS` record.
    pub fn take_oldest_fold(&self) -> Option<(u16, u64, [u64; 4])> {
        let used = self.folds().iter().filter(|fold| fold.count.load(Acquire) > 0);
        let fold = used.min_by_key(|fold| fold.last.load(Relaxed))?;
        let body = [&fold.site, &fold.count, &fold.busy, &fold.first].map(|field| field.load(Relaxed));
        fold.count.store(0, Relaxed);
        Some((fold.function.load(Relaxed) as u16, fold.last.load(Relaxed), body))
    }
}

/// One side's view of a ring.
struct View {
    header: NonNull<Header>,
    capacity: usize,
    position: u64,
}

impl View {
    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: the constructors require a live mapping, and every field is atomic.
        unsafe { self.header.as_ref() }
    }

    /// The position's index in the ring, and its address.
    #[inline(always)]
    fn cursor(&self) -> (usize, *mut u64) {
        let index = self.position as usize & (self.capacity - 1);
        (index, self.header.as_ptr().cast::<u64>().wrapping_add(HEADER_BYTES / 8 + index))
    }
}

/// The traced thread's side.
pub struct Producer {
    view: View,
    /// Records fit up to this position with no look at the reader or the ring's end.
    limit: u64,
}

impl Producer {
    /// # Safety
    /// `memory` is a new, zeroed mapping of `HEADER_BYTES + data_bytes` that outlives the producer, and
    /// `data_bytes` is a power of two.
    pub unsafe fn new(memory: NonNull<u8>, data_bytes: usize) -> Self {
        Self { view: View { header: memory.cast(), capacity: data_bytes / 8, position: 0 }, limit: 0 }
    }

    /// The shared header.
    #[inline(always)]
    pub fn header(&self) -> &Header {
        self.view.header()
    }

    /// Room for a record of up to `words` words, or `None` if the record of `time` is to be dropped.
    #[inline(always)]
    pub fn reserve(&mut self, words: usize, time: impl FnOnce() -> u64) -> Option<&mut [u64]> {
        if self.view.position + words as u64 > self.limit && !self.make_room(words, time()) {
            return None;
        }
        // SAFETY: up to `limit` the words are in the mapping, and the reader is done with them.
        Some(unsafe { std::slice::from_raw_parts_mut(self.view.cursor().1, words) })
    }

    /// Publishes the first `words` words of the last reservation.
    #[inline(always)]
    pub fn commit(&mut self, words: usize) {
        self.view.position += words as u64;
        self.header().written.0.store(self.view.position, Release);
        // The lines ahead were last the reader's, and a store that must wait for one holds up the program's own.
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch reads and writes nothing, whatever the address.
        unsafe {
            std::arch::asm!(
                "prefetchw [{0} + 768]",
                "prefetchw [{0} + 832]",
                in(reg) self.view.cursor().1,
                options(nostack, readonly, preserves_flags),
            );
        }
    }

    /// Writes a whole record.
    #[inline]
    pub fn write(&mut self, head: Head, time: u64, body: &[u64]) {
        let words = body.len() + 2;
        if let Some(room) = self.reserve(words, || time) {
            room[0] = Head { words: words as u16, ..head }.pack();
            room[1] = time;
            room[2..].copy_from_slice(body);
            self.commit(words);
        }
    }

    #[cold]
    fn make_room(&mut self, words: usize, time: u64) -> bool {
        let dropped = self.header().dropped.load(Relaxed);
        let needed = words + 4;
        let capacity = self.view.capacity;
        let used = self.view.position.wrapping_sub(self.header().read.0.load(Acquire)) as usize;
        let mut free = capacity.saturating_sub(used);
        let (index, address) = self.view.cursor();
        let padding = if capacity - index < needed { capacity - index } else { 0 };
        // After a loss, wait for real room: a ring that hovers at full would keep only scraps of calls.
        let margin = if dropped > 0 { capacity / 8 } else { 0 };
        if words > u16::MAX.into() || free < padding + needed + margin {
            if dropped == 0 {
                self.header().dropped_since.store(time, Relaxed);
            }
            self.header().dropped.store(dropped + 1, Relaxed);
            self.limit = 0;
            return false;
        }
        if padding > 0 {
            // SAFETY: the cursor is in the mapping, and free.
            unsafe { address.write(Head::new(PAD, 0, 0).pack()) };
            self.commit(padding);
            free -= padding;
        }
        self.limit = self.view.position + free.min(capacity - self.view.cursor().0) as u64;
        if dropped > 0 {
            self.header().dropped.store(0, Relaxed);
            let since = self.header().dropped_since.load(Relaxed);
            self.write(Head::new(LOST, 0, 0), time, &[dropped, since]);
        }
        true
    }
}

/// The ring's positions or lengths are impossible, so the program has overwritten it.
#[derive(Debug, PartialEq, Eq)]
pub struct Corrupt;

/// The recorder's side.
pub struct Consumer {
    view: View,
    /// How far this round reads, so that a busy thread cannot hold the reader.
    end: u64,
}

impl Consumer {
    /// # Safety
    /// `memory` is a mapping of `HEADER_BYTES + data_bytes` that cannot shrink and outlives the consumer,
    /// and `data_bytes` is a power of two.
    pub unsafe fn new(memory: NonNull<u8>, data_bytes: usize) -> Self {
        Self { view: View { header: memory.cast(), capacity: data_bytes / 8, position: 0 }, end: 0 }
    }

    /// The shared header.
    pub fn header(&self) -> &Header {
        self.view.header()
    }

    /// Starts a round of reading, and returns how full the ring is, from 0 to 1.
    pub fn begin(&mut self) -> Result<f32, Corrupt> {
        let end = self.header().written.0.load(Acquire);
        let used = end.wrapping_sub(self.view.position);
        if used > self.view.capacity as u64 {
            return Err(Corrupt);
        }
        self.end = end;
        Ok(used as f32 / self.view.capacity as f32)
    }

    /// Replaces `out` with the round's next whole records, about `words` words of them, and frees their
    /// room. `out` is left empty when the round is over.
    pub fn take(&mut self, out: &mut Vec<u64>, words: usize) -> Result<(), Corrupt> {
        out.clear();
        let mut wanted = words;
        while out.is_empty() && self.view.position != self.end {
            let (index, address) = self.view.cursor();
            let (left, to_edge) =
                (self.end.wrapping_sub(self.view.position) as usize, self.view.capacity - index);
            let count = wanted.min(left).min(to_edge);
            out.reserve(count);
            // SAFETY: the source lies in the mapping, `out` has the room, and any bits make an integer.
            unsafe {
                address.copy_to_nonoverlapping(out.as_mut_ptr(), count);
                out.set_len(count);
            }
            let mut whole = 0;
            let mut skip = 0;
            while let Some(head) = out.get(whole).copied().map(Head::unpack) {
                if head.kind == REPEAT {
                    whole += 1;
                    continue;
                }
                let length = if head.kind == PAD { to_edge - whole } else { head.words.into() };
                if whole + length > left.min(to_edge) || (length < 2 && head.kind != PAD) {
                    return Err(Corrupt);
                }
                if head.kind == PAD {
                    skip = length;
                    break;
                }
                if whole + length > count {
                    wanted = wanted.max(length);
                    break;
                }
                whole += length;
            }
            out.truncate(whole);
            self.view.position = self.view.position.wrapping_add((whole + skip) as u64);
        }
        self.header().read.0.store(self.view.position, Release);
        Ok(())
    }
}
