//! Decodes a shard's synchronisation points into the ids and the clock of the whole trace.

use weft_proto::varint::{Decoder, Input};
use weft_proto::*;

use super::head;
use crate::grown;
use crate::matching::Matcher;
use crate::mpi_event::{CallEnd, MpiEvent, MpiKind};
use crate::output::*;
use crate::reorder::{Item, PendingSync, ReorderBuffer};
use crate::system::{Sleep, SleepKind};

/// How many commands a later record can still name: in all shards, and at least in each. For barriers, it is the latter.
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
    /// A power of two, less one.
    mask: usize,
}

impl Renumbering {
    fn insert(&mut self, own: u64, number: u64) {
        *grown(&mut self.pairs, own as usize & self.mask) = Some((own, number));
    }

    fn get(&self, own: u64) -> Option<u64> {
        self.pairs.get(own as usize & self.mask)?.filter(|pair| pair.0 == own).map(|pair| pair.1)
    }
}

/// What all records from one place in the program share.
#[derive(Clone, Copy)]
struct Shape {
    head: u32,
    thread: ThreadId,
    function: FunctionId,
    site: FrameId,
    stack: StackId,
}

/// What a record's fields are relative to.
struct Context<'a> {
    /// The record's time, on the host's clock and on the trace's.
    host_time: Nanos,
    time: Nanos,
    request: RequestId,
    shapes: Vec<Shape>,
    ids: &'a Translation,
    shift: Option<ClockShift>,
}

pub(super) struct SyncReader<'a, B> {
    block: Decoder,
    context: Context<'a>,
    next_block: B,
    barriers: Renumbering,
    barrier_count: u64,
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

impl Shape {
    #[inline(always)]
    fn has(&self, flag: u32) -> bool {
        self.head & flag != 0
    }

    /// Its call, which began at `time`.
    #[inline(always)]
    fn origin(&self, time: Nanos) -> Origin {
        let Self { thread, function, site, stack, .. } = *self;
        Origin { thread, time, function, site, stack }
    }
}

impl Context<'_> {
    #[inline(always)]
    fn on_trace(&self, host_time: Nanos) -> Nanos {
        self.shift.as_ref().map_or(host_time, |shift| shift.apply(host_time))
    }
}

impl Fields<'_, '_> {
    #[inline(always)]
    fn id<I: From<u32> + Translate>(&mut self) -> I {
        self.context.ids.id(self.input.id())
    }

    #[inline(always)]
    fn time(&mut self) -> Nanos {
        let back = self.input.signed();
        self.context.on_trace(self.context.host_time.wrapping_sub(back as u64))
    }

    /// A time that is not after the record's.
    #[inline(always)]
    fn earlier(&mut self) -> Nanos {
        match self.input.number() {
            0 => self.context.time,
            back => self.context.on_trace(self.context.host_time.wrapping_sub(back)),
        }
    }

    #[inline(always)]
    fn shape(&mut self) -> Shape {
        let number = (self.input.number() as usize).min(self.context.shapes.len());
        if number == self.context.shapes.len() {
            std::hint::cold_path();
            let (head, thread, function) = (self.input.id(), self.id(), self.id());
            let shape = Shape { head, thread, function, site: self.id(), stack: self.id() };
            self.context.shapes.push(shape);
        }
        let Shape { head, thread, function, site, stack } = self.context.shapes[number];
        Shape { head, thread, function, site, stack }
    }

