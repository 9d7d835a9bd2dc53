//! The words for actions and jobs that the text and the page share.

use weft_analysis::summary::{Action, JobRow, Report};
use weft_analysis::units::{count, duration, percent};

pub(crate) const JOB_HEADERS: [&str; 7] =
    ["Job", ">Ranks", ">Threads", ">Start", ">Analysed", ">Efficiency", ">Ending"];

pub(crate) fn job_cells(number: u32, job: &JobRow) -> [String; 7] {
    [
        format!("{number} {}", job.name),
        if job.ranks.is_empty() { "-".into() } else { count(job.ranks.len() as u64) },
        count(job.threads),
        duration(job.start_ns),
        duration(job.analysed_ns),
        job.efficiency.parallel.map_or("?".into(), percent),
        job.ending.kind.clone(),
    ]
}

/// Such as `Job 2: `, where there are several.
pub(crate) fn job_label(report: &Report, job: u32) -> String {
    if report.jobs.len() > 1 { format!("Job {}: ", u64::from(job) + 1) } else { String::new() }
}

/// The analysed time of the job with that index.
pub(crate) fn run_ns(report: &Report, job: u32) -> u64 {
    report.jobs.get(job as usize).map_or(report.analysed_ns, |job| job.analysed_ns)
}

/// Such as `gains 400 ms (33%), from 270 ms to 430 ms`.
pub(crate) fn gain(action: &Action, report: &Report) -> String {
    let share = percent(action.gain_ns as f64 / run_ns(report, action.job).max(1) as f64);
    let [gain, low, high] = [action.gain_ns, action.low_ns, action.high_ns].map(duration);
    let how = if action.replayed { "gains" } else { "gains an estimated" };
    format!("{how} {gain} ({share} of the run), between {low} and {high}")
}

/// Why a report has no actions, unless its ending says so.
pub(crate) fn why_none(report: &Report) -> Option<&'static str> {
    match report.analysed_ns < weft_analysis::SHORTEST_RUN_NS {
        _ if report.ending.is_failure() || report.jobs.is_empty() => None,
        true => Some("No actions: the run is too short to judge."),
        false => Some("No actions: no change that weft knows of would gain more than the noise."),
    }
}

/// The number, from 1, of the action that gathers the finding `index` and has given it its advice.
pub(crate) fn action_of(report: &Report, index: usize) -> Option<usize> {
    let gathers =
        |it: &Action| it.findings.contains(&(index as u32)) && it.text == report.findings[index].advice;
    report.actions.iter().position(gathers).map(|place| place + 1)
}
