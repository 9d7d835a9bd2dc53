//! What to do about a run, and its jobs.

use weft_analysis::summary::{Action, JobRow, Report};

use super::evidence::Evidence;
use super::findings::path;
use super::{Page, escape, put, share};
use crate::{advice, units};

/// The rest start folded.
const OPEN_ACTIONS: u32 = 3;

pub(super) fn section(page: &mut Page, report: &Report, evidence: &Evidence) {
    if report.actions.is_empty() {
        advice::why_none(report).into_iter().for_each(|text| _ = page.section("What to do").paragraph(text));
        return;
    }
    page.section("What to do");
    report
        .actions
        .iter()
        .zip(1..)
        .for_each(|(action, number)| _ = page.markup(&card(number, action, report, evidence)));
    page.note("The figure on the left is the gain as a share of the run. Each is for that change alone, so they do not add up.");
}

fn card(number: u32, action: &Action, report: &Report, evidence: &Evidence) -> String {
    let part = share(action.gain_ns, advice::run_ns(report, action.job));
    let mut html = format!(
        "<details class=\"finding good\" id=\"action-{number}\"{}><summary><b>{}</b><span>{}{}</span></summary>\n<p class=\"facts\">",
        if number <= OPEN_ACTIONS { " open" } else { "" },
        escape(&units::percent(part)),
        advice::job_label(report, action.job),
        escape(&action.text),
    );
    if let Some(job) = report.jobs.get(action.job as usize).filter(|_| report.jobs.len() > 1) {
        put!(html, "<b>{}</b>", escape(&job.name));
    }
    put!(html, "<span>{}</span>", escape(&advice::gain(action, report)));
    if action.path.len() > 1 {
        put!(html, "<span>{}</span>", path(&action.path, evidence));
    }
    put!(html, "<span class=\"evidence\">{}</span>", evidence.of_action(action));
    html + "</p></details>\n"
}

pub(super) fn jobs(page: &mut Page, report: &Report) {
    if report.jobs.len() > 1 {
        let rows =
            report.jobs.iter().zip(1..).map(|(job, number): (&JobRow, _)| advice::job_cells(number, job));
        page.section("Jobs").table(&advice::JOB_HEADERS, rows);
    }
}
