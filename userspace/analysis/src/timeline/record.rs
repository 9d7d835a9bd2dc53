//! The records of a timeline. Each slice is read several times, so they have fixed sizes and need no decoding loop.
//!
//! A record starts with a little-endian word, whose low bits are its tag. Most slices take that word alone. Any other
//! record goes on with a 32-bit value and a 64-bit time on its host's clock.

use weft_proto::Nanos;

pub(super) const TAG_BITS: u32 = 11;

/// The next slice starts at this time.
pub(super) const JUMP: u32 = 0;
/// Its value is twice the stack, plus 1 in the program's own code.
pub(super) const SAMPLE: u32 = 1;
/// A call that another thread may have awaited has ended.
pub(super) const SYNCED: u32 = 2;
pub(super) const INITIALISED: u32 = 3;
/// A slice with its code and its end. The code is twice the index of its strand.
pub(super) const LONG_SLICE: u32 = 4;
/// A short slice's tag is this plus its code, and the rest of its word is its length.
pub(super) const FIRST_SHORT_SLICE: u32 = 6;
/// This is added to the code if such a call ended with the slice.
pub(super) const ENDS_SYNCED: u8 = 1;

/// Where a long record's value begins.
pub(super) const VALUE_OFFSET: usize = 4;

pub(super) fn put_long(block: &mut Vec<u8>, tag: u32, value: u32, time: Nanos) {
    block.extend((u128::from(time) << 64 | u128::from(value) << 32 | u128::from(tag)).to_le_bytes());
}

/// The value and the time that follow a long record's first word, and the bytes after them.
#[inline(always)]
pub(super) fn split_long(bytes: &[u8]) -> Option<(u32, Nanos, &[u8])> {
    let (value, rest) = bytes.split_first_chunk()?;
    let (time, rest) = rest.split_first_chunk()?;
    Some((u32::from_le_bytes(*value), Nanos::from_le_bytes(*time), rest))
}
