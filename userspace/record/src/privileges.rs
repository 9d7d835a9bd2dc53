//! What this process may do.

use rustix::process::{Resource, getrlimit, getuid, setpriority_process, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

const WORKING_NICE: i32 = -20;
const RESTING_NICE: i32 = -10;

/// The fix for missing privileges.
pub const FIX: &str = "Add --sudo, or see `weft doctor` for the capabilities that do the same.";

/// Whether it may load and attach tracing programs.
pub fn may_trace() -> bool {
    capabilities(None).is_ok_and(|sets| {
        sets.effective.contains(CapabilitySet::SYS_ADMIN)
            || sets.effective.contains(CapabilitySet::BPF | CapabilitySet::PERFMON)
    })
}

/// Whether it may trace processes that are not its descendants, where Yama forbids that to others.
pub fn may_ptrace() -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_PTRACE))
}

/// The one user whose processes it may record, unless it is root. Capabilities do not widen this.
pub fn only_user() -> Option<u32> {
    Some(getuid().as_raw()).filter(|uid| *uid != 0)
}

/// Takes the descriptors, locked memory and priority that it is allowed. A launched command has its own by now.
pub fn make_room() {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let mut limit = getrlimit(resource);
        limit.current = limit.maximum;
        // Lower limits only mean smaller buffers.
        let _ = setrlimit(resource, limit);
    }
    // It has little to do, but must get to it before the rings fill, also beside ranks that spin.
    let _ = setpriority_process(None, WORKING_NICE);
}

/// Runs `sleep` at a lower priority. The scheduler splits a group's weight over the CPUs by its threads' recent load, and
/// at full priority even an idle recorder would draw that away from a rank that competes with another group.
pub fn rest(sleep: impl FnOnce()) {
    let _ = setpriority_process(None, RESTING_NICE);
    sleep();
    let _ = setpriority_process(None, WORKING_NICE);
}

/// Gives up the calling thread's share of that priority.
pub fn yield_priority() {
    // If it never had any, it cannot get the default back either.
    let _ = setpriority_process(Some(rustix::thread::gettid()), 0);
}
