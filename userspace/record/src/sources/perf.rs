//! Stack samples and code mappings from `perf_event_open`, and without BPF also switches, forks and exits.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use memmap2::MmapRaw;
use perf_event_open_sys::bindings::{self as abi, perf_event_attr, perf_event_mmap_page};
use perf_event_open_sys::{ioctls, perf_event_open};
use rustix::process::{Resource, getrlimit};
use weft_wire::layout::{self, STACK_BYTES};
use weft_wire::raw::Head;

use super::perf_refusal::Refusal;
use super::queue::{self, Queue};
use super::{Source, Status};
use crate::pacing;

const ALL_BUFFERS_BYTES: usize = 64 << 20;
const BUFFER_BYTES: std::ops::RangeInclusive<usize> = (8 << 10)..=(4 << 20);
/// Stacks are cut so that a buffer holds at least this many.
const STACKS_PER_BUFFER: usize = 8;
/// The recorder keeps a quarter of its descriptors, and at most this many, for its other work.
const SPARE_DESCRIPTORS: u64 = 1024;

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
    /// Some threads could not be followed.
    pub is_partial: bool,
    attributes: perf_event_attr,
    period: u64,
    cpus: Vec<u32>,
    buffers: Vec<Buffer>,
    redirected: Vec<OwnedFd>,
    wrapped: Vec<u8>,
}

