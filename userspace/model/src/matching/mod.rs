//! Matches what happens between processes: sends to receives, and the members of collectives.

mod channels;
mod collectives;
mod mailbox;
mod messages;
mod ranks;
mod spawns;
mod windows;

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use weft_proto::*;

use self::collectives::{Collectives, Place, Start};
use self::mailbox::{Arrival, Envelope, Outgoing, Post, Request};
use self::messages::{Context, Messages, unreceived, unsent};
use self::ranks::Slot;
pub(crate) use self::ranks::{FIRST_FOREIGN, Ranks};
use self::spawns::Spawns;
use self::windows::{Step, Windows};
use crate::grown;
use crate::in_use::InUse;
use crate::mpi_event::{CallEnd, MpiEvent, MpiKind};
use crate::output::*;
use crate::reorder::{PendingSync, ReorderBuffer, SyncId};

/// Something inside a call that is settled when the call ends.
#[derive(Default)]
#[repr(u8)]
enum Op {
    /// Keeps the place of something that needs no settling here.
    #[default]
    Nothing,
    /// A message that the call itself completes.
    Sending(Outgoing),
    Receiving(Post),
    /// One that it has only started.
    Started(RequestId),
    Received {
        request: RequestId,
        peer: WorldRank,
        tag: i32,
        bytes: Bytes,
    },
    Completed(RequestId),
    Probed(Envelope),
    Collective(Place),
    Window(Step),
    /// A rank that is awaited, and that the trace does not hold.
    Elsewhere(WorldRank),
}

/// Everything that is on its way between ranks.
#[derive(Default)]
pub(crate) struct Matcher {
    pub ranks: Ranks,
    /// The calls went to the observer without their waits, so those that have waited go to it again.
    pub repeats_calls: bool,
    messages: Messages,
    collectives: Collectives,
    windows: Windows,
    spawns: Spawns,
    /// By thread.
    callers: Vec<Caller>,
}

#[derive(Default)]
struct Caller {
    /// Its rank's, once that has been looked up.
    slot: Option<u32>,
    /// Its stack of operations. Those of calls that have ended stay until others take their places.
    ops: Vec<Op>,
}

fn world_rank(process: ProcessId, definitions: &Definitions) -> WorldRank {
    let rank = definitions.processes[process].rank.and_then(|rank| i32::try_from(rank).ok());
    rank.map_or(WorldRank::UNKNOWN, WorldRank)
}

#[inline(never)]
fn is_spawn(function: FunctionId, definitions: &Definitions) -> bool {
    definitions.functions[function].name.starts_with("MPI_Comm_spawn")
}

impl Matcher {
    pub fn new(ranks: Ranks) -> Self {
        Self { ranks, ..Default::default() }
    }

    /// Collective calls whose other members could not be identified.
    pub fn unmatched_collectives(&self) -> u64 {
        self.collectives.unmatched
    }

