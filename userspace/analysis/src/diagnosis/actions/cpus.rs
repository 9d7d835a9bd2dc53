//! Remedies for threads that wait for a CPU: a binding, fewer threads, or moving a neighbour away.

use std::collections::{BTreeMap, BTreeSet};

use weft_proto::*;

use super::{Proposal, most_for_a_thread, scaled};
use crate::diagnosis::activity::Activity;
use crate::diagnosis::evidence::Evidence;
use crate::diagnosis::naming::Cost;
use crate::diagnosis::quality::who;

/// Threads that share a CPU sleep and wake at each barrier. This much of the runtime's time goes once they do not.
const HANDOVER_SHARE: f64 = 0.9;
/// What an MPI call and its data take at most, on a host that has a CPU for each rank.
const SLOW_CALL_NS: f64 = 10_000.0;
const SLOW_NS_PER_BYTE: f64 = 1.0;
/// A thread runs an activity if it has this share of the longest time that one does.
const LEAST_OWN_SHARE: f64 = 0.1;

impl Evidence<'_> {
    fn uses_openmp(&self) -> bool {
        self.workers().iter().any(|worker| worker.split.openmp_ns > 0 && worker.split.threads > 1)
    }

    /// The job's threads and the CPUs of the host that has most threads for each.
    fn most_crowded_host(&self) -> (usize, usize) {
        let mut threads = BTreeMap::<_, usize>::new();
        for worker in self.workers() {
            *threads.entry(self.definitions.processes[worker.process].host_id()).or_default() +=
                worker.split.threads as usize;
        }
        let hosts =
            threads.into_iter().map(|(host, threads)| (threads, self.definitions.hosts[host].cpus.len()));
        hosts.filter(|host| host.1 > 0).max_by(|a, b| (a.0 * b.1).cmp(&(b.0 * a.1))).unwrap_or_default()
    }

    fn is_short_of_cpus(&self) -> bool {
        let (threads, cpus) = self.most_crowded_host();
        threads > cpus || !self.crowded_pinnings().is_empty()
    }

    /// What each thread gains, where a host has fewer CPUs than threads that run an activity. It is negative.
    fn share_of_the_rest(&self) -> Vec<Cost> {
        let mut alike: BTreeMap<_, Vec<Cost>> = BTreeMap::new();
        for cost in self.time_in(|activity| matches!(activity, Activity::Compute { .. })) {
            alike.entry((self.host_of(cost.0).id, cost.1)).or_default().push(cost);
        }
        let added = alike.into_values().flat_map(|costs| {
            let most = costs.iter().map(|cost| cost.2).fold(0.0, f64::max);
            let threads = costs.iter().filter(|cost| cost.2 >= LEAST_OWN_SHARE * most).count();
            let for_each_cpu = threads as f64 / self.host_of(costs[0].0).cpus.len().max(1) as f64;
            scaled(costs, (1.0 - for_each_cpu).min(0.0))
        });
        added.filter(|cost| cost.2 < 0.0).collect()
    }

    /// A rank spins in a call for as long as a peer that has joined it lacks a CPU. This is the time in MPI beyond what
    /// the calls' data can explain.
    fn spinning_in_mpi(&self) -> Vec<Cost> {
        let mut sums = BTreeMap::<_, [f64; 2]>::new();
        for (thread, function, _, calls) in self.calls() {
            if matches!(
                self.definitions.functions[function].role(),
                Role::PointToPoint | Role::Wait | Role::Collective
            ) {
                let [taken, needed] = sums.entry((thread, Activity::Library(function))).or_default();
                *taken += calls.total_ns.saturating_sub(calls.wait_ns) as f64;
                *needed += calls.count as f64 * SLOW_CALL_NS + calls.bytes as f64 * SLOW_NS_PER_BYTE;
            }
        }
        let cuts = sums.into_iter().filter(|(_, [taken, needed])| taken > needed);
        let cut = |((thread, activity), [taken, needed]): (_, [f64; 2])| {
            (thread, activity, self.work.on(thread, activity) * (1.0 - needed / taken))
        };
        cuts.map(cut).collect()
    }

    pub(super) fn give_each_thread_a_cpu(&self) -> Option<Proposal> {
        let (is_short, usage) = (self.is_short_of_cpus(), &self.sums.usage.threads);
        let is_own = |process: ProcessId| match process.is_some() {
            true => self.worker(process).is_some(),
            // Without root, the holder is not known.
            false => is_short && self.definitions.hosts.iter().any(|(_, host)| !host.wakes),
        };
        let mut cuts =
            self.time_in(|activity| matches!(activity, Activity::Preempted(holder) if is_own(holder)));
        // A runtime's own threads, such as those of a device that is the CPU, are not for the user to place.
        let lost = self.working_threads().flat_map(|(_, thread)| &thread.analysed.preempted);
        let lost =
            lost.filter(|(holder, _)| holder.is_some() && is_own(self.definitions.process_of(**holder)));
        let is_worker =
            |id: ThreadId| self.job().is_plain || usage.get(id.index()).is_some_and(|it| it.works);
        let to_workers = lost.map(|(holder, ns)| ns.1 as f64 * if is_worker(*holder) { 1.0 } else { -1.0 });
        if cuts.is_empty() || to_workers.sum::<f64>() < 0.0 {
            return None;
        }
        let (threads, cpus) = self.most_crowded_host();
        let in_runtime = self.time_in(|activity| {
            matches!(activity, Activity::Library(id) if !id.is_some() || self.definitions.functions[id].api() == Api::Openmp)
        });
        let (lost_ns, added) = (most_for_a_thread(&cuts), self.share_of_the_rest());
        let computed = self.time_in(|activity| matches!(activity, Activity::Compute { .. }));
        let needed_ns = most_for_a_thread(&[computed, scaled(added.clone(), -1.0)].concat());
        cuts.extend(added);
        if is_short {
            cuts.extend(scaled(in_runtime, HANDOVER_SHARE).into_iter().chain(self.spinning_in_mpi()));
        }
        let (kind, text) = match self.crowded_pinnings().into_iter().max_by_key(|(_, threads)| *threads) {
            Some(((_, binding), sharers)) => ("bind", self.unpin(binding, sharers)),
            None if threads > cpus => ("threads", self.run_fewer(threads, cpus)),
            None if self.working_threads().any(|(id, _)| self.pinning(id).is_none()) => ("bind", self.pin()),
            None => {
                ("bind", "Bind the threads to CPUs that do not overlap: they wait for each other's.".into())
            }
        };
        Some(Proposal {
            estimate_ns: lost_ns.min(self.run_ns() as f64 - needed_ns),
            spread: [0.7, 1.15],
            answers: &["shared_core", "oversubscription", "cpu_starved", "migrations", "low_efficiency"],
            ..Proposal::new(kind, text, cuts)
        })
    }

    fn unpin(&self, binding: &[u32], sharers: usize) -> String {
        let processes =
            Vec::from_iter(self.workers().iter().map(|it| &self.definitions.processes[it.process]));
        let threads = self.workers().iter().map(|worker| worker.split.threads).max().unwrap_or(1);
        let places = ["OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"];
        let chosen =
            places.into_iter().find(|name| processes.iter().any(|it| it.variables.contains_key(*name)));
        let is_primary = |value: &String| ["master", "primary"].contains(&value.to_lowercase().as_str());
        let binds_to_one =
            processes.iter().any(|it| it.variables.get("OMP_PROC_BIND").is_some_and(is_primary));
        // The usual values of OMP_PLACES follow the CPUs that the process was given.
        let lists_cpus = |name: &&str| {
            processes
                .iter()
                .filter_map(|it| it.variables.get(*name))
                .any(|value| value.contains(char::is_numeric))
        };
        let how = match chosen.filter(lists_cpus) {
            _ if binds_to_one && self.uses_openmp() => "Set OMP_PROC_BIND=spread.".into(),
            Some(variable) if self.uses_openmp() => format!("List more CPUs in {variable}, or unset it."),
            _ if self.job().is_mpi && threads > 1 => format!(
                "Give each rank {threads} cores, as with mpirun --map-by slot:PE={threads} or --bind-to none, or srun -c {threads}."
            ),
            _ if self.job().is_mpi => "Map each rank to a core of its own, or use --bind-to none.".into(),
            _ => "Widen the job's affinity, as taskset or its cpuset gives it.".into(),
        };
        let cpus = Vec::from_iter(binding.iter().take(8).map(u32::to_string)).join(", ");
        let s = if binding.len() == 1 { "" } else { "s" };
        format!("Give each thread a CPU of its own: {sharers} threads are bound to CPU{s} {cpus}. {how}")
    }

    fn run_fewer(&self, threads: usize, cpus: usize) -> String {
        let team = self.workers().iter().map(|worker| worker.split.threads as usize).max().unwrap_or(1);
        let fitting = team * cpus / threads;
        let how = match self.job().is_mpi {
            _ if self.uses_openmp() && fitting > 0 => format!("Set OMP_NUM_THREADS={fitting}."),
            true => format!("Start at most {} ranks on it.", (cpus / team).max(1)),
            false => format!("Run {cpus} at a time."),
        };
        format!("Run no more threads than there are CPUs: {threads} share a host's {cpus}. {how}")
    }

    fn pin(&self) -> String {
        // PyTorch's ranks have launchers of their own.
        let calls_mpi = self.definitions.functions.iter().any(|(_, it)| it.api() == weft_proto::Api::Mpi);
        let how = match self.job().is_mpi && calls_mpi {
            _ if self.uses_openmp() => " Set OMP_PROC_BIND=spread.",
            true => " Use mpirun --bind-to core, or srun --cpu-bind=cores.",
            false => "",
        };
        format!("Bind each thread to a CPU of its own: the scheduler put several on one.{how}")
    }

    pub(super) fn move_neighbour(&self) -> Option<Proposal> {
        let (processes, mut launchers) = (&self.definitions.processes, BTreeSet::new());
        for worker in self.workers() {
            for process in self.ancestry(worker.process) {
                if !launchers.insert(process) {
                    break;
                }
            }
        }
        let is_unnamed =
            !self.is_short_of_cpus() && self.definitions.hosts.iter().any(|(_, host)| !host.wakes);
        let is_neighbour = |id: ProcessId| match id.is_some() {
            true => {
                !launchers.contains(&id) && !processes[id].kernel_thread && !self.definitions.is_recorder(id)
            }
            false => is_unnamed,
        };
        let mut by_name: BTreeMap<_, Vec<Cost>> = BTreeMap::new();
        for mut cost in
            self.time_in(|activity| matches!(activity, Activity::Preempted(id) if is_neighbour(id)))
        {
            let Activity::Preempted(holder) = cost.1 else { continue };
            // A holder that cannot be named may have been the recorder.
            cost.2 = (cost.2
                - if holder.is_some() { 0.0 } else { self.host_of(cost.0).recorder_cpu_ns as f64 })
            .max(0.0);
            by_name.entry(&processes[holder].name).or_default().push(cost);
        }
        let total = |cuts: &Vec<Cost>| cuts.iter().map(|cut| cut.2).sum::<f64>();
        let (name, cuts) = by_name.into_iter().max_by(|a, b| total(&a.1).total_cmp(&total(&b.1)))?;
        let holders =
            cuts.iter().filter_map(|cut| if let Activity::Preempted(id) = cut.1 { Some(id) } else { None });
        let holders = Vec::from_iter(BTreeSet::from_iter(holders));
        let neighbour = match holders[..] {
            [only] if !only.is_some() => "other processes".into(),
            [only] if processes[only].rank.is_none() => who(only, self.definitions),
            ref all => format!("{name} ({} process{})", all.len(), if all.len() == 1 { "" } else { "es" }),
        };
        let (kind, answers, text): (_, &[_], _) = if !self.job().is_program
            && holders.iter().all(|&id| self.owns(id))
        {
            let text = format!(
                "Give the job more CPUs: its threads share theirs with {neighbour}, which it starts itself."
            );
            ("threads", &["oversubscription"], text)
        } else {
            let text =
                format!("Keep {neighbour} off the job's CPUs, or ask for CPUs that the job has to itself.");
            ("neighbour", &["noisy_neighbour", "cpu_starved"], text)
        };
        Some(Proposal { spread: [0.75, 1.15], answers, ..Proposal::new(kind, text, cuts) })
    }
}
