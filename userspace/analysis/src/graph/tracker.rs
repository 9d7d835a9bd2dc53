//! Follows each thread through its graph, one event at a time.

use rustc_hash::FxHashMap;
use weft_proto::{
    Api, CommandId, CommandKind, Definitions, Event, Folding, FrameId, FunctionId, Kind, Lane, Level, NameId,
    Nanos, Nested, OpenCalls, ProcessId, Role, State, TeamId, ThreadId, Timing,
};

use super::clock::Clock;
use super::flow::{Flow, Key, Owner, peer_bit};
use super::profile::{Thinned, grow};
use super::state::{Command, Messages, NodeKind, Split};

/// Past this many flows, a new process continues the flow of one that began alike and has ended.
const FLOWS_KEPT_APART: usize = 1024;
const MAX_OPEN_CALLS: usize = 256;
/// The most commands or regions in flight. More than this means that their ends are not being recorded.
const MAX_IN_FLIGHT: usize = 1 << 16;
const MAX_COMMANDS_PER_NODE: usize = 64;

/// A moment in a thread's life.
#[derive(Clone, Copy)]
struct Mark {
    time: Nanos,
    split: Split,
}

struct OpenCall {
    key: Key,
    entered: Mark,
    /// `None` for a call that is no node, or a poll that has found nothing yet.
    node: Option<u32>,
    is_poll: bool,
    /// The thread's count of visits, this call's included.
    visits: u64,
    team: TeamId,
}

impl Nested for OpenCall {
    fn level(&self) -> Option<Level> {
        Some(Level::Call(self.key.function))
    }
}

/// Where a thread is.
struct Walker {
    clock: Clock,
    at: u32,
    since: Mark,
    visits: u64,
    open: OpenCalls<OpenCall>,
    /// Its shares of regions: when each began, and the flow and node of its fork.
    shares: Vec<(Nanos, Option<(u32, u32)>)>,
    polls: u64,
    poll_ns: u64,
    samples: u64,
    frames: Thinned<FrameId>,
}

impl Walker {
    fn new(state: State, time: Nanos) -> Self {
        Self {
            clock: Clock::new(state, time),
            at: Flow::START,
            since: Mark { time, split: Split::default() },
            visits: 0,
            open: OpenCalls::default(),
            shares: Vec::new(),
            polls: 0,
            poll_ns: 0,
            samples: 0,
            frames: Thinned::default(),
        }
    }

    fn mark(&self, time: Nanos) -> Mark {
        Mark { time, split: self.clock.read(time) }
    }

    fn begin_edge(&mut self, since: Mark) {
        (self.since, self.polls, self.poll_ns, self.samples) = (since, 0, 0, 0);
        self.frames.clear();
    }

    /// Ends the present edge at the node of `key`.
    #[inline]
    fn visit(&mut self, flow: &mut Flow, key: Key, now: Mark) -> u32 {
        let edge = flow.step(self.at, key, now.time);
        edge.time.add(now.time.saturating_sub(self.since.time));
        edge.split.add(now.split.since(self.since.split));
        grow(&mut edge.polls, self.polls);
        grow(&mut edge.poll_ns, self.poll_ns);
        edge.samples += self.samples;
        self.frames.items.iter().for_each(|&frame| edge.frames.add(frame, self.frames.stride));
        (self.at, self.visits) = (edge.to, self.visits + 1);
        self.begin_edge(now);
        self.at
    }

    /// Whether it is running a share of a region that another thread forked.
    fn is_worker(&self) -> bool {
        !self.shares.is_empty() && !self.open.iter().any(|call| call.key.kind == NodeKind::Region)
    }
}

/// The graphs of all threads.
#[derive(Default)]
pub(super) struct Tracker {
    pub flows: Vec<Flow>,
    pub messages: FxHashMap<[u32; 4], Messages>,
    pub lost_events: u64,
    pub flows_of_process: FxHashMap<ProcessId, Vec<u32>>,
    walkers: Vec<Option<Box<Walker>>>,
    flow_of: Vec<Option<u32>>,
    /// The flows of threads that have ended, by their first call.
    vacant: FxHashMap<Key, Vec<(ProcessId, u32)>>,
    /// The flow, the node and the threads so far of each running region.
    teams: FxHashMap<(ProcessId, TeamId), (u32, u32, u32)>,
    /// The flow, the node and the row of each command that has yet to run.
    commands: FxHashMap<(ProcessId, CommandId), (u32, u32, usize)>,
}

