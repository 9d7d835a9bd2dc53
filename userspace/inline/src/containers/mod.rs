//! Keeps `LD_PRELOAD` from naming this library to a program that cannot open it, as in a container that hides it.
//! That program's loader would print an error into the job's stderr.

pub mod apptainer;
pub mod exec;

use std::ffi::{CStr, CString, c_char};
use std::ptr::NonNull;
use std::sync::OnceLock;

use crate::loaded;

type Strings = *const *const c_char;

unsafe extern "C" {
    static environ: Strings;
}

/// One path in `LD_PRELOAD`. It is edited in place, since nothing may be allocated after `vfork`.
struct Entry {
    start: *mut u8,
    length: usize,
}

impl Entry {
    /// The paths in `environment` that `is_wanted`: the first of each `LD_PRELOAD` that it has.
    ///
    /// # Safety
    /// `environment` is null, or a list of C strings that ends with null. Those with a wanted path are writable.
    unsafe fn find(environment: Strings, is_wanted: impl Fn(&[u8]) -> bool) -> impl Iterator<Item = Self> {
        // SAFETY: the caller's contract.
        let variable = move |index| unsafe { NonNull::new(environment.add(index).read().cast_mut()) };
        (0..).take_while(move |_| !environment.is_null()).map_while(variable).filter_map(move |variable| {
            // SAFETY: as above.
            let text = unsafe { CStr::from_ptr(variable.as_ptr()) }.to_bytes();
            let mut paths = text.strip_prefix(b"LD_PRELOAD=")?.split(|byte| b": ".contains(byte));
            let path = paths.find(|path| is_wanted(path))?;
            Some(Self { start: variable.as_ptr().with_addr(path.as_ptr().addr()).cast(), length: path.len() })
        })
    }

    fn path(&mut self) -> &mut [u8] {
        // SAFETY: the contract of `find`.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.length) }
    }

    fn remove(self) {
        // SAFETY: the contract of `find`. What follows the path is the rest of its C string.
        unsafe {
            let rest = self.start.add(self.length);
            self.start.copy_from(rest, CStr::from_ptr(rest.cast()).count_bytes() + 1);
        }
    }
}

/// This library's path, as `LD_PRELOAD` has it. Only the first call allocates.
fn own_path() -> Option<&'static CStr> {
    static PATH: OnceLock<Option<CString>> = OnceLock::new();
    let find = || loaded::with_holder(own_path as *const () as u64, |own| CString::new(&*own.path).ok())?;
    PATH.get_or_init(find).as_deref()
}

fn is_readable(path: &CStr) -> bool {
    // SAFETY: it is a C string.
    unsafe { libc::access(path.as_ptr(), libc::R_OK) == 0 }
}
