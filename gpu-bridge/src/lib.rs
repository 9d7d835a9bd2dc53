//! OpenCL device times: the layer, the clock fit and the link benchmark.
//!
//! [`layer`] runs inside the traced program and writes [`record`]s. The recorder reads them, and puts
//! their times on the host's clock with [`clock`].

#[cfg(feature = "benchmark")]
pub mod benchmark;
pub mod clock;
pub mod layer;
pub mod record;
pub mod series;
