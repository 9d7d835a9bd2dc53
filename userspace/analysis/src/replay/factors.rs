//! Works out what a scenario multiplies each kind of duration by.

use rustc_hash::FxHashMap;
use weft_model::Scope;
use weft_proto::*;

use super::lanes::Lanes;
use super::{Recording, Scenario, WhatIf};
use crate::diagnosis::activity::{Activity, ratio};

/// What happens to the slices of one strand.
#[derive(Clone, Copy)]
pub(super) struct Factor<const N: usize> {
    pub factors: Lanes<N>,
    /// Any of them is not 1.
    pub changes: bool,
    /// They come from the scenario's `without`.
    pub removes: bool,
    pub api: Api,
}

pub(super) struct Factors<'a, const N: usize> {
    recording: &'a Recording<'a>,
    scenario: &'a Scenario<'a>,
    pub strands: Vec<Factor<N>>,
    pub device_factors: FxHashMap<(ProcessId, Activity), Lanes<N>>,
    removed_stacks: FxHashMap<StackId, bool>,
}

impl<'a, const N: usize> Factors<'a, N> {
    /// For `scenario`, with each lane's own changes on top.
    pub fn new(recording: &'a Recording, scenario: &'a Scenario, lanes: [&WhatIf; N]) -> Self {
        let (timelines, definitions) = (&recording.timelines, recording.definitions);
        let (strands, device_factors, removed_stacks) = Default::default();
        let mut factors = Self { recording, scenario, strands, device_factors, removed_stacks };
        let mut pooled = vec![(0, 0); timelines.strands.len()];
        for &(strand, stack, count) in timelines.pooled.iter().filter(|_| !scenario.without.is_empty()) {
            let (all, hits) = &mut pooled[strand];
            (*all, *hits) = (*all + count, *hits + if factors.is_removed(stack) { count } else { 0 });
        }
        let [none, whole] = [0.0, 1.0].map(Lanes::splat);
        let in_mpi = Lanes(lanes.map(|lane| f64::from(!lane.has_ideal_network)));
        let mut cut = FxHashMap::default();
        for (lane, what_if) in lanes.into_iter().enumerate() {
            for &(thread, activity, ns) in &what_if.cuts {
                cut.entry((thread, activity)).or_insert((none, 0)).0.0[lane] += ns;
                let on_device = (definitions.process_of(thread), activity);
                if let Some(&total) = recording.log.device_ns.get(&on_device) {
                    factors.device_factors.entry(on_device).or_insert(whole).0[lane] -=
                        ns / total.max(1) as f64;
                }
            }
        }
        for strand in timelines.strands.iter().filter(|strand| strand.is_analysed()) {
            cut.entry((strand.thread, strand.activity)).and_modify(|(_, total)| *total += strand.total_ns);
        }
        let named =
            |id: FunctionId| id.is_some() && scenario.without.contains(&definitions.functions[id].name);
        let strands = timelines.strands.iter().zip(pooled).map(|(strand, (samples, hits))| {
            let (function, api) = match strand.scope {
                Scope::Call(function) => (function, definitions.functions[function].api().account()),
                Scope::Code { within, .. } => (within, Api::Unknown),
                Scope::Pool => (FunctionId::NONE, Api::Openmp),
                Scope::Unknown => (FunctionId::NONE, Api::Unknown),
            };
            let local = matches!(
                definitions.functions[function].role(),
                Role::Init | Role::Finalize | Role::FileIo | Role::Other
            );
            let (factors, removes) = match (strand.activity, cut.get(&(strand.thread, strand.activity))) {
                _ if strand.paused => (whole, false),
                _ if named(function) => (none, true),
                (Activity::Kernel(call) | Activity::Blocked(call), _) if named(call) => (none, true),
                (_, Some(&(ns, total))) if strand.is_analysed() => {
                    ((whole - ns / Lanes::splat(total.max(1) as f64)).max(none), false)
                }
                (Activity::Compute { .. } | Activity::Kernel(_), _) => {
                    (Lanes::splat(1.0 - ratio(hits, samples)), true)
                }
                _ => (whole, false),
            };
            let moves_data = api == Api::Mpi && !local && !strand.paused;
            let factors = if moves_data { factors * in_mpi } else { factors };
            Factor { factors, changes: factors != whole, removes, api }
        });
        factors.strands = strands.collect();
        factors
    }

    /// Whether `stack` has a function that the scenario leaves out.
    pub fn is_removed(&mut self, stack: StackId) -> bool {
        let (definitions, without) = (self.recording.definitions, &self.scenario.without);
        *self.removed_stacks.entry(stack).or_insert_with(|| {
            let mut locations =
                definitions.frames_of(stack).flat_map(|frame| &definitions.frames[frame].locations);
            locations.any(|at| without.iter().any(|name| is_named(&at.function, name)))
        })
    }

    /// Whether a strand is removed by its own name, which samples cannot better.
    pub fn is_exact(&self, strand: usize) -> bool {
        let (strand, functions) =
            (&self.recording.timelines.strands[strand], &self.recording.definitions.functions);
        let named = |id: FunctionId| self.scenario.without.contains(&functions[id].name);
        match (strand.scope, strand.activity) {
            (_, Activity::Kernel(call) | Activity::Blocked(call)) if named(call) => true,
            (Scope::Call(function) | Scope::Code { within: function, .. }, _) => named(function),
            _ => false,
        }
    }
}

/// Whether `symbol` is the function `name`, perhaps with its parameters or a compiler's suffix.
pub(crate) fn is_named(symbol: &str, name: &str) -> bool {
    symbol
        .strip_prefix(name)
        .is_some_and(|rest| rest.is_empty() || rest == "_" || rest.starts_with(['(', '.', '<', ' ']))
}
