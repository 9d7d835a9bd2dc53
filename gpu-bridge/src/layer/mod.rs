//! Times every OpenCL command from inside the program, without the program being able to tell.
//!
//! The layer stands between the program and the driver: as a [`replacement`] of each of the ICD loader's
//! functions, or as an `OPENCL_LAYERS` layer beneath them ([`dispatch_table`]). It turns profiling on in
//! new queues, supplies missing events, hides both, and reads the times once a command has ended.
//!
//! Drivers call the program back from their own threads, and the program may then call OpenCL. So the
//! layer's state is never locked across a call into the driver.

mod backlog;
mod commands;
mod driver;
mod enqueue;
mod memory;
mod queues;
mod results;
mod waits;
mod watch;

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use crate::record::Record;

/// How far the layer may go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// Nobody is recording. It only goes on hiding what it changed before.
    Idle,
    /// It joined a running program, and may be taken out again. So it changes no queue and holds no event,
    /// because nobody would be left to hide or release them.
    Guest,
    /// It stays for as long as the program runs.
    Resident,
}

/// What the layer needs of the library that holds it.
#[derive(Clone, Copy)]
pub struct Host {
    /// Reads the host's clock, in the ticks that records carry.
    pub now: fn() -> u64,
    /// Writes a record of the calling thread, with its time. Gives false if it was dropped.
    pub write: fn(u64, &[u64]) -> bool,
    /// How the layer stands at the moment.
    pub standing: fn() -> Standing,
}

/// The entries of an ICD dispatch table that the layer knows of: those of OpenCL 3.0.
pub const DISPATCH_ENTRIES: usize = 149;

static HOST: OnceLock<Host> = OnceLock::new();
static RESTARTED: AtomicBool = AtomicBool::new(false);
static WRITES_SERIES: AtomicBool = AtomicBool::new(false);

/// Gives what to call in place of the loader's function `name`, which is at `real`.
///
/// # Safety
/// `real` is that function, and every function of the library is offered before any of them is called.
pub unsafe fn replacement(host: Host, name: &str, real: *const c_void) -> Option<*const c_void> {
    HOST.get_or_init(|| host);
    driver::offer(name, real)
}

/// Gives the dispatch table that an ICD loader should call in place of `target`.
///
/// # Safety
/// `target` is a dispatch table that stays valid.
pub unsafe fn dispatch_table(host: Host, target: &[*const c_void]) -> [*const c_void; DISPATCH_ENTRIES] {
    HOST.get_or_init(|| host);
    driver::interpose(target)
}

/// Says that the host's reader also takes a [`crate::series::Series`], which then stands for its commands' records.
pub fn write_series() {
    WRITES_SERIES.store(true, Ordering::Relaxed);
}

/// Says that later records go to another reader: after a fork, or when a recorder has left.
/// It only sets a flag, so it can be called from anywhere.
pub fn restart() {
    RESTARTED.store(true, Ordering::Relaxed);
}

#[derive(Default)]
struct State {
    queues: queues::Queues,
    regions: memory::Regions,
    events: enqueue::Events,
    backlogs: backlog::Backlogs,
    last_command: u64,
}

fn with_state<T>(work: impl FnOnce(&mut State) -> T) -> T {
    static STATE: Mutex<Option<State>> = Mutex::new(None);
    let mut state = lock(&STATE);
    let state = state.get_or_insert_with(State::default);
    if RESTARTED.load(Ordering::Relaxed) {
        RESTARTED.store(false, Ordering::Relaxed);
        state.queues.forget_reader();
        (state.regions, state.events) = Default::default();
        state.backlogs.forget_reader();
    }
    work(state)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn now() -> u64 {
    HOST.get().map_or(0, |host| (host.now)())
}

fn standing() -> Standing {
    HOST.get().map_or(Standing::Idle, |host| (host.standing)())
}

fn is_guest() -> bool {
    standing() != Standing::Resident
}

#[inline(always)]
fn emit(time: u64, record: Record) -> bool {
    HOST.get().is_some_and(|host| record.encode(|words| (host.write)(time, words)))
}
