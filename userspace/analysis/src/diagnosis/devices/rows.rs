//! The report's tables of commands, devices and their collectives.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use weft_proto::Timing;

use super::collectives::{CollectiveTally, Settled};
use super::idling::Idling;
use crate::diagnosis::rows::Tables;
use crate::diagnosis::tallies::add;
use crate::summary::{CollectiveRow, CommandRow, DeviceRow};

impl Tables<'_> {
    pub fn commands(&self) -> Vec<CommandRow> {
        let mut rows = BTreeMap::new();
        for (key, tally) in &self.sums.devices.commands {
            let name = match key.name.is_some() {
                true => &self.definitions.names[key.name].text,
                false => &self.definitions.functions[key.function].name,
            };
            let row = rows.entry((key.process, key.kind, name, key.timing)).or_insert_with(|| {
                let ((pid, host, rank), timing) =
                    (self.owner(key.process), key.timing.unwrap_or(Timing::Bound).name().into());
                CommandRow {
                    kind: key.kind.name().into(),
                    name: name.clone(),
                    pid,
                    host,
                    rank,
                    timing,
                    ..Default::default()
                }
            });
            row.count += tally.count;
            add(&mut row.bytes, tally.bytes);
            row.device_ns = key.timing.map(|_| tally.device_ns.saturating_add(row.device_ns.unwrap_or(0)));
        }
        let mut rows: Vec<_> = rows.into_values().collect();
        rows.sort_by_key(|row| Reverse(row.device_ns));
        rows
    }

    pub fn devices(&self, idling: &Idling) -> Vec<DeviceRow> {
        let mut reasons: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
        for (place, tally) in &idling.tallies {
            let device =
                reasons.entry((self.definitions.process_of(place.thread), place.device)).or_default();
            add(device.entry(place.reason.name().into()).or_default(), tally.ns);
        }
        let sorted: BTreeMap<_, _> = self.sums.devices.devices.iter().collect();
        let rows = sorted.into_iter().map(|(key, device)| {
            let ((pid, host, rank), busy) = (self.owner(key.0), device.busy.settled());
            let [kernels_ns, compute_ns, communication_ns] =
                [&device.kernels, &device.computing, &device.communicating].map(|it| it.settled().total_ns);
            DeviceRow {
                name: self.definitions.queues[device.queue].device_name.clone(),
                pid,
                host,
                rank,
                busy_ns: busy.total_ns,
                idle_ns: Some(
                    busy.last.saturating_sub(busy.first.unwrap_or(busy.last)).saturating_sub(busy.total_ns),
                ),
                idle_reasons: reasons.remove(key).unwrap_or_default(),
                kernel_ns: device.kernel_ns,
                transfer_ns: device.transfer_ns,
                compute_ns: Some(compute_ns),
                communication_ns,
                overlap_ns: compute_ns.saturating_add(communication_ns).saturating_sub(kernels_ns),
                activity: busy.course(self.span.0, self.span.1),
            }
        });
        rows.collect()
    }

    pub fn collectives(&self, settled: &Settled) -> Vec<CollectiveRow> {
        let definitions = self.definitions;
        let mut sums: BTreeMap<_, CollectiveTally> = BTreeMap::new();
        for (place, tally) in &settled.tallies {
            let (name, process) = (&definitions.names[place.name].text, definitions.process_of(place.thread));
            sums.entry((name, place.group, process)).or_default().merge(tally);
        }
        let rows = sums.into_iter().map(|((name, group, process), sums)| {
            let ((pid, host, rank), is_split) = (self.owner(process), sums.matched > 0);
            CollectiveRow {
                name: name.clone(),
                group: group.is_some().then(|| definitions.communicators[group].name.clone()),
                pid,
                host,
                rank,
                count: sums.count,
                bytes: Some(sums.bytes).filter(|bytes| *bytes > 0),
                total_ns: sums.total_ns,
                matched: sums.matched,
                wait_ns: is_split.then_some(sums.wait_ns),
                transfer_ns: is_split.then_some(sums.matched_ns.saturating_sub(sums.wait_ns)),
                last: sums.last,
            }
        });
        let mut rows = Vec::from_iter(rows);
        rows.sort_by_key(|row| Reverse(row.total_ns));
        rows
    }
}
