//! Compares runs: before with after, or a series over ranks or threads.
//!
//! Field names are the keys of the JSON output, and docs/compare.md describes them.

mod activity;
mod difference;
mod regions;
mod run;
mod series;
mod setting;
#[cfg(test)]
mod tests;

use serde::Serialize;
use weft_proto::Nanos;

pub use difference::{Change, Difference, Verdict};
pub use run::Run;
pub use series::{Overheads, RegionCurve, Scaling, ScalingPoint};
pub use setting::SettingRow;
pub use weft_tune::Curve;

/// How to compare.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// How many of the runs are repeats of "before". `None` lets their sizes decide.
    pub before: Option<usize>,
    /// The least share of the run time that counts as a change.
    pub noise: f64,
    /// In a series, the problem grows with the workers.
    pub weak: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { before: None, noise: 0.03, weak: false }
    }
}

/// One of the runs compared.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct RunRow {
    pub name: String,
    /// Its index in [`Comparison::groups`].
    pub group: usize,
    pub ranks: u32,
    /// The most working threads of one rank.
    pub threads: u32,
    pub duration_ns: Nanos,
    /// The time that is compared.
    pub time_ns: Nanos,
    /// False if its file is cut short or its program failed, so that its time says nothing.
    pub finished: bool,
}

/// Everything that `weft compare` says.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Comparison {
    pub schema: u32,
    /// The name of each set of repeats: "before" and "after", or the sizes of a series.
    pub groups: Vec<String>,
    pub runs: Vec<RunRow>,
    /// What limits the comparison, as sentences.
    pub warnings: Vec<String>,
    /// Only what differs between the groups.
    pub setting: Vec<SettingRow>,
    /// Unless the runs are a series of more than two.
    pub difference: Option<Difference>,
    /// If the runs differ in their ranks or threads.
    pub scaling: Option<Scaling>,
}

/// Compares `runs`, of which there should be two or more.
///
/// Unless `options` says otherwise, more than two runs are a series if their sizes differ, and else the last
/// is compared with the others.
pub fn compare(mut runs: Vec<Run>, options: Options) -> Comparison {
    regions::match_across(&mut runs);
    // Figures from different spans cannot be compared, so one run without an analysed span decides for all.
    if !runs.iter().all(|run| run.report.analysed_ns > 0 && run.report.quality.thinned.is_empty()) {
        runs.iter_mut().for_each(|run| run.time_ns = run.report.duration_ns);
    }
    let mut by_size: Vec<_> = runs.iter().collect();
    by_size.sort_by_key(|run| (run.workers, run.ranks, run.time_ns));
    let sizes: Vec<_> = by_size.chunk_by(|a, b| (a.workers, a.ranks) == (b.workers, b.ranks)).collect();

    let in_order: Vec<_> = runs.iter().collect();
    let is_series = options.before.is_none() && runs.len() > 2 && sizes.len() > 1;
    let (before, after) = in_order.split_at(options.before.unwrap_or(usize::MAX).min(runs.len().max(1) - 1));
    let groups = if is_series { sizes.clone() } else { vec![before, after] };
    let name = |(index, group): (usize, &&[&Run])| match is_series {
        true => group[0].size(),
        false => ["before", "after"][index].into(),
    };
    let row = |group: usize, run: &Run| RunRow {
        name: run.name.clone(),
        group,
        ranks: run.ranks,
        threads: run.threads,
        duration_ns: run.report.duration_ns,
        time_ns: run.time_ns,
        finished: run.unfinished.is_none(),
    };
    let rows =
        groups.iter().enumerate().flat_map(|(group, runs)| runs.iter().map(move |run| row(group, run)));
    Comparison {
        schema: 1,
        groups: groups.iter().enumerate().map(name).collect(),
        runs: rows.collect(),
        warnings: runs.iter().flat_map(Run::warnings).collect(),
        setting: setting::differences(&groups),
        difference: (!is_series).then(|| Difference::between(before, after, options.noise)),
        scaling: (sizes.len() > 1).then(|| Scaling::of(&sizes, options.weak)),
    }
}
