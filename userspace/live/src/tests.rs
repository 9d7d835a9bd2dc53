//! The sinks, fed by a made-up recorder: two ranks that meet in a barrier at every step.

mod churn;
mod ended;
mod heap;

use std::path::PathBuf;

use weft_analysis::graph::Graph;
use weft_proto::schema::{self, ChunkKind, Host};
use weft_proto::*;

use super::background::Stage;
use super::flight::Flight;
use super::summary::{SummarySink, slots};
use super::*;

const MS: Nanos = 1_000_000;
const START: Nanos = 5000 * MS;

/// A run of `steps` steps of 1 ms. Rank 1 is `stall.1` late for step `stall.0`. Symbols come last.
fn recording(steps: u64, stall: (u64, Nanos)) -> Vec<Chunk> {
    let mut names = Builder::default();
    let (threads, comm) = names.world(2);
    let (function, site) =
        (names.function(Api::Mpi, "MPI_Barrier", Role::Collective), names.frame("step", "app.c", 7));
    let stack = names.stack(&[site]);
    let symbols = names.definitions.frames[0].clone();
    names.definitions.frames[0].locations.clear();

    let mut events = Vec::new();
    let mut now = START;
    for step in 0..steps {
        let late = now + MS / 2 + step * step * 7919 % 1000 + if step == stall.0 { stall.1 } else { 0 };
        for (rank, time) in [(0, now + 100), (1, late)] {
            let (pattern, root, request) = (Pattern::Barrier, WorldRank::ANY, RequestId::NONE);
            events.push((time, rank, Kind::Enter { function, site, stack, entry: Entry::PathUnwound }));
            events.push((
                time,
                rank,
                Kind::Collective { comm, pattern, root, sent: Bytes(0), received: Bytes(0), request },
            ));
            events.push((late + 100, rank, Kind::Exit { function, result: 0, outcome: Outcome::Returned }));
        }
        now = late + MS / 2;
    }
    events.sort_by_key(|event| event.0);

    let mut chunks = Vec::new();
    let mut writer = Writer::new(&mut chunks, Host { start_ns: START, ..Default::default() });
    catalog::define_all(names.definitions.clone(), &mut writer);
    let streams: Vec<_> =
        threads.iter().map(|&id| writer.open(StreamKind::Calls, id.0, names.process_of(id))).collect();
    let mut flush_at = START + 500 * MS;
    for (time, rank, kind) in events {
        while time >= flush_at {
            writer.flush(flush_at - 250 * MS).unwrap();
            flush_at += 500 * MS;
        }
        writer.push(streams[rank], time, kind);
    }
    writer.define(symbols);
    writer.finish(now).unwrap();
    chunks
}

fn steady(steps: u64) -> Vec<Chunk> {
    recording(steps, (0, 0))
}

struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn record(&self, name: &str, keep: Keep, chunks: Vec<Chunk>) -> (Trace, Vec<String>) {
        let path = self.path(name);
        let mut output =
            Output::open(File::create_new(&path).unwrap(), &path, keep, Hooks::default()).unwrap();
        chunks.into_iter().for_each(|chunk| output.accept(chunk).unwrap());
        (self.read(name), output.summary())
    }

    fn read(&self, name: &str) -> Trace {
        Trace::open(&[self.path(name)]).unwrap()
    }
}

fn flight(window_ms: u64, trigger_ms: Option<u64>) -> Keep {
    let trigger = trigger_ms.map(|ms| ms * MS);
    Keep::Flight(Limits { window: window_ms * MS, trigger, bytes: Limits::DEFAULT_BYTES })
}

