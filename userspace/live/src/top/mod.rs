//! What each rank of a running job is doing. A [`Watch`] follows a recording and takes [`Snapshot`]s.

mod diagnosis;
mod snapshot;
mod stack;
mod watch;

pub use diagnosis::who;
pub use snapshot::{Action, Call, Finding, Hot, Process, Rate, Shares, Snapshot};
pub use watch::Watch;
