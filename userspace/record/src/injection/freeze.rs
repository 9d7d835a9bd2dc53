//! Holds a process's threads still for a moment, so that none reads a pointer that is half written.
//!
//! A thread of ours traces them and never collects their stops. When it ends, for whatever reason, the kernel
//! lets them run on with any signal that they were about to get.

use std::time::{Duration, Instant};

use weft_proto::State;

use super::{Refusal, arch};
use crate::procfs;

const PATIENCE: Duration = Duration::from_secs(2);
/// The kernel lets a process go a little after the thread that held it is joined.
const RELEASE: Duration = Duration::from_millis(200);
const PAUSE: Duration = Duration::from_micros(100);

/// Runs `work` while no thread of `pid` runs any of its own code.
pub fn frozen<T: Send>(pid: u32, work: impl FnOnce() -> Result<T, Refusal> + Send) -> Result<T, Refusal> {
    std::thread::scope(|scope| {
        let tracer = std::thread::Builder::new().spawn_scoped(scope, || hold(pid).and_then(|()| work()))?;
        tracer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn hold(pid: u32) -> Result<(), Refusal> {
    let start = Instant::now();
    let state = |tid| procfs::Stat::read(pid, tid).map_or(State::Dead, |stat| stat.state);
    let mut held = rustc_hash::FxHashSet::default();
    // A thread may start another until it has stopped.
    loop {
        let mut new = procfs::tids(pid);
        new.retain(|tid| held.insert(*tid));
        if new.is_empty() {
            return Ok(());
        }
        for &tid in &new {
            while let Err(error) = seize(tid) {
                let tracer = procfs::status(pid, tid, "TracerPid").and_then(|pid| pid.parse().ok());
                match tracer.filter(|tracer| *tracer != 0) {
                    _ if state(tid) == State::Dead => break,
                    _ if start.elapsed() < RELEASE => std::thread::sleep(PAUSE),
                    Some(tracer) => return Err(Refusal::Debugged(tracer)),
                    None => return Err(error.into()),
                }
            }
        }
        // One that is stuck in the kernel stops on its way out.
        for tid in new {
            while !arch::settle(tid) && !matches!(state(tid), State::Dead | State::Uninterruptible) {
                if start.elapsed() > PATIENCE {
                    return Err(Refusal::Restless);
                }
                std::thread::sleep(PAUSE);
            }
        }
    }
}

fn seize(tid: u32) -> std::io::Result<()> {
    // SAFETY: neither request takes a pointer.
    let request = |request| unsafe { libc::ptrace(request, tid, 0usize, 0usize) } == 0;
    if request(libc::PTRACE_SEIZE) && request(libc::PTRACE_INTERRUPT) {
        Ok(())
    } else {
        Err(std::io::Error::last_os_error())
    }
}
