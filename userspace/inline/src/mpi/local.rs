//! One thread's view of the MPI objects, and the writing of its messages and collectives.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use weft_apis::Status;
use weft_wire::log::{Cell, Finished, Log};
use weft_wire::mpi::{ANY_RANK, ANY_TAG, Collective, Pattern, UNKNOWN_BYTES, step};
use weft_wire::note::{COMMS, MAX_EXTRA_WORDS, Note, Template};

use super::Library;
use super::objects::{self, COMM_CHANGES, Comm, TYPE_CHANGES};
use super::pending::Call;
use super::requests::{Active, Receive, Send};
use crate::ids::Ids;
use crate::sandbox;

const CACHED_TYPES: usize = 16;

/// A communicator's number in this thread's notes.
struct Numbered {
    comm: Arc<Comm>,
    number: u16,
    /// The value of `Log::losses` when the recorder was told of it.
    told: u32,
}

impl Numbered {
    fn tell(&mut self, log: &mut Log, time: u64) -> u16 {
        let (Comm { members, origin, lineage, runs, .. }, number) = (&*self.comm, self.number);
        if std::mem::replace(&mut self.told, log.losses()) != log.losses() {
            runs.chunks(MAX_EXTRA_WORDS).for_each(|runs| log.note(time, Note::Members { runs }));
            let size = members.local.size().unwrap_or(0);
            log.note(time, Note::Comm { number, origin: *origin, lineage: *lineage, size });
        }
        number
    }
}

/// A communicator that the thread uses, with its templates. What a call starts has the time of the record before.
pub struct Channel {
    /// 0 once the handle may mean another.
    handle: u64,
    numbered: Numbered,
    send: Cell<4>,
    post: Cell<3>,
    collective: Cell<5>,
    probed: Cell<2>,
}

impl Channel {
    fn new(comm: Arc<Comm>, number: usize) -> Self {
        let (send, post, collective, probed) = Default::default();
        Self {
            handle: 0,
            numbered: Numbered { comm, number: number as u16, told: 0 },
            send,
            post,
            collective,
            probed,
        }
    }

    #[inline(always)]
    pub fn comm(&self) -> &Arc<Comm> {
        &self.numbered.comm
    }

    #[inline(always)]
    pub fn send_event(&mut self, [peer, tag, bytes]: Send, request: u32) -> (&mut Cell<4>, [u64; 4]) {
        (&mut self.send, [peer, tag, bytes, request.into()])
    }

    #[inline(always)]
    pub fn post_event(&mut self, receive: &Receive, request: u32) -> (&mut Cell<3>, [u64; 3]) {
        (&mut self.post, [receive.peer as u64, receive.tag as u64, request.into()])
    }

    #[inline(always)]
    pub fn collective_event(&mut self, collective: Collective, request: u32) -> (&mut Cell<5>, [u64; 5]) {
        let Collective { pattern, root, sent, received } = collective;
        (&mut self.collective, [pattern as u64, root as u64, sent, received, request.into()])
    }

    #[inline(always)]
    pub fn send(&mut self, log: &mut Log, send: Send, request: u32) {
        let (fields, numbered, time) = (self.send_event(send, request).1, &mut self.numbered, log.time());
        let describe = move |log: &mut Log| Template::Send { comm: numbered.tell(log, time) };
        log.event(&mut self.send, time, fields, describe);
    }

    #[inline(always)]
    pub fn post(&mut self, log: &mut Log, receive: &Receive, request: u32) {
        let (fields, numbered, time) = (self.post_event(receive, request).1, &mut self.numbered, log.time());
        let describe = move |log: &mut Log| Template::Post { comm: numbered.tell(log, time) };
        log.event(&mut self.post, time, fields, describe);
    }

    pub fn probed(&mut self, log: &mut Log, time: u64, peer: i32, tag: i32) {
        let numbered = &mut self.numbered;
        let describe = move |log: &mut Log| Template::Probed { comm: numbered.tell(log, time) };
        log.event(&mut self.probed, time, [peer as u64, tag as u64], describe);
    }

    /// Names the ranks that the neighbourhood collective which starts next receives from.
    #[cold]
    fn sources(&mut self, log: &mut Log) {
        let (comm, time) = (self.comm().clone(), log.time());
        comm.sources.iter().for_each(|&rank| self.probed(log, time, comm.peer(rank), step::NEIGHBOUR));
    }

