//! What both lanes must work out alike about MPI: a communicator's identity, and a collective's bytes.

use std::collections::BTreeMap;
use std::sync::Arc;

use weft_apis::{Arg, CommOp, Shape};

/// The most ranks in a group.
pub const MAX_RANKS: usize = 1 << 24;
/// The stored form of `MPI_ANY_SOURCE`, or of no root.
pub const ANY_RANK: i32 = -1;
/// The stored form of a rank that is not known.
pub const UNKNOWN_RANK: i32 = -2;
/// The stored form of `MPI_ANY_TAG`.
pub const ANY_TAG: i32 = -1;
/// The stored form of a size that is not known.
pub const UNKNOWN_BYTES: u64 = u64::MAX;

/// The stored tags of the steps that are no probes. `weft_proto::step` describes them.
#[allow(missing_docs)]
pub mod step {
    pub const NEIGHBOUR: i32 = -2;
    pub const POST: i32 = -3;
    pub const START: i32 = -4;
    pub const COMPLETE: i32 = -5;
    pub const WAIT: i32 = -6;
    pub const LOCK_EXCLUSIVE: i32 = -7;
    pub const LOCK_SHARED: i32 = -8;
    pub const UNLOCK: i32 = -9;
}

/// The stored form of the parent, or else the child, with this `index` in another job.
pub fn foreign_rank(index: u32, is_parent: bool) -> i32 {
    -3 - (index & RANK_BITS) as i32 * 2 - i32::from(is_parent)
}

/// World ranks, in a communicator's or a group's order.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Group {
    /// Some member is not known, or is outside this job's world.
    #[default]
    Unknown,
    /// 0, 1, 2 and so on, with its size if that is known.
    Leading(Option<u32>),
    /// Any others.
    Listed(Arc<[u32]>),
}

impl Group {
    /// Unknown if any rank is.
    pub fn of(ranks: impl IntoIterator<Item = Option<u32>>) -> Self {
        match ranks.into_iter().collect::<Option<Vec<u32>>>() {
            None => Self::Unknown,
            Some(ranks) if ranks.iter().copied().eq(0..ranks.len() as u32) => {
                Self::Leading(Some(ranks.len() as u32))
            }
            Some(ranks) => Self::Listed(ranks.into()),
        }
    }

    /// How many members it has.
    #[inline]
    pub fn size(&self) -> Option<u32> {
        match self {
            Self::Unknown => None,
            Self::Leading(size) => *size,
            Self::Listed(ranks) => Some(ranks.len() as u32),
        }
    }

    /// The world rank of its member `rank`.
    #[inline(always)]
    pub fn world_rank(&self, rank: i32) -> Option<u32> {
        let rank = u32::try_from(rank).ok()?;
        match self {
            Self::Unknown => None,
            Self::Leading(size) => Some(rank).filter(|_| size.is_none_or(|size| rank < size)),
            Self::Listed(ranks) => ranks.get(rank as usize).copied(),
        }
    }

    /// The place of a world rank in the group.
    pub fn position(&self, world_rank: u32) -> Option<u32> {
        match self {
            Self::Listed(ranks) => {
                ranks.iter().position(|rank| *rank == world_rank).map(|position| position as u32)
            }
            _ => self.world_rank(world_rank as i32),
        }
    }

    /// Its members.
    pub fn ranks(&self) -> Vec<u32> {
        (0..self.size().unwrap_or(0)).filter_map(|rank| self.world_rank(rank as i32)).collect()
    }

    /// Its members as words: a first rank and a stride of 24 bits each, and a count of 16.
    pub fn runs(&self) -> Vec<u64> {
        let (ranks, mut runs) = (self.ranks(), Vec::new());
        let mut rest = &ranks[..];
        while let Some(&first) = rest.first() {
            let stride = rest.get(1).map_or(0, |second| second.wrapping_sub(first));
            let follows = |pair: &&[u32]| pair[1].wrapping_sub(pair[0]) == stride;
            let count = 1 + rest.windows(2).take(usize::from(u16::MAX) - 1).take_while(follows).count();
            runs.push(
                u64::from(first & RANK_BITS) | u64::from(stride & RANK_BITS) << 24 | (count as u64) << 48,
            );
            rest = &rest[count..];
        }
        runs
    }

    /// The ranks in one of [`Self::runs`].
    pub fn ranks_in(run: u64) -> impl Iterator<Item = u32> {
        let (first, stride) = (run as u32, (run >> 24) as u32);
        (0..(run >> 48) as u32).map(move |index| first.wrapping_add(index.wrapping_mul(stride)) & RANK_BITS)
    }
}

