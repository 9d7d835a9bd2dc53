//! The wrapper of the calls on windows and files that synchronise with other ranks.

use weft_apis::{Arg, CommOp, Synchronisation};
use weft_wire::mpi::{ANY_RANK, Collective, step};

use super::local::{Channel, Local};
use super::objects;
use super::pending::Call;
use super::transfers::Move;
use crate::arch::Args;
use crate::call::{Logged, Open};
use crate::thread::Thread;

/// The channel of a window or a file, if it was seen to be made. MPI must not be asked about one as a communicator.
fn channel(mpi: &mut Local, call: Call, handle: u64) -> Option<&mut Channel> {
    let is_known = mpi.channels.latest(handle).is_some() || objects::is_known(handle);
    is_known.then(|| mpi.channels.get(call.library, handle))
}

pub struct Synchronise;

impl Logged for Synchronise {
    fn entered(thread: &mut Thread, open: &mut Open, args: Args) {
        let Some(call) = Call::new(open, args) else { return };
        if call.get(Arg::Type).is_some() {
            Move::entered(thread, open, args);
        }
        let (Thread { log, mpi, .. }, time) = (thread, open.time);
        let handle = call.handle(Arg::Comm).or(call.handle_at(Arg::OldHandle, 0)).unwrap_or(0);
        open.start_pending().handle = handle;
        let Some(kind) = call.slot.row.synchronisation else { return };
        if kind == Synchronisation::Create {
            return mpi.channels.get(call.library, handle).collective(log, Collective::ON_OBJECT, 0);
        }
        let Some(channel) = channel(mpi, call, handle) else { return };
        let peer = |position| channel.comm().peer(args.get(position) as i32);
        let (peer, tag) = match kind {
            Synchronisation::Free | Synchronisation::Collective => {
                return channel.collective(log, Collective::ON_OBJECT, 0);
            }
            Synchronisation::Complete => (ANY_RANK, step::COMPLETE),
            Synchronisation::Wait => (ANY_RANK, step::WAIT),
            Synchronisation::Lock if call.abi.is_exclusive_lock(args.get(0) as i32) => {
                (peer(1), step::LOCK_EXCLUSIVE)
            }
            Synchronisation::Lock => (peer(1), step::LOCK_SHARED),
            Synchronisation::Unlock => (peer(0), step::UNLOCK),
            _ => return,
        };
        channel.probed(log, time, peer, tag);
    }

    fn returning(_: &mut Thread, open: &mut Open, args: Args, succeeded: bool) {
        let Some(call) = Call::new(open, args).filter(|_| succeeded) else { return };
        // SAFETY: `entered` has started it.
        let handle = unsafe { open.pending() }.handle;
        match (call.slot.row.synchronisation, call.handle_at(Arg::NewHandle, 0)) {
            (Some(Synchronisation::Create), Some(new)) => {
                _ = objects::add_comm(call.library, CommOp::Dup, Some(handle), new)
            }
            (Some(Synchronisation::Free), _) => objects::free_comm(handle),
            (Some(Synchronisation::Post | Synchronisation::Start), _) => {
                objects::add_group(call.library, call.abi.handle(args.get(0)))
            }
            _ => {}
        }
    }

    fn returned(Thread { log, mpi, .. }: &mut Thread, open: &mut Open, args: Args, _: u64, succeeded: bool) {
        let Some(call) = Call::new(open, args).filter(|_| succeeded) else { return };
        let tag = match call.slot.row.synchronisation {
            Some(Synchronisation::Post) => step::POST,
            Some(Synchronisation::Start) => step::START,
            _ => return,
        };
        let group = objects::lock().groups.get(&call.abi.handle(args.get(0))).cloned().unwrap_or_default();
        let Some(channel) = channel(mpi, call, call.handle(Arg::Comm).unwrap_or(0)) else { return };
        let ranks = (0..group.size().unwrap_or(0)).filter_map(|rank| group.world_rank(rank as i32));
        // A post can release its peer before it returns, so the step has the time of the entry.
        let time = log.time();
        ranks.for_each(|rank| channel.probed(log, time, rank as i32, tag));
    }
}
