//! Converts the ticks that threads record to the trace's clock.
//!
//! It interpolates between paired readings, which the file keeps too. So two threads' events keep their order,
//! whenever each of them is converted.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use weft_proto::Nanos;

/// Closer readings than this would add more of their own error than they remove.
const MIN_SPACING: Nanos = 1_000_000;
const MAX_READINGS: usize = 8192;

/// Rising pairs of ticks and nanoseconds.
pub struct TickClock {
    readings: VecDeque<(u64, Nanos)>,
    /// The reading after the last time that was converted. The next time nearly always lies before it too.
    hint: AtomicUsize,
}

impl TickClock {
    /// Starts from one reading.
    pub fn new(reading: (u64, Nanos)) -> Self {
        Self { readings: [reading].into(), hint: 1.into() }
    }

    fn newest(&self) -> (u64, Nanos) {
        self.readings[self.readings.len() - 1]
    }

    /// Takes a later reading.
    pub fn update(&mut self, reading: (u64, Nanos)) {
        let (newest, count) = (self.newest(), self.readings.len());
        if reading.0 <= newest.0 || reading.1 < newest.1 {
            return;
        }
        if count > 1 && newest.1 - self.readings[count - 2].1 < MIN_SPACING {
            self.readings.pop_back();
        } else if count == MAX_READINGS {
            self.readings.pop_front();
        }
        self.readings.push_back(reading);
    }

    /// The ticks of the newest reading.
    pub fn now(&self) -> u64 {
        self.newest().0
    }

    /// `ticks` on the trace's clock. Outside the readings it goes by their mean rate.
    pub fn time(&self, ticks: u64) -> Nanos {
        let mut after = self.hint.load(Relaxed);
        let around = (self.readings.get(after.wrapping_sub(1)), self.readings.get(after));
        if !matches!(around, (Some(from), Some(to)) if (from.0..to.0).contains(&ticks)) {
            after = self.readings.partition_point(|reading| reading.0 <= ticks);
            self.hint.store(after, Relaxed);
        }
        let (from, to) = match self.readings.get(after).filter(|_| after > 0) {
            Some(&to) => (self.readings[after - 1], to),
            None => (self.readings[0], self.newest()),
        };
        if let Some(since) = ticks.checked_sub(from.0).and_then(|ticks| ticks.checked_mul(to.1 - from.1)) {
            return from.1.saturating_add(since / (to.0 - from.0).max(1)).min(1 << 60);
        }
        let since = (i128::from(ticks) - i128::from(from.0)) * i128::from(to.1 - from.1);
        (i128::from(from.1) + since / i128::from((to.0 - from.0).max(1))).clamp(0, 1 << 60) as Nanos
    }

    /// A duration in nanoseconds.
    pub fn span(&self, ticks: u64) -> Nanos {
        self.time(self.now().saturating_add(ticks)).saturating_sub(self.newest().1)
    }

    /// The readings that convert `ticks`: at least two.
    pub fn readings(&self, ticks: &RangeInclusive<u64>) -> Vec<(u64, Nanos)> {
        /// The last stretch also gives durations their rate, so it must not be too short for that.
        const MIN_TICKS: u64 = 1 << 16;
        let (first, last) = (*ticks.start(), ticks.end().saturating_add(MIN_TICKS));
        let between = self
            .readings
            .range(self.readings.partition_point(|it| it.0 <= first)..)
            .take_while(|it| it.0 < last);
        let edge = |ticks| [(ticks, self.time(ticks))];
        edge(first).into_iter().chain(between.copied()).chain(edge(last)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_the_same_whenever_it_is_converted() {
        let mut clock = TickClock::new((1000, 0));
        clock.update((30_001_000, 10_000_000));
        let before = [16_000, 30_000_000].map(|ticks| clock.time(ticks));
        clock.update((60_001_000, 20_005_000));
        assert_eq!((before, before[0]), ([16_000, 30_000_000].map(|ticks| clock.time(ticks)), 5000));
        assert_eq!(clock.time(45_001_000), 15_002_500);
        assert_eq!(clock.readings(&(16_000..=45_001_000))[..2], [(16_000, 5000), (30_001_000, 10_000_000)]);
    }
}
