//! The wrappers of the calls that end requests, or look for messages.

use std::marker::PhantomData;

use weft_apis::{Arg, MpiOp, Op};
use weft_wire::log::Finished;

use super::local::Local;
use super::objects;
use super::pending::Call;
use super::requests::Active;
use super::signature::{self, General, Signature};
use crate::arch::Args;
use crate::call::{Logged, Open, Poll};
use crate::fast_path::{Entry, Fast};
use crate::thread::Thread;

#[inline(always)]
fn keep<S: Signature>(mpi: &mut Local, open: &mut Open, args: Args) {
    let (call, pending) = (Call::of::<S>(open, args), open.start_pending());
    if let Some(call) = call {
        pending.keep(call, call.length(), &mut mpi.spill);
    }
}

#[inline(always)]
fn release(thread: &mut Thread, open: &mut Open) {
    // SAFETY: each wrapper here begins with `keep`.
    unsafe { open.pending() }.release(&mut thread.mpi.spill);
}

/// Ends the requests that a wait or a test has completed.
#[inline(always)]
fn complete<S: Signature>(Thread { log, mpi, .. }: &mut Thread, open: &mut Open, args: Args, time: u64) {
    let Some(call) = Call::of::<S>(open, args) else { return };
    // SAFETY: as in `release`.
    let pending = unsafe { open.pending() };
    let (kept, length) = (pending.scratch(), pending.requests);
    // SAFETY: `keep` has put `length` handles there.
    let handle = |index: usize| (index < length).then(|| unsafe { call.handle_in(kept, index) });
    let has_indices = call.get(Arg::Indices).is_some();
    let count = match has_indices {
        true => call.int_at(Arg::Done, 0).map_or(1, |done| length.min(done.max(0) as usize)),
        false => length.max(call.get(Arg::Requests).is_none().into()),
    };
    objects::with_requests(
        #[inline(always)]
        |requests| {
            for place in 0..count {
                let handle = match has_indices {
                    true => call.int_at(Arg::Indices, place).and_then(|index| handle(index.try_into().ok()?)),
                    // `MPI_Request_get_status` takes the handle itself.
                    false => handle(place).or(Some(call.abi.handle(args.get(0)))),
                };
                let Some(handle) = handle else { continue };
                requests.finish(
                    handle,
                    #[inline(always)]
                    |request| mpi.endings.complete(log, time, request, call, place),
                );
            }
        },
    );
}

/// Writes the message that a probe has found, and claims it if the probe does.
fn probed(Thread { log, mpi, .. }: &mut Thread, open: &Open, args: Args, time: u64) -> Option<()> {
    let call = Call::new(open, args)?;
    let channel = mpi.channels.get(call.library, call.handle(Arg::Comm)?);
    let mut receive = call.receive(channel.comm())?;
    (receive.peer, receive.tag, _) = receive.resolve(call.status(0));
    channel.probed(log, time, receive.peer, receive.tag);
    let (message, id) = (call.handle_at(Arg::NewHandle, 0)?, mpi.ids.take());
    channel.post(log, &receive, id);
    let claimed = &mut objects::lock().claimed;
    claimed.try_reserve(1).ok().map(|()| _ = claimed.insert(message, (id, receive)))
}

/// Waits for requests, or with `PROBE` for a message.
pub struct Wait<const PROBE: bool, S = General>(PhantomData<S>);

impl<const PROBE: bool, S: Signature> Logged for Wait<PROBE, S> {
    #[inline(always)]
    fn entered(thread: &mut Thread, open: &mut Open, args: Args) {
        keep::<S>(&mut thread.mpi, open, args);
    }

    #[inline(always)]
    fn returned(thread: &mut Thread, open: &mut Open, args: Args, time: u64, succeeded: bool) {
        match (succeeded, PROBE) {
            (false, _) => {}
            (true, true) => _ = probed(thread, open, args, time),
            (true, false) => complete::<S>(thread, open, args, time),
        }
        release(thread, open);
    }
}

