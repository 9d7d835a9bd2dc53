//! Sums a thread's failed polls by site, until it makes a call that is logged.

use std::sync::atomic::Ordering::{Relaxed, Release};

use weft_wire::buffer::{POLL_RUNS, Polled};
use weft_wire::log::Log;
use weft_wire::note::Template;

use crate::cells::Cells;
use crate::session::microseconds;

/// A run of polls is cut after this long.
const MAX_RUN_US: u64 = 3000;

#[derive(Default)]
pub struct Polls {
    /// How many of the header's runs are in use.
    runs: usize,
    cells: Cells<3, 8>,
}

impl Polls {
    /// Adds a failed poll.
    #[inline(always)]
    pub fn add(&mut self, log: &mut Log, function: u16, site: u64, start: u64, end: u64) {
        let mut runs = log.header().polls.iter().take(self.runs);
        match runs.find(|run| run.site.load(Relaxed) == site && run.function.load(Relaxed) == function.into())
        {
            Some(run) if end.wrapping_sub(run.first.load(Relaxed)) < microseconds(MAX_RUN_US) => {
                run.busy.store(run.busy.load(Relaxed).wrapping_add(end.saturating_sub(start)), Relaxed);
                run.last.store(end, Relaxed);
                run.count.store(run.count.load(Relaxed).wrapping_add(1), Relaxed);
            }
            found => {
                if found.is_some() || self.runs == POLL_RUNS {
                    self.flush(log);
                }
                let Some(run) = log.header().polls.get(self.runs) else { return };
                run.function.store(function.into(), Relaxed);
                run.site.store(site, Relaxed);
                run.busy.store(end.saturating_sub(start), Relaxed);
                run.first.store(start, Relaxed);
                run.last.store(end, Relaxed);
                run.count.store(1, Release);
                self.runs += 1;
            }
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.runs == 0
    }

    /// Writes the runs so far, which must come before any other record.
    #[inline(always)]
    pub fn flush(&mut self, log: &mut Log) {
        if !self.is_empty() {
            std::hint::cold_path();
            self.write(log);
        }
    }

    #[inline(never)]
    fn write(&mut self, log: &mut Log) {
        self.runs = 0;
        while let Some(Polled { function, site, count, busy, first, last }) = log.header().take_oldest_polls()
        {
            let cell = self.cells.get(site ^ u64::from(function) << 48);
            log.event(cell, last, [count, busy, last.saturating_sub(first)], |_| Template::Polls {
                function,
                site,
            });
            log.add_calls(count as u32);
        }
        log.publish();
    }
}
