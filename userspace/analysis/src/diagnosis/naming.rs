//! Puts names to causes: down to the function, process, system call or device command.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use weft_model::Scope;
use weft_proto::*;

use super::activity::{Activity, ratio};
use super::delays::Delays;
use super::paths::Paths;
use super::quality::{some_of, who, who_all};
use super::sums::Sums;
use crate::names::{kernel_name, plain_name};
use crate::summary::{Cause, Site};

/// Past this many, causes that differ only in their rank share a row.
const SEPARATE_CAUSES: usize = 6;
const MAX_CAUSES: usize = 12;
/// Only this many of the functions in one stretch of a thread's code are named. Thousands of ranks multiply that.
const MAX_PARTS: usize = 64;
/// How much more of a caller's time must be excess, for it to be named instead of its callee.
const CALLER_MARGIN: f64 = 0.2;

/// Time that one activity of one thread has cost.
pub(crate) type Cost = (ThreadId, Activity, f64);

/// Whether costs are delays relative to another thread, plain time, the time in page faults, or the time for which
/// another thread slept.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) enum Sense {
    Excess,
    #[default]
    Time,
    Faults,
    Awaited,
}

#[derive(Clone)]
struct Part {
    kind: &'static str,
    function: Option<String>,
    /// As a [`super::paths::Function`]'s.
    python_id: u64,
    process: Option<String>,
    path: Vec<Site>,
    share: f64,
}

/// How often each path and function was sampled on a late thread, and on those that waited for it.
#[derive(Default)]
struct Contrast {
    paths: FxHashMap<usize, (u64, u64)>,
    functions: FxHashMap<usize, (u64, u64)>,
}

fn excess(counts: Option<&(u64, u64)>) -> f64 {
    counts.map_or(0.0, |&(late, early)| ratio(late.saturating_sub(early), late))
}

pub(crate) struct Namer<'a> {
    sums: &'a Sums,
    delays: &'a Delays,
    pub paths: Paths<'a>,
    contrasts: FxHashMap<ThreadId, Contrast>,
    known: FxHashMap<(ThreadId, Activity, Sense), Vec<Part>>,
}

impl<'a> Namer<'a> {
    pub fn new(sums: &'a Sums, delays: &'a Delays, definitions: &'a Definitions) -> Self {
        let mut paths = Paths::of_profile(&sums.profile, definitions);
        let mut contrasts: FxHashMap<_, Contrast> = FxHashMap::default();
        for (&(thread, stack), &(late, early)) in &delays.contrast {
            let (node, contrast) = (paths.of(stack), contrasts.entry(thread).or_default());
            let mut functions: Vec<_> = paths.ancestry(node).map(|node| paths.nodes[node].function).collect();
            functions.sort_unstable();
            functions.dedup();
            let count = |counts: &mut (u64, u64)| *counts = (counts.0 + late, counts.1 + early);
            count(contrast.paths.entry(node).or_default());
            functions.into_iter().for_each(|function| count(contrast.functions.entry(function).or_default()));
        }
        Self { sums, delays, paths, contrasts, known: FxHashMap::default() }
    }

