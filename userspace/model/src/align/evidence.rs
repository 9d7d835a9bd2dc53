//! Finds moments on one host that must precede moments on another.
//!
//! The model cannot do this, since it trusts the clocks. Counting needs none, and no order between the files
//! either, so they are read on all cores.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::num::NonZero;
use std::sync::Mutex;
use std::thread;

use rustc_hash::FxHashMap;
use weft_proto::schema::RankRun;
use weft_proto::varint::Decoder;
use weft_proto::*;

use super::constraints::{ClockConstraints, Constraint, RankFiles};
use crate::sync_log::SyncLog;

/// How many events of a file are read at a time.
const STRIDE: usize = 16 << 10;
/// In a collective of more hosts than this, only the pairs with its first host are kept.
const ALL_PAIRS: usize = 16;
/// Collectives that lack a member are settled with the members that they have, once there are this many.
const MAX_OPEN_COLLECTIVES: usize = 1 << 16;

/// For each two files, times on the first that precede times on the second, each from its file's centre.
pub(super) type Orders = BTreeMap<(usize, usize), Vec<(f64, f64)>>;

/// A job, a sender, a receiver, a communicator and a tag.
type ChannelKey = (u32, u32, u32, CommId, i32);
/// A job, a communicator, and a collective's number on it.
type CollectiveKey = (u32, CommId, u64);

/// A file's index, and a time on it.
type Moment = (usize, Nanos);

/// Ordered pairs of times. Only those on the convex hull can decide between straight lines.
#[derive(Default)]
struct Hull {
    points: Vec<(i64, i64)>,
    kept: usize,
}

impl Hull {
    fn compact(&mut self) {
        self.points.sort_unstable();
        let mut hull: Vec<(i64, i64)> = Vec::new();
        for &(x, y) in &self.points {
            while let [.., (x0, y0), (x1, y1)] = hull[..]
                && i128::from(x1 - x0) * i128::from(y - y0) <= i128::from(y1 - y0) * i128::from(x - x0)
            {
                hull.pop();
            }
            hull.push((x, y));
        }
        (self.kept, self.points) = (hull.len(), hull);
    }
}

#[derive(Default)]
struct Hulls(FxHashMap<(usize, usize), Hull>);

impl Hulls {
    fn order(&mut self, cause: Moment, effect: Moment) {
        if cause.0 != effect.0 {
            let hull = self.0.entry((cause.0, effect.0)).or_default();
            hull.points.push((cause.1 as i64, effect.1 as i64));
            if hull.points.len() > 2 * hull.kept + 256 {
                hull.compact();
            }
        }
    }

    fn settle(&mut self, collective: &Gathering) {
        let hub = collective.entries.keys().next().filter(|_| collective.entries.len() > ALL_PAIRS);
        for (&from, &entry) in &collective.entries {
            let exits = match hub {
                Some(&hub) if hub != from => collective.exits.range(hub..=hub),
                _ => collective.exits.range(..),
            };
            exits.for_each(|(&to, &exit)| self.order((from, entry), (to, exit)));
        }
    }
}

/// One collective: each file's last entry that others need, and its first exit that needs them.
#[derive(Default)]
struct Gathering {
    members: usize,
    entries: BTreeMap<usize, Nanos>,
    exits: BTreeMap<usize, Nanos>,
}

/// The ends of one channel's messages that await their other end. They are all sends or all receives.
struct Channel {
    sends: bool,
    ends: VecDeque<Moment>,
}

#[derive(Default)]
struct Matcher {
    hulls: Hulls,
    channels: FxHashMap<ChannelKey, Channel>,
    gatherings: FxHashMap<CollectiveKey, Gathering>,
    sizes: FxHashMap<CommId, usize>,
}

/// Reads the constraints of one file from its events.
struct FileReader<'a> {
    events: Events<'a>,
    constraints: ClockConstraints<'a>,
    /// How far it has read. `None` at the file's end.
    reached: Option<Nanos>,
}

impl FileReader<'_> {
    fn read_on(&mut self) {
        for _ in 0..STRIDE {
            let event = self.events.next();
            self.reached = event.map(|event| event.time);
            let Some(event) = event else { return };
            self.constraints.push(&event);
        }
    }
}

/// Has each of `readers` read on, sharing them out among the cores.
fn read_on<'a: 'b, 'b>(readers: impl Iterator<Item = &'b mut FileReader<'a>> + Send, threads: usize) {
    let waiting = Mutex::new(readers);
    let work = || std::iter::from_fn(|| waiting.lock().ok()?.next()).for_each(FileReader::read_on);
    thread::scope(|scope| {
        // If a thread cannot start, the others do its share.
        (1..threads).for_each(|_| _ = thread::Builder::new().spawn_scoped(scope, work));
        work();
    });
}

