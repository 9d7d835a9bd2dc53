//! What signals do to weft. With a launched command they are the command's, and otherwise they end the recording.

mod relay;
mod sentinel;

use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};

use libc::{SIGABRT, SIGALRM, SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ};
use weft_cluster::RecorderClient;

pub use self::relay::Relay;

/// Set when the recording is to end.
pub static STOP: AtomicBool = AtomicBool::new(false);
/// Set when the job has been asked to end, so that SIGKILL may follow.
pub static TERMINATING: AtomicBool = AtomicBool::new(false);
static STOPS_ON_TERMINATION: AtomicBool = AtomicBool::new(false);
/// The connection to the node's recorder, or -1.
static RECORDER: AtomicI32 = AtomicI32::new(-1);

/// What a request to end, such as SIGTERM, does to the recording.
#[derive(Clone, Copy, PartialEq)]
pub enum OnTermination {
    Stop,
    /// The recording lasts as long as the job, which may still write a checkpoint.
    GoOn,
}

type Handler = extern "C" fn(i32, *mut libc::siginfo_t, *mut libc::c_void);

extern "C" fn on_termination(signal: i32, info: *mut libc::siginfo_t, context: *mut libc::c_void) {
    TERMINATING.store(true, Ordering::Relaxed);
    if STOPS_ON_TERMINATION.load(Ordering::Relaxed) {
        STOP.store(true, Ordering::Relaxed);
        if let line @ 0.. = RECORDER.load(Ordering::Relaxed) {
            // SAFETY: the connection stays open until weft exits.
            RecorderClient::stop(unsafe { BorrowedFd::borrow_raw(line) });
        }
    }
    relay::on_signal(signal, info, context);
}

fn handle(signal: i32, handler: Handler) {
    // SAFETY: the action is fully initialised, and both handlers are safe to run at any moment.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (handler as usize, libc::SA_SIGINFO | libc::SA_RESTART);
        libc::sigaction(signal, &action, std::ptr::null_mut());
    }
}

/// Returns whether it was ignored already.
fn ignore(signal: i32) -> bool {
    // SAFETY: it takes no pointer.
    unsafe { libc::signal(signal, libc::SIG_IGN) == libc::SIG_IGN }
}

fn restore_default(signal: i32) {
    // SAFETY: it takes no pointer.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

/// Blocks or unblocks `signals` in the calling thread.
fn mask(how: i32, signals: impl IntoIterator<Item = i32>) -> libc::sigset_t {
    // SAFETY: all zeros are an empty set, and the calls read and write only that.
    unsafe {
        let mut set = std::mem::zeroed();
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(&mut set, signal));
        libc::pthread_sigmask(how, &set, std::ptr::null_mut());
        set
    }
}

/// The signals that a job is sent for its own use, as to ask for a checkpoint.
fn jobs_own() -> impl Iterator<Item = i32> {
    let timers = [SIGALRM, libc::SIGVTALRM, libc::SIGPROF, SIGXCPU];
    let others = [SIGUSR1, SIGUSR2, SIGABRT, SIGPIPE, SIGXFSZ, libc::SIGIO, libc::SIGPWR, libc::SIGSTKFLT];
    timers.into_iter().chain(others).chain(libc::SIGRTMIN()..=libc::SIGRTMAX())
}

/// Takes the signals that would kill weft. A file-size limit is then an error like a full disk.
pub fn install(policy: OnTermination) {
    STOPS_ON_TERMINATION.store(policy == OnTermination::Stop, Ordering::Relaxed);
    [SIGINT, SIGTERM, SIGQUIT].into_iter().for_each(|signal| handle(signal, on_termination));
    // Under nohup, a hang-up is no reason to stop.
    handle(SIGHUP, if ignore(SIGHUP) { relay::on_signal } else { on_termination });
    jobs_own().for_each(|signal| handle(signal, relay::on_signal));
}

/// Keeps a recorder, and the sudo that starts it, alive through the job's own signals.
pub fn shield(recorder: &mut Command) {
    let ignore_all = || {
        jobs_own().for_each(|signal| _ = ignore(signal));
        Ok(())
    };
    // SAFETY: `signal` may be called after a fork.
    unsafe { recorder.pre_exec(ignore_all) };
}

/// From now on, a signal that ends the recording goes to the node's recorder at `line`, which must stay open.
pub fn tell_of_stops(line: BorrowedFd) {
    RECORDER.store(line.as_raw_fd(), Ordering::Relaxed);
}

/// Ends as the command did: with its code, or by its signal.
pub fn exit_like(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status.signal() {
        // The command has left its own core file.
        let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
        restore_default(signal);
        // SAFETY: it takes no pointer.
        unsafe { libc::raise(signal) };
    }
    ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
