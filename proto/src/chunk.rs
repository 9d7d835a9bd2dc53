//! Chunks: their framing, checksums and compression, and where they go.

use std::borrow::Cow;
use std::io::{self, Write};

use prost::Message;

use crate::decoder::{Decoder, one_by_one};
use crate::event::Kind;
use crate::ids::Nanos;
use crate::remap::Remap;
use crate::schema::{ChunkHeader, ChunkKind, StreamKind};

/// The first bytes of every trace.
pub const MAGIC: &[u8; 8] = b"\x89WEFT\r\n\x1a";
/// The newest format that this release reads, and the one that it writes.
pub const FORMAT_VERSION: u32 = 3;
/// The most that a chunk's stored body may hold.
pub const MAX_BODY_BYTES: usize = 64 << 20;
/// The most that a chunk's body may decompress to.
pub const MAX_RAW_BYTES: usize = 64 << 20;

/// Whether `stored` bytes may unpack to `raw`. The ratio stops a tiny file from filling the memory.
pub(crate) fn may_unpack(stored: usize, raw: usize) -> bool {
    raw <= MAX_RAW_BYTES && raw <= (stored * 200).max(1 << 20)
}

/// Starts each chunk, so that a reader can find the next one after damage.
pub(crate) const SYNC: [u8; 4] = *b"\xf7wfc";
/// The marker, the header's and body's lengths, and a CRC of those lengths and the header.
pub(crate) const PREFIX_BYTES: usize = 4 + 1 + 4 + 4;

/// The unit that is written, checked and recovered.
#[derive(Clone, Debug, PartialEq)]
pub struct Chunk {
    /// What the body holds.
    pub header: ChunkHeader,
    /// The body as stored.
    pub body: Vec<u8>,
}

thread_local! {
    static COMPRESSOR: std::cell::RefCell<Option<zstd::bulk::Compressor<'static>>> =
        std::cell::RefCell::new(zstd::bulk::Compressor::new(1).ok());
    static DECOMPRESSOR: std::cell::RefCell<Option<zstd::bulk::Decompressor<'static>>> =
        std::cell::RefCell::new(zstd::bulk::Decompressor::new().ok());
}

/// Below this, zstd spends its time on tables and saves little. Each brief process writes a few such chunks.
const LEAST_PACKED_BYTES: usize = 512;

/// Whether `bytes` of times come so fast that they are best stored as they are: packing would take over 1% of a CPU.
pub(crate) fn is_dense(bytes: usize, span_ns: u64) -> bool {
    const NS_A_BYTE: u64 = 400;
    bytes as u64 * NS_A_BYTE > span_ns
}

impl Chunk {
    /// A chunk of `kind` that holds `message`.
    pub fn of(kind: ChunkKind, message: &impl Message) -> Self {
        Self::pack(ChunkHeader { kind: kind.into(), ..Default::default() }, message.encode_to_vec())
    }

    /// Compresses `raw` where that makes it smaller.
    pub(crate) fn pack(mut header: ChunkHeader, raw: Vec<u8>) -> Self {
        let is_dense = header.stream() == StreamKind::Queue && is_dense(raw.len(), header.span_ns);
        let compress = || COMPRESSOR.with_borrow_mut(|zstd| zstd.as_mut()?.compress(&raw).ok());
        let packed = if is_dense || raw.len() < LEAST_PACKED_BYTES { None } else { compress() };
        let body = match packed {
            Some(mut packed) if packed.len() < raw.len() && may_unpack(packed.len(), raw.len()) => {
                header.raw_size = raw.len() as u32;
                packed.shrink_to_fit();
                packed
            }
            _ => raw,
        };
        header.body_crc = crc32fast::hash(&body);
        Self { header, body }
    }

    /// The body's message, or `None` if it is damaged or past the limits.
    pub fn message<M: Message + Default>(&self) -> Option<M> {
        M::decode(&self.unpack()?[..]).ok()
    }

    pub(crate) fn unpack(&self) -> Option<Cow<'_, [u8]>> {
        let size = self.header.raw_size as usize;
        if !may_unpack(self.body.len(), size) || crc32fast::hash(&self.body) != self.header.body_crc {
            return None;
        }
        if size == 0 {
            return Some(Cow::Borrowed(&self.body));
        }
        DECOMPRESSOR.with_borrow_mut(|zstd| zstd.as_mut()?.decompress(&self.body, size).ok()).map(Cow::Owned)
    }

    /// Its events, with the file's own ids. There are none if it is damaged or of another kind.
    pub fn events(&self) -> impl Iterator<Item = (Nanos, Kind)> + use<> {
        let mut decoder = (self.header.kind() == ChunkKind::Events).then(|| Decoder::of(self)).flatten();
        let remap = Remap::identity();
        one_by_one(move |events| decoder.as_mut().map_or(0, |decoder| decoder.fill(events, &remap)))
    }

    /// Appends the chunk as a file holds it.
    pub fn frame(&self, out: &mut Vec<u8>) {
        let header = self.header.encode_to_vec();
        let mut lengths = [header.len() as u8; 5];
        lengths[1..].copy_from_slice(&(self.body.len() as u32).to_le_bytes());
        out.extend(SYNC);
        out.extend(lengths);
        out.extend(header_crc(&lengths, &header).to_le_bytes());
        out.extend(header);
        out.extend(&self.body);
    }
}

pub(crate) fn header_crc(lengths: &[u8], header: &[u8]) -> u32 {
    let mut crc = crc32fast::Hasher::new();
    crc.update(lengths);
    crc.update(header);
    crc.finalize()
}

/// Takes a recording's chunks: a file, a flight buffer or a live model.
pub trait Sink {
    /// Takes the next chunk. After an error the recording ends.
    fn accept(&mut self, chunk: Chunk) -> io::Result<()>;
}

impl<S: Sink + ?Sized> Sink for &mut S {
    fn accept(&mut self, chunk: Chunk) -> io::Result<()> {
        (**self).accept(chunk)
    }
}

impl Sink for Vec<Chunk> {
    fn accept(&mut self, chunk: Chunk) -> io::Result<()> {
        self.push(chunk);
        Ok(())
    }
}

/// Writes chunks as a `.weft` file. All up to the last watermark has been handed to `W`.
pub struct FileSink<W> {
    out: W,
    pending: Vec<u8>,
    size: u64,
}

impl<W: Write> FileSink<W> {
    /// Starts a file in `out`.
    pub fn new(out: W) -> Self {
        Self { out, pending: MAGIC.to_vec(), size: 0 }
    }

    /// The file's size so far.
    pub fn size(&self) -> u64 {
        self.size + self.pending.len() as u64
    }

    /// Gives back the writer.
    pub fn into_inner(self) -> W {
        self.out
    }
}

impl<W: Write> Sink for FileSink<W> {
    fn accept(&mut self, chunk: Chunk) -> io::Result<()> {
        chunk.frame(&mut self.pending);
        if chunk.header.kind() == ChunkKind::Events && self.pending.len() < 1 << 20 {
            return Ok(());
        }
        self.size += self.pending.len() as u64;
        let written = self.out.write_all(&self.pending);
        self.pending.clear();
        written.and_then(|()| self.out.flush())
    }
}
