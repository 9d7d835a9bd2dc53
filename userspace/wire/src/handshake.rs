//! How the inline library finds the recorder, and what it tells it.
//!
//! The library connects to a `SOCK_SEQPACKET` socket, sends one [`Message`] and closes the connection,
//! so the program never holds a descriptor of weft's.

/// The variable that holds the [`Settings`]' letters, a colon and the socket's path.
pub const VARIABLE: &str = "WEFT_RECORDER";

/// The longest that a program waits for the recorder, once.
pub const TIMEOUT_MS: i32 = 3000;

/// What the library is to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// Record library calls. Without it, only the OpenCL layer runs.
    pub calls: bool,
    /// Wait for the recorder whenever code is loaded, so that it can place uprobes.
    pub pause: bool,
    /// Time records with [`crate::raw::ticks`], not `CLOCK_MONOTONIC`.
    pub ticks: bool,
    /// The program was already running.
    pub injected: bool,
}

impl Settings {
    /// The value of [`VARIABLE`].
    pub fn encode(self, socket: &str) -> String {
        let letters = [(self.calls, 'c'), (self.pause, 'p'), (self.ticks, 't'), (self.injected, 'i')];
        let letters: String = letters.into_iter().filter(|(set, _)| *set).map(|(_, letter)| letter).collect();
        format!("{letters}:{socket}")
    }

    /// The settings and the socket's path in a value of [`VARIABLE`].
    pub fn decode(value: &str) -> Option<(Self, &str)> {
        let (letters, socket) = value.split_once(':')?;
        let has = |letter| letters.contains(letter);
        Some((Self { calls: has('c'), pause: has('p'), ticks: has('t'), injected: has('i') }, socket))
    }
}

/// Code was loaded. The program waits until the recorder closes the connection.
pub const LOADED: u64 = 1;
/// The attached descriptor is a sealed memfd with a thread's buffer. The program does not wait.
pub const RING: u64 = 2;
/// The program is about to restrict its system calls, so the library will make none from now on.
pub const SANDBOXED: u64 = 3;
/// Asks for nothing. It shows the library whether a recorder is listening, and wakes one that is.
pub const GREETING: u64 = 4;
/// A thread cannot be recorded. [`Unrecorded::pack`] is in the bits above the low eight.
pub const UNRECORDED: u64 = 5;
/// The sender is another weft, whose command will report to that one instead.
pub const NESTED: u64 = 6;
/// How many threads can still get a buffer after [`SANDBOXED`].
pub const SPARE_RINGS: usize = 32;

/// Its kind, and `CLOCK_MONOTONIC`.
pub type Message = [u64; 2];

/// The size of a trampoline: the code that `--inject` puts between a program's call and its function.
pub const TRAMPOLINE_BYTES: usize = 16;
/// Where in a trampoline that function's address is.
pub const TRAMPOLINE_TARGET: usize = 2;
// Their first names.
pub use self::{TRAMPOLINE_BYTES as TRIPWIRE_BYTES, TRAMPOLINE_TARGET as TRIPWIRE_TARGET};

/// Added to the socket's path, it names a file of the functions that are not to be wrapped: their indices in the
/// API tables, as little-endian 16-bit numbers. With no such file, all are wrapped.
pub const SKIPPED_SUFFIX: &str = ".skipped";

/// Added to the socket's path, it names an empty file that asks for CUDA to be traced.
pub const CUDA_SUFFIX: &str = ".cuda";

/// Why a thread's calls are not recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unrecorded {
    /// The process has no file descriptor to spare.
    Descriptors = 1,
    /// Its limit on the size of files is below that of a buffer.
    FileSize,
    /// It has no memory or address space to spare.
    Memory,
    /// It is under seccomp, and the buffers made beforehand have run out.
    Sandbox,
    /// The recorder's socket did not take its buffer.
    Socket,
    /// It has a function, a region or a task for which no wrapper was left.
    Wrappers,
    /// A runtime's symbol table could not be made writable.
    ReadOnly,
    /// A Fortran call communicated without calling the C function of its name.
    Bypassed,
    /// A child that it forked under seccomp made calls.
    SandboxedChild,
}

impl Unrecorded {
    /// The reason and the thread's id, in 40 bits.
    pub fn pack(self, tid: u32) -> u64 {
        (self as u64) << 32 | u64::from(tid)
    }

    /// The reverse.
    pub fn unpack(word: u64) -> Option<(Self, u32)> {
        use Unrecorded::*;
        let all =
            [Descriptors, FileSize, Memory, Sandbox, Socket, Wrappers, ReadOnly, Bypassed, SandboxedChild];
        Some((all.into_iter().find(|reason| *reason as u64 == word >> 32)?, word as u32))
    }
}
