//! What cost time, where in the source, and why.

use weft_analysis::summary::{Cause, Finding, Report, Site};

use super::evidence::Evidence;
use super::names::ShortNames;
use super::{Page, escape, meter, put, share, sum};
use crate::{advice, units};

/// The rest start folded.
const OPEN_FINDINGS: usize = 3;
const MAX_FINDINGS: usize = 40;
const MAX_PLACES: usize = 4;
const MAX_CAUSES: usize = 6;

pub(super) fn section(page: &mut Page, report: &Report, evidence: &Evidence) {
    page.section("Findings");
    if report.findings.is_empty() {
        page.paragraph("Nothing in this recording cost enough time to make a finding.");
    }
    for (index, finding) in report.findings.iter().take(MAX_FINDINGS).enumerate() {
        page.markup(&card(index, finding, report, evidence));
    }
    page.rest(report.findings.len(), MAX_FINDINGS, "smaller findings");
    if !report.findings.is_empty() {
        page.note(
            "The figure on the left is a finding's cost as a share of all the threads' time. \
             Its gain is that of a run in which its causes have vanished, which few changes achieve.",
        );
    }
}

/// Each place after the one that it calls.
pub(super) fn path(places: &[Site], evidence: &Evidence) -> String {
    Vec::from_iter(places.iter().take(MAX_PLACES).map(|site| evidence.place(site))).join(" ← ")
}

fn card(index: usize, finding: &Finding, report: &Report, evidence: &Evidence) -> String {
    let level = if finding.severity >= 0.15 {
        "poor"
    } else if finding.severity >= 0.05 {
        "fair"
    } else {
        "slight"
    };
    let mut html = format!(
        "<details class=\"finding {level}\" id=\"finding-{}\"{}><summary><b>{}</b><span>{}{}</span></summary>\n<p class=\"facts\">",
        index + 1,
        if index < OPEN_FINDINGS { " open" } else { "" },
        escape(&units::percent(finding.severity)),
        advice::job_label(report, finding.job),
        escape(&sentence(&finding.title)),
    );
    let call = finding.call.as_ref().map(|call| format!("in <code>{}</code>", escape(call)));
    let site = finding.site.as_ref().map(|site| {
        format!(
            "at {}",
            if finding.path.is_empty() { evidence.place(site) } else { path(&finding.path, evidence) }
        )
    });
    let gain = finding.gain_ns.filter(|&gain| gain > 0).map(|gain| {
        let part = units::percent(share(gain, advice::run_ns(report, finding.job)));
        format!("without its causes, <b>{}</b> shorter ({} of the run)", units::duration(gain), escape(&part))
    });
    let facts = [
        call,
        site,
        (!finding.ranks.is_empty()).then(|| units::ranks(&finding.ranks)),
        (finding.count > 1).then(|| format!("{} times", units::count(finding.count))),
        Some(format!("cost <b>{}</b>", units::duration(finding.cost_ns))),
        gain,
        (finding.confidence < 1.0)
            .then(|| format!("confidence {}", escape(&units::percent(finding.confidence)))),
    ];
    facts.into_iter().flatten().for_each(|fact| put!(html, "<span>{fact}</span>"));
    put!(html, "<span class=\"evidence\">{}</span></p>\n", evidence.of_finding(finding));
    if !finding.causes.is_empty() {
        html.push_str("<div class=\"causes\">");
        let causes = finding.causes.iter().map(|cause| (cause, share(cause.cost_ns, finding.cost_ns)));
        for (_, (cause, part)) in
            (0..MAX_CAUSES).zip(causes).filter(|(index, (_, part))| *index == 0 || *part >= 0.01)
        {
            let site =
                cause.site.as_ref().filter(|site| site.line.is_some() && !cause.text.contains(&site.short()));
            put!(
                html,
                "{}<span class=\"figure\">{}</span><span>because {} {}</span>\n",
                meter(part, level),
                escape(&units::percent(part)),
                escape(&cause.text),
                site.map(|site| evidence.place(site)).unwrap_or_default()
            );
        }
        html.push_str("</div>");
    }
    let pointer =
        advice::action_of(report, index).map(|it| format!("See <a href=\"#action-{it}\">action {it}</a>."));
    put!(
        html,
        "<p class=\"advice\">{}</p></details>\n",
        pointer.unwrap_or_else(|| escape(&finding.advice).to_string())
    );
    html
}

fn sentence(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

pub(super) fn critical_path(page: &mut Page, report: &Report, names: &ShortNames) {
    let path = &report.critical_path;
    if path.profile.is_empty() {
        return;
    }
    let listed = sum(path.profile.iter().map(|cause| cause.cost_ns));
    let total = report.analysed_ns.max(listed);
    let row = |label: &str, cost_ns| {
        let part = share(cost_ns, total);
        [escape(label).to_string(), units::duration(cost_ns), units::percent(part), meter(part, "slight")]
    };
    let label = |cause: &Cause| {
        let rank = cause.rank.map(|rank| format!("rank {rank}: ")).unwrap_or_default();
        match (
            cause.function.as_deref().map(|name| names.get(name)).or(cause.process.clone()),
            cause.kind.as_str(),
        ) {
            (Some(what), "compute" | "communication" | "runtime") => format!("{rank}{what}"),
            (Some(what), "preempted") => format!("{rank}preempted by {what}"),
            (Some(what), kind) => format!("{rank}{kind}, {what}"),
            (None, kind) => format!("{rank}{kind}"),
        }
    };
    let rows = path.profile.iter().map(|cause| row(&label(cause), cause.cost_ns));
    let rest = (total > listed).then(|| row("all the rest", total - listed));
    let caption = format!(
        "The chain of work that set the run's length. Only shortening these shortens the run. \
         Shares are of the {} that were analysed.",
        units::duration(total)
    );
    page.section("Critical path")
        .table_of_markup(&["Work", ">Time", ">Share", ""], rows.chain(rest))
        .note(&caption);
}
