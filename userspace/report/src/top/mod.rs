//! Draws a [`Snapshot`] of a running job on a terminal, or prints it.

mod screen;
#[cfg(test)]
mod tests;
mod text;

pub use screen::{View, draw};
pub use text::{line, text};
pub use weft_live::top::{Snapshot, Watch};
