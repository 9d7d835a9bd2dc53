//! Wait states as properties: one for each kind of wait, call and call path.

use std::collections::BTreeMap;

use weft_model::WaitKind;
use weft_proto::{Nanos, Role, ThreadId, schema};

use super::Property;
use crate::diagnosis::activity::{Activity, ratio};
use crate::diagnosis::callers::{region_site, user_path};
use crate::diagnosis::delays::WaitPlace;
use crate::diagnosis::evidence::{CauseCosts, Evidence};
use crate::diagnosis::naming::{Cost, Sense};
use crate::diagnosis::tallies::add;
use crate::summary::{Site, WaitRow};

/// A cause with less than this share of its thread's largest is incidental, and stays in the replay.
const LEAST_REMOVED: f64 = 0.1;
/// A call path has a row of its own if it has one part in this many of the waits at its site.
const PATH_PARTS: u64 = 10;

/// The wait states that are told apart by their call, beside those of [`WaitKind`].
pub(super) const BY_CALL: [&str; 4] = ["rma_wait", "wait_at_io", "late_neighbour", "omp_dependence"];

/// What the report calls a wait of `kind` in `function`.
pub(crate) fn wait_name(kind: WaitKind, function: &schema::Function) -> &'static str {
    match function.role() {
        Role::OneSided => BY_CALL[0],
        Role::FileIo => BY_CALL[1],
        Role::Collective if function.name.contains("eighbor") => BY_CALL[2],
        Role::WorkShare if function.name.contains("doacross") => BY_CALL[3],
        _ => kind.name(),
    }
}

/// The waits at one call path.
#[derive(Default)]
struct Waits {
    property: Property,
    costs: CauseCosts,
}

type ByPath = BTreeMap<Vec<Site>, Waits>;

impl Waits {
    /// Adds those at another path from the same site, and keeps what the paths have in common.
    fn merge(&mut self, more: Self) {
        let (own, other) = (&mut self.property, more.property);
        own.path.truncate(own.path.iter().zip(&other.path).take_while(|(a, b)| a == b).count());
        own.count += other.count;
        other.victims.into_iter().for_each(|(thread, ns)| own.charge(thread, ns));
        more.costs.into_iter().for_each(|(id, cost)| *self.costs.entry(id).or_default() += cost);
    }
}

