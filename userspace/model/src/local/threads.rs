//! What is open on each thread and in each process, and the slices that their time is cut into.

use weft_proto::*;

use super::polls::Polling;
use super::sleeps::OpenSleep;
use super::{Local, Peers};
use crate::output::*;

/// Something inside a call that is settled when the call ends.
#[derive(Clone, Copy)]
pub(crate) enum Op {
    /// Keeps the place of an MPI operation, which the matcher has.
    Mpi {
        starts_request: bool,
    },
    /// A lock's address.
    Acquires(u64),
    /// A device command's serial.
    Enqueued(u64),
    Awaits(u64),
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Shape {
    #[default]
    Call,
    /// A share of a parallel region.
    Work,
    /// A region's closing barrier.
    Closing,
    Task,
}

/// One level of a thread's nesting.
#[derive(Clone, Copy, Default)]
pub(crate) struct Frame {
    pub shape: Shape,
    pub origin: Origin,
    pub api: Api,
    pub role: Role,
    /// Where its own entries of [`Thread::ops`] begin.
    pub first_op: usize,
    pub bytes: u64,
    pub partial: bool,
    pub paused: bool,
    /// The innermost [phase](Api::is_phase).
    pub within: FunctionId,
    /// The innermost team, and the thread's index in it.
    pub seat: Option<(TeamId, usize)>,
    /// The team that this call runs.
    pub forked: TeamId,
    /// When it last ended a task, or else its entry.
    pub resumed: Nanos,
    /// Its time before `resumed`, less those tasks.
    pub earlier_ns: Nanos,
}

impl Nested for Frame {
    #[inline]
    fn level(&self) -> Option<Level> {
        match self.shape {
            Shape::Call => Some(Level::Call(self.origin.function)),
            Shape::Work => Some(Level::Work),
            Shape::Task => Some(Level::Task),
            Shape::Closing => None,
        }
    }
}

#[derive(Default)]
pub(crate) struct Thread {
    pub process: ProcessId,
    pub host: HostId,
    /// The start of the open slice. `None` before and after its life.
    pub since: Option<Nanos>,
    pub ended: bool,
    pub frames: OpenCalls<Frame>,
    pub ops: Vec<Op>,
    pub syscall: Option<Origin>,
    pub sched: Sched,
    /// The CPU that it runs on or waits for.
    pub cpu: Option<u32>,
    pub after: FrameId,
    /// It may be inside a call whose entry was not seen.
    pub lost: bool,
    /// At a team's barrier, once another member has left: how many frames lie outside it, and the last arrival.
    pub released: Option<(usize, Dependency)>,
    pub polling: Option<Polling>,
    /// Its sleep since its last call or poll.
    pub slept_ns: Nanos,
    pub sleep: Option<Box<OpenSleep>>,
    /// It has been created, and has yet to be woken or to run.
    pub is_new: bool,
    /// When a system call last used a file.
    pub last_access: Nanos,
    /// It belongs to an OpenMP pool.
    pub worker: bool,
    /// Since when it has had no region, and the call that ran its last one.
    pub idle: Option<(Nanos, Origin)>,
}

impl Thread {
    #[inline]
    pub fn scope(&self) -> Scope {
        let mut frames = self.frames.iter().rev();
        match frames.find(|frame| frame.shape != Shape::Closing) {
            Some(frame) if frame.shape == Shape::Call && !frame.api.is_phase() => {
                Scope::Call(frame.origin.function)
            }
            Some(frame) => Scope::Code { after: self.after, within: frame.within },
            None if self.lost => Scope::Unknown,
            None if self.worker => Scope::Pool,
            None => Scope::Code { after: self.after, within: FunctionId::NONE },
        }
    }

    /// The serial of the command that its open call has just enqueued.
    pub fn just_enqueued(&self) -> Option<u64> {
        let own = self.ops.get(self.frames.last().map_or(0, |call| call.first_op)..)?;
        own.iter()
            .rev()
            .take(2)
            .find_map(|op| if let Op::Enqueued(serial) = op { Some(*serial) } else { None })
    }

    pub fn call_mut(&mut self) -> Option<&mut Frame> {
        self.frames.last_mut().filter(|frame| frame.shape == Shape::Call)
    }
}

#[derive(Default)]
pub(crate) struct Process {
    pub threads: Vec<ThreadId>,
    /// It is not selected, is another shard's, or is an aggregate.
    pub excluded: bool,
    pub paused: bool,
    pub has_called: bool,
    /// For each API, how many gaps now hide its calls.
    pub api_gaps: PerApi<u32>,
    /// Their sum.
    pub gaps: u32,
    /// Since when an OpenMP worker could have been of use, if that is known.
    pub begun: Option<Nanos>,
    pub workers: u32,
    pub most_workers: u32,
    pub last_task_end: Point,
    /// The last call that could let another thread out of a doacross wait, a `copyprivate` or a reduction.
    pub last_handover: Point,
    /// The last thread whose timeout woke it while it waited for the GIL.
    pub asks_for_gil: ThreadId,
}

impl Process {
    pub fn has_gap_in(&self, api: Api) -> bool {
        self.api_gaps[api] > 0
    }

    #[inline]
    pub fn has_gap(&self) -> bool {
        self.gaps > 0
    }
}

impl<P: Peers> Local<P> {
    /// Makes sure that `id` has its state. False if it is a bystander, left out or gone.
    #[inline]
    pub(crate) fn admit(&mut self, id: ThreadId, time: Nanos, born: bool, definitions: &Definitions) -> bool {
        match self.threads.get(id.index()) {
            Some(thread) if thread.since.is_some() => true,
            Some(thread) if thread.ended && !born => false,
            _ => self.begin_thread(id, time, born, definitions),
        }
    }

