//! Keeps a run's matched synchronisation points as a compact log, and reads them back.

use std::io;

use rustc_hash::FxHashMap;
use weft_model::*;
use weft_proto::varint::Decoder;
use weft_proto::*;

use super::DeviceCommand;
use super::spill::Spill;
use crate::diagnosis::activity::Activity;

// A record's first number has its kind in two bits, a sync interval's `paused` in the next, and then how many needs,
// members or earlier commands end the record, or a sleep's kind.
pub(super) const SYNC: u64 = 0;
pub(super) const COLLECTIVE: u64 = 1;
pub(super) const COMMAND: u64 = 2;
pub(super) const SLEEP: u64 = 3;

pub(super) enum Record<'a> {
    /// No later record names a time before this.
    Horizon(Nanos),
    Sync(SyncRecord<'a>),
    Collective(&'a [Point]),
    Sleep(SleepRecord),
    Command {
        serial: u64,
        id: CommandId,
        enqueued: Point,
        after: &'a [u64],
        run: Option<DeviceCommand>,
    },
}

/// What a replay needs of a [`Sleep`].
pub(super) struct SleepRecord {
    pub thread: ThreadId,
    pub from: Nanos,
    /// Its thread is none if the sleep is to keep its length.
    pub woken: Point,
    pub to: Nanos,
    /// Its [`SleepKind`] as a number.
    pub kind: u8,
    pub object: NameId,
}

/// A [`SyncInterval`], whose needs must all be read before the next record.
pub(super) struct SyncRecord<'a> {
    pub thread: ThreadId,
    pub from: Nanos,
    pub to: Nanos,
    pub paused: bool,
    pub needs: Needs<'a>,
}

pub(super) struct Needs<'a> {
    block: &'a mut Decoder,
    count: u64,
    /// The end of their interval, and how many collectives the log has had before it.
    to: Nanos,
    collectives: u64,
}

impl Iterator for Needs<'_> {
    type Item = Dependency;

    #[inline(always)]
    fn next(&mut self) -> Option<Dependency> {
        self.count = self.count.checked_sub(1)?;
        let mut input = self.block.input();
        let (tag, thread) = (input.number(), input.id());
        let (time, bytes) = (self.to.wrapping_sub(input.number()), input.number());
        let source = match tag & 3 {
            0 => Source::Thread,
            1 => Source::Collective(self.collectives.wrapping_sub(input.number())),
            _ => Source::Command(input.number()),
        };
        Some(Dependency {
            kind: WaitKind::ALL[tag as usize >> 2],
            met: Point { time, thread },
            source,
            bytes,
        })
    }
}

#[derive(Default)]
pub(crate) struct Log {
    pub(super) records: Spill,
    /// For each block of those, the earliest time that it names, or once the log is closed, that it or a later one does.
    horizons: Vec<Nanos>,
    /// Each wait's end, thread and causing thread.
    pub(super) jumps: Spill,
    /// The thread that created each thread, where that was seen.
    pub(super) creators: FxHashMap<ThreadId, ThreadId>,
    pub(super) device_ns: FxHashMap<(ProcessId, Activity), Nanos>,
}

impl Observer for Log {
    #[inline(always)]
    fn wait(&mut self, wait: &Wait, _: &Definitions) {
        if wait.cause.is_some() && wait.cause != wait.origin.thread && wait.from < wait.to {
            self.jump(wait.to, wait.origin.thread, wait.cause);
        }
    }

    fn command(&mut self, command: &Command, definitions: &Definitions) {
        if let Some(run) = command.run {
            let key =
                (definitions.process_of(command.origin.thread), Activity::Device(command.kind, command.name));
            crate::diagnosis::tallies::add(self.device_ns.entry(key).or_default(), run.end - run.start);
        }
    }
}

impl Log {
    #[inline(always)]
    fn jump(&mut self, time: Nanos, waiter: ThreadId, cause: ThreadId) {
        let mut out = self.jumps.record().output();
        out.put_time(time);
        out.put(waiter.0);
        out.put(cause.0);
    }

