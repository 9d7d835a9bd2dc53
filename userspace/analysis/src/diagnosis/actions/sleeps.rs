//! Remedies for threads that sleep until others act: at a lock, at the GIL, or behind a slower stage.

use std::collections::{BTreeMap, BTreeSet};

use weft_model::SleepKind;
use weft_proto::*;

use super::{Proposal, at, code_of};
use crate::diagnosis::activity::Activity;
use crate::diagnosis::evidence::Evidence;
use crate::diagnosis::findings::Property;
use crate::diagnosis::naming::{Namer, Sense};
use crate::diagnosis::quality::who_all;
use crate::summary::Cause;

/// A stage that another waits for during less of the run than this is not its bottleneck.
const LEAST_SHARE: f64 = 0.25;

impl Evidence<'_> {
    /// The most that the job can gain if its threads compute as much as they did.
    fn idle_ns_of_cpus(&self) -> f64 {
        let cpus = self.working_threads().flat_map(|(id, _)| {
            let host = self.host_of(id);
            self.pinning(id).map_or(&host.cpus[..], |(_, cpus)| cpus).iter().map(|cpu| (host.id, cpu))
        });
        let busy_ns: f64 = self.working_threads().map(|(_, thread)| thread.on_cpu_ns as f64).sum();
        let cpus = BTreeSet::from_iter(cpus).len();
        if self.job().is_plain && cpus > 0 {
            (self.run_ns() as f64 - busy_ns / cpus as f64).max(0.0)
        } else {
            f64::MAX
        }
    }

    fn spare_lock(&self, waits: &Property, held: Option<Cause>) -> Proposal {
        let held = held.filter(|cause| cause.function.is_some());
        let code = held.as_ref().map_or("the work".into(), code_of);
        let (text, answers): (_, &[_]) = match waits.sleep {
            Some((SleepKind::Gil, _)) => (
                format!(
                    "Run {code} in several processes, or in code that releases the GIL: Python's threads take turns to run it."
                ),
                &["gil_wait"],
            ),
            _ => (
                format!(
                    "Take {code} out of {}{}: give each thread its own data, or split the lock.",
                    waits.object.replace("a lock", "the lock"),
                    at(&waits.path)
                ),
                &["lock_contention"],
            ),
        };
        let mut proposal = Proposal::new("lock", text, Vec::new()).at(waits.path.clone());
        proposal.change.without_sleep = waits.sleep;
        proposal.action.function = held.and_then(|cause| cause.function).or(proposal.action.function);
        proposal.action.ranks = waits.ranks(self.definitions);
        let (estimate_ns, most_ns) = (waits.most_for_a_thread() as f64, self.idle_ns_of_cpus());
        Proposal { estimate_ns, most_ns, spread: [0.7, 1.15], answers, ..proposal }
    }

    fn speed_up_stage(&self, waits: &Property, namer: &mut Namer) -> Option<Proposal> {
        (waits.most_for_a_thread() as f64 >= LEAST_SHARE * self.run_ns() as f64).then_some(())?;
        let definitions = self.definitions;
        let mut by_program = BTreeMap::<_, Vec<_>>::new();
        for &cause in waits
            .cuts
            .iter()
            .filter(|cause| !matches!(cause.1, Activity::Preempted(_) | Activity::Interrupt(_)))
        {
            by_program
                .entry(&definitions.processes[definitions.process_of(cause.0)].name)
                .or_default()
                .push(cause);
        }
        let cost = |causes: &[(ThreadId, Activity, f64)]| causes.iter().map(|cause| cause.2).sum::<f64>();
        let causes = by_program.into_values().max_by(|a, b| cost(a).total_cmp(&cost(b)))?;
        (cost(&causes) >= waits.cost() as f64 / 2.0).then_some(())?;
        let slow = BTreeSet::from_iter(causes.iter().map(|cause| definitions.process_of(cause.0)));
        let waiting = BTreeSet::from_iter(waits.victims().map(|thread| definitions.process_of(thread)));
        let (who, others) = match slow == waiting {
            true => (format!("One part of {}", who_all(&slow, definitions)), "its other threads".into()),
            false => (who_all(&slow, definitions), who_all(&waiting, definitions)),
        };
        let main = namer.causes(&causes, Sense::Awaited).into_iter().next().unwrap_or_default();
        let code = if main.function.as_ref().is_some_and(|name| !name.starts_with('[')) {
            format!(", most of all in {}", code_of(&main))
        } else {
            String::new()
        };
        let (is, holds) = if slow.len() > 1 && slow != waiting { ("are", "hold") } else { ("is", "holds") };
        let remedy =
            if main.kind == "blocked" { "Shorten that wait" } else { "Speed it up, or run it on more CPUs" };
        let text = format!(
            "{who} {is} the bottleneck, and {holds} up {others}{code}. {remedy}. The gain is that of halving its time."
        );
        let cuts = causes
            .iter()
            .map(|&(thread, activity, _)| (thread, activity, self.work.on(thread, activity) / 2.0));
        let (kind, answers): (_, &[_]) = match waits.kind {
            "pipe_wait" => ("pipe", &["pipe_wait"]),
            "socket_wait" => ("socket", &["socket_wait"]),
            _ => ("producer", &["condition_wait"]),
        };
        let proposal = Proposal::new(kind, text, cuts.collect()).at_cause(&main);
        let estimate_ns = proposal.estimate_ns.min(waits.most_for_a_thread() as f64);
        Some(Proposal { estimate_ns, answers, yields_to: &["straggler"], ..proposal })
    }

    /// The remedy for the costliest of each kind of sleep among `properties`.
    pub(super) fn end_sleeps(&self, properties: &[Property], namer: &mut Namer) -> Vec<Proposal> {
        let mut sleeps = Vec::from_iter(properties.iter().filter(|it| it.sleep.is_some() && it.cost() > 0));
        sleeps.sort_by_key(|it| (it.kind, std::cmp::Reverse(it.cost())));
        sleeps.dedup_by_key(|it| it.kind);
        let remedy = |waits: &Property| match waits.sleep? {
            (SleepKind::Lock | SleepKind::Gil, _) => {
                let causes = namer.causes(&waits.causes, Sense::Awaited);
                Some(self.spare_lock(waits, causes.into_iter().find(|cause| cause.kind != "preempted")))
            }
            _ => self.speed_up_stage(waits, namer),
        };
        sleeps.into_iter().filter_map(remedy).collect()
    }
}
