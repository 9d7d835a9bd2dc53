//! What each thunk stands for. Slots are never freed: a program may keep a function's address for ever.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

use weft_apis::opencl::ClOp;
use weft_apis::{Function, OmpOp, Op};
use weft_wire::buffer::{Counter, budget_bit};

use crate::arch::{self, Stub, THUNKS};
use crate::call::Wrapper;
use crate::mpi::Library;

/// What a thunk wraps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A function of a runtime.
    Call,
    /// The same, which the user has left out.
    Skipped,
    /// A region's outlined function, for the regions that one thread starts at one depth.
    Share { owner: usize },
    /// A task's function.
    Task,
    /// The start routine of an OpenMP runtime's threads.
    ThreadStart,
    /// A Fortran binding.
    Binding,
    /// `prctl`, which is watched for seccomp.
    Prctl,
    /// `syscall`, likewise.
    Syscall,
    /// The function that CUPTI calls around each call of CUDA's.
    CudaCallback,
    /// A function by which the program starts to use CUPTI itself.
    CuptiClaim,
}

/// What a function's result says of its success.
#[derive(Clone, Copy)]
pub enum Returns {
    Code,
    Nothing,
    /// Null if it has failed.
    Object,
}

impl Returns {
    fn of(row: &Function) -> Self {
        match row.op {
            Op::OpenMp(_) | Op::OpenCl(ClOp::Silent) | Op::Gloo(_) | Op::Nvtx => Self::Nothing,
            Op::OpenCl(op) if op.returns_object() => Self::Object,
            Op::Mpi(_) | Op::OpenCl(_) | Op::Nccl | Op::Cuda(_) => Self::Code,
        }
    }
}

/// The team that runs a region's function now. It has a cache line of its own, as each region changes it.
#[derive(Default)]
#[repr(align(64))]
pub struct Team(AtomicU32);

impl Team {
    #[inline(always)]
    pub fn get(&self) -> u32 {
        self.0.load(Relaxed)
    }

    /// The runtime orders this before the workers' `get`.
    #[inline(always)]
    pub fn set(&self, team: u32) {
        self.0.store(team, Relaxed);
    }
}

#[repr(C)]
pub struct Slot {
    pub wrapper: Wrapper,
    /// What is called for the program: `real`, or the OpenCL layer's replacement.
    pub target: usize,
    /// How many arguments to pass on.
    pub args: usize,
    pub row: &'static Function,
    pub mpi: Option<&'static Library>,
    pub id: u16,
    pub returns: Returns,
    /// The bit by which the recorder's budget has its calls only counted, or 0.
    pub budget_bit: u32,
    /// The runtime's function.
    pub real: usize,
    /// For the stubs: where its counter is among a buffer's, and the function that takes its lock without waiting.
    pub counter_offset: usize,
    pub try_lock: usize,
    /// The runtime's own code. Its calls to itself are not the program's.
    pub home: Home,
    pub stub: Stub,
    pub kind: Kind,
    /// libomp's `__kmpc_global_thread_num` and `__kmpc_push_num_threads`.
    pub kmp: Option<(usize, usize)>,
    pub team: Team,
}

/// A range of addresses, as the stubs read it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Home {
    pub start: u64,
    pub length: u64,
}

impl From<Range<u64>> for Home {
    fn from(range: Range<u64>) -> Self {
        Self { start: range.start, length: range.end - range.start }
    }
}

impl Slot {
    /// A slot that passes its calls on to `real`, the function of the row `id`.
    pub fn new(kind: Kind, id: u16, real: usize) -> Self {
        let row = &weft_apis::functions()[usize::from(id)];
        Self {
            wrapper: Wrapper::BYPASS,
            target: real,
            args: row.args.len(),
            row,
            mpi: None,
            id,
            returns: Returns::of(row),
            budget_bit: if row.is_structural() { 0 } else { budget_bit(row.api()) },
            real,
            counter_offset: usize::from(id) * size_of::<Counter>(),
            try_lock: 0,
            home: Home::default(),
            stub: Stub::None,
            kind,
            kmp: None,
            team: Team::default(),
        }
    }

    /// Whether it starts a parallel region, which only a program does.
    pub fn starts_region(&self) -> bool {
        matches!(self.row.op, Op::OpenMp(OmpOp::Parallel | OmpOp::ForkCall))
    }
}

pub static SLOTS: [AtomicPtr<Slot>; THUNKS] = [const { AtomicPtr::new(std::ptr::null_mut()) }; THUNKS];
static USED: AtomicUsize = AtomicUsize::new(arch::FIRST_THUNK);
/// A hash table of slot indices plus one. It has no lock, so a fork cannot leave one held.
static INDEX: [AtomicU32; THUNKS * 2] = [const { AtomicU32::new(0) }; THUNKS * 2];

/// # Safety
/// `index` is that of a thunk that [`thunk_for`] gave out.
#[inline(always)]
pub unsafe fn get(index: usize) -> &'static Slot {
    // SAFETY: its slot was stored first, and is never freed.
    unsafe { &*SLOTS.get_unchecked(index).load(Acquire) }
}

/// The thunk and slot of `real` that `fits`, from `make` if there is none. `None` when thunks have run out.
#[inline]
pub fn thunk_for(
    real: usize,
    fits: impl Fn(&Slot) -> bool,
    make: impl FnOnce() -> Slot,
) -> Option<(usize, &'static Slot)> {
    let start = (real as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
    let mut places = (start as usize..).map(|place| &INDEX[place % INDEX.len()]);
    for place in places.clone() {
        let Some(index) = place.load(Acquire).checked_sub(1) else { break };
        // SAFETY: the table holds only indices of stored slots.
        let slot = unsafe { get(index as usize) };
        if slot.real == real && fits(slot) {
            return Some((arch::thunk(index as usize), slot));
        }
    }
    let slot = crate::thread::try_box(|| Some(make()))?;
    let next = || USED.try_update(Relaxed, Relaxed, |used| (used < THUNKS).then_some(used + 1)).ok();
    let (index, slot) = (arch::take_special_thunk(slot.stub).or_else(next)?, Box::leak(slot));
    SLOTS.get(index)?.store(slot, Release);
    arch::set_stub(index, slot.stub);
    places.find(|place| place.compare_exchange(0, index as u32 + 1, AcqRel, Acquire).is_ok());
    Some((arch::thunk(index), slot))
}

/// The function that `address` wraps, if it is a thunk in use.
pub fn real_behind(address: usize) -> Option<usize> {
    let slot = SLOTS.get(arch::thunk_index(address)?)?.load(Acquire);
    // SAFETY: slots are never freed.
    unsafe { slot.as_ref() }.map(|slot| slot.real)
}
