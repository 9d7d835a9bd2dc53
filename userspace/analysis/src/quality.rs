//! Says what the trace lacks.

use std::collections::{BTreeMap, BTreeSet};

use weft_proto::*;

use crate::activity::ratio;
use crate::summary::{Quality, Thinned};
use crate::units;
use crate::usage::Usage;

/// Names a process for people: by its rank if it has one.
pub(crate) fn who(process: ProcessId, definitions: &Definitions) -> String {
    let process = &definitions.processes[process];
    match process.rank {
        Some(rank) => format!("rank {rank}"),
        None if process.traced && process.pid == 0 => format!("{} (ended processes)", process.name),
        None => format!("{} (pid {})", process.name, process.pid),
    }
}

/// Names several processes.
pub(crate) fn who_all(processes: &BTreeSet<ProcessId>, definitions: &Definitions) -> String {
    let ranks = ranks_of(processes.iter().copied(), definitions);
    match processes.first() {
        Some(&only) if processes.len() == 1 => who(only, definitions),
        _ if ranks.len() == processes.len() => units::ranks(&ranks),
        _ => format!("{} processes", processes.len()),
    }
}

pub(crate) fn ranks_of(processes: impl Iterator<Item = ProcessId>, definitions: &Definitions) -> Vec<u32> {
    let ranks: BTreeSet<_> = processes.filter_map(|id| definitions.processes[id].rank).collect();
    ranks.into_iter().collect()
}

impl Quality {
    /// Adds what the definitions and the counts so far say.
    pub(crate) fn assess(&mut self, usage: &Usage, span: (Nanos, Nanos), definitions: &Definitions) {
        if self.lost_events > 0 {
            self.notes.push(format!(
                "{} events were lost. Sums lack them, and no finding rests on those spans.",
                units::count(self.lost_events)
            ));
        }
        let within = definitions.thinnings.iter().filter(|thinning| {
            let shift = definitions.shift(thinning.host_id());
            shift.apply(thinning.from_ns) <= span.1
                && (thinning.to_ns == 0 || shift.apply(thinning.to_ns) >= span.0)
        });
        let thinned: BTreeSet<_> = within.map(|thinning| (&thinning.reason, &thinning.name)).collect();
        let thinned: Vec<_> = thinned.into_iter().collect();
        for same in thinned.chunk_by(|a, b| a.0 == b.0) {
            let names: Vec<_> = same.iter().take(4).map(|(_, name)| name.as_str()).collect();
            let more = if same.len() > 4 { format!(" and {} more", same.len() - 4) } else { String::new() };
            self.notes.push(format!("Thinned: {}{more} ({}).", names.join(", "), same[0].0));
        }
        self.thinned = thinned
            .into_iter()
            .map(|(reason, name)| Thinned { name: name.clone(), reason: reason.clone() })
            .collect();
        self.complete = self.lost_events == 0 && self.thinned.is_empty();
        for (count, what) in
            [(self.unmatched_messages, "message ends"), (self.unmatched_collectives, "collective calls")]
        {
            if count > 0 {
                self.notes.push(format!(
                    "{} {what} could not be matched, so their waits are not counted.",
                    units::count(count)
                ));
            }
        }
        let overheads = usage.threads.iter().filter_map(|thread| {
            let (process, (from, to)) = (&definitions.processes[thread.process], thread.life?);
            let cost = definitions.hosts[process.host_id()].probe_cost_ns;
            (process.lane() == Lane::Uprobe && cost > 0)
                .then(|| ratio(cost.saturating_mul(thread.library_calls), to - from).min(1.0))
        });
        self.estimated_overhead = overheads.reduce(f64::max);
        if let Some(overhead) =
            self.estimated_overhead.filter(|&overhead| overhead >= 0.01 || !self.thinned.is_empty())
        {
            self.notes.push(format!(
                "Uprobes took an estimated {} of the most affected thread's time.",
                units::percent(overhead)
            ));
        }
        self.device_clock_error_ns = definitions.fits.iter().map(|(_, fit)| fit.error_ns).max();
        let mut notices: BTreeMap<String, BTreeSet<ProcessId>> = BTreeMap::new();
        for (id, process) in definitions.processes.iter() {
            for api in &process.untraced_apis {
                notices
                    .entry(format!("{api} is in use, and its device work is not traced."))
                    .or_default()
                    .insert(id);
                self.untraced_apis.push(api.clone());
            }
        }
        self.untraced_apis.sort();
        self.untraced_apis.dedup();
        for notice in &definitions.notices {
            notices
                .entry(notice.text.clone())
                .or_default()
                .extend(Some(notice.process_id()).filter(|id| id.is_some()));
        }
        self.notes.extend(notices.into_iter().map(|(text, processes)| match processes.is_empty() {
            true => text,
            false => format!("{}: {text}", who_all(&processes, definitions)),
        }));
    }

