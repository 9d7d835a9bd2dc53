//! Tells whether the program's C library is one that this library can run on.
//!
//! The build makes every import weak, so that no loader stops a program over one. Until [`is_usable`] has said so,
//! any of them may be null. The imports have no versions either, so each binds to its function's oldest one.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

unsafe extern "C" {
    fn gnu_get_libc_version() -> *const c_char;
}

/// The N of the oldest glibc 2.N that has every import. `userspace/record/build` fills it in.
#[used]
#[unsafe(link_section = ".weft_glibc")]
static OLDEST_MINOR: u32 = 0;

static VERSION: Option<unsafe extern "C" fn() -> *const c_char> = Some(gnu_get_libc_version);

/// Every entry point of the library asks this before it calls what some C library lacks.
pub fn is_usable() -> bool {
    // SAFETY: both are statics. The reads are volatile because the compiler believes that it knows their values.
    let (oldest, version) =
        unsafe { ((&raw const OLDEST_MINOR).read_volatile(), (&raw const VERSION).read_volatile()) };
    let Some(version) = version else { return false };
    // SAFETY: it returns a constant C string, such as "2.36".
    let text = unsafe { CStr::from_ptr(version()) };
    let mut numbers = text.to_str().unwrap_or_default().split('.').map(|number| number.parse::<u32>().ok());
    (numbers.next().flatten(), numbers.next().flatten()) >= (Some(2), Some(oldest))
}

/// As `std::fs::canonicalize`, which fails here: the oldest `realpath` does not allocate its result.
pub fn canonicalize(path: &str) -> Option<PathBuf> {
    let (path, mut result) = (CString::new(path).ok()?, vec![0u8; libc::PATH_MAX as usize]);
    // SAFETY: the path is a C string, and the buffer has the size that `realpath` requires.
    let found = !unsafe { libc::realpath(path.as_ptr(), result.as_mut_ptr().cast()) }.is_null();
    let result = CStr::from_bytes_until_nul(&result).ok().filter(|_| found)?;
    Some(OsStr::from_bytes(result.to_bytes()).into())
}

/// The process's present limit on `resource`.
pub fn soft_limit(resource: libc::__rlimit_resource_t) -> u64 {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is writable.
    unsafe { libc::getrlimit(resource, &mut limit) };
    limit.rlim_cur
}
