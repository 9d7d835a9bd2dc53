//! Folds a call tree's thinnest nodes into their callers until the overview is small, and numbers the rest by name.

use std::collections::{BTreeMap, BTreeSet};

use super::overview::{Node, Overview};
use super::tree::Tree;

/// The most totals over all rows, and the most nodes.
const MAX_TOTALS: usize = 300_000;
const MAX_NODES: usize = 10_000;
/// A node with less than this share of every row's time is always folded.
const THINNEST: f64 = 1e-4;
/// What thin roots are folded into.
const OTHER: &str = "[other]";

/// For each node, the largest share that it has of one row's time. What matters on one rank in thousands then stays.
fn largest_shares(overview: &Overview, tree: &Tree) -> Vec<f64> {
    let mut largest = vec![0.0f64; tree.nodes.len()];
    for row in &overview.rows {
        let (mut shares, whole) =
            (vec![0.0; tree.nodes.len()], row.totals.iter().map(|it| it.1 as f64).sum::<f64>());
        row.totals.iter().for_each(|&(part, ns)| shares[tree.parts[part].node] += ns as f64 / whole.max(1.0));
        for (node, (parent, _)) in tree.nodes.iter().enumerate().rev() {
            largest[node] = largest[node].max(shares[node]);
            parent.iter().for_each(|&parent| shares[parent] += shares[node]);
        }
    }
    largest
}

/// The nodes that are kept, depth first and by name, and for each of `tree` the one that gets its time.
fn kept_nodes(tree: &Tree, is_kept: impl Fn(usize) -> bool) -> (Vec<Node>, Vec<usize>) {
    let mut children = BTreeMap::<_, Vec<_>>::new();
    for (node, (parent, function)) in tree.nodes.iter().enumerate().filter(|(node, _)| is_kept(*node)) {
        children.entry(*parent).or_default().push((function, node));
    }
    let mut nodes = vec![Node { parent: None, function: OTHER.into() }];
    let (mut places, mut pending) = (vec![0; tree.nodes.len()], vec![None]);
    while let Some(node) = pending.pop() {
        if let Some(node) = node {
            let (parent, function): &(Option<usize>, String) = &tree.nodes[node];
            places[node] = nodes.len();
            nodes.push(Node { parent: parent.map(|parent| places[parent]), function: function.clone() });
        }
        let mut own = children.remove(&node).unwrap_or_default();
        own.sort_unstable();
        pending.extend(own.into_iter().rev().map(|(_, child)| Some(child)));
    }
    for (node, (parent, _)) in tree.nodes.iter().enumerate().filter(|(node, _)| !is_kept(*node)) {
        places[node] = parent.map_or(0, |parent| places[parent]);
    }
    (nodes, places)
}

/// `entries` in order, with the amounts of equal keys summed.
fn summed<K: Ord + Copy>(entries: impl Iterator<Item = (K, u64)>) -> Vec<(K, u64)> {
    let mut entries = Vec::from_iter(entries);
    entries.sort_unstable();
    let alike = entries.chunk_by(|a, b| a.0 == b.0);
    alike.map(|alike| (alike[0].0, alike.iter().map(|it| it.1).fold(0, u64::saturating_add))).collect()
}

/// Gives `overview` its nodes, states and parts. Until then its rows refer to the parts of `tree`.
pub(super) fn prune(overview: &mut Overview, tree: &Tree) {
    let states = Vec::from_iter(BTreeSet::from_iter(tree.parts.iter().map(|it| (it.category, it.state))));
    let (shares, mut thinnest) = (largest_shares(overview, tree), THINNEST);
    loop {
        let (nodes, places) = kept_nodes(tree, |node| shares[node] >= thinnest);
        let state = |category, name| states.partition_point(|it| *it < (category, name));
        let renamed =
            Vec::from_iter(tree.parts.iter().map(|it| (places[it.node], state(it.category, it.state))));
        let parts = Vec::from_iter(BTreeSet::from_iter(renamed.iter().copied()));
        let numbers = Vec::from_iter(renamed.iter().map(|part| parts.partition_point(|it| it < part)));
        let totals =
            overview.rows.iter().map(|row| summed(row.totals.iter().map(|&(part, ns)| (numbers[part], ns))));
        let totals = Vec::from_iter(totals);
        if nodes.len() == 1
            || nodes.len() <= MAX_NODES && totals.iter().map(Vec::len).sum::<usize>() <= MAX_TOTALS
        {
            for (row, totals) in overview.rows.iter_mut().zip(totals) {
                let course =
                    row.course.iter().map(|&(column, part, steps)| ((column, numbers[part as usize]), steps));
                let course =
                    summed(course).into_iter().map(|((column, part), steps)| (column, part as u32, steps));
                (row.course, row.totals) = (course.collect(), totals);
            }
            (overview.nodes, overview.states, overview.parts) = (nodes, states, parts);
            return;
        }
        thinnest *= 1.5;
    }
}
