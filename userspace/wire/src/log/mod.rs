//! Encodes one thread's events into the blocks of its buffer, as the bytes that the trace will hold.
//!
//! docs/format.md describes those bytes. Nothing here waits, allocates or makes a system call. When every
//! block is full, records go to a spare one that the recorder only counts.

mod encoding;
mod fast;

use std::sync::atomic::Ordering::{Relaxed, Release};

pub use self::encoding::{Cell, Mark};
use self::encoding::{put_varint, zigzag};
pub use self::fast::Finished;
use crate::buffer::{BlockHeader, CODES, Header, Memory, NOTES, TIMES};
use crate::note::{Note, Slice, Template};

/// The most slices that can be open at once.
pub const MAX_DEPTH: usize = 256;
/// The room that any one record needs in the codes, and in the times.
const RECORD_BYTES: [usize; 2] = [96, 16];
/// The room that ending every open slice needs in the codes.
const CLOSING_BYTES: usize = 3 * MAX_DEPTH;
/// The code that ends the innermost slice, and the one that also gives a result and an outcome.
const END: u32 = 0;
const END_WITH: u32 = 1;
/// The stored form of the outcome of a call whose return was not seen.
const UNSEEN: u64 = 2;
const ONE_CALL: u64 = 1 << 32;

/// An open slice, and the stack pointer at its start.
#[derive(Clone, Copy)]
struct Open {
    sp: u64,
    slice: Slice,
}

/// The writing side of a buffer.
pub struct Log {
    at: Mark,
    codes_limit: *mut u8,
    times_limit: *mut u8,
    deadline: u64,
    slot: *mut u8,
    /// Less this, the two cursors are the block's `ends`.
    ends_origin: u64,
    notes: usize,
    next_code: u32,
    /// The stack pointer of the innermost call if the fast path has begun it, or 0, and its function. It joins `open`
    /// only if something happens inside it.
    leaf: (u64, u16),
    open: Vec<Open>,
    /// How many of the open slices began before a loss, so that their ends are not written.
    hidden: usize,
    memory: Memory,
    /// One bit a slot.
    free: u128,
    started: u64,
    reclaimed: u64,
    losses: u32,
    span: u64,
    wake_recorder: fn(),
}

impl Log {
    /// Writes to `memory`, which is new. A block covers at most `span` ticks. `wake_recorder` is called when
    /// blocks pile up. `None` if there is no memory for the open slices.
    pub fn new(memory: Memory, span: u64, wake_recorder: fn()) -> Option<Self> {
        let (mut open, none) = (Vec::new(), std::ptr::null_mut());
        open.try_reserve_exact(MAX_DEPTH).ok()?;
        Some(Self {
            at: Mark { codes: none, times: none, last: 0, tally: 0, block: 0 },
            codes_limit: none,
            times_limit: none,
            deadline: 0,
            slot: memory.slot(usize::MAX),
            ends_origin: 0,
            notes: 0,
            next_code: 0,
            leaf: (0, 0),
            open,
            hidden: 0,
            free: (1 << (memory.slots - 1)) - 1,
            memory,
            started: 0,
            reclaimed: 0,
            losses: 1,
            span,
            wake_recorder,
        })
    }

    /// The shared header.
    #[inline(always)]
    pub fn header(&self) -> &Header {
        self.memory.header()
    }

    #[inline(always)]
    fn block(&self) -> &BlockHeader {
        // SAFETY: it is a slot of the mapping, and every field is atomic.
        unsafe { &*self.slot.cast() }
    }

    /// Changes after each loss, when the recorder has forgotten the numbered paths and communicators. Never 0.
    pub fn losses(&self) -> u32 {
        self.losses
    }

    /// Whether the recorder is so far behind that what can be done without should be.
    pub fn is_crowded(&self) -> bool {
        self.started.wrapping_sub(self.header().released()) as usize * 2 > self.memory.slots
    }

    /// Lets the recorder see the records so far.
    #[inline(always)]
    pub fn publish(&mut self) {
        let (block, Mark { codes, times, last, tally, .. }) = (self.block(), self.at);
        block.last.store(last, Relaxed);
        block.tally.store(tally, Relaxed);
        let ends = (codes as u64).wrapping_add((times as u64) << 16).wrapping_sub(self.ends_origin);
        block.ends.store(ends, Release);
    }

    #[inline(always)]
    fn has_room(&self, time: u64) -> bool {
        self.at.codes < self.codes_limit
            && (time <= self.at.last || self.at.times < self.times_limit && time <= self.deadline)
    }

    #[inline(always)]
    fn make_room(&mut self, time: u64) {
        if !self.has_room(time) {
            self.start_block(time);
        }
    }

