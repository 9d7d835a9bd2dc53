//! Merges the threads that behave alike, across files, and arranges each group by its loops.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use weft_proto::Api;

use super::loops::{Item, Shape};
use super::profile::{grow, total};
use super::resolve::{Places, count_samples, keep_hottest};
use super::state::{self, Flow, NodeKind, Place, State};
use super::view::{CausalPath, Computation, Edge, EdgeKind, Graph, Group, Loop, Node, Wait};

/// How many causal paths a kind of wait shows.
const PATHS_SHOWN: usize = 4;

/// What makes two nodes of different threads the same.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Identity<'a> {
    kind: NodeKind,
    api: Api,
    name: &'a str,
    path: Vec<u32>,
}

/// A flow, with its place in the merged graph.
struct Member<'a> {
    file: usize,
    index: u32,
    flow: &'a Flow,
    /// The identity of each node that was visited, and later its id.
    nodes: Vec<Option<usize>>,
    edges: Vec<usize>,
}

/// The graph of the flows in `states` that `selected` accepts.
pub(super) fn merge(states: &[State], selected: impl Fn(Option<u32>) -> bool) -> Graph {
    merge_with(states, selected, |_, _| {})
}

/// The same. `placed` learns the index of each flow, and the id that each of its nodes has got.
pub(super) fn merge_with(
    states: &[State],
    selected: impl Fn(Option<u32>) -> bool,
    mut placed: impl FnMut(u32, &[Option<usize>]),
) -> Graph {
    let mut places = Places::default();
    let (mut identities, mut known) = (Vec::new(), FxHashMap::default());
    let mut groups: BTreeMap<_, Vec<Member>> = BTreeMap::new();
    for (file, state) in states.iter().enumerate() {
        let shared: Vec<_> = state.places.iter().map(|place| places.intern(place.clone())).collect();
        for (index, flow) in (0..).zip(&state.flows).filter(|(_, flow)| selected(flow.rank)) {
            let mut nodes = vec![None; flow.nodes.len()];
            for end in flow.edges.iter().flat_map(|edge| [edge.from as usize, edge.to as usize]) {
                nodes[end].get_or_insert_with(|| {
                    let node = &flow.nodes[end];
                    let path = node.path.iter().map(|&place| shared[place as usize]).collect();
                    let identity = Identity { kind: node.kind(), api: node.api(), name: &node.name, path };
                    *known.entry(identity).or_insert_with_key(|identity| {
                        identities.push(identity.clone());
                        identities.len() - 1
                    })
                });
            }
            let is_call = |&node: &usize| matches!(identities[node].kind, NodeKind::Call | NodeKind::Region);
            let mut calls: Vec<_> = nodes.iter().flatten().copied().filter(is_call).collect();
            calls.sort_unstable();
            calls.dedup();
            let member = Member { file, index, flow, nodes, edges: Vec::new() };
            groups.entry((flow.rank.is_none(), &flow.command, calls)).or_default().push(member);
        }
    }
    let order = |member: &Member| {
        (member.flow.rank.is_none(), !member.flow.main_thread, member.flow.rank, member.flow.pid)
    };
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.iter_mut().for_each(|members| members.sort_by_key(order));
    groups.sort_by_key(|members| order(&members[0]));

    let duration_ns = states.iter().map(|state| state.duration_ns).max().unwrap_or(0);
    let mut graph = Graph { schema: 1, duration_ns, notes: notes(states), ..Default::default() };
    for members in &mut groups {
        graph.add_group(members, &identities, &places.list);
    }
    let members: BTreeMap<_, _> = groups.iter().flatten().map(|m| ((m.file, m.index), m)).collect();
    members.values().for_each(|member| placed(member.index, &member.nodes));
    graph.add_waits(&members);
    graph.add_messages(states, &members);
    graph
}

fn notes(states: &[State]) -> Vec<String> {
    let lost = total(states.iter().map(|state| state.lost_events));
    let notes = [
        (lost > 0, format!("{lost} events were lost, so counts may be too low.")),
        (
            states.iter().any(|state| state.thinned),
            "Some calls were not recorded, so counts may be too low, and an edge may skip calls.".into(),
        ),
        (
            states.iter().any(|state| state.coarsened),
            "A thread has too many call paths, so some of its nodes merge several.".into(),
        ),
    ];
    notes.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text).collect()
}

