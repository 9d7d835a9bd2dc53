//! The wrappers of locks and critical sections. A release of a hot lock is logged only while a thread has been
//! waiting for it, since that release is what explains the wait.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use weft_apis::{Arg, Function, OmpOp, Op};
use weft_wire::log::Cell;
use weft_wire::note::Template;

use super::BRIEF_US;
use crate::arch::{Args, Next};
use crate::call::{Logged, Open, Poll, Wrapper, enter_logged, leave_logged, on_thread};
use crate::loaded::Object;
use crate::session::{microseconds, now};
use crate::thread::Thread;

/// How many threads are in a timed call to take a lock. While there are none, releases have nothing to explain.
pub static WAITERS: AtomicU32 = AtomicU32::new(0);

/// The threads that are taking the locks of one hash.
#[repr(align(64))]
struct Queue {
    waiters: AtomicU32,
    /// When the first of them came.
    since: AtomicU64,
}

static QUEUES: [Queue; 64] = [const { Queue { waiters: AtomicU32::new(0), since: AtomicU64::new(0) } }; 64];

fn queue(lock: u64) -> &'static Queue {
    &QUEUES[(lock.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as usize % QUEUES.len()]
}

/// The runtime's function that takes the lock of the function `name` without waiting, if it has just one.
pub fn try_function(object: &Object, name: &str) -> Option<usize> {
    let mut versions =
        Vec::from_iter(object.functions(&format!("omp_test_{}", name.strip_prefix("omp_set_")?)));
    versions.dedup_by_key(|(_, address)| *address);
    let [(_, address)] = versions[..] else { return None };
    Some(crate::slot::real_behind(address).unwrap_or(address))
}

/// Whether the function `name` takes a lock that is one word, as libgomp's simple locks are. The runtime is shown a
/// lock of weft's own, to be sure.
pub fn takes_word(object: &Object, name: &str) -> bool {
    let is_simple = ["omp_set_lock", "omp_unset_lock"].contains(&name.strip_suffix('_').unwrap_or(name));
    let is_gnu = is_simple && !object.defines("__kmpc_fork_call");
    let Some(address) = is_gnu.then(|| try_function(object, "omp_set_lock")).flatten() else { return false };
    // SAFETY: it is `omp_test_lock`, and no runtime's lock is larger than the one below.
    let test = unsafe { std::mem::transmute::<usize, extern "C" fn(*mut [u32; 16]) -> i32>(address) };
    let (mut lock, mut held) = ([0; 16], [0; 16]);
    held[0] = 1;
    test(&mut lock) != 0 && lock == held && test(&mut lock) == 0
}

/// The lock's address, or the number of one of the runtime's own.
#[inline(always)]
fn lock_of(row: &Function, args: Args) -> u64 {
    match (row.position(Arg::Lock), row.op) {
        (Some(position), _) => args.get(position),
        (None, Op::OpenMp(OmpOp::Acquire(own) | OmpOp::Release(own))) => own.into(),
        _ => 0,
    }
}

#[inline(always)]
fn write_lock(thread: &mut Thread, open: &Open, args: Args, time: u64) {
    thread.log.event(&mut thread.openmp.lock, time, [lock_of(open.slot.row, args)], |_| Template::Lock);
}

pub const ACQUIRE: Wrapper = Wrapper { enter: enter_acquire, leave: leave_acquire };

/// With a stub in front, a hot lock gets here only if it is taken.
fn enter_acquire(open: &mut Open, args: Args) -> Next {
    let recorded = on_thread(|thread| {
        thread.begin_tentatively(open, args)?;
        let queue = queue(lock_of(open.slot.row, args));
        WAITERS.fetch_add(1, Relaxed);
        if queue.waiters.fetch_add(1, Relaxed) == 0 {
            queue.since.store(open.time, Relaxed);
        }
        open.lock_cell.write(thread.openmp.lock);
        write_lock(thread, open, args, open.time);
        thread.log.publish();
        Some(())
    });
    open.proceed(recorded.is_some())
}

fn leave_acquire(open: &mut Open, args: Args, _: u64) {
    /// Taking a free lock, with the wrapper's own share, takes less than this part of a microsecond.
    const FREE_PART: u64 = 4;
    queue(lock_of(open.slot.row, args)).waiters.fetch_sub(1, Relaxed);
    WAITERS.fetch_sub(1, Relaxed);
    on_thread(|thread| {
        let time = now();
        thread.end_tentative(open, time).then(|| {
            // SAFETY: `enter_acquire` has written it.
            let before: Cell<1> = unsafe { open.lock_cell.assume_init() };
            thread.openmp.lock.rewind(before);
            let took = time.saturating_sub(open.time);
            let has_waited = open.slot.try_lock != 0 || took > microseconds(1) / FREE_PART;
            let is_first = thread.log.header().counters[usize::from(open.slot.id)].count.load(Relaxed) == 0;
            thread.log.header().count(open.slot.id, if has_waited && !is_first { took } else { 0 });
        })
    });
}

struct Release;

impl Logged for Release {
    #[inline(always)]
    fn entered(thread: &mut Thread, open: &mut Open, args: Args) {
        thread.openmp.warm(open.slot.id, open.time);
        write_lock(thread, open, args, open.time);
    }
}

pub const RELEASE: Wrapper = Wrapper { enter: enter_release, leave: leave_logged::<Release> };

fn enter_release(open: &mut Open, args: Args) -> Next {
    let (slot, queue) = (open.slot, queue(lock_of(open.slot.row, args)));
    let is_awaited = || {
        queue.waiters.load(Relaxed) > 0
            && now().saturating_sub(queue.since.load(Relaxed)) > microseconds(BRIEF_US) / 2
    };
    let is_counted = on_thread(|thread| {
        (thread.openmp.is_hot(slot.id) && !is_awaited()).then(|| thread.count(slot, args.caller()))
    });
    if is_counted.is_some() { Next::jump(slot.target) } else { enter_logged::<Release>(open, args) }
}

/// `omp_test_lock`.
pub struct Try;

impl Poll for Try {
    fn before(_: &mut Thread, _: &mut Open, _: Args) {}

    #[inline(always)]
    fn is_news(_: &Open, _: Args, result: u64) -> bool {
        result as i32 != 0
    }

    fn found(thread: &mut Thread, open: &mut Open, args: Args, time: u64) {
        write_lock(thread, open, args, time);
    }

    fn after(_: &mut Thread, _: &mut Open) {}
}
