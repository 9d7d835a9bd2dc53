//! Measures performance properties, and lets the rules decide which are findings.

mod device;
mod expression;
mod files;
mod memory;
mod patterns;
mod rules;
mod sleeps;
mod system;
mod waits;

use std::collections::{BTreeMap, BTreeSet};

use weft_model::{SleepKind, WaitKind};
use weft_proto::*;

use self::expression::Facts;
pub use self::rules::{Rules, RulesError};
pub(crate) use self::waits::wait_name;
use crate::diagnosis::actions::Proposal;
use crate::diagnosis::activity::{Activity, ratio};
use crate::diagnosis::evidence::Evidence;
use crate::diagnosis::naming::{Cost, Namer, Sense};
use crate::diagnosis::quality::{ranks_of, who_all};
use crate::diagnosis::tallies::add;
use crate::summary::{Finding, Report, Site};
use crate::units;

/// The properties that are no wait state.
const PROPERTIES: [&str; 33] = [
    "lock_contention",
    "gil_wait",
    "condition_wait",
    "pipe_wait",
    "socket_wait",
    "cpu_starved",
    "small_io",
    "metadata_storm",
    "oversubscription",
    "shared_core",
    "noisy_neighbour",
    "migrations",
    "io_stall",
    "interrupts",
    "page_faults",
    "remote_memory",
    "duplicate_runtimes",
    "device_idle",
    "launch_bound",
    "device_sync",
    "pageable_copies",
    "collective_wait",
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

/// The properties that are wait states.
fn wait_states() -> impl Iterator<Item = &'static str> {
    WaitKind::ALL.iter().map(|kind| kind.name()).chain(waits::BY_CALL)
}

/// Something that was measured, whether or not it matters.
#[derive(Default)]
pub(crate) struct Property {
    pub kind: &'static str,
    pub name: String,
    /// What it waits for or works on, such as `the lock table_lock`.
    pub object: String,
    call: Option<String>,
    /// The path of the file that has much of its time.
    file: Option<String>,
    /// Its calls wait for their data to be stored.
    pub is_synchronous: bool,
    /// The kind of its sleeps, and their lock's name.
    pub sleep: Option<(SleepKind, NameId)>,
    /// Its cost is scaled up from the spans that were recorded, and its count is that of those.
    is_estimate: bool,
    /// Where in the user's code, innermost first.
    pub path: Vec<Site>,
    count: u64,
    /// What it cost each thread.
    victims: BTreeMap<ThreadId, Nanos>,
    pub causes: Vec<Cost>,
    sense: Sense,
    /// What removing the causes takes from whom.
    pub cuts: Vec<Cost>,
}

/// What is kept of a finding's property, for its replay and for the action that gathers it.
pub(crate) struct Symptom {
    pub job: u32,
    pub property: &'static str,
    pub is_wait: bool,
    pub cost_ns: f64,
    pub causes: Vec<Cost>,
    pub cuts: Vec<Cost>,
    /// The user has written its advice, so no action's replaces that.
    pub has_own_advice: bool,
}

/// A finding whose causes have no names yet.
pub(crate) struct Found {
    pub finding: Finding,
    symptom: Symptom,
    sense: Sense,
    /// The action of its rule.
    proposal: Option<Proposal>,
}

impl Found {
    pub fn explained(self, namer: &mut Namer) -> (Finding, Symptom, Option<Proposal>) {
        let mut causes = namer.causes(&self.symptom.causes, self.sense);
        // Rounding must not lift the causes above what they explain.
        let mut left = self.finding.cost_ns;
        for cause in &mut causes {
            cause.cost_ns = cause.cost_ns.min(left);
            left -= cause.cost_ns;
        }
        (Finding { causes, ..self.finding }, self.symptom, self.proposal)
    }
}

impl Property {
    fn new(kind: &'static str) -> Self {
        Self { kind, ..Default::default() }
    }

    /// Without its folders.
    pub fn file_name(&self) -> Option<&str> {
        self.file
            .as_deref()
            .map(|path| path.rsplit_once('/').map_or(path, |(_, name)| name))
            .filter(|it| !it.is_empty())
    }

    pub fn victims(&self) -> impl Iterator<Item = ThreadId> {
        self.victims.keys().copied()
    }

    pub fn cost(&self) -> Nanos {
        self.victims.values().fold(0, |sum, ns| sum.saturating_add(*ns))
    }

    pub fn most_for_a_thread(&self) -> Nanos {
        self.victims.values().copied().max().unwrap_or(0)
    }

