//! Works out what sharing a run's work evenly takes from each thread, or adds to it.

use weft_model::Scope;
use weft_proto::{StackId, ThreadId, Trace};

use super::Error;
use crate::diagnosis::activity::{Activity, ratio};
use crate::diagnosis::draft::Sources;
use crate::diagnosis::naming::Cost;
use crate::digest::Digests;
use crate::offline::with_sources;
use crate::replay::is_named;

pub(super) struct Balance {
    pub name: String,
    pub cuts: Vec<Cost>,
    /// What evening out each step might gain besides.
    pub beyond_ns: f64,
    /// What the waits at barriers show that it gains, whatever the replay finds.
    pub known_ns: f64,
}

/// The share of a thread's `activity` that it spends in `function`, or in what that calls.
fn share_in(function: &str, thread: ThreadId, activity: Activity, sources: &Sources) -> f64 {
    let (definitions, profile) = (sources.definitions, &sources.sums.profile);
    let has_it = |stack: StackId| {
        let mut locations =
            definitions.frames_of(stack).flat_map(|frame| &definitions.frames[frame].locations);
        locations.any(|at| is_named(&at.function, function))
    };
    let share = |weights: Vec<(StackId, u64)>| {
        ratio(
            weights.iter().filter(|it| has_it(it.0)).map(|it| it.1).sum(),
            weights.iter().map(|it| it.1).sum(),
        )
    };
    match activity {
        Activity::Compute { within: id, .. } | Activity::Blocked(id)
            if definitions.functions[id].name == function =>
        {
            1.0
        }
        Activity::Compute { after, within } => {
            let stacks = profile.samples.get(&(thread, Scope::Code { after, within })).into_iter().flatten();
            share(stacks.map(|(&stack, counts)| (stack, counts.0)).collect())
        }
        Activity::Blocked(call) => share(
            profile
                .sleeps
                .get(&(thread, call))
                .into_iter()
                .flatten()
                .map(|(&stack, &ns)| (stack, ns))
                .collect(),
        ),
        Activity::Device(_, name) => f64::from(definitions.names[name].text == function),
        _ => 0.0,
    }
}

impl Balance {
    /// For all work, or that in `function`. It is shared between a job's ranks, or if it has only one, its threads.
    pub fn of(trace: &Trace, function: Option<&str>) -> Result<Self, Error> {
        let name = function.map_or("balanced".into(), |function| format!("{function} balanced"));
        let (mut balance, mut is_found) =
            (Self { name, cuts: Vec::new(), beyond_ns: 0.0, known_ns: 0.0 }, function.is_none());
        let digests = Digests::of(trace, false, &mut |_, _| {}).map_err(crate::Error::from)?;
        with_sources(trace, digests, |sources, _| {
            let jobs = sources.jobs();
            let mut chosen = |thread, activity| {
                let share = function.map_or(1.0, |function| share_in(function, thread, activity, sources));
                is_found |= share > 0.0;
                share
            };
            for evidence in (0..jobs.all.len()).map(|index| sources.evidence(&jobs, index)) {
                let between_ranks = evidence.share_between_ranks(&mut chosen);
                if let Some(sharing) = between_ranks.or_else(|| evidence.share_between_threads(&mut chosen)) {
                    balance.beyond_ns += sharing.beyond_ns();
                    balance.known_ns = balance.known_ns.max(sharing.at_barriers_ns);
                    balance.cuts.extend(sharing.cuts);
                }
            }
            Ok(())
        })?;
        match function {
            Some(function) if !is_found && !balance.cuts.is_empty() => {
                Err(Error::NoSuchFunction(function.into()))
            }
            _ => Ok(balance),
        }
    }
}
