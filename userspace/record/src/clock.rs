//! The file's clock, and paired readings of the others.

use std::sync::LazyLock;

use rustix::time::{ClockId, clock_gettime};
use weft_proto::Nanos;
use weft_wire::raw::coarse_ticks;
use weft_wire::time_namespace;

fn read(clock: ClockId) -> Nanos {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// `CLOCK_MONOTONIC`, as it is outside any time namespace.
pub fn now() -> Nanos {
    static OFFSET: LazyLock<i64> = LazyLock::new(|| time_namespace::offset_ns("self"));
    read(ClockId::Monotonic).wrapping_sub_signed(*OFFSET)
}

/// What the `CLOCK_MONOTONIC` of the process `pid` reads at `time`.
pub fn as_seen_by(pid: u32, time: Nanos) -> Nanos {
    time.wrapping_add_signed(time_namespace::offset_ns(&pid.to_string()))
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

/// The inline library's clock and the file's at one moment. Unless it `uses_ticks`, they are the same.
pub fn reading(uses_ticks: bool) -> (u64, Nanos) {
    if uses_ticks { paired(coarse_ticks) } else { [now(); 2].into() }
}

/// The CPU time of all this process's threads.
pub fn own_cpu_time() -> Nanos {
    read(ClockId::ProcessCPUTime)
}

/// A time of day that is no later than `time`. Files' times lag by a tick, and processes' births are rounded to one.
pub fn system_time_before(time: Nanos) -> std::time::SystemTime {
    const TICKS_NS: Nanos = 20_000_000;
    let (realtime_ns, monotonic_ns) = wall_clock();
    let age = monotonic_ns.saturating_sub(time) + TICKS_NS;
    std::time::UNIX_EPOCH + std::time::Duration::from_nanos(realtime_ns.saturating_sub(age))
}