pub(super) fn from_events(trace: &Trace, centres: &[i64]) -> Orders {
    let (definitions, rank_files, mut matcher) =
        (trace.definitions(), RankFiles::of(trace), Matcher::default());
    let reader = |(file, events)| {
        let constraints = ClockConstraints::new(file, &rank_files, definitions);
        FileReader { events, constraints, reached: Some(0) }
    };
    let mut readers: Vec<_> = trace.events_by_file().enumerate().map(reader).collect();
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    loop {
        // Only the files that are behind read on, so that few ends await their other end.
        let mut reached: Vec<_> = readers.iter().filter_map(|reader| reader.reached).collect();
        reached.sort_unstable();
        let Some(&middle) = reached.get(reached.len() / 2) else { break };
        let behind = readers.iter_mut().filter(|reader| reader.reached.is_some_and(|time| time <= middle));
        read_on(behind, cores.min(reached.len() / 2 + 1));
        for constraint in readers.iter_mut().flat_map(|reader| reader.constraints.found.drain(..)) {
            matcher.push(constraint, &rank_files, definitions);
        }
    }
    matcher.finish(centres)
}

pub(super) fn from_logs<B: FnMut(&mut Vec<u8>)>(
    trace: &Trace,
    mut logs: Vec<SyncLog<B>>,
    centres: &[i64],
) -> Orders {
    let (rank_files, mut matcher, mut block) = (RankFiles::of(trace), Matcher::default(), Decoder::default());
    // The log that is furthest behind reads on, so that few ends await their other end.
    let mut behind: BinaryHeap<_> = (0..logs.len()).map(|index| Reverse((0, index))).collect();
    while let Some(Reverse((mut reached, index))) = behind.pop() {
        let log = &mut logs[index];
        block.load(&mut log.next_block);
        if block.is_done() {
            continue;
        }
        while !block.is_done() {
            let constraint = Constraint::read(&mut block.input(), log.ids, &log.shift);
            reached = constraint.time().unwrap_or(reached);
            matcher.push(constraint, &rank_files, trace.definitions());
        }
        behind.push(Reverse((reached, index)));
    }
    matcher.finish(centres)
}

impl Matcher {
    fn push(&mut self, constraint: Constraint, rank_files: &RankFiles, definitions: &Definitions) {
        let (Constraint::Message { process, .. } | Constraint::Collective { process, .. }) = constraint;
        let Some(own) = rank_files.rank(process) else { return };
        match constraint {
            Constraint::Message { comm, peer, tag, sends, time, .. } => {
                if rank_files.file(own.job, peer).is_some() {
                    let (from, to) = if sends { (own.rank, peer) } else { (peer, own.rank) };
                    self.end((own.job, from, to, comm, tag), sends, (own.file, time));
                }
            }
            Constraint::Collective { comm, number, entry, exit, .. } => {
                self.leave((own.job, comm, number), own.file, [entry, exit], definitions)
            }
        }
    }

    fn finish(mut self, centres: &[i64]) -> Orders {
        self.gatherings.values().for_each(|collective| self.hulls.settle(collective));
        let centred = |((from, to), mut hull): ((usize, usize), Hull)| {
            hull.compact();
            let points =
                hull.points.iter().map(|(x, y)| ((x - centres[from]) as f64, (y - centres[to]) as f64));
            ((from, to), points.collect())
        };
        self.hulls.0.into_iter().map(centred).collect()
    }

    fn end(&mut self, key: ChannelKey, sends: bool, own: Moment) {
        match self.channels.entry(key) {
            Entry::Occupied(mut channel) if channel.get().sends != sends => {
                if let Some(other) = channel.get_mut().ends.pop_front() {
                    let (send, receive) = if sends { (own, other) } else { (other, own) };
                    self.hulls.order(send, receive);
                }
                if channel.get().ends.is_empty() {
                    channel.remove();
                }
            }
            channel => channel.or_insert(Channel { sends, ends: VecDeque::new() }).ends.push_back(own),
        }
    }

    fn leave(
        &mut self,
        key: CollectiveKey,
        file: usize,
        [entry, exit]: [Option<Nanos>; 2],
        definitions: &Definitions,
    ) {
        let count = || RankRun::unpack(&definitions.communicators[key.1].members).count();
        let size = *self.sizes.entry(key.1).or_insert_with(count);
        let gathering = self.gatherings.entry(key).or_default();
        gathering.members += 1;
        if let Some(entry) = entry {
            gathering.entries.entry(file).and_modify(|last| *last = entry.max(*last)).or_insert(entry);
        }
        if let Some(exit) = exit {
            gathering.exits.entry(file).and_modify(|first| *first = exit.min(*first)).or_insert(exit);
        }
        if gathering.members == size {
            self.hulls.settle(gathering);
            self.gatherings.remove(&key);
        } else if self.gatherings.len() > MAX_OPEN_COLLECTIVES {
            self.gatherings.drain().for_each(|(_, collective)| self.hulls.settle(&collective));
        }
    }
}
