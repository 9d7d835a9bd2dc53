//! The wrappers' machine code. Everything that depends on the processor is here.
//!
//! A thunk saves the argument registers in a [`Frame`], calls `call::enter`, calls the real function with
//! the saved arguments, and calls `call::leave`. No Rust frame is on the stack while the real function
//! runs, so exceptions and `longjmp` pass through.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;
#[cfg(target_arch = "aarch64")]
use aarch64 as this;
#[cfg(target_arch = "x86_64")]
use x86_64 as this;

use std::mem::MaybeUninit;

use weft_wire::raw::CALL_PUSHES;

pub use this::*;

use crate::call::Open;
use crate::slot::Kind;

/// How many functions can be wrapped.
pub const THUNKS: usize = 8192;
const THUNK_BYTES: usize = 16;

unsafe extern "C" {
    fn weft_thunks();
    /// Where a wrapped function returns to.
    fn weft_thunk_return();
}

/// Code in front of a wrapper that counts a hot function's calls in a few instructions, where the processor has it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stub {
    None,
    /// Counts every call.
    Count,
    /// Counts the call if it can take its lock without waiting.
    Acquire,
    /// Counts the call if no thread waits for a lock.
    Release,
    /// The same two, for a lock that is a word of 0 while free and of 1 while held with no waiter. They set the word
    /// themselves, and leave any other value to the runtime.
    AcquireWord,
    ReleaseWord,
}

/// The address of the wrapper for the slot `index`.
pub fn thunk(index: usize) -> usize {
    weft_thunks as *const () as usize + index * THUNK_BYTES
}

/// The slot of the wrapper at `address`.
pub fn thunk_index(address: usize) -> Option<usize> {
    Some(address.checked_sub(thunk(0))? / THUNK_BYTES).filter(|index| *index < THUNKS)
}

/// Whether `address` is a wrapper's.
pub fn is_thunk(address: usize) -> bool {
    thunk_index(address).is_some()
}

/// A wrapper's stack frame. The caller's stack arguments follow it.
#[repr(C, align(16))]
pub struct Frame {
    pub open: MaybeUninit<Open>,
    pub call: Call,
}

/// A call as its caller made it.
#[repr(C, align(16))]
pub struct Call {
    registers: [u64; REGISTER_ARGS],
    frame_pointer: u64,
    return_address: u64,
}

/// A wrapped call's arguments, which the real function has yet to see.
#[derive(Clone, Copy)]
pub struct Args(*mut Call);

impl Args {
    /// # Safety
    /// `frame` is a live thunk's, and stays so while the result is used.
    #[inline(always)]
    pub unsafe fn of(frame: *mut Frame) -> Self {
        // SAFETY: the caller promises a live frame.
        Self(unsafe { &raw mut (*frame).call })
    }

    #[inline(always)]
    fn place(self, position: usize) -> *mut u64 {
        self.0.cast::<u64>().wrapping_add(if position < REGISTER_ARGS { position } else { position + 2 })
    }

    /// The argument at `position`, which the function's row must have.
    #[inline(always)]
    pub fn get(self, position: usize) -> u64 {
        // SAFETY: registers are in the frame, and stack arguments follow it.
        unsafe { self.place(position).read() }
    }

    /// Changes it. Stack arguments belong to the callee, so the caller cannot tell.
    #[inline(always)]
    pub fn set(self, position: usize, value: u64) {
        // SAFETY: as in `get`.
        unsafe { self.place(position).write(value) }
    }

    /// Where the call came from.
    #[inline(always)]
    pub fn caller(self) -> Caller {
        // SAFETY: the frame is live.
        let call = unsafe { &*self.0 };
        let sp = (self.0 as usize + size_of::<Call>()) as u64 - CALL_PUSHES;
        Caller { site: call.return_address, sp, fp: call.frame_pointer }
    }
}

/// The registers at a function's first instruction, as far as they lead back to its caller.
#[derive(Clone, Copy)]
pub struct Caller {
    /// The return address.
    pub site: u64,
    pub sp: u64,
    pub fp: u64,
}

impl Caller {
    /// The stack pointer once the call has returned.
    pub fn own_sp(self) -> u64 {
        self.sp + CALL_PUSHES
    }

    /// The return address as the program would have it. `None` if a runtime's function has jumped here.
    #[inline(always)]
    pub fn program_site(self) -> Option<u64> {
        if self.site != weft_thunk_return as *const () as u64 {
            return Some(self.site);
        }
        std::hint::cold_path();
        // A wrapped function has ended by jumping to this one, so the frame pointer is that wrapper's again.
        let frame = (self.fp + 16) as usize - size_of::<Frame>();
        // SAFETY: that wrapper's frame is live, and its slot is written first.
        let slot = unsafe { (*(*(frame as *const Frame)).open.as_ptr()).slot };
        matches!(slot.kind, Kind::Share { .. } | Kind::Task).then_some(slot.real as u64 + 1)
    }
}

/// What the thunk does next.
#[repr(C)]
pub struct Next {
    target: usize,
    stack_args: isize,
}

impl Next {
    /// Jumps to `target`, as if the wrapper were not there.
    #[inline(always)]
    pub fn jump(target: usize) -> Self {
        Self { target, stack_args: -1 }
    }

    /// Calls `target` with `args` arguments, then `leave`.
    #[inline(always)]
    pub fn call(target: usize, args: usize) -> Self {
        Self { target, stack_args: args.saturating_sub(REGISTER_ARGS) as isize }
    }
}
