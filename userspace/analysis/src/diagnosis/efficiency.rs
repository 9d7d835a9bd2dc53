//! The POP efficiency metrics.

use weft_proto::{Definitions, Nanos};

use super::activity::ratio;
use super::jobs::Job;
use super::usage::{Usage, Worker};
use crate::summary::Efficiency;

pub(crate) fn efficiency(usage: &Usage, job: &Job, definitions: &Definitions) -> Efficiency {
    let Job { ref workers, run_ns, is_mpi: mpi, .. } = *job;
    let has_rank = |worker: &&Worker| definitions.processes[worker.process].rank.is_some();
    let workers: Vec<_> = workers.iter().filter(|worker| !mpi || has_rank(worker)).collect();
    // The ranks of folded jobs share rows, so the balance between them is unknown.
    let is_folded = mpi && workers.iter().any(|worker| definitions.processes[worker.process].pid == 0);
    let is_one_program = !is_folded && !job.is_plain && !job.is_rest;
    // An imported trace does not say when a thread slept.
    if !is_one_program
        || definitions.is_imported()
        || run_ns == 0
        || workers.iter().any(|worker| worker.elapsed_ns == 0)
    {
        return Efficiency::default();
    }
    // Where gaps hide some of a process's time, its shares of the rest stand for the whole.
    let share =
        |worker: &Worker, ns: Nanos| ratio(ns, if worker.hidden_ns > 0 { worker.elapsed_ns } else { run_ns });
    let threads: u32 = workers.iter().map(|worker| worker.split.threads).sum();
    let per_thread = workers.iter().flat_map(|worker| {
        worker.threads.iter().map(|id| share(worker, usage.threads[id.index()].analysed.useful()))
    });
    let per_process = workers.iter().map(|worker| share(worker, worker.elapsed_ns - worker.in_mpi_ns));
    let busiest = workers.iter().map(|worker| share(worker, worker.most_useful_ns)).fold(0.0, f64::max);
    let mean_and_most = |sum: f64, most: f64, count: usize| {
        let mean = (sum / count as f64).min(1.0);
        (mean, most.clamp(mean, 1.0))
    };
    let of_threads = mean_and_most(per_thread.sum(), busiest, threads as usize);
    let of_processes =
        mean_and_most(per_process.clone().sum(), per_process.fold(0.0, f64::max), workers.len());
    let (mean, most) = if mpi { of_processes } else { of_threads };
    let hybrid = mpi && threads as usize > workers.len();
    let parallel = if hybrid { of_threads.0.min(mean) } else { mean };
    Efficiency {
        parallel: Some(parallel),
        load_balance: over(mean, most),
        communication: Some(most),
        process: hybrid.then_some(mean),
        thread: over(parallel, mean).filter(|_| hybrid),
        ..Default::default()
    }
}

/// Splits the communication efficiency of an MPI job, of whose `run_ns` an ideal network would save `saved_ns`.
pub(crate) fn split_communication(efficiency: &mut Efficiency, saved_ns: Nanos, run_ns: Nanos) {
    if let Some(communication) = efficiency.communication {
        let ideal = (1.0 - ratio(saved_ns, run_ns)).max(communication);
        (efficiency.serialisation, efficiency.transfer) = (over(communication, ideal), Some(ideal));
    }
}

fn over(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| part / whole)
}
