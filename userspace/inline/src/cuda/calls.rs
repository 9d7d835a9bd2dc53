//! Logs CUDA's calls from CUPTI's callback. That is a thunk, so a call gets its path as a wrapped one does.

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use weft_apis::cuda::CudaOp;
use weft_apis::{BODY, Op};
use weft_gpu_bridge::cuda::cupti::{CallbackData, DOMAINS, MAX_CALLBACK_ID};
use weft_gpu_bridge::cuda::record::Record;
use weft_wire::note::Note;
use weft_wire::raw;

use crate::arch::{Args, Next};
use crate::call::{Open, Wrapper, on_thread};
use crate::session::{self, KeepErrno, now};
use crate::slot::{self, Kind, Slot};
use crate::thread::Thread;

/// The call that a thread is in. The driver's calls inside one of the runtime's are left out.
pub type Local = Option<OpenCall>;

#[derive(Clone, Copy)]
pub struct OpenCall {
    slot: &'static Slot,
    correlation: u32,
    sp: u64,
    time: u64,
}

const PLACES: usize = DOMAINS.len() * MAX_CALLBACK_ID as usize;
/// The function of each callback id that is traced.
static FUNCTIONS: [AtomicPtr<Slot>; PLACES] = [const { AtomicPtr::new(std::ptr::null_mut()) }; PLACES];

fn place(domain: u32, id: u32) -> Option<&'static AtomicPtr<Slot>> {
    let domain = DOMAINS.iter().position(|known| *known == domain)?;
    FUNCTIONS.get(id as usize * DOMAINS.len() + domain)
}

/// Whether the callback `id` of `domain` is to be traced, which is that of the function `name`.
pub fn choose(domain: u32, id: u32, name: &str) -> bool {
    let mut rows = (0..).zip(weft_apis::functions()).filter(|(_, row)| matches!(row.op, Op::Cuda(_)));
    let row = rows.find(|(row_id, row)| row.name == name && !session::skips(*row_id));
    let Some(((row_id, _), place)) = row.zip(place(domain, id)) else { return false };
    if place.load(Acquire).is_null() {
        place.store(Box::into_raw(Box::new(Slot::new(Kind::Call, row_id, 0))), Release);
    }
    true
}

/// The address of the callback.
pub fn callback() -> Option<usize> {
    extern "C" fn nothing() {}
    let (kind, real) = (Kind::CudaCallback, nothing as *const () as usize);
    let make = || Slot { wrapper: Wrapper::at_entry(called_back), ..Slot::new(kind, BODY, real) };
    slot::thunk_for(real, |slot| slot.kind == kind, make).map(|(thunk, _)| thunk)
}

fn called_back(open: &mut Open, args: Args) -> Next {
    let next = Next::jump(open.slot.real);
    let Some(place) = place(args.get(1) as u32, args.get(2) as u32) else { return next };
    // SAFETY: slots are never freed, and in these domains CUPTI's last argument is such data.
    let (slot, data) =
        unsafe { (place.load(Acquire).as_ref(), (args.get(3) as *const CallbackData).as_ref()) };
    let Some((slot, data)) = slot.zip(data) else { return next };
    if data.site == 0 {
        open.slot = slot;
        on_thread(|thread| enter(thread, open, args, data.correlation));
    } else {
        on_thread(|thread| leave(thread, slot, data));
        let _errno = KeepErrno::new();
        super::detach_if_leaving();
    }
    next
}

fn enter(thread: &mut Thread, open: &mut Open, args: Args, correlation: u32) -> Option<()> {
    // A call whose exit was missed does not hide those that come after it.
    if thread.cuda.is_some_and(|outer| outer.correlation == correlation || args.caller().sp < outer.sp) {
        return None;
    }
    thread.begin(open, args)?;
    thread.cuda = Some(OpenCall { slot: open.slot, correlation, sp: open.sp, time: open.time });
    thread.log.publish();
    Some(())
}

fn leave(Thread { log, cuda, polls, .. }: &mut Thread, slot: &Slot, data: &CallbackData) -> Option<()> {
    let call = cuda.take_if(|call| std::ptr::eq(call.slot, slot) && call.correlation == data.correlation)?;
    // SAFETY: at a call's exit it points to its result, which is an error code for every traced function.
    let (time, code) = (now(), unsafe { data.result.as_ref() }.copied().unwrap_or(0));
    polls.flush(log);
    if log.return_to(call.sp, time) {
        let (mut words, ticks) = ([0; 4], time.saturating_sub(call.time));
        let record = Record::Call { function: slot.id, correlation: call.correlation, ticks };
        if code == 0
            && slot.row.op != Op::Cuda(CudaOp::Other)
            && let Some(length) = record.encode(raw::as_bytes_mut(&mut words))
        {
            log.note(time, Note::Cuda { time, record: &words[..length.div_ceil(8)] });
        }
        log.end(time, code);
    }
    log.publish();
    Some(())
}
