//! A digest on disk: a signature, its blocks, their index, and a trailer that says what it belongs to.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use weft_proto::FileInfo;

use super::Index;
use crate::store::Store;

pub(super) const SIGNATURE: &[u8] = b"weft digest\n";
const VERSION: &str = env!("WEFT_DIGEST_VERSION");
/// The version, the trace's size and fingerprint, where the index starts, and a checksum of all before the trailer.
const TRAILER_BYTES: usize = 8 + 8 + 4 + 8 + 4;

/// Why a digest is not used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Rejection {
    /// It cannot be read.
    #[error("it cannot be read ({0})")]
    Unreadable(#[from] io::Error),
    /// It is not whole.
    #[error("it is cut short or damaged")]
    Damaged,
    /// The code that wrote it was not this build's.
    #[error("another version of weft made it")]
    OtherVersion,
    /// The trace file is not the one that it was made from.
    #[error("it was made from another recording, or the trace has changed since")]
    OtherTrace,
}

/// Writes `store`, whose first block is the signature, and then `index`.
pub(super) fn write(store: &Store, index: &Index, trace: &FileInfo, out: &mut dyn Write) -> io::Result<()> {
    let (mut checksum, mut index_offset) = (crc32fast::Hasher::new(), 0);
    store.copy_to(|bytes| {
        checksum.update(bytes);
        index_offset += bytes.len() as u64;
        out.write_all(bytes)
    })?;
    let index = postcard::to_stdvec(index).map_err(io::Error::other)?;
    checksum.update(&index);
    let trailer = [
        VERSION.as_bytes(),
        &identity(trace),
        &index_offset.to_le_bytes(),
        &checksum.finalize().to_le_bytes(),
    ];
    out.write_all(&index).and_then(|()| out.write_all(&trailer.concat()))
}

fn identity(trace: &FileInfo) -> Vec<u8> {
    [&trace.size.to_le_bytes()[..], &trace.fingerprint().to_le_bytes()].concat()
}

/// Opens the digest at `path`, if it is whole and was made from `trace`.
pub(super) fn read(path: &Path, trace: &FileInfo) -> Result<(Store, Index), Rejection> {
    // Opening a pipe would wait for a writer.
    let about = path.metadata()?;
    let size = about
        .len()
        .checked_sub(TRAILER_BYTES as u64)
        .filter(|_| about.is_file())
        .ok_or(Rejection::Damaged)?;
    let (file, mut trailer) = (File::open(path)?, [0; TRAILER_BYTES]);
    file.read_exact_at(&mut trailer, size)?;
    let (version, belongs_to) = (&trailer[..8], &trailer[8..20]);
    let index_offset = u64::from_le_bytes(std::array::from_fn(|at| trailer[20 + at]));

    let store = Store::of_file(file, size);
    let (mut checksum, mut index, mut offset) = (crc32fast::Hasher::new(), Vec::new(), 0);
    store.copy_to(|bytes| {
        checksum.update(bytes);
        index
            .extend_from_slice(bytes.get(index_offset.saturating_sub(offset) as usize..).unwrap_or_default());
        offset += bytes.len() as u64;
        Ok(())
    })?;
    if checksum.finalize().to_le_bytes() != trailer[28..] {
        Err(Rejection::Damaged)
    } else if version != VERSION.as_bytes() {
        Err(Rejection::OtherVersion)
    } else if belongs_to != identity(trace) {
        Err(Rejection::OtherTrace)
    } else {
        Ok((store, postcard::from_bytes(&index).map_err(|_| Rejection::Damaged)?))
    }
}
