//! The process's communicators, datatypes and requests, which any of its threads may use.

use std::cell::UnsafeCell;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;
use weft_apis::CommOp;
use weft_wire::mpi::{Group, Lineages, Members, foreign_rank};
use weft_wire::neighbors::Neighbors;
use weft_wire::note::CommOrigin;

use super::Library;
use super::requests::{Operation, Receive, Requests};
use crate::{session, tls};

/// A communicator, as this process sees it.
#[derive(Default)]
pub struct Comm {
    pub members: Members,
    /// This process's rank in it.
    pub rank: Option<u32>,
    pub origin: CommOrigin,
    pub lineage: u64,
    /// Its groups one after the other, as the recorder is told them.
    pub runs: Vec<u64>,
    pub neighbors: Option<Neighbors>,
    /// The ranks that its neighbourhood collectives receive from.
    pub sources: Vec<i32>,
    /// If its remote group is another job's: the index of the first of those, and whether they are parents.
    foreign: Option<(u32, bool)>,
    /// Each peer below this has the same rank in the world.
    plain_peers: u32,
}

impl Comm {
    fn new(members: Members, world_rank: u32, origin: CommOrigin, lineage: u64) -> Self {
        if !members.are_known() {
            return Self::default();
        }
        let runs = [&members.local].into_iter().chain(&members.remote).flat_map(Group::runs).collect();
        let plain_peers = match members.remote.as_ref().unwrap_or(&members.local) {
            Group::Leading(Some(size)) => *size,
            _ => 0,
        };
        let rank = members.local.position(world_rank);
        Self { rank, members, origin, lineage, runs, plain_peers, ..Self::default() }
    }

    /// The stored form of the world rank of a peer.
    #[inline(always)]
    pub fn peer(&self, rank: i32) -> i32 {
        if (rank as u32) < self.plain_peers { rank } else { self.other_peer(rank) }
    }

    #[inline(always)]
    fn other_peer(&self, rank: i32) -> i32 {
        match self.foreign.zip(u32::try_from(rank).ok()) {
            Some(((first, are_parents), rank)) => foreign_rank(first.saturating_add(rank), are_parents),
            None => self.members.peer(rank),
        }
    }
}

#[derive(Default)]
pub struct Objects {
    pub persistent: FxHashMap<u64, Operation>,
    /// The messages that matching probes have claimed.
    pub claimed: FxHashMap<u64, (u32, Receive)>,
    /// The last order of the recorder's that a thread has acted on.
    pub control: u32,
    /// The world rank and the world's size, once MPI has started.
    place: Option<(u32, u32)>,
    comms: FxHashMap<u64, Arc<Comm>>,
    /// The groups that one-sided epochs have named.
    pub groups: FxHashMap<u64, Group>,
    /// How many processes it has spawned.
    children: u32,
    lineages: Lineages,
    sizes: FxHashMap<u64, u64>,
}

#[derive(Default)]
struct Process {
    /// The one thread that has used the requests so far, if the program has promised MPI to call it from one thread at
    /// a time. It does without the lock, whose atomic write would wait for the message that MPI has just stored.
    sole_user: AtomicUsize,
    /// Calls have gone unseen since the requests were last used.
    are_requests_stale: AtomicBool,
    requests: UnsafeCell<Requests>,
    requests_lock: Mutex<()>,
    objects: Mutex<Objects>,
}

static OBJECTS: AtomicPtr<Process> = AtomicPtr::new(null_mut());
/// How often a handle has lost its meaning, so that threads must ask for it again.
pub static COMM_CHANGES: AtomicU32 = AtomicU32::new(0);
pub static TYPE_CHANGES: AtomicU32 = AtomicU32::new(0);

#[inline(always)]
fn process() -> &'static Process {
    // SAFETY: it is null, or from a box that is never freed.
    unsafe { OBJECTS.load(Acquire).as_ref() }.unwrap_or_else(create)
}

/// The lock is never held across a call into MPI, which may call the program back.
pub fn lock() -> MutexGuard<'static, Objects> {
    process().objects.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline(always)]
fn this_thread() -> usize {
    std::ptr::from_ref(tls::local()) as usize
}

/// Runs `work` on the requests in flight. Only a wrapper of an MPI call may.
#[inline(always)]
pub fn with_requests<T>(work: impl FnOnce(&mut Requests) -> T) -> T {
    #[cold]
    #[inline(never)]
    fn share(process: &Process) -> MutexGuard<'_, ()> {
        let turn = process.requests_lock.lock().unwrap_or_else(PoisonError::into_inner);
        process.sole_user.store(0, Relaxed);
        turn
    }
    let process = process();
    let _turn = (process.sole_user.load(Relaxed) != this_thread()).then(|| share(process));
    // SAFETY: this thread has the lock, or is the only one inside MPI.
    let requests = unsafe { &mut *process.requests.get() };
    if process.are_requests_stale.load(Relaxed) {
        process.are_requests_stale.store(false, Relaxed);
        requests.forget_active();
    }
    work(requests)
}

/// The same, if the calling thread needs no lock for that and they are up to date.
#[inline(always)]
pub fn with_own_requests<T>(work: impl FnOnce(&mut Requests) -> Option<T>) -> Option<T> {
    // SAFETY: as in `process`.
    let process = unsafe { OBJECTS.load(Acquire).as_ref() }?;
    let is_own =
        process.sole_user.load(Relaxed) == this_thread() && !process.are_requests_stale.load(Relaxed);
    // SAFETY: this thread is the only one inside MPI.
    if is_own { work(unsafe { &mut *process.requests.get() }) } else { None }
}

/// Calls have gone unseen, so any request's handle may have been freed and used again.
pub fn forget_requests() {
    process().are_requests_stale.store(true, Relaxed);
}

