//! Names the functions and kernels that take much of the run, with what bounds each and what halving it would gain.

use std::collections::BTreeMap;

use weft_model::Scope;
use weft_proto::{Api, CommandKind, ThreadId};

use super::{Proposal, code_of, most_for_a_thread, scaled};
use crate::diagnosis::activity::Activity;
use crate::diagnosis::computation::lines::loop_of;
use crate::diagnosis::computation::mix::Mix;
use crate::diagnosis::evidence::Evidence;
use crate::diagnosis::naming::{Cost, Namer};
use crate::summary::{Cause, Site};
use crate::units;

/// The least gain for which hot code is listed, and for which another action goes before it, as shares of the run.
const LEAST_GAIN: f64 = 0.1;
pub(super) const LEAST_REMEDY: f64 = 0.05;
const HOT_FUNCTIONS: usize = 3;

/// What each limit of some code means, and what to try.
const HINTS: [(&str, &str); 8] = [
    ("memory", "waits for memory: if its data outgrow the cache, move less or reuse them sooner"),
    ("atomic", "waits in atomic operations: give each thread a copy of its own, and combine those once"),
    ("integer", "is bound by integer arithmetic"),
    ("scalar", "is bound by scalar arithmetic"),
    ("vector", "is bound by vector arithmetic"),
    ("division", "is bound by divisions or square roots: hoist them, or multiply by a reciprocal"),
    ("branch", "is bound by mispredicted branches: sort the data, or compute without branching"),
    ("spin", "only spins until another thread acts, so the code to change is what it waits for"),
];

