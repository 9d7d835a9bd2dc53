//! How well devices are used.

use weft_proto::*;

use super::Property;
use crate::diagnosis::activity::{Activity, ratio};
use crate::diagnosis::devices::{TINY_TRANSFER_BYTES, is_transfer};
use crate::diagnosis::evidence::Evidence;
use crate::diagnosis::tallies::CallTally;
use crate::summary::Site;

impl Evidence<'_> {
    /// A property made of what `part` counts of each call site: how many calls, and their cost.
    pub(super) fn of_calls(
        &self,
        kind: &'static str,
        part: impl Fn(FunctionId, &CallTally) -> Option<(u64, Nanos)>,
    ) -> Property {
        let (mut property, mut largest) = (Property::new(kind), (0, FunctionId::NONE, FrameId::NONE));
        for (thread, function, site, tally) in self.calls() {
            if let Some((count, ns)) = part(function, tally) {
                property.count = property.count.saturating_add(count);
                property.blame(thread, Activity::Library(function), ns);
                largest = largest.max((ns, function, site));
            }
        }
        self.place(&mut property, largest.1, largest.2);
        property
    }

    fn place(&self, property: &mut Property, function: FunctionId, site: FrameId) {
        property.name = self.definitions.functions[function].name.clone();
        property.call = Some(property.name.clone());
        property.path = Vec::from_iter(Site::of(site, self.definitions));
    }

    pub(super) fn device(&self) -> [Property; 5] {
        let role = |function| self.definitions.functions[function].role();
        let mut tiny = self.of_calls("tiny_transfers", |function, calls| {
            (role(function) == Role::Enqueue).then_some((calls.small, calls.small_ns))
        });
        let builds = self.of_calls("repeated_builds", |function, calls| {
            (role(function) == Role::Build && calls.count > 1)
                .then(|| (calls.count, calls.total_ns - calls.total_ns / calls.count))
        });
        let [mut blocking, mut idle, mut serial] =
            ["blocking_transfers", "device_idle", "no_overlap"].map(Property::new);
        let mut largest = (0, FunctionId::NONE, FrameId::NONE);
        let measured = self
            .sums
            .devices
            .commands
            .iter()
            .filter(|(key, _)| is_transfer(key.kind) && key.timing > Some(Timing::Bound));
        let transfers: Vec<_> = measured
            .filter_map(|(key, tally)| Some((self.worker(key.process)?.threads[0], key, tally)))
            .collect();
        for &(thread, key, tally) in &transfers {
            if (1..TINY_TRANSFER_BYTES).contains(&(tally.bytes / tally.count)) {
                tiny.blame(thread, Activity::Device(key.kind, key.name), tally.device_ns);
            } else if key.blocking {
                blocking.count += tally.count;
                blocking.blame(thread, Activity::Device(key.kind, key.name), tally.device_ns);
                largest = largest.max((tally.device_ns, key.function, key.site));
            }
        }
        self.place(&mut blocking, largest.1, largest.2);
        for (&(process, _), device) in &self.sums.devices.devices {
            // Commands in a gap are missing, which would pass for an idle device.
            let Some(worker) = self.worker(process).filter(|worker| worker.hidden_ns == 0) else { continue };
            let busy = device.busy.settled();
            let unused =
                busy.last.saturating_sub(busy.first.unwrap_or(busy.last)).saturating_sub(busy.total_ns);
            let alongside = busy.total_ns.saturating_sub(worker.split.device_wait_ns);
            let alone =
                device.host_ns.1.saturating_sub(device.host_ns.0).saturating_sub(alongside).min(unused);
            idle.charge(device.thread, alone);
            let stretches: Vec<_> =
                self.sums.usage.threads[device.thread.index()].analysed.beside_device.iter().collect();
            let whole = stretches.iter().fold(0, |sum: Nanos, (_, ns)| sum.saturating_add(**ns));
            for (&activity, &ns) in stretches {
                idle.causes.push((device.thread, activity, alone as f64 * ratio(ns, whole)));
                // Overlap can hide no more of the host's work than the host now waits.
                idle.cuts.push((
                    device.thread,
                    activity,
                    alone.min(worker.split.device_wait_ns) as f64 * ratio(ns, whole),
                ));
            }
            let overlap = device.kernel_ns.saturating_add(device.transfer_ns).saturating_sub(busy.total_ns);
            let exposed =
                ratio(device.kernel_ns.min(device.transfer_ns).saturating_sub(overlap), device.transfer_ns);
            for &(thread, key, tally) in transfers.iter().filter(|(_, key, _)| key.process == process) {
                serial.count += tally.count;
                serial.blame(
                    thread,
                    Activity::Device(key.kind, key.name),
                    (tally.device_ns as f64 * exposed) as Nanos,
                );
            }
        }
        [tiny, builds, blocking, idle, serial]
    }
}
