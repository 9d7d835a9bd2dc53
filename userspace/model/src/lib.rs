//! Turns a trace's events into calls, matched messages, regions and device commands.
//!
//! A [`Model`] takes events one at a time, from a file or a live recording, and tells an [`Observer`]
//! what they add up to. It keeps only what is still open, so its memory does not grow with the run.
//!
//! It has two parts: one follows each process alone, and the other matches MPI events between them. [`ShardModel`] and
//! [`match_logs`] run those as two steps, of which the first can be spread over cores and nodes.
#![forbid(unsafe_code)]

pub mod align;
mod flat_map;
mod in_use;
mod local;
mod matching;
mod model;
mod mpi_event;
mod output;
mod pending;
mod reorder;
mod small_map;
mod sync_log;
mod system;

pub use flat_map::FlatMap;
pub use in_use::InUse;
pub use local::hides_waits;
pub use model::{Model, read};
pub use mpi_event::RENDEZVOUS_BYTES;
pub use output::*;
pub use pending::PendingSync;
pub use reorder::SyncObserver;
pub use sync_log::{ShardModel, SyncLog, match_logs};
pub use system::{FileAccess, Sleep, SleepKind};

/// The element `index` of `list`, which grows to have one. The reader hands out ids densely.
#[inline(always)]
pub fn grown<T: Default>(list: &mut Vec<T>, index: usize) -> &mut T {
    #[cold]
    #[inline(never)]
    fn grow<T: Default>(list: &mut Vec<T>, index: usize) -> &mut T {
        list.resize_with(index + 1, T::default);
        &mut list[index]
    }
    if index >= list.len() {
        return grow(list, index);
    }
    &mut list[index]
}
