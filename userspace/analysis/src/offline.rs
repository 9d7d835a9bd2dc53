//! Analyses a whole trace in two steps: each process alone, and then what lies between them.

use std::path::Path;
use std::thread;

use rustc_hash::FxHashMap;
use weft_model::Message;
use weft_proto::{Nanos, Selection, Trace};

use crate::diagnosis::actions::SHORTEST_RUN_NS;
use crate::diagnosis::draft::{Draft, Sources};
use crate::diagnosis::efficiency::split_communication;
use crate::diagnosis::jobs::Jobs;
use crate::diagnosis::naming::{Namer, Sense};
use crate::diagnosis::work::Work;
use crate::digest::{Digests, Rejection};
use crate::parallel::joined;
use crate::pipeline::{self, Goal, Matched};
use crate::replay::{Ends, PathSegment, Recording, WhatIf};
use crate::summary::{CriticalPath, Ending, Report};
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

/// Runs both steps, and gives `take` what they have found.
pub(crate) fn with_sources<T>(
    trace: &Trace,
    digests: Digests,
    take: impl FnOnce(&Sources, &Recording) -> Result<T, Error>,
) -> Result<T, Error> {
    let Matched { ref sums, ref delays, ref unmatched, timelines, log } =
        pipeline::run(trace, digests, Goal::Diagnosis)?;
    let (work, definitions, span) = (&Work::of(&timelines), trace.definitions(), trace.span());
    let sources = Sources { sums, delays, work, unmatched, definitions, span, trace: Some(trace) };
    take(&sources, &Recording::new(log, timelines, &sources.jobs(), trace)?)
}

/// How the run in `trace` ended. That is quicker than its report.
pub fn ending(trace: &Trace) -> Result<Ending, Error> {
    if let Some(report) = stored::report(trace)? {
        return Ok(report.ending);
    }
    with_sources(trace, Digests::of(trace, false, &mut |_, _| {})?, |sources, _| {
        let ends = sources.ends();
        Ok(ends.of_run(&Vec::from_iter(sources.jobs().all.iter().map(|job| ends.of_job(job)))))
    })
}

pub(crate) fn diagnose(trace: &Trace, digests: Digests, rules: &Rules) -> Result<Report, Error> {
    let (mut report, failed_at) = with_sources(trace, digests, |sources, recording| {
        let mut namer = Namer::new(sources.sums, sources.delays, sources.definitions);
        let draft = sources.draft(rules, &mut namer);
        if let [failed_at @ Some(_)] = draft.failures[..] {
            return Ok((draft.report, failed_at));
        }
        thread::scope(|scope| {
            let path = scope.spawn(|| recording.path_profile());
            let mut report = with_gains(draft, recording)?;
            let (length_ns, costs) = joined(path)?;
            report.critical_path = CriticalPath { length_ns, profile: namer.causes(&costs, Sense::Time) };
            Ok((report, None))
        })
    })?;
    if let Some(time) = failed_at {
        judge_until(&mut report, trace, time, rules)?;
    }
    Ok(report)
}

/// Gives the report of a job that failed at `time` the findings and actions of the part before.
fn judge_until(report: &mut Report, trace: &Trace, time: Nanos, rules: &Rules) -> Result<(), Error> {
    let healthy_ns =
        (time - trace.span().0.min(time)).saturating_sub(report.jobs.first().map_or(0, |it| it.start_ns));
    if healthy_ns < SHORTEST_RUN_NS {
        report.analysed_ns = healthy_ns;
        report.jobs.iter_mut().for_each(|job| job.analysed_ns = healthy_ns);
        return Ok(());
    }
    let part = trace.until(time);
    let before = diagnose(&part, Digests::of(&part, false, &mut |_, _| {})?, rules)?;
    let splits =
        FxHashMap::from_iter(before.processes.into_iter().map(|row| ((row.host, row.pid), row.time)));
    for row in &mut report.processes {
        row.time = splits.get(&(row.host.clone(), row.pid)).cloned().flatten();
    }
    for (job, part) in report.jobs.iter_mut().zip(before.jobs) {
        (job.analysed_ns, job.efficiency) = (part.analysed_ns, part.efficiency);
    }
    (report.analysed_ns, report.efficiency) = (before.analysed_ns, before.efficiency);
    (report.actions, report.findings) = (before.actions, before.findings);
    (report.waits, report.critical_path) = (before.waits, before.critical_path);
    report
        .quality
        .notes
        .push("Efficiency, waits, findings and actions are those of the time before it went wrong.".into());
    Ok(())
}

/// Replays the run without each finding's causes, with each proposed change, and on an ideal network.
fn with_gains(mut draft: Draft, recording: &Recording) -> Result<Report, Error> {
    let Draft { report, jobs, symptoms, proposals, .. } = &mut draft;
    let without_causes =
        symptoms.iter_mut().map(|it| WhatIf { cuts: std::mem::take(&mut it.cuts), ..Default::default() });
    let without_causes = Vec::from_iter(without_causes);
    let ideal = WhatIf { has_ideal_network: jobs.all.iter().any(|job| job.is_mpi), ..Default::default() };
    let changes = without_causes.iter().chain(proposals.iter().map(|it| &it.change)).chain([&ideal]);
    let mut ends = recording.ends(&Vec::from_iter(changes.clone().filter(|it| !it.is_empty())))?.into_iter();
    let ends = Vec::from_iter(changes.map(|change| if change.is_empty() { None } else { ends.next() }));
    let gain = |ends: &Option<Ends>, index: usize| {
        let is_its = |process| jobs.of_process(process) == Some(index);
        ends.as_ref().map(|ends| ends.gain(is_its).min(jobs.all[index].run_ns))
    };
    let (of_findings, of_others) = ends.split_at(symptoms.len());
    report
        .findings
        .iter_mut()
        .zip(of_findings)
        .for_each(|(it, ends)| it.gain_ns = gain(ends, it.job as usize));
    for (index, row) in report.jobs.iter_mut().enumerate().filter(|(index, _)| jobs.all[*index].is_mpi) {
        let saved_ns = gain(&of_others[proposals.len()], index).unwrap_or(0);
        split_communication(&mut row.efficiency, saved_ns, row.analysed_ns);
        if index == jobs.largest {
            split_communication(&mut report.efficiency, saved_ns, row.analysed_ns);
        }
    }
    let gains =
        Vec::from_iter(proposals.iter().zip(of_others).map(|(it, ends)| gain(ends, it.action.job as usize)));
    Ok(draft.finish(gains))
}

impl<'a> Recording<'a> {
    /// Reads the selected part of `trace`.
    pub fn of(trace: &'a Trace) -> Result<Self, Error> {
        Self::with_messages(trace, |_| {})
    }

    /// The same, and shows `on_message` every message.
    pub fn with_messages(trace: &'a Trace, mut on_message: impl FnMut(&Message)) -> Result<Self, Error> {
        let digests = Digests::of(trace, false, &mut |_, _| {})?;
        let Matched { sums, timelines, log, .. } =
            pipeline::run(trace, digests, Goal::Replay(&mut on_message, None))?;
        Self::new(log, timelines, &Jobs::of(&sums.usage, trace.span(), trace.definitions()), trace)
    }
}

/// The critical path of the selected part of `trace`, in time order. It is as long as that part.
pub fn critical_path(trace: &Trace) -> Result<Vec<PathSegment>, Error> {
    Recording::of(trace)?.critical_path()
}
