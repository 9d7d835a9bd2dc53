//! Runs the CUPTI backend: starts it, flushes it from a thread of its own, and stops it when the recording or the
//! program ends, or the program wants CUPTI for itself.

mod calls;
mod libraries;

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use weft_apis::Api;
use weft_gpu_bridge::cuda::Tracer;
use weft_gpu_bridge::cuda::record::Record;
use weft_wire::note::{MAX_EXTRA_WORDS, Note};
use weft_wire::raw;

pub use self::calls::Local;
use crate::arch::Next;
use crate::call::Wrapper;
use crate::session::{self, KeepErrno};
use crate::{glibc, redirect, sandbox, thread};

const FLUSH_PERIOD: Duration = Duration::from_millis(100);
/// How long a flush may wait in all for room in its thread's buffer.
const PATIENCE_MS: u32 = 200;
/// How long it may then wait to say what it has lost.
const LOSS_PATIENCE_MS: u32 = 2000;
const CLAIMED: &str = "the program has started to use CUPTI itself, as the PyTorch profiler does";

struct Running {
    tracer: Tracer,
    /// That of the recording.
    generation: u64,
}

static RUNNING: Mutex<Option<Running>> = Mutex::new(None);
/// The process that has started the tracer. A forked child must leave it alone.
static OWNER: AtomicU32 = AtomicU32::new(0);
/// The tracer has been stopped, and the next call to return is to detach it.
static IS_LEAVING: AtomicBool = AtomicBool::new(false);
static IS_CLAIMED: AtomicBool = AtomicBool::new(false);

/// For the functions by which the program takes CUPTI, which has room for one user.
pub const CLAIM: Wrapper = Wrapper::at_entry(|open, _| {
    let _errno = KeepErrno::new();
    IS_CLAIMED.store(true, Release);
    if let Some(tracer) = stop() {
        tracer.unsubscribe();
        tell(Record::Stopped(CLAIMED));
    }
    Next::jump(open.slot.real)
});

/// Writes `record` into the calling thread's log, and returns whether it was kept.
fn tell(record: Record) -> bool {
    let mut words = [0; MAX_EXTRA_WORDS];
    let Some((length, mut thread)) = record.encode(raw::as_bytes_mut(&mut words)).zip(thread::current())
    else {
        return false;
    };
    let time = session::now();
    thread.log.note(time, Note::Cuda { time, record: &words[..length.div_ceil(8)] });
    thread.log.publish();
    !thread.log.is_losing()
}

/// The same for many records, which wait a little for the recorder if they fill the buffer.
fn writer() -> impl FnMut(Record) -> bool {
    let mut waits = 0..PATIENCE_MS;
    move |record| {
        // The count of what was lost comes last, and at the program's exit nothing could say it later.
        if let Record::Dropped { .. } = record {
            waits = 0..LOSS_PATIENCE_MS;
        }
        while thread::current().is_some_and(|thread| thread.log.is_crowded()) && waits.next().is_some() {
            std::thread::sleep(Duration::from_millis(1));
        }
        tell(record)
    }
}

/// Takes the tracer, with all its records written.
fn stop() -> Option<Tracer> {
    if sandbox::is_closed() || OWNER.load(Acquire) != std::process::id() {
        return None;
    }
    let mut running = RUNNING.lock().ok()?;
    let mut tracer = running.take()?.tracer;
    IS_LEAVING.store(false, Release);
    tracer.stop(&mut writer());
    Some(tracer)
}

/// Called as a CUDA call returns, which is the only safe time to take CUPTI out of the driver.
fn detach_if_leaving() {
    if IS_LEAVING.load(Acquire)
        && let Ok(mut running) = RUNNING.try_lock()
        && IS_LEAVING.swap(false, AcqRel)
        && let Some(Running { tracer, .. }) = running.take()
    {
        // SAFETY: `flush` has stopped it, and this is the callback at a call's exit.
        unsafe { tracer.detach() };
    }
}

