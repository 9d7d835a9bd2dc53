//! The answer: everything that `weft report` says, as one serialisable value.
//!
//! Field names are the keys of the JSON report, and docs/report.md describes them. A figure that the
//! trace does not have is `None`, never 0. Names come from the trace, so they are untrusted.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use weft_proto::schema::Location;
use weft_proto::{Api, Definitions, FrameId, Nanos};

pub use self::devices::{CollectiveRow, CommandRow, DeviceRow};
pub use self::system::{FileCallRow, FileRow, GroupRow, Machine, ThreadRow};
use crate::names::plain_name;
use crate::units;

macro_rules! rows {
    ($($(#[$doc:meta])* pub struct $name:ident { $($body:tt)* })*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        $(#[$doc])*
        #[serde(default)]
        #[allow(missing_docs)]
        pub struct $name { $($body)* }
    )*};
}

mod devices;
mod system;

rows! {
    /// The analysis of one trace.
    pub struct Report {
        pub schema: u32,
        /// The length of the selected part of the trace.
        pub duration_ns: Nanos,
        /// The run time that efficiency and findings refer to: without MPI's start-up and shut-down, and
        /// without what was paused or thinned.
        pub analysed_ns: Nanos,
        /// The launched command, if there was one.
        pub command: Vec<String>,
        pub ending: Ending,
        pub quality: Quality,
        /// That of the largest job.
        pub efficiency: Efficiency,
        /// In the order of their starts.
        pub jobs: Vec<JobRow>,
        /// Largest gain first.
        pub actions: Vec<Action>,
        /// Largest cost first.
        pub findings: Vec<Finding>,
        /// Every wait by kind and call path, longest first, whether or not it made a finding.
        pub waits: Vec<WaitRow>,
        pub critical_path: CriticalPath,
        pub processes: Vec<ProcessRow>,
        /// Longest first.
        pub calls: Vec<CallRow>,
        pub messages: Vec<MessageRow>,
        /// Smallest first.
        pub message_sizes: Vec<MessageSizes>,
        /// Longest first.
        pub regions: Vec<RegionRow>,
        /// Longest first.
        pub device_commands: Vec<CommandRow>,
        pub devices: Vec<DeviceRow>,
        /// Longest first.
        pub collectives: Vec<CollectiveRow>,
        /// Longest first.
        pub ranges: Vec<RangeRow>,
        /// Sampled time by function, most `self_ns` first.
        pub functions: Vec<FunctionRow>,
        /// The sampled time of the program's own code by source line, longest first.
        pub lines: Vec<LineRow>,
        /// The same by innermost loop, at the line of its backward branch.
        pub loops: Vec<LineRow>,
        /// By the program's own call path, most first.
        pub page_faults: Vec<FaultRow>,
        /// Over all processes.
        pub counters: Counts,
        /// Sampled time by call path. A node follows its parent.
        pub call_tree: Vec<CallNode>,
        /// The same for the time asleep.
        pub off_cpu_tree: Vec<CallNode>,
        /// Busiest first.
        pub threads: Vec<ThreadRow>,
        /// Longest first.
        pub files: Vec<FileRow>,
        /// Longest first.
        pub file_calls: Vec<FileCallRow>,
        /// For a whole-system trace of which no process is left out.
        pub machine: Option<Machine>,
        /// For a whole-system trace, what took time from each CPU.
        pub noise: Vec<NoiseRow>,
    }

    /// A place in the source.
    #[derive(Eq, PartialOrd, Ord)]
    pub struct Site {
        /// The module and address where there is no symbol.
        pub function: String,
        pub file: Option<String>,
        pub line: Option<u32>,
    }

    /// How a run or a job ended.
    pub struct Ending {
        /// "finished", "failed", "crashed", "aborted", "killed", "hung" or "running".
        pub kind: String,
        /// One or two sentences.
        pub text: String,
        /// Those that went wrong first, or that were stuck.
        pub ranks: Vec<u32>,
        /// Their exit status, or 128 plus their signal.
        pub status: Option<i32>,
        pub site: Option<Site>,
    }

    /// An MPI job, another process that uses a traced API, or else all of a plain program.
    pub struct JobRow {
        /// Its program's.
        pub name: String,
        pub pids: Vec<u32>,
        pub ranks: Vec<u32>,
        /// The most that worked at once.
        pub threads: u64,
        /// When its analysed time begins, counted from the start of the selected part.
        pub start_ns: Nanos,
        pub analysed_ns: Nanos,
        pub efficiency: Efficiency,
        pub ending: Ending,
    }

    /// One thing to do about one cause.
    pub struct Action {
        /// Such as "balance", "bind" or "allocation".
        pub kind: String,
        /// The change, and why.
        pub text: String,
        pub function: Option<String>,
        pub site: Option<Site>,
        /// The user's call path to `site`, innermost first.
        pub path: Vec<Site>,
        /// The ranks that it changes.
        pub ranks: Vec<u32>,
        /// An index into the report's jobs.
        pub job: u32,
        /// How much shorter that job is with the change, at least and at most.
        pub gain_ns: Nanos,
        pub low_ns: Nanos,
        pub high_ns: Nanos,
        /// False if the gain is an estimate from sums.
        pub replayed: bool,
        /// Indices of the findings that are its symptoms.
        pub findings: Vec<u32>,
    }

    /// How far the rest can be trusted.
    pub struct Quality {
        /// False if a file was cut, damaged or missing, or events were lost, thinned or unrecorded.
        pub complete: bool,
        pub lost_events: u64,
        pub unmatched_messages: u64,
        /// Collective calls whose other members could not be identified.
        pub unmatched_collectives: u64,
        /// Calls that were given up on before the trace said all that they had waited for.
        pub unexplained_waits: u64,
        pub thinned: Vec<Thinned>,
        /// Threads whose library calls are missing.
        pub unrecorded: Vec<Unrecorded>,
        /// Stack samples that did not fit in a buffer. Only the profile lacks them.
        pub lost_samples: u64,
        /// What recording took from the thread that it cost most, from 0 to 1.
        pub estimated_overhead: Option<f64>,
        /// The CPU time of the recorders of all hosts.
        pub recorder_cpu_ns: Option<Nanos>,
        /// The largest uncertainty between two hosts' clocks.
        pub clock_error_ns: Option<Nanos>,
        /// The largest uncertainty of a device's clock.
        pub device_clock_error_ns: Option<Nanos>,
        pub missing_hosts: Vec<String>,
        /// Device APIs in use whose work is not traced, such as "CUDA".
        pub untraced_apis: Vec<String>,
        /// All of the above and every other limit, as sentences.
        pub notes: Vec<String>,
    }

    /// Calls that went unrecorded by choice.
    pub struct Thinned {
        pub name: String,
        pub reason: String,
    }

    /// A thread whose library calls are missing.
    pub struct Unrecorded {
        pub pid: u32,
        /// Its id, if it could be named.
        pub thread: Option<u32>,
        pub reason: String,
    }

    /// The POP metrics, each from 0 to 1.
    pub struct Efficiency {
        /// `load_balance` × `communication` × `thread`.
        pub parallel: Option<f64>,
        pub load_balance: Option<f64>,
        /// `serialisation` × `transfer`.
        pub communication: Option<f64>,
        pub serialisation: Option<f64>,
        pub transfer: Option<f64>,
        /// `load_balance` × `communication`, for a hybrid program.
        pub process: Option<f64>,
        /// For a hybrid program.
        pub thread: Option<f64>,
        /// The share of the time in which devices were busy.
        pub device: Option<f64>,
    }

    /// Something that cost time.
    pub struct Finding {
        /// The name of its rule, such as "late_sender".
        pub kind: String,
        /// One sentence, such as "rank 1 waits 31% of the run for a late sender".
        pub title: String,
        /// Summed over the threads that it cost.
        pub cost_ns: Nanos,
        /// How much shorter the replayed run is without its causes.
        pub gain_ns: Option<Nanos>,
        /// Its cost as a share of all the program's threads' time.
        pub severity: f64,
        pub confidence: f64,
        /// How often it happened.
        pub count: u64,
        /// The ranks that it cost.
        pub ranks: Vec<u32>,
        /// An index into the report's jobs.
        pub job: u32,
        /// The library function or system call that it happened in.
        pub call: Option<String>,
        /// The path of the file that has much of its cost.
        pub file: Option<String>,
        pub site: Option<Site>,
        /// The user's call path to `site`, innermost first.
        pub path: Vec<Site>,
        pub advice: String,
        /// Largest cost first.
        pub causes: Vec<Cause>,
    }

    /// A root cause of a finding, or an entry of the critical path's profile.
    pub struct Cause {
        /// "compute", "communication", "runtime", "preempted", "blocked", "system_call", "device",
        /// "interrupt", "page_faults" or "unknown".
        pub kind: String,
        /// The rank that was held up by it.
        pub rank: Option<u32>,
        pub pid: Option<u32>,
        /// The function, system call, device command or interrupt.
        pub function: Option<String>,
        /// The process that took the CPU.
        pub process: Option<String>,
        /// Where in the program.
        pub site: Option<Site>,
        /// The user's call path to `site`, innermost first.
        pub path: Vec<Site>,
        pub cost_ns: Nanos,
        /// A clause, such as "rank 0 spends longer in rebuild_tables".
        pub text: String,
    }

    /// One job's waits of one kind at one call path.
    pub struct WaitRow {
        pub kind: String,
        pub call: String,
        pub site: Option<Site>,
        /// The user's call path to `site`, innermost first.
        pub path: Vec<Site>,
        pub count: u64,
        pub total_ns: Nanos,
        pub ranks: Vec<u32>,
        /// An index into the report's jobs.
        pub job: u32,
    }

    /// The chain of work that set the run's length.
    pub struct CriticalPath {
        pub length_ns: Nanos,
        /// Longest first.
        pub profile: Vec<Cause>,
    }

    /// One process, over all the programs that it ran.
    pub struct ProcessRow {
        pub pid: u32,
        pub host: String,
        pub rank: Option<u32>,
        pub name: String,
        pub command: String,
        /// "uprobe", "inline" or "none".
        pub probes: String,
        pub threads: u32,
        pub cgroup: Option<String>,
        pub batch_job: Option<String>,
        pub on_cpu_ns: Option<Nanos>,
        /// Its threads' time whose state the trace does not show.
        pub unseen_ns: Option<Nanos>,
        /// Its CPU time by the kernel's own account, if it ran throughout.
        pub kernel_cpu_ns: Option<Nanos>,
        pub runnable_ns: Option<Nanos>,
        pub blocked_ns: Option<Nanos>,
        /// The parts of `blocked_ns` that were for storage, and for a lock, a pipe or a server.
        pub storage_ns: Option<Nanos>,
        pub held_up_ns: Option<Nanos>,
        /// The part of `blocked_ns` of the threads that do no parallel work, where any do.
        pub helpers_blocked_ns: Option<Nanos>,
        /// The part of `on_cpu_ns` that interrupts took.
        pub interrupt_ns: Option<Nanos>,
        pub migrations: Option<u64>,
        pub minor_faults: Option<u64>,
        pub major_faults: Option<u64>,
        pub peak_resident_bytes: Option<u64>,
        /// Its size at the times at which that had changed most.
        pub resident: Vec<Resident>,
        /// On a NUMA machine, an estimate of the share of its accesses that go to another node.
        pub remote_share: Option<f64>,
        pub exit_status: Option<i32>,
        /// `None` for a process that is no part of the parallel program, such as a launcher.
        pub time: Option<TimeSplit>,
    }

    /// Where the analysed time of a process's working threads went. The parts do not overlap.
    pub struct TimeSplit {
        /// The most threads that worked at once.
        pub threads: u32,
        pub useful_ns: Nanos,
        pub mpi_ns: Nanos,
        pub mpi_wait_ns: Nanos,
        pub openmp_ns: Nanos,
        pub openmp_wait_ns: Nanos,
        pub opencl_ns: Nanos,
        pub device_wait_ns: Nanos,
    }

    /// One process's calls of one function.
    #[serde(remote = "Self")]
    pub struct CallRow {
        pub api: String,
        pub name: String,
        pub pid: u32,
        pub host: String,
        pub rank: Option<u32>,
        pub count: u64,
        pub total_ns: Nanos,
        pub wait_ns: Nanos,
        /// A system call's are not known: it has 0 here, and null in JSON.
        #[serde(skip_serializing, deserialize_with = "null_as_zero")]
        pub bytes: u64,
        /// `count` and the sums were scaled up from the spans that were recorded.
        pub extrapolated: bool,
        /// Some calls went unseen, so `count` and the sums are lower bounds.
        pub lower_bound: bool,
        /// How many of `count` were not timed. `total_ns` has only their waits.
        pub counted: u64,
        /// The part of a system call's `count` and `total_ns` of the threads that do no parallel work, where any do.
        pub helpers_count: u64,
        pub helpers_ns: Nanos,
    }

    /// The messages from one world rank to another.
    pub struct MessageRow {
        pub from: u32,
        pub to: u32,
        pub count: u64,
        pub bytes: u64,
        /// How many of them have no known size, and so add nothing to `bytes`.
        pub unknown_sizes: u64,
        /// Tells the MPI jobs of one trace apart.
        pub job: String,
    }

    /// The messages whose size lies in one range.
    pub struct MessageSizes {
        pub min_bytes: u64,
        pub max_bytes: u64,
        pub count: u64,
        pub bytes: u64,
    }

    /// One process's instances of one parallel region.
    pub struct RegionRow {
        pub name: String,
        pub site: Option<Site>,
        pub pid: u32,
        pub host: String,
        pub rank: Option<u32>,
        /// The file name of the module that holds its body.
        pub module: String,
        /// That module's build id, in hexadecimal.
        pub build_id: String,
        /// Its body's address in that module.
        pub address: u64,
        pub instances: u64,
        /// Its largest team.
        pub threads: u32,
        /// From fork to join.
        pub total_ns: Nanos,
        /// Summed over its threads, like `wait_ns`.
        pub work_ns: Nanos,
        /// At barriers and locks.
        pub wait_ns: Nanos,
        pub nested: bool,
        pub per_thread: Vec<RegionThread>,
        pub counters: Counts,
    }

    /// One thread's part in a region.
    pub struct RegionThread {
        pub tid: u32,
        pub work_ns: Nanos,
        pub barrier_ns: Nanos,
        pub lock_ns: Nanos,
    }

    /// One process's spans of one name, which the program marked with NVTX or the like.
    pub struct RangeRow {
        pub name: String,
        pub pid: u32,
        pub host: String,
        pub rank: Option<u32>,
        pub count: u64,
        /// With all that lies inside them.
        pub total_ns: Nanos,
    }

    /// One function's sampled time, over all processes.
    pub struct FunctionRow {
        pub name: String,
        pub module: String,
        pub self_ns: Nanos,
        /// With all that it calls.
        pub total_ns: Nanos,
        /// Of a rank's `self_ns`, over the ranks of the MPI jobs that ran it.
        pub min_ns: Option<Nanos>,
        pub mean_ns: Option<Nanos>,
        pub max_ns: Option<Nanos>,
        /// An estimate: "memory", "arithmetic" or "branch".
        pub bound: Option<String>,
        pub instructions: Option<Instructions>,
        /// Without what it calls.
        pub counters: Counts,
    }

    /// One source line's or loop's sampled time, over all processes.
    pub struct LineRow {
        pub function: String,
        pub file: String,
        pub line: u32,
        pub self_ns: Nanos,
        /// The part of that in the system's libraries, and in code with no lines, that it calls.
        pub library_ns: Nanos,
        /// An estimate: "memory", "arithmetic" or "branch".
        pub bound: Option<String>,
        pub instructions: Option<Instructions>,
        /// Its text, once [`crate::source::add_text`] has found that.
        #[serde(skip)]
        pub source: Option<String>,
    }

    /// The instructions that some code's samples stand for.
    pub struct Instructions {
        /// The commonest class within its bound, or "spin" or "kernel".
        pub limit: Option<String>,
        /// The width of the arithmetic in the loops that have most of its samples. It is 64 if that is scalar.
        pub vector_bits: Option<u32>,
        /// By class: "memory", "atomic", "integer", "scalar", "vector", "division", "branch", "spin", "kernel" and "other".
        pub shares: BTreeMap<String, f64>,
    }

    /// The page faults on one call path.
    pub struct FaultRow {
        pub site: Option<Site>,
        /// The user's call path to `site`, innermost first.
        pub path: Vec<Site>,
        pub count: u64,
    }

    /// A process's resident size.
    pub struct Resident {
        /// From the start of the selected part.
        pub time_ns: Nanos,
        pub bytes: u64,
    }

    /// One call path's sampled time.
    pub struct CallNode {
        /// An index into the same list.
        pub parent: Option<u32>,
        pub function: String,
        pub total_ns: Nanos,
        pub in_kernel: bool,
    }

    /// What one source took from one CPU.
    pub struct NoiseRow {
        pub host: String,
        pub cpu: u32,
        /// "interrupt", "softirq", "kernel_thread", "process" or "cgroup".
        pub kind: String,
        pub name: String,
        pub pid: Option<u32>,
        pub count: u64,
        pub total_ns: Nanos,
        /// The longest time for which it held the CPU at once.
        pub longest_ns: Nanos,
        /// `None` unless it comes regularly.
        pub period_ns: Option<Nanos>,
    }
}

/// Sampled counts, by the name of their counter.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts(pub BTreeMap<String, u64>);

impl Counts {
    /// Adds `more`.
    pub fn add(&mut self, more: &Self) {
        for (name, &count) in &more.0 {
            let sum = self.0.entry(name.clone()).or_default();
            *sum = sum.saturating_add(count);
        }
    }

    /// Whether it has a counter besides that of page faults, which every recording has.
    pub fn has_chosen_counter(&self) -> bool {
        self.0.keys().any(|name| name != weft_proto::PAGE_FAULTS)
    }

    /// If it has both.
    pub fn instructions_a_cycle(&self) -> Option<f64> {
        Some(
            *self.0.get("instructions")? as f64 / *self.0.get("cycles").filter(|cycles| **cycles > 0)? as f64,
        )
    }
}

impl Ending {
    /// Whether the run went wrong.
    pub fn is_failure(&self) -> bool {
        !["", "finished", "running"].contains(&self.kind.as_str())
    }
}

impl CallRow {
    /// Whether its function is the kernel's.
    pub fn is_syscall(&self) -> bool {
        self.api == Api::Syscall.name()
    }

    /// The same without the helpers' part.
    pub fn of_workers(&self) -> Self {
        let (count, total_ns) =
            (self.count.saturating_sub(self.helpers_count), self.total_ns.saturating_sub(self.helpers_ns));
        Self { count, total_ns, helpers_count: 0, helpers_ns: 0, ..self.clone() }
    }
}

impl ProcessRow {
    /// `blocked_ns` without that of the helpers of a process that has working threads.
    pub fn workers_blocked_ns(&self) -> Option<Nanos> {
        let helpers_ns = self.helpers_blocked_ns.filter(|_| self.time.is_some());
        self.blocked_ns.map(|ns| ns.saturating_sub(helpers_ns.unwrap_or(0)))
    }
}

impl MessageSizes {
    /// Such as `512 B to 1.02 kB`.
    pub fn range(&self) -> String {
        match [self.min_bytes, self.max_bytes].map(units::bytes) {
            [min, max] if min == max => min,
            [min, max] => format!("{min} to {max}"),
        }
    }
}

fn null_as_zero<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}

