//! What a parameter means, and which memory is copied for it. Buffers never are.

/// The most parameters that a function may have.
pub const MAX_ARGS: usize = 16;
/// The most blocks of memory that an entry or an exit may copy.
pub const MAX_READS: usize = 4;

/// An element of copied memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item {
    /// Four bytes.
    Int,
    /// Eight bytes.
    Word,
    /// An MPI handle, whose size depends on the ABI.
    Handle,
    /// An `MPI_Status`.
    Status,
    /// A byte of a string, copied up to its NUL.
    Char,
}

/// How many elements are copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    /// This many.
    Fixed(u16),
    /// The 32-bit parameter at this position.
    Arg(u8),
    /// The `int` that the parameter at this position points to.
    Pointed(u8),
    /// One for each rank. No parameter says how many that is, so as many as can be read and have room.
    PerRank,
}

/// A block of memory to copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Read {
    /// When. An MPI call that fails copies nothing at its exit.
    pub at_exit: bool,
    /// The position of the parameter that points to it. A null pointer gives no block.
    pub pointer: u8,
    /// Its elements.
    pub item: Item,
    /// Their number.
    pub count: Count,
}

macro_rules! args {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// A parameter. Every parameter's own value is recorded.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Arg {
            /// A value with no name here.
            X,
            /// Points to memory that is copied at the entry.
            In(Item, Count),
            /// Points to memory that is copied at the exit.
            Out(Item, Count),
            $($(#[$doc])* $name,)*
        }

        enum Slot { $($name,)* }

        impl Arg {
            pub(crate) const NAMED: usize = [$(Slot::$name),*].len();

            #[inline]
            pub(crate) fn slot(self) -> Option<usize> {
                match self {
                    $(Self::$name => Some(Slot::$name as usize),)*
                    _ => None,
                }
            }
        }
    };
}

args! {
    /// The send buffer, which may be `MPI_IN_PLACE`.
    Buffer,
    /// The number of elements sent, or moved.
    Elements,
    /// Their datatype.
    Type,
    /// The destination.
    Dest,
    /// The send's tag.
    Tag,
    /// The receive buffer, which may be `MPI_IN_PLACE`.
    RecvBuffer,
    /// The number of elements received.
    RecvElements,
    /// Their datatype.
    RecvType,
    /// The source.
    Source,
    /// The receive's tag.
    RecvTag,
    /// A collective's root.
    Root,
    /// The communicator, window or file.
    Comm,
    /// Receives a request.
    NewRequest,
    /// Receives a handle of another kind.
    NewHandle,
    /// Points to a handle that the call consumes.
    OldHandle,
    /// The length of the call's arrays.
    Length,
    /// Points to `Length` requests, or one.
    Requests,
    /// Receives one status.
    OneStatus,
    /// Receives `Done` statuses, or else `Length`.
    Statuses,
    /// Receives whether a poll succeeded.
    Flag,
    /// Receives how many requests completed.
    Done,
    /// Receives the positions of `Done` requests, or of one.
    Indices,
    /// Receives an integer.
    Answer,
    /// An outlined function.
    Body,
    /// The data that it is called with.
    Data,
    /// A `num_threads` clause.
    Threads,
    /// The address of a lock.
    Lock,
    /// Points to the number of elements sent to each rank.
    Counts,
    /// Points to their datatypes.
    Types,
    /// Points to the number of elements received from each rank.
    RecvCounts,
    /// Points to their datatypes.
    RecvTypes,
}

impl Arg {
    /// The datatype that goes with an array of counts, and the array of datatypes that may stand in its place.
    pub fn datatypes(self) -> [Self; 2] {
        if self == Self::Counts { [Self::Type, Self::Types] } else { [Self::RecvType, Self::RecvTypes] }
    }
}

/// The memory to copy for `args`. In a `large` function, counts have 64 bits.
pub(crate) fn reads(args: &[Arg], large: bool) -> Vec<Read> {
    let integer = if large { Item::Word } else { Item::Int };
    let find = |wanted| args.iter().position(|&arg| arg == wanted).map(|position| position as u8);
    let one = Count::Fixed(1);
    let length = find(Arg::Length).map_or(one, Count::Arg);
    let done = find(Arg::Done).map(Count::Pointed);
    let read = |(pointer, arg): (usize, &Arg)| {
        let (at_exit, item, count) = match *arg {
            Arg::In(Item::Int, count) => (false, integer, count),
            Arg::Counts | Arg::RecvCounts => (false, integer, Count::PerRank),
            Arg::Types | Arg::RecvTypes => (false, Item::Handle, Count::PerRank),
            Arg::In(item, count) => (false, item, count),
            Arg::Out(item, count) => (true, item, count),
            Arg::OldHandle => (false, Item::Handle, one),
            Arg::Requests => (false, Item::Handle, length),
            Arg::NewRequest | Arg::NewHandle => (true, Item::Handle, one),
            Arg::OneStatus => (true, Item::Status, one),
            Arg::Statuses => (true, Item::Status, done.unwrap_or(length)),
            Arg::Indices => (true, Item::Int, done.unwrap_or(one)),
            Arg::Flag | Arg::Done => (true, Item::Int, one),
            Arg::Answer => (true, integer, one),
            _ => return None,
        };
        Some(Read { at_exit, pointer: pointer as u8, item, count })
    };
    args.iter().enumerate().filter_map(read).collect()
}
