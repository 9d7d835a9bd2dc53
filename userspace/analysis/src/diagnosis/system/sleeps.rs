//! Adds up the sleeps that other threads have ended, with their root causes.

use rustc_hash::FxHashMap;
use weft_model::{FlatMap, Sleep, SleepKind};
use weft_proto::*;

use crate::diagnosis::folded::rekey;
use crate::diagnosis::tallies::add;

/// What the report calls a sleep of `kind`, unless that is idle by design or has no thread for its cause.
pub(crate) fn wait_name(kind: SleepKind) -> Option<&'static str> {
    Some(match kind {
        SleepKind::Lock => "lock_contention",
        SleepKind::Gil => "gil_wait",
        SleepKind::Condition => "condition_wait",
        SleepKind::Join => "join_wait",
        SleepKind::EmptyPipe | SleepKind::FullPipe => "pipe_wait",
        SleepKind::Reply | SleepKind::EmptySocket | SleepKind::FullSocket => "socket_wait",
        _ => return None,
    })
}

/// What tells sleeps apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct SleepPlace {
    pub thread: ThreadId,
    pub kind: SleepKind,
    pub function: FunctionId,
    pub stack: StackId,
    pub object: NameId,
    pub waker: ThreadId,
}

#[derive(Default)]
pub(crate) struct SleepTally {
    pub count: u64,
    pub ns: Nanos,
    /// By index into [`crate::diagnosis::delays::Delays::causes`].
    pub costs: FlatMap<u32, f64>,
}

#[derive(Default)]
pub(crate) struct Sleeps {
    pub tallies: FxHashMap<SleepPlace, SleepTally>,
    /// How often a stack was sampled on a thread while another slept until that one woke it, or its device was idle.
    pub awaited: FxHashMap<(ThreadId, StackId), u64>,
}

impl Sleeps {
    /// Adds a sleep, whose causes have these `shares` of it.
    pub fn add(&mut self, sleep: &Sleep, shares: &[(u32, f64)]) {
        let Sleep { origin, kind, object, woken, .. } = *sleep;
        let ns = sleep.ns.saturating_add(sleep.wake_ns);
        let (thread, function, stack) = (origin.thread, origin.function, origin.stack);
        let tally =
            self.tallies.entry(SleepPlace { thread, kind, function, stack, object, waker: woken.thread });
        let tally = tally.or_default();
        tally.count += 1;
        add(&mut tally.ns, ns);
        shares.iter().for_each(|&(id, share)| *tally.costs.entry(id) += share * ns as f64);
    }

    /// `numbers` has the new index of each cause.
    pub fn fold(&mut self, folding: &Folding, numbers: &[u32]) {
        for tally in self.tallies.values_mut() {
            tally.costs.rekey(|id| Some(numbers[id as usize]), |sum, cost| *sum += cost);
        }
        let rename = |it: SleepPlace| SleepPlace {
            thread: folding.thread(it.thread),
            waker: folding.thread(it.waker),
            ..it
        };
        rekey(&mut self.tallies, rename, |sums, more| {
            add(&mut sums.count, more.count);
            add(&mut sums.ns, more.ns);
            sums.costs.absorb(more.costs, Some, |sum, cost| *sum += cost);
        });
        rekey(&mut self.awaited, |(thread, stack)| (folding.thread(thread), stack), add);
    }
}
