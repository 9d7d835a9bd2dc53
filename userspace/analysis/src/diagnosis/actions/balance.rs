//! Shares work evenly between ranks, or between the threads of a team. No work vanishes: what one loses, others gain.

use std::collections::{BTreeMap, BTreeSet};

use weft_model::WaitKind;
use weft_proto::*;

use super::{Proposal, code_of};
use crate::diagnosis::activity::Activity;
use crate::diagnosis::evidence::{CauseCosts, Evidence};
use crate::diagnosis::findings::wait_name;
use crate::diagnosis::naming::{Cost, Namer, Sense};
use crate::diagnosis::quality::{ranks_of, who_all};
use crate::units;

/// A thread can take on more of an activity if it has this share of the mean. Otherwise that is not code that it runs.
const LEAST_OWN_SHARE: f64 = 0.125;
/// Lateness that moves from one to another is told from jitter by its share of the run, and the length of a wait.
const LEAST_MOVING: f64 = 0.1;
const SHORTEST_MOVING_WAIT_NS: Nanos = 100_000;

/// The share of a thread's activity that is to be shared out.
pub(crate) type Chosen<'a> = &'a mut dyn FnMut(ThreadId, Activity) -> f64;

/// How some ranks or threads would share their work.
#[derive(Default)]
pub(crate) struct Sharing {
    pub cuts: Vec<Cost>,
    /// The waits that uneven work has caused, by cause.
    causes: Vec<Cost>,
    /// What evening out the totals takes from the run, what evening out each step does besides, and how much of that
    /// the cuts have.
    fixed_ns: f64,
    moving_ns: f64,
    counted_moving_ns: f64,
    /// The part of `fixed_ns` that is the mean wait at barriers. The cuts can miss it, since they change every step of
    /// an activity alike, and the phases between the calls of one wrapper are one activity.
    pub at_barriers_ns: f64,
    /// The processes with much more than their share, and the largest total over the mean.
    late: BTreeSet<ProcessId>,
    overload: f64,
}

impl Sharing {
    /// What evening out each step might gain, beyond the cuts.
    pub fn beyond_ns(&self) -> f64 {
        (self.moving_ns - self.counted_moving_ns).max(0.0)
    }
}

/// One party's time in one activity: all of it, and the part that is to be shared out.
#[derive(Clone, Copy)]
struct Load {
    party: usize,
    whole_ns: f64,
    chosen_ns: f64,
}

