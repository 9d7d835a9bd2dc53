//! The wrappers of the calls that start MPI, and make or free its objects.

use weft_apis::{Arg, CommOp, MpiOp, Op, TypeOp};
use weft_wire::mpi::Collective;
use weft_wire::note::{Note, Template};

use super::objects;
use super::pending::Call;
use super::signature::General;
use super::transfers::finish;
use crate::arch::Args;
use crate::call::{Logged, Open};
use crate::meter::Timer;
use crate::thread::Thread;

/// `MPI_Init`, or a question about a communicator: the recorder gets the library's own word on the world rank.
pub struct Place;

impl Logged for Place {
    fn returned(Thread { log, mpi, .. }: &mut Thread, open: &mut Open, _: Args, time: u64, succeeded: bool) {
        if let Some((rank, size)) =
            open.slot.mpi.filter(|_| succeeded && !mpi.has_told_place).and_then(objects::place)
        {
            log.note(time, Note::World { rank, size });
            mpi.has_told_place = !log.is_losing();
        }
    }
}

/// `MPI_Pcontrol`.
pub struct Control;

impl Logged for Control {
    fn entered(Thread { log, mpi, .. }: &mut Thread, open: &mut Open, args: Args) {
        log.event(&mut mpi.control, open.time, [args.get(0) as i32 as u64], |_| Template::Control);
    }
}

/// Makes or frees a communicator or a datatype. With `REQUEST` it does not block.
pub struct Object<const REQUEST: bool>;

impl<const REQUEST: bool> Logged for Object<REQUEST> {
    fn entered(Thread { log, mpi, .. }: &mut Thread, open: &mut Open, args: Args) {
        let Some(call) = Call::new(open, args) else { return };
        let pending = open.start_pending();
        pending.handle = call.handle_at(Arg::OldHandle, 0).unwrap_or(0);
        match (call.slot.row.op, call.handle(Arg::Comm)) {
            // These are not called by all of one communicator.
            (Op::Mpi(MpiOp::Communicator(CommOp::CreateGroup | CommOp::Inter)), _) => {}
            (Op::Mpi(MpiOp::Communicator(_)), Some(parent)) => {
                pending.request.ids[0] = if REQUEST { mpi.ids.take() } else { 0 };
                let channel = mpi.channels.get(call.library, parent);
                channel.collective(log, Collective::CONSTRUCTOR, pending.request.ids[0]);
            }
            // Another thread may get the handle again before this call returns.
            (Op::Mpi(MpiOp::Datatype(TypeOp::Free)), _) => objects::set_type_size(pending.handle, None),
            _ => {}
        }
    }

    fn returning(thread: &mut Thread, open: &mut Open, args: Args, succeeded: bool) {
        let Some(call) = Call::new(open, args).filter(|_| succeeded) else { return };
        // SAFETY: `entered` has started it.
        let (old, new) = (unsafe { open.pending() }.handle, call.handle_at(Arg::NewHandle, 0));
        let learn_size = |handle| objects::set_type_size(handle, call.library.type_size(handle));
        match call.slot.row.op {
            Op::Mpi(MpiOp::Communicator(CommOp::Free)) => objects::free_comm(old),
            Op::Mpi(MpiOp::Communicator(op)) => {
                let _timer = Timer::start(&thread.log);
                if let Some(handle) = new.filter(|handle| *handle != call.library.null) {
                    match call.slot.row.name.starts_with("MPI_Comm_spawn") {
                        true => objects::add_children(call.library, handle),
                        false => _ = objects::add_comm(call.library, op, call.handle(Arg::Comm), handle),
                    }
                }
            }
            Op::Mpi(MpiOp::Datatype(TypeOp::Commit)) => learn_size(old),
            Op::Mpi(MpiOp::Datatype(TypeOp::Size)) => call.handle(Arg::Type).into_iter().for_each(learn_size),
            // The duplicate of a committed datatype needs no commit.
            Op::Mpi(MpiOp::Datatype(TypeOp::Product(0))) => new.into_iter().for_each(learn_size),
            _ => {}
        }
    }

    fn returned(thread: &mut Thread, open: &mut Open, args: Args, time: u64, succeeded: bool) {
        finish::<REQUEST, General>(thread, open, args, time, succeeded);
    }
}
