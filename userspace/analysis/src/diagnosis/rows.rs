//! Turns the sums into the report's tables.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use weft_proto::schema::{Omission, Process, Thinning};
use weft_proto::*;

use super::activity::ratio;
use super::callers::region_site;
use super::jobs::Jobs;
use super::quality::overlaps;
use super::sums::Sums;
use super::tallies::add;
use super::usage::ThreadUsage;
use crate::summary::*;

enum Scale {
    /// The recorder's estimate of the calls that it did not see.
    Unseen(f64),
    /// All the time, over the recorded time.
    Factor(f64),
}

/// What the tables are made from.
pub(crate) struct Tables<'a> {
    pub sums: &'a Sums,
    jobs: &'a Jobs,
    pub definitions: &'a Definitions,
    pub span: (Nanos, Nanos),
    /// That is all of the recording.
    is_whole: bool,
    /// For each process, the last program that it ran.
    last_image: Vec<ProcessId>,
    threads: FxHashMap<ProcessId, Vec<&'a ThreadUsage>>,
}

impl<'a> Tables<'a> {
    pub fn new(
        sums: &'a Sums,
        jobs: &'a Jobs,
        definitions: &'a Definitions,
        span: (Nanos, Nanos),
        is_whole: bool,
    ) -> Self {
        let identity = |process: &Process| (process.host, process.pid, process.birth_ns);
        let mut last = FxHashMap::default();
        for (id, process) in definitions.processes.iter().filter(|(_, process)| process.traced) {
            let best = last.entry(identity(process)).or_insert((0, id));
            *best = (*best).max((process.exec_count, id));
        }
        let ids = (0..definitions.processes.bound() as u32).map(ProcessId);
        let last_image: Vec<_> =
            ids.map(|id| last.get(&identity(&definitions.processes[id])).map_or(id, |last| last.1)).collect();
        let mut threads: FxHashMap<_, Vec<_>> = FxHashMap::default();
        for thread in sums.usage.threads.iter().filter(|thread| thread.life.is_some()) {
            threads.entry(last_image[thread.process.index()]).or_default().push(thread);
        }
        Self { sums, jobs, definitions, span, is_whole, last_image, threads }
    }

    /// The last program that `process` ran, whose rows stand for all.
    pub fn last_image(&self, process: ProcessId) -> ProcessId {
        self.last_image[process.index()]
    }

    /// The pid, host and rank that a process's rows carry.
    pub fn owner(&self, process: ProcessId) -> (u32, String, Option<u32>) {
        let (own, last) = (
            &self.definitions.processes[process],
            &self.definitions.processes[self.last_image[process.index()]],
        );
        (own.pid, self.definitions.hosts[own.host_id()].name.clone(), last.rank.or(own.rank))
    }

    /// The threads of `process` that do no parallel work, in a trace where some do.
    fn helpers(&self, process: ProcessId) -> impl Iterator<Item = &ThreadUsage> {
        let has_workers = !self.jobs.all[self.jobs.largest].is_plain;
        self.threads.get(&process).into_iter().flatten().copied().filter(move |it| has_workers && !it.works)
    }

