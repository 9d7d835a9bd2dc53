//! What a [`crate::Model`] tells of a thread's dealings with the kernel: its sleeps, and its calls on files.

use serde::{Deserialize, Serialize};
use weft_proto::*;

use crate::output::{Origin, Point};

/// Why a thread slept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum SleepKind {
    /// None of the others.
    Other,
    /// It had yet to be created. Such a sleep has no length.
    Start,
    /// For a mutex or a read-write lock.
    Lock,
    /// For Python's global interpreter lock.
    Gil,
    /// For a condition variable, a semaphore or a barrier.
    Condition,
    /// For a thread or a child process to end.
    Join,
    /// For data in a pipe.
    EmptyPipe,
    /// For room in one.
    FullPipe,
    /// For a server.
    Reply,
    /// For a client to ask for something.
    Request,
    /// For data from the other one of a pair of sockets.
    EmptySocket,
    /// For room in a socket whose reader is no server.
    FullSocket,
    /// For a file, or uninterruptibly.
    Storage,
    /// In a page fault.
    Fault,
    /// For a given time.
    Timer,
}

impl SleepKind {
    pub(crate) const ALL: [Self; 15] = {
        use SleepKind::*;
        [
            Other,
            Start,
            Lock,
            Gil,
            Condition,
            Join,
            EmptyPipe,
            FullPipe,
            Reply,
            Request,
            EmptySocket,
            FullSocket,
            Storage,
            Fault,
            Timer,
        ]
    };

    /// That of a sleep on `blocker` which ends through `channel`.
    pub(crate) fn of(blocker: Blocker, is_uninterruptible: bool, channel: Channel) -> Self {
        match (blocker, channel) {
            (Blocker::Lock, _) => Self::Lock,
            (Blocker::Gil, _) => Self::Gil,
            (Blocker::File, _) => Self::Storage,
            (Blocker::Fault, _) => Self::Fault,
            (Blocker::Timer, _) => Self::Timer,
            (Blocker::Child, _) | (_, Channel::Exit) => Self::Join,
            (Blocker::Condition, _) => Self::Condition,
            (_, Channel::PipeWriter) => Self::EmptyPipe,
            (_, Channel::PipeReader) => Self::FullPipe,
            (_, Channel::Server) => Self::Reply,
            (Blocker::Room, Channel::Client | Channel::Peer) => Self::FullSocket,
            (_, Channel::Client) => Self::Request,
            (_, Channel::Peer) => Self::EmptySocket,
            _ if is_uninterruptible => Self::Storage,
            _ => Self::Other,
        }
    }
}

/// A time in which a thread slept in the kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sleep {
    /// When it began, in which system call, and on which path.
    pub origin: Origin,
    /// Why.
    pub kind: SleepKind,
    /// A file's path, or a lock's variable.
    pub object: NameId,
    /// The kernel's part of its path.
    pub kernel: StackId,
    /// When it ended, and which program's thread ended it, if any did.
    pub woken: Point,
    /// When it had a CPU again.
    pub resumed: Nanos,
    /// Its length. That is less than the time until it was woken if its timeouts woke it in between.
    pub ns: Nanos,
    /// The time that its CPU then took to wake up, if that was idle.
    pub wake_ns: Nanos,
    /// It lies in a traced library's call, whose waits are that API's.
    pub in_library: bool,
    /// `MPI_Pcontrol` had stopped the analysis.
    pub paused: bool,
}

impl Sleep {
    /// One that has only just begun.
    pub(crate) fn new(origin: Origin, kind: SleepKind) -> Self {
        let (woken, resumed) = (Point { time: origin.time, thread: ThreadId::NONE }, origin.time);
        let (object, kernel) = Default::default();
        Self {
            origin,
            kind,
            object,
            kernel,
            woken,
            resumed,
            ns: 0,
            wake_ns: 0,
            in_library: false,
            paused: false,
        }
    }

    /// Whether it is the program's own wait for another thread.
    pub fn is_for_thread(&self) -> bool {
        let has_waker = self.woken.thread.is_some() || self.kind == SleepKind::Gil;
        has_waker && !self.in_library && self.kind < SleepKind::Storage
    }
}

/// A system call's use of a file.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct FileAccess {
    /// The call's entry.
    pub origin: Origin,
    /// Its time. A copy's is all with the file that it writes.
    pub ns: Nanos,
    /// What it did.
    pub access: Access,
    /// The file's path, if that was read.
    pub file: NameId,
    /// The data that it moved.
    pub bytes: u64,
    /// The traced library's call that made it, such as one of MPI-IO, or none.
    pub library: FunctionId,
    /// `MPI_Pcontrol` had stopped the analysis.
    pub paused: bool,
}
