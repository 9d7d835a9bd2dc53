//! Carries results that were computed from one file alone into a trace of several files.
//!
//! A file that is opened alone gets other ids than among its job's files, and keeps its host's clock. The ids in the
//! file itself connect the two.

use serde::{Deserialize, Serialize};

use crate::definitions::ClockShift;
use crate::ids::*;
use crate::remap::Remap;

/// An id, or a value that holds some.
pub trait Translate: Copy {
    /// The same, with the ids that `translation` gives.
    fn translate(self, translation: &Translation) -> Self;
}

macro_rules! tables {
    ($($table:ident: $id:ident,)*) => {
        /// The file's own id for each id of a trace. [`crate::Trace::file_ids`] gives it.
        #[derive(Clone, Debug, Default, Serialize, Deserialize)]
        pub struct FileIds {
            $($table: Vec<u32>,)*
        }

        impl FileIds {
            pub(crate) fn of(remap: &Remap) -> Self {
                Self { $($table: remap.$table.inverse(),)* }
            }
        }

        impl Translation {
            pub(crate) fn new(ids: &FileIds, remap: &Remap) -> Self {
                let tables = FileIds { $($table: ids.$table.iter().map(|&id| remap.$table.get(id)).collect(),)* };
                Self { tables }
            }
        }

        $(impl Translate for $id {
            #[inline]
            fn translate(self, translation: &Translation) -> Self {
                Self(translation.tables.$table.get(self.index()).copied().unwrap_or(0))
            }
        })*
    };
}

tables! {
    hosts: HostId,
    processes: ProcessId,
    threads: ThreadId,
    functions: FunctionId,
    frames: FrameId,
    stacks: StackId,
    names: NameId,
    communicators: CommId,
    queues: QueueId,
}

/// Maps the ids of one file, opened alone, to those of a trace that includes it.
#[derive(Debug)]
pub struct Translation {
    tables: FileIds,
}

impl Translation {
    /// The trace's id for `id`.
    #[inline]
    pub fn id<I: Translate>(&self, id: I) -> I {
        id.translate(self)
    }
}

impl ClockShift {
    /// The first host time whose trace time is at least `time`.
    pub(crate) fn first_from(&self, time: Nanos) -> Nanos {
        let (mut low, mut high) = (0, crate::columns::MAX_TIME + 1);
        while low < high {
            let middle = low.midpoint(high);
            if self.apply(middle) < time { low = middle + 1 } else { high = middle }
        }
        low
    }
}
