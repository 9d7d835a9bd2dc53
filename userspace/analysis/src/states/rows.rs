//! Chooses the rows in which a run's threads and devices are shown, and names them.

use weft_proto::{Nanos, ProcessId, ThreadId};

use super::States;
use super::intervals::Track;
use crate::diagnosis::jobs::Job;
use crate::diagnosis::usage::Worker;

/// Past this many rows of hosts or of devices, each stands for a block of processes.
const MAX_ROWS: usize = 1024;
/// Up to this many threads, those of a job with ranks have a row each.
const MAX_RANK_THREADS: usize = 64;
/// A thread that lives for less than one part in this many of its job's longest life has no row of its own.
const LASTING_PARTS: u64 = 50;

pub(super) struct Row {
    pub label: String,
    pub tracks: Vec<Track>,
    /// Its first process, and how many it has.
    pub process: ProcessId,
    pub processes: u32,
    /// Its job's index.
    pub job: usize,
    /// It gathers threads that were too brief for rows of their own.
    pub is_brief: bool,
}

impl Row {
    /// What rows must share to be merged.
    fn kind(&self) -> (usize, bool, bool) {
        (self.job, self.is_device(), self.is_brief)
    }

    pub fn is_device(&self) -> bool {
        matches!(self.tracks[..], [Track::Device(..), ..])
    }
}

