//! A thread's buffer: captured from a real process, or written here by the library's own encoder.

use std::ptr::NonNull;
use std::sync::Mutex;

use memmap2::MmapMut;
use weft_decode::{Blocks, Drain, Progress};
use weft_proto::{Kind, Trace, WorldRank};
use weft_wire::buffer::{self, Corrupt, HEADER_BYTES, Memory, Reader};
use weft_wire::log::{Cell, Finished, Log};
use weft_wire::note::{Note, Slice, Template};

use crate::{END, Replay, function};

const SLOTS: usize = 4;

struct Buffer {
    replay: Replay,
    blocks: Blocks,
    log: Log,
    cells: (Cell<0>, Cell<1>),
    _mapping: MmapMut,
}

impl Buffer {
    fn new(contents: &[u8]) -> Self {
        let mut mapping = MmapMut::map_anon(buffer::size(SLOTS)).unwrap();
        mapping[..contents.len()].copy_from_slice(contents);
        // SAFETY: the mapping has this size, and is dropped last.
        let memory = unsafe { Memory::new(NonNull::new(mapping.as_mut_ptr()).unwrap(), SLOTS) };
        let (blocks, log) = (Blocks::new(Reader::new(memory), 0), Log::new(memory, END, || {}).unwrap());
        Self { replay: Replay::new(), blocks, log, cells: Default::default(), _mapping: mapping }
    }

    fn drain(&mut self, progress: Progress) -> Result<(), Corrupt> {
        let Replay { out, shared, process, streams: [streams, _], clock } = &mut self.replay;
        let drain = &mut Drain { trace: &Mutex::new((out, shared)), process, streams, clock };
        self.blocks.drain(drain, progress).map(drop)
    }

    fn finish(mut self) -> Trace {
        self.drain(Progress::End(END)).unwrap();
        self.replay.finish()
    }

    /// Logs a call of three events, from `time` to the tick after it.
    fn take_lock(&mut self, time: u64, lock: u64) {
        let (log, function) = (&mut self.log, function("omp_set_lock"));
        assert!(log.prepare(1, time));
        log.event(&mut self.cells.0, time, [], |_| Template::Enter { function, path: 0 });
        log.opened(1, Slice::Call { function });
        log.event(&mut self.cells.1, time, [lock], |_| Template::Lock);
        log.end(time + 1, 0);
        log.publish();
    }

    /// Begins a call at `sp`, by the fast path if it `may` take that. Returns whether it did.
    fn enter(&mut self, sp: u64, time: u64, may: bool) -> bool {
        let (log, (site, lock), function) = (&mut self.log, &mut self.cells, function("omp_set_lock"));
        if may && log.try_begin_call(site, function, sp, time, Some((&mut *lock, [time]))).is_some() {
            return true;
        }
        assert!(log.prepare(sp, time));
        log.event(site, time, [], |_| Template::Enter { function, path: 0 });
        log.opened(sp, Slice::Call { function });
        log.event(lock, time, [time], |_| Template::Lock);
        log.publish();
        false
    }

    /// Ends it after `events` events. The fast path, if it has a `limit`, gives up after that many.
    fn leave(&mut self, sp: u64, time: u64, events: u64, limit: Option<u64>) -> bool {
        let (log, lock, mut written) = (&mut self.log, &mut self.cells.1, 0);
        let finish = |finished: &mut Finished| {
            while written < events {
                limit.filter(|limit| written < *limit).and_then(|_| finished.try_event(lock, [written]))?;
                written += 1;
            }
            Some(())
        };
        if limit.is_some() && log.try_end_call(sp, time, finish).is_some() {
            return true;
        }
        assert!(log.return_to(sp, time));
        (written..events).for_each(|number| log.event(lock, time, [number], |_| Template::Lock));
        log.end(time, 0);
        log.publish();
        false
    }
}

/// Rank 0's buffer, after `MPI_Init` and three exchanges with rank 1: a wildcard receive, a send and a wait for both.
/// Exchange n has the tag n, and 8 × (n + 1) bytes.
fn captured() -> Vec<u8> {
    zstd::decode_all(&include_bytes!("captures/exchange.buffer.zst")[..]).unwrap()
}

fn locks(trace: &Trace) -> Vec<(u64, u64)> {
    let lock = |event: weft_proto::Event| match event.kind {
        Kind::Lock { lock } => Some((event.time, lock)),
        _ => None,
    };
    trace.events().filter_map(lock).collect()
}

#[test]
fn a_captured_buffer_gives_its_calls_and_messages() {
    let trace = Buffer::new(&captured()).finish();
    let (mut sent, mut received, mut posted, mut calls) = (Vec::new(), Vec::new(), Vec::new(), [0, 0]);
    for event in trace.events() {
        match event.kind {
            Kind::Enter { .. } => calls[0] += 1,
            Kind::Exit { result: 0, .. } => calls[1] += 1,
            Kind::Post { request, .. } => posted.push(request),
            Kind::Send { peer, tag, bytes, .. } => sent.push((peer, tag, bytes.0)),
            Kind::Received { request, peer, tag, bytes } if posted.pop() == Some(request) => {
                received.push((peer, tag, bytes.0))
            }
            _ => {}
        }
    }
    let messages = Vec::from_iter((0..3).map(|tag| (WorldRank(1), tag, 8 * (tag as u64 + 1))));
    assert_eq!((&sent, &received, calls), (&messages, &messages, [11, 11]));
    assert!(trace.files()[0].is_whole());
}