impl<S: Signature> Fast for Wait<false, S> {
    #[inline(always)]
    fn try_enter(entry: Entry, mpi: &mut Local, open: &mut Open, args: Args) -> Option<()> {
        entry.write::<0>(open, None).map(|()| keep::<S>(mpi, open, args))
    }

    #[inline(always)]
    fn try_return(finished: &mut Finished, mpi: &mut Local, open: &mut Open, args: Args) -> Option<()> {
        let call = Call::of::<S>(open, args)?;
        // SAFETY: as in `release`.
        let pending = Some(unsafe { open.pending() }).filter(|pending| pending.spill.is_none())?;
        let kept = pending.scratch();
        // SAFETY: `keep` has put that many handles there.
        let handles = (0..pending.requests).map(|index| unsafe { call.handle_in(kept, index) });
        let result = objects::with_own_requests(
            #[inline(always)]
            |requests| {
                Some(requests.try_finish_all(
                    handles,
                    #[inline(always)]
                    |request, place| mpi.endings.try_complete(finished, request, call, place),
                ))
            },
        );
        // Several requests can have one handle, so none may be looked up twice.
        result?.map_err(|done| pending.clear_handles(call.abi, done)).ok()
    }
}

/// Any of MPI's polls.
pub struct Test<S = General>(PhantomData<S>);

impl<S: Signature> Poll for Test<S> {
    #[inline(always)]
    fn before(thread: &mut Thread, open: &mut Open, args: Args) {
        keep::<S>(&mut thread.mpi, open, args);
    }

    #[inline(always)]
    fn is_news(open: &Open, args: Args, result: u64) -> bool {
        #[inline(always)]
        fn int_of<S: Signature>(open: &Open, args: Args, arg: Arg) -> Option<i32> {
            let position = match S::KNOWN {
                Some((known, _)) => signature::position(known, arg),
                None => open.slot.row.position(arg),
            };
            super::pending::int_at(args, position?, 0)
        }
        let int = |arg| int_of::<S>(open, args, arg);
        // With no active request, MPI_Testany succeeds with an undefined index.
        result as i32 != 0
            || match int(Arg::Flag) {
                Some(flag) => flag != 0 && int(Arg::Indices).is_none_or(|index| index >= 0),
                None => int(Arg::Done).is_none_or(|done| done > 0),
            }
    }

    #[inline(always)]
    fn found(thread: &mut Thread, open: &mut Open, args: Args, time: u64) {
        match open.slot.row.op {
            Op::Mpi(MpiOp::Test) => complete::<S>(thread, open, args, time),
            Op::Mpi(MpiOp::Iprobe) => _ = probed(thread, open, args, time),
            _ => {}
        }
    }

    #[inline(always)]
    fn after(thread: &mut Thread, open: &mut Open) {
        release(thread, open);
    }
}

/// `MPI_Cancel`, or with `FREE`, `MPI_Request_free`.
pub struct Abandon<const FREE: bool>;

impl<const FREE: bool> Logged for Abandon<FREE> {
    fn entered(_: &mut Thread, open: &mut Open, args: Args) {
        open.start_pending().handle =
            Call::new(open, args).and_then(|it| it.handle_at(Arg::Requests, 0)).unwrap_or(0);
    }

    fn returned(Thread { log, mpi, .. }: &mut Thread, open: &mut Open, _: Args, time: u64, succeeded: bool) {
        // SAFETY: `entered` has started it.
        let handle = unsafe { open.pending() }.handle;
        if succeeded && !FREE {
            let unseen = |unseen: &Active| mpi.endings.drop_unseen(log, time, unseen, false);
            objects::with_requests(|requests| requests.cancel(handle, unseen));
        } else if succeeded {
            objects::lock().persistent.remove(&handle);
            let dropped = |request: &Active| {
                // Nothing will say whether a send's cancel has worked, so that is dropped in both ways.
                if !request.is_cancelling || request.receive.is_none() {
                    mpi.endings.drop_unseen(log, time, request, false);
                }
                if request.is_cancelling {
                    mpi.endings.drop_unseen(log, time, request, true);
                }
            };
            objects::with_requests(|requests| requests.finish(handle, dropped));
        }
    }
}
