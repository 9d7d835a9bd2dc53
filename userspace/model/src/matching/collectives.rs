//! Matches MPI collectives: the n-th on a communicator is the same operation on all its members.
//!
//! After a gap the counts are unknown, and the communicator is unsynced. Counting starts again at a
//! synchronising collective that all members enter with no member leaving one in between: then none of
//! them can still be in an older one.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use weft_proto::schema::RankRun;
use weft_proto::{CommId, FunctionId, Pattern, RequestId, Role, WorldRank};

use super::messages::Context;
use super::ranks::Slot;
use crate::in_use::InUse;
use crate::output::*;
use crate::reorder::{ReorderBuffer, SyncId};

/// A communicator with more places than this in unfinished collectives has lost a member.
const MAX_PLACES: usize = 1 << 20;

/// One member's call, as it starts.
pub(crate) struct Start {
    pub origin: Origin,
    /// None for `MPI_Finalize`.
    pub comm: CommId,
    pub pattern: Pattern,
    pub root: WorldRank,
    pub bytes: u64,
    pub blocking: bool,
}

/// One member's place in a collective.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    group: usize,
    generation: u32,
    epoch: u64,
    sequence: u64,
    member: usize,
    /// The root's index among the members.
    root: Option<usize>,
    bytes: u64,
}

struct Instance {
    function: FunctionId,
    pattern: Pattern,
    /// The role of a call on a window or a file, which may or may not hold its members until all have come.
    on_object: Option<Role>,
    /// In communicator order. The thread is none until the member arrives.
    members: Vec<Origin>,
    absent: usize,
    /// Members that have not finished with it.
    unfinished: usize,
    latest: Point,
    /// For a scan, the latest arrival up to each member, as far as all have arrived.
    prefix: Vec<Point>,
    source: Source,
    held: Vec<(Place, SyncId)>,
}

impl Instance {
    /// Gives a call with no fixed pattern what it needed. It cannot have waited for a member that came after it left.
    #[inline(never)]
    fn depend_on_arrived(&self, sources: &[usize], sync: SyncId, buffer: &mut ReorderBuffer) {
        let Some(pending) = buffer.pending(sync) else { return };
        let Some(role) = self.on_object else {
            let arrived =
                sources.iter().map(|&member| self.members[member].point()).filter(|it| it.thread.is_some());
            return pending
                .needs
                .extend(arrived.map(|met| Dependency::on_thread(WaitKind::LateSender, met, 0)));
        };
        if self.absent == 0 {
            pending.needs.push(Dependency {
                kind: WaitKind::WaitAtNxn,
                met: self.latest,
                source: self.source,
                bytes: 0,
            });
            // The rest of the call is the file system's time, which no faster network would save.
            if role == Role::FileIo {
                pending.to = self.latest.time.clamp(pending.from, pending.to);
            }
        }
    }

    /// What the member waits for, or `Err` if that has not happened yet.
    #[inline(always)]
    fn need(&self, place: &Place, comm: CommId) -> Result<Option<Dependency>, ()> {
        let all = |kind| (self.absent == 0).then_some((kind, self.latest, self.source));
        let (kind, met, source) = match (self.pattern, place.root) {
            (Pattern::Barrier, _) if !comm.is_some() => all(WaitKind::WaitAtFinalize),
            (Pattern::Barrier, _) => all(WaitKind::WaitAtBarrier),
            (Pattern::AllToAll, _) => all(WaitKind::WaitAtNxn),
            (Pattern::AllToOne, Some(root)) if root == place.member => all(WaitKind::EarlyReduce),
            (Pattern::OneToAll, Some(root)) if root != place.member => Some(self.members[root].point())
                .filter(|root| root.thread.is_some())
                .map(|root| (WaitKind::LateBroadcast, root, Source::Thread)),
            (Pattern::Scan, _) => {
                self.prefix.get(place.member).map(|&latest| (WaitKind::EarlyScan, latest, Source::Thread))
            }
            _ => return Ok(None),
        }
        .ok_or(())?;
        Ok(Some(Dependency { kind, met, source, bytes: place.bytes }))
    }
}

