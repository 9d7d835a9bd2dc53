//! The report for a terminal: the answer on one screen, and the tables on request.

mod tables;

use weft_analysis::summary::{Efficiency, Finding, Quality, Report, Site};
use weft_analysis::units::{count, duration, percent};

use crate::{advice, devices, fit, safe, system};

/// How a text report starts.
pub const SIGNATURE: &str = "weft report: ";

/// How much to show.
#[derive(Clone, Copy, Debug)]
pub struct Screen {
    /// Characters in a line.
    pub width: usize,
    /// The lines that the findings must end within. `None` shows all actions, all findings and every row.
    pub height: Option<usize>,
}

/// What one screen shows of the actions, and of a call path.
const ACTIONS: usize = 3;
const PLACES: usize = 3;

/// Breaks `text` between words. Its lines after the first are indented as far as `lead` is long.
fn wrap(lead: &str, text: &str, width: usize) -> Vec<String> {
    let indent = lead.chars().count();
    let (room, mut lines) = (width.saturating_sub(indent).max(20), Vec::<String>::new());
    for word in safe(text).split(' ').filter(|word| !word.is_empty()).map(|word| fit(word, room)) {
        match lines.last_mut() {
            Some(line) if line.chars().count() + 1 + word.chars().count() <= indent + room => {
                *line += &format!(" {word}")
            }
            Some(_) => lines.push(format!("{:indent$}{word}", "")),
            None => lines.push(format!("{lead}{word}")),
        }
    }
    lines
}

fn efficiency(efficiency: &Efficiency) -> Option<String> {
    let named = |name: &str, share: Option<f64>| share.map(|share| format!("{name} {}", percent(share)));
    let product =
        |factors: &[Option<String>]| factors.iter().flatten().cloned().collect::<Vec<_>>().join(" × ");
    let split =
        product(&[named("serialisation", efficiency.serialisation), named("transfer", efficiency.transfer)]);
    let communication = named("communication", efficiency.communication);
    let communication =
        communication.map(|text| if split.is_empty() { text } else { format!("{text} ({split})") });
    let factors = product(&[
        named("load balance", efficiency.load_balance),
        communication,
        named("threads", efficiency.thread),
    ]);
    named("Parallel efficiency", efficiency.parallel).map(|text| format!("{text} = {factors}."))
}

fn overhead(quality: &Quality) -> Option<String> {
    let taken = percent(quality.estimated_overhead?);
    let used = quality.recorder_cpu_ns.map(|ns| format!("; the recorder used {} of CPU", duration(ns)));
    Some(format!("Recording cost an estimated {taken}{}.", used.unwrap_or_default()))
}

/// Such as `sync (comm.c:7) ← solve (main.c:30)`. A path always ends in `main`, so that is left out after two places.
pub(crate) fn callers(site: &Site, path: &[Site]) -> String {
    let outer = path.iter().enumerate().take(PLACES).skip(1);
    let outer = outer.filter(|(depth, place)| *depth < 2 || place.function != "main").map(|(_, place)| place);
    Vec::from_iter(std::iter::once(site).chain(outer).map(Site::short)).join(" ← ")
}

fn actions(report: &Report, screen: Screen) -> Vec<String> {
    if report.actions.is_empty() {
        return advice::why_none(report).into_iter().flat_map(|text| wrap("", text, screen.width)).collect();
    }
    let (mut lines, most) = (vec!["What to do".into()], screen.height.map_or(usize::MAX, |_| ACTIONS));
    for (action, number) in report.actions.iter().take(most).zip(1..) {
        let text = advice::job_label(report, action.job) + &action.text;
        lines.extend(wrap(&format!("{number:>2}. "), &text, screen.width));
        lines.extend(wrap(
            "    ",
            &format!("({}) It {}.", action.kind, advice::gain(action, report)),
            screen.width,
        ));
    }
    lines.extend(
        (report.actions.len() > most)
            .then(|| format!("… and {} more: add --full.", report.actions.len() - most)),
    );
    lines
}

