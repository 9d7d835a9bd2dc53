//! The source lines at which time was spent or waited, with the lines around them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use weft_analysis::summary::{LineRow, Report, Site};
use weft_proto::Definitions;

use super::chart::shorten;
use super::names::ShortNames;
use super::{Page, escape, put, share, sum};
use crate::{computation, units};

/// How many lines are shown before and after each that has a figure.
const CONTEXT: u32 = 4;
/// How many lines are listed for their waiting alone.
const MAX_WAITING_LINES: usize = 200;
const MAX_LETTERS: usize = 200;

#[derive(Clone, Copy, Default)]
struct Times {
    sampled_ns: u64,
    waited_ns: u64,
}

/// The files, heaviest first, each with its lines that have a figure or that an action or finding names.
pub(super) struct Listing<'a>(Vec<(&'a str, BTreeMap<u32, Times>)>);

impl<'a> Listing<'a> {
    pub fn of(report: &'a Report) -> Self {
        let mut files = BTreeMap::<_, BTreeMap<_, Times>>::new();
        let place = |site: &'a Option<Site>| Some((site.as_ref()?.file.as_deref()?, site.as_ref()?.line?));
        let mut waited = BTreeMap::<_, u64>::new();
        for (place, ns) in report.waits.iter().filter_map(|it| Some((place(&it.site)?, it.total_ns))) {
            let total = waited.entry(place).or_default();
            *total = total.saturating_add(ns);
        }
        let mut add = |(file, line): (&'a str, u32), sampled_ns: u64| {
            let times = files.entry(file).or_default().entry(line).or_default();
            times.sampled_ns = times.sampled_ns.saturating_add(sampled_ns);
            times.waited_ns = waited.get(&(file, line)).copied().unwrap_or(0);
        };
        report.lines.iter().for_each(|row| add((&row.file, row.line), row.self_ns));
        let mut longest = Vec::from_iter(&waited);
        longest.sort_by_key(|(_, ns)| Reverse(**ns));
        longest.into_iter().take(MAX_WAITING_LINES).for_each(|(&place, _)| add(place, 0));
        let causes = report.findings.iter().flat_map(|it| &it.causes).map(|it| &it.site);
        let named = report.actions.iter().map(|it| &it.site).chain(report.findings.iter().map(|it| &it.site));
        named.chain(causes).chain([&report.ending.site]).filter_map(place).for_each(|place| add(place, 0));
        let mut files = Vec::from_iter(files);
        files.sort_by_key(|(_, lines)| {
            Reverse(sum(lines.values().flat_map(|it| [it.sampled_ns, it.waited_ns])))
        });
        Self(files)
    }

    /// The id of a line's element, if it is listed.
    pub fn id(&self, file: &str, line: u32) -> Option<String> {
        let index = self.0.iter().position(|(path, lines)| *path == file && lines.contains_key(&line))?;
        Some(format!("line-{index}-{line}"))
    }

    /// The text comes from the files that are as `definitions` has them. Without those it is left out.
    pub fn section(
        &self,
        page: &mut Page,
        report: &Report,
        names: &ShortNames,
        definitions: Option<&Definitions>,
    ) {
        if self.0.is_empty() {
            return;
        }
        page.section("Source").markup("<div class=\"panes source\"><div>");
        let whole = computation::sampled_ns(report);
        let cells = |row: &LineRow| {
            let place = format!("{}:{}", row.file.rsplit('/').next().unwrap_or_default(), row.line);
            let (id, bound) = (
                self.id(&row.file, row.line).unwrap_or_default(),
                computation::bound(&row.bound, &row.instructions),
            );
            let about = names.get(&row.function)
                + if bound.is_empty() { "" } else { ", probably bound by " }
                + &bound;
            [
                format!("<a href=\"#{id}\">{}</a> <small>{}</small>", escape(&place), escape(&about)),
                units::duration(row.self_ns),
                units::percent(share(row.self_ns, whole.max(row.self_ns))),
            ]
        };
        page.table_of_markup(&["Hot line", ">Time", ">Share"], report.lines.iter().map(cells));
        page.markup("</div><div class=\"files\" tabindex=\"0\">");
        let most = self
            .0
            .iter()
            .flat_map(|(_, lines)| lines.values())
            .map(|it| it.sampled_ns.saturating_add(it.waited_ns));
        let most = most.max().unwrap_or(0);
        for (index, (path, lines)) in self.0.iter().enumerate() {
            let text = definitions.and_then(|definitions| weft_analysis::source::text(path, definitions));
            page.markup(&excerpts(index, path, lines, text.as_deref(), most));
            if text.is_none() && definitions.is_some() {
                page.note(
                    "The file above is not here as it was when it was recorded, so its text is left out.",
                );
            }
        }
        page.markup("</div></div>").note(&format!(
            "These are up to 500 of the hottest lines and {MAX_WAITING_LINES} of those that wait longest, whatever the timeline \
             selects. Times are summed over threads. Computing is estimated from stack samples, and includes the system's \
             libraries that a line calls. Waiting is measured."
        ));
        if !report.loops.is_empty() {
            page.section("Loops").top_rows(computation::loops(report), "loops");
        }
    }
}

/// The `lines` of the file `index`, with their context if there is `text`. A bar of `most` is full.
fn excerpts(index: usize, path: &str, lines: &BTreeMap<u32, Times>, text: Option<&str>, most: u64) -> String {
    let text = Vec::from_iter(text.unwrap_or_default().lines());
    let around = |line: &u32| {
        line.saturating_sub(CONTEXT).max(1)..=line.saturating_add(CONTEXT).min(text.len() as u32)
    };
    let shown = BTreeSet::from_iter(lines.keys().flat_map(around).chain(lines.keys().copied()));
    let mut html = format!(
        "<table class=\"listing\"><thead><tr><th class=\"figure\">Computing</th><th class=\"figure\">Waiting</th>\
         <th></th><th class=\"figure\">Line</th><th>{}</th></tr></thead><tbody>\n",
        escape(path)
    );
    for &line in &shown {
        let Times { sampled_ns, waited_ns } = lines.get(&line).copied().unwrap_or_default();
        let follows_gap =
            !text.is_empty() && shown.range(..line).next_back().is_some_and(|last| last + 1 < line);
        put!(html, "<tr id=\"line-{index}-{line}\"{}>", if follows_gap { " class=\"gap\"" } else { "" });
        let mut bar = String::new();
        for (category, ns) in [sampled_ns, waited_ns].into_iter().enumerate() {
            put!(html, "<td>{}</td>", if ns > 0 { units::duration(ns) } else { String::new() });
            if ns > 0 {
                put!(
                    bar,
                    "<i class=\"category-{category}\" style=\"flex-basis:{:.1}%\"></i>",
                    100.0 * share(ns, most)
                );
            }
        }
        let code = text
            .get((line as usize).wrapping_sub(1))
            .map_or(String::new(), |code| shorten(code, MAX_LETTERS));
        put!(
            html,
            "<td><span class=\"stack\">{bar}</span></td><td>{line}</td><td>{}</td></tr>\n",
            escape(&code)
        );
    }
    html + "</tbody></table>\n"
}