    /// Takes the next event. The intervals, messages and collectives that it leads to go to `buffer`.
    #[inline(always)]
    pub fn push(&mut self, event: &MpiEvent, buffer: &mut ReorderBuffer, definitions: &Definitions) {
        let MpiEvent { origin, paused, .. } = *event;
        let slot = match event.kind {
            MpiKind::Received { request, peer, tag, bytes } => {
                return self.defer(event, || Op::Received { request, peer, tag, bytes });
            }
            MpiKind::Completed { request } => return self.defer(event, || Op::Completed(request)),
            MpiKind::Probed { comm, peer, tag: tag @ ANY_TAG.. } => {
                return self.defer(event, || Op::Probed(Envelope { comm, source: peer, tag }));
            }
            MpiKind::Gap(process) => self.ranks.slot(process, definitions),
            _ if event.is_hidden => None,
            _ => match self.callers.get(origin.thread.index()) {
                Some(&Caller { slot: Some(slot), .. }) => Some(slot as Slot),
                _ => self.find_slot(origin.thread, definitions),
            },
        };
        let Self { ranks, messages, collectives, spawns, .. } = self;
        let context = &mut Context { ranks, buffer, definitions };
        match (event.kind, slot) {
            (MpiKind::Send { comm, peer, tag, bytes, request }, Some(slot)) => {
                let (source, peer) = match peer < WorldRank::UNKNOWN {
                    true => (Ranks::foreign(slot), spawns.resolve(Some(slot), peer)),
                    false => (context.ranks.all[slot].world, peer),
                };
                let envelope = Envelope { comm, source, tag };
                match messages.send(slot, unreceived(peer, envelope, origin, bytes, paused), context) {
                    Some(send) if request.is_some() => {
                        let kept = messages.request(slot, request);
                        *kept = Request::Send(send);
                        self.defer(event, || Op::Started(request));
                    }
                    Some(send) => self.defer(event, || Op::Sending(send)),
                    None => self
                        .defer(event, || if request.is_some() { Op::Nothing } else { Op::Elsewhere(peer) }),
                }
            }
            (MpiKind::Send { comm, peer, tag, bytes, .. }, None) => {
                let envelope = Envelope {
                    comm,
                    source: world_rank(definitions.process_of(origin.thread), definitions),
                    tag,
                };
                buffer.message(unreceived(peer, envelope, origin, bytes, paused));
                self.defer(event, || Op::Nothing);
            }
            (MpiKind::Post { comm, peer, tag, request }, Some(slot)) => {
                let post = messages.post(
                    slot,
                    Envelope { comm, source: spawns.named(Some(slot), peer), tag },
                    origin,
                    context,
                );
                if !request.is_some() {
                    return self.defer(event, || Op::Receiving(post));
                }
                let kept = messages.request(slot, request);
                *kept = Request::Receive(post);
                self.defer(event, || Op::Started(request));
            }
            (MpiKind::Collective { comm, pattern, root, bytes, request }, Some(slot)) if comm.is_some() => {
                if pattern == Pattern::AllToAll && bytes == 0 && is_spawn(origin.function, definitions) {
                    spawns.spawn(slot, comm, origin.time, context.ranks, definitions);
                }
                let start = Start { origin, comm, pattern, root, bytes, blocking: !request.is_some() };
                match collectives.start(slot, &start, context) {
                    Some(place) if request.is_some() => {
                        collectives.remember(slot, request, place);
                        self.defer(event, || Op::Nothing);
                    }
                    Some(place) => self.defer(event, || Op::Collective(place)),
                    None => self.defer(event, || Op::Nothing),
                }
            }
            (MpiKind::Collective { .. }, _) => {
                collectives.unmatched += 1;
                self.defer(event, || Op::Nothing);
            }
            (MpiKind::Finalize, Some(slot)) => {
                let (comm, pattern, root) = (CommId::NONE, Pattern::Barrier, WorldRank::ANY);
                let start = Start { origin, comm, pattern, root, bytes: 0, blocking: true };
                let place = collectives.start(slot, &start, context);
                self.defer(event, || place.map_or(Op::Nothing, Op::Collective));
            }
            (MpiKind::Probed { comm, peer, tag }, Some(slot)) => self.step(event, slot, comm, peer, tag),
            (MpiKind::Post { .. } | MpiKind::Finalize | MpiKind::Probed { .. }, None) => {
                self.defer(event, || Op::Nothing)
            }
            (MpiKind::Dropped { request, cancelled }, Some(slot)) => {
                if !messages.drop_request(slot, request, cancelled, context)
                    && let Some(place) = collectives.recall(slot, request)
                {
                    collectives.finish(&place, None, buffer);
                }
            }
            (MpiKind::Gap(_), Some(slot)) => {
                messages.gap(slot, context);
                collectives.gap(slot, buffer);
            }
            (MpiKind::End(end), _) => self.end_call(event, &end, slot, buffer, definitions),
            _ => {}
        }
    }

    /// Takes one of the [`step`]s of a neighbourhood collective or a one-sided call.
    #[inline(never)]
    fn step(&mut self, event: &MpiEvent, slot: Slot, window: CommId, peer: WorldRank, tag: i32) {
        if tag == step::NEIGHBOUR {
            self.collectives.add_source(slot, event.origin.point(), self.ranks.peer(slot, peer));
            return self.defer(event, || Op::Nothing);
        }
        let step = Step { window, rank: self.ranks.all[slot].world, peer, tag, entry: event.origin.point() };
        self.windows.begin(&step);
        self.defer(event, || Op::Window(step));
    }

