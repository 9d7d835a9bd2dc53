//! The ids that a live model still needs.
//!
//! Results trail the events, so an id can be needed after its last event. Once it is forgotten, the reader may give it
//! to a new definition.

use rustc_hash::FxHashSet;
use weft_proto::{CommId, ProcessId, ThreadId};

/// The ids that a model's open operations and undelivered results name.
#[derive(Debug, Default)]
#[allow(missing_docs)]
pub struct InUse {
    pub communicators: FxHashSet<CommId>,
    pub threads: FxHashSet<ThreadId>,
    pub processes: FxHashSet<ProcessId>,
}
