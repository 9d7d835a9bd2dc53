//! Keeps each thread's waits and blocking calls, and each device's commands, in a few bytes each.

use std::collections::BTreeMap;
use std::io;

use weft_model::*;
use weft_proto::varint::{Decoder, Encoder};
use weft_proto::*;

use super::state::{Reason, State};
use crate::diagnosis::system::sleeps::wait_name;
use crate::diagnosis::usage::Usage;
use crate::replay::BlockObserver;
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
    #[inline]
    pub(super) fn add_to_thread(&mut self, thread: ThreadId, span: (Nanos, Nanos), state: State) {
        grown(&mut self.threads, thread.index()).add(&self.store, span, state);
    }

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

/// Fills an [`IntervalLog`] with the waits that the report counts, and with the rest of the calls that they are in.
pub(crate) struct IntervalWriter<'a> {
    log: &'a mut IntervalLog,
    usage: &'a mut Usage,
    /// Those of the sync interval that is being read.
    waits: Vec<Wait>,
}

impl<'a> IntervalWriter<'a> {
    pub fn new(log: &'a mut IntervalLog, usage: &'a mut Usage) -> Self {
        Self { log, usage, waits: Vec::new() }
    }
}

impl BlockObserver for IntervalWriter<'_> {
    #[inline]
    fn interval(&mut self, sync: &PendingSync, definitions: &Definitions) {
        let Origin { thread, function, stack, .. } = sync.origin;
        let (mut since, mut reached) = (sync.earlier.0.min(sync.from), sync.from);
        for Wait { kind, mut from, to, ns, .. } in self.waits.drain(..) {
            let state = |is_broken| State::Waiting { reason: Reason::Wait(kind), function, stack, is_broken };
            if ns > to - from {
                // The polls of a tight loop are logged in runs, so their time does not lie where their slices do.
                let is_loop = definitions.functions[function].role() == Role::Poll
                    && ns >= to.saturating_sub(since) / 5 * 4;
                match is_loop {
                    true => from = to.saturating_sub(ns),
                    false => self.log.add_to_thread(thread, (since, from), state(true)),
                }
            }
            self.log.add_to_thread(thread, (from, to), state(false));
            (since, reached) = (to, reached.max(to));
        }
        if reached < sync.to && stack.is_some() {
            self.log.add_to_thread(thread, (reached, sync.to), State::Calling { function, stack });
        }
    }
}

impl Observer for IntervalWriter<'_> {
    #[inline]
    fn wait(&mut self, wait: &Wait, definitions: &Definitions) {
        self.waits.extend(self.usage.wait(wait, definitions));
    }

    fn sleep(&mut self, sleep: &Sleep, definitions: &Definitions) {
        if wait_name(sleep.kind).is_some() && self.usage.is_analysed(sleep, definitions) {
            let Origin { thread, time, function, stack, .. } = sleep.origin;
            let state =
                State::Waiting { reason: Reason::Sleep(sleep.kind), function, stack, is_broken: false };
            self.log.add_to_thread(thread, (time, sleep.woken.time), state);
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
