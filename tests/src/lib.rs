//! The harness of the end-to-end tests, the benchmarks and the demo. docs/testing.md shows its use.
//!
//! It reports every failure by panicking, with the command and what that printed.

mod account;
pub mod browser;
mod cluster;
mod command;
mod gpu;
mod inspect;
mod lab;
mod mpi;
mod nvidia;
mod paths;
mod perfetto;
mod process;
mod remedies;
mod report;
mod sleepers;
mod sudo;
mod terminal;
mod workload;

pub use cluster::Cluster;
pub use command::Cmd;
pub use gpu::Gpu;
pub use inspect::{
    Call, assert_at, assert_unwound, calls_in, lines_with, samples_of, stack_names, unseen_time,
};
pub use lab::{Lab, Lane, NOBODY, Recording};
pub use mpi::Mpi;
pub use nvidia::Cuda;
pub use paths::{PYTHONS, optional_dir, python_of, root, target_dir, use_weft, weft_binary, workload_source};
pub use perfetto::{Table, perfetto_query};
pub use process::{Output, Running, cpu_time, peak_memory, wait_until};
pub use remedies::Remedy;
pub use report::{Fields, Report, assert_close};
pub use sleepers::{Seen, Sleeper, Way};
pub use sudo::as_sudoer;
pub use terminal::Terminal;
pub use workload::{OpenMp, Workload};
