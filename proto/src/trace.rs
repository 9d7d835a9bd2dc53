//! Opens one or more files as one trace.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::choice::ProcessChoice;
use crate::chunk::FORMAT_VERSION;
use crate::columns::MAX_TIME;
use crate::definitions::{ClockShift, Definitions};
use crate::error::Error;
use crate::event::{Event, Kind};
use crate::file_info::FileInfo;
use crate::ids::*;
use crate::progress::Progress;
use crate::reader::{Events, FileEvents, Part};
use crate::remap::{Interner, Remap};
use crate::scan::{Content, Origin, Scanner};
use crate::schema::{Checkpoint, ChunkKind, Start};
use crate::translation::{FileIds, Translation};

/// The part of a trace to read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    /// Counted from the trace's start.
    pub from: Option<Nanos>,
    /// Counted from the trace's start.
    pub to: Option<Nanos>,
    /// World ranks. Empty for every process.
    pub ranks: Vec<RangeInclusive<u32>>,
}

/// A recording: every definition in memory, and the events on disk.
#[derive(Default)]
pub struct Trace {
    definitions: Definitions,
    files: Vec<FileInfo>,
    sources: Vec<(Origin, Remap)>,
    unreadable: Vec<Error>,
    selection: Selection,
    choice: ProcessChoice,
    progress: Arc<Progress>,
}

impl Trace {
    /// Opens files, and the `.weft` files in folders. It fails only if none is readable: see [`Self::unreadable`].
    pub fn open(paths: &[impl AsRef<Path>]) -> Result<Self, Error> {
        Self::open_with(paths, Arc::default())
    }

    /// The same. Opening it, and all long work on it, count their steps in `progress`.
    pub fn open_with(paths: &[impl AsRef<Path>], progress: Arc<Progress>) -> Result<Self, Error> {
        let mut files = Vec::new();
        for path in paths {
            files.extend(Self::files_at(path.as_ref())?);
        }
        progress.begin("Opening", files.len() as u64);
        Self::load(files.into_iter().map(Origin::at), progress)
    }

    /// The file `path`, or the `.weft` files in that folder.
    pub fn files_at(path: &Path) -> Result<Vec<PathBuf>, Error> {
        if !path.is_dir() {
            return Ok(vec![path.into()]);
        }
        let entries = path.read_dir().map_err(|cause| Error::Io { path: path.into(), cause })?;
        let mut files: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        files.retain(|file| file.extension().is_some_and(|extension| extension == "weft"));
        files.sort();
        if files.is_empty() { Err(Error::NoFiles(path.into())) } else { Ok(files) }
    }

    /// Opens files that are in memory.
    pub fn from_bytes(files: impl IntoIterator<Item = Vec<u8>>) -> Result<Self, Error> {
        let origin = |(i, bytes): (usize, Vec<u8>)| {
            Ok(Origin { path: format!("{i}.weft").into(), content: Content::Memory(bytes.into()) })
        };
        Self::load(files.into_iter().enumerate().map(origin), Arc::default())
    }

    fn load(
        origins: impl Iterator<Item = Result<Origin, Error>>,
        progress: Arc<Progress>,
    ) -> Result<Self, Error> {
        let mut trace = Self { progress, ..Self::default() };
        let mut known = Interner::default();
        for origin in origins {
            match origin.and_then(|origin| trace.add_file(origin, u64::MAX, &mut known)) {
                Ok(()) => {}
                Err(error @ Error::Newer { .. }) => return Err(error),
                Err(error) => trace.unreadable.push(error),
            }
            trace.progress.advance(1);
        }
        if trace.files.is_empty() {
            return Err(trace.unreadable.into_iter().next().unwrap_or(Error::NoFiles(PathBuf::new())));
        }
        trace.check_one_job()?;
        Ok(trace)
    }

