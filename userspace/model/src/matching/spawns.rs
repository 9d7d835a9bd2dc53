//! Links a spawned MPI job to the ranks that spawned it, so that their messages can be matched.
//!
//! No call names the new job. It is the first spawned one whose processes start after `MPI_Comm_spawn` was called.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use weft_proto::{CommId, Definitions, Foreign, Nanos, WorldRank};

use super::ranks::{Ranks, Slot};

/// The ranks of other jobs that one rank can name. `None` for one that the trace lacks.
#[derive(Default)]
struct Relatives {
    parents: Vec<Option<Slot>>,
    children: Vec<Option<Slot>>,
    /// A spawn's children are not known, so nor are the numbers of any later one's.
    has_lost_count: bool,
}

#[derive(Default)]
pub(crate) struct Spawns {
    relatives: FxHashMap<Slot, Relatives>,
    /// How many spawns each rank has joined on each communicator, and the children of each of those.
    counts: FxHashMap<(Slot, CommId), u64>,
    children: FxHashMap<(CommId, u64), Vec<Option<Slot>>>,
    linked: BTreeSet<String>,
    /// When the last job that was linked starts.
    last_birth: Nanos,
}

impl Spawns {
    /// The slots of the first spawned job that starts from `time` on, by rank.
    fn next_job(
        &mut self,
        time: Nanos,
        ranks: &Ranks,
        definitions: &Definitions,
    ) -> Option<Vec<Option<Slot>>> {
        let mut jobs: BTreeMap<_, (Nanos, Vec<_>)> = BTreeMap::new();
        for (id, process) in
            definitions.processes.iter().filter(|(_, it)| it.spawned && !self.linked.contains(&it.job))
        {
            let born = definitions.shift(process.host_id()).apply(process.birth_ns);
            let size = (process.world_size as usize).min(definitions.processes.bound());
            let (first, slots) = jobs.entry(&process.job).or_insert_with(|| (born, vec![None; size]));
            *first = born.min(*first);
            if let Some(slot) = process.rank.and_then(|rank| slots.get_mut(rank as usize)) {
                *slot = ranks.known_slot(id).or(*slot);
            }
        }
        let (job, (born, slots)) =
            jobs.into_iter().filter(|(_, it)| it.0 >= time).min_by_key(|(_, it)| it.0)?;
        self.linked.insert(job.clone());
        // Two spawns at once could each have started either job.
        (std::mem::replace(&mut self.last_birth, born) < time).then_some(slots)
    }

    /// The rank at `slot` joins a spawn on `comm` at `time`.
    #[cold]
    pub fn spawn(&mut self, slot: Slot, comm: CommId, time: Nanos, ranks: &Ranks, definitions: &Definitions) {
        let count = self.counts.entry((slot, comm)).or_default();
        *count += 1;
        let key = (comm, *count);
        if !self.children.contains_key(&key) {
            let children = self.next_job(time, ranks, definitions).unwrap_or_default();
            if children.is_empty() && self.last_birth >= time {
                self.relatives
                    .values_mut()
                    .for_each(|it| *it = Relatives { has_lost_count: true, ..Default::default() });
            }
            let members = weft_proto::schema::RankRun::unpack(&definitions.communicators[comm].members);
            let parents = Vec::from_iter(members.map(|rank| ranks.peer(slot, WorldRank(rank as i32))));
            children
                .iter()
                .flatten()
                .for_each(|&child| self.relatives.entry(child).or_default().parents = parents.clone());
            self.children.insert(key, children);
        }
        let (own, children) = (self.relatives.entry(slot).or_default(), &self.children[&key]);
        own.has_lost_count |= children.is_empty();
        own.children.extend(children.iter().filter(|_| !own.has_lost_count));
    }

    /// `peer` as it is, or [resolved](Self::resolve) if it is in another job.
    #[inline(always)]
    pub fn named(&self, slot: Option<Slot>, peer: WorldRank) -> WorldRank {
        if peer < WorldRank::UNKNOWN { self.resolve(slot, peer) } else { peer }
    }

    /// The [name](Ranks::foreign) of the rank that the one at `slot` calls `peer`, which is in another job.
    #[cold]
    pub fn resolve(&self, slot: Option<Slot>, peer: WorldRank) -> WorldRank {
        let found = slot.and_then(|slot| self.relatives.get(&slot)).and_then(|own| match peer.foreign()? {
            Foreign::Parent(index) => *own.parents.get(index as usize)?,
            Foreign::Child(index) => *own.children.get(index as usize)?,
        });
        found.map_or(WorldRank::UNKNOWN, Ranks::foreign)
    }
}
