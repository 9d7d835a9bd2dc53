//! What a [`crate::Model`] tells its [`Observer`].

use serde::{Deserialize, Serialize};
use weft_proto::*;

use crate::system::{FileAccess, Sleep};

/// Takes a model's results. Each thread's come in that thread's order, and whatever a [`SyncInterval`] depends
/// on comes before it. They can trail the events by a second, while a peer's matching event is awaited.
#[allow(unused_variables)]
pub trait Observer {
    /// A library call or system call has ended. Its sync interval and waits came just before.
    fn call(&mut self, call: &Call, definitions: &Definitions) {}
    /// Failed polls have been made.
    fn polls(&mut self, polls: &Polls, definitions: &Definitions) {}
    /// Calls have been made that were counted and not logged.
    fn counted(&mut self, counted: &Counted, definitions: &Definitions) {}
    /// A message has been received, or one of its ends will never be known.
    fn message(&mut self, message: &Message, definitions: &Definitions) {}
    /// Every member of an MPI collective or an OpenMP barrier has arrived.
    fn collective(&mut self, collective: &Collective, definitions: &Definitions) {}
    /// A parallel region has ended.
    fn region(&mut self, region: &Region, definitions: &Definitions) {}
    /// A device command has run, or its times will never be known.
    fn command(&mut self, command: &Command, definitions: &Definitions) {}
    /// A thread has passed a point at which it depended on others, whether or not it had to wait.
    fn meeting(&mut self, meeting: &SyncInterval, definitions: &Definitions) {}
    /// A thread has waited, in the sync interval that came just before.
    fn wait(&mut self, wait: &Wait, definitions: &Definitions) {}
    /// A thread has slept, or has been created.
    fn sleep(&mut self, sleep: &Sleep, definitions: &Definitions) {}
    /// A system call has used a file.
    fn access(&mut self, access: &FileAccess, definitions: &Definitions) {}
    /// A thread has done one thing for a while. A thread's slices cover its life with no overlap.
    fn slice(&mut self, slice: &Slice, definitions: &Definitions) {}
    /// A thread's stack was sampled, in the slice that comes next.
    fn sample(&mut self, sample: &Sample, definitions: &Definitions) {}
    /// A counter has sampled a thread.
    fn counter(&mut self, counter: &CounterSample, definitions: &Definitions) {}
    /// The sync interval of this call goes out without some of its dependencies, which did not come in time.
    fn unexplained(&mut self, origin: &Origin, definitions: &Definitions) {}
}

macro_rules! forward {
    ($($method:ident: $type:ty),*) => {
        impl<A: Observer + ?Sized> Observer for &mut A {
            $(#[inline(always)]
            fn $method(&mut self, result: &$type, definitions: &Definitions) {
                (**self).$method(result, definitions);
            })*
        }

        impl<A: Observer, B: Observer> Observer for (A, B) {
            $(#[inline(always)]
            fn $method(&mut self, result: &$type, definitions: &Definitions) {
                self.0.$method(result, definitions);
                self.1.$method(result, definitions);
            })*
        }
    };
}

forward!(call: Call, polls: Polls, counted: Counted, message: Message, collective: Collective, region: Region,
    command: Command, meeting: SyncInterval, wait: Wait, slice: Slice, sample: Sample, counter: CounterSample,
    unexplained: Origin, sleep: Sleep, access: FileAccess);

// Their first names.
pub use self::{Dependency as Need, SyncInterval as Meeting};

/// A moment on a thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct Point {
    pub time: Nanos,
    pub thread: ThreadId,
}

/// A call's entry, which also identifies the call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Origin {
    pub thread: ThreadId,
    pub time: Nanos,
    pub function: FunctionId,
    pub site: FrameId,
    pub stack: StackId,
}

impl Origin {
    /// Where and when.
    pub fn point(&self) -> Point {
        Point { time: self.time, thread: self.thread }
    }
}

