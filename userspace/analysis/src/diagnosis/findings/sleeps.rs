//! The sleeps that hold a job up, as properties: on locks, the GIL, conditions, pipes and sockets.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use weft_model::SleepKind;
use weft_proto::*;

use super::Property;
use crate::diagnosis::activity::Activity;
use crate::diagnosis::evidence::{CauseCosts, Evidence};
use crate::diagnosis::naming::Sense;
use crate::diagnosis::quality::{ranks_of, who_all};
use crate::diagnosis::system::files::path_of;
use crate::diagnosis::system::sleeps::{SleepPlace, SleepTally, wait_name};
use crate::diagnosis::tallies::add;
use crate::summary::{Site, WaitRow};

/// A thread that waits for input fewer times than this is waiting for a result, and not for a flow.
const LEAST_INPUTS: u64 = 10;
/// One that works for less than one part in this many of its wait for input is only standing by.
const WORKING_PARTS: u64 = 20;
/// A waker that sleeps by the clock sets a pace if it wakes the other at least this often.
const PACE_NS: Nanos = 100_000_000;
/// Two threads hold each other up alike, unless one waits this many times as long as the other.
const ONE_SIDED: f64 = 1.5;
const MAX_ROWS: usize = 100;

type Sleeps<'a> = Vec<(&'a SleepPlace, &'a SleepTally)>;

fn total(sleeps: &Sleeps) -> (u64, Nanos) {
    sleeps.iter().fold((0, 0), |sums, (_, it)| (sums.0 + it.count, it.ns.saturating_add(sums.1)))
}

