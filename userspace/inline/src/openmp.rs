//! Wraps the outlined functions that an OpenMP runtime is handed, and applies a plan's thread counts.

use std::cell::Cell;

use weft_apis::{Arg, OmpOp};

use crate::arch::{self, Args};
use crate::plan::{self, Region};
use crate::slot::{self, Kind, Slot};

thread_local! {
    /// The program has given libomp a thread count for its next region.
    static PUSHED: Cell<bool> = const { Cell::new(false) };
}

/// Tells the plan of a region that starts with this call.
#[inline(always)]
pub fn start_region(op: OmpOp, slot: &Slot, args: Args) -> Option<Region> {
    let arg = |arg| slot.row.position(arg).map_or(0, |position| args.get(position));
    let fixed = match op {
        OmpOp::Parallel if plan::is_active() => arg(Arg::Threads) as u32 != 0,
        OmpOp::ForkCall if plan::is_active() => PUSHED.take(),
        OmpOp::PushThreads => {
            PUSHED.set(true);
            return None;
        }
        _ => return None,
    };
    Some(plan::enter(arg(Arg::Body) as usize, fixed, slot.real))
}

/// Changes the call's arguments as recording and the plan need. Returns how many it has.
#[inline(always)]
pub fn prepare(op: OmpOp, slot: &Slot, args: Args, recorded: bool, region: Option<&Region>) -> usize {
    let Some(body) = slot.row.position(Arg::Body) else { return slot.args };
    // __kmpc_fork_call passes its further arguments on to the body, after two of its own.
    let shared = if op == OmpOp::ForkCall { (args.get(1) as i32).max(0) as usize } else { 0 };
    let real = args.get(body) as usize;
    if recorded && real != 0 && !arch::is_thunk(real) {
        let fits = |slot: &Slot| slot.kind == Kind::Body && slot.args == shared + 2;
        let make = || Slot::of_body(real, shared + 2);
        args.set(body, slot::thunk_for(real, fits, make).unwrap_or(real) as u64);
    }
    if let Some(threads) = region.and_then(Region::threads) {
        set_threads(slot, args, threads);
    }
    slot.args.max(shared + 3)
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
