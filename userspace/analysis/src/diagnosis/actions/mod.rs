//! Turns causes into actions: one thing to do about each, with the gain of that very change.
//!
//! Each remedy looks at a job's evidence and makes a [`Proposal`], which says how the run would differ. A replay gives
//! its gain, and [`rank`] keeps those that stand out from the noise.

pub(crate) mod balance;
mod cpus;
mod hot_code;
mod io;
mod memory;
mod messages;
mod sleeps;
mod stragglers;
mod threads;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use weft_proto::Nanos;

use super::activity::Activity;
use super::evidence::Evidence;
use super::findings::{Property, Symptom};
use super::naming::{Cost, Namer};
use super::quality::ranks_of;
use crate::replay::WhatIf;
use crate::summary::{Action, Cause, Finding, Site};

/// A shorter run gets no actions, since start-up and the machine's noise outweigh the program.
pub const SHORTEST_RUN_NS: Nanos = 100_000_000;
/// The least gain that is worth a change, as a share of the run.
const LEAST_GAIN: f64 = 0.03;
/// By how much of its length two runs of one program differ on a quiet machine.
const NOISE: f64 = 0.01;
/// A remedy is as good as another if it gains this much of what that does.
const AS_GOOD: f64 = 0.8;
/// A finding belongs to an action that changes the causes of this share of its cost.
const GATHERED: f64 = 0.4;

/// An action whose gain is still to be found.
pub(crate) struct Proposal {
    pub action: Action,
    pub change: WhatIf,
    /// What it takes from the thread that it helps most. That stands in where there is no replay.
    pub estimate_ns: f64,
    /// What the waits show that it gains, whatever the replay finds.
    known_ns: f64,
    /// What the CPUs and the devices let it gain, whatever the replay finds.
    most_ns: f64,
    /// The least and the most that the real change gains, as multiples of the gain.
    spread: [f64; 2],
    /// How far sampling may have put the gain off.
    doubt_ns: f64,
    /// What it may gain besides, which the replay leaves out.
    beyond_ns: f64,
    /// The least gain for which it is listed, as a share of the run.
    least: f64,
    /// The properties whose findings it answers, whatever their causes.
    answers: &'static [&'static str],
    /// The kinds of action that replace it if they are as good, since they mend the same loss with less effort.
    yields_to: &'static [&'static str],
}

impl Proposal {
    fn new(kind: &str, text: String, cuts: Vec<Cost>) -> Self {
        Self {
            action: Action { kind: kind.into(), text, ..Default::default() },
            estimate_ns: most_for_a_thread(&cuts),
            change: WhatIf { cuts, ..Default::default() },
            known_ns: 0.0,
            most_ns: f64::MAX,
            spread: [0.8, 1.1],
            doubt_ns: 0.0,
            beyond_ns: 0.0,
            least: LEAST_GAIN,
            answers: &[],
            yields_to: &[],
        }
    }

    /// The same at the innermost place of `path`.
    fn at(mut self, path: Vec<Site>) -> Self {
        self.action.site = path.first().cloned();
        self.action.function = path.first().map(|site| site.function.clone());
        self.action.path = path;
        self
    }

    /// The same at the place of `cause`.
    fn at_cause(self, cause: &Cause) -> Self {
        let mut proposal = self.at(cause.path.clone());
        proposal.action.function = cause.function.clone().or(proposal.action.function);
        proposal
    }

    /// The action of a rule, which removes `share` of the causes of its `finding`.
    pub fn of_rule(kind: &str, finding: &Finding, mut cuts: Vec<Cost>, share: f64, threads: u64) -> Self {
        cuts.iter_mut().for_each(|cut| cut.2 *= share);
        let mut proposal = Self::new(kind, finding.advice.clone(), cuts).at(finding.path.clone());
        // Overlap never hides more than its cuts.
        if proposal.change.cuts.is_empty() && kind != "overlap" {
            proposal.estimate_ns = share * finding.cost_ns as f64 / threads as f64;
        }
        proposal.action.ranks = finding.ranks.clone();
        // One change is enough to make the host and the device work side by side.
        Self { spread: [0.5, 1.1], yields_to: if kind == "overlap" { &["overlap"] } else { &[] }, ..proposal }
    }

