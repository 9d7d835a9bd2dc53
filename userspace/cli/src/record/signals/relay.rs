//! Stands in for a launched command: passes on each signal that the command would have got without weft, and has not.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Context;
use libc::{SIGCHLD, SIGCONT, SIGTSTP};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::pipe::PipeFlags;
use rustix::process::{Pid, WaitId, WaitIdOptions, getpgid, getpgrp, getpid, waitid};
use weft_record::Launched;

use super::sentinel::{self, Sentinel};
use super::{OnTermination, handle, ignore, mask, restore_default};

/// A sender that goes through a job's processes one by one reaches them all within this time.
const SWEEP: Duration = Duration::from_millis(200);
/// How long to wait for a sentinel, which may have been stopped or killed.
const SENTINEL_PATIENCE: Duration = Duration::from_secs(2);
/// A command that stops within this time of SIGTSTP has stopped because of it.
const STOP_PATIENCE: Duration = Duration::from_secs(5);

/// The pipe for [`Receipt`]s, or -1.
static RECEIPTS: AtomicI32 = AtomicI32::new(-1);

/// Which of weft's processes got a signal.
#[derive(Clone, Copy, PartialEq)]
pub enum Recipient {
    Weft,
    /// A sentinel in weft's process group.
    InsideGroup,
    /// A sentinel in a group of its own, which only a signal to every process of the job reaches.
    OutsideGroup,
}

/// The arrival of a signal.
#[derive(Clone, Copy)]
pub struct Receipt {
    recipient: Recipient,
    signal: i32,
    /// 0 for the kernel.
    sender: i32,
}

impl Receipt {
    pub fn new(recipient: Recipient, info: &libc::siginfo_t) -> Self {
        let is_from_process = [libc::SI_USER, libc::SI_QUEUE, libc::SI_TKILL].contains(&info.si_code);
        // SAFETY: a signal from a process has this field.
        let sender = if is_from_process { unsafe { info.si_pid() } } else { 0 };
        Self { recipient, signal: info.si_signo, sender }
    }

    /// A signal handler may call this.
    pub fn send(self) {
        if let pipe @ 0.. = RECEIPTS.load(Ordering::Relaxed) {
            let words = [self.recipient as i32, self.signal, self.sender].map(i32::to_ne_bytes);
            // SAFETY: the pipe is never closed.
            let _ = rustix::io::write(unsafe { BorrowedFd::borrow_raw(pipe) }, words.as_flattened());
        }
    }

    fn receive(pipe: &OwnedFd) -> Option<Self> {
        let mut words = [[0; 4]; 3];
        rustix::io::read(pipe, words.as_flattened_mut()).ok()?;
        let [recipient, signal, sender] = words.map(i32::from_ne_bytes);
        let all = [Recipient::Weft, Recipient::InsideGroup, Recipient::OutsideGroup];
        Some(Self { recipient: *all.get(recipient as usize)?, signal, sender })
    }
}

pub extern "C" fn on_signal(_: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    // SAFETY: the kernel passes a valid `info`.
    Receipt::new(Recipient::Weft, unsafe { &*info }).send();
}

/// Passes signals on until it is dropped, which must follow the wait for the command at once.
pub struct Relay(Arc<Shared>);

struct Shared {
    sentinels: [Sentinel; 2],
    wants_dump: AtomicBool,
}

impl Relay {
    /// Takes weft's signals for its child `launched`. With `keeps_usr1`, SIGUSR1 to weft alone is for the flight
    /// recorder. The caller must have only one thread.
    pub fn start(launched: &Launched, policy: OnTermination, keeps_usr1: bool) -> anyhow::Result<Self> {
        let start = || {
            let command = Pid::from_raw(launched.pid as i32).ok_or(io::ErrorKind::InvalidInput)?;
            let (pipe, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
            // With no reader, a handler's write would raise SIGPIPE, whose handler would write again.
            let pipe = Box::leak(Box::new(pipe));
            RECEIPTS.store(writer.into_raw_fd(), Ordering::Relaxed);
            let all = mask(libc::SIG_BLOCK, 1..=libc::SIGRTMAX());
            super::install(policy);
            for signal in [SIGCHLD, SIGCONT, SIGTSTP, libc::SIGURG, libc::SIGWINCH] {
                handle(signal, on_signal);
            }
            let sentinels = [Recipient::InsideGroup, Recipient::OutsideGroup];
            let [inside, outside] = sentinels.map(|role| Sentinel::start(role, &all, launched.command.len()));
            mask(libc::SIG_UNBLOCK, 1..=libc::SIGRTMAX());
            let shared = Arc::new(Shared { sentinels: [inside?, outside?], wants_dump: false.into() });
            let worker = Worker {
                command,
                keeps_usr1,
                shared: Arc::downgrade(&shared),
                pipe,
                undecided: VecDeque::new(),
                sentinels_saw: Vec::new(),
                barriers_due: 0,
                asked_to_stop: None,
            };
            std::thread::Builder::new().name("weft-signals".into()).spawn(|| worker.run())?;
            io::Result::Ok(Self(shared))
        };
        start().context("cannot start the processes that pass signals on; check `ulimit -u` and `ulimit -n`")
    }

    /// Whether SIGUSR1 has been kept from the command since the last time.
    pub fn take_dump_request(&self) -> bool {
        self.0.wants_dump.swap(false, Ordering::Relaxed)
    }
}

struct Worker {
    command: Pid,
    keeps_usr1: bool,
    shared: Weak<Shared>,
    pipe: &'static OwnedFd,
    /// weft's own receipts, each until the sentinels have had their time.
    undecided: VecDeque<(Receipt, Instant)>,
    sentinels_saw: Vec<(Receipt, Instant)>,
    barriers_due: usize,
    asked_to_stop: Option<Instant>,
}

impl Worker {
    fn run(mut self) -> Option<()> {
        loop {
            self.read_until(self.next_decision());
            if self.next_decision().is_some_and(|due| due <= Instant::now()) {
                self.decide()?;
            }
            if self.asked_to_stop.is_some_and(|since| since.elapsed() < STOP_PATIENCE) {
                self.stop_with_command();
            }
        }
    }

