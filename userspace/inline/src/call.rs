//! The hot path: what happens before and after each wrapped call. It makes no system call, takes no lock,
//! and allocates only when a call has more requests than any before it.

use std::mem::MaybeUninit;

use weft_apis::Op;
use weft_ebpf_probes::layout::{ENTER, EXIT};
use weft_ebpf_probes::raw::{Head, Repeat};

use crate::arch::{Args, Caller, Frame, Next};
use crate::capture::Block;
use crate::repeat::Fingerprint;
use crate::session::now;
use crate::slot::{self, Kind, Slot};
use crate::thread::{self, Thread};
use crate::{capture, mpi, openmp, plan, redirect, sandbox};

const SCRATCH_WORDS: usize = 40;
/// Any MPI's status fits in this.
const STATUS_WORDS: usize = 4;

/// What a wrapper keeps while the real function runs.
pub struct Open {
    slot: &'static Slot,
    caller: Caller,
    recorded: bool,
    /// When a poll began, and the length of the blocks that wait in the scratch space until it succeeds.
    poll: (u64, usize),
    print: Option<Fingerprint>,
    region: Option<plan::Region>,
    /// Stands in for `scratch` when that is too small.
    spill: Option<Vec<u64>>,
    /// A poll's blocks, then the statuses that the program did not ask for.
    scratch: [MaybeUninit<u64>; SCRATCH_WORDS],
}

/// Called by the thunk `index` before the real function.
pub unsafe extern "C" fn enter(index: u32, frame: *mut Frame) -> Next {
    // SAFETY: only a thunk calls this, with its own index and frame.
    let (slot, args, open) =
        unsafe { (slot::get(index as usize), Args::of(frame), (*frame).open.as_mut_ptr()) };
    let mut caller = args.caller();
    if matches!(slot.kind, Kind::Prctl | Kind::Syscall) {
        sandbox::watch(slot.kind, args);
        return Next::jump(slot.real);
    }
    let mut thread = thread::current();
    if slot.kind == Kind::Binding {
        let Some(thread) = thread.as_mut().filter(|_| !redirect::is_in_binding(caller.site)) else {
            return Next::jump(slot.real);
        };
        thread.binding = Some((slot.id, caller));
    } else if slot.mpi.is_some() && redirect::is_in_binding(caller.site) {
        // A binding makes further calls of its own, such as for a communicator's size.
        match thread.as_mut().and_then(|thread| thread.binding.take_if(|(id, _)| *id == slot.id)) {
            Some((_, user)) => caller = user,
            None => return Next::jump(slot.real),
        }
    } else if slot.home.contains(&caller.site) {
        return Next::jump(slot.real);
    } else if let Some(thread) = thread.as_mut().filter(|thread| thread.binding.is_some()) {
        // A binding may jump to its C function, which then returns straight to the wrapper.
        caller = thread.binding.take_if(|(id, _)| *id == slot.id).map_or(caller, |(_, user)| user);
    }

    let openmp = match slot.row.op {
        Op::OpenMp(op) if slot.kind == Kind::Call => Some(op),
        _ => None,
    };
    let region = openmp.and_then(|op| openmp::start_region(op, slot, args));
    // SAFETY: the frame has room for an `Open`. Field by field, so that the scratch space is not written.
    let open = unsafe {
        (&raw mut (*open).slot).write(slot);
        (&raw mut (*open).caller).write(caller);
        (&raw mut (*open).recorded).write(thread.is_some());
        (&raw mut (*open).poll).write((0, 0));
        (&raw mut (*open).print).write(None);
        (&raw mut (*open).region).write(region);
        (&raw mut (*open).spill).write(None);
        &mut *open
    };
    match thread {
        Some(thread) if slot.kind != Kind::Binding => record_entry(thread, open, args),
        None if open.region.is_none() => return Next::jump(slot.target),
        _ => {}
    }
    let passed =
        openmp.map_or(slot.args, |op| openmp::prepare(op, slot, args, open.recorded, open.region.as_ref()));
    Next::call(slot.target, passed)
}

