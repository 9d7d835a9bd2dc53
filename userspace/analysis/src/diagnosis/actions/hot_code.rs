//! Names the functions and kernels that take much of the run, with what halving each would gain.

use std::collections::BTreeMap;

use weft_model::Scope;
use weft_proto::{CommandKind, ThreadId};

use super::{Proposal, code_of, most_for_a_thread, scaled};
use crate::diagnosis::activity::Activity;
use crate::diagnosis::evidence::Evidence;
use crate::diagnosis::naming::{Cost, Namer};
use crate::units;

/// The least gain for which hot code is listed, and for which another action goes before it, as shares of the run.
const LEAST_GAIN: f64 = 0.1;
pub(super) const LEAST_REMEDY: f64 = 0.05;
const HOT_FUNCTIONS: usize = 3;

impl Evidence<'_> {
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

    pub(super) fn optimise(&self, namer: &mut Namer) -> Vec<Proposal> {
        let halve = |code: String, costs: Vec<Cost>| {
            let share = units::percent((most_for_a_thread(&costs) / self.run_ns().max(1) as f64).min(1.0));
            let text =
                format!("Speed up {code}, which takes {share} of the run. The gain is that of halving it.");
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
        let functions = named.take(HOT_FUNCTIONS).map(|(cause, costs)| Proposal {
            doubt_ns: self.sampling_doubt(most_for_a_thread(&costs)) / 2.0,
            ..halve(code_of(&cause), costs).at_cause(&cause)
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
            let mut proposal = halve(format!("the kernel {name}"), costs);
            proposal.action.function = Some(name.clone());
            proposal
        });
        functions.chain(kernels).collect()
    }
}
