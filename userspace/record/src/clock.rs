//! The file's clock, and the conversion of the inline lane's ticks to it.

use rustix::time::{ClockId, clock_gettime};
use weft_ebpf_probes::raw::ticks;
use weft_proto::Nanos;

/// How far back the rate is measured: long enough to be exact, short enough to follow NTP.
const RATE_SPAN: Nanos = 2_000_000_000;

fn read(clock: ClockId) -> Nanos {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// `CLOCK_MONOTONIC`.
pub fn now() -> Nanos {
    read(ClockId::Monotonic)
}

/// Readings of `other` and of the file's clock at one moment, from the tightest of a few tries.
fn paired(other: impl Fn() -> u64) -> (u64, Nanos) {
    let tries = (0..4).map(|_| (other(), now(), other()));
    let (before, time, after) =
        tries.min_by_key(|(before, _, after)| after.wrapping_sub(*before)).unwrap_or_default();
    (before.midpoint(after), time)
}

/// The wall clock and the file's clock at one moment.
pub fn wall_clock() -> (u64, Nanos) {
    paired(|| read(ClockId::Realtime))
}

/// Whether the kernel trusts the CPU's counter to be steady and the same on every CPU.
pub fn ticks_are_usable() -> bool {
    let source = std::fs::read_to_string("/sys/devices/system/clocksource/clocksource0/current_clocksource");
    source.is_ok_and(|source| matches!(source.trim(), "tsc" | "arch_sys_counter"))
}

/// Converts the times in the inline lane's records.
pub struct Clock {
    uses_ticks: bool,
    newest: (u64, Nanos),
    older: [(u64, Nanos); 2],
    /// Nanoseconds a tick, times 2^32.
    rate: i64,
}

impl Clock {
    pub fn new() -> Self {
        let uses_ticks = ticks_are_usable();
        let pair = if uses_ticks { paired(ticks) } else { (0, 0) };
        Self { uses_ticks, newest: pair, older: [pair; 2], rate: 1 << 32 }
    }

    /// Takes a new pair of readings.
    pub fn update(&mut self) {
        if !self.uses_ticks {
            return;
        }
        self.newest = paired(ticks);
        if self.newest.1 - self.older[1].1 > RATE_SPAN {
            self.older = [self.older[1], self.newest];
        }
        let (elapsed_ticks, elapsed) =
            (self.newest.0.wrapping_sub(self.older[0].0), self.newest.1 - self.older[0].1);
        self.rate = ((u128::from(elapsed) << 32) / u128::from(elapsed_ticks.max(1))) as i64;
    }

    /// A time of the lane's on the file's clock.
    #[inline(always)]
    pub fn time(&self, ticks: u64) -> Nanos {
        self.newest.1.saturating_add_signed(self.scale(ticks.wrapping_sub(self.newest.0) as i64))
    }

    /// The lane's time at `time` on the file's clock, to within a tick.
    pub fn ticks(&self, time: Nanos) -> u64 {
        let since = i128::from(time) - i128::from(self.newest.1);
        (i128::from(self.newest.0) + (since << 32) / i128::from(self.rate.max(1))).clamp(0, u64::MAX.into())
            as u64
    }

    /// A duration of the lane's in nanoseconds.
    pub fn span(&self, ticks: u64) -> Nanos {
        self.scale(ticks as i64).max(0) as Nanos
    }

    #[inline(always)]
    fn scale(&self, ticks: i64) -> i64 {
        ((i128::from(ticks) * i128::from(self.rate)) >> 32) as i64
    }
}
