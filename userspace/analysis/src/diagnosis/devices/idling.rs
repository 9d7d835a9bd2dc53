//! Finds the gaps between a device's commands, and says why the command after each had not started sooner.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use weft_model::{Command, Origin, Wait};
use weft_proto::*;

use super::{busy_run, is_staged};
use crate::diagnosis::activity::Activity;
use crate::diagnosis::folded::rekey;
use crate::diagnosis::naming::Cost;
use crate::diagnosis::tallies::add;

/// A host that enqueues this soon after its last enqueue does little else. A command takes less than this to start.
const LAUNCH_NS: Nanos = 200_000;
/// A host that enqueues this soon after a wait would have kept the device busy without that wait.
const AFTER_WAIT_NS: Nanos = 1_000_000;
/// A wait that ended this near to a gap's start was for the device's last command.
const DRAINED_NS: Nanos = 20_000;
const RECENT_WAITS: usize = 16;

/// Why a device was idle.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Reason {
    /// The host was enqueueing commands, more slowly than the device ran them.
    Launch,
    /// The host was doing something else.
    Host,
    /// The host had just waited for the device to run out of commands.
    Synchronisation,
    /// The driver was staging a copy of pageable memory.
    Pageable,
    /// The next command had long been enqueued, and the driver had not started it.
    Queued,
}

impl Reason {
    /// Its spelling in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Launch => "launch",
            Self::Host => "host",
            Self::Synchronisation => "synchronisation",
            Self::Pageable => "pageable",
            Self::Queued => "queued",
        }
    }
}

/// What tells gaps apart. The call is the wait for [`Reason::Synchronisation`], and otherwise the next enqueue.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct GapPlace {
    pub thread: ThreadId,
    pub device: u32,
    pub reason: Reason,
    pub function: FunctionId,
    pub site: FrameId,
    pub stack: StackId,
}

pub(crate) struct Gap {
    pub place: GapPlace,
    pub from: Nanos,
    pub ns: Nanos,
    /// When the host began the next enqueue, or `from` if it had by then.
    pub enqueued: Nanos,
}

/// Time by the thread and the activity that it is blamed on.
pub(crate) type Blame = FxHashMap<(ThreadId, Activity), f64>;

pub(super) fn add_blame(blame: &mut Blame, costs: impl IntoIterator<Item = Cost>) {
    costs.into_iter().for_each(|(thread, activity, ns)| *blame.entry((thread, activity)).or_default() += ns);
}

pub(crate) fn costs_of(blame: &Blame) -> impl Iterator<Item = Cost> {
    blame.iter().map(|(&(thread, activity), &ns)| (thread, activity, ns))
}

pub(super) fn fold_blame(blame: &mut Blame, folding: &Folding) {
    rekey(
        blame,
        |(thread, activity)| (folding.thread(thread), activity.folded(folding)),
        |sum, ns| *sum += ns,
    );
}

#[derive(Default)]
pub(crate) struct GapTally {
    pub count: u64,
    pub ns: Nanos,
    pub blame: Blame,
}

struct Device {
    busy_until: Nanos,
    last_enqueue: Nanos,
}

#[derive(Default)]
pub(crate) struct Idling {
    devices: FxHashMap<(ProcessId, u32), Device>,
    /// The call and the end of each process's last waits for a device.
    waits: FxHashMap<ProcessId, VecDeque<(Origin, Nanos)>>,
    pub tallies: FxHashMap<GapPlace, GapTally>,
}

impl Idling {
    pub fn wait(&mut self, wait: &Wait, definitions: &Definitions) {
        let waits = self.waits.entry(definitions.process_of(wait.origin.thread)).or_default();
        waits.truncate(RECENT_WAITS);
        waits.push_front((wait.origin, wait.to));
    }

    /// The parts of the gap before `command`, as far as that lies after `floor`.
    pub fn gaps_before(
        &mut self,
        command: &Command,
        floor: Nanos,
        definitions: &Definitions,
    ) -> [Option<Gap>; 2] {
        let Some(run) = busy_run(command) else { return [None, None] };
        let (call, number) = (command.origin, definitions.queues[command.queue].device);
        let process = definitions.process_of(call.thread);
        let first = Device { busy_until: run.start, last_enqueue: call.time };
        let device = self.devices.entry((process, number)).or_insert(first);
        let (from, stretch) = (device.busy_until.max(floor), call.time.saturating_sub(device.last_enqueue));
        (device.busy_until, device.last_enqueue) = (device.busy_until.max(run.end), call.time);
        if run.start <= from || command.paused {
            return [None, None];
        }
        // A command whose launch is not in the trace was enqueued before that began.
        let was_seen = definitions.functions[call.function].role() == Role::Enqueue;
        let enqueued = if was_seen { call.time.clamp(from, run.start) } else { from };
        let drained = |(_, end): &&(Origin, Nanos)| end.abs_diff(from) <= DRAINED_NS;
        let wait = self.waits.get(&process).and_then(|waits| waits.iter().find(drained));
        let (reason, blamed) = match wait {
            _ if enqueued == from => (Reason::Launch, call),
            Some((wait, _)) if enqueued - from < AFTER_WAIT_NS => (Reason::Synchronisation, *wait),
            None if stretch.min(enqueued - from + LAUNCH_NS / 2) < LAUNCH_NS => (Reason::Launch, call),
            _ => (Reason::Host, call),
        };
        let gap = |reason, Origin { function, site, stack, .. }, from, to: Nanos| {
            let place = GapPlace { thread: call.thread, device: number, reason, function, site, stack };
            (from < to).then(|| Gap { place, from, ns: to - from, enqueued })
        };
        let slow_start = match is_staged(command, definitions) {
            true => Some(Reason::Pageable),
            false => (run.start - enqueued >= LAUNCH_NS).then_some(Reason::Queued),
        };
        match slow_start {
            Some(second) => [gap(reason, blamed, from, enqueued), gap(second, call, enqueued, run.start)],
            None => [gap(reason, blamed, from, run.start), None],
        }
    }

    /// Adds a gap, which has these causes.
    pub fn add(&mut self, gap: &Gap, costs: impl IntoIterator<Item = Cost>) {
        let tally = self.tallies.entry(gap.place).or_default();
        tally.count += 1;
        add(&mut tally.ns, gap.ns);
        add_blame(&mut tally.blame, costs);
    }

    pub fn fold(&mut self, folding: &Folding) {
        self.devices.retain(|(process, _), _| !folding.processes.contains_key(process));
        self.waits.retain(|process, _| !folding.processes.contains_key(process));
        self.tallies.values_mut().for_each(|tally| fold_blame(&mut tally.blame, folding));
        let rename = |place: GapPlace| GapPlace { thread: folding.thread(place.thread), ..place };
        rekey(&mut self.tallies, rename, |sums, more| {
            add(&mut sums.count, more.count);
            add(&mut sums.ns, more.ns);
            add_blame(&mut sums.blame, costs_of(&more.blame));
        });
    }
}
