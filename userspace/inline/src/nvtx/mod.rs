//! NVTX. Each module that uses it loads the library that `NVTX_INJECTION64_PATH` names, and has that fill in its table.

mod messages;
mod names;
mod ranges;

use std::ffi::{c_char, c_uint};

use weft_apis::Api;

use self::messages::{Attributes, Message};
pub use self::ranges::Local;
use crate::session::{self, KeepErrno};
use crate::{glibc, redirect, sandbox};

/// The export table of callbacks, and its modules of functions without and with domains.
const CALLBACKS: u32 = 1;
const CORE: u32 = 1;
const CORE2: u32 = 5;

type Narrow = *const c_char;
type Wide = *const u32;
type Table = *const *mut *const ();

#[repr(C)]
pub struct Callbacks {
    size: usize,
    get_table: Option<unsafe extern "C" fn(module: u32, table: *mut Table, last_id: *mut c_uint) -> i32>,
}

unsafe extern "C" fn mark<M: Message>(message: M) {
    // SAFETY: NVTX passes null or a valid message.
    ranges::mark(unsafe { message.name() });
}

unsafe extern "C" fn start<M: Message>(message: M) -> u64 {
    // SAFETY: NVTX passes null or a valid message.
    ranges::start(unsafe { message.name() })
}

extern "C" fn end(id: u64) {
    ranges::end(id);
}

unsafe extern "C" fn push<M: Message>(message: M) -> i32 {
    // SAFETY: NVTX passes null or a valid message.
    ranges::push(0, unsafe { message.name() })
}

extern "C" fn pop() -> i32 {
    ranges::pop(0)
}

unsafe extern "C" fn mark_in(_domain: usize, message: *const Attributes) {
    // SAFETY: NVTX passes null or a valid message.
    unsafe { mark(message) }
}

unsafe extern "C" fn start_in(_domain: usize, message: *const Attributes) -> u64 {
    // SAFETY: NVTX passes null or a valid message.
    unsafe { start(message) }
}

extern "C" fn end_in(_domain: usize, id: u64) {
    ranges::end(id);
}

unsafe extern "C" fn push_in(domain: usize, message: *const Attributes) -> i32 {
    // SAFETY: NVTX passes null or a valid message.
    ranges::push(domain, unsafe { message.name() })
}

extern "C" fn pop_in(domain: usize) -> i32 {
    ranges::pop(domain)
}

unsafe extern "C" fn register<M: Message>(_domain: usize, message: M) -> usize {
    // SAFETY: NVTX passes null or a valid message.
    unsafe { message.name() }.handle()
}

/// Two domains of one name are the same domain, so each is its name's handle.
unsafe extern "C" fn create_domain<M: Message>(name: M) -> usize {
    // SAFETY: NVTX passes null or a valid message.
    unsafe { name.name() }.handle()
}

/// Called by each module, at its first use of NVTX. Returns whether it is to use what is filled in.
///
/// # Safety
/// `get_exports` is NVTX's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn InitializeInjectionNvtx2(
    get_exports: unsafe extern "C" fn(u32) -> *const Callbacks,
) -> i32 {
    if !glibc::is_usable() || !session::records(Api::Nvtx) || sandbox::is_closed() {
        return 0;
    }
    let _errno = KeepErrno::new();
    // SAFETY: the caller's contract.
    let exports = unsafe { get_exports(CALLBACKS).as_ref() }.filter(|it| it.size >= size_of::<Callbacks>());
    let Some(get_table) = exports.and_then(|exports| exports.get_table) else { return 0 };
    redirect::prepare_for_callbacks();
    type Ex = *const Attributes;
    macro_rules! fill {
        ($module:ident: $($id:literal $function:expr),*) => {
            let (mut table, mut last_id): (Table, _) = (std::ptr::null(), 0);
            // SAFETY: the table has an entry for each id up to the last, which is null or a place for its function.
            unsafe {
                if get_table($module, &mut table, &mut last_id) != 0 {
                    for (id, function) in [$(($id, $function as *const ())),*] {
                        let place = (id <= last_id).then(|| table.add(id as usize).read().as_mut()).flatten();
                        place.into_iter().for_each(|place| *place = function);
                    }
                }
            }
        };
    }
    fill!(CORE: 1 mark::<Ex>, 2 mark::<Narrow>, 3 mark::<Wide>, 4 start::<Ex>, 5 start::<Narrow>, 6 start::<Wide>,
        7 end, 8 push::<Ex>, 9 push::<Narrow>, 10 push::<Wide>, 11 pop);
    fill!(CORE2: 1 mark_in, 2 start_in, 3 end_in, 4 push_in, 5 pop_in, 10 register::<Narrow>, 11 register::<Wide>,
        12 create_domain::<Narrow>, 13 create_domain::<Wide>);
    1
}
