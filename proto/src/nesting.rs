//! The calls, shares of regions and tasks that a thread is in. Every reader that follows them uses this one stack, so
//! that all agree on what an end closes when events are missing.

use std::ops::{Deref, DerefMut};

use crate::event::Kind;
use crate::ids::FunctionId;

/// What pairs an event that begins something with the one that ends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Level {
    /// A library call.
    Call(FunctionId),
    /// A thread's share of a parallel region.
    Work,
    /// An OpenMP task.
    Task,
    /// A system call.
    Syscall,
}

impl Level {
    /// The one that `event` begins.
    #[inline]
    pub fn begun_by(event: &Kind) -> Option<Self> {
        match *event {
            Kind::Enter { function, .. } => Some(Self::Call(function)),
            Kind::WorkBegin { .. } => Some(Self::Work),
            Kind::TaskBegin { .. } => Some(Self::Task),
            Kind::SyscallEnter { .. } => Some(Self::Syscall),
            _ => None,
        }
    }

    /// The one that `event` ends.
    #[inline]
    pub fn ended_by(event: &Kind) -> Option<Self> {
        match *event {
            Kind::Exit { function, .. } => Some(Self::Call(function)),
            Kind::WorkEnd { .. } => Some(Self::Work),
            Kind::TaskEnd { .. } => Some(Self::Task),
            Kind::SyscallExit { .. } => Some(Self::Syscall),
            _ => None,
        }
    }
}

/// What a reader keeps of one open level.
pub trait Nested {
    /// Which end closes it. `None` if only that of a level around it does.
    fn level(&self) -> Option<Level>;
}

/// One thread's open levels, outermost first.
#[derive(Clone, Debug)]
pub struct OpenCalls<T>(Vec<T>);

impl<T> Default for OpenCalls<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Nested> OpenCalls<T> {
    /// Opens a level.
    #[inline(always)]
    pub fn push(&mut self, open: T) -> &mut T {
        self.0.push_mut(open)
    }

    /// The depth of what an end of `level` closes: the innermost such. Those inside it have ended unseen. `None` if
    /// its beginning was not seen.
    #[inline]
    pub fn depth_of(&self, level: Level) -> Option<usize> {
        self.0.iter().rposition(|open| open.level() == Some(level))
    }

    /// Closes the innermost level, unless only the outermost `depth` are left.
    #[inline]
    pub fn pop_inside(&mut self, depth: usize) -> Option<T> {
        if self.0.len() > depth { self.0.pop() } else { None }
    }

    /// Closes the innermost level if it is `wanted`.
    #[inline]
    pub fn pop_if(&mut self, wanted: impl FnOnce(&mut T) -> bool) -> Option<T> {
        self.0.pop_if(wanted)
    }

    /// Closes what an end of `level` closes, and drops the levels inside it.
    #[inline]
    pub fn close(&mut self, level: Level) -> Option<T> {
        self.0.truncate(self.depth_of(level)? + 1);
        self.0.pop()
    }

    /// Drops all but the outermost `depth`.
    #[inline]
    pub fn truncate(&mut self, depth: usize) {
        self.0.truncate(depth);
    }
}

impl<T> Deref for OpenCalls<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for OpenCalls<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}
