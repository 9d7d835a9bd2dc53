//! The wrappers of the calls that start messages and collectives.

use std::marker::PhantomData;

use weft_apis::{Arg, MpiOp, Op, Shape};
use weft_wire::log::Finished;
use weft_wire::mpi::{self, ANY_TAG, CollectiveArgs, UNKNOWN_BYTES};
use weft_wire::note::Template;

use super::local::{Local, Types};
use super::objects::{self, Comm};
use super::pending::Call;
use super::requests::{Active, Operation, Receive, Send};
use super::signature::{ALLREDUCE, Common, General, Signature};
use crate::arch::Args;
use crate::call::{Logged, Open};
use crate::fast_path::{Entry, Fast};
use crate::thread::Thread;

impl Call {
    /// Whether the size of its datatype can be had without asking MPI.
    #[inline(always)]
    fn has_known_type(self, types: &mut Types) -> bool {
        self.handle(Arg::Type).is_some_and(|datatype| types.has(datatype))
    }

    #[inline(always)]
    fn send(self, comm: &Comm, types: &mut Types) -> Option<Send> {
        let dest = self.int(Arg::Dest).filter(|dest| *dest != self.abi.proc_null())?;
        let bytes = self.bytes(types, Arg::Elements, Arg::Type).unwrap_or(UNKNOWN_BYTES);
        Some([comm.peer(dest) as u64, self.int(Arg::Tag).unwrap_or(ANY_TAG) as u64, bytes])
    }

    /// The bytes that a collective sends or receives, unless they stand in an array, and whether that is in place.
    #[inline(always)]
    fn side(self, types: &mut Types, count: Arg, datatype: Arg, buffer: Arg) -> (Option<u64>, bool) {
        let bytes = if self.get(count).is_some() { self.bytes(types, count, datatype) } else { None };
        (bytes, self.get(buffer) == Some(self.abi.in_place()))
    }

    #[inline(always)]
    fn collective(self, comm: &Comm, types: &mut Types) -> Option<mpi::Collective> {
        let Op::Mpi(MpiOp::Collective(shape) | MpiOp::CollectiveInit(shape)) = self.slot.row.op else {
            return None;
        };
        Some(self.collective_of(shape, comm, types))
    }

    #[inline(always)]
    fn collective_of(self, shape: Shape, comm: &Comm, types: &mut Types) -> mpi::Collective {
        let args = CollectiveArgs {
            send: self.side(types, Arg::Elements, Arg::Type, Arg::Buffer),
            receive: self.side(types, Arg::RecvElements, Arg::RecvType, Arg::RecvBuffer),
            root: self.int(Arg::Root),
        };
        let mut collective = mpi::Collective::new(shape, &comm.members, comm.rank, args);
        if self.is_general() {
            let entry = |counts, rank| self.bytes_for(types, counts, rank);
            if let (Shape::Neighbor, Some(neighbors)) = (shape, &comm.neighbors) {
                neighbors.add_bytes(&mut collective, args, entry);
            } else if self.slot.row.has_arrays() {
                collective.add_arrays(shape, &comm.members, comm.rank, args, entry);
            }
        }
        collective
    }
}

/// Ties `request` to `handle`.
#[inline(always)]
fn activate(Thread { log, mpi, .. }: &mut Thread, handle: u64, request: &mut Active, time: u64) {
    let unseen = |unseen: &Active| mpi.endings.drop_unseen(log, time, unseen, false);
    objects::with_requests(
        #[inline(always)]
        |requests| requests.activate(handle, request, unseen),
    );
}

/// The fast path of [`activate`], for the handle that `call` has made.
#[inline(always)]
fn try_activate(call: Call, request: &Active) -> Option<()> {
    let handle = call.handle_at(Arg::NewRequest, 0)?;
    objects::with_own_requests(
        #[inline(always)]
        |requests| requests.try_activate(handle, request),
    )
}

/// Ends a call that has started something: with `REQUEST` it has made a handle for that, and otherwise finished it.
#[inline(always)]
pub fn finish<const REQUEST: bool, S: Signature>(
    thread: &mut Thread,
    open: &mut Open,
    args: Args,
    time: u64,
    succeeded: bool,
) {
    let Some(call) = Call::of::<S>(open, args) else { return };
    // SAFETY: each wrapper that comes here has started it, given a `Call`.
    let request = &mut unsafe { open.pending() }.request;
    match (succeeded, &request.receive) {
        (true, _) if REQUEST => {
            if let Some(handle) = call.handle_at(Arg::NewRequest, 0) {
                activate(thread, handle, request, time);
            }
        }
        (true, Some(receive)) => {
            thread.mpi.endings.received(&mut thread.log, time, receive, request.ids[1], call.status(0))
        }
        _ => {}
    }
    request.receive = None;
}

