//! Firefly search, which sees only the cost of whole runs.
//!
//! Each firefly is a setting. In each generation it moves towards every brighter one, with a random step,
//! and stays if that is better. With a model it draws several moves, and only the best-scored one is run.

use std::collections::BTreeMap;

use super::{Dimension, Observation, Search, Setting, default_setting};
use crate::Objective;
use crate::statistics::mean;

/// The swarm's constants.
#[derive(Clone, Copy, Debug)]
pub struct Swarm {
    pub size: usize,
    /// β: how far a firefly moves towards a brighter one at no distance.
    pub attraction: f64,
    /// γ: how that fades with the mean square distance.
    pub absorption: f64,
    /// α: the first random step.
    pub step: f64,
    /// What each generation multiplies α by.
    pub cooling: f64,
}

impl Swarm {
    /// The best of the grid that the simulation tries.
    pub const BEST: Self = Self { size: 16, attraction: 0.4, absorption: 1.0, step: 0.6, cooling: 0.9 };
}

/// The search ends once the random step is this small.
const LAST_STEP: f64 = 0.01;
/// With a model, a firefly weighs this many moves for each one that is run.
const SCORED_MOVES: usize = 8;

/// Predicts a setting's cost.
pub type Model = Box<dyn Fn(&[u32]) -> f64>;
/// Fits a model to settings and their costs.
pub type Fit = fn(&[(&[u32], f64)], &mut fastrand::Rng) -> Model;

#[derive(Clone)]
struct Fly {
    /// From 0 for one thread to 1 for the default, on a logarithmic scale, which finds optima sooner.
    position: Vec<f64>,
    /// Where it is trying to move.
    target: Vec<f64>,
}

pub struct Firefly {
    space: Vec<Dimension>,
    objective: Objective,
    fit: Option<Fit>,
    random: fastrand::Rng,
    swarm: Swarm,
    flies: Vec<Fly>,
    /// This generation's settings that are still to be run.
    queue: Vec<Setting>,
    costs: BTreeMap<Setting, Vec<f64>>,
}

impl Firefly {
    pub fn new(space: &[Dimension], objective: Objective, fit: Option<Fit>, seed: u64, swarm: Swarm) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let fly = |index: usize| {
            let position: Vec<_> =
                space.iter().map(|_| if index == 0 { 1.0 } else { random.f64() }).collect();
            Fly { target: position.clone(), position }
        };
        let flies = (0..swarm.size).map(fly).collect();
        let (space, costs) = (space.into(), BTreeMap::new());
        let mut search = Self { space, objective, fit, random, swarm, flies, queue: Vec::new(), costs };
        search.queue = search.flies.iter().map(|fly| search.setting(&fly.target)).collect();
        search
    }

    fn setting(&self, position: &[f64]) -> Setting {
        let threads = |(x, of): (&f64, &Dimension)| {
            (f64::from(of.threads + 1).powf(*x) as u32).clamp(of.fewest(), of.threads)
        };
        position.iter().zip(&self.space).map(threads).collect()
    }

    /// The measured cost at `position`, or infinity.
    fn cost(&self, position: &[f64]) -> f64 {
        self.costs.get(&self.setting(position)).map_or(f64::INFINITY, |costs| mean(costs))
    }

    /// A move from `position` towards each of `brighter` in turn. The brightest firefly only wanders.
    fn step(&mut self, position: &[f64], brighter: &[Fly]) -> Vec<f64> {
        let Swarm { attraction, absorption, step, .. } = self.swarm;
        let mut moved = position.to_vec();
        for other in
            brighter.iter().rev().map(|fly| &fly.position[..]).chain(brighter.is_empty().then_some(position))
        {
            let distance: f64 = moved.iter().zip(other).map(|(x, to)| (to - x) * (to - x)).sum();
            let pull = attraction * (-absorption * distance / other.len() as f64).exp();
            for (x, to) in moved.iter_mut().zip(other) {
                *x = (*x + pull * (to - *x) + step * (self.random.f64() - 0.5)).clamp(0.0, 1.0);
            }
        }
        moved
    }

    fn next_generation(&mut self) {
        let mut flies = std::mem::take(&mut self.flies);
        for fly in flies.iter_mut().filter(|fly| self.cost(&fly.target) < self.cost(&fly.position)) {
            fly.position = fly.target.clone();
        }
        flies.sort_by(|a, b| self.cost(&a.position).total_cmp(&self.cost(&b.position)));
        let known: Vec<_> = self.costs.iter().map(|(setting, costs)| (&setting[..], mean(costs))).collect();
        let model = self.fit.map(|fit| fit(&known, &mut self.random));
        for index in 0..flies.len() {
            let mut target = self.step(&flies[index].position, &flies[..index]);
            if let Some(model) = &model {
                let mut lowest = model(&self.setting(&target));
                for _ in 1..SCORED_MOVES {
                    let other = self.step(&flies[index].position, &flies[..index]);
                    let cost = model(&self.setting(&other));
                    if cost < lowest {
                        (target, lowest) = (other, cost);
                    }
                }
            }
            self.queue.push(self.setting(&target));
            flies[index].target = target;
        }
        self.flies = flies;
        self.swarm.step *= self.swarm.cooling;
    }
}

impl Search for Firefly {
    fn ask(&mut self) -> Option<Setting> {
        loop {
            match self.queue.pop() {
                Some(setting) if self.costs.contains_key(&setting) => {}
                Some(setting) => return Some(setting),
                None if self.swarm.step < LAST_STEP => return None,
                None => self.next_generation(),
            }
        }
    }

    fn tell(&mut self, run: Observation) {
        self.costs.entry(run.setting).or_default().push(self.objective.cost(run.seconds, run.energy));
    }

    fn best(&self) -> Setting {
        let best = self.costs.iter().min_by(|a, b| mean(a.1).total_cmp(&mean(b.1)));
        best.map_or_else(|| default_setting(&self.space), |(setting, _)| setting.clone())
    }
}