const RANK_BITS: u32 = MAX_RANKS as u32 - 1;

/// A communicator's one or two groups.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Members {
    /// The group that this process is in.
    pub local: Group,
    /// An inter-communicator's other group.
    pub remote: Option<Group>,
}

impl Members {
    /// Whether every member is known.
    pub fn are_known(&self) -> bool {
        self.local != Group::Unknown && self.remote != Some(Group::Unknown)
    }

    /// The stored form of the world rank of a peer.
    #[inline(always)]
    pub fn peer(&self, rank: i32) -> i32 {
        self.remote.as_ref().unwrap_or(&self.local).world_rank(rank).map_or(UNKNOWN_RANK, |rank| rank as i32)
    }

    /// The groups, in an order that both sides agree on.
    pub fn groups(&self) -> [Vec<u32>; 2] {
        let mut groups = [self.local.ranks(), self.remote.as_ref().map(Group::ranks).unwrap_or_default()];
        if self.remote.is_some() {
            groups.sort();
        }
        groups
    }

    fn hash(&self) -> u64 {
        mix(self.groups().map(|group| mix(group.into_iter().map(u64::from))))
    }
}

/// Mixes `values` into a key that is never 0. It gives the same result on every host.
pub fn mix(values: impl IntoIterator<Item = u64>) -> u64 {
    let step = |key: u64, value: u64| {
        let key = (key ^ value).wrapping_add(0x9e37_79b9_7f4a_7c15).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (key ^ key >> 29).wrapping_mul(0x94d0_49bb_1331_11eb).rotate_left(32)
    };
    values.into_iter().fold(1, step).max(1)
}

/// Gives each communicator of a job a lineage: a number that all its members arrive at on their own, from its
/// parent, its members, and how many like it were made before. 0 stands for none.
#[derive(Default)]
pub struct Lineages {
    /// By the parent's lineage and the hash of the members.
    made: BTreeMap<(u64, u64), u64>,
}

impl Lineages {
    /// The lineage of `MPI_COMM_WORLD`.
    pub const WORLD: u64 = 1;

    /// That of `MPI_COMM_SELF` on the world rank `rank`.
    pub fn of_self(rank: u32) -> u64 {
        mix([Self::WORLD, rank.into()])
    }

    /// That of a communicator whose constructor was not seen.
    pub fn of_earlier(members: &Members) -> u64 {
        mix([members.hash()])
    }

    /// That of a communicator that `op` has made from `parent`.
    pub fn make(&mut self, op: CommOp, parent: u64, members: &Members) -> u64 {
        let family = match op {
            CommOp::Dup => (parent, 0),
            // The two sides of a new inter-communicator have different parents.
            CommOp::Inter | CommOp::Opaque => (0, members.hash()),
            _ => (parent, members.hash()),
        };
        let siblings = self.made.entry(family).or_default();
        *siblings += 1;
        mix([family.0, family.1, *siblings])
    }

    /// A communicator from [`Self::make`] has been freed, so it will have no more children.
    pub fn free(&mut self, lineage: u64) {
        self.made.extract_if((lineage, 0)..=(lineage, u64::MAX), |_, _| lineage != 0).for_each(drop);
    }
}

/// Who waits for whom in a collective, in the trace's stored order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Pattern {
    Other,
    Barrier,
    OneToAll,
    AllToOne,
    AllToAll,
    Scan,
}

/// One member's part in a collective, in stored form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Collective {
    pub pattern: Pattern,
    pub root: i32,
    pub sent: u64,
    pub received: u64,
}

/// What a collective's arguments say.
#[derive(Clone, Copy)]
pub struct CollectiveArgs {
    /// The bytes of its send arguments, and whether its send buffer is `MPI_IN_PLACE`.
    pub send: (Option<u64>, bool),
    /// The same of its receive arguments.
    pub receive: (Option<u64>, bool),
    /// Its root in the communicator.
    pub root: Option<i32>,
}

impl Collective {
    /// A communicator's constructor, which moves none of the program's data.
    pub const CONSTRUCTOR: Self = Self { pattern: Pattern::AllToAll, root: ANY_RANK, sent: 0, received: 0 };

    /// A call that all members of a window or a file make. Any data that it moves is an event of its own.
    pub const ON_OBJECT: Self = Self { pattern: Pattern::Other, ..Self::CONSTRUCTOR };