impl Evidence<'_> {
    /// Gives `property` the causes that have these costs.
    pub(super) fn attribute(&self, property: &mut Property, costs: &CauseCosts) {
        let most = costs.values().copied().fold(0.0, f64::max);
        let mut late: BTreeMap<_, BTreeMap<_, f64>> = BTreeMap::new();
        for (delay, &cost) in costs.iter().map(|(&id, cost)| (&self.delays.causes[id as usize], cost)) {
            property.causes.push((delay.thread, delay.activity, cost));
            let removed = match delay.activity {
                // With the other process gone, the time that it took during waits goes too.
                Activity::Preempted(_) | Activity::Interrupt(_) => self.work.on(delay.thread, delay.activity),
                _ if property.sense == Sense::Time => cost,
                // A late thread has slept for it, so it was compared with no other's.
                _ if delay.excess_ns == 0.0 => cost.min(property.most_for_a_thread() as f64),
                activity if self.is_work(activity) && self.work.on(delay.thread, activity) > 0.0 => {
                    late.entry(activity).or_default().insert(delay.thread, delay.excess_ns);
                    continue;
                }
                _ => delay.excess_ns,
            };
            if !matches!(delay.activity, Activity::Unknown | Activity::AnyCommand)
                && cost >= most * LEAST_REMOVED
            {
                property.cuts.push((delay.thread, delay.activity, removed));
            }
        }
        for (activity, excesses) in late {
            let cost: f64 = property.causes.iter().filter(|it| it.1 == activity).map(|it| it.2).sum();
            if cost >= most * LEAST_REMOVED {
                let cuts = self.without_excess(property, activity, &excesses);
                property.cuts.extend(cuts);
            }
        }
    }

    /// What goes from each thread, once `activity` makes nobody wait. A wait is blamed on the last to arrive, who has
    /// these `excesses`. Those who were nearly as late must lose as much.
    fn without_excess(
        &self,
        waits: &Property,
        activity: Activity,
        excesses: &BTreeMap<ThreadId, f64>,
    ) -> Vec<Cost> {
        let longest_wait = waits.most_for_a_thread() as f64;
        let most = excesses.keys().map(|&id| self.work.on(id, activity)).fold(0.0, f64::max);
        let level = most - excesses.values().sum::<f64>().min(longest_wait);
        let cut = |(id, _)| {
            let is_victim = waits.victims.get(&id).is_some_and(|&ns| ns as f64 > longest_wait / 2.0);
            let over = if is_victim { 0.0 } else { self.work.on(id, activity) - level };
            (id, activity, over.max(excesses.get(&id).copied().unwrap_or(0.0)))
        };
        self.working_threads().map(cut).filter(|cut| cut.2 > 0.0).collect()
    }

    /// The user's call path to the waits at `place`. Those at a region's edges are at its pragma.
    fn path_to(&self, place: WaitPlace, waiter: ThreadId) -> Vec<Site> {
        let (definitions, process) = (self.definitions, self.definitions.process_of(waiter));
        let mut path = user_path(place.site, place.stack, definitions);
        if definitions.functions[place.function].role() == Role::Parallel {
            let mut regions = self
                .sums
                .tallies
                .regions
                .iter()
                .filter(|(key, it)| key.0 == process && it.site == place.site);
            if let (Some(((_, body), _)), None, Some(call)) = (regions.next(), regions.next(), path.first()) {
                let pragma =
                    region_site(body, Some(call.clone()), definitions).filter(|pragma| pragma != call);
                let is_same_function = pragma.as_ref().is_some_and(|pragma| pragma.function == call.function);
                path.splice(..usize::from(is_same_function), pragma);
            }
        }
        path
    }

    /// By kind, call and site: the waits at each path.
    fn by_site(&self) -> BTreeMap<(&'static str, &str, Option<Site>), ByPath> {
        let mut sites: BTreeMap<_, ByPath> = BTreeMap::new();
        for (place, tally) in self.delays.tallies.iter() {
            let mut waiters = tally.by_thread.iter().filter(|(thread, _)| self.has(*thread)).peekable();
            let Some(&(first, _)) = waiters.peek() else { continue };
            let (function, path) = (&self.definitions.functions[place.function], self.path_to(place, first));
            let key = (wait_name(place.kind, function), function.name.as_str(), path.first().cloned());
            let Waits { property, costs } = sites.entry(key).or_default().entry(path).or_default();
            for (thread, &(count, ns)) in waiters {
                property.count += count;
                property.charge(thread, ns);
            }
            self.add_costs(costs, tally);
        }
        for (id, thread) in (0..).map(ThreadId).zip(&self.sums.usage.threads).filter(|(id, _)| self.has(*id))
        {
            for (&function, &ns) in &thread.analysed.brief_waits {
                // They have no site of their own, and belong with the longer waits if those are all in one place.
                let (kind, name) = (WaitKind::OmpContention.name(), self.name_of(function));
                let key = match Vec::from_iter(sites.keys().filter(|key| (key.0, key.1) == (kind, name)))[..]
                {
                    [only] => only.clone(),
                    _ => (kind, name, None),
                };
                let paths = sites.entry(key).or_default();
                let path =
                    paths.iter().max_by_key(|(_, waits)| waits.property.cost()).map(|(path, _)| path.clone());
                paths.entry(path.unwrap_or_default()).or_default().property.charge(id, ns);
            }
        }
        sites
    }

    /// Adds the job's waits to `rows`, and returns them as properties.
    pub(super) fn waits(&self, rows: &mut Vec<WaitRow>) -> Vec<Property> {
        let mut properties = Vec::new();
        for ((kind, call, _), paths) in self.by_site() {
            let least =
                paths.values().map(|waits| waits.property.cost() / PATH_PARTS).fold(0, Nanos::saturating_add);
            let all = paths
                .into_iter()
                .map(|(path, it)| Waits { property: Property { path, ..it.property }, ..it });
            let (large, small): (Vec<_>, _) = all.partition(|waits| waits.property.cost() >= least);
            let rest = small.into_iter().reduce(|mut all, more| {
                all.merge(more);
                all
            });
            for Waits { property, costs } in large.into_iter().chain(rest) {
                rows.push(WaitRow {
                    kind: kind.into(),
                    call: call.into(),
                    site: property.path.first().cloned(),
                    path: property.path.clone(),
                    count: property.count,
                    total_ns: property.cost(),
                    ranks: property.ranks(self.definitions),
                    job: self.index as u32,
                });
                let is_device = kind == WaitKind::DeviceWait.name();
                let sense = if is_device { Sense::Time } else { Sense::Excess };
                let mut property =
                    Property { kind, name: call.into(), call: Some(call.into()), sense, ..property };
                self.attribute(&mut property, &costs);
                if is_device {
                    self.keep_excess(&mut property);
                }
                properties.push(property);
            }
        }
        properties
    }

    /// Ranks that all wait alike for their devices are doing the job. Only what some wait longer is a loss.
    fn keep_excess(&self, property: &mut Property) {
        let mut waited: BTreeMap<_, Nanos> = BTreeMap::new();
        for worker in self.workers().iter().filter(|it| self.definitions.processes[it.process].rank.is_some())
        {
            add(waited.entry(worker.process).or_default(), worker.split.device_wait_ns);
        }
        waited.retain(|process, _| self.sums.devices.commands.keys().any(|key| key.process == *process));
        let Some(&least) = waited.values().min().filter(|_| waited.len() > 1) else { return };
        let kept = |thread: ThreadId| {
            waited.get(&self.definitions.process_of(thread)).map_or(1.0, |&ns| ratio(ns - least, ns))
        };
        property
            .victims
            .iter_mut()
            .for_each(|(&thread, ns)| *ns = (*ns as f64 * kept(thread)).ceil() as Nanos);
        let scale = |(thread, _, ns): &mut Cost| *ns *= kept(*thread);
        property.causes.iter_mut().chain(&mut property.cuts).for_each(scale);
    }
}
