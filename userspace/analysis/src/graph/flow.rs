//! One thread's graph while it grows.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use weft_proto::{
    CommandKind, Definitions, FrameId, FunctionId, NameId, Nanos, StackId, ThreadId, WorldRank,
};

use super::profile::{Profile, Thinned};
use super::state::{Command, MAX_NODES, NodeKind, Path, Split, Team};

/// Past this many nodes, new calls are told apart by their site alone, and past twice as many by function.
const PATH_NODES: usize = MAX_NODES / 4;
/// Past this many edges, a thread is only followed along those that it already has.
const MAX_EDGES: usize = 4 * MAX_NODES;
/// How many visits are remembered, for waits that are found some time after their cause.
const RECENT_VISITS: usize = 256;

/// What tells nodes apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub kind: NodeKind,
    pub function: FunctionId,
    pub site: FrameId,
    pub stack: StackId,
}

impl Key {
    /// A node that is no call.
    pub fn marker(kind: NodeKind) -> Self {
        Self { kind, function: FunctionId::NONE, site: FrameId::NONE, stack: StackId::NONE }
    }
}

pub(super) struct Node {
    pub key: Key,
    /// A region's outlined function.
    pub body: FrameId,
    pub time: Profile,
    pub own_ns: u64,
    /// When its first call began and its last ended.
    pub span: Option<(Nanos, Nanos)>,
    pub sent_bytes: u64,
    pub team: Option<Team>,
    pub commands: Vec<(CommandKind, NameId, Command)>,
    pub waits: Vec<Wait>,
}

pub(super) struct Wait {
    pub kind: &'static str,
    pub count: u64,
    pub cost_ns: u64,
    /// Each with its claim to a place in the list.
    pub paths: Vec<(u64, Path)>,
}

#[derive(Default)]
pub(super) struct Edge {
    pub from: u32,
    pub to: u32,
    pub time: Profile,
    pub split: Split,
    pub polls: u64,
    pub poll_ns: u64,
    pub samples: u64,
    pub frames: Thinned<FrameId>,
}

/// An arrival at a node.
#[derive(Clone, Copy)]
pub(super) struct Visit {
    pub time: Nanos,
    pub edge: u32,
    /// The ranks that the call exchanged something with, as bits by rank modulo 64.
    pub peers: u64,
}

pub(super) fn peer_bit(rank: WorldRank) -> u64 {
    rank.known().map_or(0, |rank| 1 << (rank % 64))
}

/// What the graph says of the thread that a flow belongs to.
#[derive(Clone)]
pub(super) struct Owner {
    pub pid: u32,
    pub rank: Option<u32>,
    pub command: String,
    pub main_thread: bool,
    /// Its host recorded the scheduler.
    pub scheduled: bool,
    pub joined_late: bool,
    pub killed: bool,
}

impl Owner {
    pub fn of(thread: ThreadId, definitions: &Definitions) -> Self {
        let process = &definitions.processes[definitions.process_of(thread)];
        Self {
            pid: process.pid,
            rank: process.rank,
            command: process.name.clone(),
            main_thread: definitions.threads[thread].tid == process.pid,
            scheduled: definitions.hosts[process.host_id()].switches,
            joined_late: process.joined_late,
            killed: !process.exited && process.exit_status.is_some_and(|status| status > 128),
        }
    }
}

pub(super) struct Flow {
    /// The first thread to follow it, or that thread's aggregate.
    pub thread: ThreadId,
    /// Kept here once that thread's process has been folded.
    pub owner: Option<Owner>,
    pub nodes: Vec<Node>,
    pub edges: Vec<Edge>,
    pub recent: VecDeque<Visit>,
    pub coarsened: bool,
    node_index: FxHashMap<Key, u32>,
    site_index: FxHashMap<Key, u32>,
    edge_index: FxHashMap<(u32, Key), u32>,
}

impl Flow {
    pub const START: u32 = 0;
    pub const GAP: u32 = 1;

    pub fn new(thread: ThreadId) -> Self {
        let mut flow = Self {
            thread,
            owner: None,
            nodes: Vec::new(),
            edges: Vec::new(),
            recent: VecDeque::new(),
            coarsened: false,
            node_index: FxHashMap::default(),
            site_index: FxHashMap::default(),
            edge_index: FxHashMap::default(),
        };
        flow.node(Key::marker(NodeKind::Start));
        flow.node(Key::marker(NodeKind::Gap));
        flow
    }

    /// The node that a call with `key` was counted on, or else the first with its function and site.
    pub fn find(&self, key: Key) -> Option<u32> {
        let [exact, by_site, by_function] = Self::spellings(key);
        let found = self.node_index.get(&exact).or_else(|| self.site_index.get(&by_site));
        found.or_else(|| self.node_index.get(&by_function)).copied()
    }

    fn spellings(key: Key) -> [Key; 3] {
        let by_site = Key { stack: StackId::NONE, ..key };
        [key, by_site, Key { site: FrameId::NONE, ..by_site }]
    }

    pub fn node(&mut self, key: Key) -> u32 {
        if let Some(&node) = self.node_index.get(&key) {
            return node;
        }
        let level = self.nodes.len() / PATH_NODES;
        self.coarsened |= level > 0;
        let key = Self::spellings(key)[level.min(2)];
        if let Some(&node) = self.node_index.get(&key) {
            return node;
        }
        if self.nodes.len() == MAX_NODES {
            return Self::GAP;
        }
        self.node_index.insert(key, self.nodes.len() as u32);
        self.site_index.entry(Self::spellings(key)[1]).or_insert(self.nodes.len() as u32);
        self.nodes.push(Node {
            key,
            body: FrameId::NONE,
            time: Profile::default(),
            own_ns: 0,
            span: None,
            sent_bytes: 0,
            team: None,
            commands: Vec::new(),
            waits: Vec::new(),
        });
        self.nodes.len() as u32 - 1
    }

    /// Goes from the node `from` to that of `key` at `time`, and gives the edge between them.
    #[inline]
    pub fn step(&mut self, from: u32, key: Key, time: Nanos) -> &mut Edge {
        let edge = match self.edge_index.get(&(from, key)) {
            Some(&edge) => edge,
            None => self.new_edge(from, key),
        };
        if self.recent.len() == RECENT_VISITS {
            self.recent.pop_front();
        }
        self.recent.push_back(Visit { time, edge, peers: 0 });
        &mut self.edges[edge as usize]
    }

    #[cold]
    fn new_edge(&mut self, mut from: u32, key: Key) -> u32 {
        let to = self.node(key);
        let key = self.nodes[to as usize].key;
        if self.edges.len() >= MAX_EDGES && !self.edge_index.contains_key(&(from, key)) {
            (from, self.coarsened) = (Self::GAP, true);
        }
        *self.edge_index.entry((from, key)).or_insert_with(|| {
            self.edges.push(Edge { from, to, ..Default::default() });
            self.edges.len() as u32 - 1
        })
    }
}
