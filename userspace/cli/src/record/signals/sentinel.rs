//! A child that does nothing but report the signals that it gets.
//!
//! The kernel does not say whether a signal was sent to one process or to many. One that a sentinel got too was not
//! meant for weft alone.

use std::ffi::{CStr, c_char};
use std::io;

use rustix::process::{Pid, Signal, WaitOptions, getpid, getppid, kill_process, setpgid, waitpid};

use super::relay::{Receipt, Recipient};

const NAME: &CStr = c"signal-sentinel";

unsafe extern "C" {
    /// `argv[0]`. The other arguments follow it in memory.
    static program_invocation_name: *mut c_char;
}

pub struct Sentinel(Pid);

/// Pending signals are taken in rising order, so once this one is reported, all earlier ones have been.
pub fn barrier() -> i32 {
    libc::SIGRTMAX()
}

impl Sentinel {
    /// Forks one. The caller has one thread, with the signals of `set` blocked. The last `command_words` of
    /// weft's arguments are the command.
    pub fn start(role: Recipient, set: &libc::sigset_t, command_words: usize) -> io::Result<Self> {
        let parent = getpid();
        // SAFETY: with one thread, the child may do all that the parent may.
        let Some(pid) = Pid::from_raw(match unsafe { libc::fork() } {
            -1 => return Err(io::Error::last_os_error()),
            pid => pid,
        }) else {
            rename(command_words);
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

/// Keeps only the command's part of weft's command line. A search by name, as by `pkill -f`, then finds the sentinel
/// only if it finds the command too.
fn rename(command_words: usize) {
    let _ = rustix::thread::set_name(NAME);
    let length: usize = std::env::args_os().rev().skip(command_words).map(|word| word.len() + 1).sum();
    // SAFETY: these bytes are weft's own arguments, less the last terminator, and this process is done with them.
    let own =
        unsafe { std::slice::from_raw_parts_mut(program_invocation_name.cast(), length.saturating_sub(1)) };
    own.fill(b' ');
    own.iter_mut().zip(NAME.to_bytes()).for_each(|(to, from)| *to = *from);
}

fn report_signals(role: Recipient, set: &libc::sigset_t, parent: Pid) -> ! {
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
