//! Writes small traces by hand, so that an analysis can be tested against exact nanoseconds.

use rustc_hash::FxHashMap;

use crate::chunk::FileSink;
use crate::event::{Entry, Kind, Outcome};
use crate::ids::*;
use crate::schema::{self, Api, DefinitionSet, Lane, RankRun, Role, StreamKind};
use crate::trace::Trace;
use crate::writer::{Definition, Writer};

/// One host's trace. Events may be added in any order; a thread's events with equal times keep theirs.
#[derive(Default)]
pub struct Builder {
    /// The host, which starts at time 0 unless changed.
    pub host: schema::Host,
    /// The definitions so far, for changing what the helpers made. Each id is its index plus one.
    pub definitions: DefinitionSet,
    events: Vec<(Nanos, ThreadId, Kind)>,
}

impl Builder {
    /// Adds the definition that `make` builds from a new id.
    pub fn define<D: Definition, I: Id>(&mut self, make: impl FnOnce(u32) -> D) -> I {
        let list = D::list(&mut self.definitions);
        list.push(make(list.len() as u32 + 1));
        I::from(list.len() as u32)
    }

    fn intern<D: Definition + PartialEq, I: Id>(&mut self, make: impl Fn(u32) -> D) -> I {
        let found = (1..).zip(D::list(&mut self.definitions).iter()).find(|(id, row)| make(*id) == **row);
        found.map(|(id, _)| I::from(id)).unwrap_or_else(|| self.define(make))
    }

    /// Adds a traced process, and returns its main thread.
    pub fn process(&mut self, name: &str, rank: Option<u32>) -> ThreadId {
        let process: ProcessId = self.define(|id| schema::Process {
            id,
            host: 1,
            pid: id * 100,
            name: name.into(),
            command: vec![name.into()],
            traced: true,
            rank,
            lane: Lane::Inline.into(),
            ..Default::default()
        });
        self.add_thread(process)
    }

    /// Adds `count` ranks, and returns their main threads and `MPI_COMM_WORLD`.
    pub fn world(&mut self, count: u32) -> (Vec<ThreadId>, CommId) {
        let ranks: Vec<_> = (0..count).collect();
        let threads = ranks.iter().map(|&rank| self.process("app", Some(rank))).collect();
        self.definitions.processes.iter_mut().filter(|p| p.rank.is_some()).for_each(|p| p.world_size = count);
        (threads, self.communicator(&ranks))
    }

    /// Adds a communicator of these world ranks.
    pub fn communicator(&mut self, ranks: &[u32]) -> CommId {
        self.define(|id| schema::Communicator {
            id,
            key: id.into(),
            members: RankRun::pack(ranks),
            ..Default::default()
        })
    }

    /// The process of `thread`.
    pub fn process_of(&self, thread: ThreadId) -> ProcessId {
        self.definitions.threads[thread.index() - 1].process_id()
    }

    /// Adds a thread to the process of `sibling`.
    pub fn thread(&mut self, sibling: ThreadId) -> ThreadId {
        self.add_thread(self.process_of(sibling))
    }

    fn add_thread(&mut self, process: ProcessId) -> ThreadId {
        let owner = &self.definitions.processes[process.index() - 1];
        let older = self.definitions.threads.iter().filter(|thread| thread.process == process.0).count();
        let (tid, name) = (owner.pid + older as u32, owner.name.clone());
        self.define(|id| schema::Thread { id, process: process.0, tid, name, binding: Vec::new() })
    }

    /// The function `name`, defined on first use.
    pub fn function(&mut self, api: Api, name: &str, role: Role) -> FunctionId {
        self.intern(|id| schema::Function { id, api: api.into(), name: name.into(), role: role.into() })
    }

    /// The name `text`, defined on first use.
    pub fn name(&mut self, text: &str) -> NameId {
        self.intern(|id| schema::Name { id, text: text.into() })
    }

    /// A place in the program, defined on first use.
    pub fn frame(&mut self, function: &str, file: &str, line: u32) -> FrameId {
        let module: ModuleId =
            self.intern(|id| schema::Module { id, path: "/app".into(), ..Default::default() });
        let address = crc32fast::hash(format!("{function} {file}:{line}").as_bytes()).into();
        let location = schema::Location { function: function.into(), file: file.into(), line };
        self.intern(|id| schema::Frame { id, module: module.0, address, locations: vec![location.clone()] })
    }

    /// The stack of `frames`, outermost first.
    pub fn stack(&mut self, frames: &[FrameId]) -> StackId {
        frames.iter().fold(StackId::NONE, |parent, frame| {
            self.intern(|id| schema::Stack { id, parent: parent.0, frame: frame.0 })
        })
    }

    /// Adds an event. `thread` is none for those of a CPU, a queue or the host.
    pub fn event(&mut self, time: Nanos, thread: ThreadId, kind: Kind) {
        self.events.push((time, thread, kind));
    }

    /// Adds a call over `span`, with each of `inside` where a recorder puts it: at the entry or the exit.
    pub fn call(
        &mut self,
        thread: ThreadId,
        function: FunctionId,
        site: FrameId,
        span: std::ops::Range<Nanos>,
        inside: &[Kind],
    ) {
        let stack = if site.is_some() { self.stack(&[site]) } else { StackId::NONE };
        self.event(span.start, thread, Kind::Enter { function, site, stack, entry: Entry::PathUnwound });
        for &kind in inside {
            let late = matches!(
                kind,
                Kind::Received { .. } | Kind::Completed { .. } | Kind::Dropped { .. } | Kind::Probed { .. }
            );
            self.event(if late { span.end } else { span.start }, thread, kind);
        }
        self.event(span.end, thread, Kind::Exit { function, result: 0, outcome: Outcome::Returned });
    }

    /// The bytes of the file, which ends with its last event.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut writer = Writer::new(FileSink::new(Vec::new()), self.host.clone());
        macro_rules! define {
            ($($list:ident),*) => { $(self.definitions.$list.iter().for_each(|row| writer.define(row.to_owned()));)* };
        }
        define!(modules, frames, stacks, functions, names, communicators, processes, threads, queues, fits);
        define!(wall_clocks, thinnings, notices, unrecorded, omissions);
        let mut events = self.events.clone();
        events.sort_by_key(|(time, ..)| *time);
        let mut streams = FxHashMap::default();
        for &(time, thread, kind) in &events {
            let (stream, id, process) = match kind {
                Kind::Switch { cpu, .. } | Kind::Wake { cpu, .. } | Kind::Interrupt { cpu, .. } => {
                    (StreamKind::Cpu, cpu, ProcessId::NONE)
                }
                Kind::Executed { queue, .. } => {
                    (StreamKind::Queue, queue.0, self.definitions.queues[queue.index() - 1].process_id())
                }
                _ if thread.is_some() => (StreamKind::Calls, thread.0, self.process_of(thread)),
                _ => (StreamKind::Host, 0, ProcessId::NONE),
            };
            let stream = *streams.entry((stream, id)).or_insert_with(|| writer.open(stream, id, process));
            writer.push(stream, time, kind);
        }
        let end = events.last().map_or(0, |(time, ..)| *time);
        writer.finish(end).expect("a vector takes every write").into_inner()
    }

    /// The trace, written and read back.
    pub fn build(&self) -> Trace {
        Trace::from_bytes([self.to_bytes()]).expect("a file that was just written opens")
    }
}
