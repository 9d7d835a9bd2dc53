//! What an MPI wrapper keeps while its call runs, and the reading of the call's arguments.

use std::mem::MaybeUninit;

use weft_apis::{Abi, Arg, Item, Status};
use weft_wire::mpi::{ANY_RANK, ANY_TAG};

use super::Library;
use super::local::Types;
use super::objects::Comm;
use super::requests::{Active, Receive};
use super::signature::{self, General, Signature};
use crate::arch::Args;
use crate::call::Open;
use crate::slot::Slot;

/// Pointers below this are null, or a marker such as `MPI_STATUS_IGNORE`.
const FIRST_ADDRESS: u64 = 4096;
const SCRATCH_WORDS: usize = 40;

/// It is never dropped. What it owns is taken out when the call returns, or leaks if an exception leaves the call.
pub struct Pending {
    /// What the call has started.
    pub request: Active,
    /// The handle that it consumes.
    pub handle: u64,
    /// How many requests are at the start of the scratch space.
    pub requests: usize,
    /// Stands in for `scratch` when that is too small.
    pub spill: Option<Vec<u64>>,
    /// The requests as they were, then the statuses that the program did not ask for.
    scratch: [MaybeUninit<u64>; SCRATCH_WORDS],
}

impl Open {
    /// Starts the call's MPI state.
    #[inline(always)]
    pub fn start_pending(&mut self) -> &mut Pending {
        let pending = self.mpi.as_mut_ptr();
        // SAFETY: field by field, so that the scratch space is not written.
        unsafe {
            (&raw mut (*pending).request).write(Active::default());
            (&raw mut (*pending).handle).write(0);
            (&raw mut (*pending).requests).write(0);
            (&raw mut (*pending).spill).write(None);
            &mut *pending
        }
    }

    /// # Safety
    /// The wrapper's first half has called [`Self::start_pending`].
    #[inline(always)]
    pub unsafe fn pending(&mut self) -> &mut Pending {
        // SAFETY: the caller's contract.
        unsafe { self.mpi.assume_init_mut() }
    }
}

/// # Safety
/// Both arrays have `count` handles, and `to` is aligned.
#[inline(always)]
unsafe fn copy_handles<T>(from: *const T, to: *mut T, count: usize) {
    const FEW: usize = 8;
    // SAFETY: the caller's contract.
    unsafe {
        if count > FEW {
            std::hint::cold_path();
            return to.cast::<u8>().copy_from_nonoverlapping(from.cast(), count * size_of::<T>());
        }
        // Volatile, or the compiler would call `memcpy` for these too.
        (0..count).for_each(|index| to.add(index).write_volatile(from.add(index).read_unaligned()));
    }
}

impl Pending {
    /// The scratch space's address.
    #[inline(always)]
    pub fn scratch(&mut self) -> u64 {
        self.spill.as_mut().map_or(self.scratch.as_mut_ptr().cast(), Vec::as_mut_ptr) as u64
    }

    /// Keeps the call's `requests` requests, which it will overwrite, and gives it statuses if it asked for none:
    /// a status holds a wildcard's true source, and the true size. `spare` is the thread's spill.
    #[inline(always)]
    pub fn keep(&mut self, call: Call, requests: usize, spare: &mut Vec<u64>) {
        let (abi, from) = (call.abi, call.get(Arg::Requests).unwrap_or(0));
        let requests = if from < FIRST_ADDRESS { 0 } else { requests };
        let (position, statuses) = match call.position(Arg::Statuses) {
            Some(position) => (Some(position), requests),
            None => (call.position(Arg::OneStatus), 1),
        };
        let ignored = position.filter(|position| abi.ignores_status(call.args.get(*position)));
        let kept = (requests * abi.size_of(Item::Handle)).div_ceil(8);
        let words = kept + ignored.map_or(0, |_| (statuses * abi.size_of(Item::Status)).div_ceil(8));
        if words > SCRATCH_WORDS && self.spill.insert(std::mem::take(spare)).try_reserve(words).is_err() {
            return;
        }
        let scratch = self.scratch();
        self.requests = requests;
        // SAFETY: the program passed this many requests, and the scratch space has `words` words.
        unsafe {
            match abi.size_of(Item::Handle) {
                4 => copy_handles(from as *const u32, scratch as *mut u32, requests),
                _ => copy_handles(from as *const u64, scratch as *mut u64, requests),
            }
        }
        ignored.into_iter().for_each(|position| call.args.set(position, scratch + kept as u64 * 8));
    }

    /// Sets the first `count` kept handles to 0, which matches no request.
    #[cold]
    pub fn clear_handles(&mut self, abi: Abi, count: usize) {
        // SAFETY: `keep` has put `requests` handles there.
        unsafe {
            (self.scratch() as *mut u8).write_bytes(0, count.min(self.requests) * abi.size_of(Item::Handle))
        }
    }

    /// Gives the spill back to the thread.
    #[inline(always)]
    pub fn release(&mut self, spare: &mut Vec<u64>) {
        if let Some(spill) = self.spill.take() {
            *spare = spill;
        }
    }
}

/// An MPI call, with its arguments by name.
#[derive(Clone, Copy)]
pub struct Call {
    pub slot: &'static Slot,
    pub library: &'static Library,
    pub abi: Abi,
    pub args: Args,
    /// Its parameters, where the compiler knows them.
    known: Option<&'static [Arg]>,
}

