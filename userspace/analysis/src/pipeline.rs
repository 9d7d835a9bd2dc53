//! The second step: matches the synchronisation points of all digests, and traces each wait to its causes.
//!
//! One thread matches and sums. Another shares out the delays and writes the log for replays.

use std::io;
use std::ops::Range;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;

use weft_model::*;
use weft_proto::{CommId, Definitions, Nanos, Pattern, ThreadId, Trace};

use crate::diagnosis::delays::Delays;
use crate::diagnosis::sums::Sums;
use crate::digest::{Digests, block_reader};
use crate::replay::Log;
use crate::timeline::{Cursors, Step, Timelines};

/// Large, because stages that share a core push each other's state out of its cache at every turn.
const BATCH: usize = 8 << 10;
/// The batches in circulation.
const BATCHES: usize = 4;

/// What both steps have found.
pub(crate) struct Matched {
    pub sums: Sums,
    pub delays: Delays,
    pub unmatched_collectives: u64,
    pub timelines: Timelines,
    pub log: Log,
}

enum Item {
    Sync(SyncInterval<'static>, Range<u32>),
    /// A whole wait, and its part in the analysed run if that differs.
    Wait(Wait, Part),
    /// With its members' places in the batch.
    Collective(u64, CommId, Pattern, Range<u32>),
    Command(Box<Command>),
}

enum Part {
    All,
    Some(Box<Wait>),
    None,
}

#[derive(Default)]
struct Batch {
    items: Vec<Item>,
    needs: Vec<Dependency>,
    members: Vec<Origin>,
}

/// Adds the matcher's results to the sums, and passes them on in batches.
struct Sender<'a> {
    sums: &'a mut Sums,
    on_message: Option<&'a mut dyn FnMut(&Message)>,
    batch: Batch,
    full: SyncSender<Batch>,
    empty: Receiver<Batch>,
}

impl Sender<'_> {
    #[inline(always)]
    fn push(&mut self, item: Item) {
        self.batch.items.push(item);
        if self.batch.items.len() >= BATCH {
            self.send();
        }
    }

    /// Either end fails only if the other thread has panicked, which its scope reports.
    fn send(&mut self) {
        _ = self.full.send(std::mem::replace(&mut self.batch, self.empty.recv().unwrap_or_default()));
    }
}

impl Observer for Sender<'_> {
    #[inline]
    fn call(&mut self, call: &Call, definitions: &Definitions) {
        self.sums.tallies.add_wait(call, definitions);
    }

    #[inline]
    fn message(&mut self, message: &Message, definitions: &Definitions) {
        match &mut self.on_message {
            Some(take) => take(message),
            None => self.sums.message(message, definitions),
        }
    }

    #[inline]
    fn meeting(&mut self, &SyncInterval { thread, from, to, needs, paused }: &SyncInterval, _: &Definitions) {
        let first = self.batch.needs.len() as u32;
        self.batch.needs.extend_from_slice(needs);
        self.push(Item::Sync(
            SyncInterval { thread, from, to, needs: &[], paused },
            first..first + needs.len() as u32,
        ));
    }

    #[inline]
    fn wait(&mut self, wait: &Wait, definitions: &Definitions) {
        // A wait before `MPI_Init` has causes, though it is no part of the efficiency.
        let is_early = wait.to <= self.sums.usage.phase(definitions.process_of(wait.origin.thread)).begun;
        let part = match self.sums.usage.wait(wait, definitions) {
            Some(part) if part != *wait => Part::Some(Box::new(part)),
            None if !is_early => Part::None,
            _ => Part::All,
        };
        self.push(Item::Wait(*wait, part));
    }

    fn collective(&mut self, collective: &Collective, _: &Definitions) {
        let (&Collective { id, comm, pattern, ref members }, first) =
            (collective, self.batch.members.len() as u32);
        self.batch.members.extend_from_slice(members);
        self.push(Item::Collective(id, comm, pattern, first..first + members.len() as u32));
    }

    fn command(&mut self, command: &Command, _: &Definitions) {
        self.push(Item::Command(command.clone().into()));
    }
}

/// Traces waits to their causes, for which it reads the timelines of the two threads of each.
struct Tracer<'a> {
    delays: Delays,
    cursors: Cursors<'a>,
    timelines: &'a Timelines,
}

