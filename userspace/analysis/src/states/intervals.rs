//! Keeps each thread's waits and each device's commands, in a few bytes each.

use std::collections::BTreeMap;
use std::io;

use weft_model::*;
use weft_proto::varint::{Decoder, Encoder};
use weft_proto::*;

use super::state::{Reason, State};
use crate::diagnosis::system::sleeps::wait_name;
use crate::diagnosis::usage::Usage;
use crate::store::{Extent, Store};

/// Small, because every thread has one open.
const BLOCK_BYTES: usize = 2000;

/// A thread, or one of a process's devices.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Track {
    Thread(ThreadId),
    Device(ProcessId, u32),
}

/// A start, an end, and an index into the track's states.
pub(super) type Interval = (Nanos, Nanos, usize);

#[derive(Default)]
struct TrackLog {
    open: Encoder,
    blocks: Vec<Extent>,
    states: Vec<State>,
    /// Counted from 1.
    numbers: FlatMap<State, u32>,
}

impl TrackLog {
    #[inline]
    fn add(&mut self, store: &Store, (from, to): (Nanos, Nanos), state: State) {
        if self.open.length() >= BLOCK_BYTES {
            self.blocks.push(store.append(self.open.bytes()));
            self.open.clear();
        }
        let number = self.numbers.entry(state);
        if *number == 0 {
            self.states.push(state);
            *number = self.states.len() as u32;
        }
        let mut out = self.open.output();
        out.put_time(from);
        out.put(to.saturating_sub(from));
        out.put(*number - 1);
    }
}

#[derive(Default)]
pub(crate) struct IntervalLog {
    store: Store,
    threads: Vec<TrackLog>,
    devices: BTreeMap<(ProcessId, u32), TrackLog>,
}

impl IntervalLog {
    /// The devices on which commands of `process` have run.
    pub(super) fn devices_of(&self, process: ProcessId) -> impl Iterator<Item = u32> {
        self.devices.range((process, 0)..=(process, u32::MAX)).map(|((_, device), _)| *device)
    }

    /// The states of `track`, and its intervals in the order in which they came.
    pub(super) fn read(&self, track: Track) -> (Vec<State>, impl Iterator<Item = Interval>) {
        let log = match track {
            Track::Thread(thread) => self.threads.get(thread.index()),
            Track::Device(process, device) => self.devices.get(&(process, device)),
        };
        let (mut blocks, mut last) =
            (log.map_or(&[][..], |log| &log.blocks), log.map(|log| log.open.bytes()));
        let mut block = Decoder::default();
        let intervals = std::iter::from_fn(move || {
            while block.is_done() {
                match blocks.split_off_first() {
                    Some(&extent) => block.load(|bytes| self.store.read(extent, bytes)),
                    None => last.take().map(|last| block.load(|bytes| bytes.extend(last)))?,
                }
            }
            let mut input = block.input();
            let from = input.time();
            Some((from, from + input.number(), input.number() as usize))
        });
        (log.map(|log| log.states.clone()).unwrap_or_default(), intervals)
    }

    pub(super) fn check(&self) -> io::Result<()> {
        self.store.check()
    }
}

/// Fills an [`IntervalLog`] with the waits that the report counts.
pub(crate) struct Recorder<'a> {
    pub log: &'a mut IntervalLog,
    pub usage: &'a mut Usage,
}

impl Recorder<'_> {
    #[inline]
    fn add_wait(&mut self, origin: &Origin, span: (Nanos, Nanos), reason: Reason) {
        let state = State::Waiting { reason, function: origin.function, stack: origin.stack };
        grown(&mut self.log.threads, origin.thread.index()).add(&self.log.store, span, state);
    }
}

impl Observer for Recorder<'_> {
    #[inline]
    fn wait(&mut self, wait: &Wait, definitions: &Definitions) {
        if let Some(part) = self.usage.wait(wait, definitions) {
            self.add_wait(&part.origin, (part.from, part.to), Reason::Wait(part.kind));
        }
    }

    fn sleep(&mut self, sleep: &Sleep, definitions: &Definitions) {
        if wait_name(sleep.kind).is_some() && self.usage.is_analysed(sleep, definitions) {
            self.add_wait(&sleep.origin, (sleep.origin.time, sleep.woken.time), Reason::Sleep(sleep.kind));
        }
    }

    fn command(
        &mut self,
        &Command { origin, queue, kind, name, group, run, .. }: &Command,
        definitions: &Definitions,
    ) {
        // Limits do not say when the device was busy.
        let Some(run) = run.filter(|run| run.timing != Timing::Bound) else { return };
        if !matches!(kind, CommandKind::Marker | CommandKind::Barrier) {
            let device = (definitions.process_of(origin.thread), definitions.queues[queue].device);
            let state = State::Command { kind, name, communicates: group.is_some() };
            self.log.devices.entry(device).or_default().add(&self.log.store, (run.start, run.end), state);
        }
    }
}