    pub fn ranks(&self, definitions: &Definitions) -> Vec<u32> {
        ranks_of(self.victims.keys().map(|&id| definitions.process_of(id)), definitions)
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

impl Evidence<'_> {
    /// The job's properties. Its waits also go into `report`.
    pub(crate) fn measure(&self, report: &mut Report, rules: &Rules, namer: &mut Namer) -> Vec<Property> {
        let mut properties = self.waits(&mut report.waits);
        properties.extend(self.sleeps(&mut report.waits));
        report.waits.sort_by_key(|row| std::cmp::Reverse(row.total_ns));
        properties.extend(self.system());
        properties.extend(self.files(namer));
        properties.push(self.page_faults(namer));
        properties.extend(self.remote_memory());
        properties.extend(self.device());
        properties.extend(self.patterns(report));
        properties.extend(self.plain(rules, namer));
        properties
    }

    /// The findings that `rules` make of `properties`.
    pub(crate) fn judge(&self, properties: &[Property], report: &Report, rules: &Rules) -> Vec<Found> {
        let parallel = report.jobs.get(self.index).and_then(|job| job.efficiency.parallel);
        let mut found = Vec::from_iter(properties.iter().flat_map(|it| self.apply(rules, it, parallel)));
        let explains = |symptom: &&Symptom| {
            ["small_messages", "noisy_neighbour", "oversubscription", "shared_core"]
                .contains(&symptom.property)
                || symptom.is_wait && symptom.property != WaitKind::DeviceWait.name()
        };
        let explained_ns = found.iter().map(|it| &it.symptom).filter(explains).map(|it| it.cost_ns).sum();
        let rest = parallel.and_then(|parallel| self.low_efficiency(parallel, explained_ns));
        found.extend(rest.iter().flat_map(|property| self.apply(rules, property, parallel)));
        found
    }

    /// `parallel` is the job's efficiency.
    fn apply(&self, rules: &Rules, property: &Property, parallel: Option<f64>) -> Vec<Found> {
        let (cost_ns, seconds) = (property.cost(), |ns: Nanos| ns as f64 / 1e9);
        if property.victims.is_empty() {
            return Vec::new();
        }
        // Threads that it hardly touches would hide how hard it hits the others.
        let count = |id: &ThreadId| self.sums.usage.threads.get(id.index()).map_or(1, |it| it.count().max(1));
        let most = property.victims.iter().map(|(id, ns)| ns / count(id)).max().unwrap_or(0);
        let hit: Vec<_> = property.victims.iter().filter(|(id, ns)| *ns / count(id) >= most / 10).collect();
        // Threads that only sleep are not among the job's workers.
        let at_once = self.threads()
            + hit.iter().filter(|(id, _)| !self.is_working(**id)).count() as u64
                * u64::from(property.sleep.is_some());
        let hit_threads = hit.iter().map(|(id, _)| count(id)).sum::<u64>().min(at_once);
        let share =
            (hit.iter().map(|(_, ns)| ratio(**ns, self.run_ns())).sum::<f64>() / hit_threads as f64).min(1.0);
        let processes: BTreeSet<_> = hit.iter().map(|(id, _)| self.definitions.process_of(**id)).collect();
        let (site, count) = (property.path.first().cloned().unwrap_or_default(), property.count as f64);
        let facts = Facts {
            numbers: [
                seconds(cost_ns),
                seconds(self.run_ns()),
                self.threads() as f64,
                (ratio(cost_ns, self.run_ns()) / self.threads() as f64).min(1.0),
                share,
                count,
                count / seconds(self.run_ns()) / hit_threads as f64,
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
                    "share" if property.is_estimate => format!("an estimated {}", units::percent(share)),
                    "share" => units::percent(share),
                    "cost" => units::duration(cost_ns),
                    "count" if property.is_estimate => format!("over {}", units::count(property.count)),
                    "object" => property.object.clone(),
                    "count" => units::count(property.count),
                    "name" => property.name.clone(),
                    "site" => site.short(),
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
        let found = matching.map(|rule| {
            let finding = Finding {
                kind: rule.kind.clone(),
                title: fill(&rule.title),
                cost_ns,
                gain_ns: None,
                severity: unit(rule.severity.value(&facts)),
                confidence: unit(rule.confidence.value(&facts)),
                // A sampled function's count is of its samples, and not of how often anything happened.
                count: if property.kind == "function" { 0 } else { property.count },
                ranks: ranks_of(processes.iter().copied(), self.definitions),
                job: self.index as u32,
                call: property.call.clone(),
                file: property.file.clone(),
                site: property.path.first().cloned(),
                path: property.path.clone(),
                advice: fill(&rule.advice),
                causes: Vec::new(),
            };
            let symptom = Symptom {
                job: finding.job,
                property: property.kind,
                is_wait: wait_states().any(|kind| kind == property.kind),
                cost_ns: cost_ns as f64,
                causes: property.causes.clone(),
                cuts: property.cuts.clone(),
                has_own_advice: rule.has_own_advice,
            };
            let proposal = rule.action.as_ref().map(|kind| {
                Proposal::of_rule(
                    kind,
                    &finding,
                    property.cuts.clone(),
                    unit(rule.gain.value(&facts)),
                    hit_threads,
                )
            });
            Found { finding, symptom, sense: property.sense, proposal }
        });
        found.collect()
    }
}
