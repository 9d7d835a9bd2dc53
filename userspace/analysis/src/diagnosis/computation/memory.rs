//! Follows each process's resident size, where it allocates, and on which NUMA nodes it runs.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use weft_proto::*;

use crate::diagnosis::activity::ratio;
use crate::diagnosis::folded::{add_pair, rekey, renamed};
use crate::diagnosis::tallies::add;

/// The most readings of a size that are kept.
const MAX_READINGS: usize = 64;
const LEAST_SAMPLES: u64 = 20;

/// One process's.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Footprint {
    pub peak: u64,
    /// Times and sizes, in order.
    pub readings: Vec<(Nanos, u64)>,
    samples_by_node: BTreeMap<u32, u64>,
}

impl Footprint {
    /// Drops the reading that says least: the one whose loss changes the area under the curve least.
    fn thin(&mut self) {
        let area = |[before, own, after]: &[(Nanos, u64); 3]| {
            u128::from(after.0.saturating_sub(own.0)) * u128::from(own.1.abs_diff(before.1))
        };
        let least = (1..).zip(self.readings.array_windows()).min_by_key(|(_, three)| area(three));
        least.map(|(index, _)| index).into_iter().for_each(|index| _ = self.readings.remove(index));
    }

    /// The least share of its accesses that go to another node, if it uses all its memory alike.
    pub fn remote_share(&self, pages_by_node: &[u32]) -> Option<f64> {
        let (samples, pages) =
            (self.samples_by_node.values().sum(), pages_by_node.iter().copied().map(u64::from).sum());
        let held = |node: u32| ratio(pages_by_node.get(node as usize).copied().unwrap_or(0).into(), pages);
        let excess =
            self.samples_by_node.iter().map(|(&node, &own)| (ratio(own, samples) - held(node)).max(0.0));
        (samples >= LEAST_SAMPLES && pages > 0).then(|| excess.sum())
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Memory {
    pub processes: FxHashMap<ProcessId, Footprint>,
    /// How many of the calls that got new memory were seen at each stack, and their bytes.
    pub allocations: FxHashMap<(ThreadId, StackId), (u64, u64)>,
}

impl Memory {
    pub fn event(&mut self, event: &Event, definitions: &Definitions) {
        let process = || definitions.process_of(event.thread);
        match event.kind {
            Kind::Resident { bytes, peak } => {
                let footprint = self.processes.entry(process()).or_default();
                footprint.peak = footprint.peak.max(peak).max(bytes);
                footprint.readings.push((event.time, bytes));
                if footprint.readings.len() > MAX_READINGS {
                    footprint.thin();
                }
            }
            Kind::Allocated { stack, bytes } => {
                add_pair(self.allocations.entry((event.thread, stack)).or_default(), (1, bytes))
            }
            Kind::Sample { cpu, .. } => {
                let host = &definitions.hosts[event.host];
                if let Some((_, &node)) = host.cpus.iter().zip(&host.cpu_nodes).find(|(own, _)| **own == cpu)
                {
                    add(
                        self.processes.entry(process()).or_default().samples_by_node.entry(node).or_default(),
                        1,
                    );
                }
            }
            _ => {}
        }
    }

    /// Adds that of a shard, whose processes no other has.
    pub fn absorb(&mut self, mut shard: Self, ids: &Translation, shift: &ClockShift) {
        shard
            .processes
            .values_mut()
            .flat_map(|it| &mut it.readings)
            .for_each(|(time, _)| *time = shift.apply(*time));
        self.processes.extend(renamed(shard.processes, |process| ids.id(process)));
        self.allocations
            .extend(renamed(shard.allocations, |(thread, stack)| (ids.id(thread), ids.id(stack))));
    }

    /// An aggregate keeps only the highest peak.
    pub fn fold(&mut self, folding: &Folding) {
        let rename = |process| folding.processes.get(&process).copied().unwrap_or(process);
        rekey(&mut self.processes, rename, |sum, more| sum.peak = sum.peak.max(more.peak));
        rekey(&mut self.allocations, |(thread, stack)| (folding.thread(thread), stack), add_pair);
    }
}
