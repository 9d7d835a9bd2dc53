//! Finds the MPI ranks that a trace holds, over all its jobs.

use rustc_hash::{FxHashMap, FxHashSet};
use weft_proto::{Definitions, Folding, HostId, ProcessId, Trace, WorldRank};

use crate::grown;
use crate::in_use::InUse;

/// An index into [`Ranks::all`].
pub(crate) type Slot = usize;

/// The matcher calls a rank of another job by this plus its slot. No job has so many ranks.
pub(crate) const FIRST_FOREIGN: i32 = 1 << 30;

pub(crate) struct Rank {
    /// 0 in a free slot.
    pub job: u32,
    pub world: WorldRank,
    pub host: HostId,
    /// Some of its calls are missing, so messages that the trace lacks may be in flight.
    pub uncertain: bool,
}

#[derive(Clone, Copy, Default)]
struct Process {
    slot: Option<Slot>,
    /// The selection leaves it out, or its MPI job is over.
    excluded: bool,
    /// The recorder has announced its end.
    ended: bool,
}

#[derive(Default)]
pub(crate) struct Ranks {
    pub all: Vec<Rank>,
    processes: Vec<Process>,
    jobs: FxHashMap<String, u32>,
    slots: FxHashMap<(u32, WorldRank), Slot>,
    last_job: u32,
    /// The slots of jobs that are over, which new ranks reuse.
    free: Vec<Slot>,
}

impl Ranks {
    /// The selected ranks of `trace`. If its start `is_cut`, any of them may have unseen messages in flight.
    pub fn of(trace: &Trace, is_cut: bool) -> Self {
        let mut ranks = Self::default();
        for (id, _) in trace.definitions().processes.iter() {
            grown(&mut ranks.processes, id.index()).excluded = !trace.selects(id);
        }
        ranks.find(trace.definitions());
        ranks.all.iter_mut().for_each(|rank| rank.uncertain |= is_cut);
        ranks
    }

    /// Picks up the ranks that have become known.
    pub fn find(&mut self, definitions: &Definitions) {
        definitions.processes.iter().for_each(|(id, _)| _ = self.slot(id, definitions));
    }

    /// The slot of the process `id`, if it has a rank.
    #[inline(always)]
    pub fn slot(&mut self, id: ProcessId, definitions: &Definitions) -> Option<Slot> {
        let Process { slot, excluded, .. } = *grown(&mut self.processes, id.index());
        if slot.is_some() || excluded || !definitions.processes[id].traced {
            return slot;
        }
        self.processes[id.index()].slot = self.register(id, definitions);
        self.known_slot(id)
    }

    /// The same, if it has been found.
    pub fn known_slot(&self, id: ProcessId) -> Option<Slot> {
        self.processes.get(id.index())?.slot
    }

    pub fn has_ended(&self, id: ProcessId) -> bool {
        self.processes.get(id.index()).is_some_and(|process| process.ended)
    }

    /// Notes that `processes` have ended, and returns the jobs that now have no other rank.
    pub fn end_processes(&mut self, processes: &[ProcessId]) -> FxHashSet<u32> {
        processes.iter().for_each(|id| grown(&mut self.processes, id.index()).ended = true);
        let slots = |ended: bool| -> FxHashSet<Slot> {
            self.processes.iter().filter(|it| it.ended == ended).filter_map(|it| it.slot).collect()
        };
        let (ended, running) = (slots(true), slots(false));
        // Jobs that no launcher tells apart share their slots, so such a job may never be over.
        for process in self.processes.iter_mut().filter(|process| process.ended) {
            process.excluded |= process.slot.take_if(|slot| running.contains(slot)).is_some();
        }
        let jobs =
            |slots: &FxHashSet<Slot>| -> FxHashSet<_> { slots.iter().map(|&it| self.all[it].job).collect() };
        &jobs(&ended) - &jobs(&running)
    }

    pub fn mark(&self, used: &mut InUse) {
        let ranks = (0..).zip(&self.processes).filter(|(_, process)| process.slot.is_some());
        used.processes.extend(ranks.map(|(id, _)| ProcessId(id)));
    }

    pub fn fold(&mut self, folding: &Folding) {
        folding.processes.keys().for_each(|id| *grown(&mut self.processes, id.index()) = Process::default());
        // An aggregate makes no calls, so it is no rank to match with.
        folding.processes.values().for_each(|id| grown(&mut self.processes, id.index()).excluded = true);
    }

    #[cold]
    fn register(&mut self, process: ProcessId, definitions: &Definitions) -> Option<Slot> {
        let process = &definitions.processes[process];
        let world = WorldRank(i32::try_from(process.rank?).ok()?);
        let job = *self.jobs.entry(process.job.clone()).or_insert_with(|| {
            self.last_job += 1;
            self.last_job
        });
        Some(*self.slots.entry((job, world)).or_insert_with(|| {
            let rank = Rank { job, world, host: process.host_id(), uncertain: process.joined_late };
            let slot = self.free.pop().unwrap_or(self.all.len());
            match self.all.get_mut(slot) {
                Some(free) => *free = rank,
                None => self.all.push(rank),
            }
            slot
        }))
    }

    /// Frees the slots of `job`, and returns them in order.
    pub fn remove_job(&mut self, job: u32) -> Vec<Slot> {
        self.jobs.retain(|_, other| *other != job);
        let mut slots: Vec<_> = self.slots.extract_if(|key, _| key.0 == job).map(|(_, slot)| slot).collect();
        slots.sort_unstable();
        slots.iter().for_each(|&slot| self.all[slot].job = 0);
        self.free.extend(&slots);
        for process in &mut self.processes {
            process.excluded |= process.slot.take_if(|slot| slots.binary_search(slot).is_ok()).is_some();
        }
        slots
    }

    /// What the ranks of other jobs call the one at `slot`.
    pub fn foreign(slot: Slot) -> WorldRank {
        WorldRank(FIRST_FOREIGN.saturating_add(slot as i32))
    }

    /// The slot of the rank `peer` in the job of `slot`, if the trace holds it.
    #[inline(always)]
    pub fn peer(&self, slot: Slot, peer: WorldRank) -> Option<Slot> {
        let own = &self.all[slot];
        // A job's ranks mostly have their slots in order.
        let guess = slot.wrapping_add_signed(peer.0 as isize - own.world.0 as isize);
        match self.all.get(guess) {
            Some(other) if (other.job, other.world) == (own.job, peer) && own.job != 0 => Some(guess),
            _ if peer.0 >= FIRST_FOREIGN => {
                Some((peer.0 - FIRST_FOREIGN) as Slot).filter(|&it| it < self.all.len())
            }
            _ => self.slots.get(&(own.job, peer)).copied(),
        }
    }
}
