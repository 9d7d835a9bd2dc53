//! Works out a new communicator's members. The inline lane is told them; uprobes have only the
//! constructors' arguments, from every member on this host.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use weft_apis::{Abi, Arg, CommOp};
use weft_ebpf_probes::raw::{Record, as_bytes};
use weft_proto::schema::RankRun;

use super::communicators::{Comm, Group, mix};
use super::mpi::{Mpi, new_handle, old_handle};
use super::{Call, Returned, Shared, ints};
use crate::output::Output;

/// One member's arguments to a split.
#[derive(Clone, Copy)]
struct Arrival {
    world_rank: u32,
    color: i32,
    key: i32,
    rank: u32,
}

/// What members have told one another in constructors that are under way. No member leaves one before all
/// have entered it, so each communicator has one at a time.
#[derive(Default)]
pub struct Meetings {
    /// By the parent's key.
    arrivals: FxHashMap<u64, Vec<Arrival>>,
    /// By the parent's key and a member's world rank.
    results: FxHashMap<(u64, u32), Group>,
    /// By the job's key and a leader's world rank: its group, and the other leader.
    leaders: FxHashMap<(u64, u32), (Group, u32)>,
}

impl Meetings {
    fn arrive(&mut self, parent: u64, size: u32, arrival: Arrival, needs_two_keys: bool) {
        let arrivals = self.arrivals.entry(parent).or_default();
        arrivals.retain(|earlier| earlier.world_rank != arrival.world_rank);
        arrivals.push(arrival);
        if arrivals.len() < size as usize {
            return;
        }
        let mut arrivals = self.arrivals.remove(&parent).unwrap_or_default();
        arrivals.sort_by_key(|arrival| (arrival.color, arrival.key, arrival.rank));
        for part in arrivals.chunk_by(|a, b| a.color == b.color) {
            let is_open = needs_two_keys && part.iter().all(|arrival| arrival.key == part[0].key);
            let group = if is_open {
                Group::Unknown
            } else {
                Group::of(part.iter().map(|arrival| Some(arrival.world_rank)))
            };
            self.results.extend(part.iter().map(|arrival| ((parent, arrival.world_rank), group.clone())));
        }
    }

    fn leave(&mut self, parent: u64, world_rank: u32) -> Group {
        self.results.remove(&(parent, world_rank)).unwrap_or_else(|| {
            // Some member went unseen, so what the others brought must not count towards the next one.
            self.arrivals.remove(&parent);
            Group::Unknown
        })
    }
}

/// A communicator's members as the library gave them, which may take several records.
#[derive(Default)]
pub struct Description {
    size: usize,
    remote_size: usize,
    ranks: Vec<i32>,
}

impl Description {
    fn groups(&self) -> Option<(Group, Option<Group>)> {
        let group = |ranks: &[i32]| Group::of(ranks.iter().map(|rank| u32::try_from(*rank).ok()));
        let (local, remote) = self.ranks.get(..self.size + self.remote_size)?.split_at(self.size);
        (self.size > 0).then(|| (group(local), (!remote.is_empty()).then(|| group(remote))))
    }
}

impl Mpi {
    /// Takes a `COMMUNICATOR` record.
    pub(super) fn described(&mut self, shared: &mut Shared, out: &mut Output, record: &Record) {
        let [size, remote_size] = [1, 2].map(|index| (record.word(index) as usize).min(RankRun::MAX_RANKS));
        let handle = record.word(0);
        let description = self.descriptions.entry(handle).or_default();
        if description.groups().is_some()
            || (description.size, description.remote_size) != (size, remote_size)
        {
            *description = Description { size, remote_size, ranks: Vec::new() };
        }
        description.ranks.extend(
            ints(as_bytes(record.rest(3))).take((size + remote_size).saturating_sub(description.ranks.len())),
        );
        let Some((local, remote)) = description.groups().filter(|_| record.head.extra != 0) else { return };
        self.descriptions.remove(&handle);
        if handle == self.world_handle {
            self.learn(shared, out, None, local.size());
        } else if self.comm(handle).key == 0 {
            let mut comm = Comm { local, remote, ambiguous: true, ..Comm::default() };
            comm.key = mix([self.job_key, members_key(&comm)]);
            self.add(shared, out, handle, comm);
        }
    }

