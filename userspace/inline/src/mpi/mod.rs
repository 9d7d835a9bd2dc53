//! Turns MPI calls into messages and collectives between world ranks, so that the trace is free of any MPI's ABI.

mod completions;
mod library;
mod local;
mod objects;
mod pending;
mod requests;
mod setup;
mod signature;
mod transfers;
mod translate;
mod windows;

use weft_apis::{Abi, Api, Arg, CommOp, Function, MpiOp, Shape, TypeOp};

use self::completions::{Abandon, Test, Wait};
pub use self::library::Library;
pub use self::local::Local;
pub use self::objects::reset;
pub use self::pending::Pending;
use self::setup::{Control, Object, Place};
use self::signature::{ALLREDUCE, COMMON, Common, General, IRECV, ISEND, RECV, SEND, TEST, WAIT, WAITALL};
use self::transfers::{Collective, MatchedReceive, Move, Prepare, Start, Transfer};
use self::windows::Synchronise;
use crate::call::{Plain, Wrapper};

const BUDGET_BIT: u32 = weft_wire::buffer::budget_bit(Api::Mpi);

/// The wrapper that is made for `row` alone, if it has one.
fn common_wrapper<const MPICH: bool>(row: &Function, op: MpiOp) -> Option<Wrapper> {
    Some(match (op, COMMON.iter().position(|args| *args == row.args && !row.large)?) {
        (MpiOp::Transfer, SEND) => Wrapper::fast::<Transfer<true, false, false, Common<SEND, MPICH>>>(),
        (MpiOp::Transfer, ISEND) => Wrapper::fast::<Transfer<true, false, true, Common<ISEND, MPICH>>>(),
        (MpiOp::Transfer, RECV) => Wrapper::fast::<Transfer<false, true, false, Common<RECV, MPICH>>>(),
        (MpiOp::Transfer, IRECV) => Wrapper::fast::<Transfer<false, true, true, Common<IRECV, MPICH>>>(),
        (MpiOp::Wait, WAIT) => Wrapper::fast::<Wait<false, Common<WAIT, MPICH>>>(),
        (MpiOp::Wait, WAITALL) => Wrapper::fast::<Wait<false, Common<WAITALL, MPICH>>>(),
        (MpiOp::Test, TEST) => Wrapper::poll::<Test<Common<TEST, MPICH>>>(),
        (MpiOp::Collective(Shape::Allreduce), ALLREDUCE) => {
            Wrapper::fast::<Collective<false, Common<ALLREDUCE, MPICH>>>()
        }
        _ => return None,
    })
}

/// The wrapper of `row` in `library`. Without one of a known ABI, the arguments are left alone.
pub fn wrapper(row: &Function, op: MpiOp, library: Option<&Library>) -> Wrapper {
    let common = match library.map(|library| library.abi) {
        Some(Abi::OpenMpi) => common_wrapper::<false>(row, op),
        Some(Abi::Mpich) => common_wrapper::<true>(row, op),
        _ => None,
    };
    common.unwrap_or_else(|| general_wrapper(row, op, library.is_some()))
}

fn general_wrapper(row: &Function, op: MpiOp, is_known: bool) -> Wrapper {
    let has = |arg| row.position(arg).is_some();
    let by_request = |with: Wrapper, without: Wrapper| if has(Arg::NewRequest) { with } else { without };
    macro_rules! transfer {
        ($send:literal, $receive:literal) => {
            by_request(
                Wrapper::logged::<Transfer<$send, $receive, true>>(),
                Wrapper::logged::<Transfer<$send, $receive, false>>(),
            )
        };
    }
    let object = by_request(Wrapper::logged::<Object<true>>(), Wrapper::logged::<Object<false>>());
    match op {
        _ if row.is_poll() => Wrapper::poll::<Test<General>>(),
        MpiOp::Control => Wrapper::logged::<Control>(),
        _ if !is_known => Wrapper::logged::<Plain>(),
        MpiOp::Init | MpiOp::Rank | MpiOp::Size => Wrapper::logged::<Place>(),
        MpiOp::Transfer if !has(Arg::Source) => transfer!(true, false),
        MpiOp::Transfer if !has(Arg::Dest) => transfer!(false, true),
        MpiOp::Transfer => transfer!(true, true),
        MpiOp::Collective(_) => {
            by_request(Wrapper::logged::<Collective<true>>(), Wrapper::logged::<Collective<false>>())
        }
        MpiOp::MatchedRecv => {
            by_request(Wrapper::logged::<MatchedReceive<true>>(), Wrapper::logged::<MatchedReceive<false>>())
        }
        MpiOp::TransferInit | MpiOp::CollectiveInit(_) => Wrapper::logged::<Prepare>(),
        MpiOp::Start => Wrapper::logged::<Start>(),
        MpiOp::Wait => Wrapper::logged::<Wait<false>>(),
        MpiOp::Probe => Wrapper::logged::<Wait<true>>(),
        MpiOp::Cancel => Wrapper::logged::<Abandon<false>>(),
        MpiOp::RequestFree => Wrapper::logged::<Abandon<true>>(),
        MpiOp::Communicator(op) if op.makes_communicator() || op == CommOp::Free => object,
        MpiOp::Datatype(TypeOp::Commit | TypeOp::Size | TypeOp::Free | TypeOp::Product(0)) => object,
        _ if row.synchronisation.is_some() => Wrapper::logged::<Synchronise>(),
        MpiOp::OneSided | MpiOp::File if has(Arg::Type) => Wrapper::logged::<Move>(),
        _ => Wrapper::logged::<Plain>(),
    }
}
