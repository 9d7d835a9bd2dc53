//! Regions, calls and noise. Rows are summed over processes, so that their number follows the program and
//! not the size of the job.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use weft_analysis::summary::{CallRow, NoiseRow, RegionRow, Report, Site, WaitRow};

use super::names::ShortNames;
use super::{Page, share, sum, who};
use crate::units;

/// The rows that share each key, with their total weight, heaviest first.
pub(super) fn grouped<'a, R, K: Ord>(
    rows: &'a [R],
    key: impl Fn(&'a R) -> K,
    weight: impl Fn(&R) -> u64,
) -> Vec<(Vec<&'a R>, u64)> {
    let mut groups = BTreeMap::<_, (Vec<_>, u64)>::new();
    for row in rows {
        let group = groups.entry(key(row)).or_default();
        group.0.push(row);
        group.1 = group.1.saturating_add(weight(row));
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|(_, weight)| Reverse(*weight));
    groups
}

pub(super) fn regions(page: &mut Page, report: &Report, names: &ShortNames) {
    let groups = grouped(&report.regions, |row| (&row.name, &row.build_id, row.address), |row| row.total_ns);
    let cells = |(rows, total): &(Vec<&RegionRow>, u64)| {
        let (work, wait) = (sum(rows.iter().map(|row| row.work_ns)), sum(rows.iter().map(|row| row.wait_ns)));
        [
            names.get(&rows[0].name),
            rows[0].site.as_ref().map(Site::short).unwrap_or_default(),
            units::count(sum(rows.iter().map(|row| row.instances))),
            rows.iter().map(|row| row.threads).max().unwrap_or(0).to_string(),
            units::duration(*total),
            units::duration(work),
            format!("{} ({})", units::duration(wait), units::percent(share(wait, work.saturating_add(wait)))),
        ]
    };
    if !groups.is_empty() {
        let headers = [
            "Region",
            "Place",
            ">Instances",
            ">Threads",
            ">Fork to join",
            ">Threads' work",
            ">Threads' waits",
        ];
        page.section("Regions").rows(&headers, groups.iter().map(cells), "shorter regions");
    }
}

pub(super) fn ranges(page: &mut Page, report: &Report) {
    if !report.ranges.is_empty() {
        page.section("Ranges").top_rows(crate::devices::ranges(report), "ranges");
    }
}

pub(super) fn calls(page: &mut Page, report: &Report) {
    if report.calls.is_empty() {
        return;
    }
    page.section("Calls");
    let wait = |row: &WaitRow| {
        let site = Vec::from_iter(row.site.iter().chain(row.path.iter().skip(1).take(1)).map(Site::short))
            .join(" ← ");
        let ranks = if row.ranks.is_empty() { String::new() } else { units::ranks(&row.ranks) };
        [
            row.kind.replace('_', " "),
            row.call.clone(),
            site,
            ranks,
            units::count(row.count),
            units::duration(row.total_ns),
        ]
    };
    if !report.waits.is_empty() {
        let headers = ["Wait", "Call", "Place", "Who", ">Count", ">Time"];
        page.heading("Waits").rows(&headers, report.waits.iter().map(wait), "shorter waits");
    }
    let cells = |(rows, total): &(Vec<&CallRow>, u64)| {
        let any = |is: fn(&CallRow) -> bool| rows.iter().any(|row| is(row));
        let mark = |is_low| {
            if any(|row| row.extrapolated) {
                "about "
            } else if any(is_low) {
                "at least "
            } else {
                ""
            }
        };
        let longest = rows.iter().max_by_key(|row| row.total_ns).unwrap_or(&rows[0]);
        let unless_none =
            |value: u64, unit: fn(u64) -> String| if value > 0 { unit(value) } else { String::new() };
        [
            rows[0].name.clone(),
            format!("{}{}", mark(|row| row.lower_bound), units::count(sum(rows.iter().map(|row| row.count)))),
            format!("{}{}", mark(|row| row.lower_bound || row.counted > 0), units::duration(*total)),
            format!("{} ({})", units::duration(longest.total_ns), who(longest.rank, longest.pid)),
            unless_none(sum(rows.iter().map(|row| row.wait_ns)), units::duration),
            unless_none(sum(rows.iter().map(|row| row.bytes)), units::bytes),
        ]
    };
    let calls = Vec::from_iter(report.calls.iter().map(CallRow::of_workers).filter(|row| row.count > 0));
    let groups = grouped(&calls, |row| (&row.api, &row.name), |row| row.total_ns);
    let (system, library): (Vec<_>, _) = groups.into_iter().partition(|(rows, _)| rows[0].is_syscall());
    for (heading, groups, columns) in [("Library calls", library, 6), ("System calls", system, 4)] {
        if !groups.is_empty() {
            let headers = ["Function", ">Count", ">Time", ">Most in one process", ">Waiting", ">Bytes"];
            page.heading(heading).rows(&headers[..columns], groups.iter().map(cells), "shorter functions");
        }
    }
}

pub(super) fn noise(page: &mut Page, report: &Report) {
    let mut rows: Vec<_> = report.noise.iter().collect();
    rows.sort_by_key(|row| Reverse(row.total_ns));
    let cells = |row: &&NoiseRow| {
        [
            row.name.clone(),
            row.kind.replace('_', " "),
            format!("{} CPU {}", row.host, row.cpu),
            units::count(row.count),
            units::duration(row.total_ns),
            units::duration(row.longest_ns),
            row.period_ns.map(units::duration).unwrap_or_default(),
        ]
    };
    if !rows.is_empty() {
        let headers = ["Source", "Kind", "Where", ">Count", ">Time", ">Longest", ">Period"];
        page.section("Noise").rows(&headers, rows.iter().map(cells), "smaller sources");
    }
}
