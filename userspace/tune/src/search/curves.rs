//! The default search. Every run times every region, so each run teaches all their models at once.
//!
//! It first halves all teams, run by run, for as long as that might pay. Then it runs the setting that the
//! models rate best under a fading optimism, so that it looks where they are unsure before it settles.

use super::region_model::{Point, RegionModel};
use super::{Dimension, Observation, Search, Setting, default_setting};
use crate::Objective;
use crate::algebra::fit_non_negative;
use crate::statistics::{mean, variance};

/// A region stops halving once it costs this many times its best.
const HOPELESS: f64 = 1.3;
/// In standard deviations, for the first run after the halving.
const OPTIMISM: f64 = 2.0;
/// The least noise to assume, because a few runs often agree by luck.
const LEAST_NOISE: f64 = 0.02;

pub struct Curves {
    space: Vec<Dimension>,
    objective: Objective,
    runs: Vec<Observation>,
    /// How often the teams have been halved, or `None` once that is over.
    halvings: Option<u32>,
    refinements: u32,
}

impl Curves {
    pub fn new(space: &[Dimension], objective: Objective) -> Self {
        Self { space: space.into(), objective, runs: Vec::new(), halvings: Some(0), refinements: 0 }
    }

    fn widest(&self) -> u32 {
        self.space.iter().map(|dimension| dimension.threads).max().unwrap_or(1)
    }

    fn points(&self, region: usize) -> Vec<Point> {
        let point = |run: &Observation| Point {
            threads: run.setting[region],
            threads_before: threads_before(&self.space, &run.setting, region),
            seconds: run.region_seconds[region],
        };
        self.runs.iter().map(point).filter(|point| point.seconds > 0.0).collect()
    }

    /// What a second of a region adds to the logarithm of the cost: a constant, and a part for each thread.
    fn price(&self) -> Price {
        let busy = |run: &Observation| -> f64 {
            let extra = run.region_seconds.iter().zip(&run.setting).map(|(t, &p)| t * f64::from(p - 1));
            run.seconds + extra.sum::<f64>()
        };
        let rows: Vec<_> = self.runs.iter().map(|run| ([busy(run), run.seconds], run.energy)).collect();
        let [per_thread, idle] = fit_non_negative(&rows);
        let cost = |run: &Observation| self.objective.cost(run.seconds, run.energy);
        let best = self.runs.iter().min_by(|a, b| cost(a).total_cmp(&cost(b)));
        let (seconds, energy) = best.map_or((1.0, 1.0), |run| (run.seconds.max(1e-9), run.energy.max(1e-9)));
        let (of_time, of_energy) = self.objective.exponents();
        let (time, energy) = (f64::from(of_time) / seconds, f64::from(of_energy) / energy);
        Price { constant: time + energy * idle, per_thread: energy * per_thread }
    }

    /// The next setting of the halving, in which regions that have passed their best stay at it.
    fn halve(&self, halvings: u32) -> Option<Setting> {
        let price = self.price();
        let cost = |point: &Point| point.seconds * price.at(point.threads);
        let mut going = false;
        let threads = |(region, dimension): (usize, &Dimension)| {
            let points = self.points(region);
            let reached = dimension.threads.div_ceil(1 << halvings);
            let best = points.iter().min_by(|a, b| cost(a).total_cmp(&cost(b)));
            match (best, points.iter().rfind(|point| point.threads == reached)) {
                (Some(best), Some(last))
                    if reached > dimension.fewest()
                        && (halvings == 0 || cost(last) < HOPELESS * cost(best)) =>
                {
                    going = true;
                    reached.div_ceil(2)
                }
                _ => best.map_or(dimension.threads, |best| best.threads),
            }
        };
        let setting = self.space.iter().enumerate().map(threads).collect();
        going.then_some(setting)
    }

    /// Counts more than `reach` times below any that a region has run with are ruled out. A curve fitted to
    /// contended teams says little about the work that a small one would have to do.
    fn landscape(&self, optimism: f64, reach: u32) -> Landscape<'_> {
        let default = default_setting(&self.space);
        let (mut models, mut steady, price) = (Vec::new(), Vec::new(), self.price());
        for (region, dimension) in self.space.iter().enumerate() {
            let repeats = self.runs.iter().filter(|run| run.setting == default);
            let repeats: Vec<_> = repeats.map(|run| run.region_seconds[region]).collect();
            let noise = variance(&repeats).sqrt() / mean(&repeats);
            let noise = if noise > LEAST_NOISE { noise.min(0.1) } else { LEAST_NOISE };
            let points = self.points(region);
            let fewest = points.iter().map(|point| point.threads).min().unwrap_or(dimension.threads);
            let model = RegionModel::fit(&points, dimension.threads, dimension.instances, noise);
            let seconds =
                |p| if p * reach < fewest { f64::INFINITY } else { model.steady_seconds(p, optimism) };
            steady.push((1..=dimension.threads).map(seconds).collect());
            models.push(model);
        }
        Landscape { space: &self.space, models, steady, price }
    }
}

