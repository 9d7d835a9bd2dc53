//! Says what the trace lacks.

use std::collections::{BTreeMap, BTreeSet};

use weft_proto::*;

use crate::summary::{CallRow, CollectiveRow, FunctionRow, Quality, Thinned, Unrecorded};
use crate::units;

/// Names a process for people: by its rank if it has one.
pub(crate) fn who(process: ProcessId, definitions: &Definitions) -> String {
    let process = &definitions.processes[process];
    match process.rank {
        Some(rank) if process.spawned => format!("spawned rank {rank} (pid {})", process.pid),
        Some(rank) => format!("rank {rank}"),
        None if process.traced && process.pid == 0 => format!("{} (ended processes)", process.name),
        None => format!("{} (pid {})", process.name, process.pid),
    }
}

/// Names several processes.
pub(crate) fn who_all(processes: &BTreeSet<ProcessId>, definitions: &Definitions) -> String {
    let ranks = ranks_of(processes.iter().copied(), definitions);
    let name = |id: ProcessId| &definitions.processes[id].name;
    match processes.first() {
        Some(&only) if processes.len() == 1 => who(only, definitions),
        _ if ranks.len() == processes.len() => units::ranks(&ranks),
        Some(&first) if processes.iter().all(|&id| name(id) == name(first)) => {
            format!("{} {} processes", processes.len(), name(first))
        }
        _ => format!("{} processes", processes.len()),
    }
}

pub(crate) fn ranks_of(processes: impl Iterator<Item = ProcessId>, definitions: &Definitions) -> Vec<u32> {
    let ranks: BTreeSet<_> = processes.filter_map(|id| definitions.processes[id].rank).collect();
    ranks.into_iter().collect()
}

/// Whether a host's `gap`, whose end is 0 if it has none, overlaps the trace's `span`.
pub(crate) fn overlaps(span: (Nanos, Nanos), gap: (Nanos, Nanos), shift: &ClockShift) -> bool {
    shift.apply(gap.0) <= span.1 && (gap.1 == 0 || shift.apply(gap.1) >= span.0)
}

/// The first few of `names`, and how many more there are.
pub(crate) fn some_of<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> String {
    const SHOWN: usize = 4;
    let (more, shown) = (names.len().saturating_sub(SHOWN), Vec::from_iter(names.take(SHOWN)).join(", "));
    if more > 0 { format!("{shown} and {more} more") } else { shown }
}

