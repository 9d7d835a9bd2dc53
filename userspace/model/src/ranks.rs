//! Finds the MPI ranks that a trace holds, over all its jobs.

use rustc_hash::FxHashMap;
use weft_proto::{Definitions, HostId, ProcessId, WorldRank};

/// An index into [`Ranks::all`].
pub(crate) type Slot = usize;

pub(crate) struct Rank {
    /// 0 in a free slot.
    pub job: u32,
    pub world: WorldRank,
    pub host: HostId,
    /// Some of its calls are missing, so messages that the trace lacks may be in flight.
    pub uncertain: bool,
}

#[derive(Default)]
pub(crate) struct Ranks {
    pub all: Vec<Rank>,
    jobs: FxHashMap<String, u32>,
    slots: FxHashMap<(u32, WorldRank), Slot>,
    last_job: u32,
    /// The slots of jobs that are over, which new ranks reuse.
    free: Vec<Slot>,
}

impl Ranks {
    /// The slot of `process`, if it has a rank.
    pub fn register(&mut self, process: ProcessId, definitions: &Definitions) -> Option<Slot> {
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
        slots
    }

    /// The slot of the rank `peer` in the job of `slot`, if the trace holds it.
    pub fn peer(&self, slot: Slot, peer: WorldRank) -> Option<Slot> {
        self.slots.get(&(self.all[slot].job, peer)).copied()
    }
}
