//! Adds up stack samples by function and by call path.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use weft_model::{Sample, Scope};
use weft_proto::*;

use super::callers::{MAX_PLACES, is_system, is_users};
use super::folded::{add_pair, merge_maps, rekey, renamed};
use super::jobs::Jobs;
use super::tallies::add;
use crate::summary::{CallNode, FunctionRow, Site};

const MAX_FUNCTIONS: usize = 500;
/// A call path with less than one part in this many is too thin to draw.
const THINNEST_PATH: u64 = 5000;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Profile {
    /// How many samples each stack has, and how many of those were in a page fault.
    pub samples: FxHashMap<(ThreadId, Scope), FxHashMap<StackId, (u64, u64)>>,
    /// The time that each thread slept in each system call, by stack.
    pub sleeps: FxHashMap<(ThreadId, FunctionId), FxHashMap<StackId, Nanos>>,
    last_syscall: FxHashMap<ThreadId, FunctionId>,
}

impl Profile {
    pub fn sample(&mut self, sample: &Sample) {
        let counts =
            self.samples.entry((sample.thread, sample.scope)).or_default().entry(sample.stack).or_default();
        *counts = (counts.0 + 1, counts.1 + u64::from(sample.faulting));
    }

    pub fn event(&mut self, event: &Event) {
        match event.kind {
            Kind::SyscallEnter { function } => _ = self.last_syscall.insert(event.thread, function),
            Kind::ThreadEnd {} => _ = self.last_syscall.remove(&event.thread),
            Kind::Slept { stack, span_ns } => {
                let syscall = self.last_syscall.get(&event.thread).copied().unwrap_or_default();
                add(
                    self.sleeps.entry((event.thread, syscall)).or_default().entry(stack).or_default(),
                    span_ns,
                );
            }
            _ => {}
        }
    }

    /// Adds that of a shard, whose threads no other has.
    pub fn absorb(&mut self, shard: Self, ids: &Translation) {
        for ((thread, scope), stacks) in shard.samples {
            self.samples.insert((ids.id(thread), ids.id(scope)), renamed(stacks, |stack| ids.id(stack)));
        }
        for ((thread, syscall), stacks) in shard.sleeps {
            self.sleeps.insert((ids.id(thread), ids.id(syscall)), renamed(stacks, |stack| ids.id(stack)));
        }
    }

    pub fn fold(&mut self, folding: &Folding) {
        let rename = |(thread, scope)| (folding.thread(thread), scope);
        rekey(&mut self.samples, rename, |sums, more| merge_maps(sums, more, add_pair));
        let rename = |(thread, syscall)| (folding.thread(thread), syscall);
        rekey(&mut self.sleeps, rename, |sums, more| merge_maps(sums, more, add));
        self.last_syscall.retain(|thread, _| !folding.threads.contains_key(thread));
    }

    pub fn tables(&self, paths: &mut Paths, jobs: &Jobs) -> (Vec<FunctionRow>, Vec<CallNode>) {
        let mut own: FxHashMap<usize, Nanos> = FxHashMap::default();
        let mut sorted: Vec<_> = self
            .samples
            .iter()
            .flat_map(|(&(thread, _), stacks)| {
                stacks.iter().map(move |(&stack, counts)| (stack, thread, counts.0))
            })
            .collect();
        sorted.sort_unstable();
        // By function and rank.
        let mut by_rank: FxHashMap<usize, FxHashMap<ProcessId, Nanos>> = FxHashMap::default();
        for (stack, thread, count) in sorted {
            let (ns, node) =
                (count.saturating_mul(sample_period(thread, paths.definitions)), paths.of(stack));
            add(own.entry(node).or_default(), ns);
            add(
                by_rank
                    .entry(paths.nodes[node].function)
                    .or_default()
                    .entry(paths.definitions.process_of(thread))
                    .or_default(),
                ns,
            );
        }
        let (mut totals, mut functions) =
            (vec![0; paths.nodes.len()], vec![(0, 0, usize::MAX); paths.functions.len()]);
        for (&leaf, &ns) in &own {
            add(&mut functions[paths.nodes[leaf].function].0, ns);
            for node in paths.ancestry(leaf) {
                add(&mut totals[node], ns);
                // A recursive function counts once for each sample.
                let function = &mut functions[paths.nodes[node].function];
                if std::mem::replace(&mut function.2, leaf) != leaf {
                    add(&mut function.1, ns);
                }
            }
        }
        let sampled = paths.functions.iter().zip(functions).enumerate().filter(|(_, (_, sums))| sums.1 > 0);
        let rows = sampled.map(|(index, (function, (self_ns, total_ns, _)))| {
            let [min_ns, mean_ns, max_ns] = over_ranks(&by_rank.remove(&index).unwrap_or_default(), jobs);
            let module = paths.definitions.modules[function.module].file_name().into();
            FunctionRow { name: function.name.clone(), module, self_ns, total_ns, min_ns, mean_ns, max_ns }
        });
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by_key(|row| Reverse(row.total_ns));
        rows.truncate(MAX_FUNCTIONS);
        rows.sort_by_key(|row| Reverse(row.self_ns));
        let least = own.values().fold(0, |sum: Nanos, ns| sum.saturating_add(*ns)) / THINNEST_PATH;
        let (mut tree, mut places) = (Vec::new(), vec![None; paths.nodes.len()]);
        for (index, node) in paths.nodes.iter().enumerate().filter(|(index, _)| totals[*index] > least) {
            places[index] = Some(tree.len() as u32);
            let (parent, function) =
                (node.parent.and_then(|parent| places[parent]), paths.functions[node.function].name.clone());
            tree.push(CallNode { parent, function, total_ns: totals[index] });
        }
        (rows, tree)
    }
}