impl Quality {
    /// Adds what the definitions and the counts so far say.
    pub(crate) fn assess(&mut self, span: (Nanos, Nanos), definitions: &Definitions) {
        if self.lost_events > 0 {
            self.notes.push(format!(
                "{} events were lost. Sums lack them, and no finding rests on those spans.",
                units::count(self.lost_events)
            ));
        }
        self.lost_samples =
            definitions.hosts.iter().map(|(_, host)| host.lost_samples).fold(0, u64::saturating_add);
        if self.lost_samples > 0 {
            let count = units::count(self.lost_samples);
            self.notes
                .push(format!("{count} stack samples were lost. Only the sampled functions lack them."));
        }
        let thinnings =
            definitions.thinnings.iter().map(|it| (it.host, (it.from_ns, it.to_ns), &it.reason, &it.name));
        let omissions =
            definitions.omissions.iter().map(|it| (it.host, (it.from_ns, it.to_ns), &it.reason, &it.name));
        let within =
            thinnings.chain(omissions).filter(|it| overlaps(span, it.1, definitions.shift(HostId(it.0))));
        let thinned = Vec::from_iter(BTreeSet::from_iter(within.map(|(.., reason, name)| (reason, name))));
        for same in thinned.chunk_by(|a, b| a.0 == b.0) {
            let names = some_of(same.iter().map(|(_, name)| name.as_str()));
            self.notes.push(format!("Thinned: {names} ({}).", same[0].0));
        }
        self.note_unrecorded(definitions);
        self.thinned = thinned
            .into_iter()
            .map(|(reason, name)| Thinned { name: name.clone(), reason: reason.clone() })
            .collect();
        self.complete = (self.lost_events, self.lost_samples) == (0, 0)
            && self.thinned.is_empty()
            && self.unrecorded.is_empty();
        for (count, what) in
            [(self.unmatched_messages, "message end"), (self.unmatched_collectives, "collective call")]
        {
            if count > 0 {
                let (s, waits) = if count == 1 { ("", "its wait is") } else { ("s", "their waits are") };
                self.notes.push(format!(
                    "{} {what}{s} could not be matched, so {waits} not counted.",
                    units::count(count)
                ));
            }
        }
        if self.unexplained_waits > 0 {
            self.notes.push(format!(
                "What {} calls waited for was not known within a second, so their waits may be too short.",
                units::count(self.unexplained_waits)
            ));
        }
        self.device_clock_error_ns = definitions.fits.iter().map(|(_, fit)| fit.error_ns).max();
        let mut notices: BTreeMap<String, BTreeSet<ProcessId>> = BTreeMap::new();
        for (id, process) in definitions.processes.iter() {
            for api in &process.untraced_apis {
                let fix = if api == "CUDA" { " To trace it, record with --calls default,cuda." } else { "" };
                notices
                    .entry(format!("{api} is in use, and its device work is not traced.{fix}"))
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

    fn note_unrecorded(&mut self, definitions: &Definitions) {
        let mut by_reason: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for thread in &definitions.unrecorded {
            let (process, reason) = (ProcessId(thread.process), thread.reason.clone());
            by_reason.entry(&thread.reason).or_default().insert(process);
            let (pid, thread) =
                (definitions.processes[process].pid, Some(thread.tid).filter(|&tid| tid != 0));
            self.unrecorded.push(Unrecorded { pid, thread, reason });
        }
        self.notes.extend(by_reason.into_iter().map(|(reason, processes)| {
            format!(
                "Library calls of some threads of {} are missing: {reason}.",
                who_all(&processes, definitions)
            )
        }));
    }

    /// Says which of `calls` were not all timed.
    pub(crate) fn note_counted(&mut self, calls: &[CallRow]) {
        let counted = calls.iter().filter(|row| row.counted > 0);
        let count = counted.clone().map(|row| row.counted).fold(0, u64::saturating_add);
        if count > 0 {
            let [calls, were, their] =
                if count == 1 { ["call", "was", "its"] } else { ["calls", "were", "their"] };
            self.notes.push(format!(
                "{} {calls} of {} {were} counted and not timed, so {their} time shows as the program's own.",
                units::count(count),
                some_of(BTreeSet::from_iter(counted.map(|row| row.name.as_str())).into_iter())
            ));
        }
    }

    /// Says how far the waits in `collectives` are known.
    pub(crate) fn note_collectives(&mut self, collectives: &[CollectiveRow]) {
        let sum =
            |figure: fn(&CollectiveRow) -> u64| collectives.iter().map(figure).fold(0, u64::saturating_add);
        let (all, matched) = (sum(|row| row.count), sum(|row| row.matched));
        if matched < all {
            let [lone, all] = [all - matched, all].map(units::count);
            self.notes.push(format!(
                "{lone} of {all} communicating kernels match no other rank's, so their waits are not told from their transfers."
            ));
        }
        if collectives.iter().any(|row| row.group.is_none() && row.matched > 0) {
            self.notes.push(
                "Kernels of unknown groups are taken to be one collective if they end together.".into(),
            );
        }
    }

    /// Says how to get names for generated code, if much of `functions` is that.
    pub(crate) fn note_unnamed_code(&mut self, functions: &[FunctionRow]) {
        let all = functions.iter().fold(0, |sum: Nanos, row| sum.saturating_add(row.self_ns));
        if functions.iter().any(|row| row.name == schema::Module::GENERATED && row.self_ns > all / 10) {
            self.notes.push(
                "Generated code has no names without a perf map. Give Node --perf-basic-prof, Julia ENABLE_JITPROFILING=1, or \
                 Java -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit -XX:+PreserveFramePointer."
                    .into(),
            );
        }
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
