//! Measures what the wrappers cost the thread: the rare slow steps in full, and the others from a sample.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use weft_wire::log::Log;

use crate::session::{self, now};

/// One in this many steps is timed. A prime, so that it does not fall in with the program's loop.
const PERIOD: u32 = 127;
/// A sampled step that took longer was preempted, or was a slow one that is timed by itself.
const MAX_SAMPLE_US: u64 = 1;
/// A slow step that took longer was preempted.
const MAX_SLOW_US: u64 = 2000;

fn add(spent: &AtomicU64, ticks: u64) {
    spent.store(spent.load(Relaxed).wrapping_add(ticks), Relaxed);
}

/// Samples the two halves of the wrappers.
#[derive(Default)]
pub struct Meter {
    steps: u32,
    started: u64,
}

impl Meter {
    /// Whether the next step is timed.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.steps >= PERIOD - 1
    }

    /// Whether the present one is.
    #[inline(always)]
    pub fn is_timing(&self) -> bool {
        self.steps >= PERIOD
    }

    /// Counts a step that is not due.
    #[inline(always)]
    pub fn count(&mut self) {
        self.steps += 1;
    }

    #[inline(always)]
    pub fn start(&mut self) {
        self.steps += 1;
        if self.is_timing() {
            std::hint::cold_path();
            self.started = now();
        }
    }

    #[inline(always)]
    pub fn stop(&mut self, log: &Log) {
        if self.is_timing() {
            self.book(log);
        }
    }

    #[cold]
    fn book(&mut self, log: &Log) {
        let ticks = now().saturating_sub(self.started).min(session::microseconds(MAX_SAMPLE_US));
        add(&log.header().spent, ticks * u64::from(std::mem::take(&mut self.steps)));
    }
}

/// Times a slow step, until it is dropped.
pub struct Timer<'a>(&'a Log, u64);

impl<'a> Timer<'a> {
    pub fn start(log: &'a Log) -> Self {
        Self::since(log, now())
    }

    pub fn since(log: &'a Log, start: u64) -> Self {
        Self(log, start)
    }
}

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        add(&self.0.header().spent, now().saturating_sub(self.1).min(session::microseconds(MAX_SLOW_US)));
    }
}
