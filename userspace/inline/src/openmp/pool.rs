//! Gives each thread of an OpenMP runtime its buffer as it starts.
//!
//! That takes about 100 µs. At the thread's first call, it would hold a worker back in its first region, and could
//! reverse the order in which the team's threads reach a lock. libgomp starts a region only once all of them are there.

use std::ffi::{c_int, c_void};

use weft_apis::BODY;

use crate::arch::Next;
use crate::call::Wrapper;
use crate::loaded::Object;
use crate::patch::{self, Patch};
use crate::slot::{self, Kind, Slot};
use crate::{glibc, sandbox, thread};

type Routine = extern "C" fn(*mut c_void) -> *mut c_void;

const START: Wrapper = Wrapper::at_entry(|open, _| {
    if !sandbox::is_closed() && has_unlimited_memory() {
        thread::current();
    }
    Next::jump(open.slot.real)
});

/// Under a limit, a buffer could take the room for the stack of a thread that is yet to start.
fn has_unlimited_memory() -> bool {
    [libc::RLIMIT_AS, libc::RLIMIT_DATA].map(glibc::soft_limit) == [libc::RLIM_INFINITY; 2]
}

/// Points the `runtime`'s own import of `pthread_create` at the wrapper. A sanitiser's interceptor then comes after
/// it, and has set the thread up before this library runs on it.
pub fn wrap(runtime: &Object) -> Vec<Patch> {
    let wrapper = |name: &[u8]| (name == b"pthread_create").then_some(create as *const () as usize);
    patch::apply(runtime, runtime.import_writes(wrapper))
}

unsafe extern "C" fn create(
    thread: *mut libc::pthread_t,
    attributes: *const libc::pthread_attr_t,
    routine: usize,
    argument: *mut c_void,
) -> c_int {
    let make = || Slot { wrapper: START, ..Slot::new(Kind::ThreadStart, BODY, routine) };
    let thunk = slot::thunk_for(routine, |slot| slot.kind == Kind::ThreadStart, make);
    // SAFETY: the contract is that of the function that it stands for, and the thunk jumps to the routine.
    unsafe {
        let routine = std::mem::transmute::<usize, Routine>(thunk.map_or(routine, |(thunk, _)| thunk));
        libc::pthread_create(thread, attributes, routine, argument)
    }
}
