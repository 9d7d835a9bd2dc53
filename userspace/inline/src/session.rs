//! The connection to the recorder.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicPtr, AtomicU64};
use std::time::Duration;

use weft_apis::Api;
use weft_wire::handshake::{self, Message, Settings};

use crate::{cuda, ids, loaded, mpi, opencl, plan, redirect, sandbox, thread};

struct Session {
    settings: Settings,
    address: libc::sockaddr_un,
    /// The recorder once failed to answer in time, so it is not waited for again.
    stalled: AtomicBool,
    /// The functions that the user has left out, in rising order.
    skipped: Vec<u16>,
    skipped_apis: [bool; Api::EVERY.len()],
}

static SESSION: AtomicPtr<Session> = AtomicPtr::new(std::ptr::null_mut());
/// Changes whenever threads need new buffers: at a session's start and end, and in a forked child.
static GENERATION: AtomicU64 = AtomicU64::new(1);
/// Changes whenever something that threads keep a copy of does, the generation included. It is all that a wrapper
/// has to check.
pub static EPOCH: AtomicU64 = AtomicU64::new(1);
/// The clock's ticks in a microsecond, or 0 until that is measured.
static TICK_RATE: AtomicU64 = AtomicU64::new(0);
static TICKS: AtomicBool = AtomicBool::new(false);
/// What the process's time namespace adds to `CLOCK_MONOTONIC`.
static CLOCK_OFFSET: AtomicI64 = AtomicI64::new(0);
/// The program was launched with the library, so its wrappers stay whoever comes and goes later.
static RESIDENT: AtomicBool = AtomicBool::new(false);
/// Keeps the end of one session apart from the start of the next.
static TRANSITION: Mutex<()> = Mutex::new(());

fn session() -> Option<&'static Session> {
    // SAFETY: sessions are never freed.
    unsafe { SESSION.load(Acquire).as_ref() }
}

/// What the recorder asked for, if there is one.
pub fn settings() -> Option<Settings> {
    session().map(|session| session.settings)
}

/// Whether the user has left `function` out.
pub fn skips(function: u16) -> bool {
    session().is_some_and(|session| session.skipped.binary_search(&function).is_ok())
}

/// Whether the user has left all of `api` out.
pub fn skips_all(api: Api) -> bool {
    session().is_some_and(|session| session.skipped_apis[api as usize])
}

/// Whether a recorder wants the calls of `api`.
pub fn records(api: Api) -> bool {
    settings().is_some_and(|settings| settings.calls) && !skips_all(api)
}

/// Whether the program was started with the library, by `weft record` or `weft run`.
pub fn is_preloaded() -> bool {
    RESIDENT.load(Relaxed) || plan::is_active()
}

/// Buffers of another generation are out of date.
pub fn generation() -> u64 {
    GENERATION.load(Acquire)
}

fn advance_generation() {
    GENERATION.fetch_add(1, AcqRel);
    advance_epoch();
}

#[inline(always)]
pub fn epoch() -> u64 {
    EPOCH.load(Acquire)
}

/// Has every thread look at what has just been changed.
pub fn advance_epoch() {
    EPOCH.fetch_add(1, AcqRel);
}

/// About how many ticks `count` microseconds have. It serves for thresholds, and no recorded time depends on it.
#[inline(always)]
pub fn microseconds(count: u64) -> u64 {
    let rate = TICK_RATE.load(Relaxed);
    count * if rate == 0 { measure_tick_rate() } else { rate }
}

#[cold]
fn measure_tick_rate() -> u64 {
    const SPAN_NS: u64 = 5_000;
    let once = || {
        let (first, start) = (now(), monotonic());
        let end = std::iter::repeat_with(monotonic).find(|time| *time >= start + SPAN_NS).unwrap_or(u64::MAX);
        (now().wrapping_sub(first) * 1000).div_ceil(end - start)
    };
    // An interruption between two readings only ever adds ticks.
    let rate = once().min(once()).max(1);
    TICK_RATE.store(rate, Relaxed);
    rate
}

