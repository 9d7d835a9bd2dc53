//! What the recorder does between rounds: it waits, on one single-threaded tokio runtime, for a timer, for a source
//! that is filling, for a process that wants an answer, or for the command's exit. Draining never runs there.

use std::future::poll_fn;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Builder, Runtime};

pub struct Control {
    /// They go before the runtime that they are registered with.
    alarms: Vec<AsyncFd<OwnedFd>>,
    /// Becomes readable when the launched command exits.
    command: Option<AsyncFd<OwnedFd>>,
    has_command_ended: bool,
    runtime: Runtime,
}

fn register(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as its owner lives.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
}

fn has_fired(descriptor: &AsyncFd<OwnedFd>, context: &mut Context) -> bool {
    descriptor.poll_read_ready(context).map(|guard| guard.map(|mut guard| guard.clear_ready())).is_ready()
}

impl Control {
    /// `command` is a pidfd.
    pub fn new(command: Option<OwnedFd>) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_io().enable_time().build()?;
        let command = {
            let _inside = runtime.enter();
            command.map(register).transpose()?
        };
        Ok(Self { alarms: Vec::new(), command, has_command_ended: false, runtime })
    }

    /// From now on, a wait also ends when one of `alarms` signals.
    pub fn watch(&mut self, alarms: Vec<BorrowedFd>) -> io::Result<()> {
        let _inside = self.runtime.enter();
        for alarm in alarms {
            self.alarms.push(register(alarm.try_clone_to_owned()?)?);
        }
        Ok(())
    }

    /// Waits for at most `pause`.
    pub fn wait(&mut self, pause: Duration) {
        let Self { alarms, command, has_command_ended, runtime } = self;
        let news = poll_fn(|context| {
            *has_command_ended |= command.as_ref().is_some_and(|command| has_fired(command, context));
            let fired = alarms.iter().filter(|alarm| has_fired(alarm, context)).count();
            if fired > 0 || *has_command_ended { Poll::Ready(()) } else { Poll::Pending }
        });
        if !pause.is_zero() {
            // Whether it was the timer or news, a round comes next.
            let _ = runtime.block_on(async { tokio::time::timeout(pause, news).await });
        }
    }

    pub fn has_command_ended(&self) -> bool {
        self.has_command_ended
    }

    /// The launched command's status, which is left for its parent to collect, and whether it called exit.
    pub fn command_status(&self) -> Option<(i32, bool)> {
        use std::os::fd::AsFd;

        use rustix::process::{WaitId, WaitIdOptions, waitid};
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = waitid(WaitId::PidFd(self.command.as_ref()?.as_fd()), options).ok()??;
        Some((
            status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal))?,
            status.exited(),
        ))
    }

    /// Lets go of the sources' descriptors, so that they can close.
    pub fn unwatch(&mut self) {
        self.alarms.clear();
    }
}
