//! Estimates what recording took from the program.

use rustc_hash::FxHashMap;
use weft_proto::*;

use super::activity::ratio;
use super::evidence::Evidence;
use super::usage::{ThreadUsage, Usage};
use crate::summary::Quality;

/// A process that lives for less than this part of the longest life is a helper, which holds nothing up for long.
const SHORT_LIFE: Nanos = 4;
/// The share of a wrapper's cost that lies between its two readings of the clock.
const INSIDE_CALLS: f64 = 0.5;

/// The share of a thread's time that went to wrappers, probes and samples.
fn direct_share(thread: &ThreadUsage, definitions: &Definitions) -> Option<f64> {
    let (process, (from, to)) = (&definitions.processes[thread.process], thread.life?);
    if process.overhead_span_ns > 0 {
        return Some(ratio(process.overhead_ns, process.overhead_span_ns));
    }
    // Traces up to format 2 give only the cost of a uprobe.
    let cost = definitions.hosts[process.host_id()].probe_cost_ns;
    (process.lane() == Lane::Uprobe && cost > 0)
        .then(|| ratio(cost.saturating_mul(thread.library_calls), to - from))
}

/// The time in which it waited for a CPU that the recorder held.
fn displaced_ns(thread: &ThreadUsage, definitions: &Definitions) -> Nanos {
    let preempted = thread.analysed.preempted.iter();
    let by_recorder =
        preempted.filter(|(holder, _)| definitions.is_recorder(definitions.process_of(**holder)));
    by_recorder.map(|(_, (_, all_ns))| *all_ns).fold(0, Nanos::saturating_add)
}

impl Evidence<'_> {
    /// The part of the time in `count` of a thread's calls that is the recording's own. A change to the program cannot
    /// gain it, since a run without weft does not have it.
    pub(crate) fn overhead_in(&self, thread: ThreadId, count: u64) -> f64 {
        let usage = &self.sums.usage.threads[thread.index()];
        let share = direct_share(usage, self.definitions).unwrap_or(0.0);
        let all_ns = usage.life.map_or(0.0, |(from, to)| share * (to - from) as f64);
        INSIDE_CALLS * all_ns * ratio(count, usage.library_calls).min(1.0)
    }
}

impl Quality {
    /// Adds weft's own cost.
    pub(crate) fn assess_overhead(&mut self, usage: &Usage, definitions: &Definitions) {
        let is_parallel = usage.threads.iter().any(|thread| thread.works);
        let threads = usage.threads.iter().filter(|thread| thread.works || !is_parallel);
        let mut lives = FxHashMap::<_, (Nanos, Nanos)>::default();
        for (process, (from, to)) in threads.clone().filter_map(|thread| Some((thread.process, thread.life?)))
        {
            let life = lives.entry(process).or_insert((from, to));
            *life = (life.0.min(from), life.1.max(to));
        }
        let longest = lives.values().map(|(from, to)| to - from).max().unwrap_or(0);
        let shares = threads.filter_map(|thread| {
            let life = lives.get(&thread.process).map(|(from, to)| to - from)?;
            let direct = direct_share(thread, definitions).filter(|_| life >= longest / SHORT_LIFE)?;
            Some((direct + ratio(displaced_ns(thread, definitions), life)).min(1.0))
        });
        self.estimated_overhead = shares.reduce(f64::max);
        let times = definitions.hosts.iter().map(|(_, host)| host.recorder_cpu_ns);
        self.recorder_cpu_ns = times.filter(|&ns| ns > 0).reduce(Nanos::saturating_add);
    }
}
