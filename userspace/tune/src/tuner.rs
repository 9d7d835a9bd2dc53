//! The course of a tuning: measure the default, search, and confirm the winner, all within the limits.

mod finalists;

use std::time::Duration;

use crate::search::{Dimension, Observation, Setting, default_setting};
use crate::statistics::{chance_of_being_lower, median};
use crate::{Measurement, Method, Objective, RegionKey, RegionTime};

/// The fewest runs that can show a gain: the default, a candidate, and the confirming pairs.
pub const MIN_RUNS: u32 = 2 + 2 * MIN_PAIRS;
const MIN_PAIRS: u32 = 3;
/// The pairs of runs that the search leaves for confirming, where the limits allow.
const RESERVED_PAIRS: u32 = 6;
const MAX_PAIRS: u32 = 12;
/// The evidence is weighed after every pair, so each look must be strict.
const CHANCE: f64 = 0.005;
/// A smaller gain is not worth keeping a plan for.
const LEAST_GAIN: f64 = 0.02;
/// The regions that are searched, longest first.
const MAX_REGIONS: usize = 32;

/// How to tune.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The search.
    pub method: Method,
    /// What it minimises.
    pub objective: Objective,
    /// Seeds the firefly searches.
    pub seed: u64,
    /// The most runs in all.
    pub runs: Option<u32>,
    /// The most time in all runs together.
    pub time: Option<Duration>,
}

/// What a run is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// It finds the regions and their noise.
    Baseline,
    /// It tries a candidate.
    Search,
    /// It looks for the region that made a candidate wrong.
    Blame,
    /// It measures the winner or the default afresh.
    Confirm,
}

/// A run to make.
#[derive(Clone, Debug)]
pub struct Trial {
    /// What for.
    pub phase: Phase,
    /// The counts that differ from the default.
    pub threads: Vec<(RegionKey, u32)>,
    /// After this long it has hung, because fewer threads cannot explain the delay.
    pub patience: Option<Duration>,
}

/// The program being tuned.
pub trait Program {
    /// Why the tuning must stop.
    type Error;
    /// Runs it once. A run that changes nothing must fail, and not come back rejected.
    fn run(&mut self, trial: &Trial) -> Result<Measurement, Self::Error>;
    /// Whether the user wants this region left alone.
    fn skips(&mut self, region: &RegionTime) -> bool;
    /// Whether a trial may give [`RegionKey::PROGRAM`] a count. If that wins, the outcome has a choice for it.
    fn takes_one_count(&self) -> bool {
        false
    }
}

/// Why a region has its thread count.
#[derive(Clone, Debug, PartialEq)]
pub enum Why {
    /// The search chose it.
    Searched,
    /// The program chooses its team size, or gives it one thread.
    Fixed,
    /// The user asked to leave it alone.
    Skipped,
    /// It is not among the longest regions.
    Minor,
    /// A run with fewer threads was rejected, for this reason.
    Unsafe(String),
}

/// The result for one region.
#[derive(Clone, Debug)]
pub struct Choice {
    /// The region, with its median time by default.
    pub region: RegionTime,
    /// Its new thread count, if it has one.
    pub threads: Option<u32>,
    /// Its median time under the plan, if there is a gain.
    pub seconds: Option<f64>,
    /// How that came about.
    pub why: Why,
}

/// How a tuning ended. Costs are medians of the confirming runs.
#[derive(Clone, Debug, PartialEq)]
pub enum Conclusion {
    /// No region's thread count can be changed.
    NothingToTune,
    /// The search found no setting better than the default.
    DefaultIsBest,
    /// The limits left too few runs to tell.
    OutOfRuns,
    /// The winner did not beat the noise.
    Noise {
        /// The default's cost.
        default: f64,
        /// The winner's.
        tuned: f64,
    },
    /// The winner beat the noise.
    Gain {
        /// The default's cost.
        default: f64,
        /// The winner's.
        tuned: f64,
        /// The runs of each.
        pairs: u32,
        /// The default printed the same on every run, and the winner printed something else.
        output_differs: bool,
    },
}

