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
use crate::parallel::joined;
use crate::pipeline::{self, Matched};
use crate::replay::{PathSegment, Recording, WhatIf};
use crate::summary::{CriticalPath, Report};
use crate::{Error, Rules, stored};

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
        // The findings do not need the critical path, so it is found beside them.
        let path = scope.spawn(|| recording.path_profile());
        let setting = Setting { definitions, span, rules, unmatched_collectives, trace: Some(trace) };
        let mut namer = Namer::new(&sums, &delays, Paths::new(definitions));
        let (mut report, cuts) = report(&sums, &delays, &setting, &mut namer);
        let is_mpi = sums.usage.workers().iter().any(|it| definitions.processes[it.process].rank.is_some());
        add_gains(&recording, &mut report, cuts, is_mpi)?;
        let (length_ns, costs) = joined(path)?;
        report.critical_path = CriticalPath { length_ns, profile: namer.causes(&costs, Sense::Time) };
        Ok(report)
    })
}

/// Replays the run without each finding's causes, which are its `cuts`, and if it `is_mpi`, on an ideal network.
fn add_gains(
    recording: &Recording,
    report: &mut Report,
    cuts: Vec<Vec<Cost>>,
    is_mpi: bool,
) -> Result<(), Error> {
    let with_cuts = report.findings.iter_mut().zip(cuts).filter(|(_, cuts)| !cuts.is_empty());
    let (findings, mut changes): (Vec<_>, Vec<_>) =
        with_cuts.map(|(finding, cuts)| (finding, WhatIf { cuts, ..Default::default() })).unzip();
    changes.extend(is_mpi.then(|| WhatIf { has_ideal_network: true, ..Default::default() }));
    let mut gains = recording.gains(&changes)?.into_iter();
    findings.into_iter().for_each(|finding| finding.gain_ns = gains.next());
    if let Some(saved_ns) = gains.next() {
        split_communication(&mut report.efficiency, saved_ns, report.analysed_ns);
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