    #[inline(never)]
    fn find_slot(&mut self, thread: ThreadId, definitions: &Definitions) -> Option<Slot> {
        let slot = self.ranks.slot(definitions.process_of(thread), definitions);
        grown(&mut self.callers, thread.index()).slot = slot.map(|slot| slot as u32);
        slot
    }

    /// Keeps `op` for the end of the call that `event` is in. It is made in its place, since a copy would have to wait
    /// for the writes of its fields.
    #[inline(always)]
    fn defer(&mut self, event: &MpiEvent, op: impl FnOnce() -> Op) {
        let (ops, position) =
            (&mut grown(&mut self.callers, event.origin.thread.index()).ops, event.position as usize);
        if position >= ops.capacity() {
            // Most calls have one or two, and the room of many threads' should fit the cache.
            ops.reserve_exact(position + 1 + position / 2 - ops.len());
        }
        let place = grown(ops, position);
        *place = op();
    }

    /// Carries out what happened inside a call.
    #[inline(always)]
    fn end_call(
        &mut self,
        event: &MpiEvent,
        end: &CallEnd,
        slot: Option<Slot>,
        buffer: &mut ReorderBuffer,
        definitions: &Definitions,
    ) {
        let MpiEvent { time, origin, paused, .. } = *event;
        let (from, earlier) = (end.from, end.earlier);
        let call_bytes = self.repeats_calls.then_some(end.bytes);
        let pending =
            PendingSync { origin, from, to: time, earlier, paused, call_bytes, ..Default::default() };
        let sync: SyncId = if end.can_wait { buffer.open(&pending) } else { None };
        let Self { ranks, messages, collectives, windows, spawns, callers, .. } = self;
        let context = &mut Context { ranks, buffer, definitions };
        let ops = callers.get(origin.thread.index()).map_or(&[][..], |caller| &caller.ops);
        let first = event.position as usize;
        let (mut posted, mut has_received) = (None, false);
        for op in ops.get(first..first + end.count as usize).or(ops.get(first..)).unwrap_or_default() {
            match (op, slot) {
                (Op::Collective(place), _) => collectives.finish(place, sync, context.buffer),
                (Op::Window(step), _) => windows.end(step, |need| context.buffer.depend(sync, need)),
                (Op::Receiving(post), _) => posted = Some(post),
                (&Op::Received { request, peer, tag, bytes }, _) => {
                    let arrival =
                        Arrival { origin, time, peer: spawns.named(slot, peer), tag, bytes, sync, paused };
                    let Some(slot) = slot else {
                        let to = world_rank(definitions.process_of(origin.thread), definitions);
                        let envelope = Envelope { comm: CommId::NONE, source: peer, tag };
                        context.buffer.message(unsent(to, envelope, None, &arrival));
                        continue;
                    };
                    let started = messages.recall(slot, request);
                    let post = match &started {
                        Some(Request::Receive(post)) => Some(post),
                        _ => posted.take_if(|_| !request.is_some()),
                    };
                    messages.receive(slot, post, arrival, context);
                    has_received = true;
                }
                (&Op::Started(id), Some(slot)) if end.failed => {
                    messages
                        .recall(slot, id)
                        .into_iter()
                        .for_each(|it| messages.forget(slot, it, true, context));
                }
                (&Op::Sending(send), Some(slot)) if end.failed => {
                    messages.forget(slot, Request::Send(send), true, context)
                }
                (Op::Sending(send), Some(slot)) => messages.complete(slot, send, sync, context.buffer),
                (&Op::Completed(id), Some(slot)) => match messages.recall(slot, id) {
                    Some(Request::Send(send)) => messages.complete(slot, &send, sync, context.buffer),
                    Some(receive) => messages.forget(slot, receive, false, context),
                    None => {
                        let place = collectives.recall(slot, id);
                        place.iter().for_each(|place| collectives.finish(place, sync, context.buffer));
                    }
                },
                (&Op::Probed(envelope), Some(slot)) => {
                    let envelope = Envelope { source: spawns.named(Some(slot), envelope.source), ..envelope };
                    messages.probe(slot, envelope, origin.time, sync, context.buffer)
                }
                _ => {}
            }
        }
        let Some(slot) = slot else { return };
        if let Some(&post) = posted {
            messages.forget(slot, Request::Receive(post), end.failed, context);
        }
        if has_received && !context.ranks.all[slot].uncertain {
            messages.mark_wrong_order(slot, sync, context.buffer);
        }
    }