/// The result of a tuning.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// How it ended.
    pub conclusion: Conclusion,
    /// Every region, in the order in which they first ran.
    pub choices: Vec<Choice>,
    /// The runs that it took.
    pub runs: u32,
    /// Whether a limit stopped it early.
    pub limited: bool,
}

/// Finds the best thread count for each of `program`'s regions.
pub fn tune<P: Program>(program: &mut P, options: &Options) -> Result<Outcome, P::Error> {
    let outcome =
        Outcome { conclusion: Conclusion::NothingToTune, choices: Vec::new(), runs: 0, limited: false };
    let (space, searched, defaults) = Default::default();
    let mut tuner = Tuner { program, options, outcome, space, searched, defaults, spent: 0.0 };
    tuner.discover()?;
    if !tuner.space.is_empty() {
        tuner.outcome.conclusion = tuner.search()?;
    }
    for choice in &mut tuner.outcome.choices {
        choice.region.seconds = median_seconds(&tuner.defaults, &choice.region.key);
    }
    Ok(tuner.outcome)
}

fn median_seconds(runs: &[Measurement], key: &RegionKey) -> f64 {
    median(&runs.iter().filter_map(|run| Some(run.region(key)?.seconds)).collect::<Vec<_>>())
}

type Duel = Result<(Conclusion, Vec<Measurement>), String>;

struct Tuner<'a, P> {
    program: &'a mut P,
    options: &'a Options,
    outcome: Outcome,
    space: Vec<Dimension>,
    /// Each dimension's place among the outcome's choices.
    searched: Vec<usize>,
    /// The runs that changed nothing.
    defaults: Vec<Measurement>,
    spent: f64,
}