    fn check_one_job(&self) -> Result<(), Error> {
        let host = |file: &FileInfo| &self.definitions.hosts[file.host];
        let mut by_name = BTreeMap::new();
        for file in &self.files {
            let (first, this) = (&self.files[0], host(file));
            let mixed = |first: &FileInfo, jobs| {
                Err(Error::MixedJobs { first: first.path.clone(), second: file.path.clone(), jobs })
            };
            if host(first).job != this.job {
                return mixed(first, format!("{:?} and {:?}", host(first).job, this.job));
            }
            match by_name.insert(&this.name, file).filter(|_| !this.name.is_empty()) {
                Some(earlier) if host(earlier).start_ns == this.start_ns => {
                    return Err(Error::Repeated { first: earlier.path.clone(), second: file.path.clone() });
                }
                // Only a job's id can show that two recordings of one host belong together.
                Some(earlier) if this.job.is_empty() => {
                    return mixed(earlier, format!("two recordings of {:?}", this.name));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Adds at most the first `size` bytes of a file.
    fn add_file(&mut self, origin: Origin, size: u64, known: &mut Interner) -> Result<(), Error> {
        let path = origin.path.clone();
        let newer = |needs| Error::Newer { path: path.clone(), needs };
        let mut scanner = Scanner::open(&origin)?;
        scanner.size = scanner.size.min(size);
        let mut file = FileInfo::default();
        (file.path, file.size) = (path.clone(), scanner.size);
        let mut remap = Remap::default();
        let mut fingerprint = crc32fast::Hasher::new();
        let io = |cause| Error::Io { path: path.clone(), cause };
        while let Some(chunk) = scanner.next(|header| header.kind() != ChunkKind::Events).map_err(io)? {
            let (header, (stored_bytes, header_crc)) = (chunk.header, scanner.last);
            fingerprint.update(&header_crc.to_le_bytes());
            if header.kind() == ChunkKind::Events {
                *file.event_bytes.entry(ProcessId(remap.processes.get(header.process))).or_default() +=
                    stored_bytes;
            }
            let intact = match header.kind() {
                ChunkKind::Start => match chunk.message::<Start>() {
                    Some(Start { format_version, .. }) if format_version > FORMAT_VERSION => {
                        return Err(newer(format!(
                            "has format {format_version}, and this one reads up to {FORMAT_VERSION}"
                        )));
                    }
                    start => start.is_some(),
                },
                ChunkKind::Definitions => {
                    chunk.message().map(|set| remap.absorb(set, &mut self.definitions, known)).is_some()
                }
                ChunkKind::Events | ChunkKind::Watermark => {
                    file.lost_events = file.lost_events.saturating_add(header.lost);
                    file.end = file.end.max(header.first_ns.saturating_add(header.span_ns));
                    true
                }
                ChunkKind::Checkpoint => chunk
                    .message()
                    .map(|checkpoint: Checkpoint| {
                        file.end = file.end.max(checkpoint.time_ns);
                        file.checkpoints.insert(checkpoint.name.clone(), checkpoint)
                    })
                    .is_some(),
                ChunkKind::End => {
                    file.ending = chunk.message();
                    file.ending.is_some()
                }
                ChunkKind::Unspecified if header.required => {
                    return Err(newer(format!("holds a required chunk of the unknown kind {}", header.kind)));
                }
                ChunkKind::Unspecified => true,
            };
            file.damaged_on_open += u64::from(!intact);
        }
        file.host = HostId(remap.hosts.get(1));
        if !file.host.is_some() {
            return Err(Error::Unrecoverable(path));
        }
        let ending = file.ending.unwrap_or_default();
        file.start = self.definitions.hosts[file.host].start_ns.max(ending.events_from_ns).min(MAX_TIME);
        file.end = file.end.max(ending.end_ns).clamp(file.start, MAX_TIME);
        file.fingerprint = fingerprint.finalize();
        file.skipped_bytes = scanner.skipped;
        self.files.push(file);
        self.sources.push((origin, remap));
        Ok(())
    }

    /// What the ids stand for.
    pub fn definitions(&self) -> &Definitions {
        &self.definitions
    }

    /// The files that could be read.
    pub fn files(&self) -> &[FileInfo] {
        &self.files
    }

    /// Why each of the others could not.
    pub fn unreadable(&self) -> &[Error] {
        &self.unreadable
    }

    /// Sets how `host`'s clock maps onto the trace's. Until then it is taken as it is.
    pub fn set_shift(&mut self, host: HostId, shift: ClockShift) {
        let shifts = &mut self.definitions.shifts.rows;
        shifts.resize(shifts.len().max(host.index() + 1), ClockShift::default());
        shifts[host.index()] = shift;
    }

    /// Limits [`Self::events`] and [`Self::span`] to a part of the trace.
    pub fn select(&mut self, selection: Selection) -> Result<(), Error> {
        let (start, end) = self.whole_span();
        let from = selection.from.unwrap_or(0);
        if from > end - start || selection.to.is_some_and(|to| to <= from) {
            let seconds = (end - start) as f64 / 1e9;
            return Err(Error::Selection(format!(
                "--from and --to select nothing of this trace, which lasts {seconds:.3} s.\n\
                 Both count from its start, and --from must come first."
            )));
        }
        self.selection = selection;
        if !self.selection.ranks.is_empty()
            && !self.definitions.processes.iter().any(|(id, _)| self.selects(id))
        {
            let known = match self.definitions.processes.iter().filter_map(|(_, process)| process.rank).max()
            {
                Some(highest) => format!("Its highest rank is {highest}."),
                None => "It has no MPI process, so leave --ranks out.".into(),
            };
            return Err(Error::Selection(format!("--ranks selects no process of this trace.\n{known}")));
        }
        Ok(())
    }

    /// Limits it to some processes, whatever else is selected now or later.
    pub fn choose(&mut self, choice: ProcessChoice) -> Result<(), Error> {
        self.choice = choice;
        let traced = || self.definitions.processes.iter().filter(|(_, process)| process.traced);
        if self.choice == ProcessChoice::default() || traced().any(|(id, _)| self.selects(id)) {
            return Ok(());
        }
        Err(Error::Selection(format!(
            "--pid, --comm and --job select none of this trace's {} processes.\n\
             `weft report --full` lists their names and pids.",
            traced().count()
        )))
    }

    /// Whether no process is left out.
    pub fn selects_all_processes(&self) -> bool {
        self.selection.ranks.is_empty() && self.choice == ProcessChoice::default()
    }

    /// Whether no process and no time is left out.
    pub fn is_whole(&self) -> bool {
        self.selection == Selection::default() && self.selects_all_processes()
    }

    /// The same trace, with the same ids, of which only the selected part up to `time` is read.
    pub fn until(&self, time: Nanos) -> Self {
        Self {
            definitions: self.definitions.clone(),
            files: self.files.iter().map(FileInfo::copy).collect(),
            sources: self.sources.clone(),
            unreadable: Vec::new(),
            selection: Selection {
                to: Some(time.saturating_sub(self.whole_span().0)),
                ..self.selection.clone()
            },
            choice: self.choice.clone(),
            progress: self.progress.clone(),
        }
    }

    /// The part being read.
    pub fn selection(&self) -> &Selection {
        &self.selection
    }

    /// Whether the selection includes `process`.
    pub fn selects(&self, process: ProcessId) -> bool {
        let (ranks, rank) = (&self.selection.ranks, self.definitions.processes[process].rank);
        (ranks.is_empty() || rank.is_some_and(|rank| ranks.iter().any(|range| range.contains(&rank))))
            && self.choice.has(&self.definitions.processes[process], &self.definitions)
    }

    /// The first and last time of the whole recording.
    pub fn whole_span(&self) -> (Nanos, Nanos) {
        let shifted = |file: &FileInfo, time| self.definitions.shift(file.host).apply(time);
        let start = self.files.iter().map(|file| shifted(file, file.start)).min().unwrap_or(0);
        (start, self.files.iter().map(|file| shifted(file, file.end)).fold(start, Nanos::max))
    }

    /// The first and last time of the selection.
    pub fn span(&self) -> (Nanos, Nanos) {
        let (start, end) = self.whole_span();
        let at = |offset: Nanos| start.saturating_add(offset).min(end);
        (self.selection.from.map_or(start, at), self.selection.to.map_or(end, at))
    }

    /// Where long work on it counts its steps.
    pub fn progress(&self) -> &Arc<Progress> {
        &self.progress
    }

    /// Reads the selected events in time order. Each call starts afresh.
    pub fn events(&self) -> Events<'_> {
        self.begin_reading();
        Events::new(self.by_file(Part::All).flatten())
    }

    /// The same events, apart for each of [`Self::files`], so that threads can share the reading.
    pub fn events_by_file(&self) -> impl Iterator<Item = Events<'_>> {
        self.begin_reading();
        self.by_file(Part::All).map(Events::new)
    }

    /// The selected events of the processes that are `wanted`, and those of the CPUs and hosts. It advances
    /// [`Self::progress`] by the [`FileInfo::event_bytes`] of the former.
    pub fn events_of<'a>(&'a self, wanted: &'a (dyn Fn(ProcessId) -> bool + Sync)) -> Events<'a> {
        Events::new(self.by_file(Part::Processes(wanted)).flatten())
    }

    /// The selected `Lost` events. Only the chunks that have some are decoded.
    pub fn losses(&self) -> impl Iterator<Item = Event> {
        let files = self.by_file(Part::Losses).zip(&self.files).filter(|(_, file)| file.lost_events > 0);
        Events::new(files.filter_map(|(events, _)| events))
            .filter(|event| matches!(event.kind, Kind::Lost { .. }))
    }

    fn begin_reading(&self) {
        self.progress.begin("Reading", self.files.iter().flat_map(|file| file.event_bytes.values()).sum());
    }

    /// `None` for a file of which nothing is selected.
    fn by_file<'a>(&'a self, part: Part<'a>) -> impl Iterator<Item = Option<FileEvents<'a>>> {
        let selected = self.definitions.processes.iter().filter(|(id, _)| self.selects(*id));
        let hosts: BTreeSet<_> = selected.map(|(_, process)| process.host_id()).collect();
        let span = self.span();
        self.files.iter().zip(&self.sources).map(move |(info, (origin, remap))| {
            (self.selects_all_processes() || hosts.contains(&info.host))
                .then(|| FileEvents::new(self, info, origin, remap, span, part))
        })
    }

    /// The file `index` as a trace of its own, with other ids and its host's clock. The same part of it is selected,
    /// and if that is nothing, there is no trace.
    pub fn file_alone(&self, index: usize) -> Result<Option<Self>, Error> {
        let (file, (origin, _)) = (&self.files[index], &self.sources[index]);
        let shift = self.definitions.shift(file.host);
        // Only the ends that were asked for need the span, which takes a look at every file.
        let from = self.selection.from.map(|_| shift.first_from(self.span().0));
        let to = self.selection.to.map(|_| shift.first_from(self.span().1 + 1).saturating_sub(1));
        if from.is_some_and(|from| from > file.end) || to.is_some_and(|to| to < file.start) {
            return Ok(None);
        }
        let [from, to] = [from, to].map(|time| time.map(|time| time.saturating_sub(file.start)));
        let selection = Selection { from, to, ranks: self.selection.ranks.clone() };
        let mut alone = Self {
            selection,
            choice: self.choice.clone(),
            progress: self.progress.clone(),
            ..Self::default()
        };
        alone.add_file(origin.clone(), file.size, &mut Interner::default())?;
        Ok(Some(alone))
    }

    /// What this trace's ids are called in the file `index`.
    pub fn file_ids(&self, index: usize) -> FileIds {
        FileIds::of(&self.sources[index].1)
    }

    /// Maps the ids of another trace, whose [`Self::file_ids`] for the file `index` were `ids`, to this one's.
    pub fn translation(&self, index: usize, ids: &FileIds) -> Translation {
        Translation::new(ids, &self.sources[index].1)
    }
}
