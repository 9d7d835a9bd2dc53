//! The forms in which NVTX gives a range its name.

use std::ffi::{CStr, c_char};

use super::names::Name;

/// More than a name keeps.
const MAX_LETTERS: usize = 256;

/// The start of an `nvtxEventAttributes_t`.
#[repr(C)]
pub struct Attributes {
    _version: u16,
    size: u16,
    _category_colour_and_payload: [u32; 7],
    message_type: i32,
    message: usize,
}

pub trait Message: Copy {
    /// # Safety
    /// It is null, or valid as NVTX defines that.
    unsafe fn name(self) -> Name;
}

impl Message for *const c_char {
    unsafe fn name(self) -> Name {
        // SAFETY: the caller's contract.
        Name::of(&if self.is_null() { c"" } else { unsafe { CStr::from_ptr(self) } }.to_string_lossy())
    }
}

impl Message for *const u32 {
    unsafe fn name(self) -> Name {
        // SAFETY: the caller's contract. Nothing is read past the first 0.
        let units = (0..MAX_LETTERS).take_while(|_| !self.is_null()).map(|at| unsafe { self.add(at).read() });
        let letters = units.take_while(|unit| *unit != 0).map(char::from_u32);
        Name::of(&String::from_iter(letters.map(|letter| letter.unwrap_or(char::REPLACEMENT_CHARACTER))))
    }
}

impl Message for *const Attributes {
    unsafe fn name(self) -> Name {
        // SAFETY: the caller's contract. Its size is read first, since an older one may end before its message.
        unsafe {
            if self.is_null() || usize::from((&raw const (*self).size).read()) < size_of::<Attributes>() {
                return Name::of("");
            }
            match ((*self).message_type, (*self).message) {
                (1, text) => (text as *const c_char).name(),
                (2, text) => (text as *const u32).name(),
                (3, handle) => Name::of_handle(handle),
                _ => Name::of(""),
            }
        }
    }
}