    #[cold]
    #[inline(never)]
    fn start_block(&mut self, time: u64) {
        self.push_leaf();
        self.publish();
        let (memory, time) = (self.memory, time.max(self.at.last).max(1));
        let header = memory.header();
        let slot_of = |number: u64| &header.slots[number as usize % header.slots.len()];
        while self.reclaimed < header.released().min(self.started) {
            self.free |= 1u128.wrapping_shl(slot_of(self.reclaimed).load(Relaxed).into());
            self.reclaimed += 1;
        }
        let since = header.losing_since.load(Relaxed);
        let lost = header.lost.load(Relaxed).saturating_add((self.at.tally as u32).into());
        let index = (self.free.trailing_zeros() as usize).min(memory.slots - 1);
        let is_spare = index == memory.slots - 1;
        if is_spare && since == 0 {
            (self.hidden..self.open.len()).for_each(|_| self.put_end(self.at.last, Some([0, UNSEEN])));
            self.publish();
        }
        self.begin_slot(index, time, if is_spare { self.span / 64 } else { self.span });
        if is_spare {
            header.lost.store(if since == 0 { 0 } else { lost }, Relaxed);
            header.losing_since.store(if since == 0 { time } else { since }, Release);
            return;
        }
        if since != 0 {
            // The ends of the slices that are open now are lost too.
            let lost = lost.saturating_add((self.open.len() - self.hidden) as u64);
            (self.losses, self.hidden) = (self.losses.wrapping_add(1).max(1), self.open.len());
            self.put_note(Note::Lost { count: lost.try_into().unwrap_or(u32::MAX), since });
        }
        for depth in self.hidden..self.open.len() {
            self.put_note(Note::Open(self.open[depth].slice));
        }
        self.publish();
        self.free &= !(1 << index);
        slot_of(self.started).store(index as u8, Relaxed);
        self.started += 1;
        header.started.store(self.started, Release);
        header.losing_since.store(0, Release);
        let waiting = (self.started - self.reclaimed) as usize;
        if waiting == (memory.slots / 4).clamp(2, 24) || waiting == memory.slots / 2 {
            (self.wake_recorder)();
        }
    }

    fn begin_slot(&mut self, index: usize, time: u64, span: u64) {
        self.slot = self.memory.slot(index);
        let at = |offset| self.slot.wrapping_add(offset);
        let (codes, times) = (at(CODES.start), at(TIMES.start));
        (self.codes_limit, self.times_limit) =
            (at(CODES.end - RECORD_BYTES[0] - CLOSING_BYTES), at(TIMES.end - RECORD_BYTES[1]));
        self.at = Mark { codes, times, last: time, tally: 0, block: self.at.block.wrapping_add(1).max(1) };
        self.ends_origin = (codes as u64).wrapping_add((times as u64) << 16);
        (self.notes, self.next_code, self.deadline) = (0, END_WITH + 1, time.saturating_add(span));
        self.block().start.store(time, Relaxed);
        self.block().deadline.store(self.deadline, Relaxed);
        self.publish();
    }

    /// Gives false if the block has no room for it.
    fn put_note(&mut self, note: Note) -> bool {
        let (fixed, extra) = note.encode();
        let bytes = size_of_val(&fixed) + size_of_val(extra);
        if self.notes + bytes > NOTES.len() {
            return false;
        }
        // SAFETY: the notes' area has this room, and is aligned.
        unsafe {
            let to = self.slot.add(NOTES.start + self.notes).cast::<u64>();
            to.cast::<[u64; 2]>().write(fixed);
            to.add(2).copy_from_nonoverlapping(extra.as_ptr(), extra.len());
        }
        self.notes += bytes;
        self.ends_origin = self.ends_origin.wrapping_sub((bytes as u64) << 32);
        true
    }

    /// Adds a note at `time`.
    #[inline(never)]
    pub fn note(&mut self, time: u64, note: Note) {
        self.make_room(time);
        if !self.put_note(note) {
            self.start_block(time);
            self.put_note(note);
        }
    }

    /// Whether what is written now is lost.
    pub fn is_losing(&self) -> bool {
        self.header().losing_since.load(Relaxed) != 0
    }

