//! Connects the OpenCL layer to this library.
//!
//! In the inline lane the layer sits inside the wrappers, so it needs nothing of the ICD loader. Under
//! uprobes it must sit beneath the probed functions, so the loader loads it through `OPENCL_LAYERS`.

mod events;

use std::ffi::c_void;

use weft_gpu_bridge::layer::{self, Host, Standing};

pub use self::events::Local;
use crate::session;

const CL_SUCCESS: i32 = 0;
const CL_INVALID_VALUE: i32 = -30;
const CL_LAYER_API_VERSION: u32 = 0x4240;
const CL_LAYER_NAME: u32 = 0x4241;
const API_VERSION: [u8; 4] = 100u32.to_ne_bytes();

fn host() -> Host {
    layer::write_series();
    Host { now: session::now, write: events::write, standing }
}

fn standing() -> Standing {
    match session::settings() {
        None => Standing::Idle,
        Some(_) if session::skips_all(weft_apis::Api::OpenCl) => Standing::Idle,
        Some(settings) if settings.injected => Standing::Guest,
        Some(_) => Standing::Resident,
    }
}

/// The function to call in place of `real`, which is the loader's `name`.
pub fn replacement(name: &str, real: *const ()) -> Option<*const ()> {
    // SAFETY: one scan offers all of a library's functions, before it redirects any.
    unsafe { layer::replacement(host(), name, real.cast()) }.map(<*const c_void>::cast)
}

/// The process has forked, or its recording has ended.
pub fn reset() {
    layer::restart();
}

/// Tells an ICD loader that this library is a layer.
///
/// # Safety
/// `value` is null or has room for `size` bytes, and `length` is null or writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clGetLayerInfo(what: u32, size: usize, value: *mut u8, length: *mut usize) -> i32 {
    let answer: &[u8] = match what {
        _ if !crate::glibc::is_usable() => return CL_INVALID_VALUE,
        CL_LAYER_API_VERSION => &API_VERSION,
        CL_LAYER_NAME => b"weft\0",
        _ => return CL_INVALID_VALUE,
    };
    if !value.is_null() && size < answer.len() {
        return CL_INVALID_VALUE;
    }
    // SAFETY: the caller's contract.
    unsafe {
        if !value.is_null() {
            value.copy_from_nonoverlapping(answer.as_ptr(), answer.len());
        }
        if let Some(length) = length.as_mut() {
            *length = answer.len();
        }
    }
    CL_SUCCESS
}

/// Gives an ICD loader the table to call in place of `target`.
///
/// # Safety
/// `target` is a dispatch table of `entries` functions that stays valid, and the others are writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clInitLayer(
    entries: u32,
    target: *const *const c_void,
    own_entries: *mut u32,
    own_table: *mut *const *const c_void,
) -> i32 {
    if !crate::glibc::is_usable() || target.is_null() || own_entries.is_null() || own_table.is_null() {
        return CL_INVALID_VALUE;
    }
    // SAFETY: the caller's contract.
    unsafe {
        let table = layer::dispatch_table(host(), std::slice::from_raw_parts(target, entries as usize));
        // The loader fills the entries past ours from the layer below.
        *own_entries = entries.min(table.len() as u32);
        *own_table = Box::leak(Box::new(table)).as_ptr();
    }
    CL_SUCCESS
}
