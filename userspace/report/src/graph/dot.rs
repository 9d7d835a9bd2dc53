//! Every node and edge in Graphviz's language, with groups and loops as clusters.

use weft_analysis::graph::{EdgeKind, Graph, NodeKind};
use weft_analysis::names::short_place;

use super::title;
use crate::html::put;
use crate::{fit, units};

pub(super) const OPENING: &str = "digraph weft {\n";

/// A quoted string of several lines. Graphviz reads escapes and entities in one, so neither can come through.
fn quote(lines: &[&str]) -> String {
    let line = |line: &&str| fit(line, 200).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
    format!("\"{}\"", lines.iter().filter(|line| !line.is_empty()).map(line).collect::<Vec<_>>().join("\\n"))
}

/// The whole graph. Counts and times are sums over a group's members.
pub fn dot(graph: &Graph) -> String {
    let mut out = format!("{OPENING}  node [shape=box, style=rounded, fontsize=11];\n  edge [fontsize=9];\n");
    put!(out, "  label={};\n", quote(&graph.notes.iter().map(String::as_str).collect::<Vec<_>>()));
    let sums = |count: u64, ns: u64| format!("{} × in {}", units::count(count), units::duration(ns));
    let mut loops = graph.loops.iter().peekable();
    for nodes in graph.nodes.chunk_by(|a, b| a.group == b.group) {
        let group = &graph.groups[nodes[0].group];
        put!(out, "  subgraph cluster_group_{} {{\n    label={};\n", group.id, quote(&[&title(group)]));
        let mut open = Vec::new();
        for node in nodes {
            while let Some(cycle) = loops.next_if(|cycle| cycle.nodes.first() == Some(&node.id)) {
                let label = quote(&[&format!("loop: {}", sums(cycle.count, cycle.total_ns))]);
                put!(
                    out,
                    "    subgraph cluster_loop_{} {{ label={label}; style=rounded; color=steelblue;\n",
                    cycle.id
                );
                open.push(node.id + cycle.nodes.len() - 1);
            }
            let site =
                node.site.as_ref().map(|at| short_place(&at.function, &at.file, at.line)).unwrap_or_default();
            let label = match node.kind {
                NodeKind::Call | NodeKind::Region => {
                    quote(&[&node.name, &site, &sums(node.time.count, node.time.total_ns)])
                }
                NodeKind::Return => quote(&[&format!("end of {}", node.name), &site]),
                _ => quote(&[&node.name]),
            };
            put!(out, "    n{} [label={label}];\n", node.id);
            while open.pop_if(|last| *last == node.id).is_some() {
                out.push_str("    }\n");
            }
        }
        out.push_str("  }\n");
    }
    for edge in &graph.edges {
        let (label, style) = match &edge.kind {
            EdgeKind::Compute(step) => (sums(step.time.count, step.time.total_ns), ""),
            EdgeKind::Message { count, bytes } => (
                format!("{} messages, {}", units::count(*count), units::bytes(*bytes)),
                ", style=dashed, color=purple, fontcolor=purple, constraint=false",
            ),
        };
        put!(out, "  n{} -> n{} [label={}{style}];\n", edge.from, edge.to, quote(&[&label]));
    }
    out + "}\n"
}