    /// Moves on to the next record, and returns whether the block has one.
    #[inline(always)]
    fn step(&mut self) -> bool {
        let step = self.input.number();
        if step > 1 {
            self.context.host_time = self.context.host_time.wrapping_add(step - 1);
            self.context.time = self.context.on_trace(self.context.host_time);
        }
        step > 0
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
    fn request(&mut self, shape: Shape) -> RequestId {
        if !shape.has(head::EXTRA) {
            return RequestId::NONE;
        }
        let step = self.input.signed();
        self.context.request.0 = self.context.request.0.wrapping_add(step as u32);
        self.context.request
    }

    #[inline(always)]
    fn bytes(&mut self) -> Bytes {
        Bytes(self.input.number().wrapping_sub(1))
    }

    #[inline(always)]
    fn broken_waits(&mut self) -> (Nanos, Nanos) {
        (self.time(), self.input.number())
    }

    /// Hands an MPI record to the matcher, and then [steps](Self::step). Each kind has its own copy of the matcher's
    /// entry, so that it does not branch on the kind again.
    #[inline(always)]
    fn mpi(mut self, shape: Shape, to: &mut Receivers) -> bool {
        let (mut position, now) = (shape.head >> head::POSITION_SHIFT, self.context.time);
        if position == head::POSITION_LIMIT {
            position = position.wrapping_add(self.input.id());
        }
        let (is_hidden, paused) = (shape.has(head::HIDDEN), shape.has(head::PAUSED));
        macro_rules! give {
            ($entry:expr, $time:expr, $kind:expr) => {{
                let (origin, kind) = (shape.origin($entry), $kind);
                let has_more = self.step();
                drop(self);
                let event = MpiEvent { time: $time, origin, position, is_hidden, paused, kind };
                to.matcher.push(&event, &mut to.buffer, to.definitions);
                has_more
            }};
        }
        match shape.head & head::KIND_MASK {
            head::SEND => {
                let (entry, comm, peer, tag) = (self.earlier(), self.id(), self.rank(), self.tag());
                give!(
                    entry,
                    now,
                    MpiKind::Send { comm, peer, tag, bytes: self.bytes(), request: self.request(shape) }
                )
            }
            head::POST => {
                let (entry, comm, peer, tag) = (self.earlier(), self.id(), self.rank(), self.tag());
                give!(entry, now, MpiKind::Post { comm, peer, tag, request: self.request(shape) })
            }
            head::RECEIVED => {
                let (request, peer, tag, bytes) =
                    (self.request(shape), self.rank(), self.tag(), self.bytes());
                give!(now, now, MpiKind::Received { request, peer, tag, bytes })
            }
            head::COMPLETED => give!(now, now, MpiKind::Completed { request: self.request(shape) }),
            head::COLLECTIVE => {
                let (entry, comm, root) = (self.earlier(), self.id(), self.rank());
                let (pattern, bytes) = (choice(Pattern::ALL, self.tag() as u64), self.input.number());
                give!(
                    entry,
                    now,
                    MpiKind::Collective { comm, pattern, root, bytes, request: self.request(shape) }
                )
            }
            head::END => {
                let (entry, count, bytes, mut time) =
                    (self.earlier(), self.input.id(), self.input.number(), now);
                let mut end =
                    CallEnd { count, from: entry, earlier: (entry, 0), bytes, failed: false, can_wait: true };
                if shape.has(head::EXTRA) {
                    (time, end.from, end.earlier) = (self.time(), self.time(), self.broken_waits());
                    let flags = self.input.number();
                    (end.failed, end.can_wait) = (flags & 2 != 0, flags & 1 != 0);
                }
                give!(entry, time, MpiKind::End(end))
            }
            rare => {
                std::hint::cold_path();
                let (entry, kind) = match rare {
                    head::DROPPED => (
                        now,
                        MpiKind::Dropped {
                            request: self.request(shape),
                            cancelled: self.input.number() != 0,
                        },
                    ),
                    head::PROBED => (
                        self.earlier(),
                        MpiKind::Probed { comm: self.id(), peer: self.rank(), tag: self.tag() },
                    ),
                    head::FINALIZE => (self.earlier(), MpiKind::Finalize),
                    _ => (now, MpiKind::Gap(self.id())),
                };
                give!(entry, now, kind)
            }
        }
    }
}

impl<'a, B: FnMut(&mut Vec<u8>)> SyncReader<'a, B> {
    pub fn new(SyncLog { next_block, ids, shift }: SyncLog<'a, B>, shards: usize) -> Self {
        let mask = (RECENT / shards).max(MIN_RECENT).next_power_of_two() - 1;
        let (time, request, shift) =
            (shift.apply(0), RequestId::NONE, Some(shift).filter(|it| !it.is_none()));
        Self {
            block: Decoder::default(),
            context: Context { host_time: 0, time, request, shapes: Vec::new(), ids, shift },
            next_block,
            barriers: Renumbering { pairs: Vec::new(), mask: MIN_RECENT - 1 },
            barrier_count: 0,
            commands: Renumbering { pairs: Vec::new(), mask },
        }
    }

