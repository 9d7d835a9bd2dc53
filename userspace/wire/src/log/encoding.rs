//! The bytes of one record: its code, its time step, and its fields as differences from the last record of its template.

/// A template's place in the present block, with the `N` fields of its last record there.
#[derive(Clone, Copy)]
pub struct Cell<const N: usize> {
    pub(super) block: u32,
    pub(super) code: u32,
    pub(super) previous: [u64; N],
}

impl<const N: usize> Default for Cell<N> {
    fn default() -> Self {
        Self { block: 0, code: 0, previous: [0; N] }
    }
}

impl<const N: usize> Cell<N> {
    /// Its last record has been taken back, and `before` is what it was until then.
    #[inline(always)]
    pub fn rewind(&mut self, before: Self) {
        self.previous = if before.block == self.block { before.previous } else { [0; N] };
    }
}

/// A place in a block, to which the log can go back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Mark {
    pub(super) codes: *mut u8,
    pub(super) times: *mut u8,
    pub(super) last: u64,
    pub(super) tally: u64,
    pub(super) block: u32,
}

impl Mark {
    /// The time of the last record before it.
    pub fn time(&self) -> u64 {
        self.last
    }

    /// Writes the step to `time`, which is later than the last.
    ///
    /// # Safety
    /// The block has room for it, as for what the methods below write.
    #[inline(always)]
    pub(super) unsafe fn put_time(&mut self, time: u64) {
        // SAFETY: the caller's contract.
        self.times = unsafe { put_small(self.times, time - self.last) };
        self.last = time;
    }

    /// Begins a record. If it `is_later` than the last, it has a step among the times.
    #[inline(always)]
    pub(super) unsafe fn put_code(&mut self, code: u32, is_later: bool) {
        // SAFETY: the caller's contract.
        self.codes = unsafe { put_small(self.codes, u64::from(code << 1 | u32::from(is_later))) };
        self.tally += 1;
    }

    /// Writes a code and a time. A time before the last is moved up to it.
    #[inline(always)]
    pub(super) unsafe fn put_head(&mut self, code: u32, time: u64) {
        let is_later = time > self.last;
        // SAFETY: the caller's contract.
        unsafe {
            if is_later {
                self.put_time(time);
            }
            self.put_code(code, is_later);
        }
    }

    /// Writes the fields of an event of the template that `cell` stands for in this block.
    #[inline(always)]
    pub(super) unsafe fn put_fields<const N: usize>(&mut self, cell: &mut Cell<N>, fields: [u64; N]) {
        let (mut deltas, mut any) = ([0; N], 0);
        for index in 0..N {
            deltas[index] = zigzag(fields[index].wrapping_sub(cell.previous[index]));
            (cell.previous[index], any) = (fields[index], any | deltas[index]);
        }
        // SAFETY: the caller's contract.
        unsafe {
            let codes = self.codes;
            self.codes = if any < 128 {
                (0..N).for_each(|index| codes.add(index).write(deltas[index] as u8));
                codes.add(N)
            } else {
                let mut at = codes;
                for delta in deltas {
                    at = put_varint(at, delta);
                }
                at
            };
        }
    }
}

/// Writes `value` in 7-bit groups, and returns where it ends.
///
/// # Safety
/// There is room for 10 bytes.
#[inline(always)]
pub(super) unsafe fn put_varint(mut at: *mut u8, mut value: u64) -> *mut u8 {
    // SAFETY: the caller's contract.
    unsafe {
        while value >= 1 << 14 {
            std::hint::cold_path();
            at.write(value as u8 | 128);
            (at, value) = (at.add(1), value >> 7);
        }
        // Whether a value takes one byte or two is hard to predict, so this does not branch on it.
        let more = (value + 0x3f80) >> 14;
        at.cast::<[u8; 2]>().write(((value + (value & 0x3f80) + (more << 7)) as u16).to_le_bytes());
        at.add(1 + more as usize)
    }
}

/// The same, for a value that mostly takes one byte.
///
/// # Safety
/// As for [`put_varint`].
#[inline(always)]
unsafe fn put_small(at: *mut u8, value: u64) -> *mut u8 {
    // SAFETY: the caller's contract.
    unsafe {
        if value < 128 {
            at.write(value as u8);
            return at.add(1);
        }
        std::hint::cold_path();
        put_varint(at, value)
    }
}

#[inline(always)]
pub(super) fn zigzag(delta: u64) -> u64 {
    (delta << 1) ^ ((delta as i64) >> 63) as u64
}
