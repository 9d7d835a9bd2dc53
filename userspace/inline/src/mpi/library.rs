//! Asks the MPI library what a trace cannot see from outside: a communicator's members, a datatype's size.
//!
//! It asks only about handles that the library has just accepted, so no error handler ever runs for weft.

use weft_apis::{Abi, CommOp};
use weft_wire::mpi::{Group, Members};
use weft_wire::neighbors::Neighbors;

use super::translate;
use crate::loaded::{self, Object};
use crate::session::KeepErrno;

/// Every query takes integers and pointers, and ignores those past its own.
type Query = extern "C" fn(u64, u64, u64, u64, u64) -> i32;
/// `MPI_Dist_graph_neighbors`, which has more.
type ListNeighbors = extern "C" fn(u64, u32, *mut i32, *mut i32, u32, *mut i32, *mut i32) -> i32;

/// One loaded MPI library, of a known ABI.
pub struct Library {
    pub abi: Abi,
    pub world: u64,
    pub own: u64,
    pub null: u64,
    /// The predefined datatypes whose handles are addresses, with their sizes.
    pub types: Vec<(u64, u64)>,
    initialized: Query,
    finalized: Query,
    thread_level: Query,
    rank: Query,
    size: Query,
    type_size: Query,
    test_inter: Query,
    group: Query,
    remote_group: Query,
    group_size: Query,
    include: Query,
    translate: Query,
    group_free: Query,
    dimensions: Option<Query>,
    shift: Option<Query>,
    degrees: Option<Query>,
    list_neighbors: Option<ListNeighbors>,
    parent: Option<Query>,
    remote_size: Option<Query>,
}

/// Calls `query` for one result.
fn ask(query: Query, handle: u64) -> Option<u64> {
    let (_errno, mut answer) = (KeepErrno::new(), 0u64);
    (query(handle, &raw mut answer as u64, 0, 0, 0) == 0).then_some(answer)
}

/// Calls a `query` that takes no handle.
fn ask_state(query: Query) -> Option<i32> {
    let mut answer = 0i32;
    (query(&raw mut answer as u64, 0, 0, 0, 0) == 0).then_some(answer)
}

impl Library {
    /// Looks the queries up. It must run before `object` is redirected.
    pub fn new(object: &Object) -> Option<Self> {
        let abi = Abi::detect(&object.path, |name| object.defines(name));
        let query = |name| {
            // SAFETY: the symbol is an MPI function, which fits `Query`.
            object.address_of(name).map(|address| unsafe { std::mem::transmute::<usize, Query>(address) })
        };
        let [world, own, null] = abi.communicators(|name| Some(object.bound_address_of(name)? as u64))?;
        // Where the executable has a copy of a variable, that is the one in use.
        let executable = loaded::executable();
        let address = |name: &str| executable.iter().chain([object]).find_map(|it| it.address_of(name));
        let types = Abi::open_mpi_types().filter(|_| abi == Abi::OpenMpi);
        Some(Self {
            abi,
            world,
            own,
            null,
            types: types.filter_map(|(name, size)| Some((address(&name)? as u64, size))).collect(),
            initialized: query("PMPI_Initialized")?,
            finalized: query("PMPI_Finalized")?,
            thread_level: query("PMPI_Query_thread")?,
            rank: query("PMPI_Comm_rank")?,
            size: query("PMPI_Comm_size")?,
            type_size: query("PMPI_Type_size_x")?,
            test_inter: query("PMPI_Comm_test_inter")?,
            group: query("PMPI_Comm_group")?,
            remote_group: query("PMPI_Comm_remote_group")?,
            group_size: query("PMPI_Group_size")?,
            include: query("PMPI_Group_incl")?,
            translate: query("PMPI_Group_translate_ranks")?,
            group_free: query("PMPI_Group_free")?,
            dimensions: query("PMPI_Cartdim_get"),
            shift: query("PMPI_Cart_shift"),
            degrees: query("PMPI_Dist_graph_neighbors_count"),
            // SAFETY: that is its type.
            list_neighbors: (object.address_of("PMPI_Dist_graph_neighbors"))
                .map(|address| unsafe { std::mem::transmute::<usize, ListNeighbors>(address) }),
            parent: query("PMPI_Comm_get_parent"),
            remote_size: query("PMPI_Comm_remote_size"),
        })
    }

    /// This process's world rank and the world's size. A program that uses only sessions has no world.
    pub fn place(&self) -> Option<(u32, u32)> {
        (ask_state(self.initialized)? != 0 && ask_state(self.finalized)? == 0).then_some(())?;
        Some((ask(self.rank, self.world)? as u32, ask(self.size, self.world)? as u32))
    }

    /// Whether threads may be inside the library at once. The process has a [`Self::place`].
    pub fn is_concurrent(&self) -> bool {
        // Open MPI and MPICH number the levels from 0 to 3. Another numbering only makes weft more careful.
        ask_state(self.thread_level).is_none_or(|level| level >= 3)
    }

