//! Communicators, each with a key that all its members arrive at on their own.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use weft_proto::schema::{self, RankRun};
use weft_proto::{CommId, WorldRank};
use weft_wire::mpi::Members;
use weft_wire::neighbors::Neighbors;
use weft_wire::note::CommOrigin;

use crate::output::Output;

/// A communicator, as one member sees it.
#[derive(Clone, Debug, Default)]
pub struct Comm {
    pub id: CommId,
    /// Tells it from all others of its job. 0 if nothing is known of it.
    pub lineage: u64,
    /// The same among all jobs.
    pub key: u64,
    pub members: Members,
    /// This process's rank in it.
    pub rank: Option<u32>,
    /// Its Cartesian grid: each dimension's length, and whether that is periodic.
    pub dimensions: Vec<(i32, bool)>,
    pub neighbors: Option<Neighbors>,
    /// The ranks that its neighbourhood collectives receive from.
    pub sources: Vec<i32>,
    pub origin: CommOrigin,
    /// It is `MPI_COMM_WORLD` or a duplicate of that, so its ranks are the world's.
    pub is_like_world: bool,
    /// Its id is in use for as long as any member holds this.
    pub _lease: Arc<()>,
}

impl Comm {
    /// The world rank of a peer.
    #[inline]
    pub fn peer(&self, rank: i32) -> WorldRank {
        WorldRank(self.members.peer(rank))
    }
}

struct Defined {
    id: CommId,
    has_members: bool,
    lease: Arc<()>,
}

/// The communicators that the file defines and that are still in use, by key.
#[derive(Default)]
pub struct Registry(FxHashMap<u64, Defined>);

impl Registry {
    /// Gives `comm` its id.
    pub fn define(&mut self, out: &mut Output, mut comm: Comm) -> Arc<Comm> {
        if !comm.members.are_known() {
            comm = Comm::default();
        }
        let (has_members, mut is_new) = (comm.members.local.size().is_some(), false);
        let defined = self.0.entry(comm.key).or_insert_with(|| {
            is_new = true;
            Defined { id: out.new_id(), has_members, lease: Arc::default() }
        });
        if is_new || has_members && !std::mem::replace(&mut defined.has_members, true) {
            let [members, remote] = comm.members.groups().map(|group| RankRun::pack(&group));
            let name = match comm.origin {
                CommOrigin::World => "MPI_COMM_WORLD",
                CommOrigin::Own => "MPI_COMM_SELF",
                _ => "",
            };
            let ambiguous = matches!(comm.origin, CommOrigin::Unknown | CommOrigin::Earlier);
            let (id, key, name) = (defined.id.0, comm.key, name.into());
            out.writer.define(schema::Communicator { id, key, members, remote, name, ambiguous });
        }
        Arc::new(Comm { id: defined.id, _lease: defined.lease.clone(), ..comm })
    }

    /// Forgets those that no member holds any more, and returns their ids.
    pub fn take_ended(&mut self) -> Vec<u32> {
        self.0
            .extract_if(|_, defined| Arc::strong_count(&defined.lease) == 1)
            .map(|(_, it)| it.id.0)
            .collect()
    }
}