    #[inline(always)]
    fn fields(&mut self) -> Fields<'_, 'a> {
        Fields { input: self.block.input(), context: &mut self.context }
    }

    /// Moves on to the first record of the next block, and returns its time.
    #[cold]
    pub fn start(&mut self) -> Option<Nanos> {
        self.block.load(&mut self.next_block);
        let has_record = self.fields().step();
        has_record.then_some(self.context.time)
    }

    /// Passes on the present record, and returns the time of the next.
    #[inline(always)]
    pub fn apply(&mut self, to: &mut Receivers) -> Option<Nanos> {
        let mut fields = self.fields();
        let shape = fields.shape();
        let has_more = match shape.head & head::KIND_MASK {
            ..head::LOCAL_SYNC => fields.mpi(shape, to),
            kind => {
                drop(fields);
                match kind {
                    head::LOCAL_SYNC => self.local_sync(shape, &mut to.buffer),
                    head::SLEEP => self.sleep(shape, &mut to.buffer),
                    head::TEAM_BARRIER => self.team_barrier(&mut to.buffer),
                    _ => {
                        to.commands += 1;
                        let command = self.command(shape.origin(0), shape.has(head::PAUSED), to.commands);
                        to.buffer.push(Item::Command(Box::new(command)));
                    }
                }
                self.fields().step()
            }
        };
        if has_more { Some(self.context.time) } else { self.start() }
    }

    #[inline(always)]
    fn local_sync(&mut self, shape: Shape, buffer: &mut ReorderBuffer) {
        let mut fields = self.fields();
        let (origin, to, from) = (shape.origin(fields.earlier()), fields.earlier(), fields.earlier());
        let earlier = if shape.has(head::EXTRA) { fields.broken_waits() } else { (from, 0) };
        let (count, paused) = (fields.input.number(), shape.has(head::PAUSED));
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
                1 => self
                    .barriers
                    .get(self.barrier_count.wrapping_sub(number))
                    .map_or(Source::Thread, Source::Collective),
                _ => Source::Command(self.commands.get(number).unwrap_or(u64::MAX)),
            };
            buffer.depend(sync, Dependency { kind: choice(WaitKind::ALL, tag >> 2), met, source, bytes: 0 });
        }
    }

    #[inline(never)]
    fn sleep(&mut self, shape: Shape, buffer: &mut ReorderBuffer) {
        let mut fields = self.fields();
        let (origin, time, resumed) = (shape.origin(fields.earlier()), fields.earlier(), fields.earlier());
        let begun = Sleep::new(origin, choice(&SleepKind::ALL, fields.input.number()));
        let (woken, object, ns) = (Point { time, thread: fields.id() }, fields.id(), fields.input.number());
        let (wake_ns, paused) = (fields.input.number(), shape.has(head::PAUSED));
        buffer.push(Item::Sleep(Box::new(Sleep { woken, resumed, object, ns, wake_ns, paused, ..begun })));
    }

    #[inline(never)]
    fn team_barrier(&mut self, buffer: &mut ReorderBuffer) {
        let count = self.block.input().number();
        let member = |_| {
            let mut fields = self.fields();
            fields.shape().origin(fields.time())
        };
        if let Source::Collective(id) =
            buffer.collective(CommId::NONE, Pattern::Barrier, (0..count).map(member))
        {
            self.barrier_count += 1;
            self.barriers.insert(self.barrier_count, id);
        }
    }

    #[inline(never)]
    fn command(&mut self, call: Origin, paused: bool, serial: u64) -> Command {
        let mut fields = self.fields();
        let origin = Origin { time: fields.earlier(), ..call };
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
            group: (fields.input.number() != 0).then(|| fields.id()),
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
