//! Tells whether a source file is the one that a recorded program was made from. A trace holds only its checksum.

use std::io::Read;

use crate::schema::Source;

const MAX_BYTES: u64 = 16 << 20;

/// The contents of `file`, unless it is too large for a source file.
pub fn read(file: impl Read) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    (file.take(MAX_BYTES).read_to_end(&mut bytes).ok()? < MAX_BYTES as usize).then_some(bytes)
}

/// The definition of the file at `path` that holds `bytes`.
pub fn describe(path: &str, bytes: &[u8]) -> Source {
    Source { path: path.into(), size: bytes.len() as u64, crc: crc32fast::hash(bytes) }
}
