//! One moment of a job. Its serialised form is what `weft top --format json` prints, and what the nodes of
//! a job send to be merged.

use serde::{Deserialize, Serialize};

/// What a job did in the last interval, and what it is doing now.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Snapshot {
    /// The version of its JSON form.
    pub schema: u32,
    /// The time since the attach.
    pub watched_ns: u64,
    /// The time since the snapshot before, which shares and rates refer to.
    pub interval_ns: u64,
    /// Ranks first, in order.
    pub processes: Vec<Process>,
    /// How fast the main loop turns.
    pub main_loop: Option<Rate>,
    /// Library calls, hottest first.
    pub calls: Vec<Hot>,
    /// Device kernels, hottest first.
    pub kernels: Vec<Hot>,
    /// Files, hottest first.
    pub files: Vec<Hot>,
    /// The one that would have gained most since the attach.
    pub action: Option<Action>,
    /// The costliest since the attach.
    pub finding: Option<Finding>,
    /// What the reader should know about its quality.
    pub notes: Vec<String>,
}

/// One process of the job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Process {
    /// Its host's name.
    pub host: String,
    /// Its id on that host.
    pub pid: u32,
    /// Its world rank.
    pub rank: Option<u32>,
    /// The size of its MPI job, or 0.
    pub world_size: u32,
    /// Its program's name.
    pub name: String,
    /// Where its time went.
    pub time: Option<Shares>,
    /// The cores that its threads used.
    pub on_cpu: Option<f64>,
    /// The cores that they waited for.
    pub runnable: Option<f64>,
    /// How many of its threads waited for storage, on average.
    pub storage: Option<f64>,
    /// The same for a lock, a pipe or a server.
    pub held_up: Option<f64>,
    /// It has no MPI, OpenMP or OpenCL runtime.
    pub is_plain: bool,
    /// Its scheduler state, with its system call.
    pub state: String,
    /// The library call that it is in.
    pub call: Option<Call>,
    /// Outermost first, down to the caller of `call`.
    pub stack: Vec<String>,
}

/// Where a process's time went. They sum to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Shares {
    /// In the program's own code.
    pub compute: f64,
    /// In MPI.
    pub mpi: f64,
    /// In the OpenMP runtime.
    pub openmp: f64,
    /// In OpenCL.
    pub opencl: f64,
    /// Waiting for a CPU or asleep. Only a plain process has this apart.
    pub off_cpu: f64,
    /// They come from stacks, since no call of the process was traced.
    pub estimated: bool,
}

/// A library call that has not returned.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Call {
    /// Its function.
    pub name: String,
    /// Where it was made.
    pub site: String,
    /// How long it has been seen to last.
    pub for_ns: u64,
    /// Its entry was not seen, so its arguments are unknown, and it may have been left and entered again.
    pub from_stack: bool,
    /// The ranks that it waits for.
    pub waits_for: Vec<u32>,
    /// Whatever else it waits for.
    pub also_for: Vec<String>,
}

/// How fast a loop turns.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Rate {
    /// The function that holds the loop.
    pub function: String,
    /// Its iterations a second.
    pub iterations_per_s: f64,
}

/// A call, kernel or file, summed over processes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Hot {
    /// Its name.
    pub name: String,
    /// How often it ran in the interval.
    pub count: u64,
    /// How long that took.
    pub total_ns: u64,
}

/// A finding of the report so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Finding {
    /// Its rule's name.
    pub kind: String,
    /// Its title.
    pub text: String,
    /// The time that it has cost.
    pub cost_ns: u64,
}

/// An action of the report so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Action {
    /// Such as `balance`.
    pub kind: String,
    /// What to do, and why.
    pub text: String,
    /// Its estimated gain, as a share of the run.
    pub gain: f64,
}

/// Sums the rows with one name, hottest first.
pub(super) fn hottest(rows: impl IntoIterator<Item = Hot>) -> Vec<Hot> {
    let mut rows: Vec<_> = rows.into_iter().filter(|row| row.count > 0).collect();
    rows.sort_by(|a, b| a.name.cmp(&b.name));
    rows.dedup_by(|row, kept| {
        if row.name == kept.name {
            kept.count = kept.count.saturating_add(row.count);
            kept.total_ns = kept.total_ns.saturating_add(row.total_ns);
        }
        row.name == kept.name
    });
    rows.sort_by_key(|row| std::cmp::Reverse(row.total_ns));
    rows
}

impl Snapshot {
    /// One snapshot of a job, from one of each of its nodes.
    pub fn merge(nodes: Vec<Self>) -> Self {
        let mut job = Self { schema: 1, ..Default::default() };
        for node in nodes {
            job.watched_ns = job.watched_ns.max(node.watched_ns);
            job.interval_ns = job.interval_ns.max(node.interval_ns);
            job.processes.extend(node.processes);
            job.main_loop = job.main_loop.or(node.main_loop);
            job.calls.extend(node.calls);
            job.kernels.extend(node.kernels);
            job.files.extend(node.files);
            job.action = job.action.into_iter().chain(node.action).max_by(|a, b| a.gain.total_cmp(&b.gain));
            job.finding = job.finding.into_iter().chain(node.finding).max_by_key(|finding| finding.cost_ns);
            node.notes.into_iter().for_each(|note| job.note(note));
        }
        (job.calls, job.kernels, job.files) = (hottest(job.calls), hottest(job.kernels), hottest(job.files));
        job.sort();
        job
    }

    /// Adds something that the reader should know.
    pub fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// Whether none of its processes has a runtime.
    pub fn is_plain(&self) -> bool {
        self.processes.iter().all(|process| process.is_plain)
    }

    /// The hosts that its processes run on.
    pub fn hosts(&self) -> std::collections::BTreeSet<&str> {
        self.processes.iter().map(|process| process.host.as_str()).collect()
    }

    /// The snapshot as one line of JSON, with what follows from it.
    pub fn to_json(&self) -> String {
        let mut json = serde_json::json!(self);
        json["efficiency"] = serde_json::json!(self.efficiency().map(|(efficiency, _)| efficiency));
        json["odd_ranks"] =
            serde_json::json!(self.odd().iter().filter_map(|odd| odd.rank).collect::<Vec<_>>());
        json["diagnosis"] = serde_json::json!(self.diagnosis());
        json.to_string()
    }

    pub(super) fn sort(&mut self) {
        self.processes.sort_by_key(|process| (process.rank.is_none(), process.rank, process.pid));
    }

    /// The mean share of time in the program's own code, and whether that is an estimate.
    pub fn efficiency(&self) -> Option<(f64, bool)> {
        let times: Vec<_> =
            self.processes.iter().filter(|it| !it.is_plain).filter_map(|it| it.time).collect();
        let sum: f64 = times.iter().map(|time| time.compute).sum();
        (!times.is_empty()).then(|| (sum / times.len() as f64, times.iter().any(|time| time.estimated)))
    }
}

impl Process {
    /// Such as `rank 3` or `pid 120`.
    pub fn who(&self) -> String {
        self.rank.map_or_else(|| format!("pid {}", self.pid), |rank| format!("rank {rank}"))
    }
}
