//! The model in two steps, joined by a log of synchronisation points.
//!
//! A [`ShardModel`] follows some processes of one file, and needs no other's events. It logs their MPI events, their
//! OpenMP and device dependencies, their sleeps and their device commands. [`match_logs`] merges the logs of all shards by time,
//! and matches them. The logs are in the ids and the clock of their file alone.

mod reader;
mod writer;

use weft_proto::*;

pub use self::reader::SyncLog;
use self::reader::{Receivers, SyncReader};
use self::writer::SyncWriter;
use crate::local::{Local, Peers, is_cut};
use crate::matching::{Matcher, Ranks};
use crate::mpi_event::MpiEvent;
use crate::output::{Call, Collective, Command, Observer, Region, Slice, Unmatched};
use crate::reorder::{Item, MpiObserver, PendingSync, ReorderBuffer, SyncObserver};
use crate::system::Sleep;

/// The fields that all records from one place in the program share: their kind, and these flags.
mod head {
    pub const KIND_MASK: u32 = 15;
    pub const PAUSED: u32 = 1 << 4;
    pub const HIDDEN: u32 = 1 << 5;
    /// It has a request. For the end of a call or a local interval, it is not all as usual.
    pub const EXTRA: u32 = 1 << 6;
    /// Above this, a head has the position of an MPI step, as far as the limit. The rest of that follows in the record.
    pub const POSITION_SHIFT: u32 = 7;
    pub const POSITION_LIMIT: u32 = 15;

    pub const SEND: u32 = 0;
    pub const POST: u32 = 1;
    pub const RECEIVED: u32 = 2;
    pub const COMPLETED: u32 = 3;
    pub const DROPPED: u32 = 4;
    pub const PROBED: u32 = 5;
    pub const COLLECTIVE: u32 = 6;
    pub const FINALIZE: u32 = 7;
    pub const END: u32 = 8;
    pub const GAP: u32 = 9;
    pub const LOCAL_SYNC: u32 = 10;
    pub const TEAM_BARRIER: u32 = 11;
    pub const COMMAND: u32 = 12;
    pub const MEMBER: u32 = 13;
    pub const SLEEP: u32 = 14;
}

/// Where a shard's results go. While the reorder buffer holds nothing, they pass it by.
struct Outputs<'a, O, F> {
    definitions: &'a Definitions,
    observer: O,
    log: SyncWriter<F>,
}

impl<O: Observer, F: FnMut(&[u8])> Peers for Outputs<'_, O, F> {
    #[inline(always)]
    fn push(&mut self, event: &MpiEvent, buffer: &mut ReorderBuffer, _: &Definitions) {
        if buffer.is_empty() { self.log.mpi(event) } else { buffer.push(Item::Mpi(*event)) }
    }

    #[inline(always)]
    fn slice(&mut self, slice: &Slice, buffer: &mut ReorderBuffer) {
        if buffer.is_empty() {
            self.observer.slice(slice, self.definitions)
        } else {
            buffer.push(Item::Slice(*slice))
        }
    }

    #[inline(always)]
    fn call(&mut self, call: &Call, buffer: &mut ReorderBuffer) {
        if !buffer.is_empty() {
            self.flush(buffer);
            if !buffer.is_empty() {
                return buffer.push(Item::Call(*call));
            }
        }
        let wait_ns = buffer.take_wait(&call.origin).unwrap_or(0);
        self.observer.call(&Call { wait_ns, ..*call }, self.definitions)
    }

    #[inline(always)]
    fn region(&mut self, region: &Region, buffer: &mut ReorderBuffer) {
        if buffer.is_empty() {
            self.observer.region(region, self.definitions)
        } else {
            buffer.push(Item::Region(region.clone()))
        }
    }

    #[inline(always)]
    fn flush(&mut self, buffer: &mut ReorderBuffer) {
        buffer.deliver_with(0, self.definitions, &mut self.observer, &mut self.log);
    }
}

/// The first step, for some processes of a trace of one file.
///
/// Its observer gets no message and no MPI collective, and no MPI call has waits.
pub struct ShardModel<'a, O, F>(Local<Outputs<'a, O, F>>);

