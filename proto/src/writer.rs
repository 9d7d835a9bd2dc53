//! Turns definitions and events into chunks, in bounded memory.

use std::io;

use prost::Message;

use crate::batch::PackedBatch;
use crate::chunk::{Chunk, FORMAT_VERSION, Sink};
use crate::columns::Encoder;
use crate::event::Kind;
use crate::ids::*;
use crate::phrase::Phrase;
use crate::schema::{self, ChunkHeader, ChunkKind, DefinitionSet, StreamKind};

const CHUNK_EVENTS: usize = 32 << 10;
const DEFINITION_BYTES: usize = 1 << 20;

/// A message that a [`Writer`] can define.
pub trait Definition: Message + Sized {
    /// Its list in a set.
    fn list(set: &mut DefinitionSet) -> &mut Vec<Self>;
}

macro_rules! definitions {
    ($($type:ident in $list:ident),*) => {$(
        impl Definition for schema::$type {
            fn list(set: &mut DefinitionSet) -> &mut Vec<Self> {
                &mut set.$list
            }
        }
    )*};
}

definitions!(Host in hosts, Process in processes, Thread in threads, Function in functions, Module in modules,
    Frame in frames, Stack in stacks, Name in names, Communicator in communicators, Queue in queues,
    ClockFit in fits, WallClock in wall_clocks, Thinning in thinnings, Notice in notices, Ended in ended,
    Unrecorded in unrecorded, Omission in omissions, Instruction in instructions, Source in sources);

/// An open stream of a [`Writer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(u32);

struct OpenStream {
    header: ChunkHeader,
    events: Encoder,
}

impl OpenStream {
    #[inline(always)]
    fn push(&mut self, time: Nanos, kind: Kind) {
        if let Kind::Lost { count, .. } = kind {
            self.header.lost = self.header.lost.saturating_add(count);
        }
        self.events.push(time, kind);
    }

    #[inline(never)]
    fn write_literal(&mut self, time: Nanos, phrase: &mut Phrase) {
        self.events.announce(time, phrase);
        phrase.kinds.iter().for_each(|kind| self.push(time, *kind));
    }
}

/// Writes one host's recording. The caller numbers each kind of definition from 1.
pub struct Writer<S> {
    sink: S,
    streams: Vec<OpenStream>,
    closed: Vec<Stream>,
    definitions: DefinitionSet,
    definition_bytes: usize,
    events: u64,
    error: Option<io::Error>,
    failed: bool,
}

impl<S: Sink> Writer<S> {
    /// The id of the file's one host.
    pub const HOST: HostId = HostId(1);

    /// Starts a recording of `host`.
    pub fn new(sink: S, host: schema::Host) -> Self {
        let mut writer = Self {
            sink,
            streams: Vec::new(),
            closed: Vec::new(),
            definitions: DefinitionSet::default(),
            definition_bytes: 0,
            events: 0,
            error: None,
            failed: false,
        };
        let start =
            schema::Start { format_version: FORMAT_VERSION, weft_version: env!("CARGO_PKG_VERSION").into() };
        let mut start = Chunk::of(ChunkKind::Start, &start);
        start.header.required = true;
        writer.send(start);
        writer.define(schema::Host { id: Self::HOST.0, ..host });
        writer.send_definitions();
        writer
    }

    /// Adds a definition, or replaces the one with its id. It must come before the first use of that id.
    pub fn define<D: Definition>(&mut self, definition: D) {
        self.definition_bytes += definition.encoded_len() + 1;
        D::list(&mut self.definitions).push(definition);
        if self.definition_bytes > DEFINITION_BYTES {
            self.send_definitions();
        }
    }

    /// Opens the stream of the thread, queue or CPU `id`.
    pub fn open(&mut self, kind: StreamKind, id: u32, process: ProcessId) -> Stream {
        let header = ChunkHeader {
            kind: ChunkKind::Events.into(),
            stream: kind.into(),
            stream_id: id,
            host: Self::HOST.0,
            process: process.0,
            ..Default::default()
        };
        let open = OpenStream { header, events: Encoder::new() };
        if let Some(stream) = self.closed.pop() {
            self.streams[stream.0 as usize] = open;
            return stream;
        }
        self.streams.push(open);
        Stream(self.streams.len() as u32 - 1)
    }

