//! A made-up recorder, of jobs that keep making and ending communicators, threads and processes.

use weft_proto::schema::{Communicator, Ended, Host, Process, Queue, RankRun, Thinning, Thread};
use weft_proto::*;

use super::{MS, START, catalog};

const US: Nanos = 1000;
/// The time of one step of a job.
pub const STEP: Nanos = 2 * MS;
const FLUSH: Nanos = 500 * MS;
const WATERMARK_LAG: Nanos = 250 * MS;
/// Ids this far apart soon pass any limit on the jump between two, as those of a long run do.
const ID_STRIDE: u32 = 1 << 12;

#[derive(Clone, Copy)]
pub struct Task {
    thread: ThreadId,
    process: ProcessId,
    stream: Stream,
}

pub struct Recorder {
    writer: Writer<Vec<Chunk>>,
    functions: Vec<(&'static str, FunctionId)>,
    site: FrameId,
    stack: StackId,
    cpu: Stream,
    ids: u32,
    ended: Ended,
    now: Nanos,
    next_flush: Nanos,
}

impl Recorder {
    pub fn new() -> Self {
        let mut names = Builder::default();
        let functions = [
            (Api::Mpi, "MPI_Send", Role::PointToPoint),
            (Api::Mpi, "MPI_Recv", Role::PointToPoint),
            (Api::Mpi, "MPI_Irecv", Role::Start),
            (Api::Mpi, "MPI_Wait", Role::Wait),
            (Api::Mpi, "MPI_Barrier", Role::Collective),
            (Api::Mpi, "MPI_Bcast", Role::Collective),
            (Api::Openmp, "GOMP_parallel", Role::Parallel),
            (Api::Openmp, "omp_set_lock", Role::LockAcquire),
            (Api::Openmp, "omp_unset_lock", Role::LockRelease),
            (Api::Opencl, "clEnqueueWriteBuffer", Role::Enqueue),
        ];
        let functions = functions.map(|(api, name, role)| (name, names.function(api, name, role))).into();
        let site = names.frame("step", "app.c", 7);
        let stack = names.stack(&[site]);
        let host =
            Host { start_ns: START, switches: true, wakes: true, sample_period_ns: MS, ..Default::default() };
        let mut writer = Writer::new(Vec::new(), host);
        catalog::define_all(names.definitions, &mut writer);
        let cpu = writer.open(StreamKind::Cpu, 0, ProcessId::NONE);
        let ended = Ended::default();
        Self { writer, functions, site, stack, cpu, ids: 0, ended, now: START, next_flush: START + FLUSH }
    }

    fn new_id(&mut self) -> u32 {
        self.ids += 1;
        self.ids * ID_STRIDE
    }

    /// Moves on to the next step. The times of the other methods are microseconds into the present one.
    pub fn step(&mut self) {
        self.now += STEP;
        if self.now >= self.next_flush {
            self.next_flush += FLUSH;
            self.writer.define(Ended { time_ns: self.now, ..std::mem::take(&mut self.ended) });
            self.writer.flush(self.now - WATERMARK_LAG).unwrap();
        }
    }

    /// Lets enough time pass for all that has ended to be evicted.
    pub fn idle(&mut self) {
        (0..4 * FLUSH / STEP).for_each(|_| self.step());
    }

    pub fn finish(self) -> Vec<Chunk> {
        self.writer.finish(self.now).unwrap()
    }

    fn start(&mut self, process: Process) -> Task {
        let id = self.new_id();
        self.writer.define(Process { id, host: 1, pid: id, birth_ns: self.now, ..process });
        self.start_thread(ProcessId(id), Some(id))
    }

    fn start_thread(&mut self, process: ProcessId, tid: Option<u32>) -> Task {
        let id = self.new_id();
        self.writer.define(Thread { id, process: process.0, tid: tid.unwrap_or(id), ..Default::default() });
        Task { thread: ThreadId(id), process, stream: self.writer.open(StreamKind::Calls, id, process) }
    }

    fn begin(&mut self, task: Task) -> Task {
        self.event(task, 0, Kind::ThreadBegin { state: State::Running, cpu: 1 });
        task
    }

    pub fn process(&mut self, name: &str) -> Task {
        let task = self.start(Process { name: name.into(), traced: true, ..Default::default() });
        self.begin(task)
    }

