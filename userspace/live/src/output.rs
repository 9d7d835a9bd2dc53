//! Chooses the sink for how much of a recording is to be kept.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use weft_proto::{Chunk, FileSink, Sink};

use crate::Hooks;
use crate::background::Background;
use crate::flight::{Flight, Limits};
use crate::summary::SummarySink;

/// How much of a recording to keep.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Keep {
    /// Every event.
    All,
    /// No event, only the activity graph and the report's totals.
    Summary,
    /// Events until the file has this many bytes, and from then on the summary.
    UpTo(u64),
    /// The latest events, in memory until they are asked for.
    Flight(Limits),
}

/// Why an [`Output`] cannot be opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OutputError {
    /// It is a pipe or a device.
    #[error(
        "{0} is not a regular file, and --no-trace, --max-size and --flight rewrite their output in place.\n\
         Give -o a file's path."
    )]
    NotAFile(PathBuf),
    /// The system refused a thread.
    #[error("cannot start a thread for the output: {0}")]
    Thread(io::Error),
}

/// Takes a recording. Its files are complete once it has taken the closing chunk.
pub struct Output(Route);

enum Route {
    Plain(FileSink<File>),
    Processed(Background),
}

impl Output {
    /// Starts writing to `file`, which is empty and is called `path`.
    pub fn open(file: File, path: &Path, keep: Keep, hooks: Hooks) -> Result<Self, OutputError> {
        let stage = match keep {
            Keep::All => return Ok(Self(Route::Plain(FileSink::new(file)))),
            _ if !file.metadata().is_ok_and(|file| file.is_file()) => {
                return Err(OutputError::NotAFile(path.into()));
            }
            Keep::Summary => Background::start(SummarySink::new(file, None, hooks.announce)),
            Keep::UpTo(bytes) => Background::start(SummarySink::new(file, Some(bytes), hooks.announce)),
            Keep::Flight(limits) => Background::start(Flight::new(file, path, limits, hooks)),
        };
        Ok(Self(Route::Processed(stage.map_err(OutputError::Thread)?)))
    }

    /// Lines for the closing summary, on what the files hold. None for a plain trace.
    pub fn summary(&self) -> Vec<String> {
        match &self.0 {
            Route::Plain(_) => Vec::new(),
            Route::Processed(stage) => stage.summary().to_vec(),
        }
    }
}

impl Sink for Output {
    fn accept(&mut self, chunk: Chunk) -> io::Result<()> {
        match &mut self.0 {
            Route::Plain(file) => file.accept(chunk),
            Route::Processed(stage) => stage.accept(chunk),
        }
    }
}
