//! The end of a file that is rewritten in place, and is readable at every moment.
//!
//! It holds its contents twice, and one copy is whole while the other is replaced. Each has spare room,
//! so that rewriting needs no new disk space, and the file never shrinks under a reader.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use weft_proto::{Chunk, MAX_BODY_BYTES};

/// A small MPI job needs about 14 kB.
const LEAST_ROOM: usize = 24 << 10;

pub struct Slots {
    offset: u64,
    room: usize,
}

impl Slots {
    /// Slots that follow the first `offset` bytes of a file.
    pub fn new(offset: u64) -> Self {
        Self { offset, room: 0 }
    }

    pub fn replace(&mut self, file: &File, chunks: &[Chunk]) -> io::Result<()> {
        let mut bytes = Vec::new();
        chunks.iter().for_each(|chunk| chunk.frame(&mut bytes));
        let overhead = padding(0).len();
        let room =
            (LEAST_ROOM * (bytes.len() + overhead).div_ceil(LEAST_ROOM).next_power_of_two()).max(self.room);
        if room > MAX_BODY_BYTES {
            return Err(io::Error::other("the model has outgrown the 48 MiB that a checkpoint can hold"));
        }
        bytes.extend(padding(room - bytes.len() - overhead));
        // Readers take the later copy. A larger one lies past both old ones, since the room at least doubles.
        if let Err(error) = file.write_all_at(&bytes, self.offset + room as u64) {
            let _ = file.set_len(self.offset + 2 * self.room as u64);
            return Err(error);
        }
        self.room = room;
        file.write_all_at(&bytes, self.offset)
    }
}

/// A chunk of no kind, which readers skip.
fn padding(length: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    Chunk { header: Default::default(), body: vec![0; length] }.frame(&mut bytes);
    bytes
}
