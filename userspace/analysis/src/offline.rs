//! Analyses a whole trace in two steps: each process alone, and then what lies between them.

use std::path::Path;
use std::thread;

use weft_model::Message;
use weft_proto::{Selection, Trace};

use crate::diagnosis::analyser::{Setting, report};
use crate::diagnosis::efficiency::split_communication;
use crate::diagnosis::naming::{Cost, Namer, Sense};
use crate::diagnosis::profile::Paths;
use crate::digest::{Digests, Rejection};
use crate::parallel::{self, joined};
use crate::pipeline::{self, Matched};
use crate::replay::{Network, PathSegment, Recording};
use crate::summary::{CriticalPath, Report};
use crate::{Error, Rules, stored};

/// How many findings one pass over the log replays.
const LANES: usize = 4;

/// The report of the selected part of `trace`, whose clocks are aligned.
pub fn analyse(trace: &Trace, rules: &Rules) -> Result<Report, Error> {
    match stored::report(trace)? {
        Some(report) => Ok(report),
        None => diagnose(trace, Digests::of(trace, false, &mut |_, _| {})?, rules),
    }
}

/// Aligns the clocks of `trace`, and gives the report of all of it. It reads each file's events once, or not at all
/// where it finds the file's [digest](crate::digest). `rejected` learns of each digest that it cannot use.
pub fn align_and_analyse(
    trace: &mut Trace,
    rules: &Rules,
    mut rejected: impl FnMut(&Path, Rejection),
) -> Result<Report, Error> {
    // The whole of a trace can always be selected.
    _ = trace.select(Selection::default());
    let stored = stored::report(trace)?;
    if let (Some(report), [_]) = (&stored, trace.files()) {
        return Ok(report.clone());
    }
    let digests = Digests::of(trace, true, &mut rejected)?;
    digests.align(trace);
    stored::report(trace)?.map_or_else(|| diagnose(trace, digests, rules), Ok)
}

pub(crate) fn diagnose(trace: &Trace, digests: Digests, rules: &Rules) -> Result<Report, Error> {
    let (definitions, span) = (trace.definitions(), trace.span());
    let Matched { sums, delays, unmatched_collectives, timelines, log } =
        pipeline::run(trace, digests, None)?;
    let recording = Recording::new(log, timelines, trace)?;
    thread::scope(|scope| {
        // The findings need neither the critical path nor the ideal network, so those run beside them.
        let path = scope.spawn(|| recording.path_profile());
        let is_mpi = sums.usage.workers().iter().any(|it| definitions.processes[it.process].rank.is_some());
        let network = is_mpi.then(|| scope.spawn(|| recording.gains(Some(Network::IDEAL), [&[]])));
        let setting = Setting { definitions, span, rules, unmatched_collectives, trace: Some(trace) };
        let mut namer = Namer::new(&sums, &delays, Paths::new(definitions));
        let (mut report, cuts) = report(&sums, &delays, &setting, &mut namer);
        add_gains(&recording, &mut report, &cuts, usize::from(is_mpi))?;
        if let Some([saved_ns]) = network.map(joined).transpose()? {
            split_communication(&mut report.efficiency, saved_ns, report.analysed_ns);
        }
        let (length_ns, costs) = joined(path)?;
        report.critical_path = CriticalPath { length_ns, profile: namer.causes(&costs, Sense::Time) };
        Ok(report)
    })
}

/// Replays the run without each finding's causes, which are its `cuts`. The progress includes `other_replays`.
fn add_gains(
    recording: &Recording,
    report: &mut Report,
    cuts: &[Vec<Cost>],
    other_replays: usize,
) -> Result<(), Error> {
    let findings: Vec<_> = (0..cuts.len()).filter(|&finding| !cuts[finding].is_empty()).collect();
    let passes: Vec<_> = findings.chunks(LANES).collect();
    recording.begin_replays("Replaying", passes.len() + other_replays);
    let gains = parallel::map(passes.len(), parallel::cores(), |pass| {
        let of_lane = |lane| passes[pass].get(lane).map_or(&[][..], |&finding: &usize| &cuts[finding]);
        recording.gains::<LANES>(None, std::array::from_fn(of_lane))
    });
    for (findings, gains) in passes.into_iter().zip(gains) {
        for (&finding, gain) in findings.iter().zip(gains?) {
            report.findings[finding].gain_ns = Some(gain);
        }
    }
    Ok(())
}

impl<'a> Recording<'a> {
    /// Reads the selected part of `trace`.
    pub fn of(trace: &'a Trace) -> Result<Self, Error> {
        Self::with_messages(trace, |_| {})
    }

    /// The same, and shows `on_message` every message.
    pub fn with_messages(trace: &'a Trace, mut on_message: impl FnMut(&Message)) -> Result<Self, Error> {
        let digests = Digests::of(trace, false, &mut |_, _| {})?;
        let Matched { timelines, log, .. } = pipeline::run(trace, digests, Some(&mut on_message))?;
        Self::new(log, timelines, trace)
    }
}

/// The critical path of the selected part of `trace`, in time order. It is as long as that part.
pub fn critical_path(trace: &Trace) -> Result<Vec<PathSegment>, Error> {
    Recording::of(trace)?.critical_path()
}