    /// Writes what `stream` holds and frees it. It must not be used again.
    pub fn close(&mut self, stream: Stream) {
        self.send_events(stream.0 as usize);
        self.closed.push(stream);
    }

    /// Appends an event. A sink's error is kept for the next [`Self::flush`].
    #[inline(always)]
    pub fn push(&mut self, stream: Stream, time: Nanos, kind: Kind) {
        let open = &mut self.streams[stream.0 as usize];
        open.push(time, kind);
        if open.events.len() >= CHUNK_EVENTS {
            self.send_events(stream.0 as usize);
        }
    }

    /// Appends each event of `phrase`, as [`Self::push`] would.
    #[inline(always)]
    pub fn write_phrase(&mut self, stream: Stream, time: Nanos, phrase: &mut Phrase) {
        let open = &mut self.streams[stream.0 as usize];
        if !open.events.repeat(time, phrase) {
            open.write_literal(time, phrase);
        }
        if open.events.len() >= CHUNK_EVENTS {
            self.send_events(stream.0 as usize);
        }
    }

    /// The first name of [`Self::write_phrase`].
    #[inline]
    pub fn say(&mut self, stream: Stream, time: Nanos, phrase: &mut Phrase) {
        self.write_phrase(stream, time, phrase);
    }

    /// Appends the events that a thread has encoded itself.
    pub fn push_batch(&mut self, stream: Stream, batch: PackedBatch) {
        self.send_events(stream.0 as usize);
        let (open, PackedBatch { chunk, events }) = (&mut self.streams[stream.0 as usize], batch);
        let ChunkHeader { first_ns, span_ns, raw_size, body_crc, .. } = chunk.header;
        let header = ChunkHeader { first_ns, span_ns, raw_size, body_crc, ..open.header };
        open.header.sequence += 1;
        open.events.last = open.events.last.max(first_ns + span_ns);
        self.events += events;
        self.send_definitions();
        self.send(Chunk { header, ..chunk });
    }

    /// Writes all that is held, and promises that no event before `watermark` is still to come.
    pub fn flush(&mut self, watermark: Nanos) -> io::Result<()> {
        self.send_all();
        let header =
            ChunkHeader { kind: ChunkKind::Watermark.into(), first_ns: watermark, ..Default::default() };
        self.send(Chunk { header, body: Vec::new() });
        self.error.take().map_or(Ok(()), Err)
    }

    /// Ends the recording at `end`, and gives back the sink.
    pub fn finish(mut self, end: Nanos) -> io::Result<S> {
        self.send_all();
        self.send(Chunk::of(ChunkKind::End, &schema::End { end_ns: end, ..Default::default() }));
        self.error.map_or(Ok(self.sink), Err)
    }

    /// The sink.
    pub fn sink_mut(&mut self) -> &mut S {
        &mut self.sink
    }

    /// How many events have gone to the sink.
    pub fn events_written(&self) -> u64 {
        self.events
    }

    fn send_all(&mut self) {
        self.send_definitions();
        (0..self.streams.len()).for_each(|index| self.send_events(index));
    }

    fn send_definitions(&mut self) {
        if std::mem::take(&mut self.definition_bytes) > 0 {
            let set = std::mem::take(&mut self.definitions);
            self.send(Chunk::of(ChunkKind::Definitions, &set));
        }
    }

    #[inline(never)]
    fn send_events(&mut self, index: usize) {
        let open = &mut self.streams[index];
        if open.events.len() == 0 {
            return;
        }
        self.events += open.events.len() as u64;
        let span_ns = open.events.last - open.events.first;
        let header = ChunkHeader { first_ns: open.events.first, span_ns, ..open.header };
        open.header.sequence += 1;
        open.header.lost = 0;
        let chunk = Chunk::pack(header, open.events.take().encode_to_vec());
        self.send_definitions();
        self.send(chunk);
    }

    fn send(&mut self, chunk: Chunk) {
        if !self.failed {
            self.error = self.sink.accept(chunk).err();
            self.failed = self.error.is_some();
        }
    }
}
