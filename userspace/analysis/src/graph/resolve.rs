//! Turns the growing graph into a [`State`], by looking up its names. Symbols and ranks arrive late, so
//! the graph itself holds only ids.

use rustc_hash::FxHashMap;
use weft_proto::{Definitions, FrameId, Nanos};

use super::flow::{self, Key, Owner};
use super::state::{Command, Edge, Flow, MAX_PATH, Node, NodeKind, Place, Sampled, State, Wait};
use super::tracker::Tracker;

/// How many of an edge's sampled functions are kept.
const FUNCTIONS_PER_EDGE: usize = 3;

/// Gives equal places one index.
#[derive(Default)]
pub(super) struct Places {
    pub list: Vec<Place>,
    index: FxHashMap<Place, u32>,
}

impl Places {
    pub fn intern(&mut self, place: Place) -> u32 {
        *self.index.entry(place).or_insert_with_key(|place| {
            self.list.push(place.clone());
            self.list.len() as u32 - 1
        })
    }
}

struct Resolver<'a> {
    definitions: &'a Definitions,
    places: Places,
    frames: FxHashMap<FrameId, Vec<u32>>,
}

impl Tracker {
    /// `cut` says that the events began after the recording did.
    pub(super) fn state(&self, definitions: &Definitions, duration_ns: Nanos, cut: bool) -> State {
        let mut resolver = Resolver { definitions, places: Places::default(), frames: FxHashMap::default() };
        let flows = self.flows.iter().map(|flow| resolver.flow(flow, cut)).collect();
        let mut messages: Vec<_> = self.messages.values().copied().collect();
        messages.sort_by_key(|row| (row.from_flow, row.from, row.to_flow, row.to));
        State {
            duration_ns,
            places: resolver.places.list,
            flows,
            messages,
            lost_events: self.lost_events,
            thinned: !definitions.thinnings.is_empty(),
            coarsened: self.flows.iter().any(|flow| flow.coarsened),
        }
    }
}

impl Resolver<'_> {
    fn flow(&mut self, flow: &flow::Flow, cut: bool) -> Flow {
        let Owner { pid, rank, command, main_thread, scheduled, joined_late, killed } =
            flow.owner.clone().unwrap_or_else(|| Owner::of(flow.thread, self.definitions));
        let mut nodes: Vec<_> = flow.nodes.iter().map(|node| self.node(node)).collect();
        let starts = flow.edges.iter().filter(|edge| edge.from == flow::Flow::START);
        starts.for_each(|edge| (0..edge.time.count).for_each(|_| nodes[0].time.add(0)));
        // Where a recording happened to begin, or a signal to arrive, says nothing about the program's loops.
        for node in &mut nodes {
            match node.kind() {
                NodeKind::Start if cut || joined_late => node.set_kind(NodeKind::Gap),
                NodeKind::End if killed => node.set_kind(NodeKind::Gap),
                _ => {}
            }
        }
        Flow {
            pid,
            rank,
            command,
            main_thread,
            nodes,
            edges: flow.edges.iter().map(|edge| self.edge(edge, scheduled)).collect(),
        }
    }

    fn node(&mut self, node: &flow::Node) -> Node {
        let function = &self.definitions.functions[node.key.function];
        let command = |(kind, name, totals): &(weft_proto::CommandKind, _, Command)| Command {
            kind: kind.name().into(),
            name: self.definitions.names[*name].text.clone(),
            ..totals.clone()
        };
        let wait = |wait: &flow::Wait| Wait {
            kind: wait.kind.into(),
            count: wait.count,
            cost_ns: wait.cost_ns,
            paths: wait.paths.iter().map(|(_, path)| path.clone()).collect(),
        };
        Node {
            kind: node.key.kind.into(),
            api: function.api,
            name: if node.body.is_some() {
                self.definitions.frame_name(node.body)
            } else {
                function.name.clone()
            },
            time: node.time.clone(),
            own_ns: node.own_ns,
            sent_bytes: node.sent_bytes,
            team: node.team.clone(),
            commands: node.commands.iter().map(command).collect(),
            waits: node.waits.iter().map(wait).collect(),
            path: self.path(node.key),
        }
    }

    fn path(&mut self, key: Key) -> Vec<u32> {
        let mut frames: Vec<_> = self.definitions.frames_of(key.stack).collect();
        if frames.is_empty() {
            frames.push(key.site);
        }
        let mut path = Vec::new();
        for frame in frames.into_iter().rev().filter(|frame| frame.is_some()) {
            path.extend_from_slice(self.frame(frame));
        }
        if path.len() > MAX_PATH {
            path.drain(MAX_PATH / 2..path.len() - MAX_PATH / 2);
        }
        path
    }

    /// The places at `id`, outermost first: an inlined function counts as a call.
    fn frame(&mut self, id: FrameId) -> &[u32] {
        self.frames.entry(id).or_insert_with(|| {
            let frame = &self.definitions.frames[id];
            let place = |function: &str, file: &str, line| Place {
                function: if function.is_empty() { self.definitions.frame_name(id) } else { function.into() },
                file: file.into(),
                line,
                address: if line == 0 { frame.address } else { 0 },
            };
            let mut places: Vec<_> =
                frame.locations.iter().rev().map(|at| place(&at.function, &at.file, at.line)).collect();
            if places.is_empty() {
                places.push(place("", "", 0));
            }
            places.into_iter().map(|place| self.places.intern(place)).collect()
        })
    }

    fn edge(&self, edge: &flow::Edge, scheduled: bool) -> Edge {
        let mut functions = Vec::new();
        for &frame in &edge.frames.items {
            let frame = &self.definitions.frames[frame];
            let function = match frame.locations.last() {
                Some(location) if !location.function.is_empty() => &location.function,
                _ => self.definitions.modules[frame.module_id()].file_name(),
            };
            if !function.is_empty() {
                count_samples(&mut functions, function, edge.frames.stride);
            }
        }
        keep_hottest(&mut functions);
        Edge {
            from: edge.from,
            to: edge.to,
            time: edge.time.clone(),
            split: scheduled.then_some(edge.split),
            polls: edge.polls,
            poll_ns: edge.poll_ns,
            samples: edge.samples,
            functions,
        }
    }
}

pub(super) fn count_samples(functions: &mut Vec<Sampled>, function: &str, samples: u64) {
    match functions.iter_mut().find(|row| row.function == function) {
        Some(row) => row.samples = row.samples.saturating_add(samples),
        None => functions.push(Sampled { function: function.into(), samples }),
    }
}

pub(super) fn keep_hottest(functions: &mut Vec<Sampled>) {
    functions.sort_by_key(|row| std::cmp::Reverse(row.samples));
    functions.truncate(FUNCTIONS_PER_EDGE);
}
