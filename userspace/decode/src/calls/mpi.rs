//! Turns the MPI calls that uprobes saw into messages and collectives between world ranks.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use weft_apis::{Abi, Api, Arg, CommOp, Item, MpiOp, Shape, Status};
use weft_proto::{ANY_TAG, Kind, RequestId, WorldRank, step};
use weft_wire::mpi::{Collective, CollectiveArgs, Group, Lineages, Members, mix};
use weft_wire::neighbors::Neighbors;
use weft_wire::note::CommOrigin;

use super::communicators::Comm;
use super::datatypes::Datatypes;
use super::requests::{Operation, Receive, Requests, Send};
use super::sites::Sites;
use super::{Call, Context, Returned, Shared, ints};
use crate::output::Output;

/// A process's place in its MPI job.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// Its world rank.
    pub rank: Option<u32>,
    /// The world's size.
    pub size: Option<u32>,
    /// The same for all that share this world.
    pub job: String,
    /// Another job has spawned this one.
    pub spawned: bool,
}

/// One process's MPI objects.
#[derive(Default)]
pub struct Mpi {
    /// As its launcher gave it, until the library says.
    pub placement: Placement,
    /// The job that it and its siblings make, if they form one with no launcher, as PyTorch's `spawn` has them do.
    pub job_of_siblings: Option<String>,
    /// Whether it has made an MPI call.
    pub is_used: bool,
    /// Whether it was seen to start MPI.
    pub saw_init: bool,
    /// It has made an error handler, so exceptions may pass through its calls.
    pub has_error_handler: bool,
    pub(super) requests: Requests,
    datatypes: Datatypes,
    /// Whether the fields below have been set up.
    is_prepared: bool,
    pub(super) abi: Abi,
    world_handle: u64,
    self_handle: u64,
    pub(super) null_handle: u64,
    pub(super) comms: FxHashMap<u64, Arc<Comm>>,
    pub(super) unknown: Arc<Comm>,
    pub(super) groups: FxHashMap<u64, Group>,
    pub(super) lineages: Lineages,
}

#[inline]
pub fn handles(abi: Abi, bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.chunks_exact(abi.size_of(Item::Handle).max(1)).map(|handle| match handle.first_chunk() {
        Some(word) => u64::from_ne_bytes(*word),
        None => handle.first_chunk().map_or(0, |int| u32::from_ne_bytes(*int).into()),
    })
}

#[inline]
pub fn before<'a>(call: &'a Call, arg: Arg) -> &'a [u8] {
    call.row.position(arg).map_or(&[], |position| call.memory(position))
}

#[inline]
pub fn after<'a>(call: &Call, returned: &'a Returned, arg: Arg) -> &'a [u8] {
    call.row.position(arg).map_or(&[], |position| returned.memory(position))
}

pub fn old_handle(abi: Abi, call: &Call) -> Option<u64> {
    handles(abi, before(call, Arg::OldHandle)).next()
}

#[inline]
pub fn new_handle(abi: Abi, call: &Call, returned: &Returned, arg: Arg) -> Option<u64> {
    handles(abi, after(call, returned, arg)).next()
}

#[inline]
pub fn answer(call: &Call, returned: &Returned, arg: Arg) -> Option<i32> {
    ints(after(call, returned, arg)).next()
}

impl Mpi {
    /// Finds the library's constants, before the process's first call is decoded.
    #[inline(always)]
    pub(super) fn prepare(&mut self, shared: &mut Shared, out: &mut Output, sites: &Sites) {
        if !self.is_prepared {
            self.set_up(shared, out, sites);
        }
    }

    #[cold]
    fn set_up(&mut self, shared: &mut Shared, out: &mut Output, sites: &Sites) {
        (self.is_used, self.is_prepared) = (true, true);
        self.unknown = shared.communicators.define(out, Comm::default());
        let Some(&library) =
            sites.modules.iter().find(|&&index| shared.code.module(index).apis.contains(&Api::Mpi))
        else {
            return;
        };
        self.abi = shared.code.module(library).abi;
        // Open MPI's constants are variables, and where the program has a copy of one, that is the one in use.
        let mut addresses = FxHashMap::default();
        for &index in [&library].into_iter().chain(sites.modules.first()).filter(|_| self.abi == Abi::OpenMpi)
        {
            let (elf, bias) = (&shared.code.module(index).elf, sites.space.bias(index).unwrap_or(0));
            let variables = elf.symbols().filter(|symbol| symbol.name.starts_with("ompi_mpi_"));
            addresses
                .extend(variables.map(|symbol| (symbol.name.to_owned(), symbol.address.wrapping_add(bias))));
        }
        for (handle, size) in
            Abi::open_mpi_types().filter_map(|(name, size)| Some((*addresses.get(&name)?, size)))
        {
            self.datatypes.set(handle, Some(size));
        }
        match self.abi.communicators(|name| addresses.get(name).copied()) {
            Some(handles) => [self.world_handle, self.self_handle, self.null_handle] = handles,
            None => self.abi = Abi::Unknown,
        }
        self.define_world(shared, out);
    }

