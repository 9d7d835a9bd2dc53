//! Maps one thread's measured times to projected ones.

use weft_proto::Nanos;

/// A rising line through pairs of measured and projected times, with slope 1 beyond both ends.
#[derive(Clone, Default)]
pub(super) struct Clock {
    knots: Vec<(Nanos, Nanos)>,
}

impl Clock {
    pub fn first(&self) -> Option<Nanos> {
        self.knots.first().map(|knot| knot.0)
    }

    #[inline]
    pub fn last(&self) -> Nanos {
        self.knots.last().map_or(0, |knot| knot.0)
    }

    #[inline]
    pub fn at(&self, time: Nanos) -> Nanos {
        match self.knots.last() {
            Some(&(measured, projected)) if time >= measured => projected.saturating_add(time - measured),
            Some(_) => self.earlier(time),
            None => time,
        }
    }

    fn earlier(&self, time: Nanos) -> Nanos {
        // What is asked for is nearly always recent.
        let recent = self.knots.iter().rev().take(8).position(|knot| knot.0 <= time);
        let next = recent.map_or_else(
            || self.knots.partition_point(|knot| knot.0 <= time),
            |back| self.knots.len() - back,
        );
        let after = self.knots[next];
        let Some(&before) = next.checked_sub(1).map(|index| &self.knots[index]) else {
            return after.1.saturating_sub(after.0 - time);
        };
        match (time - before.0, after.1 - before.1, after.0 - before.0) {
            (part, rise, run) if rise == run || part == 0 => before.1 + part,
            (_, 0, _) => before.1,
            (part, rise, run) => before.1 + ((part as f64 * rise as f64 / run as f64) as Nanos).min(rise),
        }
    }

    /// Makes the line pass through a pair, forgetting what lay at or after its measured time.
    pub fn restart(&mut self, measured: Nanos, projected: Nanos) {
        while self.knots.pop_if(|knot| knot.0 > measured || knot.1 > projected).is_some() {}
        if self.knots.last() != Some(&(measured, projected)) {
            self.knots.push((measured, projected));
        }
    }

    /// Adds a pair that is no earlier than the last. Two with one measured time make a step. At least `kept`
    /// pairs stay.
    #[inline]
    pub fn extend(&mut self, measured: Nanos, projected: Nanos, kept: usize) {
        if self.knots.last() != Some(&(measured, projected)) {
            if self.knots.len() / 2 >= kept {
                self.knots.drain(..kept);
            }
            self.knots.push((measured, projected));
        }
    }
}
