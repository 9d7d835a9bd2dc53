//! Finds what a thread sleeps on, and the call paths of its sites.

use std::ops::Range;

use rustc_hash::FxHashMap;
use weft_decode::{Code, Output};
use weft_proto::{Blocker, Kind, NameId, Nanos, StackId};
use weft_wire::layout;
use weft_wire::raw::Record;

use super::{Process, ProcessTable};
use crate::recording::Recording;
use crate::sources::kernel::classes;

/// The most sites that a thread keeps, and the most futexes that a process does. Those in use are then learned again.
const MAX_KNOWN: usize = 4096;
/// Each name takes a search of symbol tables.
const MAX_NAMED_LOCKS: usize = 64;

/// The words of a `SWITCH` record that describe a sleep.
const SITE: usize = 10;
const OBJECT: usize = 11;
const FUTEX: usize = 12;

/// One thread's stacks, by site.
#[derive(Default)]
pub struct Sites {
    known: FxHashMap<u64, [StackId; 2]>,
    /// The kernel's part of the stack that is to follow, and when that came.
    kernel: (StackId, Nanos),
}

impl Sites {
    /// The user's and the kernel's stack at `site`.
    pub fn stacks(&self, site: u64) -> [StackId; 2] {
        self.known.get(&site).copied().unwrap_or_default()
    }

    pub fn add_kernel_stack(&mut self, stack: StackId, time: Nanos) {
        self.kernel = (stack, time);
    }

    /// The kernel's part of a stack that was taken at `time`.
    pub fn take_kernel_stack(&mut self, time: Nanos) -> StackId {
        let (stack, taken) = std::mem::take(&mut self.kernel);
        if time.saturating_sub(taken) < 4 * layout::PYTHON_LEAD_NS { stack } else { StackId::NONE }
    }

    pub fn learn(&mut self, site: u64, stack: StackId, time: Nanos) {
        if self.known.len() >= MAX_KNOWN {
            self.known.clear();
        }
        let kernel = self.take_kernel_stack(time);
        self.known.insert(site, [stack, kernel]);
    }
}

/// The futexes that a process's threads have slept on.
#[derive(Default)]
pub struct Futexes {
    known: FxHashMap<u64, (Blocker, NameId)>,
    named: usize,
}

/// Whether a wait with this operation and expected value is for a contended lock. The C libraries and Rust's mark one
/// with 2 or 3, or with a high bit beside its owner or its count.
fn awaits_lock(operation: u32, value: u32) -> bool {
    const LOCK_PI: [u32; 2] = [6, 13];
    const NO_LOCK: [u32; 2] = [1 << 31, u32::MAX];
    LOCK_PI.contains(&(operation & 0x7f))
        || matches!(value, 2 | 3)
        || value >> 30 != 0 && !NO_LOCK.contains(&value)
}

impl Process {
    /// Where its Python interpreter keeps its state, of which the GIL is a part.
    fn python_runtime(&self, code: &Code) -> Option<Range<u64>> {
        let sites = &self.calls.sites;
        sites.modules.iter().find_map(|&index| {
            let (python, bias) = (code.module(index).interpreter.as_ref()?, sites.space.bias(index)?);
            let start = python.runtime.wrapping_add(bias);
            Some(start..start.saturating_add(python.runtime_bytes))
        })
    }

    /// The global variable that holds `address`.
    fn variable_at(&self, code: &Code, address: u64) -> Option<String> {
        let sites = &self.calls.sites;
        let below = sites
            .modules
            .iter()
            .filter_map(|&index| Some((address.checked_sub(sites.space.bias(index)?)?, index)));
        let (offset, index) = below.min().filter(|(offset, _)| *offset <= u32::MAX.into())?;
        let elf = &code.module(index).elf;
        let holds = |it: &weft_symbols::Symbol| !it.function && offset.wrapping_sub(it.address) < it.size;
        // A library's full table can take longer to read than a ring takes to fill.
        let symbol =
            if elf.is_executable() { elf.symbols().find(holds) } else { elf.dynamic_symbols().find(holds) };
        symbol.map(|symbol| weft_symbols::demangle(symbol.name))
    }

