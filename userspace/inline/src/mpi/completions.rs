//! The wrappers of the calls that end requests, or look for messages.

use weft_apis::{Arg, MpiOp, Op};

use super::objects;
use super::pending::Call;
use crate::arch::Args;
use crate::call::{Logged, Open, Poll};
use crate::thread::Thread;

#[inline(always)]
fn keep(thread: &mut Thread, open: &mut Open, args: Args) {
    let call = Call::new(open, args);
    let pending = open.start_pending();
    call.into_iter().for_each(|call| pending.keep(call, call.length(), &mut thread.mpi.spill));
}

#[inline(always)]
fn release(thread: &mut Thread, open: &mut Open) {
    // SAFETY: each wrapper here begins with `keep`.
    unsafe { open.pending() }.release(&mut thread.mpi.spill);
}

/// Ends the requests that a wait or a test has completed.
#[inline(always)]
fn complete(Thread { log, mpi, .. }: &mut Thread, open: &mut Open, args: Args, time: u64) {
    let Some(call) = Call::new(open, args) else { return };
    // SAFETY: as in `release`.
    let pending = unsafe { open.pending() };
    let (kept, length, requests) = (pending.scratch(), pending.requests, &mut objects::lock().requests);
    // SAFETY: `keep` has put `length` handles there.
    let handle = |index: usize| (index < length).then(|| unsafe { call.library.handle_at(kept, index) });
    let has_indices = call.get(Arg::Indices).is_some();
    let count = match has_indices {
        true => call.int_at(Arg::Done, 0).map_or(1, |done| length.min(done.max(0) as usize)),
        false => length.max(call.get(Arg::Requests).is_none().into()),
    };
    for place in 0..count {
        let handle = match has_indices {
            true => call.int_at(Arg::Indices, place).and_then(|index| handle(index.try_into().ok()?)),
            // `MPI_Request_get_status` takes the handle itself.
            false => handle(place).or(Some(call.library.abi.handle(args.get(0)))),
        };
        if let Some(request) = handle.and_then(|handle| requests.take(handle)) {
            mpi.endings.complete(log, time, request, || call.status(place));
        }
    }
}

/// Writes the message that a probe has found, and claims it if the probe does.
fn probed(Thread { log, mpi, .. }: &mut Thread, open: &Open, args: Args, time: u64) -> Option<()> {
    let call = Call::new(open, args)?;
    let channel = mpi.channels.get(call.library, call.handle(Arg::Comm)?);
    let mut receive = call.receive(channel.comm())?;
    (receive.peer, receive.tag, _) = receive.resolve(call.status(0));
    channel.probed(log, time, &receive);
    let (message, id) = (call.handle_at(Arg::NewHandle, 0)?, mpi.ids.take());
    channel.post(log, time, &receive, id);
    let claimed = &mut objects::lock().requests.claimed;
    claimed.try_reserve(1).ok().map(|()| _ = claimed.insert(message, (id, receive)))
}

/// Waits for requests, or with `PROBE` for a message.
pub struct Wait<const PROBE: bool>;

impl<const PROBE: bool> Logged for Wait<PROBE> {
    #[inline(always)]
    fn entered(thread: &mut Thread, open: &mut Open, args: Args) {
        keep(thread, open, args);
    }

    #[inline(always)]
    fn returned(thread: &mut Thread, open: &mut Open, args: Args, time: u64, succeeded: bool) {
        match (succeeded, PROBE) {
            (false, _) => {}
            (true, true) => _ = probed(thread, open, args, time),
            (true, false) => complete(thread, open, args, time),
        }
        release(thread, open);
    }
}

/// Any of MPI's polls.
pub struct Test;

impl Poll for Test {
    #[inline(always)]
    fn before(thread: &mut Thread, open: &mut Open, args: Args) {
        keep(thread, open, args);
    }

    #[inline(always)]
    fn is_news(open: &Open, args: Args, result: u64) -> bool {
        let int = |arg| super::pending::int_at(args, open.slot.row.position(arg)?, 0);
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
            Op::Mpi(MpiOp::Test) => complete(thread, open, args, time),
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
        let (handle, requests) = (unsafe { open.pending() }.handle, &mut objects::lock().requests);
        if succeeded && !FREE {
            requests.cancel(handle);
        } else if succeeded {
            requests.persistent.remove(&handle);
            if let Some(request) = requests.take(handle) {
                let was_cancelled = request.is_cancelling && request.receive.is_some();
                mpi.endings.drop_unseen(log, time, request, was_cancelled);
            }
        }
    }
}
