//! Measures performance properties, and lets the rules decide which are findings.

mod device;
mod expression;
mod patterns;
mod rules;
mod system;
mod waits;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use weft_model::WaitKind;
use weft_proto::*;

use crate::diagnosis::activity::{Activity, ratio};
use crate::diagnosis::delays::Delays;
use crate::diagnosis::naming::{Cost, Namer, Sense};
use crate::diagnosis::quality::{ranks_of, who_all};
use crate::diagnosis::sums::Sums;
use crate::diagnosis::tallies::add;
use crate::diagnosis::usage::Worker;
use crate::summary::{Finding, Report, Site};
use crate::units;
use expression::Facts;
pub use rules::{Rules, RulesError};

/// The properties that are no wait state.
const PROPERTIES: [&str; 20] = [
    "oversubscription",
    "shared_core",
    "noisy_neighbour",
    "migrations",
    "io_stall",
    "interrupts",
    "page_faults",
    "duplicate_runtimes",
    "device_idle",
    "tiny_transfers",
    "blocking_transfers",
    "no_overlap",
    "repeated_builds",
    "small_messages",
    "master_bottleneck",
    "pipeline_fill",
    "low_efficiency",
    "call",
    "function",
    "region",
];

/// Each finding costs a replay, and nobody acts on more than these at once.
const MAX_FINDINGS: usize = 20;

/// Something that was measured, whether or not it matters.
#[derive(Default)]
struct Property {
    kind: &'static str,
    name: String,
    call: Option<String>,
    site: Option<Site>,
    count: u64,
    /// What it cost each thread.
    victims: BTreeMap<ThreadId, Nanos>,
    causes: Vec<Cost>,
    /// The causes are delays relative to other threads.
    relative: bool,
    /// What removing the causes takes from whom.
    cuts: Vec<Cost>,
}

impl Property {
    fn new(kind: &'static str) -> Self {
        Self { kind, ..Default::default() }
    }

    fn cost(&self) -> Nanos {
        self.victims.values().fold(0, |sum, ns| sum.saturating_add(*ns))
    }

    fn charge(&mut self, thread: ThreadId, ns: Nanos) {
        add(self.victims.entry(thread).or_default(), ns);
    }

    /// Charges a thread for time in `activity`, which is its own cause.
    fn blame(&mut self, thread: ThreadId, activity: Activity, ns: Nanos) {
        if ns > 0 {
            self.charge(thread, ns);
            self.causes.push((thread, activity, ns as f64));
            self.cuts.push((thread, activity, ns as f64));
        }
    }
}

/// What properties are measured from.
pub(crate) struct Evidence<'a> {
    sums: &'a Sums,
    delays: &'a Delays,
    workers: &'a [Worker],
    definitions: &'a Definitions,
    run_ns: Nanos,
    threads: u64,
}

impl<'a> Evidence<'a> {
    pub fn new(
        sums: &'a Sums,
        delays: &'a Delays,
        workers: &'a [Worker],
        report: &Report,
        definitions: &'a Definitions,
    ) -> Self {
        let threads = workers.iter().map(|worker| u64::from(worker.split.threads)).sum::<u64>().max(1);
        Self { sums, delays, workers, definitions, run_ns: report.analysed_ns, threads }
    }

    fn worker(&self, process: ProcessId) -> Option<&Worker> {
        self.workers
            .binary_search_by_key(&process, |worker| worker.process)
            .ok()
            .map(|index| &self.workers[index])
    }

    fn working_threads(&self) -> impl Iterator<Item = (ThreadId, &crate::diagnosis::usage::ThreadUsage)> {
        self.workers
            .iter()
            .flat_map(|worker| &worker.threads)
            .map(|&id| (id, &self.sums.usage.threads[id.index()]))
    }

