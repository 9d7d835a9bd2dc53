//! The commands that have not been seen to end, and the collection of their times.
//!
//! Times are read when the program has waited anyway, so the layer needs no thread, and waits for nothing
//! that the program does not.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use super::driver::{self, Handle, query};
use super::queues::Queue;
use super::results::Results;
use super::watch::Watch;
use super::{lock, now, with_state};
use crate::record::Times;

/// A program that never waits still has its finished commands collected, once in this many enqueues.
const LOOK_EVERY: u32 = 64;
/// Bounds one look at an out-of-order queue, so that a long backlog does not make every call slow.
const MOST_UNFINISHED: usize = 32;
const IDLE_BACKLOGS_KEPT: usize = 8;
const PREFETCH_AHEAD: usize = 3;
/// From this many commands on, reading their times takes longer than waking once more.
const LONG_BACKLOG: usize = 32;

/// The process whose commands these are.
static OWNER: AtomicU32 = AtomicU32::new(0);
/// Held by the one thread that is collecting.
static COLLECTING: Mutex<()> = Mutex::new(());

/// Where a command's times will come from.
pub(super) enum Evidence {
    /// An event that the layer has a reference to.
    Held(Handle),
    Watched(Arc<Watch>),
}

pub(super) enum Progress {
    Unfinished,
    Failed,
    Ended(Times),
}

pub(super) struct Pending {
    pub command: u64,
    /// The ticks before and after its enqueue call.
    pub call: (u64, u64),
    pub evidence: Evidence,
}

/// What the program has just waited for.
#[derive(Clone, Copy)]
pub(super) enum Waited<'a> {
    /// These commands, in rising order.
    Commands(&'a [u64]),
    /// Every command of a queue whose enqueue had returned by these ticks.
    Queue { id: u32, began: u64 },
}

struct Backlog {
    queue: Queue,
    commands: VecDeque<Pending>,
}

#[derive(Default)]
pub(super) struct Backlogs {
    queues: Vec<Backlog>,
    since_look: u32,
    results: Results,
}

impl Backlogs {
    fn of(&mut self, queue: &Queue) -> &mut VecDeque<Pending> {
        let place =
            self.queues.iter().position(|backlog| backlog.queue.id == queue.id).unwrap_or_else(|| {
                self.queues.push(Backlog { queue: *queue, commands: VecDeque::new() });
                self.queues.len() - 1
            });
        &mut self.queues[place].commands
    }

    /// Gives whether it is time to look for finished commands.
    pub fn push(&mut self, queue: &Queue, pending: Pending) -> bool {
        self.of(queue).push_back(pending);
        self.since_look = self.since_look.saturating_add(1);
        self.since_look >= LOOK_EVERY
    }

    /// Keeps only the events that are still to be released. A forked child must not touch its parent's.
    pub fn forget_reader(&mut self) {
        let own = is_owner();
        self.results.read.retain(|_| own);
        for backlog in &mut self.queues {
            backlog.commands.retain(|pending| own && matches!(pending.evidence, Evidence::Held(_)));
        }
    }

    /// The command three quarters of the way along a long in-order backlog, as its event and its enqueue call.
    fn milestone(&self, queue: &Queue) -> Option<(Handle, (u64, u64))> {
        let Backlog { commands, .. } = self.queues.iter().find(|backlog| backlog.queue.id == queue.id)?;
        if queue.is_out_of_order() || commands.len() < LONG_BACKLOG {
            return None;
        }
        match commands[commands.len() * 3 / 4] {
            Pending { evidence: Evidence::Held(event), call, .. } => Some((event, call)),
            _ => None,
        }
    }

    /// Whether the layer has a reference to `event`.
    pub fn holds(&self, event: Handle) -> bool {
        let mut all = self.queues.iter().flat_map(|backlog| &backlog.commands);
        self.results.read.contains(&event)
            || all.any(|pending| matches!(pending.evidence, Evidence::Held(held) if held == event))
    }
}

/// The device's times for an event of a queue with profiling.
pub(super) unsafe fn device_times(event: Handle) -> Option<Times> {
    // SAFETY: the caller has a reference to the event.
    let time =
        |which| unsafe { query(driver::clGetEventProfilingInfo, event, driver::PROFILING_QUEUED + which) };
    // Some drivers answer 0 for a command that has not ended, in place of an error.
    let end = time(3).filter(|end| *end != 0)?;
    Some(Times::Device([time(0)?, time(1)?, time(2)?, end]))
}

impl Pending {
    fn progress(&self, waited_for: bool, results: &mut Results) -> Progress {
        let event = match &self.evidence {
            Evidence::Held(event) => *event,
            Evidence::Watched(watch) => return watch.progress(waited_for),
        };
        // SAFETY: the layer holds a reference, which it gives up only once the command has left the backlog.
        unsafe {
            let status = match waited_for {
                true => Some(driver::COMPLETE),
                false => query(driver::clGetEventInfo, event, driver::EVENT_EXECUTION_STATUS),
            };
            let progress = match status {
                Some(1..) => return Progress::Unfinished,
                Some(driver::COMPLETE) => match device_times(event) {
                    Some(times) => Progress::Ended(times),
                    None if waited_for => return self.progress(false, results),
                    None => Progress::Ended(Times::EndedBy(now())),
                },
                _ => Progress::Failed,
            };
            results.read.push(event);
            progress
        }
    }

