//! Names the tracks, each when it is first drawn on, and gives processes and threads ids that are
//! unique across hosts. Perfetto's own notion of machines would drop the arrows between them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::{FxHashMap, FxHashSet};
use weft_proto::{Definitions, HostId, Nanos, ProcessId, QueueId, ThreadId};

use super::Canvas;
use super::packets::{Track, packet};
use crate::labels;
use crate::wire::Wire;

/// Added to a pid for each host before its own. It exceeds every real pid, and leaves its digits readable.
const HOST_STRIDE: u64 = 10_000_000;

/// The group at the top. The viewer sorts it by name among the tracks of all processes and threads, and puts it below the
/// processes if 50 come before it. So those tracks are all given names in lower case: nameless ones would come first.
pub const SUMMARY: &str = "Summary";

// Fields of `TrackDescriptor`.
const OWN_TRACK: u32 = 9;
const CHILD_ORDERING: u32 = 11;
const SIBLING_RANK: u32 = 12;
const PROCESS_ORDERING: u32 = 19;
// Their values that order children, and processes, by each one's sibling rank.
const CHILDREN_BY_RANK: u32 = 3;
const PROCESSES_BY_RANK: u32 = 1;
/// The sibling rank after those of all summary rows.
const AFTER_RANKS: u32 = 1 << 30;

/// A process or thread, as Perfetto knows it.
#[derive(Clone, Copy)]
pub(super) struct Task {
    pub id: u32,
    pub track: Track,
}

/// A row of the timeline other than a thread's calls.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Row {
    /// What the reader must know of the summary rows.
    Notice,
    CriticalPath,
    Recording(HostId),
    HostGaps(HostId),
    Gaps(ProcessId),
    Interrupts(HostId, u32),
    Syscalls(ThreadId),
    /// Calls that cannot nest among their thread's others.
    Overlaps(ThreadId),
    Faults(ProcessId, &'static str),
    Counter(ProcessId, weft_proto::NameId),
    Resident(ProcessId),
    Queue(QueueId),
    /// Commands whose times are only limits.
    QueueBounds(QueueId),
}

impl Row {
    /// Its place in the summary group, where the ranks' rows count from 1.
    fn summary_rank(self) -> Option<u32> {
        match self {
            Self::Notice => Some(0),
            Self::CriticalPath => Some(AFTER_RANKS),
            Self::HostGaps(host) => Some(AFTER_RANKS + 2 * host.0),
            Self::Recording(host) => Some(AFTER_RANKS + 2 * host.0 + 1),
            _ => None,
        }
    }
}

pub(super) struct Tracks {
    /// Each process's last image. An exec keeps the pid, so all the images share that one's tracks.
    last_image: Vec<ProcessId>,
    /// Likewise, the last definition of each thread.
    last_thread: Vec<ThreadId>,
    processes: Vec<Option<Task>>,
    threads: Vec<Option<Task>>,
    ids: FxHashSet<u32>,
    spare_id: u32,
    uuids: u64,
    /// Each row's tracks, by when they are free. The viewer merges them, since they have one name.
    rows: FxHashMap<Row, BinaryHeap<Reverse<(Nanos, Track)>>>,
    interrupts: Option<Track>,
    summary: Option<Track>,
    /// The place of each process that has a summary row.
    places: FxHashMap<ProcessId, u32>,
}

impl Tracks {
    pub fn new(definitions: &Definitions) -> Self {
        let life = |id| {
            let process = &definitions.processes[id];
            (process.host, process.pid, process.birth_ns, if process.pid == 0 { id } else { ProcessId::NONE })
        };
        let images = || (0..definitions.processes.bound() as u32).map(ProcessId);
        let last: FxHashMap<_, _> = images().map(|id| (life(id), id)).collect();
        let last_image: Vec<_> = images().map(|id| last[&life(id)]).collect();
        let life = |id| (last_image[definitions.process_of(id).index()], definitions.threads[id].tid);
        let threads = || (0..definitions.threads.bound() as u32).map(ThreadId);
        let last: FxHashMap<_, _> = threads().map(|id| (life(id), id)).collect();
        Self {
            last_thread: threads().map(|id| last[&life(id)]).collect(),
            processes: vec![None; last_image.len()],
            threads: vec![None; definitions.threads.bound()],
            last_image,
            ids: FxHashSet::default(),
            spare_id: i32::MAX as u32,
            uuids: 0,
            rows: FxHashMap::default(),
            interrupts: None,
            summary: None,
            places: FxHashMap::default(),
        }
    }

    /// The task's own number, offset for its host, or a spare one if that is taken or out of range.
    fn id(&mut self, host: HostId, number: u32) -> u32 {
        let wanted = u64::from(host.0.saturating_sub(1)) * HOST_STRIDE + u64::from(number);
        let mut id = if number == 0 || wanted > i32::MAX as u64 { self.spare_id } else { wanted as u32 };
        while !self.ids.insert(id) {
            self.spare_id -= 1;
            id = self.spare_id;
        }
        id
    }
}

