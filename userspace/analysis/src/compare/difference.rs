//! What changed from one set of runs to another, beyond their noise.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use weft_proto::Nanos;
use weft_tune::statistics::{mean, median, variance};

use super::Run;

/// The standard errors by which a change must stand out.
const DEVIATIONS: f64 = 3.0;
/// With a standard error of this many times the least change that counts, equal medians are luck.
const UNSTEADY: f64 = 2.0;
/// Where the run time changed, a part that explains this share of that is listed, however small it is.
const EXPLAINS: f64 = 0.25;
/// A count that changes by this factor is listed even if its time did not.
const COUNT_FACTOR: f64 = 1.5;

/// What became of the run time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// It moved by no more than the noise.
    Unchanged,
    /// It grew.
    Slower,
    /// It shrank.
    Faster,
    /// The runs do not tell: their repeats scatter too much, or the load from other programs can explain the change.
    Disturbed,
}

/// One function, call, region, kernel or finding that changed. Times are summed over threads and ranks.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Change {
    pub name: String,
    pub before_ns: Nanos,
    pub after_ns: Nanos,
    pub before_count: Option<u64>,
    pub after_count: Option<u64>,
    /// For a function, the callers through which most of the change came, nearest first.
    pub callers: Vec<String>,
    /// False for the likeliest cause of a changed run time, where there are too few samples to be sure.
    pub certain: bool,
}

/// Before against after. Each list has the largest change first, and times are medians over repeats.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Difference {
    pub verdict: Verdict,
    pub before_ns: Nanos,
    pub after_ns: Nanos,
    /// 0.1 for a run that takes 10% longer.
    pub change: f64,
    /// The change in run time that counts as none.
    pub noise_ns: Nanos,
    /// How much longer some thread waited for CPUs that other programs held.
    pub disturbance_ns: i64,
    pub functions: Vec<Change>,
    pub calls: Vec<Change>,
    pub regions: Vec<Change>,
    pub kernels: Vec<Change>,
    pub findings: Vec<Change>,
}

#[derive(Clone, Copy, Default)]
struct Amount {
    nanos: f64,
    /// Of the measurement itself.
    variance: f64,
    count: Option<u64>,
}

#[derive(Default)]
struct Amounts(BTreeMap<String, Amount>);

impl Amounts {
    fn add(&mut self, name: &str, nanos: f64, count: Option<u64>) -> &mut Amount {
        let amount = self.0.entry(name.into()).or_default();
        amount.nanos += nanos;
        amount.count = count.map(|count| count.saturating_add(amount.count.unwrap_or(0)));
        amount
    }
}

fn functions(run: &Run, amounts: &mut Amounts) {
    for (name, sampled) in &run.profile.functions {
        amounts.add(run.matched(name), sampled.nanos, None).variance += sampled.variance;
    }
}

fn calls(run: &Run, amounts: &mut Amounts) {
    for call in run.report.calls.iter().filter(|call| call.api != "syscall") {
        let is_steady = !call.extrapolated && !call.lower_bound && !run.polls.contains(&call.name);
        amounts.add(&call.name, call.total_ns as f64, is_steady.then_some(call.count));
    }
    for (name, &nanos) in &run.profile.syscalls {
        amounts.add(name, nanos as f64, None);
    }
}

fn regions(run: &Run, amounts: &mut Amounts) {
    for region in &run.regions {
        amounts.add(&region.label, region.nanos, Some(region.instances));
    }
}

fn kernels(run: &Run, amounts: &mut Amounts) {
    for command in &run.report.device_commands {
        let name = if command.timing == "bound" {
            format!("{} (at most)", command.name)
        } else {
            command.name.clone()
        };
        amounts.add(&name, command.device_ns.unwrap_or(0) as f64, Some(command.count));
    }
}

fn findings(run: &Run, amounts: &mut Amounts) {
    for finding in &run.report.findings {
        let call = finding.call.as_ref().map(|call| format!(" in {call}")).unwrap_or_default();
        // Lines move between builds, and so do the addresses that stand for unnamed functions.
        let function = finding
            .site
            .as_ref()
            .map(|site| run.matched(&site.function))
            .filter(|name| !name.contains("+0x"));
        let site = function.map(|function| format!(" at {function}")).unwrap_or_default();
        amounts.add(&format!("{}{call}{site}", finding.kind), finding.cost_ns as f64, None);
    }
}

