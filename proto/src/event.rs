//! The events of a trace. Kind numbers, field order and enum values are part of the format:
//! append, and never reorder. Kinds are numbered from 1 to 63: the others stand for phrases.

use crate::ids::*;
use crate::remap::Remap;

/// Something that happened.
///
/// Readers give events in time order, and a stream's events always in their own order. An event that
/// reached the recorder very late can follow later ones of other streams.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Event {
    /// When.
    pub time: Nanos,
    /// Where.
    pub host: HostId,
    /// Who. None for the events of a CPU, a queue or the host.
    pub thread: ThreadId,
    /// What.
    pub kind: Kind,
}

pub(crate) const MAX_FIELDS: usize = 8;

macro_rules! kinds {
    ($($(#[$doc:meta])* $code:literal $name:ident { $($field:ident: $type:ty),* })*) => {
        /// What an event says.
        ///
        /// A thread's `Enter`/`Exit`, `WorkBegin`/`WorkEnd` and `TaskBegin`/`TaskEnd` pairs nest in one
        /// stack, except where a `Lost` event, a damaged file or a selection cuts them. Events that
        /// describe a call lie between its `Enter` and `Exit`.
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[allow(missing_docs)]
        pub enum Kind {
            $($(#[$doc])* $name { $($field: $type),* },)*
        }

        impl Kind {
            /// Passes the kind's number and fields to `store`.
            #[inline(always)]
            pub(crate) fn store(self, store: &mut impl Store) {
                match self {
                    $(Self::$name { $($field),* } => store.store($code, [$($field.store()),*]),)*
                }
            }

            /// `None` for a kind from a later release.
            pub(crate) fn load(code: u8, fields: &[u64; MAX_FIELDS], remap: &Remap) -> Option<Self> {
                let mut kind = Self::ThreadEnd {};
                kind.load_from(code, fields, remap).then_some(kind)
            }

            /// The same in place, which spares a copy. Returns whether it knows the kind.
            #[inline(always)]
            pub(crate) fn load_from(&mut self, code: u8, fields: &[u64; MAX_FIELDS], remap: &Remap) -> bool {
                let mut fields = fields.iter().copied();
                let mut next = || fields.next().unwrap_or(0);
                match code {
                    $($code => *self = Self::$name { $($field: Field::load(next(), remap)),* },)*
                    _ => return false,
                }
                true
            }
        }
    };
}

/// Takes an event's fields, with their number known at compile time.
pub(crate) trait Store {
    fn store<const N: usize>(&mut self, code: u8, fields: [u64; N]);
}

kinds! {
    /// A call begins. `site` is the user's call instruction and `stack` the path to it, `site` included.
    1 Enter { function: FunctionId, site: FrameId, stack: StackId, entry: Entry }
    /// The innermost open call ends. `result` is an MPI or OpenCL error code, else 0.
    2 Exit { function: FunctionId, result: i32, outcome: Outcome }
    /// `count` polls that found nothing. They took `busy_ns` in all, spread over the `span_ns` before this
    /// event, in which the thread made no other traced call than failed polls.
    ///
    /// If the function is no poll, or `busy_ns` is 0, these are calls that were counted and not logged, among the
    /// thread's other calls. `busy_ns` is then only the time that they were seen to wait.
    3 Polls { function: FunctionId, site: FrameId, count: u64, busy_ns: u64, span_ns: u64 }
    /// `count` records were dropped in the `span_ns` before this event: this thread's, or with no thread,
    /// any of the host's kernel-side records, uprobe calls included.
    4 Lost { count: u64, span_ns: u64 }
    /// `MPI_Pcontrol`: level 0 stops what is to be analysed, and any other resumes it.
    5 Control { level: i32 }

    /// A send starts. With no `request` it completes when its call exits. A call that exits with an error
    /// started nothing. `MPI_PROC_NULL` gives no event.
    10 Send { comm: CommId, peer: WorldRank, tag: i32, bytes: Bytes, request: RequestId }
    /// A receive is posted, perhaps with wildcards. A matching probe posts the receive that later takes its message.
    11 Post { comm: CommId, peer: WorldRank, tag: i32, request: RequestId }
    /// A receive completes: `request`, or this call's own. Where the status was not seen, `peer` and `tag`
    /// are as posted and `bytes` is unknown.
    12 Received { request: RequestId, peer: WorldRank, tag: i32, bytes: Bytes }
    /// A send or collective request completes.
    13 Completed { request: RequestId }
    /// A request ends unobserved: it was `cancelled`, so it moved no message, or else freed while active.
    14 Dropped { request: RequestId, cancelled: bool }
    /// A probe found a message. With a tag below -1, it is one of the [steps](crate::step) of another call.
    15 Probed { comm: CommId, peer: WorldRank, tag: i32 }
    /// A collective starts. The n-th on a communicator is the same operation on all its members.
    16 Collective { comm: CommId, pattern: Pattern, root: WorldRank, sent: Bytes, received: Bytes, request: RequestId }
    /// The data that a one-sided or MPI-IO call moves.
    17 Moved { bytes: Bytes }

    /// A parallel region starts, whose outlined function is `body`. It ends when its call exits.
    /// `requested` is the `num_threads` clause, or 0.
    20 Fork { team: TeamId, body: FrameId, requested: u32 }
    /// A thread starts its share of a region. `team` is none if the fork was not seen.
    21 WorkBegin { team: TeamId, body: FrameId }
    /// The thread reaches the region's closing barrier.
    22 WorkEnd { team: TeamId }
    /// A thread starts to run a task.
    23 TaskBegin { body: FrameId }
    /// It has run the task.
    24 TaskEnd { body: FrameId }
    /// The lock or critical section that this call acquires or releases, unique within the process.
    25 Lock { lock: u64 }

    /// A command is put on a queue. `name` is a kernel's. The call waits for it if `blocking`.
    30 Enqueue { queue: QueueId, command: CommandId, kind: CommandKind, name: NameId, bytes: Bytes, memory: Memory, blocking: bool }
    /// The sizes of the kernel just enqueued. Unused dimensions, and a local size left to the driver, are 0.
    31 WorkSize { global_x: u64, global_y: u64, global_z: u64, local_x: u32, local_y: u32, local_z: u32 }
    /// The command just enqueued waits for this one. With no `Enqueue` in the call, the call itself waits.
    32 Depends { command: CommandId }
    /// The call waits for everything on the queue.
    33 AwaitQueue { queue: QueueId }
    /// The host has learned that a command ran. With no `fit`, its times are the host's own. Where the
    /// recorder can, it puts this before the exit of the call that waited for the command.
    34 Executed { queue: QueueId, command: CommandId, timing: Timing, fit: FitId, queued: DeviceTime, submit: DeviceTime, start: DeviceTime, end: DeviceTime }

    /// A CPU changes hands. None is the idle task, or any thread where the host has no `wakes`. Switches
    /// between untraced threads are kept only while a traced thread may be waiting for this CPU.
    40 Switch { cpu: u32, prev: ThreadId, state: State, next: ThreadId }
    /// `waker`, running on `cpu`, makes `thread` runnable on `target_cpu`.
    41 Wake { cpu: u32, waker: ThreadId, thread: ThreadId, target_cpu: u32 }
    /// An interrupt handler or softirq took the `span_ns` before this event, less any nested in it.
    42 Interrupt { cpu: u32, name: NameId, soft: bool, span_ns: u64 }
    /// A traced thread is first seen, in this state. `cpu` counts only if it is running.
    43 ThreadBegin { state: State, cpu: u32 }
    /// A traced thread exits, or its process runs another program.
    44 ThreadEnd {}
    /// A system call begins.
    45 SyscallEnter { function: FunctionId }
    /// It returns.
    46 SyscallExit { function: FunctionId, result: i64 }
    /// Page faults since the thread's last such event.
    47 Faults { minor: u64, major: u64 }
    /// The thread was on a CPU, here. `in_kernel` outside a system call means a page fault or an interrupt.
    48 Sample { stack: StackId, cpu: u32, in_kernel: bool }
    /// The thread has just slept for `span_ns`, here.
    49 Slept { stack: StackId, span_ns: u64 }
    /// A counter has advanced by `count` since its last sample, which was scaled if it shares the hardware. Only the
    /// [`PAGE_FAULTS`] counter's stack goes past its innermost frame.
    50 Counter { counter: NameId, stack: StackId, count: u64 }
    /// The thread's process has `bytes` in memory, and has had at most `peak`.
    51 Resident { bytes: u64, peak: u64 }
    /// The thread has got `bytes` of new memory from the kernel, here. Only some such calls have an event.
    52 Allocated { stack: StackId, bytes: u64 }
    /// The thread has just gone to sleep. `object` is a file's path or a lock's variable. `stack` and the `kernel`'s part of
    /// it may be those of an earlier sleep that looked the same.
    53 Blocked { on: Blocker, object: NameId, stack: StackId, kernel: StackId }
    /// What the waker of the thread's last `Wake` was doing, unless that was nothing that has a name.
    54 Woken { by: Channel }
    /// The system call that is about to return has used a file. `file` is none if its path may not be read.
    55 Accessed { access: Access, file: NameId, stack: StackId, bytes: u64 }
    /// The kernel's part of the `Sample` that follows.
    56 KernelStack { stack: StackId }

    /// A range that need not nest has ended, after `span_ns`. A mark has none. It may have begun on another thread.
    57 Range { function: FunctionId, span_ns: u64 }
    /// The kernel just enqueued communicates with other ranks. `comm` is none if its group is not known.
    58 DeviceCollective { comm: CommId }
}

/// The name of the counter that every sampled recording has.
pub const PAGE_FAULTS: &str = "page-faults";

macro_rules! choices {
    ($($(#[$doc:meta])* $name:ident { $($(#[$item_doc:meta])* $item:ident = $text:literal,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$item_doc])* $item,)*
        }

        impl $name {
            /// Every value, in stored order. One from a later release reads as the first.
            pub const ALL: &[Self] = &[$(Self::$item),*];

            /// Its spelling in reports.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$item => $text,)*
                }
            }
        }

        impl Field for $name {
            #[inline]
            fn store(self) -> u64 {
                self as u64
            }
            #[inline]
            fn load(raw: u64, _: &Remap) -> Self {
                *Self::ALL.get(raw as usize).unwrap_or(&Self::ALL[0])
            }
        }
    )*};
}

choices! {
    /// How much of a call's entry was observed.
    Entry {
        /// Its path is that of an earlier call with the same site and stack depth.
        PathInferred = "path inferred",
        /// Its path was unwound, or checked against the stack, for this very call.
        PathUnwound = "path unwound",
        /// It was already running: the time is when it was first seen.
        AlreadyOpen = "already open",
    }

    /// How a call ended.
    Outcome {
        /// It returned, at this time.
        Returned = "returned",
        /// An exception passed through it, at this time.
        Unwound = "unwound",
        /// Its return was not seen, so the time is only a limit.
        Unseen = "end not seen",
        /// It was still running when the recording or the thread ended.
        StillOpen = "still open",
    }

    /// Who waits for whom in a collective.
    Pattern {
        /// The call decides, as in neighbourhood collectives, fences and MPI-IO.
        Other = "other",
        /// All wait for all, with no data.
        Barrier = "barrier",
        /// The others wait for the root.
        OneToAll = "one_to_all",
        /// The root waits for the others.
        AllToOne = "all_to_one",
        /// All wait for all.
        AllToAll = "all_to_all",
        /// Each waits for the lower ranks.
        Scan = "scan",
    }

    /// What a device command does.
    CommandKind {
        /// None of the others.
        Other = "other",
        /// Runs a kernel.
        Kernel = "kernel",
        /// Copies from the host to the device.
        Write = "write",
        /// Copies from the device to the host.
        Read = "read",
        /// Copies within the device.
        Copy = "copy",
        /// Fills device memory.
        Fill = "fill",
        /// Maps device memory into the host.
        Map = "map",
        /// Unmaps it.
        Unmap = "unmap",
        /// Moves memory objects to a device.
        Migrate = "migrate",
        /// Completes when earlier commands have.
        Marker = "marker",
        /// A marker that also holds back later commands.
        Barrier = "barrier",
    }

    /// The host memory of a transfer.
    Memory {
        /// Not known, or not a transfer.
        Unknown = "unknown",
        /// Ordinary memory, which the driver stages.
        Pageable = "pageable",
        /// Memory that the driver allocated for transfers.
        Pinned = "pinned",
    }

    /// Where a command's times come from.
    Timing {
        /// Only limits: the enqueue, and the return of the call that waited.
        Bound = "bound",
        /// The host's clock, read in the driver's callbacks.
        Callback = "callback",
        /// The device's own clock.
        Device = "device",
    }

    /// What a thread sleeps on.
    Blocker {
        /// None of the others.
        Other = "other",
        /// A futex whose value is that of a contended mutex or read-write lock.
        Lock = "lock",
        /// Any other futex, as of a condition variable, a semaphore or a join.
        Condition = "condition",
        /// Python's global interpreter lock.
        Gil = "gil",
        /// A file or a folder.
        File = "file",
        /// A page fault.
        Fault = "page_fault",
        /// The clock.
        Timer = "timer",
        /// Room to write, in anything but a file.
        Room = "room",
        /// A new child, until it runs its program.
        Child = "child",
    }

    /// What a thread does as it wakes another.
    Channel {
        /// None of the others.
        Other = "other",
        /// It writes to a pipe.
        PipeWriter = "pipe_writer",
        /// It reads from one.
        PipeReader = "pipe_reader",
        /// It uses a socket that was accepted.
        Server = "server",
        /// It uses one that has connected.
        Client = "client",
        /// It uses one of a pair.
        Peer = "peer",
        /// It exits.
        Exit = "exit",
    }

    /// What a system call does with a file.
    Access {
        /// It reads or changes the file's metadata, or lists a folder.
        Metadata = "metadata",
        /// It opens the file, or fails to.
        Open = "open",
        /// It reads data.
        Read = "read",
        /// It writes data.
        Write = "write",
        /// It writes to a file that is open with `O_SYNC` or `O_DSYNC`.
        SynchronousWrite = "synchronous_write",
        /// It waits until the file is stored.
        Sync = "sync",
    }

    /// A thread's scheduler state.
    State {
        /// Not known.
        Unknown = "unknown",
        /// On a CPU.
        Running = "running",
        /// Waiting for a CPU.
        Runnable = "runnable",
        /// Asleep or stopped.
        Sleeping = "sleeping",
        /// In an uninterruptible sleep, usually for I/O.
        Uninterruptible = "uninterruptible",
        /// Gone.
        Dead = "dead",
    }
}
