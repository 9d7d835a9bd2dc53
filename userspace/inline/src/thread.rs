//! What each recorded thread keeps between calls, from its first call to its end.

use std::ffi::c_void;
use std::ops::{Deref, DerefMut};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, Release};

use weft_wire::buffer::{ABANDONED, SLOTS};
use weft_wire::handshake::{self, Unrecorded};
use weft_wire::log::Log;

use crate::arch::Caller;
use crate::mapping::{self, Mapping};
use crate::meter::{Meter, Timer};
use crate::polls::Polls;
use crate::session::{self, KeepErrno, now};
use crate::sites::Sites;
use crate::tls::{self, BUSY};
use crate::unwind::Unwinder;
use crate::{cuda, gloo, loaded, mpi, nccl, nvtx, opencl, openmp, sandbox, stack};

/// The main thread usually makes most of the calls. Slots cost nothing until they are written.
const MAIN_SLOTS: usize = *SLOTS.end();
const OTHER_SLOTS: usize = 32;
/// How long a block may stay open, which is what the recorder has to wait for it.
const BLOCK_SPAN_US: u64 = 100_000;

/// The fields that every call uses come first.
#[repr(C)]
pub struct Thread {
    pub log: Log,
    pub meter: Meter,
    /// What the recorder last asked for.
    pub control: u32,
    /// The Fortran call that is on its way to its C function.
    pub binding: Option<(u16, Caller)>,
    pub polls: Polls,
    pub mpi: mpi::Local,
    pub sites: Sites,
    pub openmp: openmp::Local,
    pub opencl: opencl::Local,
    pub gloo: gloo::Local,
    pub nvtx: nvtx::Local,
    pub nccl: nccl::Local,
    pub cuda: cuda::Local,
    /// Whether the recorder knows that a Fortran call of its has communicated unseen.
    pub has_bypassed: bool,
    /// How many objects had been unloaded when its sites were found.
    unloads: u64,
    mapping: Mapping,
}

/// The calling thread's state. While this exists, the thread's further calls pass through unrecorded, so it must
/// not be held across a call into the program.
pub struct Current {
    thread: &'static mut Thread,
    epoch: u64,
}

impl Deref for Current {
    type Target = Thread;

    #[inline(always)]
    fn deref(&self) -> &Thread {
        self.thread
    }
}

impl DerefMut for Current {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Thread {
        self.thread
    }
}

impl Drop for Current {
    #[inline(always)]
    fn drop(&mut self) {
        std::sync::atomic::compiler_fence(Release);
        tls::local().epoch.set(self.epoch);
    }
}

/// This thread's state, if it is being recorded.
#[inline(always)]
pub fn current() -> Option<Current> {
    let local = tls::local();
    let mut epoch = local.epoch.replace(BUSY);
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
    // SAFETY: only this thread has the pointer, and it frees it only while it is busy.
    let thread = || unsafe { local.thread.get().as_mut() };
    if epoch != session::epoch() || thread().is_some_and(|thread| thread.has_new_orders()) {
        epoch = if epoch == BUSY { return None } else { catch_up() };
    }
    thread().map(|thread| Current { thread, epoch }).or_else(|| {
        local.epoch.set(epoch);
        None
    })
}

/// The same, unless something has changed in the process. It does not look for the recorder's orders.
#[inline(always)]
pub fn up_to_date() -> Option<Current> {
    let local = tls::local();
    let epoch = Some(local.epoch.get()).filter(|epoch| *epoch == session::epoch())?;
    local.epoch.set(BUSY);
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
    // SAFETY: as in `current`.
    unsafe { local.thread.get().as_mut() }.map(|thread| Current { thread, epoch }).or_else(|| {
        local.epoch.set(epoch);
        None
    })
}

/// Takes in whatever has changed in the process or at the recorder. Returns the epoch that the thread is then in.
#[cold]
#[inline(never)]
fn catch_up() -> u64 {
    let (_errno, local) = (KeepErrno::new(), tls::local());
    // SAFETY: as in `current`.
    let thread = || unsafe { local.thread.get().as_mut() };
    let control = thread().map_or(0, |thread| thread.log.header().orders().control.load(Relaxed));
    if control == ABANDONED {
        session::end(local.generation.get());
        release();
    }
    let (epoch, generation) = (session::epoch(), session::generation());
    if local.generation.replace(generation) != generation {
        release();
        if session::settings().is_some() {
            start().unwrap_or_else(|reason| mapping::report(reason, id()));
        }
    } else if let Some(thread) = thread() {
        thread.mpi.catch_up(std::mem::replace(&mut thread.control, control) != control, control);
        let unloads = loaded::unloads();
        if std::mem::replace(&mut thread.unloads, unloads) != unloads {
            thread.sites.forget_code();
        }
    }
    epoch
}

