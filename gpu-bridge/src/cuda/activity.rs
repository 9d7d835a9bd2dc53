//! Reads CUPTI's activity records. They grow from release to release, and the fields that are read here keep their places.

use std::ffi::{CStr, c_char};

use super::record::{Awaited, Command, Effect, Work};

/// The values of `CUpti_ActivityKind` that are read.
#[allow(missing_docs)]
pub mod kind {
    pub const MEMCPY: u32 = 1;
    pub const MEMSET: u32 = 2;
    /// Unlike `KERNEL`, it lets kernels run side by side.
    pub const CONCURRENT_KERNEL: u32 = 10;
    /// A copy between devices.
    pub const MEMCPY2: u32 = 22;
    pub const CUDA_EVENT: u32 = 36;
    pub const SYNCHRONIZATION: u32 = 38;
}

/// One record.
#[derive(Debug, PartialEq)]
pub struct Activity<'a> {
    /// The id of the call that it belongs to.
    pub correlation: u32,
    /// Its times are on CUPTI's clock, and a kernel's name has no number yet.
    pub effect: Effect,
    /// That name.
    pub name: Option<&'a CStr>,
}

/// `None` for a record that says nothing of use.
///
/// # Safety
/// `record` is a whole record of CUPTI's, which outlives the result.
pub unsafe fn read<'a>(record: *const u8) -> Option<Activity<'a>> {
    // SAFETY: each is called with the offset of a field that a record of its kind has.
    let byte = |offset| unsafe { record.add(offset).read() };
    // SAFETY: the same.
    let int = |offset| unsafe { record.add(offset).cast::<u32>().read_unaligned() };
    // SAFETY: the same.
    let long = |offset| unsafe { record.add(offset).cast::<u64>().read_unaligned() };
    let ran = |device, work, bytes| {
        Effect::Ran(Command {
            device: int(device),
            stream: int(device + 8),
            start: long(16),
            end: long(24),
            work,
            bytes,
        })
    };
    let is_pageable = |offset| match byte(offset) {
        1 => Some(true),
        2 => Some(false),
        _ => None,
    };
    let mut name = None;
    let (correlation, effect) = match int(0) {
        kind::CONCURRENT_KERNEL => {
            let text = long(104) as *const c_char;
            // SAFETY: it is null or a C string of CUPTI's.
            name = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
            let [grid, block] = [52, 64].map(|first| [first, first + 4, first + 8].map(int));
            (92, ran(40, Work::Kernel { name: 0, grid, block }, None))
        }
        kind::MEMCPY => {
            let work = match byte(4) {
                1 | 3 => Work::Write { is_pageable: is_pageable(5) },
                2 | 4 => Work::Read { is_pageable: is_pageable(6) },
                _ => Work::Copy,
            };
            (44, ran(32, work, Some(long(8))))
        }
        kind::MEMCPY2 => (60, ran(32, Work::Copy, Some(long(8)))),
        kind::MEMSET => (44, ran(32, Work::Fill, Some(long(8)))),
        kind::CUDA_EVENT => (4, Effect::RecordedEvent { event: int(16), stream: int(12) }),
        kind::SYNCHRONIZATION => {
            let (stream, event) = (int(32), Awaited::Event(int(36)));
            match int(4) {
                1 => (24, Effect::Waited(event)),
                2 => (24, Effect::HeldStream { stream, awaited: event }),
                3 => (24, Effect::Waited(Awaited::Stream(stream))),
                _ => return None,
            }
        }
        _ => return None,
    };
    Some(Activity { correlation: int(correlation), effect, name })
}
