//! One traced process, and its threads.

use rustc_hash::FxHashMap;
use weft_decode::{Context, ModuleIndex, Output, ProcessCalls, ThreadCalls, ThreadStreams};
use weft_proto::{
    FrameId, FunctionId, Kind, Lane, NameId, Nanos, Outcome, ProcessId, StackId, State, StreamKind, ThreadId,
    schema,
};
use weft_symbols::maps::Mapping;
use weft_wire::layout::LONG_SLEEP_NS;
use weft_wire::raw::Record;

use super::buffers::Buffer;
use super::generated::Generated;
use super::memory::Memory;
use super::python::Interpreter;
use super::sleeps::{Futexes, Sites};
use crate::procfs;
use crate::recording::Recording;

/// A process's definition is written again when its overhead has grown by this part.
const OVERHEAD_STEP: u64 = 8;

/// The system call that a thread is in.
#[derive(Clone, Copy)]
pub struct Syscall {
    pub function: FunctionId,
    /// Its exit may not be seen, so it is taken to end when the thread runs again.
    pub ends_on_waking: bool,
}

/// A thread's counted system calls that the trace has yet to get.
pub struct CountedSyscalls {
    pub function: FunctionId,
    pub count: u64,
    pub since: Nanos,
}

pub struct Thread {
    pub about: schema::Thread,
    /// The name as the kernel last gave it.
    pub raw_name: [u64; 2],
    pub streams: ThreadStreams,
    pub calls: ThreadCalls,
    pub syscall: Option<Syscall>,
    pub counted: Vec<CountedSyscalls>,
    pub is_asleep: bool,
    /// Since when and where it has slept, if its stack is known.
    pub asleep_at: Option<(Nanos, StackId)>,
    pub sites: Sites,
    /// When it left its CPU, if it has not been seen on one since.
    pub left_cpu: Option<Nanos>,
    /// What recording has cost it, and what its wrappers have that the budget has yet to hear of.
    pub overhead_ns: Nanos,
    pub unbilled: Nanos,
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

    /// Ends the system call that it is in, if any.
    pub fn end_syscall(&mut self, out: &mut Output, time: Nanos, result: i64) {
        if let Some(Syscall { function, .. }) = self.syscall.take() {
            self.emit(out, time, Kind::SyscallExit { function, result });
        }
    }

    fn write_counted(&mut self, out: &mut Output, time: Nanos) {
        for CountedSyscalls { function, count, since } in self.counted.drain(..) {
            let (site, span_ns) = (FrameId::NONE, time.saturating_sub(since));
            self.streams.push(
                out,
                StreamKind::Samples,
                time,
                Kind::Polls { function, site, count, busy_ns: 0, span_ns },
            );
        }
    }

    /// Its sleep, if any, is over.
    pub fn wake(&mut self, out: &mut Output, time: Nanos) {
        let slept = self.asleep_at.take().map(|(since, stack)| (stack, time.saturating_sub(since)));
        if let Some((stack, span_ns)) = slept.filter(|(_, span_ns)| *span_ns >= LONG_SLEEP_NS) {
            self.streams.push(out, StreamKind::Samples, time, Kind::Slept { stack, span_ns });
        }
    }

    /// It has been given a CPU.
    pub fn resume(&mut self, out: &mut Output, time: Nanos) {
        self.wake(out, time);
        (self.is_asleep, self.left_cpu) = (false, None);
        if self.syscall.is_some_and(|syscall| syscall.ends_on_waking) {
            self.end_syscall(out, time, 0);
        }
    }

    /// Takes a record that only a running thread can make. Some kernels run no BPF program while a certain process has
    /// the CPU, and so hide the switch from that process. It is put at this record, the latest that it can have been.
    #[inline]
    pub fn seen_running(&mut self, out: &mut Output, record: &Record) {
        let (cpu, time) = (record.head.cpu.into(), record.time);
        if self.left_cpu.is_some_and(|left| left < time) {
            let (prev, next) = (ThreadId::NONE, self.id());
            out.on_cpu(cpu, time, Kind::Switch { cpu, prev, state: State::Unknown, next });
            self.resume(out, time);
        }
    }