    #[cold]
    #[inline(never)]
    fn introduce<'a, const N: usize>(
        &mut self,
        cell: &mut Cell<N>,
        time: u64,
        describe: impl FnOnce(&mut Self) -> Template<'a>,
    ) {
        self.make_room(time);
        if cell.block == self.at.block {
            return;
        }
        let template = describe(self);
        self.note(time, Note::Template(template));
        *cell = Cell { block: self.at.block, code: self.next_code, previous: [0; N] };
        self.next_code += 1;
    }

    /// Writes an event of the template that `cell` stands for. `describe` is asked for that once in each block,
    /// and may first write the notes that it refers to.
    #[inline(always)]
    pub fn event<'a, const N: usize>(
        &mut self,
        cell: &mut Cell<N>,
        time: u64,
        fields: [u64; N],
        describe: impl FnOnce(&mut Self) -> Template<'a>,
    ) {
        const { assert!(10 * (N + 1) < RECORD_BYTES[0]) };
        if cell.block != self.at.block || !self.has_room(time) {
            // A new closure, so that what it holds is put in memory only here.
            self.introduce(cell, time, move |log: &mut Self| describe(log));
        }
        // SAFETY: there is room for a record, or `introduce` has made it.
        unsafe {
            self.at.put_head(cell.code, time);
            self.at.put_fields(cell, fields);
        }
    }

    /// The time of the last record. An event at this time is the cheapest to write.
    #[inline(always)]
    pub fn time(&self) -> u64 {
        self.at.last
    }

    /// Adds to the count of the block's calls, for an event that stands for `count` of them.
    pub fn add_calls(&mut self, count: u32) {
        self.at.tally = self.at.tally.wrapping_add(u64::from(count) << 32);
    }

    /// How many slices are open.
    #[inline(always)]
    pub fn depth(&self) -> usize {
        self.open.len() + usize::from(self.leaf.0 != 0)
    }

    #[inline(always)]
    fn push(&mut self, sp: u64, slice: Slice) {
        if self.open.len() < self.open.capacity() {
            self.open.push(Open { sp, slice });
        }
    }

    #[inline(always)]
    fn push_leaf(&mut self) {
        if self.leaf.0 != 0 {
            let (sp, function) = std::mem::take(&mut self.leaf);
            self.push(sp, Slice::Call { function });
        }
    }

    /// Prepares for a slice that begins at the stack pointer `sp`, and returns whether one more can be open.
    /// Those that lie deeper on the stack have been left by an exception or a `longjmp`, and end here.
    #[inline(always)]
    pub fn prepare(&mut self, sp: u64, time: u64) -> bool {
        self.push_leaf();
        if self.open.last().is_some_and(|open| open.sp <= sp) {
            self.abandon(self.open.iter().rposition(|open| open.sp > sp).map_or(0, |index| index + 1), time);
        }
        self.open.len() < MAX_DEPTH
    }

    /// After [`Self::prepare`], a stack pointer for a slice that outlasts the call which begins it. It lies just inside the
    /// innermost open slice, and so outside of any call that is yet to come.
    pub fn outermost_sp(&self) -> u64 {
        self.open.last().map_or(u64::MAX, |open| open.sp - 1)
    }

    /// The event just written, after [`Self::prepare`], has begun `slice`.
    #[inline(always)]
    pub fn opened(&mut self, sp: u64, slice: Slice) {
        self.push(sp, slice);
        if let Slice::Call { .. } = slice {
            self.at.tally = self.at.tally.wrapping_add(ONE_CALL);
        }
    }

    /// Whether the slice that began at `sp` is still open. If so it is now the innermost.
    #[inline(always)]
    pub fn return_to(&mut self, sp: u64, time: u64) -> bool {
        self.push_leaf();
        self.open.last().is_some_and(|open| open.sp == sp) || self.unwind_to(sp, time)
    }

    #[cold]
    fn unwind_to(&mut self, sp: u64, time: u64) -> bool {
        let index = self.open.iter().rposition(|open| open.sp == sp);
        index.inspect(|index| self.abandon(index + 1, time)).is_some()
    }

    #[cold]
    fn abandon(&mut self, depth: usize, time: u64) {
        while self.open.len() > depth {
            self.end_oddly(time, [0, UNSEEN]);
        }
    }

    /// Ends the innermost slice. A call has returned `result`.
    #[inline(always)]
    pub fn end(&mut self, time: u64, result: i32) {
        if result == 0 { self.end_with(time, None) } else { self.end_oddly(time, [zigzag(result as u64), 0]) }
    }

    #[cold]
    #[inline(never)]
    fn end_oddly(&mut self, time: u64, fields: [u64; 2]) {
        self.end_with(time, Some(fields));
    }

    #[inline(always)]
    fn end_with(&mut self, time: u64, fields: Option<[u64; 2]>) {
        self.make_room(time);
        self.open.pop();
        match self.open.len() < self.hidden {
            true => self.hidden = self.open.len(),
            false => self.put_end(time, fields),
        }
    }

    #[inline(always)]
    fn put_end(&mut self, time: u64, fields: Option<[u64; 2]>) {
        // SAFETY: the callers have made room for a record, or end slices at the last time within `CLOSING_BYTES`.
        unsafe {
            self.at.put_head(if fields.is_some() { END_WITH } else { END }, time);
            if let Some([result, outcome]) = fields {
                self.at.codes = put_varint(put_varint(self.at.codes, result), outcome);
            }
        }
    }

    /// The present place, in the block that a record at `time` would go to.
    #[inline(always)]
    pub fn mark(&mut self, time: u64) -> Mark {
        self.make_room(time);
        self.at
    }

    /// Takes back the innermost call, which began at `mark`, unless another call inside it was logged or its
    /// block has ended. Returns whether it did. The caller restores the cells that the call's events changed.
    #[inline(always)]
    pub fn retract_call(&mut self, mark: Mark) -> bool {
        let is_alone = mark.block == self.at.block && self.at.tally >> 32 == (mark.tally >> 32) + 1;
        if is_alone {
            self.at = mark;
            self.open.pop();
        }
        is_alone
    }

    /// Takes back the end of `slice`, which lies between the two marks, if nothing has been written since.
    #[inline(always)]
    pub fn reopen(&mut self, [before, after]: [Mark; 2], sp: u64, slice: Slice) -> bool {
        let is_last = after == self.at && before.block == after.block && before.codes != after.codes;
        if is_last {
            self.at = before;
            self.opened(sp, slice);
        }
        is_last
    }
}