#[test]
fn garbage_in_a_captured_buffer_is_refused_or_leaves_a_readable_file() {
    let (captured, mut random) = (captured(), fastrand::Rng::with_seed(1));
    let used =
        Vec::from_iter((0..captured.len()).filter(|&at| at < 64 || at >= HEADER_BYTES && captured[at] != 0));
    let (mut refused, mut damaged) = (0, 0);
    for _ in 0..1000 {
        let mut contents = captured.clone();
        (0..3).for_each(|_| contents[used[random.usize(..used.len())]] = random.u8(..));
        let mut buffer = Buffer::new(&contents);
        refused += u32::from(buffer.drain(Progress::End(END)).is_err());
        let trace = buffer.replay.finish();
        assert!(trace.events().map(|event| event.time).is_sorted());
        damaged += u32::from(!trace.files()[0].is_whole());
    }
    assert!(refused > 0 && damaged > 0, "{refused} were refused, and {damaged} damaged");
}

#[test]
fn fields_and_times_of_any_size_read_back_across_blocks() {
    let (mut buffer, mut random, mut time) = (Buffer::new(&[]), fastrand::Rng::with_seed(2), 0);
    let written = Vec::from_iter((0..50_000).map(|index| {
        time += 2 + (random.u64(..1 << 32) >> random.u32(..33));
        let lock = random.u64(..) >> random.u32(..64);
        buffer.take_lock(time, lock);
        if index % 500 == 0 {
            buffer.drain(Progress::Closed).unwrap();
        }
        (time, lock)
    }));
    assert!(locks(&buffer.finish()) == written);
}

#[test]
fn the_fast_path_gives_the_general_paths_events_with_nested_and_abandoned_calls() {
    let write = |is_fast: bool| {
        let (mut buffer, mut random) = (Buffer::new(&[]), fastrand::Rng::with_seed(3));
        let (mut time, mut depth, mut fast) = (1, 0, [0, 0]);
        for step in 0..100_000 {
            time += random.u64(..1 << 16) >> random.u32(..20);
            let (choice, events, limit) = (random.u32(..100), random.u64(..4), random.u64(..8));
            if depth == 0 || choice < 20 {
                depth += 1;
                fast[0] += u32::from(buffer.enter(1000 - depth, time, is_fast));
            } else if choice < 25 {
                // A `longjmp` has left the innermost call.
                buffer.enter(1000 - depth, time, is_fast);
            } else {
                fast[1] += u32::from(buffer.leave(1000 - depth, time, events, is_fast.then_some(limit)));
                depth -= 1;
            }
            if step % 500 == 0 {
                buffer.drain(Progress::Closed).unwrap();
            }
        }
        (Vec::from_iter(buffer.finish().events().map(|event| (event.time, event.kind))), fast)
    };
    let ((general, _), (events, fast)) = (write(false), write(true));
    assert!(events == general && events.len() > 200_000, "{} and {} events", events.len(), general.len());
    assert!(fast.iter().all(|count| *count > 10_000), "{fast:?}");
}

#[test]
fn with_the_reader_away_each_event_is_kept_or_counted() {
    let (mut buffer, calls) = (Buffer::new(&[]), 100_000);
    for call in 1..=calls {
        buffer.take_lock(10 * call, call);
        if call == calls / 2 {
            buffer.drain(Progress::Closed).unwrap();
        }
    }
    let trace = buffer.finish();
    let (kept, lost) = (locks(&trace), trace.files()[0].lost_events);
    assert!(kept.iter().all(|(time, lock)| *time == 10 * lock) && kept.last().unwrap().1 > calls / 2);
    let is_recorded = |kind: &Kind| {
        !matches!(kind, Kind::Lost { .. } | Kind::Exit { outcome: weft_proto::Outcome::Unseen, .. })
    };
    let events = trace.events().filter(|event| is_recorded(&event.kind)).count() as u64;
    assert!(lost > 0 && events + lost == 3 * calls, "{events} were kept, and {lost} lost");
}

#[test]
fn a_buffer_has_not_caught_up_while_a_commands_times_are_newer_than_the_clock() {
    let mut buffer = Buffer::new(&[]);
    buffer.take_lock(100, 1);
    assert_eq!([100, 101].map(|now| buffer.blocks.has_caught_up(now)), [false, true]);
    buffer.log.note(200, Note::Layer { time: 200, record: &[] });
    buffer.log.publish();
    assert_eq!([101, 200].map(|now| buffer.blocks.has_caught_up(now)), [false, true]);
}
