//! Survives a seccomp allow-list. Under one, any system call of ours could kill the program, so the library
//! takes what it will need just before the filter is installed, and makes none afterwards.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use weft_wire::handshake::{SANDBOXED, SPARE_RINGS};

use crate::arch::Args;
use crate::session::{self, KeepErrno};
use crate::slot::Kind;
use crate::thread::{self, Thread};

const SPARE_SLOTS: usize = 16;

static CLOSED: AtomicBool = AtomicBool::new(false);
static SPARES: [AtomicPtr<Thread>; SPARE_RINGS] = [const { AtomicPtr::new(null_mut()) }; SPARE_RINGS];

/// Whether system calls are off limits.
pub fn is_closed() -> bool {
    CLOSED.load(Acquire)
}

/// Looks at a call of `prctl` or `syscall`.
pub fn watch(kind: Kind, args: Args) {
    let is = |position, value: i64| args.get(position) as i32 == value as i32;
    let set_seccomp = libc::PR_SET_SECCOMP.into();
    let installs = match kind {
        Kind::Prctl => is(0, set_seccomp),
        _ => is(0, libc::SYS_seccomp) || (is(0, libc::SYS_prctl) && is(1, set_seccomp)),
    };
    if installs && !is_closed() {
        let _errno = KeepErrno::new();
        if thread::current().is_some() {
            for spare in &SPARES {
                spare.store(Thread::create(SPARE_SLOTS).map_or(null_mut(), Box::into_raw), Release);
            }
            session::send(SANDBOXED, None);
        }
        CLOSED.store(true, Release);
    }
}

/// A buffer that was made before the filter.
pub fn take_spare() -> Option<Box<Thread>> {
    let spare = SPARES.iter().map(|spare| spare.swap(null_mut(), AcqRel)).find(|spare| !spare.is_null())?;
    // SAFETY: it came from a box, and the swap made it ours alone.
    Some(unsafe { Box::from_raw(spare) })
}

/// The spare buffers are the parent's.
pub fn forked() {
    SPARES.iter().for_each(|spare| spare.store(null_mut(), Release));
}
