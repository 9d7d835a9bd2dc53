//! Wait states as properties.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use weft_model::WaitKind;
use weft_proto::{Nanos, ThreadId};

use super::{Evidence, Property};
use crate::diagnosis::activity::Activity;
use crate::diagnosis::naming::Cost;
use crate::diagnosis::quality::ranks_of;
use crate::diagnosis::tallies::add;
use crate::summary::{Site, WaitRow};

/// A cause with less than this share of its thread's largest is incidental, and stays in the replay.
const LEAST_REMOVED: f64 = 0.1;

impl Evidence<'_> {
    /// Gives `property` the causes that have these costs, by index.
    pub(super) fn attribute(&self, property: &mut Property, costs: &BTreeMap<u32, f64>) {
        let most = costs.values().copied().fold(0.0, f64::max);
        for (delay, &cost) in costs.iter().map(|(&id, cost)| (&self.delays.causes[id as usize], cost)) {
            property.causes.push((delay.thread, delay.activity, cost));
            let removed = match delay.activity {
                // With the other process gone, the time that it took during waits goes too.
                Activity::Preempted(_) | Activity::Interrupt(_) => f64::INFINITY,
                _ if !property.relative => cost,
                _ => delay.excess_ns,
            };
            if delay.activity != Activity::Unknown && cost >= most * LEAST_REMOVED {
                property.cuts.push((delay.thread, delay.activity, removed));
            }
        }
    }

    pub(super) fn waits(&self, rows: &mut Vec<WaitRow>) -> Vec<Property> {
        let mut merged: BTreeMap<_, (Property, BTreeMap<u32, f64>)> = BTreeMap::new();
        for ((kind, function, site), tally) in self.delays.tallies.iter() {
            let key =
                (kind, self.definitions.functions[function].name.clone(), Site::of(site, self.definitions));
            let (property, costs) = merged.entry(key).or_default();
            property.count += tally.count;
            tally.by_thread.iter().for_each(|(thread, &ns)| property.charge(thread, ns));
            tally.costs.iter().for_each(|(id, cost)| *costs.entry(id).or_default() += cost);
        }
        for (id, thread) in (0..).map(ThreadId).zip(&self.sums.usage.threads) {
            for (&function, &ns) in &thread.analysed.brief_waits {
                // They have no site of their own, and belong with the longer waits if those are all in one place.
                let name = &self.definitions.functions[function].name;
                let keys = merged.keys().filter(|key| key.0 == WaitKind::OmpContention && key.1 == *name);
                let key = match Vec::from_iter(keys)[..] {
                    [only] => only.clone(),
                    _ => (WaitKind::OmpContention, name.clone(), None),
                };
                merged.entry(key).or_default().0.charge(id, ns);
            }
        }
        let properties = merged.into_iter().map(|((kind, call, site), (property, costs))| {
            let ranks = ranks_of(
                property.victims.keys().map(|&id| self.definitions.process_of(id)),
                self.definitions,
            );
            let (count, total_ns) = (property.count, property.cost());
            rows.push(WaitRow {
                kind: kind.name().into(),
                call: call.clone(),
                site: site.clone(),
                count,
                total_ns,
                ranks,
            });
            let relative = kind != WaitKind::DeviceWait;
            let mut property = Property {
                kind: kind.name(),
                name: call.clone(),
                call: Some(call),
                site,
                relative,
                ..property
            };
            self.attribute(&mut property, &costs);
            if !relative {
                self.keep_excess(&mut property);
            }
            property
        });
        let properties = properties.collect();
        rows.sort_by_key(|row| Reverse(row.total_ns));
        properties
    }

    /// Ranks that all wait alike for their devices are doing the job. Only what some wait longer is a loss.
    fn keep_excess(&self, property: &mut Property) {
        let mut waited: BTreeMap<_, Nanos> = BTreeMap::new();
        for worker in
            self.workers.iter().filter(|worker| self.definitions.processes[worker.process].rank.is_some())
        {
            add(waited.entry(worker.process).or_default(), worker.split.device_wait_ns);
        }
        waited.retain(|process, _| self.sums.devices.commands.keys().any(|key| key.process == *process));
        let Some(&least) = waited.values().min().filter(|_| waited.len() > 1) else { return };
        let kept = |thread: ThreadId| {
            waited
                .get(&self.definitions.process_of(thread))
                .map_or(1.0, |&ns| crate::diagnosis::activity::ratio(ns - least, ns))
        };
        property
            .victims
            .iter_mut()
            .for_each(|(&thread, ns)| *ns = (*ns as f64 * kept(thread)).ceil() as Nanos);
        let scale = |(thread, _, ns): &mut Cost| *ns *= kept(*thread);
        property.causes.iter_mut().chain(&mut property.cuts).for_each(scale);
    }
}
