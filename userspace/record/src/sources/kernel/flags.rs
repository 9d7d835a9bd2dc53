//! Tells the BPF programs which processes to record, and how.

use std::sync::Arc;

use libbpf_rs::{MapCore, MapFlags, MapHandle};
use weft_python::Layout;
use weft_wire::layout;

/// The kernel's table of each process's flags.
#[derive(Clone)]
pub struct ProcessFlags {
    pub(super) processes: Arc<MapHandle>,
    pub(super) interpreters: Arc<MapHandle>,
}

impl ProcessFlags {
    /// Adds `flags` to a process. Returns false if the table is full.
    pub fn mark(&self, pid: u32, flags: u32) -> bool {
        let key = pid.to_ne_bytes();
        let old =
            self.processes.lookup(&key, MapFlags::ANY).ok().flatten().and_then(|value| value.try_into().ok());
        // A process has one interpreter, so a new number replaces the old.
        let kept = if flags >> layout::INTERPRETER_SHIFT == 0 {
            u32::MAX
        } else {
            (1 << layout::INTERPRETER_SHIFT) - 1
        };
        let flags = flags | old.map_or(0, u32::from_ne_bytes) & kept;
        self.processes.update(&key, &flags.to_ne_bytes(), MapFlags::ANY).is_ok()
    }

    /// Gives a process the Python interpreter `number`, whose state is at `runtime`. No other program image has `serial`.
    pub fn set_interpreter(&self, pid: u32, number: u32, runtime: u64, serial: u32, python: &Layout) -> bool {
        let mut value = [runtime, serial.into()].map(u64::to_ne_bytes).concat();
        value.extend(python.fields().into_iter().flat_map(u32::to_ne_bytes));
        let is_set = self.interpreters.update(&number.to_ne_bytes(), &value, MapFlags::ANY).is_ok();
        if is_set {
            self.mark_if_alive(pid, layout::STACKS | number << layout::INTERPRETER_SHIFT);
        }
        is_set
    }

    /// Adds `flags` to a traced process that may have exited by now.
    pub fn mark_if_alive(&self, pid: u32, flags: u32) {
        if self.mark(pid, layout::TRACED | flags) && !crate::procfs::is_alive(pid) {
            self.unmark(pid);
        }
    }

    /// Forgets a process that was marked as it exited, before its pid is used again.
    pub fn unmark(&self, pid: u32) {
        // The kernel has usually removed it already.
        let _ = self.processes.delete(&pid.to_ne_bytes());
    }
}