impl<P: Program> Tuner<'_, P> {
    /// How many more runs the limits allow, if each takes as long as the default, or as the mean so far.
    fn runs_left(&self) -> u32 {
        let by_count = self.options.runs.map_or(u32::MAX, |limit| limit.saturating_sub(self.outcome.runs));
        let usual = self.defaults.last().map_or(0.0, |run| run.seconds);
        let each = usual.max(self.spent / f64::from(self.outcome.runs));
        let by_time = |limit: Duration| (limit.as_secs_f64() - self.spent) / each;
        by_count.min(self.options.time.map_or(u32::MAX, |limit| by_time(limit) as u32))
    }

    /// `setting` has a count for each dimension, and after those it may have one for the whole program.
    fn run(&mut self, phase: Phase, setting: &[u32]) -> Result<Measurement, P::Error> {
        let (mut threads, mut slowdown) = (Vec::new(), 1.0_f64);
        for ((&count, dimension), &choice) in setting.iter().zip(&self.space).zip(&self.searched) {
            if count != dimension.threads {
                threads.push((self.outcome.choices[choice].region.key.clone(), count));
                slowdown = slowdown.max(f64::from(dimension.threads) / f64::from(count));
            }
        }
        if let Some(&count) = setting.get(self.space.len()) {
            threads.push((RegionKey::PROGRAM, count));
            slowdown =
                self.space.iter().map(|it| f64::from(it.threads) / f64::from(count)).fold(1.0, f64::max);
        }
        let longest = self.defaults.iter().map(|run| run.seconds).fold(0.0, f64::max);
        let patience = Duration::try_from_secs_f64(10.0 + 3.0 * slowdown * longest).ok();
        let trial = Trial { phase, patience: patience.filter(|_| !threads.is_empty()), threads };
        let measurement = self.program.run(&trial)?;
        self.outcome.runs += 1;
        self.spent += measurement.seconds;
        if trial.threads.is_empty() {
            self.defaults.push(measurement.clone());
        }
        Ok(measurement)
    }

    fn discover(&mut self) -> Result<(), P::Error> {
        for region in self.run(Phase::Baseline, &[])?.regions {
            let why = match &region {
                region if region.fixed || region.default_threads < 2 => Why::Fixed,
                region if self.program.skips(region) => Why::Skipped,
                _ => Why::Minor,
            };
            self.outcome.choices.push(Choice { region, threads: None, seconds: None, why });
        }
        let choices = &mut self.outcome.choices;
        let mut searched: Vec<_> = (0..choices.len()).filter(|&at| choices[at].why == Why::Minor).collect();
        searched.sort_by(|&a, &b| choices[b].region.seconds.total_cmp(&choices[a].region.seconds));
        searched.truncate(MAX_REGIONS);
        searched.sort_unstable();
        for (own, &choice) in searched.iter().enumerate() {
            choices[choice].why = Why::Searched;
            let region = &choices[choice].region;
            let place =
                |key: &RegionKey| searched.iter().position(|&other| choices[other].region.key == *key);
            // A region that follows no other only ever inherits its own team.
            let after = region.after.as_ref().map_or(Some(own), place);
            let (threads, instances) = (region.default_threads, region.instances);
            self.space.push(Dimension { threads, instances, after, pinned: false });
        }
        self.searched = searched;
        Ok(())
    }

    fn observation(&self, setting: Setting, run: &Measurement) -> Observation {
        let seconds =
            |&choice: &usize| run.region(&self.outcome.choices[choice].region.key).map(|of| of.seconds);
        let region_seconds = self.searched.iter().map(|choice| seconds(choice).unwrap_or(0.0)).collect();
        Observation { setting, seconds: run.seconds, energy: run.energy, region_seconds }
    }

    /// Finds by bisection a region that made `setting` wrong, and keeps it at its default from now on.
    fn blame(&mut self, setting: &[u32], mut reason: String) -> Result<(), P::Error> {
        let default = default_setting(&self.space);
        let mut suspects: Vec<_> = (0..setting.len()).filter(|&at| setting[at] != default[at]).collect();
        while suspects.len() > 1 && self.runs_left() > 0 {
            let others = suspects.split_off(suspects.len() / 2);
            let mut half = default.clone();
            suspects.iter().for_each(|&region| half[region] = setting[region]);
            match self.run(Phase::Blame, &half)?.rejected {
                Some(own) => reason = own,
                None => suspects = others,
            }
        }
        for region in suspects {
            self.space[region].pinned = true;
            self.outcome.choices[self.searched[region]].why = Why::Unsafe(reason.clone());
        }
        Ok(())
    }

    fn search(&mut self) -> Result<Conclusion, P::Error> {
        let default = default_setting(&self.space);
        let reserve = (self.runs_left() / 2).clamp(2 * MIN_PAIRS, 2 * RESERVED_PAIRS);
        while self.defaults.len() < 3 && self.runs_left() > reserve + 4 {
            self.run(Phase::Baseline, &default)?;
        }
        // The first run may have found the caches cold.
        let warm = &self.defaults[usize::from(self.defaults.len() > 1)..];
        let mut seen: Vec<_> = warm.iter().map(|run| self.observation(default.clone(), run)).collect();
        let mut whole = self.try_whole_program(&seen)?;
        // Each rejection takes a region out of the search, which starts again from the runs that still apply.
        loop {
            let (winner, rejected) = match self.explore(&mut seen, reserve)? {
                (predicted, None) => self.choose(predicted, &mut seen)?,
                rejected => rejected,
            };
            if let Some(whole) = whole.take_if(|_| rejected.is_none())
                && self.beats(&whole, &winner, &seen)?
                && let Ok(conclusion) = self.confirm(&whole.0)?
                && (matches!(conclusion, Conclusion::Gain { .. }) || winner == default)
            {
                return Ok(conclusion);
            }
            let rejected = match rejected {
                Some(reason) => reason,
                None if seen.iter().all(|run| run.setting == default) && self.outcome.limited => {
                    return Ok(Conclusion::OutOfRuns);
                }
                None if winner == default => return Ok(Conclusion::DefaultIsBest),
                None => match self.confirm(&winner)? {
                    Ok(conclusion) => return Ok(conclusion),
                    Err(reason) => reason,
                },
            };
            self.blame(&winner, rejected)?;
            seen.retain(|run| run.setting.iter().zip(&self.space).all(|(&count, of)| count >= of.fewest()));
        }
    }

    /// Searches until `reserve` runs are left. Gives the winner, or a rejected setting with the reason.
    fn explore(
        &mut self,
        seen: &mut Vec<Observation>,
        reserve: u32,
    ) -> Result<(Setting, Option<String>), P::Error> {
        let Options { method, objective, seed, .. } = *self.options;
        let mut search = method.start(&self.space, objective, seed);
        seen.iter().for_each(|run| search.tell(run.clone()));
        while let Some(setting) = search.ask() {
            if self.runs_left() <= reserve {
                self.outcome.limited = true;
                break;
            }
            let run = self.run(Phase::Search, &setting)?;
            if run.rejected.is_some() {
                return Ok((setting, run.rejected));
            }
            let observation = self.observation(setting, &run);
            seen.push(observation.clone());
            search.tell(observation);
        }
        Ok((search.best(), None))
    }

    /// Runs `winner` against the default, and adopts it if it gains. Its runs in the search do not count: it won partly
    /// by their luck.
    fn confirm(&mut self, winner: &[u32]) -> Result<Result<Conclusion, String>, P::Error> {
        let duel = self.duel([&default_setting(&self.space), winner], Phase::Confirm, 0)?;
        Ok(duel.map(|(mut conclusion, runs)| {
            if let Conclusion::Gain { output_differs, .. } = &mut conclusion {
                *output_differs = self.adopt(winner, &runs);
            }
            conclusion
        }))
    }

    /// Runs two `settings` in alternation, until it is plain whether the second gains or only `reserve` runs are left.
    /// Gives the second's runs too, or why one was rejected.
    fn duel(&mut self, settings: [&[u32]; 2], phase: Phase, reserve: u32) -> Result<Duel, P::Error> {
        let (mut runs, mut costs) = (Vec::new(), [Vec::new(), Vec::new()]);
        let mut conclusion = Conclusion::OutOfRuns;
        for pairs in 1..=MAX_PAIRS {
            if self.runs_left() < reserve + 2 * (MIN_PAIRS + 1).saturating_sub(pairs).max(1) {
                self.outcome.limited = true;
                break;
            }
            // Swapping the order cancels a steady drift in the machine's speed.
            for side in [pairs as usize % 2, 1 - pairs as usize % 2] {
                let run = self.run(phase, settings[side])?;
                if let Some(reason) = run.rejected {
                    return Ok(Err(reason));
                }
                costs[side].push(self.options.objective.cost(run.seconds, run.energy));
                runs.extend((side == 1).then_some(run));
            }
            if pairs < MIN_PAIRS {
                continue;
            }
            let (default, tuned) = (median(&costs[0]), median(&costs[1]));
            let worthwhile = tuned < default * (1.0 - LEAST_GAIN);
            if worthwhile && chance_of_being_lower(&costs[1], &costs[0]) < CHANCE {
                return Ok(Ok((Conclusion::Gain { default, tuned, pairs, output_differs: false }, runs)));
            }
            conclusion = Conclusion::Noise { default, tuned };
            if !worthwhile && (pairs >= RESERVED_PAIRS || chance_of_being_lower(&costs[0], &costs[1]) < 0.05)
            {
                break;
            }
        }
        Ok(Ok((conclusion, runs)))
    }

    /// Puts `winner` in the outcome, and says whether its `runs` changed an output that was steady.
    fn adopt(&mut self, winner: &[u32], runs: &[Measurement]) -> bool {
        for (&choice, &threads) in self.searched.iter().zip(winner) {
            let choice = &mut self.outcome.choices[choice];
            choice.threads = (threads != choice.region.default_threads).then_some(threads);
        }
        for choice in &mut self.outcome.choices {
            choice.seconds = Some(median_seconds(runs, &choice.region.key));
        }
        if let threads @ Some(_) = winner.get(self.space.len()).copied() {
            let region = RegionTime { key: RegionKey::PROGRAM, ..Default::default() };
            self.outcome.choices.push(Choice { region, threads, seconds: None, why: Why::Searched });
        }
        let usual = |run: &Measurement| run.output == self.defaults[0].output;
        self.defaults.iter().all(usual) && !runs.iter().all(usual)
    }
}
