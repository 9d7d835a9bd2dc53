//! How the run ended, what to do about it, and its jobs.

use weft_analysis::summary::{Action, JobRow, Report};

use super::findings::path;
use super::{Page, escape, put, share};
use crate::{advice, units};

pub(super) fn ending(page: &mut Page, report: &Report) {
    if report.ending.is_failure() {
        page.section("How it ended")
            .markup(&format!("<p class=\"ending\">{}</p>\n", escape(&report.ending.text)));
    }
}

pub(super) fn section(page: &mut Page, report: &Report) {
    if report.actions.is_empty() {
        advice::why_none(report).into_iter().for_each(|text| _ = page.section("What to do").paragraph(text));
        return;
    }
    page.section("What to do");
    report
        .actions
        .iter()
        .zip(1..)
        .for_each(|(action, number)| _ = page.markup(&card(number, action, report)));
    page.note("The figure on the left is the gain as a share of the run. Each is for that change alone, so they do not add up.");
}

fn card(number: u32, action: &Action, report: &Report) -> String {
    let part = share(action.gain_ns, advice::run_ns(report, action.job));
    let mut html = format!(
        "<details class=\"finding good\" id=\"action-{number}\" open><summary><b>{}</b><span>{}{}</span></summary>\n<p class=\"facts\">",
        escape(&units::percent(part)),
        advice::job_label(report, action.job),
        escape(&action.text),
    );
    put!(html, "<span>{}</span>", escape(&advice::gain(action, report)));
    if action.path.len() > 1 {
        put!(html, "<span>{}</span>", path(&action.path));
    }
    for (index, finding) in
        action.findings.iter().filter_map(|&it| Some((it, report.findings.get(it as usize)?)))
    {
        put!(html, "<a href=\"#finding-{}\">{}</a>", index + 1, escape(&finding.kind.replace('_', " ")));
    }
    html + "</p></details>\n"
}

pub(super) fn jobs(page: &mut Page, report: &Report) {
    if report.jobs.len() > 1 {
        let rows =
            report.jobs.iter().zip(1..).map(|(job, number): (&JobRow, _)| advice::job_cells(number, job));
        page.section("Jobs").table(&advice::JOB_HEADERS, rows);
    }
}
