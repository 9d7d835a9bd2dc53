//! Frees what a live model holds for communicators, threads and processes that have ended.
//!
//! Results trail the events, so an id can still be needed after its last event. [`Model::in_use`] finds
//! those. Once an id is forgotten, the reader may give it to a new definition.

use rustc_hash::FxHashSet;
use weft_proto::{CommId, Definitions, Folding, Nanos, ProcessId, ThreadId};

use crate::grown;
use crate::model::Model;
use crate::output::Sched;
use crate::threads::{Process, Thread};

/// The ids that a model's open operations and undelivered results name.
#[derive(Debug, Default)]
#[allow(missing_docs)]
pub struct InUse {
    pub communicators: FxHashSet<CommId>,
    pub threads: FxHashSet<ThreadId>,
    pub processes: FxHashSet<ProcessId>,
}

impl Model {
    /// Notes that `processes` ended before `now`. When an MPI job's last rank has, its messages and
    /// collectives are settled as at the end of a trace.
    pub fn end_processes(&mut self, processes: &[ProcessId], now: Nanos, definitions: &Definitions) {
        self.catch_up(now, definitions);
        self.find_ranks(definitions);
        processes.iter().for_each(|id| grown(&mut self.processes, id.index()).ended = true);
        let jobs = |ended: bool| -> FxHashSet<u32> {
            let chosen = self.processes.iter().filter(|process| process.ended == ended);
            chosen.filter_map(|process| Some(self.ranks.all[process.slot?].job)).collect()
        };
        for job in &jobs(true) - &jobs(false) {
            self.end_job(job, definitions);
        }
        // Jobs that no launcher tells apart share their slots, so such a job may never be over.
        let running = self.processes.iter().filter(|process| !process.ended);
        let taken: FxHashSet<_> = running.filter_map(|process| process.slot).collect();
        for process in self.processes.iter_mut().filter(|process| process.ended) {
            process.excluded |= process.slot.take_if(|slot| taken.contains(slot)).is_some();
        }
    }

    fn end_job(&mut self, job: u32, definitions: &Definitions) {
        let (messages, collectives, mut context) = self.mpi(definitions);
        let slots = context.ranks.remove_job(job);
        slots.iter().for_each(|&slot| messages.gap(slot, &mut context));
        collectives.remove_job(job, &slots, context.line);
        for process in &mut self.processes {
            process.excluded |= process.slot.take_if(|slot| slots.binary_search(slot).is_ok()).is_some();
        }
    }

    /// What may not be forgotten yet.
    pub fn in_use(&self) -> InUse {
        let mut used = InUse::default();
        for id in self.living() {
            let thread = &self.threads[id.index()];
            used.threads.insert(id);
            if let Sched::Runnable(holder) = thread.sched {
                used.threads.insert(holder);
            }
            used.threads.extend(thread.idle.map(|(_, fork)| fork.thread));
            used.threads.extend(thread.frames.iter().filter_map(|frame| Some(frame.released?.met.thread)));
        }
        used.threads.extend(self.cpus.values().map(|cpu| cpu.holder));
        let ranks = (0..).zip(&self.processes).filter(|(_, process)| process.slot.is_some());
        used.processes.extend(ranks.map(|(id, _)| ProcessId(id)));
        used.processes.extend(self.gaps.awaited_processes());
        self.line.mark(&mut used);
        self.messages.mark(&mut used);
        self.collectives.mark(&mut used);
        self.openmp.mark(|process| !self.processes[process.index()].ended, &mut used);
        used
    }

    /// Forgets a communicator that is not in use.
    pub fn forget_communicator(&mut self, comm: CommId) {
        self.collectives.remove_communicator(comm, &mut self.line);
    }

    /// Gives up the messages and collectives that are open on `communicators`, and counts them as unmatched.
    pub fn abandon_communicators(&mut self, communicators: &FxHashSet<CommId>, definitions: &Definitions) {
        let (messages, collectives, mut context) = self.mpi(definitions);
        messages.abandon_communicators(communicators, &mut context);
        communicators.iter().for_each(|&comm| collectives.remove_communicator(comm, context.line));
    }

    /// Forgets the threads and processes that `folding` has replaced in `definitions`. None may be in use.
    pub fn fold(&mut self, folding: &Folding, definitions: &Definitions) {
        folding.threads.keys().for_each(|id| *grown(&mut self.threads, id.index()) = Thread::default());
        folding.processes.keys().for_each(|id| *grown(&mut self.processes, id.index()) = Process::default());
        // An aggregate makes no calls, so it is no rank to match with.
        folding.processes.values().for_each(|id| grown(&mut self.processes, id.index()).excluded = true);
        for process in &mut self.processes {
            process.last_task_end.thread = folding.thread(process.last_task_end.thread);
        }
        self.openmp.fold(folding);
        self.devices.fold(folding, definitions);
        self.gaps.fold(folding, definitions);
    }
}
