//! The searches, which propose thread counts and learn from the runs that follow.

mod curves;
pub mod firefly;
mod forest;
mod linear;
mod region_model;

use super::Objective;

/// A thread count for each [`Dimension`].
pub type Setting = Vec<u32>;

/// A region whose thread count is searched.
#[derive(Clone, Debug)]
pub struct Dimension {
    /// Its default, which is also its limit: programs size per-thread arrays by it.
    pub threads: u32,
    /// How often it runs.
    pub instances: u64,
    /// The dimension that runs before it, if that region is one.
    pub after: Option<usize>,
    /// It must keep its default.
    pub pinned: bool,
}

impl Dimension {
    /// The lowest count that it may have.
    pub fn fewest(&self) -> u32 {
        if self.pinned { self.threads } else { 1 }
    }
}

/// The result of one run.
#[derive(Clone, Debug)]
pub struct Observation {
    pub setting: Setting,
    pub seconds: f64,
    pub energy: f64,
    /// Each dimension's own time, or 0 if it did not run.
    pub region_seconds: Vec<f64>,
}

/// A search. The runs with the default setting are told first, unasked.
pub trait Search {
    /// The next setting to run, or `None` once more runs would not help.
    fn ask(&mut self) -> Option<Setting>;
    /// Takes a run's result.
    fn tell(&mut self, observation: Observation);
    /// The setting that it would choose now.
    fn best(&self) -> Setting;
}

/// How to search.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Method {
    /// Fits a scaling curve to each region's own time.
    #[default]
    Curves,
    /// Firefly search on the cost of whole runs.
    Firefly,
    /// Firefly search, in which linear regression scores most candidates.
    FireflyLinear,
    /// Firefly search, in which a random forest scores most candidates.
    FireflyForest,
}

impl Method {
    pub(super) fn start(self, space: &[Dimension], objective: Objective, seed: u64) -> Box<dyn Search> {
        let firefly =
            |model| Box::new(firefly::Firefly::new(space, objective, model, seed, firefly::Swarm::BEST));
        match self {
            Self::Curves => Box::new(curves::Curves::new(space, objective)),
            Self::Firefly => firefly(None),
            Self::FireflyLinear => firefly(Some(linear::fit)),
            Self::FireflyForest => firefly(Some(forest::fit)),
        }
    }
}

/// The setting that changes nothing.
pub fn default_setting(space: &[Dimension]) -> Setting {
    space.iter().map(|dimension| dimension.threads).collect()
}
