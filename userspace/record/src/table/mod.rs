//! The processes and threads that the recorder knows of, and the kernel's records about them.

pub mod buffers;
mod bystanders;
mod details;
mod files;
mod generated;
mod lifecycle;
mod memory;
mod process;
mod python;
mod scheduler;
mod sleeps;
mod threads;

use rustc_hash::FxHashMap;
use weft_proto::{Nanos, schema};

use self::bystanders::Bystanders;
pub use self::details::Details;
use self::files::Files;
pub use self::generated::PerfMap;
pub use self::process::{Loaded, Process, Thread};
pub use self::scheduler::{half_switched, interrupted, switched, woken};
pub use self::threads::{on_counted_syscalls, on_kernel_stack, on_stack, on_syscall};
use crate::modules::Modules;
use crate::recording::Recording;
use crate::sources::kernel::ProcessFlags;

/// Keeps account of what the kernel's probes cost the threads.
pub trait CostAccount {
    /// Whether system calls were not being recorded at `time`.
    fn hides_syscalls(&self, time: Nanos) -> bool;
    fn charge_syscall(&mut self, thread: &mut Thread, ns: Nanos);
    fn count_syscall(&mut self, thread: &Thread, uses_file: bool);
    fn charge_sample(&mut self, thread: &mut Thread, ns: Nanos);
}

/// Why a program image ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Exit,
    Exec,
    Recording,
}

/// A program image that has left the table. The recorder's other parts have yet to let go of it.
pub struct Ended {
    pub process: Box<Process>,
    pub time: Nanos,
    pub ending: Ending,
}

#[derive(Default)]
pub struct ProcessTable {
    pub processes: FxHashMap<u32, Box<Process>>,
    pub modules: Modules,
    pub files: Files,
    /// How many processes there have been.
    pub count: u64,
    /// One that made library calls, or had a fault, has ended with a status other than 0.
    pub has_failures: bool,
    /// Whether the inline library can reach the recorder.
    pub has_rendezvous: bool,
    pub ended: Vec<Ended>,
    /// The ids that have gone out of use since the last flush.
    retired: schema::Ended,
    bystanders: Bystanders,
    flags: Option<ProcessFlags>,
    pub details: Details,
    /// The last number that a Python interpreter was given.
    last_interpreter: u32,
    /// Python code objects of processes that are yet to be known, by pid.
    early_code: Vec<(u32, Vec<u64>)>,
    /// By CPU, when an adopted thread was last taken to be running there.
    adopted_on: FxHashMap<u32, Nanos>,
    next_memory_reading: Nanos,
    /// The launched command's process.
    command: Option<u32>,
}

impl ProcessTable {
    pub fn new(flags: Option<ProcessFlags>, details: Details, command: Option<u32>) -> Self {
        Self { flags, details, command, has_rendezvous: command.is_some(), ..Self::default() }
    }

    pub fn contains(&self, pid: u32) -> bool {
        self.processes.contains_key(&pid)
    }

    /// Whether `pid` is no rank, and is the parent of one that was already running.
    pub fn is_launcher(&self, pid: u32) -> bool {
        let Some(own) = self.processes.get(&pid).filter(|it| !it.about.joined_late) else { return false };
        self.processes.values().any(|it| it.about.parent == own.about.id && it.about.joined_late)
    }

    pub fn get_mut(&mut self, pid: u32) -> Option<&mut Process> {
        self.processes.get_mut(&pid).map(Box::as_mut)
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Process> {
        self.processes.values_mut().map(Box::as_mut)
    }

    pub fn pids(&self) -> Vec<u32> {
        self.processes.keys().copied().collect()
    }

    /// Whether so many threads have ended that the trace's readers should be told now, and let go of them.
    pub fn has_many_retired(&self) -> bool {
        self.retired.threads.len() + self.bystanders.retired_threads() >= 256
    }

    /// Writes the definitions that have changed, and says which are out of use as of `now`.
    pub fn publish(&mut self, recording: &mut Recording, now: Nanos) {
        let out = &mut recording.out;
        for process in self.all_mut() {
            if process.is_detailed && !process.calls.sites.modules.is_empty() && process.about.lane != 0 {
                process.threads.values_mut().take(1024).for_each(|thread| thread.refresh(out));
            }
            process.publish(out, now);
        }
        self.bystanders.sweep(now, &mut self.retired);
        let communicators = recording.shared.take_ended_communicators();
        let retired = schema::Ended { communicators, ..std::mem::take(&mut self.retired) };
        if retired != schema::Ended::default() {
            out.writer.define(schema::Ended { time_ns: now, ..retired });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::bystanders::Task;
    use super::*;

    #[test]
    fn threads_that_end_at_their_last_switch_count_as_retired() {
        let mut table = ProcessTable::default();
        for tid in 2..258 {
            assert!(!table.has_many_retired());
            let task = Task { pid: 1, tid, birth: 0, kernel_thread: false, traced: true, name: [0; 2] };
            table.bystanders.keep(task, weft_proto::ThreadId(tid));
            table.bystanders.forget(&task);
        }
        assert!(table.has_many_retired());
    }
}
