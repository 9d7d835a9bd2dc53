//! The time in which a device ran at least one of some commands.

use serde::{Deserialize, Serialize};
use weft_proto::{ClockShift, Nanos};

use crate::diagnosis::activity::ratio;
use crate::diagnosis::tallies::add;

const BINS: usize = 512;
const SHOWN_BINS: u64 = 120;
/// Commands come in the order of their enqueues, and a CUDA stream can be about a thousand behind its host.
const PENDING_RUNS: usize = 4096;

/// The union of spans that come roughly in order, and its course over time.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Busy {
    pending: Vec<(Nanos, Nanos)>,
    pub total_ns: Nanos,
    pub first: Option<Nanos>,
    pub last: Nanos,
    /// Bins double in width as the run goes on.
    width_log: u32,
    bins: Vec<Nanos>,
}

impl Busy {
    pub fn add(&mut self, from: Nanos, to: Nanos) {
        self.pending.push((from, to));
        if self.pending.len() >= PENDING_RUNS {
            self.fold(PENDING_RUNS / 2);
        }
    }

    fn fold(&mut self, count: usize) {
        self.pending.sort_unstable();
        self.bins.resize(BINS, 0);
        for (from, to) in self.pending.drain(..count) {
            let (first, from) = (*self.first.get_or_insert(from), from.max(self.last));
            if from >= to {
                continue;
            }
            (self.total_ns, self.last) = (self.total_ns + (to - from), to);
            let (from, to) = (from - first, to - first);
            while to >> self.width_log >= BINS as u64 {
                self.bins = self.bins.chunks(2).map(|pair| pair[0] + pair[1]).chain([0; BINS / 2]).collect();
                self.width_log += 1;
            }
            for bin in from >> self.width_log..=to >> self.width_log {
                self.bins[bin as usize] +=
                    to.min((bin + 1) << self.width_log) - from.max(bin << self.width_log);
            }
        }
    }

    pub fn settled(&self) -> Self {
        let mut settled = self.clone();
        settled.fold(self.pending.len());
        settled
    }

    /// The same on the trace's clock. Only its start moves, so its bins stay as they are.
    pub fn shifted(&self, shift: &ClockShift) -> Self {
        let settled = self.settled();
        let Some(first) = settled.first else { return settled };
        let moved = shift.apply(first);
        Self { first: Some(moved), last: moved + settled.last.saturating_sub(first), ..settled }
    }

    /// Adds the busy time of another process. Time in which both were busy counts twice.
    pub fn merge(&mut self, other: &Self) {
        let parts = [self.settled(), other.settled()];
        let Some(first) = parts.iter().filter_map(|part| part.first).min() else { return };
        let last = parts[0].last.max(parts[1].last);
        let width_log = u64::BITS - (last.saturating_sub(first) / BINS as u64).leading_zeros();
        let mut bins = vec![0; BINS];
        for part in &parts {
            for (bin, &ns) in (0..).zip(&part.bins).filter(|(_, ns)| **ns > 0) {
                let start = part.first.unwrap_or(first) - first + (bin << part.width_log);
                add(&mut bins[(start >> width_log) as usize], ns);
            }
        }
        let total_ns = parts[0].total_ns.saturating_add(parts[1].total_ns);
        *self = Self { pending: Vec::new(), total_ns, first: Some(first), last, width_log, bins };
    }

    /// The busy share of each equal part of a span.
    pub fn course(&self, from: Nanos, to: Nanos) -> Vec<f32> {
        let before = |time: Nanos| {
            let offset = time.saturating_sub(self.first.unwrap_or(0));
            let (bin, width) =
                (((offset >> self.width_log) as usize).min(self.bins.len()), 1 << self.width_log);
            let part = self.bins.get(bin).map_or(0.0, |&ns| ns as f64 * ratio(offset % width, width));
            self.bins[..bin].iter().sum::<Nanos>() as f64 + part
        };
        let step = (to.saturating_sub(from) / SHOWN_BINS).max(1);
        let share = |i| (before(from + (i + 1) * step) - before(from + i * step)) / step as f64;
        (0..SHOWN_BINS).map(|i| (share(i).clamp(0.0, 1.0) * 100.0).round() as f32 / 100.0).collect()
    }
}