    fn next_decision(&self) -> Option<Instant> {
        self.undecided.front().map(|(_, time)| *time + SWEEP)
    }

    /// Takes in the receipts that have come, or waits until `deadline` for some.
    fn read_until(&mut self, deadline: Option<Instant>) {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let left = left.and_then(|left| Timespec::try_from(left).ok());
        let _ = rustix::event::poll(&mut [PollFd::new(self.pipe, PollFlags::IN)], left.as_ref());
        // One time for all of them, since this thread may have been kept waiting.
        let now = Instant::now();
        let oldest = self.undecided.front().map_or(now, |(_, time)| *time);
        self.sentinels_saw.retain(|(_, time)| *time + SWEEP >= oldest);
        while let Some(receipt) = Receipt::receive(self.pipe) {
            self.take(receipt, now);
        }
    }

    fn take(&mut self, receipt: Receipt, now: Instant) {
        let Receipt { recipient, signal, sender } = receipt;
        let is_from_weft = sender == getpid().as_raw_pid();
        if recipient != Recipient::Weft {
            match is_from_weft && signal == sentinel::barrier() {
                true => self.barriers_due = self.barriers_due.saturating_sub(1),
                false => self.sentinels_saw.push((receipt, now)),
            }
            return;
        }
        // A full-screen program reads Ctrl-Z as a key, and stops its group itself.
        if signal == SIGTSTP && !is_from_weft {
            self.asked_to_stop = Some(now);
        }
        // weft's own limits, and what the command tells its parent, are no news for the command.
        let is_own_limit = signal == libc::SIGXCPU && sender == 0;
        if signal == SIGCHLD || is_from_weft || is_own_limit || sender == self.command.as_raw_pid() {
            return;
        }
        // As in the kernel, each of these two cancels the other.
        if [SIGTSTP, SIGCONT].contains(&signal) {
            self.undecided.retain(|(earlier, _)| ![SIGTSTP, SIGCONT].contains(&earlier.signal));
            self.asked_to_stop = (signal == SIGTSTP).then_some(now);
        }
        self.undecided.push_back((receipt, now));
    }

    /// Passes on those of the receipts that are due which the command lacks. `None` once the relay is dropped.
    fn decide(&mut self) -> Option<()> {
        let (shared, now) = (self.shared.upgrade()?, Instant::now());
        shared.sentinels.iter().for_each(Sentinel::send_barrier);
        self.barriers_due = shared.sentinels.len();
        drop(shared);
        while self.barriers_due > 0 && now.elapsed() < SENTINEL_PATIENCE {
            self.read_until(Some(now + SENTINEL_PATIENCE));
        }
        let shared = self.shared.upgrade()?;
        while let Some((receipt, time)) = self.undecided.pop_front_if(|(_, time)| *time + SWEEP <= now) {
            let reached = |sentinel| {
                let same = (sentinel, receipt.signal, receipt.sender);
                let mut recent = self.sentinels_saw.iter().filter(|(_, seen)| *seen + SWEEP >= time);
                recent.any(|(it, _)| (it.recipient, it.signal, it.sender) == same)
            };
            let command = self.command.as_raw_pid();
            let target = match (reached(Recipient::InsideGroup), reached(Recipient::OutsideGroup)) {
                (_, true) => continue,
                // In weft's place, the command would have led the group, and so could not have left it.
                (true, _) if getpgrp() == getpid() && getpgid(Some(self.command)) == Ok(self.command) => {
                    -command
                }
                (true, _) => continue,
                _ if self.keeps_usr1 && receipt.signal == libc::SIGUSR1 => {
                    shared.wants_dump.store(true, Ordering::Relaxed);
                    continue;
                }
                _ => command,
            };
            // SAFETY: it takes no pointer.
            unsafe { libc::kill(target, receipt.signal) };
        }
        Some(())
    }

    fn is_command_stopped(&self) -> bool {
        let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(self.command), options).is_ok_and(|status| status.is_some())
    }

    /// Stops weft if the command has stopped, so that a shell gets its prompt back.
    fn stop_with_command(&mut self) {
        if !self.is_command_stopped() {
            return;
        }
        self.asked_to_stop = None;
        // The signal is pending before the second look, so a SIGCONT after that look discards it.
        mask(libc::SIG_BLOCK, [SIGTSTP]);
        restore_default(SIGTSTP);
        // SAFETY: it takes no pointer.
        unsafe { libc::raise(SIGTSTP) };
        if !self.is_command_stopped() {
            ignore(SIGTSTP);
        }
        mask(libc::SIG_UNBLOCK, [SIGTSTP]);
        handle(SIGTSTP, on_signal);
    }
}
