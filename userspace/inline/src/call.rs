//! What happens before and after each wrapped call. Each kind of call has its own pair of functions, made here from
//! a [`Logged`] or a [`Poll`], so that none of them branches on what another kind needs.

use std::mem::MaybeUninit;

use weft_wire::handshake::Unrecorded;
use weft_wire::log::{Cell, Mark};
use weft_wire::note::Slice;

use crate::arch::{Args, Caller, Frame, Next};
use crate::session::{KeepErrno, now};
use crate::sites::SiteId;
use crate::slot::{self, Returns, Slot};
use crate::thread::{self, Thread};
use crate::{mapping, mpi, plan, redirect, sandbox};

/// What a wrapper keeps while the real function runs. Each kind writes only the fields that it reads.
#[repr(C)]
pub struct Open {
    pub slot: &'static Slot,
    /// The caller's stack pointer, by which the log knows the call.
    pub sp: u64,
    /// When it began.
    pub time: u64,
    pub caller: MaybeUninit<Caller>,
    /// Where its records begin, if they may be taken back.
    pub mark: MaybeUninit<Option<Mark>>,
    /// The cell of locks, as it was before those records.
    pub lock_cell: MaybeUninit<Cell<1>>,
    pub region: MaybeUninit<Option<plan::Region>>,
    pub mpi: MaybeUninit<mpi::Pending>,
}

/// The two halves of a wrapper.
#[derive(Clone, Copy)]
pub struct Wrapper {
    pub enter: fn(&mut Open, Args) -> Next,
    pub leave: fn(&mut Open, Args, u64),
}

/// Called by the thunk `index` before the real function.
pub unsafe extern "C" fn enter(index: u32, frame: *mut Frame) -> Next {
    // SAFETY: only a thunk calls this, with its own index and frame. The fields not written here may be unset.
    let (open, args) = unsafe {
        let open = (*frame).open.as_mut_ptr();
        (&raw mut (*open).slot).write(slot::get(index as usize));
        (&raw mut (*open).sp).write(0);
        (&raw mut (*open).time).write(0);
        (&mut *open, Args::of(frame))
    };
    (open.slot.wrapper.enter)(open, args)
}

/// Called by a thunk after the real function. Returns `result`.
pub unsafe extern "C" fn leave(frame: *mut Frame, result: u64) -> u64 {
    // SAFETY: only a thunk calls this, with the frame that `enter` filled.
    let (args, open) = unsafe { (Args::of(frame), (*frame).open.assume_init_mut()) };
    (open.slot.wrapper.leave)(open, args, result);
    result
}

/// Runs `work` on the calling thread's state, if it is recorded, and measures that.
#[inline(always)]
pub fn on_thread<T>(work: impl FnOnce(&mut Thread) -> Option<T>) -> Option<T> {
    // Only as a parameter is the state known not to alias the log's bytes, so that it can stay in registers.
    #[inline]
    fn measured<T>(thread: &mut Thread, work: impl FnOnce(&mut Thread) -> Option<T>) -> Option<T> {
        thread.meter.start();
        let result = work(thread);
        thread.meter.stop(&thread.log);
        result
    }
    measured(&mut *thread::current()?, work)
}

impl Thread {
    /// Who made the call: for a Fortran binding's C function, the caller of the binding.
    #[inline(always)]
    pub fn caller(&mut self, slot: &Slot, args: Args) -> Caller {
        match self.binding {
            Some((id, user)) if id == slot.id => {
                self.binding = None;
                user
            }
            _ => args.caller(),
        }
    }

    /// Whether the recorder's budget has the calls of `slot` only counted.
    #[inline(always)]
    pub fn only_counts(&self, slot: &Slot) -> bool {
        self.control & slot.budget_bit != 0
    }

    /// Counts a call of `slot` that is not logged, unless it is the runtime's own.
    #[inline(always)]
    pub fn count(&mut self, slot: &Slot, caller: Caller) {
        if self.sites.find(&self.log, slot, caller, false).is_some() {
            self.log.header().count(slot.id, 0);
        }
    }

