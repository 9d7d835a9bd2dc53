//! The first step for one file: its processes are split into shards, which are analysed in parallel.

use std::cmp::Reverse;
use std::sync::mpsc::sync_channel;
use std::thread;

use serde::{Deserialize, Serialize};
use weft_model::ShardModel;
use weft_model::align::{ClockConstraints, RankFiles};
use weft_proto::{Event, Events, Kind, ProcessId, Trace};

use crate::diagnosis::sums::Sums;
use crate::store::{Extent, Store};
use crate::timeline::{Timeline, TimelineWriter};

const MAX_SHARDS: u64 = 16;
/// A shard is worth having for this many bytes of events.
const MIN_SHARD_BYTES: u64 = 256 << 10;
/// Every shard decodes the scheduler's events, so its own must be this many times as many.
const OWN_TO_SHARED: u64 = 4;
const CONSTRAINTS_PER_BLOCK: usize = 256;

/// What the first step leaves of some processes.
#[derive(Serialize, Deserialize)]
pub(super) struct Shard {
    /// Its [`Sums`], and its threads' [`Timeline`]s.
    pub sums: Extent,
    pub timelines: Extent,
    pub sync_log: Vec<Extent>,
    pub clock_constraints: Vec<Extent>,
}

/// How many shards the only file of `trace` gets. The machine has no say, so that every machine gives the same result.
pub(super) fn count(trace: &Trace) -> usize {
    let bytes = trace.files()[0].event_bytes();
    let own = || bytes.iter().filter(|(process, _)| process.is_some()).map(|(_, bytes)| *bytes);
    let (total, largest) = (own().sum::<u64>(), own().max().unwrap_or(0));
    let shared = bytes.get(&ProcessId::NONE).copied().unwrap_or(0);
    let least = MIN_SHARD_BYTES.max(largest).max(shared.saturating_mul(OWN_TO_SHARED));
    ((total + least / 2) / least).clamp(1, MAX_SHARDS) as usize
}

/// The shard of each process. Those with no events of their own, and the host's events, belong to the first.
pub(super) fn assign(trace: &Trace, count: usize) -> Vec<usize> {
    let mut processes: Vec<_> =
        trace.files()[0].event_bytes().iter().filter(|(id, _)| id.is_some()).collect();
    processes.sort_by_key(|(_, bytes)| Reverse(**bytes));
    let (mut shards, mut loads) = (vec![0; trace.definitions().processes.bound()], vec![0; count]);
    for (process, bytes) in processes {
        let lightest = (0..count).min_by_key(|&shard| loads[shard]).unwrap_or(0);
        shards[process.index()] = lightest;
        loads[lightest] += bytes;
    }
    shards
}

fn put(value: &impl Serialize, store: &Store) -> Extent {
    // Writing to memory fails only for a type that this format cannot hold, and then so does the reading.
    store.append(&postcard::to_stdvec(value).unwrap_or_default())
}

/// Gives `take` each batch of `events`. With a spare core, another thread decodes them.
#[inline(always)]
fn visit(mut events: Events, has_spare_core: bool, mut take: impl FnMut(&[Event])) {
    /// Large, because two threads that share a core push each other's state out of its cache at every turn.
    const BATCH: usize = 8 << 10;
    const BATCHES: usize = 3;
    const CACHED_BATCH: usize = 256;
    let (mut batch, mut local) = (Vec::new(), Some(&mut events));
    thread::scope(|scope| {
        let ((full, filled), (emptied, empty)) = (sync_channel(BATCHES), sync_channel::<Vec<Event>>(BATCHES));
        if let Some(events) = local.take_if(|_| has_spare_core) {
            (1..BATCHES).for_each(|_| _ = emptied.send(Vec::new()));
            scope.spawn(move || {
                for mut batch in empty {
                    if !events.next_batch(&mut batch, BATCH) || full.send(batch).is_err() {
                        return;
                    }
                }
            });
        }
        loop {
            let has_more = match &mut local {
                Some(events) => events.next_batch(&mut batch, CACHED_BATCH),
                None => {
                    _ = emptied.send(std::mem::take(&mut batch));
                    filled.recv().map(|next| batch = next).is_ok()
                }
            };
            if !has_more {
                return;
            }
            take(&batch);
        }
    });
}

/// Analyses the processes that `shards` gives to the shard `index`. With `rank_files`, it also finds the constraints on
/// the host's clock.
pub(super) fn analyse(
    trace: &Trace,
    shards: &[usize],
    index: usize,
    rank_files: Option<&RankFiles>,
    has_spare_core: bool,
    store: &Store,
) -> Shard {
    let (definitions, owns) =
        (trace.definitions(), |process: ProcessId| shards.get(process.index()) == Some(&index));
    let (mut sync_log, mut clock_constraints) = (Vec::new(), Vec::new());
    let observer = (Sums::default(), TimelineWriter::new(store));
    let mut model = ShardModel::new(trace, owns, observer, |block| sync_log.push(store.append(block)));
    let mut constraints = rank_files.map(|rank_files| ClockConstraints::new(0, rank_files, definitions));
    let is_own = |event: &Event| match event.kind {
        Kind::Switch { .. } | Kind::Wake { .. } | Kind::Interrupt { .. } => index == 0,
        _ => owns(definitions.process_of(event.thread)),
    };
    visit(trace.events_of(&owns), has_spare_core, |batch| {
        let mut unread = batch;
        while let Some(event) = unread.first() {
            let taken = model.push_call(unread);
            if taken == 0 {
                if Sums::wants(&event.kind) && is_own(event) {
                    model.observer().0.event(event, definitions);
                }
                model.push(event);
            }
            unread = &unread[taken.max(1)..];
        }
        let Some(constraints) = &mut constraints else { return };
        for event in batch {
            constraints.push(event);
            if constraints.count() >= CONSTRAINTS_PER_BLOCK {
                clock_constraints.push(store.append(constraints.take_block().bytes()));
            }
        }
    });
    let observer = model.finish(trace.span().1);
    let rest = constraints.as_mut().filter(|constraints| constraints.count() > 0);
    clock_constraints.extend(rest.map(|constraints| store.append(constraints.take_block().bytes())));
    let timelines: Vec<Timeline> = observer.1.finish();
    Shard { sums: put(&observer.0, store), timelines: put(&timelines, store), sync_log, clock_constraints }
}
