//! Blocks of bytes, in memory at first and in a temporary file once there are many.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{OnceLock, PoisonError, RwLock};

use serde::{Deserialize, Serialize};

pub(crate) const MEMORY_BYTES: usize = 32 << 20;
/// How much gathers in memory before it is written to the file.
const WRITE_BYTES: usize = 256 << 10;

/// Where a block lies.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Extent {
    offset: u64,
    length: u32,
}

/// The head's bytes come first, then the file's, and then the tail's. No block lies in two of them.
#[derive(Default)]
struct Contents {
    head: Vec<u8>,
    file_bytes: u64,
    tail: Vec<u8>,
}

/// Any thread may add a block, and any may read once none is being added. A failure loses that block, and
/// [`Self::check`] reports it.
#[derive(Default)]
pub(crate) struct Store {
    contents: RwLock<Contents>,
    file: OnceLock<io::Result<File>>,
    failure: OnceLock<io::Error>,
}

fn copy_of(error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), error.to_string())
}

impl Store {
    /// The blocks that [`Self::copy_to`] has put at the start of `file`.
    pub fn of_file(file: File, file_bytes: u64) -> Self {
        let contents = RwLock::new(Contents { file_bytes, ..Default::default() });
        Self { contents, file: Ok(file).into(), failure: OnceLock::new() }
    }

    fn file(&self) -> io::Result<&File> {
        self.file.get_or_init(tempfile::tempfile).as_ref().map_err(copy_of)
    }

    pub fn append(&self, block: &[u8]) -> Extent {
        let mut contents = self.contents.write().unwrap_or_else(PoisonError::into_inner);
        let Contents { head, file_bytes, tail } = &mut *contents;
        let offset = head.len() as u64 + *file_bytes + tail.len() as u64;
        if offset < MEMORY_BYTES as u64 { &mut *head } else { &mut *tail }.extend_from_slice(block);
        if tail.len() > WRITE_BYTES {
            let (full, place) = (std::mem::replace(tail, Vec::with_capacity(2 * WRITE_BYTES)), *file_bytes);
            *file_bytes += full.len() as u64;
            // The other threads go on meanwhile.
            drop(contents);
            let written = self.file().and_then(|file| file.write_all_at(&full, place));
            written.unwrap_or_else(|error| _ = self.failure.set(error));
        }
        Extent { offset, length: block.len() as u32 }
    }

    /// Puts a block in `buffer`, which is empty.
    pub fn read(&self, Extent { offset, length }: Extent, buffer: &mut Vec<u8>) {
        let contents = self.contents.read().unwrap_or_else(PoisonError::into_inner);
        let mut copy = |bytes: &[u8], start: u64| {
            let block = bytes.get(start as usize..).and_then(|rest| rest.get(..length as usize));
            block.map(|block| buffer.extend_from_slice(block)).ok_or(io::ErrorKind::UnexpectedEof.into())
        };
        let outcome = match offset.checked_sub(contents.head.len() as u64) {
            None => copy(&contents.head, offset),
            Some(place) if place >= contents.file_bytes => copy(&contents.tail, place - contents.file_bytes),
            Some(place) => {
                buffer.resize(length as usize, 0);
                self.file().and_then(|file| file.read_exact_at(buffer, place))
            }
        };
        if let Err(error) = outcome {
            buffer.clear();
            _ = self.failure.set(error);
        }
    }

    /// Passes on all its bytes, in order.
    pub fn copy_to(&self, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        let contents = self.contents.read().unwrap_or_else(PoisonError::into_inner);
        take(&contents.head)?;
        let mut buffer = vec![0; WRITE_BYTES];
        for place in (0..contents.file_bytes).step_by(WRITE_BYTES) {
            let part = &mut buffer[..(contents.file_bytes - place).min(WRITE_BYTES as u64) as usize];
            self.file()?.read_exact_at(part, place).and_then(|()| take(part))?;
        }
        take(&contents.tail)
    }

    /// The first failure so far.
    pub fn check(&self) -> io::Result<()> {
        self.failure.get().map_or(Ok(()), |error| Err(copy_of(error)))
    }
}