/// A call that has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Call {
    /// Its entry.
    pub origin: Origin,
    /// When it ended.
    pub exit: Nanos,
    /// The calls, regions and tasks around it.
    pub depth: u32,
    /// The data that it sent, received, moved or enqueued, as far as that is known.
    pub bytes: u64,
    /// The sum of its waits.
    pub wait_ns: Nanos,
    /// It returned an error.
    pub failed: bool,
    /// Its entry or its exit was not seen, so its times are only limits.
    pub partial: bool,
    /// `MPI_Pcontrol` had stopped the analysis.
    pub paused: bool,
}

/// A thread's calls of one function that were counted and not logged. Their time is in its [`Scope::Code`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Counted {
    /// The start of the span in which they were made. They have no site.
    pub origin: Origin,
    /// How many there were.
    pub count: u64,
    /// Their waits for locks, each of which was too brief to log.
    pub wait_ns: Nanos,
    /// `MPI_Pcontrol` had stopped the analysis.
    pub paused: bool,
}

/// A run of polls that found nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Polls {
    /// The first one's entry.
    pub origin: Origin,
    /// When the last one ended.
    pub end: Nanos,
    /// How many there were.
    pub count: u64,
    /// The time inside them.
    pub busy_ns: Nanos,
    /// Their time that earlier slices have already given as [`Scope::Code`].
    pub misplaced_ns: Nanos,
    /// `MPI_Pcontrol` had stopped the analysis.
    pub paused: bool,
}

/// A point-to-point message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Message {
    /// The sender.
    pub from: WorldRank,
    /// The receiver.
    pub to: WorldRank,
    /// Its communicator.
    pub comm: CommId,
    /// Its tag.
    pub tag: i32,
    /// The receive's size if that is known, or else the send's.
    pub bytes: Bytes,
    /// The call that started the send.
    pub send: Option<Origin>,
    /// The call that posted the receive.
    pub post: Option<Origin>,
    /// The call that completed the receive.
    pub receive: Option<Origin>,
    /// When that call ended, or 0.
    pub received: Nanos,
    /// `MPI_Pcontrol` had stopped the analysis.
    pub paused: bool,
}

impl Message {
    /// Whether both its ends are known. A receive whose request was freed has a `post` alone.
    pub fn is_matched(&self) -> bool {
        self.send.is_some() && (self.receive.is_some() || self.post.is_some())
    }
}

/// Threads that met: one MPI collective, `MPI_Finalize`, or one barrier of an OpenMP team.
#[derive(Clone, Debug, PartialEq)]
pub struct Collective {
    /// Counts a model's collectives from 0.
    pub id: u64,
    /// None for `MPI_Finalize` and OpenMP.
    pub comm: CommId,
    /// Who waits for whom.
    pub pattern: Pattern,
    /// Each member's arrival.
    pub members: Vec<Origin>,
}

/// One instance of a parallel region.
#[derive(Clone, Debug, PartialEq)]
pub struct Region {
    /// The call that ran it.
    pub origin: Origin,
    /// Its outlined function.
    pub body: FrameId,
    /// When it ended.
    pub end: Nanos,
    /// Its `num_threads` clause, or 0.
    pub requested: u32,
    /// Whether it ran inside another.
    pub nested: bool,
    /// The threads that were seen to work in it.
    pub members: Vec<Member>,
    /// `MPI_Pcontrol` had stopped the analysis.
    pub paused: bool,
}

impl Region {
    /// The thread that ran it, then its members.
    pub(crate) fn threads(&self) -> impl Iterator<Item = ThreadId> {
        std::iter::once(self.origin.thread).chain(self.members.iter().map(|member| member.thread))
    }
}

/// One thread's part in a [`Region`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Member {
    /// Which thread.
    pub thread: ThreadId,
    /// Its share and its tasks, less its time at barriers and locks.
    pub work_ns: Nanos,
    /// Its waits at barriers, the closing one included, and for tasks.
    pub barrier_ns: Nanos,
    /// Its waits for locks and critical sections.
    pub lock_ns: Nanos,
}

