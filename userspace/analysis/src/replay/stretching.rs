//! Stretches the threads' clocks by their slices, which is what a replay does between synchronisation points.

use weft_proto::*;

use super::clock::{Clock, Retention};
use super::factors::{Factor, Factors};
use super::lanes::Lanes;
use super::{Detail, Recording, Scenario, WhatIf};
use crate::diagnosis::activity::{Activity, ratio};
use crate::diagnosis::profile::sample_period;
use crate::timeline::{Cursors, LONG_SLICE_PERIODS, Step};

/// The knots that all clocks together may keep.
const KNOTS: usize = 1 << 19;

#[derive(Clone)]
pub(super) struct Thread<const N: usize> {
    pub clock: Clock<N>,
    /// The measured time at which its clock begins.
    pub born: Nanos,
}

/// Where a thread's time goes, in the first lane.
#[derive(Clone, Default)]
pub(super) struct Totals {
    /// The samples for its next slice, and how many of them are in a removed function.
    samples: (u64, u64),
    /// What `without` left of its last slice on a CPU.
    last_factor: Option<f64>,
    /// Projected time, by API.
    pub time: PerApi<f64>,
    pub waits: PerApi<f64>,
}

pub(super) struct Clocks<'a, const N: usize> {
    recording: &'a Recording<'a>,
    pub factors: Factors<'a, N>,
    /// The scenario leaves functions out, which samples find.
    is_sampling: bool,
    pub threads: Vec<Thread<N>>,
    /// Empty if only the run's length is wanted.
    pub totals: Vec<Totals>,
    pub retention: Retention,
    pub removed_ns: f64,
}

impl<'a, const N: usize> Clocks<'a, N> {
    pub fn new(
        recording: &'a Recording,
        scenario: &'a Scenario,
        lanes: [&WhatIf; N],
        detail: Detail,
    ) -> Self {
        let most_knots = match detail {
            Detail::Timeline => usize::MAX,
            _ => (KNOTS / recording.enders.len().max(16)).max(64),
        };
        let count = recording.definitions.threads.bound();
        let unborn = Thread { clock: Clock::new(recording.span.0, Lanes::splat(0.0)), born: Nanos::MAX };
        Self {
            recording,
            factors: Factors::new(recording, scenario, lanes),
            is_sampling: !scenario.without.is_empty(),
            threads: vec![unborn; count],
            totals: vec![Totals::default(); if detail == Detail::Length { 0 } else { count }],
            retention: Retention { horizon: 0, most_knots },
            removed_ns: 0.0,
        }
    }

    /// Stretches the clock of the thread `id` by its slices up to `time`.
    #[inline(always)]
    pub fn read_timeline(&mut self, cursors: &mut Cursors, id: ThreadId, time: Nanos) {
        if !self.totals.is_empty() {
            return self.read_with_totals(cursors, id, time);
        }
        let (strands, retention) = (&self.factors.strands[..], self.retention);
        let clock = &mut self.threads[id.index()].clock;
        cursors.advance(
            id,
            time,
            #[inline(always)]
            |step| {
                if let Step::Slice { strand, from, to, .. } = step {
                    clock.stretch(from, to, strands[strand].factors, retention);
                }
            },
        );
    }

    #[inline(never)]
    fn read_with_totals(&mut self, cursors: &mut Cursors, id: ThreadId, time: Nanos) {
        cursors.advance(id, time, |step| self.step(id, step));
    }

    fn step(&mut self, id: ThreadId, step: Step) {
        match step {
            Step::Slice { strand, from, to, .. } => self.slice(id, strand, from, to),
            Step::Sample { stack, .. } if self.is_sampling => {
                let hit = u64::from(self.factors.is_removed(stack));
                let samples = &mut self.totals[id.index()].samples;
                *samples = (samples.0 + 1, samples.1 + hit);
            }
            _ => {}
        }
    }

    fn slice(&mut self, id: ThreadId, strand: usize, from: Nanos, to: Nanos) {
        let Factor { factors, removes, api, .. } = self.factors.strands[strand];
        let factor = if self.is_sampling { self.sampled_factor(id, strand, to - from) } else { factors.0[0] };
        let (clock, time) = (&mut self.threads[id.index()].clock, &mut self.totals[id.index()].time[api]);
        let length = to.saturating_sub(from.max(clock.last())) as f64;
        *time += length * factor;
        if factor != 1.0 {
            clock.stretch(from, to, Lanes::splat(factor), self.retention);
            self.removed_ns += if removes { length * (1.0 - factor) } else { 0.0 };
        }
    }

    /// The factor of a slice of `length`. A long one is judged by its own samples.
    fn sampled_factor(&mut self, id: ThreadId, strand: usize, length: Nanos) -> f64 {
        let (Factor { factors, removes, .. }, totals) =
            (self.factors.strands[strand], &mut self.totals[id.index()]);
        let ((samples, hits), mut factor) = (std::mem::take(&mut totals.samples), factors.0[0]);
        let long = length / LONG_SLICE_PERIODS >= sample_period(id, self.recording.definitions);
        if removes && long && samples > 0 && (factor > 0.0 || !self.factors.is_exact(strand)) {
            factor = 1.0 - ratio(hits, samples);
        }
        // Time off the CPU has no samples, and goes the way of the work that it interrupted.
        match self.recording.timelines.strands[strand].activity {
            Activity::Preempted(_) | Activity::Interrupt(_) => {
                factor = factor.min(totals.last_factor.unwrap_or(1.0))
            }
            _ => totals.last_factor = removes.then_some(factor),
        }
        factor
    }
}
