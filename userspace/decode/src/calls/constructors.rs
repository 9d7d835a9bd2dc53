//! Works out a new communicator's members under uprobes, from the constructors' arguments on every member on this
//! host.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use weft_apis::{Abi, Arg, CommOp};
use weft_proto::schema::RankRun;
use weft_wire::mpi::{Group, Members};
use weft_wire::neighbors::Neighbors;
use weft_wire::note::CommOrigin;

use super::communicators::Comm;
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
pub struct PendingCommCreates {
    /// By the parent's key.
    arrivals: FxHashMap<u64, Vec<Arrival>>,
    /// By the parent's key and a member's world rank.
    results: FxHashMap<(u64, u32), Group>,
    /// By the job's key and a leader's world rank: its group, and the other leader.
    leaders: FxHashMap<(u64, u32), (Group, u32)>,
}

impl PendingCommCreates {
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

impl Mpi {
    pub(super) fn add(&mut self, shared: &mut Shared, out: &mut Output, handle: u64, comm: Comm) {
        let comm = self.define(shared, out, comm);
        self.comms.insert(handle, comm);
    }

    /// Tells the other members what this one brings to a constructor.
    pub(super) fn begin_constructor(
        &mut self,
        pending: &mut PendingCommCreates,
        op: CommOp,
        call: &Call,
    ) -> Option<()> {
        let parent = self.comm(call.get(Arg::Comm)?);
        let (world_rank, rank, size) = (self.placement.rank?, parent.rank?, parent.members.local.size()?);
        let (first, second) = (call.at(1) as i32, call.at(2) as i32);
        let mut arrive = |color, key, size| {
            pending.arrive(parent.key, size, Arrival { world_rank, color, key, rank }, op == CommOp::Merge)
        };
        match (op, &parent.members.remote) {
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
                pending.leaders.insert((self.job_key(), world_rank), (parent.members.local.clone(), other));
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
            // A group stays, since MPI hands out the same handle for it more than once.
            let freed = self.comms.remove(&old_handle(self.abi, call)?)?;
            return (freed.origin == CommOrigin::Made).then(|| self.lineages.free(freed.lineage));
        }
        let parent = call.get(Arg::Comm).map_or(&self.unknown, |handle| self.comm(handle)).clone();
        let deduced = self.deduce(&mut shared.pending, op, call, &parent).unwrap_or_default();
        let handle = new_handle(self.abi, call, returned, Arg::NewHandle)?;
        if !op.makes_communicator() {
            return self.groups.insert(handle, deduced.members.local).map(drop);
        }
        (handle != self.null_handle).then_some(())?;
        let lineage = self.lineages.make(op, parent.lineage, &deduced.members);
        self.add(shared, out, handle, Comm { lineage, origin: CommOrigin::Made, ..deduced });
        None
    }

