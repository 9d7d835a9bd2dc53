//! The calls that wait for commands or ask about them.

use std::ffi::c_void;

use super::backlog::{self, Waited};
use super::driver::{self, Handle, SUCCESS};
use super::enqueue::emit_dependencies;
use super::{emit, now, queues, with_state};
use crate::record::Record;

/// A wait that failed may have returned early, so it vouches for no command.
fn collect(status: i32, waited: Waited) -> i32 {
    backlog::collect_after(if status == SUCCESS { waited } else { Waited::Commands(&[]) });
    status
}

pub(super) unsafe extern "C-unwind" fn finish(handle: Handle) -> i32 {
    // SAFETY: the program's own call.
    unsafe {
        let Some(queue) = queues::find(handle) else { return driver::clFinish(handle) };
        let began = now();
        emit(began, Record::AwaitQueue { queue: queue.id });
        backlog::collect_ahead(&queue, began);
        collect(driver::clFinish(handle), Waited::Queue { id: queue.id, began })
    }
}

pub(super) unsafe extern "C-unwind" fn wait_for_events(count: u32, list: *const Handle) -> i32 {
    // SAFETY: the program's own call.
    unsafe {
        let events = driver::array(list, count);
        emit_dependencies(now(), events);
        let mut commands: Vec<_> =
            with_state(|state| events.iter().filter_map(|&event| state.events.get(event)).collect());
        commands.sort_unstable();
        collect(driver::clWaitForEvents(count, list), Waited::Commands(&commands))
    }
}

pub(super) unsafe extern "C-unwind" fn event_info(
    event: Handle,
    what: u32,
    size: usize,
    out: *mut c_void,
    len: *mut usize,
) -> i32 {
    // SAFETY: the program's own call. Both answers looked at are 32-bit integers that the driver has written.
    unsafe {
        let status = driver::clGetEventInfo(event, what, size, out, len);
        let answer = out.cast::<i32>();
        match what {
            _ if status != SUCCESS || answer.is_null() || size < size_of::<i32>() => {}
            driver::EVENT_REFERENCE_COUNT if with_state(|state| state.backlogs.holds(event)) => {
                answer.write_unaligned(answer.read_unaligned().wrapping_sub(1))
            }
            driver::EVENT_EXECUTION_STATUS if answer.read_unaligned() <= driver::COMPLETE => {
                backlog::collect_finished()
            }
            _ => {}
        }
        status
    }
}

pub(super) unsafe extern "C-unwind" fn create_user_event(context: Handle, error: *mut i32) -> Handle {
    // SAFETY: the program's own call.
    let event = unsafe { driver::clCreateUserEvent(context, error) };
    with_state(|state| state.events.forget(event));
    event
}

/// Held events keep their context alive, so they go first.
pub(super) unsafe extern "C-unwind" fn release_context(context: Handle) -> i32 {
    backlog::collect_finished();
    // SAFETY: the program's own call.
    unsafe { driver::clReleaseContext(context) }
}

pub(super) unsafe extern "C-unwind" fn context_info(
    context: Handle,
    what: u32,
    size: usize,
    out: *mut c_void,
    len: *mut usize,
) -> i32 {
    if what == driver::CONTEXT_REFERENCE_COUNT {
        backlog::collect_finished();
    }
    // SAFETY: the program's own call.
    unsafe { driver::clGetContextInfo(context, what, size, out, len) }
}