#[derive(Default)]
struct Group {
    /// Counts the groups that have had its index before it.
    generation: u32,
    comm: CommId,
    ambiguous: bool,
    /// Only the members that the trace holds.
    members: Vec<WorldRank>,
    index: FxHashMap<Slot, usize>,
    /// Each member's epoch, and its count of collectives in it.
    counts: Vec<(u64, u64)>,
    epoch: u64,
    unsynced: bool,
    /// The sequence number of the first instance.
    first: u64,
    instances: VecDeque<Instance>,
    /// For each member, those that its neighbourhood collectives receive from.
    sources: Vec<Vec<usize>>,
}

impl Group {
    #[cold]
    fn lose_count(&mut self, buffer: &mut ReorderBuffer) {
        self.instances
            .drain(..)
            .flat_map(|instance| instance.held)
            .for_each(|(_, sync)| buffer.release(sync));
        (self.epoch, self.first, self.unsynced) = (self.epoch + 1, 0, true);
    }

    fn sequence(&self, member: usize) -> u64 {
        let (epoch, count) = self.counts[member];
        if epoch == self.epoch { count } else { 0 }
    }

    fn at(&self, place: &Place) -> Option<usize> {
        let index = place.sequence.checked_sub(self.first)? as usize;
        (place.generation == self.generation && place.epoch == self.epoch && index < self.instances.len())
            .then_some(index)
    }
}

/// A rank's membership of a group.
#[derive(Clone, Copy)]
struct Seat {
    group: usize,
    generation: u32,
    member: usize,
}

#[derive(Default)]
pub(crate) struct Collectives {
    groups: Vec<Group>,
    /// The indices of removed groups, which new ones reuse.
    free: Vec<usize>,
    /// The groups of each job, by communicator.
    by_job: FxHashMap<u32, FxHashMap<CommId, usize>>,
    /// For each slot, the group of its last collective.
    seats: Vec<Option<Seat>>,
    requests: FxHashMap<(Slot, RequestId), Place>,
    /// For each slot, the call that is about to start a neighbourhood collective, and its sources so far.
    sources: FxHashMap<Slot, (Point, Vec<Slot>)>,
    spare_members: Vec<Origin>,
    pub unmatched: u64,
}

impl Collectives {
    #[inline(never)]
    fn group(&mut self, slot: Slot, comm: CommId, context: &Context) -> usize {
        let (ranks, job) = (&*context.ranks, context.ranks.all[slot].job);
        *self.by_job.entry(job).or_default().entry(comm).or_insert_with(|| {
            let definition = &context.definitions.communicators[comm];
            let mut group = Group { comm, ambiguous: definition.ambiguous, ..Default::default() };
            let listed = RankRun::unpack(&definition.members).chain(RankRun::unpack(&definition.remote));
            let slots: Vec<_> = match comm.is_some() {
                true => listed.filter_map(|rank| ranks.peer(slot, WorldRank(rank as i32))).collect(),
                false => (0..ranks.all.len()).filter(|&slot| ranks.all[slot].job == job).collect(),
            };
            for slot in slots {
                group.index.entry(slot).or_insert_with(|| {
                    group.members.push(ranks.all[slot].world);
                    group.members.len() - 1
                });
                group.unsynced |= ranks.all[slot].uncertain && comm.is_some();
            }
            group.counts = vec![(0, 0); group.members.len()];
            let index = self.free.pop().unwrap_or(self.groups.len());
            let vacant = crate::grown(&mut self.groups, index);
            *vacant = Group { generation: vacant.generation, ..group };
            index
        })
    }

    #[inline(always)]
    fn seat(&mut self, slot: Slot, comm: CommId, context: &Context) -> Option<Seat> {
        let is_current = |seat: &Seat| {
            let group = &self.groups[seat.group];
            (group.comm, group.generation) == (comm, seat.generation)
        };
        self.seats.get(slot).copied().flatten().filter(is_current).or_else(|| {
            let group = self.group(slot, comm, context);
            let Group { generation, ref index, .. } = self.groups[group];
            Some(*crate::grown(&mut self.seats, slot).insert(Seat {
                group,
                generation,
                member: *index.get(&slot)?,
            }))
        })
    }

