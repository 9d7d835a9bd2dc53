//! Carries this library into an Apptainer or Singularity container.
//!
//! They are written in Go, which calls no `exec` that could be wrapped, and they hand `LD_PRELOAD` to the container as
//! it is. So there the variable names an open descriptor, which no mount can hide. The container's first program loads
//! the library from it, closes it, and puts the true path back if that can be opened.

use std::ffi::{CStr, c_char, c_int};
use std::io::Write;

use super::{Entry, environ, is_readable, own_path};

/// More slashes follow, so that the path is as long as the true one.
const BY_DESCRIPTOR: &[u8] = b"/proc/self/fd//";
/// Above those that launchers and shells hand out by number.
const LOWEST_DESCRIPTOR: c_int = 200;

/// If this program is such a launcher, replaces this library's path by a descriptor's.
pub fn pass_descriptor() {
    // SAFETY: the kernel gives every program its name, as a C string.
    let program = unsafe { CStr::from_ptr(libc::getauxval(libc::AT_EXECFN) as *const c_char) };
    let name = program.to_bytes().rsplit(|byte| *byte == b'/').next();
    let Some(path) = matches!(name, Some(b"apptainer" | b"singularity")).then(own_path).flatten() else {
        return;
    };
    // SAFETY: the variables that a program starts with are writable, and the descriptors are this function's own.
    unsafe {
        let Some(mut entry) = Entry::find(environ, |it| it == path.to_bytes()).next() else { return };
        let opened = libc::open(path.as_ptr(), libc::O_RDONLY);
        let descriptor = libc::fcntl(opened, libc::F_DUPFD, LOWEST_DESCRIPTOR);
        libc::close(opened);
        if descriptor >= 0 {
            let padded = format!("{descriptor:/>0$}", entry.length.saturating_sub(BY_DESCRIPTOR.len()));
            let _ = entry.path().write_all(&[BY_DESCRIPTOR, padded.as_bytes()].concat());
        }
    }
}

/// Undoes [`pass_descriptor`], in the first program that is started with its descriptor. That program's C library may be one on
/// which nothing else here runs, so this calls only what every one has.
pub fn restore_path() {
    // SAFETY: the variables that a program starts with are writable. Both buffers end with a zero that is left alone.
    unsafe {
        let Some(mut entry) = Entry::find(environ, |it| it.starts_with(BY_DESCRIPTOR)).next() else { return };
        let (mut link, mut target) = ([0u8; libc::PATH_MAX as usize], [0u8; libc::PATH_MAX as usize]);
        let room = link.len() - 1;
        let _ = (&mut link[..room]).write_all(entry.path());
        let number = entry.path().rsplit(|byte| *byte == b'/').next();
        let Some(descriptor) = number.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok()) else {
            return;
        };
        libc::readlink(link.as_ptr().cast(), target.as_mut_ptr().cast(), room);
        libc::close(descriptor);
        let path = CStr::from_ptr(target.as_ptr().cast());
        if path.count_bytes() == entry.length && is_readable(path) {
            entry.path().copy_from_slice(path.to_bytes());
        } else {
            entry.remove();
        }
    }
}
