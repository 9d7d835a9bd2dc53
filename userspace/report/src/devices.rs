//! The words and tables for devices and ranges that the text and the page share.

use std::collections::BTreeMap;

use weft_analysis::names::kernel_name;
use weft_analysis::summary::{CollectiveRow, DeviceRow, Report};
use weft_analysis::units::{count, duration, percent};

use crate::document::Table;

/// Each reason for idling, in a sentence and above a column.
const REASONS: [(&str, &str, &str); 5] = [
    ("launch", "between launches", ">launches"),
    ("host", "while the host works", ">host"),
    ("synchronisation", "after the host has waited", ">after waits"),
    ("pageable", "before pageable copies", ">pageable"),
    ("queued", "with a command queued", ">queued"),
];

fn sum(values: impl Iterator<Item = u64>) -> u64 {
    values.fold(0, u64::saturating_add)
}

fn share(part: u64, whole: u64) -> String {
    percent(part as f64 / whole.max(1) as f64)
}

/// Whether a good figure for the host would hide that the devices are mostly idle, or that ranks wait on them.
pub(crate) fn outweighs_host(Report { efficiency, collectives, .. }: &Report) -> bool {
    let is_elsewhere = efficiency.device.is_some_and(|busy| busy < 0.5) || !collectives.is_empty();
    is_elsewhere && efficiency.parallel.is_none_or(|host| host >= 0.9)
}

/// How busy the devices are, why they idle, and how much of their communication is hidden.
pub(crate) fn account(report: &Report) -> Option<String> {
    let total = |figure: &dyn Fn(&DeviceRow) -> u64| sum(report.devices.iter().map(figure));
    let [subject, its] =
        if report.devices.len() == 1 { ["The device is", "its"] } else { ["Devices are", "their"] };
    let mut text = format!("{subject} busy {} of the time.", percent(report.efficiency.device?));
    let mut reasons =
        REASONS.map(|(key, words, _)| (total(&|it| it.idle_reasons.get(key).copied().unwrap_or(0)), words));
    reasons.sort_by_key(|(ns, _)| std::cmp::Reverse(*ns));
    let idle_ns = sum(reasons.iter().map(|(ns, _)| *ns));
    if idle_ns > total(&|it| it.busy_ns) / 10 {
        let large = reasons.iter().filter(|(ns, _)| *ns >= idle_ns / 10 && *ns > 0);
        let parts = Vec::from_iter(large.map(|(ns, words)| format!("{} {words}", share(*ns, idle_ns))));
        text += &format!(
            " Of the gaps between {its} commands, {}.",
            parts.join(", ").replacen("% ", "% are ", 1)
        );
    }
    if let communication_ns @ 1.. = total(&|it| it.communication_ns) {
        let hidden = share(total(&|it| it.overlap_ns), communication_ns);
        text += &format!(" Computation overlaps {hidden} of {its} communication.");
    }
    Some(text)
}

pub(crate) fn devices(report: &Report) -> Table {
    let is_used = |key: &str| report.devices.iter().any(|row| row.idle_reasons.contains_key(key));
    let reasons = Vec::from_iter(REASONS.into_iter().filter(|(key, ..)| is_used(key)));
    let row = |row: &DeviceRow| {
        let owner = row.rank.map_or(format!("pid {}", row.pid), |rank| format!("rank {rank}"));
        let name = if row.name.is_empty() { owner } else { format!("{owner}: {}", row.name) };
        let idle =
            reasons.iter().map(|(key, ..)| row.idle_reasons.get(*key).map_or("-".into(), |ns| duration(*ns)));
        Vec::from_iter(
            [name, duration(row.busy_ns), row.idle_ns.map_or("?".into(), duration)].into_iter().chain(idle),
        )
    };
    let headers = ["Device", ">busy", ">idle:"].into_iter().chain(reasons.iter().map(|(.., header)| *header));
    Table::new(headers, report.devices.iter().map(row))
}

pub(crate) fn collectives(report: &Report) -> Table {
    let mut groups: BTreeMap<_, Vec<&CollectiveRow>> = BTreeMap::new();
    report
        .collectives
        .iter()
        .for_each(|row| groups.entry((kernel_name(&row.name), &row.group)).or_default().push(row));
    let total = |rows: &[&CollectiveRow], figure: fn(&CollectiveRow) -> Option<u64>| {
        rows.iter().filter_map(|row| figure(row)).reduce(u64::saturating_add)
    };
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, rows)| std::cmp::Reverse(total(rows, |row| Some(row.total_ns))));
    let row = |((name, _), rows): (_, Vec<&CollectiveRow>)| {
        let time = |figure| total(&rows, figure).map_or("?".into(), duration);
        let last = rows.iter().filter(|row| row.last > 0).max_by_key(|row| row.last).and_then(|row| {
            Some(format!("rank {} ({} of {})", row.rank?, count(row.last), count(row.matched)))
        });
        let all = count(sum(rows.iter().map(|row| row.count)));
        [
            name,
            all,
            time(|it| Some(it.total_ns)),
            time(|it| it.wait_ns),
            time(|it| it.transfer_ns),
            last.unwrap_or("?".into()),
        ]
    };
    Table::new(
        ["Collective", ">count", ">time", ">waiting", ">transfer", ">last to come"],
        groups.into_iter().map(row),
    )
}

pub(crate) fn ranges(report: &Report) -> Table {
    let mut sums: BTreeMap<_, (u64, u64)> = BTreeMap::new();
    for row in &report.ranges {
        let (ns, spans) = sums.entry(&row.name).or_default();
        (*ns, *spans) = (ns.saturating_add(row.total_ns), spans.saturating_add(row.count));
    }
    let mut sums = Vec::from_iter(sums);
    sums.sort_by_key(|(_, (ns, _))| std::cmp::Reverse(*ns));
    let row = |(name, (ns, spans)): (&String, (u64, u64))| {
        [name.clone(), count(spans), duration(ns), duration(ns / spans.max(1))]
    };
    Table::new(["Range", ">count", ">time", ">mean"], sums.into_iter().map(row))
}
