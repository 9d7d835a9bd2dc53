//! Shows the activity graph as text, SVG and DOT.

mod dot;
mod outline;
mod rows;
mod svg;
#[cfg(test)]
mod tests;

use weft_analysis::graph::{Graph, Group};

use crate::html::put;
use crate::{fit, safe, units};
pub use dot::dot;
pub use svg::svg;

/// How much of a graph to show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// One screen: the costliest groups, with their cheap steps folded.
    Screen,
    /// Everything.
    All,
}

const HEADING: &str = "Activity graph of";
/// How many groups one screen holds.
const SCREEN_GROUPS: usize = 3;
/// How many rows one screen holds.
const SCREEN_ROWS: usize = 34;

/// The groups to show, in their own order, and all that a reader should know about what is missing.
fn choose(graph: &Graph, detail: Detail) -> (Vec<&Group>, Vec<String>) {
    let (mut groups, mut notes): (Vec<_>, _) = (graph.groups.iter().collect(), graph.notes.clone());
    if groups.is_empty() {
        notes.push("The graph is empty: no MPI, OpenMP or OpenCL call was recorded. --function adds your own functions.".into());
    } else if detail == Detail::Screen && groups.len() > SCREEN_GROUPS {
        groups.sort_by_key(|group| (!group.main_thread, std::cmp::Reverse(group.total_ns)));
        notes.push(format!(
            "{SCREEN_GROUPS} of {} groups are shown. --all shows them all, and --ranks picks some.",
            groups.len()
        ));
        groups.truncate(SCREEN_GROUPS);
        groups.sort_by_key(|group| group.id);
    }
    (groups, notes)
}

fn title(group: &Group) -> String {
    let who = match (&group.ranks[..], &group.pids[..]) {
        ([], [pid]) => format!("pid {pid}"),
        ([], pids) => format!("{} processes", pids.len()),
        (ranks, _) => units::ranks(ranks),
    };
    let threads = match group.members {
        1 if !group.main_thread => ", a further thread".into(),
        members if members > group.pids.len() as u64 || !group.main_thread => format!(", {members} threads"),
        _ => String::new(),
    };
    format!("{}, {who}{threads}", group.command)
}

/// Whether a file that begins with `head` came from [`text`], [`svg()`] or [`dot()`].
pub fn is_own(head: &str) -> bool {
    head.starts_with(HEADING) || head.starts_with(dot::OPENING) || head.starts_with(svg::OPENING)
}

/// The graph as an indented outline.
pub fn text(graph: &Graph, detail: Detail) -> String {
    let (groups, notes) = choose(graph, detail);
    let budget = (detail == Detail::Screen).then(|| (SCREEN_ROWS + 10) / groups.len().max(1));
    let mut out = format!("{HEADING} {}\n\n", units::duration(graph.duration_ns));
    for group in groups {
        let each = if group.members > 1 { " (means of each)" } else { "" };
        put!(out, "{:<72} {:>11} {:>8} {:>5}\n", fit(&(title(group) + each), 72), "count", "time", "share");
        for row in outline::outline(graph, group, budget) {
            let shown = rows::describe(graph, group, &row);
            let label = format!("{}{}  {}", "│ ".repeat(row.depth), shown.label, shown.detail);
            put!(out, "  {:<70} {:>11} {:>8} {:>5}\n", fit(&label, 70), shown.count, shown.time, shown.share);
        }
        out.push('\n');
    }
    notes.iter().for_each(|note| put!(out, "Note: {}\n", safe(note)));
    out
}
