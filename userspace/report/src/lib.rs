//! Presents results as text, JSON and HTML.
#![forbid(unsafe_code)]

mod advice;
pub mod compare;
mod computation;
mod devices;
mod document;
pub mod graph;
pub mod html;
pub mod projection;
mod system;
pub mod text;
pub mod top;

pub use weft_analysis::names::{fit, safe};
pub use weft_analysis::units;