fn start() -> Result<(), Unrecorded> {
    let (began, tid, local) = (now(), id(), tls::local());
    let thread = match sandbox::is_closed() {
        true => sandbox::take_spare().ok_or(Unrecorded::Sandbox)?,
        false => {
            let mut thread =
                Thread::create(if tid == std::process::id() { MAIN_SLOTS } else { OTHER_SLOTS })?;
            thread.sites.set_unwinder(Unwinder::new(stack::range()));
            thread
        }
    };
    thread.log.header().tid.store(tid, Release);
    drop(Timer::since(&thread.log, began));
    local.counters.set(thread.log.header().counters.as_ptr());
    local.thread.set(Box::into_raw(thread));
    // SAFETY: the key is this library's, and the value is only a sign that the destructor has work to do.
    exit_key().map(|key| unsafe { libc::pthread_setspecific(key, local.thread.get().cast()) });
    Ok(())
}

/// The key whose destructor ends a thread. It is made early, because glibc allocates for all but the first 32.
pub fn exit_key() -> Option<libc::pthread_key_t> {
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    unsafe extern "C" fn exiting(_: *mut c_void) {
        let (_errno, local) = (KeepErrno::new(), tls::local());
        local.epoch.set(BUSY);
        release();
        // A later destructor may still make calls, and then gets a new buffer.
        local.generation.set(0);
        local.epoch.set(0);
    }
    *KEY.get_or_init(|| {
        let mut key = 0;
        // SAFETY: the destructor belongs to a library that is never unloaded.
        (unsafe { libc::pthread_key_create(&mut key, Some(exiting)) } == 0).then_some(key)
    })
}

fn release() {
    let local = tls::local();
    local.counters.set(null());
    local.word_counters.iter().for_each(|cached| cached.epoch.set(0));
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
    let thread = local.thread.replace(null_mut());
    // Freeing could make a system call.
    if !thread.is_null() && !sandbox::is_closed() {
        // SAFETY: it came from a box, and nothing points to it any more.
        drop(unsafe { Box::from_raw(thread) });
    }
}

/// The thread's id, which its CPU clock's id holds, so that it takes no system call.
pub fn id() -> u32 {
    let mut clock = 0;
    // SAFETY: the thread is alive, and `clock` is writable.
    unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) };
    !(clock >> 3) as u32
}

/// A box of what `make` gives, unless memory has run out: `Box::new` would then abort the program.
pub fn try_box<T>(make: impl FnOnce() -> Option<T>) -> Option<Box<T>> {
    const { assert!(size_of::<T>() > 0) };
    // SAFETY: the layout is not empty, and the memory is the global allocator's.
    let mut room = unsafe {
        let room = std::alloc::alloc(std::alloc::Layout::new::<T>()).cast::<std::mem::MaybeUninit<T>>();
        Box::from_raw(std::ptr::NonNull::new(room)?.as_ptr())
    };
    room.write(make()?);
    // SAFETY: it has just been written.
    Some(unsafe { room.assume_init() })
}

fn wake_recorder() {
    let _errno = KeepErrno::new();
    session::send(handshake::GREETING, None);
}

impl Thread {
    #[inline(always)]
    pub fn has_new_orders(&self) -> bool {
        self.log.header().orders().control.load(Relaxed) != self.control
    }

    /// Makes a buffer of `slots` slots, and hands it to the recorder.
    #[inline(never)]
    pub fn create(slots: usize) -> Result<Box<Self>, Unrecorded> {
        let mapping = Mapping::create(slots)?;
        let make = || {
            Some(Self {
                log: Log::new(mapping.memory, session::microseconds(BLOCK_SPAN_US), wake_recorder)?,
                meter: Meter::default(),
                control: 0,
                binding: None,
                polls: Polls::default(),
                mpi: mpi::Local::new()?,
                sites: Sites::new(Unwinder::new(0..0))?,
                openmp: openmp::Local::new()?,
                opencl: opencl::Local::default(),
                gloo: gloo::Local::default(),
                nvtx: nvtx::Local::default(),
                nccl: nccl::Local::default(),
                cuda: None,
                has_bypassed: false,
                unloads: loaded::unloads(),
                mapping,
            })
        };
        try_box(make).ok_or(Unrecorded::Memory)
    }
}