impl States<'_> {
    /// Each working process with its job's index, in the order of their ranks.
    fn workers(&self) -> Vec<(usize, &Worker)> {
        let jobs = self.jobs.all.iter().enumerate();
        let mut workers =
            Vec::from_iter(jobs.flat_map(|(job, it)| it.workers.iter().map(move |it| (job, it))));
        workers.retain(|(_, worker)| self.trace.selects(worker.process));
        workers.sort_by_key(|(job, worker)| (*job, self.trace.definitions().processes[worker.process].rank));
        workers
    }

    /// Such as `rank 3`, or `postgres 4711`.
    fn process_label(&self, job: usize, process: ProcessId) -> String {
        let process = &self.trace.definitions().processes[process];
        match (process.rank, self.jobs.all.iter().filter(|job| job.is_mpi).count()) {
            (Some(rank), ..=1) => format!("rank {rank}"),
            (Some(rank), _) => format!("job {} rank {rank}", job + 1),
            (None, _) => format!("{} {}", process.name, process.pid),
        }
    }

    fn lifetime(&self, thread: ThreadId) -> (Nanos, Nanos) {
        self.recording.timelines().lives.get(thread.index()).and_then(|life| life.span).unwrap_or_default()
    }

    fn life_ns(&self, thread: ThreadId) -> Nanos {
        let (from, to) = self.lifetime(thread);
        to.saturating_sub(from)
    }

    /// For each job, the life that a thread needs to have a row of its own.
    fn least_lives(&self) -> Vec<Nanos> {
        let longest =
            |job: &Job| job.workers.iter().flat_map(|it| &it.threads).map(|&it| self.life_ns(it)).max();
        self.jobs.all.iter().map(|job| longest(job).unwrap_or(0) / LASTING_PARTS).collect()
    }

    /// The working threads that live for `least_ns`, oldest first, and then the others. A rank has one of the former.
    fn threads_of(&self, worker: &Worker, least_ns: Nanos) -> (Vec<ThreadId>, Vec<ThreadId>) {
        let mut threads = worker.threads.clone();
        threads.sort_by_key(|&thread| self.lifetime(thread));
        let is_rank = self.trace.definitions().processes[worker.process].rank.is_some();
        threads
            .iter()
            .partition(|&&thread| self.life_ns(thread) >= least_ns || is_rank && thread == threads[0])
    }

    fn row_of(&self, label: String, job: usize, process: ProcessId, threads: &[ThreadId]) -> Row {
        Row {
            label,
            tracks: threads.iter().copied().map(Track::Thread).collect(),
            process,
            processes: 1,
            job,
            is_brief: false,
        }
    }

    /// A row for each of `threads` of `process`.
    fn thread_rows(&self, job: usize, process: ProcessId, threads: &[ThreadId]) -> Vec<Row> {
        let (definitions, name) = (self.trace.definitions(), self.process_label(job, process));
        let row = |(number, &thread): (usize, &ThreadId)| {
            let own = &definitions.threads[thread].name;
            let label = match definitions.processes[process].name.starts_with(own) {
                _ if threads.len() == 1 => name.clone(),
                true => format!("{name}, thread {number}"),
                false => format!("{name}, thread {number} {own}"),
            };
            self.row_of(label, job, process, &[thread])
        };
        threads.iter().enumerate().map(row).collect()
    }

    fn device_rows(&self, job: usize, process: ProcessId) -> impl Iterator<Item = Row> {
        self.intervals.devices_of(process).map(move |device| Row {
            label: format!("{}, device {device}", self.process_label(job, process)),
            tracks: vec![Track::Device(process, device)],
            process,
            processes: 1,
            job,
            is_brief: false,
        })
    }

    /// A row for each thread if there are few, or else for each process or block of processes. Devices follow their
    /// hosts. Each other program of a whole system has one row.
    pub(super) fn overview_rows(&self) -> Vec<Row> {
        let (programs, workers): (Vec<_>, Vec<_>) =
            self.workers().into_iter().partition(|it| self.jobs.all[it.0].is_program);
        let least = self.least_lives();
        let threads: usize =
            workers.iter().map(|&(job, worker)| self.threads_of(worker, least[job]).0.len()).sum();
        let has_ranks = self.jobs.all.iter().any(|job| job.is_mpi && job.workers.len() > 1);
        let (mut rows, is_few) = (Vec::new(), threads <= if has_ranks { MAX_RANK_THREADS } else { MAX_ROWS });
        for members in workers.chunk_by(|a, b| a.0 == b.0) {
            let (job, mut all_brief) = (members[0].0, Vec::new());
            for &(_, worker @ &Worker { process, .. }) in members {
                let (lasting, brief) = self.threads_of(worker, least[job]);
                if is_few || lasting.is_empty() {
                    rows.extend(self.thread_rows(job, process, &lasting));
                    all_brief.extend(brief);
                } else {
                    rows.push(self.row_of(self.process_label(job, process), job, process, &worker.threads));
                }
                rows.extend(self.device_rows(job, process));
            }
            if !all_brief.is_empty() {
                let row = self.row_of(
                    format!("brief threads ({})", all_brief.len()),
                    job,
                    members[0].1.process,
                    &all_brief,
                );
                rows.push(Row { is_brief: true, ..row });
            }
        }
        for program in programs.chunk_by(|a, b| a.0 == b.0) {
            let (job, process) = (program[0].0, program[0].1.process);
            let label = match program.len() {
                1 => self.process_label(job, process),
                count => format!("{}, {count} processes", self.trace.definitions().processes[process].name),
            };
            let threads = Vec::from_iter(program.iter().flat_map(|(_, worker)| &worker.threads).copied());
            rows.push(self.row_of(label, job, process, &threads));
        }
        if rows.len() > MAX_RANK_THREADS {
            // Rows that are too thin to label would read as stripes.
            rows.sort_by_key(|row| row.kind());
        }
        let devices = rows.iter().filter(|row| row.is_device()).count();
        let block =
            |row: &Row| if row.is_device() { devices } else { rows.len() - devices }.div_ceil(MAX_ROWS);
        let alike = rows.chunk_by(|a, b| a.kind() == b.kind());
        alike.flat_map(|alike| alike.chunks(block(&alike[0]))).map(|block| self.merged(block)).collect()
    }

    fn merged(&self, rows: &[Row]) -> Row {
        let rank = |row: &Row| self.trace.definitions().processes[row.process].rank;
        let label = match (rows, rank(&rows[0]).zip(rank(&rows[rows.len() - 1]))) {
            ([only], _) => only.label.clone(),
            (_, Some((first, last))) => {
                format!("ranks {first}-{last}{}", if rows[0].is_device() { ", devices" } else { "" })
            }
            _ => format!("{} and {} more", rows[0].label, rows.len() - 1),
        };
        let tracks = rows.iter().flat_map(|row| &row.tracks).copied().collect();
        Row { label, tracks, processes: rows.len() as u32, ..rows[0] }
    }

    /// How many threads of the processes that are no ranks have no summary row, because they are too brief or too many.
    pub fn threads_without_summary(&self) -> usize {
        let is_plain = |process: ProcessId| self.trace.definitions().processes[process].rank.is_none();
        let threads = self
            .summarised()
            .filter(|(_, worker)| is_plain(worker.process))
            .map(|(_, worker)| worker.threads.len());
        threads.sum::<usize>()
            - self.summary_rows().iter().filter(|row| is_plain(row.process) && !row.is_device()).count()
    }

    /// The other programs of a whole system count only if it has no parallel job.
    fn summarised(&self) -> impl Iterator<Item = (usize, &Worker)> {
        let has_parallel_job = self.jobs.parallel_workers().next().is_some();
        self.workers().into_iter().filter(move |(job, _)| !has_parallel_job || !self.jobs.all[*job].is_plain)
    }

    /// A row for each rank's first thread, for each lasting thread of any other job, and for each device.
    pub(super) fn summary_rows(&self) -> Vec<Row> {
        let (mut rows, mut room, least) = (Vec::new(), MAX_ROWS, self.least_lives());
        for (job, worker) in self.summarised() {
            let mut threads = self.threads_of(worker, least[job]).0;
            match self.trace.definitions().processes[worker.process].rank {
                Some(_) => threads.truncate(1),
                None => {
                    threads.truncate(room);
                    room -= threads.len();
                }
            }
            rows.extend(self.thread_rows(job, worker.process, &threads));
            rows.extend(self.device_rows(job, worker.process));
        }
        rows
    }
}
