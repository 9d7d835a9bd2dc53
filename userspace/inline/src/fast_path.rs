//! The wrappers' path for a call like those before it: the same site, communicator and datatype, with room in the log.
//!
//! It checks all that first, and then writes in one step, so the compiler keeps it in registers. If a check fails,
//! the general wrapper takes the call.

use weft_wire::log::{Cell, Finished};

use crate::arch::{Args, Next};
use crate::call::{Logged, Open, Wrapper, log_entry, log_exit, on_thread};
use crate::mpi::Local;
use crate::session::ticks;
use crate::thread::{self, Thread};

/// A kind of call that has a fast path.
pub trait Fast: Logged {
    /// Logs the entry with [`Entry::write`], and does what [`Logged::entered`] would. `None` if it has done nothing.
    fn try_enter(entry: Entry, mpi: &mut Local, open: &mut Open, args: Args) -> Option<()>;

    /// Does what [`Logged::returned`] would for a call that has succeeded. On `None`, `returned` must do the rest.
    #[inline(always)]
    fn try_return(_: &mut Finished, _: &mut Local, _: &mut Open, _: Args) -> Option<()> {
        Some(())
    }
}

/// The entry of a call from a known site, which has yet to be written.
pub struct Entry<'a> {
    log: &'a mut weft_wire::log::Log,
    site: &'a Cell<0>,
}

impl Entry<'_> {
    /// Writes it, with the event of what the call starts, unless the log needs more than that.
    #[inline(always)]
    pub fn write<const N: usize>(
        self,
        open: &mut Open,
        event: Option<(&mut Cell<N>, [u64; N])>,
    ) -> Option<()> {
        open.time = ticks()?;
        self.log.try_begin_call(self.site, open.slot.id, open.sp, open.time, event)
    }
}

impl Wrapper {
    pub const fn fast<F: Fast>() -> Self {
        Self { enter: enter::<F>, leave: leave::<F> }
    }
}

/// Runs `work` on the calling thread's state, if that is up to date and this step is not one that the meter times.
#[inline(always)]
fn on_ready_thread(work: impl FnOnce(&mut Thread) -> Option<()>) -> Option<()> {
    // As in `on_thread`, a parameter is known not to alias the log's bytes.
    #[inline]
    fn counted(thread: &mut Thread, work: impl FnOnce(&mut Thread) -> Option<()>) -> Option<()> {
        (!thread.meter.is_due()).then_some(())?;
        work(thread).map(|()| thread.meter.count())
    }
    counted(&mut *thread::up_to_date()?, work)
}

#[inline(always)]
fn try_enter<F: Fast>(thread: &mut Thread, open: &mut Open, args: Args) -> Option<()> {
    let slot = open.slot;
    (!thread.has_new_orders() && !thread.only_counts(slot) && thread.polls.is_empty()).then_some(())?;
    let caller = match thread.binding {
        Some((id, fortran_caller)) if id == slot.id => fortran_caller,
        Some(_) => return None,
        None => args.caller(),
    };
    open.sp = caller.sp;
    let site = thread.sites.known(slot, caller)?;
    F::try_enter(Entry { log: &mut thread.log, site }, &mut thread.mpi, open, args)?;
    thread.binding = None;
    Some(())
}

/// Leaves the exit's time in `time`, if it gets as far as reading the clock.
#[inline(always)]
fn try_leave<F: Fast>(
    Thread { log, polls, mpi, .. }: &mut Thread,
    open: &mut Open,
    args: Args,
    result: u64,
    time: &mut Option<u64>,
) -> Option<()> {
    (result as i32 == 0 && polls.is_empty()).then_some(())?;
    log.try_end_call(
        open.sp,
        *time.insert(ticks()?),
        #[inline(always)]
        |finished| F::try_return(finished, mpi, open, args),
    )
}

fn enter<F: Fast>(open: &mut Open, args: Args) -> Next {
    #[inline(never)]
    fn in_general<F: Fast>(open: &mut Open, args: Args) -> Next {
        // The meter must time the path that the other calls take.
        let recorded = on_thread(|thread| {
            let done = if thread.meter.is_timing() { try_enter::<F>(thread, open, args) } else { None };
            done.or_else(|| log_entry::<F>(thread, open, args))
        });
        open.proceed(recorded.is_some())
    }
    let done = on_ready_thread(
        #[inline(always)]
        |thread| try_enter::<F>(thread, open, args),
    );
    if done.is_some() { open.proceed(true) } else { in_general::<F>(open, args) }
}

fn leave<F: Fast>(open: &mut Open, args: Args, result: u64) {
    #[inline(never)]
    fn in_general<F: Fast>(open: &mut Open, args: Args, result: u64, mut time: Option<u64>) {
        on_thread(|thread| {
            let is_timing = thread.meter.is_timing();
            let done = is_timing.then(|| try_leave::<F>(thread, open, args, result, &mut time)).flatten();
            done.or_else(|| log_exit::<F>(thread, open, args, result, time))
        });
    }
    let mut time = None;
    let done = on_ready_thread(
        #[inline(always)]
        |thread| try_leave::<F>(thread, open, args, result, &mut time),
    );
    if done.is_none() {
        in_general::<F>(open, args, result, time);
    }
}