    pub fn processes(&self, selects: impl Fn(ProcessId) -> bool) -> Vec<ProcessRow> {
        let splits: FxHashMap<_, _> = self
            .jobs
            .parallel_workers()
            .map(|worker| (self.last_image[worker.process.index()], &worker.split))
            .collect();
        let listed = |&(id, process): &(ProcessId, &Process)| {
            process.traced && self.last_image[id.index()] == id && selects(id)
        };
        let mut footprints: FxHashMap<_, Vec<_>> = FxHashMap::default();
        for (id, footprint) in BTreeMap::from_iter(&self.sums.memory.processes) {
            footprints.entry(self.last_image[id.index()]).or_default().push(footprint);
        }
        let row = |(id, process): (ProcessId, &Process)| {
            let footprints = footprints.get(&id).map_or(&[][..], |list| list);
            let mut readings = Vec::from_iter(footprints.iter().flat_map(|it| it.readings.iter().copied()));
            readings.sort_unstable();
            let resident =
                |(time, bytes): (Nanos, u64)| Resident { time_ns: time.saturating_sub(self.span.0), bytes };
            let (host, threads) = (
                &self.definitions.hosts[process.host_id()],
                self.threads.get(&id).map_or(&[][..], |list| list),
            );
            let sum = |known: bool, figure: fn(&ThreadUsage) -> u64| {
                known.then(|| threads.iter().map(|thread| figure(thread)).fold(0, u64::saturating_add))
            };
            let (scheduled, faults) = (host.wakes, threads.iter().any(|thread| thread.minor_faults > 0));
            ProcessRow {
                pid: process.pid,
                host: host.name.clone(),
                rank: process.rank,
                name: process.name.clone(),
                command: if process.command.is_empty() {
                    process.name.clone()
                } else {
                    process.command.join(" ")
                },
                probes: process.lane().name().into(),
                threads: threads
                    .iter()
                    .filter(|thread| thread.process == id)
                    .map(|thread| thread.count())
                    .sum::<u64>() as u32,
                on_cpu_ns: sum(host.switches || host.wakes, |thread| thread.on_cpu_ns),
                unseen_ns: sum(host.switches, |thread| thread.unseen_ns),
                kernel_cpu_ns: process.cpu_ns.filter(|_| self.is_whole),
                cgroup: Some(process.cgroup.clone()).filter(|name| !name.is_empty()),
                batch_job: process.batch_job().map(String::from),
                runnable_ns: sum(scheduled, |thread| thread.runnable_ns),
                blocked_ns: sum(scheduled, |thread| thread.blocked_ns),
                storage_ns: sum(scheduled, |thread| thread.storage_ns),
                held_up_ns: sum(scheduled, |thread| thread.held_up_ns),
                helpers_blocked_ns: scheduled
                    .then(|| self.helpers(id).map(|thread| thread.blocked_ns).fold(0, u64::saturating_add)),
                interrupt_ns: sum(host.interrupts, |thread| thread.interrupt_ns),
                migrations: sum(host.switches || host.wakes, |thread| thread.migrations),
                minor_faults: sum(faults, |thread| thread.minor_faults),
                major_faults: sum(faults, |thread| thread.major_faults),
                peak_resident_bytes: footprints.iter().map(|it| it.peak).max().filter(|&peak| peak > 0),
                resident: readings.into_iter().map(resident).collect(),
                remote_share: self
                    .sums
                    .memory
                    .processes
                    .get(&id)
                    .and_then(|it| it.remote_share(&process.pages_by_node)),
                exit_status: process.exit_status,
                time: splits.get(&id).map(|&split| split.clone()),
            }
        };
        let mut rows: Vec<_> = self.definitions.processes.iter().filter(listed).map(row).collect();
        rows.sort_by_key(|row| (row.rank.is_none(), row.rank, row.time.is_none(), Reverse(row.on_cpu_ns)));
        rows
    }

