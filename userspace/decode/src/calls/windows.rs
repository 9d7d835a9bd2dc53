//! Follows the calls on windows and files that synchronise with other ranks, under uprobes.

use weft_apis::{Arg, CommOp, Synchronisation};
use weft_proto::{Kind, WorldRank, step};
use weft_wire::mpi::Collective;
use weft_wire::note::CommOrigin;

use super::communicators::Comm;
use super::mpi::{Mpi, new_handle, old_handle};
use super::requests::Operation;
use super::{Call, Context, Returned, Shared};
use crate::output::Output;

impl Mpi {
    pub(super) fn begin_synchronisation(&mut self, cx: &mut Context, call: &Call) -> Option<()> {
        let kind = call.row.synchronisation?;
        let comm =
            self.comms.get(&self.abi.handle(call.get(Arg::Comm).or(old_handle(self.abi, call))?))?.clone();
        let peer = |position| vec![comm.peer(call.at(position) as i32)];
        let group = || {
            let ranks = self.groups.get(&self.abi.handle(call.at(0))).map(|group| group.ranks());
            ranks.into_iter().flatten().map(|rank| WorldRank(rank as i32)).collect()
        };
        let (peers, tag) = match kind {
            Synchronisation::Create | Synchronisation::Free | Synchronisation::Collective => {
                let operation =
                    Operation { collective: Some((comm.id, Collective::ON_OBJECT)), ..Operation::default() };
                self.requests.start(cx, call.time, &operation, true);
                return None;
            }
            Synchronisation::Post => (group(), step::POST),
            Synchronisation::Start => (group(), step::START),
            Synchronisation::Complete => (vec![WorldRank::ANY], step::COMPLETE),
            Synchronisation::Wait => (vec![WorldRank::ANY], step::WAIT),
            Synchronisation::Lock if self.abi.is_exclusive_lock(call.at(0) as i32) => {
                (peer(1), step::LOCK_EXCLUSIVE)
            }
            Synchronisation::Lock => (peer(1), step::LOCK_SHARED),
            Synchronisation::Unlock => (peer(0), step::UNLOCK),
        };
        peers.into_iter().for_each(|peer| cx.emit(call.time, Kind::Probed { comm: comm.id, peer, tag }));
        None
    }

    /// Follows a call that made or freed a window or a file.
    pub(super) fn end_synchronisation(
        &mut self,
        shared: &mut Shared,
        out: &mut Output,
        call: &Call,
        returned: &Returned,
    ) -> Option<()> {
        match call.row.synchronisation? {
            Synchronisation::Create => {
                let (parent, handle) = (
                    self.comm(call.get(Arg::Comm)?).clone(),
                    new_handle(self.abi, call, returned, Arg::NewHandle)?,
                );
                let (members, origin) = (parent.members.clone(), CommOrigin::Made);
                let lineage = self.lineages.make(CommOp::Dup, parent.lineage, &members);
                self.add(shared, out, handle, Comm { lineage, members, origin, ..Comm::default() });
                None
            }
            Synchronisation::Free => self.end_constructor(shared, out, CommOp::Free, call, returned),
            _ => None,
        }
    }
}

#[test]
fn the_inline_library_writes_the_formats_tags() {
    macro_rules! assert_same {
        ($($tag:ident)*) => { $(assert_eq!(weft_wire::mpi::step::$tag, step::$tag);)* };
    }
    assert_same!(NEIGHBOUR POST START COMPLETE WAIT LOCK_EXCLUSIVE LOCK_SHARED UNLOCK);
}
