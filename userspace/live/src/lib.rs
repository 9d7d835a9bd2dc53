//! Follows a recording while it is made, in memory that does not grow with time.
//!
//! An [`Output`] is the sink behind `weft record`: a plain file, the online model's file, or the flight recorder.
//! [`top`] keeps what `weft top` shows.
#![cfg_attr(not(test), forbid(unsafe_code))]

mod background;
mod catalog;
mod flight;
mod output;
mod summary;
#[cfg(test)]
mod tests;
pub mod top;

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use flight::Limits;
pub use output::{Keep, Output, OutputError};

/// What an [`Output`] needs of the program that it is in.
#[non_exhaustive]
pub struct Hooks {
    /// Creates the file of a flight recorder's second or later dump.
    pub create: fn(&Path) -> io::Result<File>,
    /// Tells the user something at once.
    pub announce: fn(&str),
    /// Set it to have the flight recorder write its window.
    pub dump_request: Arc<AtomicBool>,
}

impl Default for Hooks {
    fn default() -> Self {
        Self { create: |path| File::create_new(path), announce: |_| {}, dump_request: Arc::default() }
    }
}