    /// Splits computation over the functions that were sampled in it.
    fn sampled(&mut self, thread: ThreadId, scope: Scope, sense: Sense) -> Vec<Part> {
        let stacks = self.sums.profile.samples.get(&(thread, scope)).into_iter().flatten();
        let stacks: BTreeMap<_, _> =
            stacks.map(|(&stack, &counts)| (stack, (self.paths.of(stack), counts))).collect();
        let (paths, contrast) = (&self.paths, self.contrasts.get(&thread).filter(|_| sense == Sense::Excess));
        let contrast = contrast
            .filter(|contrast| stacks.values().any(|(node, _)| excess(contrast.paths.get(node)) > 0.0));
        let awaited =
            |stack| self.delays.sleeps.awaited.get(&(thread, stack)).map_or(0.0, |&count| count as f64);
        let is_awaited = sense == Sense::Awaited && stacks.keys().any(|&stack| awaited(stack) > 0.0);
        // By kind and function, and then by line: the weight, and the heaviest stack with its own.
        let mut parts: BTreeMap<_, BTreeMap<u32, (f64, f64, StackId)>> = BTreeMap::new();
        let in_kernel = stacks.values().map(|(_, counts)| counts.1).sum();
        let faults = self.sums.faults_explain(thread, in_kernel, paths.definitions);
        for (&stack, &(node, (count, in_kernel))) in &stacks {
            let faulting = if faults { in_kernel } else { 0 };
            // What makes one thread later than another is in how often, or with what, it calls a kernel.
            let mut function =
                if sense == Sense::Excess { paths.innermost_own(node) } else { paths.innermost_kernel(node) };
            if let Some(contrast) = contrast {
                // A helper that all ranks call says less than the caller that only the late one spends time in.
                let callers = paths.ancestry(node).map(|node| paths.nodes[node].function);
                for caller in callers.filter(|&caller| paths.functions[caller].own) {
                    let [theirs, ours] =
                        [caller, function].map(|function| excess(contrast.functions.get(&function)));
                    function = if theirs > ours + CALLER_MARGIN { caller } else { function };
                }
            }
            let weight = if is_awaited { awaited(stack) / count as f64 } else { 1.0 };
            let weight = contrast.map_or(weight, |contrast| excess(contrast.paths.get(&node)));
            let computing = if sense == Sense::Faults { 0 } else { count - faulting };
            for (kind, count) in
                [("compute", computing), ("page_faults", faulting)].into_iter().filter(|it| it.1 > 0)
            {
                let line = parts
                    .entry((kind, function))
                    .or_default()
                    .entry(paths.line(stack, function))
                    .or_default();
                let weight = weight * count as f64;
                line.0 += weight;
                if weight > line.1 {
                    (line.1, line.2) = (weight, stack);
                }
            }
        }
        let whole: f64 = parts.values().flat_map(BTreeMap::values).map(|line| line.0).sum();
        let parts = parts.into_iter().filter_map(|((kind, function), lines)| {
            let hottest = lines.values().max_by(|a, b| a.0.total_cmp(&b.0)).filter(|line| line.0 > 0.0)?;
            Some((lines.values().map(|line| line.0).sum::<f64>() / whole, kind, function, hottest.2))
        });
        let mut parts = Vec::from_iter(parts);
        parts.sort_by(|a, b| b.0.total_cmp(&a.0));
        let part = |(share, kind, function, stack): (_, _, usize, _)| Part {
            kind,
            function: Some(paths.functions[function].name.clone()),
            python_id: paths.functions[function].python_id,
            process: None,
            path: paths.path(stack, function),
            share,
        };
        parts.into_iter().take(MAX_PARTS).map(part).collect()
    }

    /// Where a thread slept longest in a system call.
    pub fn sleep_path(&mut self, thread: ThreadId, syscall: FunctionId) -> Vec<Site> {
        let sleeps = self.sums.profile.sleeps.get(&(thread, syscall)).into_iter().flatten();
        let Some((&stack, _)) = sleeps.max_by_key(|(stack, ns)| (**ns, **stack)) else { return Vec::new() };
        let node = self.paths.of(stack);
        self.paths.path(stack, self.paths.innermost_own(node))
    }

    /// The commands of a process of which only the limits are known, as in `one of read, stencil`.
    fn unsure_commands(&self, process: ProcessId) -> String {
        let commands = self.sums.devices.commands.keys();
        let names =
            commands.filter(|key| key.process == process && key.timing == Some(Timing::Bound)).map(|key| {
                if key.name.is_some() {
                    &self.paths.definitions.names[key.name].text
                } else {
                    key.kind.name()
                }
            });
        format!("one of {}", some_of(BTreeSet::from_iter(names).into_iter()))
    }

    /// The place of code that has no samples: after the call at `after`, or where the phase `within` mostly begins.
    fn site_of(&self, thread: ThreadId, after: FrameId, within: FunctionId) -> FrameId {
        if !within.is_some() {
            return after;
        }
        let calls = self.sums.tallies.calls.get(self.paths.definitions.process_of(thread).index());
        let own = calls.into_iter().flat_map(|it| it.iter()).filter(|((function, _), _)| *function == within);
        own.max_by_key(|(_, tally)| tally.total_ns).map_or(FrameId::NONE, |((_, site), _)| site)
    }