impl Canvas<'_> {
    fn describe(&mut self, fill: impl FnOnce(&mut Wire) -> &mut Wire) -> Track {
        self.tracks.uuids += 1;
        let uuid = self.tracks.uuids;
        self.packets.packet(|packet| {
            packet
                .uint(packet::SEQUENCE_ID, 1u32)
                .message(packet::TRACK_DESCRIPTOR, |track| fill(track.uint(1, uuid)))
        });
        Track(uuid)
    }

    pub fn process(&mut self, id: ProcessId) -> Task {
        let id = self.tracks.last_image[id.index()];
        if let Some(task) = self.tracks.processes[id.index()] {
            return task;
        }
        let process = &self.definitions.processes[id];
        let (pid, name) =
            (self.tracks.id(process.host_id(), process.pid), labels::process(self.definitions, id));
        // After the processes that work come their launchers and helpers, and then the rest of the system.
        let place = self
            .tracks
            .places
            .get(&id)
            .copied()
            .unwrap_or(AFTER_RANKS + u32::from(process.modules.is_empty()));
        let track = self.describe(|track| {
            track
                .uint(SIBLING_RANK, place)
                .text(2, "process")
                .message(3, |process| process.uint(1, pid).text(6, name))
        });
        *self.tracks.processes[id.index()].insert(Task { id: pid, track })
    }

    pub fn thread(&mut self, id: ThreadId) -> Task {
        let id = self.tracks.last_thread[id.index()];
        if let Some(task) = self.tracks.threads[id.index()] {
            return task;
        }
        let thread = &self.definitions.threads[id];
        let process = &self.definitions.processes[thread.process_id()];
        let pid = self.process(thread.process_id()).id;
        let tid = if thread.tid == process.pid { pid } else { self.tracks.id(process.host_id(), thread.tid) };
        let name = self.thread_name(id);
        let track = self.describe(|track| {
            track
                .uint(OWN_TRACK, 1u32)
                .text(2, "calls")
                .message(4, |thread| thread.uint(1, pid).uint(2, tid).text(5, name))
        });
        *self.tracks.threads[id.index()].insert(Task { id: tid, track })
    }

    pub fn thread_name(&self, id: ThreadId) -> String {
        let thread = &self.definitions.threads[self.tracks.last_thread[id.index()]];
        let fallback = &self.definitions.processes[thread.process_id()].name;
        if thread.name.is_empty() { fallback.clone() } else { thread.name.clone() }
    }

    /// A track of `row` that is free for a slice over `from..to`. Slices that overlap on one track would
    /// swap their ends.
    pub fn lane(&mut self, row: Row, (from, to): (Nanos, Nanos)) -> Track {
        if let Some(mut first) = self.tracks.rows.entry(row).or_default().peek_mut()
            && first.0.0 <= from
        {
            first.0.0 = to;
            return first.0.1;
        }
        let (parent, name) = self.place(row);
        let track = self.describe(|track| {
            track.uint(5, parent.0);
            if let Some(rank) = row.summary_rank() {
                track.uint(SIBLING_RANK, rank);
            }
            // The units are a count, and bytes.
            if let Row::Faults(..) | Row::Counter(..) | Row::Resident(_) = row {
                track.message(8, |counter| counter.uint(3, 2 + u32::from(matches!(row, Row::Resident(_)))));
            }
            track.text(2, name)
        });
        self.tracks.rows.entry(row).or_default().push(Reverse((to, track)));
        track
    }

    /// The one track of a row whose events never overlap.
    pub fn row(&mut self, row: Row) -> Track {
        self.lane(row, (0, 0))
    }

    fn summary(&mut self) -> Track {
        let known = self.tracks.summary;
        let track = known.unwrap_or_else(|| {
            self.describe(|track| track.text(2, SUMMARY).uint(CHILD_ORDERING, CHILDREN_BY_RANK))
        });
        *self.tracks.summary.insert(track)
    }

    /// Has the viewer order the processes as their summary rows are. The track 0 stands for the whole trace.
    pub fn order_processes(&mut self) {
        self.packets.packet(|packet| {
            packet.uint(packet::SEQUENCE_ID, 1u32).message(packet::TRACK_DESCRIPTOR, |root| {
                root.uint(1, 0u32).uint(PROCESS_ORDERING, PROCESSES_BY_RANK)
            })
        });
    }

    /// A new row of the summary group for `process`, which has `place` others of its kind above it.
    pub fn summary_row(&mut self, place: u32, process: ProcessId, name: &str) -> Track {
        self.tracks.places.entry(self.tracks.last_image[process.index()]).or_insert(place);
        let parent = self.summary();
        self.describe(|track| track.uint(5, parent.0).uint(SIBLING_RANK, place + 1).text(2, name))
    }

    /// The parent and the name of `row`.
    fn place(&mut self, row: Row) -> (Track, String) {
        let definitions = self.definitions;
        let on = |name: &str, host: HostId| match definitions.hosts.bound() {
            ..=2 => name.into(),
            _ => format!("{name} on {}", definitions.hosts[host].name),
        };
        match row {
            Row::Notice => (self.summary(), "note".into()),
            Row::CriticalPath => (self.summary(), "critical path".into()),
            Row::Recording(host) => (self.summary(), on("recording", host)),
            Row::HostGaps(host) => (self.summary(), on("not recorded", host)),
            Row::Gaps(process) => (self.process(process).track, "not recorded".into()),
            Row::Interrupts(host, cpu) => {
                let known = self.tracks.interrupts;
                let group = known.unwrap_or_else(|| self.describe(|track| track.text(2, "interrupts")));
                (*self.tracks.interrupts.insert(group), on(&format!("CPU {cpu}"), host))
            }
            Row::Syscalls(thread) => (self.thread(thread).track, "system calls".into()),
            Row::Overlaps(thread) => (self.thread(thread).track, "overlapping calls".into()),
            Row::Faults(process, name) => (self.process(process).track, name.into()),
            Row::Counter(process, name) => {
                (self.process(process).track, definitions.names[name].text.clone())
            }
            Row::Resident(process) => (self.process(process).track, "resident size".into()),
            Row::Queue(queue) | Row::QueueBounds(queue) => {
                let note = if row == Row::Queue(queue) { "" } else { " (limits only)" };
                let process = self.process(definitions.queues[queue].process_id());
                (process.track, labels::queue(definitions, queue) + note)
            }
        }
    }
}