impl Tracker {
    pub fn flow_of(&self, thread: ThreadId) -> Option<u32> {
        self.flow_of.get(thread.index()).copied().flatten()
    }

    #[inline]
    pub fn push(&mut self, event: &Event, definitions: &Definitions) {
        let (time, thread) = (event.time, event.thread);
        match event.kind {
            Kind::Switch { prev, state, next, .. } => {
                self.set_state(prev, state, time);
                self.set_state(next, State::Running, time);
            }
            Kind::Wake { thread, .. } => {
                if let Some(Some(walker)) = self.walkers.get_mut(thread.index())
                    && walker.clock.state != State::Running
                {
                    walker.clock.set(State::Runnable, time);
                }
            }
            Kind::Executed { queue, command, timing, start, end, .. } => {
                let process = definitions.queues[queue].process_id();
                if let Some((flow, node, row)) = self.commands.remove(&(process, command))
                    && timing != Timing::Bound
                {
                    let command = &mut self.flows[flow as usize].nodes[node as usize].commands[row].2;
                    command.device.add(end.0.saturating_sub(start.0));
                }
            }
            Kind::Lost { count, span_ns } => self.lose(event, count, span_ns, definitions),
            _ if thread.is_some() => {
                if thread.index() >= self.walkers.len() {
                    self.walkers.resize_with(thread.index() + 1, || None);
                    self.flow_of.resize(thread.index() + 1, None);
                }
                let walker = self.walkers[thread.index()].take();
                let mut walker = walker.unwrap_or_else(|| Box::new(Walker::new(State::Unknown, time)));
                self.advance(&mut walker, event, definitions);
                if !matches!(event.kind, Kind::ThreadEnd {}) {
                    self.walkers[thread.index()] = Some(walker);
                }
            }
            _ => {}
        }
    }

    /// Forgets the folded threads and processes, which `definitions` must still hold. Their flows stay.
    pub fn fold(&mut self, folding: &Folding, definitions: &Definitions) {
        let is_kept = |process: &ProcessId| !folding.processes.contains_key(process);
        for flow in self.flows.iter_mut().filter(|flow| flow.owner.is_none()) {
            if !is_kept(&definitions.process_of(flow.thread)) {
                flow.owner = Some(Owner::of(flow.thread, definitions));
            }
            flow.thread = folding.thread(flow.thread);
        }
        for id in folding.threads.keys() {
            if let Some((walker, flow)) =
                self.walkers.get_mut(id.index()).zip(self.flow_of.get_mut(id.index()))
            {
                (*walker, *flow) = (None, None);
            }
        }
        self.vacant.values_mut().flatten().for_each(|(process, _)| *process = folding.process(*process));
        self.flows_of_process.retain(|process, _| is_kept(process));
        self.teams.retain(|(process, _), _| is_kept(process));
        self.commands.retain(|(process, _), _| is_kept(process));
    }

    fn set_state(&mut self, thread: ThreadId, state: State, time: Nanos) {
        if let Some(Some(walker)) = self.walkers.get_mut(thread.index()) {
            walker.clock.set(state, time);
        }
    }

