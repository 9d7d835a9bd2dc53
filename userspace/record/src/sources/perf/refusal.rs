//! Why perf events cannot be had, and the fix.

use std::io;

use rustix::process::{Resource, getrlimit};

#[derive(Debug)]
pub enum Refusal {
    /// `perf_event_open` failed.
    Open(io::Error),
    /// Not even the smallest buffers could be mapped.
    LockedMemory,
    Descriptors,
    /// The processor, or the virtual machine, cannot sample such an event.
    NoSuchEvent,
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::EMFILE) => Self::Descriptors,
            Some(libc::ENOENT | libc::EOPNOTSUPP | libc::ENODEV) => Self::NoSuchEvent,
            _ => Self::Open(error),
        }
    }
}

fn limit(resource: Resource) -> u64 {
    getrlimit(resource).current.unwrap_or(u64::MAX)
}

impl Refusal {
    /// The cause and the fix.
    pub fn explain(&self) -> (String, &'static str) {
        let paranoia = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
        match (self, paranoia.trim().parse::<i32>()) {
            (Self::Open(error), Ok(level @ 3..)) if error.kind() == io::ErrorKind::PermissionDenied => (
                format!("kernel.perf_event_paranoid is {level}"),
                "Add --sudo, or have root run: sysctl kernel.perf_event_paranoid=2",
            ),
            (Self::Open(error), _) => (
                format!("perf_event_open is refused: {error}"),
                "Allow that call in the container's seccomp filter or the security module's policy.",
            ),
            (Self::LockedMemory, _) => (
                format!(
                    "locked memory is short (`ulimit -l` is {}, and all your profilers share kernel.perf_event_mlock_kb)",
                    limit(Resource::Memlock) >> 10
                ),
                "Raise `ulimit -l`, or end your other recordings.",
            ),
            (Self::NoSuchEvent, _) => (
                "this machine has no such hardware counters".into(),
                "A virtual machine needs a virtual PMU for them. The report's estimates of what bounds the code need none.",
            ),
            (Self::Descriptors, _) => (
                format!(
                    "each thread takes a file descriptor for each CPU, and `ulimit -Hn` is {}",
                    limit(Resource::Nofile)
                ),
                "Raise that limit, or add --sudo.",
            ),
        }
    }
}
