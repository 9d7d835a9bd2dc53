//! Both steps in one pass: the local model, with a matcher behind it.

use rustc_hash::FxHashSet;
use weft_proto::*;

use crate::in_use::InUse;
use crate::local::{Local, Peers, is_cut};
use crate::matching::{Matcher, Ranks};
use crate::mpi_event::MpiEvent;
use crate::output::*;
use crate::reorder::ReorderBuffer;

/// Matches each MPI event as it comes.
#[derive(Default)]
struct Matching {
    matcher: Matcher,
    /// Definitions may still change.
    is_live: bool,
    known_processes: usize,
}

impl Matching {
    fn find_ranks(&mut self, definitions: &Definitions) {
        self.known_processes = definitions.processes.bound();
        if self.is_live {
            self.matcher.ranks.find(definitions);
        }
    }
}

impl Peers for Matching {
    #[inline]
    fn push(&mut self, event: &MpiEvent, buffer: &mut ReorderBuffer, definitions: &Definitions) {
        self.matcher.push(event, buffer, definitions);
    }

    fn initialised(&mut self, definitions: &Definitions) {
        self.find_ranks(definitions);
    }
}

/// Everything that is still open in a trace, as of the last event.
#[derive(Default)]
pub struct Model(Local<Matching>);

/// Runs a model over the selected part of `trace`.
pub fn read(trace: &Trace, observer: &mut impl Observer) {
    let (mut model, definitions) = (Model::for_trace(trace), trace.definitions());
    trace.events().for_each(|event| model.push(&event, definitions, observer));
    model.finish(trace.span().1, definitions, observer);
}

impl Model {
    /// A model of a recording that began at `start`, and is still going on.
    pub fn live(start: Nanos) -> Self {
        Self(Local::new(start, Matching { is_live: true, ..Default::default() }))
    }

    /// A model for the selected events of `trace`.
    pub fn for_trace(trace: &Trace) -> Self {
        let matcher = Matcher::new(Ranks::of(trace, is_cut(trace)));
        Self(Local::for_trace(trace, |_| true, Matching { matcher, ..Default::default() }))
    }

    fn matcher(&mut self) -> (&mut Matcher, &mut ReorderBuffer) {
        (&mut self.0.peers.matcher, &mut self.0.buffer)
    }

    /// Collective calls whose other members could not be identified.
    pub fn unmatched_collectives(&self) -> u64 {
        self.0.peers.matcher.unmatched_collectives()
    }

    /// Takes the next event.
    #[inline]
    pub fn push(&mut self, event: &Event, definitions: &Definitions, observer: &mut impl Observer) {
        if self.0.peers.known_processes != definitions.processes.bound() {
            self.0.peers.find_ranks(definitions);
        }
        self.0.push(event, definitions);
        self.0.buffer.deliver(event.time, definitions, observer);
    }

    fn catch_up(&mut self, now: Nanos, definitions: &Definitions) {
        self.0.peers.find_ranks(definitions);
        self.0.catch_up(now, definitions);
    }

    /// Brings the results up to `now`, before which no event is still to come.
    pub fn advance(&mut self, now: Nanos, definitions: &Definitions, observer: &mut impl Observer) {
        self.catch_up(now, definitions);
        self.0.cut_slices(now);
        self.0.buffer.deliver(now, definitions, observer);
    }

    /// Ends all that is open at `end`, and gives the last results.
    pub fn finish(&mut self, end: Nanos, definitions: &Definitions, observer: &mut impl Observer) {
        self.0.finish(end, definitions);
        let (matcher, buffer) = self.matcher();
        matcher.finish(buffer, definitions);
        buffer.deliver(Nanos::MAX, definitions, observer);
    }

    /// Every living thread, as of the last event.
    pub fn status(&self, definitions: &Definitions) -> Vec<Status> {
        let complete = |(mut status, ops): (Status, _)| {
            let ranks = self.0.peers.matcher.awaited(&status, ops, definitions);
            status.waits_for.extend(ranks.into_iter().map(Peer::Rank));
            status.waits_for.sort();
            status.waits_for.dedup();
            status
        };
        self.0.status().map(complete).collect()
    }

    /// Notes that `processes` ended before `now`. When an MPI job's last rank has, its messages and
    /// collectives are settled as at the end of a trace.
    pub fn end_processes(&mut self, processes: &[ProcessId], now: Nanos, definitions: &Definitions) {
        self.catch_up(now, definitions);
        let (matcher, buffer) = self.matcher();
        matcher.end_processes(processes, buffer, definitions);
    }

    /// What may not be forgotten yet.
    pub fn in_use(&self) -> InUse {
        let (mut used, matcher) = (InUse::default(), &self.0.peers.matcher);
        self.0.mark(|process| !matcher.ranks.has_ended(process), &mut used);
        matcher.mark(&mut used);
        used
    }

    /// Forgets a communicator that is not in use.
    pub fn forget_communicator(&mut self, comm: CommId) {
        let (matcher, buffer) = self.matcher();
        matcher.forget_communicator(comm, buffer);
    }

    /// Gives up the messages and collectives that are open on `communicators`, and counts them as unmatched.
    pub fn abandon_communicators(&mut self, communicators: &FxHashSet<CommId>, definitions: &Definitions) {
        let (matcher, buffer) = self.matcher();
        matcher.abandon_messages(communicators, buffer, definitions);
        communicators.iter().for_each(|&comm| matcher.forget_communicator(comm, buffer));
    }

    /// Forgets the threads and processes that `folding` has replaced in `definitions`. None may be in use.
    pub fn fold(&mut self, folding: &Folding, definitions: &Definitions) {
        self.0.fold(folding, definitions);
        self.0.peers.matcher.fold(folding);
    }
}
