//! Tells the BPF programs which processes to record, and how.

use std::sync::Arc;

use libbpf_rs::{MapCore, MapFlags, MapHandle};
use weft_wire::layout;

/// The kernel's table of each process's flags.
#[derive(Clone)]
pub struct ProcessFlags(pub(super) Arc<MapHandle>);

impl ProcessFlags {
    /// Adds `flags` to a process. Returns false if the table is full.
    pub fn mark(&self, pid: u32, flags: u32) -> bool {
        let key = pid.to_ne_bytes();
        let old = self.0.lookup(&key, MapFlags::ANY).ok().flatten().and_then(|value| value.try_into().ok());
        let flags = flags | old.map_or(0, u32::from_ne_bytes);
        self.0.update(&key, &flags.to_ne_bytes(), MapFlags::ANY).is_ok()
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
        let _ = self.0.delete(&pid.to_ne_bytes());
    }
}
