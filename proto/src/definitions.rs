//! What a trace's ids stand for.

use std::marker::PhantomData;
use std::ops::Index;

use rustc_hash::FxHashMap;

use crate::columns::MAX_TIME;
use crate::event::Kind;
use crate::ids::*;
use crate::schema::*;

/// The most frames that a stack is followed for.
pub const MAX_STACK_DEPTH: usize = 1024;

/// The definitions of one kind. Indexing never fails: none, or an unknown id, gives an empty definition.
#[derive(Clone, Debug)]
pub struct Table<I, T> {
    pub(crate) rows: Vec<T>,
    /// The ids of removed rows, which new ones reuse.
    free: Vec<u32>,
    id: PhantomData<I>,
}

impl<I, T: Default> Default for Table<I, T> {
    fn default() -> Self {
        Self { rows: vec![T::default()], free: Vec::new(), id: PhantomData }
    }
}

impl<I: Id, T> Table<I, T> {
    /// One more than the highest id: the length of a vector that ids can index.
    pub fn bound(&self) -> usize {
        self.rows.len()
    }

    /// Every definition, with its id.
    pub fn iter(&self) -> impl Iterator<Item = (I, &T)> {
        self.rows.iter().enumerate().skip(1).map(|(id, row)| (I::from(id as u32), row))
    }
}

impl<I, T: Default> Table<I, T> {
    /// Adds an empty row, and returns its id.
    pub(crate) fn add(&mut self) -> u32 {
        self.free.pop().unwrap_or_else(|| {
            self.rows.push(T::default());
            self.rows.len() as u32 - 1
        })
    }

    /// Empties a row, and frees its id.
    pub(crate) fn remove(&mut self, id: u32) -> T {
        self.free.push(id);
        std::mem::take(&mut self.rows[id as usize])
    }
}

impl<I: Id, T> Index<I> for Table<I, T> {
    type Output = T;

    #[inline]
    fn index(&self, id: I) -> &T {
        self.rows.get(id.into() as usize).unwrap_or_else(|| &self.rows[0])
    }
}

/// Maps one host's clock onto the trace's: t + offset + (t - origin) * drift.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ClockShift {
    /// The host time at which `offset` alone applies.
    pub origin: Nanos,
    /// Nanoseconds to add.
    pub offset: i64,
    /// Further nanoseconds to add for each one since `origin`.
    pub drift: f64,
    /// How far off the result may be, if that is known.
    pub error_ns: Option<Nanos>,
}

impl ClockShift {
    /// Whether the host's clock is the trace's.
    #[inline]
    pub fn is_none(&self) -> bool {
        self.offset as u64 | self.drift.to_bits() == 0
    }

    /// The trace time of the host time `time`.
    #[inline]
    pub fn apply(&self, time: Nanos) -> Nanos {
        if self.is_none() {
            return time.min(MAX_TIME);
        }
        let drifted = (time.wrapping_sub(self.origin) as i64 as f64 * self.drift) as i64;
        time.saturating_add_signed(self.offset.saturating_add(drifted)).min(MAX_TIME)
    }
}

/// Every definition of a trace, with ids that hold across its files.
///
/// Times inside definitions are on their host's clock: see [`Self::shift`].
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Definitions {
    pub hosts: Table<HostId, Host>,
    pub processes: Table<ProcessId, Process>,
    pub threads: Table<ThreadId, Thread>,
    pub functions: Table<FunctionId, Function>,
    pub modules: Table<ModuleId, Module>,
    pub frames: Table<FrameId, Frame>,
    pub stacks: Table<StackId, Stack>,
    pub names: Table<NameId, Name>,
    pub communicators: Table<CommId, Communicator>,
    pub queues: Table<QueueId, Queue>,
    pub fits: Table<FitId, ClockFit>,
    pub wall_clocks: Vec<WallClock>,
    pub thinnings: Vec<Thinning>,
    pub notices: Vec<Notice>,
    pub unrecorded: Vec<Unrecorded>,
    pub omissions: Vec<Omission>,
    pub instructions: FxHashMap<FrameId, Instruction>,
    /// By path.
    pub sources: FxHashMap<String, Source>,
    pub(crate) shifts: Table<HostId, ClockShift>,
}

impl Definitions {
    /// How `host`'s clock maps onto the trace's.
    pub fn shift(&self, host: HostId) -> &ClockShift {
        &self.shifts[host]
    }

    /// The process that `thread` belongs to.
    #[inline]
    pub fn process_of(&self, thread: ThreadId) -> ProcessId {
        self.threads[thread].process_id()
    }

    /// A time of an `Executed` event from `host`, on the trace's clock.
    pub fn device_to_trace(&self, host: HostId, fit: FitId, time: DeviceTime) -> Nanos {
        let fit = &self.fits[fit];
        let elapsed = time.0.wrapping_sub(fit.device_ns) as i64;
        let drifted = (elapsed as f64 * fit.drift).round() as i64;
        self.shift(host).apply(fit.host_ns.saturating_add_signed(elapsed.saturating_add(drifted)))
    }

    /// A stack's frames, innermost first. The last is none if the stack was not unwound to its start.
    pub fn frames_of(&self, stack: StackId) -> impl Iterator<Item = FrameId> {
        std::iter::successors(Some(stack), |stack| Some(self.stacks[*stack].parent_id()))
            .take_while(|stack| stack.is_some())
            .take(MAX_STACK_DEPTH)
            .map(|stack| self.stacks[stack].frame_id())
    }

