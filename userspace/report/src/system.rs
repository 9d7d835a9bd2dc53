//! The words and tables on the machine, threads and files that the text and the page share.

use weft_analysis::summary::{FileRow, Machine, Report, Site};
use weft_analysis::units::{bytes, count, duration, percent};

use crate::document::Table;
use crate::text::callers;

/// A longer path loses its outer folders in a table.
const PATH_LETTERS: usize = 44;

/// Such as `2 CPUs: 61% busy and 39% idle.`, and what threads have waited for.
pub(crate) fn account(machine: &Machine) -> String {
    let Machine { cpus, busy_ns, idle_ns, unseen_ns, .. } = *machine;
    let whole = (busy_ns as f64 + idle_ns as f64 + unseen_ns as f64).max(1.0);
    let [busy, idle, unseen] = [busy_ns, idle_ns, unseen_ns].map(|ns| percent(ns as f64 / whole));
    let shares = match unseen_ns as f64 >= whole / 200.0 {
        true => format!("{busy} busy, {idle} idle and {unseen} unseen"),
        false => format!("{busy} busy and {idle} idle"),
    };
    let [starved, stalled] = [machine.starved_ns, machine.storage_ns].map(duration);
    let s = if cpus == 1 { "" } else { "s" };
    format!("{} CPU{s}: {shares}. Threads waited {starved} for a CPU and {stalled} for storage.", count(cpus))
}

/// One table for each way of grouping that tells the processes apart.
pub(crate) fn groups(report: &Report) -> Vec<Table> {
    let groups = report.machine.as_ref().map_or(&[][..], |machine| &machine.groups);
    let ways =
        groups.chunk_by(|a, b| a.by == b.by).filter(|alike| alike.len() > 1 || alike[0].by != "cgroup");
    let table = |alike: &[weft_analysis::summary::GroupRow]| {
        let head = match alike[0].by.as_str() {
            "command" => "Command",
            "cgroup" => "Control group",
            _ => "Batch job",
        };
        let rows = alike.iter().map(|row| {
            let [on_cpu, starved, stalled] = [row.on_cpu_ns, row.runnable_ns, row.storage_ns].map(duration);
            let findings =
                Vec::from_iter(row.findings.iter().take(4).map(|index| (u64::from(*index) + 1).to_string()));
            [
                short_path(&row.name),
                count(row.pids.len() as u64),
                on_cpu,
                starved,
                stalled,
                findings.join(", "),
            ]
        });
        Table::new([head, ">processes", ">on CPU", ">starved", ">storage", ">findings"], rows)
    };
    ways.map(table).collect()
}

/// Empty if no process has several.
pub(crate) fn threads(report: &Report) -> Table {
    let has_several = report.processes.iter().any(|process| process.threads > 1);
    let rows = report.threads.iter().filter(|_| has_several).map(|row| {
        let times = [Some(row.on_cpu_ns), row.runnable_ns, row.blocked_ns];
        let [on_cpu, runnable, blocked] = times.map(|ns| ns.map_or("?".into(), duration));
        [row.name.clone(), row.pid.to_string(), row.tid.to_string(), on_cpu, runnable, blocked]
    });
    Table::new(["Thread", ">pid", ">tid", ">on CPU", ">runnable", ">blocked"], rows)
}

fn short_path(mut path: &str) -> String {
    let whole = path.len();
    while let Some((_, inner)) = path.split_once('/').filter(|_| path.chars().count() > PATH_LETTERS) {
        path = inner;
    }
    if path.len() < whole { format!("…/{path}") } else { path.into() }
}

fn unless_none(value: u64, unit: fn(u64) -> String) -> String {
    if value > 0 { unit(value) } else { "-".into() }
}

/// The files of the processes that work. A launcher's are left out.
fn working_files(report: &Report) -> impl Iterator<Item = &FileRow> {
    let ranks = report.processes.iter().any(|process| process.rank.is_some()) && report.machine.is_none();
    report.files.iter().filter(move |row| !ranks || row.rank.is_some())
}

/// Whether those take a noticeable part of the run, apart from MPI's start and end.
pub(crate) fn files_matter(report: &Report) -> bool {
    let inside = working_files(report).map(|row| row.total_ns.saturating_sub(row.outside_ns));
    inside.fold(0, u64::saturating_add) >= report.duration_ns / 50
}

pub(crate) fn files(report: &Report) -> Table {
    let rows = working_files(report).map(|row| {
        let mark = |text: String| if row.lower_bound && text != "-" { format!("≥{text}") } else { text };
        let [read, written] = [row.read_bytes, row.written_bytes].map(|size| mark(unless_none(size, bytes)));
        let name = short_path(&row.path) + if row.mpi_io.is_empty() { "" } else { " (MPI-IO)" };
        [
            name,
            row.pid.to_string(),
            mark(unless_none(row.calls(), count)),
            read,
            written,
            mark(duration(row.total_ns)),
        ]
    });
    Table::new(["File", ">pid", ">calls", ">read", ">written", ">time"], rows)
}

pub(crate) fn file_calls(report: &Report) -> Table {
    let rows = report.file_calls.iter().map(|row| {
        let place = row
            .site
            .as_ref()
            .map_or(String::new(), |site: &Site| format!(" at {}", callers(site, &row.path)));
        [
            format!("{}{place}", row.call),
            count(row.files),
            count(row.count),
            unless_none(row.bytes, bytes),
            duration(row.total_ns),
        ]
    });
    Table::new(["Call on files", ">files", ">count", ">bytes", ">time"], rows)
}