/// The standard error of the difference between two sides' means, as far as their repeats show it.
fn scatter(sides: [&[f64]; 2]) -> f64 {
    let freedom = sides.map(|side| side.len().max(1) as f64 - 1.0);
    let pooled = (variance(sides[0]) * freedom[0] + variance(sides[1]) * freedom[1])
        / (freedom[0] + freedom[1]).max(1.0);
    (pooled * (1.0 / (freedom[0] + 1.0) + 1.0 / (freedom[1] + 1.0))).sqrt()
}

struct Judge<'a> {
    sides: [&'a [&'a Run]; 2],
    noise: f64,
    time: f64,
    disturbance: f64,
    /// By how much the run time changed, if it did.
    moved: Option<f64>,
}

impl Judge<'_> {
    /// The changes among what `gather` finds, whose sums are over `parties` threads or ranks.
    fn changes(&self, gather: fn(&Run, &mut Amounts), parties: u32) -> Vec<Change> {
        let amounts = |run: &&Run| {
            let mut amounts = Amounts::default();
            gather(run, &mut amounts);
            amounts.0
        };
        let sides: [Vec<_>; 2] = self.sides.map(|runs| runs.iter().map(amounts).collect());
        // With no change to explain, time that only moved from one part to another must be plainer.
        let least = match self.moved {
            Some(moved) => (EXPLAINS * moved.abs()).min(self.noise * self.time * f64::from(parties)),
            None => 2.0 * (self.noise * self.time + self.disturbance.abs()) * f64::from(parties),
        };
        let (mut changes, mut likeliest) = (Vec::new(), None::<(f64, Change)>);
        for name in sides.iter().flatten().flat_map(BTreeMap::keys).collect::<BTreeSet<_>>() {
            let column = |field: fn(&Amount) -> f64| -> [Vec<f64>; 2] {
                sides.each_ref().map(|runs| runs.iter().map(|run| run.get(name).map_or(0.0, field)).collect())
            };
            let (times, counts) = (column(|of| of.nanos), column(|of| of.count.unwrap_or(0) as f64));
            let ([before, after], counts) =
                (times.each_ref().map(|of| median(of)), counts.map(|of| median(&of)));
            let sampling: f64 =
                column(|of| of.variance).iter().map(|of| mean(of) / of.len().max(1) as f64).sum();
            let error = sampling.sqrt().max(scatter([&times[0], &times[1]]));
            let is_counted =
                sides.iter().flatten().filter_map(|run| run.get(name)).all(|of| of.count.is_some());
            let (fewer, more) = (counts[0].min(counts[1]), counts[0].max(counts[1]));
            let is_recounted = is_counted && more > COUNT_FACTOR * fewer && more - fewer >= 10.0;
            let size = (after - before).abs();
            let is_large = size > least.max(self.noise * before);
            let change = Change {
                name: name.clone(),
                before_ns: before as Nanos,
                after_ns: after as Nanos,
                before_count: is_counted.then_some(counts[0] as u64),
                after_count: is_counted.then_some(counts[1] as u64),
                callers: Vec::new(),
                certain: is_recounted || (is_large && size > DEVIATIONS * error),
            };
            let explains = is_large && self.moved.is_some_and(|moved| moved * (after - before) > 0.0);
            if explains && sampling > 0.0 && likeliest.as_ref().is_none_or(|(largest, _)| size > *largest) {
                likeliest = Some((size, change.clone()));
            }
            changes.extend(change.certain.then_some(change));
        }
        changes.extend(likeliest.map(|(_, change)| change).filter(|change| !change.certain));
        changes.sort_by_key(|change| std::cmp::Reverse(change.after_ns.abs_diff(change.before_ns)));
        changes
    }

    /// The longest chain of callers that carries most of a function's change.
    fn callers(&self, change: &Change) -> Vec<String> {
        let sign = if change.after_ns > change.before_ns { 1.0 } else { -1.0 };
        let mut growth: BTreeMap<Vec<&str>, f64> = BTreeMap::new();
        for (runs, sign) in self.sides.iter().zip([-sign, sign]) {
            for run in *runs {
                let own = run.profile.functions.iter().filter(|(name, _)| run.matched(name) == change.name);
                for (path, nanos) in own.flat_map(|(_, sampled)| &sampled.paths) {
                    for depth in 0..=path.len() {
                        let chain = path[..depth].iter().map(|name| run.matched(name)).collect();
                        *growth.entry(chain).or_default() += sign * nanos / runs.len() as f64;
                    }
                }
            }
        }
        let whole = growth.get(&Vec::new()).copied().unwrap_or(0.0);
        let most = growth.into_iter().filter(|(_, part)| *part > 0.6 * whole);
        let chain = most.max_by(|a, b| a.0.len().cmp(&b.0.len()).then(a.1.total_cmp(&b.1)));
        chain.into_iter().flat_map(|(chain, _)| chain).map(String::from).collect()
    }
}

