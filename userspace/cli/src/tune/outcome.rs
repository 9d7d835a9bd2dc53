//! Words a tuning's outcome, for the terminal and for the plan's comments.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;

use weft_report::{fit, safe, units};
use weft_tune::{
    Choice, Conclusion, Objective, Outcome, Plan, PlanFile, PlanModule, PlanRegion, RegionKey, Why,
};

use super::regions::{Names, hazards};
use crate::run::file_name;

/// The regions that the terminal shows, unless more are changed.
const ROWS: usize = 15;

pub struct Summary<'a> {
    outcome: &'a Outcome,
    /// Each region with its name, longest first.
    regions: Vec<(&'a Choice, String)>,
    /// The count for the whole program, if that won.
    threads: Option<u32>,
    command: String,
    verdict: String,
    pub warnings: Vec<String>,
}

fn duration(seconds: f64) -> String {
    units::duration((seconds * 1e9) as u64)
}

fn quoted(word: &std::ffi::OsStr) -> String {
    let word = safe(&word.to_string_lossy());
    let plain = !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "_-+=/.,:@%".contains(c));
    if plain { word } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

fn verdict(outcome: &Outcome, objective: Objective, joules: bool) -> String {
    let (measure, unit) = match (objective, joules) {
        (Objective::Time, _) => ("time", ""),
        (Objective::Energy, true) => ("energy", " J"),
        (Objective::Energy, false) => ("core-seconds", ""),
        (Objective::EnergyDelay, true) => ("energy × time", " J·s"),
        (Objective::EnergyDelay, false) => ("core-seconds × time", " s²"),
    };
    let show = |cost: f64| match objective {
        Objective::Time => duration(cost),
        _ => format!("{cost:.*}{unit}", (2.0 - cost.log10().floor()).clamp(0.0, 9.0) as usize),
    };
    match outcome.conclusion {
        Conclusion::Gain { default, tuned, pairs, .. } => format!(
            "The plan saves {} in {measure}: {} instead of {} (medians of {pairs} fresh runs each).",
            units::percent(1.0 - tuned / default),
            show(tuned),
            show(default)
        ),
        Conclusion::Noise { default, tuned } => format!(
            "There is nothing to gain in {measure}: the best candidate ({}) does not beat the default ({}) by more than the noise.",
            show(tuned),
            show(default)
        ),
        Conclusion::DefaultIsBest => {
            format!("There is nothing to gain in {measure}: no region did better with fewer threads.")
        }
        Conclusion::NothingToTune => {
            "There is nothing to gain: no region's thread count can be lowered.".into()
        }
        Conclusion::OutOfRuns => {
            "The limit came before a gain could be shown. Raise it, and the search resumes.".into()
        }
    }
}

fn remark(choice: &Choice) -> String {
    match &choice.why {
        Why::Searched => String::new(),
        Why::Fixed if choice.region.fixed => "the program sets its thread count".into(),
        Why::Fixed => "one thread already; see OMP_NUM_THREADS and the binding".into(),
        Why::Skipped => "skipped".into(),
        Why::Minor => "too short to search".into(),
        Why::Unsafe(reason) => format!("needs its whole team: {reason}"),
    }
}

