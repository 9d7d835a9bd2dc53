//! `weft record`.

mod destination;
mod ending;
mod keep;
mod missed;
mod node;
mod signals;
mod sudo;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use weft_cluster::Job;
use weft_host::user::Invoker;
use weft_record::launch::Held;
use weft_record::{Options, Outcome, Probes, Recorder, Selection, Target};

pub use self::destination::{Destination, node_file_stem};
use self::signals::{OnTermination, Relay};
use crate::input::parse_duration;
use crate::progress;

/// What may wait for the output of a recording whose memory must stay flat.
const BOUNDED_BACKLOG_BYTES: usize = 4 << 20;

/// Record a command, running processes or the whole system
#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("target").required(true).args(["command", "pid", "job", "all"])))]
#[command(after_help = "Examples:
  weft record -- mpirun -np 4 ./app       launch a job, and follow all its ranks
  weft record --sudo -- ./app             add system calls and who took the CPU
  weft record --pid 4242 --duration 10s   attach to a process, or to a launcher and its ranks
  weft record --all --sudo                the whole system, until Ctrl-C
  srun weft record -o trace/ -- ./app     a job on several nodes, one file each (mpirun too)
  srun --jobid 123 --overlap -N 8 --ntasks-per-node=1 weft record --job 123 -o trace/ -d 10s")]
pub struct Args {
    /// The trace to write, or a folder for one file per host (DIR/)
    #[arg(short, long, value_name = "FILE", default_value = "run.weft")]
    output: PathBuf,
    /// Attach to these running processes and their descendants
    #[arg(short, long, value_name = "P", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..))]
    pid: Vec<u32>,
    /// With --pid, load the inline library into the running processes: cheaper calls, and device times
    #[arg(long, requires = "pid")]
    inject: bool,
    /// Attach to this node's processes of a running batch job (123), or of one step (123.0)
    #[arg(long, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    job: Option<String>,
    /// Record the whole system
    #[arg(short, long)]
    all: bool,
    /// Stop after this long (such as 10s). A launched command runs on
    #[arg(short, long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// How library calls are recorded
    #[arg(long, value_enum, default_value = "auto")]
    probes: Lane,
    /// The share of any thread's time that recording may take, or `off` to keep everything. The default is 5%, and
    /// then only uprobes, system calls and samples are thinned
    #[arg(long, value_name = "PERCENT|off", value_parser = parse_budget)]
    budget: Option<Budget>,
    /// Record only these APIs' calls: any of mpi, openmp, opencl, gloo, nccl, nvtx and cuda, or none. `default` stands for
    /// all but cuda, which has not been run on a GPU
    #[arg(long, value_name = "API", value_delimiter = ',')]
    calls: Vec<String>,
    /// Leave these library functions out, such as MPI_Comm_rank or 'omp_*'
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    skip: Vec<String>,
    /// Record system calls
    #[arg(long, value_enum, default_value = "on")]
    syscalls: Switch,
    /// Stack samples a second on each CPU, or 0 for none
    #[arg(long, value_name = "HZ", default_value_t = 199, value_parser = clap::value_parser!(u32).range(..=5000))]
    rate: u32,
    /// Count these events by function and region, where the machine has them. Alone, it means cycles, instructions,
    /// cache-misses and branch-misses
    #[arg(long, value_name = "EVENT", value_delimiter = ',', num_args = 0..=1, default_missing_values = weft_record::Counter::DEFAULTS)]
    counters: Vec<weft_record::Counter>,
    /// Whose stacks --all reads
    #[arg(long, value_enum, default_value = "api")]
    stacks: Stacks,
    /// Under --all, read the stacks and the files' paths of these processes too, by program name or pid
    #[arg(long, value_name = "NAME|PID", value_delimiter = ',', conflicts_with_all = ["command", "pid", "job"])]
    detail: Vec<String>,
    /// Also record this function of the program's own. Repeat it for more
    #[arg(long, value_name = "SYMBOL")]
    function: Vec<String>,
    /// Run the recorder, and only the recorder, as root
    #[arg(long)]
    sudo: bool,
    /// Log what the recorder does, on stderr. Twice, log each round and each uprobe's record too
    #[arg(short, long, action = clap::ArgAction::Count)]
    verbose: u8,
    #[command(flatten)]
    keep: keep::Options,
    /// The held command that a recorder under --sudo is to record.
    #[arg(long, hide = true, value_name = "PID:SOCKET")]
    serve: Option<String>,
    /// The rank that has started this process as its node's recorder.
    #[arg(long, hide = true, value_name = "PID:FOLDER")]
    node: Option<String>,
    /// The command to launch
    #[arg(value_name = "CMD", trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Lane {
    /// The inline library where it can be loaded, and uprobes elsewhere
    Auto,
    /// Uprobes only: nothing is wrapped, and each call costs microseconds
    Uprobe,
    /// The inline library only
    Inline,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Switch {
    On,
    Off,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Stacks {
    /// Processes that use MPI, OpenMP or OpenCL
    Api,
    /// Every process
    All,
}

#[derive(Clone, Copy)]
struct Budget(Option<f64>);

fn parse_budget(text: &str) -> Result<Budget, String> {
    match text.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok()) {
        _ if text == "off" => Ok(Budget(None)),
        Some(percent) if percent > 0.0 && percent <= 100.0 => Ok(Budget(Some(percent / 100.0))),
        _ => Err("this is not a share of time; write it like 5%, or `off`".into()),
    }
}

impl Args {
    fn probes(&self) -> Probes {
        match self.probes {
            Lane::Auto => Probes::Auto,
            Lane::Uprobe => Probes::Uprobe,
            Lane::Inline => Probes::Inline,
        }
    }