    pub(super) fn add_sleep(&mut self, &SleepRecord { thread, woken, kind, .. }: &SleepRecord) {
        if woken.thread.is_some() {
            self.jump(woken.time, thread, woken.thread);
            self.creators.extend((kind == SleepKind::Start as u8).then_some((thread, woken.thread)));
        }
    }

    /// Adds a block of records, of which none names a time before `earliest`.
    pub(super) fn push(&mut self, records: &[u8], earliest: Nanos) {
        self.records.push_block(records);
        self.horizons.push(earliest);
    }

    pub(super) fn close(&mut self) -> io::Result<()> {
        let mut earliest = Nanos::MAX;
        for horizon in self.horizons.iter_mut().rev() {
            earliest = earliest.min(*horizon);
            *horizon = earliest;
        }
        self.records.close().and(self.jumps.close())
    }

    /// Gives `each` every record.
    #[inline(always)]
    pub(super) fn read(
        &self,
        definitions: &Definitions,
        progress: &Progress,
        mut each: impl FnMut(Record),
    ) -> io::Result<()> {
        let mut reader = Reader::default();
        self.records.forwards(|index, block| {
            each(Record::Horizon(self.horizons.get(index).copied().unwrap_or(Nanos::MAX)));
            #[expect(clippy::redundant_closure, reason = "a reference to it would not be inlined")]
            reader.read(
                block,
                definitions,
                #[inline(always)]
                |record| each(record),
            );
            progress.advance(1);
        })
    }
}

/// Decodes a log's blocks, in their order.
#[derive(Default)]
pub(super) struct Reader {
    /// How many of the records so far were collectives. A need names one by its distance from that count.
    collectives: u64,
    members: Vec<Point>,
    after: Vec<u64>,
}

impl Reader {
    #[inline(always)]
    pub fn read(&mut self, block: &mut Decoder, definitions: &Definitions, mut each: impl FnMut(Record)) {
        while !block.is_done() {
            let mut input = block.input();
            let head = input.number();
            match head & 3 {
                SYNC => {
                    let (thread, to) = (input.id(), input.time());
                    let (from, paused) = (to - input.number(), head & 4 != 0);
                    drop(input);
                    let needs = Needs { block, count: head >> 3, to, collectives: self.collectives };
                    each(Record::Sync(SyncRecord { thread, from, to, needs, paused }));
                }
                COLLECTIVE => {
                    drop(input);
                    self.members.clear();
                    for _ in 0..head >> 3 {
                        let mut input = block.input();
                        self.members.push(Point { thread: input.id(), time: input.time() });
                    }
                    self.collectives += 1;
                    each(Record::Collective(&self.members));
                }
                SLEEP => {
                    let (thread, to, waker, object) = (input.id(), input.time(), input.id(), input.id());
                    let [from, time] = [(); 2].map(|()| to - input.number());
                    drop(input);
                    let (woken, kind) = (Point { time, thread: waker }, (head >> 3) as u8);
                    each(Record::Sleep(SleepRecord { thread, from, woken, to, kind, object }));
                }
                _ => {
                    drop(input);
                    each(read_command(block, head >> 3, &mut self.after, definitions));
                }
            }
        }
    }
}

/// A command that comes after `count` others.
#[inline(never)]
fn read_command<'a>(
    block: &mut Decoder,
    count: u64,
    after: &'a mut Vec<u64>,
    definitions: &Definitions,
) -> Record<'a> {
    let mut input = block.input();
    let (serial, id, thread) = (input.number(), input.id(), input.id());
    let enqueued = Point { thread, time: input.time() };
    let run = input.number().checked_sub(1).map(|timing| DeviceCommand {
        process: definitions.process_of(thread),
        timing: Timing::ALL[timing as usize],
        queue: input.id(),
        kind: CommandKind::ALL[input.number() as usize],
        name: input.id(),
        bytes: Bytes(input.number()),
        memory: Memory::ALL[input.number() as usize],
        start: input.time(),
        end: input.time(),
    });
    drop(input);
    after.clear();
    after.extend((0..count).map(|_| serial - block.input().number()));
    Record::Command { serial, id, enqueued, after, run }
}