    #[inline]
    fn advance(&mut self, walker: &mut Walker, event: &Event, definitions: &Definitions) {
        let (time, thread) = (event.time, event.thread);
        let process = || definitions.process_of(thread);
        match event.kind {
            Kind::Enter { function, site, stack, .. } if walker.open.len() < MAX_OPEN_CALLS => {
                let called = &definitions.functions[function];
                let kind = if called.role() == Role::Parallel { NodeKind::Region } else { NodeKind::Call };
                let (key, entered) = (Key { kind, function, site, stack }, walker.mark(time));
                let is_node = match (called.api(), called.role()) {
                    (Api::User | Api::Range, _) | (_, Role::Parallel) => true,
                    (Api::Openmp, role) => role == Role::TeamBarrier && !walker.is_worker(),
                    (_, role) => !matches!(role, Role::Other | Role::Poll),
                };
                let node = is_node.then(|| walker.visit(self.flow(thread, process(), key), key, entered));
                let (is_poll, visits) = (called.role() == Role::Poll, walker.visits);
                walker.open.push(OpenCall { key, entered, node, is_poll, visits, team: TeamId::NONE });
            }
            Kind::Exit { function, .. } => self.exit(walker, thread, process(), function, time),
            Kind::Polls { count, busy_ns, .. } if !definitions.is_counted(&event.kind) => {
                grow(&mut walker.polls, count);
                grow(&mut walker.poll_ns, busy_ns);
            }
            Kind::Sample { stack, .. } => {
                walker.samples += 1;
                walker.frames.add(definitions.stacks[stack].frame_id(), 1);
            }
            Kind::Send { peer, bytes, .. } => {
                self.exchange(walker, thread, process(), peer_bit(peer), bytes.known())
            }
            Kind::Received { peer, .. } => self.exchange(walker, thread, process(), peer_bit(peer), None),
            Kind::Completed { .. } | Kind::Probed { .. } => self.exchange(walker, thread, process(), 0, None),
            Kind::Collective { sent, .. } => self.exchange(walker, thread, process(), u64::MAX, sent.known()),
            Kind::Moved { bytes } => self.exchange(walker, thread, process(), 0, bytes.known()),
            Kind::Fork { team, body, .. } => {
                if let Some((flow, node)) = self.open_node(walker, thread)
                    && let Some(call) = walker.open.last_mut()
                {
                    call.team = team;
                    self.flows[flow as usize].nodes[node as usize].body = body;
                    insert_bounded(&mut self.teams, (process(), team), (flow, node, 0));
                }
            }
            Kind::WorkBegin { team, .. } if walker.shares.len() < MAX_OPEN_CALLS => {
                let fork = self.teams.get_mut(&(process(), team)).map(|(flow, node, threads)| {
                    *threads += 1;
                    let team = self.flows[*flow as usize].nodes[*node as usize].team.get_or_insert_default();
                    team.threads = team.threads.max(*threads);
                    (*flow, *node)
                });
                walker.shares.push((time, fork));
            }
            Kind::WorkEnd { .. } => {
                if let Some((began, Some((flow, node)))) = walker.shares.pop() {
                    let team = self.flows[flow as usize].nodes[node as usize].team.get_or_insert_default();
                    team.work.add(time.saturating_sub(began));
                }
            }
            Kind::Enqueue { command, kind, name, bytes, .. } => {
                if let Some((flow, node)) = self.open_node(walker, thread) {
                    let row = self.enqueue(flow, node, kind, name, bytes.known().unwrap_or(0));
                    insert_bounded(&mut self.commands, (process(), command), (flow, node, row));
                }
            }
            Kind::ThreadBegin { state, .. } => walker.clock.set(state, time),
            Kind::ThreadEnd {} => self.end(walker, thread, process(), time),
            _ => {}
        }
    }

    /// The flow of `thread`, whose first node is `first` if it has none yet. A program that keeps starting
    /// threads for one job gets one flow for them all.
    #[inline]
    fn flow(&mut self, thread: ThreadId, process: ProcessId, first: Key) -> &mut Flow {
        let flow = *self.flow_of[thread.index()].get_or_insert_with(|| {
            let crowded = self.flows.len() >= FLOWS_KEPT_APART;
            let vacant = self.vacant.get_mut(&first).and_then(|flows| {
                let at = flows.iter().position(|(owner, _)| *owner == process || crowded)?;
                Some(flows.swap_remove(at).1)
            });
            vacant.unwrap_or_else(|| {
                self.flows_of_process.entry(process).or_default().push(self.flows.len() as u32);
                self.flows.push(Flow::new(thread));
                self.flows.len() as u32 - 1
            })
        });
        &mut self.flows[flow as usize]
    }

    fn open_node(&self, walker: &Walker, thread: ThreadId) -> Option<(u32, u32)> {
        Some((self.flow_of(thread)?, walker.open.last()?.node?))
    }

    /// Notes that the open call communicated, which is what makes a poll a node.
    fn exchange(
        &mut self,
        walker: &mut Walker,
        thread: ThreadId,
        process: ProcessId,
        peers: u64,
        sent: Option<u64>,
    ) {
        let Some(mut call) = walker.open.pop_inside(0) else { return };
        if call.is_poll && call.node.is_none() {
            call.node = Some(walker.visit(self.flow(thread, process, call.key), call.key, call.entered));
            call.visits = walker.visits;
        }
        if let Some(node) = call.node {
            let flow = self.flow(thread, process, call.key);
            grow(&mut flow.nodes[node as usize].sent_bytes, sent.unwrap_or(0));
            flow.recent.back_mut().into_iter().for_each(|visit| visit.peers |= peers);
        }
        walker.open.push(call);
    }

