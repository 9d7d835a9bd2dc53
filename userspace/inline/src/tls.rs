//! The few words of thread-local storage that every wrapped call reads.
//!
//! They use the initial-exec model, which Rust cannot ask for. Its own model calls `__tls_get_addr`, which before
//! glibc 2.39 takes a slow path for good once a library with such storage has been loaded by `dlopen`.

use std::cell::Cell;

use weft_wire::buffer::Counter;

use crate::thread::Thread;

/// How many stubs there are that take a lock's word, and how many that release one.
pub const WORD_STUBS: usize = 4;

/// Where a word stub counts, so that it need not find that at each call.
#[repr(C)]
pub struct CachedCounter {
    /// The value of `session::EPOCH` for which `counter` holds, or 0.
    pub epoch: Cell<u64>,
    pub counter: Cell<*const Counter>,
}

/// A new thread's is all zeros. The counting stubs in `arch` read it.
#[repr(C)]
pub struct Local {
    /// The value of `session::EPOCH` for which the rest holds, or [`BUSY`].
    pub epoch: Cell<u64>,
    /// The counters in the thread's buffer, or null.
    pub counters: Cell<*const Counter>,
    /// Null if the thread is not recorded.
    pub thread: Cell<*mut Thread>,
    /// The session that `thread` belongs to.
    pub generation: Cell<u64>,
    pub word_counters: [CachedCounter; 2 * WORD_STUBS],
}

/// The thread is inside a wrapper's own code, so a call from a signal handler or a query must pass through.
pub const BUSY: u64 = u64::MAX;

std::arch::global_asm!(
    ".pushsection .tbss, \"awT\", @nobits",
    ".balign 8",
    ".globl weft_local",
    ".hidden weft_local",
    ".type weft_local, @tls_object",
    "weft_local: .zero {size}",
    ".size weft_local, {size}",
    ".popsection",
    size = const size_of::<Local>(),
);

/// The calling thread's. It must not be passed to another thread.
#[inline(always)]
pub fn local() -> &'static Local {
    let address: *const Local;
    // SAFETY: this is the ABI's sequence for the address of an initial-exec variable, which lasts as long as the
    // thread, and all zeros are a `Local`. What it reads is constant, and out of Rust's reach.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "mov {0}, qword ptr fs:[0]",
            "add {0}, qword ptr [rip + weft_local@GOTTPOFF]",
            out(reg) address,
            options(pure, nomem, nostack),
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(
            "mrs {0}, tpidr_el0",
            "adrp {1}, :gottprel:weft_local",
            "ldr {1}, [{1}, :gottprel_lo12:weft_local]",
            "add {0}, {0}, {1}",
            out(reg) address,
            out(reg) _,
            options(pure, nomem, nostack),
        );
        &*address
    }
}
