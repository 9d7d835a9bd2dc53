//! Turns a trace's events into calls, matched messages, regions and device commands.
//!
//! A [`Model`] takes events one at a time, from a file or a live recording, and tells an [`Observer`]
//! what they add up to. It keeps only what is still open, so its memory does not grow with the run.
#![forbid(unsafe_code)]

pub mod align;
mod calls;
mod collectives;
mod device;
mod ended;
mod gaps;
mod line;
mod messages;
mod model;
mod openmp;
mod output;
mod ranks;
mod scheduler;
mod status;
mod threads;

pub use ended::InUse;
pub use gaps::hides_waits;
pub use messages::RENDEZVOUS_BYTES;
pub use model::{Model, read};
pub use output::*;

/// The element `index` of `list`, which grows to have one. The reader hands out ids densely.
pub fn grown<T: Default>(list: &mut Vec<T>, index: usize) -> &mut T {
    if index >= list.len() {
        list.resize_with(index + 1, T::default);
    }
    &mut list[index]
}