#[test]
fn the_model_alone_gives_the_graph_and_totals_of_the_full_trace() {
    let folder = Folder::new();
    let (full, summary) = folder.record("full", Keep::All, steady(20_000));
    assert!(summary.is_empty());
    let (bare, _) = folder.record("bare", Keep::Summary, steady(20_000));
    let (limited, summary) = folder.record("limited", Keep::UpTo(100_000), steady(20_000));
    assert!(summary[0].starts_with("the trace reached --max-size (100 kB) after"), "{summary:?}");

    let graph = Graph::of(&full).unwrap();
    assert_eq!(
        (graph.loops[0].iterations, graph.loops[0].site.as_ref().unwrap().function.as_str()),
        (20_000.0, "step")
    );
    let analyse = |trace| weft_analysis::analyse(trace, &Default::default()).unwrap();
    for trace in [&bare, &limited] {
        assert!(trace.files()[0].is_whole() && trace.files()[0].size <= 100_000);
        assert_eq!(Graph::of(trace).unwrap(), graph);
        assert_eq!(
            (analyse(trace).calls, analyse(trace).waits),
            (analyse(&full).calls, analyse(&full).waits)
        );
    }
    assert_eq!(bare.events().count(), 0);
    let until = limited.files()[0].ending.unwrap().events_until_ns;
    let early = |trace: &Trace| trace.events().take_while(|event| event.time < until).collect::<Vec<_>>();
    assert!(until > START + 1000 * MS && early(&limited) == early(&full));
    assert_eq!(limited.definitions().frame_name(FrameId(1)), "step");
}

#[test]
fn a_limit_that_is_not_reached_changes_nothing() {
    let folder = Folder::new();
    folder.record("full", Keep::All, steady(1000));
    let (_, summary) = folder.record("limited", Keep::UpTo(1 << 30), steady(1000));
    assert!(summary.is_empty());
    assert_eq!(std::fs::read(folder.path("limited")).unwrap(), std::fs::read(folder.path("full")).unwrap());
}

#[test]
fn a_model_whose_recorder_dies_is_still_read() {
    let folder = Folder::new();
    let mut model = SummarySink::new(File::create_new(folder.path("run")).unwrap(), None, |_| {});
    let chunks = steady(900).into_iter().take_while(|chunk| chunk.header.kind() != ChunkKind::End);
    chunks.for_each(|chunk| model.accept(chunk).unwrap());
    let bytes = std::fs::read(folder.path("run")).unwrap();
    // It may die while it writes either copy.
    for torn in [300, 300 + bytes.len() / 2] {
        let mut bytes = bytes.clone();
        bytes[torn..torn + 2000].fill(7);
        let graph = Graph::of(&Trace::from_bytes([bytes]).unwrap()).unwrap();
        assert!(graph.loops[0].iterations >= 249.0 && graph.notes[0].contains("cut short"));
    }
}

#[test]
fn slots_grow_without_a_gap() {
    let folder = Folder::new();
    let file = File::create_new(folder.path("run")).unwrap();
    let mut head = FileSink::new(&file);
    steady(1).into_iter().take(2).for_each(|chunk| head.accept(chunk).unwrap());
    let mut slots = slots::Slots::new(head.size());
    for length in [10, 100_000, 20] {
        let state: Vec<_> = (0..length)
            .map(|index: u64| (index.pow(3).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8)
            .collect();
        let saved = schema::Checkpoint { name: "test".into(), time_ns: 0, state };
        slots.replace(&file, &[Chunk::of(ChunkKind::Checkpoint, &saved)]).unwrap();
        let trace = folder.read("run");
        let info = &trace.files()[0];
        assert!(info.checkpoints["test"] == saved && info.skipped_bytes == 0 && info.damaged_chunks() == 0);
    }
}

#[test]
fn a_write_that_fails_ends_the_recording_with_its_cause() {
    let folder = Folder::new();
    File::create_new(folder.path("run")).unwrap();
    let mut output = Output::open(
        File::open(folder.path("run")).unwrap(),
        Path::new("run"),
        Keep::Summary,
        Hooks::default(),
    )
    .unwrap();
    let error = steady(10).into_iter().try_for_each(|chunk| output.accept(chunk)).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EBADF));
    let refusal = Output::open(
        File::open("/dev/null").unwrap(),
        Path::new("/dev/null"),
        Keep::Summary,
        Hooks::default(),
    )
    .err()
    .unwrap();
    assert!(refusal.to_string().contains("not a regular file"));
}

