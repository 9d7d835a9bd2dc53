//! Decodes a shard's synchronisation points into the ids and the clock of the whole trace.

use weft_proto::varint::{Decoder, Input};
use weft_proto::*;

use super::head;
use crate::grown;
use crate::matching::Matcher;
use crate::mpi_event::{CallEnd, MpiEvent, MpiKind};
use crate::output::*;
use crate::reorder::{Item, PendingSync, ReorderBuffer};

/// How many barriers and commands a later record can still name: in all shards, and at least in each.
const RECENT: usize = 1 << 18;
const MIN_RECENT: usize = 1 << 12;

/// The log that one [`super::ShardModel`] wrote.
pub struct SyncLog<'a, B> {
    /// Puts the next block in the buffer that it is given, or leaves that empty at the end.
    pub next_block: B,
    /// Maps its file's ids to the trace's.
    pub ids: &'a Translation,
    /// Maps its host's clock onto the trace's.
    pub shift: ClockShift,
}

/// The whole trace's numbers for a shard's latest barriers or commands.
struct Renumbering {
    pairs: Vec<Option<(u64, u64)>>,
    capacity: usize,
}

impl Renumbering {
    fn insert(&mut self, own: u64, number: u64) {
        *grown(&mut self.pairs, own as usize % self.capacity) = Some((own, number));
    }

    fn get(&self, own: u64) -> Option<u64> {
        self.pairs.get(own as usize % self.capacity)?.filter(|pair| pair.0 == own).map(|pair| pair.1)
    }
}

/// What a record's fields are relative to.
struct Context<'a> {
    /// The record's head, and its time on the host's clock and on the trace's.
    head: u64,
    host_time: Nanos,
    time: Nanos,
    /// Its call: an index into `sites`, and the time of the entry.
    call: (usize, Nanos),
    request: RequestId,
    sites: Vec<Origin>,
    ids: &'a Translation,
    shift: ClockShift,
}

pub(super) struct SyncReader<'a, B> {
    block: Decoder,
    context: Context<'a>,
    next_block: B,
    barriers: Renumbering,
    commands: Renumbering,
}

/// Reads a few fields of a record.
struct Fields<'r, 'a> {
    input: Input<'r>,
    context: &'r mut Context<'a>,
}

/// Where the records go.
pub(super) struct Receivers<'a> {
    pub matcher: Matcher,
    pub buffer: ReorderBuffer,
    /// Counts the commands of all shards.
    pub commands: u64,
    pub definitions: &'a Definitions,
}

fn choice<T: Copy>(all: &[T], number: u64) -> T {
    *all.get(number as usize).unwrap_or(&all[0])
}

impl Context<'_> {
    #[inline(always)]
    fn origin(&self, (site, time): (usize, Nanos)) -> Origin {
        Origin { time, ..self.sites[site] }
    }

    #[inline(always)]
    fn is_paused(&self) -> bool {
        self.head & head::PAUSED != 0
    }
}

impl Fields<'_, '_> {
    #[inline(always)]
    fn id<I: From<u32> + Translate>(&mut self) -> I {
        self.context.ids.id(self.input.id())
    }

    #[inline(always)]
    fn time(&mut self) -> Nanos {
        match self.input.signed() {
            0 => self.context.time,
            back => self.context.shift.apply(self.context.host_time.wrapping_sub(back as u64)),
        }
    }

    #[inline(always)]
    fn call(&mut self) -> (usize, Nanos) {
        let mut site = self.input.number() as usize;
        if site >= self.context.sites.len() {
            std::hint::cold_path();
            let new =
                Origin { thread: self.id(), time: 0, function: self.id(), site: self.id(), stack: self.id() };
            site = self.context.sites.len();
            self.context.sites.push(new);
        }
        (site, self.time())
    }

    #[inline(always)]
    fn rank(&mut self) -> WorldRank {
        WorldRank(self.tag())
    }

    #[inline(always)]
    fn tag(&mut self) -> i32 {
        self.input.signed() as i32
    }

