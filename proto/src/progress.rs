//! How far a long piece of work has come, for another thread to show.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

/// The stage that some work is in, and how much of that stage is done.
#[derive(Debug, Default)]
pub struct Progress {
    stage: Mutex<(&'static str, u64)>,
    done: AtomicU64,
}

impl Progress {
    /// Starts the stage `name`, which has `total` units of work.
    pub fn begin(&self, name: &'static str, total: u64) {
        let mut stage = self.stage.lock().unwrap_or_else(PoisonError::into_inner);
        *stage = (name, total);
        self.done.store(0, Relaxed);
    }

    /// Counts `units` more as done.
    pub fn advance(&self, units: u64) {
        self.done.fetch_add(units, Relaxed);
    }

    /// The stage's name, its units that are done, and all its units.
    pub fn get(&self) -> (&'static str, u64, u64) {
        let stage = self.stage.lock().unwrap_or_else(PoisonError::into_inner);
        (stage.0, self.done.load(Relaxed).min(stage.1), stage.1)
    }
}
