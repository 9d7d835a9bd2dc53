//! A snapshot in words, for `--once` and for logs. The screen uses the same ones.

use weft_live::top::{Call, Hot, Process, Snapshot, who};

use crate::html::put;
use crate::{fit, safe, units};

/// How many processes get a row, and how many stacks are shown.
const MOST_ROWS: usize = 16;
/// How many of a stack's innermost functions are shown.
const STACK_DEPTH: usize = 8;

pub(super) fn columns(snapshot: &Snapshot) -> [&'static str; 8] {
    match snapshot.is_plain() {
        true => ["", "PID", "COMPUTE", "DISK", "HELD", "", "CPU", "RUNQ"],
        false => ["RANK", "PID", "COMPUTE", "MPI", "OMP", "OPENCL", "CPU", "RUNQ"],
    }
}

pub(super) fn headline(snapshot: &Snapshot) -> String {
    let all: Vec<_> = snapshot.processes.iter().collect();
    let Some(first) = all.first() else { return "no MPI, OpenMP or OpenCL process".into() };
    let mut line = format!("{}, {}", first.name, who(&all));
    if let hosts @ 2.. = snapshot.hosts().len() {
        put!(line, " on {hosts} hosts");
    }
    if let Some((efficiency, estimated)) = snapshot.efficiency() {
        put!(line, "   efficiency {}{}", if estimated { "~" } else { "" }, units::percent(efficiency));
    }
    if let Some(rate) = &snapshot.main_loop {
        let decimals = if rate.iterations_per_s < 100.0 { 1 } else { 0 };
        put!(line, "   {:.decimals$} iterations/s in {}", rate.iterations_per_s, rate.function);
    }
    safe(&line)
}

/// The values of the [`columns`].
pub(super) fn figures(snapshot: &Snapshot, process: &Process) -> [String; 8] {
    let show = |share: Option<f64>, mark: &str| {
        share.map_or("-".into(), |share| format!("{mark}{:.0}%", share * 100.0))
    };
    let time = process.time;
    let mark = if time.is_some_and(|time| time.estimated) { "~" } else { "" };
    let [rank, first, second, third] = match snapshot.is_plain() {
        true => [String::new(), show(process.storage, ""), show(process.held_up, ""), String::new()],
        false => [
            process.rank.map_or("-".into(), |rank| rank.to_string()),
            show(time.map(|time| time.mpi), mark),
            show(time.map(|time| time.openmp), mark),
            show(time.map(|time| time.opencl), mark),
        ],
    };
    let (pid, compute) = (process.pid.to_string(), show(time.map(|time| time.compute), mark));
    [rank, pid, compute, first, second, third, show(process.on_cpu, ""), show(process.runnable, "")]
}

pub(super) fn align(cells: &[impl AsRef<str>; 8]) -> String {
    cells
        .iter()
        .zip([4, 8, 8, 6, 6, 7, 6, 5])
        .map(|(cell, width)| format!("{:>width$}", cell.as_ref()))
        .collect()
}

fn age(call: &Call) -> String {
    format!("{}{}", if call.from_stack { "≥" } else { "" }, units::duration(call.for_ns))
}

/// Such as `MPI_Recv 2.00 s, waits for rank 1`.
pub(super) fn doing(snapshot: &Snapshot, process: &Process) -> String {
    let text = match (&process.call, snapshot.awaited_text(process)) {
        (Some(call), peers) if peers.is_empty() => format!("{} {}", call.name, age(call)),
        (Some(call), peers) => format!("{} {}, waits for {peers}", call.name, age(call)),
        (None, _) => [process.stack.last().map_or("", String::as_str), &process.state].join("  "),
    };
    safe(text.trim())
}

pub(super) fn hot(snapshot: &Snapshot, row: &Hot) -> String {
    let per_second = |value: u64| (value as f64 * 1e9 / snapshot.interval_ns.max(1) as f64).round() as u64;
    let (count, time) = (units::count(per_second(row.count)), units::duration(per_second(row.total_ns)));
    let name = row.name.strip_prefix('/').and_then(|path| path.rsplit('/').next()).unwrap_or(&row.name);
    format!("{:<26} {count:>9}/s {time:>8}/s", fit(name, 26))
}