    fn begin_thread(&mut self, id: ThreadId, time: Nanos, born: bool, definitions: &Definitions) -> bool {
        let process_id = definitions.process_of(id);
        let (defined, process) =
            (&definitions.processes[process_id], crate::grown(&mut self.processes, process_id.index()));
        if !defined.traced || process.excluded {
            return false;
        }
        let host = defined.host_id();
        let birth = definitions.shift(host).apply(defined.birth_ns.max(definitions.hosts[host].start_ns));
        let main = definitions.threads[id].tid == defined.pid && defined.exec_count == 0;
        let since = if !born && (self.cut || main) { birth.max(self.start).min(time) } else { time };
        // Only the threads that were there before the tracing can be in an unseen call.
        let lost = if self.cut {
            !born && defined.lane() != Lane::None
        } else {
            defined.joined_late && !process.has_called
        };
        if process.threads.is_empty() && !lost {
            process.begun = Some(since);
        }
        process.threads.push(id);
        let thread = Thread { process: process_id, host, since: Some(since), lost, ..Default::default() };
        *crate::grown(&mut self.threads, id.index()) = thread;
        true
    }

    /// Ends the thread's open slice at `time`. Call it before anything that a slice states is changed.
    #[inline(never)]
    pub(crate) fn cut_slice(&mut self, id: ThreadId, time: Nanos) {
        let thread = &self.threads[id.index()];
        if thread.since.is_some_and(|from| from < time) {
            self.cut_as(id, time, thread.scope(), thread.sched);
        }
    }

    #[inline(always)]
    pub(crate) fn cut_as(&mut self, id: ThreadId, to: Nanos, scope: Scope, sched: Sched) {
        let thread = &mut self.threads[id.index()];
        let Some(from) = thread.since.filter(|&from| from < to) else { return };
        thread.since = Some(to);
        if sched == Sched::Asleep {
            thread.slept_ns += to - from;
        }
        let process = &self.processes[thread.process.index()];
        let has_sched_gap = self.sched_gaps.get(thread.host.index()).is_some_and(|&gaps| gaps > 0);
        let slice = Slice {
            thread: id,
            from,
            to,
            scope: if process.has_gap() { Scope::Unknown } else { scope },
            syscall: thread.syscall.map_or(FunctionId::NONE, |call| call.function),
            sched: if has_sched_gap { Sched::Unknown } else { sched },
            paused: process.paused,
        };
        self.peers.slice(&slice, &mut self.buffer);
    }

    pub(crate) fn sample(
        &self,
        id: ThreadId,
        time: Nanos,
        stack: StackId,
        in_kernel: bool,
        definitions: &Definitions,
    ) -> Sample {
        let thread = &self.threads[id.index()];
        let owner = &self.processes[thread.process.index()];
        let scope = match (thread.scope(), thread.syscall) {
            _ if owner.has_gap() => Scope::Unknown,
            (Scope::Code { .. }, Some(syscall)) => Scope::Call(syscall.function),
            (scope, _) => scope,
        };
        let shares =
            || thread.frames.iter().filter(|frame| matches!(frame.shape, Shape::Work | Shape::Closing));
        let outermost_team = shares().next().and_then(|frame| frame.seat);
        Sample {
            thread: id,
            time,
            stack,
            scope,
            faulting: in_kernel && thread.syscall.is_none() && definitions.hosts[thread.host].syscalls,
            paused: owner.paused,
            region: shares().next_back().map_or(FrameId::NONE, |frame| frame.origin.site),
            fork: outermost_team
                .map_or(StackId::NONE, |(team, _)| self.openmp.fork_path(thread.process, team)),
        }
    }

    pub(crate) fn threads_of(&self, process: ProcessId) -> Vec<ThreadId> {
        self.processes.get(process.index()).map(|process| process.threads.clone()).unwrap_or_default()
    }

    pub(crate) fn process_mut(&mut self, id: ThreadId) -> &mut Process {
        &mut self.processes[self.threads[id.index()].process.index()]
    }

    pub(crate) fn end_thread(&mut self, id: ThreadId, time: Nanos, definitions: &Definitions) {
        self.cut_slice(id, time);
        self.end_sleep(id, time);
        self.end_syscall(id, time, true, false);
        self.abandon_frames(id, 0, time, definitions);
        self.end_idle(id, time);
        self.leave_cpu(id);
        let worker = self.threads[id.index()].worker;
        let process = self.process_mut(id);
        process.workers -= u32::from(worker);
        process.threads.retain(|&other| other != id);
        let thread = &mut self.threads[id.index()];
        *thread = Thread { process: thread.process, ended: true, ..Default::default() };
    }

    pub(crate) fn end_syscall(&mut self, id: ThreadId, exit: Nanos, partial: bool, failed: bool) {
        let paused = self.process_mut(id).paused;
        let thread = &mut self.threads[id.index()];
        if let Some(origin) = thread.syscall.take() {
            let (exit, depth) = (exit.max(origin.time), thread.frames.len() as u32);
            let call = Call { origin, exit, depth, bytes: 0, wait_ns: 0, failed, partial, paused };
            self.peers.call(&call, &mut self.buffer);
        }
    }
}
