//! Fits a link to copies that were timed on it: a trace's, a benchmark's or a table's.

use std::collections::BTreeMap;

use super::{Basis, Direction, Link};

/// A copy no larger than this shows the latency, because its bytes take next to no time.
const SMALL_BYTES: u64 = 1024;
/// Only one at least this large shows the rate.
const LARGE_BYTES: u64 = 16 << 10;
const ASSUMED_LATENCY_NS: f64 = 1500.0;
/// With this many copies of a size, the median is not the first.
const LEAST_REPEATS: u64 = 2;
const KEPT_PER_SIZE: usize = 512;

/// A fair sample of the copies whose sizes are within a factor of two.
#[derive(Default)]
struct Bucket {
    count: u64,
    kept: Vec<(u64, f64)>,
}

impl Bucket {
    /// Medians, because one preempted copy or one first touch of a page would spoil a mean.
    fn typical(&self) -> (u64, f64) {
        let mut copies = self.kept.clone();
        copies.sort_by(|a, b| (a.1 / a.0 as f64).total_cmp(&(b.1 / b.0 as f64)));
        copies[(copies.len() - 1) / 2]
    }
}

#[derive(Clone, Copy)]
struct Line {
    /// `None` if no copy was small enough to show it.
    measured_latency_ns: Option<f64>,
    latency_ns: f64,
    ns_per_byte: Option<f64>,
}

/// Timed copies, in bounded memory.
pub struct Copies {
    buckets: BTreeMap<(Direction, bool, u32), Bucket>,
    random: fastrand::Rng,
}

impl Default for Copies {
    fn default() -> Self {
        Self { buckets: BTreeMap::new(), random: fastrand::Rng::with_seed(0) }
    }
}

/// A rate with four significant digits, which is more than any measurement has.
fn rate(ns_per_byte: f64) -> f64 {
    format!("{:.3e}", ns_per_byte.recip().max(1e-6)).parse().unwrap_or(f64::INFINITY)
}

impl Copies {
    /// The share of a pageable copy's time that is taken for staging when no pinned copy tells the two apart.
    pub(crate) const STAGING_SHARE: f64 = 0.5;

    /// Adds a copy that took `ns`.
    pub fn add(&mut self, direction: Direction, pinned: bool, bytes: u64, ns: f64) {
        let Some(size) = bytes.checked_ilog2() else { return };
        let bucket = self.buckets.entry((direction, pinned, size)).or_default();
        bucket.count += 1;
        if bucket.kept.len() < KEPT_PER_SIZE {
            bucket.kept.push((bytes, ns));
        } else if let Some(slot) = bucket.kept.get_mut(self.random.u64(..bucket.count) as usize) {
            *slot = (bytes, ns);
        }
    }

    fn line(&self, direction: Direction, pinned: bool) -> Option<Line> {
        let sizes = self.buckets.range((direction, pinned, 0)..=(direction, pinned, u32::MAX));
        let typical: Vec<_> = sizes.map(|(_, bucket)| (bucket.count as f64, bucket.typical())).collect();
        let (_, (_, smallest_ns)) = typical.first()?;
        let mut small: Vec<_> =
            typical.iter().filter(|copy| copy.1.0 <= SMALL_BYTES).map(|copy| copy.1.1).collect();
        small.sort_by(f64::total_cmp);
        let measured_latency_ns = small.get(small.len() / 2).copied();
        let latency_ns = measured_latency_ns.unwrap_or(ASSUMED_LATENCY_NS.min(smallest_ns / 2.0));
        // Sums, so that the line is truest where the time goes.
        let large = typical.iter().filter(|copy| copy.1.0 >= LARGE_BYTES);
        let (ns, bytes) = large.fold((0.0, 0.0), |sums, (count, (bytes, ns))| {
            (sums.0 + count * (ns - latency_ns), sums.1 + count * *bytes as f64)
        });
        Some(Line {
            measured_latency_ns,
            latency_ns,
            ns_per_byte: (bytes > 0.0).then(|| ns.max(0.0) / bytes),
        })
    }

    /// The share of the time that is in sizes with too few pageable copies to tell a first touch from the link's rate.
    pub(crate) fn unrepeated_share(&self) -> f64 {
        let time = |bucket: &Bucket| bucket.count as f64 * bucket.typical().1;
        let rare =
            self.buckets.iter().filter(|((_, pinned, _), bucket)| !pinned && bucket.count < LEAST_REPEATS);
        rare.map(|(_, bucket)| time(bucket)).sum::<f64>()
            / self.buckets.values().map(time).sum::<f64>().max(1.0)
    }