    pub(super) fn add(&mut self, shared: &mut Shared, out: &mut Output, handle: u64, comm: Comm) {
        let rank = self.placement.rank.and_then(|rank| comm.local.position(rank));
        self.set_comm(handle, Some(shared.communicators.define(out, Comm { rank, ..comm })));
    }

    /// Tells the other members what this one brings to a constructor.
    pub(super) fn begin_constructor(
        &mut self,
        meetings: &mut Meetings,
        op: CommOp,
        call: &Call,
    ) -> Option<()> {
        let parent = self.comm(call.get(Arg::Comm)?);
        let (world_rank, rank, size) = (self.placement.rank?, parent.rank?, parent.local.size()?);
        let (first, second) = (call.at(1) as i32, call.at(2) as i32);
        let mut arrive = |color, key, size| {
            meetings.arrive(parent.key, size, Arrival { world_rank, color, key, rank }, op == CommOp::Merge)
        };
        match (op, &parent.remote) {
            (CommOp::Split, None) => arrive(first, second, size),
            // All that are seen here share this host.
            (CommOp::SplitType, None)
                if [self.abi.shared_memory_split(), Abi::UNDEFINED].contains(&first) =>
            {
                arrive(first, second, size)
            }
            (CommOp::Merge, Some(remote)) => arrive(0, (first != 0).into(), size + remote.size()?),
            (CommOp::Inter, None) if first == rank as i32 => {
                let other = self.comm(call.at(2)).peer(call.at(3) as i32).known()?;
                meetings.leaders.insert((self.job_key, world_rank), (parent.local.clone(), other));
            }
            _ => {}
        }
        None
    }

    /// Follows a call that made or freed a communicator or a group.
    pub(super) fn end_constructor(
        &mut self,
        shared: &mut Shared,
        out: &mut Output,
        op: CommOp,
        call: &Call,
        returned: &Returned,
    ) -> Option<()> {
        if op == CommOp::Free {
            return old_handle(self.abi, call).map(|handle| self.set_comm(handle, None));
        }
        let parent = call.get(Arg::Comm).map_or(&self.unknown, |handle| self.comm(handle)).clone();
        let deduced = self.deduce(&mut shared.meetings, op, call, &parent).unwrap_or_default();
        let handle = new_handle(self.abi, call, returned, Arg::NewHandle)?;
        if !op.makes_communicator() {
            return self.groups.insert(handle, deduced.local).map(drop);
        }
        (handle != self.null_handle).then_some(())?;
        let mut comm = match self.descriptions.remove(&handle).and_then(|it| it.groups()) {
            Some((local, remote)) => Comm { local, remote, ..deduced },
            None => deduced,
        };
        // The two sides of a new inter-communicator have different parents.
        let has_common_parent = !matches!(op, CommOp::Inter | CommOp::Opaque) && parent.key != 0;
        let members = if op == CommOp::Dup { 0 } else { members_key(&comm) };
        let family = mix([if has_common_parent { parent.key } else { self.job_key }, members]);
        let siblings = self.made.entry(family).or_default();
        *siblings += 1;
        (comm.key, comm.name, comm.ambiguous) = (mix([family, *siblings]), "", false);
        self.add(shared, out, handle, comm);
        None
    }

