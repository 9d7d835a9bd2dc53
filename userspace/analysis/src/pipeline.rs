//! The second step: matches the synchronisation points of all digests, and traces each wait to its causes.
//!
//! One thread matches. Another shares out the delays and writes the log for replays.

use std::io;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;

use weft_model::*;
use weft_proto::{CommId, Definitions, Nanos, Pattern, ThreadId, Trace};

use crate::diagnosis::activity::ActivityKey;
use crate::diagnosis::delays::Delays;
use crate::diagnosis::sums::Sums;
use crate::diagnosis::tallies::Tallies;
use crate::diagnosis::usage::Usage;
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

/// One result in a batch. `needs`, `members` and a command are kept in the batch's lists, and held here by index.
#[derive(Clone, Copy)]
enum Item {
    Sync { thread: ThreadId, from: Nanos, to: Nanos, paused: bool, needs: (u32, u32) },
    Wait(Wait),
    Collective { id: u64, comm: CommId, pattern: Pattern, members: (u32, u32) },
    Command(usize),
}

#[derive(Default)]
struct Batch {
    items: Vec<Item>,
    needs: Vec<Dependency>,
    members: Vec<Origin>,
    commands: Vec<Command>,
}

/// Appends `more` to `list`, and returns its places.
#[inline(always)]
fn append<T: Copy>(list: &mut Vec<T>, more: &[T]) -> (u32, u32) {
    let first = list.len() as u32;
    list.extend_from_slice(more);
    (first, list.len() as u32)
}

/// Counts the matcher's messages and calls, and passes its other results on in batches.
struct Sender<'a> {
    tallies: &'a mut Tallies,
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
    #[cold]
    fn send(&mut self) {
        _ = self.full.send(std::mem::replace(&mut self.batch, self.empty.recv().unwrap_or_default()));
    }
}

impl Observer for Sender<'_> {
    #[inline(always)]
    fn call(&mut self, call: &Call, definitions: &Definitions) {
        self.tallies.add_wait(call, definitions);
    }

    #[inline(always)]
    fn message(&mut self, message: &Message, definitions: &Definitions) {
        match &mut self.on_message {
            Some(take) => take(message),
            None => self.tallies.message(message, definitions),
        }
    }

    #[inline(always)]
    fn meeting(&mut self, &SyncInterval { thread, from, to, needs, paused }: &SyncInterval, _: &Definitions) {
        let needs = append(&mut self.batch.needs, needs);
        self.push(Item::Sync { thread, from, to, paused, needs });
    }

    #[inline(always)]
    fn wait(&mut self, wait: &Wait, _: &Definitions) {
        self.push(Item::Wait(*wait));
    }

    fn collective(&mut self, &Collective { id, comm, pattern, ref members }: &Collective, _: &Definitions) {
        let members = append(&mut self.batch.members, members);
        self.push(Item::Collective { id, comm, pattern, members });
    }

    fn command(&mut self, command: &Command, _: &Definitions) {
        self.batch.commands.push(command.clone());
        self.push(Item::Command(self.batch.commands.len() - 1));
    }
}

/// Traces waits to their causes, for which it reads the timelines of the two threads of each.
struct Tracer<'a> {
    usage: &'a mut Usage,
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

    #[inline(never)]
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
    fn meeting(&mut self, sync: &SyncInterval, _: &Definitions) {
        self.catch_up(sync.thread, sync.to);
        self.delays.meeting(sync);
    }

    #[inline(always)]
    fn wait(&mut self, wait: &Wait, definitions: &Definitions) {
        // A wait before `MPI_Init` has causes, though it is no part of the efficiency.
        let is_early = wait.to <= self.usage.phase(definitions.process_of(wait.origin.thread)).begun;
        if let Some(part) = self.usage.wait(wait, definitions).as_ref().or(is_early.then_some(wait)) {
            self.catch_up(wait.cause, wait.to);
            self.delays.wait(part, definitions);
        }
    }

    fn collective(&mut self, collective: &Collective, _: &Definitions) {
        self.delays.collective(collective);
    }

    fn command(&mut self, command: &Command, definitions: &Definitions) {
        self.delays.command(command, definitions);
    }
}

impl Batch {
    /// Gives `observer` its items, and is then empty.
    fn deliver(&mut self, observer: &mut impl Observer, definitions: &Definitions) {
        let places = |(first, end): (u32, u32)| first as usize..end as usize;
        let mut members = Vec::new();
        for item in &self.items {
            match *item {
                Item::Sync { thread, from, to, paused, needs } => {
                    let needs = &self.needs[places(needs)];
                    observer.meeting(&SyncInterval { thread, from, to, paused, needs }, definitions);
                }
                Item::Wait(ref wait) => observer.wait(wait, definitions),
                Item::Collective { id, comm, pattern, members: own } => {
                    members.clear();
                    members.extend_from_slice(&self.members[places(own)]);
                    let collective = Collective { id, comm, pattern, members };
                    observer.collective(&collective, definitions);
                    members = collective.members;
                }
                Item::Command(place) => observer.command(&self.commands[place], definitions),
            }
        }
        self.items.clear();
        self.needs.clear();
        self.members.clear();
        self.commands.clear();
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
        usage: &mut sums.usage,
        delays: Delays::default(),
        cursors: Cursors::new(&timelines, |_| true),
        strands: timelines.strands.iter().map(|strand| (strand.activity.key(), strand.paused)).collect(),
    };
    let mut log = Log::default();
    progress.begin("Matching", logs.iter().map(|(_, blocks)| blocks.len() as u64).sum());
    let unmatched_collectives = thread::scope(|scope| {
        let ((full, filled), (emptied, empty)) = (sync_channel::<Batch>(BATCHES), sync_channel(BATCHES));
        (1..BATCHES).for_each(|_| _ = emptied.send(Batch::default()));
        let (tracer, log) = (&mut tracer, &mut log);
        scope.spawn(move || {
            for mut batch in filled {
                match traces_waits {
                    true => batch.deliver(&mut (&mut *log, &mut *tracer), definitions),
                    false => batch.deliver(log, definitions),
                }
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
            tallies: &mut sums.tallies,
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
