//! Matches the kernels of one collective across ranks, and splits each into waiting and transfer.
//!
//! They all end together, so the shortest is that of the last rank to come, and what any other took longer is its wait.
//! Those are differences of durations, which no error between two hosts' clocks changes.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use weft_model::Command;
use weft_proto::schema::RankRun;
use weft_proto::*;

use super::busy_run;
use super::idling::{Blame, add_blame, costs_of, fold_blame};
use crate::diagnosis::activity::Activity;
use crate::diagnosis::folded::rekey;
use crate::diagnosis::naming::Cost;
use crate::diagnosis::tallies::add;

/// How far apart the ends of one collective may seem, in a group whose members are known and so go in step.
const KNOWN_SLACK_NS: Nanos = 20_000_000;
/// In any other, only their ends tell whether two kernels belong together: this, plus a share of their length.
const SLACK_NS: Nanos = 20_000;
const SLACK_PARTS: u64 = 100;
/// No member enqueues its kernel this long after the collective has ended.
const PATIENCE_NS: Nanos = 1_000_000_000;

/// What tells collectives apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct CollectivePlace {
    pub thread: ThreadId,
    pub group: CommId,
    pub name: NameId,
    pub site: FrameId,
    pub stack: StackId,
}

#[derive(Clone, Default)]
pub(crate) struct CollectiveTally {
    pub count: u64,
    pub bytes: u64,
    pub total_ns: Nanos,
    /// Those that were matched with another rank's, how long they took, and how much of that they waited.
    pub matched: u64,
    pub matched_ns: Nanos,
    pub wait_ns: Nanos,
    pub blame: Blame,
    /// How often it was the last to come, and by how much more its device had had to do or had idled by then.
    pub last: u64,
    pub delay_ns: f64,
}

#[derive(Clone)]
struct Arrival {
    place: CollectivePlace,
    process: ProcessId,
    ns: Nanos,
    /// What its device ran, and why it idled, since the rank's last collective.
    before: Blame,
}

#[derive(Clone)]
struct Instance {
    end: Nanos,
    bytes: Bytes,
    /// How many members the trace has.
    size: usize,
    arrivals: Vec<Arrival>,
}

/// The collectives of one group that have one kernel.
#[derive(Clone, Default)]
struct Series {
    /// By their ends.
    open: VecDeque<Instance>,
    /// The end of the last that each member has joined.
    joined: FxHashMap<ProcessId, Nanos>,
}

/// The collectives that are over.
#[derive(Clone, Default)]
pub(crate) struct Settled {
    pub tallies: FxHashMap<CollectivePlace, CollectiveTally>,
    /// The rank that was last the latest, with the shares of its causes. It stays behind until the others must stop.
    straggler: Option<(ProcessId, Vec<Cost>)>,
}

#[derive(Default)]
pub(crate) struct Collectives {
    since_last: FxHashMap<ProcessId, Blame>,
    /// By job, group and kernel.
    series: FxHashMap<(String, CommId, NameId), Series>,
    settled: Settled,
}

/// How many of the ranks of `job` that the trace has are in `group`.
fn size_of(job: &str, group: CommId, definitions: &Definitions) -> usize {
    let mut members = Vec::from_iter(RankRun::unpack(&definitions.communicators[group].members));
    members.sort_unstable();
    let ranks = definitions.processes.iter().filter_map(|(_, it)| it.rank.filter(|_| it.job == job));
    ranks.filter(|rank| members.is_empty() || members.binary_search(rank).is_ok()).count()
}

impl Collectives {
    /// A process's device has been idle, for these causes.
    pub fn idled(&mut self, process: ProcessId, costs: impl IntoIterator<Item = Cost>) {
        add_blame(self.since_last.entry(process).or_default(), costs);
    }

    pub fn command(&mut self, command: &Command, definitions: &Definitions) {
        let Some(run) = busy_run(command).filter(|_| !command.paused) else { return };
        let (&Command { origin, name, bytes, .. }, ns) = (command, run.end - run.start);
        let process = definitions.process_of(origin.thread);
        let since_last = self.since_last.entry(process).or_default();
        let Some(group) = command.group else {
            return add_blame(since_last, [(origin.thread, Activity::Device(command.kind, name), ns as f64)]);
        };
        let place =
            CollectivePlace { thread: origin.thread, group, name, site: origin.site, stack: origin.stack };
        let arrival = Arrival { place, process, ns, before: std::mem::take(since_last) };
        let tally = self.settled.tallies.entry(place).or_default();
        tally.count += 1;
        add(&mut tally.total_ns, ns);
        add(&mut tally.bytes, bytes.known().unwrap_or(0));

        let about = &definitions.processes[process];
        if about.rank.is_none() {
            return;
        }
        let Series { open, joined } = self.series.entry((about.job.clone(), group, name)).or_default();
        while let Some(instance) = open.pop_front_if(|it| it.end.saturating_add(PATIENCE_NS) < origin.time) {
            self.settled.add(&instance);
        }
        let slack = if group.is_some() { KNOWN_SLACK_NS } else { SLACK_NS + ns / SLACK_PARTS };
        let joined = joined.entry(process).or_default();
        let first = open.partition_point(|it| it.end <= run.end.saturating_sub(slack).max(*joined));
        let mut near = open.range(first..).take_while(|it| it.end <= run.end.saturating_add(slack));
        // Only a reduction is sure to have one size on all its members.
        let fits = |it: &Instance| it.bytes == bytes || !definitions.names[name].text.contains("Reduce");
        let at = near.position(fits).map(|skipped| first + skipped).unwrap_or_else(|| {
            let (at, size) =
                (open.partition_point(|it| it.end <= run.end), size_of(&about.job, group, definitions));
            open.insert(at, Instance { end: run.end, bytes, size, arrivals: Vec::new() });
            at
        });
        *joined = open[at].end.max(*joined);
        open[at].arrivals.push(arrival);
        if open[at].arrivals.len() >= open[at].size {
            open.remove(at).iter().for_each(|instance| self.settled.add(instance));
        }
    }

