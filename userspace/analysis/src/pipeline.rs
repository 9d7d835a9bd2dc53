//! The second step: matches the synchronisation points of all digests, and traces each wait to its causes.
//!
//! One thread matches. Another finds the waits, shares out their delays and keeps the log for replays.

use std::io;
use std::sync::mpsc::sync_channel;
use std::thread;

use weft_model::*;
use weft_proto::{Definitions, Nanos, ThreadId, Trace};

use crate::diagnosis::activity::ActivityKey;
use crate::diagnosis::delays::Delays;
use crate::diagnosis::sums::Sums;
use crate::diagnosis::tallies::Tallies;
use crate::diagnosis::usage::Usage;
use crate::digest::{Digests, block_reader};
use crate::parallel::joined;
use crate::replay::{Block, BlockObserver, BlockReader, BlockWriter, Log};
use crate::states::{IntervalLog, IntervalWriter};
use crate::timeline::{Cursors, Step, Timelines};

/// The blocks that are handed over at once. Each handover may wake a thread.
const BATCH: usize = 16;
const BATCHES: usize = 4;

/// What both steps have found.
pub(crate) struct Matched {
    pub sums: Sums,
    pub delays: Delays,
    pub unmatched: Unmatched,
    pub timelines: Timelines,
    pub log: Log,
}

/// Traces waits to their causes, for which it reads the timelines of the two threads of each.
struct Tracer<'a> {
    usage: &'a mut Usage,
    tallies: &'a mut Tallies,
    delays: Delays,
    cursors: Cursors<'a>,
    /// For each strand, its activity and whether it is paused.
    strands: Vec<(ActivityKey, bool)>,
}

impl Tracer<'_> {
    #[inline(always)]
    fn catch_up(&mut self, thread: ThreadId, time: Nanos) {
        if self.cursors.is_due(thread, time) {
            self.read_timeline(thread, time);
        }
    }

    #[inline(always)]
    fn read_timeline(&mut self, thread: ThreadId, time: Nanos) {
        let track = self.delays.track(thread);
        self.cursors.advance(
            thread,
            time,
            #[inline(always)]
            |step| match step {
                Step::Slice { strand, from, to, ends_synced } => {
                    let (activity, paused) = self.strands[strand];
                    track.slice(from, to, activity, paused);
                    if ends_synced {
                        track.synced(to);
                    }
                }
                Step::Sample { time, stack, is_own_code: true } => track.sample(time, stack),
                Step::Sample { .. } => {}
                Step::Synced(time) => track.synced(time),
                Step::Initialised(time) => track.restart(time),
            },
        );
    }
}

impl Observer for Tracer<'_> {
    #[inline(always)]
    fn call(&mut self, call: &Call, definitions: &Definitions) {
        self.tallies.add_wait(call, definitions);
    }

    #[inline(always)]
    fn meeting(&mut self, sync: &SyncInterval, _: &Definitions) {
        self.catch_up(sync.thread, sync.to);
        self.delays.meeting(sync);
    }

    #[inline(always)]
    fn wait(&mut self, wait: &Wait, definitions: &Definitions) {
        // A wait before `MPI_Init` has causes, though it is no part of the efficiency.
        let part = self.usage.wait(wait, definitions);
        let is_early = || wait.to <= self.usage.phase(definitions.process_of(wait.origin.thread)).begun;
        if let Some(part) = part.as_ref().or_else(|| is_early().then_some(wait)) {
            self.catch_up(wait.cause, wait.to);
            self.delays.wait(part, definitions);
        }
    }

    fn sleep(&mut self, sleep: &Sleep, definitions: &Definitions) {
        if self.usage.is_analysed(sleep, definitions) {
            self.catch_up(sleep.origin.thread, sleep.woken.time);
            self.catch_up(sleep.woken.thread, sleep.woken.time);
            self.delays.sleep(sleep);
        }
    }

    fn collective(&mut self, collective: &Collective, _: &Definitions) {
        self.delays.collective(collective);
    }

    fn command(&mut self, command: &Command, definitions: &Definitions) {
        self.catch_up(command.origin.thread, command.origin.time);
        self.delays.command(command, definitions);
    }
}