    fn parts(&mut self, thread: ThreadId, activity: Activity, sense: Sense) -> Vec<Part> {
        let definitions = self.paths.definitions;
        let name = |id: FunctionId| id.is_some().then(|| definitions.functions[id].name.clone());
        let part = |kind, function| Part {
            kind,
            function,
            python_id: 0,
            process: None,
            path: Vec::new(),
            share: 1.0,
        };
        vec![match activity {
            Activity::Compute { after, within } => {
                match self.sampled(thread, Scope::Code { after, within }, sense) {
                    parts if parts.is_empty() => Part {
                        path: Vec::from_iter(Site::of(self.site_of(thread, after, within), definitions)),
                        ..part("compute", name(within))
                    },
                    parts => return parts,
                }
            }
            Activity::Library(function) => {
                let kind = match (
                    definitions.functions[function].api().account(),
                    definitions.functions[function].role(),
                ) {
                    (_, Role::FileIo) => "blocked",
                    (_, Role::DeviceWait) => "device",
                    (Api::Mpi, role) if !matches!(role, Role::Init | Role::Finalize | Role::Other) => {
                        "communication"
                    }
                    _ => "runtime",
                };
                part(kind, name(function))
            }
            Activity::Kernel(syscall) => {
                Part { path: self.sleep_path(thread, syscall), ..part("system_call", name(syscall)) }
            }
            Activity::Blocked(syscall) => {
                Part { path: self.sleep_path(thread, syscall), ..part("blocked", name(syscall)) }
            }
            Activity::Preempted(holder) => {
                let process = holder.is_some().then(|| definitions.processes[holder].name.clone());
                Part { process, ..part("preempted", None) }
            }
            Activity::Interrupt(name) => part("interrupt", Some(definitions.names[name].text.clone())),
            Activity::Device(_, name) if name.is_some() => {
                part("device", Some(definitions.names[name].text.clone()))
            }
            Activity::Device(kind, _) => part("device", Some(kind.name().into())),
            Activity::AnyCommand => {
                part("device", Some(self.unsure_commands(definitions.process_of(thread))))
            }
            Activity::Unknown => part("unknown", None),
        }]
    }

    fn known_parts(&mut self, thread: ThreadId, activity: Activity, sense: Sense) -> &[Part] {
        if !self.known.contains_key(&(thread, activity, sense)) {
            let parts = self.parts(thread, activity, sense);
            self.known.insert((thread, activity, sense), parts);
        }
        &self.known[&(thread, activity, sense)]
    }

    /// The computation in `costs`, split by function, largest first. Page faults are left out.
    pub fn by_function(&mut self, costs: &[Cost]) -> Vec<(Cause, Vec<Cost>)> {
        // With the largest share of one cost, whose place the cause has.
        let mut functions: BTreeMap<_, (Cause, Vec<Cost>, f64)> = BTreeMap::new();
        for &(thread, activity, ns) in costs {
            for part in
                self.known_parts(thread, activity, Sense::Time).iter().filter(|it| it.kind == "compute")
            {
                let place = part.path.first().filter(|_| part.function.is_none()).cloned();
                let (cause, costs, largest) =
                    functions.entry((part.function.clone(), part.python_id, place)).or_default();
                let ns = ns * part.share;
                costs.push((thread, activity, ns));
                cause.cost_ns = cause.cost_ns.saturating_add(ns as Nanos);
                if ns > *largest {
                    (cause.function, cause.site) = (part.function.clone(), part.path.first().cloned());
                    (cause.path, *largest) = (part.path.clone(), ns);
                }
            }
        }
        let mut functions = Vec::from_iter(functions.into_values().map(|(cause, costs, _)| (cause, costs)));
        functions.sort_by_key(|(cause, _)| Reverse(cause.cost_ns));
        functions
    }