    /// The inter-communicator to the ranks that spawned this process. It has a [`Self::place`].
    pub fn parent(&self) -> Option<u64> {
        let (_errno, mut handle) = (KeepErrno::new(), 0u64);
        (self.parent?(&raw mut handle as u64, 0, 0, 0, 0) == 0 && handle != self.null).then_some(handle)
    }

    pub fn remote_size(&self, comm: u64) -> Option<u32> {
        ask(self.remote_size?, comm).map(|size| size as u32)
    }

    pub fn type_size(&self, datatype: u64) -> Option<u64> {
        ask(self.type_size, datatype).filter(|size| *size as i64 >= 0)
    }

    /// The members of `comm`, in a world of `world_size`.
    pub fn members(&self, comm: u64, world_size: u32) -> Option<Members> {
        let local = self.world_ranks(self.group, comm, world_size)?;
        let remote = match ask(self.test_inter, comm)? {
            0 => None,
            _ => Some(self.world_ranks(self.remote_group, comm, world_size)?),
        };
        Some(Members { local, remote })
    }

    /// This process's neighbours in `comm`, if the constructor `op` has given that a topology, and the
    /// ranks that it receives from.
    pub fn neighbors(&self, op: CommOp, comm: u64) -> Option<(Neighbors, Vec<i32>)> {
        let _errno = KeepErrno::new();
        match op {
            CommOp::Cart | CommOp::CartSub => {
                let mut ranks = Vec::new();
                for dimension in 0..ask(self.dimensions?, comm)? {
                    let (mut before, mut after) = (0i32, 0i32);
                    let code = self.shift?(comm, dimension, 1, &raw mut before as u64, &raw mut after as u64);
                    (code == 0).then_some(())?;
                    ranks.extend([before, after]);
                }
                let are_there = ranks.iter().map(|rank| *rank != self.abi.proc_null()).collect();
                ranks.retain(|rank| *rank != self.abi.proc_null());
                Some((Neighbors::Grid(are_there), ranks))
            }
            CommOp::Graph(_) => {
                let (mut sources, mut destinations, mut is_weighted) = (0u32, 0u32, 0u32);
                let [first, second, third] =
                    [&raw mut sources, &raw mut destinations, &raw mut is_weighted].map(|it| it as u64);
                (self.degrees?(comm, first, second, third, 0) == 0).then_some(())?;
                // One more each, since an empty vector's address would pass for `MPI_UNWEIGHTED` or the like.
                let mut lists =
                    [sources, sources, destinations, destinations].map(|count| vec![0; count as usize + 1]);
                let [from, from_weights, to, to_weights] = lists.each_mut().map(|list| list.as_mut_ptr());
                let code =
                    self.list_neighbors?(comm, sources, from, from_weights, destinations, to, to_weights);
                let ranks = lists[0][..if code == 0 { sources as usize } else { 0 }].to_vec();
                Some((Neighbors::Graph { sources, destinations }, ranks))
            }
            _ => None,
        }
    }

    fn free_group(&self, mut group: u64) {
        (self.group_free)(&raw mut group as u64, 0, 0, 0, 0);
    }

    /// The world ranks of the group that `query` gives for `comm`.
    fn world_ranks(&self, query: Query, comm: u64, world_size: u32) -> Option<Group> {
        let (_errno, group) = (KeepErrno::new(), ask(query, comm)?);
        let members = self.group_members(group, world_size);
        self.free_group(group);
        members
    }

    /// The world ranks of `group`.
    pub fn group_members(&self, group: u64, world_size: u32) -> Option<Group> {
        let (_errno, world) = (KeepErrno::new(), ask(self.group, self.world)?);
        let size = ask(self.group_size, group).unwrap_or(0) as u32;
        let among = |ranks: &[i32], target: u64| {
            let mut found = vec![Abi::UNDEFINED; ranks.len()];
            (self.translate)(
                group,
                ranks.len() as u64,
                ranks.as_ptr() as u64,
                target,
                found.as_mut_ptr() as u64,
            );
            found
        };
        let translate = |ranks: &[i32], window: Option<&[i32]>| {
            let (Some(window), mut part) = (window, 0u64) else { return among(ranks, world) };
            if (self.include)(world, window.len() as u64, window.as_ptr() as u64, &raw mut part as u64, 0)
                != 0
            {
                return vec![Abi::UNDEFINED; ranks.len()];
            }
            let found = among(ranks, part);
            self.free_group(part);
            found
        };
        let ranks = match self.abi {
            Abi::Mpich => translate(&Vec::from_iter(0..size as i32), None),
            _ => translate::in_windows(size, world_size, translate),
        };
        self.free_group(world);
        Some(Group::of(ranks.into_iter().map(|rank| rank.try_into().ok())))
    }
}
