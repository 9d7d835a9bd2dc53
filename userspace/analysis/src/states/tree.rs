//! Places each state in one call tree, which holds sampled code and measured calls alike.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use weft_model::{Scope, WaitKind};
use weft_proto::*;

use super::States;
use super::intervals::Track;
use super::state::{Category, Reason, State};
use crate::diagnosis::activity::Activity;
use crate::diagnosis::paths::Paths;

/// The root that holds the time in which threads were ready to run and had no CPU, outside their waits.
pub const WAITING_FOR_A_CPU: &str = "[waiting for a CPU]";

/// A node, and how the time that is its own was spent.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Part {
    pub node: usize,
    pub category: Category,
    pub state: &'static str,
}

pub(super) struct Tree<'a> {
    paths: Paths<'a>,
    /// Each one's parent and function. A node follows its parent.
    pub nodes: Vec<(Option<usize>, String)>,
    pub parts: Vec<Part>,
    by_step: FxHashMap<(Option<usize>, String), usize>,
    by_part: FxHashMap<Part, usize>,
    /// By stack, and whether that is a call's.
    by_stack: FxHashMap<(StackId, bool), Option<usize>>,
}

impl<'a> Tree<'a> {
    pub fn new(paths: Paths<'a>) -> Self {
        let (nodes, parts, by_step, by_part, by_stack) = Default::default();
        Self { paths, nodes, parts, by_step, by_part, by_stack }
    }

    fn child(&mut self, parent: Option<usize>, function: &str) -> usize {
        *self.by_step.entry((parent, function.into())).or_insert_with(|| {
            self.nodes.push((parent, function.into()));
            self.nodes.len() - 1
        })
    }

    /// The node of `stack`, without the start-up code. That of a call also leaves out the library's own frames.
    fn path(&mut self, stack: StackId, is_call: bool) -> Option<usize> {
        if let Some(&node) = self.by_stack.get(&(stack, is_call)) {
            return node;
        }
        let innermost = stack.is_some().then(|| self.paths.joined(stack))?;
        let paths = &self.paths;
        let mut chain =
            Vec::from_iter(paths.ancestry(innermost).map(|it| &paths.functions[paths.nodes[it].function]));
        chain.truncate(chain.iter().rposition(|it| it.own).map_or(chain.len(), |outermost| outermost + 1));
        let in_runtime =
            chain.iter().take_while(|it| paths.definitions.modules[it.module].runtime() != Api::Unknown);
        let skipped = if is_call { in_runtime.count() } else { 0 };
        let names = Vec::from_iter(chain[skipped..].iter().rev().map(|it| it.name.clone()));
        let node = names.iter().fold(None, |parent, name| Some(self.child(parent, name)));
        *self.by_stack.entry((stack, is_call)).or_insert(node)
    }

    /// The node of `function`, called on `stack`.
    fn call(&mut self, stack: StackId, function: &str) -> usize {
        match self.path(stack, true) {
            // A system call's stack ends in its wrapper.
            Some(caller) if self.nodes[caller].1 == function => caller,
            caller => self.child(caller, function),
        }
    }

    /// The node of `state` in `process`, given the path of its call if it is in one.
    fn node(&mut self, process: ProcessId, state: State, call_path: StackId) -> usize {
        let subject = state.subject(self.paths.definitions);
        let (root, leaf) = match state {
            State::Waiting { stack, reason, .. } => {
                let call = self.call(stack, subject.unwrap_or("[waiting]"));
                // That time is not spent in the call, which starts the next region.
                let is_idle = reason == Reason::Wait(WaitKind::OmpIdle);
                return if is_idle { self.child(Some(call), "[idle OpenMP thread]") } else { call };
            }
            State::Calling { stack, .. } => return self.call(stack, subject.unwrap_or("[waiting]")),
            State::Command { .. } => ("[on the device]", subject.map(String::from)),
            State::Active { activity, stack } => match (activity, self.path(stack, false)) {
                (_, Some(sampled)) => return sampled,
                (Activity::Library(_) | Activity::Kernel(_) | Activity::Blocked(_), _) => {
                    return self.call(call_path, subject.unwrap_or("[asleep]"));
                }
                (Activity::Compute { .. }, _) => {
                    let program = &self.paths.definitions.processes[process].name;
                    return self.child(None, subject.unwrap_or(&format!("[{program}, without a stack]")));
                }
                (Activity::Preempted(_), _) => {
                    (WAITING_FOR_A_CPU, subject.map(|it| format!("[preempted by {it}]")))
                }
                (Activity::Interrupt(_), _) => {
                    (WAITING_FOR_A_CPU, subject.map(|it| format!("[interrupt {it}]")))
                }
                _ => ("[not recorded]", None),
            },
        };
        let root = self.child(None, root);
        leaf.map_or(root, |leaf| self.child(Some(root), &leaf))
    }

