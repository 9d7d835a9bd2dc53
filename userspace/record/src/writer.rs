//! Keeps the file up to date: symbols, clocks, the recorder's own cost and watermarks.

use std::sync::Arc;

use weft_decode::Output;
use weft_proto::{Chunk, Nanos, Progress, schema};

use crate::outlet::Inlet;
use crate::recording::Recording;
use crate::symbolise::Request;
use crate::{clock, procfs, symbolise};

/// How often the file is brought up to date.
const FLUSH_PERIOD: Nanos = 500_000_000;
/// How long a record may take to reach the recorder, and still be merged in order.
const WATERMARK_LAG: Nanos = 250_000_000;
/// Reading debug files takes a CPU from the job, for longer than a short job can hide.
const SYMBOL_DELAY: Nanos = 20_000_000_000;
const WALL_CLOCK_PERIOD: Nanos = 10_000_000_000;
/// Between flushes, chunks are held until they have this many bytes: passing them on wakes another thread.
const HAND_OVER_BYTES: usize = 1 << 20;

pub struct TraceWriter {
    symbols: symbolise::Worker,
    /// For the next look-up.
    pub requests: Vec<Request>,
    defers_symbols: bool,
    next_flush: Nanos,
    last_wall_clock: Nanos,
}

fn define(Recording { out, .. }: &mut Recording, found: schema::DefinitionSet) {
    found.frames.into_iter().for_each(|frame| out.writer.define(frame));
    found.instructions.into_iter().for_each(|instruction| out.writer.define(instruction));
    found.sources.into_iter().for_each(|source| out.writer.define(source));
}

impl TraceWriter {
    pub fn new(defers_symbols: bool, progress: Arc<Progress>) -> std::io::Result<Self> {
        Ok(Self {
            symbols: symbolise::Worker::start(progress)?,
            requests: Vec::new(),
            defers_symbols,
            next_flush: 0,
            last_wall_clock: 0,
        })
    }

    /// Starts the file's clock.
    pub fn begin(&mut self, recording: &mut Recording) {
        self.next_flush = recording.host.start_ns + FLUSH_PERIOD;
        self.note_host(recording);
    }

    /// Looks source lines up from the next flush on.
    pub fn stop_deferring_symbols(&mut self) {
        self.defers_symbols = false;
    }

    /// When the next flush is due.
    pub fn next_flush(&self) -> Nanos {
        self.next_flush
    }

    fn note_host(&mut self, recording: &mut Recording) {
        let (realtime_ns, monotonic_ns) = clock::wall_clock();
        self.last_wall_clock = monotonic_ns;
        recording.out.writer.define(schema::WallClock { host: 1, monotonic_ns, realtime_ns });
        recording.host.recorder_cpu_ns = clock::own_cpu_time();
        let busy_ns = |earlier| Some(procfs::busy_time()?.saturating_sub(earlier));
        recording.host.busy_ns = recording.earlier_busy_ns.and_then(busy_ns);
        recording.publish_host();
    }

    /// Has the frames so far looked up, and writes those that are done.
    pub fn name_frames(&mut self, recording: &mut Recording) {
        let (code, mut requests) = (&mut recording.shared.code, std::mem::take(&mut self.requests));
        requests.extend(code.unnamed.drain(..).map(|(frame, elf)| Request::Frame(frame, elf)));
        requests.extend(code.newly_sampled.drain(..).map(|(frame, elf)| Request::Sampled(frame, elf)));
        let since = recording.python_since;
        requests
            .extend(code.new_python_files.drain(..).filter_map(|path| Some(Request::Source(path, since?))));
        self.symbols.exchange(requests).for_each(|found| define(recording, found));
    }

    /// Writes all that the round at `now` has read. `settle` writes what was held for later records, given that all up to a
    /// time are in, and returns the time before which it holds nothing.
    pub fn flush(
        &mut self,
        recording: &mut Recording,
        now: Nanos,
        settle: impl FnOnce(&mut Output, Nanos) -> Nanos,
    ) {
        self.next_flush = now + FLUSH_PERIOD;
        let age = now.saturating_sub(recording.host.start_ns);
        // A file that is cut in its first seconds should have the recorder's cost too.
        if now.saturating_sub(self.last_wall_clock) >= WALL_CLOCK_PERIOD.min(age / 2) {
            self.note_host(recording);
        }
        if !self.defers_symbols || age > SYMBOL_DELAY {
            self.name_frames(recording);
        }
        let watermark = settle(&mut recording.out, now.saturating_sub(WATERMARK_LAG));
        // The writer's own sink is a vector, which cannot fail.
        let _ = recording.out.writer.flush(watermark);
    }

    /// Passes finished chunks on, unless they are few and not `urgent`. Returns false once the sink has failed.
    pub fn hand_over(recording: &mut Recording, inlet: &Inlet, urgent: bool) -> bool {
        let chunks: &mut Vec<Chunk> = recording.out.writer.sink_mut();
        let is_due = urgent || chunks.iter().map(|chunk| chunk.body.len()).sum::<usize>() >= HAND_OVER_BYTES;
        inlet.send(if is_due { std::mem::take(chunks) } else { Vec::new() })
    }

    /// Ends the file at `end`, and returns how many events it has.
    pub fn finish(mut self, mut recording: Recording, inlet: &Inlet, end: Nanos) -> u64 {
        self.note_host(&mut recording);
        // Symbols take a while, and the events should be safe by then.
        let _ = recording.out.writer.flush(end.saturating_sub(WATERMARK_LAG));
        let events = recording.out.writer.events_written();
        if Self::hand_over(&mut recording, inlet, true) {
            self.name_frames(&mut recording);
            self.symbols.finish().for_each(|found| define(&mut recording, found));
            recording.host.recorder_cpu_ns = clock::own_cpu_time();
            recording.publish_host();
            inlet.send(recording.out.writer.finish(end).unwrap_or_default());
        }
        events
    }
}
