//! `weft import`.

use std::path::PathBuf;
use std::process::ExitCode;

use weft_analysis::units;
use weft_import::Import;

use crate::progress;
use crate::record::{Destination, say};

/// Convert traces of the PyTorch profiler, from CUDA or ROCm
///
/// Examples:
///   weft import trace.json -o run.weft       then: weft report run.weft
///   weft import logs/ -o job.weft            a folder with one file for each rank
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
pub struct Args {
    /// Files of JSON, plain or gzipped, or a folder of them
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The trace to write
    #[arg(short, long, value_name = "FILE", default_value = "run.weft")]
    output: PathBuf,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let steps = progress::shared();
    let import = progress::shown(|| Import::read(&args.files, &steps))?;
    let (destination, file) = Destination::create(&args.output)?;
    let summary = progress::shown(|| import.write(file, &steps)).inspect_err(|_| destination.undo())?;
    destination.note_on_earlier().iter().for_each(|note| say(note));
    let some = |count, what| format!("{} {what}{}", units::count(count), if count == 1 { "" } else { "s" });
    let (path, size) =
        (destination.path().display(), destination.path().metadata().map_or(0, |file| file.len()));
    say(&format!(
        "wrote {path} ({}): {}, {}, {}, {}.\nNext: weft report {path}",
        units::bytes(size),
        units::duration(summary.duration_ns),
        some(summary.files, "profile"),
        some(summary.host_events, "host event"),
        some(summary.commands, "device command"),
    ));
    Ok(ExitCode::SUCCESS)
}