impl Evidence<'_> {
    /// Whether `activity` is work that another rank or thread could do. A plain sleep stands for such work.
    pub(crate) fn is_work(&self, activity: Activity) -> bool {
        match activity {
            Activity::Compute { .. } | Activity::Device(..) => true,
            Activity::Blocked(call) => self.name_of(call).ends_with("sleep"),
            _ => false,
        }
    }

    /// A thread's work. That of a process's devices goes with its first thread.
    fn work_of(
        &self,
        thread: ThreadId,
        devices: &BTreeMap<ThreadId, Vec<(Activity, f64)>>,
    ) -> Vec<(Activity, f64)> {
        let on_devices = devices.get(&thread).into_iter().flatten().copied();
        self.work.of_thread(thread).filter(|it| self.is_work(it.0)).chain(on_devices).collect()
    }

    /// The measured time of each worker's device commands that do not communicate, under its first thread.
    pub(super) fn device_work(&self) -> BTreeMap<ThreadId, Vec<(Activity, f64)>> {
        let mut work: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let commands = self.sums.devices.commands.iter();
        let measured = commands.filter(|(key, _)| key.timing > Some(Timing::Bound) && !key.communicates);
        for (key, tally) in BTreeMap::from_iter(measured) {
            let Some(worker) = self.worker(key.process) else { continue };
            let own = work.entry(worker.threads[0]).or_default();
            crate::diagnosis::activity::add_to(
                own,
                Activity::Device(key.kind, key.name),
                tally.device_ns as f64,
            );
        }
        work
    }

    /// Shares the work of `parties`, each of which is some threads, whose waits for each other have the causes `costs`.
    /// Those at barriers have the causes `at_barriers`.
    fn share(
        &self,
        parties: &[&[ThreadId]],
        [costs, at_barriers]: [&CauseCosts; 2],
        chosen: Chosen,
    ) -> Sharing {
        let (mut sharing, count) = (Sharing::default(), parties.len() as f64);
        // By activity: what it has cost, the time by which it has made others late, and its cost at barriers.
        let mut blamed: BTreeMap<_, [f64; 3]> = BTreeMap::new();
        for (&id, cost) in costs {
            let delay = &self.delays.causes[id as usize];
            let share =
                if self.is_work(delay.activity) { chosen(delay.thread, delay.activity) } else { continue };
            sharing.causes.push((delay.thread, delay.activity, cost * share));
            let more = [*cost, delay.excess_ns, at_barriers.get(&id).copied().unwrap_or(0.0)];
            let sums = blamed.entry(delay.activity).or_default();
            sums.iter_mut().zip(more).for_each(|(sum, ns)| *sum += ns * share);
        }
        let devices =
            if parties.len() == self.workers().len() { self.device_work() } else { BTreeMap::new() };
        let mut loads: BTreeMap<_, Vec<Load>> = BTreeMap::new();
        for (party, threads) in parties.iter().enumerate() {
            for (thread, (activity, whole_ns)) in
                threads.iter().flat_map(|&id| self.work_of(id, &devices).into_iter().map(move |it| (id, it)))
            {
                // A rank takes as long as its busiest thread.
                let (load, all) = (
                    Load { party, whole_ns, chosen_ns: whole_ns * chosen(thread, activity) },
                    loads.entry(activity).or_default(),
                );
                match all.last_mut().filter(|last| last.party == party) {
                    Some(last) if last.whole_ns < whole_ns => *last = load,
                    Some(_) => {}
                    None => all.push(load),
                }
            }
        }
        let (mut totals, mut levels) = (vec![0.0; parties.len()], Vec::new());
        for (activity, mut loads) in loads {
            loads.iter().for_each(|load| totals[load.party] += load.whole_ns);
            let sum = |loads: &[Load]| loads.iter().map(|load| load.chosen_ns).sum::<f64>();
            let least = LEAST_OWN_SHARE * sum(&loads) / count;
            loads.retain(|load| load.whole_ns > least);
            // Those that lack it take their part of it while they would have waited.
            let [cost, excess, _] = blamed.get(&activity).copied().unwrap_or_default();
            let mean = sum(&loads) / loads.len().max(1) as f64;
            let level = mean - mean.min(excess).min(cost) * (1.0 - loads.len() as f64 / count);
            if cost > 0.0 {
                sharing.fixed_ns += loads.iter().map(|load| load.chosen_ns - level).fold(0.0, f64::max);
            }
            levels.push((activity, loads, level));
        }
        let [cost, _, barrier_cost] =
            [0, 1, 2].map(|part| blamed.values().map(|sums| sums[part]).sum::<f64>());
        sharing.fixed_ns = sharing.fixed_ns.min(cost);
        sharing.moving_ns = (cost / count - sharing.fixed_ns).max(0.0);
        sharing.at_barriers_ns = sharing.fixed_ns.min(barrier_cost / count);
        let moving_ns = barrier_cost / count - sharing.fixed_ns;
        sharing.counted_moving_ns =
            if moving_ns >= LEAST_MOVING * self.run_ns() as f64 { moving_ns } else { 0.0 };
        let mut relief = vec![0.0; parties.len()];
        for (activity, loads, level) in levels {
            let moving = blamed
                .get(&activity)
                .map_or(0.0, |sums| sharing.counted_moving_ns * sums[2] / barrier_cost.max(1.0));
            for Load { party, whole_ns, chosen_ns } in loads {
                relief[party] += (chosen_ns - level).max(0.0);
                // A cut takes the same share of each step, and the late steps add up to what is left plus `moving`.
                let left_ns = whole_ns - (chosen_ns - level);
                let share = (chosen_ns - level + moving * left_ns / (left_ns + moving).max(1.0)) / whole_ns;
                for &thread in parties[party] {
                    let is_device = matches!(activity, Activity::Device(..)) && thread == parties[party][0];
                    let ns = if is_device { whole_ns } else { self.work.on(thread, activity) };
                    sharing.cuts.extend((ns > 0.0).then_some((thread, activity, ns * share)));
                }
            }
        }
        let most = relief.iter().copied().fold(0.0, f64::max);
        let late = parties.iter().zip(relief).filter(|(_, ns)| *ns >= most / 2.0);
        sharing.late = late.map(|(threads, _)| self.definitions.process_of(threads[0])).collect();
        sharing.overload =
            totals.iter().copied().fold(0.0, f64::max) * count / totals.iter().sum::<f64>().max(1.0);
        sharing
    }

    /// The causes of the waits that are `wanted`, and of those among them at which all wait long for the last.
    fn imbalance(&self, wanted: impl Fn(WaitKind, FunctionId) -> bool) -> [CauseCosts; 2] {
        use WaitKind::*;
        let mut at_barriers = CauseCosts::new();
        for (place, tally) in
            self.delays.tallies.iter().filter(|(place, _)| wanted(place.kind, place.function))
        {
            let (count, ns) = tally.sums(|thread| self.has(thread));
            if matches!(place.kind, WaitAtNxn | WaitAtBarrier | OmpBarrier)
                && ns >= count * SHORTEST_MOVING_WAIT_NS
            {
                self.add_costs(&mut at_barriers, tally);
            }
        }
        [self.causes_of(wanted), at_barriers]
    }

    pub(crate) fn share_between_ranks(&self, chosen: Chosen) -> Option<Sharing> {
        let parties = Vec::from_iter(self.workers().iter().map(|worker| &worker.threads[..]));
        let costs = self.imbalance(|kind, _| kind.api() == Api::Mpi);
        (self.job().is_mpi && parties.len() > 1).then(|| self.share(&parties, costs.each_ref(), chosen))
    }

    pub(crate) fn share_between_threads(&self, chosen: Chosen) -> Option<Sharing> {
        let costs = self.imbalance(|kind, function| {
            matches!(wait_name(kind, &self.definitions.functions[function]), "omp_barrier" | "omp_task_wait")
        });
        let mut by_process: BTreeMap<_, [CauseCosts; 2]> = BTreeMap::new();
        for (part, (id, cost)) in
            [0, 1].into_iter().flat_map(|part| costs[part].iter().map(move |it| (part, it)))
        {
            let process = self.definitions.process_of(self.delays.causes[*id as usize].thread);
            by_process.entry(process).or_default()[part].insert(*id, *cost);
        }
        let teams = by_process.into_iter().filter_map(|(process, costs)| {
            let parties = Vec::from_iter(self.worker(process)?.threads.chunks(1));
            (parties.len() > 1).then(|| self.share(&parties, costs.each_ref(), chosen))
        });
        let mut sharing = teams.reduce(|mut all, team| {
            all.cuts.extend(team.cuts);
            all.causes.extend(team.causes);
            all.late.extend(team.late);
            Sharing {
                fixed_ns: all.fixed_ns.max(team.fixed_ns),
                moving_ns: all.moving_ns.max(team.moving_ns),
                counted_moving_ns: all.counted_moving_ns.max(team.counted_moving_ns),
                ..all
            }
        })?;
        // Another rank may be what holds the job up.
        sharing.at_barriers_ns *= f64::from(self.workers().len() == 1);
        Some(sharing)
    }

    /// The proposal of `sharing`, whose `text` gets the code that is most to blame.
    fn balance(
        &self,
        sharing: Sharing,
        namer: &mut Namer,
        text: impl Fn(&Sharing, &str) -> String,
    ) -> Option<Proposal> {
        let cause = namer.causes(&sharing.causes, Sense::Excess).into_iter().next()?;
        let (text, beyond_ns) = (text(&sharing, &code_of(&cause)), sharing.beyond_ns());
        let mut proposal = Proposal::new("balance", text, sharing.cuts).at_cause(&cause);
        proposal.action.ranks = ranks_of(sharing.late.into_iter(), self.definitions);
        Some(Proposal {
            estimate_ns: sharing.fixed_ns + sharing.counted_moving_ns,
            known_ns: sharing.at_barriers_ns,
            spread: [0.7, 1.15],
            beyond_ns,
            answers: &["master_bottleneck"],
            yields_to: &["bind", "threads", "neighbour", "overlap", "lock", "straggler"],
            ..proposal
        })
    }

    pub(super) fn balance_ranks(&self, namer: &mut Namer) -> Option<Proposal> {
        self.balance(self.share_between_ranks(&mut |_, _| 1.0)?, namer, |sharing, code| {
            let (who, is_one) = (who_all(&sharing.late, self.definitions), sharing.late.len() == 1);
            let how = match sharing.overload - 1.0 {
                _ if sharing.counted_moving_ns > sharing.fixed_ns => {
                    return format!("Share each step's work evenly between the ranks: they take turns to be late, mostly in {code}.");
                }
                more @ 0.05.. if is_one => format!("has {} more than the mean", units::percent(more)),
                more @ 0.05.. => format!("have up to {} more than the mean", units::percent(more)),
                _ => format!("keep{} others waiting", if is_one { "s" } else { "" }),
            };
            format!("Share the work evenly between the ranks: {who} {how}, mostly in {code}.")
        })
    }

    pub(super) fn balance_threads(&self, namer: &mut Namer) -> Option<Proposal> {
        let uses = |words: &[&str]| {
            self.calls()
                .any(|(_, function, ..)| words.iter().any(|word| self.name_of(function).contains(word)))
        };
        self.balance(self.share_between_threads(&mut |_, _| 1.0)?, namer, |_, code| {
            let how = if uses(&["_task"]) {
                "Split its longest tasks, or start them first."
            } else if uses(&["dynamic", "guided", "dispatch"]) {
                "Hand it out in smaller chunks, or the longest first."
            } else if uses(&["_runtime"]) {
                "Its loop takes its schedule from OMP_SCHEDULE: try dynamic, or smaller chunks."
            } else {
                "If it is a loop, give it schedule(dynamic)."
            };
            format!("Share the work in {code} evenly between the threads. {how}")
        })
    }
}
