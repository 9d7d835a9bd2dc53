//! Decodes a shard's synchronisation points into the ids and the clock of the whole trace.

use weft_proto::varint::Decoder;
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

pub(super) struct SyncReader<'a, B> {
    input: Decoder,
    /// The head of the next record, and its time on the host's clock and on the trace's.
    head: u64,
    host_time: Nanos,
    time: Nanos,
    origin: Origin,
    request: RequestId,
    sites: Vec<Origin>,
    log: SyncLog<'a, B>,
    barriers: Renumbering,
    commands: Renumbering,
}

fn choice<T: Copy>(all: &[T], number: u64) -> T {
    *all.get(number as usize).unwrap_or(&all[0])
}

impl<'a, B: FnMut(&mut Vec<u8>)> SyncReader<'a, B> {
    pub fn new(log: SyncLog<'a, B>, shards: usize) -> Self {
        let renumbering = || Renumbering { pairs: Vec::new(), capacity: (RECENT / shards).max(MIN_RECENT) };
        Self {
            input: Decoder::default(),
            head: 0,
            host_time: 0,
            time: log.shift.apply(0),
            origin: Origin::default(),
            request: RequestId::NONE,
            sites: Vec::new(),
            log,
            barriers: renumbering(),
            commands: renumbering(),
        }
    }

    /// Moves on to the next record, and returns its time.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<Nanos> {
        if self.input.is_done() {
            (self.log.next_block)(self.input.refill());
            if self.input.is_done() {
                return None;
            }
        }
        self.head = self.input.number();
        if self.head & head::SAME_TIME == 0 {
            self.host_time = self.host_time.wrapping_add(self.input.number());
            self.time = self.log.shift.apply(self.host_time);
        }
        Some(self.time)
    }

    #[inline(always)]
    fn id<I: From<u32> + Translate>(&mut self) -> I {
        self.log.ids.id(self.input.id())
    }

    #[inline(always)]
    fn time(&mut self) -> Nanos {
        match self.input.signed() {
            0 => self.time,
            back => self.log.shift.apply(self.host_time.wrapping_sub(back as u64)),
        }
    }

    #[inline(always)]
    fn origin(&mut self) -> Origin {
        let site = match self.input.number().checked_sub(1) {
            Some(index) => self.sites.get(index as usize).copied().unwrap_or_default(),
            None => self.new_site(),
        };
        Origin { time: self.time(), ..site }
    }

    #[cold]
    fn new_site(&mut self) -> Origin {
        let site =
            Origin { thread: self.id(), time: 0, function: self.id(), site: self.id(), stack: self.id() };
        self.sites.push(site);
        site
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
                self.request.0 = self.request.0.wrapping_add((step - i64::from(step > 0)) as u32);
                self.request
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

    /// Hands the record that [`Self::peek`] found to `matcher` or `buffer`. `commands` counts those of all shards.
    #[inline(always)]
    pub fn apply(
        &mut self,
        matcher: &mut Matcher,
        buffer: &mut ReorderBuffer,
        commands: &mut u64,
        definitions: &Definitions,
    ) {
        if self.head & head::SAME_ORIGIN == 0 {
            self.origin = self.origin();
        }
        let paused = self.head & head::PAUSED != 0;
        match self.head & head::KIND_MASK {
            head::LOCAL_SYNC => self.local_sync(paused, buffer),
            head::TEAM_BARRIER => {
                let own = self.input.number();
                let members = (0..self.input.number()).map(|_| self.origin()).collect();
                if let Source::Collective(id) = buffer.collective(CommId::NONE, Pattern::Barrier, members) {
                    self.barriers.insert(own, id);
                }
            }
            head::COMMAND => {
                *commands += 1;
                buffer.push(Item::Command(Box::new(self.command(*commands, paused))));
            }
            kind => {
                let event = self.mpi(kind, paused);
                matcher.push(&event, buffer, definitions);
            }
        }
    }

    #[inline(always)]
    fn mpi(&mut self, kind: u64, paused: bool) -> MpiEvent {
        let (position, mut time) = (self.input.id(), self.time);
        let kind = match kind {
            head::SEND => MpiKind::Send {
                comm: self.id(),
                peer: self.rank(),
                tag: self.tag(),
                bytes: self.bytes(),
                request: self.request(),
            },
            head::POST => {
                MpiKind::Post { comm: self.id(), peer: self.rank(), tag: self.tag(), request: self.request() }
            }
            head::RECEIVED => MpiKind::Received {
                request: self.request(),
                peer: self.rank(),
                tag: self.tag(),
                bytes: self.bytes(),
            },
            head::COMPLETED => MpiKind::Completed { request: self.request() },
            head::DROPPED => {
                MpiKind::Dropped { request: self.request(), cancelled: self.input.number() != 0 }
            }
            head::PROBED => MpiKind::Probed { comm: self.id(), peer: self.rank(), tag: self.tag() },
            head::COLLECTIVE => MpiKind::Collective {
                comm: self.id(),
                pattern: choice(Pattern::ALL, self.input.number()),
                root: self.rank(),
                bytes: self.input.number(),
                request: self.request(),
            },
            head::FINALIZE => MpiKind::Finalize,
            head::END => {
                time = self.time();
                let (count, (from, earlier)) = (self.input.number(), self.waiting());
                let (failed, can_wait) = (count & 2 != 0, count & 1 != 0);
                let (count, bytes) = ((count >> 2) as u32, self.input.number());
                MpiKind::End(CallEnd { count, from, earlier, bytes, failed, can_wait })
            }
            _ => MpiKind::Gap(self.id()),
        };
        MpiEvent {
            time,
            origin: self.origin,
            position,
            is_hidden: self.head & head::HIDDEN != 0,
            paused,
            kind,
        }
    }

    fn local_sync(&mut self, paused: bool, buffer: &mut ReorderBuffer) {
        let (to, (from, earlier)) = (self.time(), self.waiting());
        let sync = buffer.open(&PendingSync {
            origin: self.origin,
            from,
            to,
            earlier,
            paused,
            ..Default::default()
        });
        for _ in 0..self.input.number() {
            let tag = self.input.number();
            let source = match tag & 3 {
                0 => Source::Thread,
                1 => self.barriers.get(self.input.number()).map_or(Source::Thread, Source::Collective),
                _ => Source::Command(self.commands.get(self.input.number()).unwrap_or(u64::MAX)),
            };
            let met = Point { time: self.time(), thread: self.id() };
            buffer.depend(sync, Dependency { kind: choice(WaitKind::ALL, tag >> 2), met, source, bytes: 0 });
        }
    }

    fn command(&mut self, serial: u64, paused: bool) -> Command {
        let own = self.input.number();
        let command = Command {
            serial,
            origin: self.origin,
            id: self.input.id(),
            queue: self.id(),
            kind: choice(CommandKind::ALL, self.input.number()),
            name: self.id(),
            memory: choice(Memory::ALL, self.input.number()),
            bytes: self.bytes(),
            blocking: self.input.number() != 0,
            after: (0..self.input.number())
                .filter_map(|_| self.commands.get(own.wrapping_sub(self.input.number())))
                .collect(),
            run: self.input.number().checked_sub(1).map(|timing| Run {
                timing: choice(Timing::ALL, timing),
                start: self.time(),
                end: self.time(),
            }),
            paused,
        };
        self.commands.insert(own, serial);
        command
    }
}
