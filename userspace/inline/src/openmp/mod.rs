//! Records OpenMP regions, tasks and locks.
//!
//! A program can make millions of calls a second that do not wait. Once a thread calls such a function that often,
//! its calls are counted, and only those that turn out to take a while are logged.

mod locks;
pub mod pool;
mod regions;
mod tasks;

use weft_apis::{Function, OmpOp};
use weft_wire::log::{Cell, MAX_DEPTH, Mark};

pub use self::locks::{WAITERS, takes_word, try_function};
use crate::arch::{Args, Next, Stub};
use crate::call::{Open, Plain, Wrapper, enter_logged, leave_logged, on_thread};
use crate::cells::Cells;
use crate::ids::Ids;
use crate::session::{microseconds, now};
use crate::thread::Thread;

/// A function is hot once this many of a thread's calls have come within `HOT_US`.
const HOT_CALLS: u32 = 128;
const HOT_US: u64 = 5000;
/// A call of a hot function that takes less than this is counted.
const BRIEF_US: u64 = 4;
/// Tasks nest without limit. Deeper ones are counted, which leaves room for the calls that can wait for others.
const MAX_TASK_DEPTH: usize = MAX_DEPTH - 32;

/// How often a thread has lately called a function.
#[derive(Clone, Copy, Default)]
struct Heat {
    calls: u32,
    /// The low bits of the time of the first of them.
    since: u32,
}

pub struct Local {
    /// By function. OpenMP's come first in the tables.
    heat: Vec<Heat>,
    teams: Ids,
    /// A thread count for libomp's next region.
    pushed_threads: u32,
    lock: Cell<1>,
    /// The last task's body, and the two sides of its end.
    last_task: Option<(u64, [Mark; 2])>,
    forks: Cells<2, 16>,
    shares: Cells<1, 16>,
    tasks: Cells<0, 16>,
}

impl Local {
    /// `None` if there is no memory for it.
    pub fn new() -> Option<Self> {
        let count =
            weft_apis::functions().iter().take_while(|row| row.api() == weft_apis::Api::OpenMp).count();
        let mut heat = Vec::new();
        heat.try_reserve_exact(count).ok()?;
        heat.resize(count, Heat::default());
        let (teams, pushed_threads, lock, last_task, forks, shares, tasks) = Default::default();
        Some(Self { heat, teams, pushed_threads, lock, last_task, forks, shares, tasks })
    }

    #[inline(always)]
    fn is_hot(&self, function: u16) -> bool {
        self.heat.get(usize::from(function)).is_some_and(|heat| heat.calls > HOT_CALLS)
    }

    /// Notes a logged call of `function` at `time`.
    #[inline(always)]
    fn warm(&mut self, function: u16, time: u64) {
        let Some(heat) = self.heat.get_mut(usize::from(function)).filter(|it| it.calls <= HOT_CALLS) else {
            return;
        };
        let time = (time >> 10) as u32;
        if heat.calls == 0 || u64::from(time.wrapping_sub(heat.since)) > microseconds(HOT_US) >> 10 {
            *heat = Heat { calls: 0, since: time };
        }
        heat.calls += 1;
    }
}

impl Thread {
    /// Logs the entry of a call that is taken back and counted if it turns out to be hot and brief.
    #[inline(always)]
    fn begin_tentatively(&mut self, open: &mut Open, args: Args) -> Option<()> {
        let caller = args.caller();
        if self.log.depth() >= MAX_TASK_DEPTH {
            self.count(open.slot, caller);
            return None;
        }
        let site = self.admit(open.slot, caller)?;
        (open.sp, open.time) = (caller.sp, now());
        self.prepare(open)?;
        self.openmp.warm(open.slot.id, open.time);
        open.mark.write(self.openmp.is_hot(open.slot.id).then(|| self.log.mark(open.time)));
        self.write_entry(open, site);
        Some(())
    }

    /// Ends that call at `time`. Returns whether it was taken back, and is the caller's to count.
    #[inline(always)]
    fn end_tentative(&mut self, open: &Open, time: u64) -> bool {
        if !self.resume(open, time) {
            return false;
        }
        // SAFETY: `begin_tentatively` has written it.
        let mark = unsafe { open.mark.assume_init() }
            .filter(|_| time.wrapping_sub(open.time) < microseconds(BRIEF_US));
        let is_retracted = mark.is_some_and(|mark| self.log.retract_call(mark));
        match is_retracted {
            true => self.openmp.last_task = None,
            false => self.log.end(time, 0),
        }
        self.log.publish();
        is_retracted
    }
}

/// Hands out a loop's chunks, which never waits.
const CHUNK: Wrapper = Wrapper { enter: enter_chunk, leave: leave_logged::<Plain> };

fn enter_chunk(open: &mut Open, args: Args) -> Next {
    let slot = open.slot;
    let is_counted = on_thread(|thread| {
        thread.openmp.warm(slot.id, now());
        thread.openmp.is_hot(slot.id).then(|| thread.count(slot, args.caller()))
    });
    if is_counted.is_some() { Next::jump(slot.target) } else { enter_logged::<Plain>(open, args) }
}

/// The wrapper of `row`, and the stub that counts its calls once it is hot. A lock `can_try` if the runtime has a
/// function that takes it without waiting, and `is_word` as [`takes_word`] says.
pub fn wrapper(row: &Function, op: OmpOp, can_try: bool, is_word: bool) -> (Wrapper, Stub) {
    match op {
        OmpOp::Parallel | OmpOp::ForkCall => (regions::FORK, Stub::None),
        OmpOp::PushThreads => (regions::PUSH_THREADS, Stub::None),
        OmpOp::Acquire(_) if is_word => (locks::ACQUIRE, Stub::AcquireWord),
        OmpOp::Release(_) if is_word => (locks::RELEASE, Stub::ReleaseWord),
        OmpOp::Acquire(_) => (locks::ACQUIRE, if can_try { Stub::Acquire } else { Stub::None }),
        OmpOp::Release(_) => (locks::RELEASE, Stub::Release),
        OmpOp::TryLock => (Wrapper::poll::<locks::Try>(), Stub::None),
        OmpOp::Task | OmpOp::TaskWait => (tasks::CALL, Stub::None),
        OmpOp::Share if row.awaits_iterations() => (tasks::CALL, Stub::None),
        OmpOp::Share if row.never_waits() => (CHUNK, Stub::Count),
        OmpOp::Share | OmpOp::Barrier | OmpOp::Body => (Wrapper::logged::<Plain>(), Stub::None),
    }
}
