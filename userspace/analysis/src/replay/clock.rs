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

/// A measured time and its projections. In this order, the compiler's copies of it need not wait for the writes.
#[derive(Clone, Copy)]
#[repr(C)]
struct Knot<const N: usize> {
    projected: Lanes<N>,
    measured: Nanos,
}

impl<const N: usize> Knot<N> {
    /// The projection of `time` at slope 1.
    #[inline(always)]
    fn shifted(&self, time: Nanos) -> Lanes<N> {
        self.projected + Lanes::between(self.measured, time)
    }

    /// The projection of `time`, which lies from here up to `next`.
    #[inline(always)]
    fn towards(&self, next: &Self, time: Nanos) -> Lanes<N> {
        if time == self.measured {
            return self.projected;
        }
        let part = (time - self.measured) as i64 as f64 / (next.measured - self.measured) as i64 as f64;
        (self.projected + (next.projected - self.projected) * Lanes::splat(part)).min(next.projected)
    }
}

/// A rising line through knots, with slope 1 beyond both ends.
#[derive(Clone)]
pub(super) struct Clock<const N: usize> {
    last: Knot<N>,
    earlier: Vec<Knot<N>>,
}

impl<const N: usize> Clock<N> {
    /// The line through one knot.
    pub fn new(measured: Nanos, projected: Lanes<N>) -> Self {
        Self { last: Knot { projected, measured }, earlier: Vec::new() }
    }

    #[inline(always)]
    pub fn last(&self) -> Nanos {
        self.last.measured
    }

    #[inline(always)]
    pub fn at(&self, time: Nanos) -> Lanes<N> {
        if time >= self.last.measured {
            return self.last.shifted(time);
        }
        // What is asked for is nearly always recent.
        let (mut next, mut count) = (&self.last, 0);
        for knot in self.earlier.iter().rev() {
            if knot.measured <= time {
                return knot.towards(next, time);
            }
            (next, count) = (knot, count + 1);
            if count == 16 {
                break;
            }
        }
        self.long_ago(time)
    }

    #[cold]
    fn long_ago(&self, time: Nanos) -> Lanes<N> {
        let place = self.search(time);
        let next = self.earlier.get(place).unwrap_or(&self.last);
        self.earlier
            .get(place.wrapping_sub(1))
            .map_or_else(|| next.shifted(time), |knot| knot.towards(next, time))
    }

    fn search(&self, time: Nanos) -> usize {
        self.earlier.partition_point(|knot| knot.measured <= time)
    }

    /// Forgets what lies after `time`, and returns the projection of that.
    #[inline(always)]
    pub fn rewind(&mut self, time: Nanos) -> Lanes<N> {
        while time < self.last.measured {
            match self.earlier.last() {
                Some(&knot) if knot.measured >= time => {
                    self.last = knot;
                    self.earlier.pop();
                }
                Some(knot) => self.last = Knot { projected: knot.towards(&self.last, time), measured: time },
                None => self.last = Knot { projected: self.last.shifted(time), measured: time },
            }
        }
        self.last.shifted(time)
    }

    /// Makes the line pass through a knot that is no earlier than the last, with no step.
    #[inline(always)]
    pub fn pin(&mut self, measured: Nanos, projected: Lanes<N>, retention: Retention) {
        if self.last.measured < measured {
            self.extend(measured, projected, retention);
        }
        self.last.projected = projected;
    }

    /// Multiplies the length of a slice by `factors`, as far as the line has not yet passed it.
    #[inline(always)]
    pub fn stretch(&mut self, from: Nanos, to: Nanos, factors: Lanes<N>, retention: Retention) {
        if from != self.last.measured {
            if to <= self.last.measured {
                return;
            }
            if from > self.last.measured {
                self.extend(from, self.last.shifted(from), retention);
            }
        }
        self.extend(to, self.last.projected + Lanes::between(self.last.measured, to) * factors, retention);
    }

    /// Adds a knot that is no earlier than the last. Two with one measured time make a step.
    #[inline(always)]
    pub fn extend(&mut self, measured: Nanos, projected: Lanes<N>, retention: Retention) {
        if self.earlier.len() == self.earlier.capacity() {
            self.push_making_room(retention);
        } else {
            self.earlier.push(self.last);
        }
        self.last = Knot { projected, measured };
    }

    #[cold]
    #[inline(never)]
    fn push_making_room(&mut self, Retention { horizon, most_knots }: Retention) {
        let needless = self.search(horizon).saturating_sub(1);
        self.earlier.drain(..needless.max(self.earlier.len().saturating_sub(most_knots)));
        self.earlier.reserve_exact(self.earlier.len() + 16);
        self.earlier.push(self.last);
    }
}
