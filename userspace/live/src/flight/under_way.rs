//! What is under way at some point of a recording: each thread's open calls, and its scheduler state.

use std::collections::{BTreeMap, BTreeSet};

use weft_proto::schema::ChunkHeader;
use weft_proto::{
    CommId, Entry, FunctionId, Kind, Level, Nanos, Nested, OpenCalls, ProcessId, State, StreamKind, ThreadId,
};

/// The most events that are remembered of one stream's open calls.
const MAX_OPEN_EVENTS: usize = 512;

/// A stream's kind, its id and its process.
pub type StreamKey = (StreamKind, u32, ProcessId);

pub fn stream_of(header: &ChunkHeader) -> StreamKey {
    (header.stream(), header.stream_id, ProcessId(header.process))
}

/// A library call, from its entry on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub process: ProcessId,
    pub thread: ThreadId,
    pub function: FunctionId,
    pub entered: Nanos,
}

#[derive(Clone, Copy)]
struct Scheduled {
    since: Nanos,
    state: State,
    cpu: u32,
    /// `None` for a bystander.
    process: Option<ProcessId>,
}

#[derive(Clone, Default)]
pub struct UnderWay {
    /// The events that opened what is still open, each followed by those that describe it.
    streams: BTreeMap<StreamKey, OpenCalls<Open>>,
    threads: BTreeMap<ThreadId, Scheduled>,
}

#[derive(Clone, Copy)]
struct Open(Nanos, Kind);

impl Nested for Open {
    fn level(&self) -> Option<Level> {
        Level::begun_by(&self.1)
    }
}

impl UnderWay {
    /// Follows some events of one stream, and tells `returned` of each call that ends, and when.
    pub fn follow(
        &mut self,
        stream: StreamKey,
        events: impl Iterator<Item = (Nanos, Kind)>,
        mut returned: impl FnMut(Call, Nanos),
    ) {
        let (thread, process) = (ThreadId(stream.1), stream.2);
        let mut open = self.streams.remove(&stream).unwrap_or_default();
        for (time, kind) in events {
            if let Some(level) = Level::ended_by(&kind)
                && let Some(Open(entered, Kind::Enter { function, .. })) = open.close(level)
            {
                returned(Call { process, thread, function, entered }, time);
            }
            match kind {
                Kind::Send { .. }
                | Kind::Post { .. }
                | Kind::Collective { .. }
                | Kind::Fork { .. }
                | Kind::Lock { .. }
                    if !open.is_empty() && open.len() < MAX_OPEN_EVENTS / 2 =>
                {
                    _ = open.push(Open(time, kind))
                }
                Kind::Lost { .. } => open.truncate(0),
                Kind::ThreadBegin { state, cpu } => {
                    self.schedule(thread, time, state, cpu).process = Some(process)
                }
                Kind::ThreadEnd {} => {
                    open.truncate(0);
                    self.streams.retain(|&(_, id, owner), _| (id, owner) != (thread.0, process));
                    self.threads.remove(&thread);
                }
                Kind::Switch { cpu, prev, state, next } => {
                    self.schedule(next, time, State::Running, cpu);
                    self.schedule(prev, time, state, cpu);
                    if state == State::Dead {
                        self.threads.remove(&prev);
                    }
                }
                Kind::Wake { thread, target_cpu, .. } => {
                    self.schedule(thread, time, State::Runnable, target_cpu);
                }
                _ if Level::begun_by(&kind).is_some() && open.len() < MAX_OPEN_EVENTS => {
                    _ = open.push(Open(time, kind))
                }
                _ => {}
            }
        }
        if !open.is_empty() {
            self.streams.insert(stream, open);
        }
    }

    /// The CPUs' streams are followed one after another, so the latest news of a thread may come first.
    fn schedule(&mut self, thread: ThreadId, since: Nanos, state: State, cpu: u32) -> &mut Scheduled {
        let known = self.threads.entry(thread).or_insert(Scheduled { since, state, cpu, process: None });
        if since >= known.since {
            *known = Scheduled { since, state, cpu, ..*known };
        }
        known
    }

    /// Forgets threads that no later event names. A bystander has no `ThreadEnd`, and a wake-up can follow one.
    pub fn forget_threads(&mut self, threads: &BTreeSet<u32>) {
        self.threads.retain(|thread, _| !threads.contains(&thread.0));
        self.streams.retain(|(_, thread, _), _| !threads.contains(thread));
    }

    /// The communicators that the open calls name.
    pub fn communicators(&self) -> BTreeSet<CommId> {
        let named =
            self.streams.values().flat_map(|open| open.iter()).filter_map(|Open(_, kind)| match *kind {
                Kind::Send { comm, .. } | Kind::Post { comm, .. } | Kind::Collective { comm, .. } => {
                    Some(comm)
                }
                _ => None,
            });
        named.collect()
    }

    pub fn calls(&self) -> impl Iterator<Item = Call> {
        self.streams.iter().flat_map(|(&(_, thread, process), open)| {
            open.iter().filter_map(move |&Open(entered, kind)| match kind {
                Kind::Enter { function, .. } => {
                    Some(Call { process, thread: ThreadId(thread), function, entered })
                }
                _ => None,
            })
        })
    }

    /// The events with which each stream of a recording that began here would start.
    pub fn prologue(&self) -> BTreeMap<StreamKey, Vec<Kind>> {
        let mut streams: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (thread, &Scheduled { state, cpu, process, .. }) in &self.threads {
            if let Some(process) = process {
                streams
                    .insert((StreamKind::Kernel, thread.0, process), vec![Kind::ThreadBegin { state, cpu }]);
            }
        }
        let reopen = |&Open(_, kind): &Open| match kind {
            Kind::Enter { function, site, stack, .. } => {
                Kind::Enter { function, site, stack, entry: Entry::AlreadyOpen }
            }
            other => other,
        };
        for (&stream, open) in &self.streams {
            streams.entry(stream).or_default().extend(open.iter().map(reopen));
        }
        streams
    }
}
