//! Adds up stack samples by function and by call path.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use weft_model::{Sample, Scope, Sleep};
use weft_proto::*;

use super::call_tree::call_tree;
use super::computation::counters::Counters;
use super::computation::mix::Mix;
use super::folded::{add_pair, merge_maps, rekey, renamed};
use super::jobs::Jobs;
use super::paths::Paths;
use super::tallies::add;
use crate::summary::{CallNode, Counts, FunctionRow};

const MAX_FUNCTIONS: usize = 500;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Profile {
    /// How many samples each stack has, and how many of those were in a page fault.
    pub samples: FxHashMap<(ThreadId, Scope), FxHashMap<StackId, (u64, u64)>>,
    /// The time that each thread slept in each system call, by stack.
    pub sleeps: FxHashMap<(ThreadId, FunctionId), FxHashMap<StackId, Nanos>>,
    /// The sampled time of each stack in a parallel region, by the path of the call that started that.
    pub forks: FxHashMap<(StackId, StackId), Nanos>,
    /// The same for each stack, its fork if any, and the kernel's stack above it.
    in_kernel: FxHashMap<[StackId; 3], Nanos>,
    /// The time asleep on each stack, with the kernel's above it.
    off_cpu: FxHashMap<[StackId; 2], Nanos>,
    last_syscall: FxHashMap<ThreadId, FunctionId>,
    /// Those of the samples that the model has yet to pass on.
    kernel_stacks: FxHashMap<(ThreadId, Nanos), StackId>,
}

impl Profile {
    pub fn sample(&mut self, sample: &Sample, definitions: &Definitions) {
        let kernel = self.kernel_stacks.remove(&(sample.thread, sample.time));
        if sample.paused {
            return;
        }
        if let Some(kernel) = kernel {
            let ns = sample_period(sample.thread, definitions);
            add(self.in_kernel.entry([sample.stack, sample.fork, kernel]).or_default(), ns);
        }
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

    pub fn sleep(&mut self, &Sleep { origin, kernel, ns, .. }: &Sleep) {
        if origin.stack.is_some() {
            add(self.off_cpu.entry([origin.stack, kernel]).or_default(), ns);
            add(
                self.sleeps
                    .entry((origin.thread, origin.function))
                    .or_default()
                    .entry(origin.stack)
                    .or_default(),
                ns,
            );
        }
    }

    pub fn event(&mut self, event: &Event) {
        match event.kind {
            Kind::KernelStack { stack } => _ = self.kernel_stacks.insert((event.thread, event.time), stack),
            Kind::SyscallEnter { function } => _ = self.last_syscall.insert(event.thread, function),
            Kind::ThreadEnd {} => _ = self.last_syscall.remove(&event.thread),
            // The model passes that sleep on.
            Kind::Blocked { .. } => _ = self.last_syscall.remove(&event.thread),
            Kind::Slept { stack, span_ns } => {
                let Some(&syscall) = self.last_syscall.get(&event.thread) else { return };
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
        merge_maps(&mut self.in_kernel, renamed(shard.in_kernel, |key| key.map(|stack| ids.id(stack))), add);
        merge_maps(&mut self.off_cpu, renamed(shard.off_cpu, |key| key.map(|stack| ids.id(stack))), add);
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

    pub fn off_cpu_tree(&self, paths: &mut Paths) -> Vec<CallNode> {
        let mut leaves = BTreeMap::new();
        for (&[stack, kernel], &ns) in BTreeMap::from_iter(&self.off_cpu) {
            let node = paths.of(stack);
            add(leaves.entry(paths.through_kernel(node, kernel)).or_default(), ns);
        }
        call_tree(&leaves, paths)
    }

    pub fn tables(
        &self,
        counters: &Counters,
        paths: &mut Paths,
        jobs: &Jobs,
    ) -> (Vec<FunctionRow>, Vec<CallNode>) {
        let mut own: BTreeMap<usize, Nanos> = BTreeMap::new();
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
        let mut functions = vec![(0, 0, usize::MAX); paths.functions.len()];
        for (&leaf, &ns) in &own {
            add(&mut functions[paths.nodes[leaf].function].0, ns);
            for node in paths.ancestry(leaf) {
                // A recursive function counts once for each sample.
                let function = &mut functions[paths.nodes[node].function];
                if std::mem::replace(&mut function.2, leaf) != leaf {
                    add(&mut function.1, ns);
                }
            }
        }
        let is_counted = Counts::has_chosen_counter;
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
        for (&[stack, fork, kernel], &ns) in BTreeMap::from_iter(&self.in_kernel) {
            let node = if fork.is_some() { paths.continued(stack, fork) } else { paths.of(stack) };
            own.entry(node).and_modify(|outside| *outside = outside.saturating_sub(ns));
            add(own.entry(paths.through_kernel(node, kernel)).or_default(), ns);
        }
        (rows, call_tree(&own, paths))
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
