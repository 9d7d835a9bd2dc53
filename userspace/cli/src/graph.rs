//! `weft graph`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use weft_analysis::graph::Graph;
use weft_report::graph::{self, Detail};

use crate::input::Input;
use crate::progress;

/// Show the program's activity graph: its loops, its calls, the work between them and its messages
///
/// Ranks that make the same calls are shown as one group. It reads full traces and --no-trace files alike.
///
/// Examples:
///   weft graph run.weft                  an outline, on one screen
///   weft graph run.weft -o run.svg       a picture
///   weft graph run.weft --format json    every node, edge and loop, with its statistics
///   weft graph run.weft --format dot | dot -Tpdf > run.pdf
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    /// What to write [default: by the ending of OUT, or else text]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// Write to this file instead of stdout. It replaces only an earlier graph
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Fold nothing in text and SVG. JSON and DOT are always whole
    #[arg(long)]
    all: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Dot,
    Svg,
}

fn format_of(path: &Path) -> Option<Format> {
    clap::ValueEnum::from_str(path.extension()?.to_str()?, true).ok()
}

/// Whether a file that begins with `head` is an earlier output of this command.
fn is_graph(head: &[u8]) -> bool {
    let head = String::from_utf8_lossy(head);
    graph::is_own(&head) || head.starts_with("{\n  \"schema\"") && head.contains("\n  \"notes\": [")
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let trace = args.input.open()?;
    let graph = progress::shown(|| Graph::of(&trace))?;
    let detail = if args.all { Detail::All } else { Detail::Screen };
    let shown = match args.format.or_else(|| format_of(args.output.as_ref()?)).unwrap_or(Format::Text) {
        Format::Text => graph::text(&graph, detail),
        Format::Json => serde_json::to_string_pretty(&graph)? + "\n",
        Format::Dot => graph::dot(&graph),
        Format::Svg => graph::svg(&graph, detail),
    };
    let write = |out: &mut dyn Write| out.write_all(shown.as_bytes()).and_then(|()| out.flush());
    match args.output.filter(|path| path != Path::new("-") && path != Path::new("/dev/stdout")) {
        Some(path) => crate::export::destination::file(&path, is_graph, write)?,
        None => write(&mut std::io::stdout().lock())?,
    }
    Ok(ExitCode::SUCCESS)
}