    /// The places that a sample at `frame` stands for, innermost first. For any other frame, those are its own.
    pub fn sampled_locations(&self, frame: FrameId) -> &[Location] {
        let stalled = self.instructions.get(&frame).map(|it| &it.locations).filter(|it| !it.is_empty());
        stalled.unwrap_or(&self.frames[frame].locations)
    }

    /// The innermost function at `frame`, or its module and address where it has no symbol.
    pub fn frame_name(&self, frame: FrameId) -> String {
        let frame = &self.frames[frame];
        match frame.locations.first() {
            Some(location) if !location.function.is_empty() => location.function.clone(),
            _ if frame.module == 0 => "[unknown]".into(),
            _ => format!("{}+{:#x}", self.modules[frame.module_id()].file_name(), frame.address),
        }
    }
}

macro_rules! references {
    ($($type:ident.$field:ident: $method:ident -> $id:ident;)*) => {$(
        impl $type {
            #[doc = concat!("`", stringify!($field), "`, typed.")]
            pub fn $method(&self) -> $id {
                $id(self.$field)
            }
        }
    )*};
}

references! {
    Process.host: host_id -> HostId;
    Process.parent: parent_id -> ProcessId;
    Thread.process: process_id -> ProcessId;
    Frame.module: module_id -> ModuleId;
    Stack.parent: parent_id -> StackId;
    Stack.frame: frame_id -> FrameId;
    Queue.process: process_id -> ProcessId;
    Thinning.process: process_id -> ProcessId;
    Thinning.host: host_id -> HostId;
    WallClock.host: host_id -> HostId;
    Notice.process: process_id -> ProcessId;
    Unrecorded.process: process_id -> ProcessId;
    Omission.host: host_id -> HostId;
}

impl Frame {
    /// The bit of `address` that marks a Python frame.
    pub const PYTHON: u64 = 1 << 63;

    /// Whether it is a line of Python. Its module is then its source file.
    pub fn is_python(&self) -> bool {
        self.address & Self::PYTHON != 0
    }
}

impl Module {
    /// The path of a process's generated code.
    pub const GENERATED: &str = "[generated code]";
    /// That of the kernel.
    pub const KERNEL: &str = "[kernel]";

    /// The last part of its path.
    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

impl Api {
    /// Its spelling in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::Mpi => "mpi",
            Self::Openmp => "openmp",
            Self::Opencl => "opencl",
            Self::Syscall => "syscall",
            Self::User => "user",
            Self::Cuda => "cuda",
            Self::Hip => "hip",
            Self::Nccl => "nccl",
            Self::Gloo => "gloo",
            Self::Range => "range",
            Self::Operator => "operator",
        }
    }
}

impl Lane {
    /// Its spelling in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Uprobe => "uprobe",
            Self::Inline => "inline",
        }
    }
}

impl RankRun {
    /// The most ranks that a group may have.
    pub const MAX_RANKS: usize = 1 << 24;

    /// The runs that spell `ranks`.
    pub fn pack(ranks: &[u32]) -> Vec<Self> {
        let mut runs: Vec<Self> = Vec::new();
        for &rank in ranks {
            match runs.last_mut() {
                Some(run) if run.count == 1 => {
                    (run.stride, run.count) = (rank.wrapping_sub(run.first) as i32, 2)
                }
                Some(run) if run.at(run.count) == rank => run.count += 1,
                _ => runs.push(Self { first: rank, count: 1, stride: 0 }),
            }
        }
        runs
    }

    /// The ranks that `runs` spell.
    pub fn unpack(runs: &[Self]) -> impl Iterator<Item = u32> {
        runs.iter().flat_map(|run| (0..run.count).map(|i| run.at(i))).take(Self::MAX_RANKS)
    }

    fn at(&self, i: u32) -> u32 {
        self.first.wrapping_add(i.wrapping_mul(self.stride as u32))
    }
}

impl Definitions {
    /// Whether `process` is the recorder of its host.
    pub fn is_recorder(&self, process: ProcessId) -> bool {
        let process = &self.processes[process];
        process.pid != 0 && process.pid == self.hosts[process.host_id()].recorder_pid
    }

    /// Whether it is a recording of all processes.
    pub fn is_whole_system(&self) -> bool {
        self.hosts.iter().any(|(_, host)| host.mode() == crate::Mode::All)
    }

    /// Whether it was converted from another profiler's files.
    pub fn is_imported(&self) -> bool {
        self.hosts.iter().any(|(_, host)| host.mode() == crate::Mode::Import)
    }

    /// Whether `kind` stands for calls that were counted and not logged, and not for a run of failed polls.
    pub fn is_counted(&self, kind: &Kind) -> bool {
        matches!(*kind, Kind::Polls { function, site: FrameId::NONE, busy_ns, .. }
            if busy_ns == 0 || self.functions[function].role() != Role::Poll)
    }

    /// Whether `kind` stands for system calls that were counted, which say nothing of a thread's library calls.
    pub fn is_counted_syscall(&self, kind: &Kind) -> bool {
        matches!(*kind, Kind::Polls { function, .. } if self.functions[function].api() == Api::Syscall)
    }
}