/// A device command.
#[derive(Clone, Debug, PartialEq)]
pub struct Command {
    /// Counts a model's commands from 1, in the order of their enqueues.
    pub serial: u64,
    /// Its id within its process.
    pub id: CommandId,
    /// The call that enqueued it.
    pub origin: Origin,
    /// Its queue.
    pub queue: QueueId,
    /// What it does.
    pub kind: CommandKind,
    /// A kernel's name.
    pub name: NameId,
    /// A transfer's size.
    pub bytes: Bytes,
    /// A transfer's host memory.
    pub memory: Memory,
    /// The call waited for it.
    pub blocking: bool,
    /// For a kernel that communicates, its group. That is none if it is not known.
    pub group: Option<CommId>,
    /// The serials of the commands that had to end first, by the queue's order or by its wait list.
    pub after: Vec<u64>,
    /// When it ran, if the trace says.
    pub run: Option<Run>,
    /// `MPI_Pcontrol` had stopped the analysis.
    pub paused: bool,
}

/// When a [`Command`] ran, on the trace's clock.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Run {
    pub timing: Timing,
    pub start: Nanos,
    pub end: Nanos,
}

/// A span in which a thread could not go on until its dependencies were met.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SyncInterval<'a> {
    /// Which thread.
    pub thread: ThreadId,
    /// When it became ready to go on.
    pub from: Nanos,
    /// When it went on.
    pub to: Nanos,
    /// What it needed.
    pub needs: &'a [Dependency],
    /// `MPI_Pcontrol` had stopped the analysis.
    pub paused: bool,
}

/// One thing that a [`SyncInterval`] needed before it could end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dependency {
    /// What waiting for it is called.
    pub kind: WaitKind,
    /// When it was met, and by which thread. The thread is none for a device command.
    pub met: Point,
    /// What else identifies it.
    pub source: Source,
    /// The data that had to move once it was met.
    pub bytes: u64,
}

impl Dependency {
    /// On a thread reaching `met`.
    pub(crate) fn on_thread(kind: WaitKind, met: Point, bytes: u64) -> Self {
        Self { kind, met, source: Source::Thread, bytes }
    }
}

/// What meets a [`Dependency`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// That thread reaching that point.
    Thread,
    /// The last member of the [`Collective`] with this id.
    Collective(u64),
    /// The end of the [`Command`] with this serial.
    Command(u64),
}

/// Time that a thread lost to another, or to a device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wait {
    /// Its wait state.
    pub kind: WaitKind,
    /// The call that waited. For an idle worker or a closing barrier, the call that ran the region, but
    /// with the waiting thread.
    pub origin: Origin,
    /// When its last unbroken stretch began.
    pub from: Nanos,
    /// When it ended.
    pub to: Nanos,
    /// Its length. More than `to - from` if the thread ran tasks in between.
    pub ns: Nanos,
    /// The thread that it waited for. None for a device, or if that is not known.
    pub cause: ThreadId,
    /// What ended it.
    pub source: Source,
}

macro_rules! wait_kinds {
    ($($(#[$doc:meta])* $name:ident = $text:literal in $api:ident,)*) => {
        /// A wait state. docs/analysis.md defines each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum WaitKind {
            $($(#[$doc])* #[serde(rename = $text)] $name,)*
        }

        impl WaitKind {
            /// Every kind.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// Its spelling in reports.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$name => $text,)*
                }
            }

            /// The API whose calls wait in this way.
            pub fn api(self) -> Api {
                match self {
                    $(Self::$name => Api::$api,)*
                }
            }
        }
    };
}

wait_kinds! {
    /// A receive waits for its send.
    LateSender = "late_sender" in Mpi,
    /// The same, while an older message lies unreceived.
    WrongOrder = "wrong_order" in Mpi,
    /// A send waits for its receive to be posted.
    LateReceiver = "late_receiver" in Mpi,
    /// A root waits for the last sender.
    EarlyReduce = "early_reduce" in Mpi,
    /// The others wait for the root.
    LateBroadcast = "late_broadcast" in Mpi,
    /// All wait for the last, to exchange data.
    WaitAtNxn = "wait_at_nxn" in Mpi,
    /// All wait for the last.
    WaitAtBarrier = "wait_at_barrier" in Mpi,
    /// A rank waits for a lower one.
    EarlyScan = "early_scan" in Mpi,
    /// A rank has finished, and waits for the last.
    WaitAtFinalize = "wait_at_finalize" in Mpi,
    /// A thread waits for the last of its team.
    OmpBarrier = "omp_barrier" in Openmp,
    /// A worker has no region to work in.
    OmpIdle = "omp_idle" in Openmp,
    /// A thread waits for a lock or critical section.
    OmpContention = "omp_contention" in Openmp,
    /// A thread waits for tasks that others run.
    OmpTaskWait = "omp_task_wait" in Openmp,
    /// The host waits for a device command.
    DeviceWait = "device_wait" in Opencl,
}

/// A span in which a thread did one thing, in one scheduler state.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Slice {
    pub thread: ThreadId,
    pub from: Nanos,
    pub to: Nanos,
    pub scope: Scope,
    /// The system call that it was in, or none.
    pub syscall: FunctionId,
    pub sched: Sched,
    /// `MPI_Pcontrol` had stopped the analysis.
    pub paused: bool,
}

