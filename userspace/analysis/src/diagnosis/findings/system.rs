//! What the operating system, and other processes, cost the program.

use std::collections::{BTreeMap, BTreeSet};

use weft_proto::*;

use super::Property;
use crate::diagnosis::activity::{Activity, ratio};
use crate::diagnosis::evidence::Evidence;

impl Evidence<'_> {
    pub(super) fn system(&self) -> Vec<Property> {
        let [mut moves, mut interrupts] = ["migrations", "interrupts"].map(Property::new);
        for (id, thread) in self.working_threads() {
            // A thread that is woken takes any idle CPU, which only a parallel job has reason to prevent.
            let sleeps = thread.analysed.blocked.values().map(|(count, ..)| count).sum::<u64>();
            if thread.migrations > if self.job().is_plain { sleeps } else { 0 } {
                moves.count += thread.migrations;
                moves.charge(id, thread.migration_ns);
            }
            thread
                .analysed
                .interrupt_ns
                .iter()
                .for_each(|(&name, &ns)| interrupts.blame(id, Activity::Interrupt(name), ns));
        }
        [moves, interrupts].into_iter().chain(self.preemptions()).chain(self.duplicates()).collect()
    }

    fn preemptions(&self) -> [Property; 3] {
        let [mut crowded, mut pinned, mut noisy] =
            ["oversubscription", "shared_core", "noisy_neighbour"].map(Property::new);
        // Among a whole system's programs, none is the job and none the neighbour.
        let is_program = self.job().is_program;
        noisy.kind = if is_program { "cpu_starved" } else { noisy.kind };
        let (crowded_pinnings, mut cpus) = (self.crowded_pinnings(), BTreeSet::new());
        for (id, thread) in self.working_threads() {
            let host = self.host_of(id);
            let shared = self.pinning(id).filter(|pinning| crowded_pinnings.contains_key(pinning));
            // Losing the CPU costs nothing while there is only a wait to spin in.
            let (time, waits) = (thread.analysed.time, thread.analysed.waits);
            let in_calls = time.iter().filter(|(api, _)| *api != Api::Unknown);
            let busy_in_calls = in_calls.map(|(api, ns)| ns.saturating_sub(waits[api])).sum();
            let lost_in_calls = thread.analysed.preempted.values().map(|(own, all)| all - own).sum();
            for (&holder, &(own_ns, all_ns)) in &thread.analysed.preempted {
                let felt = ratio(busy_in_calls, lost_in_calls).min(1.0);
                let ns = own_ns + ((all_ns - own_ns) as f64 * felt) as Nanos;
                // A holder that cannot be named may have been the recorder.
                let ns = if holder.is_some() { ns } else { ns.saturating_sub(host.recorder_cpu_ns) };
                let process = self.definitions.process_of(holder);
                let property = match shared {
                    // An idle CPU is only waking up.
                    _ if !holder.is_some() && host.wakes => continue,
                    // That is overhead, which the report's quality gives.
                    _ if self.definitions.is_recorder(process) => continue,
                    _ if is_program || !self.owns(process) => &mut noisy,
                    Some((_, binding)) if self.worker(process).is_some() => {
                        cpus.extend(binding.iter().copied());
                        &mut pinned
                    }
                    _ => &mut crowded,
                };
                property.blame(id, Activity::Preempted(process), ns);
            }
        }
        pinned.name = cpus.iter().take(8).map(u32::to_string).collect::<Vec<_>>().join(", ");
        noisy.cuts.iter_mut().for_each(|cut| cut.2 = self.work.on(cut.0, cut.1));
        [crowded, pinned, noisy]
    }

    fn duplicates(&self) -> impl Iterator<Item = Property> {
        let mut found: BTreeMap<String, Property> = BTreeMap::new();
        let mut seen = BTreeSet::new();
        for (id, thread) in
            (0..).map(ThreadId).zip(&self.sums.usage.threads).filter(|(_, thread)| thread.life.is_some())
        {
            if !self.has(id) || !seen.insert(thread.process) {
                continue;
            }
            let modules = self.definitions.processes[thread.process]
                .modules
                .iter()
                .map(|&id| &self.definitions.modules[ModuleId(id)]);
            let runtimes: BTreeSet<_> = modules
                .filter(|module| module.defines_api)
                .map(|module| (module.runtime(), &module.path, module.file_name()))
                .collect();
            // An OpenCL driver may export the API that its loader does.
            let runtimes: Vec<_> =
                runtimes.into_iter().filter(|runtime| matches!(runtime.0, Api::Mpi | Api::Openmp)).collect();
            for same in runtimes.chunk_by(|a, b| a.0 == b.0).filter(|same| same.len() > 1) {
                let name = same.iter().map(|runtime| runtime.2).collect::<Vec<_>>().join(", ");
                found
                    .entry(name.clone())
                    .or_insert_with(|| Property {
                        name,
                        count: same.len() as u64,
                        ..Property::new("duplicate_runtimes")
                    })
                    .charge(id, 0);
            }
        }
        found.into_values()
    }
}
