//! The processes and threads that the recorder knows of.

use rustc_hash::FxHashMap;
use weft_ebpf_probes::raw;
use weft_proto::{FunctionId, Kind, Lane, Nanos, Outcome, ProcessId, State, StreamKind, ThreadId, schema};
use weft_symbols::maps::Mapping;

use crate::calls::{Context, ProcessCalls, ThreadCalls};
use crate::clock::Clock;
use crate::code::ModuleIndex;
use crate::output::{Output, ThreadStreams};
use crate::rendezvous::Ring;
use crate::{procfs, queue};

/// A thread, as a kernel record describes it.
#[derive(Clone, Copy)]
pub struct Task {
    pub pid: u32,
    pub tid: u32,
    pub birth: Nanos,
    pub kernel_thread: bool,
    pub traced: bool,
    pub name: [u64; 2],
}

impl Task {
    pub fn parse(words: &[u64]) -> Self {
        let [ids, birth, name @ ..] = words.first_chunk::<4>().copied().unwrap_or_default();
        let (pid, tid) = queue::split(ids);
        Self { pid, tid, birth: birth & !3, kernel_thread: birth & 1 != 0, traced: birth & 2 != 0, name }
    }

    pub fn name(&self) -> String {
        raw::text(&self.name).into()
    }
}

pub struct Thread {
    pub about: schema::Thread,
    /// The name as the kernel last gave it.
    pub raw_name: [u64; 2],
    pub streams: ThreadStreams,
    pub calls: ThreadCalls,
    pub syscall: Option<FunctionId>,
    /// Its minor and major faults at the last report.
    pub faults: (u64, u64),
}

impl Thread {
    pub fn id(&self) -> ThreadId {
        self.streams.thread
    }

    /// Adds an event of the kernel's.
    #[inline(always)]
    pub fn emit(&mut self, out: &mut Output, time: Nanos, kind: Kind) {
        self.streams.push(out, StreamKind::Kernel, time, kind);
    }

    /// Reports the faults since the last time, from the kernel's running totals.
    pub fn count_faults(&mut self, out: &mut Output, time: Nanos, totals: (u64, u64)) {
        let (minor, major) = (totals.0.saturating_sub(self.faults.0), totals.1.saturating_sub(self.faults.1));
        if minor > 0 || major > 0 {
            self.faults = totals;
            self.emit(out, time, Kind::Faults { minor, major });
        }
    }

    /// Reads its binding again.
    pub fn refresh(&mut self, out: &mut Output) {
        let binding = procfs::binding(self.about.tid);
        if !binding.is_empty() && binding != self.about.binding {
            self.about.binding = binding;
            out.writer.define(self.about.clone());
        }
    }
}

/// A module that may need probes, and when it was mapped.
#[derive(Clone)]
pub struct Loaded {
    pub module: ModuleIndex,
    pub mapping: Mapping,
    pub since: Nanos,
}

/// One program image of a traced process.
#[derive(Default)]
pub struct Process {
    /// What the file is to say of it, and what it last said.
    pub about: schema::Process,
    pub written: schema::Process,
    pub threads: FxHashMap<u32, Thread>,
    pub calls: ProcessCalls,
    pub rings: Vec<Ring>,
    /// Its variables, arguments and stacks may be read.
    pub is_detailed: bool,
    /// It was running when the recording began.
    pub was_running: bool,
    /// It is still its parent's program.
    pub is_fork: bool,
    pub has_inline_library: bool,
    pub is_fragile: bool,
    pub in_inner_namespace: Option<bool>,
    pub loaded: Vec<Loaded>,
    /// The modules for which no lane has been chosen.
    pub undecided: Vec<Loaded>,
    /// The mappings of the program that an exec is loading.
    pub next_image: Option<Vec<Mapping>>,
    /// The spans in which each API's calls went unseen.
    pub gaps: Vec<(weft_apis::Api, Nanos, Nanos)>,
}

impl Process {
    pub fn id(&self) -> ProcessId {
        ProcessId(self.about.id)
    }

    /// Adds a thread, which is in `state` at `time`.
    pub fn add_thread(
        &mut self,
        out: &mut Output,
        tid: u32,
        name: String,
        time: Nanos,
        (state, cpu): (State, u32),
    ) -> &mut Thread {
        let id: ThreadId = out.new_id();
        let about =
            schema::Thread { id: id.0, process: self.about.id, tid, name, binding: procfs::binding(tid) };
        out.writer.define(about.clone());
        let streams = ThreadStreams::new(id, self.id());
        let mut thread = Thread {
            about,
            raw_name: [0; 2],
            streams,
            calls: ThreadCalls::default(),
            syscall: None,
            faults: (0, 0),
        };
        // A thread that was seen to start is in no call yet.
        thread.calls.has_history = true;
        thread.emit(out, time, Kind::ThreadBegin { state, cpu });
        self.threads.entry(tid).insert_entry(thread).into_mut()
    }