    /// Fills in the report's waits and findings, and returns each finding's cuts.
    pub fn judge(&self, report: &mut Report, rules: &Rules, namer: &mut Namer) -> Vec<Vec<Cost>> {
        let mut properties = self.waits(&mut report.waits);
        properties.extend(self.system(namer));
        properties.extend(self.device());
        properties.extend(self.patterns(report));
        properties.extend(self.plain(rules, namer));
        let mut found: Vec<_> =
            properties.iter().flat_map(|property| self.apply(rules, property, report)).collect();
        let explains = |kind: &str| {
            ["small_messages", "noisy_neighbour", "oversubscription", "shared_core"].contains(&kind)
                || WaitKind::ALL.iter().any(|wait| wait.name() == kind && *wait != WaitKind::DeviceWait)
        };
        let explained =
            found.iter().filter(|(_, property)| explains(property.kind)).map(|(finding, _)| finding.cost_ns);
        let rest = self.low_efficiency(report, explained.fold(0, Nanos::saturating_add));
        found.extend(rest.iter().flat_map(|property| self.apply(rules, property, report)));
        found.sort_by_key(|(finding, _)| Reverse(finding.cost_ns));
        // A finding with no cost of its own is a warning, which must not be crowded out.
        let kept = found
            .into_iter()
            .enumerate()
            .filter(|(index, (finding, _))| *index < MAX_FINDINGS || finding.cost_ns == 0);
        let named = kept.map(|(_, (finding, property))| {
            let mut causes =
                namer.causes(&property.causes, if property.relative { Sense::Excess } else { Sense::Time });
            // Rounding must not lift the causes above what they explain.
            let mut left = finding.cost_ns;
            for cause in &mut causes {
                cause.cost_ns = cause.cost_ns.min(left);
                left -= cause.cost_ns;
            }
            (Finding { causes, ..finding }, property.cuts.clone())
        });
        let cuts;
        (report.findings, cuts) = named.unzip();
        cuts
    }

    fn apply<'p>(
        &self,
        rules: &Rules,
        property: &'p Property,
        report: &Report,
    ) -> Vec<(Finding, &'p Property)> {
        let (cost_ns, seconds) = (property.cost(), |ns: Nanos| ns as f64 / 1e9);
        if property.victims.is_empty() {
            return Vec::new();
        }
        // Threads that it hardly touches would hide how hard it hits the others.
        let count = |id: &ThreadId| self.sums.usage.threads.get(id.index()).map_or(1, |it| it.count().max(1));
        let most = property.victims.iter().map(|(id, ns)| ns / count(id)).max().unwrap_or(0);
        let hit: Vec<_> = property.victims.iter().filter(|(id, ns)| *ns / count(id) >= most / 10).collect();
        let hit_threads = hit.iter().map(|(id, _)| count(id)).sum::<u64>().min(self.threads);
        let share =
            (hit.iter().map(|(_, ns)| ratio(**ns, self.run_ns)).sum::<f64>() / hit_threads as f64).min(1.0);
        let processes: BTreeSet<_> = hit.iter().map(|(id, _)| self.definitions.process_of(**id)).collect();
        let (site, count, parallel) =
            (property.site.clone().unwrap_or_default(), property.count as f64, report.efficiency.parallel);
        let facts = Facts {
            numbers: [
                seconds(cost_ns),
                seconds(self.run_ns),
                self.threads as f64,
                (ratio(cost_ns, self.run_ns) / self.threads as f64).min(1.0),
                share,
                count,
                count / seconds(self.run_ns) / hit_threads as f64,
                seconds(cost_ns) / count,
                parallel.unwrap_or(f64::NAN),
            ],
            texts: [
                property.name.clone(),
                site.function.clone(),
                site.file.as_deref().and_then(|path| path.rsplit('/').next()).unwrap_or("").into(),
            ],
        };
        let fill = |template: &str| {
            let mut pieces = template.split('{');
            let first = pieces.next().unwrap_or_default().to_owned();
            pieces.fold(first, |text, piece| {
                let (name, rest) = piece.split_once('}').unwrap_or_default();
                let value = match name {
                    "who" => who_all(&processes, self.definitions),
                    "s" => if processes.len() == 1 { "s" } else { "" }.into(),
                    "share" => units::percent(share),
                    "cost" => units::duration(cost_ns),
                    "count" => units::count(property.count),
                    "name" => property.name.clone(),
                    "site" => site.to_string(),
                    "efficiency" => parallel.map_or("unknown".into(), units::percent),
                    _ => return text + "{" + piece,
                };
                text + &value + rest
            })
        };
        let unit = |value: f64| if value.is_nan() { 0.0 } else { value.clamp(0.0, 1.0) };
        let matching = rules
            .0
            .iter()
            .filter(|rule| rule.enabled && rule.property == property.kind && rule.condition.holds(&facts));
        let findings = matching.map(|rule| Finding {
            kind: rule.kind.clone(),
            title: fill(&rule.title),
            cost_ns,
            gain_ns: None,
            severity: unit(rule.severity.value(&facts)),
            confidence: unit(rule.confidence.value(&facts)),
            count: property.count,
            ranks: ranks_of(processes.iter().copied(), self.definitions),
            call: property.call.clone(),
            site: property.site.clone(),
            advice: fill(&rule.advice),
            causes: Vec::new(),
        });
        findings.map(|finding| (finding, property)).collect()
    }
}