impl Search for Curves {
    fn ask(&mut self) -> Option<Setting> {
        if let Some(halvings) = self.halvings {
            let setting = self.halve(halvings);
            self.halvings = setting.as_ref().map(|_| halvings + 1);
            if setting.is_some() {
                return setting;
            }
        }
        let limit = 3 * self.widest().ilog2() + 1;
        while self.refinements < limit {
            let optimism = OPTIMISM * f64::from(limit - self.refinements) / f64::from(limit);
            self.refinements += 1;
            let setting = self.landscape(optimism, 2).lowest(&self.runs);
            if self.runs.iter().filter(|run| run.setting == setting).count() < 2 {
                return Some(setting);
            }
        }
        None
    }

    fn tell(&mut self, observation: Observation) {
        self.runs.push(observation);
    }

    fn best(&self) -> Setting {
        // Slight pessimism prefers a count that was measured to an equal one that was only predicted.
        let landscape = self.landscape(-0.5, 1);
        landscape.without_idle_changes(landscape.lowest(&self.runs))
    }
}

/// The team that `region` inherits. A region that is not searched keeps the default.
fn threads_before(space: &[Dimension], setting: &[u32], region: usize) -> u32 {
    space[region].after.map_or(space[region].threads, |before| setting[before])
}

#[derive(Clone, Copy)]
struct Price {
    constant: f64,
    per_thread: f64,
}

impl Price {
    fn at(self, threads: u32) -> f64 {
        self.constant + self.per_thread * f64::from(threads)
    }
}

/// The predicted cost of every setting.
struct Landscape<'a> {
    space: &'a [Dimension],
    models: Vec<RegionModel>,
    /// Each region's time at each thread count from 1.
    steady: Vec<Vec<f64>>,
    price: Price,
}

impl Landscape<'_> {
    fn region_cost(&self, setting: &[u32], region: usize) -> f64 {
        let threads = setting[region];
        let resize = self.models[region].resize_seconds(threads_before(self.space, setting, region), threads);
        (self.steady[region][threads as usize - 1] + resize) * self.price.at(threads)
    }

    fn cost(&self, setting: &[u32]) -> f64 {
        (0..setting.len()).map(|region| self.region_cost(setting, region)).sum()
    }

    /// Descends from the best setting that was run. Each step gives a stretch of consecutive regions one
    /// count, because moving one region alone would pay for two resizes and never look good.
    fn lowest(&self, runs: &[Observation]) -> Setting {
        let tried = runs.iter().map(|run| &run.setting).min_by(|a, b| self.cost(a).total_cmp(&self.cost(b)));
        let mut best = tried.cloned().unwrap_or_else(|| default_setting(self.space));
        let mut lowest = self.cost(&best);
        let regions = best.len();
        loop {
            let before = lowest;
            for first in 0..regions {
                for threads in self.space[first].fewest()..=self.space[first].threads {
                    let mut setting = best.clone();
                    for region in (first..first + regions).map(|region| region % regions) {
                        setting[region] =
                            threads.clamp(self.space[region].fewest(), self.space[region].threads);
                        let cost = self.cost(&setting);
                        if cost < lowest {
                            (best, lowest) = (setting.clone(), cost);
                        } else if cost > 1.2 * lowest {
                            break;
                        }
                    }
                }
            }
            if lowest < before - 1e-4 {
                continue;
            }
            return best;
        }
    }

    /// Puts back the default wherever a change gains less than its region's noise.
    fn without_idle_changes(&self, mut setting: Setting) -> Setting {
        for (region, dimension) in self.space.iter().enumerate() {
            let mut plain = setting.clone();
            plain[region] = dimension.threads;
            if self.cost(&plain) < self.cost(&setting) + LEAST_NOISE * self.region_cost(&setting, region) {
                setting = plain;
            }
        }
        setting
    }
}
