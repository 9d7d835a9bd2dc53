//! Takes this library out of `LD_PRELOAD` when the next program could not open it, as in a container that hides it.
//! That program's loader would otherwise print an error into the job's stderr.
//!
//! Only the executable's own calls are wrapped: that is where shells and container launchers make them.

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::OnceLock;

use crate::session::KeepErrno;
use crate::{loaded, patch};

type Strings = *const *const c_char;

const VARIABLE: &[u8] = b"LD_PRELOAD=";

unsafe extern "C" {
    static environ: Strings;
}

/// This library's path, as `LD_PRELOAD` has it.
static PATH: OnceLock<CString> = OnceLock::new();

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
    let own_path = loaded::with_holder(wrap as *const () as u64, |own| CString::new(&*own.path).ok());
    if own_path.flatten().is_some_and(|path| PATH.set(path).is_ok()) {
        let mut writes = Vec::new();
        program.each_binding(|place, index| {
            writes.extend(program.import_name(index).and_then(wrapper).map(|wrapper| (place, wrapper)));
        });
        writes.retain(|(place, _)| place.is_multiple_of(8));
        patch::apply(&program, writes);
    }
}

/// Edits the variable in place, since nothing may be allocated after `vfork`.
///
/// # Safety
/// `environment` is null, or a list of C strings that ends with null.
unsafe fn leave_if_hidden(environment: Strings) {
    let Some(path) = PATH.get().filter(|_| !environment.is_null()) else { return };
    // SAFETY: the caller's contract. A string that has this path was made while the job ran, so it is writable.
    unsafe {
        let _errno = KeepErrno::new();
        for entry in (0..).map(|index| *environment.add(index)).take_while(|entry| !entry.is_null()) {
            let Some(list) = CStr::from_ptr(entry).to_bytes().strip_prefix(VARIABLE) else { continue };
            let (length, own) = (list.len(), path.count_bytes());
            let Some(at) = list.windows(own).position(|part| part == path.to_bytes()) else { continue };
            if libc::access(path.as_ptr(), libc::R_OK) != 0 {
                let start = entry.cast_mut().add(VARIABLE.len() + at);
                start.copy_from(start.add(own), length + 1 - at - own);
            }
        }
    }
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