/// The longest call: its duration, and how it was entered.
fn longest_call(trace: &Trace) -> (Nanos, Entry) {
    let (mut open, mut longest) = (std::collections::BTreeMap::new(), (0, Entry::PathUnwound));
    for event in trace.events() {
        match event.kind {
            Kind::Enter { entry, .. } => assert!(open.insert(event.thread, (event.time, entry)).is_none()),
            Kind::Exit { .. } => {
                let (entered, entry) = open.remove(&event.thread).expect("every exit has an entry");
                longest = longest.max((event.time - entered, entry));
            }
            _ => {}
        }
    }
    longest
}

#[test]
fn a_flight_recording_is_exactly_the_last_window() {
    let folder = Folder::new();
    let (full, _) = folder.record("full", Keep::All, steady(10_000));
    let (last, _) = folder.record("last", flight(1234, None), steady(10_000));
    let (from, to) = last.span();
    assert!(last.files()[0].is_whole() && (to - from, to) == (1234 * MS, full.span().1));
    let later = |trace: &Trace| trace.events().filter(|event| event.time > from).collect::<Vec<_>>();
    assert_eq!(later(&last), later(&full));
    assert!(longest_call(&last).0 < MS);
}

#[test]
fn a_stall_is_written_whole_and_the_end_does_not_replace_it() {
    let folder = Folder::new();
    let (stall, summary) =
        folder.record("run", flight(2000, Some(300)), recording(10_000, (5000, 1500 * MS)));
    assert!(summary[0].ends_with("because MPI_Barrier lasted over 300 ms in rank 0."), "{summary:?}");
    let (length, entry) = longest_call(&stall);
    assert_eq!((length / MS, entry), (1500, Entry::PathUnwound));
    assert!(stall.files()[0].is_whole() && stall.span().1 - stall.span().0 < 5000 * MS);
    assert_eq!(stall.definitions().frame_name(FrameId(1)), "step");
    assert!(summary[1].contains("run.2 holds the last 2.00 s") && longest_call(&folder.read("run.2")).0 < MS);
}

#[test]
fn a_call_older_than_the_window_is_still_in_it() {
    let folder = Folder::new();
    let (trace, _) = folder.record("run", flight(1000, None), recording(100, (99, 5000 * MS)));
    let (length, entry) = longest_call(&trace);
    assert_eq!((length / MS, entry), (999, Entry::AlreadyOpen));
}

#[test]
fn a_request_writes_no_more_than_the_memory_allowed() {
    let folder = Folder::new();
    let limits = Limits { window: 60_000 * MS, trigger: None, bytes: 20_000 };
    let hooks = Hooks { create: |_| Err(io::ErrorKind::PermissionDenied.into()), ..Default::default() };
    let request = hooks.dump_request.clone();
    let mut flight =
        Flight::new(File::create_new(folder.path("run")).unwrap(), Path::new("run"), limits, hooks);
    let mut chunks = steady(20_000).into_iter();
    chunks.by_ref().take(90).for_each(|chunk| flight.accept(chunk).unwrap());
    assert!(folder.read("run").definitions().notices[0].text.contains("written nothing"));
    request.store(true, std::sync::atomic::Ordering::Relaxed);
    chunks.for_each(|chunk| flight.accept(chunk).unwrap());
    let (trace, summary) = (folder.read("run"), flight.summary());
    assert!(
        summary[0].contains("on SIGUSR1; it is short") && summary[1].starts_with("cannot create run.2"),
        "{summary:?}"
    );
    assert!(trace.files()[0].size < 30_000 && trace.events().count() > 1000 && longest_call(&trace).0 < MS);
}
