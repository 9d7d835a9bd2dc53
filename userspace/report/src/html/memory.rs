//! Each process's resident size over time, and where its pages were faulted in.

use std::cmp::Reverse;

use weft_analysis::summary::Report;

use super::chart::{self, WIDTH};
use super::{Page, put, share, who};
use crate::{computation, units};

const MAX_CURVES: usize = 6;
const COLOURS: [&str; MAX_CURVES] = ["#2f74b9", "#d9622b", "#3d9970", "#7d57bd", "#b8860b", "#777777"];

pub(super) fn section(page: &mut Page, report: &Report) {
    let mut rows = Vec::from_iter(report.processes.iter().filter(|row| row.resident.len() > 1));
    rows.sort_by_key(|row| Reverse(row.peak_resident_bytes));
    rows.truncate(MAX_CURVES);
    let Some(most) = rows.first().and_then(|row| row.peak_resident_bytes) else { return };
    let (left, height) = (70.0, 160.0);
    let names = Vec::from_iter(rows.iter().map(|row| format!("{} {}", who(row.rank, row.pid), row.name)));
    let (key, top) = chart::legend(names.iter().map(String::as_str).zip(COLOURS), left, WIDTH);
    let mut svg = chart::open_svg(WIDTH, top + height + 22.0) + &key;
    let x = |time| left + (WIDTH - left) * share(time, report.duration_ns).min(1.0);
    let y = |bytes| top + height * (1.0 - share(bytes, most).min(1.0));
    for bytes in [0, most / 2, most] {
        chart::rule(&mut svg, (left, y(bytes)), (WIDTH, y(bytes)), chart::SOFT);
        chart::label(&mut svg, (left - 6.0, y(bytes) + 4.0), "end", &units::bytes(bytes));
    }
    chart::label(&mut svg, (left, top + height + 17.0), "start", "0 s");
    chart::label(&mut svg, (WIDTH, top + height + 17.0), "end", &units::duration(report.duration_ns));
    for (row, colour) in rows.iter().zip(COLOURS) {
        let mut path = format!("M{:.1} {:.1}", x(row.resident[0].time_ns), y(row.resident[0].bytes));
        row.resident[1..].iter().for_each(|it| put!(path, "H{:.1}V{:.1}", x(it.time_ns), y(it.bytes)));
        put!(svg, "<path d=\"{path}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"2\"/>");
    }
    let caption = "The resident size of the largest processes, as it was read a few times a second. The top line is the highest peak.";
    page.section("Memory").figure(&(svg + "</svg>"), caption);
    page.top_rows(computation::page_faults(report), "paths");
}
