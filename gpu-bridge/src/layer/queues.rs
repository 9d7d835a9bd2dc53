//! Knows the program's queues, turns profiling on in new ones, and hides that it did.

use std::ffi::c_void;
use std::ptr::null_mut;

use rustc_hash::FxHashMap;

use super::driver::{self, Handle, SUCCESS, query};
use super::{Standing, backlog, emit, is_guest, now, standing, with_state};
use crate::record::Record;

const OUT_OF_ORDER: u64 = 1;
const PROFILING: u64 = 2;
const ON_DEVICE: u64 = 4;

/// A queue as the driver has it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Queue {
    pub id: u32,
    pub device: Handle,
    flags: u64,
}

impl Queue {
    pub fn is_profiled(&self) -> bool {
        self.flags & PROFILING != 0
    }

    pub fn is_out_of_order(&self) -> bool {
        self.flags & OUT_OF_ORDER != 0
    }
}

/// What the program asked for, where the layer added profiling.
#[derive(Clone)]
enum Asked {
    Flags,
    /// With its closing zero. Empty for a null list.
    List(Vec<u64>),
}

struct Entry {
    queue: Queue,
    asked: Option<Asked>,
    /// The reader has been told of it, and it has not been released since. An entry outlives a release
    /// because the queue may too, but an extension may also put another queue at its address.
    current: bool,
}

#[derive(Default)]
pub(super) struct Queues {
    entries: FxHashMap<Handle, Entry>,
    last_id: u32,
    any_hidden: bool,
}

impl Queues {
    /// The queue, unless it needs [`adopt`] first.
    pub fn get(&self, handle: Handle) -> Option<Queue> {
        self.entries.get(&handle).filter(|entry| entry.current).map(|entry| entry.queue)
    }

    pub fn forget_reader(&mut self) {
        self.entries.values_mut().for_each(|entry| entry.current = false);
    }

    fn asked(&self, handle: Handle) -> Option<&Asked> {
        self.entries.get(&handle)?.asked.as_ref()
    }
}

/// The queue behind a handle that the program passed.
#[inline]
pub(super) unsafe fn find(handle: Handle) -> Option<Queue> {
    // SAFETY: the caller's contract.
    with_state(|state| state.queues.get(handle)).or_else(|| unsafe { adopt(handle, None) })
}

/// Asks the driver about a queue, and tells the reader. `created` is given for a new one.
#[cold]
unsafe fn adopt(handle: Handle, created: Option<Option<Asked>>) -> Option<Queue> {
    if created.is_none() && standing() == Standing::Idle {
        return None;
    }
    // SAFETY: the program gave this handle to the driver as a queue.
    let (device, flags) = unsafe {
        let device = query(driver::clGetCommandQueueInfo, handle, driver::QUEUE_DEVICE)?;
        (device, query(driver::clGetCommandQueueInfo, handle, driver::QUEUE_PROPERTIES)?)
    };
    let queue = with_state(|state| {
        let queues = &mut state.queues;
        let same = |entry: &&Entry| (entry.queue.device, entry.queue.flags) == (device, flags);
        if let Some(entry) = queues.entries.get(&handle).filter(same).filter(|_| created.is_none()) {
            return entry.queue;
        }
        queues.last_id = queues.last_id.wrapping_add(1);
        let (queue, asked) = (Queue { id: queues.last_id, device, flags }, created.flatten());
        queues.any_hidden |= asked.is_some();
        queues.entries.insert(handle, Entry { queue, asked, current: false });
        queue
    });
    backlog::claim();
    let announce = |name: &[u8]| {
        let out_of_order = queue.is_out_of_order();
        emit(now(), Record::Queue { queue: queue.id, device: device as u64, out_of_order, name })
    };
    // SAFETY: the driver has just named this device.
    set_current(handle, unsafe {
        driver::with_text(driver::clGetDeviceInfo, device, driver::DEVICE_NAME, announce)
    });
    Some(queue)
}

fn set_current(handle: Handle, current: bool) {
    with_state(|state| state.queues.entries.get_mut(&handle).map(|entry| entry.current = current));
}

/// Makes a queue with profiling if the driver allows, and otherwise exactly as asked, errors included.
unsafe fn create_profiled(flags: u64, asked: Asked, make: impl Fn(bool) -> Handle) -> Handle {
    let profiled = if flags & (PROFILING | ON_DEVICE) == 0 && !is_guest() { make(true) } else { 0 };
    let (handle, asked) = if profiled != 0 { (profiled, Some(asked)) } else { (make(false), None) };
    if handle != 0 && flags & ON_DEVICE == 0 {
        // SAFETY: the driver has just made it.
        unsafe { adopt(handle, Some(asked)) };
    }
    handle
}

pub(super) unsafe extern "C-unwind" fn create(
    context: Handle,
    device: Handle,
    flags: u64,
    error: *mut i32,
) -> Handle {
    // SAFETY: the program's own arguments, but for one valid flag.
    unsafe {
        create_profiled(flags, Asked::Flags, |profile| {
            driver::clCreateCommandQueue(
                context,
                device,
                if profile { flags | PROFILING } else { flags },
                error,
            )
        })
    }
}