    #[inline(always)]
    pub fn start(&mut self, slot: Slot, start: &Start, context: &mut Context) -> Option<Place> {
        let Some(Seat { group: index, member, .. }) = self.seat(slot, start.comm, context) else {
            self.unmatched += 1;
            return None;
        };
        let (group, buffer) = (&mut self.groups[index], &mut *context.buffer);
        let size = group.members.len();
        let expected = group.instances.get((group.sequence(member) - group.first) as usize);
        let differs = expected.is_some_and(|other| {
            other.pattern != start.pattern
                || (group.ambiguous || group.unsynced) && other.function != start.origin.function
        });
        let mut on_object = None;
        if start.pattern == Pattern::Other {
            std::hint::cold_path();
            let role = context.definitions.functions[start.origin.function].role();
            on_object = matches!(role, Role::OneSided | Role::FileIo).then_some(role);
            if let Some((_, slots)) = self.sources.remove(&slot) {
                let members = slots.iter().filter_map(|slot| group.index.get(slot).copied());
                *crate::grown(&mut group.sources, member) =
                    members.filter(|&other| other != member).collect();
            }
        }
        let meets_all = matches!(start.pattern, Pattern::Barrier | Pattern::AllToAll) || on_object.is_some();
        let resynchronises = start.blocking && meets_all;
        let crowded = group.instances.len() * size.max(8) > MAX_PLACES;
        if differs || crowded || group.unsynced && (!resynchronises || group.sequence(member) > 0) {
            group.lose_count(buffer);
        }
        let root =
            start.root.known().and_then(|_| group.index.get(&context.ranks.peer(slot, start.root)?).copied());
        let sequence = group.sequence(member);
        let Group { generation, epoch, .. } = *group;
        let place = Place { group: index, generation, epoch, sequence, member, root, bytes: start.bytes };
        if group.unsynced && !resynchronises {
            return Some(Place { epoch: u64::MAX, ..place });
        }
        group.counts[member] = (group.epoch, sequence + 1);
        let at = (sequence - group.first) as usize;
        if at == group.instances.len() {
            let mut members = std::mem::take(&mut self.spare_members);
            members.clear();
            members.resize(size, Origin::default());
            group.instances.push_back(Instance {
                function: start.origin.function,
                pattern: start.pattern,
                on_object,
                members,
                absent: size,
                unfinished: size,
                latest: Point::default(),
                prefix: Vec::new(),
                source: Source::Thread,
                held: Vec::new(),
            });
        }
        let instance = &mut group.instances[at];
        instance.members[member] = start.origin;
        instance.absent -= 1;
        instance.latest = instance.latest.max(start.origin.point());
        while start.pattern == Pattern::Scan
            && let Some(next) =
                instance.members.get(instance.prefix.len()).filter(|next| next.thread.is_some())
        {
            instance.prefix.push(next.point().max(instance.prefix.last().copied().unwrap_or_default()));
        }
        if instance.absent == 0 {
            // The held intervals go out before the collective does, so they name its last member instead.
            for (place, sync) in std::mem::take(&mut instance.held) {
                if let Ok(Some(need)) = instance.need(&place, group.comm) {
                    buffer.depend(sync, need);
                }
                buffer.release(sync);
            }
            let is_together = instance.on_object.is_some() && instance.unfinished == size;
            let pattern = if is_together { Pattern::AllToAll } else { start.pattern };
            instance.source = buffer.collective(group.comm, pattern, instance.members.iter().copied());
            group.unsynced = false;
        }
        Some(place)
    }

    /// Ends a member's part, in the call of `sync`.
    #[inline(always)]
    pub fn finish(&mut self, place: &Place, sync: SyncId, buffer: &mut ReorderBuffer) {
        let group = &mut self.groups[place.group];
        if group.unsynced && group.generation == place.generation {
            group.lose_count(buffer);
        }
        let Some(at) = group.at(place) else {
            self.unmatched += 1;
            return;
        };
        let instance = &mut group.instances[at];
        instance.unfinished -= 1;
        if instance.pattern == Pattern::Other {
            instance.depend_on_arrived(
                group.sources.get(place.member).map_or(&[], Vec::as_slice),
                sync,
                buffer,
            );
        }
        match instance.need(place, group.comm) {
            Ok(Some(need)) => buffer.depend(sync, need),
            Ok(None) => {}
            Err(()) => {
                buffer.hold(sync);
                instance.held.push((*place, sync));
            }
        }
        if instance.unfinished > 0 {
            return;
        }
        while let Some(instance) = group.instances.front_mut().filter(|instance| instance.unfinished == 0) {
            self.spare_members = std::mem::take(&mut instance.members);
            group.instances.pop_front();
            group.first += 1;
        }
    }

