//! The tables of the text report.

use std::collections::BTreeMap;

use weft_analysis::names::{kernel_name, plain_name};
use weft_analysis::summary::{CallRow, Report, Site};
use weft_analysis::units::{bytes, count, duration};

use super::{Screen, callers};
use crate::document::{Limit, Table};
use crate::{advice, computation, devices, fit, system};

const TABLE_ROWS: usize = 5;
const BAR_WIDTH: u64 = 20;

/// The first column is a name, which gives way to the others.
fn table<const N: usize>(lines: &mut Vec<String>, heads: [&str; N], rows: Vec<[String; N]>, screen: Screen) {
    let headers =
        (0..).zip(heads).map(|(column, head)| format!("{}{head}", if column == 0 { "" } else { ">" }));
    show(lines, Table::new(headers, rows), std::iter::empty(), screen);
}

/// Adds as much of `table` as the screen allows. Each row is followed by its text among `below`, if it has one.
fn show<'a>(
    lines: &mut Vec<String>,
    mut table: Table,
    mut below: impl Iterator<Item = Option<&'a str>>,
    screen: Screen,
) {
    let (all, most) = (table.rows.len(), if screen.height.is_some() { TABLE_ROWS } else { usize::MAX });
    if all == 0 {
        return;
    }
    table.rows.truncate(most);
    lines.push(String::new());
    for (index, line) in table.lines(Limit::Line(screen.width)).into_iter().enumerate() {
        lines.push(line);
        let text = (index > 0).then(|| below.next()).flatten().flatten();
        lines.extend(text.map(|text| fit(&format!("    │ {text}"), screen.width)));
    }
    if all > most {
        lines.push(format!("… and {} more", count((all - most) as u64)));
    }
}

/// Sums the figures of rows with equal keys, and sorts by the first.
fn summed<K: Ord, const N: usize>(
    rows: impl Iterator<Item = (K, [u64; N])>,
) -> impl Iterator<Item = (K, [u64; N])> {
    let mut sums: BTreeMap<K, [u64; N]> = BTreeMap::new();
    for (key, figures) in rows {
        sums.entry(key)
            .or_insert([0; N])
            .iter_mut()
            .zip(figures)
            .for_each(|(sum, figure)| *sum = sum.saturating_add(figure));
    }
    let mut sums: Vec<_> = sums.into_iter().collect();
    sums.sort_by_key(|(_, figures)| std::cmp::Reverse(figures[0]));
    sums.into_iter()
}

