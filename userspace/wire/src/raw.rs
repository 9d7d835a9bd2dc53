//! Reads raw records. They may come from a traced program's memory, so nothing here trusts them.

use crate::layout::{NUMBERS, REPEAT};

/// A record's first word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head {
    /// One of the kinds in [`crate::layout`].
    pub kind: u8,
    /// A small value, as the kind says.
    pub extra: u8,
    /// An index into the API tables, unless the kind says otherwise.
    pub function: u16,
    /// The record's length in words, this one included.
    pub words: u16,
    /// The CPU, in the kernel's records. For the inline lane's, see [`crate::layout::REPEAT`].
    pub cpu: u16,
}

impl Head {
    /// A head whose length is yet to be set.
    #[inline(always)]
    pub fn new(kind: u8, extra: u8, function: u16) -> Self {
        Self { kind, extra, function, words: 0, cpu: 0 }
    }

    /// The head as a word.
    #[inline(always)]
    pub fn pack(self) -> u64 {
        u64::from(self.kind)
            | u64::from(self.extra) << 8
            | u64::from(self.function) << 16
            | u64::from(self.words) << 32
            | u64::from(self.cpu) << 48
    }

    /// The head in `word`.
    #[inline(always)]
    pub fn unpack(word: u64) -> Self {
        let (kind, extra, function) = (word as u8, (word >> 8) as u8, (word >> 16) as u16);
        Self { kind, extra, function, words: (word >> 32) as u16, cpu: (word >> 48) as u16 }
    }
}

/// A `REPEAT` record: its kind, the number of the record that it repeats, and the low bits of its time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Repeat(pub u64);

impl Repeat {
    const TIME_SHIFT: u32 = 8 + NUMBERS.ilog2();
    /// The bits of a time that it holds. The others are those of the last record that got a number.
    pub const TIME_BITS: u64 = u64::MAX >> Self::TIME_SHIFT;

    /// The record `number` again, at `time`.
    #[inline(always)]
    pub fn new(number: u16, time: u64) -> Self {
        Self(u64::from(REPEAT) | u64::from(number) << 8 | time << Self::TIME_SHIFT)
    }

    /// The record that starts with `word`, if it is a repeat.
    #[inline(always)]
    pub fn parse(word: u64) -> Option<Self> {
        (word as u8 == REPEAT).then_some(Self(word))
    }

    /// What it repeats. It is below `NUMBERS`.
    #[inline(always)]
    pub fn number(self) -> usize {
        (self.0 >> 8) as usize % NUMBERS
    }

    /// Its time, given that of the last record that got a number.
    #[inline(always)]
    pub fn time(self, numbered_at: u64) -> u64 {
        numbered_at & !Self::TIME_BITS | self.0 >> Self::TIME_SHIFT
    }
}

/// One record of any other kind.
#[derive(Clone, Copy, Debug, Default)]
pub struct Record<'a> {
    /// What it is.
    pub head: Head,
    /// When, in its writer's clock.
    pub time: u64,
    /// The words after the time.
    pub body: &'a [u64],
}

impl<'a> Record<'a> {
    /// The record at the start of `words`, unless its length is impossible.
    #[inline(always)]
    pub fn parse(words: &'a [u64]) -> Option<Self> {
        let head = Head::unpack(*words.first()?);
        Some(Self { head, body: words.get(2..head.words.into())?, time: words[1] })
    }

    /// The body's word at `index`, or 0 past its end.
    #[inline(always)]
    pub fn word(&self, index: usize) -> u64 {
        self.body.get(index).copied().unwrap_or(0)
    }

    /// The body from the word at `index` on.
    #[inline(always)]
    pub fn rest(&self, index: usize) -> &'a [u64] {
        self.body.get(index..).unwrap_or_default()
    }
}

/// The word that starts a block of `bytes` bytes, copied from the parameter at `position`.
#[inline(always)]
pub fn block_head(position: u8, bytes: usize) -> u64 {
    (bytes.div_ceil(8) as u64) << 32 | (bytes as u64) << 8 | u64::from(position)
}

/// The bytes in `blocks` that were copied from the parameter at `position`. Empty if there are none.
#[inline]
pub fn block(mut blocks: &[u64], position: usize) -> &[u8] {
    while let Some((&head, rest)) = blocks.split_first() {
        let Some((words, rest)) = rest.split_at_checked((head >> 32) as usize) else { break };
        let bytes = (head as u32 >> 8) as usize;
        if usize::from(head as u8) == position && bytes > 0 {
            return as_bytes(words).get(..bytes).unwrap_or_default();
        }
        blocks = rest;
    }
    &[]
}

/// The bytes of `words`.
#[inline(always)]
pub fn as_bytes(words: &[u64]) -> &[u8] {
    // SAFETY: integers have no padding, and bytes need no alignment.
    unsafe { std::slice::from_raw_parts(words.as_ptr().cast(), size_of_val(words)) }
}

/// The same, to be written.
#[inline(always)]
pub fn as_bytes_mut(words: &mut [u64]) -> &mut [u8] {
    // SAFETY: as in `as_bytes`, and any bytes make an integer.
    unsafe { std::slice::from_raw_parts_mut(words.as_mut_ptr().cast(), size_of_val(words)) }
}

/// The text in `words`, up to its NUL.
pub fn text(words: &[u64]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(as_bytes(words).split(|&byte| byte == 0).next().unwrap_or_default())
}

/// Reads the CPU's counter.
#[inline(always)]
pub fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the instruction only reads a counter.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(target_arch = "aarch64")]
    {
        let ticks: u64;
        // SAFETY: the instruction only reads a counter.
        unsafe { std::arch::asm!("mrs {}, cntvct_el0", out(reg) ticks, options(nomem, nostack)) };
        ticks
    }
}

/// Reads the clock of the inline lane's records where the system's clock source is the CPU's counter.
///
/// It steps every few nanoseconds, which is less than a reading takes. Finer bits would be noise in every record.
#[inline(always)]
pub fn coarse_ticks() -> u64 {
    ticks() >> if cfg!(target_arch = "x86_64") { 4 } else { 0 }
}

/// How many bytes a call instruction pushes: the return address, where it is not kept in a register.
pub const CALL_PUSHES: u64 = if cfg!(target_arch = "x86_64") { 8 } else { 0 };
