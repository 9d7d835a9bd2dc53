//! Follows runs of failed polls, such as `MPI_Test` in a loop, and decides how much of each run is waiting.

use weft_proto::*;

use super::{Local, Peers};
use crate::output::*;
use crate::reorder::{Item, PendingSync};

/// Polls with less than this between them leave no room for work.
const TIGHT_POLL_NS: Nanos = 400;
/// What the recorder may take between one run of polls and the next.
const POLL_SEAM_NS: Nanos = 5_000;

/// The failed polls since a thread's last other call.
#[derive(Clone, Copy)]
pub(crate) struct Polling {
    pub origin: Origin,
    /// The span of the last tight loop.
    pub from: Nanos,
    pub to: Nanos,
    /// The time in polls before that loop.
    pub earlier_ns: Nanos,
}

impl<P: Peers> Local<P> {
    /// Extends the interval of a poll that has succeeded over the failed ones before it.
    pub(crate) fn add_failed_polls(
        &self,
        pending: &mut PendingSync,
        polling: Polling,
        definitions: &Definitions,
    ) {
        let entry = pending.origin.time;
        let gap = self.poll_gap(pending.origin.thread, definitions) + POLL_SEAM_NS;
        let seamless = entry.saturating_sub(polling.to) <= gap;
        pending.from = if seamless { polling.from.min(entry) } else { entry };
        let last = if seamless { 0 } else { polling.to - polling.from };
        pending.earlier = (polling.origin.time.min(pending.from), polling.earlier_ns + last);
    }

    /// The most that can lie between two polls of a loop that does nothing else.
    fn poll_gap(&self, id: ThreadId, definitions: &Definitions) -> Nanos {
        let thread = &self.threads[id.index()];
        let probed = definitions.processes[thread.process].lane() == Lane::Uprobe;
        TIGHT_POLL_NS
            + if probed { definitions.hosts[thread.host].probe_cost_ns.min(1_000_000) * 2 } else { 0 }
    }

    /// Notes failed polls from `origin` to `end`, and says whether they were a loop that does nothing else.
    pub(crate) fn note_polls(
        &mut self,
        origin: Origin,
        end: Nanos,
        count: u64,
        busy_ns: Nanos,
        definitions: &Definitions,
    ) -> bool {
        let gap = self.poll_gap(origin.thread, definitions);
        let thread = &mut self.threads[origin.thread.index()];
        let between = end - origin.time - busy_ns;
        let tight = between <= count.saturating_mul(gap);
        let polling = thread.polling.get_or_insert(Polling {
            origin,
            from: origin.time,
            to: origin.time,
            earlier_ns: 0,
        });
        let slept = std::mem::take(&mut thread.slept_ns);
        if tight && origin.time <= polling.to + gap + POLL_SEAM_NS {
            polling.to = polling.to.max(end);
        } else {
            // A loop that sleeps between its polls is waiting all the same.
            let idle = if tight { slept.min(origin.time - polling.to) } else { busy_ns + slept.min(between) };
            let earlier_ns = polling.earlier_ns + (polling.to - polling.from) + idle;
            let from = if tight { origin.time } else { end };
            (polling.from, polling.to) = (from, end);
            polling.earlier_ns = earlier_ns.min(from.saturating_sub(polling.origin.time));
        }
        tight
    }

    pub(crate) fn polls(
        &mut self,
        origin: Origin,
        end: Nanos,
        count: u64,
        busy_ns: Nanos,
        definitions: &Definitions,
    ) {
        let (id, busy_ns) = (origin.thread, busy_ns.min(end - origin.time));
        self.first_call(self.threads[id.index()].process, definitions);
        let counted = self.threads[id.index()].polling.map_or(0, |polling| polling.to);
        let tight = self.note_polls(origin, end, count, busy_ns, definitions);
        let from = if tight { origin.time.max(counted).min(end) } else { end - busy_ns };
        let thread = &mut self.threads[id.index()];
        let (misplaced_ns, sched) = (thread.since.unwrap_or(0).clamp(from, end) - from, thread.sched);
        thread.lost = false;
        self.cut_slice(id, from);
        self.cut_as(id, end, Scope::Call(origin.function), sched);
        let paused = self.process_mut(id).paused;
        self.buffer.push(Item::Polls(Polls { origin, end, count, busy_ns, misplaced_ns, paused }));
    }
}
