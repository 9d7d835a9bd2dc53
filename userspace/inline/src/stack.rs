//! Finds the calling thread's stack. `pthread_getattr_np` would, but it calls `malloc`, which gives a new thread
//! an arena of 64 MB.

use std::ops::Range;

use crate::glibc;

/// How much of glibc's thread descriptor is searched. It is longer than this on every processor.
const DESCRIPTOR_WORDS: usize = 220;
/// The most that lies between a descriptor and the end of its stack's mapping: the thread-local storage.
const MAX_ABOVE_DESCRIPTOR: u64 = 64 << 20;
/// With no limit on the main stack, the kernel keeps other mappings at least this far below it.
const MAX_MAIN_STACK: u64 = 1 << 36;

/// Where reading is safe. A fibre's stack lies elsewhere, and has no known end.
pub fn range() -> Range<u64> {
    unsafe extern "C" {
        static __libc_stack_end: u64;
    }
    // SAFETY: a thread's id is its descriptor's address, and the loader has set the variable.
    let (descriptor, words, end) = unsafe {
        let descriptor = libc::pthread_self();
        (descriptor, (descriptor as *const [u64; DESCRIPTOR_WORDS]).read_volatile(), __libc_stack_end)
    };
    // The descriptor lies at the top of the thread's stack, and holds that stack's start and size side by side.
    let holds_descriptor = |pair: &&[u64]| {
        let above = pair[0].checked_add(pair[1]).and_then(|end| end.checked_sub(descriptor));
        (1..descriptor).contains(&pair[0])
            && (libc::PTHREAD_STACK_MIN as u64..pair[0]).contains(&pair[1])
            && above.is_some_and(|above| (DESCRIPTOR_WORDS as u64 * 8..MAX_ABOVE_DESCRIPTOR).contains(&above))
    };
    match words.windows(2).rfind(holds_descriptor) {
        Some(pair) => pair[0]..descriptor,
        None => end.saturating_sub(glibc::soft_limit(libc::RLIMIT_STACK).min(MAX_MAIN_STACK))..end,
    }
}