    /// The link that explains the copies.
    pub fn fit(&self, name: &str, description: &str) -> Link {
        self.fit_with(name, description, Self::STAGING_SHARE)
    }

    pub(crate) fn fit_with(&self, name: &str, description: &str, staging_share: f64) -> Link {
        let mut link = Link { name: name.into(), description: description.into(), ..Link::default() };
        for direction in [Direction::H2d, Direction::D2h] {
            let (pinned, pageable) = (self.line(direction, true), self.line(direction, false));
            let mut set = |key, value, basis, note| link.set(direction, key, value, basis, note);
            if let Some(line) = pinned.or(pageable) {
                let basis = if line.measured_latency_ns.is_some() { Basis::Measured } else { Basis::Assumed };
                set("latency_ns", line.latency_ns.round(), basis, "");
            }
            let [quick, slow] = [pinned, pageable].map(|line| line?.measured_latency_ns);
            if let (Some(line), Some(slow)) = (pinned, slow) {
                let basis = if quick.is_some() { Basis::Measured } else { Basis::Assumed };
                set("staging_latency_ns", (slow - line.latency_ns).max(0.0).round(), basis, "");
            }
            match [pinned, pageable].map(|line| line?.ns_per_byte) {
                [Some(wire), total] => {
                    set("gb_per_s", rate(wire), Basis::Measured, "");
                    if let Some(total) = total {
                        let staging = if total > wire { rate(total - wire) } else { f64::INFINITY };
                        set("staging_gb_per_s", staging, Basis::Measured, "");
                    }
                }
                [None, Some(total)] => {
                    let note = "a share of the pageable copies' time";
                    set("gb_per_s", rate(total * (1.0 - staging_share)), Basis::Assumed, note);
                    set("staging_gb_per_s", rate(total * staging_share), Basis::Assumed, note);
                }
                [None, None] => {
                    let note = "no copy was large enough to show it";
                    set("gb_per_s", f64::INFINITY, Basis::Assumed, note);
                    set("staging_gb_per_s", f64::INFINITY, Basis::Assumed, note);
                }
            }
        }
        link
    }
}

#[cfg(test)]
mod tests {
    use super::Direction::*;
    use super::*;

    fn value(link: &Link, direction: Direction, key: &str) -> (f64, Basis) {
        link.get(direction, key).map(|value| (value.value, value.basis)).unwrap()
    }

    #[test]
    fn latency_rate_and_staging_are_found_despite_outliers() {
        let mut copies = Copies::default();
        for (bytes, round) in [1, 1 << 20, 1 << 24].into_iter().flat_map(|n| (0..2000).map(move |i| (n, i))) {
            let upset = if round % 10 == 0 { 5e6 } else { 0.0 };
            copies.add(H2d, true, bytes, 2000.0 + bytes as f64 / 8.0 + upset);
            copies.add(H2d, false, bytes, 9000.0 + bytes as f64 / 8.0 + bytes as f64 / 4.0 + upset);
        }
        let link = copies.fit("lab", "");
        let keys = ["latency_ns", "gb_per_s", "staging_latency_ns", "staging_gb_per_s"];
        assert_eq!(
            keys.map(|key| value(&link, H2d, key)),
            [2000.0, 8.0, 7000.0, 4.0].map(|n| (n, Basis::Measured))
        );
        assert_eq!(value(&link, D2h, "gb_per_s"), (f64::INFINITY, Basis::Assumed));
        assert!(copies.buckets.values().all(|bucket| bucket.kept.len() <= KEPT_PER_SIZE));
    }

    #[test]
    fn what_pageable_copies_alone_cannot_show_is_marked_as_assumed() {
        let mut copies = Copies::default();
        copies.add(D2h, false, 6_000_000, 1_001_500.0);
        let link = copies.fit("lab", "");
        let keys = ["latency_ns", "gb_per_s", "staging_gb_per_s"];
        assert_eq!(keys.map(|key| value(&link, D2h, key)), [1500.0, 12.0, 12.0].map(|n| (n, Basis::Assumed)));
    }
}