/// The least, the mean and the most of `times` over the ranks of the MPI jobs that have any.
fn over_ranks(times: &FxHashMap<ProcessId, Nanos>, jobs: &Jobs) -> [Option<Nanos>; 3] {
    let in_job = |(process, ns): (&ProcessId, &Nanos)| Some((jobs.of_process(*process)?, *ns));
    let of_ranks = || times.iter().filter_map(in_job).filter(|(job, _)| jobs.all[*job].is_mpi);
    let used = std::collections::BTreeSet::from_iter(of_ranks().map(|(job, _)| job));
    let ranks: usize = used.into_iter().map(|job| jobs.all[job].workers.len()).sum();
    let times = || of_ranks().map(|(_, ns)| ns);
    let least = times().min().map(|least| if times().count() < ranks { 0 } else { least });
    [least, times().fold(0, Nanos::saturating_add).checked_div(ranks as u64), times().max()]
}

pub(crate) fn sample_period(thread: ThreadId, definitions: &Definitions) -> Nanos {
    definitions.hosts[definitions.processes[definitions.process_of(thread)].host_id()].sample_period_ns
}

pub(crate) struct Function {
    pub name: String,
    module: ModuleId,
    /// It has a name, and is not the system's, a runtime's, or a helper inlined from a header.
    pub own: bool,
    /// It is the program's, and inlined from a header.
    is_inlined: bool,
    /// It is also what its one caller mostly does.
    is_kernel: bool,
}

pub(crate) struct Node {
    parent: Option<usize>,
    pub function: usize,
}

/// Call paths as chains of functions, inlined ones included. Stacks that differ only in lines share one.
pub(crate) struct Paths<'a> {
    pub definitions: &'a Definitions,
    pub functions: Vec<Function>,
    pub nodes: Vec<Node>,
    by_name: FxHashMap<(&'a str, ModuleId), usize>,
    by_step: FxHashMap<(Option<usize>, usize), usize>,
    by_stack: FxHashMap<StackId, usize>,
}

impl<'a> Paths<'a> {
    pub fn new(definitions: &'a Definitions) -> Self {
        let (by_name, by_step, by_stack) = Default::default();
        Self { definitions, functions: Vec::new(), nodes: Vec::new(), by_name, by_step, by_stack }
    }

    fn function(&mut self, name: &'a str, file: &str, inlined: bool, id: ModuleId) -> usize {
        *self.by_name.entry((name, id)).or_insert_with(|| {
            let module = &self.definitions.modules[id];
            let is_named = !name.is_empty() && !is_system(id, file, self.definitions);
            let is_inlined =
                is_named && inlined && [".h", ".hh", ".hpp", ".hxx"].iter().any(|it| file.ends_with(it));
            let shown = match (name, module.file_name()) {
                ("", "") => "[unknown]".into(),
                ("", module) => format!("[{}]", module.trim_matches(['[', ']'])),
                _ => name.into(),
            };
            self.functions.push(Function {
                name: shown,
                module: id,
                own: is_named && !is_inlined,
                is_inlined,
                is_kernel: false,
            });
            self.functions.len() - 1
        })
    }

    fn step(&mut self, parent: Option<usize>, function: usize) -> usize {
        // Frames with no symbol cannot be told apart, so a run of them is one step.
        if let Some(parent) = parent.filter(|&parent| {
            self.nodes[parent].function == function && self.functions[function].name.starts_with('[')
        }) {
            return parent;
        }
        *self.by_step.entry((parent, function)).or_insert_with(|| {
            self.nodes.push(Node { parent, function });
            self.nodes.len() - 1
        })
    }