/// Counts what the matcher's own thread learns, unless `on_message` takes the messages.
struct Messages<'a> {
    on_message: Option<&'a mut dyn FnMut(&Message)>,
    tallies: Tallies,
    unexplained_waits: u64,
}

impl Observer for Messages<'_> {
    #[inline(always)]
    fn message(&mut self, message: &Message, definitions: &Definitions) {
        match &mut self.on_message {
            Some(take) => take(message),
            None => self.tallies.message(message, definitions),
        }
    }

    fn unexplained(&mut self, _: &Origin, _: &Definitions) {
        self.unexplained_waits += 1;
    }
}

/// What the second step is run for.
pub(crate) enum Goal<'a> {
    Diagnosis,
    /// Waits are not traced to their causes. The function gets every message, and the log every wait and command.
    Replay(&'a mut dyn FnMut(&Message), Option<&'a mut IntervalLog>),
}

/// Runs the second step.
pub(crate) fn run(trace: &Trace, digests: Digests, goal: Goal) -> io::Result<Matched> {
    let (on_message, mut intervals) = match goal {
        Goal::Diagnosis => (None, None),
        Goal::Replay(on_message, intervals) => (Some(on_message), intervals),
    };
    let traces_waits = on_message.is_none();
    let (definitions, progress) = (trace.definitions(), trace.progress());
    let (mut sums, timelines, logs) = digests.merge(trace)?;
    progress.begin("Matching", logs.iter().map(|(_, blocks)| blocks.len() as u64).sum());
    let mut of_messages = Messages { on_message, tallies: Tallies::default(), unexplained_waits: 0 };
    let (unmatched, (delays, log)) = thread::scope(|scope| {
        let (full, filled) = sync_channel::<Vec<Block>>(BATCHES);
        let (Sums { usage, tallies, .. }, timelines) = (&mut sums, &timelines);
        let tracing = scope.spawn(move || {
            let strands =
                timelines.strands.iter().map(|strand| (strand.activity.key(), strand.paused)).collect();
            let (delays, cursors) = (Delays::default(), Cursors::new(timelines, |_| true));
            let mut tracer = Tracer { usage, tallies, delays, cursors, strands };
            let (mut reader, mut log) = (BlockReader::default(), Log::default());
            for block in filled.into_iter().flatten() {
                match intervals.as_deref_mut() {
                    _ if traces_waits => reader.read(block, &mut log, definitions, &mut tracer),
                    Some(intervals) => {
                        let mut writer = IntervalWriter::new(intervals, tracer.usage);
                        reader.read(block, &mut log, definitions, &mut writer);
                    }
                    None => reader.read(block, &mut log, definitions, &mut Ignore),
                }
            }
            (tracer.delays, log)
        });
        let logs = logs.iter().map(|(file, blocks)| {
            let file = &timelines.files[*file];
            SyncLog {
                next_block: block_reader(&file.store, blocks, progress),
                ids: &file.ids,
                shift: file.shift,
            }
        });
        // Sending fails only if the other thread has panicked, which joining it reports.
        let mut batch = Vec::new();
        let mut writer = BlockWriter::new(timelines, definitions, |block| {
            batch.push(block);
            if batch.len() == BATCH {
                _ = full.send(std::mem::take(&mut batch));
            }
        });
        let unmatched = match_logs(trace, logs, &mut of_messages, &mut writer);
        writer.end_block();
        _ = full.send(batch);
        drop(full);
        (unmatched, joined(tracing))
    });
    let Messages { tallies, unexplained_waits, .. } = of_messages;
    (sums.tallies.messages, sums.tallies.message_sizes) = (tallies.messages, tallies.message_sizes);
    sums.unexplained_waits += unexplained_waits;
    timelines.check()?;
    Ok(Matched { sums, delays, unmatched, timelines, log })
}

struct Ignore;

impl Observer for Ignore {}

impl BlockObserver for Ignore {}

impl BlockObserver for Tracer<'_> {}
