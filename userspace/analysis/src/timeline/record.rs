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

pub(super) const LONG_BYTES: usize = 16;
/// Where a long record's value begins.
pub(super) const VALUE_OFFSET: usize = 4;

pub(super) fn put_long(block: &mut Vec<u8>, tag: u32, value: u32, time: Nanos) {
    block.extend((u128::from(time) << 64 | u128::from(value) << 32 | u128::from(tag)).to_le_bytes());
}

/// The tag, value and time of the long record that `bytes` start with.
pub(super) fn long(bytes: &[u8]) -> (u32, u32, Nanos) {
    let record = u128::from_le_bytes(std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)));
    (record as u32 % (1 << TAG_BITS), (record >> 32) as u32, (record >> 64) as Nanos)
}