impl Difference {
    pub(super) fn between(before: &[&Run], after: &[&Run], noise: f64) -> Self {
        let sides = [before, after];
        let column = |field: fn(&Run) -> Nanos| -> [Vec<f64>; 2] {
            sides.map(|runs| runs.iter().map(|run| field(run) as f64).collect())
        };
        let (times, disturbed) = (column(|run| run.time_ns), column(|run| run.profile.disturbed_ns));
        let (time, moved) = (median(&times[0]), median(&times[1]) - median(&times[0]));
        let disturbance = median(&disturbed[1]) - median(&disturbed[0]);
        let error = scatter([&times[0], &times[1]]);
        let noise_ns = (noise * time).max(DEVIATIONS * error);
        let verdict = match moved.abs() {
            size if size <= noise * time && error <= UNSTEADY * noise * time => Verdict::Unchanged,
            size if size <= noise_ns => Verdict::Disturbed,
            size if size - disturbance * moved.signum() <= noise_ns => Verdict::Disturbed,
            _ if moved > 0.0 => Verdict::Slower,
            _ => Verdict::Faster,
        };
        let is_real = matches!(verdict, Verdict::Slower | Verdict::Faster);
        let judge = Judge { sides, noise, time, disturbance, moved: is_real.then_some(moved) };

        let all = || before.iter().chain(after);
        let most = |field: fn(&Run) -> u32| all().map(|run| field(run)).max().unwrap_or(1);
        let (ranks, workers) = (most(|run| run.ranks), most(|run| run.workers));
        let are_sampled = all().all(|run| !run.profile.functions.is_empty());
        let mut functions = if are_sampled { judge.changes(functions, workers) } else { Vec::new() };
        functions.iter_mut().for_each(|change| change.callers = judge.callers(change));
        Self {
            verdict,
            before_ns: time as Nanos,
            after_ns: (time + moved) as Nanos,
            change: moved / time.max(1.0),
            noise_ns: noise_ns as Nanos,
            disturbance_ns: disturbance as i64,
            functions,
            calls: judge.changes(calls, workers),
            regions: judge.changes(regions, ranks),
            kernels: judge.changes(kernels, ranks),
            findings: judge.changes(findings, workers),
        }
    }

    /// Whether the runs show that "after" takes at most `limit` of its time longer.
    pub fn is_within(&self, limit: f64) -> bool {
        let doubt_ns = match self.verdict {
            Verdict::Disturbed => self.noise_ns as f64 / DEVIATIONS + (-self.disturbance_ns).max(0) as f64,
            _ => 0.0,
        };
        self.change + doubt_ns / self.before_ns.max(1) as f64 <= limit
    }

    /// Whether the run is slower by more than `limit` of its time, leaving out what other programs took.
    pub fn is_slower_than(&self, limit: f64) -> bool {
        let own = self.change - self.disturbance_ns.max(0) as f64 / self.before_ns.max(1) as f64;
        self.verdict == Verdict::Slower && own > limit
    }
}