    /// Counts a Fortran call that never came to its C function.
    #[cold]
    fn count_bypass(&mut self, slot: &Slot) {
        self.log.header().count(slot.id, 0);
        if slot.row.communicates() && !std::mem::replace(&mut self.has_bypassed, true) {
            let _errno = KeepErrno::new();
            mapping::report(Unrecorded::Bypassed, thread::id());
        }
    }

    /// The site of a call that is to be logged. Any other call of the program's is counted here.
    #[inline(always)]
    pub fn admit(&mut self, slot: &Slot, caller: Caller) -> Option<SiteId> {
        if self.only_counts(slot) {
            std::hint::cold_path();
            self.count(slot, caller);
            return None;
        }
        self.sites.find(&self.log, slot, caller, true)
    }

    /// Readies the log for a call that begins at `open.sp` and `open.time`. With no room for it, it is counted.
    #[inline(always)]
    pub fn prepare(&mut self, open: &Open) -> Option<()> {
        self.polls.flush(&mut self.log);
        if !self.log.prepare(open.sp, open.time) {
            self.log.header().count(open.slot.id, 0);
            return None;
        }
        Some(())
    }

    /// Writes the entry of that call.
    #[inline(always)]
    pub fn write_entry(&mut self, open: &Open, site: SiteId) {
        self.sites.write_entry(&mut self.log, site, open.time);
        self.log.opened(open.sp, Slice::Call { function: open.slot.id });
    }

    /// Logs the entry of a call, unless it is not the program's or is only counted.
    #[inline(always)]
    pub fn begin(&mut self, open: &mut Open, args: Args) -> Option<()> {
        let caller = self.caller(open.slot, args);
        let site = self.admit(open.slot, caller)?;
        (open.sp, open.time) = (caller.sp, now());
        self.prepare(open)?;
        self.write_entry(open, site);
        Some(())
    }

    /// Whether the call is still open in the log. It is not if a fibre has moved it to another thread.
    #[inline(always)]
    pub fn resume(&mut self, open: &Open, time: u64) -> bool {
        self.polls.flush(&mut self.log);
        self.log.return_to(open.sp, time)
    }
}

/// The error code in a call's result.
#[inline(always)]
fn error_code(slot: &Slot, result: u64) -> i32 {
    /// A call that returns a null object has this code. Its own is not read, and no code of OpenCL's is positive.
    const NULL_OBJECT: i32 = 1;
    match slot.returns {
        Returns::Code => result as i32,
        Returns::Nothing => 0,
        Returns::Object => NULL_OBJECT * i32::from(result == 0),
    }
}

/// A kind of call that is logged with its entry and its exit.
#[allow(unused_variables)]
pub trait Logged {
    /// Writes what the call starts, after its entry.
    #[inline(always)]
    fn entered(thread: &mut Thread, open: &mut Open, args: Args) {}

    /// Does what is weft's own work, before the exit's time is read.
    #[inline(always)]
    fn returning(thread: &mut Thread, open: &mut Open, args: Args, succeeded: bool) {}

    /// Writes what the call has finished, before its exit.
    #[inline(always)]
    fn returned(thread: &mut Thread, open: &mut Open, args: Args, time: u64, succeeded: bool) {}
}

/// A kind of call that is logged only if it finds something.
pub trait Poll {
    /// Keeps what the call may change.
    fn before(thread: &mut Thread, open: &mut Open, args: Args);
    /// Whether it has found something, or failed.
    fn is_news(open: &Open, args: Args, result: u64) -> bool;
    /// Writes what it has found, before its exit.
    fn found(thread: &mut Thread, open: &mut Open, args: Args, time: u64);
    /// Lets go of what `before` kept.
    fn after(thread: &mut Thread, open: &mut Open);
}

/// A call that is only timed.
pub struct Plain;

impl Logged for Plain {}

impl Wrapper {
    /// For a function that is not recorded, but has to pass through the OpenCL layer.
    pub const BYPASS: Self = Self::at_entry(|open, _| Next::jump(open.slot.target));

    /// For `prctl` or `syscall`, which may install a seccomp filter.
    pub const SANDBOX: Self = Self::at_entry(|open, args| {
        sandbox::watch(open.slot.kind, args);
        Next::jump(open.slot.real)
    });