impl Serialize for CallRow {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct WithBytes<'a> {
            #[serde(flatten, with = "CallRow")]
            row: &'a CallRow,
            bytes: Option<u64>,
        }
        WithBytes { row: self, bytes: (!self.is_syscall()).then_some(self.bytes) }.serialize(out)
    }
}

impl<'de> Deserialize<'de> for CallRow {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Self::deserialize(input)
    }
}

impl Site {
    /// The place of `frame`, unless that is none.
    pub fn of(frame: FrameId, definitions: &Definitions) -> Option<Self> {
        let located = definitions.frames[frame].locations.first().map(Self::at).unwrap_or_default();
        frame.is_some().then(|| Self { function: definitions.frame_name(frame), ..located })
    }

    pub(crate) fn at(location: &Location) -> Self {
        Self {
            function: location.function.clone(),
            file: Some(location.file.clone()).filter(|file| !file.is_empty()),
            line: Some(location.line).filter(|&line| line != 0),
        }
    }

    /// As it is displayed, with a C++ name cut to its last two parts.
    pub fn short(&self) -> String {
        Self { function: plain_name(&self.function), ..self.clone() }.to_string()
    }

    /// Such as `solver.c:88`, if the line is known.
    pub fn place(&self) -> Option<String> {
        Some(format!("{}:{}", self.file.as_deref()?.rsplit('/').next()?, self.line?))
    }
}

impl std::fmt::Display for Site {
    /// Such as `solve (solver.c:88)`.
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.place() {
            Some(place) => write!(out, "{} ({place})", self.function),
            None => out.write_str(&self.function),
        }
    }
}
