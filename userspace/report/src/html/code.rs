//! The views of the code that the script draws, and the sampled time by function.

use weft_analysis::states::Overview;
use weft_analysis::summary::{FunctionRow, Report};

use super::names::ShortNames;
use super::{Page, View, escape, share};
use crate::{computation, units};

/// The timeline, and the profile and the call tree of its selection.
pub(super) fn timeline(page: &mut Page, overview: Option<&Overview>) {
    let Some(overview) = overview else { return };
    page.views(&[View::Overview, View::Tree, View::Flame]).section("Timeline").markup(
        "<noscript><p class=\"warning\">The timeline, the call tree and the flame graph need JavaScript.</p></noscript>\
         <div id=\"timeline\"></div><p class=\"note\" id=\"timeline-help\">Drag to select a time, or over the labels to \
         select rows. Ctrl+wheel zooms. Keys: + − zoom, ← → pan, ↑ ↓ select rows, Enter selects the time in sight, Esc \
         resets.</p>\n",
    );
    page.views(&[View::Overview]).section("Profile of the selection").markup("<div id=\"profile\"></div>").note(
        "Times are summed over threads. Calls and waits are measured. So is the time between them, but its split among \
         functions is estimated from stack samples. Time without a CPU is listed apart, unless it lies in a wait.",
    );
    if overview.rows.iter().any(|row| row.is_device) {
        page.note("Devices work beside their hosts, so they are not in these sums. Select only their rows to see their commands.");
    }
    page.views(&[View::Tree]).section("Call tree of the selection");
    page.markup("<div id=\"call-tree\" class=\"panes\"></div>").note(
        "Time and waiting include callees, and are summed over threads. Imbalance is how much longer than the mean \
         the slowest rank takes there, or the slowest thread of a single process, not counting waits. In a range of \
         time, the call paths of calls that cannot wait, such as MPI_Isend, are estimated from the whole run.",
    );
}

pub(super) fn flame(page: &mut Page, report: &Report, has_overview: bool, names: &ShortNames) {
    page.views(&[View::Flame]);
    if has_overview || !report.call_tree.is_empty() || !report.off_cpu_tree.is_empty() {
        page.section("Flame graph").markup("<div id=\"flame-graph\"></div>").note(
            "Callers are above what they call. Click a frame to zoom, or use the arrow keys, Enter and Esc. In the \
             selection, a frame has the colour of most of its time. The other two measures cover every process, and \
             show the frames inside libraries and, in orange, the kernel.",
        );
    }
    let total = computation::sampled_ns(report);
    if total == 0 {
        return;
    }
    let cells = |row: &FunctionRow| {
        let [own, all] = [row.self_ns, row.total_ns].map(|time| units::percent(share(time, total)));
        let [min, mean, max] =
            [row.min_ns, row.mean_ns, row.max_ns].map(|ns| ns.map(units::duration).unwrap_or_default());
        let name = format!("<span title=\"{}\">{}</span>", escape(&row.name), escape(&names.get(&row.name)));
        [name, escape(&row.module).to_string(), units::duration(row.self_ns), own, all, min, mean, max]
    };
    let headers = [
        "Function",
        "Module",
        ">Own time",
        ">Own share",
        ">With callees",
        ">Least on a rank",
        ">Mean",
        ">Most",
    ];
    let columns = if report.functions.iter().any(|row| row.min_ns != row.max_ns) { 8 } else { 5 };
    page.section("Sampled CPU time by function")
        .table_of_markup(&headers[..columns], report.functions.iter().map(cells));
    page.note("These are up to 500 of the largest, whatever the timeline selects. A library that spins while it waits is on a CPU, so it shows here.");
    computation::counters(report).into_iter().for_each(|table| page.top_rows(table, "rows"));
}