    pub fn thread(&mut self, sibling: Task) -> Task {
        let task = self.start_thread(sibling.process, None);
        self.begin(task)
    }

    /// Starts the two ranks of a job.
    pub fn job(&mut self, job: &str) -> [Task; 2] {
        [0, 1].map(|rank| {
            let process = Process { name: "app".into(), job: job.into(), traced: true, ..Default::default() };
            let task = self.start(Process { rank: Some(rank), world_size: 2, ..process });
            self.begin(task)
        })
    }

    pub fn communicator(&mut self, key: u64) -> CommId {
        let id = self.new_id();
        self.writer.define(Communicator { id, key, members: RankRun::pack(&[0, 1]), ..Default::default() });
        CommId(id)
    }

    pub fn free(&mut self, comm: CommId) {
        self.ended.communicators.push(comm.0);
    }

    pub fn end_thread(&mut self, task: Task, at: u64) {
        self.event(task, at, Kind::ThreadEnd {});
        self.writer.close(task.stream);
        self.ended.threads.push(task.thread.0);
    }

    pub fn exit(&mut self, task: Task, at: u64) {
        self.end_thread(task, at);
        self.ended.processes.push(task.process.0);
    }

    pub fn event(&mut self, task: Task, at: u64, kind: Kind) {
        self.writer.push(task.stream, self.now + at * US, kind);
    }

    fn function(&self, name: &str) -> FunctionId {
        self.functions.iter().find(|(other, _)| *other == name).unwrap().1
    }

    pub fn enter(&mut self, task: Task, at: u64, name: &str, inside: Kind) {
        let (function, site, stack) = (self.function(name), self.site, self.stack);
        self.event(task, at, Kind::Enter { function, site, stack, entry: Entry::PathUnwound });
        self.event(task, at, inside);
    }

    pub fn leave(&mut self, task: Task, at: u64, name: &str) {
        self.event(
            task,
            at,
            Kind::Exit { function: self.function(name), result: 0, outcome: Outcome::Returned },
        );
    }

    pub fn call(&mut self, task: Task, (from, to): (u64, u64), name: &str, inside: Kind) {
        self.enter(task, from, name, inside);
        self.leave(task, to, name);
    }

    /// Sends 8 bytes to rank 1.
    pub fn send(&mut self, task: Task, at: u64, comm: CommId) {
        let send = Kind::Send { comm, peer: WorldRank(1), tag: 0, bytes: Bytes(8), request: RequestId::NONE };
        self.call(task, (at, at + 1), "MPI_Send", send);
    }

    pub fn receive(&mut self, task: Task, (from, to): (u64, u64), comm: CommId) {
        self.enter(task, from, "MPI_Recv", post(comm, RequestId::NONE));
        self.event(task, to, received(RequestId::NONE));
        self.leave(task, to, "MPI_Recv");
    }

    /// Rank 1 waits for a message, and then rank 0 at a barrier.
    fn exchange(&mut self, ranks: [Task; 2], key: u64) {
        let comm = self.communicator(key);
        self.send(ranks[0], 100, comm);
        self.receive(ranks[1], (10, 110), comm);
        self.call(ranks[0], (120, 210), "MPI_Barrier", collective(comm, Pattern::Barrier));
        self.call(ranks[1], (200, 210), "MPI_Barrier", collective(comm, Pattern::Barrier));
        self.free(comm);
    }

    /// A region of two threads, whose worker is new and waits for a lock.
    fn region(&mut self, master: Task, team: TeamId) {
        let (worker, body, lock) = (self.thread(master), self.site, Kind::Lock { lock: 1 });
        self.enter(master, 10, "GOMP_parallel", Kind::Fork { team, body, requested: 0 });
        for (task, acquired, done) in [(master, 31, 100), (worker, 101, 300)] {
            self.event(task, 20, Kind::WorkBegin { team, body });
            self.call(task, (30, acquired), "omp_set_lock", lock);
            self.event(task, acquired + 5, Kind::Sample { stack: self.stack, cpu: 1, in_kernel: false });
            self.call(task, (done - 1, done), "omp_unset_lock", lock);
            self.event(task, done, Kind::WorkEnd { team });
        }
        self.leave(master, 310, "GOMP_parallel");
        self.end_thread(worker, 320);
    }

