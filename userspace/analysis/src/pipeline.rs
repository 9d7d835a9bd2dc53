//! Reads, matches, sums and logs a trace on four threads, which pass batches along.

use std::ops::Range;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;

use weft_model::*;
use weft_proto::{Definitions, Event, Trace};

use crate::analyser::Analyser;
use crate::replay::Log;

/// Large, because stages that share a core push each other's state out of its cache at every turn.
const BATCH: usize = 16 << 10;
/// The batches in circulation at each stage.
const BATCHES: usize = 4;

/// The common results are kept small, since copying them is the price of the threads.
enum Item {
    Slice(Slice),
    Call(Call),
    Wait(Wait),
    Sample(Sample),
    Meeting(Meeting<'static>, Range<usize>),
    Polls(Polls),
    Counted(Counted),
    Collective(Collective),
    Region(Box<Region>),
    Command(Box<Command>),
}

#[derive(Default)]
struct Batch {
    items: Vec<Item>,
    needs: Vec<Need>,
    /// Neither of these has an order that matters against the items.
    messages: Vec<Message>,
    events: Vec<Event>,
}

impl Observer for Batch {
    fn slice(&mut self, slice: &Slice, _: &Definitions) {
        self.items.push(Item::Slice(*slice));
    }

    fn call(&mut self, call: &Call, _: &Definitions) {
        self.items.push(Item::Call(*call));
    }

    fn wait(&mut self, wait: &Wait, _: &Definitions) {
        self.items.push(Item::Wait(*wait));
    }

    fn sample(&mut self, sample: &Sample, _: &Definitions) {
        self.items.push(Item::Sample(*sample));
    }

    fn meeting(&mut self, &Meeting { thread, from, to, needs, paused }: &Meeting, _: &Definitions) {
        let range = self.needs.len()..self.needs.len() + needs.len();
        self.items.push(Item::Meeting(Meeting { thread, from, to, needs: &[], paused }, range));
        self.needs.extend_from_slice(needs);
    }

    fn counted(&mut self, counted: &Counted, _: &Definitions) {
        self.items.push(Item::Counted(*counted));
    }

    fn polls(&mut self, polls: &Polls, _: &Definitions) {
        self.items.push(Item::Polls(*polls));
    }

    fn collective(&mut self, collective: &Collective, _: &Definitions) {
        self.items.push(Item::Collective(collective.clone()));
    }

    fn region(&mut self, region: &Region, _: &Definitions) {
        self.items.push(Item::Region(region.clone().into()));
    }

    fn command(&mut self, command: &Command, _: &Definitions) {
        self.items.push(Item::Command(command.clone().into()));
    }

    fn message(&mut self, message: &Message, _: &Definitions) {
        self.messages.push(*message);
    }
}

impl Batch {
    fn tell(&self, observer: &mut impl Observer, definitions: &Definitions) {
        self.messages.iter().for_each(|message| observer.message(message, definitions));
        for item in &self.items {
            match item {
                Item::Slice(slice) => observer.slice(slice, definitions),
                Item::Call(call) => observer.call(call, definitions),
                Item::Wait(wait) => observer.wait(wait, definitions),
                Item::Sample(sample) => observer.sample(sample, definitions),
                Item::Meeting(meeting, needs) => {
                    observer.meeting(&Meeting { needs: &self.needs[needs.clone()], ..*meeting }, definitions)
                }
                Item::Polls(polls) => observer.polls(polls, definitions),
                Item::Counted(counted) => observer.counted(counted, definitions),
                Item::Collective(collective) => observer.collective(collective, definitions),
                Item::Region(region) => observer.region(region, definitions),
                Item::Command(command) => observer.command(command, definitions),
            }
        }
    }

    fn clear(&mut self) {
        self.items.clear();
        self.needs.clear();
        self.messages.clear();
        self.events.clear();
    }
}

/// Works on each batch and passes it on. A send fails only once the next stage has no more use for batches.
fn stage<T>(input: Receiver<T>, output: SyncSender<T>, mut work: impl FnMut(&mut T)) {
    for mut batch in input {
        work(&mut batch);
        _ = output.send(batch);
    }
}

/// A channel that starts with all of a stage's empty batches.
fn pool<T: Default>() -> (SyncSender<T>, Receiver<T>) {
    let (give, take) = sync_channel(BATCHES);
    (0..BATCHES).for_each(|_| _ = give.send(T::default()));
    (give, take)
}

pub(crate) fn joined<T>(thread: thread::ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub(crate) fn run(trace: &Trace) -> (Model, Analyser, Log) {
    let (definitions, mut model) = (trace.definitions(), Model::for_trace(trace));
    let (mut sums, mut log) = (Analyser::default(), Log::default());
    thread::scope(|scope| {
        let (sums, log) = (&mut sums, &mut log);
        let ((spent, unread), (to_model, read)) = (pool::<Vec<Event>>(), sync_channel(BATCHES));
        let ((logged, blank), (to_sums, matched), (to_log, summed)) =
            (pool::<Batch>(), sync_channel(BATCHES), sync_channel(BATCHES));
        scope.spawn(move || {
            let mut events = trace.events();
            for mut batch in unread {
                batch.clear();
                batch.extend(events.by_ref().take(BATCH));
                if batch.is_empty() || to_model.send(batch).is_err() {
                    return;
                }
            }
        });
        scope.spawn(move || {
            stage(matched, to_log, |batch: &mut Batch| {
                batch.events.iter().for_each(|event| sums.event(event, definitions));
                batch.tell(sums, definitions);
            })
        });
        scope.spawn(move || {
            stage(summed, logged, |batch| {
                batch.tell(log, definitions);
                batch.clear();
            })
        });
        stage(read, spent, |events| {
            let mut batch = blank.recv().unwrap_or_default();
            for event in events.iter() {
                if Analyser::wants(&event.kind) {
                    batch.events.push(*event);
                }
                model.push(event, definitions, &mut batch);
            }
            _ = to_sums.send(batch);
        });
        let mut batch = blank.recv().unwrap_or_default();
        model.finish(trace.span().1, definitions, &mut batch);
        _ = to_sums.send(batch);
    });
    (model, sums, log)
}
