//! Offline HTML: the page and charts that every verb shares, and the report itself.

mod actions;
mod activity;
pub mod chart;
mod code;
mod evidence;
mod findings;
mod matrix;
mod memory;
mod names;
mod page;
mod processes;
mod script;
mod source;
mod system;
mod tables;

use weft_analysis::states::Overview;
use weft_analysis::summary::{Efficiency, Report};
use weft_proto::Definitions;

use self::evidence::Evidence;
use self::names::ShortNames;
use self::page::View;
pub(crate) use self::page::put;
pub use self::page::{Page, escape};
use self::script::Script;
use self::source::Listing;
use crate::units;

/// Below this, an efficiency deserves attention.
const GOOD: f64 = 0.8;

/// What a page shows besides its [`Report`].
#[derive(Clone, Copy, Default)]
#[non_exhaustive]
pub struct Extras<'a> {
    /// An `<svg>` element.
    pub activity_graph: Option<&'a str>,
    /// For the timeline and the call tree.
    pub overview: Option<&'a Overview>,
    /// With these, the page holds the text around the hot lines of the source files that they describe.
    pub sources: Option<&'a Definitions>,
}

/// The whole report as one file. `activity_graph` is an `<svg>` element. Parts with no data are left out.
pub fn report(report: &Report, activity_graph: Option<&str>) -> String {
    report_with(report, Extras { activity_graph, ..Default::default() })
}

/// The same with all its `extras`.
pub fn report_with(report: &Report, extras: Extras) -> String {
    let overview = extras.overview.filter(|overview| overview.rows.iter().any(|row| !row.totals.is_empty()));
    let (listing, names) = (Listing::of(report), short_names(report, overview));
    let evidence = Evidence::new(report, overview, &listing);
    let page = &mut Page::new(&title(report), &report.command.join(" "));
    summary(page.views(&[View::Overview]), report, &evidence);
    extras.overview.iter().flat_map(|it| &it.caveats).for_each(|caveat| _ = page.warning(caveat));
    actions::section(page, report, &evidence);
    code::timeline(page, overview);
    system::machine(page.views(&[View::Overview]), report);
    code::flame(page, report, overview.is_some(), &names);
    findings::section(page.views(&[View::Findings]), report, &evidence);
    actions::jobs(page, report);
    efficiency(page, &report.efficiency);
    findings::critical_path(page, report, &names);
    listing.section(page.views(&[View::Source]), report, &names, extras.sources);
    processes::section(page.views(&[View::Processes]), report);
    tables::calls(page.views(&[View::Calls]), report);
    tables::regions(page, report, &names);
    tables::ranges(page, report);
    matrix::section(page.views(&[View::Messages]), report);
    activity::section(page.views(&[View::Devices]), report, &names);
    system::files(page.views(&[View::System]), report);
    memory::section(page, report);
    tables::noise(page, report);
    if let Some(svg) = extras.activity_graph {
        let caption = "Nodes are communication calls, and edges are the computation between them.";
        page.views(&[View::Structure]).section("Structure").figure(svg, caption);
    }
    page.finish_with(&Script::new(report, overview, &names, &listing))
}

fn short_names<'a>(report: &'a Report, overview: Option<&'a Overview>) -> ShortNames<'a> {
    let in_trees = report.call_tree.iter().chain(&report.off_cpu_tree).map(|node| &node.function);
    let names = (overview.into_iter().flat_map(|overview| &overview.nodes).map(|node| &node.function))
        .chain(in_trees)
        .chain(report.functions.iter().map(|row| &row.name))
        .chain(report.lines.iter().map(|row| &row.function))
        .chain(report.regions.iter().map(|row| &row.name))
        .chain(report.device_commands.iter().map(|row| &row.name));
    ShortNames::of(names.map(String::as_str))
}

/// How the run ended, its main figures, and how far they can be trusted.
fn summary(page: &mut Page, report: &Report, evidence: &Evidence) {
    let class = if report.ending.is_failure() { "ending" } else { "ended" };
    let place = report.ending.site.as_ref().map(|site| evidence.place(site)).unwrap_or_default();
    page.section("Summary")
        .markup(&format!("<p class=\"{class}\">{} {place}</p>\n", escape(&report.ending.text)));
    page.markup(&tiles(report));
    let (class, heading) = match (report.quality.complete, report.quality.notes.len()) {
        (true, 0) => return,
        (true, 1) => ("note", "One note on this recording".into()),
        (true, count) => ("note", format!("{count} notes on this recording")),
        (false, _) => (
            "warning",
            "This recording is incomplete. No finding rests on what is missing, but totals may be low."
                .into(),
        ),
    };
    page.markup(&format!("<details class=\"{class}\"><summary>{heading}</summary>"));
    report.quality.notes.iter().for_each(|note| _ = page.paragraph(note));
    page.markup("</details>\n");
}

