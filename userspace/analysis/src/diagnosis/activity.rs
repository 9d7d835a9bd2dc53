//! What a thread's time is blamed on.

use serde::{Deserialize, Serialize};
use weft_model::{Sched, Scope, Slice};
use weft_proto::{
    CommandKind, Definitions, Folding, FrameId, FunctionId, NameId, ProcessId, Translate, Translation,
};

/// One kind of thing that a thread spends time on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Activity {
    /// The fields of [`Scope::Code`].
    Compute {
        after: FrameId,
        within: FunctionId,
    },
    /// Inside a library call. None for an OpenMP pool's own code.
    Library(FunctionId),
    /// On a CPU, in a system call.
    Kernel(FunctionId),
    /// Asleep in this system call, or in none that is known.
    Blocked(FunctionId),
    /// Waiting for a CPU that this process holds.
    Preempted(ProcessId),
    Interrupt(NameId),
    Device(CommandKind, NameId),
    /// Waiting for one of several device commands, of which only the limits are known.
    AnyCommand,
    Unknown,
}

impl Activity {
    #[inline]
    pub fn of(slice: &Slice, definitions: &Definitions) -> Self {
        match (slice.scope, slice.sched) {
            (Scope::Unknown, _) => Self::Unknown,
            (_, Sched::Runnable(holder)) => Self::Preempted(definitions.process_of(holder)),
            (_, Sched::Interrupted(name)) => Self::Interrupt(name),
            (Scope::Pool, _) => Self::Library(FunctionId::NONE),
            (Scope::Call(function), _) => Self::Library(function),
            (_, Sched::Asleep | Sched::Stalled) => Self::Blocked(slice.syscall),
            _ if slice.syscall.is_some() => Self::Kernel(slice.syscall),
            (Scope::Code { after, within }, _) => Self::Compute { after, within },
        }
    }

    /// The same, with a folded process replaced by its aggregate.
    pub fn folded(self, folding: &Folding) -> Self {
        match self {
            Self::Preempted(process) => Self::Preempted(folding.process(process)),
            other => other,
        }
    }

    /// The activity packed into one integer, for use as a map key.
    #[inline]
    pub fn key(self) -> ActivityKey {
        let (class, first, second) = match self {
            Self::Compute { after, within } => (0, after.0, within.0),
            Self::Library(function) => (1, function.0, 0),
            Self::Kernel(function) => (2, function.0, 0),
            Self::Blocked(function) => (3, function.0, 0),
            Self::Preempted(process) => (4, process.0, 0),
            Self::Interrupt(name) => (5, name.0, 0),
            Self::Device(kind, name) => (6, name.0, kind as u32),
            Self::AnyCommand => (6, 0, CommandKind::ALL.len() as u32),
            Self::Unknown => (7, 0, 0),
        };
        ActivityKey(u64::from(first) << 32 | u64::from(second) << 3 | class)
    }
}

/// An [`Activity`] as one number, which is quick to compare. No trace has 2^29 functions.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ActivityKey(u64);

impl ActivityKey {
    pub const CLASSES: usize = 8;

    /// Two threads are compared class by class, since they can do like work at unlike places.
    #[inline]
    pub fn class(self) -> usize {
        self.0 as usize % Self::CLASSES
    }

    pub fn activity(self) -> Activity {
        let (first, second) = ((self.0 >> 32) as u32, self.0 as u32 >> 3);
        match self.class() {
            0 => Activity::Compute { after: FrameId(first), within: FunctionId(second) },
            1 => Activity::Library(FunctionId(first)),
            2 => Activity::Kernel(FunctionId(first)),
            3 => Activity::Blocked(FunctionId(first)),
            4 => Activity::Preempted(ProcessId(first)),
            5 => Activity::Interrupt(NameId(first)),
            6 => (CommandKind::ALL.get(second as usize))
                .map_or(Activity::AnyCommand, |&kind| Activity::Device(kind, NameId(first))),
            _ => Activity::Unknown,
        }
    }
}

impl Translate for Activity {
    fn translate(self, ids: &Translation) -> Self {
        match self {
            Self::Compute { after, within } => Self::Compute { after: ids.id(after), within: ids.id(within) },
            Self::Library(function) => Self::Library(ids.id(function)),
            Self::Kernel(function) => Self::Kernel(ids.id(function)),
            Self::Blocked(function) => Self::Blocked(ids.id(function)),
            Self::Preempted(process) => Self::Preempted(ids.id(process)),
            Self::Interrupt(name) => Self::Interrupt(ids.id(name)),
            Self::Device(kind, name) => Self::Device(kind, ids.id(name)),
            Self::AnyCommand | Self::Unknown => self,
        }
    }
}

/// Adds `amount` to the entry for `key` in a short list.
#[inline(always)]
pub(crate) fn add_to<K: PartialEq, V: std::ops::AddAssign>(list: &mut Vec<(K, V)>, key: K, amount: V) {
    match list.iter_mut().find(|(other, _)| *other == key) {
        Some((_, sum)) => *sum += amount,
        None => list.push((key, amount)),
    }
}

/// `part / whole`, or 0 if there is no whole.
pub(crate) fn ratio(part: u64, whole: u64) -> f64 {
    if whole == 0 { 0.0 } else { part as f64 / whole as f64 }
}
