//! Whether the machine has CPU time to spare.

use weft_host::procfs;
use weft_proto::Nanos;

/// Long enough for the ticks of `/proc/stat`.
const INTERVAL: Nanos = 200_000_000;
/// The share of all CPUs' time from which a machine is busy.
const BUSY: f64 = 0.75;

#[derive(Default)]
pub struct Load {
    /// The last reading's time, and the CPUs' busy time then.
    last: Option<(Nanos, Nanos)>,
    pub is_busy: bool,
}

impl Load {
    pub fn update(&mut self, now: Nanos, cpus: f64) {
        if self.last.is_some_and(|(time, _)| now < time + INTERVAL) {
            return;
        }
        let Some(busy) = procfs::busy_time() else { return };
        if let Some((time, before)) = self.last.replace((now, busy)) {
            self.is_busy = busy.saturating_sub(before) as f64 >= BUSY * cpus * (now - time) as f64;
        }
    }
}
