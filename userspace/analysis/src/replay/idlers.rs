//! Finds when an idle thread, such as a heartbeat or a JVM's watcher, became ready to be woken.
//!
//! Such a thread waits again and again with a timeout. An earlier wake-up would have ended an earlier wait, so those
//! waits are one sleep to a replay. If they kept their length, whoever waits for its answer could never be faster.

use rustc_hash::FxHashMap;
use weft_model::Sleep;
use weft_proto::{FunctionId, Nanos, ThreadId};

use crate::diagnosis::activity::Activity;
use crate::timeline::Timelines;

/// A thread is idle if it spends all but one part in this many of its life in one system call, or without a CPU.
const IDLE_PARTS: u64 = 50;

pub(super) struct Idlers<'a> {
    timelines: &'a Timelines,
    /// By thread and system call, its time in anything else, if it idles in that call.
    busy_ns: FxHashMap<(ThreadId, FunctionId), Option<Nanos>>,
    /// When each thread went on after another had last woken it.
    resumed: FxHashMap<ThreadId, Nanos>,
}

impl<'a> Idlers<'a> {
    pub fn new(timelines: &'a Timelines) -> Self {
        Self { timelines, busy_ns: FxHashMap::default(), resumed: FxHashMap::default() }
    }

    /// When `sleep` begins, with the timed-out waits before it. Each thread's sleeps must come in order.
    pub fn start_of(&mut self, sleep: &Sleep) -> Nanos {
        let (thread, call, start) = (sleep.origin.thread, sleep.origin.function, sleep.origin.time);
        let Some(life) = self.timelines.lives.get(thread.index()) else { return start };
        let Some((born, died)) = life.span else { return start };
        let previous = self.resumed.insert(thread, sleep.resumed).unwrap_or(born);
        let busy_ns = self.busy_ns.entry((thread, call)).or_insert_with(|| {
            let idle =
                self.timelines.strands[life.strands.clone()].iter().filter(|strand| match strand.activity {
                    Activity::Blocked(function) => function == call && call.is_some(),
                    activity => matches!(activity, Activity::Preempted(_)),
                });
            let busy_ns = idle.fold(died - born, |rest, strand| rest.saturating_sub(strand.total_ns));
            (busy_ns <= (died - born) / IDLE_PARTS).then_some(busy_ns)
        });
        match *busy_ns {
            Some(busy_ns) if start.saturating_sub(previous) > busy_ns => previous + busy_ns,
            _ => start,
        }
    }
}
