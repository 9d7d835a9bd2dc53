//! Maps one thread's measured times to projected ones.

use weft_proto::Nanos;

use super::lanes::Lanes;

/// How much of its past a clock keeps. A time before that takes the shift of the oldest knot that is left.
#[derive(Clone, Copy)]
pub(super) struct Retention {
    /// No earlier time will be asked for.
    pub horizon: Nanos,
    pub most_knots: usize,
}

/// A rising line through pairs of measured and projected times, with slope 1 beyond both ends.
#[derive(Clone)]
pub(super) struct Clock<const N: usize> {
    /// The last pair.
    measured: Nanos,
    projected: Lanes<N>,
    earlier: Vec<(Nanos, Lanes<N>)>,
}

impl<const N: usize> Clock<N> {
    /// The line through one pair.
    pub fn new(measured: Nanos, projected: Lanes<N>) -> Self {
        Self { measured, projected, earlier: Vec::new() }
    }

    #[inline(always)]
    pub fn last(&self) -> Nanos {
        self.measured
    }

    #[inline(always)]
    pub fn at(&self, time: Nanos) -> Lanes<N> {
        if time >= self.measured {
            return self.projected + Lanes::between(self.measured, time);
        }
        // What is asked for is nearly always recent.
        let recent = self.earlier.iter().rev().take(16).position(|knot| knot.0 <= time);
        let next = recent.map_or_else(|| self.search(time), |back| self.earlier.len() - back);
        let after = || self.earlier.get(next).copied().unwrap_or((self.measured, self.projected));
        match self.earlier.get(next.wrapping_sub(1)) {
            Some(before) if before.0 == time => before.1,
            Some(before) => {
                let (after, part) = (after(), Lanes::between(before.0, time));
                let (rise, run) = (after.1 - before.1, Lanes::between(before.0, after.0));
                let scaled = (part * rise / run).floor().min(rise);
                // The product can be too large to be exact.
                let exact =
                    |lane: usize| if rise.0[lane] == run.0[lane] { part.0[lane] } else { scaled.0[lane] };
                before.1 + Lanes(std::array::from_fn(exact))
            }
            None => after().1 - Lanes::between(time, after().0),
        }
    }

    #[cold]
    fn search(&self, time: Nanos) -> usize {
        self.earlier.partition_point(|knot| knot.0 <= time)
    }

    /// Makes the line pass through a pair, forgetting what lay after its measured time.
    #[inline(always)]
    pub fn restart(&mut self, measured: Nanos, projected: Lanes<N>, retention: Retention) {
        if self.measured <= measured {
            return self.extend(measured, projected, retention);
        }
        while self.earlier.last().is_some_and(|knot| knot.0 > measured) {
            self.earlier.pop();
        }
        (self.measured, self.projected) = (measured, projected);
    }

    /// Adds a pair that is no earlier than the last. Two with one measured time make a step.
    #[inline(always)]
    pub fn extend(&mut self, measured: Nanos, projected: Lanes<N>, retention: Retention) {
        if self.earlier.len() == self.earlier.capacity() {
            self.make_room(retention);
        }
        self.earlier.push((self.measured, self.projected));
        (self.measured, self.projected) = (measured, projected);
    }

    #[cold]
    fn make_room(&mut self, Retention { horizon, most_knots }: Retention) {
        let needless = self.search(horizon).saturating_sub(1);
        self.earlier.drain(..needless.max(self.earlier.len().saturating_sub(most_knots)));
        self.earlier.reserve_exact(self.earlier.len() + 16);
    }
}