/// Starts tracing, and returns whether it has.
fn start() -> bool {
    static WATCHES_EXIT: AtomicBool = AtomicBool::new(false);
    extern "C" fn exiting() {
        let _errno = KeepErrno::new();
        stop();
    }
    // The loader's lock is taken before ours, since a constructor may claim CUPTI.
    let (cupti, callback) = (libraries::cupti(), calls::callback());
    let Ok(mut running) = RUNNING.lock() else { return false };
    // An earlier recording's may be left, if the program has made no call since.
    IS_LEAVING.store(false, Release);
    if let Some(Running { mut tracer, .. }) = running.take() {
        tracer.stop(&mut |_| true);
        tracer.unsubscribe();
    }
    OWNER.store(std::process::id(), Release);
    let started = match cupti.zip(callback) {
        _ if IS_CLAIMED.load(Acquire) => Err(CLAIMED.into()),
        None => Err("libcupti was not found; set CUDA_HOME to a CUDA toolkit".into()),
        // SAFETY: the callback takes CUPTI's arguments, and no other tracer is left.
        Some((cupti, callback)) => unsafe {
            Tracer::start(cupti, callback, calls::choose, session::monotonic, libraries::device_name)
                .map_err(|failure| failure.to_string())
        },
    };
    tell(started.as_ref().map_or_else(|reason| Record::Stopped(reason), |_| Record::Started));
    *running = started.ok().map(|tracer| Running { tracer, generation: session::generation() });
    if running.is_some() && !WATCHES_EXIT.swap(true, AcqRel) {
        // SAFETY: the handler is a plain function of a library that is never unloaded.
        unsafe { libc::atexit(exiting) };
    }
    running.is_some()
}

/// Flushes the tracer of this recording until that ends.
fn flush() {
    let generation = session::generation();
    while !sandbox::is_closed() {
        std::thread::sleep(FLUSH_PERIOD);
        let Ok(mut running) = RUNNING.lock() else { return };
        let Some(Running { tracer, .. }) = running.as_mut().filter(|it| it.generation == generation) else {
            return;
        };
        // That is where a thread learns that the recorder has left.
        drop(thread::current());
        if session::generation() != generation {
            tracer.stop(&mut |_| true);
            return IS_LEAVING.store(true, Release);
        }
        tracer.flush(&mut writer());
    }
}

/// Runs `work` on a new thread, which takes none of the program's signals.
fn spawn(work: fn()) {
    extern "C" fn run(work: *mut c_void) -> *mut c_void {
        // SAFETY: the name fits a thread's, and the pointer is the function that is passed below.
        unsafe {
            libc::pthread_setname_np(libc::pthread_self(), c"weft-cupti".as_ptr());
            std::mem::transmute::<*mut c_void, fn()>(work)();
        }
        null_mut()
    }
    // SAFETY: every pointer is to a local, and the thread is detached only if it was created.
    unsafe {
        let (mut all, mut own, mut id) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut own);
        if libc::pthread_create(&mut id, std::ptr::null(), run, work as *mut c_void) == 0 {
            libc::pthread_detach(id);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &own, null_mut());
    }
}

/// Whether CUDA is to be traced, and the process has loaded its driver.
pub fn is_in_use() -> bool {
    session::records(Api::Cuda) && libraries::driver_function("cuInit").is_some()
}

/// The library has been injected. The calling thread may be about to enter CUDA, so another starts CUPTI.
pub fn attach() {
    if is_in_use() {
        spawn(|| _ = start().then(flush));
    }
}

/// Called by CUDA's driver as it starts, if `CUDA_INJECTION64_PATH` names this library.
#[unsafe(no_mangle)]
pub extern "C" fn InitializeInjection() -> i32 {
    if glibc::is_usable() && session::records(Api::Cuda) && !sandbox::is_closed() && OWNER.load(Acquire) == 0
    {
        let _errno = KeepErrno::new();
        redirect::prepare_for_callbacks();
        if start() {
            spawn(flush);
        }
    }
    1
}