/// Sends, receives or both. With `REQUEST` it does not block.
pub struct Transfer<const SEND: bool, const RECEIVE: bool, const REQUEST: bool, S = General>(PhantomData<S>);

impl<const SEND: bool, const RECEIVE: bool, const REQUEST: bool, S: Signature> Logged
    for Transfer<SEND, RECEIVE, REQUEST, S>
{
    #[inline(always)]
    fn entered(Thread { log, mpi, .. }: &mut Thread, open: &mut Open, args: Args) {
        let Some(call) = Call::of::<S>(open, args) else { return };
        let (channel, pending) =
            (mpi.channels.get(call.library, call.handle(Arg::Comm).unwrap_or(0)), open.start_pending());
        if RECEIVE && let Some(receive) = call.receive(channel.comm()) {
            pending.request.ids[1] = if REQUEST { mpi.ids.take() } else { 0 };
            channel.post(log, &receive, pending.request.ids[1]);
            pending.request.receive = Some(receive);
            if !REQUEST {
                pending.keep(call, 0, &mut mpi.spill);
            }
        }
        if SEND && let Some(send) = call.send(channel.comm(), &mut mpi.types) {
            pending.request.ids[0] = if REQUEST { mpi.ids.take() } else { 0 };
            channel.send(log, send, pending.request.ids[0]);
        }
    }

    #[inline(always)]
    fn returned(thread: &mut Thread, open: &mut Open, args: Args, time: u64, succeeded: bool) {
        if RECEIVE || REQUEST {
            finish::<REQUEST, S>(thread, open, args, time, succeeded);
        }
    }
}

impl<const REQUEST: bool, S: Signature> Fast for Transfer<true, false, REQUEST, S> {
    #[inline(always)]
    fn try_enter(entry: Entry, mpi: &mut Local, open: &mut Open, args: Args) -> Option<()> {
        let call = Call::of::<S>(open, args).filter(|call| call.has_known_type(&mut mpi.types))?;
        let channel = mpi.channels.latest(call.handle(Arg::Comm)?)?;
        let send = call.send(channel.comm(), &mut mpi.types)?;
        let id = if REQUEST { mpi.ids.peek()? } else { 0 };
        entry.write(open, Some(channel.send_event(send, id)))?;
        if REQUEST {
            mpi.ids.advance();
            open.start_pending().request.ids[0] = id;
        }
        Some(())
    }

    #[inline(always)]
    fn try_return(_: &mut Finished, _: &mut Local, open: &mut Open, args: Args) -> Option<()> {
        if !REQUEST {
            return Some(());
        }
        let call = Call::of::<S>(open, args)?;
        // SAFETY: as in `finish`.
        try_activate(call, &Active { ids: unsafe { open.pending() }.request.ids, ..Active::default() })
    }
}

impl<const REQUEST: bool, S: Signature> Fast for Transfer<false, true, REQUEST, S> {
    #[inline(always)]
    fn try_enter(entry: Entry, mpi: &mut Local, open: &mut Open, args: Args) -> Option<()> {
        let call = Call::of::<S>(open, args)?;
        let is_wild = call.int(Arg::Source) == Some(call.abi.any_source());
        let channel = mpi.channels.latest(call.handle(Arg::Comm)?).filter(|_| !is_wild)?;
        let Receive { peer, tag, .. } = call.receive(channel.comm())?;
        let (receive, id) = (Receive { peer, tag, comm: None }, if REQUEST { mpi.ids.peek()? } else { 0 });
        entry.write(open, Some(channel.post_event(&receive, id)))?;
        let pending = open.start_pending();
        pending.request.ids[1] = id;
        // There is none yet, so nothing is to be dropped.
        std::mem::forget(pending.request.receive.replace(receive));
        match REQUEST {
            true => mpi.ids.advance(),
            false => pending.keep(call, 0, &mut mpi.spill),
        }
        Some(())
    }

    #[inline(always)]
    fn try_return(finished: &mut Finished, mpi: &mut Local, open: &mut Open, args: Args) -> Option<()> {
        let call = Call::of::<S>(open, args)?;
        // SAFETY: as in `finish`.
        let request = &unsafe { open.pending() }.request;
        if REQUEST {
            try_activate(call, request)
        } else {
            mpi.endings.try_complete(finished, request, call, 0)
        }
    }
}

/// A collective. With `REQUEST` it does not block.
pub struct Collective<const REQUEST: bool, S = General>(PhantomData<S>);

