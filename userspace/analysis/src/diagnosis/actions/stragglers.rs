//! Names the rank of a data-parallel job that the others wait for. All have the same work, so there is none to share.

use std::collections::{BTreeMap, BTreeSet};

use weft_proto::*;

use super::Proposal;
use crate::diagnosis::activity::Activity;
use crate::diagnosis::evidence::Evidence;
use crate::diagnosis::findings::Property;
use crate::diagnosis::naming::{Cost, Namer, Sense};
use crate::diagnosis::quality::{ranks_of, who_all};
use crate::diagnosis::tallies::add;
use crate::units;

const HOST_WAITS: &[&str] = &["wait_at_nxn", "wait_at_barrier", "late_broadcast", "early_reduce"];
const DEVICE_WAITS: &[&str] = &["collective_wait"];

/// The processes that wait less than half as long as most do.
fn stragglers(waits: &BTreeMap<ProcessId, Nanos>) -> BTreeSet<ProcessId> {
    let mut sorted = Vec::from_iter(waits.values());
    sorted.sort_unstable();
    let usual = sorted.get(sorted.len() / 2).map_or(0, |ns| **ns);
    waits.iter().filter(|(_, ns)| **ns < usual / 2).map(|(process, _)| *process).collect()
}

impl Evidence<'_> {
    /// Whether `cost` is that of one of the `late` ranks, or of a process that is no rank, such as their data loaders.
    fn is_of(&self, late: &BTreeSet<ProcessId>, cost: &Cost) -> bool {
        let process = self.definitions.process_of(cost.0);
        (late.contains(&process) || self.worker(process).is_none()) && cost.1 != Activity::Unknown
    }

    /// A loader process that is the main cause works ahead and sets the pace, so it must gain all that was waited.
    fn charge_loader(&self, cuts: &mut [Cost], waited_ns: f64) {
        let is_loader = |cut: &&mut Cost| self.worker(self.definitions.process_of(cut.0)).is_none();
        if let Some(cut) = cuts.iter_mut().max_by(|a, b| a.2.total_cmp(&b.2)).filter(is_loader) {
            cut.2 = cut.2.max(waited_ns.min(self.work.on(cut.0, cut.1)));
        }
    }

    /// The proposal for the `late` ranks, which cause the properties of the kinds `waits`.
    fn hurry(
        &self,
        late: &BTreeSet<ProcessId>,
        (waits, sense): (&'static [&str], Sense),
        properties: &[Property],
        namer: &mut Namer,
    ) -> Option<Proposal> {
        let waited = || properties.iter().filter(|it| waits.contains(&it.kind));
        let own = |costs: &[Cost]| Vec::from_iter(costs.iter().copied().filter(|it| self.is_of(late, it)));
        let causes = Vec::from_iter(waited().flat_map(|it| own(&it.causes)));
        let cause = namer.causes(&causes, sense).into_iter().next()?;
        let (s, it) = if late.len() == 1 { ("s", "it") } else { ("", "them") };
        let text = format!(
            "{} keep{s} the others waiting, because {}. Make {it} as quick there as they are.",
            units::sentence_about(&who_all(late, self.definitions)),
            cause.text
        );
        let mut cuts = Vec::from_iter(waited().flat_map(|it| own(&it.cuts)));
        self.charge_loader(&mut cuts, waited().map(|it| it.most_for_a_thread() as f64).sum());
        let mut proposal = Proposal::new("straggler", text, cuts);
        // A system call says less than the function that makes it.
        proposal = if cause.kind == "compute" || cause.path.is_empty() {
            proposal.at_cause(&cause)
        } else {
            proposal.at(cause.path)
        };
        proposal.action.ranks = ranks_of(late.iter().copied(), self.definitions);
        Some(Proposal {
            spread: [0.7, 1.1],
            answers: waits,
            yields_to: &["bind", "threads", "neighbour"],
            ..proposal
        })
    }

    pub(super) fn hurry_host_straggler(
        &self,
        properties: &[Property],
        namer: &mut Namer,
    ) -> Option<Proposal> {
        self.calls().find(|call| self.definitions.functions[call.1].api() == Api::Gloo)?;
        let waits = self.workers().iter().map(|worker| (worker.process, worker.split.mpi_wait_ns)).collect();
        self.hurry(&stragglers(&waits), (HOST_WAITS, Sense::Excess), properties, namer)
    }

    /// A device computes while its collective waits, so the gain is the straggler's delay, and not the others' waits.
    pub(super) fn hurry_device_straggler(
        &self,
        properties: &[Property],
        namer: &mut Namer,
    ) -> Option<Proposal> {
        let (mut waits, mut delays) = (BTreeMap::new(), BTreeMap::<_, f64>::new());
        for (place, tally) in self.delays.device_collectives.settled().tallies {
            let process = self.definitions.process_of(place.thread);
            if tally.matched > 0 && self.worker(process).is_some() {
                add(waits.entry(process).or_default(), tally.wait_ns);
                *delays.entry(process).or_default() += tally.delay_ns;
            }
        }
        let late = stragglers(&waits);
        let (own, others): (Vec<_>, Vec<_>) =
            delays.into_iter().partition(|(process, _)| late.contains(process));
        // What any rank is late by now and then would stay.
        let jitter_ns = others.iter().map(|(_, ns)| ns).sum::<f64>() / others.len().max(1) as f64;
        let estimate_ns = own.iter().map(|(_, ns)| ns - jitter_ns).sum();
        Some(Proposal {
            estimate_ns,
            ..self.hurry(&late, (DEVICE_WAITS, Sense::Awaited), properties, namer)?
        })
    }
}
