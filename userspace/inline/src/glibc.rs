//! Tells whether the program's C library is one that this library can run on.
//!
//! The build makes every import weak, so that no loader stops a program over one. Until [`is_usable`] has said so,
//! any of them may be null.

use std::ffi::c_char;

unsafe extern "C" {
    fn gnu_get_libc_version() -> *const c_char;
}

/// The N of the oldest glibc 2.N that has every import. `userspace/record/build` fills it in.
#[used]
#[unsafe(link_section = ".weft_glibc")]
static OLDEST_MINOR: u32 = 0;

static VERSION: Option<unsafe extern "C" fn() -> *const c_char> = Some(gnu_get_libc_version);

/// Every entry point of the library asks this first.
pub fn is_usable() -> bool {
    // SAFETY: both are statics. The reads are volatile because the compiler believes that it knows their values.
    let (oldest, version) =
        unsafe { ((&raw const OLDEST_MINOR).read_volatile(), (&raw const VERSION).read_volatile()) };
    let Some(version) = version else { return false };
    // SAFETY: it returns a constant C string, such as "2.36".
    let text = unsafe { std::ffi::CStr::from_ptr(version()) };
    let mut numbers = text.to_str().unwrap_or_default().split('.').map(|number| number.parse::<u32>().ok());
    (numbers.next().flatten(), numbers.next().flatten()) >= (Some(2), Some(oldest))
}