impl Evidence<'_> {
    /// What the samples of the function of `cause` suggest, as sentences that each start with a space.
    fn character(&self, cause: &Cause, namer: &mut Namer) -> String {
        let function = cause.function.as_deref().unwrap_or_default();
        let mut libraries = BTreeMap::<&str, u64>::new();
        let (definitions, paths) = (self.definitions, &mut namer.paths);
        let (mut all, mut loops) = (Mix::default(), BTreeMap::<Site, (u64, Mix)>::new());
        let (mut machine_bits, mut samples) = (u32::MAX, 0);
        let own = self
            .sums
            .profile
            .samples
            .iter()
            .filter(|((thread, scope), _)| self.has(*thread) && matches!(scope, Scope::Code { .. }));
        let mut stacks = Vec::from_iter(own.flat_map(|((thread, _), stacks)| {
            stacks.iter().map(|(stack, counts)| (*stack, *thread, *counts))
        }));
        stacks.sort_unstable();
        for (stack, thread, (count, in_kernel)) in stacks {
            // Page faults have an action of their own.
            let counts = (count - in_kernel, 0);
            let node = paths.of(stack);
            let kernel = &paths.functions[paths.innermost_kernel(node)];
            if kernel.name == function {
                all.add(stack, counts, definitions);
                let leaf = paths.functions[paths.nodes[node].function].module;
                *libraries.entry(definitions.modules[leaf].file_name()).or_default() +=
                    if leaf == kernel.module { 0 } else { counts.0 };
                (machine_bits, samples) =
                    (machine_bits.min(self.host_of(thread).vector_bits), samples + counts.0);
                if let Some(sums) =
                    loop_of(stack, definitions).map(|at| loops.entry(Site::at(at)).or_default())
                {
                    sums.0 += counts.0;
                    sums.1.add(stack, counts, definitions);
                }
            }
        }
        let limit = all.instructions().and_then(|it| it.limit).unwrap_or_default();
        let hint = HINTS
            .iter()
            .find(|(name, _)| *name == limit)
            .map(|(_, hint)| format!(" Its samples suggest that it {hint}."));
        let hottest = loops
            .into_iter()
            .max_by_key(|(_, (count, _))| *count)
            .filter(|(_, (count, _))| 3 * count >= samples);
        let vectors = hottest.and_then(|(site, (_, mix))| {
            let (bits, place) = (mix.instructions()?.vector_bits?, site.place()?);
            let width = match bits {
                _ if machine_bits < 128
                    || bits >= machine_bits
                    || ["atomic", "spin"].contains(&limit.as_str()) =>
                {
                    None
                }
                64 => Some("is scalar".into()),
                _ => (limit != "memory").then(|| format!("uses {bits}-bit vectors")),
            };
            Some(format!(" Its loop at {place} {}, on a machine with {machine_bits}-bit vectors.", width?))
        });
        let library = libraries.into_iter().find(|(_, count)| 2 * count > samples).map(|(name, count)| {
            format!(" {} of that is inside {name}.", units::percent(count as f64 / samples as f64))
        });
        let caller = cause.path.iter().position(|site| site.line.is_some()).filter(|&depth| depth > 0);
        let caller = caller.map(|depth| format!(" It is called from {}.", cause.path[depth].short()));
        caller.into_iter().chain(library).chain(hint).chain(vectors).collect()
    }

    /// The most time that a thread's samples in `activity` can stand for. Without root, none is taken in the kernel.
    fn most_sampled(&self, thread: ThreadId, activity: Activity) -> f64 {
        let Activity::Compute { after, within } = activity else { return 0.0 };
        let stacks =
            self.sums.profile.samples.get(&(thread, Scope::Code { after, within })).into_iter().flatten();
        match stacks.map(|(_, counts)| counts.0).sum::<u64>() as f64 {
            // A function that was chosen with `--function` is timed.
            0.0 => f64::INFINITY,
            count => (count + 2.0 * count.sqrt()) * self.host_of(thread).sample_period_ns as f64,
        }
    }

    /// The range or operator that `cause` is named after, for want of samples.
    fn phase_of(&self, cause: &Cause, costs: &[Cost]) -> Option<String> {
        let Activity::Compute { within, .. } = costs.first()?.1 else { return None };
        let phase = &self.definitions.functions[within];
        let kind = match phase.api() {
            Api::Range => "range",
            Api::Operator => "operator",
            _ => return None,
        };
        (cause.function.as_ref() == Some(&phase.name)).then(|| format!("the {kind} \"{}\"", phase.name))
    }

    pub(super) fn optimise(&self, namer: &mut Namer) -> Vec<Proposal> {
        let halve = |code: String, character: String, costs: Vec<Cost>| {
            let share = units::percent((most_for_a_thread(&costs) / self.run_ns().max(1) as f64).min(1.0));
            let text = format!(
                "Speed up {code}, which takes {share} of the run.{character} The gain is that of halving it."
            );
            Proposal {
                spread: [0.85, 1.1],
                least: LEAST_GAIN,
                ..Proposal::new("optimise", text, scaled(costs, 0.5))
            }
        };
        let mut computed = self.time_in(|activity| matches!(activity, Activity::Compute { .. }));
        computed
            .iter_mut()
            .for_each(|(thread, activity, ns)| *ns = ns.min(self.most_sampled(*thread, *activity)));
        let named = namer.by_function(&computed).into_iter().filter(|(cause, _)| cause.function.is_some());
        let functions = named.take(HOT_FUNCTIONS).map(|(cause, costs)| {
            let (code, character) = match self.phase_of(&cause, &costs) {
                Some(phase) => (
                    format!("the host's code in {phase}"),
                    " That leaves out the operators, calls and ranges inside it.".into(),
                ),
                None => (code_of(&cause), self.character(&cause, namer)),
            };
            Proposal {
                doubt_ns: self.sampling_doubt(most_for_a_thread(&costs)) / 2.0,
                ..halve(code, character, costs).at_cause(&cause)
            }
        });
        let mut kernels: BTreeMap<_, Vec<Cost>> = BTreeMap::new();
        for (thread, work) in self.device_work() {
            for (activity, ns) in work {
                if let Activity::Device(CommandKind::Kernel, name) = activity {
                    kernels
                        .entry(&self.definitions.names[name].text)
                        .or_default()
                        .push((thread, activity, ns));
                }
            }
        }
        let kernels = kernels.into_iter().map(|(name, costs)| {
            let mut proposal =
                halve(format!("the kernel {}", crate::names::kernel_name(name)), String::new(), costs);
            proposal.action.function = Some(name.clone());
            proposal
        });
        functions.chain(kernels).collect()
    }
}