    /// A new process of another program takes the CPU of `victim`, and exits.
    fn preempt(&mut self, victim: Task, (from, to): (u64, u64)) {
        let other = self.start(Process { name: "cron".into(), ..Default::default() });
        let turns = [(from, victim, State::Runnable, other), (to, other, State::Dead, victim)];
        for (at, prev, state, next) in turns {
            let switch = Kind::Switch { cpu: 0, prev: prev.thread, state, next: next.thread };
            self.writer.push(self.cpu, self.now + at * US, switch);
        }
        self.writer.close(other.stream);
        self.ended.threads.push(other.thread.0);
        self.ended.processes.push(other.process.0);
    }

    /// A blocking copy to a device, on a new queue.
    fn copy(&mut self, task: Task) {
        let (queue, command) = (QueueId(self.new_id()), CommandId(1));
        self.writer.define(Queue { id: queue.0, process: task.process.0, ..Default::default() });
        let (kind, name, bytes, memory) = (CommandKind::Write, NameId::NONE, Bytes(1 << 20), Memory::Pinned);
        let enqueue = Kind::Enqueue { queue, command, kind, name, bytes, memory, blocking: true };
        self.enter(task, 600, "clEnqueueWriteBuffer", enqueue);
        let [start, end] = [610, 690].map(|at| DeviceTime(self.now + at * US));
        let (timing, fit) = (Timing::Callback, FitId::NONE);
        self.event(
            task,
            700,
            Kind::Executed { queue, command, timing, fit, queued: start, submit: start, start, end },
        );
        self.leave(task, 700, "clEnqueueWriteBuffer");
    }

    /// Says that a function of the task's process went unrecorded for a moment.
    fn thin(&mut self, task: Task) {
        let (functions, name) = (vec![self.function("MPI_Bcast").0], "MPI_Bcast".into());
        let (from_ns, to_ns) = (self.now + 800 * US, self.now + 810 * US);
        self.writer.define(Thinning {
            process: task.process.0,
            host: 1,
            functions,
            name,
            from_ns,
            to_ns,
            ..Default::default()
        });
    }
}

pub fn post(comm: CommId, request: RequestId) -> Kind {
    Kind::Post { comm, peer: WorldRank(0), tag: 0, request }
}

pub fn received(request: RequestId) -> Kind {
    Kind::Received { request, peer: WorldRank(0), tag: 0, bytes: Bytes(8) }
}

/// Its root is rank 0.
pub fn collective(comm: CommId, pattern: Pattern) -> Kind {
    let (root, request) = (WorldRank(0), RequestId::NONE);
    Kind::Collective { comm, pattern, root, sent: Bytes(0), received: Bytes(0), request }
}

/// What a run makes and ends at each step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Churn {
    Communicators,
    Threads,
    Processes,
    /// Processes that use a device.
    Queues,
    Jobs,
    /// Jobs that all have one name.
    Singletons,
}

impl Churn {
    pub fn record(self, steps: u32) -> Vec<Chunk> {
        let mut recorder = Recorder::new();
        let lasting = match self {
            Self::Communicators => recorder.job("job"),
            _ => [recorder.process("main"); 2],
        };
        for step in 1..=steps {
            match self {
                Self::Communicators => recorder.exchange(lasting, step.into()),
                Self::Threads => {
                    recorder.region(lasting[0], TeamId(step));
                    recorder.preempt(lasting[0], (400, 500));
                }
                Self::Processes | Self::Queues => {
                    let child = recorder.process("child");
                    recorder.region(child, TeamId(1));
                    recorder.preempt(child, (400, 500));
                    if self == Self::Queues {
                        recorder.copy(child);
                    }
                    recorder.thin(child);
                    recorder.exit(child, 900);
                }
                Self::Jobs | Self::Singletons => {
                    let ranks =
                        recorder.job(&if self == Self::Jobs { step.to_string() } else { String::new() });
                    recorder.exchange(ranks, step.into());
                    ranks.into_iter().for_each(|rank| recorder.exit(rank, 900));
                }
            }
            recorder.step();
        }
        recorder.finish()
    }
}