impl<'a, O: Observer, F: FnMut(&[u8])> ShardModel<'a, O, F> {
    /// For the selected processes that are `wanted`. `store` takes each block of the log.
    pub fn new(trace: &'a Trace, wanted: impl Fn(ProcessId) -> bool, observer: O, store: F) -> Self {
        let outputs = Outputs { definitions: trace.definitions(), observer, log: SyncWriter::new(store) };
        Self(Local::for_trace(trace, wanted, outputs))
    }

    /// The observer that it was given.
    pub fn observer(&mut self) -> &mut O {
        &mut self.0.peers.observer
    }

    #[inline(always)]
    fn deliver(&mut self, now: Nanos) {
        let Outputs { definitions, observer, log } = &mut self.0.peers;
        self.0.buffer.deliver_with(now, definitions, observer, log);
    }

    /// Takes the first of `events` at once if they are an ordinary MPI call with nothing in between, as most of a trace
    /// is. Returns how many it has taken, or 0. That is faster than [`Self::push`], and has the same result.
    #[inline(always)]
    pub fn push_call(&mut self, events: &[Event]) -> usize {
        let Some(plain) = self.0.take_plain_call(events, self.0.peers.definitions) else { return 0 };
        let Outputs { definitions, observer, log } = &mut self.0.peers;
        plain.give(definitions, observer, log)
    }

    /// Takes the next event.
    #[inline(always)]
    pub fn push(&mut self, event: &Event) {
        self.0.push(event, self.0.peers.definitions);
        self.deliver(event.time);
    }

    /// Ends all that is open at `end`, gives the last results and the log's last block, and returns the observer.
    pub fn finish(mut self, end: Nanos) -> O {
        self.0.finish(end, self.0.peers.definitions);
        self.deliver(Nanos::MAX);
        self.0.peers.log.flush();
        self.0.peers.observer
    }
}

/// An observer of results that have no MPI event left among them.
struct Matched<'a, O>(&'a mut O);

impl<O: SyncObserver> MpiObserver for Matched<'_, O> {}

impl<O: SyncObserver> SyncObserver for Matched<'_, O> {
    #[inline(always)]
    fn sync(&mut self, sync: &PendingSync) {
        self.0.sync(sync);
    }

    #[inline(always)]
    fn collective(&mut self, collective: &Collective) {
        self.0.collective(collective);
    }

    fn command(&mut self, command: &Command) {
        self.0.command(command);
    }

    fn sleep(&mut self, sleep: &Sleep) {
        self.0.sleep(sleep);
    }
}

/// The second step, over the logs of all shards of `trace`.
///
/// `messages` learns of every message and unexplained interval, and `observer` of the rest. An interval that has waited
/// for another rank [gives](PendingSync::give) its call once more, with no depth.
pub fn match_logs<'a, B: FnMut(&mut Vec<u8>)>(
    trace: &Trace,
    logs: impl ExactSizeIterator<Item = SyncLog<'a, B>>,
    messages: &mut impl Observer,
    observer: &mut impl SyncObserver,
) -> Unmatched {
    let log = &mut Matched(observer);
    let (definitions, shards) = (trace.definitions(), logs.len());
    let mut readers: Vec<_> = logs.map(|log| SyncReader::new(log, shards)).collect();
    let mut matcher = Matcher::new(Ranks::of(trace, is_cut(trace)));
    matcher.repeats_calls = true;
    let mut to = Receivers { matcher, buffer: ReorderBuffer::default(), commands: 0, definitions };
    let mut order = Tournament::default();
    for (index, reader) in readers.iter_mut().enumerate() {
        reader.start().into_iter().for_each(|time| order.set(index, (time, index as u64)));
    }
    while let Some((now, index)) = order.least() {
        let index = index as usize;
        let reader = &mut readers[index];
        let next = loop {
            let next = reader.apply(&mut to);
            to.buffer.deliver_with(now, definitions, messages, log);
            if next != Some(now) {
                break next;
            }
        };
        match next {
            Some(time) => order.set(index, (time, index as u64)),
            None => order.remove(index),
        }
    }
    let Receivers { mut matcher, mut buffer, .. } = to;
    let open = matcher.open_operations();
    matcher.finish(&mut buffer, definitions);
    buffer.deliver_with(Nanos::MAX, definitions, messages, log);
    Unmatched { collectives: matcher.unmatched_collectives(), open }
}
