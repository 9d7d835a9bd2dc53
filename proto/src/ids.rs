//! Typed ids and values, and how each is stored in an event's field.

use serde::{Deserialize, Serialize};

use crate::remap::Remap;

/// Nanoseconds: a time on the trace's clock, or a duration.
pub type Nanos = u64;

/// `duration` in nanoseconds, or the most that there can be.
pub fn nanos(duration: std::time::Duration) -> Nanos {
    duration.as_nanos().try_into().unwrap_or(Nanos::MAX)
}

/// A value that an event stores as one integer.
pub(crate) trait Field: Copy {
    fn store(self) -> u64;
    fn load(raw: u64, remap: &Remap) -> Self;
}

/// An index into one table of [`crate::Definitions`].
pub trait Id: Copy + From<u32> + Into<u32> {}

macro_rules! number {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u32);

        impl $name {
            /// None, or not known.
            pub const NONE: Self = Self(0);

            /// Whether this is not [`Self::NONE`].
            pub fn is_some(self) -> bool {
                self.0 != 0
            }

            /// The id as an index into a vector.
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl From<u32> for $name {
            fn from(id: u32) -> Self {
                Self(id)
            }
        }

        impl From<$name> for u32 {
            fn from(id: $name) -> u32 {
                id.0
            }
        }
    };
}

macro_rules! defined {
    ($($(#[$doc:meta])* $name:ident in $table:ident;)*) => {$(
        number!($(#[$doc])* $name);
        impl Id for $name {}
        impl Field for $name {
            #[inline]
            fn store(self) -> u64 {
                self.0.into()
            }
            #[inline]
            fn load(raw: u64, remap: &Remap) -> Self {
                Self(remap.$table.get(raw as u32))
            }
        }
    )*};
}

defined! {
    /// A machine.
    HostId in hosts;
    /// One program image of one process.
    ProcessId in processes;
    /// A thread of one program image.
    ThreadId in threads;
    /// A library function or system call. The same on every host.
    FunctionId in functions;
    /// An executable or library. The same in every process.
    ModuleId in modules;
    /// A code address. The same in every process that has its module.
    FrameId in frames;
    /// A call path. The same in every process.
    StackId in stacks;
    /// A kernel's or interrupt's name.
    NameId in names;
    /// A communicator. The same on all its members.
    CommId in communicators;
    /// A device queue.
    QueueId in queues;
    /// A mapping from a device's clock to the host's.
    FitId in fits;
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        number!($(#[$doc])* $name);
        impl $name {
            /// Moves on to the next id and returns it. It wraps, so ids are unique only among live objects.
            pub fn advance(&mut self) -> Self {
                self.0 = self.0.checked_add(1).unwrap_or(1);
                *self
            }
        }
        impl Field for $name {
            #[inline]
            fn store(self) -> u64 {
                self.0.into()
            }
            #[inline]
            fn load(raw: u64, _: &Remap) -> Self {
                Self(raw as u32)
            }
        }
    )*};
}

counters! {
    /// One started MPI operation, within its process. A persistent request gets a new one at each start.
    RequestId;
    /// One instance of a parallel region, within its process.
    TeamId;
    /// One device command, within its process.
    CommandId;
}

/// A rank in `MPI_COMM_WORLD`, or one of the negative markers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WorldRank(pub i32);

impl WorldRank {
    /// `MPI_ANY_SOURCE`, or no root.
    pub const ANY: Self = Self(-1);
    /// The trace does not say.
    pub const UNKNOWN: Self = Self(-2);

    /// The rank, unless this is a marker.
    pub fn known(self) -> Option<u32> {
        u32::try_from(self.0).ok()
    }

    /// The rank in another job that this marker stands for. Those from -3 down are a child and a parent in turn.
    pub fn foreign(self) -> Option<Foreign> {
        let code = u32::try_from(-3 - i64::from(self.0)).ok()?;
        Some(if code % 2 == 0 { Foreign::Child(code / 2) } else { Foreign::Parent(code / 2) })
    }
}

/// A peer in another MPI job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Foreign {
    /// Its rank among those that spawned this process.
    Parent(u32),
    /// Its place among all that this process has spawned, in their order.
    Child(u32),
}

/// The tags by which a `Probed` event says what else than a message its call has to do with `peer`.
pub mod step {
    /// The neighbourhood collective that starts next receives from it.
    pub const NEIGHBOUR: i32 = -2;
    /// `MPI_Win_post` exposes the window to it.
    pub const POST: i32 = -3;
    /// `MPI_Win_start` begins an access to it.
    pub const START: i32 = -4;
    /// `MPI_Win_complete`, with no peer.
    pub const COMPLETE: i32 = -5;
    /// `MPI_Win_wait`, with no peer.
    pub const WAIT: i32 = -6;
    /// `MPI_Win_lock` takes its part of the window alone.
    pub const LOCK_EXCLUSIVE: i32 = -7;
    /// `MPI_Win_lock` takes it beside others.
    pub const LOCK_SHARED: i32 = -8;
    /// `MPI_Win_unlock` gives it back.
    pub const UNLOCK: i32 = -9;
}

/// The tag of a receive posted with `MPI_ANY_TAG`, or a tag that the trace does not have.
pub const ANY_TAG: i32 = -1;

/// A number of bytes, which may be unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bytes(pub u64);

impl Bytes {
    /// The trace does not say.
    pub const UNKNOWN: Self = Self(u64::MAX);

    /// The number, if the trace has it.
    pub fn known(self) -> Option<u64> {
        (self != Self::UNKNOWN).then_some(self.0)
    }
}

impl From<Option<u64>> for Bytes {
    fn from(bytes: Option<u64>) -> Self {
        bytes.map_or(Self::UNKNOWN, Self)
    }
}

/// A reading of a device's own clock. [`crate::Definitions::device_to_trace`] converts it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceTime(pub u64);

macro_rules! plain {
    ($($type:ty: |$value:ident| $store:expr, |$raw:ident| $load:expr;)*) => {$(
        impl Field for $type {
            #[inline]
            fn store(self) -> u64 {
                let $value = self;
                $store
            }
            #[inline]
            fn load($raw: u64, _: &Remap) -> Self {
                $load
            }
        }
    )*};
}

plain! {
    u64: |value| value, |raw| raw;
    u32: |value| value.into(), |raw| raw as u32;
    i64: |value| value as u64, |raw| raw as i64;
    i32: |value| value as u64, |raw| raw as i32;
    bool: |value| value.into(), |raw| raw != 0;
    WorldRank: |value| value.0 as u64, |raw| WorldRank(raw as i32);
    Bytes: |value| value.0, |raw| Bytes(raw);
    DeviceTime: |value| value.0, |raw| DeviceTime(raw);
}