    /// The neighbourhood collective that the rank at `slot` starts in `call` receives from `source`.
    pub fn add_source(&mut self, slot: Slot, call: Point, source: Option<Slot>) {
        let (own, sources) = self.sources.entry(slot).or_default();
        if std::mem::replace(own, call) != call {
            sources.clear();
        }
        sources.extend(source);
    }

    pub fn remember(&mut self, slot: Slot, request: RequestId, place: Place) {
        if self.requests.len() > MAX_PLACES {
            self.requests.clear();
        }
        self.requests.insert((slot, request), place);
    }

    pub fn recall(&mut self, slot: Slot, request: RequestId) -> Option<Place> {
        self.requests.remove(&(slot, request))
    }

    /// The rank may have made collective calls unseen.
    pub fn gap(&mut self, slot: Slot, buffer: &mut ReorderBuffer) {
        let joined =
            self.groups.iter_mut().filter(|group| group.comm.is_some() && group.index.contains_key(&slot));
        joined.for_each(|group| group.lose_count(buffer));
    }

    fn remove_group(&mut self, index: usize, buffer: &mut ReorderBuffer) {
        let group = &mut self.groups[index];
        group.lose_count(buffer);
        *group = Group { generation: group.generation.wrapping_add(1), ..Default::default() };
        self.free.push(index);
    }

    /// Removes a communicator's groups. The calls that have returned from an incomplete collective count as
    /// unmatched now, and the others when they return.
    pub fn remove_communicator(&mut self, comm: CommId, buffer: &mut ReorderBuffer) {
        let indices: Vec<_> = self.by_job.values_mut().filter_map(|groups| groups.remove(&comm)).collect();
        for index in indices {
            let incomplete = self.groups[index].instances.iter().filter(|instance| instance.absent > 0);
            let returned = incomplete.map(|instance| instance.members.len() - instance.unfinished);
            self.unmatched += returned.sum::<usize>() as u64;
            self.remove_group(index, buffer);
        }
    }

    /// Removes all of a job, whose ranks had the sorted `slots`.
    pub fn remove_job(&mut self, job: u32, slots: &[Slot], buffer: &mut ReorderBuffer) {
        let groups = self.by_job.remove(&job).unwrap_or_default();
        groups.into_values().for_each(|index| self.remove_group(index, buffer));
        self.requests.retain(|(slot, _), _| slots.binary_search(slot).is_err());
    }

    /// Adds the ids that the unfinished collectives name.
    pub fn mark(&self, used: &mut InUse) {
        for group in self.groups.iter().filter(|group| !group.instances.is_empty()) {
            used.communicators.insert(group.comm);
            let arrivals = group.instances.iter().flat_map(|instance| &instance.members);
            used.threads.extend(arrivals.map(|arrival| arrival.thread));
        }
    }

    /// Each member's call in a communicator's first incomplete collective, with some of the ranks that are absent.
    pub fn open(&self) -> impl Iterator<Item = (Origin, WorldRank, bool)> {
        const NAMED: usize = 16;
        let first = self
            .groups
            .iter()
            .filter_map(|group| Some((group, group.instances.iter().find(|it| it.absent > 0)?)));
        first.flat_map(|(group, instance)| {
            let absent =
                instance.members.iter().zip(&group.members).filter(|(call, _)| !call.thread.is_some());
            let arrived = instance.members.iter().filter(|call| call.thread.is_some());
            absent
                .take(NAMED)
                .flat_map(move |(_, &rank)| arrived.clone().map(move |&call| (call, rank, false)))
        })
    }

    /// The members that the one at `place` still awaits.
    pub fn awaited(&self, place: &Place) -> Vec<WorldRank> {
        let group = &self.groups[place.group];
        let Some(instance) = group.at(place).map(|at| &group.instances[at]) else { return Vec::new() };
        let matters = |member: usize| match instance.pattern {
            Pattern::OneToAll => place.root == Some(member),
            Pattern::Scan => member < place.member,
            _ => true,
        };
        let absent =
            instance.members.iter().enumerate().filter(|(i, at)| !at.thread.is_some() && matters(*i));
        absent.map(|(member, _)| group.members[member]).collect()
    }

    pub fn requests(&self, slot: Slot) -> impl Iterator<Item = &Place> {
        self.requests.iter().filter(move |((owner, _), _)| *owner == slot).map(|(_, place)| place)
    }
}
