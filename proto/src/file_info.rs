//! What is known of one file of a trace without reading its events, and the damage that reading them has found.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

use crate::ids::{HostId, Nanos, ProcessId};
use crate::merge::Damaged;
use crate::schema::{Checkpoint, End};

/// One file of a trace, and how whole it is. Times are on its host's clock.
#[derive(Debug, Default)]
pub struct FileInfo {
    /// Where it is.
    pub path: PathBuf,
    /// Its size in bytes.
    pub size: u64,
    /// Its host.
    pub host: HostId,
    /// When its events begin.
    pub start: Nanos,
    /// When it ends.
    pub end: Nanos,
    /// Its closing chunk. `None` if it was cut short.
    pub ending: Option<End>,
    /// Records that its recorder lost.
    pub lost_events: u64,
    /// Bytes between its chunks that could not be read.
    pub skipped_bytes: u64,
    /// The last checkpoint of each name.
    pub checkpoints: BTreeMap<String, Checkpoint>,
    pub(crate) damaged_on_open: u64,
    /// The damaged chunks of events that its readers have met, each once.
    damaged_events: Mutex<BTreeSet<Damaged>>,
    /// How many such chunks a reading of the same file elsewhere has met.
    damaged_elsewhere: AtomicU64,
    pub(crate) fingerprint: u32,
    pub(crate) event_bytes: BTreeMap<ProcessId, u64>,
}

impl FileInfo {
    /// The same, for a reading that has met no damage yet.
    pub(crate) fn copy(&self) -> Self {
        Self {
            path: self.path.clone(),
            checkpoints: self.checkpoints.clone(),
            damaged_events: Mutex::default(),
            damaged_elsewhere: AtomicU64::default(),
            event_bytes: self.event_bytes.clone(),
            ..*self
        }
    }

    /// Chunks that failed their checks. Those that hold events are found as the events are read.
    pub fn damaged_chunks(&self) -> u64 {
        self.damaged_on_open + self.damaged_event_chunks()
    }

    /// Those of [`Self::damaged_chunks`] that hold events.
    pub fn damaged_event_chunks(&self) -> u64 {
        let met = self.damaged_events.lock().unwrap_or_else(PoisonError::into_inner).len() as u64;
        met.max(self.damaged_elsewhere.load(Ordering::Relaxed))
    }

    /// Takes over the [`Self::damaged_event_chunks`] that another reading of the same file has found.
    pub fn note_damaged_event_chunks(&self, count: u64) {
        self.damaged_elsewhere.fetch_max(count, Ordering::Relaxed);
    }

    pub(crate) fn note_damage(&self, chunks: &[Damaged]) {
        self.damaged_events.lock().unwrap_or_else(PoisonError::into_inner).extend(chunks);
    }

    /// A checksum of its chunks' headers, which hold the checksums of their bodies.
    pub fn fingerprint(&self) -> u32 {
        self.fingerprint
    }

    /// The stored size of each process's events. Those of the CPUs and the host are under [`ProcessId::NONE`].
    pub fn event_bytes(&self) -> &BTreeMap<ProcessId, u64> {
        &self.event_bytes
    }

    /// Whether it is neither cut nor damaged.
    pub fn is_whole(&self) -> bool {
        self.ending.is_some() && self.skipped_bytes == 0 && self.damaged_chunks() == 0
    }
}
