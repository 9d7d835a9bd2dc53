//! Wait states, causes, replay, the activity graph and the tuner's search.
#![forbid(unsafe_code)]

mod activity;
mod analyser;
pub mod compare;
mod delays;
mod devices;
mod efficiency;
mod eviction;
mod findings;
mod folded;
pub mod graph;
mod history;
pub mod link;
mod naming;
mod noise;
mod offline;
mod overhead;
mod pipeline;
mod profile;
pub mod projection;
mod quality;
pub mod replay;
mod rows;
mod stored;
pub mod summary;
mod tallies;
mod toml_fault;
pub mod tune;
pub mod units;
mod usage;

pub use analyser::Analyser;
pub use findings::{Rules, RulesError};
pub use offline::{analyse, critical_path};
pub use replay::PathSegment;
pub use stored::CHECKPOINT;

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
         Leave out --from, --to and --ranks, or record without --no-trace."
    )]
    NoEvents,
}

impl From<std::io::Error> for Error {
    fn from(cause: std::io::Error) -> Self {
        Self::Scratch(cause)
    }
}
