//! The latest version of each definition, with the file's own ids.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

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
                    ended: Vec::new(),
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
        communicators: Communicator, processes: Process, threads: Thread, queues: Queue, fits: ClockFit,
        instructions: Instruction;
    in order: wall_clocks: WallClock, thinnings: Thinning, notices: Notice, unrecorded: Unrecorded,
        omissions: Omission, sources: Source
}

impl Catalog {
    /// Takes out the definitions that `ended` lists, with the queues of its processes.
    pub fn remove(&mut self, ended: &Ended) -> DefinitionSet {
        fn take<T>(table: &mut BTreeMap<u32, T>, ids: &[u32]) -> Vec<T> {
            let ids: BTreeSet<_> = ids.iter().collect();
            ids.into_iter().filter_map(|id| table.remove(id)).collect()
        }
        let processes = take(&mut self.processes, &ended.processes);
        let is_ended = |id| processes.binary_search_by_key(&id, |process| process.id).is_ok();
        let queues = self.queues.extract_if(.., |_, queue| is_ended(queue.process));
        DefinitionSet {
            queues: queues.map(|(_, queue)| queue).collect(),
            communicators: take(&mut self.communicators, &ended.communicators),
            threads: take(&mut self.threads, &ended.threads),
            processes,
            ..Default::default()
        }
    }

    /// Drops the mentions of `processes`, which no longer have definitions. Without its process, a thinning
    /// would apply to every one.
    pub fn forget_processes(&mut self, processes: &BTreeSet<u32>) {
        self.thinnings.retain(|thinning| !processes.contains(&thinning.process));
        let unrecorded = self.unrecorded.iter_mut().filter(|thread| processes.contains(&thread.process));
        unrecorded.for_each(|thread| thread.process = 0);
        let notices = self.notices.iter_mut().filter(|notice| processes.contains(&notice.process));
        notices.for_each(|notice| notice.process = 0);
    }

    /// When the recording began.
    pub fn start(&self) -> weft_proto::Nanos {
        self.hosts.values().next().map_or(0, |host| host.start_ns)
    }
}
