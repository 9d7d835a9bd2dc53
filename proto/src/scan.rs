//! Walks a file's chunks, stepping over damage.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use prost::Message;
use rustc_hash::FxHashMap;

use crate::chunk::{Chunk, MAGIC, MAX_BODY_BYTES, PREFIX_BYTES, SYNC, header_crc};
use crate::error::Error;
use crate::ids::Nanos;
use crate::schema::{ChunkHeader, ChunkKind};

/// Where a file's bytes are.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub path: PathBuf,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub(crate) enum Content {
    AtPath,
    Memory(Arc<[u8]>),
    /// A temporary copy of what came through a pipe, since a trace is read more than once.
    Spooled(Arc<File>),
}

impl Origin {
    pub fn at(path: PathBuf) -> Result<Self, Error> {
        if !path.metadata().is_ok_and(|about| about.file_type().is_fifo()) {
            return Ok(Self { path, content: Content::AtPath });
        }
        let io = |cause| Error::Io { path: path.clone(), cause };
        let mut pipe = File::open(&path).map_err(io)?;
        let start = read_start(&mut pipe, &path)?;
        let mut spool = || {
            let mut copy = tempfile::tempfile()?;
            io::copy(&mut start.chain(&mut pipe), &mut copy).map(|_| copy)
        };
        let copy = spool().map_err(|cause| {
            io(io::Error::other(format!(
                "it is a pipe, and its copy in TMPDIR could not be written: {cause}"
            )))
        })?;
        Ok(Self { path, content: Content::Spooled(Arc::new(copy)) })
    }
}

/// Reads a file's first bytes, and checks that they are a trace's.
fn read_start(input: impl Read, path: &Path) -> Result<Vec<u8>, Error> {
    let mut start = Vec::new();
    let read = input.take((MAGIC.len() + SYNC.len()) as u64).read_to_end(&mut start);
    read.map_err(|cause| Error::Io { path: path.into(), cause })?;
    if start.is_empty() {
        return Err(Error::Empty(path.into()));
    }
    // Either mark is enough, so that one damaged byte does not make the file foreign.
    if !MAGIC.starts_with(&start[..start.len().min(MAGIC.len())]) && !start.ends_with(&SYNC) {
        return Err(Error::Foreign(path.into()));
    }
    Ok(start)
}

trait Input: Read + Seek + Send {}
impl<T: Read + Seek + Send> Input for T {}

pub(crate) struct Scanner {
    input: BufReader<Box<dyn Input>>,
    at: u64,
    pub size: u64,
    /// Bytes that belonged to no whole chunk, before the last one.
    pub skipped: u64,
    /// The stored size of the last chunk, and the checksum of its header.
    pub last: (u64, u32),
}

impl Scanner {
    pub fn open(origin: &Origin) -> Result<Self, Error> {
        let io = |cause| Error::Io { path: origin.path.clone(), cause };
        let mut input: Box<dyn Input> = match &origin.content {
            Content::AtPath => Box::new(File::open(&origin.path).map_err(io)?),
            Content::Memory(bytes) => Box::new(Cursor::new(bytes.clone())),
            // Each reader needs a position of its own.
            Content::Spooled(copy) => {
                Box::new(File::open(format!("/proc/self/fd/{}", copy.as_raw_fd())).map_err(io)?)
            }
        };
        let size = input.seek(SeekFrom::End(0)).map_err(io)?;
        input.rewind().map_err(io)?;
        read_start(&mut input, &origin.path)?;
        let at = input.seek(SeekFrom::Start(MAGIC.len() as u64)).map_err(io)?;
        Ok(Self { input: BufReader::new(input), at, size, skipped: 0, last: (0, 0) })
    }

    /// The next whole chunk. Its body is read only if `wanted`, and is not yet checked.
    pub fn next(&mut self, wanted: impl FnOnce(&ChunkHeader) -> bool) -> io::Result<Option<Chunk>> {
        let from = self.at;
        while self.at + PREFIX_BYTES as u64 <= self.size {
            let start = self.at;
            let Some((header, length)) = self.header()? else {
                self.seek(start + 1)?;
                self.find_marker()?;
                continue;
            };
            self.skipped += start - from;
            let mut body = Vec::new();
            if wanted(&header) {
                body.resize(length, 0);
                self.read(&mut body)?;
            } else {
                self.seek(self.at + length as u64)?;
            }
            return Ok(Some(Chunk { header, body }));
        }
        Ok(None)
    }

    fn header(&mut self) -> io::Result<Option<(ChunkHeader, usize)>> {
        let mut prefix = [0; PREFIX_BYTES];
        self.read(&mut prefix)?;
        let word =
            |at: usize| u32::from_le_bytes([prefix[at], prefix[at + 1], prefix[at + 2], prefix[at + 3]]);
        let (header_length, length) = (usize::from(prefix[4]), word(5) as usize);
        if prefix[..4] != SYNC
            || length > MAX_BODY_BYTES
            || self.at + (header_length + length) as u64 > self.size
        {
            return Ok(None);
        }
        let header = &mut [0; 255][..header_length];
        self.read(header)?;
        self.last = ((PREFIX_BYTES + header_length + length) as u64, word(9));
        let intact = header_crc(&prefix[4..9], header) == word(9);
        Ok(ChunkHeader::decode(&*header).ok().filter(|_| intact).map(|header| (header, length)))
    }

    fn find_marker(&mut self) -> io::Result<()> {
        loop {
            let buffer = self.input.fill_buf()?;
            let found = buffer.iter().position(|&byte| byte == SYNC[0]);
            let step = found.unwrap_or(buffer.len());
            self.input.consume(step);
            self.at += step as u64;
            if found.is_some() || step == 0 {
                return Ok(());
            }
        }
    }

    fn read(&mut self, into: &mut [u8]) -> io::Result<()> {
        self.at += into.len() as u64;
        self.input.read_exact(into)
    }

    fn seek(&mut self, to: u64) -> io::Result<()> {
        self.input.seek_relative(to as i64 - self.at as i64)?;
        self.at = to;
        Ok(())
    }
}

/// Finds the chunks that went with a damaged header, from the gaps in each stream's sequence.
#[derive(Default)]
pub(crate) struct Holes {
    /// Each stream's next sequence number, and when its last chunk ended.
    streams: FxHashMap<(i32, u32), (u64, Nanos)>,
}

impl Holes {
    /// A chunk that fails its check and spans whatever is missing before `header`'s, if anything is.
    pub fn before(&mut self, header: &ChunkHeader) -> Option<Chunk> {
        if header.kind() != ChunkKind::Events {
            return None;
        }
        let next = (header.sequence.saturating_add(1), header.first_ns.saturating_add(header.span_ns));
        let (expected, first_ns) =
            self.streams.insert((header.stream, header.stream_id), next).unwrap_or((0, 0));
        let span_ns = header.first_ns.saturating_sub(first_ns);
        let hole = ChunkHeader { first_ns, span_ns, body_crc: !crc32fast::hash(&[]), ..*header };
        (header.sequence > expected).then_some(Chunk { header: hole, body: Vec::new() })
    }
}