/// The flags in a zero-ended list of names and values, and that list with profiling added.
fn with_profiling(asked: &[u64]) -> (u64, Vec<u64>) {
    let mut pairs = asked.as_chunks::<2>().0.to_vec();
    let name = u64::from(driver::QUEUE_PROPERTIES);
    let place = pairs.iter().position(|pair| pair[0] == name).unwrap_or_else(|| {
        pairs.push([name, 0]);
        pairs.len() - 1
    });
    let flags = pairs[place][1];
    pairs[place][1] |= PROFILING;
    (flags, pairs.into_iter().flatten().chain([0]).collect())
}

pub(super) unsafe extern "C-unwind" fn create_with_properties(
    context: Handle,
    device: Handle,
    properties: *const u64,
    error: *mut i32,
) -> Handle {
    // SAFETY: OpenCL defines the list as null, or pairs up to a zero name. The rest is the program's own.
    unsafe {
        let mut len = 0;
        while !properties.is_null() && *properties.add(len) != 0 {
            len += 2;
        }
        let asked = driver::array(properties, len as u32 + 1);
        let (flags, changed) = with_profiling(asked);
        create_profiled(flags, Asked::List(asked.to_vec()), |profile| {
            let properties = if profile { changed.as_ptr() } else { properties };
            driver::clCreateCommandQueueWithProperties(context, device, properties, error)
        })
    }
}

pub(super) unsafe extern "C-unwind" fn release(queue: Handle) -> i32 {
    // Held events keep their queue alive.
    backlog::collect_finished();
    set_current(queue, false);
    // SAFETY: the program's own call.
    unsafe { driver::clReleaseCommandQueue(queue) }
}

pub(super) unsafe extern "C-unwind" fn info(
    queue: Handle,
    what: u32,
    size: usize,
    out: *mut c_void,
    len: *mut usize,
) -> i32 {
    if what == driver::QUEUE_REFERENCE_COUNT {
        backlog::collect_finished();
    }
    let asks_properties = matches!(what, driver::QUEUE_PROPERTIES | driver::QUEUE_PROPERTIES_ARRAY);
    let asked = asks_properties.then(|| with_state(|state| state.queues.asked(queue).cloned())).flatten();
    // SAFETY: the program's own call. `out` is written only within `size`, and `len` only if it is given.
    unsafe {
        if let (Some(Asked::List(list)), driver::QUEUE_PROPERTIES_ARRAY) = (&asked, what)
            && driver::clGetCommandQueueInfo(queue, what, 0, null_mut(), &mut 0) == SUCCESS
        {
            let bytes = size_of_val(&list[..]);
            if !out.is_null() {
                if size < bytes {
                    return driver::INVALID_VALUE;
                }
                out.copy_from_nonoverlapping(list.as_ptr().cast(), bytes);
            }
            if !len.is_null() {
                len.write_unaligned(bytes);
            }
            return SUCCESS;
        }
        let status = driver::clGetCommandQueueInfo(queue, what, size, out, len);
        if asked.is_some()
            && what == driver::QUEUE_PROPERTIES
            && status == SUCCESS
            && size >= size_of::<u64>()
        {
            hide_flag(out.cast());
        }
        status
    }
}

unsafe fn hide_flag(flags: *mut u64) {
    if !flags.is_null() {
        // SAFETY: the driver has just written the flags there.
        unsafe { flags.write_unaligned(flags.read_unaligned() & !PROFILING) }
    }
}

/// OpenCL 1.0 lets a program change a queue's flags.
pub(super) unsafe extern "C-unwind" fn set_property(
    queue: Handle,
    flags: u64,
    on: u32,
    old: *mut u64,
) -> i32 {
    // SAFETY: the program's own call.
    unsafe {
        let status = driver::clSetCommandQueueProperty(queue, flags, on, old);
        if status == SUCCESS {
            let asked = with_state(|state| state.queues.asked(queue).cloned());
            if asked.is_some() {
                hide_flag(old);
            }
            adopt(queue, Some(asked.filter(|_| flags & PROFILING == 0)));
        }
        status
    }
}

pub(super) unsafe extern "C-unwind" fn profiling_info(
    event: Handle,
    what: u32,
    size: usize,
    out: *mut c_void,
    len: *mut usize,
) -> i32 {
    // SAFETY: the program's own call, and a question about the event that it passed.
    unsafe {
        if with_state(|state| state.queues.any_hidden)
            && let Some(queue) = query(driver::clGetEventInfo, event, driver::EVENT_COMMAND_QUEUE)
            && with_state(|state| state.queues.asked(queue).is_some())
        {
            return driver::PROFILING_INFO_NOT_AVAILABLE;
        }
        driver::clGetEventProfilingInfo(event, what, size, out, len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn profiling_joins_the_flags_or_gets_a_pair_of_its_own() {
        assert_eq!(with_profiling(&[]), (0, vec![0x1093, 2, 0]));
        assert_eq!(with_profiling(&[0x1096, 0x1093, 0]), (0, vec![0x1096, 0x1093, 0x1093, 2, 0]));
        assert_eq!(with_profiling(&[0x1093, 1, 0x1096, 4, 0]), (1, vec![0x1093, 3, 0x1096, 4, 0]));
    }
}
