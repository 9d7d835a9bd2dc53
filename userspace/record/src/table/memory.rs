//! Follows each process's resident size, and on a NUMA machine the nodes that its pages are on.

use weft_decode::Output;
use weft_proto::{Kind, Nanos, StreamKind};

use super::{Process, ProcessTable};
use crate::recording::Recording;
use crate::{numa, procfs};

/// The least time between two readings, and what each process adds to that.
const PERIOD_NS: Nanos = 100_000_000;
const PERIOD_EACH_NS: Nanos = 10_000_000;
/// A size is written again once it has changed by this part.
const STEP: u64 = 100;
/// The pages' nodes are looked up once a process has this much, again when it has grown by an eighth, and else this often.
const PLACED_BYTES: u64 = 32 << 20;
const PLACEMENT_PERIOD_NS: Nanos = 10_000_000_000;
const PLACEMENTS_AT_ONCE: usize = 8;

/// What was last seen of a process's memory.
#[derive(Default)]
pub struct Memory {
    /// The resident size and its peak.
    sizes: [u64; 2],
    /// The kernel's peak as the program began, which is that of the programs before it.
    pub inherited_peak: u64,
    /// When its pages were last looked up, and at which size.
    placed: (Nanos, u64),
}

impl Process {
    fn write_resident(&mut self, out: &mut Output, time: Nanos, [bytes, peak]: [u64; 2]) {
        self.memory.sizes = [bytes, peak];
        let tid = Some(self.about.pid).filter(|pid| self.threads.contains_key(pid)).or(self
            .threads
            .keys()
            .copied()
            .min());
        if let Some(thread) = tid.and_then(|tid| self.threads.get_mut(&tid)) {
            thread.streams.push(out, StreamKind::Samples, time, Kind::Resident { bytes, peak });
        }
    }

    /// Takes the kernel's `peak` of a process that is exiting.
    pub(super) fn end_memory(&mut self, out: &mut Output, time: Nanos, peak: u64) {
        if self.is_detailed && peak > self.memory.inherited_peak {
            self.write_resident(out, time.saturating_sub(1), [0, peak]);
        }
    }
}

impl ProcessTable {
    /// Reads the sizes, if that is due at `now`.
    pub fn read_memory(&mut self, Recording { out, host, .. }: &mut Recording, now: Nanos) {
        if now < self.next_memory_reading {
            return;
        }
        let (mut count, mut placements) = (0, 0);
        // Before its first program, a launched command is still a copy of weft.
        let is_weft =
            |process: &Process| Some(process.about.pid) == self.command && process.about.exec_count == 0;
        for process in self.processes.values_mut().filter(|it| it.is_detailed && !is_weft(it)) {
            let Some(sizes @ [bytes, _]) = procfs::resident(process.about.pid) else { continue };
            count += 1;
            if sizes.iter().zip(process.memory.sizes).any(|(new, old)| new.abs_diff(old) > old / STEP) {
                process.write_resident(out, now, sizes);
            }
            let (time, then) = process.memory.placed;
            let is_due = bytes > then + then / 8 || now - time > PLACEMENT_PERIOD_NS && bytes > then / 2;
            if !host.cpu_nodes.is_empty()
                && bytes >= PLACED_BYTES
                && is_due
                && placements < PLACEMENTS_AT_ONCE
            {
                placements += 1;
                process.memory.placed = (now, bytes);
                let pages = numa::sample_pages(process.about.pid);
                process.about.pages_by_node =
                    pages.unwrap_or(std::mem::take(&mut process.about.pages_by_node));
            }
        }
        self.next_memory_reading = now + PERIOD_NS.max(count * PERIOD_EACH_NS);
    }
}