/// The time, as records carry it.
#[inline(always)]
pub fn now() -> u64 {
    ticks().unwrap_or_else(|| {
        std::hint::cold_path();
        monotonic()
    })
}

/// The same, if it comes from the processor's counter.
#[inline(always)]
pub fn ticks() -> Option<u64> {
    TICKS.load(Relaxed).then(weft_wire::raw::coarse_ticks)
}

#[inline(never)]
pub fn monotonic() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    (time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64).wrapping_sub_signed(CLOCK_OFFSET.load(Relaxed))
}

/// Reads the environment, the first time that it can. Returns whether the library has work to do.
pub fn start_from_environment() -> bool {
    static READ: AtomicBool = AtomicBool::new(false);
    unsafe extern "C" {
        static environ: *const *const u8;
    }
    // SAFETY: it is null until the C library has started, and only compared here.
    if unsafe { environ.is_null() } {
        return false;
    }
    if !READ.swap(true, AcqRel)
        && let Ok(value) = std::env::var(handshake::VARIABLE)
    {
        RESIDENT.store(start(&value), Relaxed);
    }
    session().is_some() || plan::is_active()
}

/// Begins a session in a running program, unless another recorder is there, or this one is not.
pub fn attach(value: &str) -> bool {
    // A fork may have left the lock held for good.
    let wait = |_| TRANSITION.try_lock().inspect_err(|_| std::thread::sleep(Duration::from_millis(1))).ok();
    let Some(_transition) = (0..handshake::TIMEOUT_MS).find_map(wait) else { return false };
    let is_heard = || send(handshake::GREETING, None).is_some();
    if is_heard() || !start(value) {
        return false;
    }
    opencl::reset();
    mpi::reset();
    ids::injected();
    if !is_heard() {
        leave();
        return false;
    }
    if cuda::is_in_use() {
        redirect::expect_callbacks();
    }
    redirect::scan_all();
    cuda::attach();
    true
}

/// Begins a session with the recorder that `value` names.
fn start(value: &str) -> bool {
    static WATCHES_FORKS: AtomicBool = AtomicBool::new(false);
    let mut address = libc::sockaddr_un { sun_family: libc::AF_UNIX as u16, sun_path: [0; 108] };
    let Some((settings, path)) =
        Settings::decode(value).filter(|(_, path)| path.len() < address.sun_path.len())
    else {
        return false;
    };
    address.sun_path.iter_mut().zip(path.bytes()).for_each(|(to, from)| *to = from as _);
    TICKS.store(settings.ticks, Relaxed);
    CLOCK_OFFSET.store(weft_wire::time_namespace::offset_ns("self"), Relaxed);
    let listed = std::fs::read(format!("{path}{}", handshake::SKIPPED_SUFFIX)).unwrap_or_default();
    let mut skipped: Vec<_> = listed.as_chunks().0.iter().map(|pair| u16::from_le_bytes(*pair)).collect();
    skipped.sort_unstable();
    let skipped_apis = Api::EVERY.map(|api| {
        if api == Api::Cuda {
            return std::fs::File::open(format!("{path}{}", handshake::CUDA_SUFFIX)).is_err();
        }
        let is_skipped = |(id, _): (u16, _)| skipped.binary_search(&id).is_ok();
        !skipped.is_empty()
            && (0..).zip(weft_apis::functions()).filter(|(_, row)| row.api() == api).all(is_skipped)
    });
    let session = Session { settings, address, stalled: AtomicBool::new(false), skipped, skipped_apis };
    SESSION.store(Box::into_raw(Box::new(session)), Release);
    advance_generation();
    if !WATCHES_FORKS.swap(true, AcqRel) {
        thread::exit_key();
        // SAFETY: the handlers are plain functions of a library that is never unloaded. The allocator's come first,
        // so that it can be used in ours.
        unsafe {
            dlmalloc::enable_alloc_after_fork();
            libc::pthread_atfork(Some(loaded::before_fork), Some(loaded::after_fork_in_parent), Some(forked));
        }
    }
    true
}