    /// The part of the member `rank`. Bytes that stand in an array are left to [`Self::add_arrays`].
    #[inline(always)]
    pub fn new(shape: Shape, members: &Members, rank: Option<u32>, args: CollectiveArgs) -> Self {
        let CollectiveArgs { send, receive, root } = args;
        let own = if send.1 { receive.0 } else { send.0 };
        let each = if receive.1 { send.0 } else { receive.0 };
        let all = |bytes: Option<u64>| bytes?.checked_mul(members.local.size()?.into());
        let is_root = root.zip(rank).map(|(root, rank)| root == rank as i32);
        let by_role = |at_root, elsewhere| if is_root? { at_root } else { elsewhere };
        let none = Some(0);
        let (pattern, sent, received) = match shape {
            Shape::Barrier => (Pattern::Barrier, none, none),
            _ if members.remote.is_some() => (Pattern::Other, None, None),
            Shape::Neighbor => (Pattern::Other, None, None),
            Shape::Broadcast => (Pattern::OneToAll, by_role(own, none), by_role(none, own)),
            Shape::Scatter => (Pattern::OneToAll, by_role(all(own), none), each),
            Shape::Gather => (Pattern::AllToOne, own, by_role(all(each), none)),
            Shape::Reduce => (Pattern::AllToOne, own, by_role(own, none)),
            Shape::Allreduce => (Pattern::AllToAll, own, own),
            Shape::Allgather => (Pattern::AllToAll, own, all(each)),
            Shape::Alltoall => (Pattern::AllToAll, all(own), all(each)),
            Shape::ReduceScatter => (Pattern::AllToAll, all(own), own),
            Shape::Scan => (Pattern::Scan, own, own),
        };
        Self {
            pattern,
            root: root.map_or(ANY_RANK, |root| members.peer(root)),
            sent: sent.unwrap_or(UNKNOWN_BYTES),
            received: received.unwrap_or(UNKNOWN_BYTES),
        }
    }

    /// Fills in the bytes of a collective that has arrays with an entry for each rank. `entry` gives the bytes that
    /// [`Arg::Counts`] or [`Arg::RecvCounts`] has for one. It is asked only for arrays that MPI reads on this `rank`:
    /// the others may point anywhere.
    pub fn add_arrays(
        &mut self,
        shape: Shape,
        members: &Members,
        rank: Option<u32>,
        args: CollectiveArgs,
        mut entry: impl FnMut(Arg, usize) -> Option<u64>,
    ) {
        let (Some(size), Some(rank), None) = (members.local.size(), rank, &members.remote) else { return };
        let (everyone, own) = (|| 0..size as usize, || rank as usize..rank as usize + 1);
        let mut sum = |array, mut ranks: std::ops::Range<usize>| {
            ranks.try_fold(0u64, |sum, rank| sum.checked_add(entry(array, rank)?)).unwrap_or(UNKNOWN_BYTES)
        };
        let (is_root, sends_in_place) = (args.root == Some(rank as i32), args.send.1);
        match shape {
            Shape::Scatter if is_root => {
                self.sent = sum(Arg::Counts, everyone());
                if args.receive.1 {
                    self.received = sum(Arg::Counts, own());
                }
            }
            Shape::Gather | Shape::Allgather if is_root || shape == Shape::Allgather => {
                self.received = sum(Arg::RecvCounts, everyone());
                if sends_in_place {
                    self.sent = sum(Arg::RecvCounts, own());
                }
            }
            Shape::Alltoall => {
                self.received = sum(Arg::RecvCounts, everyone());
                self.sent = if sends_in_place { self.received } else { sum(Arg::Counts, everyone()) };
            }
            Shape::ReduceScatter => {
                (self.sent, self.received) = (sum(Arg::RecvCounts, everyone()), sum(Arg::RecvCounts, own()));
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_give_back_any_group_and_a_regular_one_is_short() {
        let regular: Vec<u32> = (0..200_000).rev().map(|rank| rank * 3).collect();
        for (ranks, most) in [(vec![7], 1), (vec![5, 1, 2, 3, 9, 16_000_000, 0], 4), (regular, 4)] {
            let runs = Group::of(ranks.iter().copied().map(Some)).runs();
            assert!(runs.len() <= most, "{runs:?}");
            assert!(runs.into_iter().flat_map(Group::ranks_in).eq(ranks));
        }
    }

    #[test]
    fn a_freed_communicator_leaves_nothing_behind_and_its_successor_differs() {
        let (mut lineages, mut seen) = (Lineages::default(), std::collections::HashSet::new());
        for _ in 0..100 {
            let parent = lineages.make(CommOp::Dup, Lineages::WORLD, &Members::default());
            assert!(
                seen.insert(parent) && seen.insert(lineages.make(CommOp::Dup, parent, &Members::default()))
            );
            lineages.free(parent);
        }
        assert_eq!(lineages.made.len(), 1);
    }
}
