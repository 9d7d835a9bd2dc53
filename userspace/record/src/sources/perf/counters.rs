//! Samples events other than time. Each event interrupts by its own count, so a sample names the code that caused it,
//! however short a function is beside the timer's period.

use std::os::fd::BorrowedFd;

use perf_event_open_sys::bindings as abi;

use super::{Perf, Refusal};
use crate::sources::queue::Queue;
use crate::sources::{Source, Status};

const fn read_misses(cache: u32) -> u32 {
    cache | abi::PERF_COUNT_HW_CACHE_OP_READ << 8 | abi::PERF_COUNT_HW_CACHE_RESULT_MISS << 16
}

/// By the names that `perf list` has for them.
const EVENTS: [(&str, u32, u32); 16] = [
    ("cycles", abi::PERF_TYPE_HARDWARE, abi::PERF_COUNT_HW_CPU_CYCLES),
    ("instructions", abi::PERF_TYPE_HARDWARE, abi::PERF_COUNT_HW_INSTRUCTIONS),
    ("cache-misses", abi::PERF_TYPE_HARDWARE, abi::PERF_COUNT_HW_CACHE_MISSES),
    ("branch-misses", abi::PERF_TYPE_HARDWARE, abi::PERF_COUNT_HW_BRANCH_MISSES),
    ("cache-references", abi::PERF_TYPE_HARDWARE, abi::PERF_COUNT_HW_CACHE_REFERENCES),
    ("branches", abi::PERF_TYPE_HARDWARE, abi::PERF_COUNT_HW_BRANCH_INSTRUCTIONS),
    ("stalled-cycles-frontend", abi::PERF_TYPE_HARDWARE, abi::PERF_COUNT_HW_STALLED_CYCLES_FRONTEND),
    ("stalled-cycles-backend", abi::PERF_TYPE_HARDWARE, abi::PERF_COUNT_HW_STALLED_CYCLES_BACKEND),
    ("L1-dcache-load-misses", abi::PERF_TYPE_HW_CACHE, read_misses(abi::PERF_COUNT_HW_CACHE_L1D)),
    ("LLC-load-misses", abi::PERF_TYPE_HW_CACHE, read_misses(abi::PERF_COUNT_HW_CACHE_LL)),
    ("dTLB-load-misses", abi::PERF_TYPE_HW_CACHE, read_misses(abi::PERF_COUNT_HW_CACHE_DTLB)),
    ("cpu-clock", abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_CPU_CLOCK),
    ("task-clock", abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_TASK_CLOCK),
    ("minor-faults", abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_PAGE_FAULTS_MIN),
    ("major-faults", abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_PAGE_FAULTS_MAJ),
    (weft_proto::PAGE_FAULTS, abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_PAGE_FAULTS),
];
/// How often the share of the time in which a counter had the hardware is read. That interrupts each CPU.
const SCALE_PERIOD_NS: u64 = 1_000_000_000;

/// Something that the processor or the kernel can count.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counter {
    name: String,
    pub(super) kind: u32,
    pub(super) config: u64,
}

/// A name that is no counter's.
#[derive(Debug, thiserror::Error)]
#[error("weft knows no such counter. Choose from {}, or give a raw event such as r01c2. If this is the command, put -- before it", EVENTS.map(|it| it.0).join(", "))]
pub struct UnknownCounter;

impl std::str::FromStr for Counter {
    type Err = UnknownCounter;

    fn from_str(text: &str) -> Result<Self, UnknownCounter> {
        let text = text.trim();
        let named = EVENTS.iter().find(|(name, ..)| name.eq_ignore_ascii_case(text));
        let raw = || Some((text, abi::PERF_TYPE_RAW, u64::from_str_radix(text.strip_prefix('r')?, 16).ok()?));
        let (name, kind, config) =
            named.map(|it| (it.0, it.1, it.2.into())).or_else(raw).ok_or(UnknownCounter)?;
        Ok(Self { name: name.into(), kind, config })
    }
}

impl Counter {
    /// What `--counters` gives by itself.
    pub const DEFAULTS: [&str; 4] = [EVENTS[0].0, EVENTS[1].0, EVENTS[2].0, EVENTS[3].0];

    pub(crate) fn page_faults() -> Self {
        let (name, kind, config) = EVENTS[EVENTS.len() - 1];
        Self { name: name.into(), kind, config: config.into() }
    }

    /// Such as `cache-misses`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// If it counts faults, one in how many is sampled. It is odd, to keep step with few loops.
    pub(super) fn fault_period(&self, cpus: usize) -> Option<u64> {
        match self.name.as_str() {
            "major-faults" => Some(3),
            "minor-faults" | weft_proto::PAGE_FAULTS => Some((31 * cpus as u64).max(509) | 1),
            _ => None,
        }
    }

    pub(crate) fn is_page_faults(&self) -> bool {
        self.name == weft_proto::PAGE_FAULTS
    }
}

/// One counter's samples.
pub struct CounterSource {
    pub counter: Counter,
    pub perf: Perf,
    /// When they were last read: its times enabled and running.
    last: (u64, [u64; 2]),
    opened: u64,
}

impl CounterSource {
    /// With a `filter` it watches every CPU, and else nothing until its `perf` follows a thread. Its samples carry `number`.
    pub fn open(
        counter: Counter,
        number: u16,
        cpus: &[u32],
        rate: u32,
        filter: Option<BorrowedFd>,
    ) -> Result<Self, Refusal> {
        let perf = Perf::of_counter(&counter, number, cpus, rate).watching(filter)?;
        Ok(Self { counter, perf, last: Default::default(), opened: crate::clock::now() })
    }

    /// The share of the time so far in which it had the hardware.
    pub fn share_counted(&self) -> f64 {
        scale([0; 2], self.last.1).map_or(if self.last.1[0] > 0 { 0.0 } else { 1.0 }, f64::recip)
    }
}

/// By how much to multiply the counts between two readings of the times enabled and running.
fn scale(before: [u64; 2], now: [u64; 2]) -> Option<f64> {
    let [enabled, running] = [0, 1].map(|time| now[time].saturating_sub(before[time]));
    (running > 0).then(|| (enabled as f64 / running as f64).max(1.0))
}

impl Source for CounterSource {
    fn poll(&mut self, queue: &mut Queue) -> Status {
        let now = crate::clock::now();
        // The first samples must not wait that long for their scale.
        if now - self.last.0 >= SCALE_PERIOD_NS.min(self.last.0.saturating_sub(self.opened))
            && !self.counter.is_page_faults()
        {
            let times = self.perf.times();
            self.perf.scale = scale(self.last.1, times).unwrap_or(self.perf.scale);
            self.last = (now, times);
        }
        Status { lost_mappings: false, ..self.perf.poll(queue) }
    }

    fn alarms(&self) -> Vec<BorrowedFd<'_>> {
        self.perf.alarms()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_perfs_and_an_unknown_one_gets_the_list() {
        let parsed = |text: &str| text.parse::<Counter>().map(|it| (it.name, it.kind, it.config));
        assert_eq!(parsed(" llc-load-misses").unwrap(), ("LLC-load-misses".into(), 3, 0x10002));
        assert_eq!(parsed("r01c2").unwrap(), ("r01c2".into(), 4, 0x1c2));
        assert!(parsed("rubbish").unwrap_err().to_string().contains("cycles, instructions"));
    }

    #[test]
    fn a_counter_that_shares_the_hardware_is_scaled_by_its_recent_share() {
        assert_eq!(scale([100, 100], [500, 200]), Some(4.0));
        assert_eq!(scale([100, 100], [500, 100]), None);
    }
}
