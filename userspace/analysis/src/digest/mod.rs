//! Digests: what the first step of the analysis leaves of one file.
//!
//! That step needs no other file, so the node that recorded a file can [`write()`] its digest. A digest holds sums, each
//! thread's timeline, the log of synchronisation points, and the constraints on its host's clock. A file without one
//! gets the same digest in a temporary store, which is why the results are the same.

mod file;
mod shard;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weft_model::SyncLog;
use weft_model::align::{RankFiles, align_by_logs};
use weft_proto::{FileIds, Progress, Trace, Translation};

pub use self::file::Rejection;
use self::shard::Shard;
use crate::diagnosis::sums::Sums;
use crate::parallel;
use crate::store::{Extent, Store};
use crate::timeline::{FileBlocks, Timeline, Timelines};

/// Where the digest of the trace file `path` lies.
pub fn path_of(path: &Path) -> PathBuf {
    path.with_added_extension("digest")
}

/// Whether a file that starts with `head` came from [`write()`].
pub fn is_digest(head: &[u8]) -> bool {
    head.starts_with(file::SIGNATURE)
}

/// Whether the first file of `trace` has a digest that a report would use.
pub fn is_current(trace: &Trace) -> bool {
    trace.files().first().is_some_and(|info| file::read(&path_of(&info.path), info).is_ok())
}

/// Writes the digest of `trace`, which is one whole file.
pub fn write(trace: &Trace, out: &mut dyn Write) -> io::Result<()> {
    if trace.files().len() != 1 || !trace.is_whole() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "a digest is of one whole file"));
    }
    let store = Store::default();
    store.append(file::SIGNATURE);
    begin_progress(trace, &[0]);
    let index = Index::of(trace, shard::count(trace), true, parallel::cores(), &store);
    store.check().map_err(|cause| io::Error::other(format!("a temporary file in TMPDIR failed: {cause}")))?;
    file::write(&store, &index, &trace.files()[0], out)
}

fn begin_progress(trace: &Trace, files: &[usize]) {
    let bytes = files.iter().flat_map(|&file| trace.files()[file].event_bytes().values());
    trace.progress().begin("Analysing processes", bytes.sum());
}

/// Where the parts of one file's digest lie.
#[derive(Default, Serialize, Deserialize)]
struct Index {
    ids: FileIds,
    damaged_chunks: u64,
    shards: Vec<Shard>,
}

impl Index {
    /// Runs the first step on a trace of one file.
    fn of(trace: &Trace, count: usize, constrains_clock: bool, threads: usize, store: &Store) -> Self {
        let shards = shard::assign(trace, count);
        let rank_files = constrains_clock.then(|| RankFiles::of(trace));
        let shards = parallel::map(count, threads, |index| {
            shard::analyse(trace, &shards, index, rank_files.as_ref(), threads >= 2 * count, store)
        });
        Self { ids: trace.file_ids(0), damaged_chunks: trace.files()[0].damaged_event_chunks(), shards }
    }

    /// The same for the file `file` of any trace.
    fn of_file(trace: &Trace, file: usize, constrains_clock: bool, threads: usize, store: &Store) -> Self {
        let of = |alone: &Trace| Self::of(alone, shard::count(alone), constrains_clock, threads, store);
        if trace.files().len() == 1 && trace.definitions().shift(trace.files()[0].host).is_none() {
            return of(trace);
        }
        match trace.file_alone(file) {
            Ok(alone) => alone.as_ref().map(of).unwrap_or_default(),
            // It has gone since it was opened.
            Err(_) => Self { damaged_chunks: 1, ..Self::default() },
        }
    }
}

struct Digest {
    store: Arc<Store>,
    ids: Translation,
    shards: Vec<Shard>,
}

/// The digest of each file of a trace.
pub(crate) struct Digests(Vec<Digest>);

/// The blocks of one shard's synchronisation log, and the index of its file.
pub(crate) type LogBlocks = (usize, Vec<Extent>);

/// Reads `blocks` one after the other.
pub(crate) fn block_reader<'a>(
    store: &'a Store,
    blocks: &'a [Extent],
    progress: &'a Progress,
) -> impl FnMut(&mut Vec<u8>) {
    let mut blocks = blocks.iter();
    move |buffer| {
        if let Some(&block) = blocks.next() {
            store.read(block, buffer);
            progress.advance(1);
        }
    }
}