pub(super) fn tables(lines: &mut Vec<String>, report: &Report, screen: Screen) {
    let known = |ns: Option<u64>| ns.map_or("?".into(), duration);
    system::groups(report).into_iter().for_each(|groups| show(lines, groups, std::iter::empty(), screen));
    show(lines, computation::lines(report), report.lines.iter().map(|row| row.source.as_deref()), screen);
    let loops = screen.height.is_none().then(|| computation::loops(report));
    for more in
        loops.into_iter().chain(computation::counters(report)).chain([computation::page_faults(report)])
    {
        show(lines, more, std::iter::empty(), screen);
    }
    let jobs = report.jobs.iter().zip(1..).filter(|_| report.jobs.len() > 1);
    let heads = advice::JOB_HEADERS.map(|head| head.trim_start_matches('>'));
    table(lines, heads, jobs.map(|(job, number)| advice::job_cells(number, job)).collect(), screen);
    let noise = report.noise.iter().map(|row| {
        let period = row.period_ns.map_or("-".into(), duration);
        (
            row.total_ns,
            [
                format!("{} {}", row.kind, row.name),
                row.cpu.to_string(),
                duration(row.total_ns),
                duration(row.longest_ns),
                period,
            ],
        )
    });
    let mut noise: Vec<_> = noise.collect();
    noise.sort_by_key(|(ns, _)| std::cmp::Reverse(*ns));
    table(
        lines,
        ["What took the CPUs", "CPU", "time", "longest", "period"],
        noise.into_iter().map(|(_, row)| row).collect(),
        screen,
    );
    let processes = report.processes.iter().map(|row| {
        let (rank, figures) = (
            row.rank.map_or("-".into(), |rank| rank.to_string()),
            [row.on_cpu_ns, row.runnable_ns, row.workers_blocked_ns()],
        );
        let [on_cpu, runnable, blocked] = figures.map(known);
        [
            row.name.clone(),
            rank,
            row.pid.to_string(),
            row.probes.clone(),
            on_cpu,
            runnable,
            blocked,
            computation::peak(row.peak_resident_bytes),
        ]
    });
    table(
        lines,
        ["Process", "rank", "pid", "probes", "on CPU", "runnable", "blocked", "peak memory"],
        processes.collect(),
        screen,
    );
    let has_files = screen.height.is_none() || system::files_matter(report);
    let files = has_files.then(|| [system::files(report), system::file_calls(report)]);
    for more in std::iter::once(system::threads(report)).chain(files.into_iter().flatten()) {
        show(lines, more, std::iter::empty(), screen);
    }
    let path = report.critical_path.profile.iter().map(|cause| [cause.text.clone(), duration(cause.cost_ns)]);
    table(lines, ["Critical path", "time"], path.collect(), screen);
    for (head, system) in [("Library call", false), ("System call", true)] {
        let rows =
            report.calls.iter().filter(|row| row.is_syscall() == system && row.count > row.helpers_count);
        let calls = summed(rows.map(|row| {
            let CallRow { total_ns, count, wait_ns, extrapolated, lower_bound, counted, .. } =
                row.of_workers();
            (&row.name, [total_ns, count, wait_ns, extrapolated.into(), lower_bound.into(), counted])
        }));
        let calls = calls.map(|(name, [ns, calls, wait_ns, scaled, unseen, counted])| {
            let mark = |is_low| {
                if scaled > 0 {
                    "~"
                } else if is_low {
                    "≥"
                } else {
                    ""
                }
            };
            [
                name.clone(),
                format!("{}{}", mark(unseen > 0), count(calls)),
                format!("{}{}", mark(unseen > 0 || counted > 0), duration(ns)),
                if system { "-".into() } else { duration(wait_ns) },
            ]
        });
        table(lines, [head, "count", "time", "waiting"], calls.collect(), screen);
    }
    let messages = summed(
        report.messages.iter().map(|row| ((row.from, row.to), [row.bytes, row.count, row.unknown_sizes])),
    );
    let messages = messages.map(|((from, to), [size, sent, unknown])| {
        [
            format!("{from} → {to}"),
            count(sent),
            format!("{}{}", if unknown > 0 { "≥" } else { "" }, bytes(size)),
        ]
    });
    table(lines, ["Messages", "count", "bytes"], messages.collect(), screen);
    let most = report.message_sizes.iter().map(|row| row.count).max().unwrap_or(1).max(1);
    let sizes = report.message_sizes.iter().map(|row| {
        let bar = "█".repeat(row.count.saturating_mul(BAR_WIDTH).div_ceil(most) as usize);
        [row.range(), count(row.count), bytes(row.bytes), format!("{bar:<0$}", BAR_WIDTH as usize)]
    });
    table(lines, ["Message size", "count", "bytes", ""], sizes.collect(), Screen { height: None, ..screen });
    let regions = report.regions.iter().map(|row| {
        (
            (row.site.as_ref().map_or(plain_name(&row.name), Site::short), row.threads),
            [row.total_ns, row.instances, row.wait_ns],
        )
    });
    let regions = summed(regions).map(|((name, threads), [ns, instances, wait_ns])| {
        [name, threads.to_string(), count(instances), duration(ns), duration(wait_ns)]
    });
    table(lines, ["OpenMP region", "threads", "count", "time", "waiting"], regions.collect(), screen);
    let commands = report.device_commands.iter().map(|row| {
        (
            (kernel_name(&row.name), &row.kind, &row.timing, row.device_ns.is_some()),
            [row.device_ns.unwrap_or(0), row.count, row.bytes],
        )
    });
    let commands = summed(commands).map(|((name, kind, timing, timed), [ns, commands, size])| {
        [name, kind.clone(), count(commands), bytes(size), known(timed.then_some(ns)), timing.clone()]
    });
    table(lines, ["Device command", "kind", "count", "bytes", "time", "timing"], commands.collect(), screen);
    for more in [devices::devices(report), devices::collectives(report), devices::ranges(report)] {
        show(lines, more, std::iter::empty(), screen);
    }
    if screen.height.is_none() {
        let waits = report.waits.iter().map(|row| {
            [
                row.site
                    .as_ref()
                    .map_or(row.call.clone(), |site| format!("{} at {}", row.call, callers(site, &row.path))),
                row.kind.clone(),
                count(row.count),
                duration(row.total_ns),
            ]
        });
        table(lines, ["Wait", "kind", "count", "time"], waits.collect(), screen);
    }
    let functions = report.functions.iter().filter(|row| row.self_ns > 0).map(|row| {
        let [min, mean, max] =
            [row.min_ns, row.mean_ns, row.max_ns].map(|ns| ns.map(duration).unwrap_or_default());
        [plain_name(&row.name), duration(row.self_ns), duration(row.total_ns), min, mean, max]
    });
    let [min, mean, max] = match report.functions.iter().any(|row| row.min_ns != row.max_ns) {
        true => ["rank's min", "mean", "max"],
        false => [""; 3],
    };
    let functions = functions.map(|mut cells| {
        cells[3..].iter_mut().filter(|_| min.is_empty()).for_each(String::clear);
        cells
    });
    table(lines, ["Sampled function", "self", "total", min, mean, max], functions.collect(), screen);
}
