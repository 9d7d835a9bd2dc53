//! Turns what the kernel and traced threads write into events and definitions. It opens no file and reads no clock.
//!
//! Uprobes give raw records, which [`ProcessCalls`] decodes one by one. A thread with the inline library encodes its
//! own events, so [`Blocks`] only looks up what they refer to, and passes them on.
#![forbid(unsafe_code)]

mod blocks;
mod calls;
mod clock;
mod code;
pub mod cuda;
mod interpreter;
mod kernel_frames;
mod module;
mod opencl;
mod output;
mod python;

pub use blocks::{Blocks, Drain, Progress, Spent};
pub use calls::{Context, Mpi, Placement, ProcessCalls, Shared, StackOrigin, ThreadCalls};
pub use clock::TickClock;
pub use code::{Code, ModuleIndex, NativePath};
pub use interpreter::Interpreter;
pub use kernel_frames::KernelFrames;
pub use module::{Entry, INLINE_LIBRARY_PREFIX, Module, device_apis};
pub use output::{Output, ThreadStreams};
pub use python::{CodeObjects, PythonStack};
