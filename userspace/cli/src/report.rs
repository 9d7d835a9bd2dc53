//! `weft report`.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, anyhow, bail};
use weft_analysis::Rules;
use weft_analysis::graph::Graph;
use weft_analysis::states::States;
use weft_analysis::summary::Report;
use weft_proto::Trace;
use weft_report::graph::{Detail, svg};
use weft_report::html::{Extras, Page};
use weft_report::text::{self, Screen};

use crate::export::destination;
use crate::input::{Cut, Input};
use crate::progress;

const MAX_RULES_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Html,
}

/// Say how a run ended, what made it slow, and what to do about that
///
/// Examples:
///   weft report run.weft
///   weft report run.weft --format html -o run.html
///   weft report job/ --format json --from 10s --to 20s
///   weft report run.weft --rules site.toml
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    /// How to write it [default: by the ending of OUT, or else text]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Add to or change the rules that make findings and actions (may be repeated)
    #[arg(long, value_name = "FILE")]
    rules: Vec<PathBuf>,
    /// Leave out set-up and tear-down: take the range from the activity graph's main loop
    #[arg(long)]
    main_loop: bool,
    /// Show every action, every finding and every row of the text report
    #[arg(long)]
    full: bool,
    /// Leave the text of source files out of the report, which then only names their lines
    #[arg(long)]
    no_source: bool,
}

fn add_rules(rules: &mut Rules, path: &Path) -> anyhow::Result<()> {
    let (shown, mut bytes) = (path.display(), Vec::new());
    let read =
        std::fs::File::open(path).and_then(|file| file.take(MAX_RULES_BYTES + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read the rules in {shown}"))?;
    if bytes.len() as u64 > MAX_RULES_BYTES {
        bail!("{shown} is over 1 MB, so it is no rules file.\nGive --rules a TOML file of [[rule]] tables.");
    }
    let text = std::str::from_utf8(&bytes).map_err(|error| {
        let line = bytes[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count() + 1;
        anyhow!("{shown}: line {line}: this is not UTF-8 text.\nSave the file as UTF-8.")
    })?;
    let fault = |error| {
        anyhow!(
            "{shown}: {}\nCorrect that line; docs/rules.md describes the format.",
            weft_report::safe(&format!("{error}"))
        )
    };
    rules.extend(text).map_err(fault)
}

fn is_report(head: &[u8]) -> bool {
    [text::SIGNATURE, Page::SIGNATURE, "{\n  \"schema\": 1,\n  \"duration_ns\""]
        .iter()
        .any(|start| head.starts_with(start.as_bytes()))
}

/// The rest of the page stands without the timeline or the graph, so a fault in either is only a note.
fn page(trace: &Trace, report: &Report, has_source: bool) -> String {
    let overview = progress::shown(|| States::of(trace, |_| {})?.overview())
        .inspect_err(|error| eprintln!("weft: the page has no timeline: {error}"))
        .ok();
    let graph = progress::shown(|| Graph::of(trace))
        .inspect_err(|error| eprintln!("weft: the page has no activity graph: {error}"));
    let graph = graph.ok().filter(|graph| !graph.groups.is_empty()).map(|graph| svg(&graph, Detail::Screen));
    let mut extras = Extras::default();
    (extras.overview, extras.activity_graph) = (overview.as_ref(), graph.as_deref());
    extras.sources = has_source.then(|| trace.definitions());
    weft_report::html::report_with(report, extras)
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut rules = Rules::default();
    args.rules.iter().try_for_each(|path| add_rules(&mut rules, path))?;
    let output = args.output.unwrap_or("-".into());
    let format = args.format.unwrap_or(match output.extension().and_then(|ending| ending.to_str()) {
        Some("json") => Format::Json,
        Some("html" | "htm") => Format::Html,
        _ => Format::Text,
    });
    let analyse = if args.main_loop { Cut::analyse_main_loop } else { Cut::analyse };
    let (trace, mut report) = analyse(&args.input.cut, &args.input.files, &rules)?;
    let size = rustix::termios::tcgetwinsize(std::io::stdout())
        .ok()
        .filter(|size| size.ws_col > 0 && destination::is_stdout(&output));
    let written = match format {
        Format::Json => serde_json::to_string_pretty(&report)? + "\n",
        Format::Html => page(&trace, &report, !args.no_source),
        Format::Text => {
            if !args.no_source {
                weft_analysis::source::add_text(&mut report.lines, trace.definitions());
            }
            let (width, height) =
                size.map_or((100, 24), |size| (usize::from(size.ws_col).min(120), size.ws_row.into()));
            text::report(&report, Screen { width, height: (!args.full).then_some(height) })
        }
    };
    destination::file(&output, is_report, |out| out.write_all(written.as_bytes()))?;
    Ok(ExitCode::SUCCESS)
}
