//! Takes this library out of `LD_PRELOAD` when a program that cannot open it calls `exec`.
//!
//! Only the executable's own calls are wrapped: that is where shells and container launchers make them.

use std::ffi::{c_char, c_int};

use super::{Entry, Strings, environ, is_readable, own_path};
use crate::session::KeepErrno;
use crate::{loaded, patch};

/// Points the executable's imports of the exec functions at the wrappers.
pub fn wrap() {
    let wrapper = |name: &[u8]| match name {
        b"execv" => Some(execv as *const () as usize),
        b"execve" => Some(execve as *const () as usize),
        b"execvp" => Some(execvp as *const () as usize),
        b"execvpe" => Some(execvpe as *const () as usize),
        _ => None,
    };
    let Some(program) = loaded::executable().filter(|it| it.may_import(|name| wrapper(name).is_some()))
    else {
        return;
    };
    if own_path().is_some() {
        patch::apply(&program, program.import_writes(wrapper));
    }
}

/// # Safety
/// `environment` is null, or a list of C strings that ends with null.
unsafe fn leave_if_hidden(environment: Strings) {
    let Some(path) = own_path() else { return };
    let _errno = KeepErrno::new();
    // SAFETY: the caller's contract. A string that has this path was made while the job ran, so it is writable.
    let entries = unsafe { Entry::find(environment, |it| it == path.to_bytes()) };
    entries.filter(|_| !is_readable(path)).for_each(Entry::remove);
}

unsafe extern "C" fn execv(program: *const c_char, arguments: Strings) -> c_int {
    // SAFETY: the contract is that of the function that it stands for. So too in the others.
    unsafe {
        leave_if_hidden(environ);
        libc::execv(program, arguments)
    }
}

unsafe extern "C" fn execvp(program: *const c_char, arguments: Strings) -> c_int {
    // SAFETY: as above.
    unsafe {
        leave_if_hidden(environ);
        libc::execvp(program, arguments)
    }
}

unsafe extern "C" fn execve(program: *const c_char, arguments: Strings, environment: Strings) -> c_int {
    // SAFETY: as above.
    unsafe {
        leave_if_hidden(environment);
        libc::execve(program, arguments, environment)
    }
}

unsafe extern "C" fn execvpe(program: *const c_char, arguments: Strings, environment: Strings) -> c_int {
    // SAFETY: as above.
    unsafe {
        leave_if_hidden(environment);
        libc::execvpe(program, arguments, environment)
    }
}
