//! Finds functions, source lines and instructions on a thread of its own, because one large debug file takes longer to
//! read than a ring takes to fill.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::SystemTime;

use rustc_hash::FxHashSet;
use weft_proto::schema::{self, DefinitionSet, Frame, Instruction, InstructionClass, Location};
use weft_proto::{Progress, source};
use weft_symbols::instructions::{Class, Function};
use weft_symbols::{Elf, Symbolizer, perf_map};

use crate::table::PerfMap;
use crate::user::as_invoker;

/// Something to look up.
pub enum Request {
    Frame(Frame, Arc<Elf>),
    /// What the samples at a frame stand for.
    Sampled(Frame, Arc<Elf>),
    Generated(Arc<PerfMap>, Vec<Frame>),
    /// A source file, and when the code from it was built or loaded.
    Source(String, SystemTime),
}

pub struct Worker {
    requests: Sender<Vec<Request>>,
    answers: Receiver<DefinitionSet>,
    unanswered: u64,
    progress: Arc<Progress>,
}

/// Every stack passes through glibc, whose debug files take longer to unpack than all else that weft does for a
/// short job. Nobody mends their program by a line in there.
fn is_glibc(elf: &Elf) -> bool {
    let name = elf.path().rsplit('/').next().unwrap_or_default();
    ["libc.so", "libc-2.", "libm.so", "libm-2.", "libpthread", "ld-"]
        .iter()
        .any(|start| name.starts_with(start))
}

fn class(class: Class) -> InstructionClass {
    match class {
        Class::Other => InstructionClass::Other,
        Class::Memory => InstructionClass::Memory,
        Class::Integer => InstructionClass::Integer,
        Class::Scalar => InstructionClass::Scalar,
        Class::Vector => InstructionClass::Vector,
        Class::Division => InstructionClass::Division,
        Class::Branch => InstructionClass::Branch,
        Class::Atomic => InstructionClass::Atomic,
        Class::Spin => InstructionClass::Spin,
    }
}

/// The state of the worker's thread.
struct Finder {
    symbolizer: Symbolizer,
    /// The last function that was decoded, with its module.
    function: Option<(u32, Function)>,
    sources: FxHashSet<String>,
}

impl Finder {
    fn locate(&mut self, elf: &Elf, address: u64) -> Vec<Location> {
        let found = self.symbolizer.locate(elf, address).into_iter();
        found.map(|it| Location { function: it.function, file: it.file, line: it.line }).collect()
    }

    fn instruction(&mut self, frame: &Frame, elf: &Elf) -> Option<Instruction> {
        let in_last = |last: &Option<(u32, Function)>| {
            last.as_ref().filter(|it| it.0 == frame.module)?.1.stall(frame.address)
        };
        let stall = in_last(&self.function).or_else(|| {
            self.function = Function::at(elf, frame.address).map(|function| (frame.module, function));
            in_last(&self.function)
        })?;
        Some(Instruction {
            id: frame.id,
            class: class(stall.class).into(),
            locations: self.locate(elf, stall.address),
            loop_locations: stall.loop_branch.map(|branch| self.locate(elf, branch)).unwrap_or_default(),
            vector_bits: stall.vector_bits,
        })
    }

    /// The checksum of a file that is new, unless it has changed since `built`.
    fn source(&mut self, path: &str, built: SystemTime) -> Option<schema::Source> {
        (path.starts_with('/') && !path.starts_with("/usr/include/") && self.sources.insert(path.into()))
            .then_some(())?;
        // The program has chosen the path, so it is read with the rights of the user who gets the trace.
        let file = as_invoker(|| weft_symbols::open_regular(path)).ok()?;
        // The kernel's own files have no size, and reading one can consume it.
        file.metadata()
            .ok()
            .filter(|about| about.len() > 0 && about.modified().is_ok_and(|at| at <= built))?;
        Some(source::describe(path, &source::read(file)?))
    }

    fn answer(&mut self, request: Request) -> DefinitionSet {
        let mut set = DefinitionSet::default();
        match request {
            Request::Frame(frame, elf) => {
                set.frames.push(Frame { locations: self.locate(&elf, frame.address), ..frame })
            }
            Request::Sampled(frame, elf) => {
                set.instructions.extend(self.instruction(&frame, &elf));
                let places = set.instructions.iter().flat_map(|it| &it.locations);
                let new =
                    Vec::from_iter(places.map(|at| &at.file).filter(|file| !self.sources.contains(*file)));
                // If its own path leads to another file, as in a container, so may those of its sources.
                let is_here = |built: &SystemTime| {
                    std::fs::metadata(elf.path()).and_then(|it| it.modified()).is_ok_and(|at| at == *built)
                };
                set.sources = new
                    .into_iter()
                    .filter_map(|file| self.source(file, elf.modified().filter(is_here)?))
                    .collect();
            }
            Request::Generated(map, mut frames) => {
                frames.sort_by_key(|frame| frame.address);
                let addresses = Vec::from_iter(frames.iter().map(|frame| frame.address));
                let names = map.open().map(|file| perf_map::names(file, &addresses)).unwrap_or_default();
                set.frames.extend(frames.into_iter().zip(names).map(|(frame, name)| {
                    let named =
                        name.map(|name| Location { function: name.to_string(), ..Default::default() });
                    Frame { locations: Vec::from_iter(named), ..frame }
                }));
            }
            Request::Source(path, loaded) => set.sources.extend(self.source(&path, loaded)),
        }
        set.frames.retain(|frame| !frame.locations.is_empty());
        set
    }
}

impl Worker {
    pub fn start(progress: Arc<Progress>) -> std::io::Result<Self> {
        let (requests, inbox) = channel::<Vec<Request>>();
        let (outbox, answers) = channel();
        std::thread::Builder::new().name("weft-symbols".into()).spawn(move || {
            // Unlike the drain, this can wait for the job.
            crate::privileges::yield_priority();
            let symbolizer = Symbolizer::default().without_lines_of(is_glibc);
            let mut finder = Finder { symbolizer, function: None, sources: FxHashSet::default() };
            inbox.into_iter().flatten().try_for_each(|request| outbox.send(finder.answer(request)).ok());
        })?;
        Ok(Self { requests, answers, unanswered: 0, progress })
    }

    /// Passes `requests` on, and returns what has been found since the last time.
    pub fn exchange(&mut self, mut requests: Vec<Request>) -> impl Iterator<Item = DefinitionSet> {
        requests.sort_by_key(|request| match request {
            Request::Frame(frame, _) | Request::Sampled(frame, _) => (frame.module, frame.address),
            Request::Generated(..) | Request::Source(..) => (u32::MAX, 0),
        });
        self.unanswered += requests.len() as u64;
        if !requests.is_empty() {
            // If the worker has died, frames keep their addresses.
            let _ = self.requests.send(requests);
        }
        self.answers.try_iter().inspect(|_| self.unanswered -= 1)
    }

    /// Waits for the rest.
    pub fn finish(self) -> impl Iterator<Item = DefinitionSet> {
        drop(self.requests);
        self.progress.begin("Finding source lines", self.unanswered);
        self.answers.into_iter().inspect(move |_| self.progress.advance(1))
    }
}
