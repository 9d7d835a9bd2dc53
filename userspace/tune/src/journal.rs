//! Keeps each finished run on disk, so that an interrupted search resumes.
//!
//! The tuner's choices follow from its seed and the measurements alone. So the journal stores only the
//! runs, a JSON line each, and a new search is answered from it for as long as it asks for the same ones.

use std::collections::VecDeque;
use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{Measurement, RegionKey};

const MAGIC: &str = "weft tune journal 1 ";

/// Why a journal cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum JournalError {
    /// It cannot be read or written.
    #[error("cannot keep the search's progress in {0}: {1}\nChoose a plan in a writable folder with -o.")]
    Io(PathBuf, io::Error),
    /// The file is something else.
    #[error("{0} is where weft keeps a search's progress, but it holds something else\nMove it, or use -o.")]
    Foreign(PathBuf),
    /// Another search has it open.
    #[error("another `weft tune` is using {0}\nWait for it to end, or choose another plan with -o.")]
    Busy(PathBuf),
}

#[derive(Serialize, Deserialize)]
struct Entry {
    threads: Vec<(RegionKey, u32)>,
    measurement: Measurement,
}

/// The runs of one search.
pub struct Journal {
    path: PathBuf,
    file: File,
    header_bytes: u64,
    /// The length of the header and the runs used so far.
    used_bytes: u64,
    /// Earlier runs that have not been asked for yet, each with its length.
    unused: VecDeque<(Entry, u64)>,
}

impl Journal {
    /// Opens or creates the journal. Earlier runs count only if they were made with the same `subject`.
    pub fn open(path: &Path, subject: &str) -> Result<Self, JournalError> {
        let file = Self::options().open(path).map_err(|error| JournalError::Io(path.into(), error))?;
        Self::in_file(file, path, subject)
    }

    /// How a journal's file is opened.
    pub fn options() -> OpenOptions {
        OpenOptions::new().read(true).append(true).create(true).mode(0o600).clone()
    }

    /// The same as [`Self::open`], for a caller that has opened `path` itself.
    pub fn in_file(mut file: File, path: &Path, subject: &str) -> Result<Self, JournalError> {
        let failed = |error| JournalError::Io(path.into(), error);
        // Some cluster file systems have no locks, which is no reason to stop.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(JournalError::Busy(path.into()));
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).map_err(failed)?;
        if !bytes.is_empty() && !bytes.starts_with(MAGIC.as_bytes()) {
            return Err(JournalError::Foreign(path.into()));
        }
        let header = format!("{MAGIC}{}\n", serde_json::Value::from(subject));
        let entry =
            |line: &[u8]| Some((serde_json::from_slice(line.strip_suffix(b"\n")?).ok()?, line.len() as u64));
        let unused = match bytes.strip_prefix(header.as_bytes()) {
            Some(runs) => runs.split_inclusive(|&byte| byte == b'\n').map_while(entry).collect(),
            None => {
                file.set_len(0).and_then(|()| file.write_all(header.as_bytes())).map_err(failed)?;
                VecDeque::new()
            }
        };
        let header_bytes = header.len() as u64;
        Ok(Self { path: path.into(), file, header_bytes, used_bytes: header_bytes, unused })
    }

    /// The earlier runs that are still to be replayed.
    pub fn earlier(&self) -> impl Iterator<Item = &Measurement> {
        self.unused.iter().map(|(entry, _)| &entry.measurement)
    }

    /// Drops the earlier runs that are still to be replayed.
    pub fn forget(&mut self) {
        self.unused.clear();
    }

    /// The next earlier run, if it was made with these thread counts.
    pub fn replay(&mut self, threads: &[(RegionKey, u32)]) -> Option<Measurement> {
        let (entry, length) = self.unused.pop_front_if(|(entry, _)| entry.threads == threads)?;
        self.used_bytes += length;
        Some(entry.measurement)
    }

    /// Stores a new run, in place of the earlier ones that were not replayed.
    pub fn push(
        &mut self,
        threads: &[(RegionKey, u32)],
        measurement: &Measurement,
    ) -> Result<(), JournalError> {
        self.forget();
        let entry = Entry { threads: threads.into(), measurement: measurement.clone() };
        let mut write = || {
            let line = serde_json::to_string(&entry)? + "\n";
            self.file.set_len(self.used_bytes)?;
            self.file.write_all(line.as_bytes())?;
            self.used_bytes += line.len() as u64;
            Ok(())
        };
        write().map_err(|error| JournalError::Io(self.path.clone(), error))
    }

    /// Whether it holds no run.
    pub fn is_empty(&self) -> bool {
        self.used_bytes == self.header_bytes && self.unused.is_empty()
    }

    /// Deletes the file.
    pub fn remove(self) -> Result<(), JournalError> {
        std::fs::remove_file(&self.path).map_err(|error| JournalError::Io(self.path, error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(seconds: f64) -> Measurement {
        Measurement { seconds, ..Default::default() }
    }

    #[test]
    fn resumes_up_to_a_cut_line_or_a_different_question() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("journal");
        let one = [(RegionKey::default(), 1)];
        let mut journal = Journal::open(&path, "app").unwrap();
        for seconds in [1.0, 2.0, 3.0] {
            journal.push(&[], &run(seconds)).unwrap();
        }
        assert!(matches!(Journal::open(&path, "app"), Err(JournalError::Busy(_))));
        journal.file.set_len(journal.used_bytes - 1).unwrap();
        drop(journal);

        let mut journal = Journal::open(&path, "app").unwrap();
        assert_eq!(journal.earlier().count(), 2);
        assert_eq!(journal.replay(&[]), Some(run(1.0)));
        assert_eq!(journal.replay(&one), None);
        journal.push(&one, &run(4.0)).unwrap();
        drop(journal);

        let seconds: Vec<_> = Journal::open(&path, "app").unwrap().earlier().map(|run| run.seconds).collect();
        assert_eq!(seconds, [1.0, 4.0]);
        assert!(Journal::open(&path, "another app").unwrap().is_empty());
    }

    #[test]
    fn another_kind_of_file_is_left_alone() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "notes").unwrap();
        assert!(matches!(Journal::open(file.path(), "app"), Err(JournalError::Foreign(_))));
        assert_eq!(std::fs::read(&file).unwrap(), b"notes");
    }
}
