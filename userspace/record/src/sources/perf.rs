//! Stack samples and code mappings from `perf_event_open`, and without BPF also switches, forks and exits.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::MmapRaw;
use weft_wire::layout::{self, STACK_BYTES};
use weft_wire::raw::Head;

use super::queue::{self, Queue};
use super::{Source, Status};

const ALL_BUFFERS_BYTES: usize = 64 << 20;
const BUFFER_BYTES: std::ops::RangeInclusive<usize> = (128 << 10)..=(4 << 20);

/// `struct perf_event_attr`, up to its sixth version.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Attributes {
    kind: u32,
    size: u32,
    config: u64,
    sample_period: u64,
    sample_type: u64,
    read_format: u64,
    flags: u64,
    wakeup: [u32; 2],
    unused: [u64; 3],
    user_registers: u64,
    user_stack: u32,
    clock: i32,
    more_unused: [u64; 3],
}

mod flag {
    pub const INHERIT: u64 = 1 << 1;
    pub const EXCLUDE_KERNEL: u64 = 1 << 5;
    pub const EXCLUDE_HYPERVISOR: u64 = 1 << 6;
    pub const EXCLUDE_IDLE: u64 = 1 << 7;
    pub const MMAP: u64 = 1 << 8 | 1 << 23;
    pub const COMM: u64 = 1 << 9 | 1 << 24;
    pub const TASK: u64 = 1 << 13;
    pub const WATERMARK: u64 = 1 << 14;
    pub const SAMPLE_ID_ALL: u64 = 1 << 18;
    pub const USE_CLOCK: u64 = 1 << 25;
    pub const CONTEXT_SWITCH: u64 = 1 << 26;
}

const SAMPLE_TID_AND_TIME: u64 = 1 << 1 | 1 << 2;
const SAMPLE_USER_REGISTERS_AND_STACK: u64 = 1 << 12 | 1 << 13;
const SET_PERIOD: u64 = 0x4008_2404;
const SET_OUTPUT: u64 = 0x2405;
const SET_BPF: u64 = 0x4004_2408;

/// The registers to sample, and where the instruction, stack, frame and link registers come among them.
#[cfg(target_arch = "x86_64")]
const REGISTERS: (u64, [usize; 4]) = (0b111 << 6, [2, 1, 0, usize::MAX]);
#[cfg(target_arch = "aarch64")]
const REGISTERS: (u64, [usize; 4]) = (0b1111 << 29, [3, 2, 0, 1]);

struct Buffer {
    cpu: u32,
    event: OwnedFd,
    memory: MmapRaw,
}

/// One buffer a CPU, and the events that fill them.
pub struct Perf {
    attributes: Attributes,
    cpus: Vec<u32>,
    buffers: Vec<Buffer>,
    redirected: Vec<OwnedFd>,
    wrapped: Vec<u8>,
}