/// Each group of processes with one stack: a heading, and then the stack.
pub(super) fn stacks(snapshot: &Snapshot) -> Vec<[String; 2]> {
    let several_hosts = snapshot.hosts().len() > 1;
    let describe = |group: Vec<&Process>| {
        let first = group[0];
        let is_one_host = several_hosts && group.iter().all(|process| process.host == first.host);
        let host = if is_one_host { format!(" on {}", first.host) } else { String::new() };
        let mut heading = format!("{}{host}: {}", who(&group), first.whereabouts());
        let peers = snapshot.awaited_text(first);
        if !peers.is_empty()
            && group.iter().take(MOST_ROWS).all(|process| snapshot.awaited_text(process) == peers)
        {
            put!(heading, ", waiting for {peers}");
        }
        let shown = first.stack.len().saturating_sub(STACK_DEPTH);
        let cut = (shown > 0).then_some("…");
        let frames = cut.into_iter().chain(
            first.stack[shown..].iter().chain(first.call.as_ref().map(|call| &call.name)).map(String::as_str),
        );
        [safe(&heading), safe(&frames.collect::<Vec<_>>().join(" > "))]
    };
    snapshot.groups().into_iter().map(describe).collect()
}

/// What most deserves attention.
pub(super) fn verdicts(snapshot: &Snapshot) -> Vec<String> {
    let finding = snapshot.finding.as_ref().map(|finding| format!("Top finding: {}.", finding.text));
    let diagnosis = snapshot.diagnosis();
    // A job that is held up needs no tuning.
    let action = snapshot.action.as_ref().filter(|_| diagnosis.is_empty());
    let action = action.map(|it| format!("To gain about {}: {}", units::percent(it.gain), it.text));
    diagnosis.into_iter().chain(action).chain(finding).map(|line| safe(&line)).collect()
}

pub(super) fn notes(snapshot: &Snapshot) -> Vec<String> {
    let is_estimated = |process: &Process| {
        process.time.is_some_and(|time| time.estimated)
            || process.call.as_ref().is_some_and(|call| call.from_stack)
    };
    let estimate =
        "~ and ≥ mark what is read from stacks: the call began before the attach, or is not traced.";
    let estimate = snapshot.processes.iter().any(is_estimated).then(|| estimate.to_string());
    estimate.into_iter().chain(snapshot.notes.iter().map(|note| safe(&note.replace('\n', " ")))).collect()
}

/// The whole snapshot, with processes grouped by stack.
pub fn text(snapshot: &Snapshot) -> String {
    let mut out = format!("{}   (over {})\n", headline(snapshot), units::duration(snapshot.interval_ns));
    let mut section = |title: &str, lines: Vec<String>| {
        if !lines.is_empty() {
            put!(out, "\n{title}{}\n", lines.join("\n"));
        }
    };
    section("", verdicts(snapshot));
    // Of many, the odd ones and those that compute most are shown, since the others wait for them.
    let (mut rows, odd): (Vec<_>, _) = (snapshot.processes.iter().collect(), snapshot.odd());
    if rows.len() > MOST_ROWS {
        let interest = |process: &Process| {
            f64::from(odd.contains(&process)) + process.time.map_or(0.0, |time| time.compute)
        };
        rows.sort_by(|a, b| interest(b).total_cmp(&interest(a)));
    }
    let more =
        |all: usize, what: &str| (all > MOST_ROWS).then(|| format!("  and {} more {what}", all - MOST_ROWS));
    let table = rows
        .iter()
        .take(MOST_ROWS)
        .map(|process| format!("{}  {}", align(&figures(snapshot, process)), doing(snapshot, process)));
    section(
        &format!("{}  NOW\n", align(&columns(snapshot))),
        table.chain(more(rows.len(), "that compute less")).collect(),
    );
    let stacks = stacks(snapshot);
    let groups = stacks
        .iter()
        .take(MOST_ROWS)
        .map(|[heading, stack]| format!("  {heading}\n      {stack}").trim_end().into());
    section("By stack:\n", groups.chain(more(stacks.len(), "stacks")).collect());
    for (title, rows) in [
        ("Hottest calls:\n", &snapshot.calls),
        ("Hottest kernels:\n", &snapshot.kernels),
        ("Hottest files:\n", &snapshot.files),
    ] {
        section(title, rows.iter().take(5).map(|row| format!("  {}", hot(snapshot, row))).collect());
    }
    section("", notes(snapshot));
    out
}

/// The snapshot on one line.
pub fn line(snapshot: &Snapshot) -> String {
    let mut parts = vec![format!("{:8.1} s", snapshot.watched_ns as f64 / 1e9), headline(snapshot)];
    let hottest = [("call", &snapshot.calls), ("kernel", &snapshot.kernels)];
    parts.extend(
        hottest
            .iter()
            .filter_map(|(what, rows)| Some(format!("hottest {what} {}", safe(&rows.first()?.name)))),
    );
    if !snapshot.diagnosis().is_empty() {
        parts.extend(stacks(snapshot).into_iter().take(4).map(|[heading, _]| heading + "."));
    }
    parts.extend(verdicts(snapshot));
    parts.join("   ")
}
