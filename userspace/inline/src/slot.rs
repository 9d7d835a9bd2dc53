//! What each thunk stands for. Slots are never freed: a program may keep a function's address for ever.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

use weft_apis::{Arg, BODY, Function, Op};

use crate::arch::{self, Place, THUNKS};
use crate::capture::Plan;
use crate::mpi::Library;
use crate::repeat::Fingerprint;

/// How a wrapper treats its call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Records it.
    Call,
    /// Records it if it found something, and otherwise only counts it.
    Poll,
    /// Records an outlined OpenMP function.
    Body,
    /// Notes the site of a Fortran call, for the C function that it leads to.
    Binding,
    /// Watches `prctl` for seccomp.
    Prctl,
    /// Watches `syscall` for seccomp.
    Syscall,
}

pub struct Slot {
    pub kind: Kind,
    /// The runtime's function.
    pub real: usize,
    /// What is called for the program: `real`, or the OpenCL layer's replacement.
    pub target: usize,
    /// How many arguments to pass on.
    pub args: usize,
    pub id: u16,
    pub row: &'static Function,
    pub plan: Plan,
    /// The runtime's own code. Its calls to itself are not the program's.
    pub home: Range<u64>,
    pub mpi: Option<&'static Library>,
    /// libomp's `__kmpc_global_thread_num` and `__kmpc_push_num_threads`.
    pub kmp: Option<(usize, usize)>,
    /// What tells its calls from those of other slots.
    pub print: Fingerprint,
    /// The arguments that tell one of its calls from another, in pairs.
    pub telling: Vec<[Place; 2]>,
    /// The bits of the result's register that hold a result.
    pub result_bits: u64,
    /// Where a poll's flag, index and count of completions are among its arguments.
    pub answers: [Option<u8>; 3],
}

impl Slot {
    /// A slot that wraps `real`, the function of the row `id`.
    pub fn new(kind: Kind, id: u16, real: usize) -> Self {
        let row = &weft_apis::functions()[usize::from(id)];
        let (args, plan) = (row.args.len(), Plan::default());
        let telling: Vec<_> =
            (0..args).filter(|&position| row.value_matters(position)).map(Place::of).collect();
        let telling = telling.chunks(2).filter_map(|pair| Some([*pair.first()?, *pair.last()?])).collect();
        let result_bits = match row.op {
            Op::OpenCl(op) if op.returns_object() => u64::MAX,
            Op::OpenMp(_) if !row.is_poll() => 0,
            _ => u32::MAX.into(),
        };
        let answers = [Arg::Flag, Arg::Indices, Arg::Done].map(|arg| row.position(arg).map(|at| at as u8));
        let print = Fingerprint::START.and(real as u64, id.into());
        let (target, home, mpi, kmp) = (real, 0..0, None, None);
        Self { kind, real, target, args, id, row, plan, home, mpi, kmp, print, telling, result_bits, answers }
    }

    /// A slot that wraps an outlined function of `args` arguments.
    pub fn of_body(real: usize, args: usize) -> Self {
        // libomp passes the region's shared variables after two arguments of its own.
        let data = Place::of(if args > 2 { 2 } else { 0 });
        Self { args, telling: vec![[data; 2]], ..Self::new(Kind::Body, BODY, real) }
    }
}

static SLOTS: [AtomicPtr<Slot>; THUNKS] = [const { AtomicPtr::new(std::ptr::null_mut()) }; THUNKS];
static USED: AtomicUsize = AtomicUsize::new(0);
/// A hash table of slot indices plus one. It has no lock, so a fork cannot leave one held.
static INDEX: [AtomicU32; THUNKS * 2] = [const { AtomicU32::new(0) }; THUNKS * 2];

/// # Safety
/// `index` is that of a thunk that [`thunk_for`] gave out.
#[inline(always)]
pub unsafe fn get(index: usize) -> &'static Slot {
    // SAFETY: its slot was stored first, and is never freed.
    unsafe { &*SLOTS.get_unchecked(index).load(Acquire) }
}

/// The wrapper of `real` whose slot `fits`, from `make` if there is none. `None` when thunks have run out.
#[inline]
pub fn thunk_for(real: usize, fits: impl Fn(&Slot) -> bool, make: impl FnOnce() -> Slot) -> Option<usize> {
    let start = (real as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
    let mut places = (start as usize..).map(|place| &INDEX[place % INDEX.len()]);
    for place in places.clone() {
        let Some(index) = place.load(Acquire).checked_sub(1) else { break };
        // SAFETY: the table holds only indices of stored slots.
        let slot = unsafe { get(index as usize) };
        if slot.real == real && fits(slot) {
            return Some(arch::thunk(index as usize));
        }
    }
    let index = USED.fetch_add(1, Relaxed);
    SLOTS.get(index)?.store(Box::into_raw(Box::new(make())), Release);
    places.find(|place| place.compare_exchange(0, index as u32 + 1, AcqRel, Acquire).is_ok());
    Some(arch::thunk(index))
}

/// The function that `address` wraps, if it is a thunk in use.
pub fn real_behind(address: usize) -> Option<usize> {
    let slot = SLOTS.get(arch::thunk_index(address)?)?.load(Acquire);
    // SAFETY: slots are never freed.
    unsafe { slot.as_ref() }.map(|slot| slot.real)
}
