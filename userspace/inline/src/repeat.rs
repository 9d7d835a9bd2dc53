//! Knows a call that the thread has made before, so that its record can be a number and a time.
//!
//! Programs loop, so this is nearly every call. It spares the program most of its stores, and the recorder
//! most of its decoding.

use weft_ebpf_probes::layout::NUMBERS;

/// A hash of all that the recorder would read in a record. Two different ones agree once in 2^64.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Fingerprint(u64);

impl Fingerprint {
    pub const START: Self = Self(0x243f_6a88_85a3_08d3);

    #[inline(always)]
    pub fn and(self, first: u64, second: u64) -> Self {
        let product = u128::from(first ^ self.0) * u128::from(second ^ 0xa409_3822_299f_31d0);
        Self(product as u64 ^ (product >> 64) as u64)
    }

    /// The first of the two numbers that it can have.
    #[inline(always)]
    fn home(self) -> usize {
        ((self.0 >> 32) as usize % NUMBERS) & !1
    }
}

/// The records that a thread has numbered.
pub struct Numbers {
    known: [Fingerprint; NUMBERS],
    turn: Fingerprint,
}

impl Numbers {
    const UNUSED: Fingerprint = Fingerprint(0);

    pub fn new() -> Self {
        Self { known: [Self::UNUSED; NUMBERS], turn: Fingerprint::START }
    }

    #[inline(always)]
    pub fn find(&self, print: Fingerprint) -> Option<u16> {
        let home = print.home();
        [home, home + 1].into_iter().find(|&number| self.known[number] == print).map(|number| number as u16)
    }

    /// Numbers a record that is sure to reach the recorder.
    pub fn add(&mut self, print: Fingerprint) -> u16 {
        let home = print.home();
        // At random, so that two records do not push each other out for ever beside one that is out of use.
        self.turn = self.turn.and(print.0, 0);
        let free = [home, home + 1].into_iter().find(|&number| self.known[number] == Self::UNUSED);
        let number = free.unwrap_or(home + self.turn.0 as usize % 2);
        self.known[number] = print;
        number as u16
    }
}