    /// Records the command if it has ended, and gives whether the layer is done with it.
    fn settle(&self, queue: &Queue, waited_for: bool, results: &mut Results) -> bool {
        match self.progress(waited_for, results) {
            Progress::Unfinished => false,
            Progress::Failed => true,
            Progress::Ended(times) => {
                if !(waited_for && matches!(times, Times::Device(_))) {
                    results.stamp();
                }
                results.add(queue, self, times);
                true
            }
        }
    }

    /// The driver's thread wrote the event last, so asking about it would wait for that core's cache.
    fn prefetch(&self) {
        #[cfg(target_arch = "x86_64")]
        if let Evidence::Held(event) = self.evidence {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            for line in 0..5 {
                // SAFETY: a prefetch never faults, whatever its address.
                unsafe { _mm_prefetch(event.wrapping_add(64 * line) as *const i8, _MM_HINT_T0) }
            }
        }
    }
}

impl Backlog {
    fn collect(&mut self, waited: Waited, results: &mut Results) {
        let Self { queue, commands } = self;
        let waited_for = |pending: &Pending| match waited {
            Waited::Commands(commands) => commands.binary_search(&pending.command).is_ok(),
            Waited::Queue { id, began } => id == queue.id && pending.call.1 <= began,
        };
        if !queue.is_out_of_order() {
            while commands.pop_front_if(|first| first.settle(queue, waited_for(first), results)).is_some() {
                commands.get(PREFETCH_AHEAD).into_iter().for_each(Pending::prefetch);
            }
            return;
        }
        let mut unfinished = 0;
        commands.retain(|pending| {
            let waited_for = waited_for(pending);
            let settled =
                (waited_for || unfinished < MOST_UNFINISHED) && pending.settle(queue, waited_for, results);
            unfinished += usize::from(!settled);
            !settled
        });
        // Those behind a few stuck commands get their turn next time.
        if commands.len() > MOST_UNFINISHED {
            commands.rotate_left(MOST_UNFINISHED);
        }
    }
}

/// Every queue is looked at, because a command that was waited for may have waited for others.
fn collect(waited: Waited, may_release: bool) {
    let mut taken = with_state(|state| std::mem::take(&mut state.backlogs));
    taken.results.stamp();
    for backlog in &mut taken.queues {
        backlog.collect(waited, &mut taken.results);
        taken.results.flush();
    }
    if may_release {
        taken.results.release_events();
    }
    if taken.queues.len() > IDLE_BACKLOGS_KEPT {
        taken.queues.retain(|backlog| !backlog.commands.is_empty());
    }
    taken.since_look = 0;
    with_state(|state| {
        for newer in std::mem::replace(&mut state.backlogs, taken).queues {
            state.backlogs.of(&newer.queue).extend(newer.commands);
        }
    });
}

/// Collects after a wait that succeeded. It waits its turn, so that the times precede the call's return.
pub(super) fn collect_after(waited: Waited) {
    let _turn = lock(&COLLECTING);
    collect(waited, true);
}

/// Starts a wait for all of `queue`, which `began` at those ticks: collects most of a long backlog while the device
/// still runs the rest, so that little is left to do once it has finished. Their events are released only then,
/// because a release takes locks that the driver's threads need.
pub(super) fn collect_ahead(queue: &Queue, began: u64) {
    let Ok(turn) = COLLECTING.try_lock() else { return };
    let milestone = with_state(|state| state.backlogs.milestone(queue));
    // A command that another thread has added since is none that the program waits for.
    let Some((event, (enqueued, _))) = milestone.filter(|(_, call)| call.1 <= began) else { return };
    // SAFETY: only the holder of `turn` gives up the layer's reference, and this takes another before it lets go.
    let status = unsafe {
        driver::clRetainEvent(event);
        drop(turn);
        let status = driver::clWaitForEvents(1, &event);
        driver::clReleaseEvent(event);
        status
    };
    if status == driver::SUCCESS {
        let _turn = lock(&COLLECTING);
        collect(Waited::Queue { id: queue.id, began: enqueued }, false);
    }
}

/// Collects unless another thread is at it. A driver's callback may get here, and must not be kept waiting.
pub(super) fn collect_finished() {
    if let Ok(_turn) = COLLECTING.try_lock() {
        collect(Waited::Commands(&[]), true);
    }
}

/// Notes that this process uses OpenCL, and has its last commands collected when it exits.
pub(super) fn claim() {
    extern "C" fn last_look() {
        // A forked child may have been born with the state locked.
        if is_owner() {
            collect_finished();
        }
    }
    OWNER.store(std::process::id(), Ordering::Relaxed);
    driver::at_exit(last_look);
}

fn is_owner() -> bool {
    OWNER.load(Ordering::Relaxed) == std::process::id()
}
