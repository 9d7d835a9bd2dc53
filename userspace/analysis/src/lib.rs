//! Wait states, causes, replay, the activity graph, projection and comparison.
#![forbid(unsafe_code)]

pub mod compare;
mod diagnosis;
pub mod digest;
pub mod graph;
pub mod link;
pub mod names;
mod offline;
mod parallel;
mod pipeline;
pub mod projection;
pub mod replay;
pub mod source;
pub mod states;
mod store;
mod stored;
pub mod summary;
mod timeline;
pub mod units;

pub use diagnosis::actions::SHORTEST_RUN_NS;
pub use diagnosis::analyser::Analyser;
pub use diagnosis::findings::{Rules, RulesError};
pub use offline::{align_and_analyse, analyse, critical_path, ending};
pub use replay::PathSegment;
pub use stored::CHECKPOINT;
pub use stored::ending_by_status;
pub use weft_tune as tune;

/// Why a trace could not be analysed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A long trace's dependency graph is kept in a temporary file.
    #[error(
        "cannot keep this trace's dependency graph in a temporary file: {0}.\n\
         Point TMPDIR at a folder with free space, or choose less with --from and --to."
    )]
    Scratch(std::io::Error),
    /// A part was selected of a recording that kept no events.
    #[error(
        "this recording kept a summary and no events, so no part of it can be selected.\n\
         Leave out --from, --to, --ranks, --pid, --comm and --job, or record without --no-trace."
    )]
    NoEvents,
}

impl From<std::io::Error> for Error {
    fn from(cause: std::io::Error) -> Self {
        Self::Scratch(cause)
    }
}