    fn part(&mut self, process: ProcessId, state: State, call_path: StackId) -> usize {
        let definitions = self.paths.definitions;
        let node = self.node(process, state, call_path);
        let part = Part { node, category: state.category(definitions), state: state.name(definitions) };
        *self.by_part.entry(part).or_insert_with(|| {
            self.parts.push(part);
            self.parts.len() - 1
        })
    }

    /// For each of a track's states, which have these `totals`, the parts that it is split among and their shares.
    pub fn split(
        &mut self,
        run: &States,
        track: Track,
        states: &[State],
        totals: &[Nanos],
    ) -> Vec<Vec<(usize, f64)>> {
        let mut placed = FxHashMap::<_, Nanos>::default();
        for (state, ns) in states.iter().zip(totals) {
            if let State::Waiting { function, stack, .. } | State::Calling { function, stack } = *state {
                *placed.entry((function, stack)).or_default() += ns;
            }
        }
        let process = match track {
            Track::Thread(thread) => self.paths.definitions.process_of(thread),
            Track::Device(process, _) => process,
        };
        let split = |&state: &State| {
            let mut weights = match (track, state) {
                (Track::Thread(thread), State::Active { activity, .. }) => {
                    run.call_paths(thread, activity, &placed)
                }
                _ => BTreeMap::new(),
            };
            weights.retain(|_, weight| *weight > 0);
            if weights.is_empty() {
                weights.insert(StackId::NONE, 1);
            }
            let whole = weights.values().map(|&weight| weight as f64).sum::<f64>();
            weights
                .into_iter()
                .map(|(stack, weight)| (self.part(process, state, stack), weight as f64 / whole))
                .collect()
        };
        states.iter().map(split).collect()
    }
}

impl States<'_> {
    /// The paths of the call that `activity` is in, each weighted by its time. The time that is `placed` has paths of its own.
    fn call_paths(
        &self,
        thread: ThreadId,
        activity: Activity,
        placed: &FxHashMap<(FunctionId, StackId), Nanos>,
    ) -> BTreeMap<StackId, u64> {
        let working = |function, stack, ns: Nanos| {
            (stack, ns.saturating_sub(placed.get(&(function, stack)).copied().unwrap_or(0)))
        };
        let sampled = |function| {
            let samples = self.profile.samples.get(&(thread, Scope::Call(function))).into_iter().flatten();
            BTreeMap::from_iter(samples.map(|(&stack, &(count, _))| (stack, count)))
        };
        let slept = |function| {
            let sleeps = self.profile.sleeps.get(&(thread, function)).into_iter().flatten();
            BTreeMap::from_iter(sleeps.map(|(&stack, &ns)| working(function, stack, ns)))
        };
        let called = |function| {
            let calls =
                self.recording.timelines().lives[thread.index()].calls.iter().filter(|it| it.0 == function);
            BTreeMap::from_iter(calls.map(|&(_, stack, ns)| working(function, stack, ns)))
        };
        let sources = match activity {
            Activity::Library(function) => [called(function), sampled(function)],
            Activity::Kernel(function) => [sampled(function), slept(function)],
            Activity::Blocked(function) => [slept(function), sampled(function)],
            _ => return BTreeMap::new(),
        };
        sources.into_iter().find(|paths| !paths.is_empty()).unwrap_or_default()
    }
}
