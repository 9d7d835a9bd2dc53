//! Sequences of variable-length integers, for the analysis's own logs. A trace's chunks have their own encoders.
//!
//! Numbers are written and read through a window of 256 bytes, whose `u8` index needs no bounds check.

use crate::ids::Nanos;

const WINDOW_BYTES: usize = 256;

type Window = [u8; WINDOW_BYTES];

/// A block of bytes that is being written.
#[derive(Default)]
pub struct Encoder {
    /// The block, and room after it.
    bytes: Vec<u8>,
    length: usize,
    time: Nanos,
}

impl Encoder {
    /// Where to append up to 25 numbers.
    #[inline(always)]
    pub fn output(&mut self) -> Output<'_> {
        if self.bytes.len() < self.length + WINDOW_BYTES {
            std::hint::cold_path();
            self.bytes.resize(self.length + 4 * WINDOW_BYTES, 0);
        }
        let window = self.bytes[self.length..].first_chunk_mut().expect("the room was just made");
        Output { window, at: 0, length: &mut self.length, time: &mut self.time }
    }

    /// The block so far.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }

    /// Its length.
    #[inline]
    pub fn length(&self) -> usize {
        self.length
    }

    /// Starts a new block, which can be decoded alone.
    pub fn clear(&mut self) {
        (self.length, self.time) = (0, 0);
    }
}

/// Appends numbers to an [`Encoder`]'s block.
pub struct Output<'a> {
    window: &'a mut Window,
    at: u8,
    length: &'a mut usize,
    time: &'a mut Nanos,
}

/// Writes `value` from `at` on, and returns where it ends.
#[inline(never)]
fn put_long(window: &mut Window, mut at: u8, mut value: u64) -> u8 {
    while value >= 0x80 {
        window[usize::from(at)] = value as u8 | 0x80;
        (at, value) = (at + 1, value >> 7);
    }
    window[usize::from(at)] = value as u8;
    at + 1
}

impl Output<'_> {
    #[inline(always)]
    fn put_byte(&mut self, byte: u8) {
        self.window[usize::from(self.at)] = byte;
        self.at += 1;
    }

    /// Appends `value`.
    #[inline(always)]
    pub fn put(&mut self, value: impl Into<u64>) {
        let value = value.into();
        if value < 1 << 7 {
            self.put_byte(value as u8);
        } else if value < 1 << 14 {
            self.put_byte(value as u8 | 0x80);
            self.put_byte((value >> 7) as u8);
        } else {
            self.at = put_long(self.window, self.at, value);
        }
    }

    /// Appends a number that is near 0, on either side.
    #[inline(always)]
    pub fn put_signed(&mut self, value: impl Into<i64>) {
        let value = value.into();
        self.put((value << 1 ^ value >> 63) as u64);
    }

    /// Appends `time`, as its difference from the last one in this block.
    #[inline(always)]
    pub fn put_time(&mut self, time: Nanos) {
        let step = time.wrapping_sub(std::mem::replace(self.time, time));
        self.put_signed(step as i64);
    }
}

impl Drop for Output<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        *self.length += usize::from(self.at);
    }
}

/// A block that an [`Encoder`] wrote. Past its end, every number is 0.
#[derive(Default)]
pub struct Decoder {
    /// The block, and a window of zeros.
    bytes: Vec<u8>,
    length: usize,
    position: usize,
    time: Nanos,
}

impl Decoder {
    /// Moves on to the block that `read` puts in an empty buffer.
    pub fn load(&mut self, read: impl FnOnce(&mut Vec<u8>)) {
        self.bytes.clear();
        read(&mut self.bytes);
        (self.length, self.position, self.time) = (self.bytes.len(), 0, 0);
        self.bytes.reserve_exact(WINDOW_BYTES);
        self.bytes.resize(self.length + WINDOW_BYTES, 0);
    }

    /// Whether the whole block has been read.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.position >= self.length
    }

    /// Where to read up to 25 numbers.
    #[inline(always)]
    pub fn input(&mut self) -> Input<'_> {
        let rest = self.bytes.get(self.position..).unwrap_or_default();
        let window = rest.first_chunk().unwrap_or(&[0; WINDOW_BYTES]);
        Input { window, at: 0, position: &mut self.position, time: &mut self.time }
    }
}

/// Reads numbers from a [`Decoder`]'s block.
pub struct Input<'a> {
    window: &'a Window,
    at: u8,
    position: &'a mut usize,
    time: &'a mut Nanos,
}

/// Adds the bytes from `at` on to `value`, which has a number's first two. Returns the number, and where it ends.
#[inline(never)]
fn read_long(window: &Window, mut at: u8, mut value: u64) -> (u64, u8) {
    for shift in (14..64).step_by(7) {
        let byte = window[usize::from(at)];
        (value, at) = (value | u64::from(byte & 0x7f) << shift, at.wrapping_add(1));
        if byte < 0x80 {
            break;
        }
    }
    (value, at)
}

impl Input<'_> {
    #[inline(always)]
    fn byte(&mut self) -> u64 {
        let byte = self.window[usize::from(self.at)];
        self.at = self.at.wrapping_add(1);
        byte.into()
    }

    /// Reads what [`Output::put`] wrote.
    #[inline(always)]
    pub fn number(&mut self) -> u64 {
        let first = self.byte();
        if first < 0x80 {
            return first;
        }
        let second = self.byte();
        let mut value = first & 0x7f | (second & 0x7f) << 7;
        if second >= 0x80 {
            (value, self.at) = read_long(self.window, self.at, value);
        }
        value
    }

    /// The same, as an id.
    #[inline(always)]
    pub fn id<I: From<u32>>(&mut self) -> I {
        I::from(self.number() as u32)
    }

    /// Reads what [`Output::put_signed`] wrote.
    #[inline(always)]
    pub fn signed(&mut self) -> i64 {
        let value = self.number();
        (value >> 1 ^ (value & 1).wrapping_neg()) as i64
    }

    /// Reads what [`Output::put_time`] wrote.
    #[inline(always)]
    pub fn time(&mut self) -> Nanos {
        let step = self.signed();
        *self.time = self.time.wrapping_add_signed(step);
        *self.time
    }
}

impl Drop for Input<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        *self.position += usize::from(self.at);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_holds_25_numbers_of_any_length_and_zeros_follow_the_block() {
        let numbers = || (0..64).flat_map(|bit| [(1 << bit) - 1, 1u64 << bit]).chain([u64::MAX]);
        let (mut encoder, mut decoder) = (Encoder::default(), Decoder::default());
        for number in numbers() {
            let mut output = encoder.output();
            (0..25).for_each(|_| output.put(number));
        }
        decoder.load(|block| block.extend(encoder.bytes()));
        for number in numbers() {
            let mut input = decoder.input();
            assert_eq!([(); 25].map(|()| input.number()), [number; 25]);
        }
        assert!(decoder.is_done() && (0..1000).all(|_| decoder.input().number() == 0));
    }
}
