//! How the calls on a window or a file synchronise. Their rows give that handle as [`Arg::Comm`](crate::Arg::Comm),
//! since weft keeps it as a duplicate of the communicator that it was made on.

/// What a one-sided or MPI-IO call has to do with other ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Synchronisation {
    /// All of a communicator make a window or open a file.
    Create,
    /// All its members free or close it.
    Free,
    /// All its members make this call.
    Collective,
    /// `MPI_Win_post`, for the group in the first parameter.
    Post,
    /// `MPI_Win_start`, likewise.
    Start,
    /// `MPI_Win_complete`.
    Complete,
    /// `MPI_Win_wait`.
    Wait,
    /// `MPI_Win_lock`, of the type in the first parameter, at the rank in the second.
    Lock,
    /// `MPI_Win_unlock`, at the rank in the first parameter.
    Unlock,
}

impl Synchronisation {
    /// That of the one-sided or MPI-IO function `name`.
    pub(crate) fn of(name: &str) -> Option<Self> {
        let name = name.trim_end_matches("_c");
        let (object, verb) = name.strip_prefix("MPI_")?.split_once('_')?;
        let is_blocking_transfer = verb.starts_with("read") || verb.starts_with("write");
        Some(match (object, verb) {
            ("Win", "create" | "allocate" | "allocate_shared" | "create_dynamic") | ("File", "open") => {
                Self::Create
            }
            ("Win", "free") | ("File", "close") => Self::Free,
            ("Win", "fence") | ("File", "sync" | "set_view" | "set_size" | "preallocate") => Self::Collective,
            ("File", _) if is_blocking_transfer && (verb.contains("_all") || verb.contains("_ordered")) => {
                return (!verb.ends_with("_end")).then_some(Self::Collective);
            }
            ("Win", "post") => Self::Post,
            ("Win", "start") => Self::Start,
            ("Win", "complete") => Self::Complete,
            ("Win", "wait") => Self::Wait,
            ("Win", "lock") => Self::Lock,
            ("Win", "unlock") => Self::Unlock,
            _ => return None,
        })
    }
}
