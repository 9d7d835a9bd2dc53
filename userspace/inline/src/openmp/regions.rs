//! The wrappers of parallel regions, which also apply a plan's thread counts, and of the regions' own functions.
//!
//! Each thread that starts regions hands the runtime wrappers of its own, which hold its present team. So a worker
//! knows its team exactly, even where several run one function at once.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use weft_apis::{Arg, BODY, OmpOp, Op};
use weft_wire::handshake::Unrecorded;
use weft_wire::note::{Slice, Template};

use crate::arch::{self, Args, Next};
use crate::call::{Logged, Open, Plain, Wrapper, enter_logged, leave_logged, on_thread};
use crate::mapping;
use crate::plan::{self, Region};
use crate::session::{KeepErrno, now};
use crate::slot::{self, Kind, Slot};
use crate::thread::{self, Thread};

thread_local! {
    /// The program has given libomp a thread count for its next region.
    static PUSHED: Cell<bool> = const { Cell::new(false) };
}

/// Replaces the outlined function at `position` by a wrapper that `fits`, or a new one from `make`.
#[inline(always)]
pub fn wrap_body(
    args: Args,
    position: usize,
    fits: impl Fn(&Slot) -> bool,
    make: impl FnOnce(usize) -> Slot,
) -> Option<&'static Slot> {
    static HAS_RUN_OUT: AtomicBool = AtomicBool::new(false);
    let real = Some(args.get(position) as usize).filter(|real| *real != 0 && !arch::is_thunk(*real))?;
    let wrapped = slot::thunk_for(real, fits, || make(real));
    if wrapped.is_none() && !HAS_RUN_OUT.swap(true, Relaxed) {
        let _errno = KeepErrno::new();
        mapping::report(Unrecorded::Wrappers, thread::id());
    }
    wrapped.map(|(thunk, slot)| {
        args.set(position, thunk as u64);
        slot
    })
}

fn named(slot: &Slot, args: Args, arg: Arg) -> Option<u64> {
    slot.row.position(arg).map(|position| args.get(position))
}

/// `__kmpc_fork_call` passes this many further arguments on to the body, after two of its own.
#[inline(always)]
fn shared_args(slot: &Slot, args: Args) -> usize {
    if slot.row.op == Op::OpenMp(OmpOp::ForkCall) { (args.get(1) as i32).max(0) as usize } else { 0 }
}

pub const FORK: Wrapper = Wrapper { enter: enter_fork, leave: leave_fork };

fn enter_fork(open: &mut Open, args: Args) -> Next {
    let (slot, shared) = (open.slot, shared_args(open.slot, args));
    let (body, threads) = (named(slot, args, Arg::Body).unwrap_or(0), named(slot, args, Arg::Threads));
    let region = plan::is_active().then(|| {
        let is_fixed = threads.map_or_else(|| PUSHED.take(), |threads| threads as u32 != 0);
        plan::enter(body as usize, is_fixed, slot.real)
    });
    let recorded = on_thread(|thread| {
        thread.begin(open, args)?;
        let (owner, openmp) = (std::ptr::from_ref(thread) as usize + thread.log.depth(), &mut thread.openmp);
        let (team, pushed) = (openmp.teams.take(), std::mem::take(&mut openmp.pushed_threads));
        let requested = threads.map_or(pushed, |threads| (threads as i32).max(0) as u32);
        thread.log.event(openmp.forks.get(body), open.time, [team.into(), requested.into()], move |_| {
            Template::Fork { body }
        });
        thread.log.publish();
        let kind = Kind::Share { owner };
        let fits = |slot: &Slot| slot.kind == kind && slot.args == shared + 2;
        let make = |real| Slot { args: shared + 2, wrapper: SHARE, ..Slot::new(kind, BODY, real) };
        if let Some(wrapped) = slot.row.position(Arg::Body).and_then(|at| wrap_body(args, at, fits, make)) {
            wrapped.team.set(team);
        }
        Some(())
    });
    if recorded.is_none() && region.is_none() {
        return Next::jump(slot.target);
    }
    if let Some(threads) = open.region.write(region).as_ref().and_then(Region::threads) {
        set_threads(slot, args, threads);
    }
    Next::call(slot.target, slot.args.max(shared + 3))
}

fn leave_fork(open: &mut Open, args: Args, result: u64) {
    if open.sp != 0 {
        leave_logged::<Plain>(open, args, result);
    }
    // SAFETY: `enter_fork` has written it, and nothing reads it again.
    unsafe { open.region.assume_init_drop() };
}

fn set_threads(slot: &Slot, args: Args, threads: u32) {
    if let Some(position) = slot.row.position(Arg::Threads) {
        args.set(position, threads.into());
    } else if let Some((thread_number, push)) = slot.kmp {
        // SAFETY: these are the addresses of libomp's functions with these signatures.
        let (thread_number, push) = unsafe {
            (
                std::mem::transmute::<usize, extern "C" fn(u64) -> i32>(thread_number),
                std::mem::transmute::<usize, extern "C" fn(u64, i32, i32)>(push),
            )
        };
        let location = args.get(0);
        push(location, thread_number(location), threads as i32);
    }
}

struct PushThreads;

impl Logged for PushThreads {
    fn entered(thread: &mut Thread, open: &mut Open, args: Args) {
        thread.openmp.pushed_threads =
            (named(open.slot, args, Arg::Threads).unwrap_or(0) as i32).max(0) as u32;
    }
}

pub const PUSH_THREADS: Wrapper = Wrapper {
    enter: |open, args| {
        if plan::is_active() {
            PUSHED.set(true);
        }
        enter_logged::<PushThreads>(open, args)
    },
    leave: leave_logged::<PushThreads>,
};

/// A thread's share of a region.
const SHARE: Wrapper = Wrapper { enter: enter_share, leave: leave_logged::<Plain> };

fn enter_share(open: &mut Open, args: Args) -> Next {
    let body = open.slot.real as u64;
    let recorded = on_thread(|thread| {
        (open.sp, open.time) = (args.caller().sp, now());
        // This misses the cache, and reading the clock would wait for that.
        let team = open.slot.team.get();
        thread.prepare(open)?;
        thread.log.event(thread.openmp.shares.get(body), open.time, [team.into()], move |_| Template::Work {
            body,
        });
        thread.log.opened(open.sp, Slice::Work { team, body });
        thread.log.publish();
        Some(())
    });
    open.proceed(recorded.is_some())
}