impl Graph {
    fn add_group(&mut self, members: &mut [Member], identities: &[Identity], places: &[Place]) {
        let (group, first_node, first_edge) = (self.groups.len(), self.nodes.len(), self.edges.len());
        let (mut local, mut order) = (FxHashMap::default(), Vec::new());
        let mut counts: BTreeMap<_, u64> = BTreeMap::new();
        for member in members.iter_mut() {
            for node in member.nodes.iter_mut().flatten() {
                *node = *local.entry(*node).or_insert_with(|| {
                    order.push(&identities[*node]);
                    order.len() - 1
                });
            }
            for edge in &member.flow.edges {
                grow(counts.entry(member.ends(edge)).or_default(), edge.time.count);
            }
        }
        let shape = Shape {
            places,
            nodes: order.iter().map(|identity| (identity.kind, &identity.path[..])).collect(),
            edges: counts.into_iter().map(|((from, to), count)| (from, to, count)).collect(),
        };
        let mut ids = vec![0; order.len()];
        self.arrange(&shape.structure(), None, places, &mut |graph, node, in_loop| {
            ids[node] = graph.nodes.len();
            graph.nodes.push(empty_node(ids[node], group, in_loop, order[node], places));
        });

        let mut ends: Vec<_> = shape.edges.iter().map(|&(from, to, _)| (ids[from], ids[to])).collect();
        ends.sort_unstable();
        let mut computations = vec![Computation::default(); ends.len()];
        for member in members.iter_mut() {
            member.nodes.iter_mut().flatten().for_each(|node| *node = ids[*node]);
            for (id, node) in member.nodes.iter().zip(&member.flow.nodes) {
                id.iter().for_each(|&id| self.nodes[id].absorb(node));
            }
            for edge in &member.flow.edges {
                let index = ends.binary_search(&member.ends(edge)).unwrap_or_default();
                computations[index].absorb(edge);
                member.edges.push(first_edge + index);
            }
        }
        for ((from, to), mut computation) in ends.into_iter().zip(computations) {
            keep_hottest(&mut computation.functions);
            computation.in_loop = self.loops_around(self.nodes[from].in_loop).find(|&id| {
                let nodes = &self.loops[id].nodes;
                (nodes[0]..nodes[0] + nodes.len()).contains(&to)
            });
            self.edges.push(Edge { id: self.edges.len(), from, to, kind: EdgeKind::Compute(computation) });
        }

        let on_nodes = self.nodes[first_node..].iter().map(|node| (node.in_loop, node.own_ns));
        let on_edges = self.edges[first_edge..].iter().filter_map(Edge::computation);
        let times: Vec<_> = on_nodes.chain(on_edges.map(|edge| (edge.in_loop, edge.time.total_ns))).collect();
        for &(in_loop, ns) in &times {
            let around: Vec<_> = self.loops_around(in_loop).collect();
            around.into_iter().for_each(|id| grow(&mut self.loops[id].total_ns, ns));
        }
        let distinct = |of: fn(&Flow) -> Option<u32>| {
            let mut values: Vec<_> = members.iter().filter_map(|member| of(member.flow)).collect();
            values.sort_unstable();
            values.dedup();
            values
        };
        self.groups.push(Group {
            id: group,
            command: members[0].flow.command.clone(),
            ranks: distinct(|flow| flow.rank),
            pids: distinct(|flow| Some(flow.pid)),
            members: members.len() as u64,
            main_thread: members[0].flow.main_thread,
            total_ns: total(times.iter().map(|(_, ns)| *ns)),
        });
    }

    /// Numbers the loops of `items`, and has `add` make each node.
    fn arrange(
        &mut self,
        items: &[Item],
        parent: Option<usize>,
        places: &[Place],
        add: &mut impl FnMut(&mut Self, usize, Option<usize>),
    ) {
        for item in items {
            match *item {
                Item::Node(node) => add(self, node, parent),
                Item::Loop { iterations, entries, place, ref body } => {
                    let (id, first) = (self.loops.len(), self.nodes.len());
                    self.loops.push(Loop {
                        id,
                        group: self.groups.len(),
                        parent,
                        depth: parent.map_or(0, |parent| self.loops[parent].depth + 1),
                        site: place.map(|place| places[place as usize].clone()),
                        count: iterations,
                        entries,
                        iterations: iterations as f64 / entries.max(1) as f64,
                        total_ns: 0,
                        nodes: Vec::new(),
                    });
                    self.arrange(body, Some(id), places, add);
                    self.loops[id].nodes = (first..self.nodes.len()).collect();
                }
            }
        }
    }

    fn loops_around(&self, innermost: Option<usize>) -> impl Iterator<Item = usize> {
        std::iter::successors(innermost, |&id| self.loops[id].parent)
    }

