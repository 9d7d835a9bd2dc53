//! Converts the PyTorch profiler's traces, one for each rank, into one of weft's.
//!
//! Their events come in no order. So [`Import::read`] streams them into sorted runs in a temporary file, and
//! [`Import::write`] merges those. Memory follows the number of names and ranks, and not of events.
#![forbid(unsafe_code)]

mod error;
mod items;
mod json;
mod names;
mod profile;
mod rank;
mod sorter;
mod thread;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use weft_decode::Output;
use weft_proto::{FileSink, Mode, Nanos, ProcessId, Progress, Sink, schema};

pub use self::error::{Error, Fault};
use self::names::{Catalogue, Names};
use self::profile::Profile;
use self::rank::Rank;
use self::sorter::Sorter;

/// The trace's time of the first event.
const START: Nanos = 1_000_000;
/// The file is brought up to date after this many events of each rank, or of sixteen if there are fewer.
const FLUSH_ITEMS: u64 = 4096;

/// Profiles that have been read, and found to be whole.
pub struct Import {
    profiles: Vec<Profile>,
    names: Names,
    sorter: Sorter,
}

/// What an import has written.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Summary {
    pub files: u64,
    pub duration_ns: Nanos,
    /// Calls, operators, ranges and Python functions.
    pub host_events: u64,
    pub commands: u64,
}

/// The profiles that `path` stands for: itself, or those in it if it is a folder.
fn files_at(path: &Path) -> Result<Vec<PathBuf>, Error> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let list = || path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>();
    let mut files = list().map_err(|cause| Fault::Unreadable(cause).at(path))?;
    files.retain(|file| {
        let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        !name.starts_with('.') && name.trim_end_matches(".gz").ends_with(".json")
    });
    files.sort();
    if files.is_empty() { Err(Fault::EmptyFolder.at(path)) } else { Ok(files) }
}

impl Import {
    /// Reads these files and folders.
    pub fn read(paths: &[PathBuf], progress: &Progress) -> Result<Self, Error> {
        let files = paths.iter().map(|path| files_at(path)).collect::<Result<Vec<_>, _>>()?.concat();
        let sizes = files.iter().map(|file| json::check_whole(file).map_err(|fault| fault.at(file)));
        progress.begin("Reading", sizes.sum::<Result<u64, _>>()?);
        let mut import = Self { profiles: Vec::new(), names: Names::default(), sorter: Sorter::new()? };
        for file in files {
            let profile = Profile::read(&file, &mut import.names, &mut import.sorter, progress)?;
            if let Some((rank, other)) = import
                .profiles
                .iter()
                .find_map(|it| it.rank.filter(|_| it.rank == profile.rank).zip(Some(it)))
            {
                return Err(Fault::SameRank(rank, other.path.clone()).at(&file));
            }
            import.sorter.end_file(import.profiles.len(), profile.base_ns)?;
            import.profiles.push(profile);
        }
        Ok(import)
    }

    fn begin(&self, origin: i64) -> Output {
        let name =
            |profile: &Profile| profile.path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let mut command = Vec::from_iter(self.profiles.iter().take(1).map(name));
        command.extend((self.profiles.len() > 1).then(|| format!("and {} more", self.profiles.len() - 1)));
        let (name, mode) = ("imported".into(), Mode::Import.into());
        let mut out =
            Output::new(schema::Host { name, mode, command, start_ns: START, ..Default::default() }, &[]);
        out.writer.define(schema::WallClock {
            host: 1,
            monotonic_ns: START,
            realtime_ns: origin.max(0) as u64,
        });
        let text =
            "Imported from the PyTorch profiler, which slows the host and records no scheduling or samples.";
        out.notice(ProcessId::NONE, text.into());
        if self.profiles.len() > 1 {
            out.notice(ProcessId::NONE, "The ranks are lined up by their hosts' wall clocks.".into());
        }
        out
    }

    /// Writes the trace.
    pub fn write(self, file: impl Write, progress: &Progress) -> Result<Summary, Error> {
        let origin = self.profiles.iter().map(|it| it.span().0).min().unwrap_or(0);
        let (mut out, mut sink) = (self.begin(origin), FileSink::new(file));
        let Self { profiles, names, sorter } = self;
        let mut catalogue = Catalogue::new(&names);
        let mut ranks =
            Vec::from_iter(profiles.iter().map(|it| Rank::new(it, origin, &mut catalogue, &mut out)));
        let (host_events, commands) =
            (profiles.iter().map(|it| it.host_events).sum(), profiles.iter().map(|it| it.commands).sum());
        progress.begin("Writing", sorter.len());
        let batch = FLUSH_ITEMS * ranks.len().max(16) as u64;
        for (count, next) in (1..).zip(sorter.merged()) {
            let (index, item) = next?;
            let now = ranks[index].take(item, &mut catalogue, &mut out);
            if count % batch == 0 {
                let watermark =
                    ranks.iter_mut().map(|rank| rank.advance(now, &mut out)).fold(now, Nanos::min);
                out.writer.flush(watermark).map_err(Error::Output)?;
                out.writer
                    .sink_mut()
                    .drain(..)
                    .try_for_each(|chunk| sink.accept(chunk))
                    .map_err(Error::Output)?;
                progress.advance(batch);
            }
        }
        let end = ranks.into_iter().map(|rank| rank.finish(&mut out)).max().unwrap_or(START);
        let finish = || out.writer.finish(end)?.into_iter().try_for_each(|chunk| sink.accept(chunk));
        finish().map_err(Error::Output)?;
        Ok(Summary { files: profiles.len() as u64, duration_ns: end - START, host_events, commands })
    }
}
