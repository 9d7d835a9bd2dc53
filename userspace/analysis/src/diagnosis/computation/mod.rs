//! Explains the computation: its hot [`lines`], what [bounds](mix) them, its [`counters`] and its [`memory`].

pub(crate) mod counters;
pub(crate) mod lines;
pub(crate) mod memory;
pub(crate) mod mix;
