//! Why an import fails. Each message gives the cause, then the fix.

use std::io;
use std::path::{Path, PathBuf};

/// Why an import has failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// One of its inputs is at fault.
    #[error("{} {fault}", path.display())]
    #[allow(missing_docs)]
    Input { path: PathBuf, fault: Fault },
    /// The events could not be sorted.
    #[error("a temporary file failed: {0}.\nSet TMPDIR to a folder with room.")]
    Temporary(io::Error),
    /// The trace could not be written.
    #[error("cannot write the trace: {0}.\nChoose another place with -o.")]
    Output(io::Error),
}

/// What is wrong with an input.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Fault {
    #[error("cannot be read: {0}.\nCheck its name and who may read it.")]
    Unreadable(io::Error),
    #[error("has no .json or .json.gz file.\nName the folder that the profiler wrote to, or its files.")]
    EmptyFolder,
    #[error("is cut short.\nCopy it again, or let the job finish writing it.")]
    Cut,
    #[error("is damaged: {0}.\nCopy it again, or export it anew.")]
    Damaged(String),
    #[error(
        "is not a trace of the PyTorch profiler: {0}.\nGive a file from export_chrome_trace or tensorboard_trace_handler."
    )]
    Foreign(&'static str),
    #[error("is too large: {0}.\nProfile fewer steps, with torch.profiler.schedule.")]
    Oversized(&'static str),
    #[error("is of rank {0}, and so is {other}.\nGive one file for each rank, all of the same steps.", other = .1.display())]
    SameRank(u32, PathBuf),
}

impl Fault {
    pub(crate) fn at(self, path: &Path) -> Error {
        Error::Input { path: path.into(), fault: self }
    }
}
