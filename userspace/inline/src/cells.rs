//! A thread's templates that depend on a key, such as a function's address.

use weft_wire::log::Cell;

/// A cache with two ways. A template that is pushed out is only described again.
pub struct Cells<const N: usize, const SETS: usize> {
    /// The most recently added comes first. No key is 0.
    sets: [[(u64, Cell<N>); 2]; SETS],
}

impl<const N: usize, const SETS: usize> Default for Cells<N, SETS> {
    fn default() -> Self {
        Self { sets: [[(0, Cell::default()); 2]; SETS] }
    }
}

impl<const N: usize, const SETS: usize> Cells<N, SETS> {
    /// The cell of `key`.
    #[inline(always)]
    pub fn get(&mut self, key: u64) -> &mut Cell<N> {
        let [first, second] = &mut self.sets[(key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as usize % SETS];
        if second.0 == key {
            return &mut second.1;
        }
        if first.0 != key {
            *second = std::mem::replace(first, (key, Cell::default()));
        }
        &mut first.1
    }
}