    fn gathers(&self, symptom: &Symptom) -> bool {
        let changed = self.change.cuts.iter().filter(|cut| cut.2 > 0.0);
        let changed = BTreeSet::from_iter(changed.map(|&(thread, activity, _)| (thread, activity)));
        let causes = symptom.causes.iter().filter(|cause| changed.contains(&(cause.0, cause.1)));
        let is_its_wait =
            symptom.is_wait && causes.map(|cause| cause.2).sum::<f64>() >= GATHERED * symptom.cost_ns;
        self.answers.contains(&symptom.property) || is_its_wait
    }
}

/// The largest sum of one thread's `cuts`.
fn most_for_a_thread(cuts: &[Cost]) -> f64 {
    let mut sums = rustc_hash::FxHashMap::<_, f64>::default();
    cuts.iter().for_each(|&(thread, _, ns)| *sums.entry(thread).or_default() += ns);
    sums.into_values().fold(0.0, f64::max)
}

/// `share` of each of `costs`.
fn scaled(costs: Vec<Cost>, share: f64) -> Vec<Cost> {
    costs.into_iter().map(|(thread, activity, ns)| (thread, activity, ns * share)).collect()
}

/// Such as ` at solve (solver.c:88)`, or nothing.
fn at(path: &[Site]) -> String {
    path.first().map_or(String::new(), |site| format!(" at {}", site.short()))
}

/// What `cause` is in, such as `solve (solver.c:88)`.
fn code_of(cause: &Cause) -> String {
    match (&cause.function, &cause.site) {
        (Some(function), Some(site)) if *function != site.function => {
            format!("{function} at {}", site.short())
        }
        (Some(_), Some(site)) => site.short(),
        (Some(function), None) => crate::names::plain_name(function),
        (None, Some(site)) => format!("the code that follows {}", site.short()),
        (None, None) => "its own code".into(),
    }
}

impl Evidence<'_> {
    /// What could be done about the job's `properties`. Of two that mend the same loss, the easier comes first.
    pub(crate) fn propose(&self, properties: &[Property], namer: &mut Namer) -> Vec<Proposal> {
        let property = |kind: &str| {
            properties.iter().filter(|it| it.kind == kind && it.cost() > 0).max_by_key(|it| it.cost())
        };
        let single = [
            self.give_each_thread_a_cpu(),
            self.move_neighbour(),
            property("page_faults").and_then(|faults| self.keep_memory(faults, namer)),
            self.send_without_blocking(properties),
            property("small_messages").and_then(|small| self.pack_messages(small)),
            property("blocking_transfers")
                .zip(property("device_idle"))
                .map(|it| self.transfer_without_blocking(it)),
            property("io_stall").and_then(|stalls| self.spare_io(stalls)),
            property("omp_contention").map(|waits| self.remove_lock(waits, namer)),
            self.merge_regions(),
            self.hurry_host_straggler(properties, namer),
            self.hurry_device_straggler(properties, namer),
            self.balance_ranks(namer),
            self.balance_threads(namer),
        ];
        let mut proposals = Vec::from_iter(single.into_iter().flatten());
        proposals.extend(self.end_sleeps(properties, namer));
        proposals.extend(self.parallelise(namer));
        proposals.extend(self.optimise(namer));
        // A trace need not show every wait for a device, and no change to the host makes its kernels shorter.
        let devices =
            self.sums.devices.devices.iter().filter(|((process, _), _)| self.worker(*process).is_some());
        let computing_ns = devices.map(|(_, device)| device.computing.settled().total_ns).max().unwrap_or(0);
        let is_on_host =
            |it: &&mut Proposal| !it.change.cuts.iter().any(|cut| matches!(cut.1, Activity::Device(..)));
        for proposal in proposals.iter_mut().filter(|it| is_on_host(it) && it.action.kind != "straggler") {
            proposal.most_ns = proposal.most_ns.min(self.run_ns().saturating_sub(computing_ns) as f64);
        }
        for proposal in proposals.iter_mut().filter(|proposal| proposal.action.ranks.is_empty()) {
            let helped = proposal.change.cuts.iter().filter(|cut| cut.2 > 0.0);
            proposal.action.ranks =
                ranks_of(helped.map(|cut| self.definitions.process_of(cut.0)), self.definitions);
        }
        proposals
    }

    /// Whether `proposal` may gain enough to be worth a replay.
    pub(crate) fn may_matter(&self, proposal: &Proposal) -> bool {
        let is_judged = self.run_ns() >= SHORTEST_RUN_NS && !self.job().is_rest;
        is_judged && proposal.estimate_ns >= proposal.least / 2.0 * self.run_ns() as f64
    }

    /// Twice the standard error of `ns`, which is a thread's time as its samples give it.
    fn sampling_doubt(&self, ns: f64) -> f64 {
        let period = self.working_threads().next().map_or(0, |(id, _)| self.host_of(id).sample_period_ns);
        2.0 * (ns * (1.0 - ns / self.run_ns().max(1) as f64).max(0.0) * period as f64).sqrt()
    }
}

