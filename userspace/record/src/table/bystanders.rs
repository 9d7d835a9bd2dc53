//! The threads that appear only in the scheduler's events.

use rustc_hash::FxHashMap;
use weft_decode::Output;
use weft_proto::{Nanos, ProcessId, ThreadId, schema};
use weft_wire::raw;

use crate::procfs;
use crate::sources::queue;

/// A bystander's end is seen only if a traced thread is waiting for its CPU. So this often, the others are looked for.
const SWEEP_PERIOD: Nanos = 10_000_000_000;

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

/// Threads that appear only in the scheduler's events: those of other programs, and traced ones on their way out.
#[derive(Default)]
pub struct Bystanders {
    threads: FxHashMap<u32, (Task, ThreadId)>,
    processes: FxHashMap<u32, ProcessId>,
    /// The ids of threads and processes that have been forgotten.
    retired: schema::Ended,
    last_sweep: Nanos,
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
        let is_foreign = task.pid == weft_wire::layout::FOREIGN_ID;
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
        if let Some(earlier) = self.processes.insert(task.pid, process).filter(|earlier| *earlier != process)
        {
            self.retired.processes.push(earlier.0);
        }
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
        self.retired.threads.extend(self.threads.insert(task.tid, (task, id)).map(|(_, earlier)| earlier.0));
    }

    /// How many threads it has forgotten since the last sweep.
    pub fn retired_threads(&self) -> usize {
        self.retired.threads.len()
    }

    /// `task` has left its CPU for the last time.
    pub fn forget(&mut self, task: &Task) {
        self.retired.threads.extend(self.threads.remove(&task.tid).map(|(_, id)| id.0));
        if task.tid == task.pid
            && let Some(process) = self.processes.remove(&task.pid)
        {
            self.retired.processes.push(process.0);
            let others = self.threads.extract_if(|_, (other, _)| other.pid == task.pid && !other.traced);
            self.retired.threads.extend(others.map(|(_, (_, id))| id.0));
        }
    }

    /// Adds the ids that have gone out of use to `retired`.
    pub fn sweep(&mut self, now: Nanos, retired: &mut schema::Ended) {
        if now.saturating_sub(self.last_sweep) > SWEEP_PERIOD {
            self.last_sweep = now;
            let tasks = self
                .threads
                .values()
                .map(|(task, _)| *task)
                .filter(|task| task.pid != weft_wire::layout::FOREIGN_ID);
            let gone: Vec<_> =
                tasks.filter(|task| !std::path::Path::new(&format!("/proc/{}", task.tid)).exists()).collect();
            gone.iter().for_each(|task| self.forget(task));
        }
        retired.threads.append(&mut self.retired.threads);
        retired.processes.append(&mut self.retired.processes);
    }
}
