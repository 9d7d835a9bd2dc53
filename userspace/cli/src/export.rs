//! `weft export`.

pub mod destination;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use weft_export::{Written, otf2, parquet, perfetto, pprof};

use crate::input::Input;
use crate::progress;

/// Convert a trace for another tool
///
/// Examples:
///   weft export run.weft --format perfetto -o run.pftrace    then open it at ui.perfetto.dev
///   weft export job/ --from 10s --to 12s --ranks 0-7 -o part.pftrace
///   weft export run.weft --format pprof -o run.pb.gz         then: pprof -top run.pb.gz
///   weft export job/ --format otf2 -o archive                then: vite archive/traces.otf2
///   weft export job/ --format parquet -o tables              then query 'tables/calls/*/*.parquet'
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    /// The format to write
    #[arg(long, value_enum, default_value_t = Format::Perfetto)]
    format: Format,
    /// The file (- for standard output), or for otf2 and parquet the folder. It replaces only an earlier export of this format
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// With otf2, leave out device commands, whose locations Scalasca refuses
    #[arg(long)]
    no_devices: bool,
    /// With perfetto, keep every event even if a browser cannot load that many
    #[arg(long)]
    full: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// The timeline, for the Perfetto UI and its trace processor
    Perfetto,
    /// Calls, messages, teams and device commands, for Vampir, ViTE and Scalasca. Needs libotf2 3
    Otf2,
    /// The stack samples, for pprof and speedscope
    Pprof,
    /// Tables partitioned by host, for DuckDB, pandas and Spark
    Parquet,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if destination::is_stdout(&args.output) && std::io::stdout().is_terminal() {
        anyhow::bail!(
            "an export is binary, and standard output is a terminal.\nGive -o a file, or use a pipe."
        );
    }
    anyhow::ensure!(
        !args.no_devices || matches!(args.format, Format::Otf2),
        "--no-devices is only for OTF2.\nAdd --format otf2, or leave it out."
    );
    anyhow::ensure!(
        !args.full || matches!(args.format, Format::Perfetto),
        "--full is only for Perfetto, since the other formats always have every event.\nLeave it out."
    );
    let (trace, path) = (args.input.open()?, &args.output);
    let write_otf2 = if args.no_devices { otf2::write_without_devices } else { otf2::write };
    let written = progress::shown(|| match args.format {
        Format::Perfetto => destination::file(path, perfetto::is_export, |out| match args.full {
            true => perfetto::write_full(&trace, out),
            false => perfetto::write(&trace, out),
        }),
        Format::Pprof => destination::file(path, pprof::is_export, |out| pprof::write(&trace, out)),
        Format::Otf2 => destination::folder(path, "otf2", |folder| write_otf2(&trace, folder)),
        Format::Parquet => destination::folder(path, "parquet", |folder| parquet::write(&trace, folder)),
    })?;
    warn(&trace, &written);
    if let Format::Otf2 = args.format {
        eprintln!("Open {} in an OTF2 reader.", path.join(otf2::ANCHOR).display());
    }
    Ok(ExitCode::SUCCESS)
}

/// Says what the export lacks. Damage to events is known only once they have been read.
pub fn warn(trace: &weft_proto::Trace, written: &Written) {
    let warn = |text: &str| eprintln!("weft: warning: {text}");
    for error in trace.unreadable() {
        warn(&format!("a file is left out: {error}"));
    }
    for file in trace.files() {
        let path = file.path.display();
        if file.ending.is_none() {
            warn(&format!("{path} is cut short, so the export ends with its last whole chunk."));
        }
        if file.skipped_bytes > 0 || file.damaged_chunks() > 0 {
            warn(&format!("{path} is damaged, so the export has only its intact chunks."));
        }
        if file.lost_events > 0 {
            warn(&format!("{} events were lost while {path} was recorded.", file.lost_events));
        }
        if file.ending.is_some_and(|ending| ending.events_until_ns != 0) {
            warn(&format!(
                "some or all of {path} has no events to export, because of --no-trace or --max-size."
            ));
        }
    }
    let nodes = trace.definitions().hosts.iter().map(|(_, host)| host.job_nodes).max().unwrap_or(0);
    if nodes as usize > trace.files().len() {
        warn(&format!("the job had {nodes} nodes, and the export has {}.", trace.files().len()));
    }
    written.warnings.iter().for_each(|text| warn(text));
}
