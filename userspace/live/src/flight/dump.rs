//! One file of the flight recorder: a window of the recording, made into a trace of its own.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use weft_proto::schema::{ChunkKind, DefinitionSet, End, Frame, Notice};
use weft_proto::{Chunk, MAGIC, Sink, Writer};

use super::under_way::stream_of;
use super::window::{Window, last_time};
use crate::catalog::{Catalog, define_all};

pub struct Dump {
    file: File,
    /// Its size without the closing chunk, which is written over as the file grows.
    size: u64,
    pending: Vec<u8>,
    pub ending: End,
    last_frame: u32,
}

impl Dump {
    /// Writes `window` over whatever `file` holds, with `note` for the report to repeat.
    pub fn write(file: File, window: &Window, catalog: &Catalog, note: &str) -> io::Result<Self> {
        let is_cut = window.from > catalog.start();
        let from = if is_cut { window.from } else { 0 };
        let mut definitions = catalog.to_set();
        definitions.notices.push(Notice { process: 0, text: note.into() });
        let host = definitions.hosts.pop().unwrap_or_default();
        // These may name ended processes, so they follow those.
        let remarks = DefinitionSet {
            thinnings: std::mem::take(&mut definitions.thinnings),
            notices: std::mem::take(&mut definitions.notices),
            ..Default::default()
        };

        file.set_len(0)?;
        let ending = End { events_from_ns: from, ..Default::default() };
        let last_frame = catalog.frames.keys().next_back().copied().unwrap_or(0);
        let mut dump = Self { file, size: 0, pending: MAGIC.to_vec(), ending, last_frame };
        let mut writer =
            Writer::new(&mut dump, weft_proto::schema::Host { start_ns: host.start_ns.max(from), ..host });
        for mut set in std::iter::once(definitions).chain(window.ended()).chain([remarks]) {
            // As after an attach, messages may have been in flight.
            set.processes.iter_mut().for_each(|process| process.joined_late |= is_cut);
            define_all(set, &mut writer);
        }

        // Chunks that straddle the window's start are cut, and their streams begin with what was then open.
        let (mut under_way, mut rests) = (window.before.clone(), BTreeMap::<_, Vec<_>>::new());
        for chunk in window.chunks().filter(|chunk| chunk.header.first_ns < from) {
            let (stream, mut events) = (stream_of(&chunk.header), chunk.events().peekable());
            under_way.follow(
                stream,
                std::iter::from_fn(|| events.next_if(|(time, _)| *time < from)),
                |_, _| {},
            );
            rests.entry(stream).or_default().extend(events);
        }
        for (stream, kinds) in under_way.prologue() {
            rests.entry(stream).or_default().splice(..0, kinds.into_iter().map(|kind| (from, kind)));
        }
        for ((kind, id, process), events) in rests {
            let stream = writer.open(kind, id, process);
            events.into_iter().for_each(|(time, kind)| writer.push(stream, time, kind));
            writer.close(stream);
        }
        writer.flush(from)?;

        let mut kept = window.chunks().filter(|chunk| chunk.header.first_ns >= from);
        kept.try_for_each(|chunk| dump.extend(&chunk))?;
        dump.commit()?;
        Ok(dump)
    }

    /// Adds the recording's next chunk.
    pub fn extend(&mut self, chunk: &Chunk) -> io::Result<()> {
        chunk.frame(&mut self.pending);
        self.ending.end_ns = self.ending.end_ns.max(last_time(chunk));
        if self.pending.len() < 1 << 20 { Ok(()) } else { self.commit() }
    }

    /// Notes that the file now defines `frames`, through [`Self::extend`].
    pub fn has_frames(&mut self, frames: &[Frame]) {
        self.last_frame = frames.iter().map(|frame| frame.id).fold(self.last_frame, u32::max);
    }

    /// Adds the symbols that were found after the window was written.
    pub fn add_symbols(&mut self, frames: &[Frame]) -> io::Result<()> {
        let frames: Vec<_> = frames.iter().filter(|frame| frame.id <= self.last_frame).cloned().collect();
        if frames.is_empty() {
            return Ok(());
        }
        self.extend(&Chunk::of(ChunkKind::Definitions, &DefinitionSet { frames, ..Default::default() }))?;
        self.commit()
    }

    /// Makes the file a whole trace of all that it has been given.
    pub fn commit(&mut self) -> io::Result<()> {
        let (mut bytes, offset) = (std::mem::take(&mut self.pending), self.size);
        self.size += bytes.len() as u64;
        Chunk::of(ChunkKind::End, &self.ending).frame(&mut bytes);
        self.file.write_all_at(&bytes, offset)
    }
}

impl Sink for Dump {
    fn accept(&mut self, chunk: Chunk) -> io::Result<()> {
        self.extend(&chunk)
    }
}
