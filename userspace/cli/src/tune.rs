//! `weft tune`.

mod launch;
mod outcome;
mod regions;
mod runner;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use weft_tune::{
    Conclusion, Journal, JournalError, MIN_RUNS, Method, Objective, Options, PlanFile, Rapl, tune,
};

use crate::input::parse_duration;
use crate::pinned_path::PinnedPath;
use launch::Launcher;
use outcome::Summary;
use runner::Runner;

/// Find the best thread count for each OpenMP parallel region
///
/// Runs CMD many times, so it must be safe to repeat. Its output is hidden, and its input is empty unless
/// it is redirected from a file. After an interruption, the same command resumes.
///
/// Examples:
///   weft tune -- ./app small.in && weft run --plan plan.toml -- ./app large.in
///   weft tune --time 30m --objective energy -- mpirun -n 2 ./app
///   weft tune --check 'grep -q "residual ok"' -- ./app
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
pub struct Args {
    /// Where to write the plan
    #[arg(short, long, value_name = "FILE", default_value = "plan.toml")]
    output: PathBuf,
    /// What to minimise
    #[arg(long, value_enum, default_value = "time")]
    objective: ObjectiveArg,
    /// How to search
    #[arg(long, value_enum, default_value = "curves")]
    search: SearchArg,
    /// Run CMD at most this often
    #[arg(long, value_name = "N", value_parser = parse_runs)]
    runs: Option<u32>,
    /// Start no run that would end after this much running time (such as 10m)
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    time: Option<Duration>,
    /// A shell command that reads each run's output on its input, and fails if the results are wrong
    #[arg(long, value_name = "CMD")]
    check: Option<String>,
    /// Leave a region alone, named by its function, its file:line or its address
    #[arg(long, value_name = "REGION")]
    skip: Vec<String>,
    /// Discard the runs of an interrupted search
    #[arg(long)]
    restart: bool,
    /// Seeds the firefly searches
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ObjectiveArg {
    /// Wall-clock time
    Time,
    /// Joules from RAPL, or core-seconds where that cannot be read
    Energy,
    /// Their product
    EnergyDelay,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum SearchArg {
    /// Fit a scaling curve to each region; needs the fewest runs
    Curves,
    /// Firefly search on whole runs
    Firefly,
    /// Firefly search, with linear regression scoring the candidates
    FireflyLinear,
    /// Firefly search, with a random forest scoring the candidates
    FireflyForest,
}

fn parse_runs(text: &str) -> Result<u32, String> {
    let runs = text.parse().ok().filter(|&runs| runs >= MIN_RUNS);
    runs.ok_or(format!("telling a gain from noise takes at least {MIN_RUNS} runs; give that many or more"))
}

impl Args {
    fn options(&self) -> Options {
        let method = match self.search {
            SearchArg::Curves => Method::Curves,
            SearchArg::Firefly => Method::Firefly,
            SearchArg::FireflyLinear => Method::FireflyLinear,
            SearchArg::FireflyForest => Method::FireflyForest,
        };
        let objective = match self.objective {
            ObjectiveArg::Time => Objective::Time,
            ObjectiveArg::Energy => Objective::Energy,
            ObjectiveArg::EnergyDelay => Objective::EnergyDelay,
        };
        Options { method, objective, seed: self.seed, runs: self.runs, time: self.time }
    }

    /// What must be the same for an earlier search's runs to count.
    fn subject(&self, joules: bool) -> String {
        let tuning = |name: &OsString| {
            ["OMP_", "GOMP_", "KMP_"].iter().any(|of| name.to_string_lossy().starts_with(of))
        };
        let mut variables: Vec<_> = std::env::vars_os().filter(|(name, _)| tuning(name)).collect();
        variables.sort();
        let place = (rustix::system::uname().nodename().to_owned(), std::env::current_dir().ok());
        let cpus = std::thread::available_parallelism().ok();
        format!("{:?}", (&self.command, &self.check, variables, place, cpus, joules))
    }
}

fn open_energy_counters() -> Option<Rapl> {
    let cause = match Rapl::open(Path::new(Rapl::ROOT)) {
        Ok(rapl) => return Some(rapl),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            "this machine has no energy counters (RAPL)".into()
        }
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            format!("only root can read {}/intel-rapl:*/energy_uj", Rapl::ROOT)
        }
        Err(error) => format!("the energy counters cannot be read ({error})"),
    };
    eprintln!("weft: {cause}, so core-seconds stand in for energy");
    None
}

