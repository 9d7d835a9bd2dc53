//! CUDA's calls and commands, through CUPTI. That library is opened at run time, and none of its headers is needed.

pub mod activity;
pub mod cupti;
pub mod record;
mod tracer;

pub use self::tracer::{Failure, Tracer};
