//! Keeps where each thread was when it ended: in which call, and at which place it was last seen.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use weft_model::{Call, Origin, Polls, Sample};
use weft_proto::*;

/// A run of failed polls is a wait if they take at least one part in this many of its time.
const POLLING_SHARE: u64 = 5;

/// A call that was not seen to return, or a run of failed polls.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct OpenCall {
    pub from: Nanos,
    pub to: Nanos,
    pub function: FunctionId,
    pub site: FrameId,
    pub stack: StackId,
}

impl OpenCall {
    fn new(Origin { time: from, function, site, stack, .. }: Origin, to: Nanos) -> Self {
        Self { from, to, function, site, stack }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Stop {
    pub call: Option<OpenCall>,
    pub syscall: Option<OpenCall>,
    /// Its last failed polls, and how many library calls it had made with them.
    pub polling: Option<(OpenCall, u64)>,
    pub last_sample: Option<(Nanos, StackId)>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Stops(pub(super) FxHashMap<ThreadId, Stop>);

impl Stops {
    /// Takes a call that is `partial`. Of those that end together, the innermost comes first.
    #[cold]
    pub fn call(&mut self, call: &Call, definitions: &Definitions) {
        let stop = self.0.entry(call.origin.thread).or_default();
        let kept = match definitions.functions[call.origin.function].api() {
            Api::Range => return,
            Api::Syscall => &mut stop.syscall,
            _ => &mut stop.call,
        };
        if kept.is_none_or(|kept| kept.to < call.exit) {
            *kept = Some(OpenCall::new(call.origin, call.exit));
        }
    }

    /// `calls` counts the thread's library calls, these polls included.
    pub fn polls(&mut self, polls: &Polls, calls: u64) {
        let polling = &mut self.0.entry(polls.origin.thread).or_default().polling;
        let run = polling.filter(|(_, earlier)| earlier.saturating_add(polls.count) == calls);
        let call = OpenCall { to: polls.end, ..run.map_or(OpenCall::new(polls.origin, 0), |run| run.0) };
        let is_waiting = polls.busy_ns >= (polls.end.saturating_sub(polls.origin.time)) / POLLING_SHARE;
        *polling = is_waiting.then_some((call, calls));
    }

    pub fn sample(&mut self, sample: &Sample) {
        self.0.entry(sample.thread).or_default().last_sample = Some((sample.time, sample.stack));
    }

    /// Adds those of a shard, whose threads no other has.
    pub fn absorb(&mut self, shard: Self, ids: &Translation, shift: &ClockShift) {
        let call = |OpenCall { from, to, function, site, stack }| OpenCall {
            from: shift.apply(from),
            to: shift.apply(to),
            function: ids.id(function),
            site: ids.id(site),
            stack: ids.id(stack),
        };
        let place = |(time, stack): (Nanos, StackId)| (shift.apply(time), ids.id(stack));
        self.0.extend(shard.0.into_iter().map(|(thread, stop)| {
            let stop = Stop {
                call: stop.call.map(call),
                syscall: stop.syscall.map(call),
                polling: stop.polling.map(|(polls, calls)| (call(polls), calls)),
                last_sample: stop.last_sample.map(place),
            };
            (ids.id(thread), stop)
        }));
    }

    pub fn fold(&mut self, folding: &Folding) {
        self.0.retain(|thread, _| !folding.threads.contains_key(thread));
    }
}