    #[inline(always)]
    pub fn collective(&mut self, log: &mut Log, collective: Collective, request: u32) {
        if collective.pattern == Pattern::Other && collective != Collective::ON_OBJECT {
            self.sources(log);
        }
        let fields = self.collective_event(collective, request).1;
        let (numbered, time) = (&mut self.numbered, log.time());
        let describe = move |log: &mut Log| Template::Collective { comm: numbered.tell(log, time) };
        log.event(&mut self.collective, time, fields, describe);
    }
}

/// The communicators that the thread has used lately.
pub struct Channels {
    /// Never empty.
    all: Vec<Channel>,
    last_used: usize,
    next_replaced: usize,
    changes: u32,
}

impl Channels {
    /// The channel of `handle`, if it is the one that was used last.
    #[inline(always)]
    pub fn latest(&mut self, handle: u64) -> Option<&mut Channel> {
        self.all.get_mut(self.last_used).filter(|channel| channel.handle == handle && handle != 0)
    }

    /// The channel of `handle`.
    #[inline(always)]
    pub fn get(&mut self, library: &Library, handle: u64) -> &mut Channel {
        if self.latest(handle).is_none() {
            std::hint::cold_path();
            self.search(library, handle);
        }
        &mut self.all[self.last_used]
    }

    #[inline(never)]
    fn search(&mut self, library: &Library, handle: u64) {
        match self.all.iter().position(|channel| channel.handle == handle && handle != 0) {
            Some(index) => self.last_used = index,
            None => self.of(objects::comm(library, handle)).handle = handle,
        }
    }

    /// The channel of `comm`.
    pub fn of(&mut self, comm: Arc<Comm>) -> &mut Channel {
        let is_same = |channel: &Channel| Arc::ptr_eq(channel.comm(), &comm);
        self.last_used = self.all.iter().position(is_same).unwrap_or_else(|| {
            if self.all.len() < COMMS && !sandbox::is_closed() && self.all.try_reserve(1).is_ok() {
                self.all.push(Channel::new(comm, self.all.len()));
                return self.all.len() - 1;
            }
            self.next_replaced = (self.next_replaced + 1) % self.all.len();
            self.all[self.next_replaced] = Channel::new(comm, self.next_replaced);
            self.next_replaced
        });
        &mut self.all[self.last_used]
    }
}

/// The sizes of the datatypes that the thread has used lately.
#[derive(Default)]
pub struct Types {
    sizes: [(u64, u64); CACHED_TYPES],
    changes: u32,
}

impl Types {
    #[inline(always)]
    fn entry(&mut self, handle: u64) -> &mut (u64, u64) {
        &mut self.sizes[(handle.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as usize % CACHED_TYPES]
    }

    /// Whether it has the size of the datatype `handle`.
    #[inline(always)]
    pub fn has(&mut self, handle: u64) -> bool {
        self.entry(handle).0 == handle && handle != 0
    }

    /// The size of the datatype `handle`, if it is known.
    #[inline(always)]
    pub fn size(&mut self, library: &Library, handle: u64) -> Option<u64> {
        if !self.has(handle) {
            std::hint::cold_path();
            *self.entry(handle) = (handle, objects::type_size(library, handle)?);
        }
        Some(self.entry(handle).1)
    }
}

/// The templates of the ends of requests.
#[derive(Default)]
pub struct Endings {
    received: Cell<4>,
    completed: Cell<1>,
    dropped: Cell<2>,
}

impl Receive {
    /// The true source, tag and size.
    #[inline(always)]
    pub fn resolve(&self, status: Option<Status>) -> (i32, i32, u64) {
        let Some(status) = status else { return (self.peer, self.tag, UNKNOWN_BYTES) };
        let peer = match (self.peer, &self.comm) {
            (ANY_RANK, Some(comm)) => comm.peer(status.source),
            (peer, _) => peer,
        };
        let tag = if self.tag == ANY_TAG { status.tag.max(ANY_TAG) } else { self.tag };
        (peer, tag, status.bytes.unwrap_or(UNKNOWN_BYTES))
    }