/// Whether there is a plan at `path`. Any other file there is an error.
fn holds_plan(path: &Path) -> anyhow::Result<bool> {
    let refuse =
        format!("{} exists and is not a plan\nChoose another name with -o, or remove it.", path.display());
    match std::fs::metadata(path) {
        Err(_) => Ok(false),
        Ok(file) if file.is_file() && file.len() == 0 => Ok(false),
        Ok(_) if crate::run::read_plan(path).is_ok() => Ok(true),
        Ok(_) => bail!(refuse),
    }
}

/// Replaces the file in one step, so that a full disk leaves the old plan.
fn write_plan(plan: &PlanFile, path: &Path) -> anyhow::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    let pinned = PinnedPath::new(path)?;
    let target = std::path::absolute(pinned.target())?;
    let mut file = tempfile::Builder::new()
        .permissions(PermissionsExt::from_mode(0o666))
        .tempfile_in(target.parent().unwrap_or(&target))?;
    file.write_all(plan.to_toml().as_bytes())?;
    file.persist(&target)?;
    Ok(())
}

fn open_journal(path: &Path, subject: &str) -> Result<Journal, JournalError> {
    let file = PinnedPath::new(path).and_then(|pinned| pinned.open(&mut Journal::options()));
    Journal::in_file(file.map_err(|error| JournalError::Io(path.into(), error))?, path, subject)
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let options = args.options();
    holds_plan(&args.output)?;
    let rapl = (options.objective != Objective::Time).then(open_energy_counters).flatten();
    let joules = rapl.is_some();
    let launcher = Launcher::new(&args.command, args.check.as_deref(), rapl)?;
    let mut journal = open_journal(&args.output.with_added_extension("progress"), &args.subject(joules))?;
    if args.restart {
        journal.forget();
    }
    let mut runner = Runner::new(launcher, journal, &args.skip, options.runs);
    let outcome = tune(&mut runner, &options);
    let Runner { journal, mut names, launcher, .. } = runner;
    let outcome = match outcome {
        Ok(outcome) => outcome,
        Err(error) => {
            let resume = if journal.is_empty() {
                journal.remove()?;
                ""
            } else {
                "\nThe finished runs are kept, and the same command resumes."
            };
            eprintln!("weft: {error:#}{resume}");
            return Ok(launcher
                .interrupted()
                .map_or(ExitCode::FAILURE, |signal| ExitCode::from(128 + signal)));
        }
    };
    if outcome.choices.is_empty() {
        journal.remove()?;
        bail!(
            "the command ran no OpenMP parallel region that weft could see\n\
             It must load libgomp or libomp as a shared library, on this machine, with its environment kept."
        );
    }
    for skip in
        args.skip.iter().filter(|skip| !outcome.choices.iter().any(|of| names.matches(&of.region, skip)))
    {
        eprintln!("weft: warning: --skip {skip} names no region that ran");
    }

    let summary =
        Summary::new(&outcome, &mut names, &args.command, options.objective, joules, args.check.is_some());
    let unfinished = outcome.conclusion == Conclusion::OutOfRuns;
    // A search that learned nothing must not replace the plan of one that did.
    let written = !(holds_plan(&args.output)? && unfinished);
    if written {
        write_plan(&summary.plan(), &args.output)
            .with_context(|| format!("cannot write {}", args.output.display()))?;
    }
    if !unfinished {
        journal.remove()?;
    }
    summary.warnings.iter().for_each(|warning| eprintln!("weft: warning: {warning}"));
    write!(std::io::stdout(), "{}", summary.text(written.then_some(&args.output)))?;
    Ok(ExitCode::SUCCESS)
}
