//! Device times: the OpenCL layer, the CUPTI backend, the clock fit and the link benchmark.
//!
//! [`layer`] runs inside the traced program and writes [`record`]s. The recorder reads them, and puts
//! their times on the host's clock with [`clock`]. [`cuda`] has records of its own, since CUDA ties a command to its call
//! only once it has run.

#[cfg(feature = "benchmark")]
pub mod benchmark;
pub mod clock;
pub mod cuda;
pub mod layer;
pub mod record;
pub mod series;
