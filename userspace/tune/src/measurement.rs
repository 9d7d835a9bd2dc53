//! What one run of the program yields, and what is minimised.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// Names a parallel region of one build.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RegionKey {
    /// The build of the executable or library that holds it.
    pub build_id: String,
    /// Its outlined function's address there.
    pub address: u64,
}

impl RegionKey {
    /// Stands for the whole program, whose count is `OMP_NUM_THREADS`.
    pub const PROGRAM: Self = Self { build_id: String::new(), address: 0 };
}

/// One region in one run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RegionTime {
    /// Which.
    pub key: RegionKey,
    /// The executable or library.
    pub path: PathBuf,
    /// How often it ran, per concurrent process.
    pub instances: u64,
    /// Whether the program chose the team size of every instance.
    pub fixed: bool,
    /// Its time from fork to join, per concurrent process.
    pub seconds: f64,
    /// The team size that it has when left alone.
    pub default_threads: u32,
    /// The region that comes before it, whose team it inherits.
    pub after: Option<RegionKey>,
}

/// One run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    /// Its wall-clock time.
    pub seconds: f64,
    /// Joules, or core-seconds on a machine that cannot measure them.
    pub energy: f64,
    /// Its regions, in the order in which they first ran.
    pub regions: Vec<RegionTime>,
    /// Identifies what it printed.
    pub output: String,
    /// Why its result must not be used, if so.
    pub rejected: Option<String>,
}

impl Measurement {
    pub(super) fn region(&self, key: &RegionKey) -> Option<&RegionTime> {
        self.regions.iter().find(|region| region.key == *key)
    }
}

/// What to minimise.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Objective {
    /// Wall-clock time.
    #[default]
    Time,
    /// Energy.
    Energy,
    /// Their product.
    EnergyDelay,
}

impl Objective {
    /// The powers to which time and energy are raised.
    pub(super) fn exponents(self) -> (i32, i32) {
        match self {
            Self::Time => (1, 0),
            Self::Energy => (0, 1),
            Self::EnergyDelay => (1, 1),
        }
    }

    pub(super) fn cost(self, seconds: f64, energy: f64) -> f64 {
        let (of_time, of_energy) = self.exponents();
        seconds.powi(of_time) * energy.powi(of_energy)
    }
}
