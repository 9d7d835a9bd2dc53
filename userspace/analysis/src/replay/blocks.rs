//! Carries matched synchronisation points from the matcher's thread to the one that finds their waits.
//!
//! They travel as blocks of the [`Log`], since cores pass a few bytes on much faster than whole structures. What the
//! waits need and replays do not goes beside each block, as its details.

use weft_model::*;
use weft_proto::varint::{Decoder, Encoder};
use weft_proto::*;

use super::idlers::Idlers;
use super::log::{COLLECTIVE, COMMAND, Log, Reader, Record, SLEEP, SYNC, SyncRecord};
use super::spill::BLOCK_BYTES;
use crate::timeline::Timelines;

/// A thread that is joined for less than one part in this many of its life may have been told to stop, unseen.
const JOINED_PARTS: u64 = 20;

/// How the names of PyTorch's communication threads start. They sleep on the network, and those sleeps keep their length.
const NETWORK_THREADS: [&str; 4] = ["pt_gloo", "gloo_", "pt_nccl", "pt_tcpstore"];

/// Whether the end of `sleep` moves with the thread that ended it.
fn is_dependency(sleep: &Sleep, timelines: &Timelines, definitions: &Definitions) -> bool {
    let life = |id: ThreadId| timelines.lives.get(id.index());
    let waker_name = &definitions.threads[sleep.woken.thread].name;
    if NETWORK_THREADS.iter().any(|start| waker_name.starts_with(start)) {
        return false;
    }
    life(sleep.woken.thread).and_then(|waker| waker.span).is_some_and(|(born, died)| match sleep.kind {
        SleepKind::Join => sleep.ns >= (died - born) / JOINED_PARTS,
        // What a launcher does is no part of a parallel program's run.
        SleepKind::Start => {
            life(sleep.origin.thread).is_some_and(|it| !it.works)
                || definitions.process_of(sleep.origin.thread) == definitions.process_of(sleep.woken.thread)
        }
        _ => true,
    })
}

/// What the log leaves out of a sync interval.
#[derive(Clone, Copy, Default)]
struct Details {
    function: FunctionId,
    site: FrameId,
    stack: StackId,
    /// As far as it matters whether a call is small.
    call_bytes: Option<u16>,
}

#[derive(Default)]
pub(crate) struct Block {
    records: Vec<u8>,
    details: Vec<Details>,
    /// The [`PendingSync::earlier`] of the intervals that have one, by their place in `details`.
    broken: Vec<(usize, (Nanos, Nanos))>,
    collectives: Vec<(CommId, Pattern)>,
    commands: Vec<Command>,
    sleeps: Vec<Sleep>,
    /// The earliest time that it names.
    earliest: Nanos,
}

pub(crate) struct BlockWriter<'a, F> {
    timelines: &'a Timelines,
    definitions: &'a Definitions,
    idlers: Idlers<'a>,
    records: Encoder,
    block: Block,
    earliest: Nanos,
    collectives: u64,
    send: F,
}

impl<'a, F: FnMut(Block)> BlockWriter<'a, F> {
    pub fn new(timelines: &'a Timelines, definitions: &'a Definitions, send: F) -> Self {
        Self {
            timelines,
            definitions,
            idlers: Idlers::new(timelines),
            records: Encoder::default(),
            block: Block::default(),
            earliest: Nanos::MAX,
            collectives: 0,
            send,
        }
    }

    #[cold]
    pub fn end_block(&mut self) {
        let next =
            Block { details: Vec::with_capacity(self.block.details.len() * 9 / 8), ..Default::default() };
        let (records, earliest) =
            (self.records.bytes().to_vec(), std::mem::replace(&mut self.earliest, Nanos::MAX));
        (self.send)(Block { records, earliest, ..std::mem::replace(&mut self.block, next) });
        self.records.clear();
    }

    /// Where to write a record that names `time`.
    #[inline(always)]
    fn record(&mut self, time: Nanos) -> &mut Encoder {
        if self.records.length() >= BLOCK_BYTES {
            self.end_block();
        }
        self.earliest = self.earliest.min(time);
        &mut self.records
    }
}

