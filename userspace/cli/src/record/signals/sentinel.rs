//! A child that does nothing but report the signals that it gets.
//!
//! The kernel does not say whether a signal was sent to one process or to many. One that a sentinel got too was not
//! meant for weft alone.

use std::io;

use rustix::process::{Pid, Signal, WaitOptions, getpid, getppid, kill_process, setpgid, waitpid};

use super::relay::{Receipt, Recipient};

pub struct Sentinel(Pid);

/// Pending signals are taken in rising order, so once this one is reported, all earlier ones have been.
pub fn barrier() -> i32 {
    libc::SIGRTMAX()
}

impl Sentinel {
    /// Forks one. The caller has one thread, with the signals of `set` blocked.
    pub fn start(role: Recipient, set: &libc::sigset_t) -> io::Result<Self> {
        let parent = getpid();
        // SAFETY: with one thread, the child may do all that the parent may.
        let Some(pid) = Pid::from_raw(match unsafe { libc::fork() } {
            -1 => return Err(io::Error::last_os_error()),
            pid => pid,
        }) else {
            report_signals(role, set, parent)
        };
        let sentinel = Self(pid);
        if role == Recipient::OutsideGroup {
            setpgid(Some(pid), Some(pid))?;
        }
        Ok(sentinel)
    }

    /// Has it report the [`barrier`].
    pub fn send_barrier(&self) {
        // SAFETY: it takes no pointer.
        unsafe { libc::kill(self.0.as_raw_pid(), barrier()) };
    }
}

fn report_signals(role: Recipient, set: &libc::sigset_t, parent: Pid) -> ! {
    // `pkill weft` means weft alone, so the name must not match.
    let _ = rustix::thread::set_name(c"signal-sentinel");
    let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
    // SAFETY: the kernel writes only to `info`, and `_exit` skips the parent's destructors.
    unsafe {
        let mut info = std::mem::zeroed();
        while getppid() == Some(parent) {
            if libc::sigwaitinfo(set, &mut info) > 0 {
                Receipt::new(role, &info).send();
            }
        }
        libc::_exit(0)
    }
}

impl Drop for Sentinel {
    fn drop(&mut self) {
        if kill_process(self.0, Signal::KILL).is_ok() {
            let _ = rustix::io::retry_on_intr(|| waitpid(Some(self.0), WaitOptions::empty()));
        }
    }
}