fn control(event: &OwnedFd, request: u64, argument: i32) -> io::Result<()> {
    // SAFETY: both requests take a descriptor by value.
    if unsafe { libc::ioctl(event.as_raw_fd(), request as _, argument) } < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

impl Perf {
    fn new(cpus: &[u32], rate: u32, flags: u64) -> Self {
        const SOFTWARE: u32 = 1;
        const CPU_CLOCK: u64 = 0;
        const DUMMY: u64 = 9;
        let attributes = Attributes {
            kind: SOFTWARE,
            size: size_of::<Attributes>() as u32,
            config: if rate > 0 { CPU_CLOCK } else { DUMMY },
            sample_period: period(rate),
            sample_type: SAMPLE_TID_AND_TIME | SAMPLE_USER_REGISTERS_AND_STACK,
            flags: flags
                | flag::MMAP
                | flag::COMM
                | flag::WATERMARK
                | flag::SAMPLE_ID_ALL
                | flag::USE_CLOCK
                | flag::EXCLUDE_HYPERVISOR,
            user_registers: REGISTERS.0,
            user_stack: STACK_BYTES as u32,
            clock: libc::CLOCK_MONOTONIC,
            ..Default::default()
        };
        Self {
            attributes,
            cpus: cpus.into(),
            buffers: Vec::new(),
            redirected: Vec::new(),
            wrapped: Vec::new(),
        }
    }

    /// Watches every CPU. The BPF program `filter` picks the samples to keep.
    pub fn system_wide(cpus: &[u32], rate: u32, filter: BorrowedFd) -> io::Result<Self> {
        let mut perf = Self::new(cpus, rate, flag::EXCLUDE_IDLE);
        for &cpu in cpus {
            let event = perf.open(-1, cpu)?;
            if rate > 0 {
                control(&event, SET_BPF, filter.as_raw_fd())?;
            }
            perf.add_buffer(cpu, event)?;
        }
        Ok(perf)
    }

    /// Watches nothing until [`Self::follow`], and then needs no privileges.
    pub fn for_own_threads(cpus: &[u32], rate: u32) -> Self {
        Self::new(cpus, rate, flag::INHERIT | flag::EXCLUDE_KERNEL | flag::TASK | flag::CONTEXT_SWITCH)
    }

    /// Watches the thread `tid`, and all that it starts from now on.
    pub fn follow(&mut self, tid: u32) -> io::Result<()> {
        for cpu in self.cpus.clone() {
            let event = self.open(tid as i32, cpu)?;
            match self.buffers.iter().find(|buffer| buffer.cpu == cpu) {
                Some(buffer) => {
                    control(&event, SET_OUTPUT, buffer.event.as_raw_fd())?;
                    self.redirected.push(event);
                }
                None => self.add_buffer(cpu, event)?,
            }
        }
        Ok(())
    }

    fn open(&self, tid: i32, cpu: u32) -> io::Result<OwnedFd> {
        const CLOEXEC: libc::c_ulong = 8;
        // SAFETY: the attributes state their own size, and a descriptor that comes back is new.
        unsafe {
            match libc::syscall(libc::SYS_perf_event_open, &raw const self.attributes, tid, cpu, -1, CLOEXEC)
            {
                -1 => Err(io::Error::last_os_error()),
                fd => Ok(OwnedFd::from_raw_fd(fd as i32)),
            }
        }
    }

    fn add_buffer(&mut self, cpu: u32, event: OwnedFd) -> io::Result<()> {
        // Buffers are locked memory: each CPU's own allowance, and a share of the process's limit.
        let locked =
            rustix::process::getrlimit(rustix::process::Resource::Memlock).current.unwrap_or(u64::MAX);
        let allowed = if rustix::process::geteuid().is_root() {
            usize::MAX
        } else {
            locked as usize / self.cpus.len() + (512 << 10)
        };
        let wanted = (ALL_BUFFERS_BYTES / self.cpus.len()).max(512 << 10).min(allowed);
        let mut bytes = 1 << wanted.clamp(*BUFFER_BYTES.start(), *BUFFER_BYTES.end()).ilog2();
        let memory = loop {
            match memmap2::MmapOptions::new().len(rustix::param::page_size() + bytes).map_raw(&event) {
                Err(_) if bytes > *BUFFER_BYTES.start() => bytes /= 2,
                memory => break memory?,
            }
        };
        self.buffers.push(Buffer { cpu, event, memory });
        Ok(())
    }

    /// Stops or restarts the samples. The news of mapped code goes on.
    pub fn set_sampling(&self, is_on: bool) {
        const NEVER: u64 = 1 << 60;
        let period = if is_on { self.attributes.sample_period } else { NEVER };
        for buffer in &self.buffers {
            // SAFETY: the request reads one 64-bit number. It cannot fail for a sampling event and such a period.
            unsafe { libc::ioctl(buffer.event.as_raw_fd(), SET_PERIOD as _, &raw const period) };
        }
    }
}

impl Source for Perf {
    /// The kernel signals when a buffer is half full.
    fn alarms(&self) -> Vec<BorrowedFd<'_>> {
        self.buffers.iter().map(|buffer| buffer.event.as_fd()).collect()
    }

    fn poll(&mut self, queue: &mut Queue) -> Status {
        const HEAD_OFFSET: usize = 1024;
        let page = rustix::param::page_size();
        let lifecycle = self.attributes.flags & flag::TASK != 0;
        let (mut lost, mut fill) = (0, 0f32);
        for buffer in &self.buffers {
            let (start, size) = (buffer.memory.as_mut_ptr(), buffer.memory.len() - page);
            // SAFETY: the first page holds these two positions, and the kernel leaves the bytes between them alone.
            let (head, tail, bytes) = unsafe {
                let position = |offset| AtomicU64::from_ptr(start.add(offset).cast());
                (position(HEAD_OFFSET), position(HEAD_OFFSET + 8), |at, length| {
                    std::slice::from_raw_parts(start.add(page + at), length)
                })
            };
            let (end, mut at) = (head.load(Ordering::Acquire), tail.load(Ordering::Relaxed));
            fill = fill.max((end - at) as f32 / size as f32);
            while at < end {
                let offset = at as usize % size;
                let length =
                    usize::from(u16::from_ne_bytes([bytes(offset, 8)[6], bytes(offset, 8)[7]])).max(8);
                let record = if offset + length <= size {
                    bytes(offset, length)
                } else {
                    self.wrapped.clear();
                    self.wrapped.extend_from_slice(bytes(offset, size - offset));
                    self.wrapped.extend_from_slice(bytes(0, offset + length - size));
                    &self.wrapped
                };
                lost += convert(record, buffer.cpu, lifecycle, queue).unwrap_or(0);
                at += length as u64;
            }
            tail.store(end, Ordering::Release);
        }
        // Without BPF, these buffers hold the scheduler's events too. Their alarm is enough to keep them from filling.
        let (lost_events, lost_samples) = if lifecycle { (lost, 0) } else { (0, lost) };
        Status { fill: if fill > 0.75 { fill } else { 0.0 }, lost_events, lost_samples }
    }
}