/// The actions that are worth taking, largest gain first. Each proposal comes with its replayed gain, if it has one.
/// `symptoms` are those of the report's findings, and `run_ns` gives a job's analysed time.
pub(crate) fn rank(
    proposals: Vec<(Proposal, Option<Nanos>)>,
    symptoms: &[Symptom],
    run_ns: impl Fn(u32) -> Nanos,
) -> Vec<Action> {
    let mut actions: Vec<Action> = Vec::new();
    for (proposal, replayed) in proposals {
        let (job, run) = (proposal.action.job, run_ns(proposal.action.job) as f64);
        let gain = replayed
            .map_or(proposal.estimate_ns, |ns| ns as f64)
            .max(proposal.known_ns)
            .min(run.min(proposal.most_ns));
        let doubt = NOISE * run + proposal.doubt_ns;
        // Without a replay it is not known whether the time lies on the critical path.
        let low = gain * proposal.spread[0] * if replayed.is_some() { 1.0 } else { 0.5 } - doubt;
        if gain < proposal.least * run || low <= 0.0 {
            continue;
        }
        let mut action = Action {
            gain_ns: gain as Nanos,
            low_ns: low as Nanos,
            high_ns: (gain * proposal.spread[1] + proposal.beyond_ns + doubt).min(run) as Nanos,
            replayed: replayed.is_some(),
            ..proposal.action.clone()
        };
        let gathered = (0..).zip(symptoms).filter(|(_, it)| it.job == job && proposal.gathers(it));
        action.findings.extend(gathered.map(|(index, _)| index));
        let replaces = |other: &&mut Action| {
            let is_easier = other.job == job && proposal.yields_to.contains(&other.kind.as_str());
            is_easier && other.gain_ns as f64 >= AS_GOOD * gain
        };
        match actions.iter_mut().find(replaces) {
            Some(other) => other.findings.extend(action.findings),
            None => actions.push(action),
        }
    }
    // Halving a function is only a supposition, so it does not go before a remedy for a known loss.
    let is_remedy = |it: &&Action| {
        it.kind != "optimise" && it.gain_ns as f64 >= hot_code::LEAST_REMEDY * run_ns(it.job) as f64
    };
    let remedies = Vec::from_iter(actions.iter().filter(is_remedy).map(|it| (it.job, it.gain_ns)));
    actions.retain(|action| {
        let best = remedies.iter().filter(|(job, _)| *job == action.job).map(|(_, gain)| *gain).max();
        action.kind != "optimise" || best.is_none_or(|best| action.gain_ns < best)
    });
    actions.sort_by_key(|action| Reverse(action.gain_ns));
    // A finding belongs to one action.
    let mut gathered = BTreeSet::new();
    for action in &mut actions {
        action.findings.sort_unstable();
        action.findings.retain(|&index| gathered.insert(index));
    }
    actions
}