fn check(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

impl Perf {
    fn new(cpus: &[u32], rate: u32) -> Self {
        let sampled = abi::PERF_SAMPLE_TID
            | abi::PERF_SAMPLE_TIME
            | abi::PERF_SAMPLE_REGS_USER
            | abi::PERF_SAMPLE_STACK_USER;
        let mut attributes = perf_event_attr {
            type_: abi::PERF_TYPE_SOFTWARE,
            size: abi::PERF_ATTR_SIZE_VER6,
            config: if rate > 0 { abi::PERF_COUNT_SW_CPU_CLOCK } else { abi::PERF_COUNT_SW_DUMMY }.into(),
            sample_type: sampled.into(),
            sample_regs_user: REGISTERS.0,
            sample_stack_user: STACK_BYTES as u32,
            clockid: libc::CLOCK_MONOTONIC,
            ..Default::default()
        };
        attributes.__bindgen_anon_1.sample_period = period(rate);
        attributes.set_mmap(1);
        attributes.set_mmap2(1);
        attributes.set_comm(1);
        attributes.set_comm_exec(1);
        attributes.set_watermark(1);
        attributes.set_sample_id_all(1);
        attributes.set_use_clockid(1);
        attributes.set_exclude_hv(1);
        Self {
            is_partial: false,
            attributes,
            period: period(rate),
            cpus: cpus.into(),
            buffers: Vec::new(),
            redirected: Vec::new(),
            wrapped: Vec::new(),
        }
    }

    /// Watches every CPU. The BPF program `filter` picks the samples to keep.
    pub fn system_wide(cpus: &[u32], rate: u32, filter: BorrowedFd) -> Result<Self, Refusal> {
        let mut perf = Self::new(cpus, rate);
        perf.attributes.set_exclude_idle(1);
        perf.attributes.set_disabled(1);
        perf.open_buffers(-1, Some(filter).filter(|_| rate > 0))?;
        // Timers that start together fire together, so ranks that wait for each other are held up once for them all.
        let own_cpu = rustix::thread::sched_getcpu();
        perf.buffers.sort_by_key(|buffer| buffer.cpu as usize == own_cpu);
        for buffer in &perf.buffers {
            // SAFETY: the request takes flags by value.
            check(unsafe { ioctls::ENABLE(buffer.event.as_raw_fd(), 0) })?;
        }
        Ok(perf)
    }

    /// Watches nothing until [`Self::follow`], and then needs no privileges.
    pub fn for_own_threads(cpus: &[u32], rate: u32) -> Self {
        let mut perf = Self::new(cpus, rate);
        perf.attributes.set_inherit(1);
        perf.attributes.set_exclude_kernel(1);
        perf.attributes.set_task(1);
        perf.attributes.set_context_switch(1);
        perf
    }

    /// Watches the thread `tid`, and all that it starts from now on.
    pub fn follow(&mut self, tid: u32) -> Result<(), Refusal> {
        if self.buffers.is_empty() {
            return self.open_buffers(tid as i32, None);
        }
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let redirect = |buffer: &Buffer| {
            let event = self.open(tid as i32, buffer.cpu)?;
            if event.as_raw_fd() as u64 >= limit - (limit / 4).min(SPARE_DESCRIPTORS) {
                return Err(Refusal::Descriptors);
            }
            // SAFETY: the request takes a descriptor by value.
            check(unsafe { ioctls::SET_OUTPUT(event.as_raw_fd(), buffer.event.as_raw_fd()) })?;
            Ok(event)
        };
        let events: Result<Vec<_>, _> = self.buffers.iter().map(redirect).collect();
        self.redirected.extend(events?);
        Ok(())
    }

    /// Whether it watches anything.
    pub fn is_open(&self) -> bool {
        !self.buffers.is_empty()
    }

    /// What samples lack because the buffers are small, if anything, with the cause and the fix.
    pub fn shortfall(&self) -> Option<(String, &'static str)> {
        let bytes = self.attributes.sample_stack_user;
        (self.period > 0 && bytes < STACK_BYTES as u32).then(|| {
            let (cause, fix) = Refusal::LockedMemory.explain();
            (format!("only the innermost {} KB of each stack are sampled: {cause}", bytes >> 10), fix)
        })
    }

    fn open(&self, tid: i32, cpu: u32) -> io::Result<OwnedFd> {
        let (mut attributes, flags) = (self.attributes, abi::PERF_FLAG_FD_CLOEXEC.into());
        // SAFETY: the attributes state their own size, and a descriptor that comes back is new.
        unsafe {
            Ok(OwnedFd::from_raw_fd(check(perf_event_open(&mut attributes, tid, cpu as i32, -1, flags))?))
        }
    }

    /// Gives every CPU a buffer of the largest size that all can have.
    fn open_buffers(&mut self, tid: i32, filter: Option<BorrowedFd>) -> Result<(), Refusal> {
        // Buffers are locked memory: each CPU's allowance, which a user's processes share, and then the process's limit.
        let locked = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
        let allowed = match rustix::process::geteuid().is_root() {
            true => usize::MAX,
            false => (locked as usize / self.cpus.len()).saturating_add(512 << 10),
        };
        let wanted = (ALL_BUFFERS_BYTES / self.cpus.len()).max(512 << 10).min(allowed);
        let (page, mut bytes) = (rustix::param::page_size(), 1 << wanted.min(*BUFFER_BYTES.end()).ilog2());
        while bytes >= page.max(*BUFFER_BYTES.start()) {
            self.attributes.sample_stack_user = (bytes / STACKS_PER_BUFFER).min(STACK_BYTES) as u32;
            let open = |&cpu: &u32| {
                let event = self.open(tid, cpu)?;
                if let Some(filter) = filter {
                    // SAFETY: the request takes a descriptor by value.
                    check(unsafe { ioctls::SET_BPF(event.as_raw_fd(), filter.as_raw_fd() as u32) })?;
                }
                let memory = memmap2::MmapOptions::new().len(page + bytes).map_raw(&event);
                Ok(Buffer { cpu, event, memory: memory.map_err(|_| Refusal::LockedMemory)? })
            };
            match self.cpus.iter().map(open).collect() {
                Err(Refusal::LockedMemory) => bytes /= 2,
                buffers => return buffers.map(|buffers| self.buffers = buffers),
            }
        }
        Err(Refusal::LockedMemory)
    }

    /// Stops or restarts the samples. The news of mapped code goes on.
    pub fn set_sampling(&self, is_on: bool) {
        const NEVER: u64 = 1 << 60;
        let period = if is_on { self.period } else { NEVER };
        for buffer in &self.buffers {
            // SAFETY: the request reads one 64-bit number. It cannot fail for a sampling event and such a period.
            unsafe { ioctls::PERIOD(buffer.event.as_raw_fd(), &raw const period as u64) };
        }
    }
}

impl Source for Perf {
    /// The kernel signals each time that it has written half a buffer, however much of that has been read. So a buffer
    /// gets no alarm if samples are all that can fill it, and they take two of the longest pauses for that.
    fn alarms(&self) -> Vec<BorrowedFd<'_>> {
        let samples =
            |buffer: &Buffer| buffer.memory.len() as u64 / u64::from(self.attributes.sample_stack_user);
        let lasts = |buffer| Duration::from_nanos(samples(buffer) * self.period) >= 2 * pacing::SETTLED;
        let has_switches = self.attributes.context_switch() != 0;
        self.buffers
            .iter()
            .filter(|it| has_switches || !lasts(it))
            .map(|buffer| buffer.event.as_fd())
            .collect()
    }

    fn poll(&mut self, queue: &mut Queue) -> Status {
        let page = rustix::param::page_size();
        let lifecycle = self.attributes.task() != 0;
        let (mut lost, mut fill) = (0, 0f32);
        for buffer in &self.buffers {
            let (start, size) = (buffer.memory.as_mut_ptr(), buffer.memory.len() - page);
            // SAFETY: the first page holds these two positions, and the kernel leaves the bytes between them alone.
            let (head, tail, bytes) = unsafe {
                let position = |offset| AtomicU64::from_ptr(start.add(offset).cast());
                (
                    position(offset_of!(perf_event_mmap_page, data_head)),
                    position(offset_of!(perf_event_mmap_page, data_tail)),
                    |at, length| std::slice::from_raw_parts(start.add(page + at), length),
                )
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
        Status {
            fill: if fill > 0.75 { fill } else { 0.0 },
            lost_events,
            lost_samples,
            lost_mappings: lost > 0,
        }
    }
}

/// The time between samples at `rate`, or 0.
pub fn period(rate: u32) -> u64 {
    1_000_000_000u64.checked_div(rate.into()).unwrap_or(0)
}

/// Queues a perf record as a raw record. Returns the number that it says were lost.
fn convert(record: &[u8], cpu: u32, lifecycle: bool, queue: &mut Queue) -> Option<u64> {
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
        SAMPLE if word(3)? != 0 => {
            let stack_at = 4 + REGISTERS.0.count_ones() as usize;
            let size = word(stack_at)? as usize;
            let used = if size == 0 { 0 } else { word(stack_at + 1 + size / 8)? };
            let [ip, sp, fp, lr] = REGISTERS.1.map(|index| index.checked_add(4).and_then(word).unwrap_or(0));
            let reason = if misc & abi::PERF_RECORD_MISC_CPUMODE_MASK == abi::PERF_RECORD_MISC_KERNEL {
                queue::STACK_OF_KERNEL_SAMPLE
            } else {
                queue::STACK_OF_SAMPLE
            };
            let stack = record.get((stack_at + 1) * 8..)?.get(..used as usize)?;
            queue.push(ids, head(layout::STACK, reason), time, &[ip, sp, fp, lr, 0, used], stack);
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
