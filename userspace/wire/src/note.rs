//! The notes in a block: what the recorder must look up, so that the block's records need no decoding.
//!
//! A note is a word of its kind, length and a small value, a word with a large value, and any further words.

/// The most words that may follow a note's first two.
pub const MAX_EXTRA_WORDS: usize = 512;
/// How many call paths a thread can number at once.
pub const PATHS: usize = 4096;
/// How many of MPI's communicators.
pub const COMMS: usize = 64;
/// The number after those is that of a gloo group.
pub const GLOO_COMM: u16 = COMMS as u16;
/// The functions from this number on are ranges, each of which a [`Note::RangeName`] has named.
pub const FIRST_RANGE: u16 = 1 << 14;

/// An event whose constant fields the recorder fills in. Each record of it holds the fields in brackets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Template<'a> {
    /// A call by the numbered [`Note::Path`].
    Enter { function: u16, path: u16 },
    /// (count, busy ticks, ticks spanned) with the return address `site`.
    Polls { function: u16, site: u64 },
    /// (level)
    Control,
    /// (peer, tag, bytes, request) on the numbered [`Note::Comm`].
    Send { comm: u16 },
    /// (peer, tag, request)
    Post { comm: u16 },
    /// (peer, tag)
    Probed { comm: u16 },
    /// (pattern, root, sent, received, request)
    Collective { comm: u16 },
    /// (request, peer, tag, bytes)
    Received,
    /// (request)
    Completed,
    /// (request, cancelled)
    Dropped,
    /// (bytes)
    Moved,
    /// (team, threads requested) of the outlined function at `body`.
    Fork { body: u64 },
    /// (team)
    Work { body: u64 },
    /// A task begins.
    Task { body: u64 },
    /// (lock)
    Lock,
    /// (command, bytes) of commands that are otherwise like the one in this record of the OpenCL layer.
    Enqueue { record: &'a [u64] },
    /// (three global sizes, three local sizes)
    WorkSize,
    /// (command)
    Depends,
    /// A wait for the layer's queue of this number.
    AwaitQueue { queue: u32 },
    /// (ticks spanned) of a range that need not nest.
    Range { function: u16 },
}

/// Something that a thread is inside of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Slice {
    Call { function: u16 },
    Work { team: u32, body: u64 },
    Task { body: u64 },
}

/// A communicator's origin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CommOrigin {
    /// Nothing is known of it.
    #[default]
    Unknown,
    /// `MPI_COMM_WORLD`.
    World,
    /// `MPI_COMM_SELF`.
    Own,
    /// Its constructor was seen.
    Made,
    /// It was made before tracing began, so only its members identify it.
    Earlier,
}

