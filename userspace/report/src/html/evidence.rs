//! Links from an action or a finding to the places in the other views that show it.

use weft_analysis::states::{Overview, OverviewRow, WAITING_FOR_A_CPU};
use weft_analysis::summary::{Action, Finding, Report, Site};

use super::source::Listing;
use super::{escape, put};

pub(super) struct Evidence<'a> {
    report: &'a Report,
    overview: Option<&'a Overview>,
    listing: &'a Listing<'a>,
    /// Of each node of the overview, with its callees.
    totals: Vec<u64>,
    /// The page has a table of files.
    lists_files: bool,
}

fn link(target: &str, text: &str) -> String {
    format!("<a href=\"#{target}\">{}</a>", escape(text))
}

impl<'a> Evidence<'a> {
    pub fn new(report: &'a Report, overview: Option<&'a Overview>, listing: &'a Listing) -> Self {
        let mut totals = Vec::new();
        if let Some(Overview { nodes, parts, rows, .. }) = overview {
            totals = vec![0u64; nodes.len()];
            for &(part, ns) in rows.iter().flat_map(|row| &row.totals) {
                totals[parts[part].0] = totals[parts[part].0].saturating_add(ns);
            }
            for (index, node) in nodes.iter().enumerate().rev() {
                node.parent
                    .into_iter()
                    .for_each(|parent| totals[parent] = totals[parent].saturating_add(totals[index]));
            }
        }
        Self { report, overview, listing, totals, lists_files: !crate::system::files(report).rows.is_empty() }
    }

    /// The heaviest node of `function`, among those whose callers agree best with `path`.
    fn node(&self, function: &str, path: &[Site]) -> Option<usize> {
        let nodes = &self.overview?.nodes;
        let agreement = |node: usize| {
            let callers = || std::iter::successors(nodes[node].parent, |&node| nodes[node].parent);
            path.iter().filter(|site| callers().any(|caller| nodes[caller].function == site.function)).count()
        };
        let named =
            (0..nodes.len()).filter(|&node| nodes[node].function == function && self.totals[node] > 0);
        named.max_by_key(|&node| (agreement(node), self.totals[node]))
    }

    /// Selects the rows of `ranks` of a job, or with no ranks, all of that job's.
    fn timeline(&self, job: u32, ranks: &[u32]) -> Option<String> {
        let (rows, job) = (&self.overview?.rows, self.report.jobs.get(job as usize)?);
        let has_rank = |row: &OverviewRow| {
            ranks.iter().any(|rank| {
                row.rank.is_some_and(|first| (first..first.saturating_add(row.processes)).contains(rank))
            })
        };
        let is_named = |row: &OverviewRow| job.pids.contains(&row.pid) && (ranks.is_empty() || has_rank(row));
        let chosen = Vec::from_iter((0..rows.len()).filter(|&row| is_named(&rows[row])));
        let runs =
            chosen.chunk_by(|a, b| a + 1 == *b).map(|run| format!("{}-{}", run[0], run[run.len() - 1]));
        (!chosen.is_empty())
            .then(|| link(&format!("timeline?rows={}", Vec::from_iter(runs).join(",")), "timeline"))
    }

    /// `site` as it is displayed, which leads to its line where that is listed.
    pub fn place(&self, site: &Site) -> String {
        let file = site.file.as_deref().unwrap_or_default();
        let code = format!("<code title=\"{}\">{}</code>", escape(file), escape(&site.short()));
        match self.listing.id(file, site.line.unwrap_or(0)) {
            Some(id) => format!("<a href=\"#{id}\">{code}</a>"),
            None => code,
        }
    }

    fn links(
        &self,
        timeline: Option<String>,
        node: Option<usize>,
        site: Option<&Site>,
        findings: &[&Finding],
    ) -> String {
        let line = site.and_then(|site| self.listing.id(site.file.as_deref()?, site.line?));
        let is_of_devices =
            |it: &&Finding| it.kind.starts_with("device") || it.causes.iter().any(|it| it.kind == "device");
        let has_devices = !self.report.device_commands.is_empty() && findings.iter().any(is_of_devices);
        let has_files = self.lists_files && findings.iter().any(|it| it.file.is_some());
        let links = [
            timeline,
            node.map(|node| link(&format!("tree?node={node}"), "call tree")),
            node.map(|node| link(&format!("flame?node={node}"), "flame graph")),
            line.map(|id| link(&id, "source")),
            has_devices.then(|| link("devices", "devices")),
            has_files.then(|| link("system", "files")),
        ];
        links.into_iter().flatten().collect()
    }

    fn node_of(&self, finding: &Finding) -> Option<usize> {
        let at_call = finding.call.as_ref().and_then(|call| self.node(call, &finding.path));
        at_call.or_else(|| self.node(&finding.site.as_ref()?.function, &finding.path))
    }

    pub fn of_finding(&self, finding: &Finding) -> String {
        self.links(
            self.timeline(finding.job, &finding.ranks),
            self.node_of(finding),
            finding.site.as_ref(),
            &[finding],
        )
    }

    pub fn of_action(&self, action: &Action) -> String {
        let numbered = action
            .findings
            .iter()
            .filter_map(|&index| Some((index + 1, self.report.findings.get(index as usize)?)));
        let (numbers, findings): (Vec<_>, Vec<_>) = numbered.unzip();
        let functions = action.function.iter().chain(action.site.iter().map(|site| &site.function));
        let own = functions.filter_map(|function| self.node(function, &action.path));
        let is_of_cpus = ["neighbour", "bind", "threads"].contains(&action.kind.as_str());
        let preempted = self.node(WAITING_FOR_A_CPU, &[]).filter(|_| is_of_cpus);
        let node = preempted
            .into_iter()
            .chain(own)
            .chain(findings.iter().filter_map(|finding| self.node_of(finding)))
            .next();
        let site = action
            .site
            .as_ref()
            .or(findings.iter().find_map(|finding| finding.site.as_ref()).filter(|_| !is_of_cpus));
        let mut html = self.links(self.timeline(action.job, &action.ranks), node, site, &findings);
        for (number, finding) in numbers.into_iter().zip(findings) {
            put!(
                html,
                "{}",
                link(&format!("finding-{number}"), &format!("finding {number}: {}", finding.kind))
            );
        }
        html
    }
}