    /// From `time` on, the exits of system calls are not seen.
    pub fn lose_sight_of_syscall(&mut self, out: &mut Output, time: Nanos) {
        match &mut self.syscall {
            Some(syscall) if self.is_asleep => syscall.ends_on_waking = true,
            _ => self.end_syscall(out, time, 0),
        }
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
    pub buffers: Vec<Buffer>,
    /// What recording has cost the threads that have ended: the most affected of them, and all.
    ended_overhead: (Nanos, Nanos),
    most_threads: usize,
    /// When its first thread was seen.
    first_seen: Option<Nanos>,
    /// Its variables, arguments and stacks may be read.
    pub is_detailed: bool,
    /// It was running when the recording began.
    pub was_running: bool,
    /// It is still its parent's program.
    pub is_fork: bool,
    pub has_inline_library: bool,
    /// That library has reached the recorder.
    pub has_reported: bool,
    pub is_fragile: bool,
    pub interpreter: Option<Interpreter>,
    pub generated: Option<Generated>,
    pub memory: Memory,
    pub futexes: Futexes,
    /// The files that its page faults have slept for, by inode number.
    pub mapped_files: FxHashMap<u64, NameId>,
    /// Its CPU time as the recording began, if it was running then.
    pub earlier_cpu_ns: Option<Nanos>,
    /// The kernel's key of its control groups when `about.cgroup` was read, or 0.
    pub cgroup_key: u64,
    pub in_inner_namespace: Option<bool>,
    pub loaded: Vec<Loaded>,
    /// The modules for which no lane has been chosen.
    pub undecided: Vec<Loaded>,
    /// The runtimes that it has mapped since the inline library last reported one.
    pub unscanned: Vec<ModuleIndex>,
    /// The mappings of the program that an exec is loading.
    pub next_image: Option<Vec<Mapping>>,
    /// The spans in which each API's calls went unseen.
    pub gaps: Vec<(weft_apis::Api, Nanos, Nanos)>,
}

impl Process {
    pub fn new(about: schema::Process, is_detailed: bool) -> Self {
        Self { about, is_detailed, ..Self::default() }
    }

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
            counted: Vec::new(),
            is_asleep: false,
            asleep_at: None,
            sites: Sites::default(),
            left_cpu: None,
            overhead_ns: 0,
            unbilled: 0,
            faults: (0, 0),
        };
        // A thread that was seen to start is in no call yet.
        thread.calls.has_history = true;
        thread.emit(out, time, Kind::ThreadBegin { state, cpu });
        self.first_seen.get_or_insert(time);
        self.most_threads = self.most_threads.max(self.threads.len() + 1);
        self.threads.entry(tid).insert_entry(thread).into_mut()
    }

    /// Ends a thread's streams. Unless it has `exited`, it is only the recording that ends.
    pub fn remove_thread(
        &mut self,
        Recording { out, clock, .. }: &mut Recording,
        tid: u32,
        time: Nanos,
        exited: bool,
    ) -> Option<ThreadId> {
        let mut thread = self.threads.remove(&tid)?;
        let (overhead, (most, all)) =
            (thread.overhead_ns.saturating_add(thread.unbilled), self.ended_overhead);
        self.ended_overhead = (most.max(overhead), all.saturating_add(overhead));
        let mut cx = Context { out, streams: &mut thread.streams, clock, lane: Lane::Uprobe };
        self.calls.close_down_to(0, &mut thread.calls, &mut cx, time, Outcome::StillOpen);
        // A thread's counts must come before its end.
        thread.write_counted(out, time.saturating_sub(1));
        if exited {
            thread.emit(out, time, Kind::ThreadEnd {});
        }
        let id = thread.id();
        thread.streams.close(out);
        Some(id)
    }

    /// What recording has cost its most affected thread. Threads that follow one another count as one.
    fn overhead_ns(&self) -> Nanos {
        let living = self.threads.values().map(|thread| thread.overhead_ns);
        let (most, all) =
            living.fold(self.ended_overhead, |(most, all), own| (most.max(own), all.saturating_add(own)));
        most.max(all / self.most_threads.max(1) as u64)
    }

    /// Writes its definition as of `time`, if that has changed.
    pub fn publish(&mut self, out: &mut Output, time: Nanos) {
        self.threads.values_mut().for_each(|thread| thread.write_counted(out, time));
        let mpi = &self.calls.mpi;
        // A rank's wrapper scripts and helpers have its variables too, so the variables alone make no rank.
        if mpi.is_used || self.about.joined_late {
            let placement = &mpi.placement;
            (self.about.rank, self.about.world_size) = (placement.rank, placement.size.unwrap_or(0));
            self.about.job.clone_from(&placement.job);
            self.about.spawned = placement.spawned;
            self.about.joined_late = !mpi.saw_init && (self.about.joined_late || self.calls.used_uprobes);
        }
        self.about.untraced_apis.retain(|api| api != "CUDA" || !self.calls.cuda.has_backend());
        if !self.calls.inline_apis.is_empty() {
            self.about.set_lane(Lane::Inline);
        } else if self.calls.used_uprobes {
            self.about.set_lane(Lane::Uprobe);
        }
        let (overhead, written) = (self.overhead_ns(), self.about.overhead_ns);
        if self.threads.is_empty() || overhead > written + written / OVERHEAD_STEP {
            self.about.overhead_ns = overhead;
            self.about.overhead_span_ns = time.saturating_sub(self.first_seen.unwrap_or(time));
        }
        if self.about != self.written {
            self.written.clone_from(&self.about);
            out.writer.define(self.about.clone());
        }
    }
}
