//! Where the CPUs' time went in a recording of the whole system, and each thread's part in any recording.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use weft_proto::*;

use crate::diagnosis::jobs::Jobs;
use crate::diagnosis::rows::Tables;
use crate::diagnosis::sums::Sums;
use crate::diagnosis::tallies::add;
use crate::diagnosis::usage::ThreadUsage;
use crate::summary::{Finding, GroupRow, Machine, Quality, ThreadRow};
use crate::units;

const MAX_THREAD_ROWS: usize = 1000;
const MAX_GROUP_ROWS: usize = 100;
/// The trace and the kernel's account are at odds if they differ by more than one part in this many of the CPUs' time.
const DOUBTFUL_PARTS: u64 = 20;
/// The kernel gives its account of each CPU in ticks of this length.
const TICK_NS: Nanos = 10_000_000;

/// The threads that were busiest.
pub(crate) fn threads(sums: &Sums, tables: &Tables, definitions: &Definitions) -> Vec<ThreadRow> {
    let mut rows = BTreeMap::<_, ThreadRow>::new();
    for (id, thread) in sums.usage.living() {
        let (about, host) =
            (&definitions.threads[id], &definitions.hosts[definitions.processes[thread.process].host_id()]);
        if !host.switches {
            continue;
        }
        let row = rows.entry((tables.last_image(thread.process), about.tid)).or_default();
        ((row.pid, row.host, row.rank), row.tid, row.name) =
            (tables.owner(thread.process), about.tid, about.name.clone());
        add(&mut row.on_cpu_ns, thread.on_cpu_ns);
        add(&mut row.unseen_ns, thread.unseen_ns);
        if host.wakes {
            add(row.runnable_ns.get_or_insert(0), thread.runnable_ns);
            add(row.blocked_ns.get_or_insert(0), thread.blocked_ns);
            add(row.storage_ns.get_or_insert(0), thread.storage_ns);
        }
    }
    let mut rows = Vec::from_iter(rows.into_values());
    rows.sort_by_key(|row| Reverse(row.on_cpu_ns.saturating_add(row.storage_ns.unwrap_or(0))));
    rows.truncate(MAX_THREAD_ROWS);
    rows
}

/// The processes by command, by control group and by batch job. Each lists the `findings` of its processes' jobs.
pub(crate) fn groups(
    sums: &Sums,
    jobs: &Jobs,
    findings: &[Finding],
    definitions: &Definitions,
) -> Vec<GroupRow> {
    let mut groups: BTreeMap<_, (GroupRow, BTreeSet<u32>, BTreeSet<usize>)> = BTreeMap::new();
    for (_, thread) in sums.usage.living() {
        let process = &definitions.processes[thread.process];
        let command = if process.kernel_thread { "[kernel threads]" } else { &process.name };
        let cgroup = Some(process.cgroup.as_str()).filter(|name| !name.is_empty() && !process.kernel_thread);
        for (order, by, name) in
            [(0, "command", Some(command)), (1, "cgroup", cgroup), (2, "batch_job", process.batch_job())]
        {
            let Some(name) = name else { continue };
            let (row, pids, in_jobs) = groups.entry((order, by, name)).or_default();
            add(&mut row.on_cpu_ns, thread.on_cpu_ns);
            add(&mut row.runnable_ns, thread.runnable_ns);
            add(&mut row.storage_ns, thread.storage_ns);
            pids.insert(process.pid);
            in_jobs.extend(jobs.of_process(thread.process));
        }
    }
    let rows = groups.into_iter().map(|((_, by, name), (row, pids, in_jobs))| {
        let own = (0..).zip(findings).filter(|(_, finding)| in_jobs.contains(&(finding.job as usize)));
        let findings = own.map(|(index, _)| index).collect();
        GroupRow { by: by.into(), name: name.into(), pids: Vec::from_iter(pids), findings, ..row }
    });
    let mut rows = Vec::from_iter(rows.filter(|row| row.on_cpu_ns > 0 || row.storage_ns > 0));
    for alike in rows.chunk_by_mut(|a, b| a.by == b.by) {
        alike.sort_by_key(|row| Reverse(row.on_cpu_ns.saturating_add(row.storage_ns)));
    }
    rows.chunk_by(|a, b| a.by == b.by).flat_map(|alike| alike.iter().take(MAX_GROUP_ROWS).cloned()).collect()
}

/// The account of the machines, without its groups. `is_whole` if all of the trace is selected.
pub(crate) fn machine(sums: &Sums, duration_ns: Nanos, is_whole: bool, definitions: &Definitions) -> Machine {
    let hosts = || definitions.hosts.iter().map(|(_, host)| host);
    let cpus: u64 = hosts().map(|host| host.cpus.len() as u64).sum();
    let capacity_ns = duration_ns.saturating_mul(cpus);
    let sum = |figure: fn(&ThreadUsage) -> Nanos| {
        sums.usage.living().map(|it| figure(it.1)).fold(0, u64::saturating_add)
    };
    let busy_ns = sum(|thread| thread.on_cpu_ns);
    let unseen_ns = sums.noise.unseen_ns.min(capacity_ns.saturating_sub(busy_ns));
    Machine {
        cpus,
        busy_ns,
        idle_ns: capacity_ns.saturating_sub(busy_ns).saturating_sub(unseen_ns),
        unseen_ns,
        starved_ns: sum(|thread| thread.runnable_ns),
        storage_ns: sum(|thread| thread.storage_ns),
        kernel_busy_ns: hosts().map(|host| host.busy_ns).sum::<Option<_>>().filter(|_| is_whole),
        groups: Vec::new(),
    }
}

impl Quality {
    /// Says how far the scheduler's events fail to account for the CPUs' time.
    pub(crate) fn assess_machine(&mut self, machine: &Machine) {
        let Machine { cpus, busy_ns, idle_ns, unseen_ns, .. } = *machine;
        let slack =
            busy_ns.saturating_add(idle_ns).saturating_add(unseen_ns) / DOUBTFUL_PARTS + 2 * cpus * TICK_NS;
        let account = machine.kernel_busy_ns.map(|ns| {
            let [kernel, traced] = [ns, busy_ns].map(units::duration);
            (ns.abs_diff(busy_ns) > slack, format!("By the kernel's own account the CPUs were busy for {kernel}, and by the trace for {traced}."))
        });
        if unseen_ns > 0 {
            let unseen = units::duration(unseen_ns);
            self.notes.push(format!(
                "The trace lacks some context switches, so {unseen} of the CPUs' time counts as neither busy nor idle."
            ));
        }
        if let Some((is_at_odds, text)) = account.filter(|(is_at_odds, _)| *is_at_odds || unseen_ns > 0) {
            self.complete &= !is_at_odds;
            self.notes.push(text);
        }
        self.complete &= unseen_ns <= slack;
    }
}