    fn define_world(&mut self, shared: &mut Shared, out: &mut Output) {
        let Placement { rank, size, .. } = self.placement;
        for (handle, origin, lineage, local) in [
            (self.world_handle, CommOrigin::World, Lineages::WORLD, Group::Leading(size)),
            (self.self_handle, CommOrigin::Own, Lineages::of_self(rank.unwrap_or(0)), Group::of([rank])),
        ] {
            let members = Members { local, remote: None };
            let is_like_world = origin == CommOrigin::World;
            self.add(
                shared,
                out,
                handle,
                Comm { lineage, members, origin, is_like_world, ..Comm::default() },
            );
        }
        let duplicates =
            self.comms.extract_if(|handle, comm| comm.is_like_world && *handle != self.world_handle);
        for (handle, comm) in Vec::from_iter(duplicates) {
            let members = Members { local: Group::Leading(size), remote: None };
            self.add(shared, out, handle, Comm { members, ..Comm::clone(&comm) });
        }
    }

    pub(super) fn job_key(&self) -> u64 {
        mix(self.placement.job.bytes().map(u64::from))
    }

    /// Completes a communicator of this process that has its members and its lineage.
    pub(crate) fn define(&self, shared: &mut Shared, out: &mut Output, comm: Comm) -> Arc<Comm> {
        let rank = self.placement.rank.and_then(|rank| comm.members.local.position(rank));
        let in_grid = rank.filter(|_| !comm.dimensions.is_empty());
        let neighbors =
            in_grid.map_or(comm.neighbors, |rank| Neighbors::in_grid(&comm.dimensions, rank as i32));
        let sources =
            in_grid.map_or(comm.sources, |rank| Neighbors::ranks_in_grid(&comm.dimensions, rank as i32));
        let key = mix([self.job_key(), comm.lineage]);
        shared.communicators.define(out, Comm { rank, key, neighbors, sources, ..comm })
    }

    /// Takes the library's own word on the world rank or size, over the launcher's.
    pub(crate) fn learn(
        &mut self,
        shared: &mut Shared,
        out: &mut Output,
        rank: Option<u32>,
        size: Option<u32>,
    ) {
        let size = size.filter(|size| *size as usize <= weft_proto::schema::RankRun::MAX_RANKS);
        let rank = rank.or((size == Some(1)).then_some(0));
        let known = (rank.or(self.placement.rank), size.or(self.placement.size));
        if known != (self.placement.rank, self.placement.size) {
            (self.placement.rank, self.placement.size) = known;
            if self.is_prepared {
                self.define_world(shared, out);
            }
        }
    }

    #[inline]
    pub(super) fn comm(&self, register: u64) -> &Arc<Comm> {
        self.comms.get(&self.abi.handle(register)).unwrap_or(&self.unknown)
    }

    #[inline]
    fn receive(&self, call: &Call) -> Option<Receive> {
        let source = call.int(Arg::Source).filter(|source| *source != self.abi.proc_null())?;
        let comm = self.comm(call.get(Arg::Comm)?);
        let peer = if source == self.abi.any_source() { WorldRank::ANY } else { comm.peer(source) };
        let members = (peer == WorldRank::ANY).then(|| comm.clone());
        Some(Receive { comm: comm.id, members, peer, tag: call.int(Arg::RecvTag)?.max(ANY_TAG) })
    }

    #[inline]
    fn operation(&self, op: MpiOp, call: &Call) -> Operation {
        let comm = self.comm(call.get(Arg::Comm).unwrap_or(0));
        if let MpiOp::Collective(shape) | MpiOp::CollectiveInit(shape) = op {
            let part = |count, datatype, buffer| {
                (
                    call.get(count).and(self.datatypes.bytes(self.abi, call, count, datatype).known()),
                    call.get(buffer) == Some(self.abi.in_place()),
                )
            };
            let args = CollectiveArgs {
                send: part(Arg::Elements, Arg::Type, Arg::Buffer),
                receive: part(Arg::RecvElements, Arg::RecvType, Arg::RecvBuffer),
                root: call.int(Arg::Root),
            };
            let mut collective = Collective::new(shape, &comm.members, comm.rank, args);
            let entry = |counts, rank| self.datatypes.bytes_for(self.abi, call, counts, rank);
            if let (Shape::Neighbor, Some(neighbors)) = (shape, &comm.neighbors) {
                neighbors.add_bytes(&mut collective, args, entry);
            } else if call.row.has_arrays() {
                collective.add_arrays(shape, &comm.members, comm.rank, args, entry);
            }
            return Operation { collective: Some((comm.id, collective)), ..Operation::default() };
        }
        let send = call.int(Arg::Dest).filter(|dest| *dest != self.abi.proc_null()).map(|dest| Send {
            comm: comm.id,
            peer: comm.peer(dest),
            tag: call.int(Arg::Tag).unwrap_or(ANY_TAG),
            bytes: self.datatypes.bytes(self.abi, call, Arg::Elements, Arg::Type),
        });
        Operation { send, receive: self.receive(call), collective: None }
    }