impl Evidence<'_> {
    /// The share of a root cause's time in which it was doing something, and not itself waiting for work to come.
    fn busy_share(&self, thread: ThreadId, activity: Activity, is_paced: bool) -> f64 {
        let Activity::Blocked(call) = activity else { return 1.0 };
        if is_paced && self.name_of(call).ends_with("nanosleep") {
            return 1.0;
        }
        let storage_ns =
            self.sums.usage.threads.get(thread.index()).map_or(0, |it| it.analysed.storage_ns(call));
        (storage_ns as f64 / self.work.on(thread, activity).max(1.0)).min(1.0)
    }

    /// Whether the `wakers` hold the `waiters` up for `ns`, where those could also be idle by design.
    fn holds_up(&self, sleeps: &Sleeps, waiters: &BTreeSet<ThreadId>, wakers: &BTreeSet<ThreadId>) -> bool {
        let ((count, ns), (first, _)) = (total(sleeps), sleeps[0]);
        let worked_ns: Nanos = waiters.iter().map(|id| self.sums.usage.threads[id.index()].active_ns()).sum();
        let [waiter, waker] = [first.thread, first.waker]
            .map(|id| &self.definitions.processes[self.definitions.process_of(id)]);
        let is_pipeline = waiter.name == waker.name || waiter.parent != 0 && waiter.parent == waker.parent;
        let is_in_use = match first.kind {
            SleepKind::Condition => count >= LEAST_INPUTS && worked_ns >= ns / WORKING_PARTS,
            // On a whole system, every program's output has some reader.
            SleepKind::EmptyPipe | SleepKind::EmptySocket => {
                count >= LEAST_INPUTS
                    && (!self.job().is_program || is_pipeline || worked_ns >= ns / WORKING_PARTS)
            }
            _ => true,
        };
        let back = self.delays.sleeps.tallies.iter().filter(|(it, _)| {
            it.kind != SleepKind::Lock && wakers.contains(&it.thread) && waiters.contains(&it.waker)
        });
        let each = |ns: Nanos, threads: &BTreeSet<ThreadId>| ns as f64 / threads.len() as f64;
        // Counting those that wait back is the dear part, and most sleeps are too short to matter.
        let is_long = ns >= self.run_ns() / 100;
        is_in_use && is_long && each(ns, waiters) >= ONE_SIDED * each(total(&back.collect()).1, wakers)
    }

    /// What `waiters` sleep for, such as `gzip (pid 7) to read from a pipe`.
    fn awaited(
        &self,
        first: &SleepPlace,
        waiters: &BTreeSet<ThreadId>,
        wakers: &BTreeSet<ThreadId>,
    ) -> String {
        let [own, others] =
            [waiters, wakers].map(|ids| ids.iter().map(|&id| self.definitions.process_of(id)).collect());
        let who = if own == others { "another thread".into() } else { who_all(&others, self.definitions) };
        match first.kind {
            SleepKind::Lock if first.object.is_some() => {
                format!("the lock {}", self.definitions.names[first.object].text)
            }
            SleepKind::Lock => "a lock".into(),
            SleepKind::Gil => "Python's GIL".into(),
            SleepKind::EmptyPipe => format!("{who} to write to a pipe"),
            SleepKind::FullPipe => format!("{who} to read from a pipe"),
            SleepKind::EmptySocket => format!("{who} to write to a socket"),
            SleepKind::FullSocket => format!("{who} to read from a socket"),
            SleepKind::Reply => format!("the server {who}"),
            _ => format!("{who} to signal a condition"),
        }
    }

    /// The property of `sleeps`, which are of one kind and have these `paths`.
    fn sleep_property(&self, sleeps: Sleeps, paths: &FxHashMap<StackId, Vec<Site>>) -> Option<Property> {
        let (&first, _) = *sleeps.iter().max_by_key(|(_, tally)| tally.ns)?;
        let waiters = BTreeSet::from_iter(sleeps.iter().map(|(place, _)| place.thread));
        let wakers = BTreeSet::from_iter(sleeps.iter().map(|(place, _)| place.waker));
        let (is_lock, (count, _)) = (matches!(first.kind, SleepKind::Lock | SleepKind::Gil), total(&sleeps));
        (is_lock || self.holds_up(&sleeps, &waiters, &wakers)).then_some(())?;
        let is_paced = first.kind != SleepKind::Condition && count >= self.run_ns() / PACE_NS;
        let name = self.name_of(first.function).to_owned();
        let mut property = Property {
            call: Some(name.clone()).filter(|name| !name.is_empty()),
            name,
            object: self.awaited(&first, &waiters, &wakers),
            sleep: Some((first.kind, first.object)),
            path: paths[&first.stack].clone(),
            count,
            sense: Sense::Awaited,
            ..Property::new(wait_name(first.kind)?)
        };
        let mut costs = CauseCosts::new();
        for (place, tally) in sleeps {
            let mut idle_ns = 0.0;
            for (id, &cost) in tally.costs.iter() {
                let cause = &self.delays.causes[id as usize];
                let busy =
                    if is_lock { 1.0 } else { self.busy_share(cause.thread, cause.activity, is_paced) };
                *costs.entry(id).or_default() += cost * busy;
                idle_ns += cost * (1.0 - busy);
            }
            property.charge(place.thread, tally.ns.saturating_sub(idle_ns as Nanos));
        }
        property.causes = self.spelled_out(&costs);
        property.causes.retain(|cause| cause.2 > 0.0);
        // Several threads can wait for the same work, so this may be all of it.
        property.cuts =
            property.causes.iter().filter(|cause| cause.1 != Activity::Unknown).copied().collect();
        Some(property)
    }

    /// Adds the job's sleeps to `rows`, and returns those that hold it up as properties.
    pub(super) fn sleeps(&self, rows: &mut Vec<WaitRow>) -> Vec<Property> {
        let own = self.delays.sleeps.tallies.iter().filter(|(place, _)| self.is_member(place.thread));
        let (mut paths, mut by_path, mut by_cause) = (FxHashMap::default(), BTreeMap::new(), BTreeMap::new());
        let name = |thread| &self.definitions.processes[self.definitions.process_of(thread)].name;
        for sleep @ (place, tally) in BTreeMap::from_iter(own) {
            let Some(kind) = wait_name(place.kind) else { continue };
            let path = paths.entry(place.stack).or_insert_with(|| path_of(place.stack, self.definitions));
            let (count, ns, processes): &mut (u64, Nanos, BTreeSet<_>) =
                by_path.entry((kind, place.function, path.clone())).or_default();
            add(count, tally.count);
            add(ns, tally.ns);
            processes.insert(self.definitions.process_of(place.thread));
            let (site, waker) = match place.kind {
                SleepKind::Join => continue,
                SleepKind::Gil => (None, None),
                SleepKind::Lock if place.object.is_some() => (None, None),
                SleepKind::Lock | SleepKind::Condition => (path.first().cloned(), None),
                _ => (None, Some(name(place.waker))),
            };
            let alike: &mut Sleeps =
                by_cause.entry((place.kind, name(place.thread), place.object, site, waker)).or_default();
            alike.push(sleep);
        }
        let mut own_rows = Vec::from_iter(by_path.into_iter().map(
            |((kind, function, path), (count, total_ns, processes))| {
                let (kind, call, site) = (kind.into(), self.name_of(function).into(), path.first().cloned());
                let (ranks, job) = (ranks_of(processes.into_iter(), self.definitions), self.index as u32);
                WaitRow { kind, call, site, path, count, total_ns, ranks, job }
            },
        ));
        own_rows.sort_by_key(|row| Reverse(row.total_ns));
        rows.extend(own_rows.into_iter().take(MAX_ROWS));
        by_cause.into_values().filter_map(|sleeps| self.sleep_property(sleeps, &paths)).collect()
    }
}
