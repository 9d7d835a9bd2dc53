//! The arguments of every verb that reads a trace.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::bail;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use weft_analysis::Rules;
use weft_analysis::summary::Report;
use weft_proto::{ProcessChoice, Selection, Trace, nanos};
use weft_report::{safe, units};

use crate::progress;

/// The part of a trace to read.
#[derive(clap::Args)]
pub struct Cut {
    /// Skip what precedes this time, counted from the start of the trace (such as 1.5s or 200ms)
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    from: Option<Duration>,
    /// Skip what follows this time
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    to: Option<Duration>,
    /// Read only these world ranks (such as 0,4-7)
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_ranks)]
    ranks: Vec<RangeInclusive<u32>>,
    /// Read only the processes with these pids
    #[arg(long, value_name = "P", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Read only the processes of these programs (such as postgres)
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    comm: Vec<String>,
    /// Read only the processes of these batch jobs
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    job: Vec<String>,
}

impl Cut {
    fn selection(&self) -> Selection {
        Selection { from: self.from.map(nanos), to: self.to.map(nanos), ranks: self.ranks.clone() }
    }

    fn choice(&self) -> ProcessChoice {
        let mut choice = ProcessChoice::default();
        (choice.pids, choice.jobs) = (self.pid.clone(), self.job.clone());
        choice.commands =
            self.comm.iter().filter_map(|name| name.rsplit('/').next()).map(String::from).collect();
        choice
    }

    /// Opens `files` as one trace, aligns its hosts' clocks, and selects this part of it.
    pub fn open(&self, files: &[PathBuf]) -> anyhow::Result<Trace> {
        progress::shown(|| {
            let mut trace = open_unaligned(files)?;
            weft_model::align::align(&mut trace, self.selection())?;
            trace.choose(self.choice())?;
            Ok(trace)
        })
    }

    /// The main loop of this part, with its report.
    pub fn analyse_main_loop(&self, files: &[PathBuf], rules: &Rules) -> anyhow::Result<(Trace, Report)> {
        let mut trace = self.open(files)?;
        progress::shown(|| {
            let Some(span) = weft_analysis::graph::main_loop_span(&trace).filter(|(from, to)| from < to)
            else {
                bail!(
                    "this trace's events show no loop of MPI, OpenMP or device calls.\n\
                     Choose the range with --from and --to, or record with --function for a function that each step calls."
                );
            };
            let ending = weft_analysis::ending(&trace)?;
            let [from, to] = [span.0, span.1].map(|time| time.saturating_sub(trace.whole_span().0));
            trace.select(Selection { from: Some(from), to: Some(to), ..self.selection() })?;
            let mut report = Report { ending, ..weft_analysis::analyse(&trace, rules)? };
            let [from, to] = [from, to].map(units::duration);
            report.quality.notes.insert(0, format!("This is the main loop alone, from {from} to {to}."));
            Ok((trace, report))
        })
    }

    /// This part, with its report. That of a whole trace comes from its digests, where it has them.
    pub fn analyse(&self, files: &[PathBuf], rules: &Rules) -> anyhow::Result<(Trace, Report)> {
        if self.selection() != Selection::default() || self.choice() != ProcessChoice::default() {
            let trace = self.open(files)?;
            let report = progress::shown(|| weft_analysis::analyse(&trace, rules))?;
            return Ok((trace, report));
        }
        let mut warnings = Vec::new();
        let analysed = progress::shown(|| {
            let mut trace = open_unaligned(files)?;
            let rejected = |path: &Path, why| warnings.push(format!("{} is not used: {why}", path.display()));
            let report = weft_analysis::align_and_analyse(&mut trace, rules, rejected)?;
            Ok((trace, report))
        });
        if let Some((first, others)) = warnings.split_first() {
            let others =
                if others.is_empty() { String::new() } else { format!(" Nor are {} more.", others.len()) };
            eprintln!(
                "weft: warning: {}.{others} The events are read instead; `weft digest` makes new digests.",
                safe(first)
            );
        }
        analysed
    }
}

/// `-` stands for standard input.
fn open_unaligned(files: &[PathBuf]) -> Result<Trace, weft_proto::Error> {
    // A job's files are all open at once. If the limit stays too low, the files past it are named as unreadable.
    _ = setrlimit(
        Resource::Nofile,
        Rlimit { current: getrlimit(Resource::Nofile).maximum, ..getrlimit(Resource::Nofile) },
    );
    let paths = files.iter().map(|file| if file == "-" { Path::new("/dev/stdin") } else { file });
    Trace::open_with(&Vec::from_iter(paths), progress::shared())
}

/// One trace.
#[derive(clap::Args)]
pub struct Input {
    /// Trace files (- for standard input), or a folder of per-node files
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub cut: Cut,
}

impl Input {
    /// Opens the selected part.
    pub fn open(&self) -> anyhow::Result<Trace> {
        self.cut.open(&self.files)
    }
}

/// Reads a duration with a unit, or a bare number of seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds
        .or_else(|| humantime::parse_duration(text).ok())
        .ok_or_else(|| "this is not a duration; write it like 200ms, 1.5s or 10m".into())
}

fn parse_ranks(text: &str) -> Result<RangeInclusive<u32>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("this is not a rank or a rising range; write the list like 0,4-7".into()),
    }
}
