//! Flame graphs, with their roots on top, and the sampled time by function.

use std::cmp::Reverse;

use weft_analysis::names::plain_name;
use weft_analysis::summary::{CallNode, FunctionRow, Report};

use super::chart::{self, LETTER, WIDTH};
use super::{Page, put, share, sum};
use crate::{computation, units};

const ROW: f64 = 18.0;
const MAX_DEPTH: usize = 48;
/// Narrower frames are drawn, but not what they call: those would be tall, empty spikes.
const MIN_PARENT_WIDTH: f64 = 12.0;
const MAX_FUNCTIONS: usize = 15;

pub(super) fn section(page: &mut Page, report: &Report) {
    let (Some(svg), total) = (graph(&report.call_tree), total(&report.call_tree)) else { return };
    let caption = "Time on a CPU by call path, estimated from stack samples of all processes. Callers are above \
                   what they call, and the kernel's frames are orange. Libraries that spin while they wait show here too. Point at a frame for its figures.";
    page.section("Code").figure(&svg, caption);
    let cells = |row: &FunctionRow| {
        let [own, all] = [row.self_ns, row.total_ns].map(|time| units::percent(share(time, total)));
        let [min, mean, max] =
            [row.min_ns, row.mean_ns, row.max_ns].map(|ns| ns.map(units::duration).unwrap_or_default());
        let name = chart::shorten(&plain_name(&row.name), 160);
        [name, row.module.clone(), units::duration(row.self_ns), own, all, min, mean, max]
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
    page.table(&headers[..columns], report.functions.iter().take(MAX_FUNCTIONS).map(cells));
    page.rest(report.functions.len(), MAX_FUNCTIONS, "functions");
    page.top_rows(computation::lines(report), "lines");
    page.top_rows(computation::loops(report), "loops");
    computation::counters(report).into_iter().for_each(|table| page.top_rows(table, "rows"));
}

/// The runtimes have the hues that they have among the ranks. Other names vary a little, to tell them apart.
fn colour(function: &str, in_kernel: bool) -> String {
    let (hue, saturation) = match weft_apis::Api::of_frame(function.trim_start_matches('[')) {
        _ if in_kernel => (40, 80),
        Some(api) => api.descriptor().colour,
        None if function.starts_with('[') || function.contains("+0x") => (215, 10),
        None => (150, 36),
    };
    let hash = function.bytes().fold(0u32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
    format!("hsl({},{saturation}%,{}%)", hue + hash % 13 - 6, 72 + hash / 13 % 11)
}

/// `function` without as many of its outer namespaces as it takes to fit in `letters`.
fn unqualified(mut function: &str, letters: usize) -> &str {
    while let Some((outer, rest)) = function.split_once("::")
        && function.len() > letters
        && !outer.contains(['<', '('])
    {
        function = rest;
    }
    function
}

fn total(nodes: &[CallNode]) -> u64 {
    sum(nodes.iter().filter(|node| node.parent.is_none()).map(|node| node.total_ns))
}

/// `None` if the tree has no time.
pub(super) fn graph(nodes: &[CallNode]) -> Option<String> {
    let total = Some(total(nodes)).filter(|total| *total > 0)?;
    // The last list holds the roots.
    let mut children = vec![Vec::new(); nodes.len() + 1];
    for (index, node) in nodes.iter().enumerate() {
        match node.parent.map(|parent| parent as usize) {
            Some(parent) if parent >= index => {}
            parent => children[parent.unwrap_or(nodes.len())].push(index),
        }
    }
    let (mut frames, mut depth_reached) = (String::new(), 1);
    let mut pending = vec![(nodes.len(), 0, 0.0, WIDTH)];
    while let Some((parent, depth, mut x, end)) = pending.pop() {
        children[parent].sort_by_key(|&index| Reverse(nodes[index].total_ns));
        for &index in &children[parent] {
            let CallNode { function, total_ns, in_kernel, .. } = &nodes[index];
            let (part, y) = (share(*total_ns, total), depth as f64 * ROW);
            let width = (part * WIDTH).min(end - x);
            if width < 1.0 {
                break;
            }
            let tip = format!(
                "{}: {} ({})",
                chart::shorten(function, 300),
                units::duration(*total_ns),
                units::percent(part)
            );
            chart::block(&mut frames, [x, y, width - 0.6, ROW - 1.0], &colour(function, *in_kernel), &tip);
            if let letters @ 3.. = ((width - 6.0) / LETTER) as usize {
                chart::label(
                    &mut frames,
                    (x + 3.0, y + 13.0),
                    "start",
                    &chart::shorten(unqualified(function, letters), letters),
                );
            }
            depth_reached = depth_reached.max(depth + 1);
            if depth + 1 < MAX_DEPTH && width >= MIN_PARENT_WIDTH {
                pending.push((index, depth + 1, x, x + width));
            }
            x += width;
        }
    }
    let mut svg = chart::open_svg(WIDTH, depth_reached as f64 * ROW);
    put!(svg, "<g class=\"flame\">{frames}</g></svg>");
    Some(svg)
}
