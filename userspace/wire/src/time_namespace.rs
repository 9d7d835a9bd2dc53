//! The kernel stamps its records with the machine's own `CLOCK_MONOTONIC`, which a time namespace shifts.

/// How many nanoseconds the clock of `process`, a pid or `self`, is ahead of the machine's.
pub fn offset_ns(process: &str) -> i64 {
    let offsets = std::fs::read_to_string(format!("/proc/{process}/timens_offsets")).unwrap_or_default();
    // The monotonic clock's line is the first: its name, seconds and nanoseconds.
    let mut numbers = offsets.split_whitespace().skip(1).map(|number| number.parse::<i64>().unwrap_or(0));
    numbers.next().unwrap_or(0).wrapping_mul(1_000_000_000).wrapping_add(numbers.next().unwrap_or(0))
}
