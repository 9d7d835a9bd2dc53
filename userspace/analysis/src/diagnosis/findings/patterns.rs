//! Properties of the program's shape, and the plain ones that users' own rules can build on.

use std::collections::{BTreeMap, BTreeSet};

use weft_model::{Scope, WaitKind};
use weft_proto::*;

use super::{Property, Rules};
use crate::diagnosis::activity::{Activity, ratio};
use crate::diagnosis::callers::user_path;
use crate::diagnosis::evidence::Evidence;
use crate::diagnosis::naming::{Namer, Sense};
use crate::diagnosis::profile::sample_period;
use crate::diagnosis::quality::who;
use crate::summary::{Report, Site};

impl Evidence<'_> {
    pub(super) fn patterns(&self, report: &Report) -> impl Iterator<Item = Property> {
        let mpi = |function| self.definitions.functions[function].api() == Api::Mpi;
        let small = self.of_calls("small_messages", |function, calls| {
            mpi(function).then_some((calls.small, calls.small_ns))
        });
        let job = self.workers().first().map(|worker| &self.definitions.processes[worker.process].job);
        let rows = report.messages.iter().filter(|row| Some(&row.job) == job && row.from != row.to);
        let links: Vec<_> = rows.map(|row| (row.from, row.to)).collect();
        [Some(small), self.master(&links), self.pipeline(&links).filter(|_| report.quality.complete)]
            .into_iter()
            .flatten()
    }

    /// Several ranks exchange messages with one rank alone, and wait for it far more than it does for them.
    fn master(&self, links: &[(u32, u32)]) -> Option<Property> {
        let &(a, b) = links.first()?;
        let hub = [a, b].into_iter().find(|&hub| links.iter().all(|&(from, to)| from == hub || to == hub))?;
        let served = links
            .iter()
            .filter(|&&(from, to)| from == hub && links.binary_search(&(to, from)).is_ok())
            .count();
        let master = self
            .workers()
            .iter()
            .find(|worker| self.definitions.processes[worker.process].rank == Some(hub))?;
        let mut property = Property {
            name: who(master.process, self.definitions),
            sense: Sense::Excess,
            ..Property::new("master_bottleneck")
        };
        let mut own_ns = 0;
        for ((waiter, cause), &ns) in self.sums.usage.message_waits.iter() {
            match self.worker(waiter) {
                _ if waiter == master.process => crate::diagnosis::tallies::add(&mut own_ns, ns),
                Some(worker) if cause == master.process => property.charge(worker.threads[0], ns),
                _ => {}
            }
        }
        let (mut costs, mut all_ns, mut largest) = (BTreeMap::new(), 0, (0, FrameId::NONE, StackId::NONE));
        for (place, tally) in self.delays.tallies.iter().filter(|(it, _)| it.kind <= WaitKind::LateReceiver) {
            let (count, ns) = tally.sums(|thread| self.has(thread));
            self.add_costs(&mut costs, tally);
            crate::diagnosis::tallies::add(&mut all_ns, ns);
            (property.count, largest) = (property.count + count, largest.max((ns, place.site, place.stack)));
        }
        let share = ratio(property.cost(), all_ns);
        costs.values_mut().for_each(|cost: &mut f64| *cost *= share);
        property.path = user_path(largest.1, largest.2, self.definitions);
        self.attribute(&mut property, &costs);
        (served >= 2 && ratio(own_ns, self.run_ns()) < 0.25).then_some(property)
    }

    /// Messages flow one way through at least three ranks, and each waits for its first.
    fn pipeline(&self, links: &[(u32, u32)]) -> Option<Property> {
        let forwards = links.iter().all(|(from, to)| from < to) || links.iter().all(|(from, to)| from > to);
        let receivers: BTreeSet<_> = links.iter().map(|link| link.1).collect();
        let mut property = Property::new("pipeline_fill");
        for (id, thread) in self.working_threads() {
            if let Some(ns) = thread.analysed.first_receive_ns.filter(|&ns| ns > 0) {
                property.count += 1;
                property.charge(id, ns);
            }
        }
        let streams = self
            .sums
            .tallies
            .messages
            .iter()
            .all(|(key, tally)| tally.count > 1 || self.worker(key.0).is_none());
        (forwards && streams && links.iter().any(|link| receivers.contains(&link.0))).then_some(property)
    }

    /// The lost time that other findings leave unexplained.
    pub(super) fn low_efficiency(&self, parallel: f64, explained_ns: f64) -> Option<Property> {
        self.workers().iter().all(|worker| worker.hidden_ns == 0).then_some(())?;
        let rest = (1.0 - parallel) * self.run_ns() as f64 * self.threads() as f64 - explained_ns;
        let mut property = self.of_calls("low_efficiency", |function, calls| {
            let function = &self.definitions.functions[function];
            let overhead = !matches!(function.role(), Role::Init | Role::Finalize | Role::Parallel);
            (overhead && matches!(function.api().account(), Api::Mpi | Api::Openmp))
                .then(|| (calls.count, calls.total_ns.saturating_sub(calls.wait_ns)))
        });
        let scale = (rest / property.cost().max(1) as f64).clamp(0.0, 1.0);
        property.causes.iter_mut().chain(&mut property.cuts).for_each(|cost| cost.2 *= scale);
        let count = self.working_threads().count() as f64;
        property.victims =
            self.working_threads().map(|(id, _)| (id, (rest / count).ceil() as Nanos)).collect();
        Some(property)
    }

    /// The time in each call, function and region, where a rule asks for it.
    pub(super) fn plain(&self, rules: &Rules, namer: &mut Namer) -> Vec<Property> {
        let wanted = |kind: &str| rules.0.iter().any(|rule| rule.enabled && rule.property == kind);
        let mut found: BTreeMap<_, Property> = BTreeMap::new();
        fn entry<'a>(
            found: &'a mut BTreeMap<(&'static str, String), Property>,
            kind: &'static str,
            name: String,
        ) -> &'a mut Property {
            found.entry((kind, name.clone())).or_insert_with(|| Property { name, ..Property::new(kind) })
        }
        let mut calls: Vec<_> = self.calls().filter(|_| wanted("call")).collect();
        calls.sort_by_key(|&(_, _, site, tally)| (tally.total_ns, site));
        for (thread, function, site, tally) in calls {
            let property = entry(&mut found, "call", self.definitions.functions[function].name.clone());
            property.call = Some(property.name.clone());
            property.path = Vec::from_iter(Site::of(site, self.definitions));
            property.count = property.count.saturating_add(tally.count);
            property.blame(thread, Activity::Library(function), tally.total_ns);
        }
        for ((process, body), tally) in self.sums.tallies.regions.iter().filter(|_| wanted("region")) {
            let Some(worker) = self.worker(process) else { continue };
            let property = entry(&mut found, "region", self.definitions.frame_name(body));
            property.count += tally.instances;
            property.path = Vec::from_iter(Site::of(tally.site, self.definitions));
            property.charge(worker.threads[0], tally.total_ns);
        }
        let samples = self.sums.profile.samples.iter();
        for (&(thread, scope), stacks) in
            samples.filter(|((thread, _), _)| wanted("function") && self.has(*thread))
        {
            let Scope::Code { after, within } = scope else { continue };
            for (&stack, &(count, _)) in stacks {
                let (node, ns) =
                    (namer.paths.of(stack), count.saturating_mul(sample_period(thread, self.definitions)));
                let function = namer.paths.innermost_own(node);
                let property = entry(&mut found, "function", namer.paths.functions[function].name.clone());
                property.count += count;
                property.path = std::mem::take(&mut property.path).max(namer.paths.path(stack, function));
                property.charge(thread, ns);
                property.cuts.push((thread, Activity::Compute { after, within }, ns as f64));
            }
        }
        found.into_values().collect()
    }
}