    /// Describes a call's start. Returns the ids of the requests that its handle will stand for.
    #[inline]
    pub(super) fn enter(
        &mut self,
        shared: &mut Shared,
        cx: &mut Context,
        op: MpiOp,
        call: &Call,
    ) -> [RequestId; 2] {
        let blocking = call.row.position(Arg::NewRequest).is_none();
        match op {
            MpiOp::Init => self.saw_init = true,
            MpiOp::Control => cx.emit(call.time, Kind::Control { level: call.at(0) as i32 }),
            MpiOp::ErrorHandler => self.has_error_handler = true,
            _ if self.abi == Abi::Unknown => {}
            MpiOp::Transfer | MpiOp::Collective(_) => {
                if op == MpiOp::Collective(Shape::Neighbor) {
                    let comm = self.comm(call.get(Arg::Comm).unwrap_or(0));
                    for peer in comm.sources.iter().map(|&rank| comm.peer(rank)) {
                        cx.emit(call.time, Kind::Probed { comm: comm.id, peer, tag: step::NEIGHBOUR });
                    }
                }
                return self.requests.start(cx, call.time, &self.operation(op, call), blocking);
            }
            MpiOp::Start => {
                for handle in handles(self.abi, before(call, Arg::Requests)) {
                    if let Some(operation) = self.requests.persistent.get(&handle).cloned() {
                        let ids = self.requests.start(cx, call.time, &operation, false);
                        self.requests.activate(cx, call.time, handle, ids, operation.receive);
                    }
                }
            }
            MpiOp::Wait | MpiOp::Test => {
                self.requests.completing = self.requests.completing.saturating_add(1)
            }
            MpiOp::OneSided | MpiOp::File => {
                if call.row.position(Arg::Type).is_some() {
                    let bytes = self.datatypes.bytes(self.abi, call, Arg::Elements, Arg::Type);
                    cx.emit(call.time, Kind::Moved { bytes });
                }
                self.begin_synchronisation(cx, call);
            }
            MpiOp::Communicator(op) if op.makes_communicator() => {
                self.begin_constructor(&mut shared.pending, op, call);
                // The others are not called by all of one communicator.
                if let (Some(comm), false) =
                    (call.get(Arg::Comm), matches!(op, CommOp::CreateGroup | CommOp::Inter))
                {
                    let collective = Some((self.comm(comm).id, Collective::CONSTRUCTOR));
                    return self.requests.start(
                        cx,
                        call.time,
                        &Operation { collective, ..Operation::default() },
                        blocking,
                    );
                }
            }
            _ => {}
        }
        Default::default()
    }

    /// Describes the end of a call that succeeded.
    #[inline]
    pub(super) fn exit(
        &mut self,
        shared: &mut Shared,
        cx: &mut Context,
        op: MpiOp,
        call: &Call,
        returned: &Returned,
        mut ids: [RequestId; 2],
    ) {
        let (abi, time) = (self.abi, returned.time);
        let status = || abi.status(after(call, returned, Arg::OneStatus), 0);
        let mut receive = None;
        match op {
            _ if abi == Abi::Unknown => return,
            MpiOp::Transfer => receive = self.receive(call),
            MpiOp::Collective(_) => {}
            MpiOp::MatchedRecv => {
                (ids[1], receive) = old_handle(abi, call)
                    .and_then(|it| self.requests.claimed.remove(&it))
                    .map_or((ids[1], None), |(id, it)| (id, Some(it)));
            }
            MpiOp::Communicator(op) => drop(self.end_constructor(shared, cx.out, op, call, returned)),
            MpiOp::OneSided | MpiOp::File => {
                self.end_synchronisation(shared, cx.out, call, returned);
                return;
            }
            MpiOp::Wait | MpiOp::Test => return self.complete(cx, call, returned),
            MpiOp::Rank | MpiOp::Size => return self.check(shared, cx.out, op, call, returned),
            _ => return self.exit_rare(cx, op, call, returned, status()),
        }
        if call.row.position(Arg::NewRequest).is_none() {
            return receive.into_iter().for_each(|receive| cx.emit(time, receive.received(ids[1], status())));
        }
        if let Some(handle) = new_handle(abi, call, returned, Arg::NewRequest) {
            self.requests.activate(cx, time, handle, ids, receive);
        }
    }