    /// Starts the command, and holds it for a recorder: a new one, or the one at `socket`.
    fn hold(&self, socket: Option<PathBuf>) -> Result<Held> {
        Ok(Held::spawn_with(
            socket,
            &self.command,
            self.probes(),
            !self.function.is_empty(),
            &self.selection()?,
        )?)
    }

    fn selection(&self) -> Result<Selection> {
        let selection = Selection::new(&self.calls, &self.skip)?;
        let has_library = self.probes() != Probes::Uprobe && (self.inject || !self.command.is_empty());
        anyhow::ensure!(
            has_library || !selection.has_api(weft_apis::Api::Cuda),
            "--calls cuda needs weft's library in the process.\n\
             Launch the program, or give --pid with --inject, and leave out --probes uprobe."
        );
        Ok(selection)
    }

    /// A flight recording is only in memory, so it must be written before SIGKILL can follow.
    fn on_termination(&self) -> OnTermination {
        if self.command.is_empty() || self.keep.is_flight() {
            OnTermination::Stop
        } else {
            OnTermination::GoOn
        }
    }

    fn options(&self, target: Target) -> Result<Options> {
        let mut options = Options::new(target);
        options.calls = self.selection()?;
        options.duration = self.duration;
        options.probes = self.probes();
        options.syscalls = self.syscalls == Switch::On;
        options.rate = self.rate;
        options.counters.clone_from(&self.counters);
        options.progress = progress::shared();
        options.defer_symbols = !self.command.is_empty() && self.keep.is_plain();
        options.terminating = Some(&signals::TERMINATING);
        options.inject = self.inject;
        options.all_stacks = self.stacks == Stacks::All;
        options.details.clone_from(&self.detail);
        if let Some(Budget(share)) = self.budget {
            (options.budget, options.budget_wrappers) = (share, true);
        }
        if !self.keep.is_plain() {
            options.backlog_bytes = BOUNDED_BACKLOG_BYTES;
        }
        for name in &self.function {
            if !options.functions.contains(name) {
                options.functions.push(name.clone());
            }
        }
        Ok(options)
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    args.selection()?;
    if args.verbose > 0 {
        let level = if args.verbose == 1 { tracing::Level::DEBUG } else { tracing::Level::TRACE };
        let log = tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr);
        log.with_timer(tracing_subscriber::fmt::time::uptime()).log_internal_errors(false).init();
    }
    let elevates = args.sudo && !rustix::process::getuid().is_root();
    if let Some(held) = &args.serve {
        return sudo::serve(&args, held);
    }
    if let Some(first_rank) = &args.node {
        return node::serve(&args, first_rank);
    }
    let job = Job::current();
    job.iter().try_for_each(|job| node::make_room(job, &args.output))?;
    if args.command.is_empty() {
        // A node needs one recorder, however many tasks the launcher gives it.
        if args.pid.is_empty() && job.as_ref().is_some_and(|job| job.local_rank > 0) {
            return Ok(ExitCode::SUCCESS);
        }
        if elevates {
            return sudo::replace_self();
        }
        signals::install(args.on_termination());
        let mut options = args.options(match &args.job {
            Some(id) => Target::Job(id.clone()),
            None if args.all => Target::All,
            None => Target::Pids(args.pid.clone()),
        })?;
        options.job = job;
        return record(&args, options, || {
            let until = args
                .duration
                .map_or("until Ctrl-C".into(), |time| format!("for {}", humantime::format_duration(time)));
            say(&format!("recording {until}"));
            Ok(())
        })
        .map(|()| ExitCode::SUCCESS);
    }
    if let Some(job) = &job {
        return node::run_rank(&args, job, elevates);
    }

