//! Remedies within an OpenMP team: for serial code, a contended lock, and regions that are too short.

use std::collections::BTreeMap;

use weft_model::WaitKind;
use weft_proto::*;

use super::{Proposal, at, code_of, most_for_a_thread, scaled};
use crate::diagnosis::activity::{Activity, ratio};
use crate::diagnosis::callers::region_site;
use crate::diagnosis::evidence::Evidence;
use crate::diagnosis::findings::Property;
use crate::diagnosis::naming::{Namer, Sense};
use crate::summary::Site;
use crate::units;

/// How many serial functions get an action.
const SERIAL_FUNCTIONS: usize = 2;
/// A region whose threads each work for less than this is mostly its fork and its join.
const SHORT_REGION_NS: Nanos = 5_000;

impl Evidence<'_> {
    /// Serial code is shared out over the team, so a part of it stays with the thread that ran it.
    pub(super) fn parallelise(&self, namer: &mut Namer) -> Vec<Proposal> {
        let idle = self.spelled_out(&self.causes_of(|kind, _| kind == WaitKind::OmpIdle));
        let (mut serial, mut team) = (Vec::new(), 0);
        for (thread, activity, cost) in idle.into_iter().filter(|it| matches!(it.1, Activity::Compute { .. }))
        {
            let threads = self.worker(self.definitions.process_of(thread)).map_or(1, |it| it.split.threads);
            // More threads than CPUs gain nothing.
            let useful = f64::from(threads).min(self.host_of(thread).cpus.len().max(1) as f64);
            let ns = (cost / f64::from(threads.max(2) - 1)).min(self.work.on(thread, activity));
            serial.push((thread, activity, ns * (1.0 - 1.0 / useful)));
            team = team.max(threads);
        }
        let functions = namer.by_function(&serial).into_iter().take(SERIAL_FUNCTIONS);
        let proposals = functions.map(|(cause, cuts)| {
            let text = format!(
                "Run {} on all {team} threads: one runs it while the others are idle.",
                code_of(&cause)
            );
            Proposal {
                spread: [0.6, 1.05],
                doubt_ns: self.sampling_doubt(most_for_a_thread(&cuts)) / 2.0,
                yields_to: &["bind", "threads"],
                ..Proposal::new("parallelise", text, cuts).at_cause(&cause)
            }
        });
        proposals.collect()
    }

    pub(super) fn remove_lock(&self, waits: &Property, namer: &mut Namer) -> Proposal {
        let is_lock = |id: FunctionId| {
            matches!(self.definitions.functions[id].role(), Role::LockAcquire | Role::LockRelease)
        };
        let mut cuts = self.time_in(|activity| matches!(activity, Activity::Library(id) if is_lock(id)));
        let mut longest_ns = most_for_a_thread(&cuts);
        // Waits that were too brief to log lie in the program's own time.
        for (id, thread) in self.working_threads() {
            let brief_ns =
                thread.analysed.brief_waits.values().fold(0, |sum: Nanos, ns| sum.saturating_add(*ns));
            let share = ratio(brief_ns, brief_ns.saturating_add(thread.analysed.time[Api::Unknown]));
            let computed =
                self.work.of_thread(id).filter(|it| share > 0.0 && matches!(it.0, Activity::Compute { .. }));
            cuts.extend(computed.map(|(activity, ns)| (id, activity, ns * share)));
            longest_ns = longest_ns.max(brief_ns as f64);
        }
        let held =
            namer.causes(&waits.causes, Sense::Excess).into_iter().find(|cause| cause.kind == "compute");
        let code = held.as_ref().filter(|it| it.function.is_some()).map_or("the work".into(), code_of);
        let text = match &waits.name {
            name if name.contains("ordered") => {
                format!(
                    "Move {code} out of the ordered block{}, which runs on one thread at a time.",
                    at(&waits.path)
                )
            }
            name => format!(
                "Take {code} out of the {}{}: give each thread its own data, and combine those once at the end.",
                if name.contains("critical") { "critical section" } else { "lock" },
                at(&waits.path)
            ),
        };
        let mut proposal = Proposal::new("lock", text, cuts).at(waits.path.clone());
        proposal.change.without_wait = Some(WaitKind::OmpContention);
        proposal.action.function = held.and_then(|cause| cause.function).or(proposal.action.function);
        Proposal {
            estimate_ns: longest_ns,
            // Threads that no longer pass the lock's data between their caches gain more.
            spread: [0.7, 1.25],
            answers: &["omp_contention"],
            yields_to: &["bind", "threads"],
            ..proposal
        }
    }

    pub(super) fn merge_regions(&self) -> Option<Proposal> {
        let (mut all, mut short) = (0, BTreeMap::<_, (u64, FrameId)>::new());
        for ((_, body), region) in
            self.sums.tallies.regions.iter().filter(|((it, _), _)| self.worker(*it).is_some())
        {
            all += region.instances;
            let work_ns = region.members.iter().map(|(_, member)| member.work_ns).max().unwrap_or(0);
            if region.threads > 1 && work_ns < region.instances * SHORT_REGION_NS {
                let (instances, site) = short.entry(body).or_default();
                (*instances, *site) = (*instances + region.instances, region.site);
            }
        }
        let count = short.values().map(|(instances, _)| instances).sum();
        let (body, (_, call)) = short.into_iter().max_by_key(|(_, (instances, _))| *instances)?;
        let path = Vec::from_iter(region_site(body, Site::of(call, self.definitions), self.definitions));
        let in_runtime = self.time_in(|activity| {
            matches!(activity, Activity::Library(id) if !id.is_some() || self.definitions.functions[id].role() == Role::Parallel)
        });
        let text = format!(
            "Start half as many short parallel regions, by merging neighbours or moving the pragma outwards: {} have under {} of work, most often the one{}.",
            units::count(count),
            units::duration(SHORT_REGION_NS),
            at(&path)
        );
        Some(Proposal {
            spread: [0.5, 1.5],
            least: 0.1,
            answers: &["low_efficiency"],
            yields_to: &["bind", "threads"],
            ..Proposal::new("batch", text, scaled(in_runtime, ratio(count, all) / 2.0)).at(path)
        })
    }
}
