//! Where each rank's time went, and what the scheduler did with each process.

use std::cmp::Reverse;

use weft_analysis::summary::{ProcessRow, Report, TimeSplit};

use super::chart::{self, Bar, WIDTH};
use super::{Page, share, sum, who};
use crate::units;

/// Each API has one hue: light for its work, and strong for its waits.
const PARTS: [(&str, &str); 7] = [
    ("useful", "#74b896"),
    ("in MPI", "#f3c29b"),
    ("waiting in MPI", "#d9622b"),
    ("in OpenMP", "#c9b8e8"),
    ("waiting in OpenMP", "#7d57bd"),
    ("in device calls", "#a9cdee"),
    ("waiting for a device", "#2f74b9"),
];
/// With more processes than this, each is a column instead of a labelled bar.
const MAX_BARS: usize = 24;
const MAX_COLUMNS: usize = 1024;
const OUTLIERS: usize = 4;

type Row<'a> = (&'a ProcessRow, [u64; 7]);

fn parts(time: &TimeSplit) -> [u64; 7] {
    let TimeSplit {
        useful_ns,
        mpi_ns,
        mpi_wait_ns,
        openmp_ns,
        openmp_wait_ns,
        opencl_ns,
        device_wait_ns,
        ..
    } = *time;
    [useful_ns, mpi_ns, mpi_wait_ns, openmp_ns, openmp_wait_ns, opencl_ns, device_wait_ns]
}

fn useful(times: &[u64; 7]) -> f64 {
    share(times[0], sum(*times))
}

pub(super) fn section(page: &mut Page, report: &Report) {
    let mut rows: Vec<Row> =
        report.processes.iter().filter_map(|row| Some((row, parts(row.time.as_ref()?)))).collect();
    rows.sort_by_key(|(process, _)| (process.rank.is_none(), process.rank, process.pid));
    let used: Vec<_> =
        (0..PARTS.len()).filter(|&part| rows.iter().any(|(_, times)| times[part] > 0)).collect();
    let ranked = rows.iter().any(|(process, _)| process.rank.is_some());
    if !report.processes.is_empty() {
        page.section(if ranked { "Ranks" } else { "Processes" });
    }
    if rows.len() > MAX_BARS {
        page.figure(&columns(&rows, &used), "Each rank's time, as shares of its own.");
        rows.sort_by(|(_, a), (_, b)| useful(b).total_cmp(&useful(a)));
        rows.drain(OUTLIERS..rows.len() - OUTLIERS);
        page.figure(&bars(&rows, &used), "The ranks with the most and the least useful time.");
    } else if !rows.is_empty() {
        page.figure(&bars(&rows, &used), "The analysed time of each one's working threads.");
    }
    scheduler(page, report);
}

fn bars(rows: &[Row], used: &[usize]) -> String {
    let bar = |(process, times): &Row| Bar {
        label: who(process.rank, process.pid),
        values: used.iter().map(|&part| times[part] as f64).collect(),
        range: None,
        text: format!("{} useful", units::percent(useful(times))),
    };
    chart::coloured_bars(
        &used.iter().map(|&part| PARTS[part]).collect::<Vec<_>>(),
        &rows.iter().map(bar).collect::<Vec<_>>(),
    )
}

fn columns(rows: &[Row], used: &[usize]) -> String {
    let (left, height) = (44.0, 220.0);
    let (key, top) = chart::legend(used.iter().map(|&part| PARTS[part]), left, WIDTH);
    let mut svg = chart::open_svg(WIDTH, top + height + 22.0) + &key + "<g shape-rendering=\"crispEdges\">";
    let groups = rows.chunks(rows.len().div_ceil(MAX_COLUMNS));
    let (width, labelled) = ((WIDTH - left) / groups.len() as f64, groups.len().div_ceil(8));
    for (index, group) in groups.enumerate() {
        let times: [u64; 7] = std::array::from_fn(|part| sum(group.iter().map(|(_, times)| times[part])));
        let first = who(group[0].0.rank, group[0].0.pid);
        let name =
            if group.len() > 1 { format!("{first} and {} more", group.len() - 1) } else { first.clone() };
        let (x, mut y) = (left + index as f64 * width, top + height);
        for &part in used.iter().filter(|&&part| times[part] > 0) {
            let (portion, (meaning, colour)) = (share(times[part], sum(times)), PARTS[part]);
            y -= portion * height;
            let tip = format!("{name}: {} {meaning}", units::percent(portion));
            chart::block(&mut svg, [x, y, width + 0.1, portion * height], colour, &tip);
        }
        if index % labelled == 0 && x + 70.0 < WIDTH {
            chart::rule(&mut svg, (x, top + height), (x, top + height + 5.0), chart::SOFT);
            chart::label(&mut svg, (x, top + height + 17.0), "start", &first);
        }
    }
    for percent in [0, 25, 50, 75, 100] {
        let y = top + height * f64::from(100 - percent) / 100.0;
        chart::label(&mut svg, (left - 6.0, y + 4.0), "end", &format!("{percent}%"));
    }
    svg + "</g></svg>"
}

fn scheduler(page: &mut Page, report: &Report) {
    let mut rows: Vec<_> = report.processes.iter().filter(|process| process.on_cpu_ns.is_some()).collect();
    let many = rows.len() > MAX_BARS;
    rows.sort_by_key(|row| {
        (row.time.is_none(), Reverse(row.runnable_ns.filter(|_| many)), row.rank, Reverse(row.on_cpu_ns))
    });
    if rows.is_empty() {
        return;
    }
    let cells = |row: &&ProcessRow| {
        let time = |time: Option<u64>| time.map_or("unknown".into(), units::duration);
        let count = |count: Option<u64>| count.map_or("unknown".into(), units::count);
        [
            format!("{} {}", who(row.rank, row.pid), row.name),
            row.host.clone(),
            row.threads.to_string(),
            time(row.on_cpu_ns),
            time(row.runnable_ns),
            time(row.workers_blocked_ns()),
            count(row.migrations),
            count(row.minor_faults.zip(row.major_faults).map(|(minor, major)| minor.saturating_add(major))),
            row.peak_resident_bytes.map_or("unknown".into(), units::bytes),
        ]
    };
    let headers = [
        "Process",
        "Host",
        ">Threads",
        ">On a CPU",
        ">Waiting for a CPU",
        ">Asleep",
        ">Migrations",
        ">Page faults",
        ">Peak memory",
    ];
    page.heading("The scheduler's account").rows(
        &headers,
        rows.iter().map(cells),
        "processes that waited less for a CPU or did no parallel work",
    );
    page.top_rows(crate::system::threads(report), "threads");
}