    /// The largest causes among `costs`, largest first.
    pub fn causes(&mut self, costs: &[Cost], sense: Sense) -> Vec<Cause> {
        let definitions = self.paths.definitions;
        let mut costs = costs.to_vec();
        costs.sort_by(|a, b| b.2.total_cmp(&a.2).then((a.0, a.1).cmp(&(b.0, b.1))));
        let mut rows: BTreeMap<_, (f64, Vec<Site>)> = BTreeMap::new();
        for (thread, activity, cost) in costs {
            for part in self.known_parts(thread, activity, sense) {
                let key = (
                    part.kind,
                    (part.function.clone(), part.python_id),
                    part.process.clone(),
                    Some(definitions.process_of(thread)),
                );
                rows.entry(key).or_insert_with(|| (0.0, part.path.clone())).0 += cost * part.share;
            }
        }
        let mut sorted: Vec<_> = rows.into_iter().collect();
        sorted.sort_by(|a, b| b.1.0.total_cmp(&a.1.0));
        let mut rest: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (key, row) in sorted.split_off(sorted.len().min(SEPARATE_CAUSES)) {
            rest.entry((key.0, key.1, key.2)).or_default().push((key.3, row));
        }
        let mut subjects = BTreeMap::new();
        sorted.extend(rest.into_iter().map(|((kind, function, process), alike)| {
            let owners = alike.iter().filter_map(|(owner, _)| *owner).collect();
            subjects.insert((kind, function.clone(), process.clone()), owners);
            let (owner, cost) =
                (alike[0].0.filter(|_| alike.len() == 1), alike.iter().map(|(_, row)| row.0).sum());
            ((kind, function, process, owner), (cost, alike[0].1.1.clone()))
        }));
        let causes = sorted.into_iter().map(|((kind, function, process, owner), (cost, path))| {
            let subject = match owner {
                Some(owner) => who(owner, definitions),
                None => format!(
                    "each of {}",
                    who_all(&subjects[&(kind, function.clone(), process.clone())], definitions)
                ),
            };
            let (function, _) = function;
            let owned = owner.filter(|owner| owner.is_some()).map(|owner| &definitions.processes[owner]);
            let (rank, pid) = (owned.and_then(|owner| owner.rank), owned.map(|owner| owner.pid));
            // Shares are single precision, which can leave a cost a hair under a whole number.
            let cost_ns = (cost * (1.0 + 4e-7)).min(cost + 0.49) as Nanos;
            let (site, text) = (path.first().cloned(), String::new());
            let mut cause =
                Cause { kind: kind.into(), rank, pid, function, process, site, path, cost_ns, text };
            cause.text = describe(&cause, &subject, sense);
            cause
        });
        let mut causes: Vec<_> = causes.filter(|cause| cause.cost_ns > 0).collect();
        causes.sort_by_key(|cause| Reverse(cause.cost_ns));
        causes.truncate(MAX_CAUSES);
        causes
    }
}

fn describe(cause: &Cause, who: &str, sense: Sense) -> String {
    let longer = if sense == Sense::Excess { "longer" } else { "time" };
    let line = cause.site.as_ref().and_then(Site::place).map_or(String::new(), |place| format!(" ({place})"));
    let function = cause
        .function
        .as_deref()
        .map(|name| if cause.site.is_some() { plain_name(name) } else { name.into() });
    match (cause.kind.as_str(), function, cause.site.as_ref().map(Site::short)) {
        ("compute", None, Some(site)) => format!("{who} spends {longer} in the code that follows {site}"),
        ("compute", None, None) => format!("{who} spends {longer} in its own code"),
        ("preempted", ..) => match &cause.process {
            Some(process) => format!("process {process} takes the CPU of {who}"),
            None => format!("{who} waits for a CPU"),
        },
        ("blocked", Some(call), Some(site)) => format!("{who} is blocked in {call}, called from {site}"),
        ("blocked", Some(call), None) => format!("{who} is blocked in {call}"),
        ("blocked", None, _) => format!("{who} is asleep"),
        ("device", Some(command), _) => format!("{who} waits for its device, in {}", kernel_name(&command)),
        ("interrupt", Some(name), _) => format!("the interrupt {name} takes the CPU of {who}"),
        ("page_faults", Some(function), _) => format!("{who} takes page faults in {function}{line}"),
        ("runtime", None, _) => format!("{who} spends {longer} in the OpenMP runtime"),
        (_, Some(function), _) => format!("{who} spends {longer} in {function}{line}"),
        _ if cause.pid.is_none() && sense == Sense::Awaited => {
            "the trace does not show who held it up".into()
        }
        _ => format!("the trace does not show what {who} was doing"),
    }
}
