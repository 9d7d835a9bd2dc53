//! Tests of the file format, through the crate's public interface alone.

mod bad_files;
mod evolution;
mod phrases;
mod round_trip;
#[path = "../../../tests/golden/scene.rs"]
mod scene;

use proptest::test_runner::{Config, RngSeed};
use weft_proto::schema::{ChunkHeader, ChunkKind, Host, Process, Thread};
use weft_proto::*;

/// The same cases on every run, so that a failure is never a matter of luck.
fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn bytes_of(chunks: &[Chunk]) -> Vec<u8> {
    let mut bytes = MAGIC.to_vec();
    chunks.iter().for_each(|chunk| chunk.frame(&mut bytes));
    bytes
}

fn open(chunks: &[Chunk]) -> Result<Trace, Error> {
    Trace::from_bytes([bytes_of(chunks)])
}

fn events(trace: &Trace) -> Vec<Event> {
    trace.events().collect()
}

/// A chunk with a right checksum, whatever it holds.
fn sealed(header: ChunkHeader, body: Vec<u8>) -> Chunk {
    Chunk { header: ChunkHeader { body_crc: crc32fast::hash(&body), ..header }, body }
}

/// A writer with `threads` threads of one process, and a stream for each.
fn writer(threads: u32) -> (Writer<Vec<Chunk>>, Vec<Stream>) {
    let mut writer = Writer::new(Vec::new(), Host::default());
    writer.define(Process { id: 1, host: 1, pid: 1, traced: true, ..Default::default() });
    (1..=threads).for_each(|id| writer.define(Thread { id, process: 1, tid: id, ..Default::default() }));
    let streams = (1..=threads).map(|id| writer.open(StreamKind::Calls, id, ProcessId(1))).collect();
    (writer, streams)
}

/// Two threads over four flushes. Each event says its own time.
fn recording() -> Vec<Chunk> {
    let (mut writer, streams) = writer(2);
    for time in 1..=160 {
        writer.push(streams[time as usize % 2], time, Kind::Moved { bytes: Bytes(time) });
        if time % 40 == 0 {
            writer.flush(time).unwrap();
        }
    }
    writer.finish(160).unwrap()
}

fn holds_events(chunk: &Chunk) -> bool {
    chunk.header.kind() == ChunkKind::Events
}
