//! The report for a terminal: the answer on one screen, and the tables on request.

use std::collections::BTreeMap;

use weft_analysis::summary::{CallRow, Efficiency, Finding, Quality, Report};
use weft_analysis::units::{bytes, count, duration, percent};

use crate::document::{Limit, Table};
use crate::{fit, safe};

/// How a text report starts.
pub const SIGNATURE: &str = "weft report: ";

/// How much to show.
#[derive(Clone, Copy, Debug)]
pub struct Screen {
    /// Characters in a line.
    pub width: usize,
    /// The lines that the findings must end within. `None` shows all findings and every row.
    pub height: Option<usize>,
}

const TABLE_ROWS: usize = 5;

/// Breaks `text` between words. Its lines after the first are indented as far as `lead` is long.
fn wrap(lead: &str, text: &str, width: usize) -> Vec<String> {
    let indent = lead.chars().count();
    let (room, mut lines) = (width.saturating_sub(indent).max(20), Vec::<String>::new());
    for word in safe(text).split(' ').filter(|word| !word.is_empty()).map(|word| fit(word, room)) {
        match lines.last_mut() {
            Some(line) if line.chars().count() + 1 + word.chars().count() <= indent + room => {
                *line += &format!(" {word}")
            }
            Some(_) => lines.push(format!("{:indent$}{word}", "")),
            None => lines.push(format!("{lead}{word}")),
        }
    }
    lines
}

fn efficiency(efficiency: &Efficiency) -> Option<String> {
    let named = |name: &str, share: Option<f64>| share.map(|share| format!("{name} {}", percent(share)));
    let product =
        |factors: &[Option<String>]| factors.iter().flatten().cloned().collect::<Vec<_>>().join(" × ");
    let split =
        product(&[named("serialisation", efficiency.serialisation), named("transfer", efficiency.transfer)]);
    let communication = named("communication", efficiency.communication);
    let communication =
        communication.map(|text| if split.is_empty() { text } else { format!("{text} ({split})") });
    let factors = product(&[
        named("load balance", efficiency.load_balance),
        communication,
        named("threads", efficiency.thread),
    ]);
    let parts = [
        named("Parallel efficiency", efficiency.parallel).map(|text| format!("{text} = {factors}.")),
        named("Devices are busy", efficiency.device).map(|text| text + " of the time."),
    ];
    parts.into_iter().flatten().reduce(|a, b| a + " " + &b)
}

fn overhead(quality: &Quality) -> Option<String> {
    let taken = percent(quality.estimated_overhead?);
    let used = quality.recorder_cpu_ns.map(|ns| format!("; the recorder used {} of CPU", duration(ns)));
    Some(format!("Recording cost an estimated {taken}{}.", used.unwrap_or_default()))
}

fn finding(number: usize, finding: &Finding, screen: Screen) -> Vec<String> {
    let at = finding.site.as_ref().map_or(String::new(), |site| format!(", at {site}"));
    let mut lines = wrap(&format!("{number:>2}. "), &format!("{}{at}", finding.title), screen.width);
    let weighty = finding
        .causes
        .iter()
        .take_while(|cause| cause.cost_ns >= finding.cost_ns / 10 || screen.height.is_none());
    let shown = if screen.height.is_some() { 2 } else { usize::MAX };
    for (index, cause) in finding.causes.iter().take(weighty.count().clamp(1, shown)).enumerate() {
        let share = percent(cause.cost_ns as f64 / finding.cost_ns.max(1) as f64);
        lines.extend(wrap(
            if index == 0 { "    because " } else { "        and " },
            &format!("{} [{share}]", cause.text),
            screen.width,
        ));
    }
    let gain = finding
        .gain_ns
        .map_or(String::new(), |gain| format!("; the run would be {} shorter", duration(gain)));
    let cost =
        if finding.cost_ns > 0 { format!(", {}{gain}", duration(finding.cost_ns)) } else { String::new() };
    lines.extend(wrap("    ", &format!("({}{cost}) {}", finding.kind, finding.advice), screen.width));
    lines
}