#[cold]
fn create() -> &'static Process {
    let new = Box::into_raw(Box::default());
    // SAFETY: as in `process`.
    unsafe {
        &*OBJECTS.compare_exchange(null_mut(), new, AcqRel, Acquire).map_or_else(|other| other, |_| new)
    }
}

/// Starts afresh, after a fork that may have left the lock held, or after calls that went unseen.
pub fn reset() {
    OBJECTS.store(null_mut(), Release);
}

fn changed(counter: &AtomicU32) {
    counter.fetch_add(1, Release);
    session::advance_epoch();
}

/// The world rank and the world's size. The first answer also brings in what MPI predefines.
pub fn place(library: &Library) -> Option<(u32, u32)> {
    if let Some(place) = lock().place {
        return Some(place);
    }
    let ((rank, size), is_concurrent) = (library.place()?, library.is_concurrent());
    let intra = |local| Members { local, remote: None };
    let world = Comm::new(intra(Group::Leading(Some(size))), rank, CommOrigin::World, Lineages::WORLD);
    let own = Comm::new(intra(Group::of([Some(rank)])), rank, CommOrigin::Own, Lineages::of_self(rank));
    let parent =
        library.parent().map(|handle| (handle, Comm { foreign: Some((0, true)), ..Comm::default() }.into()));
    let mut objects = lock();
    objects.comms.extend(parent);
    objects.comms.extend([(library.world, world.into()), (library.own, own.into())]);
    objects.place = Some((rank, size));
    with_requests(|requests| requests.is_serial = !is_concurrent);
    process().sole_user.store(if is_concurrent { 0 } else { this_thread() }, Relaxed);
    changed(&COMM_CHANGES);
    objects.place
}

/// The communicator behind `handle`. One that was made before the library was injected is described now.
pub fn comm(library: &Library, handle: u64) -> Arc<Comm> {
    let place = place(library);
    if let Some(comm) = lock().comms.get(&handle) {
        return comm.clone();
    }
    let may_ask = session::settings().is_some_and(|it| it.injected) && ![0, library.null].contains(&handle);
    let describe = |(rank, size)| {
        let members = library.members(handle, size)?;
        let lineage = Lineages::of_earlier(&members);
        let comm = Comm::new(members, rank, CommOrigin::Earlier, lineage);
        Some(lock().comms.entry(handle).or_insert(comm.into()).clone())
    };
    place.filter(|_| may_ask).and_then(describe).unwrap_or_default()
}

/// The constructor `op` has made `handle`, from `parent` if it takes one.
pub fn add_comm(library: &Library, op: CommOp, parent: Option<u64>, handle: u64) -> Option<()> {
    let ((rank, size), parent) =
        (place(library)?, parent.map(|parent| comm(library, parent)).unwrap_or_default());
    // A duplicate has its parent's members, and one that does not block cannot be asked about yet.
    let members = if op == CommOp::Dup { parent.members.clone() } else { library.members(handle, size)? };
    let lineage = lock().lineages.make(op, parent.lineage, &members);
    let (neighbors, sources) = match op {
        CommOp::Dup => (parent.neighbors.clone(), parent.sources.clone()),
        _ => library
            .neighbors(op, handle)
            .map_or((None, Vec::new()), |(neighbors, ranks)| (Some(neighbors), ranks)),
    };
    let comm = Comm { neighbors, sources, ..Comm::new(members, rank, CommOrigin::Made, lineage) };
    lock().comms.insert(handle, comm.into());
    changed(&COMM_CHANGES);
    Some(())
}

/// A spawn has made the inter-communicator `handle`.
pub fn add_children(library: &Library, handle: u64) {
    let (count, mut objects) = (library.remote_size(handle).unwrap_or(0), lock());
    let first = objects.children;
    objects.children = first.saturating_add(count);
    objects.comms.insert(handle, Comm { foreign: Some((first, false)), ..Comm::default() }.into());
    changed(&COMM_CHANGES);
}

/// Learns the members of a group that MPI has just accepted.
pub fn add_group(library: &Library, handle: u64) {
    if let Some((_, size)) = place(library).filter(|_| !lock().groups.contains_key(&handle)) {
        let group = library.group_members(handle, size).unwrap_or_default();
        lock().groups.insert(handle, group);
    }
}

/// Whether `handle` is a communicator, window or file that it has seen.
pub fn is_known(handle: u64) -> bool {
    lock().comms.contains_key(&handle)
}

/// Forgets a communicator, window, file or group.
pub fn free_comm(handle: u64) {
    let mut objects = lock();
    if objects.groups.remove(&handle).is_some() || !objects.comms.contains_key(&handle) {
        return;
    }
    if let Some(comm) = objects.comms.remove(&handle).filter(|comm| comm.origin == CommOrigin::Made) {
        objects.lineages.free(comm.lineage);
    }
    changed(&COMM_CHANGES);
}

/// The size of the datatype `handle`, if it is known.
pub fn type_size(library: &Library, handle: u64) -> Option<u64> {
    let predefined = || library.types.iter().find(|(own, _)| *own == handle).map(|(_, size)| *size);
    library.abi.predefined_size(handle).or_else(|| lock().sizes.get(&handle).copied()).or_else(predefined)
}

/// Sets the size of a derived datatype, or forgets it.
pub fn set_type_size(handle: u64, size: Option<u64>) {
    let sizes = &mut lock().sizes;
    let before = match size.filter(|_| sizes.try_reserve(1).is_ok()) {
        Some(size) => sizes.insert(handle, size),
        None => sizes.remove(&handle),
    };
    if before.is_some() && before != size {
        changed(&TYPE_CHANGES);
    }
}
