//! Finds, attaches to and drains traced processes into an event stream.
//!
//! [`Recorder::start`] puts every probe in place, and [`Recorder::run`] feeds a sink until the target ends.

mod arrivals;
mod budget;
mod clock;
pub mod cluster;
mod control;
pub mod doctor;
mod injection;
pub mod launch;
mod modules;
mod numa;
mod outlet;
mod pacing;
pub mod preload;
mod privileges;
mod probes;
mod recording;
mod selection;
mod session;
mod setting;
mod sources;
mod symbolise;
mod table;
mod writer;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

pub use selection::{BadSelection, Selection};
pub use setting::VARIABLES;
pub use sources::perf::{Counter, UnknownCounter};
use weft_host::procfs;
pub use weft_host::{Error, user};
use weft_proto::{Progress, Sink};

/// What to record.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Target {
    /// A command that [`launch::Held`] is holding, and its descendants.
    Launch(Launched),
    /// Running processes, and their descendants.
    Pids(Vec<u32>),
    /// This node's processes of a batch job: `123`, its step `123.0`, or the array task `123_4`.
    Job(String),
    /// The whole system.
    All,
}

/// A command that has not yet begun to run.
#[derive(Clone, Debug)]
pub struct Launched {
    /// Its process.
    pub pid: u32,
    /// Its arguments.
    pub command: Vec<String>,
    /// Where its processes will look for the recorder.
    pub socket: PathBuf,
}

/// How library calls are recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Probes {
    /// By the inline library where it is loaded, and by uprobes elsewhere.
    #[default]
    Auto,
    /// By uprobes.
    Uprobe,
    /// By the inline library, or not at all.
    Inline,
}

/// How to record.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// What.
    pub target: Target,
    /// Stop after this long.
    pub duration: Option<Duration>,
    /// The lane.
    pub probes: Probes,
    /// Under [`Target::Pids`], load the inline library into the running processes.
    pub inject: bool,
    /// Leave the look-up of source lines until the end, if the recording is short.
    pub defer_symbols: bool,
    /// Set once the job has been asked to end. SIGKILL may follow, so that look-up then waits no longer.
    pub terminating: Option<&'static AtomicBool>,
    /// Counts the steps of the look-up that is left at the end.
    pub progress: Arc<Progress>,
    /// Record system calls.
    pub syscalls: bool,
    /// Stack samples a second on each CPU, or 0.
    pub rate: u32,
    /// What to count besides page faults.
    pub counters: Vec<Counter>,
    /// Under [`Target::All`], read every process's stacks.
    pub all_stacks: bool,
    /// Under [`Target::All`], the pids and the programs' names whose stacks and files' paths are read too.
    pub details: Vec<String>,
    /// The user's own functions to record.
    pub functions: Vec<String>,
    /// The library calls to record.
    pub calls: Selection,
    /// The share of a thread's time that recording may take, or `None` to keep everything.
    pub budget: Option<f64>,
    /// Whether the budget may also thin the inline lane's calls. Their cost counts towards it either way.
    pub budget_wrappers: bool,
    /// How many bytes may wait for a slow sink before the recorder waits too, and loses events.
    pub backlog_bytes: usize,
    /// The launcher's run that this recorder is one node of.
    pub job: Option<weft_cluster::Job>,
    /// Under [`Target::Launch`], where the node's other ranks join. The recording then lasts as long as any of them.
    pub door: Option<weft_cluster::RankListener>,
}

impl Options {
    const RATE: u32 = 199;

    /// The defaults for `target`.
    pub fn new(target: Target) -> Self {
        Self {
            target,
            duration: None,
            probes: Probes::Auto,
            inject: false,
            defer_symbols: false,
            terminating: None,
            progress: Arc::default(),
            syscalls: true,
            rate: Self::RATE,
            counters: Vec::new(),
            all_stacks: false,
            details: Vec::new(),
            functions: Vec::new(),
            calls: Selection::default(),
            budget: Some(0.05),
            budget_wrappers: false,
            backlog_bytes: 256 << 20,
            job: None,
            door: None,
        }
    }
}

/// What a recording came to.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// Its length.
    pub duration: Duration,
    /// Traced processes.
    pub processes: u64,
    /// MPI ranks among them.
    pub ranks: u64,
    /// Library calls.
    pub calls: u64,
    /// Events of all kinds.
    pub events: u64,
    /// Records that were lost.
    pub lost: u64,
    /// Whether the calls of some process or thread were out of reach.
    pub has_unrecorded: bool,
    /// Whether the budget left some calls or samples out.
    pub is_thinned: bool,
    /// Whether the launched command, or a process that made library calls, ended with a status other than 0.
    pub has_failures: bool,
    /// Whether some traced process outlived the recording.
    pub has_survivors: bool,
    /// What could not be recorded, and why, apart from the warnings at the start.
    pub notices: Vec<String>,
    /// The ranks that a launched command ran elsewhere.
    pub missed: Option<weft_cluster::Missed>,
}

/// A recording whose probes are in place.
pub struct Recorder(Box<session::Session>);

impl Recorder {
    /// Checks what it can, and attaches. If it fails, the target is as it was.
    pub fn start(options: Options) -> Result<Self, Error> {
        session::Session::start(options).map(|session| Self(Box::new(session)))
    }

    /// What this recording will lack, each with its remedy.
    pub fn warnings(&mut self) -> Vec<String> {
        self.0.new_notices()
    }

    /// Records until the target ends, the duration passes or `stop` is set, and then detaches.
    pub fn run(self, mut sink: impl Sink, stop: &AtomicBool) -> Result<Outcome, Error> {
        let outlet = outlet::Outlet::new(self.0.options().backlog_bytes);
        std::thread::scope(|scope| {
            let (inlet, drain) = (outlet.inlet(), std::thread::Builder::new().name("weft".into()));
            let drain = drain
                .spawn_scoped(scope, || self.0.run(inlet, stop))
                .map_err(Error::system("start a thread"))?;
            // Only the drain must not wait for the job.
            privileges::yield_priority();
            let written = outlet.deliver(&mut sink).map_err(Error::Write);
            let outcome = drain.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            written.map(|()| outcome)
        })
    }
}