/// One note.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Note<'a> {
    /// The block's next template.
    Template(Template<'a>),
    /// The block begins inside this, and inside those before it.
    Open(Slice),
    /// The return addresses of a call path, innermost first. It is `whole` if it reaches the thread's start.
    Path { number: u16, whole: bool, addresses: &'a [u64] },
    /// The Python frames of the next path, two words each. The second is the line.
    PythonFrames { whole: bool, frames: &'a [u64] },
    /// A code object that those name, as in [`crate::layout::PYTHON_CODE`].
    PythonCode { record: &'a [u64] },
    /// Further members of the next communicator, as [`crate::mpi::Group::runs`] packs them.
    Members { runs: &'a [u64] },
    /// A communicator. The first `size` of its members are its own group, and any others the remote one.
    Comm { number: u16, origin: CommOrigin, lineage: u64, size: u32 },
    /// The process's place in `MPI_COMM_WORLD`.
    World { rank: u32, size: u32 },
    /// This many events were lost between `since` and the block's start, and with them any notes.
    Lost { count: u32, since: u64 },
    /// A record of the OpenCL layer that the recorder must see: a queue, or a command's times for the clock fit.
    Layer { time: u64, record: &'a [u64] },
    /// The name of a range, up to a NUL.
    RangeName { function: u16, text: &'a [u64] },
    /// A record of the CUDA backend.
    Cuda { time: u64, record: &'a [u64] },
}

impl<'a> Note<'a> {
    /// Its first two words, and the rest.
    pub fn encode(self) -> ([u64; 2], &'a [u64]) {
        use Template::*;
        let none = &[][..];
        let (kind, small, large, extra): (u64, u32, u64, _) = match self {
            Self::Template(template) => match template {
                Enter { function, path } => (1, function.into(), path.into(), none),
                Polls { function, site } => (2, function.into(), site, none),
                Control => (3, 0, 0, none),
                Send { comm } => (4, comm.into(), 0, none),
                Post { comm } => (5, comm.into(), 0, none),
                Probed { comm } => (6, comm.into(), 0, none),
                Collective { comm } => (7, comm.into(), 0, none),
                Received => (8, 0, 0, none),
                Completed => (9, 0, 0, none),
                Dropped => (10, 0, 0, none),
                Moved => (11, 0, 0, none),
                Fork { body } => (12, 0, body, none),
                Work { body } => (13, 0, body, none),
                Task { body } => (14, 0, body, none),
                Lock => (15, 0, 0, none),
                Enqueue { record } => (16, 0, 0, record),
                WorkSize => (17, 0, 0, none),
                Depends => (18, 0, 0, none),
                AwaitQueue { queue } => (19, queue, 0, none),
                Range { function } => (20, function.into(), 0, none),
            },
            Self::Open(Slice::Call { function }) => (32, function.into(), 0, none),
            Self::Open(Slice::Work { team, body }) => (33, team, body, none),
            Self::Open(Slice::Task { body }) => (34, 0, body, none),
            Self::Path { number, whole, addresses } => (35, number.into(), whole.into(), addresses),
            Self::Members { runs } => (36, 0, 0, runs),
            Self::Comm { number, origin, lineage, size } => {
                (64 + origin as u64 + (u64::from(number) << 8 & 0xff00), size, lineage, none)
            }
            Self::World { rank, size } => (37, rank, size.into(), none),
            Self::Lost { count, since } => (38, count, since, none),
            Self::Layer { time, record } => (39, 0, time, record),
            Self::PythonFrames { whole, frames } => (40, 0, whole.into(), frames),
            Self::PythonCode { record } => (41, 0, 0, record),
            Self::RangeName { function, text } => (42, function.into(), 0, text),
            Self::Cuda { time, record } => (43, 0, time, record),
        };
        let extra = &extra[..extra.len().min(MAX_EXTRA_WORDS)];
        ([kind | (extra.len() as u64) << 16 | u64::from(small) << 32, large], extra)
    }

    /// Takes the note at the start of `words` off them. `None` if they hold no whole note, or nonsense.
    pub fn decode(words: &mut &'a [u64]) -> Option<Self> {
        use CommOrigin::*;
        use Template::*;
        let (&[head, large], rest) = words.split_first_chunk()?;
        let (extra, rest) = rest.split_at_checked(usize::from((head >> 16) as u16))?;
        let (small, number) = ((head >> 32) as u32, (head >> 32) as u16);
        let note = match head as u8 {
            kind @ ..32 => Self::Template(match kind {
                1 => Enter { function: number, path: large as u16 },
                2 => Polls { function: number, site: large },
                3 => Control,
                4 => Send { comm: number },
                5 => Post { comm: number },
                6 => Probed { comm: number },
                7 => Collective { comm: number },
                8 => Received,
                9 => Completed,
                10 => Dropped,
                11 => Moved,
                12 => Fork { body: large },
                13 => Work { body: large },
                14 => Task { body: large },
                15 => Lock,
                16 => Enqueue { record: extra },
                17 => WorkSize,
                18 => Depends,
                19 => AwaitQueue { queue: small },
                20 => Range { function: number },
                _ => return None,
            }),
            32 => Self::Open(Slice::Call { function: number }),
            33 => Self::Open(Slice::Work { team: small, body: large }),
            34 => Self::Open(Slice::Task { body: large }),
            35 => Self::Path { number, whole: large != 0, addresses: extra },
            36 => Self::Members { runs: extra },
            37 => Self::World { rank: small, size: large as u32 },
            38 => Self::Lost { count: small, since: large },
            39 => Self::Layer { time: large, record: extra },
            40 => Self::PythonFrames { whole: large != 0, frames: extra },
            41 => Self::PythonCode { record: extra },
            42 => Self::RangeName { function: number, text: extra },
            43 => Self::Cuda { time: large, record: extra },
            kind => {
                let origin = *[Unknown, World, Own, Made, Earlier].get(usize::from(kind.checked_sub(64)?))?;
                Self::Comm { number: u16::from((head >> 8) as u8), origin, lineage: large, size: small }
            }
        };
        *words = rest;
        Some(note)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_note_reads_back_and_a_cut_one_is_refused() {
        let mut kinds = 0;
        for kind in 0..=u8::MAX {
            let words = [u64::from(kind) | 5 << 8 | 2 << 16 | 9 << 32, 1, 77, 78];
            let Some(note) = Note::decode(&mut &words[..]) else { continue };
            let (fixed, extra) = note.encode();
            let again = [&fixed, extra].concat();
            assert_eq!((again[0] as u8, Note::decode(&mut &again[..])), (kind, Some(note)));
            assert_eq!(Note::decode(&mut &again[..again.len() - 1]), None);
            kinds += 1;
        }
        assert_eq!(kinds, 20 + 12 + 5);
    }
}
