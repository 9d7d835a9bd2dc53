//! Makes the report's trees of call paths.

use std::collections::BTreeMap;

use weft_proto::{Nanos, schema};

use super::paths::Paths;
use super::tallies::add;
use crate::summary::CallNode;

/// A call path with less than one part in this many is too thin to draw.
const THINNEST_PATH: u64 = 5000;

/// The tree in which each node of `paths` among `leaves` has that time of its own.
pub(crate) fn call_tree(leaves: &BTreeMap<usize, Nanos>, paths: &Paths) -> Vec<CallNode> {
    let (mut totals, mut whole) = (vec![0; paths.nodes.len()], 0);
    for (&leaf, &ns) in leaves {
        paths.ancestry(leaf).for_each(|node| add(&mut totals[node], ns));
        add(&mut whole, ns);
    }
    let (mut tree, mut places) = (Vec::new(), vec![None; paths.nodes.len()]);
    for (index, node) in
        paths.nodes.iter().enumerate().filter(|(index, _)| totals[*index] > whole / THINNEST_PATH)
    {
        places[index] = Some(tree.len() as u32);
        let function = &paths.functions[node.function];
        tree.push(CallNode {
            parent: node.parent.and_then(|parent| places[parent]),
            function: function.name.clone(),
            total_ns: totals[index],
            in_kernel: paths.definitions.modules[function.module].path == schema::Module::KERNEL,
        });
    }
    tree
}
