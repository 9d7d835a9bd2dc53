//! `weft compare`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::bail;
use weft_analysis::Rules;
use weft_analysis::compare::{Comparison, Options, Run, compare};
use weft_report::html::Page;
use weft_report::{safe, units};

use crate::export::destination;
use crate::input::Cut;
use crate::progress;

/// Compare runs: before and after, or a series over ranks or threads
///
/// Each FILE is one run: a trace, or a folder of per-node files. More than two are a scaling series if
/// their sizes differ. If not, the last is compared with the others.
///
/// Examples:
///   weft compare before.weft after.weft
///   weft compare old-*.weft --vs new-*.weft --fail-above 5%
///   weft compare n1.weft n2.weft n4.weft n8.weft --format html -o scaling.html
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
pub struct Args {
    /// The runs
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Repeats of "after". The other files are then repeats of "before"
    #[arg(long, value_name = "FILE", num_args = 1..)]
    vs: Vec<PathBuf>,
    /// Exit with status 1 unless the runs show that "after" is at most this much slower (such as 5%)
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    fail_above: Option<f64>,
    /// The least change in run time that counts [default: 3%, or --fail-above if that is lower]
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    noise: Option<f64>,
    /// In this series, the problem grows in step with the ranks and threads
    #[arg(long)]
    weak: bool,
    /// How to write the result
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// Write it to this file. It replaces only an earlier result
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    #[command(flatten)]
    cut: Cut,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Html,
}

/// The sign is required, because 0.05 could mean 5% or 0.05%.
fn parse_percent(text: &str) -> Result<f64, String> {
    let percent = text.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    let percent = percent.filter(|percent| percent.is_finite() && *percent >= 0.0);
    percent.map(|percent| percent / 100.0).ok_or("this is not a percentage; write it like 5%".into())
}

fn is_result(head: &[u8]) -> bool {
    let starts = ["Runs\n  ", "{\n  \"schema\": 1,\n  \"groups\"", Page::SIGNATURE];
    starts.iter().any(|start| head.starts_with(start.as_bytes()))
}

/// Fails unless the runs show that "after" is within `limit`.
fn gate(comparison: &Comparison, limit: f64) -> anyhow::Result<()> {
    let Some(difference) = &comparison.difference else {
        bail!(
            "--fail-above needs a before and an after, and these runs are a series\nSeparate the two with --vs."
        );
    };
    if let Some(run) = comparison.runs.iter().find(|run| !run.finished) {
        bail!(
            "{} is not a whole, successful run, so it cannot pass --fail-above\nRecord it again.",
            safe(&run.name)
        );
    }
    let (change, shown_limit) = (units::percent(difference.change), units::percent(limit));
    if difference.is_slower_than(limit) {
        bail!("the run is {change} slower, which is above the limit of {shown_limit}");
    }
    if !difference.is_within(limit) {
        bail!(
            "the runs do not show that the change, which is {change}, is within the limit of {shown_limit}\n\
             Record more repeats, while nothing else runs."
        );
    }
    Ok(())
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.files.len() + args.vs.len() < 2 {
        bail!(
            "a comparison needs two runs or more\nA folder counts as one run; for the runs in it, write DIR/*.weft."
        );
    }
    let read = |path: &PathBuf| {
        let (trace, report) =
            args.cut.analyse(std::slice::from_ref(path), &Rules::default()).map_err(|error| {
                let is_named = error.is::<weft_proto::Error>();
                if is_named { error } else { error.context(format!("cannot analyse {}", path.display())) }
            })?;
        Ok(progress::shown(|| Run::new(&path.to_string_lossy(), &trace, report)))
    };
    let runs = args.files.iter().chain(&args.vs).map(read).collect::<anyhow::Result<_>>()?;
    let usual = Options::default().noise;
    let noise = args.noise.unwrap_or(args.fail_above.map_or(usual, |limit| limit.min(usual)));
    let before = (!args.vs.is_empty()).then_some(args.files.len());
    let comparison = compare(runs, Options { before, noise, weak: args.weak });

    let result = match args.format {
        Format::Text => weft_report::compare::text(&comparison),
        Format::Json => serde_json::to_string_pretty(&comparison)? + "\n",
        Format::Html => weft_report::compare::html(&comparison),
    };
    let write = |out: &mut dyn Write| out.write_all(result.as_bytes()).and_then(|()| out.flush());
    let written = match args.output.filter(|path| path.as_os_str() != "-") {
        Some(path) => destination::file(&path, is_result, write),
        None => write(&mut std::io::stdout()).map_err(Into::into),
    };
    // The gate comes first, since a reader that closed the pipe early would otherwise count as a pass.
    args.fail_above.map(|limit| gate(&comparison, limit)).transpose()?;
    written.map(|()| ExitCode::SUCCESS)
}
