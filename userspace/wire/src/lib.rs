//! What traced programs and the kernel exchange with the recorder.
//!
//! The BPF programs write [`raw`] records. A thread with the inline library encodes its calls with a
//! [`log::Log`], into blocks of a [`buffer`] that it hands over by the [`handshake`]. [`note`]s in each block
//! say what its numbers stand for.

pub mod buffer;
pub mod handshake;
pub mod layout;
pub mod log;
pub mod mpi;
pub mod neighbors;
pub mod note;
pub mod raw;
pub mod time_namespace;
