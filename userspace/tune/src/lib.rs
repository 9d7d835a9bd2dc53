//! Finds a thread count for each OpenMP parallel region.
//!
//! [`tune`] runs a [`Program`] again and again: first as it is, then with the counts that a search
//! proposes, and last with the winner and the default in alternation. A [`Journal`] lets it resume, and a
//! [`Plan`] keeps the result.
#![forbid(unsafe_code)]

mod algebra;
mod energy;
mod journal;
mod measurement;
mod plan;
mod scaling;
mod search;
#[cfg(test)]
mod simulation;
pub mod statistics;
mod toml_fault;
mod tuner;

pub use energy::Rapl;
pub use journal::{Journal, JournalError};
pub use measurement::{Measurement, Objective, RegionKey, RegionTime};
pub use plan::{Plan, PlanError, PlanFile, PlanModule, PlanRegion};
pub use scaling::Curve;
pub use search::Method;
pub use tuner::{Choice, Conclusion, MIN_RUNS, Options, Outcome, Phase, Program, Trial, Why, tune};