/// Whose code a thread is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Scope {
    /// The program's own.
    Code {
        /// The site of the last call that could wait, or the body of the region or task just begun.
        after: FrameId,
        /// The innermost [phase](Api::is_phase), or none.
        within: FunctionId,
    },
    /// A library's, in this call.
    Call(FunctionId),
    /// The OpenMP runtime's, between a worker's shares.
    Pool,
    /// Its calls were lost or thinned.
    Unknown,
}

impl Translate for Scope {
    fn translate(self, ids: &Translation) -> Self {
        match self {
            Self::Code { after, within } => Self::Code { after: ids.id(after), within: ids.id(within) },
            Self::Call(function) => Self::Call(ids.id(function)),
            Self::Pool | Self::Unknown => self,
        }
    }
}

/// What the scheduler has done with a thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Sched {
    /// The trace does not say.
    #[default]
    Unknown,
    /// It is on a CPU.
    Running,
    /// It is on a CPU, which serves this interrupt.
    Interrupted(NameId),
    /// It waits for a CPU that this thread holds. None if the CPU is idle, or its holder is not known.
    Runnable(ThreadId),
    /// It sleeps.
    Asleep,
    /// It sleeps uninterruptibly, usually for I/O.
    Stalled,
}

/// A stack sample.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Sample {
    pub thread: ThreadId,
    pub time: Nanos,
    pub stack: StackId,
    /// A system call that the program's own code makes counts as a call.
    pub scope: Scope,
    /// It was in the kernel but in no system call, which mostly means a page fault.
    pub faulting: bool,
    /// `MPI_Pcontrol` had stopped the analysis.
    pub paused: bool,
    /// The body of the innermost parallel region that it was in, or none.
    pub region: FrameId,
    /// The path of the call that started the outermost one, or none.
    pub fork: StackId,
}

/// A sample that stands for `count` events of a counter.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct CounterSample {
    pub sample: Sample,
    pub counter: NameId,
    pub count: u64,
}

/// What could not be matched by the end of a trace.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Unmatched {
    /// Collective calls whose other members could not be identified.
    pub collectives: u64,
    /// Sorted, with a thread's last for each peer.
    pub open: Vec<OpenOperation>,
}

/// A send, receive or collective that `peer` never answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct OpenOperation {
    pub thread: ThreadId,
    pub peer: WorldRank,
    pub is_receive: bool,
    /// The entry of the call that started it.
    pub time: Nanos,
}

/// What a thread is doing now.
#[derive(Clone, Debug, PartialEq)]
pub struct Status {
    /// Which thread.
    pub thread: ThreadId,
    /// Its innermost library call, or the run of failed polls that it is in.
    pub call: Option<Origin>,
    /// The system call that it is in, or none.
    pub syscall: FunctionId,
    /// Its scheduler state.
    pub sched: Sched,
    /// Whom that call may be waiting for. A call that waits for requests lists all of its process's.
    pub waits_for: Vec<Peer>,
}

/// Someone that a thread waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    /// A world rank, or [`WorldRank::ANY`].
    Rank(WorldRank),
    /// A thread of its own process.
    Thread(ThreadId),
    /// A device queue.
    Queue(QueueId),
}