    #[inline(always)]
    fn request(&mut self) -> RequestId {
        match self.input.signed() {
            0 => RequestId::NONE,
            step => {
                let request = &mut self.context.request;
                request.0 = request.0.wrapping_add((step - i64::from(step > 0)) as u32);
                *request
            }
        }
    }

    #[inline(always)]
    fn bytes(&mut self) -> Bytes {
        Bytes(self.input.number().wrapping_sub(1))
    }

    #[inline(always)]
    fn waiting(&mut self) -> (Nanos, (Nanos, Nanos)) {
        let (from, earlier_ns) = (self.time(), self.input.number());
        (from, (if earlier_ns > 0 { self.time() } else { from }, earlier_ns))
    }

    /// Ends the record, and hands it to the matcher. Each kind has its own copy of this, so that the matcher does not
    /// branch on the kind again.
    #[inline(always)]
    fn give(self, position: u32, time: Nanos, kind: MpiKind, to: &mut Receivers) {
        let Self { input, context } = self;
        drop(input);
        let (origin, is_hidden) = (context.origin(context.call), context.head & head::HIDDEN != 0);
        let event = MpiEvent { time, origin, position, is_hidden, paused: context.is_paused(), kind };
        to.matcher.push(&event, &mut to.buffer, to.definitions);
    }

    #[inline(always)]
    fn mpi(mut self, to: &mut Receivers) {
        let (position, time) = (self.input.id(), self.context.time);
        match self.context.head & head::KIND_MASK {
            head::SEND => {
                let (comm, peer, tag) = (self.id(), self.rank(), self.tag());
                let kind = MpiKind::Send { comm, peer, tag, bytes: self.bytes(), request: self.request() };
                self.give(position, time, kind, to)
            }
            head::POST => {
                let (comm, peer, tag, request) = (self.id(), self.rank(), self.tag(), self.request());
                self.give(position, time, MpiKind::Post { comm, peer, tag, request }, to)
            }
            head::RECEIVED => {
                let (request, peer, tag, bytes) = (self.request(), self.rank(), self.tag(), self.bytes());
                self.give(position, time, MpiKind::Received { request, peer, tag, bytes }, to)
            }
            head::COMPLETED => {
                let request = self.request();
                self.give(position, time, MpiKind::Completed { request }, to)
            }
            head::COLLECTIVE => {
                let (comm, pattern) = (self.id(), choice(Pattern::ALL, self.input.number()));
                let (root, bytes, request) = (self.rank(), self.input.number(), self.request());
                self.give(position, time, MpiKind::Collective { comm, pattern, root, bytes, request }, to)
            }
            head::END => {
                let (time, count, (from, earlier)) = (self.time(), self.input.number(), self.waiting());
                let (failed, can_wait) = (count & 2 != 0, count & 1 != 0);
                let (count, bytes) = ((count >> 2) as u32, self.input.number());
                let end = CallEnd { count, from, earlier, bytes, failed, can_wait };
                self.give(position, time, MpiKind::End(end), to)
            }
            rare => {
                std::hint::cold_path();
                let kind = match rare {
                    head::DROPPED => {
                        MpiKind::Dropped { request: self.request(), cancelled: self.input.number() != 0 }
                    }
                    head::PROBED => MpiKind::Probed { comm: self.id(), peer: self.rank(), tag: self.tag() },
                    head::FINALIZE => MpiKind::Finalize,
                    _ => MpiKind::Gap(self.id()),
                };
                self.give(position, time, kind, to)
            }
        }
    }
}

impl<'a, B: FnMut(&mut Vec<u8>)> SyncReader<'a, B> {
    pub fn new(SyncLog { next_block, ids, shift }: SyncLog<'a, B>, shards: usize) -> Self {
        let renumbering = || Renumbering { pairs: Vec::new(), capacity: (RECENT / shards).max(MIN_RECENT) };
        let (time, request, sites) = (shift.apply(0), RequestId::NONE, vec![Origin::default()]);
        Self {
            block: Decoder::default(),
            context: Context { head: 0, host_time: 0, time, call: (0, 0), request, sites, ids, shift },
            next_block,
            barriers: renumbering(),
            commands: renumbering(),
        }
    }