    fn add_waits(&mut self, members: &BTreeMap<(usize, u32), &Member>) {
        for member in members.values() {
            let visited = member.nodes.iter().zip(&member.flow.nodes);
            for (id, wait) in
                visited.flat_map(|(id, node)| id.iter().flat_map(|id| node.waits.iter().map(|w| (*id, w))))
            {
                let make = || Wait { kind: wait.kind.clone(), count: 0, cost_ns: 0, paths: Vec::new() };
                let merged = find_or_add(&mut self.nodes[id].waits, |row| row.kind == wait.kind, make);
                grow(&mut merged.count, wait.count);
                grow(&mut merged.cost_ns, wait.cost_ns);
                for path in &wait.paths {
                    let Some(late) = members.get(&(member.file, path.flow)) else { continue };
                    let edges: Vec<_> = path.edges.iter().map(|&edge| late.edges[edge as usize]).collect();
                    let make =
                        || CausalPath { ranks: Vec::new(), edges: edges.clone(), count: 0, cost_ns: 0 };
                    let merged = find_or_add(&mut merged.paths, |row| row.edges == edges, make);
                    merged.ranks.extend(late.flow.rank);
                    grow(&mut merged.count, path.count);
                    grow(&mut merged.cost_ns, path.cost_ns);
                }
            }
        }
        for node in &mut self.nodes {
            node.waits.sort_by_key(|wait| Reverse(wait.cost_ns));
            for wait in &mut node.waits {
                wait.paths.sort_by_key(|path| Reverse(path.cost_ns));
                wait.paths.truncate(PATHS_SHOWN);
                for path in &mut wait.paths {
                    path.ranks.sort_unstable();
                    path.ranks.dedup();
                }
            }
        }
    }

    fn add_messages(&mut self, states: &[State], members: &BTreeMap<(usize, u32), &Member>) {
        let mut merged: BTreeMap<_, (u64, u64)> = BTreeMap::new();
        for (file, state) in states.iter().enumerate() {
            let node = |flow, node: u32| members.get(&(file, flow))?.nodes[node as usize];
            for row in &state.messages {
                if let Some(ends) = node(row.from_flow, row.from).zip(node(row.to_flow, row.to)) {
                    let (count, bytes) = merged.entry(ends).or_default();
                    grow(count, row.count);
                    grow(bytes, row.bytes);
                }
            }
        }
        for ((from, to), (count, bytes)) in merged {
            self.edges.push(Edge {
                id: self.edges.len(),
                from,
                to,
                kind: EdgeKind::Message { count, bytes },
            });
        }
    }
}

impl Member<'_> {
    fn ends(&self, edge: &state::Edge) -> (usize, usize) {
        let node = |index: u32| self.nodes[index as usize].unwrap_or_default();
        (node(edge.from), node(edge.to))
    }
}

fn empty_node(
    id: usize,
    group: usize,
    in_loop: Option<usize>,
    identity: &Identity,
    places: &[Place],
) -> Node {
    let path: Vec<_> = identity.path.iter().map(|&place| places[place as usize].clone()).collect();
    let name = match identity.kind {
        NodeKind::Start => "start",
        NodeKind::End => "end",
        NodeKind::Gap => "not recorded",
        _ => identity.name,
    };
    Node {
        id,
        group,
        kind: identity.kind,
        api: (identity.api != Api::Unknown).then(|| identity.api.name()),
        name: name.into(),
        site: path.last().cloned(),
        path,
        in_loop,
        time: Default::default(),
        own_ns: 0,
        sent_bytes: 0,
        team: None,
        commands: Vec::new(),
        waits: Vec::new(),
    }
}

impl Node {
    fn absorb(&mut self, node: &state::Node) {
        self.time.merge(&node.time);
        grow(&mut self.own_ns, node.own_ns);
        grow(&mut self.sent_bytes, node.sent_bytes);
        if let Some(team) = &node.team {
            let merged = self.team.get_or_insert_default();
            merged.threads = merged.threads.max(team.threads);
            merged.work.merge(&team.work);
        }
        for command in &node.commands {
            let same = |row: &state::Command| row.kind == command.kind && row.name == command.name;
            let make = || state::Command {
                kind: command.kind.clone(),
                name: command.name.clone(),
                ..Default::default()
            };
            let merged = find_or_add(&mut self.commands, same, make);
            grow(&mut merged.count, command.count);
            grow(&mut merged.bytes, command.bytes);
            merged.device.merge(&command.device);
        }
    }
}

impl Computation {
    fn absorb(&mut self, edge: &state::Edge) {
        self.time.merge(&edge.time);
        edge.split.into_iter().for_each(|split| self.split.get_or_insert_default().add(split));
        grow(&mut self.polls, edge.polls);
        grow(&mut self.poll_ns, edge.poll_ns);
        grow(&mut self.samples, edge.samples);
        edge.functions.iter().for_each(|row| count_samples(&mut self.functions, &row.function, row.samples));
    }
}

pub(super) fn find_or_add<T>(
    rows: &mut Vec<T>,
    is_it: impl Fn(&T) -> bool,
    make: impl FnOnce() -> T,
) -> &mut T {
    let index = rows.iter().position(is_it).unwrap_or_else(|| {
        rows.push(make());
        rows.len() - 1
    });
    &mut rows[index]
}
