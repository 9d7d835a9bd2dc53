//! Asks the MPI library what a trace cannot see from outside: a communicator's members, a datatype's size.
//!
//! It asks only about handles that the library has just accepted, so no error handler ever runs for weft.

use weft_apis::{Abi, Arg, CommOp, MpiOp, Op, TypeOp};
use weft_ebpf_probes::layout::{COMMUNICATOR, DATATYPE};
use weft_ebpf_probes::raw::Head;

use crate::arch::Args;
use crate::loaded::Object;
use crate::session::{self, KeepErrno};
use crate::slot::Slot;
use crate::thread::Thread;

/// A record holds this many ranks. A larger communicator takes several.
const RANKS_PER_RECORD: usize = 8192;

/// Every query takes integers and pointers, and ignores those past its own.
type Query = extern "C" fn(u64, u64, u64, u64, u64) -> i32;

/// One loaded MPI library.
pub struct Library {
    pub abi: Abi,
    queries: Option<Queries>,
}

struct Queries {
    world: u64,
    null: u64,
    initialized: Query,
    type_size: Query,
    test_inter: Query,
    group: Query,
    remote_group: Query,
    group_size: Query,
    translate: Query,
    group_free: Query,
}

impl Library {
    /// Looks the queries up. It must run before `object` is redirected.
    pub fn new(object: &Object) -> Self {
        let abi = Abi::detect(&object.path, |name| object.defines(name));
        let query = |name| {
            // SAFETY: the symbol is an MPI function, which fits `Query`.
            object.address_of(name).map(|address| unsafe { std::mem::transmute::<usize, Query>(address) })
        };
        let queries = || {
            let [world, _, null] =
                abi.communicators(|name| object.bound_address_of(name).map(|address| address as u64))?;
            Some(Queries {
                world,
                null,
                initialized: query("PMPI_Initialized")?,
                type_size: query("PMPI_Type_size_x")?,
                test_inter: query("PMPI_Comm_test_inter")?,
                group: query("PMPI_Comm_group")?,
                remote_group: query("PMPI_Comm_remote_group")?,
                group_size: query("PMPI_Group_size")?,
                translate: query("PMPI_Group_translate_ranks")?,
                group_free: query("PMPI_Group_free")?,
            })
        };
        Self { abi, queries: queries() }
    }

    fn handle_at(&self, address: u64) -> u64 {
        // SAFETY: the library has just used this pointer for a handle of its size.
        unsafe {
            match self.abi {
                Abi::Mpich => (address as *const u32).read_unaligned().into(),
                _ => (address as *const u64).read_unaligned(),
            }
        }
    }
}

/// Calls `query` for one result.
fn ask(query: Query, handle: u64) -> Option<u64> {
    let mut answer = 0u64;
    (query(handle, &raw mut answer as u64, 0, 0, 0) == 0).then_some(answer)
}

impl Queries {
    /// A program that uses only sessions has no `MPI_COMM_WORLD`.
    fn has_world(&self) -> bool {
        let mut flag = 0i32;
        (self.initialized)(&raw mut flag as u64, 0, 0, 0, 0) == 0 && flag != 0
    }

    /// The world ranks of the group that `query` gives for `comm`.
    fn ranks(&self, query: Query, comm: u64) -> Option<Vec<i32>> {
        let mut groups = [ask(query, comm)?, ask(self.group, self.world)?];
        let size = ask(self.group_size, groups[0]).unwrap_or(0) as i32;
        let own: Vec<i32> = (0..size).collect();
        let mut world = vec![0; own.len()];
        let failed = (self.translate)(
            groups[0],
            size as u64,
            own.as_ptr() as u64,
            groups[1],
            world.as_mut_ptr() as u64,
        );
        for group in &mut groups {
            (self.group_free)(std::ptr::from_mut(group) as u64, 0, 0, 0, 0);
        }
        (failed == 0).then_some(world)
    }

    #[cold]
    fn describe(&self, comm: u64, preexisting: bool, thread: &mut Thread, time: u64) -> Option<()> {
        let _errno = KeepErrno::new();
        let mut ranks = self.ranks(self.group, comm)?;
        let size = ranks.len();
        if ask(self.test_inter, comm)? != 0 {
            ranks.extend(self.ranks(self.remote_group, comm)?);
        }
        for part in ranks.chunks(RANKS_PER_RECORD) {
            let pair =
                |pair: &[i32]| pair.iter().rev().fold(0, |word, &rank| word << 32 | u64::from(rank as u32));
            let sizes = [comm, size as u64, (ranks.len() - size) as u64];
            let body: Vec<u64> = sizes.into_iter().chain(part.chunks(2).map(pair)).collect();
            thread.write(Head::new(COMMUNICATOR, preexisting.into(), 0), time, &body);
        }
        Some(())
    }
}

/// Describes a communicator that was made before the library was injected, the first time that it is used.
#[inline(always)]
pub fn before(library: &Library, slot: &Slot, args: Args, thread: &mut Thread) {
    if thread.injected
        && let (Some(queries), Some(position)) = (&library.queries, slot.row.position(Arg::Comm))
    {
        let comm = library.abi.handle(args.get(position));
        if comm != queries.null && comm != 0 && thread.is_new(comm) && queries.has_world() {
            queries.describe(comm, true, thread, session::now());
        }
    }
}

/// Describes what a successful call has made.
#[inline(always)]
pub fn after(library: &Library, slot: &Slot, args: Args, thread: &mut Thread, time: u64) {
    if let Op::Mpi(op @ (MpiOp::Init | MpiOp::Datatype(_) | MpiOp::Communicator(_))) = slot.row.op {
        describe_made(library, op, slot, args, thread, time);
    }
}

#[cold]
fn describe_made(library: &Library, op: MpiOp, slot: &Slot, args: Args, thread: &mut Thread, time: u64) {
    let Some(queries) = &library.queries else { return };
    let handle = |arg| slot.row.position(arg).map(|position| library.handle_at(args.get(position)));
    match op {
        MpiOp::Init => {
            queries.describe(queries.world, true, thread, time);
        }
        MpiOp::Datatype(TypeOp::Commit) => {
            if let Some((datatype, size)) =
                handle(Arg::OldHandle).and_then(|it| Some((it, ask(queries.type_size, it)?)))
            {
                thread.write(Head::new(DATATYPE, 0, 0), time, &[datatype, size]);
            }
        }
        // A duplicate has its parent's members, and one that does not block cannot be asked about yet.
        MpiOp::Communicator(op) if op.makes_communicator() && op != CommOp::Dup && queries.has_world() => {
            if let Some(comm) = handle(Arg::NewHandle).filter(|comm| *comm != queries.null) {
                queries.describe(comm, false, thread, time);
            }
        }
        _ => {}
    }
}
