//! The latest version of each definition, with the file's own ids.

use std::collections::{BTreeMap, VecDeque};

use weft_proto::schema::*;

/// How many of the definitions without an id are kept, of each kind. They come for as long as a job runs.
const MOST_RECENT: usize = 1024;

macro_rules! catalog {
    (by id: $($list:ident: $type:ty),*; in order: $($log:ident: $entry:ty),*) => {
        #[derive(Default)]
        pub struct Catalog {
            $(pub $list: BTreeMap<u32, $type>,)*
            $($log: VecDeque<$entry>,)*
        }

        impl Catalog {
            pub fn absorb(&mut self, set: DefinitionSet) {
                $(self.$list.extend(set.$list.into_iter().map(|row| (row.id, row)));)*
                $(
                    self.$log.extend(set.$log);
                    self.$log.drain(..self.$log.len().saturating_sub(MOST_RECENT));
                )*
            }

            pub fn to_set(&self) -> DefinitionSet {
                DefinitionSet {
                    $($list: self.$list.values().cloned().collect(),)*
                    $($log: self.$log.iter().cloned().collect(),)*
                }
            }
        }

        /// Gives `set` to `writer`, which splits it into chunks, with each definition before its users.
        pub fn define_all(set: DefinitionSet, writer: &mut weft_proto::Writer<impl weft_proto::Sink>) {
            $(set.$list.into_iter().for_each(|row| writer.define(row));)*
            $(set.$log.into_iter().for_each(|row| writer.define(row));)*
        }
    };
}

catalog! {
    by id: hosts: Host, modules: Module, frames: Frame, stacks: Stack, functions: Function, names: Name,
        communicators: Communicator, processes: Process, threads: Thread, queues: Queue, fits: ClockFit;
    in order: wall_clocks: WallClock, thinnings: Thinning, notices: Notice, unrecorded: Unrecorded,
        omissions: Omission, ended: Ended
}

impl Catalog {
    /// When the recording began.
    pub fn start(&self) -> weft_proto::Nanos {
        self.hosts.values().next().map_or(0, |host| host.start_ns)
    }
}