    /// Ends a thread's streams. Unless it has `exited`, it is only the recording that ends.
    pub fn remove_thread(
        &mut self,
        out: &mut Output,
        clock: &Clock,
        tid: u32,
        time: Nanos,
        exited: bool,
    ) -> Option<ThreadId> {
        let mut thread = self.threads.remove(&tid)?;
        let mut cx = Context { out, streams: &mut thread.streams, clock, lane: Lane::None };
        self.calls.close_down_to(0, &mut thread.calls, &mut cx, time, Outcome::StillOpen);
        if exited {
            thread.emit(out, time, Kind::ThreadEnd {});
        }
        let id = thread.id();
        thread.streams.close(out);
        Some(id)
    }

    /// Writes its definition, if that has changed.
    pub fn publish(&mut self, out: &mut Output) {
        let mpi = &self.calls.mpi;
        // A rank's wrapper scripts and helpers have its variables too, so the variables alone make no rank.
        if mpi.is_used || self.about.joined_late {
            let placement = &mpi.placement;
            (self.about.rank, self.about.world_size) = (placement.rank, placement.size.unwrap_or(0));
            self.about.job.clone_from(&placement.job);
            self.about.joined_late = !mpi.saw_init && (self.about.joined_late || self.calls.used_uprobes);
        }
        if !self.calls.inline_apis.is_empty() {
            self.about.set_lane(Lane::Inline);
        } else if self.calls.used_uprobes {
            self.about.set_lane(Lane::Uprobe);
        }
        if self.about != self.written {
            self.written.clone_from(&self.about);
            out.writer.define(self.about.clone());
        }
    }
}

/// Threads that appear only in the scheduler's events: those of other programs, and traced ones on their way out.
#[derive(Default)]
pub struct Bystanders {
    threads: FxHashMap<u32, (Task, ThreadId)>,
    processes: FxHashMap<u32, ProcessId>,
}

impl Bystanders {
    /// The id of `task`, if it has been seen under this name.
    pub fn find(&self, task: &Task) -> Option<ThreadId> {
        let same = |known: &Task| known.birth == task.birth && (known.traced || known.name == task.name);
        self.threads.get(&task.tid).filter(|(known, _)| same(known)).map(|(_, id)| *id)
    }

    /// Whether `tid` is a traced thread that has exited.
    pub fn is_leaving(&self, tid: u32) -> bool {
        self.threads.get(&tid).is_some_and(|(task, _)| task.traced)
    }

    pub fn add(&mut self, out: &mut Output, mut task: Task) -> ThreadId {
        let is_foreign = task.pid == weft_ebpf_probes::layout::FOREIGN_ID;
        if is_foreign {
            (task.birth, task.name) = (0, [u64::from_ne_bytes(*b"[outside"), b']'.into()]);
            if let Some(id) = self.find(&task) {
                return id;
            }
        }
        let known = self
            .processes
            .get(&task.pid)
            .copied()
            .filter(|_| task.tid != task.pid || !self.threads.contains_key(&task.tid));
        let process = known.unwrap_or_else(|| {
            let leader = (task.tid != task.pid).then(|| procfs::Stat::read(task.pid, task.pid)).flatten();
            let (name, cgroup) =
                (leader.map_or_else(|| task.name(), |stat| stat.name), procfs::cgroup(task.pid));
            let (pid, birth_ns, kernel_thread) =
                (if is_foreign { 0 } else { task.pid }, task.birth, task.kernel_thread);
            out.define(|id| schema::Process {
                id,
                host: 1,
                pid,
                birth_ns,
                name,
                cgroup,
                kernel_thread,
                ..Default::default()
            })
        });
        self.processes.insert(task.pid, process);
        let tid = if is_foreign { 0 } else { task.tid };
        let id = out.define(|id| schema::Thread {
            id,
            process: process.0,
            tid,
            name: task.name(),
            binding: Vec::new(),
        });
        self.keep(task, id);
        id
    }

    pub fn keep(&mut self, task: Task, id: ThreadId) {
        self.threads.insert(task.tid, (task, id));
    }

    /// `task` has left its CPU for the last time.
    pub fn forget(&mut self, task: &Task) {
        self.threads.remove(&task.tid);
        self.processes.remove(&task.tid);
    }
}