/// The first column is a name, which gives way to the others.
fn table<const N: usize>(lines: &mut Vec<String>, heads: [&str; N], rows: Vec<[String; N]>, screen: Screen) {
    let (all, most) = (rows.len(), if screen.height.is_some() { TABLE_ROWS } else { usize::MAX });
    if all == 0 {
        return;
    }
    let headers =
        (0..).zip(heads).map(|(column, head)| format!("{}{head}", if column == 0 { "" } else { ">" }));
    lines.push(String::new());
    lines.extend(Table::new(headers, rows.into_iter().take(most)).lines(Limit::Line(screen.width)));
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

fn tables(lines: &mut Vec<String>, report: &Report, screen: Screen) {
    let known = |ns: Option<u64>| ns.map_or("?".into(), duration);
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
            [row.on_cpu_ns, row.runnable_ns, row.blocked_ns],
        );
        let [on_cpu, runnable, blocked] = figures.map(known);
        [row.name.clone(), rank, row.pid.to_string(), row.probes.clone(), on_cpu, runnable, blocked]
    });
    table(
        lines,
        ["Process", "rank", "pid", "probes", "on CPU", "runnable", "blocked"],
        processes.collect(),
        screen,
    );
    let path = report.critical_path.profile.iter().map(|cause| [cause.text.clone(), duration(cause.cost_ns)]);
    table(lines, ["Critical path", "time"], path.collect(), screen);
    for (head, system) in [("Library call", false), ("System call", true)] {
        let rows = report.calls.iter().filter(|row| (row.api == "syscall") == system);
        let calls = summed(rows.map(|row| {
            let CallRow { total_ns, count, wait_ns, extrapolated, lower_bound, counted, .. } = *row;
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
    let regions = report.regions.iter().map(|row| {
        (
            (row.site.as_ref().map_or(row.name.clone(), ToString::to_string), row.threads),
            [row.total_ns, row.instances, row.wait_ns],
        )
    });
    let regions = summed(regions).map(|((name, threads), [ns, instances, wait_ns])| {
        [name, threads.to_string(), count(instances), duration(ns), duration(wait_ns)]
    });
    table(lines, ["OpenMP region", "threads", "count", "time", "waiting"], regions.collect(), screen);
    let commands = report.device_commands.iter().map(|row| {
        (
            (&row.name, &row.kind, &row.timing, row.device_ns.is_some()),
            [row.device_ns.unwrap_or(0), row.count, row.bytes],
        )
    });
    let commands = summed(commands).map(|((name, kind, timing, timed), [ns, commands, size])| {
        [name.clone(), kind.clone(), count(commands), bytes(size), known(timed.then_some(ns)), timing.clone()]
    });
    table(lines, ["Device command", "kind", "count", "bytes", "time", "timing"], commands.collect(), screen);
    if screen.height.is_none() {
        let waits = report.waits.iter().map(|row| {
            [
                row.site.as_ref().map_or(row.call.clone(), |site| format!("{} at {site}", row.call)),
                row.kind.clone(),
                count(row.count),
                duration(row.total_ns),
            ]
        });
        table(lines, ["Wait", "kind", "count", "time"], waits.collect(), screen);
    }
    let functions = report
        .functions
        .iter()
        .filter(|row| row.self_ns > 0)
        .map(|row| [row.name.clone(), duration(row.self_ns), duration(row.total_ns)]);
    table(lines, ["Sampled function", "self", "total"], functions.collect(), screen);
}

/// The heading, the quality, the efficiency and the top findings, within the screen's height.
pub fn answer(report: &Report, screen: Screen) -> Vec<String> {
    let program = report.processes.iter().find(|row| row.time.is_some()).map(|row| row.command.clone());
    let command = if report.command.is_empty() {
        program.unwrap_or("a recording".into())
    } else {
        report.command.join(" ")
    };
    let mut lines = vec![fit(&format!("{SIGNATURE}{command}"), screen.width)];
    let ranks = report.processes.iter().filter(|row| row.rank.is_some()).count() as u64;
    let threads =
        report.processes.iter().filter_map(|row| row.time.as_ref()).map(|time| u64::from(time.threads)).sum();
    let sizes = [(ranks, "rank"), (threads, "working thread")].into_iter().filter(|(number, _)| *number > 0);
    let sizes: String = sizes
        .map(|(number, what)| format!(", {} {what}{}", count(number), if number == 1 { "" } else { "s" }))
        .collect();
    let state = if report.quality.complete { "" } else { " The trace is incomplete." };
    lines.extend(wrap(
        "",
        &format!(
            "{} recorded, {} analysed{sizes}.{state}",
            duration(report.duration_ns),
            duration(report.analysed_ns)
        ),
        screen.width,
    ));
    lines.extend(overhead(&report.quality).into_iter().flat_map(|text| wrap("", &text, screen.width)));
    lines.extend(efficiency(&report.efficiency).into_iter().flat_map(|text| wrap("", &text, screen.width)));
    lines.push(String::new());
    if report.findings.is_empty() {
        lines.push("No findings: nothing that weft looks for costs much of this run.".into());
    }
    for (index, found) in report.findings.iter().enumerate() {
        let block = finding(index + 1, found, screen);
        if index > 0 && screen.height.is_some_and(|height| lines.len() + block.len() + 2 > height) {
            lines.push(format!("… and {} more: add --full.", report.findings.len() - index));
            break;
        }
        lines.extend(block);
    }
    lines
}

/// The whole text report.
pub fn report(report: &Report, screen: Screen) -> String {
    let mut lines = answer(report, screen);
    if !report.quality.notes.is_empty() {
        lines.push(String::new());
        lines.extend(report.quality.notes.iter().flat_map(|note| wrap("Note: ", note, screen.width)));
    }
    tables(&mut lines, report, screen);
    lines.join("\n") + "\n"
}