    /// How to scale a function's sums, if it was recorded only in sampled windows.
    fn extrapolation(&self, process: ProcessId, function: FunctionId) -> Option<Scale> {
        let (host, defined) =
            (self.definitions.processes[process].host_id(), &self.definitions.functions[function]);
        if defined.api() == Api::Syscall || matches!(defined.role(), Role::Init | Role::Finalize) {
            return None;
        }
        let probed = self.definitions.processes[process].lane() != Lane::Inline;
        let thinnings = self.definitions.thinnings.iter().filter(|thinning| {
            let ours = thinning.process_id() == process
                || thinning.process == 0 && thinning.host_id() == host && probed;
            thinning.sampled
                && ours
                && (thinning.functions.is_empty() || thinning.functions.contains(&function.0))
        });
        let shift = self.definitions.shift(host);
        let estimates = thinnings.clone().filter(|thinning| thinning.process != 0).filter_map(|thinning| {
            let calls =
                *thinning.estimated_calls.get(thinning.functions.iter().position(|&id| id == function.0)?)?;
            let (from, to) = (
                shift.apply(thinning.from_ns),
                if thinning.to_ns == 0 { self.span.1 } else { shift.apply(thinning.to_ns) },
            );
            let selected = to.min(self.span.1).saturating_sub(from.max(self.span.0));
            Some(calls as f64 * ratio(selected, to.saturating_sub(from)))
        });
        if let Some(calls) = estimates.reduce(|a, b| a + b) {
            return Some(Scale::Unseen(calls));
        }
        let end = |to_ns| if to_ns == 0 { Nanos::MAX } else { shift.apply(to_ns) };
        let mut gaps: Vec<_> =
            thinnings.map(|thinning| (shift.apply(thinning.from_ns), end(thinning.to_ns))).collect();
        gaps.sort_unstable();
        let lives =
            self.threads.get(&self.last_image[process.index()])?.iter().filter_map(|thread| thread.life);
        let (born, died) = lives.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))?;
        let phase = self.sums.usage.phase(process);
        let (from, to) = (born.max(phase.begun), phase.ended.unwrap_or(died));
        let (mut reached, mut hidden) = (from, 0);
        for (start, end) in gaps {
            hidden += end.min(to).saturating_sub(start.max(reached));
            reached = reached.max(end);
        }
        let whole = to.saturating_sub(from);
        (hidden > 0 && hidden < whole).then(|| Scale::Factor(ratio(whole, whole - hidden)))
    }

    /// Whether some calls of `function` may have gone unseen, and not even counted.
    pub fn is_lower_bound(&self, process: ProcessId, function: FunctionId) -> bool {
        let (about, api) = (&self.definitions.processes[process], self.definitions.functions[function].api());
        let is_within = |from, to| overlaps(self.span, (from, to), self.definitions.shift(about.host_id()));
        let is_omitted =
            |it: &Omission| it.host == about.host && it.api() == api && is_within(it.from_ns, it.to_ns);
        let is_thinned = |it: &Thinning| {
            let is_ours = it.process_id() == process || it.process == 0 && it.host == about.host;
            is_ours && !it.sampled && it.functions.contains(&function.0) && is_within(it.from_ns, it.to_ns)
        };
        // Wrappers count the calls that the budget does not let them log.
        let is_wrapped = about.lane() == Lane::Inline && matches!(api, Api::Mpi | Api::Openmp);
        self.definitions.omissions.iter().any(is_omitted)
            || !is_wrapped && self.definitions.thinnings.iter().any(is_thinned)
    }

    pub fn calls(&self) -> Vec<CallRow> {
        let mut rows = BTreeMap::new();
        for (process, calls) in self.sums.tallies.calls.iter().enumerate() {
            for ((function, _), tally) in calls.iter() {
                let process = ProcessId(process as u32);
                let (_, row) =
                    rows.entry((self.last_image[process.index()], function)).or_insert_with(|| {
                        let ((pid, host, rank), defined) =
                            (self.owner(process), &self.definitions.functions[function]);
                        let row = CallRow {
                            api: defined.api().name().into(),
                            name: defined.name.clone(),
                            pid,
                            host,
                            rank,
                            lower_bound: self.is_lower_bound(process, function),
                            ..Default::default()
                        };
                        (self.extrapolation(process, function), row)
                    });
                add(&mut row.count, tally.count);
                add(&mut row.total_ns, tally.total_ns);
                add(&mut row.wait_ns, tally.wait_ns);
                add(&mut row.bytes, tally.bytes);
                add(&mut row.counted, tally.counted);
            }
        }
        for (&(process, function), (_, row)) in rows.iter_mut().filter(|(_, (_, row))| row.is_syscall()) {
            for &(count, ns) in self.helpers(process).filter_map(|thread| thread.syscalls.get(function)) {
                add(&mut row.helpers_count, count);
                add(&mut row.helpers_ns, ns);
            }
        }
        let scaled = |(scale, mut row): (Option<Scale>, CallRow)| {
            if let Some(scale) = scale {
                let factor = match scale {
                    Scale::Unseen(calls) => 1.0 + calls / row.count.max(1) as f64,
                    Scale::Factor(factor) => factor,
                };
                for sum in [&mut row.count, &mut row.total_ns, &mut row.wait_ns, &mut row.bytes] {
                    *sum = (*sum as f64 * factor).round() as u64;
                }
                row.extrapolated = true;
            }
            row
        };
        let mut rows: Vec<_> = rows.into_values().map(scaled).collect();
        rows.sort_by_key(|row| Reverse(row.total_ns));
        rows
    }

    /// The rows, and how many messages lack an end that should be there.
    pub fn messages(&self, selects: impl Fn(ProcessId) -> bool) -> (Vec<MessageRow>, u64) {
        let processes = &self.definitions.processes;
        let ranks = |selected| -> BTreeSet<_> {
            let chosen = processes.iter().filter(|(id, _)| selects(*id) == selected);
            chosen.filter_map(|(_, process)| Some((process.job.as_str(), process.rank?))).collect()
        };
        let (present, left_out) = (ranks(true), ranks(false));
        let (mut rows, mut unmatched) = (BTreeMap::new(), 0);
        for ((process, peer, sent), tally) in self.sums.tallies.messages.iter() {
            let job = processes[process].job.as_str();
            let among = |ranks: &BTreeSet<_>| peer.known().is_some_and(|peer| ranks.contains(&(job, peer)));
            unmatched += if among(&left_out) { 0 } else { tally.unmatched };
            // A receive that lacks its send may be the other half of a send that is already counted.
            let Some((own, peer)) =
                processes[process].rank.zip(peer.known()).filter(|_| sent || !among(&present))
            else {
                continue;
            };
            let (from, to) = if sent { (own, peer) } else { (peer, own) };
            let row = rows.entry((job, from, to)).or_insert_with(|| MessageRow {
                from,
                to,
                job: job.into(),
                ..Default::default()
            });
            row.count += tally.count;
            row.unknown_sizes += tally.unknown_sizes;
            add(&mut row.bytes, tally.bytes);
        }
        (rows.into_values().collect(), unmatched)
    }

    pub fn message_sizes(&self) -> Vec<MessageSizes> {
        let used = (0..).zip(&self.sums.tallies.message_sizes).filter(|(_, (count, _))| *count > 0);
        let rows = used.map(|(bits, &(count, bytes)): (u32, _)| {
            let max_bytes = u64::MAX.checked_shr(u64::BITS - bits).unwrap_or(0);
            MessageSizes { min_bytes: max_bytes.div_ceil(2), max_bytes, count, bytes }
        });
        rows.collect()
    }

    pub fn regions(&self) -> Vec<RegionRow> {
        let definitions = self.definitions;
        let mut counts =
            self.sums.counters.by(definitions, |thread, _, body| (definitions.process_of(thread), body));
        let rows = self.sums.tallies.regions.iter().map(|((process, body), tally)| {
            let ((pid, host, rank), frame) = (self.owner(process), &definitions.frames[body]);
            let module = &definitions.modules[frame.module_id()];
            let members = tally.members.iter().map(|(id, member)| RegionThread {
                tid: definitions.threads[id].tid,
                work_ns: member.work_ns,
                barrier_ns: member.barrier_ns,
                lock_ns: member.lock_ns,
            });
            let mut per_thread: Vec<_> = members.collect();
            per_thread.sort_by_key(|thread| thread.tid);
            let holder = frame.locations.last().map(|at| at.function.clone()).filter(|name| !name.is_empty());
            RegionRow {
                site: region_site(body, Site::of(tally.site, definitions), definitions),
                name: holder.unwrap_or_else(|| definitions.frame_name(body)),
                pid,
                host,
                rank,
                module: module.file_name().into(),
                build_id: module.build_id.iter().map(|byte| format!("{byte:02x}")).collect(),
                address: frame.address,
                instances: tally.instances,
                threads: tally.threads,
                total_ns: tally.total_ns,
                work_ns: per_thread.iter().map(|thread| thread.work_ns).fold(0, u64::saturating_add),
                wait_ns: per_thread
                    .iter()
                    .flat_map(|thread| [thread.barrier_ns, thread.lock_ns])
                    .fold(0, u64::saturating_add),
                nested: tally.nested,
                per_thread,
                counters: counts.remove(&(process, body)).unwrap_or_default(),
            }
        });
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by_key(|row| (Reverse(row.total_ns), row.pid, row.address));
        rows
    }
}