/// Names the program rather than its launcher.
fn title(report: &Report) -> String {
    if report.machine.is_some() {
        return "weft report: the whole system".into();
    }
    let program = report.processes.iter().find(|process| process.time.is_some()).or(report.processes.first());
    program.map_or("weft report".into(), |program| format!("weft report: {}", program.name))
}

fn share(part: u64, whole: u64) -> f64 {
    if whole == 0 { 0.0 } else { part as f64 / whole as f64 }
}

fn sum(values: impl IntoIterator<Item = u64>) -> u64 {
    values.into_iter().fold(0, u64::saturating_add)
}

/// What a row's process is called.
fn who(rank: Option<u32>, pid: u32) -> String {
    rank.map_or_else(|| format!("pid {pid}"), |rank| format!("rank {rank}"))
}

/// A bar that is `share` full.
fn meter(share: f64, class: &str) -> String {
    let width = if share.is_finite() { 100.0 * share.clamp(0.0, 1.0) } else { 0.0 };
    format!("<span class=\"meter {class}\"><i style=\"width:{width:.1}%\"></i></span>")
}

fn tiles(report: &Report) -> String {
    let working = || report.processes.iter().filter_map(|process| Some((process, process.time.as_ref()?)));
    let ranks = report.processes.iter().filter(|process| process.rank.is_some()).count() as u64;
    let threads = sum(working().map(|(_, time)| time.threads.into()));
    let hosts: std::collections::BTreeSet<_> = report.processes.iter().map(|process| &process.host).collect();
    let gain = report.actions.first().map(|action| action.gain_ns);
    let counted = |count: u64, least| (count >= least).then(|| units::count(count));
    let is_idle = crate::devices::outweighs_host(report);
    let tiles = [
        ("recorded", Some(units::duration(report.duration_ns))),
        ("analysed", Some(units::duration(report.analysed_ns)).filter(|_| report.analysed_ns > 0)),
        ("hosts", counted(hosts.len() as u64, 2)),
        ("ranks", counted(ranks, 2)),
        ("processes", counted(report.processes.len() as u64, 2).filter(|_| ranks < 2)),
        ("working threads", counted(threads, ranks.max(1) + 1)),
        ("devices busy", report.efficiency.device.map(units::percent)),
        ("parallel efficiency", report.efficiency.parallel.filter(|_| !is_idle).map(units::percent)),
        ("gain of the first action", gain.map(units::duration)),
        ("estimated overhead", report.quality.estimated_overhead.map(units::percent)),
        ("recorder's CPU time", report.quality.recorder_cpu_ns.map(units::duration)),
    ];
    let mut html = String::from("<div class=\"tiles\">");
    for (name, value) in tiles.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        put!(html, "<div><b>{}</b>{name}</div>", escape(&value));
    }
    html + "</div>\n"
}

fn efficiency(page: &mut Page, pop: &Efficiency) {
    // A hybrid program's tree has one more level above its ranks' metrics.
    let level = 1 + usize::from(pop.process.is_some());
    let rows = [
        (0, "Parallel efficiency", pop.parallel, "the share of the time that went into useful work"),
        (1, "Process efficiency", pop.process, "the share of the time outside MPI"),
        (level, "Load balance", pop.load_balance, "the mean useful time against the longest"),
        (level, "Communication", pop.communication, "the longest useful time against the run"),
        (level + 1, "Serialisation", pop.serialisation, "what dependencies would leave on an ideal network"),
        (level + 1, "Transfer", pop.transfer, "the run on an ideal network against the real one"),
        (1, "Thread efficiency", pop.thread, "what serial code and OpenMP's waits leave"),
        (0, "Device efficiency", pop.device, "the share of the time in which devices were busy"),
    ];
    let mut html = String::new();
    for (depth, name, value, meaning) in rows {
        let Some(value) = value else { continue };
        put!(
            html,
            "<span style=\"padding-left:{}px\"{}>{name}</span><b class=\"figure\">{}</b>{}<small>{meaning}</small>\n",
            22 * depth,
            if depth > 0 { " class=\"branch\"" } else { "" },
            escape(&units::percent(value)),
            meter(
                value,
                if value >= GOOD {
                    "good"
                } else if value >= 0.6 {
                    "fair"
                } else {
                    "poor"
                }
            ),
        );
    }
    if !html.is_empty() {
        page.section("Efficiency").markup(&format!("<div class=\"tree\">{html}</div>\n"));
        page.note("These are the POP metrics. Each is the product of those below it, and under 80% deserves a look.");
    }
}