    let mut held = args.hold(None)?;
    let relay = Relay::start(held.launched(), args.on_termination(), args.keep.is_flight())?;
    if let Some(Invoker { name, .. }) = Invoker::find() {
        say(&format!(
            "the command runs as {name}, but sudo has reset its environment (PATH, LD_LIBRARY_PATH, modules).\n\
             To keep that, leave sudo out and use `weft record --sudo`."
        ));
    }
    let mut started = false;
    let options = args.options(Target::Launch(held.launched().clone()))?;
    let launched = held.launched().clone();
    let release = || {
        held.release()?;
        started = true;
        Ok(())
    };
    let recorded =
        if elevates { sudo::record(&launched, &relay, release) } else { record(&args, options, release) };
    match &recorded {
        Err(_) if !started => return recorded.map(|()| ExitCode::FAILURE),
        // The job matters more than its trace, so it runs on.
        Err(error) => say(&format!("{error:#}")),
        Ok(()) => {}
    }
    let status = held.wait()?;
    drop(relay);
    Ok(if recorded.is_err() && status.success() { ExitCode::FAILURE } else { signals::exit_like(status) })
}

/// Reads the `PID:PATH` by which one weft tells another of a held command.
fn parse_held(text: &str) -> Option<(u32, PathBuf)> {
    let (pid, path) = text.split_once(':')?;
    Some((pid.parse().ok()?, path.into()))
}

/// Records to the end, and calls `ready` once every probe is in place.
fn record(args: &Args, options: Options, ready: impl FnOnce() -> Result<()>) -> Result<()> {
    Session::begin(args, options, say, ready)?.run()?.iter().for_each(|line| say(line));
    Ok(())
}

/// A recorder whose probes are in place, and its output.
struct Session<'a> {
    args: &'a Args,
    recorder: Recorder,
    output: weft_live::Output,
    destination: Destination,
    /// Of a job's nodes, one gives advice.
    advises: bool,
}

impl<'a> Session<'a> {
    fn begin(
        args: &'a Args,
        options: Options,
        mut warn: impl FnMut(&str),
        ready: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let (destination, file) = Destination::create(&args.output)?;
        let advises = options.job.as_ref().is_none_or(|job| job.is_on_first_node());
        let begin = || {
            let output = args.keep.open(file, destination.path())?;
            let mut recorder = Recorder::start(options)?;
            recorder.warnings().iter().for_each(|warning| warn(warning));
            ready().map(|()| (recorder, output))
        };
        let (recorder, output) = begin().inspect_err(|_| destination.undo())?;
        destination.note_on_earlier().iter().for_each(|note| warn(note));
        Ok(Self { args, recorder, output, destination, advises })
    }

    /// Records to the end, and returns what to tell the user.
    fn run(mut self) -> Result<Vec<String>> {
        let outcome = progress::shown(|| self.recorder.run(&mut self.output, &signals::STOP))?;
        let command: Vec<_> =
            self.args.command.iter().map(|arg| arg.to_string_lossy().into_owned()).collect();
        let mut lines = [outcome.notices.clone(), self.output.summary()].concat();
        lines.extend(outcome.missed.as_ref().and_then(|missed| missed::note(missed, &command)));
        let next = format!("\nNext: weft report {}", self.args.output.display());
        // A launcher kills the ranks of every node alike, so one node says that.
        let failure = ending::failure(&outcome, self.destination.path());
        lines.extend(failure.filter(|it| self.advises || it.kind != "killed").map(|ending| ending.text));
        let summary = summary(&outcome, &self.destination, self.args.keep.is_flight());
        lines.push(summary + if self.advises { &next } else { "" });
        Ok(lines)
    }
}

fn summary(outcome: &Outcome, destination: &Destination, is_flight: bool) -> String {
    let some = |count: u64, one: &str, many: &str| format!("{count} {}", if count == 1 { one } else { many });
    let ranks = if outcome.ranks > 0 {
        format!(" ({})", some(outcome.ranks, "rank", "ranks"))
    } else {
        String::new()
    };
    let lost = match outcome.lost {
        0 if outcome.has_unrecorded => "some calls missing".into(),
        0 if outcome.is_thinned => "thinned to keep within the budget".into(),
        0 => "nothing lost".into(),
        lost => some(lost, "event lost", "events lost"),
    };
    let (path, size) =
        (destination.path().display(), destination.path().metadata().map_or(0, |file| file.len()));
    format!(
        "wrote {path} ({:.2} MB){}: {:.2} s, {}{ranks}, {}, {lost}.",
        size as f64 / 1e6,
        if is_flight { ". The whole run" } else { "" },
        outcome.duration.as_secs_f64(),
        some(outcome.processes, "process", "processes"),
        some(outcome.calls, "library call", "library calls"),
    )
}

/// Writes to stderr, even if that has been closed under a long recording. Names in `text` come from other programs.
pub fn say(text: &str) {
    use std::io::Write;
    let text: String =
        text.chars().map(|it| if it.is_control() && it != '\n' { '\u{fffd}' } else { it }).collect();
    let _ = std::io::stderr().write_all(format!("weft: {}\n", text.replace('\n', "\n      ")).as_bytes());
}