#[inline(always)]
fn record_entry(thread: &mut Thread, open: &mut Open, args: Args) {
    let (slot, caller) = (open.slot, open.caller);
    if let Some(library) = slot.mpi {
        mpi::before(library, slot, args, thread);
    }
    // Reading the clock waits for all that came before it. What follows overlaps with the call itself.
    let time = now();
    let is_poll = slot.kind == Kind::Poll;
    let held = if is_poll { capture::words(&slot.plan.at_entry, args) } else { 0 };
    let ignored = slot
        .plan
        .statuses
        .filter(|block| slot.mpi.is_some_and(|mpi| mpi.abi.ignores_status(args.get(block.pointer.into()))));
    let needed = held + ignored.map_or(0, |block| block.array_bytes(args).div_ceil(8));
    let mut scratch = open.scratch.as_mut_ptr().cast::<u64>();
    if needed > SCRATCH_WORDS {
        let Some(room) = spill(thread, open, needed) else { return };
        scratch = room;
    }
    if is_poll {
        open.poll = (time, held);
        // SAFETY: the scratch space has `needed` words, and `copy` reads none of them.
        capture::copy(&slot.plan.at_entry, args, unsafe { std::slice::from_raw_parts_mut(scratch, held) });
    } else {
        let print = slot.print.and(caller.site, caller.sp ^ era(time));
        let print = slot.telling.iter().fold(print, |print, &[a, b]| print.and(args.at(a), args.at(b)));
        open.print = capture::fingerprint(&slot.plan.at_entry, args, print);
        if !thread.repeat(open.print, time) {
            write_entry(thread, open, args);
        }
    }
    if let Some(block) = ignored {
        // The status holds a wildcard's true source, and the true size. What the library leaves alone of it
        // must not make each call look new.
        // SAFETY: the scratch space has `needed` words, and at least `SCRATCH_WORDS`.
        unsafe {
            match needed {
                _ if is_poll => {}
                ..=STATUS_WORDS => scratch.cast::<[u64; STATUS_WORDS]>().write([0; STATUS_WORDS]),
                _ => scratch.write_bytes(0, needed),
            }
        }
        args.set(block.pointer.into(), scratch.wrapping_add(held) as u64);
    }
}

/// The part of a time that a repeat has no room for. It changes every few hours, and every call is then new.
#[inline(always)]
fn era(time: u64) -> u64 {
    time & !Repeat::TIME_BITS
}

#[cold]
fn spill(thread: &mut Thread, open: &mut Open, words: usize) -> Option<*mut u64> {
    let spill = open.spill.insert(std::mem::take(&mut thread.spill));
    open.recorded = spill.try_reserve(words).is_ok();
    open.recorded.then_some(spill.as_mut_ptr())
}

#[inline(never)]
fn write_entry(thread: &mut Thread, open: &Open, args: Args) {
    let blocks = &open.slot.plan.at_entry;
    let copy = |room: &mut [u64]| {
        capture::copy(blocks, args, room);
        now()
    };
    write_entry_with(thread, open, args, capture::words(blocks, args), copy);
}

/// A poll has succeeded, so its entry is wanted after all.
#[inline(never)]
fn write_held_entry(thread: &mut Thread, open: &Open, args: Args) {
    let (time, words) = open.poll;
    let scratch = open.spill.as_ref().map_or(open.scratch.as_ptr().cast(), Vec::as_ptr);
    // SAFETY: `record_entry` wrote this many words there.
    let held: &[u64] = unsafe { std::slice::from_raw_parts(scratch, words) };
    let copy = |room: &mut [u64]| {
        room.copy_from_slice(held);
        time
    };
    write_entry_with(thread, open, args, words, copy);
}