    #[inline]
    fn exit(
        &mut self,
        walker: &mut Walker,
        thread: ThreadId,
        process: ProcessId,
        function: FunctionId,
        time: Nanos,
    ) {
        let Some(call) = walker.open.close(Level::Call(function)) else { return };
        let lasted = time.saturating_sub(call.entered.time);
        if call.team.is_some() {
            self.teams.remove(&(process, call.team));
        }
        let Some(node) = call.node else {
            if call.is_poll {
                grow(&mut walker.polls, 1);
                grow(&mut walker.poll_ns, lasted);
            }
            return;
        };
        let (flow, now) = (self.flow(thread, process, call.key), walker.mark(time));
        flow.nodes[node as usize].time.add(lasted);
        flow.nodes[node as usize].span.get_or_insert((call.entered.time, time)).1 = time;
        if call.visits == walker.visits {
            grow(&mut flow.nodes[node as usize].own_ns, lasted);
            walker.begin_edge(now);
        } else {
            let end = walker.visit(flow, Key { kind: NodeKind::Return, ..call.key }, now);
            flow.nodes[end as usize].time.add(0);
        }
    }

    fn enqueue(&mut self, flow: u32, node: u32, kind: CommandKind, mut name: NameId, bytes: u64) -> usize {
        let rows = &mut self.flows[flow as usize].nodes[node as usize].commands;
        if rows.len() >= MAX_COMMANDS_PER_NODE && !rows.iter().any(|row| (row.0, row.1) == (kind, name)) {
            name = NameId::NONE;
        }
        let row = rows.iter().position(|row| (row.0, row.1) == (kind, name)).unwrap_or_else(|| {
            rows.push((kind, name, Command::default()));
            rows.len() - 1
        });
        rows[row].2.count += 1;
        grow(&mut rows[row].2.bytes, bytes);
        row
    }

    fn end(&mut self, walker: &mut Walker, thread: ThreadId, process: ProcessId, time: Nanos) {
        let Some(index) = self.flow_of(thread) else { return };
        let flow = &mut self.flows[index as usize];
        let end = walker.visit(flow, Key::marker(NodeKind::End), walker.mark(time));
        flow.nodes[end as usize].time.add(0);
        let first = flow.nodes[flow.edges[0].to as usize].key;
        self.vacant.entry(first).or_default().push((process, index));
    }

    /// Sends the threads whose calls may be missing through the gap, so that no false edge spans it.
    #[cold]
    fn lose(&mut self, event: &Event, count: u64, span_ns: Nanos, definitions: &Definitions) {
        grow(&mut self.lost_events, count);
        for (index, walker) in self.walkers.iter_mut().enumerate() {
            let (thread, Some(walker)) = (ThreadId(index as u32), walker) else { continue };
            let process = &definitions.processes[definitions.process_of(thread)];
            let in_kernel = !event.thread.is_some() && process.host_id() == event.host;
            if in_kernel {
                walker.clock.set(State::Unknown, event.time);
            }
            if thread != event.thread && !(in_kernel && process.lane() == Lane::Uprobe) {
                continue;
            }
            if let Some(flow) = self.flow_of[index].map(|flow| &mut self.flows[flow as usize]) {
                let began = walker.mark(event.time.saturating_sub(span_ns).max(walker.since.time));
                if walker.at != Flow::GAP {
                    walker.visit(flow, Key::marker(NodeKind::Gap), began);
                }
                flow.nodes[Flow::GAP as usize].time.add(event.time.saturating_sub(began.time));
            }
            walker.at = Flow::GAP;
            walker.begin_edge(walker.mark(event.time));
            walker.open.truncate(0);
            walker.shares.clear();
        }
    }
}

fn insert_bounded<K: std::hash::Hash + Eq, V>(map: &mut FxHashMap<K, V>, key: K, value: V) {
    if map.len() >= MAX_IN_FLIGHT {
        map.clear();
    }
    map.insert(key, value);
}
