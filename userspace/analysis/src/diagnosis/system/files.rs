//! Adds up the calls on files, and the sleeps for storage, by file and by call path.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use weft_model::{FileAccess, Origin, Sleep, SleepKind};
use weft_proto::*;

use crate::diagnosis::callers::user_path;
use crate::diagnosis::folded::{merge_maps, rekey, renamed};
use crate::diagnosis::rows::Tables;
use crate::diagnosis::tallies::add;
use crate::summary::{FileCallRow, FileRow, Site};

/// A read or write below this size costs the way into the kernel rather than its bytes.
pub(crate) const SMALL_BYTES: u64 = 1024;
const MAX_CALL_ROWS: usize = 200;

/// What tells uses of files apart. A page fault has no function.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct FilePlace {
    pub thread: ThreadId,
    pub function: FunctionId,
    pub file: NameId,
    pub stack: StackId,
    /// It lies before `MPI_Init` returned, or after `MPI_Finalize` was called.
    pub is_outside: bool,
}

impl FilePlace {
    fn new(Origin { thread, function, stack, .. }: Origin, file: NameId, is_outside: bool) -> Self {
        Self { thread, function, file, stack, is_outside }
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct FileTally {
    /// None if only its sleeps were seen.
    pub access: Option<Access>,
    /// The traced library's function that made the last call, or none.
    library: FunctionId,
    pub calls: u64,
    pub calls_ns: Nanos,
    read_bytes: u64,
    written_bytes: u64,
    /// The calls that moved little data.
    pub small: u64,
    pub small_ns: Nanos,
    pub sleeps: u64,
    pub slept_ns: Nanos,
}

impl FileTally {
    /// While the budget leaves system calls out, their sleeps are still seen.
    pub fn total_ns(&self) -> Nanos {
        self.calls_ns.max(self.slept_ns)
    }

    pub fn merge(&mut self, more: Self) {
        (self.access, self.library) = (self.access.max(more.access), self.library.max(more.library));
        add(&mut self.calls, more.calls);
        add(&mut self.calls_ns, more.calls_ns);
        add(&mut self.read_bytes, more.read_bytes);
        add(&mut self.written_bytes, more.written_bytes);
        add(&mut self.small, more.small);
        add(&mut self.small_ns, more.small_ns);
        add(&mut self.sleeps, more.sleeps);
        add(&mut self.slept_ns, more.slept_ns);
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Files {
    pub tallies: FxHashMap<FilePlace, FileTally>,
}

/// The user's call path on `stack`, or else its innermost place.
pub(crate) fn path_of(stack: StackId, definitions: &Definitions) -> Vec<Site> {
    user_path(definitions.stacks[stack].frame_id(), stack, definitions)
}

impl Files {
    pub fn access(
        &mut self,
        &FileAccess { origin, ns, access, file, bytes, library, .. }: &FileAccess,
        is_outside: bool,
    ) {
        let place = FilePlace::new(origin, file, is_outside);
        let is_small = (1..SMALL_BYTES).contains(&bytes);
        let (read_bytes, written_bytes) = if access == Access::Read { (bytes, 0) } else { (0, bytes) };
        self.tallies.entry(place).or_default().merge(FileTally {
            access: Some(access),
            library,
            calls: 1,
            calls_ns: ns,
            read_bytes,
            written_bytes,
            small: is_small.into(),
            small_ns: if is_small { ns } else { 0 },
            ..Default::default()
        });
    }

    pub fn sleep(&mut self, &Sleep { origin, kind, object: file, ns, .. }: &Sleep, is_outside: bool) {
        if kind == SleepKind::Fault || kind == SleepKind::Storage && origin.function.is_some() {
            let place = FilePlace::new(origin, file, is_outside);
            self.tallies.entry(place).or_default().merge(FileTally {
                sleeps: 1,
                slept_ns: ns,
                ..Default::default()
            });
        }
    }

    /// The analysed run of `process` begins.
    #[cold]
    pub fn begin_run(&mut self, process: ProcessId, definitions: &Definitions) {
        let is_new = |place: &FilePlace| !place.is_outside && definitions.process_of(place.thread) == process;
        for (place, tally) in Vec::from_iter(self.tallies.extract_if(|place, _| is_new(place))) {
            self.tallies.entry(FilePlace { is_outside: true, ..place }).or_default().merge(tally);
        }
    }

    pub fn absorb(&mut self, mut shard: Self, ids: &Translation) {
        shard.tallies.values_mut().for_each(|tally| tally.library = ids.id(tally.library));
        let rename = |FilePlace { thread, function, file, stack, is_outside }| FilePlace {
            is_outside,
            thread: ids.id(thread),
            function: ids.id(function),
            file: ids.id(file),
            stack: ids.id(stack),
        };
        merge_maps(&mut self.tallies, renamed(shard.tallies, rename), FileTally::merge);
    }

    pub fn fold(&mut self, folding: &Folding) {
        rekey(
            &mut self.tallies,
            |it| FilePlace { thread: folding.thread(it.thread), ..it },
            FileTally::merge,
        );
    }

    /// Each process's use of each file that has a path.
    pub fn by_file(&self, tables: &Tables, definitions: &Definitions) -> Vec<FileRow> {
        // With the stack that has most of its time.
        let mut rows: BTreeMap<_, (FileRow, (Nanos, StackId))> = BTreeMap::new();
        for (place, tally) in self.tallies.iter().filter(|(place, _)| place.file.is_some()) {
            let process = definitions.process_of(place.thread);
            let (row, heaviest) = rows.entry((tables.last_image(process), place.file)).or_default();
            *heaviest = (*heaviest).max((tally.total_ns(), place.stack));
            add(&mut row.total_ns, tally.total_ns());
            add(&mut row.blocked_ns, tally.slept_ns);
            add(&mut row.outside_ns, if place.is_outside { tally.total_ns() } else { 0 });
            add(&mut row.read_bytes, tally.read_bytes);
            add(&mut row.written_bytes, tally.written_bytes);
            let (count, calls) = match tally.access {
                _ if !place.function.is_some() => (&mut row.major_faults, tally.sleeps),
                Some(Access::Read) => (&mut row.reads, tally.calls),
                Some(Access::Write | Access::SynchronousWrite) => (&mut row.writes, tally.calls),
                Some(Access::Sync) => (&mut row.syncs, tally.calls),
                Some(Access::Open) => (&mut row.opens, tally.calls),
                _ => (&mut row.metadata_calls, tally.calls),
            };
            add(count, calls);
            let library = &definitions.functions[tally.library];
            if library.role() == Role::FileIo && !row.mpi_io.contains(&library.name) {
                row.mpi_io
                    .insert(row.mpi_io.partition_point(|name| *name < library.name), library.name.clone());
            }
            row.lower_bound |= tables.is_lower_bound(process, place.function);
        }
        let mut paths = FxHashMap::default();
        let rows = rows.into_iter().map(|((process, file), (row, (_, stack)))| {
            let (pid, host, rank) = tables.owner(process);
            let site =
                paths.entry(stack).or_insert_with(|| path_of(stack, definitions).into_iter().next()).clone();
            FileRow { path: definitions.names[file].text.clone(), pid, host, rank, site, ..row }
        });
        let mut rows = Vec::from_iter(rows);
        rows.sort_by_key(|row| Reverse(row.total_ns));
        rows
    }

    /// The uses of files by system call and call path, over all processes.
    pub fn by_path(&self, definitions: &Definitions) -> Vec<FileCallRow> {
        let mut by_stack: BTreeMap<_, BTreeMap<NameId, FileTally>> = BTreeMap::new();
        for (place, tally) in self.tallies.iter().filter(|(place, _)| place.stack.is_some()) {
            by_stack
                .entry((place.function, place.stack))
                .or_default()
                .entry(place.file)
                .or_default()
                .merge(*tally);
        }
        let mut by_path: BTreeMap<_, BTreeMap<NameId, FileTally>> = BTreeMap::new();
        for ((function, stack), files) in by_stack {
            let sums = by_path.entry((function, path_of(stack, definitions))).or_default();
            files.into_iter().for_each(|(file, tally)| sums.entry(file).or_default().merge(tally));
        }
        let rows = by_path.into_iter().map(|((function, path), files)| {
            let mut sums = FileTally::default();
            files.values().for_each(|tally| sums.merge(*tally));
            let named = || files.iter().filter(|(file, _)| file.is_some());
            let longest = named().max_by_key(|(_, tally)| tally.total_ns());
            FileCallRow {
                call: if function.is_some() {
                    definitions.functions[function].name.clone()
                } else {
                    "page fault".into()
                },
                file: longest.map(|(&file, _)| definitions.names[file].text.clone()),
                files: named().count() as u64,
                site: path.first().cloned(),
                path,
                count: if sums.calls > 0 { sums.calls } else { sums.sleeps },
                bytes: sums.read_bytes.max(sums.written_bytes),
                total_ns: sums.total_ns(),
            }
        });
        let mut rows = Vec::from_iter(rows);
        rows.sort_by_key(|row| Reverse(row.total_ns));
        rows.truncate(MAX_CALL_ROWS);
        rows
    }
}
