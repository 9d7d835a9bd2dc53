//! Blocks of bytes, in memory at first and in a temporary file once there are many.

use std::fs::File;
use std::io::{self, Write};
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

/// The file's bytes come first, and then the tail's. No block lies in both.
#[derive(Default)]
struct Contents {
    file: Option<File>,
    file_bytes: u64,
    tail: Vec<u8>,
}

/// Any thread may add or read a block. A failure loses that block, and [`Self::check`] reports it.
#[derive(Default)]
pub(crate) struct Store {
    contents: RwLock<Contents>,
    failure: OnceLock<io::Error>,
}

impl Contents {
    fn write_tail(&mut self) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile()?),
        };
        file.write_all(&self.tail)
    }
}

impl Store {
    /// The blocks that [`Self::copy_to`] has put at the start of `file`.
    pub fn of_file(file: File, file_bytes: u64) -> Self {
        let contents = Contents { file: Some(file), file_bytes, tail: Vec::new() };
        Self { contents: RwLock::new(contents), failure: OnceLock::new() }
    }

    pub fn append(&self, block: &[u8]) -> Extent {
        let mut contents = self.contents.write().unwrap_or_else(PoisonError::into_inner);
        let offset = contents.file_bytes + contents.tail.len() as u64;
        contents.tail.extend_from_slice(block);
        if contents.tail.len() > if contents.file_bytes == 0 { MEMORY_BYTES } else { WRITE_BYTES } {
            if self.failure.get().is_none() {
                contents.write_tail().unwrap_or_else(|error| _ = self.failure.set(error));
            }
            contents.file_bytes += contents.tail.len() as u64;
            contents.tail.clear();
            contents.tail.shrink_to(2 * WRITE_BYTES);
        }
        Extent { offset, length: block.len() as u32 }
    }

    /// Puts a block in `buffer`, which is empty.
    pub fn read(&self, Extent { offset, length }: Extent, buffer: &mut Vec<u8>) {
        let contents = self.contents.read().unwrap_or_else(PoisonError::into_inner);
        let outcome = match (offset.checked_sub(contents.file_bytes), &contents.file) {
            (None, Some(file)) => {
                buffer.resize(length as usize, 0);
                file.read_exact_at(buffer, offset)
            }
            (start, _) => start
                .and_then(|start| contents.tail.get(start as usize..)?.get(..length as usize))
                .map(|block| buffer.extend_from_slice(block))
                .ok_or(io::ErrorKind::UnexpectedEof.into()),
        };
        if let Err(error) = outcome {
            buffer.clear();
            _ = self.failure.set(error);
        }
    }

    /// Passes on all its bytes, in order.
    pub fn copy_to(&self, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        let contents = self.contents.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(file) = &contents.file {
            let mut buffer = vec![0; WRITE_BYTES];
            for offset in (0..contents.file_bytes).step_by(WRITE_BYTES) {
                let part = &mut buffer[..(contents.file_bytes - offset).min(WRITE_BYTES as u64) as usize];
                file.read_exact_at(part, offset).and_then(|()| take(part))?;
            }
        }
        take(&contents.tail)
    }

    /// The first failure so far.
    pub fn check(&self) -> io::Result<()> {
        self.failure.get().map_or(Ok(()), |error| Err(io::Error::new(error.kind(), error.to_string())))
    }
}