    /// What the futex at `address` is. One counter can pass through a lock's values, so it must never have had another.
    fn futex(&mut self, out: &mut Output, code: &Code, address: u64, wait: u64) -> (Blocker, NameId) {
        let is_lock = awaits_lock((wait >> 32) as u32, wait as u32);
        if let Some(known) = self.futexes.known.get_mut(&address) {
            if known.0 == Blocker::Lock && !is_lock {
                *known = (Blocker::Condition, NameId::NONE);
            }
            return *known;
        }
        let found = match is_lock {
            _ if self.python_runtime(code).is_some_and(|runtime| runtime.contains(&address)) => {
                (Blocker::Gil, NameId::NONE)
            }
            true if self.is_detailed && self.futexes.named < MAX_NAMED_LOCKS => {
                self.futexes.named += 1;
                (Blocker::Lock, self.variable_at(code, address).map_or(NameId::NONE, |name| out.name(&name)))
            }
            true => (Blocker::Lock, NameId::NONE),
            false => (Blocker::Condition, NameId::NONE),
        };
        if self.futexes.known.len() >= MAX_KNOWN {
            self.futexes.known.retain(|_, (_, name)| name.is_some());
        }
        *self.futexes.known.entry(address).or_insert(found)
    }
}

impl ProcessTable {
    /// Takes the `SWITCH` record in which a thread has left its CPU, which says more if it has gone to sleep.
    pub(super) fn blocked(&mut self, recording: &mut Recording, (pid, tid): (u32, u32), record: &Record) {
        let Some(process) = self.processes.get_mut(&pid).filter(|_| record.word(SITE) != 0) else { return };
        let (out, code, object) = (&mut recording.out, &recording.shared.code, record.word(OBJECT));
        let is_named = process.is_detailed && object != 0;
        let (on, object) =
            match record.head.function.checked_sub(1).map(|number| (number, classes::of(number))) {
                None if record.head.extra == layout::STATE_UNINTERRUPTIBLE => {
                    let find =
                        || if is_named { self.files.name_mapped(out, pid, object) } else { NameId::NONE };
                    (Blocker::Fault, *process.mapped_files.entry(object).or_insert_with(find))
                }
                Some((number, _)) if i64::from(number) == libc::SYS_futex => {
                    process.futex(out, code, object, record.word(FUTEX))
                }
                Some(_) if is_named => (Blocker::File, self.files.name(out, object)),
                Some((number, _)) if object != 0 || i64::from(number) == libc::SYS_io_getevents => {
                    (Blocker::File, NameId::NONE)
                }
                Some((number, _)) if classes::starts_process(number) => (Blocker::Child, NameId::NONE),
                Some((_, layout::CALL_SLEEP)) => (Blocker::Timer, NameId::NONE),
                Some((_, layout::CALL_WRITE | layout::CALL_SEND)) => (Blocker::Room, NameId::NONE),
                _ => (Blocker::Other, NameId::NONE),
            };
        let Some(thread) = process.threads.get_mut(&tid) else { return };
        let [stack, kernel] = thread.sites.stacks(record.word(SITE));
        thread.asleep_at = Some((record.time, stack)).filter(|_| stack.is_some());
        thread.emit(out, record.time, Kind::Blocked { on, object, stack, kernel });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locks_are_told_from_other_futexes_by_their_values() {
        // glibc's mutex, read-write lock, robust mutex and priority-inheriting mutex, musl's mutex and Rust's RwLock.
        let locks =
            [(128, 2), (393, 3), (0, 1 << 31 | 4711), (134, 0), (128, 1 << 31 | 16), (137, 0x7fff_ffff)];
        assert!(locks.into_iter().all(|(operation, value)| awaits_lock(operation, value)));
        // glibc's condition variable and join, musl's semaphore and Rust's `park`.
        let others = [(393, 0), (265, 4711), (128, 1 << 31), (137, u32::MAX)];
        assert!(!others.into_iter().any(|(operation, value)| awaits_lock(operation, value)));
    }
}
