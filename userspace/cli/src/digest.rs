//! `weft digest`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use weft_analysis::{digest, units};
use weft_cluster::Job;
use weft_proto::Trace;
use weft_report::safe;

use crate::export::destination;
use crate::progress;

/// Do the first step of a report for each file, on the node where it lies
///
/// A file's digest goes beside it, and `weft report` then uses it in place of the file's events. Under a launcher each
/// node takes the file that it recorded, and tasks on other nodes share the files out among them.
///
/// Examples:
///   srun --ntasks-per-node=1 weft digest job/      then: weft report job/
///   mpirun --map-by ppr:1:node --bind-to none weft digest job/
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
pub struct Args {
    /// Trace files, or a folder of per-node files
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

/// Those of `files` that this task of `job` is to digest on the node `host`.
fn share(mut files: Vec<PathBuf>, job: &Job, host: &str) -> Vec<PathBuf> {
    let is_own = |file: &PathBuf| file.file_stem().is_some_and(|stem| stem == host);
    if files.iter().any(is_own) && job.spans_nodes() {
        files.retain(|file| is_own(file) && job.local_rank == 0);
        return files;
    }
    files.into_iter().skip(job.rank as usize).step_by(job.size().max(1) as usize).collect()
}

/// Returns what to tell the user.
fn digest_one(file: &Path) -> anyhow::Result<String> {
    anyhow::ensure!(
        file.is_file() || !file.exists(),
        "{} is not a regular file, so its digest has no place.\nSave the trace to a file first.",
        file.display()
    );
    let (trace, path) = (Trace::open_with(&[file], progress::shared())?, digest::path_of(file));
    let shown = safe(&path.to_string_lossy());
    if digest::is_current(&trace) {
        return Ok(format!("{shown} is up to date."));
    }
    destination::file(&path, digest::is_digest, |out| digest::write(&trace, out))?;
    Ok(format!("wrote {shown} ({}).", units::bytes(path.metadata()?.len())))
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut files = Vec::new();
    for path in &args.files {
        files.extend(Trace::files_at(path)?);
    }
    if let Some(job) = Job::current() {
        files = share(files, &job, &crate::record::node_file_stem());
    }
    let mut status = ExitCode::SUCCESS;
    for file in files {
        // One bad file does not keep the others from their digests.
        match progress::shown(|| digest_one(&file)) {
            Ok(line) => eprintln!("weft: {line}"),
            Err(error) => {
                eprintln!("weft: {error:#}");
                status = ExitCode::FAILURE;
            }
        }
    }
    Ok(status)
}