fn finding(index: usize, finding: &Finding, report: &Report, screen: Screen) -> Vec<String> {
    let at =
        finding.site.as_ref().map_or(String::new(), |site| format!(", at {}", callers(site, &finding.path)));
    let title = format!("{}{}{at}", advice::job_label(report, finding.job), finding.title);
    let mut lines = wrap(&format!("{:>2}. ", index + 1), &title, screen.width);
    let weighty = finding
        .causes
        .iter()
        .take_while(|cause| cause.cost_ns >= finding.cost_ns / 10 || screen.height.is_none());
    let shown = if screen.height.is_some() { 2 } else { usize::MAX };
    for (index, cause) in finding.causes.iter().take(weighty.count().clamp(1, shown)).enumerate() {
        let share = percent(cause.cost_ns as f64 / finding.cost_ns.max(1) as f64);
        lines.extend(wrap(
            if index == 0 { "    because " } else { "        and " },
            &format!("{} [{share}]", cause.text),
            screen.width,
        ));
    }
    let gain = finding
        .gain_ns
        .map_or(String::new(), |gain| format!("; without its causes the run is {} shorter", duration(gain)));
    let cost =
        if finding.cost_ns > 0 { format!(", {}{gain}", duration(finding.cost_ns)) } else { String::new() };
    let advice =
        advice::action_of(report, index).map_or(finding.advice.clone(), |it| format!("See action {it}."));
    lines.extend(wrap("    ", &format!("({}{cost}) {advice}", finding.kind), screen.width));
    lines
}

/// How the run ended, the quality, the efficiency, the top actions and the top findings, within the screen's height.
pub fn answer(report: &Report, screen: Screen) -> Vec<String> {
    let program = report.processes.iter().find(|row| row.time.is_some()).map(|row| row.command.clone());
    let command = if report.machine.is_some() {
        "the whole system".into()
    } else if report.command.is_empty() {
        program.or(report.processes.first().map(|row| row.command.clone())).unwrap_or("a recording".into())
    } else {
        report.command.join(" ")
    };
    let mut lines = match report.ending.is_failure() {
        true => {
            [wrap(SIGNATURE, &report.ending.text, screen.width), vec![fit(&command, screen.width)]].concat()
        }
        false => vec![fit(&format!("{SIGNATURE}{command}"), screen.width)],
    };
    let ranks = report.processes.iter().filter(|row| row.rank.is_some()).count() as u64;
    let threads =
        report.processes.iter().filter_map(|row| row.time.as_ref()).map(|time| u64::from(time.threads)).sum();
    let jobs = if report.jobs.len() > 1 { report.jobs.len() as u64 } else { 0 };
    let sizes = [(jobs, "job"), (ranks, "rank"), (threads, "working thread")]
        .into_iter()
        .filter(|(number, _)| *number > 0);
    let sizes: String = sizes
        .map(|(number, what)| format!(", {} {what}{}", count(number), if number == 1 { "" } else { "s" }))
        .collect();
    let state = if report.quality.complete { "" } else { " The trace is incomplete." };
    lines.extend(wrap(
        "",
        &format!(
            "{} recorded, {} analysed{sizes}.{state}",
            duration(report.duration_ns),
            duration(report.analysed_ns)
        ),
        screen.width,
    ));
    lines.extend(overhead(&report.quality).into_iter().flat_map(|text| wrap("", &text, screen.width)));
    lines.extend(report.machine.iter().flat_map(|machine| wrap("", &system::account(machine), screen.width)));
    lines.extend(devices::account(report).into_iter().flat_map(|text| wrap("", &text, screen.width)));
    let lead = if jobs > 0 { "In the largest job: " } else { "" };
    let of_host = efficiency(&report.efficiency).filter(|_| !devices::outweighs_host(report));
    lines.extend(of_host.into_iter().flat_map(|text| wrap(lead, &text, screen.width)));
    let actions = actions(report, screen);
    if !actions.is_empty() {
        lines.extend([String::new()].into_iter().chain(actions));
    }
    if !report.findings.is_empty() {
        lines.extend([String::new(), "Findings".into()]);
    } else if report.actions.is_empty() && !report.ending.is_failure() {
        lines.push("No findings: nothing that weft looks for costs much of this run.".into());
    }
    for (index, found) in report.findings.iter().enumerate() {
        let block = finding(index, found, report, screen);
        if index > 0 && screen.height.is_some_and(|height| lines.len() + block.len() + 2 > height) {
            lines.push(format!("… and {} more: add --full.", report.findings.len() - index));
            break;
        }
        lines.extend(block);
    }
    lines
}

/// The whole text report.
pub fn report(report: &Report, screen: Screen) -> String {
    let mut lines = answer(report, screen);
    if !report.quality.notes.is_empty() {
        lines.push(String::new());
        lines.extend(report.quality.notes.iter().flat_map(|note| wrap("Note: ", note, screen.width)));
    }
    tables::tables(&mut lines, report, screen);
    lines.join("\n") + "\n"
}
