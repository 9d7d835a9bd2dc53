//! Stack samples and code mappings from `perf_event_open`, and without BPF also switches, forks and exits.

mod counters;
mod records;
mod refusal;

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use memmap2::MmapRaw;
use perf_event_open_sys::bindings::{self as abi, perf_event_attr, perf_event_mmap_page};
use perf_event_open_sys::{ioctls, perf_event_open};
use rustix::process::{Resource, getrlimit};
use weft_wire::layout::STACK_BYTES;

pub use self::counters::{Counter, CounterSource, UnknownCounter};
use self::records::{REGISTERS, Weight, convert};
pub use self::refusal::Refusal;
use super::queue::Queue;
use super::{Source, Status};
use crate::pacing;

const ALL_BUFFERS_BYTES: usize = 64 << 20;
const BUFFER_BYTES: std::ops::RangeInclusive<usize> = (8 << 10)..=(4 << 20);
/// Stacks are cut so that a buffer holds at least this many.
const STACKS_PER_BUFFER: usize = 8;
/// The recorder keeps a quarter of its descriptors, and at most this many, for its other work.
const SPARE_DESCRIPTORS: u64 = 1024;
/// The bytes of a stack that a page fault's sample has, and the most of a CPU's buffer. Other counters need only an address.
const FAULT_BYTES: (usize, usize) = (16 << 10, 1 << 20);
const COUNTER_BYTES: (usize, usize) = (8, 64 << 10);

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
    /// The timer's or the counter's, or 0 if there is no timer or the kernel adjusts it.
    period: u64,
    /// The number of its counter, and by how much to multiply that one's counts.
    counter: Option<u16>,
    scale: f64,
    /// The most bytes of a stack, and of a buffer.
    limits: (usize, usize),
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
            counter: None,
            scale: 1.0,
            limits: (STACK_BYTES, *BUFFER_BYTES.end()),
            cpus: cpus.into(),
            buffers: Vec::new(),
            redirected: Vec::new(),
            wrapped: Vec::new(),
        }
    }

    fn of_counter(counter: &Counter, number: u16, cpus: &[u32], rate: u32) -> Self {
        let mut perf =
            Self { counter: Some(number), limits: COUNTER_BYTES, period: 0, ..Self::new(cpus, rate) };
        let attributes = &mut perf.attributes;
        (attributes.type_, attributes.config) = (counter.kind, counter.config);
        attributes.read_format =
            (abi::PERF_FORMAT_TOTAL_TIME_ENABLED | abi::PERF_FORMAT_TOTAL_TIME_RUNNING).into();
        attributes.set_mmap(0);
        attributes.set_mmap2(0);
        attributes.set_comm(0);
        attributes.set_comm_exec(0);
        if counter.is_page_faults() {
            perf.limits = FAULT_BYTES;
        }
        // Faults come in bursts, and a period that the kernel adjusts loses the end of each.
        if let Some(period) = counter.fault_period(cpus.len()) {
            (perf.period, attributes.__bindgen_anon_1.sample_period) = (period, period);
        } else {
            attributes.set_freq(1);
            attributes.__bindgen_anon_1.sample_freq = rate.into();
            attributes.sample_type |= u64::from(abi::PERF_SAMPLE_PERIOD);
        }
        perf
    }

    /// With a `filter`, it watches every CPU, and that BPF program picks the samples to keep.
    fn watching(mut self, filter: Option<BorrowedFd>) -> Result<Self, Refusal> {
        let Some(filter) = filter else {
            self.attributes.set_inherit(1);
            self.attributes.set_exclude_kernel(1);
            // This finds out now whether the machine has the event.
            return Ok(self.open(0, self.cpus[0]).map(|_| self)?);
        };
        // Only a software event can leave the idle task out.
        self.attributes.set_exclude_idle((self.attributes.type_ == abi::PERF_TYPE_SOFTWARE).into());
        self.attributes.set_disabled(1);
        self.open_buffers(-1, Some(filter).filter(|_| self.period > 0 || self.counter.is_some()))?;
        // Timers that start together fire together, so ranks that wait for each other are held up once for them all.
        let own_cpu = rustix::thread::sched_getcpu();
        self.buffers.sort_by_key(|buffer| buffer.cpu as usize == own_cpu);
        for buffer in &self.buffers {
            // SAFETY: the request takes flags by value.
            check(unsafe { ioctls::ENABLE(buffer.event.as_raw_fd(), 0) })?;
        }
        Ok(self)
    }

    /// Watches every CPU. The BPF program `filter` picks the samples to keep.
    pub fn system_wide(cpus: &[u32], rate: u32, filter: BorrowedFd) -> Result<Self, Refusal> {
        Self::new(cpus, rate).watching(Some(filter))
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

    fn events(&self) -> impl Iterator<Item = &OwnedFd> {
        self.buffers.iter().map(|buffer| &buffer.event).chain(&self.redirected)
    }

    /// How long a counter has been enabled, and how long it has had the hardware.
    fn times(&self) -> [u64; 2] {
        let mut sums = [0u64; 2];
        for event in self.events() {
            let mut words = [[0; 8]; 3];
            if rustix::io::read(event, words.as_flattened_mut()).is_ok() {
                sums = [0, 1].map(|time| sums[time].saturating_add(u64::from_ne_bytes(words[1 + time])));
            }
        }
        // A thread has an event for each CPU. All are enabled while it runs on any.
        [if self.attributes.inherit() == 0 { sums[0] } else { sums[0] / self.cpus.len() as u64 }, sums[1]]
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
        let (page, mut bytes) = (rustix::param::page_size(), 1 << wanted.min(self.limits.1).ilog2());
        while bytes >= page.max(*BUFFER_BYTES.start()) {
            self.attributes.sample_stack_user = (bytes / STACKS_PER_BUFFER).min(self.limits.0) as u32;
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
        if self.counter.is_some() {
            let request = if is_on { ioctls::ENABLE } else { ioctls::DISABLE };
            // SAFETY: both requests take flags by value.
            return self.events().for_each(|event| _ = unsafe { request(event.as_raw_fd(), 0) });
        }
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
            .filter(|it| has_switches || self.counter.is_some() || !lasts(it))
            .map(|buffer| buffer.event.as_fd())
            .collect()
    }

    fn poll(&mut self, queue: &mut Queue) -> Status {
        let page = rustix::param::page_size();
        let lifecycle = self.attributes.task() != 0;
        let weight = self.counter.map(|counter| Weight { counter, period: self.period, scale: self.scale });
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
                lost += convert(record, buffer.cpu, lifecycle, weight, queue).unwrap_or(0);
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