fn get<T: DeserializeOwned>(extent: Extent, store: &Store) -> io::Result<T> {
    let mut bytes = Vec::new();
    store.read(extent, &mut bytes);
    store.check().and_then(|()| postcard::from_bytes(&bytes).map_err(io::Error::other))
}

impl Digests {
    /// Finds or makes them. `rejected` learns of each that was found and is not used. Only those made with
    /// `constrains_clocks` can [`Self::align`].
    pub fn of(
        trace: &Trace,
        constrains_clocks: bool,
        rejected: &mut dyn FnMut(&Path, Rejection),
    ) -> io::Result<Self> {
        let (files, cores) = (trace.files(), parallel::cores());
        let is_whole = trace.is_whole();
        trace.progress().begin("Checking digests", files.len() as u64);
        let stored = parallel::map(files.len(), cores, |file| {
            let path = path_of(&files[file].path);
            trace.progress().advance(1);
            (is_whole && path.exists()).then(|| file::read(&path, &files[file]))
        });
        let mut digests: Vec<_> = (stored.into_iter().zip(files))
            .map(|(stored, info)| stored?.map_err(|why| rejected(&path_of(&info.path), why)).ok())
            .map(|stored| stored.map(|(store, index)| (Arc::new(store), index)))
            .collect();

        let missing: Vec<_> = (0..files.len()).filter(|&file| digests[file].is_none()).collect();
        let (store, threads) = (Arc::new(Store::default()), cores.div_ceil(missing.len().max(1)));
        begin_progress(trace, &missing);
        let made = parallel::map(missing.len(), cores, |job| {
            Index::of_file(trace, missing[job], constrains_clocks && files.len() > 1, threads, &store)
        });
        store.check()?;
        missing.iter().zip(made).for_each(|(&file, index)| digests[file] = Some((store.clone(), index)));

        let digest = |(file, (store, index)): (usize, (Arc<Store>, Index))| {
            files[file].note_damaged_event_chunks(index.damaged_chunks);
            Digest { store, ids: trace.translation(file, &index.ids), shards: index.shards }
        };
        Ok(Self(digests.into_iter().flatten().enumerate().map(digest).collect()))
    }

    /// Puts the hosts' clocks on one time line.
    pub fn align(&self, trace: &mut Trace) {
        let shards = || {
            self.0
                .iter()
                .enumerate()
                .flat_map(|(file, it)| it.shards.iter().map(move |shard| (file, it, shard)))
        };
        let blocks = shards().map(|(_, _, shard)| shard.clock_constraints.len() as u64).sum();
        let progress = trace.progress().clone();
        progress.begin("Aligning clocks", blocks);
        align_by_logs(trace, |trace| {
            let logs = shards().map(|(file, digest, shard)| SyncLog {
                next_block: block_reader(&digest.store, &shard.clock_constraints, &progress),
                ids: &digest.ids,
                shift: *trace.definitions().shift(trace.files()[file].host),
            });
            logs.collect()
        });
    }

    /// Their sums and timelines in the ids and the clock of `trace`, and their synchronisation logs.
    pub fn merge(self, trace: &Trace) -> io::Result<(Sums, Timelines, Vec<LogBlocks>)> {
        let (mut sums, mut timelines, mut logs) = (Sums::default(), Timelines::default(), Vec::new());
        for (file, Digest { store, ids, shards }) in self.0.into_iter().enumerate() {
            let shift = *trace.definitions().shift(trace.files()[file].host);
            timelines.files.push(FileBlocks { store: store.clone(), ids, shift });
            for shard in shards {
                sums.absorb(
                    get(shard.sums, &store)?,
                    &timelines.files[file].ids,
                    &shift,
                    trace.definitions(),
                );
                get::<Vec<Timeline>>(shard.timelines, &store)?
                    .into_iter()
                    .for_each(|it| timelines.add(file, it));
                logs.push((file, shard.sync_log));
            }
        }
        Ok((sums, timelines, logs))
    }
}