impl<F: FnMut(Block)> SyncObserver for BlockWriter<'_, F> {
    #[inline(always)]
    fn sync(&mut self, sync: &PendingSync) {
        let mut out = self.record(sync.from).output();
        out.put(SYNC | u64::from(sync.paused) << 2 | (sync.needs.len() as u64) << 3);
        out.put(sync.origin.thread.0);
        out.put_time(sync.to);
        out.put(sync.to.saturating_sub(sync.from));
        drop(out);
        for need in &sync.needs {
            let (source, number) = match need.source {
                Source::Thread => (0, None),
                Source::Collective(id) => (1, Some(self.collectives.wrapping_sub(id))),
                Source::Command(serial) => (2, Some(serial)),
            };
            let mut out = self.records.output();
            out.put((need.kind as u64) << 2 | source);
            out.put(need.met.thread.0);
            out.put(sync.to.wrapping_sub(need.met.time));
            out.put(need.bytes);
            if let Some(number) = number {
                out.put(number);
            }
            self.earliest = self.earliest.min(need.met.time);
        }
        if sync.earlier.1 > 0 {
            self.block.broken.push((self.block.details.len(), sync.earlier));
        }
        let Origin { function, site, stack, .. } = sync.origin;
        let call_bytes = sync.call_bytes.map(|bytes| bytes.try_into().unwrap_or(u16::MAX));
        self.block.details.push(Details { function, site, stack, call_bytes });
    }

    #[inline(always)]
    fn collective(&mut self, collective: &Collective) {
        self.collectives += 1;
        self.record(Nanos::MAX).output().put(COLLECTIVE | (collective.members.len() as u64) << 3);
        for member in &collective.members {
            let mut out = self.records.output();
            out.put(member.thread.0);
            out.put_time(member.time);
            self.earliest = self.earliest.min(member.time);
        }
        self.block.collectives.push((collective.comm, collective.pattern));
    }

    fn sleep(&mut self, sleep: &Sleep) {
        let waker = if is_dependency(sleep, self.timelines, self.definitions) {
            sleep.woken.thread
        } else {
            ThreadId::NONE
        };
        let start = self.idlers.start_of(sleep);
        let mut out = self.record(sleep.origin.time).output();
        out.put(SLEEP | (sleep.kind as u64) << 3);
        out.put(sleep.origin.thread.0);
        out.put_time(sleep.resumed);
        [waker.0, sleep.object.0].into_iter().for_each(|id| out.put(id));
        [start, sleep.woken.time].into_iter().for_each(|time| out.put(sleep.resumed.saturating_sub(time)));
        drop(out);
        self.block.sleeps.push(*sleep);
    }

    fn command(&mut self, command: &Command) {
        let block = self.record(command.origin.time);
        let mut out = block.output();
        let head = COMMAND | (command.after.len() as u64) << 3;
        [head, command.serial, command.id.0.into(), command.origin.thread.0.into()]
            .into_iter()
            .for_each(|value| out.put(value));
        out.put_time(command.origin.time);
        out.put(command.run.map_or(0, |run| run.timing as u64 + 1));
        if let Some(run) = command.run {
            let fields = [
                command.queue.0.into(),
                command.kind as u64,
                command.name.0.into(),
                command.bytes.0,
                command.memory as u64,
            ];
            fields.into_iter().for_each(|value| out.put(value));
            [run.start, run.end].into_iter().for_each(|time| out.put_time(time));
        }
        drop(out);
        command.after.iter().for_each(|older| block.output().put(command.serial - older));
        self.block.commands.push(command.clone());
    }
}

/// Takes what a [`BlockReader`] reads.
pub(crate) trait BlockObserver: Observer {
    /// The whole of a sync interval, just after its waits.
    #[inline(always)]
    fn interval(&mut self, _: &PendingSync, _: &Definitions) {}
}

#[derive(Default)]
pub(crate) struct BlockReader {
    reader: Reader,
    records: Decoder,
    sync: PendingSync,
    members: Vec<Origin>,
    collectives: u64,
}

impl BlockReader {
    /// Adds `block` to `log`, and gives `observer` its intervals with their waits, its collectives, sleeps and commands.
    /// Calls have no entry time and at most 65,535 bytes, and the members of a collective no call.
    pub fn read(
        &mut self,
        block: Block,
        log: &mut Log,
        definitions: &Definitions,
        observer: &mut impl BlockObserver,
    ) {
        log.push(&block.records, block.earliest);
        self.records.load(|bytes| *bytes = block.records);
        let (mut details, mut broken) = (block.details.iter().enumerate(), &block.broken[..]);
        let (mut patterns, mut sleeps) = (block.collectives.iter(), block.sleeps.iter());
        let (mut commands, observer) = (block.commands.iter(), &mut (log, observer));
        let Self { reader, records, sync, members, collectives } = self;
        reader.read(
            records,
            definitions,
            #[inline(always)]
            |record| match record {
                Record::Sync(SyncRecord { thread, from, to, paused, needs }) => {
                    let Some((place, &Details { function, site, stack, call_bytes })) = details.next() else {
                        return;
                    };
                    sync.origin = Origin { thread, time: from, function, site, stack };
                    (sync.from, sync.to, sync.paused, sync.call_bytes) =
                        (from, to, paused, call_bytes.map(u64::from));
                    sync.earlier = match broken {
                        [(at, earlier), rest @ ..] if *at == place => {
                            broken = rest;
                            *earlier
                        }
                        _ => (from, 0),
                    };
                    sync.needs.clear();
                    for need in needs {
                        sync.needs.push(need);
                    }
                    sync.give(definitions, observer);
                    observer.1.interval(sync, definitions);
                }
                Record::Collective(arrivals) => {
                    let Some(&(comm, pattern)) = patterns.next() else { return };
                    members.clear();
                    members.extend(arrivals.iter().map(|&Point { time, thread }| Origin {
                        thread,
                        time,
                        ..Default::default()
                    }));
                    let collective =
                        Collective { id: *collectives, comm, pattern, members: std::mem::take(members) };
                    observer.collective(&collective, definitions);
                    (*members, *collectives) = (collective.members, *collectives + 1);
                }
                Record::Command { .. } => {
                    commands.next().into_iter().for_each(|it| observer.command(it, definitions))
                }
                Record::Sleep(record) => {
                    observer.0.add_sleep(&record);
                    sleeps.next().into_iter().for_each(|it| observer.sleep(it, definitions))
                }
                Record::Horizon(_) => {}
            },
        );
    }
}
