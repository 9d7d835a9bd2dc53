//! Compresses batches of packets on other threads, and gives them back in order.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::num::NonZero;
use std::thread::{self, JoinHandle};

use flate2::Compression;
use flate2::write::ZlibEncoder;

/// The fastest that fits its codes to the data. Level 1 gives files half as large again.
const LEVEL: u32 = 2;
/// More threads than this would outrun the one that makes the packets.
const MAX_THREADS: usize = 4;

pub(super) struct Deflater {
    running: VecDeque<JoinHandle<io::Result<Vec<u8>>>>,
    threads: usize,
}

impl Default for Deflater {
    fn default() -> Self {
        Self {
            running: VecDeque::new(),
            threads: thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS),
        }
    }
}

impl Deflater {
    /// Starts on `batch`.
    pub fn start(&mut self, batch: Vec<u8>) -> io::Result<()> {
        self.running.push_back(thread::Builder::new().spawn(move || {
            let mut zlib = ZlibEncoder::new(Vec::new(), Compression::new(LEVEL));
            zlib.write_all(&batch).and_then(|()| zlib.finish())
        })?);
        Ok(())
    }

    /// The oldest batch, if every thread has one or `is_last`.
    pub fn take(&mut self, is_last: bool) -> Option<io::Result<Vec<u8>>> {
        let is_due = is_last || self.running.len() > self.threads;
        let oldest = self.running.pop_front_if(|_| is_due)?;
        Some(oldest.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    }
}
