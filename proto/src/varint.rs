//! Sequences of variable-length integers, for the analysis's own logs. A trace's chunks have their own encoders.

use crate::columns::take_varint;
use crate::ids::Nanos;

/// Appends integers to a block of bytes.
#[derive(Default)]
pub struct Encoder {
    bytes: Vec<u8>,
    time: Nanos,
}

impl Encoder {
    /// Appends `value`.
    #[inline(always)]
    pub fn put(&mut self, value: impl Into<u64>) {
        let value = value.into();
        if value < 1 << 7 {
            self.bytes.push(value as u8);
        } else if value < 1 << 14 {
            self.bytes.extend_from_slice(&[value as u8 | 0x80, (value >> 7) as u8]);
        } else {
            self.put_long(value);
        }
    }

    fn put_long(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.bytes.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.bytes.push(value as u8);
    }

    /// Appends a number that is near 0, on either side.
    #[inline(always)]
    pub fn put_signed(&mut self, value: impl Into<i64>) {
        let value = value.into();
        self.put((value << 1 ^ value >> 63) as u64);
    }

    /// Appends `time`, as its difference from the last one in this block.
    #[inline]
    pub fn put_time(&mut self, time: Nanos) {
        let step = time.wrapping_sub(std::mem::replace(&mut self.time, time));
        self.put_signed(step as i64);
    }

    /// Sets `bits`, which are below 128, in the number that starts at the byte `at`.
    #[inline]
    pub fn set_low_bits(&mut self, at: usize, bits: u8) {
        self.bytes[at] |= bits;
    }

    /// The block so far.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Starts a new block, which can be decoded alone.
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.time = 0;
    }
}

/// Reads back what an [`Encoder`] wrote. Past the block's end, every number is 0.
#[derive(Default)]
pub struct Decoder {
    bytes: Vec<u8>,
    at: usize,
    time: Nanos,
}

impl Decoder {
    /// Moves on to a new block, which the caller puts in the empty buffer that comes back.
    pub fn refill(&mut self) -> &mut Vec<u8> {
        self.bytes.clear();
        (self.at, self.time) = (0, 0);
        &mut self.bytes
    }

    /// Whether the whole block has been read.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.at >= self.bytes.len()
    }

    /// How many bytes of the block have been read.
    #[inline]
    pub fn position(&self) -> usize {
        self.at
    }

    /// Returns to an earlier [`Self::position`], since which no time was read.
    #[inline]
    pub fn go_back(&mut self, position: usize) {
        self.at = position;
    }

    /// Reads what [`Encoder::put`] wrote.
    #[inline(always)]
    pub fn number(&mut self) -> u64 {
        take_varint(&self.bytes, &mut self.at).unwrap_or(0)
    }

    /// The same, as an id.
    #[inline(always)]
    pub fn id<I: From<u32>>(&mut self) -> I {
        I::from(self.number() as u32)
    }

    /// Reads what [`Encoder::put_signed`] wrote.
    #[inline(always)]
    pub fn signed(&mut self) -> i64 {
        let value = self.number();
        (value >> 1 ^ (value & 1).wrapping_neg()) as i64
    }

    /// Reads what [`Encoder::put_time`] wrote.
    #[inline(always)]
    pub fn time(&mut self) -> Nanos {
        self.time = self.time.wrapping_add_signed(self.signed());
        self.time
    }
}