impl<'a> Summary<'a> {
    /// `checked` says that the user's own check vouches for the results.
    pub fn new(
        outcome: &'a Outcome,
        names: &mut Names,
        command: &[OsString],
        objective: Objective,
        joules: bool,
        checked: bool,
    ) -> Self {
        let (whole, choices): (Vec<_>, Vec<_>) =
            outcome.choices.iter().partition(|choice| choice.region.key == RegionKey::PROGRAM);
        let threads = whole.first().and_then(|choice| choice.threads);
        let mut regions: Vec<_> =
            choices.iter().map(|&of| (of, names.site(&of.region).to_string())).collect();
        regions.sort_by(|a, b| b.0.region.seconds.total_cmp(&a.0.region.seconds));
        let mut warnings = Vec::new();
        if matches!(outcome.conclusion, Conclusion::Gain { output_differs: true, .. }) {
            warnings.push(
                "the program prints the same on every default run, but something else under the plan".into(),
            );
        }
        let changed = choices.iter().filter(|choice| choice.threads.is_some());
        for path in changed.map(|choice| &choice.region.path).collect::<BTreeSet<_>>() {
            warnings
                .extend(hazards(path).iter().map(|hazard| format!("{} {hazard}", safe(&file_name(path)))));
        }
        if let Some(last) = warnings.last_mut() {
            last.push_str(if checked {
                "; the check passed, for this input"
            } else {
                "; verify the results with --check"
            });
        }
        let command = command.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" ");
        let how =
            threads.map(|count| format!(" It sets OMP_NUM_THREADS={count}, which no count by region beats."));
        let verdict = verdict(outcome, objective, joules) + &how.unwrap_or_default();
        Self { outcome, regions, threads, command, verdict, warnings }
    }

    pub fn plan(&self) -> PlanFile {
        let mut notes =
            vec![format!("Thread counts that `weft tune` found for: {}", self.command), self.verdict.clone()];
        notes.extend(self.warnings.iter().map(|warning| format!("Warning: {warning}.")));
        notes.push(
            "Each `threads` is a number or \"default\". No region gets more threads than its default.".into(),
        );
        let mut modules: Vec<PlanModule> = Vec::new();
        for (choice, name) in &self.regions {
            let region = &choice.region;
            let index = modules
                .iter()
                .position(|module| module.build_id == region.key.build_id)
                .unwrap_or_else(|| {
                    let (path, build_id) = (region.path.clone(), region.key.build_id.clone());
                    modules.push(PlanModule { path, build_id, regions: Vec::new() });
                    modules.len() - 1
                });
            let tuned = choice.seconds.map(|seconds| format!(", {} under this plan", duration(seconds)));
            let (time, threads) = (duration(region.seconds), region.default_threads);
            let team = if region.fixed { String::new() } else { format!(" with a team of {threads}") };
            let mut notes =
                vec![safe(name), format!("{time}{team}{}", tuned.unwrap_or_default()), remark(choice)];
            notes.retain(|note| !note.is_empty());
            modules[index].regions.push(PlanRegion {
                notes,
                address: region.key.address,
                threads: choice.threads,
                line: 0,
            });
        }
        PlanFile { threads: self.threads, plan: Plan { notes, modules } }
    }

    /// The table and the verdict. `plan` is where the plan was written, if it was.
    pub fn text(&self, plan: Option<&Path>) -> String {
        let gain = matches!(self.outcome.conclusion, Conclusion::Gain { .. });
        let notable = |choice: &Choice| choice.threads.is_some() || matches!(choice.why, Why::Unsafe(_));
        let shown =
            self.regions.iter().enumerate().filter(|(rank, (choice, _))| *rank < ROWS || notable(choice));
        let header = ["Region", ">Instances", ">Threads", ">Default", if gain { ">Tuned" } else { "" }, ""];
        let row = |(_, (choice, name)): (usize, &(&Choice, String))| {
            let region = &choice.region;
            let lower = self.threads.filter(|&count| !region.fixed && count < region.default_threads);
            let threads = match choice.threads.or(lower) {
                Some(threads) => format!("{} → {threads}", region.default_threads),
                None if region.fixed => "own".into(),
                None => region.default_threads.to_string(),
            };
            let tuned = choice.seconds.map(duration).unwrap_or_default();
            vec![
                fit(name, 56),
                units::count(region.instances),
                threads,
                duration(region.seconds),
                tuned,
                if lower.is_some() { String::new() } else { remark(choice) },
            ]
        };
        let rows: Vec<_> = shown.map(row).collect();
        let mut text = weft_report::compare::columns(&header, &rows);
        if rows.len() < self.regions.len() {
            text += &format!("and {} shorter regions\n", self.regions.len() - rows.len());
        }
        text += &format!("\n{}\n", self.verdict);
        if self.outcome.limited && self.outcome.conclusion != Conclusion::OutOfRuns {
            text += "The limit cut the search short, so a higher one may find more.\n";
        }
        match plan.map(|path| quoted(path.as_os_str())) {
            Some(plan) if gain => {
                text + &format!("Apply it with: weft run --plan {plan} -- {}\n", self.command)
            }
            Some(plan) => text + &format!("{plan} changes nothing.\n"),
            None => text + "The existing plan is kept.\n",
        }
    }
}