    /// What the arguments say of the new communicator, or of the new group as its `local`.
    fn deduce(
        &self,
        pending: &mut PendingCommCreates,
        op: CommOp,
        call: &Call,
        parent: &Arc<Comm>,
    ) -> Option<Comm> {
        let group = |position| self.groups.get(&self.abi.handle(call.at(position)));
        let array = |position, length: u64| {
            Some(ints(call.memory(position))).filter(|values| values.len() as i32 == length as i32)
        };
        let intra = |local| Some(of_group(local)).filter(|_| parent.members.remote.is_none());
        match op {
            CommOp::Dup => Some(Comm::clone(parent)),
            CommOp::Group => Some(of_group(parent.members.local.clone())),
            CommOp::Split | CommOp::SplitType => intra(pending.leave(parent.key, self.placement.rank?)),
            CommOp::Merge => Some(of_group(pending.leave(parent.key, self.placement.rank?))),
            CommOp::Create | CommOp::CreateGroup => intra(group(1)?.clone()),
            CommOp::Graph(reorder) => {
                // Only `MPI_Dist_graph_create_adjacent` is told this member's own degrees.
                let degrees =
                    Neighbors::Graph { sources: call.at(1) as u32, destinations: call.at(4) as u32 };
                let neighbors = call.row.name.ends_with("_adjacent").then_some(degrees);
                let sources = Vec::from_iter(neighbors.iter().flat_map(|_| ints(call.memory(2))));
                let comm = Comm { neighbors, sources, ..intra(parent.members.local.clone())? };
                (call.at(reorder.into()) as i32 == 0).then_some(comm)
            }
            // Open MPI and MPICH keep the order of a grid even when allowed to change it. If another does
            // not, the program's own MPI_Comm_rank shows it, and the communicator becomes unknown.
            CommOp::Cart => {
                let periods = array(3, call.at(1))?.map(|is_periodic| is_periodic != 0);
                let dimensions: Vec<_> = array(2, call.at(1))?.zip(periods).collect();
                let size = dimensions.iter().try_fold(1i32, |size, (length, _)| size.checked_mul(*length))?;
                let local = Group::of(
                    (0..size.min(RankRun::MAX_RANKS as i32))
                        .map(|rank| parent.members.local.world_rank(rank)),
                );
                Some(Comm { dimensions, ..intra(local)? })
            }
            CommOp::CartSub => {
                sub_grid(parent, &ints(call.memory(1)).map(|kept| kept != 0).collect::<Vec<_>>())
            }
            CommOp::Inter => {
                let leader = parent.members.local.world_rank(call.at(1) as i32)?;
                let (_, other) = pending.leaders.get(&(self.job_key(), leader))?;
                let (remote, _) =
                    pending.leaders.get(&(self.job_key(), *other)).filter(|(_, back)| *back == leader)?;
                let mut comm = intra(parent.members.local.clone())?;
                comm.members.remote = Some(remote.clone());
                Some(comm)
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

fn of_group(local: Group) -> Comm {
    Comm { members: Members { local, remote: None }, ..Comm::default() }
}

/// The ranks of `grid` that share this one's place along every dimension that is not `kept`.
fn sub_grid(grid: &Comm, kept: &[bool]) -> Option<Comm> {
    let axes: Vec<_> = grid.dimensions.iter().copied().zip(kept.get(..grid.dimensions.len())?).collect();
    (!axes.is_empty() && axes.iter().all(|((length, _), _)| *length > 0)).then_some(())?;
    let fixed_place = |mut rank: i32| {
        let coordinates = axes.iter().rev().map(|&((length, _), kept)| {
            let coordinate = rank % length;
            rank /= length;
            if *kept { 0 } else { coordinate }
        });
        coordinates.collect::<Vec<_>>()
    };
    let own = fixed_place(grid.rank? as i32);
    let members = (0..grid.members.local.size()? as i32).filter(|rank| fixed_place(*rank) == own);
    let dimensions = axes.iter().filter(|(_, kept)| **kept).map(|(axis, _)| *axis).collect();
    Some(Comm { dimensions, ..of_group(Group::of(members.map(|rank| grid.members.local.world_rank(rank)))) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_split_orders_by_key_then_rank_and_needs_every_member() {
        let mut pending = PendingCommCreates::default();
        let mut arrive = |rank, color, key| {
            pending.arrive(7, 4, Arrival { world_rank: rank + 10, color, key, rank }, false)
        };
        [(0, 0, 5), (1, 1, 0), (2, 0, -1), (3, 0, 5), (0, 0, 0)]
            .into_iter()
            .for_each(|(rank, color, key)| arrive(rank, color, key));
        assert_eq!(pending.leave(7, 10).ranks(), [12, 10, 13]);
        assert_eq!(pending.leave(7, 11).ranks(), [11]);
        assert_eq!(pending.leave(7, 10), Group::Unknown);
    }

    #[test]
    fn a_grid_splits_into_rows_and_columns() {
        let grid = Comm {
            rank: Some(4),
            dimensions: vec![(2, false), (3, true)],
            ..of_group(Group::Leading(Some(6)))
        };
        assert_eq!(sub_grid(&grid, &[false, true]).unwrap().members.local.ranks(), [3, 4, 5]);
        assert_eq!(sub_grid(&grid, &[true, false]).unwrap().members.local.ranks(), [1, 4]);
    }
}