/// `copy` fills in `block_words` words of blocks, and gives the entry's time.
#[inline(always)]
fn write_entry_with(
    thread: &mut Thread,
    &Open { slot, caller, print, .. }: &Open,
    args: Args,
    block_words: usize,
    copy: impl FnOnce(&mut [u64]) -> u64,
) {
    if slot.kind != Kind::Body {
        thread.note_path(caller);
    }
    let count = slot.row.args.len();
    let words = 4 + count + block_words;
    thread.write_new(print, words, |room| {
        let Some((fixed, rest)) = room.split_first_chunk_mut() else { return };
        let Some((values, blocks)) = rest.split_at_mut_checked(count) else { return };
        match (slot.kind, values, &slot.telling[..]) {
            (Kind::Body, [body, data], &[[place, _]]) => (*body, *data) = (slot.real as u64, args.at(place)),
            (_, values, _) => args.copy_to(values),
        }
        let head = Head { words: words as u16, ..Head::new(ENTER, count as u8, slot.id) };
        *fixed = [head.pack(), copy(blocks), caller.sp, caller.site];
    });
}

/// Called by a thunk after the real function. Returns `result`.
pub unsafe extern "C" fn leave(frame: *mut Frame, result: u64) -> u64 {
    // SAFETY: only a thunk calls this, with the frame that `enter` filled.
    let (args, open) = unsafe { (Args::of(frame), (*frame).open.assume_init_mut()) };
    if open.recorded {
        let time = now();
        // A fibre may have moved to another thread meanwhile.
        if let Some(thread) = thread::current() {
            if open.slot.kind == Kind::Binding {
                thread.binding = None;
            } else {
                record_exit(thread, open, args, result, time);
            }
        }
    }
    if open.region.is_some() || open.spill.is_some() {
        release(open);
    }
    result
}

#[inline(never)]
fn release(open: &mut Open) {
    if let Some((spill, thread)) = open.spill.take().and_then(|spill| Some((spill, thread::current()?))) {
        thread.spill = spill;
    }
    open.region = None;
}

#[inline(always)]
fn record_exit(thread: &mut Thread, open: &Open, args: Args, result: u64, time: u64) {
    let (slot, result) = (open.slot, result & open.slot.result_bits);
    if slot.kind == Kind::Poll {
        if found_nothing(slot, args, result) {
            return thread.fold(slot.id, open.caller.site, open.poll.0, time);
        }
        write_held_entry(thread, open, args);
    }
    let mut blocks = &[][..];
    if let Some(library) = slot.mpi.filter(|_| result == 0) {
        blocks = &slot.plan.at_exit;
        mpi::after(library, slot, args, thread, time);
    }
    // An exit's number stands for its entry too.
    let print = open.print.and_then(|print| capture::fingerprint(blocks, args, print.and(result, era(time))));
    if !thread.repeat(print, time) {
        write_exit(thread, open, print, blocks, args, [time, result]);
    }
}

#[inline(never)]
fn write_exit(
    thread: &mut Thread,
    open: &Open,
    print: Option<Fingerprint>,
    blocks: &[Block],
    args: Args,
    [time, result]: [u64; 2],
) {
    let words = 4 + capture::words(blocks, args);
    thread.write_new(print, words, |room| {
        let Some((fixed, rest)) = room.split_first_chunk_mut() else { return };
        let head = Head { words: words as u16, ..Head::new(EXIT, 0, open.slot.id) };
        *fixed = [head.pack(), time, open.caller.sp, result];
        capture::copy(blocks, args, rest);
    });
}

#[inline(always)]
fn found_nothing(slot: &Slot, args: Args, result: u64) -> bool {
    if slot.mpi.is_none() {
        return result == 0;
    }
    let int = |position: Option<u8>| capture::int_at(args, position?.into());
    let [flag, index, done] = slot.answers;
    // With no active request, MPI_Testany succeeds with an undefined index.
    result == 0
        && match int(flag) {
            Some(flag) => flag == 0 || int(index).is_some_and(|index| index < 0),
            None => int(done).is_some_and(|done| done <= 0),
        }
}
