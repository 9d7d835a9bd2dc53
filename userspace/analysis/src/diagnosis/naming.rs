//! Puts names to causes: down to the function, process, system call or device command.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use weft_model::Scope;
use weft_proto::*;

use super::activity::{Activity, ratio};
use super::delays::Delays;
use super::profile::Paths;
use super::quality::who;
use super::sums::Sums;
use crate::summary::{Cause, Site};

/// Past this many, causes that differ only in their rank share a row.
const SEPARATE_CAUSES: usize = 6;
const MAX_CAUSES: usize = 12;
/// How much more of a caller's time must be excess, for it to be named instead of its callee.
const CALLER_MARGIN: f64 = 0.2;

/// Time that one activity of one thread has cost.
pub(crate) type Cost = (ThreadId, Activity, f64);

/// Whether costs are delays relative to another thread, or plain time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Sense {
    Excess,
    Time,
}

#[derive(Clone)]
struct Part {
    kind: &'static str,
    function: Option<String>,
    process: Option<String>,
    site: Option<Site>,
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
    pub paths: Paths<'a>,
    contrasts: FxHashMap<ThreadId, Contrast>,
    known: FxHashMap<(ThreadId, Activity, Sense), Vec<Part>>,
}

impl<'a> Namer<'a> {
    pub fn new(sums: &'a Sums, delays: &Delays, mut paths: Paths<'a>) -> Self {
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
        Self { sums, paths, contrasts, known: FxHashMap::default() }
    }

    /// Splits computation over the functions that were sampled in it.
    fn sampled(&mut self, thread: ThreadId, scope: Scope, sense: Sense) -> Vec<Part> {
        let stacks = self.sums.profile.samples.get(&(thread, scope)).into_iter().flatten();
        let stacks: BTreeMap<_, _> =
            stacks.map(|(&stack, &counts)| (stack, (self.paths.of(stack), counts))).collect();
        let (paths, contrast) = (&self.paths, self.contrasts.get(&thread).filter(|_| sense == Sense::Excess));
        let contrast = contrast
            .filter(|contrast| stacks.values().any(|(node, _)| excess(contrast.paths.get(node)) > 0.0));
        let mut parts: BTreeMap<_, (f64, f64, StackId)> = BTreeMap::new();
        let in_kernel = stacks.values().map(|(_, counts)| counts.1).sum();
        let faults = self.sums.faults_explain(thread, in_kernel, paths.definitions);
        for (&stack, &(node, (count, in_kernel))) in &stacks {
            let faulting = if faults { in_kernel } else { 0 };
            let mut function = paths.innermost_own(node);
            if let Some(contrast) = contrast {
                // A helper that all ranks call says less than the caller that only the late one spends time in.
                let callers = paths.ancestry(node).map(|node| paths.nodes[node].function);
                for caller in callers.filter(|&caller| paths.functions[caller].own) {
                    let [theirs, ours] =
                        [caller, function].map(|function| excess(contrast.functions.get(&function)));
                    function = if theirs > ours + CALLER_MARGIN { caller } else { function };
                }
            }
            let weight = contrast.map_or(1.0, |contrast| excess(contrast.paths.get(&node)));
            for (kind, count) in [("compute", count - faulting), ("page_faults", faulting)] {
                let (part, weight) = (parts.entry((kind, function)).or_default(), weight * count as f64);
                part.0 += weight;
                if weight > part.1 {
                    (part.1, part.2) = (weight, stack);
                }
            }
        }
        let whole: f64 = parts.values().map(|part| part.0).sum();
        let parts = parts.into_iter().filter(|(_, part)| part.0 > 0.0).map(
            |((kind, function), (weight, _, stack))| Part {
                kind,
                function: Some(paths.functions[function].name.clone()),
                process: None,
                site: paths.site(stack, function),
                share: weight / whole,
            },
        );
        parts.collect()
    }

    /// Where a thread slept longest in a system call.
    pub fn sleep_site(&mut self, thread: ThreadId, syscall: FunctionId) -> Option<Site> {
        let (&stack, _) = self
            .sums
            .profile
            .sleeps
            .get(&(thread, syscall))?
            .iter()
            .max_by_key(|(stack, ns)| (**ns, **stack))?;
        let node = self.paths.of(stack);
        self.paths.site(stack, self.paths.innermost_own(node))
    }