    /// The innermost node of `stack`.
    pub fn of(&mut self, stack: StackId) -> usize {
        let (definitions, mut missing, mut at) = (self.definitions, Vec::new(), stack);
        while at.is_some() && !self.by_stack.contains_key(&at) && missing.len() < MAX_STACK_DEPTH {
            missing.push(at);
            at = definitions.stacks[at].parent_id();
        }
        let mut node = self.by_stack.get(&at).copied();
        for stack in missing.into_iter().rev() {
            let frame = &definitions.frames[definitions.stacks[stack].frame_id()];
            let named = frame.locations.iter().rev().map(|at| (at.function.as_str(), at.file.as_str()));
            for (depth, (name, file)) in
                named.chain(frame.locations.is_empty().then_some(("", ""))).enumerate()
            {
                let function = self.function(name, file, depth > 0, frame.module_id());
                node = Some(self.step(node, function));
            }
            self.by_stack.extend(node.map(|node| (stack, node)));
        }
        node.unwrap_or_else(|| {
            let unknown = self.function("", "", false, ModuleId::NONE);
            self.step(None, unknown)
        })
    }

    /// Finds the functions from headers that have one caller, and most of that one's time.
    pub fn find_kernels(&mut self, profile: &Profile) {
        let mut stacks =
            Vec::from_iter(profile.samples.values().flatten().map(|(&stack, counts)| (stack, counts.0)));
        stacks.sort_unstable();
        let leaves = Vec::from_iter(stacks.into_iter().map(|(stack, count)| (self.of(stack), count)));
        let (mut totals, mut callers) = (vec![0; self.functions.len()], vec![None; self.functions.len()]);
        for (leaf, count) in leaves {
            self.ancestry(leaf).for_each(|node| totals[self.nodes[node].function] += count);
        }
        for node in &self.nodes {
            let caller = node.parent.map(|parent| self.nodes[parent].function);
            let only = callers[node.function].get_or_insert(caller);
            *only = caller.filter(|_| *only == caller);
        }
        // A caller has its place before what it calls.
        for (index, caller) in callers.into_iter().enumerate() {
            let Some((caller, calls)) =
                caller.flatten().map(|caller| (&self.functions[caller], totals[caller]))
            else {
                continue;
            };
            let is_most = (caller.own || caller.is_kernel) && 2 * totals[index] > calls;
            self.functions[index].is_kernel = self.functions[index].is_inlined && is_most;
        }
    }

    /// A node and its callers.
    pub fn ancestry(&self, node: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(node), |&node| self.nodes[node].parent).take(MAX_STACK_DEPTH)
    }

    /// The innermost of the program's own functions on a path, or else its innermost.
    pub fn innermost_own(&self, node: usize) -> usize {
        let mut functions = self.ancestry(node).map(|node| self.nodes[node].function);
        functions.find(|&function| self.functions[function].own).unwrap_or(self.nodes[node].function)
    }

    /// The same, or a [kernel](Self::find_kernels) inside that.
    pub fn innermost_kernel(&self, node: usize) -> usize {
        let mut functions = self.ancestry(node).map(|node| self.nodes[node].function);
        let found =
            functions.find(|&function| self.functions[function].own || self.functions[function].is_kernel);
        found.unwrap_or(self.nodes[node].function)
    }

    /// Where `stack` is within `function`, and within each of the user's functions that led there.
    pub fn path(&self, stack: StackId, function: usize) -> Vec<Site> {
        let definitions = self.definitions;
        let frames = definitions.frames_of(stack).map(|frame| &definitions.frames[frame]);
        let mut locations = frames.flat_map(|frame| frame.locations.iter().map(|at| (frame.module_id(), at)));
        let Some((_, own)) = locations.find(|(_, at)| at.function == self.functions[function].name) else {
            return Vec::new();
        };
        let callers = locations.filter(|(module, at)| is_users(*module, at, definitions)).map(|(_, at)| at);
        std::iter::once(own).chain(callers).take(MAX_PLACES).map(Site::at).collect()
    }

    /// The line of `function` that `stack` is at, or 0.
    pub fn line(&self, stack: StackId, function: usize) -> u32 {
        let mut locations =
            self.definitions.frames_of(stack).flat_map(|frame| &self.definitions.frames[frame].locations);
        locations.find(|at| at.function == self.functions[function].name).map_or(0, |at| at.line)
    }
}
