//! Reads a recording while it is made.

use rustc_hash::FxHashSet;

use crate::chunk::Chunk;
use crate::definitions::Definitions;
use crate::event::Event;
use crate::folding::Folding;
use crate::ids::{CommId, Nanos, ProcessId, ThreadId};
use crate::merge::Merger;
use crate::remap::{Interner, Remap};
use crate::schema::{ChunkKind, DefinitionSet, Ended, Process, Thread};

/// Threads and processes whose last event has been given.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct EndedTasks {
    pub threads: Vec<ThreadId>,
    pub processes: Vec<ProcessId>,
}

/// Takes a recorder's chunks, and gives the same events, in the same order, as a file of those chunks.
///
/// To run in bounded memory, call [`Self::take_ended`] after each watermark, and then remove what is no
/// longer needed. Later definitions reuse the ids of those removed.
#[derive(Default)]
pub struct Live {
    definitions: Definitions,
    known: Interner,
    remap: Remap,
    merger: Merger,
    /// Room for one event.
    next: Vec<Event>,
    /// Announcements that the watermark has not passed, in the file's ids.
    announced: Vec<Ended>,
    /// Oldest first.
    ended_communicators: Vec<CommId>,
}

impl Live {
    /// Takes the next chunk. Call [`Self::next_event`] until it gives `None` before the one after.
    pub fn push(&mut self, chunk: Chunk) {
        if chunk.header.kind() != ChunkKind::Definitions {
            self.merger.push(chunk, &self.remap);
        } else if let Some(mut set) = chunk.message::<DefinitionSet>() {
            self.announced.append(&mut set.ended);
            self.remap.absorb(set, &mut self.definitions, &mut self.known);
        }
    }

    /// The next event that no later chunk can precede.
    pub fn next_event(&mut self) -> Option<Event> {
        self.merger.fill(&mut self.next, 1, &self.remap);
        self.next.pop()
    }

    /// The definitions so far. Ranks, names and symbols may still be filled in.
    pub fn definitions(&self) -> &Definitions {
        &self.definitions
    }

    /// The time up to which events have been given. `Nanos::MAX` once the recording has ended.
    pub fn watermark(&self) -> Nanos {
        self.merger.watermark
    }

    /// What has ended before the watermark, since the last call. `None` if the recorder announced nothing.
    /// Call it after a watermark or the end, once [`Self::next_event`] gives `None`.
    pub fn take_ended(&mut self) -> Option<EndedTasks> {
        let (watermark, remap) = (self.watermark(), &mut self.remap);
        let mut tasks: Option<EndedTasks> = None;
        for ended in self.announced.extract_if(.., |ended| ended.time_ns < watermark) {
            let tasks = tasks.get_or_insert_default();
            let threads = ended.threads.into_iter().filter_map(|id| remap.threads.remove(id));
            tasks.threads.extend(threads.map(ThreadId));
            let processes = ended.processes.into_iter().filter_map(|id| remap.processes.remove(id));
            tasks.processes.extend(processes.map(ProcessId));
            let communicators =
                ended.communicators.into_iter().filter_map(|id| remap.communicators.remove(id));
            self.ended_communicators.extend(communicators.map(CommId));
        }
        tasks
    }

    /// Offers `remove` each communicator that has ended and whose key has not been defined again, newest
    /// first. One that it refuses is offered again next time, and keeps its id if its key comes back.
    pub fn remove_communicators(&mut self, mut remove: impl FnMut(CommId, &Definitions) -> bool) {
        let mut skipped: FxHashSet<_> = self.remap.communicators.values().collect();
        let mut kept = Vec::new();
        for id in self.ended_communicators.drain(..).rev().filter(|id| skipped.insert(id.0)) {
            if remove(id, &self.definitions) {
                self.known.communicators.remove(&self.definitions.communicators.remove(id.0).key);
            } else {
                kept.push(id);
            }
        }
        self.ended_communicators.extend(kept.into_iter().rev());
    }

    /// Defines a process that no event names, to stand for ended ones.
    pub fn add_process(&mut self, process: Process) -> ProcessId {
        let id = self.definitions.processes.add();
        self.definitions.processes.rows[id as usize] = Process { id, ..process };
        ProcessId(id)
    }

    /// Defines a thread that no event names, to stand for ended ones.
    pub fn add_thread(&mut self, thread: Thread) -> ThreadId {
        let id = self.definitions.threads.add();
        self.definitions.threads.rows[id as usize] = Thread { id, ..thread };
        ThreadId(id)
    }

    /// Removes the threads and processes that `folding` replaces, which must have ended.
    pub fn fold(&mut self, folding: &Folding) {
        let is_folded = |process| folding.processes.contains_key(&process);
        self.remap.queues.retain(|id| !is_folded(self.definitions.queues[id.into()].process_id()));
        folding.apply(&mut self.definitions);
    }
}