extern "C" fn forked() {
    let _errno = KeepErrno::new();
    advance_generation();
    loaded::after_fork_in_child();
    sandbox::forked();
    mpi::reset();
    opencl::reset();
    // The child has its parent's breakpoints, but no probes behind them until the recorder adds some.
    if settings().is_some_and(|settings| settings.pause) && redirect::has_runtime() {
        announce_code();
    }
}

/// The recorder of the buffers of `generation` has left.
pub fn end(generation: u64) {
    if let Ok(_transition) = TRANSITION.try_lock()
        && generation == GENERATION.load(Acquire)
    {
        leave();
    }
}

fn leave() {
    // SAFETY: sessions are never freed.
    if let Some(session) = unsafe { SESSION.swap(std::ptr::null_mut(), AcqRel).as_ref() } {
        advance_generation();
        opencl::reset();
        if session.settings.injected && !is_preloaded() && !sandbox::is_closed() {
            redirect::undo();
        }
    }
}

/// Tells the recorder that code was loaded, and waits until it has looked at the process.
pub fn announce_code() {
    let (Some(session), Some(connection)) = (session(), send(handshake::LOADED, None)) else { return };
    let deadline = monotonic() + handshake::TIMEOUT_MS as u64 * 1_000_000;
    let mut closed = libc::pollfd { fd: connection.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    while !session.stalled.load(Relaxed) {
        let left = deadline.saturating_sub(monotonic()) / 1_000_000;
        // SAFETY: `closed` is one valid entry.
        match unsafe { libc::poll(&mut closed, 1, left as c_int) } {
            0 => session.stalled.store(true, Relaxed),
            -1 if std::io::Error::last_os_error().kind() == std::io::ErrorKind::Interrupted => {}
            _ => break,
        }
    }
}

/// Sends a message without waiting, and returns its connection.
pub fn send(kind: u64, attached: Option<BorrowedFd>) -> Option<OwnedFd> {
    let session = session().filter(|_| !sandbox::is_closed())?;
    let mut message: Message = [kind, monotonic()];
    let mut data = libc::iovec { iov_base: message.as_mut_ptr().cast(), iov_len: size_of::<Message>() };
    let mut control = [0u64; 4];
    // SAFETY: every pointer is to a local that outlives the call, with its true size, and `control` has
    // room for one descriptor.
    unsafe {
        let fd =
            libc::socket(libc::AF_UNIX, libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK, 0);
        let connection = (fd >= 0).then(|| OwnedFd::from_raw_fd(fd))?;
        let mut header: libc::msghdr = std::mem::zeroed();
        (header.msg_iov, header.msg_iovlen) = (&raw mut data, 1);
        if let Some(attached) = attached {
            header.msg_control = control.as_mut_ptr().cast();
            header.msg_controllen = libc::CMSG_SPACE(4) as _;
            let rights = libc::CMSG_FIRSTHDR(&header);
            ((*rights).cmsg_level, (*rights).cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
            (*rights).cmsg_len = libc::CMSG_LEN(4) as _;
            libc::CMSG_DATA(rights).cast::<c_int>().write(attached.as_raw_fd());
        }
        let address = (&raw const session.address).cast();
        let sent = libc::connect(fd, address, size_of::<libc::sockaddr_un>() as _) == 0
            && libc::sendmsg(fd, &header, libc::MSG_NOSIGNAL) > 0;
        sent.then_some(connection)
    }
}

/// Restores `errno` when dropped, so that the program never sees the library's failures.
pub struct KeepErrno(c_int);

impl KeepErrno {
    pub fn new() -> Self {
        // SAFETY: every thread has an `errno`.
        Self(unsafe { *libc::__errno_location() })
    }
}

impl Drop for KeepErrno {
    fn drop(&mut self) {
        // SAFETY: every thread has an `errno`.
        unsafe { *libc::__errno_location() = self.0 };
    }
}
