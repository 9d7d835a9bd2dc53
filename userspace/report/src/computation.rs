//! The tables on the computation that the text and the page share.

use std::collections::BTreeSet;

use weft_analysis::names::plain_name;
use weft_analysis::summary::{Counts, Instructions, LineRow, Report, Site};
use weft_analysis::units::{bytes, count, duration, percent};

use crate::document::Table;

/// Such as `arithmetic: division`.
pub(crate) fn bound(bound: &Option<String>, instructions: &Option<Instructions>) -> String {
    let Some(Instructions { limit: Some(limit), vector_bits, .. }) = instructions else {
        return String::new();
    };
    match (bound, limit.as_str(), vector_bits) {
        (None, "spin", _) => "spinning".into(),
        (None, ..) => "page faults".into(),
        (Some(bound), "vector", Some(bits @ 128..)) => format!("{bound}: {bits}-bit vectors"),
        (Some(bound), limit, _) if bound == limit => bound.clone(),
        (Some(bound), limit, _) => format!("{bound}: {limit}"),
    }
}

/// The line comes first, since a long name gets cut.
fn place(row: &LineRow) -> String {
    format!(
        "{}:{} in {}",
        row.file.rsplit('/').next().unwrap_or_default(),
        row.line,
        plain_name(&row.function)
    )
}

/// All sampled time.
pub(crate) fn sampled_ns(report: &Report) -> u64 {
    let roots = report.call_tree.iter().filter(|node| node.parent.is_none());
    roots.fold(0, |sum, node| sum.saturating_add(node.total_ns))
}

fn share(ns: u64, report: &Report) -> String {
    percent(ns as f64 / sampled_ns(report).max(ns) as f64)
}

pub(crate) fn lines(report: &Report) -> Table {
    let cells = |row: &LineRow| {
        [place(row), duration(row.self_ns), share(row.self_ns, report), bound(&row.bound, &row.instructions)]
    };
    Table::new(["Hot line", ">time", ">share", "bound (estimated)"], report.lines.iter().map(cells))
}

pub(crate) fn loops(report: &Report) -> Table {
    let cells = |row: &LineRow| {
        let width = match row.instructions.as_ref().and_then(|it| it.vector_bits) {
            Some(64) => "scalar".into(),
            bits => bits.map_or(String::new(), |bits| format!("{bits} bits")),
        };
        [
            place(row),
            duration(row.self_ns),
            share(row.self_ns, report),
            bound(&row.bound, &row.instructions),
            width,
        ]
    };
    Table::new(
        ["Hot loop", ">time", ">share", "bound (estimated)", "vectors"],
        report.loops.iter().map(cells),
    )
}

/// Those of `rows` that have counts other than of page faults, with the most of the first counter first.
fn counts<'a>(head: &str, rows: impl Iterator<Item = (String, &'a Counts)>) -> Table {
    let is_asked = |name: &&String| *name != weft_proto::PAGE_FAULTS;
    let mut rows = Vec::from_iter(rows.filter(|(_, counts)| counts.has_chosen_counter()));
    let mut names = Vec::from_iter(BTreeSet::from_iter(rows.iter().flat_map(|(_, counts)| counts.0.keys())));
    names.sort_by_key(|name| (!is_asked(name), !["cycles", "instructions"].contains(&name.as_str())));
    rows.sort_by_key(|(_, counts)| std::cmp::Reverse(counts.0.get(names[0])));
    let has_rate = rows.iter().any(|(_, counts)| counts.instructions_a_cycle().is_some());
    let headers = [head.into()].into_iter().chain(names.iter().map(|name| format!(">{name}")));
    let cells = |(name, counts): (String, &Counts)| {
        let own = names.iter().map(|name| {
            let shown = if name.ends_with("-clock") { duration } else { count };
            shown(counts.0.get(*name).copied().unwrap_or(0))
        });
        let rate = counts.instructions_a_cycle().map_or(String::new(), |rate| format!("{rate:.2}"));
        Vec::from_iter([name].into_iter().chain(own).chain(has_rate.then_some(rate)))
    };
    Table::new(headers.chain(has_rate.then(|| ">IPC".into())), rows.into_iter().map(cells))
}

/// By function, and by region.
pub(crate) fn counters(report: &Report) -> [Table; 2] {
    let mut regions = std::collections::BTreeMap::<_, Counts>::new();
    for row in &report.regions {
        regions
            .entry(row.site.as_ref().map_or(plain_name(&row.name), Site::short))
            .or_default()
            .add(&row.counters);
    }
    [
        counts(
            "Counters by function",
            report.functions.iter().map(|row| (plain_name(&row.name), &row.counters)),
        ),
        counts("Counters by region", regions.iter().map(|(name, counts)| (name.clone(), counts))),
    ]
}

/// Nothing where the faults are too few to matter.
pub(crate) fn page_faults(report: &Report) -> Table {
    const LEAST: u64 = 5000;
    let rows = report.page_faults.iter().filter(|row| row.count >= LEAST).map(|row| {
        let path = row
            .site
            .as_ref()
            .map_or("outside the program's own code".into(), |site| crate::text::callers(site, &row.path));
        [path, count(row.count)]
    });
    Table::new(["Page faults at", ">count (sampled)"], rows)
}

/// A process's peak.
pub(crate) fn peak(peak: Option<u64>) -> String {
    peak.map_or("?".into(), bytes)
}
