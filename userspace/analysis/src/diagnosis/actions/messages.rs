//! Remedies for how data moves: sends and device transfers that block, and many small messages.

use weft_model::WaitKind;
use weft_proto::*;

use super::{Proposal, at, scaled};
use crate::diagnosis::activity::{Activity, ratio};
use crate::diagnosis::evidence::Evidence;
use crate::diagnosis::findings::Property;
use crate::units;

/// Packing is worth it if this share of the small messages could travel with the one before.
const LEAST_PACKED: f64 = 0.5;

impl Evidence<'_> {
    pub(super) fn send_without_blocking(&self, properties: &[Property]) -> Option<Proposal> {
        let waits = || properties.iter().filter(|property| property.kind == WaitKind::LateReceiver.name());
        let blocking =
            || waits().filter(|it| ["MPI_Send", "MPI_Ssend"].contains(&it.name.trim_end_matches("_c")));
        let [all_ns, blocking_ns] =
            [waits().map(|it| it.cost() as f64).sum::<f64>(), blocking().map(|it| it.cost() as f64).sum()];
        // The replay lifts every wait for a receiver, so it shows this change only if nearly all are in such calls.
        let longest = blocking().max_by_key(|it| it.cost()).filter(|_| blocking_ns >= 0.8 * all_ns)?;
        let text = format!(
            "Start the {}{} with MPI_Isend, and wait for it only where its buffer is needed again: it stands still until the receive is posted.",
            longest.name,
            at(&longest.path)
        );
        let mut proposal = Proposal::new("overlap", text, Vec::new()).at(longest.path.clone());
        proposal.change.without_wait = Some(WaitKind::LateReceiver);
        proposal.action.ranks = longest.ranks(self.definitions);
        let estimate_ns = blocking().map(|waits| waits.most_for_a_thread() as f64).sum();
        Some(Proposal {
            estimate_ns,
            spread: [0.7, 1.05],
            answers: &["late_receiver"],
            yields_to: &["bind", "threads", "neighbour"],
            ..proposal
        })
    }

    pub(super) fn pack_messages(&self, small: &Property) -> Option<Proposal> {
        let sent = self
            .sums
            .tallies
            .messages
            .iter()
            .filter(|((process, _, is_sent), _)| *is_sent && self.worker(*process).is_some());
        let [count, repeats] =
            sent.fold([0, 0], |[count, repeats], (_, it)| [count + it.small, repeats + it.repeats]);
        let packed = Some(ratio(repeats, count)).filter(|share| *share >= LEAST_PACKED)?;
        // By thread and function: how many calls there were, and how many of those were small.
        let mut calls = std::collections::BTreeMap::<_, [u64; 2]>::new();
        for (thread, function, _, tally) in
            self.calls().filter(|call| self.definitions.functions[call.1].api() == Api::Mpi)
        {
            let [all, small] = calls.entry((thread, function)).or_default();
            (*all, *small) = (all.saturating_add(tally.count), small.saturating_add(tally.small));
        }
        let cuts = calls.into_iter().map(|((thread, function), [all, small])| {
            let activity = Activity::Library(function);
            let small_ns = self.work.on(thread, activity) * ratio(small, all);
            (thread, activity, (small_ns - self.overhead_in(thread, small)) * packed)
        });
        let text = format!(
            "Pack the small messages{} into one for each peer: {} of under 1 kB follow each other, {} at a time.",
            at(&small.path),
            units::count(count),
            units::count(count / (count - repeats).max(1))
        );
        Some(Proposal {
            estimate_ns: small.most_for_a_thread() as f64 * packed,
            // The code around each call goes too.
            spread: [0.7, 1.3],
            answers: &["small_messages", "low_efficiency"],
            ..Proposal::new("batch", text, cuts.filter(|cut| cut.2 > 0.0).collect()).at(small.path.clone())
        })
    }

    /// A transfer can hide only behind the work that the host now does while its device is `idle`.
    pub(super) fn transfer_without_blocking(&self, (blocking, idle): (&Property, &Property)) -> Proposal {
        let how = match blocking.name.starts_with("cl") {
            true => "pass CL_FALSE as the blocking flag",
            false => "use the asynchronous call on pinned memory",
        };
        let text = format!(
            "Let the host work during the {}{}: {how}, and wait only where the data is needed.",
            blocking.name,
            at(&blocking.path)
        );
        let cuts = scaled(blocking.cuts.clone(), ratio(idle.cost(), blocking.cost()).min(1.0));
        Proposal {
            spread: [0.6, 1.1],
            answers: &["blocking_transfers", "device_idle", "device_wait"],
            ..Proposal::new("overlap", text, cuts).at(blocking.path.clone())
        }
    }
}
