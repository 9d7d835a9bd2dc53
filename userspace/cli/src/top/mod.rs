//! `weft top`.

mod job;
mod viewer;

use std::io;
use std::os::unix::fs::MetadataExt;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use anyhow::Context;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use weft_live::top::Snapshot;
use weft_proto::{Chunk, Sink};
use weft_record::{Options, Recorder, Target};

use crate::input::parse_duration;
use viewer::Viewer;

/// The recorder reports no more often than this.
const LEAST_INTERVAL: Duration = Duration::from_millis(500);
/// How many chunks may wait for the viewer.
const BACKLOG: usize = 1024;

/// Watch a running job: what each rank is doing, and for whom it waits
///
/// In a terminal it fills the screen, and otherwise it prints a line for each interval. The job runs on
/// when it ends.
///
/// Examples:
///   weft top                           every MPI, OpenMP and OpenCL process that you may watch
///   weft top --pid "$(pgrep mpirun)"   one job
///   weft top --pid 4242 --once         why does it hang?
///   weft top --job 1234 --once         the same for all the nodes of a Slurm job
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
pub struct Args {
    /// Watch these processes and their descendants (a launcher's pid gives its ranks)
    #[arg(long, value_name = "P", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Gather one snapshot from every node of this Slurm job, through srun
    #[arg(long, value_name = "ID", conflicts_with = "pid", requires = "once")]
    job: Option<String>,
    /// Print one snapshot, with ranks grouped by stack, and leave
    #[arg(long)]
    once: bool,
    /// The time between updates, or that --once watches for
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_interval)]
    interval: Duration,
    /// Leave after this long
    #[arg(long, value_name = "TIME", value_parser = parse_duration, conflicts_with = "once")]
    duration: Option<Duration>,
    /// Load the inline library into the job, to trace its calls cheaply and without root
    #[arg(long, requires = "pid")]
    inject: bool,
    /// With json, each snapshot is one line
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
    /// Answer for this node alone: what --job has srun run
    #[arg(long, hide = true, requires = "job")]
    this_node: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = parse_duration(text)?;
    if interval < LEAST_INTERVAL {
        Err("this is too short; give at least 500ms".into())
    } else {
        Ok(interval)
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let snapshot = match &args.job {
        Some(job) if args.this_node => return job::answer(job, |target| watch(target, &args)),
        Some(job) => Some(job::gather(job, args.interval)?),
        None if args.pid.is_empty() => watch(everything()?, &args)?,
        None => watch(Target::Pids(args.pid.clone()), &args)?,
    };
    match snapshot {
        Some(snapshot) if args.format == Format::Json => viewer::print(&(snapshot.to_json() + "\n"))?,
        Some(snapshot) => viewer::print(&weft_report::top::text(&snapshot))?,
        None if args.once => anyhow::bail!(
            "the job ended before there was anything to show.\nUse `weft record` for short runs."
        ),
        None => {}
    }
    Ok(ExitCode::SUCCESS)
}

/// The whole system for root, and for anyone else their own processes that have loaded a parallel runtime.
fn everything() -> anyhow::Result<Target> {
    if rustix::process::geteuid().is_root() {
        return Ok(Target::All);
    }
    let processes = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = processes.filter_map(|entry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let is_own = entry.metadata().ok()?.uid() == rustix::process::getuid().as_raw();
        let maps = is_own.then(|| std::fs::read(entry.path().join("maps")))?.ok()?;
        let maps = String::from_utf8_lossy(&maps);
        maps.split('/').any(|name| weft_apis::Api::of_library(name).is_some()).then_some(pid)
    });
    let pids: Vec<u32> = pids.collect();
    anyhow::ensure!(
        !pids.is_empty(),
        "you are running no MPI, OpenMP or OpenCL program on this machine.\n\
         Name a process with --pid, or a Slurm job with --job ID --once."
    );
    Ok(Target::Pids(pids))
}

/// Hands chunks to the viewer, so that a slow terminal does not hold up the recorder.
struct Channel(SyncSender<Chunk>);

impl Sink for Channel {
    fn accept(&mut self, chunk: Chunk) -> io::Result<()> {
        // A viewer that has left has also told the recorder to stop.
        let _ = self.0.send(chunk);
        Ok(())
    }
}

/// Shows `target` until it ends or the user leaves. With `--once` it shows nothing, and gives the snapshot.
fn watch(target: Target, args: &Args) -> anyhow::Result<Option<Snapshot>> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, stop.clone()).context("cannot listen for signals")?;
    }
    let mut options = Options::new(target);
    (options.duration, options.inject) = (args.duration, args.inject);
    let recorder = Recorder::start(options)?;
    let (sender, chunks) = sync_channel(BACKLOG);
    std::thread::scope(|scope| {
        let viewer = scope.spawn(|| {
            let shown = Viewer::new(args, &stop).and_then(|viewer| viewer.run(chunks));
            stop.store(true, Ordering::Relaxed);
            shown
        });
        let recorded = recorder.run(Channel(sender), &stop);
        let shown = viewer.join().map_err(|_| anyhow::anyhow!("the view failed"))?;
        recorded?;
        Ok(shown?)
    })
}
