//! PyTorch's collectives on CPUs, as requests that start in a method of their group and complete in a wait.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use weft_apis::{GlooOp, Op};
use weft_wire::log::Cell;
use weft_wire::mpi::{Group, MAX_RANKS, UNKNOWN_BYTES, mix};
use weft_wire::note::{CommOrigin, GLOO_COMM, Note, Template};

use crate::arch::Args;
use crate::call::{Logged, Open, Wrapper, enter_logged, leave_logged};
use crate::cells::Cells;
use crate::ids::Ids;
use crate::session::KeepErrno;
use crate::thread::{self, Thread};

/// On AArch64 the place of a method's result is in a register that the thunks do not keep.
pub const CAN_WRAP: bool = cfg!(target_arch = "x86_64");
const MAX_PENDING: usize = 256;
/// The stored forms of a collective's patterns, and of no root.
const BARRIER: u64 = 1;
const ONE_TO_ALL: u64 = 2;
const ALL_TO_ONE: u64 = 3;
const ALL_TO_ALL: u64 = 4;
const NO_ROOT: u64 = u64::MAX;

/// The size of the job, or 0 before its first group is made.
static WORLD_SIZE: AtomicU32 = AtomicU32::new(0);
/// The addresses of the groups that have all its ranks, in the order in which every rank makes them. Only their
/// members are known.
static GROUPS: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];
static GROUP_COUNT: AtomicU32 = AtomicU32::new(0);

pub struct Local {
    ids: Ids,
    /// The address of each collective's `Work`, and its request, oldest first.
    pending: [(u64, u32); MAX_PENDING],
    count: usize,
    collectives: Cells<5, 2>,
    completed: Cell<1>,
    dropped: Cell<2>,
}

impl Default for Local {
    fn default() -> Self {
        let (ids, count, collectives, completed, dropped) = Default::default();
        Self { ids, pending: [(0, 0); MAX_PENDING], count, collectives, completed, dropped }
    }
}

pub fn wrapper(op: GlooOp) -> Wrapper {
    match op {
        GlooOp::Init => Wrapper {
            enter: |open, args| {
                if add_group(args) { enter_logged::<Init>(open, args) } else { open.proceed(false) }
            },
            leave: leave_logged::<Init>,
        },
        GlooOp::Wait | GlooOp::WaitForGradients => Wrapper {
            enter: |open, args| {
                // Other backends wait in the same functions.
                let has_any = |thread: thread::Current| {
                    thread.gloo.pending.iter().take(thread.gloo.count).any(|it| awaits(open, args, it.0))
                };
                if thread::current().is_some_and(has_any) {
                    enter_logged::<Wait>(open, args)
                } else {
                    open.proceed(false)
                }
            },
            leave: leave_logged::<Wait>,
        },
        _ => Wrapper::logged::<Start>(),
    }
}

/// Takes the arguments of a group's constructor, and returns whether that is the job's first.
fn add_group(args: Args) -> bool {
    let (_errno, address, size) = (KeepErrno::new(), args.get(0), args.get(3) as u32);
    GROUPS.iter().for_each(|group| _ = group.compare_exchange(address, 0, Relaxed, Relaxed));
    // With another backend for the whole job, the first of gloo's may be a part of it.
    let is_whole =
        || std::env::var("WORLD_SIZE").ok().and_then(|it| it.parse().ok()).is_none_or(|it: u32| it == size);
    let is_first = WORLD_SIZE.load(Relaxed) == 0 && size as usize <= MAX_RANKS && is_whole();
    if is_first {
        WORLD_SIZE.store(size, Relaxed);
    }
    if size == WORLD_SIZE.load(Relaxed) {
        GROUPS
            .get(GROUP_COUNT.fetch_add(1, Relaxed) as usize)
            .into_iter()
            .for_each(|it| it.store(address, Relaxed));
    }
    is_first
}

struct Init;

impl Logged for Init {
    fn entered(thread: &mut Thread, open: &mut Open, args: Args) {
        thread.log.note(open.time, Note::World { rank: args.get(2) as u32, size: args.get(3) as u32 });
    }
}

struct Start;

impl Logged for Start {
    fn returned(Thread { log, gloo, .. }: &mut Thread, open: &mut Open, args: Args, time: u64, _: bool) {
        // SAFETY: the options are a reference, to a structure that starts with its root.
        let root = |position: u8| unsafe { (args.get(position.into()) as *const u64).read() };
        let (pattern, root) = match open.slot.row.op {
            Op::Gloo(GlooOp::Barrier) => (BARRIER, NO_ROOT),
            Op::Gloo(GlooOp::FromRoot(position)) => (ONE_TO_ALL, root(position)),
            Op::Gloo(GlooOp::ToRoot(position)) => (ALL_TO_ONE, position.map_or(NO_ROOT, root)),
            _ => (ALL_TO_ALL, NO_ROOT),
        };
        if gloo.count == MAX_PENDING {
            log.event(&mut gloo.dropped, time, [gloo.pending[0].1.into(), 0], |_| Template::Dropped);
            gloo.pending.rotate_left(1);
            gloo.count -= 1;
        }
        // SAFETY: the method has put its result there, which is one pointer.
        let (work, request) = (unsafe { (args.get(0) as *const u64).read() }, gloo.ids.take());
        gloo.pending[gloo.count] = (work, request);
        gloo.count += 1;
        let group = GROUPS.iter().position(|group| group.load(Relaxed) == args.get(1));
        let lineage = group.map_or(1, |index| mix([u64::from_le_bytes(*b"gloo    "), index as u64]));
        let fields = [pattern, root, UNKNOWN_BYTES, UNKNOWN_BYTES, request.into()];
        log.event(gloo.collectives.get(lineage), time, fields, |log| {
            if group.is_none() {
                return Template::Collective { comm: u16::MAX };
            }
            let size = WORLD_SIZE.load(Relaxed);
            log.note(time, Note::Members { runs: &Group::Leading(Some(size)).runs() });
            log.note(time, Note::Comm { number: GLOO_COMM, origin: CommOrigin::Made, lineage, size });
            Template::Collective { comm: GLOO_COMM }
        });
    }
}

/// Whether the wait `open` is for the collective whose `Work` is at this address.
fn awaits(open: &Open, args: Args, work: u64) -> bool {
    open.slot.row.op == Op::Gloo(GlooOp::WaitForGradients) || work == args.get(0)
}

struct Wait;

impl Logged for Wait {
    fn returned(Thread { log, gloo, .. }: &mut Thread, open: &mut Open, args: Args, time: u64, _: bool) {
        for index in 0..std::mem::take(&mut gloo.count) {
            let (work, request) = gloo.pending[index];
            if awaits(open, args, work) {
                log.event(&mut gloo.completed, time, [request.into()], |_| Template::Completed);
            } else {
                gloo.pending[gloo.count] = (work, request);
                gloo.count += 1;
            }
        }
    }
}
