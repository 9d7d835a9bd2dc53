//! Picks the setting to confirm: the search's own, the best that was measured, or one thread count for everything.

use super::{Conclusion, LEAST_GAIN, MIN_PAIRS, Phase, Program, Tuner, Why};
use crate::search::{Observation, Setting, default_setting};
use crate::statistics::median;

/// A setting is a finalist if it was measured to cost at most this many times the least.
const NEAR_BEST: f64 = 1.15;
/// How often each finalist is run afresh.
const FINAL_ROUNDS: u32 = 5;
/// Once a plain thread count costs this many times the least, no lower one is tried.
const HOPELESS: f64 = 2.0;

impl<P: Program> Tuner<'_, P> {
    /// Runs `setting` and adds it to `seen`, unless it is rejected. Then it gives the reason.
    fn observe(&mut self, setting: &[u32], seen: &mut Vec<Observation>) -> Result<Option<String>, P::Error> {
        let run = self.run(Phase::Search, setting)?;
        seen.extend(run.rejected.is_none().then(|| self.observation(setting.into(), &run)));
        Ok(run.rejected)
    }

    /// The median cost of `setting` among `runs`, or infinity.
    fn cost(&self, setting: &[u32], runs: &[Observation]) -> f64 {
        let own = runs.iter().filter(|run| run.setting == setting);
        let costs = Vec::from_iter(own.map(|run| self.options.objective.cost(run.seconds, run.energy)));
        if costs.is_empty() { f64::INFINITY } else { median(&costs) }
    }

    fn least(&self, runs: &[Observation]) -> f64 {
        runs.iter().map(|run| self.cost(&run.setting, runs)).fold(f64::INFINITY, f64::min)
    }

    /// The one of `settings` that costs least among `runs`, or else the first.
    fn cheapest<'s>(
        &self,
        settings: impl Iterator<Item = &'s Setting>,
        runs: &[Observation],
    ) -> Option<Setting> {
        settings.min_by(|a, b| self.cost(a, runs).total_cmp(&self.cost(b, runs))).cloned()
    }

    /// Half the default thread count, a quarter, and so on down to 1.
    fn plain_counts(&self) -> impl Iterator<Item = u32> + use<P> {
        let most = self.space.iter().map(|dimension| dimension.threads).max().unwrap_or(1);
        std::iter::successors(Some(most), |&count| (count > 1).then(|| count.div_ceil(2))).skip(1)
    }

    /// The settings that give all regions one count.
    fn plain_settings(&self) -> Vec<Setting> {
        self.plain_counts()
            .map(|count| self.space.iter().map(|it| count.clamp(it.fewest(), it.threads)).collect())
            .collect()
    }

    /// Tries the plain counts, and then picks between the best of those, the best that was measured, and the one that
    /// the search has `predicted`. Its model sees regions alone, and not what they cost the code between them.
    pub(super) fn choose(
        &mut self,
        predicted: Setting,
        seen: &mut Vec<Observation>,
    ) -> Result<(Setting, Option<String>), P::Error> {
        let (default, plain) = (default_setting(&self.space), self.plain_settings());
        for setting in &plain {
            let is_new = self.cost(setting, seen).is_infinite();
            if is_new && self.runs_left() <= 2 * MIN_PAIRS {
                self.outcome.limited = true;
                break;
            }
            if is_new && let Some(reason) = self.observe(setting, seen)? {
                return Ok((setting.clone(), Some(reason)));
            }
            if self.cost(setting, seen) > HOPELESS * self.least(seen) {
                break;
            }
        }
        let measured =
            [self.cheapest(seen.iter().map(|run| &run.setting), seen), self.cheapest(plain.iter(), seen)];
        let mut finalists = Vec::from_iter((predicted != default).then_some(predicted));
        for setting in measured.into_iter().flatten() {
            let is_near = self.cost(&setting, seen) <= NEAR_BEST * self.least(seen);
            let may_gain = self.cost(&setting, seen) < (1.0 - LEAST_GAIN) * self.cost(&default, seen);
            if is_near && may_gain && !finalists.contains(&setting) {
                finalists.push(setting);
            }
        }
        let (earlier, count) = (seen.len(), finalists.len() as u32);
        for round in (0..FINAL_ROUNDS).take_while(|_| count > 1) {
            if self.runs_left() < count + 2 * MIN_PAIRS {
                self.outcome.limited = true;
                break;
            }
            for setting in finalists.iter().cycle().skip(round as usize).take(finalists.len()) {
                if let Some(reason) = self.observe(setting, seen)? {
                    return Ok((setting.clone(), Some(reason)));
                }
            }
        }
        // The best of many measurements has had some luck, so fresh runs decide where there are any.
        let runs = if seen.len() > earlier { &seen[earlier..] } else { &seen[..] };
        Ok((self.cheapest(finalists.iter(), runs).unwrap_or(default), None))
    }

    /// Tries the plain counts on the whole program, and gives the best with its cost. A program that knows its count
    /// can do better than with small teams alone: on one thread, it may skip the buffers that it keeps for several.
    pub(super) fn try_whole_program(
        &mut self,
        seen: &[Observation],
    ) -> Result<Option<(Setting, f64)>, P::Error> {
        if !self.program.takes_one_count() || self.outcome.choices.iter().any(|it| it.why == Why::Skipped) {
            return Ok(None);
        }
        let default = default_setting(&self.space);
        let (mut best, mut least) = (None, self.cost(&default, seen));
        for count in self.plain_counts() {
            // The search needs a run too.
            if self.runs_left() <= 2 * MIN_PAIRS + 1 {
                self.outcome.limited = true;
                break;
            }
            let setting = [&default[..], &[count]].concat();
            let run = self.run(Phase::Search, &setting)?;
            let cost = self.options.objective.cost(run.seconds, run.energy);
            if run.rejected.is_some() || cost > HOPELESS * least {
                break;
            }
            if best.as_ref().is_none_or(|(_, best)| cost < *best) {
                (best, least) = (Some((setting, cost)), cost.min(least));
            }
        }
        Ok(best)
    }

    /// Whether the count for the `whole` program is better than the `winner` of the regions, which keeps a tie. Its
    /// one run may have been disturbed, so fresh ones decide.
    pub(super) fn beats(
        &mut self,
        (whole, cost): &(Setting, f64),
        winner: &[u32],
        seen: &[Observation],
    ) -> Result<bool, P::Error> {
        let own = Some(self.cost(winner, seen)).filter(|cost| cost.is_finite());
        let to_beat = own.unwrap_or_else(|| self.least(seen));
        if winner == default_setting(&self.space) {
            Ok(*cost < (1.0 - LEAST_GAIN) * to_beat)
        } else if *cost > HOPELESS * to_beat {
            Ok(false)
        } else if self.runs_left() < 4 * MIN_PAIRS {
            Ok(NEAR_BEST * cost < to_beat)
        } else {
            let duel = self.duel([winner, whole], Phase::Search, 2 * MIN_PAIRS)?;
            Ok(matches!(duel, Ok((Conclusion::Gain { .. }, _))))
        }
    }
}
