//! Answers the tuner's requests for runs, from the journal or by running the program, and shows progress.

use std::collections::BTreeMap;

use anyhow::bail;
use weft_report::{fit, safe, units};
use weft_steer::{ModuleOrders, Orders};
use weft_tune::{Journal, Measurement, Phase, Program, RegionKey, RegionTime, Trial};

use super::launch::Launcher;
use super::regions::Names;
use crate::run::{build_of, file_name};

pub struct Runner<'a> {
    pub launcher: Launcher<'a>,
    pub journal: Journal,
    pub names: Names,
    skips: &'a [String],
    limit: Option<u32>,
    runs: u32,
    replayed: u32,
    seen: BTreeMap<RegionKey, RegionTime>,
}

impl<'a> Runner<'a> {
    pub fn new(
        launcher: Launcher<'a>,
        mut journal: Journal,
        skips: &'a [String],
        limit: Option<u32>,
    ) -> Self {
        let first = journal.earlier().next().map_or(&[][..], |run| &run.regions);
        let builds: BTreeMap<_, _> =
            first.iter().map(|region| (&region.path, &region.key.build_id)).collect();
        let changed = builds.into_iter().find(|(path, build)| build_of(path).as_ref() != Some(build));
        if let Some((path, _)) = changed {
            eprintln!(
                "weft: {} has changed since the last search, so this one starts afresh",
                safe(&file_name(path))
            );
            journal.forget();
        }
        Self {
            launcher,
            journal,
            names: Names::default(),
            skips,
            limit,
            runs: 0,
            replayed: 0,
            seen: BTreeMap::new(),
        }
    }

    fn orders(&self, trial: &Trial) -> Orders {
        // Naming every module seen keeps the inline library from warning of those that are not changed.
        let mut modules = BTreeMap::new();
        for (key, region) in &self.seen {
            let module = modules.entry(&key.build_id).or_insert_with(|| ModuleOrders {
                build_id: key.build_id.clone(),
                name: file_name(&region.path),
                threads: Vec::new(),
            });
            let planned = trial.threads.iter().filter(|(planned, _)| planned == key);
            module.threads.extend(planned.map(|(_, threads)| (key.address, *threads)));
        }
        Orders(modules.into_values().collect())
    }

    /// Such as `count._omp_fn.0=1, relax._omp_fn.0=12`.
    fn describe(&mut self, trial: &Trial) -> String {
        let name = |(key, threads): &(RegionKey, u32)| {
            if *key == RegionKey::PROGRAM {
                return format!("OMP_NUM_THREADS={threads}");
            }
            format!("{}={threads}", fit(&self.names.site(&self.seen[key]).function, 40))
        };
        let changes: Vec<_> = trial.threads.iter().map(name).collect();
        if changes.is_empty() { "the default threads".into() } else { changes.join(", ") }
    }

    fn measure(&mut self, trial: &Trial) -> anyhow::Result<Measurement> {
        let (setting, is_default) = (self.describe(trial), trial.threads.is_empty());
        let threads = trial.threads.iter().find(|(key, _)| *key == RegionKey::PROGRAM).map(|it| it.1);
        let run = match self.launcher.measure(&self.orders(trial), threads, trial.patience)? {
            Ok(run) => run,
            Err(_) if threads.is_some() => {
                Measurement { rejected: Some("it failed".into()), ..Default::default() }
            }
            Err(failure) if is_default => bail!(
                "the program failed with the default threads {failure}\n\
                 It must succeed each time that it is run. Its input is empty, unless redirected from a file."
            ),
            Err(failure) => bail!(
                "the program failed with {setting} {failure}\n\
                 If a region needs its whole team, leave it alone with --skip REGION."
            ),
        };
        if let Some(reason) = run.rejected.as_ref().filter(|_| is_default) {
            let said = self.launcher.check_output();
            bail!(
                "{reason} with the default threads{said}\nIt must pass on every run of the unchanged program."
            );
        }
        for region in &run.regions {
            let rebuilt =
                |old: &RegionTime| old.path == region.path && old.key.build_id != region.key.build_id;
            if self.seen.values().any(rebuilt) {
                bail!("{} was rebuilt during the search\nTune it again.", safe(&file_name(&region.path)));
            }
        }
        let phase = match trial.phase {
            Phase::Baseline => "baseline",
            Phase::Search => "search",
            Phase::Blame => "isolate",
            Phase::Confirm => "confirm",
        };
        let number = self.limit.map_or(self.runs.to_string(), |limit| format!("{}/{limit}", self.runs));
        let took = units::duration((run.seconds * 1e9) as u64);
        let rejected =
            run.rejected.as_ref().map(|reason| format!("; rejected: {reason}")).unwrap_or_default();
        eprintln!("run {number:<6} {phase:<8} {took:>8}  {}{rejected}", fit(&setting, 72));
        Ok(run)
    }
}

impl Program for Runner<'_> {
    type Error = anyhow::Error;

    fn run(&mut self, trial: &Trial) -> anyhow::Result<Measurement> {
        self.runs += 1;
        let run = match self.journal.replay(&trial.threads) {
            Some(run) => {
                self.replayed += 1;
                run
            }
            None => {
                if self.replayed > 0 && self.replayed + 1 == self.runs {
                    eprintln!("weft: resuming after run {}", self.replayed);
                }
                let run = self.measure(trial)?;
                self.journal.push(&trial.threads, &run)?;
                run
            }
        };
        self.seen.extend(run.regions.iter().map(|region| (region.key.clone(), region.clone())));
        Ok(run)
    }

    fn skips(&mut self, region: &RegionTime) -> bool {
        self.skips.iter().any(|name| self.names.matches(region, name))
    }

    fn takes_one_count(&self) -> bool {
        true
    }
}
