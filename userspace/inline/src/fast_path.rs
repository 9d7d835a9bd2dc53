//! The wrappers' path for a call like those before it: the same site, communicator and datatype, with room in the log.
//!
//! It checks all that first, and then writes without calling anything, so the compiler keeps it in registers. If a
//! check fails, nothing has changed, and the general wrapper takes the call.

use weft_wire::log::Cell;

use crate::arch::{Args, Next};
use crate::call::{Logged, Open, Wrapper, leave_logged, log_entry, log_exit, on_thread};
use crate::session::ticks;
use crate::thread::{self, Thread};

/// A kind of call whose entry has a fast path.
pub trait FastEntry: Logged {
    /// Logs the entry with [`Entry::write`], and does what [`Logged::entered`] would. `None` if it has done nothing.
    fn try_enter(entry: Entry, mpi: &mut crate::mpi::Local, open: &mut Open, args: Args) -> Option<()>;
}

/// A kind of call that writes no event of its own when it has succeeded.
pub trait FastExit: FastEntry {
    /// Whether [`Self::try_return`] is worth reading the clock for.
    #[inline(always)]
    fn may_return() -> bool {
        true
    }

    /// Does what [`Logged::returned`] would. `None` if it has done nothing.
    #[inline(always)]
    fn try_return(_: &mut Open, _: Args) -> Option<()> {
        Some(())
    }
}

/// The entry of a call from a known site, which has yet to be written.
pub struct Entry<'a> {
    log: &'a mut weft_wire::log::Log,
    site: &'a Cell<0>,
    sp: u64,
}

impl Entry<'_> {
    /// Writes it, with the event of what the call starts, unless the log needs more than that.
    #[inline(always)]
    pub fn write<const N: usize>(
        self,
        open: &mut Open,
        event: Option<(&mut Cell<N>, [u64; N])>,
    ) -> Option<()> {
        (open.sp, open.time) = (self.sp, ticks()?);
        self.log.try_begin_call(self.site, open.slot.id, open.sp, open.time, event)
    }
}

impl Wrapper {
    pub const fn fast_entry<F: FastEntry>() -> Self {
        Self { enter: enter::<F>, leave: leave_logged::<F> }
    }

    pub const fn fast<F: FastExit>() -> Self {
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
fn try_enter<F: FastEntry>(thread: &mut Thread, open: &mut Open, args: Args) -> Option<()> {
    let slot = open.slot;
    (!thread.has_new_orders() && !thread.only_counts(slot) && thread.polls.is_empty()).then_some(())?;
    let fortran_caller = thread.binding.filter(|(id, _)| *id == slot.id).map(|(_, caller)| caller);
    let caller = fortran_caller.unwrap_or(args.caller());
    let site = thread.sites.known(slot, caller)?;
    F::try_enter(Entry { log: &mut thread.log, site, sp: caller.sp }, &mut thread.mpi, open, args)?;
    if fortran_caller.is_some() {
        thread.binding = None;
    }
    Some(())
}

#[inline(always)]
fn try_leave<F: FastExit>(thread: &mut Thread, open: &mut Open, args: Args, result: u64) -> Option<()> {
    (result as i32 == 0 && thread.polls.is_empty() && F::may_return()).then_some(())?;
    let (sp, time) = (open.sp, ticks()?);
    thread.log.try_end_call(
        sp,
        time,
        #[inline(always)]
        || F::try_return(open, args),
    )
}

fn enter<F: FastEntry>(open: &mut Open, args: Args) -> Next {
    #[inline(never)]
    fn in_general<F: FastEntry>(open: &mut Open, args: Args) -> Next {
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

fn leave<F: FastExit>(open: &mut Open, args: Args, result: u64) {
    #[inline(never)]
    fn in_general<F: FastExit>(open: &mut Open, args: Args, result: u64) {
        on_thread(|thread| {
            let done =
                if thread.meter.is_timing() { try_leave::<F>(thread, open, args, result) } else { None };
            done.or_else(|| log_exit::<F>(thread, open, args, result))
        });
    }
    let done = on_ready_thread(
        #[inline(always)]
        |thread| try_leave::<F>(thread, open, args, result),
    );
    if done.is_none() {
        in_general::<F>(open, args, result);
    }
}
