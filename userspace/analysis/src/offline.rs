//! Analyses a whole trace, on all cores.

use std::num::NonZero;
use std::thread;

use weft_proto::Trace;

use crate::analyser::Setting;
use crate::naming::{Cost, Namer, Sense};
use crate::pipeline::{self, joined};
use crate::profile::Paths;
use crate::replay::{Network, PathSegment, Recording, Scenario};
use crate::summary::{CriticalPath, Report};
use crate::{Error, Rules, stored};

/// The report of the selected part of `trace`.
pub fn analyse(trace: &Trace, rules: &Rules) -> Result<Report, Error> {
    if let Some(report) = stored::report(trace)? {
        return Ok(report);
    }
    let (definitions, span) = (trace.definitions(), trace.span());
    let (model, sums, log) = pipeline::run(trace);
    let recording = Recording::new(log, trace)?;
    thread::scope(|scope| {
        // Nothing else needs the path, so it fills the cores that the replays leave idle.
        let path = scope.spawn(|| recording.path_profile());
        let ideal = Scenario { network: Some(Network::IDEAL), ..Default::default() };
        let mpi = definitions.processes.iter().any(|(_, process)| process.rank.is_some());
        let network_ns = mpi.then(|| recording.gain(&ideal, &[])).transpose()?;
        let unmatched_collectives = model.unmatched_collectives();
        let setting =
            Setting { definitions, span, rules, unmatched_collectives, trace: Some(trace), network_ns };
        let mut namer = Namer::new(&sums, Paths::new(definitions));
        let (mut report, cuts) = sums.report(&setting, &mut namer);
        add_gains(&recording, &mut report, &cuts)?;
        let (length_ns, costs) = joined(path)?;
        report.critical_path = CriticalPath { length_ns, profile: namer.causes(&costs, Sense::Time) };
        Ok(report)
    })
}

/// Replays the run without each finding's causes, which are its `cuts`.
fn add_gains(recording: &Recording, report: &mut Report, cuts: &[Vec<Cost>]) -> Result<(), Error> {
    let mut jobs: Vec<_> =
        report.findings.iter_mut().zip(cuts).filter(|(_, cuts)| !cuts.is_empty()).collect();
    let share = jobs.len().div_ceil(thread::available_parallelism().map_or(1, NonZero::get)).max(1);
    thread::scope(|scope| {
        let threads: Vec<_> = jobs
            .chunks_mut(share)
            .map(|jobs| {
                scope.spawn(|| {
                    let gains = recording.gains(jobs.iter().map(|(_, cuts)| cuts.as_slice()))?;
                    jobs.iter_mut().zip(gains).for_each(|((finding, _), gain)| finding.gain_ns = Some(gain));
                    Ok::<_, Error>(())
                })
            })
            .collect();
        threads.into_iter().try_for_each(joined)
    })
}

/// The critical path of the selected part of `trace`, in time order. It is as long as that part.
pub fn critical_path(trace: &Trace) -> Result<Vec<PathSegment>, Error> {
    Ok(Recording::of(trace)?.path()?.segments().collect::<Result<_, _>>()?)
}