    /// The operations that still lack their peers.
    pub fn open_operations(&self) -> Vec<OpenOperation> {
        let mut latest = FxHashMap::default();
        let open = self.messages.open(&self.ranks).chain(self.collectives.open());
        for (origin, peer, is_receive) in open.filter(|(_, peer, _)| peer.0 < FIRST_FOREIGN) {
            let time: &mut Nanos = latest.entry((origin.thread, peer, is_receive)).or_default();
            *time = origin.time.max(*time);
        }
        let open = latest.into_iter().map(|((thread, peer, is_receive), time)| OpenOperation {
            thread,
            peer,
            is_receive,
            time,
        });
        let mut open = Vec::from_iter(open);
        open.sort_unstable();
        open
    }

    /// Gives up all that is still on its way.
    pub fn finish(&mut self, buffer: &mut ReorderBuffer, definitions: &Definitions) {
        let context = &mut Context { ranks: &mut self.ranks, buffer, definitions };
        (0..context.ranks.all.len()).for_each(|slot| self.messages.gap(slot, context));
    }

    /// Notes that `processes` have ended. When a job's last rank has, it is settled as at the end of a trace.
    pub fn end_processes(
        &mut self,
        processes: &[ProcessId],
        buffer: &mut ReorderBuffer,
        definitions: &Definitions,
    ) {
        self.callers.iter_mut().for_each(|caller| caller.slot = None);
        for job in self.ranks.end_processes(processes) {
            let slots = self.ranks.remove_job(job);
            let context = &mut Context { ranks: &mut self.ranks, buffer, definitions };
            slots.iter().for_each(|&slot| self.messages.gap(slot, context));
            self.collectives.remove_job(job, &slots, buffer);
        }
    }

    /// Forgets a communicator, and gives up the collectives that are open on it.
    pub fn forget_communicator(&mut self, comm: CommId, buffer: &mut ReorderBuffer) {
        self.collectives.remove_communicator(comm, buffer);
        self.windows.remove(comm);
    }

    /// Gives up the messages that are on their way on `communicators`.
    pub fn abandon_messages(
        &mut self,
        communicators: &FxHashSet<CommId>,
        buffer: &mut ReorderBuffer,
        definitions: &Definitions,
    ) {
        let context = &mut Context { ranks: &mut self.ranks, buffer, definitions };
        self.messages.abandon_communicators(communicators, context);
    }

    /// Adds the ids that it still names.
    pub fn mark(&self, used: &mut InUse) {
        self.ranks.mark(used);
        self.messages.mark(used);
        self.collectives.mark(used);
        self.windows.mark(used);
    }

    /// Forgets the threads and processes that `folding` has replaced.
    pub fn fold(&mut self, folding: &Folding) {
        folding.threads.keys().for_each(|id| *grown(&mut self.callers, id.index()) = Caller::default());
        self.ranks.fold(folding);
    }

    /// The ranks that a thread may be waiting for, whose call has its operations at the places `ops`.
    pub fn awaited(&self, status: &Status, ops: Range<usize>, definitions: &Definitions) -> Vec<WorldRank> {
        let slot = self.ranks.known_slot(definitions.process_of(status.thread));
        let rank_of = |request: &Request| request.peer(&self.ranks);
        let mut ranks = Vec::new();
        for op in self
            .callers
            .get(status.thread.index())
            .into_iter()
            .flat_map(|it| &it.ops)
            .take(ops.end)
            .skip(ops.start)
        {
            match op {
                Op::Sending(send) => ranks.push(rank_of(&Request::Send(*send))),
                Op::Receiving(post) => ranks.push(post.envelope.source),
                Op::Elsewhere(rank) => ranks.push(*rank),
                Op::Collective(place) => ranks.extend(self.collectives.awaited(place)),
                _ => {}
            }
        }
        let function = &definitions.functions[status.call.unwrap_or_default().function];
        if let (Some(slot), Api::Mpi, Role::Wait | Role::Poll) =
            (slot, function.api().account(), function.role())
        {
            ranks.extend(self.messages.requests(slot).map(rank_of));
            ranks.extend(self.collectives.requests(slot).flat_map(|place| self.collectives.awaited(place)));
        }
        ranks.retain(|rank| rank.0 < FIRST_FOREIGN);
        ranks
    }
}
