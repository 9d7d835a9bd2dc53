//! Adds up stack samples by function and by call path.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use weft_model::{Sample, Scope};
use weft_proto::*;

use super::computation::counters::Counters;
use super::computation::mix::Mix;
use super::folded::{add_pair, merge_maps, rekey, renamed};
use super::jobs::Jobs;
use super::paths::Paths;
use super::tallies::add;
use crate::summary::{CallNode, Counts, FunctionRow};

const MAX_FUNCTIONS: usize = 500;
/// A call path with less than one part in this many is too thin to draw.
const THINNEST_PATH: u64 = 5000;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Profile {
    /// How many samples each stack has, and how many of those were in a page fault.
    pub samples: FxHashMap<(ThreadId, Scope), FxHashMap<StackId, (u64, u64)>>,
    /// The time that each thread slept in each system call, by stack.
    pub sleeps: FxHashMap<(ThreadId, FunctionId), FxHashMap<StackId, Nanos>>,
    /// The sampled time of each stack in a parallel region, by the path of the call that started that.
    pub forks: FxHashMap<(StackId, StackId), Nanos>,
    last_syscall: FxHashMap<ThreadId, FunctionId>,
}

impl Profile {
    pub fn sample(&mut self, sample: &Sample, definitions: &Definitions) {
        let counts =
            self.samples.entry((sample.thread, sample.scope)).or_default().entry(sample.stack).or_default();
        *counts = (counts.0 + 1, counts.1 + u64::from(sample.faulting));
        if sample.fork.is_some() {
            add(
                self.forks.entry((sample.stack, sample.fork)).or_default(),
                sample_period(sample.thread, definitions),
            );
        }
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
        merge_maps(&mut self.forks, renamed(shard.forks, |(stack, fork)| (ids.id(stack), ids.id(fork))), add);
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

    pub fn tables(
        &self,
        counters: &Counters,
        paths: &mut Paths,
        jobs: &Jobs,
    ) -> (Vec<FunctionRow>, Vec<CallNode>) {
        let mut own: FxHashMap<usize, Nanos> = FxHashMap::default();
        let mut sorted: Vec<_> = self
            .samples
            .iter()
            .flat_map(|(&(thread, _), stacks)| {
                stacks.iter().map(move |(&stack, counts)| (stack, thread, *counts))
            })
            .collect();
        sorted.sort_unstable();
        // By function and rank.
        let mut by_rank: FxHashMap<usize, FxHashMap<ProcessId, Nanos>> = FxHashMap::default();
        let mut mixes: FxHashMap<usize, Mix> = FxHashMap::default();
        for (stack, thread, counts) in sorted {
            let (ns, node) =
                (counts.0.saturating_mul(sample_period(thread, paths.definitions)), paths.of(stack));
            mixes.entry(paths.nodes[node].function).or_default().add(stack, counts, paths.definitions);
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
        for (&(stack, fork), &ns) in BTreeMap::from_iter(&self.forks) {
            let alone = own.entry(paths.of(stack)).or_default();
            *alone = alone.saturating_sub(ns);
            add(own.entry(paths.continued(stack, fork)).or_default(), ns);
        }
        let mut counts = counters.by(paths.definitions, |_, stack, _| {
            let node = paths.of(stack);
            paths.nodes[node].function
        });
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
        let is_counted = |counts: &Counts| counts.0.keys().any(|name| name != PAGE_FAULTS);
        let counted = BTreeSet::from_iter(
            counts.iter().filter(|(_, counts)| is_counted(counts)).map(|(index, _)| *index),
        );
        let sampled = paths
            .functions
            .iter()
            .zip(functions)
            .enumerate()
            .filter(|(index, (_, sums))| sums.1 > 0 || counted.contains(index));
        let rows = sampled.map(|(index, (function, (self_ns, total_ns, _)))| {
            let [min_ns, mean_ns, max_ns] = over_ranks(&by_rank.remove(&index).unwrap_or_default(), jobs);
            let module = paths.definitions.modules[function.module].file_name().into();
            let mix = mixes.remove(&index).unwrap_or_default();
            let (bound, instructions, counters) =
                (mix.bound(), mix.instructions(), counts.remove(&index).unwrap_or_default());
            FunctionRow {
                name: function.name.clone(),
                module,
                self_ns,
                total_ns,
                min_ns,
                mean_ns,
                max_ns,
                bound,
                instructions,
                counters,
            }
        });
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by_key(|row| Reverse((is_counted(&row.counters), row.total_ns)));
        rows.truncate(MAX_FUNCTIONS + counted.len());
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
    let used = BTreeSet::from_iter(of_ranks().map(|(job, _)| job));
    let ranks: usize = used.into_iter().map(|job| jobs.all[job].workers.len()).sum();
    let times = || of_ranks().map(|(_, ns)| ns);
    let least = times().min().map(|least| if times().count() < ranks { 0 } else { least });
    [least, times().fold(0, Nanos::saturating_add).checked_div(ranks as u64), times().max()]
}

pub(crate) fn sample_period(thread: ThreadId, definitions: &Definitions) -> Nanos {
    definitions.hosts[definitions.processes[definitions.process_of(thread)].host_id()].sample_period_ns
}