impl Tracer<'_> {
    fn catch_up(&mut self, thread: ThreadId, time: Nanos) {
        if !self.cursors.is_due(thread, time) {
            return;
        }
        let track = self.delays.track(thread);
        self.cursors.advance(
            thread,
            time,
            #[inline(always)]
            |step| match step {
                Step::Slice { strand, from, to, ends_synced } => {
                    let strand = &self.timelines.strands[strand];
                    track.slice(from, to, strand.activity, strand.paused);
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
    fn meeting(&mut self, sync: &SyncInterval, _: &Definitions) {
        self.catch_up(sync.thread, sync.to);
        self.delays.meeting(sync);
    }

    fn collective(&mut self, collective: &Collective, _: &Definitions) {
        self.delays.collective(collective);
    }

    fn command(&mut self, command: &Command, definitions: &Definitions) {
        self.delays.command(command, definitions);
    }
}

impl Batch {
    /// Gives its items to `log` and `tracer`, and is then empty.
    fn deliver(&mut self, log: &mut Log, mut tracer: Option<&mut Tracer>, definitions: &Definitions) {
        let part = |range: &Range<u32>| range.start as usize..range.end as usize;
        let mut members = Vec::new();
        for item in &self.items {
            match item {
                Item::Sync(sync, needs) => {
                    let sync = SyncInterval { needs: &self.needs[part(needs)], ..*sync };
                    log.meeting(&sync, definitions);
                    tracer.iter_mut().for_each(|tracer| tracer.meeting(&sync, definitions));
                }
                Item::Wait(whole, part) => {
                    log.wait(whole, definitions);
                    if let Some(tracer) = tracer.as_mut().filter(|_| !matches!(part, Part::None)) {
                        tracer.catch_up(whole.cause, whole.to);
                        tracer
                            .delays
                            .wait(if let Part::Some(part) = part { part } else { whole }, definitions);
                    }
                }
                &Item::Collective(id, comm, pattern, ref places) => {
                    members.clear();
                    members.extend_from_slice(&self.members[part(places)]);
                    let collective = Collective { id, comm, pattern, members };
                    log.collective(&collective, definitions);
                    tracer.iter_mut().for_each(|tracer| tracer.collective(&collective, definitions));
                    members = collective.members;
                }
                Item::Command(command) => {
                    log.command(command, definitions);
                    tracer.iter_mut().for_each(|tracer| tracer.command(command, definitions));
                }
            }
        }
        self.items.clear();
        self.needs.clear();
        self.members.clear();
    }
}

/// Runs the second step. With `on_message`, which gets every message, only the timelines and the log are complete.
pub(crate) fn run(
    trace: &Trace,
    digests: Digests,
    on_message: Option<&mut dyn FnMut(&Message)>,
) -> io::Result<Matched> {
    let traces_waits = on_message.is_none();
    let (definitions, progress) = (trace.definitions(), trace.progress());
    let (mut sums, timelines, logs) = digests.merge(trace)?;
    let mut tracer = Tracer {
        delays: Delays::default(),
        cursors: Cursors::new(&timelines, |_| true),
        timelines: &timelines,
    };
    let mut log = Log::default();
    progress.begin("Matching", logs.iter().map(|(_, blocks)| blocks.len() as u64).sum());
    let unmatched_collectives = thread::scope(|scope| {
        let ((full, filled), (emptied, empty)) = (sync_channel::<Batch>(BATCHES), sync_channel(BATCHES));
        (1..BATCHES).for_each(|_| _ = emptied.send(Batch::default()));
        let (tracer, log) = (&mut tracer, &mut log);
        scope.spawn(move || {
            for mut batch in filled {
                batch.deliver(log, Some(&mut *tracer).filter(|_| traces_waits), definitions);
                _ = emptied.send(batch);
            }
        });
        let logs = logs.iter().map(|(file, blocks)| {
            let file = &timelines.files[*file];
            SyncLog {
                next_block: block_reader(&file.store, blocks, progress),
                ids: &file.ids,
                shift: file.shift,
            }
        });
        let mut sender = Sender {
            sums: &mut sums,
            on_message: on_message.map(|take| take as _),
            batch: Batch::default(),
            full,
            empty,
        };
        let unmatched = match_logs(trace, logs, &mut sender);
        sender.send();
        unmatched
    });
    let delays = tracer.delays;
    timelines.check()?;
    Ok(Matched { sums, delays, unmatched_collectives, timelines, log })
}