    /// The sums, with the collectives that still lack members.
    pub fn settled(&self) -> Settled {
        let mut open = Vec::from_iter(self.series.values().flat_map(|series| &series.open));
        open.sort_by_key(|instance| instance.end);
        let mut settled = self.settled.clone();
        open.into_iter().for_each(|instance| settled.add(instance));
        settled
    }

    pub fn fold(&mut self, folding: &Folding) {
        let is_folded = |arrival: &Arrival| folding.threads.contains_key(&arrival.place.thread);
        for Series { open, joined } in self.series.values_mut() {
            open.retain_mut(|instance| {
                let is_over = instance.arrivals.iter().any(is_folded);
                if is_over {
                    self.settled.add(instance);
                }
                instance.arrivals.iter_mut().for_each(|it| fold_blame(&mut it.before, folding));
                !is_over
            });
            joined.retain(|process, _| !folding.processes.contains_key(process));
        }
        self.series.retain(|_, series| !series.joined.is_empty());
        self.since_last.retain(|process, _| !folding.processes.contains_key(process));
        self.since_last.values_mut().for_each(|blame| fold_blame(blame, folding));
        self.settled.fold(folding);
    }
}

impl Settled {
    fn add(&mut self, Instance { arrivals, .. }: &Instance) {
        let by_length = || arrivals.iter().filter(|_| arrivals.len() > 1);
        let Some((last, first)) = by_length().min_by_key(|it| it.ns).zip(by_length().max_by_key(|it| it.ns))
        else {
            return;
        };
        let (shares, delay_ns) = self.explain(last, first);
        let tally = self.tallies.entry(last.place).or_default();
        (tally.last, tally.delay_ns) = (tally.last + 1, tally.delay_ns + delay_ns);
        for arrival in arrivals {
            let (tally, wait_ns) = (self.tallies.entry(arrival.place).or_default(), arrival.ns - last.ns);
            tally.matched += 1;
            add(&mut tally.matched_ns, arrival.ns);
            add(&mut tally.wait_ns, wait_ns);
            let costs =
                shares.iter().map(|&(thread, activity, share)| (thread, activity, share * wait_ns as f64));
            add_blame(&mut tally.blame, costs.filter(|_| wait_ns > 0));
        }
    }

    /// The shares of what made `last` later than `first`, and how much of that has happened since their last collectives.
    fn explain(&mut self, last: &Arrival, first: &Arrival) -> (Vec<Cost>, f64) {
        let mut theirs = FxHashMap::<Activity, f64>::default();
        costs_of(&first.before).for_each(|(_, activity, ns)| *theirs.entry(activity).or_default() += ns);
        let net = last.before.values().sum::<f64>() - theirs.values().sum::<f64>();
        let excess =
            |(thread, activity, ns): Cost| (thread, activity, ns - theirs.get(&activity).unwrap_or(&0.0));
        let mut shares = Vec::from_iter(costs_of(&last.before).map(excess).filter(|cost| cost.2 > 0.0));
        let (wait_ns, whole) = ((first.ns - last.ns) as f64, shares.iter().map(|cost| cost.2).sum::<f64>());
        shares.iter_mut().for_each(|cost| cost.2 /= whole);
        if net > wait_ns / 2.0 {
            self.straggler = Some((last.process, shares.clone()));
            return (shares, net.min(wait_ns));
        }
        let earlier = self.straggler.clone().filter(|(process, _)| *process == last.process);
        (earlier.map_or(vec![(last.place.thread, Activity::Unknown, 1.0)], |(_, shares)| shares), 0.0)
    }

    fn fold(&mut self, folding: &Folding) {
        self.straggler = None;
        self.tallies.values_mut().for_each(|tally| fold_blame(&mut tally.blame, folding));
        let rename = |it: CollectivePlace| CollectivePlace { thread: folding.thread(it.thread), ..it };
        rekey(&mut self.tallies, rename, |sums, more| sums.merge(&more));
    }
}

impl CollectiveTally {
    pub fn merge(&mut self, more: &Self) {
        add(&mut self.count, more.count);
        add(&mut self.bytes, more.bytes);
        add(&mut self.total_ns, more.total_ns);
        add(&mut self.matched, more.matched);
        add(&mut self.matched_ns, more.matched_ns);
        add(&mut self.wait_ns, more.wait_ns);
        add(&mut self.last, more.last);
        self.delay_ns += more.delay_ns;
        add_blame(&mut self.blame, costs_of(&more.blame));
    }
}