impl<const REQUEST: bool, S: Signature> Logged for Collective<REQUEST, S> {
    #[inline(always)]
    fn entered(Thread { log, mpi, .. }: &mut Thread, open: &mut Open, args: Args) {
        let Some(call) = Call::of::<S>(open, args) else { return };
        let (channel, pending) =
            (mpi.channels.get(call.library, call.handle(Arg::Comm).unwrap_or(0)), open.start_pending());
        if let Some(collective) = call.collective(channel.comm(), &mut mpi.types) {
            pending.request.ids[0] = if REQUEST { mpi.ids.take() } else { 0 };
            channel.collective(log, collective, pending.request.ids[0]);
        }
    }

    #[inline(always)]
    fn returned(thread: &mut Thread, open: &mut Open, args: Args, time: u64, succeeded: bool) {
        if REQUEST {
            finish::<true, S>(thread, open, args, time, succeeded);
        }
    }
}

impl<const MPICH: bool> Fast for Collective<false, Common<ALLREDUCE, MPICH>> {
    #[inline(always)]
    fn try_enter(entry: Entry, mpi: &mut Local, open: &mut Open, args: Args) -> Option<()> {
        let call = Call::of::<Common<ALLREDUCE, MPICH>>(open, args)
            .filter(|call| call.has_known_type(&mut mpi.types))?;
        let channel = mpi.channels.latest(call.handle(Arg::Comm)?)?;
        let collective = call.collective_of(Shape::Allreduce, channel.comm(), &mut mpi.types);
        entry.write(open, Some(channel.collective_event(collective, 0)))
    }
}

/// Receives the message of a matching probe. With `REQUEST` it does not block.
pub struct MatchedReceive<const REQUEST: bool>;

impl<const REQUEST: bool> Logged for MatchedReceive<REQUEST> {
    fn entered(thread: &mut Thread, open: &mut Open, args: Args) {
        let Some(call) = Call::new(open, args) else { return };
        let pending = open.start_pending();
        pending.keep(call, 0, &mut thread.mpi.spill);
        let claimed = call.handle_at(Arg::OldHandle, 0).and_then(|it| objects::lock().claimed.remove(&it));
        if let Some((id, receive)) = claimed {
            pending.request = Active { ids: [0, id], receive: Some(receive), is_cancelling: false };
        }
    }

    fn returned(thread: &mut Thread, open: &mut Open, args: Args, time: u64, succeeded: bool) {
        finish::<REQUEST, General>(thread, open, args, time, succeeded);
    }
}

/// Prepares a transfer or a collective for `MPI_Start`.
pub struct Prepare;

impl Logged for Prepare {
    fn returned(Thread { mpi, .. }: &mut Thread, open: &mut Open, args: Args, _: u64, succeeded: bool) {
        let Some(call) = Call::new(open, args).filter(|_| succeeded) else { return };
        let comm = objects::comm(call.library, call.handle(Arg::Comm).unwrap_or(0));
        let (send, collective) = (call.send(&comm, &mut mpi.types), call.collective(&comm, &mut mpi.types));
        let operation = Operation { send, receive: call.receive(&comm), collective, comm };
        let persistent = &mut objects::lock().persistent;
        if let Some(handle) = call.handle_at(Arg::NewRequest, 0).filter(|_| persistent.try_reserve(1).is_ok())
        {
            persistent.insert(handle, operation);
        }
    }
}

/// Starts persistent requests.
pub struct Start;

impl Logged for Start {
    fn entered(thread: &mut Thread, open: &mut Open, args: Args) {
        let (Some(call), time) = (Call::new(open, args), open.time) else { return };
        for handle in (0..call.length()).filter_map(|index| call.handle_at(Arg::Requests, index)) {
            let operation = objects::lock().persistent.get(&handle).cloned();
            let Some(Operation { comm, send, receive, collective }) = operation else { continue };
            let Thread { log, mpi, .. } = thread;
            let ids = [send.is_some() || collective.is_some(), receive.is_some()];
            let (ids, channel) =
                (ids.map(|needed| if needed { mpi.ids.take() } else { 0 }), mpi.channels.of(comm));
            receive.iter().for_each(|receive| channel.post(log, receive, ids[1]));
            send.into_iter().for_each(|send| channel.send(log, send, ids[0]));
            collective.into_iter().for_each(|collective| channel.collective(log, collective, ids[0]));
            activate(thread, handle, &mut Active { ids, receive, is_cancelling: false }, time);
        }
    }
}

/// A one-sided or MPI-IO call that moves data.
pub struct Move;

impl Logged for Move {
    fn entered(Thread { log, mpi, .. }: &mut Thread, open: &mut Open, args: Args) {
        let bytes =
            Call::new(open, args).and_then(|call| call.bytes(&mut mpi.types, Arg::Elements, Arg::Type));
        log.event(&mut mpi.moved, open.time, [bytes.unwrap_or(UNKNOWN_BYTES)], |_| Template::Moved);
    }
}