    /// For a Fortran binding: it notes the call's site, for the C function that it leads to.
    pub const BINDING: Self = Self {
        enter: |open, args| {
            let (slot, caller) = (open.slot, args.caller());
            let is_programs = caller.program_site().is_some_and(|site| !redirect::is_in_binding(site));
            let Some(mut thread) = thread::current().filter(|_| is_programs) else {
                return Next::jump(slot.real);
            };
            thread.binding = Some((slot.id, caller));
            Next::call(slot.real, slot.args)
        },
        leave: |open, _, _| {
            if let Some(mut thread) = thread::current()
                && thread.binding.take().is_some()
            {
                thread.count_bypass(open.slot);
            }
        },
    };

    /// A wrapper that always jumps to its function, and so never sees it return.
    pub const fn at_entry(enter: fn(&mut Open, Args) -> Next) -> Self {
        Self { enter, leave: |_, _, _| {} }
    }

    pub const fn logged<L: Logged>() -> Self {
        Self { enter: enter_logged::<L>, leave: leave_logged::<L> }
    }

    pub const fn poll<P: Poll>() -> Self {
        Self { enter: enter_poll::<P>, leave: leave_poll::<P> }
    }
}

impl Open {
    /// Goes on to the real function, and comes back to the wrapper if `is_recorded`.
    #[inline(always)]
    pub fn proceed(&self, is_recorded: bool) -> Next {
        if is_recorded { Next::call(self.slot.target, self.slot.args) } else { Next::jump(self.slot.target) }
    }
}

#[inline(always)]
pub fn log_entry<L: Logged>(thread: &mut Thread, open: &mut Open, args: Args) -> Option<()> {
    thread.begin(open, args)?;
    L::entered(thread, open, args);
    thread.log.publish();
    Some(())
}

/// `time` is that of the exit, if the clock has been read for it.
#[inline(always)]
pub fn log_exit<L: Logged>(
    thread: &mut Thread,
    open: &mut Open,
    args: Args,
    result: u64,
    time: Option<u64>,
) -> Option<()> {
    let code = error_code(open.slot, result);
    L::returning(thread, open, args, code == 0);
    let time = time.unwrap_or_else(now);
    let is_open = thread.resume(open, time);
    L::returned(thread, open, args, time, code == 0);
    if is_open {
        thread.log.end(time, code);
    }
    thread.log.publish();
    Some(())
}

pub fn enter_logged<L: Logged>(open: &mut Open, args: Args) -> Next {
    let recorded = on_thread(|thread| log_entry::<L>(thread, open, args));
    open.proceed(recorded.is_some())
}

pub fn leave_logged<L: Logged>(open: &mut Open, args: Args, result: u64) {
    on_thread(|thread| log_exit::<L>(thread, open, args, result, None));
}

fn enter_poll<P: Poll>(open: &mut Open, args: Args) -> Next {
    let recorded = on_thread(|thread| {
        let caller = thread.caller(open.slot, args);
        thread.sites.find(&thread.log, open.slot, caller, false)?;
        if thread.only_counts(open.slot) {
            thread.log.header().count(open.slot.id, 0);
            return None;
        }
        open.caller.write(caller);
        P::before(thread, open, args);
        (open.sp, open.time) = (caller.sp, now());
        Some(())
    });
    open.proceed(recorded.is_some())
}

fn leave_poll<P: Poll>(open: &mut Open, args: Args, result: u64) {
    on_thread(|thread| {
        // SAFETY: `enter_poll` has written it.
        let (time, caller) = (now(), unsafe { open.caller.assume_init() });
        if !P::is_news(open, args, result) {
            thread.polls.add(&mut thread.log, open.slot.id, caller.program_site()?, open.time, time);
        } else if let Some(site) = thread.sites.find(&thread.log, open.slot, caller, true)
            && thread.prepare(open).is_some()
        {
            let code = error_code(open.slot, result);
            thread.write_entry(open, site);
            if code == 0 {
                P::found(thread, open, args, time);
            }
            thread.log.end(time, code);
            thread.log.publish();
        }
        P::after(thread, open);
        Some(())
    });
}