    /// The fields of its `Received` event.
    #[inline(always)]
    fn fields(&self, request: u32, status: Option<Status>) -> [u64; 4] {
        let (peer, tag, bytes) = self.resolve(status);
        [request.into(), peer as u64, tag as u64, bytes]
    }
}

impl Endings {
    #[inline(always)]
    pub fn received(
        &mut self,
        log: &mut Log,
        time: u64,
        receive: &Receive,
        request: u32,
        status: Option<Status>,
    ) {
        log.event(&mut self.received, time, receive.fields(request, status), |_| Template::Received);
    }

    /// The fast path of [`Self::complete`]. `None` if it has written nothing.
    #[inline(always)]
    pub fn try_complete(
        &mut self,
        finished: &mut Finished,
        request: &Active,
        call: Call,
        place: usize,
    ) -> Option<()> {
        match request {
            Active { ids: [own @ 1..=u32::MAX, _], receive: None, is_cancelling: false } => {
                finished.try_event(&mut self.completed, [(*own).into()])
            }
            Active {
                ids: [0, id],
                receive: Some(receive @ Receive { comm: None, .. }),
                is_cancelling: false,
            } => finished.try_event(&mut self.received, receive.fields(*id, call.status(place))),
            Active { ids: [0, _], receive: None, is_cancelling: false } => Some(()),
            _ => None,
        }
    }

    /// Writes the completion of `request`, whose status is at `place` among those of `call`.
    #[inline(always)]
    pub fn complete(&mut self, log: &mut Log, time: u64, request: &Active, call: Call, place: usize) {
        // With no word on whether a cancel worked, claim no message.
        if request.is_cancelling
            && call.status(place).and_then(|it| it.cancelled).unwrap_or(request.receive.is_some())
        {
            return self.drop_unseen(log, time, request, true);
        }
        let [own, received] = request.ids;
        if own != 0 {
            log.event(&mut self.completed, time, [own.into()], |_| Template::Completed);
        }
        if let Some(receive) = &request.receive {
            // The status of a combined send and receive is not to be relied on.
            self.received(log, time, receive, received, if own == 0 { call.status(place) } else { None });
        }
    }

    /// Writes that `request` has ended without its completion being seen.
    #[cold]
    pub fn drop_unseen(&mut self, log: &mut Log, time: u64, request: &Active, was_cancelled: bool) {
        for id in request.ids.into_iter().filter(|id| *id != 0) {
            log.event(&mut self.dropped, time, [id.into(), was_cancelled.into()], |_| Template::Dropped);
        }
    }
}

pub struct Local {
    pub channels: Channels,
    pub ids: Ids,
    pub endings: Endings,
    pub types: Types,
    pub moved: Cell<1>,
    pub control: Cell<1>,
    /// Room for the requests and statuses of a call that has too many for its stack frame.
    pub spill: Vec<u64>,
    /// Whether the recorder has this process's rank from this thread.
    pub has_told_place: bool,
}

impl Local {
    /// `None` if there is no memory for it.
    pub fn new() -> Option<Self> {
        let mut all = Vec::new();
        all.try_reserve_exact(4).ok()?;
        all.push(Channel::new(Arc::default(), 0));
        let channels = Channels { all, last_used: 0, next_replaced: 0, changes: 0 };
        let (ids, endings, types, moved, control, spill, has_told_place) = Default::default();
        Some(Self { channels, ids, endings, types, moved, control, spill, has_told_place })
    }

    /// Forgets the handles that may have changed. If the recorder has given a new order, `control` is that.
    pub fn catch_up(&mut self, is_new_order: bool, control: u32) {
        let [comms, types] = [&COMM_CHANGES, &TYPE_CHANGES].map(|changes| changes.load(Acquire));
        if std::mem::replace(&mut self.channels.changes, comms) != comms {
            self.channels.all.iter_mut().for_each(|channel| channel.handle = 0);
        }
        if self.types.changes != types {
            self.types = Types { changes: types, ..Types::default() };
        }
        if is_new_order {
            let mut objects = objects::lock();
            if std::mem::replace(&mut objects.control, control) & !control & super::BUDGET_BIT != 0 {
                objects::forget_requests();
            }
        }
    }
}