    /// What the arguments say of the new communicator, or of the new group as its `local`.
    fn deduce(&self, meetings: &mut Meetings, op: CommOp, call: &Call, parent: &Arc<Comm>) -> Option<Comm> {
        let group = |position| self.groups.get(&self.abi.handle(call.at(position)));
        let array = |position, length: u64| {
            Some(ints(call.memory(position))).filter(|values| values.len() as i32 == length as i32)
        };
        let intra = |local| Some(Comm { local, ..Comm::default() }).filter(|_| parent.remote.is_none());
        match op {
            CommOp::Dup => Some(Comm::clone(parent)),
            CommOp::Group => Some(Comm { local: parent.local.clone(), ..Comm::default() }),
            CommOp::Split | CommOp::SplitType => intra(meetings.leave(parent.key, self.placement.rank?)),
            CommOp::Merge => {
                Some(Comm { local: meetings.leave(parent.key, self.placement.rank?), ..Comm::default() })
            }
            CommOp::Create | CommOp::CreateGroup => intra(group(1)?.clone()),
            CommOp::Graph(reorder) => {
                intra(parent.local.clone()).filter(|_| call.at(reorder.into()) as i32 == 0)
            }
            // Open MPI and MPICH keep the order of a grid even when allowed to change it. If another does
            // not, the program's own MPI_Comm_rank shows it, and the communicator becomes unknown.
            CommOp::Cart => {
                let dimensions: Vec<_> = array(2, call.at(1))?.collect();
                let size = dimensions.iter().try_fold(1i32, |size, length| size.checked_mul(*length))?;
                let local = Group::of(
                    (0..size.min(RankRun::MAX_RANKS as i32)).map(|rank| parent.local.world_rank(rank)),
                );
                Some(Comm { dimensions, ..intra(local)? })
            }
            CommOp::CartSub => {
                sub_grid(parent, &ints(call.memory(1)).map(|kept| kept != 0).collect::<Vec<_>>())
            }
            CommOp::Inter => {
                let leader = parent.local.world_rank(call.at(1) as i32)?;
                let (_, other) = meetings.leaders.get(&(self.job_key, leader))?;
                let (remote, _) =
                    meetings.leaders.get(&(self.job_key, *other)).filter(|(_, back)| *back == leader)?;
                Some(Comm { remote: Some(remote.clone()), ..intra(parent.local.clone())? })
            }
            CommOp::Include => {
                let old = group(0)?;
                intra(Group::of(array(2, call.at(1))?.map(|rank| old.world_rank(rank))))
            }
            CommOp::Exclude => {
                let (old, excluded) = (group(0)?, array(2, call.at(1))?);
                let kept = (0..old.size()? as i32).filter(|rank| excluded.clone().all(|out| out != *rank));
                intra(Group::of(kept.map(|rank| old.world_rank(rank))))
            }
            CommOp::Opaque | CommOp::OpaqueGroup | CommOp::Free => None,
        }
    }
}

fn members_key(comm: &Comm) -> u64 {
    mix(comm.groups().map(|group| mix(group.into_iter().map(u64::from))))
}

/// The ranks of `grid` that share this one's place along every dimension that is not `kept`.
fn sub_grid(grid: &Comm, kept: &[bool]) -> Option<Comm> {
    let axes: Vec<_> = grid.dimensions.iter().copied().zip(kept.get(..grid.dimensions.len())?).collect();
    (!axes.is_empty() && axes.iter().all(|(length, _)| *length > 0)).then_some(())?;
    let fixed_place = |mut rank: i32| {
        let coordinates = axes.iter().rev().map(|&(length, kept)| {
            let coordinate = rank % length;
            rank /= length;
            if *kept { 0 } else { coordinate }
        });
        coordinates.collect::<Vec<_>>()
    };
    let own = fixed_place(grid.rank? as i32);
    let members = (0..grid.local.size()? as i32).filter(|rank| fixed_place(*rank) == own);
    let dimensions = axes.iter().filter(|(_, kept)| **kept).map(|(length, _)| *length).collect();
    Some(Comm {
        local: Group::of(members.map(|rank| grid.local.world_rank(rank))),
        dimensions,
        ..Comm::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_split_orders_by_key_then_rank_and_needs_every_member() {
        let mut meetings = Meetings::default();
        let mut arrive = |rank, color, key| {
            meetings.arrive(7, 4, Arrival { world_rank: rank + 10, color, key, rank }, false)
        };
        [(0, 0, 5), (1, 1, 0), (2, 0, -1), (3, 0, 5), (0, 0, 0)]
            .into_iter()
            .for_each(|(rank, color, key)| arrive(rank, color, key));
        assert_eq!(meetings.leave(7, 10).ranks(), [12, 10, 13]);
        assert_eq!(meetings.leave(7, 11).ranks(), [11]);
        assert_eq!(meetings.leave(7, 10), Group::Unknown);
    }

    #[test]
    fn a_grid_splits_into_rows_and_columns() {
        let grid =
            Comm { local: Group::Leading(Some(6)), rank: Some(4), dimensions: vec![2, 3], ..Comm::default() };
        assert_eq!(sub_grid(&grid, &[false, true]).unwrap().local.ranks(), [3, 4, 5]);
        assert_eq!(sub_grid(&grid, &[true, false]).unwrap().local.ranks(), [1, 4]);
    }
}