/// The time between samples at `rate`, or 0.
pub fn period(rate: u32) -> u64 {
    1_000_000_000u64.checked_div(rate.into()).unwrap_or(0)
}

/// Queues a perf record as a raw record. Returns the number that it says were lost.
fn convert(record: &[u8], cpu: u32, lifecycle: bool, queue: &mut Queue) -> Option<u64> {
    const LOST: u32 = 2;
    const COMM: u32 = 3;
    const EXIT: u32 = 4;
    const FORK: u32 = 7;
    const SAMPLE: u32 = 9;
    const MMAP2: u32 = 10;
    const SWITCH: u32 = 14;
    const IN_KERNEL: u64 = 1;
    const EXEC_OR_SWITCH_OUT: u64 = 1 << 13;
    const PREEMPTED: u64 = 1 << 14;
    const TRACED_TASK: u64 = 2;

    let word = |index: usize| record.get(index * 8..)?.first_chunk().map(|word| u64::from_ne_bytes(*word));
    let (kind, misc) = (word(0)? as u32, word(0)? >> 32 & 0xffff);
    let head = |kind, extra| Head { cpu: cpu as u16, ..Head::new(kind, extra, 0) };
    // A sample starts with its thread and time, and every other record ends with them.
    let at = if kind == SAMPLE { 1 } else { (record.len() / 8).checked_sub(2)? };
    let (ids, time) = (word(at)?.rotate_left(32), word(at + 1)?);
    match kind {
        LOST => return word(2),
        SAMPLE if word(3)? != 0 => {
            let stack_at = 4 + REGISTERS.0.count_ones() as usize;
            let size = word(stack_at)? as usize;
            let used = if size == 0 { 0 } else { word(stack_at + 1 + size / 8)? };
            let [ip, sp, fp, lr] = REGISTERS.1.map(|index| index.checked_add(4).and_then(word).unwrap_or(0));
            let reason =
                if misc & 7 == IN_KERNEL { queue::STACK_OF_KERNEL_SAMPLE } else { queue::STACK_OF_SAMPLE };
            let stack = record.get((stack_at + 1) * 8..)?.get(..used as usize)?;
            queue.push(ids, head(layout::STACK, reason), time, &[ip, sp, fp, lr, 0, used], stack);
        }
        MMAP2 => {
            let device = rustix::fs::makedev(word(5)? as u32, (word(5)? >> 32) as u32);
            let place = [word(2)?, word(2)?.checked_add(word(3)?)?, word(4)?, device, word(6)?];
            queue.push(ids, head(queue::MAP, 0), time, &place, record.get(9 * 8..at * 8)?);
        }
        SWITCH if misc & EXEC_OR_SWITCH_OUT == 0 => {
            queue.push(ids, head(queue::SWITCH_IN, 0), time, &[], &[])
        }
        SWITCH => {
            let state = if misc & PREEMPTED != 0 { layout::STATE_RUNNABLE } else { layout::STATE_SLEEPING };
            queue.push(ids, head(queue::SWITCH_OUT, state), time, &[], &[]);
        }
        FORK | EXIT if lifecycle => {
            let task = queue::ids(word(1)? as u32, word(2)? as u32);
            let (kind, birth) = if kind == FORK { (layout::FORK, time & !3) } else { (layout::TASK_EXIT, 0) };
            queue.push(ids, head(kind, 0), time, &[task, birth | TRACED_TASK, 0, 0, u64::MAX], &[]);
        }
        COMM if lifecycle && misc & EXEC_OR_SWITCH_OUT != 0 => {
            let name = [word(2)?, if at > 3 { word(3)? } else { 0 }];
            queue.push(ids, head(layout::EXEC, 0), time, &[ids, TRACED_TASK, name[0], name[1], 0], &[]);
        }
        COMM if misc & EXEC_OR_SWITCH_OUT != 0 => {
            queue.push(ids, head(queue::EXEC_BEGINS, 0), time, &[], &[])
        }
        _ => {}
    }
    None
}
