//! `--no-trace` and `--max-size`: a file that holds events up to a limit, and then only the online model.

pub(crate) mod slots;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weft_analysis::graph::Online;
use weft_analysis::units;
use weft_proto::schema::{ChunkKind, DefinitionSet, End};
use weft_proto::{Chunk, FileSink, Nanos, Sink};

use self::slots::Slots;
use crate::background::Stage;
use crate::catalog::Catalog;

/// How much of `--max-size` is left for the model, at most.
const MODEL_BYTES: u64 = 1 << 20;
/// The recording time between checkpoints.
const CHECKPOINT_NS: Nanos = 900_000_000;
/// A large model is saved less often, so that saving takes at most one part in this many of the time.
const CHECKPOINT_SHARE: u32 = 50;
/// How many processes without a rank are described. A script can start millions.
const MAX_PROCESSES: usize = 1024;
/// How many MPI jobs have their ranks described.
const MAX_JOBS: usize = 64;

pub struct SummarySink {
    file: Arc<File>,
    events: FileSink<Arc<File>>,
    max_size: Option<u64>,
    announce: fn(&str),
    model: Online,
    /// The last watermark in the file.
    written_until: Nanos,
    /// The highest frame that the file defines.
    last_frame: u32,
    has_host: bool,
    tail: Option<Tail>,
}

/// What follows the events.
struct Tail {
    slots: Slots,
    definitions: Catalog,
    /// The process that is described for each rank of each job. Jobs without a launcher share a name.
    jobs: BTreeMap<String, BTreeMap<u32, u32>>,
    due: Nanos,
    rested: Instant,
}

impl SummarySink {
    /// With no `max_size`, no event is kept.
    pub fn new(file: File, max_size: Option<u64>, announce: fn(&str)) -> Self {
        let file = Arc::new(file);
        let (events, model) = (FileSink::new(file.clone()), Online::default());
        Self {
            file,
            events,
            max_size,
            announce,
            model,
            written_until: 0,
            last_frame: 0,
            has_host: false,
            tail: None,
        }
    }

    fn has_room_for(&self, chunk: &Chunk) -> bool {
        let limit = self.max_size.map_or(0, |size| size - MODEL_BYTES.min(size / 2));
        let is_last = chunk.header.kind() == ChunkKind::End;
        !self.has_host
            || is_last && self.max_size.is_some()
            || self.events.size() + chunk.body.len() as u64 <= limit
    }

    fn write(&mut self, chunk: Chunk) -> io::Result<()> {
        if let Some(set) = definitions_in(&chunk) {
            self.has_host |= !set.hosts.is_empty();
            self.last_frame = set.frames.iter().map(|frame| frame.id).fold(self.last_frame, u32::max);
        } else if chunk.header.kind() == ChunkKind::Watermark {
            self.written_until = chunk.header.first_ns;
        }
        self.events.accept(chunk)
    }

    fn stop_events(&mut self) -> io::Result<Tail> {
        self.written_until = self.written_until.max(self.model.start()).max(1);
        let mut watermark = Chunk { header: Default::default(), body: Vec::new() };
        watermark.header.set_kind(ChunkKind::Watermark);
        watermark.header.first_ns = self.written_until;
        self.events.accept(watermark)?;
        let slots = Slots::new(self.events.size());
        Ok(Tail {
            slots,
            definitions: Catalog::default(),
            jobs: BTreeMap::new(),
            due: 0,
            rested: Instant::now(),
        })
    }

    /// Keeps what describes the run, and what the events in the file may still be waiting for.
    fn keep_definitions(&mut self, set: DefinitionSet) {
        let Some(tail) = &mut self.tail else { return };
        let DefinitionSet {
            hosts,
            mut processes,
            modules,
            mut frames,
            mut thinnings,
            omissions,
            unrecorded,
            sources,
            ..
        } = set;
        let (known, jobs) = (&tail.definitions.processes, &mut tail.jobs);
        processes.retain(|process| match process.rank {
            Some(_) if jobs.len() >= MAX_JOBS && !jobs.contains_key(&process.job) => false,
            Some(rank) => {
                *jobs.entry(process.job.clone()).or_default().entry(rank).or_insert(process.id) == process.id
            }
            None => process.traced && (known.len() < MAX_PROCESSES || known.contains_key(&process.id)),
        });
        frames.retain(|frame| frame.id <= self.last_frame);
        thinnings.retain(|thinning| thinning.from_ns < self.written_until);
        tail.definitions.absorb(DefinitionSet {
            hosts,
            processes,
            modules,
            frames,
            thinnings,
            omissions,
            unrecorded,
            sources,
            ..Default::default()
        });
    }

    fn checkpoint(&mut self, end: Option<End>) -> io::Result<()> {
        let (Some(tail), began) = (&mut self.tail, Instant::now()) else { return Ok(()) };
        if end.is_none() && (self.model.now() < tail.due || began < tail.rested) {
            return Ok(());
        }
        let mut chunks = vec![Chunk::of(ChunkKind::Definitions, &tail.definitions.to_set())];
        chunks.extend(self.model.checkpoints().iter().map(|state| Chunk::of(ChunkKind::Checkpoint, state)));
        chunks.extend(
            end.map(|end| Chunk::of(ChunkKind::End, &End { events_until_ns: self.written_until, ..end })),
        );
        tail.slots.replace(&self.file, &chunks)?;
        tail.due = self.model.now() + CHECKPOINT_NS;
        tail.rested = began + (began.elapsed() * CHECKPOINT_SHARE).min(Duration::from_secs(60));
        Ok(())
    }

    fn cut_note(&self, max_size: u64) -> String {
        format!(
            "the trace reached --max-size ({}) after {}. From there on it holds only the model, \
             which `weft report` and `weft graph` read.",
            units::bytes(max_size),
            units::duration(self.written_until.saturating_sub(self.model.start()))
        )
    }
}

fn definitions_in(chunk: &Chunk) -> Option<DefinitionSet> {
    (chunk.header.kind() == ChunkKind::Definitions).then(|| chunk.message()).flatten()
}

impl Sink for SummarySink {
    fn accept(&mut self, chunk: Chunk) -> io::Result<()> {
        self.model.push(chunk.clone());
        if self.tail.is_none() {
            if self.has_room_for(&chunk) {
                return self.write(chunk);
            }
            self.tail = Some(self.stop_events()?);
            self.max_size.into_iter().for_each(|size| (self.announce)(&self.cut_note(size)));
        }
        if let Some(set) = definitions_in(&chunk) {
            self.keep_definitions(set);
        }
        match chunk.header.kind() {
            ChunkKind::Watermark => self.checkpoint(None),
            ChunkKind::End => self.checkpoint(chunk.message()),
            _ => Ok(()),
        }
    }
}

impl Stage for SummarySink {
    fn summary(&self) -> Vec<String> {
        let line = match self.max_size {
            Some(size) => self.cut_note(size),
            None => {
                "The file holds no events, only the summary that `weft report` and `weft graph` read.".into()
            }
        };
        self.tail.iter().map(|_| line.clone()).collect()
    }
}