    fn exit_rare(
        &mut self,
        cx: &mut Context,
        op: MpiOp,
        call: &Call,
        returned: &Returned,
        status: Option<Status>,
    ) {
        let (abi, time) = (self.abi, returned.time);
        match (op, handles(abi, before(call, Arg::Requests)).next()) {
            (MpiOp::TransferInit | MpiOp::CollectiveInit(_), _) => {
                let operation = self.operation(op, call);
                self.requests.persistent.extend(
                    new_handle(abi, call, returned, Arg::NewRequest).map(|handle| (handle, operation)),
                );
            }
            (MpiOp::Probe | MpiOp::Iprobe, _)
                if op == MpiOp::Probe || answer(call, returned, Arg::Flag).is_some_and(|flag| flag != 0) =>
            {
                let Some(mut receive) = self.receive(call) else { return };
                (receive.peer, receive.tag, _) = receive.resolve(status);
                cx.emit(time, Kind::Probed { comm: receive.comm, peer: receive.peer, tag: receive.tag });
                if let Some(message) = new_handle(abi, call, returned, Arg::NewHandle) {
                    let id = self.requests.new_id();
                    cx.emit(time, receive.post(id));
                    self.requests.claimed.insert(message, (id, receive));
                }
            }
            (MpiOp::Cancel, Some(handle)) => self.requests.cancel(handle),
            (MpiOp::RequestFree, Some(handle)) => {
                self.requests.persistent.remove(&handle);
                if let Some(request) = self.requests.take(handle) {
                    // Nothing will say whether a send's cancel has worked, so that is dropped in both ways.
                    if !request.cancelling || request.receive.is_none() {
                        request.drop_unseen(cx, time, false);
                    }
                    if request.cancelling {
                        request.drop_unseen(cx, time, true);
                    }
                }
            }
            (MpiOp::Datatype(op), _) => self.datatypes.follow(abi, op, call, returned),
            _ => {}
        }
    }

    /// Ends the requests that a wait or a test has completed.
    #[inline]
    fn complete(&mut self, cx: &mut Context, call: &Call, returned: &Returned) {
        let abi = self.abi;
        self.requests.completing = self.requests.completing.saturating_sub(1);
        if call.row.position(Arg::Flag).is_some()
            && answer(call, returned, Arg::Flag).is_none_or(|flag| flag == 0)
        {
            return;
        }
        let requests = before(call, Arg::Requests);
        let statuses = after(
            call,
            returned,
            if call.row.position(Arg::Statuses).is_some() { Arg::Statuses } else { Arg::OneStatus },
        );
        let mut complete = |(place, handle): (usize, Option<u64>)| {
            if let Some(request) = handle.and_then(|handle| self.requests.take(handle)) {
                request.complete(cx, returned.time, abi.status(statuses, place));
            }
        };
        if call.row.position(Arg::Indices).is_some() {
            let handle = |index: i32| {
                handles(abi, requests.get(usize::try_from(index).ok()? * abi.size_of(Item::Handle)..)?).next()
            };
            ints(after(call, returned, Arg::Indices)).map(handle).enumerate().for_each(&mut complete);
        } else if call.row.position(Arg::Requests).is_none() {
            complete((0, Some(abi.handle(call.at(0)))));
        } else {
            handles(abi, requests).map(Some).enumerate().for_each(&mut complete);
        }
    }

    /// Holds what is known of a communicator against the library's answer.
    #[inline]
    fn check(&mut self, shared: &mut Shared, out: &mut Output, op: MpiOp, call: &Call, returned: &Returned) {
        let handle = self.abi.handle(call.at(0));
        let answer = answer(call, returned, Arg::Answer).and_then(|answer| u32::try_from(answer).ok());
        let is_like_world = self.comm(handle).is_like_world;
        match op {
            MpiOp::Rank if is_like_world => self.learn(shared, out, answer, None),
            _ if is_like_world => self.learn(shared, out, None, answer),
            MpiOp::Rank
                if self.comm(handle).rank.zip(answer).is_some_and(|(deduced, told)| deduced != told) =>
            {
                _ = self.comms.remove(&handle)
            }
            _ => {}
        }
    }
}
