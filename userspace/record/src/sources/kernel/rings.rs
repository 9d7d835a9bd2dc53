//! The BPF ring buffers, and the counts of what did not fit in them.

use std::cell::{Cell, RefCell};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType, RingBuffer, RingBufferBuilder, libbpf_sys};
use memmap2::MmapRaw;
use weft_wire::layout::{CPUS_PER_RING, STACK};
use weft_wire::raw::Head;

use crate::sources::Status;
use crate::sources::queue::Queue;

/// A ring is mapped twice over, and counts twice towards the recorder's memory.
const ALL_RINGS_BYTES: u32 = 16 << 20;
const LEAST_RING_BYTES: u32 = 4 << 20;
/// How many times as large the rings are once they have grown.
const GROWTH: u32 = 4;

/// CPUs that share a ring wait for each other's caches, so they share only where there are more than this.
const OWN_RINGS: u32 = 8;

/// The first words of the programs' `struct cpu_state`.
const CPU_LOST: usize = 0;
const CPU_LOST_STACKS: usize = 1;
const CPU_HAS_SIGNALLED: usize = 2;

pub fn cpus_per_ring(cpus: u32) -> u32 {
    cpus.div_ceil(OWN_RINGS).clamp(1, CPUS_PER_RING)
}

fn ring_count(cpus: u32) -> u32 {
    cpus.div_ceil(cpus_per_ring(cpus))
}

pub fn ring_bytes(cpus: u32) -> u32 {
    (ALL_RINGS_BYTES / ring_count(cpus).next_power_of_two()).max(LEAST_RING_BYTES)
}

pub struct Rings {
    readers: Vec<RingBuffer<'static>>,
    /// The caller's queue, while the readers run.
    queue: Rc<RefCell<Queue>>,
    taken: Rc<Cell<usize>>,
    ring_bytes: usize,
    cpu_states: MmapRaw,
    state_bytes: usize,
    /// Events and stacks, so far.
    lost: [u64; 2],
    buffers: Vec<MapHandle>,
}

impl Rings {
    pub fn create(cpus: u32) -> libbpf_rs::Result<Vec<MapHandle>> {
        Self::create_sized(ring_count(cpus), ring_bytes(cpus))
    }

    fn create_sized(count: u32, bytes: u32) -> libbpf_rs::Result<Vec<MapHandle>> {
        let options = libbpf_sys::bpf_map_create_opts {
            sz: size_of::<libbpf_sys::bpf_map_create_opts>() as _,
            ..Default::default()
        };
        (0..count)
            .map(|_| MapHandle::create(MapType::RingBuf, Some("weft_ring"), 0, 0, bytes, &options))
            .collect()
    }

    pub fn open(
        buffers: Vec<MapHandle>,
        outer: &MapHandle,
        cpu_states: &MapHandle,
        cpus: u32,
    ) -> libbpf_rs::Result<Self> {
        let (ring_bytes, state_bytes) = (buffers[0].max_entries() as usize, cpu_states.value_size() as usize);
        let cpu_states = memmap2::MmapOptions::new()
            .len(state_bytes * cpus as usize)
            .map_raw(cpu_states.as_fd().as_raw_fd())?;
        let (readers, queue, taken, lost) = Default::default();
        let mut rings =
            Self { readers, queue, taken, ring_bytes, cpu_states, state_bytes, lost, buffers: Vec::new() };
        rings.install(buffers, outer).map(|()| rings)
    }

    /// Has the programs write to `buffers`. Earlier ones are still read.
    fn install(&mut self, buffers: Vec<MapHandle>, outer: &MapHandle) -> libbpf_rs::Result<()> {
        for (index, buffer) in (0u32..).zip(buffers) {
            let (queue, taken, size) =
                (self.queue.clone(), self.taken.clone(), buffer.max_entries() as usize);
            let mut reader = RingBufferBuilder::new();
            reader.add(&buffer, move |record: &[u8]| {
                push(&mut queue.borrow_mut(), record);
                taken.set(taken.get() + record.len());
                // A flood must not keep the reader here for ever.
                -i32::from(taken.get() > size)
            })?;
            self.readers.push(reader.build()?);
            let descriptor = self.buffers.push_mut(buffer).as_fd().as_raw_fd();
            outer.update(&index.to_ne_bytes(), &descriptor.to_ne_bytes(), MapFlags::ANY)?;
        }
        Ok(())
    }

    /// Changes to larger rings. Their alarms and their fill still go by the first size, so the rest is a reserve.
    pub fn grow(&mut self, outer: &MapHandle) -> libbpf_rs::Result<()> {
        self.install(Self::create_sized(self.buffers.len() as u32, self.ring_bytes as u32 * GROWTH)?, outer)
    }

    /// The programs signal on these when a ring is a quarter full.
    pub fn alarms(&self) -> Vec<BorrowedFd<'_>> {
        self.buffers.iter().map(AsFd::as_fd).collect()
    }

    pub fn collect(&mut self, queue: &mut Queue) -> Status {
        std::mem::swap(queue, &mut self.queue.borrow_mut());
        let mut fullest = 0;
        for reader in &self.readers {
            reader.consume_raw();
            fullest = self.taken.take().max(fullest);
        }
        std::mem::swap(queue, &mut self.queue.borrow_mut());
        let start = self.cpu_states.as_mut_ptr();
        let field = |index: usize| {
            let states = (0..self.cpu_states.len()).step_by(self.state_bytes);
            // SAFETY: each CPU's state starts with the three words that are asked for, inside the mapping.
            states
                .map(move |offset| unsafe { AtomicU64::from_ptr(start.add(offset).cast::<u64>().add(index)) })
        };
        field(CPU_HAS_SIGNALLED).for_each(|flag| flag.store(0, Ordering::Relaxed));
        let lost = [CPU_LOST, CPU_LOST_STACKS]
            .map(|index| field(index).map(|count| count.load(Ordering::Relaxed)).sum());
        let before = std::mem::replace(&mut self.lost, lost);
        let fill = fullest as f32 / self.ring_bytes as f32;
        Status {
            fill,
            lost_events: lost[0] - before[0],
            lost_samples: lost[1] - before[1],
            lost_mappings: false,
        }
    }
}

fn push(queue: &mut Queue, record: &[u8]) -> Option<()> {
    const STACK_FIELDS: usize = 6;
    let word = |index: usize| record.get(index * 8..)?.first_chunk().map(|word| u64::from_ne_bytes(*word));
    let (head, mut body) = (Head::unpack(word(1)?), record.get(3 * 8..)?);
    if head.kind == STACK {
        body = body.get(..STACK_FIELDS * 8 + word(2 + STACK_FIELDS)? as usize)?;
    }
    queue.push(word(0)?, head, word(2)?, &[], body);
    Some(())
}