    #[inline(always)]
    fn fields(&mut self) -> Fields<'_, 'a> {
        Fields { input: self.block.input(), context: &mut self.context }
    }

    /// Moves on to the next record, and returns its time.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<Nanos> {
        if self.block.is_done() {
            std::hint::cold_path();
            self.block.load(&mut self.next_block);
            if self.block.is_done() {
                return None;
            }
        }
        let Fields { mut input, context } = self.fields();
        context.head = input.number();
        if context.head & head::SAME_TIME == 0 {
            context.host_time = context.host_time.wrapping_add(input.number());
            context.time = context.shift.apply(context.host_time);
        }
        Some(context.time)
    }

    /// Passes on the record that [`Self::peek`] found.
    #[inline(always)]
    pub fn apply(&mut self, to: &mut Receivers) {
        let mut fields = self.fields();
        if fields.context.head & head::SAME_ORIGIN == 0 {
            fields.context.call = fields.call();
        }
        match fields.context.head & head::KIND_MASK {
            ..head::LOCAL_SYNC => fields.mpi(to),
            kind => {
                drop(fields);
                match kind {
                    head::LOCAL_SYNC => self.local_sync(&mut to.buffer),
                    head::TEAM_BARRIER => self.team_barrier(&mut to.buffer),
                    _ => {
                        to.commands += 1;
                        to.buffer.push(Item::Command(Box::new(self.command(to.commands))));
                    }
                }
            }
        }
    }

    #[inline(never)]
    fn local_sync(&mut self, buffer: &mut ReorderBuffer) {
        let (origin, paused) = (self.context.origin(self.context.call), self.context.is_paused());
        let mut fields = self.fields();
        let (to, (from, earlier), count) = (fields.time(), fields.waiting(), fields.input.number());
        drop(fields);
        let sync = buffer.open(&PendingSync { origin, from, to, earlier, paused, ..Default::default() });
        for _ in 0..count {
            let mut fields = self.fields();
            let tag = fields.input.number();
            let number = if tag & 3 == 0 { 0 } else { fields.input.number() };
            let met = Point { time: fields.time(), thread: fields.id() };
            drop(fields);
            let source = match tag & 3 {
                0 => Source::Thread,
                1 => self.barriers.get(number).map_or(Source::Thread, Source::Collective),
                _ => Source::Command(self.commands.get(number).unwrap_or(u64::MAX)),
            };
            buffer.depend(sync, Dependency { kind: choice(WaitKind::ALL, tag >> 2), met, source, bytes: 0 });
        }
    }

    #[inline(never)]
    fn team_barrier(&mut self, buffer: &mut ReorderBuffer) {
        let [own, count] = [(); 2].map(|()| self.block.input().number());
        let member = |_| {
            let call = self.fields().call();
            self.context.origin(call)
        };
        let members = (0..count).map(member).collect();
        if let Source::Collective(id) = buffer.collective(CommId::NONE, Pattern::Barrier, members) {
            self.barriers.insert(own, id);
        }
    }

    #[inline(never)]
    fn command(&mut self, serial: u64) -> Command {
        let (origin, paused) = (self.context.origin(self.context.call), self.context.is_paused());
        let mut fields = self.fields();
        let own = fields.input.number();
        let mut command = Command {
            serial,
            origin,
            id: fields.input.id(),
            queue: fields.id(),
            kind: choice(CommandKind::ALL, fields.input.number()),
            name: fields.id(),
            memory: choice(Memory::ALL, fields.input.number()),
            bytes: fields.bytes(),
            blocking: fields.input.number() != 0,
            run: fields.input.number().checked_sub(1).map(|timing| Run {
                timing: choice(Timing::ALL, timing),
                start: fields.time(),
                end: fields.time(),
            }),
            after: Vec::new(),
            paused,
        };
        let count = fields.input.number();
        drop(fields);
        let older = |_| self.commands.get(own.wrapping_sub(self.block.input().number()));
        command.after.extend((0..count).filter_map(older));
        self.commands.insert(own, serial);
        command
    }
}
