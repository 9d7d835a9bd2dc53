//! The library that weft loads into traced programs.
//!
//! It exports no MPI or OpenMP symbol, which would fool programs that test for them. It redirects a
//! runtime's functions to its wrappers instead, once that runtime is loaded. In a process with no runtime
//! it only watches `exec`. It must never panic: that would abort the program.

mod arch;
mod call;
mod cells;
mod containers;
mod cuda;
mod fast_path;
mod glibc;
mod gloo;
mod ids;
mod loaded;
mod mapping;
mod meter;
mod mpi;
mod nccl;
mod nvtx;
mod opencl;
mod openmp;
mod patch;
mod plan;
mod polls;
mod python;
mod redirect;
mod sandbox;
mod session;
mod sites;
mod slot;
mod stack;
mod thread;
mod tls;
mod unwind;

use std::ffi::{CStr, c_char};

/// The program's allocator is left alone: it may be the program's own, and glibc's reserves 64 MB for each thread
/// that calls it.
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = construct;

extern "C" fn construct() {
    let _errno = session::KeepErrno::new();
    containers::apptainer::restore_path();
    __gmon_start__();
    if glibc::is_usable() && session::is_preloaded() && !sandbox::is_closed() {
        containers::apptainer::pass_descriptor();
        containers::exec::wrap();
    }
}

/// Runs whenever code has been loaded.
///
/// The `_init` of every library calls this symbol if anything defines it: after the loader has relocated
/// all that one `dlopen` brought in, and before their constructors. `LD_AUDIT` would tell us the same, but
/// it uses up the static TLS that jemalloc and TSan need, and slows lazy binding before glibc 2.35.
#[unsafe(no_mangle)]
pub extern "C" fn __gmon_start__() {
    if !glibc::is_usable() {
        return;
    }
    let _errno = session::KeepErrno::new();
    if session::start_from_environment() && !sandbox::is_closed() {
        loaded::note_unloads();
        redirect::scan();
    }
}

/// Starts recording in a running process, and returns whether it could. `settings` is a value of the
/// handshake's variable. The caller came through one of the `count` trampolines from `first` on, and will go on to
/// `next`, which becomes that function's wrapper.
///
/// # Safety
/// `settings` is a C string, the trampolines are readable, and the calling thread holds no lock of the allocator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weft_attach(
    settings: *const c_char,
    first: usize,
    count: usize,
    next: &mut usize,
) -> bool {
    if !glibc::is_usable() {
        return false;
    }
    // SAFETY: the caller's contract.
    let (restored, settings) =
        unsafe { (redirect::remove_trampolines(first, count), CStr::from_ptr(settings)) };
    let attached = settings.to_str().is_ok_and(session::attach);
    *next = redirect::now_bound(&restored, *next);
    attached
}