    fn parts(&mut self, thread: ThreadId, activity: Activity, sense: Sense) -> Vec<Part> {
        let definitions = self.paths.definitions;
        let name = |id: FunctionId| id.is_some().then(|| definitions.functions[id].name.clone());
        let part = |kind, function| Part { kind, function, process: None, site: None, share: 1.0 };
        vec![match activity {
            Activity::Compute { after, within } => {
                match self.sampled(thread, Scope::Code { after, within }, sense) {
                    parts if parts.is_empty() => {
                        Part { site: Site::of(after, definitions), ..part("compute", name(within)) }
                    }
                    parts => return parts,
                }
            }
            Activity::Library(function) => {
                let kind =
                    match (definitions.functions[function].api(), definitions.functions[function].role()) {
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
                Part { site: self.sleep_site(thread, syscall), ..part("system_call", name(syscall)) }
            }
            Activity::Blocked(syscall) => {
                Part { site: self.sleep_site(thread, syscall), ..part("blocked", name(syscall)) }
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
            Activity::Unknown => part("unknown", None),
        }]
    }

    /// The largest causes among `costs`, largest first.
    pub fn causes(&mut self, costs: &[Cost], sense: Sense) -> Vec<Cause> {
        let definitions = self.paths.definitions;
        let mut costs = costs.to_vec();
        costs.sort_by(|a, b| b.2.total_cmp(&a.2).then((a.0, a.1).cmp(&(b.0, b.1))));
        let mut rows: BTreeMap<_, (f64, Option<Site>)> = BTreeMap::new();
        for (thread, activity, cost) in costs {
            if !self.known.contains_key(&(thread, activity, sense)) {
                let parts = self.parts(thread, activity, sense);
                self.known.insert((thread, activity, sense), parts);
            }
            for part in &self.known[&(thread, activity, sense)] {
                let key = (
                    part.kind,
                    part.function.clone(),
                    part.process.clone(),
                    Some(definitions.process_of(thread)),
                );
                rows.entry(key).or_insert_with(|| (0.0, part.site.clone())).0 += cost * part.share;
            }
        }
        let mut sorted: Vec<_> = rows.into_iter().collect();
        sorted.sort_by(|a, b| b.1.0.total_cmp(&a.1.0));
        let mut rest: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (key, row) in sorted.split_off(sorted.len().min(SEPARATE_CAUSES)) {
            rest.entry((key.0, key.1, key.2)).or_default().push((key.3, row));
        }
        sorted.extend(rest.into_iter().map(|((kind, function, process), alike)| {
            let (owner, cost) =
                (alike[0].0.filter(|_| alike.len() == 1), alike.iter().map(|(_, row)| row.0).sum());
            ((kind, function, process, owner), (cost, alike[0].1.1.clone()))
        }));
        let causes = sorted.into_iter().map(|((kind, function, process, owner), (cost, site))| {
            let owned = owner.filter(|owner| owner.is_some()).map(|owner| &definitions.processes[owner]);
            let (rank, pid) = (owned.and_then(|owner| owner.rank), owned.map(|owner| owner.pid));
            // Shares are single precision, which can leave a cost a hair under a whole number.
            let cost_ns = (cost * (1.0 + 4e-7)).min(cost + 0.49) as Nanos;
            let mut cause =
                Cause { kind: kind.into(), rank, pid, function, process, site, cost_ns, text: String::new() };
            let subject = owner.map_or("each of several others".into(), |owner| who(owner, definitions));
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
    match (cause.kind.as_str(), &cause.function, &cause.site) {
        ("compute", None, Some(site)) => format!("{who} spends {longer} in the code that follows {site}"),
        ("compute", None, None) => format!("{who} spends {longer} in its own code"),
        ("preempted", ..) => match &cause.process {
            Some(process) => format!("process {process} takes the CPU of {who}"),
            None => format!("{who} waits for a CPU"),
        },
        ("blocked", Some(call), Some(site)) => format!("{who} is blocked in {call}, called from {site}"),
        ("blocked", Some(call), None) => format!("{who} is blocked in {call}"),
        ("blocked", None, _) => format!("{who} is asleep"),
        ("device", Some(command), _) => format!("{who} waits for its device, in {command}"),
        ("interrupt", Some(name), _) => format!("the interrupt {name} takes the CPU of {who}"),
        ("page_faults", Some(function), _) => format!("{who} takes page faults in {function}{line}"),
        ("runtime", None, _) => format!("{who} spends {longer} in the OpenMP runtime"),
        (_, Some(function), _) => format!("{who} spends {longer} in {function}{line}"),
        _ => format!("the trace does not show what {who} was doing"),
    }
}
