//! Turns perf's records into the recorder's raw ones.

use perf_event_open_sys::bindings as abi;
use weft_wire::layout;
use weft_wire::raw::Head;

use crate::sources::queue::{self, Queue};

/// The registers to sample, and where the instruction, stack, frame and link registers come among them.
#[cfg(target_arch = "x86_64")]
pub(super) const REGISTERS: (u64, [usize; 4]) = (0b111 << 6, [2, 1, 0, usize::MAX]);
#[cfg(target_arch = "aarch64")]
pub(super) const REGISTERS: (u64, [usize; 4]) = (0b1111 << 29, [3, 2, 0, 1]);

/// What a counter's sample stands for.
#[derive(Clone, Copy)]
pub(super) struct Weight {
    pub counter: u16,
    /// 0 if each sample has its own.
    pub period: u64,
    pub scale: f64,
}

/// Queues a perf record as a raw record. Returns the number that it says were lost.
pub(super) fn convert(
    record: &[u8],
    cpu: u32,
    lifecycle: bool,
    weight: Option<Weight>,
    queue: &mut Queue,
) -> Option<u64> {
    use abi::{
        PERF_RECORD_COMM as COMM, PERF_RECORD_EXIT as EXIT, PERF_RECORD_FORK as FORK,
        PERF_RECORD_LOST as LOST, PERF_RECORD_MMAP2 as MMAP2, PERF_RECORD_SAMPLE as SAMPLE,
        PERF_RECORD_SWITCH as SWITCH,
    };
    const TRACED_TASK: u64 = 2;

    let word = |index: usize| record.get(index * 8..)?.first_chunk().map(|word| u64::from_ne_bytes(*word));
    let (kind, misc) = (word(0)? as u32, (word(0)? >> 32) as u32 & 0xffff);
    let head = |kind, extra| Head { cpu: cpu as u16, ..Head::new(kind, extra, 0) };
    // A sample starts with its thread and time, and every other record ends with them.
    let at = if kind == SAMPLE { 1 } else { (record.len() / 8).checked_sub(2)? };
    let (ids, time) = (word(at)?.rotate_left(32), word(at + 1)?);
    match kind {
        LOST => return word(2),
        SAMPLE => {
            let abi_at = 3 + usize::from(weight.is_some_and(|it| it.period == 0));
            let stack_at = abi_at + 1 + REGISTERS.0.count_ones() as usize;
            // A kernel thread has no registers of a user's.
            let size = word(stack_at).filter(|_| word(abi_at) != Some(0))? as usize;
            let used = if size == 0 { 0 } else { word(stack_at + 1 + size / 8)? };
            let [ip, sp, fp, lr] =
                REGISTERS.1.map(|index| index.checked_add(abi_at + 1).and_then(word).unwrap_or(0));
            let (head, count) = match weight {
                Some(Weight { counter, period, scale }) => {
                    let count = if period == 0 { word(3)? } else { period };
                    (
                        Head { function: counter, ..head(layout::STACK, queue::STACK_OF_COUNT) },
                        (count as f64 * scale) as u64,
                    )
                }
                None if misc & abi::PERF_RECORD_MISC_CPUMODE_MASK == abi::PERF_RECORD_MISC_KERNEL => {
                    (head(layout::STACK, queue::STACK_OF_KERNEL_SAMPLE), 0)
                }
                None => (head(layout::STACK, queue::STACK_OF_SAMPLE), 0),
            };
            let stack = record.get((stack_at + 1) * 8..)?.get(..used as usize)?;
            queue.push(ids, head, time, &[ip, sp, fp, lr, count, used], stack);
        }
        MMAP2 => {
            let device = rustix::fs::makedev(word(5)? as u32, (word(5)? >> 32) as u32);
            let place = [word(2)?, word(2)?.checked_add(word(3)?)?, word(4)?, device, word(6)?];
            queue.push(ids, head(queue::MAP, 0), time, &place, record.get(9 * 8..at * 8)?);
        }
        SWITCH if misc & abi::PERF_RECORD_MISC_SWITCH_OUT == 0 => {
            queue.push(ids, head(queue::SWITCH_IN, 0), time, &[], &[])
        }
        SWITCH => {
            let state = if misc & abi::PERF_RECORD_MISC_SWITCH_OUT_PREEMPT != 0 {
                layout::STATE_RUNNABLE
            } else {
                layout::STATE_SLEEPING
            };
            queue.push(ids, head(queue::SWITCH_OUT, state), time, &[], &[]);
        }
        FORK | EXIT if lifecycle => {
            let task = queue::ids(word(1)? as u32, word(2)? as u32);
            let (kind, birth) = if kind == FORK { (layout::FORK, time & !3) } else { (layout::TASK_EXIT, 0) };
            queue.push(ids, head(kind, 0), time, &[task, birth | TRACED_TASK, 0, 0, u64::MAX], &[]);
        }
        COMM if lifecycle && misc & abi::PERF_RECORD_MISC_COMM_EXEC != 0 => {
            let name = [word(2)?, if at > 3 { word(3)? } else { 0 }];
            queue.push(ids, head(layout::EXEC, 0), time, &[ids, TRACED_TASK, name[0], name[1], 0], &[]);
        }
        COMM if misc & abi::PERF_RECORD_MISC_COMM_EXEC != 0 => {
            queue.push(ids, head(queue::EXEC_BEGINS, 0), time, &[], &[])
        }
        _ => {}
    }
    None
}