    /// Adds what only the files say.
    pub(crate) fn assess_files(&mut self, trace: &Trace) {
        let (definitions, mut faults) = (trace.definitions(), Vec::new());
        for file in trace.files() {
            let path = file.path.display();
            if file.ending.is_none() {
                faults.push(format!("{path} was cut short. All up to its last whole chunk is used."));
            }
            if file.damaged_chunks() > 0 || file.skipped_bytes > 0 && file.ending.is_some() {
                let (chunks, bytes) = (file.damaged_chunks(), units::bytes(file.skipped_bytes));
                faults.push(format!(
                    "{path} is damaged: {chunks} chunks and a further {bytes} could not be read."
                ));
            }
        }
        faults.extend(
            trace
                .unreadable()
                .iter()
                .map(|error| format!("Left out: {}", error.to_string().replace('\n', " "))),
        );
        let hosts: Vec<_> = definitions.hosts.iter().map(|(_, host)| host).collect();
        let short = |name: &'_ str| name.split('.').next().unwrap_or_default().to_owned();
        let present: BTreeSet<_> = hosts.iter().map(|host| short(&host.name)).collect();
        let listed: BTreeSet<_> = hosts.iter().flat_map(|host| &host.job_hosts).collect();
        let expected = hosts.iter().map(|host| host.job_nodes as usize).fold(listed.len(), usize::max);
        if present.len().max(hosts.len()) < expected {
            self.missing_hosts =
                listed.into_iter().filter(|name| !present.contains(&short(name))).cloned().collect();
            let names = if self.missing_hosts.is_empty() {
                String::new()
            } else {
                format!(": {}", self.missing_hosts.join(", "))
            };
            faults.push(format!(
                "This result is partial. {} of the job's {expected} nodes have no file{names}.",
                expected - hosts.len()
            ));
        }
        let mut jobs: BTreeMap<&str, (u32, BTreeSet<u32>)> = BTreeMap::new();
        for (process, rank) in
            definitions.processes.iter().filter_map(|(_, process)| Some((process, process.rank?)))
        {
            let (size, ranks) = jobs.entry(&process.job).or_default();
            *size = process.world_size.max(*size);
            ranks.insert(rank);
        }
        for (size, ranks) in jobs.into_values().filter(|(size, ranks)| ranks.len() < *size as usize) {
            let missing: Vec<_> = (0..size.min(1 << 20)).filter(|rank| !ranks.contains(rank)).collect();
            self.notes.push(format!(
                "The trace lacks {} of {size}, so no wait for those is counted.",
                units::ranks(&missing)
            ));
        }
        if hosts.len() > 1 {
            let errors: Vec<_> =
                definitions.hosts.iter().map(|(id, _)| definitions.shift(id).error_ns).collect();
            self.clock_error_ns =
                errors.iter().copied().collect::<Option<Vec<_>>>().and_then(|all| all.into_iter().max());
            self.notes.push(match self.clock_error_ns {
                Some(error) => format!("The hosts' clocks agree to within {}.", units::duration(error)),
                None => "Nothing shows how well the hosts' clocks agree, so waits between hosts may be off."
                    .into(),
            });
        }
        self.complete &= faults.is_empty();
        self.notes.splice(0..0, faults);
    }
}
