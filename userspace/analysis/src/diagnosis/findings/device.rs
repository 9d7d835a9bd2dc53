//! How well devices are used.

use std::collections::BTreeMap;

use weft_proto::*;

use super::Property;
use crate::diagnosis::activity::{Activity, ratio};
use crate::diagnosis::callers::user_path;
use crate::diagnosis::devices::idling::{GapPlace, GapTally, Reason, costs_of};
use crate::diagnosis::devices::{TINY_TRANSFER_BYTES, is_transfer};
use crate::diagnosis::evidence::Evidence;
use crate::diagnosis::naming::{Cost, Sense};
use crate::diagnosis::tallies::{CallTally, add};
use crate::names::kernel_name;
use crate::summary::Site;

/// If overlap would hide less than this share of the host's work, the host sets the pace and overlap is no remedy.
const LEAST_HIDDEN: f64 = 0.1;

/// The time of a property at each call and user's path.
#[derive(Default)]
struct Places(BTreeMap<(FunctionId, FrameId, StackId), Nanos>);

impl Places {
    fn add(&mut self, call: (FunctionId, FrameId, StackId), ns: Nanos) {
        add(self.0.entry(call).or_default(), ns);
    }

    /// Puts `property` at the place that has most.
    fn place(self, property: &mut Property, definitions: &Definitions) {
        let mut by_path = BTreeMap::new();
        for ((function, site, stack), ns) in self.0 {
            add(by_path.entry((function, user_path(site, stack, definitions))).or_default(), ns);
        }
        if let Some(((function, path), _)) = by_path.into_iter().max_by_key(|(_, ns)| *ns) {
            property.name = definitions.functions[function].name.clone();
            (property.call, property.path) = (Some(property.name.clone()), path);
        }
    }
}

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
        property.name = self.definitions.functions[largest.1].name.clone();
        property.call = Some(property.name.clone());
        property.path = Vec::from_iter(Site::of(largest.2, self.definitions));
        property
    }

    pub(super) fn device(&self) -> Vec<Property> {
        let builds = self.of_calls("repeated_builds", |function, calls| {
            (self.definitions.functions[function].role() == Role::Build && calls.count > 1)
                .then(|| (calls.count, calls.total_ns - calls.total_ns / calls.count))
        });
        let launches = self.of_gaps("launch_bound", self.gaps(Reason::Launch));
        let all = [builds, launches, self.idle_for_host()].into_iter().chain(self.transfers());
        all.chain(self.synchronisations()).chain(self.collective_waits()).collect()
    }

    /// The gaps of the job's devices that have `reason`. Commands that a trace hides would pass for gaps.
    fn gaps(&self, reason: Reason) -> impl Iterator<Item = (&GapPlace, &GapTally)> {
        let is_whole =
            |thread| self.worker(self.definitions.process_of(thread)).is_some_and(|it| it.hidden_ns == 0);
        let all = self.delays.idling.tallies.iter();
        BTreeMap::from_iter(all.filter(|(place, _)| place.reason == reason && is_whole(place.thread)))
            .into_iter()
    }

    /// A process with several devices is charged their mean.
    fn of_gaps<'a>(
        &self,
        kind: &'static str,
        gaps: impl Iterator<Item = (&'a GapPlace, &'a GapTally)>,
    ) -> Property {
        let (mut property, mut places) =
            (Property { sense: Sense::Awaited, ..Property::new(kind) }, Places::default());
        let mut devices = BTreeMap::<_, u64>::new();
        self.sums.devices.devices.keys().for_each(|(process, _)| *devices.entry(process).or_default() += 1);
        for (place, tally) in gaps {
            let process = self.definitions.process_of(place.thread);
            let (Some(worker), Some(&devices)) = (self.worker(process), devices.get(&process)) else {
                continue;
            };
            property.count += tally.count;
            property.charge(worker.threads[0], tally.ns / devices);
            property
                .causes
                .extend(costs_of(&tally.blame).map(|(id, activity, ns)| (id, activity, ns / devices as f64)));
            places.add((place.function, place.site, place.stack), tally.ns);
        }
        places.place(&mut property, self.definitions);
        property
    }

    fn idle_for_host(&self) -> Property {
        let mut idle = self.of_gaps("device_idle", self.gaps(Reason::Host));
        // Overlap can hide no more of the host's work than the host now waits.
        let hidden = |thread| {
            let worker = self.worker(self.definitions.process_of(thread))?;
            Some(ratio(worker.split.device_wait_ns, *idle.victims.get(&worker.threads[0])?).min(1.0))
        };
        let cuts =
            idle.causes.iter().map(|&(id, activity, ns)| (id, activity, ns * hidden(id).unwrap_or(0.0)));
        idle.cuts = cuts.collect();
        let total = |costs: &[Cost]| costs.iter().map(|cost| cost.2).sum::<f64>();
        if total(&idle.cuts) < LEAST_HIDDEN * total(&idle.causes) {
            idle.cuts.clear();
        }
        idle
    }

    /// One property for each place that waits.
    fn synchronisations(&self) -> impl Iterator<Item = Property> {
        let mut by_place: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for gap @ (place, _) in self.gaps(Reason::Synchronisation) {
            let site = user_path(place.site, place.stack, self.definitions).into_iter().next();
            by_place.entry(site).or_default().push(gap);
        }
        by_place.into_values().map(|gaps| self.of_gaps("device_sync", gaps.into_iter()))
    }

    fn transfers(&self) -> [Property; 4] {
        let mut tiny = self.of_calls("tiny_transfers", |function, calls| {
            let function = &self.definitions.functions[function];
            (function.role() == Role::Enqueue && function.api() != Api::Nccl)
                .then_some((calls.small, calls.small_ns))
        });
        let [mut blocking, mut serial] = ["blocking_transfers", "no_overlap"].map(Property::new);
        let mut pageable =
            Property { count: 0, ..self.of_gaps("pageable_copies", self.gaps(Reason::Pageable)) };
        let [mut of_blocking, mut of_pageable]: [Places; 2] = Default::default();
        // The share of each process's transfers that a kernel could have run beside, and did not.
        let exposed = BTreeMap::from_iter(self.sums.devices.devices.iter().map(|(&(process, _), device)| {
            let (all_ns, busy_ns) =
                (device.kernel_ns.saturating_add(device.transfer_ns), device.busy.settled().total_ns);
            let alone_ns =
                device.kernel_ns.min(device.transfer_ns).saturating_sub(all_ns.saturating_sub(busy_ns));
            (process, ratio(alone_ns, device.transfer_ns))
        }));
        let commands = self.sums.devices.commands.iter();
        for (key, tally) in
            commands.filter(|(key, _)| is_transfer(key.kind) && key.timing > Some(Timing::Bound))
        {
            let Some(worker) = self.worker(key.process) else { continue };
            let (thread, activity) = (worker.threads[0], Activity::Device(key.kind, key.name));
            let blame = |property: &mut Property, places: &mut Places| {
                property.count += tally.count;
                property.blame(thread, activity, tally.device_ns);
                places.add((key.function, key.site, key.stack), tally.device_ns);
            };
            if (1..TINY_TRANSFER_BYTES).contains(&(tally.bytes / tally.count)) {
                tiny.blame(thread, activity, tally.device_ns);
            } else if key.is_staged {
                blame(&mut pageable, &mut of_pageable);
                continue;
            } else if key.blocking {
                blame(&mut blocking, &mut of_blocking);
            }
            if let Some(share) = exposed.get(&key.process).filter(|_| worker.hidden_ns == 0) {
                serial.count += tally.count;
                serial.blame(thread, activity, (tally.device_ns as f64 * share) as Nanos);
            }
        }
        of_blocking.place(&mut blocking, self.definitions);
        of_pageable.place(&mut pageable, self.definitions);
        // The staging is in no command, so a replay of shorter commands would miss it.
        pageable.cuts.clear();
        [tiny, blocking, pageable, serial]
    }

    /// One property for each kernel that communicates.
    fn collective_waits(&self) -> impl Iterator<Item = Property> {
        let (settled, mut by_name) = (self.delays.device_collectives.settled(), BTreeMap::new());
        for (place, tally) in BTreeMap::from_iter(&settled.tallies) {
            let Some(worker) = self.worker(self.definitions.process_of(place.thread)) else { continue };
            let new = || {
                (Property { sense: Sense::Awaited, ..Property::new("collective_wait") }, Places::default())
            };
            let (property, places) =
                by_name.entry(kernel_name(&self.definitions.names[place.name].text)).or_insert_with(new);
            property.count += tally.matched - tally.last;
            property.charge(worker.threads[0], tally.wait_ns);
            property.causes.extend(costs_of(&tally.blame));
            places.add((FunctionId::NONE, place.site, place.stack), tally.wait_ns);
        }
        by_name.into_iter().map(|(name, (mut property, places))| {
            places.place(&mut property, self.definitions);
            Property { name, call: None, ..property }
        })
    }
}