/// The `int` at `index` of what the argument at `position` points to.
#[inline(always)]
pub fn int_at(args: Args, position: usize, index: usize) -> Option<i32> {
    let address = args.get(position);
    // SAFETY: the program passed this pointer for the library to use in this way.
    (address >= FIRST_ADDRESS).then(|| unsafe { (address as *const i32).add(index).read_unaligned() })
}

impl Call {
    /// `None` for a library of an unknown ABI, which gets no wrapper that asks.
    #[inline(always)]
    pub fn new(open: &Open, args: Args) -> Option<Self> {
        Self::of::<General>(open, args)
    }

    /// The same, for a function of the signature `S`.
    #[inline(always)]
    pub fn of<S: Signature>(open: &Open, args: Args) -> Option<Self> {
        let (slot, library) = (open.slot, open.slot.mpi?);
        let (known, abi) = S::KNOWN.unzip();
        Some(Self { slot, library, abi: abi.unwrap_or(library.abi), args, known })
    }

    #[inline(always)]
    fn position(self, arg: Arg) -> Option<usize> {
        match self.known {
            Some(known) => signature::position(known, arg),
            None => self.slot.row.position(arg),
        }
    }

    /// The handle at `index` of the array at `address`.
    ///
    /// # Safety
    /// The array has that many.
    #[inline(always)]
    pub unsafe fn handle_in(self, address: u64, index: usize) -> u64 {
        // SAFETY: the caller's contract.
        unsafe {
            match self.abi {
                Abi::Mpich => (address as *const u32).add(index).read_unaligned().into(),
                _ => (address as *const u64).add(index).read_unaligned(),
            }
        }
    }

    /// The parameter `arg`, if the function has it. Above a 32-bit parameter's own bits lies garbage.
    #[inline(always)]
    pub fn get(self, arg: Arg) -> Option<u64> {
        Some(self.args.get(self.position(arg)?))
    }

    #[inline(always)]
    pub fn int(self, arg: Arg) -> Option<i32> {
        self.get(arg).map(|value| value as i32)
    }

    #[inline(always)]
    pub fn handle(self, arg: Arg) -> Option<u64> {
        self.get(arg).map(|register| self.abi.handle(register))
    }

    #[inline(always)]
    fn pointer(self, arg: Arg) -> Option<u64> {
        self.get(arg).filter(|address| *address >= FIRST_ADDRESS)
    }

    /// The handle at `index` of what `arg` points to, which the call's other arguments say is there.
    #[inline(always)]
    pub fn handle_at(self, arg: Arg, index: usize) -> Option<u64> {
        // SAFETY: the program passed this pointer for the library to use in this way.
        self.pointer(arg).map(|address| unsafe { self.handle_in(address, index) })
    }

    /// Likewise an `int`.
    #[inline(always)]
    pub fn int_at(self, arg: Arg, index: usize) -> Option<i32> {
        int_at(self.args, self.position(arg)?, index)
    }

    /// Likewise a status.
    #[inline(always)]
    pub fn status(self, index: usize) -> Option<Status> {
        let (abi, address) = (self.abi, self.pointer(Arg::Statuses).or(self.pointer(Arg::OneStatus))?);
        let size = abi.size_of(Item::Status);
        // SAFETY: as in `handle_at`.
        abi.status(unsafe { std::slice::from_raw_parts((address as *const u8).add(index * size), size) }, 0)
    }

    /// How many requests it takes.
    #[inline(always)]
    pub fn length(self) -> usize {
        self.int(Arg::Length).map_or(1, |length| length.max(0) as usize)
    }

    /// The bytes in its `count` elements of `datatype`. With no count there is one element.
    #[inline(always)]
    pub fn bytes(self, types: &mut Types, count: Arg, datatype: Arg) -> Option<u64> {
        let datatype = self.handle(datatype)?;
        let elements = |register| {
            if self.known.is_none() && self.slot.row.large {
                register as i64
            } else {
                (register as i32).into()
            }
        };
        match u64::try_from(self.get(count).map_or(1, elements)).ok()? {
            0 => Some(0),
            count => count.checked_mul(types.size(self.library, datatype)?),
        }
    }

    /// Whether it has no wrapper of its own. Only then can it have a count for each rank or neighbour.
    #[inline(always)]
    pub fn is_general(self) -> bool {
        self.known.is_none()
    }

    /// The bytes that the array `counts` has for `rank`, which MPI is about to read too.
    pub fn bytes_for(self, types: &mut Types, counts: Arg, rank: usize) -> Option<u64> {
        let count = match self.slot.row.large {
            // SAFETY: as in `handle_at`.
            true => unsafe { (self.pointer(counts)? as *const i64).add(rank).read_unaligned() },
            false => self.int_at(counts, rank)?.into(),
        };
        let [one, each] = counts.datatypes();
        match u64::try_from(count).ok()? {
            0 => Some(0),
            count => {
                let datatype = self.handle(one).or_else(|| self.handle_at(each, rank))?;
                count.checked_mul(types.size(self.library, datatype)?)
            }
        }
    }

    /// What it receives on `comm`.
    #[inline(always)]
    pub fn receive(self, comm: &std::sync::Arc<Comm>) -> Option<Receive> {
        let abi = self.abi;
        let source = self.int(Arg::Source).filter(|source| *source != abi.proc_null())?;
        let tag = self.int(Arg::RecvTag)?.max(ANY_TAG);
        Some(match source == abi.any_source() {
            true => Receive { peer: ANY_RANK, tag, comm: Some(comm.clone()) },
            false => Receive { peer: comm.peer(source), tag, comm: None },
        })
    }
}
