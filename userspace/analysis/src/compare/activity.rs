//! What the report does not keep: samples with their order and callers, the program's own system calls, and
//! the time for which other programs held it up.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::{FxHashMap, FxHashSet};
use weft_model::{Observer, Sample, Sched, Scope, Slice};
use weft_proto::{Definitions, FunctionId, Nanos, ProcessId, StackId, ThreadId};

/// The callers of a function that are kept.
const CALLERS: usize = 3;
/// Threads that wait in the same one of this many parts of a run may have waited at once.
const PERIODS: u64 = 4096;
/// Libraries whose time counts for the function that called them.
const SYSTEM_LIBRARIES: [&str; 9] =
    ["libc.", "libc-", "libm.", "libm-", "libpthread", "libgcc_s", "ld-linux", "[vdso]", "linux-vdso"];

/// One function's own sampled time.
#[derive(Clone, Debug, Default)]
pub struct Sampled {
    pub nanos: f64,
    /// The variance that sampling gives `nanos`.
    pub variance: f64,
    /// `nanos` by callers, nearest first.
    pub paths: BTreeMap<Vec<String>, f64>,
}

/// Sums over the program's own processes.
#[derive(Debug, Default)]
pub struct Profile {
    pub functions: BTreeMap<String, Sampled>,
    /// Outside MPI, OpenMP and OpenCL calls.
    pub syscalls: BTreeMap<String, Nanos>,
    /// For how long some thread waited for a CPU that another program held.
    pub disturbed_ns: Nanos,
}

#[derive(Default)]
pub struct Activity {
    own: BTreeSet<ProcessId>,
    /// The trace's first and last time.
    span: (Nanos, Nanos),
    /// How often a thread's sample had this stack, after one with that stack.
    samples: FxHashMap<(ProcessId, StackId, StackId), u64>,
    last: FxHashMap<ThreadId, StackId>,
    syscalls: FxHashMap<(ThreadId, FunctionId), Nanos>,
    /// Threads that called a library. Others, such as a runtime's helpers, sleep in system calls all run.
    callers: FxHashSet<ThreadId>,
    /// All threads' waits for other programs, in each of [`PERIODS`] parts of the span.
    disturbed: Vec<Nanos>,
}

impl Observer for Activity {
    fn sample(&mut self, sample: &Sample, definitions: &Definitions) {
        // Spinning in a library is a wait, which the calls show.
        let counts = !sample.paused
            && match sample.scope {
                Scope::Call(function) => definitions.functions[function].api() == weft_proto::Api::Syscall,
                scope => scope != Scope::Pool,
            };
        let stack = if counts { sample.stack } else { StackId::NONE };
        let previous = self.last.insert(sample.thread, stack).unwrap_or_default();
        if counts {
            *self.samples.entry((definitions.process_of(sample.thread), stack, previous)).or_default() += 1;
        }
    }

    fn slice(&mut self, slice: &Slice, definitions: &Definitions) {
        let add = |sum: &mut Nanos| *sum = sum.saturating_add(slice.to.saturating_sub(slice.from));
        match slice.scope {
            _ if slice.paused => return,
            Scope::Code { .. } if slice.syscall.is_some() => {
                add(self.syscalls.entry((slice.thread, slice.syscall)).or_default());
            }
            Scope::Call(_) | Scope::Pool => drop(self.callers.insert(slice.thread)),
            _ => {}
        }
        if let Sched::Runnable(holder) = slice.sched
            && holder.is_some()
            && !definitions.processes[definitions.process_of(holder)].traced
            && self.works(slice.thread, definitions)
        {
            let (start, length) = (self.span.0, self.period());
            let [from, to] = [slice.from, slice.to].map(|time| time.min(self.span.1).saturating_sub(start));
            for period in from / length..to.div_ceil(length) {
                let overlap = to.min((period + 1) * length).saturating_sub(from.max(period * length));
                let sum = &mut self.disturbed[period as usize];
                *sum = (*sum + overlap).min(length);
            }
        }
    }
}

/// A stack's innermost functions, by names that hold across rebuilds.
fn path(stack: StackId, definitions: &Definitions) -> Vec<String> {
    let frames: Vec<_> = definitions.frames_of(stack).map(|frame| &definitions.frames[frame]).collect();
    let module = |frame: &weft_proto::schema::Frame| definitions.modules[frame.module_id()].file_name();
    let is_own = |frame: &&weft_proto::schema::Frame| {
        frame.module != 0 && !SYSTEM_LIBRARIES.iter().any(|library| module(frame).starts_with(library))
    };
    let mut names = Vec::new();
    for frame in frames.iter().skip(frames.iter().position(is_own).unwrap_or(0)).take(CALLERS + 1) {
        let named = frame.locations.iter().map(|location| &location.function).filter(|name| !name.is_empty());
        let count = names.len();
        names.extend(named.cloned());
        if names.len() == count && (count == 0 || frame.module != 0) {
            // Addresses change with every build, so a module's unnamed code is one function.
            let module = module(frame).split(".so").next().filter(|name| !name.is_empty());
            names.push(format!("[{}]", module.unwrap_or("unknown")));
        }
    }
    names.dedup();
    let end = names.iter().position(|name| name == "main").map_or(names.len(), |main| main + 1);
    names.truncate(end.min(CALLERS + 1));
    names
}

impl Activity {
    /// Observes the processes `own`, over `span`.
    pub fn new(own: &BTreeSet<ProcessId>, span: (Nanos, Nanos)) -> Self {
        Self { own: own.clone(), span, disturbed: vec![0; PERIODS as usize], ..Self::default() }
    }

    fn period(&self) -> Nanos {
        self.span.1.saturating_sub(self.span.0) / PERIODS + 1
    }

    fn works(&self, thread: ThreadId, definitions: &Definitions) -> bool {
        let process = definitions.process_of(thread);
        let is_main = definitions.threads[thread].tid == definitions.processes[process].pid;
        self.own.contains(&process) && (is_main || self.callers.contains(&thread))
    }

    pub fn profile(self, definitions: &Definitions) -> Profile {
        let mut profile = Profile::default();
        let mut paths = FxHashMap::default();
        for (&(process, stack, previous), &count) in
            self.samples.iter().filter(|(key, _)| self.own.contains(&key.0))
        {
            let period = definitions.hosts[definitions.processes[process].host_id()].sample_period_ns as f64;
            for stack in [stack, previous] {
                paths.entry(stack).or_insert_with(|| path(stack, definitions));
            }
            let Some((name, callers)) = paths[&stack].split_first() else { continue };
            let function = profile.functions.entry(name.clone()).or_default();
            function.nanos += count as f64 * period;
            *function.paths.entry(callers.into()).or_default() += count as f64 * period;
            // Each unbroken stretch of samples is uncertain by about one. That is the binomial variance where
            // functions alternate quickly, and far less where one runs for long.
            if paths[&previous].first() != Some(name) {
                function.variance += count as f64 * period * period;
            }
        }
        for (&(_, function), &nanos) in
            self.syscalls.iter().filter(|((thread, _), _)| self.works(*thread, definitions))
        {
            let sum = profile.syscalls.entry(definitions.functions[function].name.clone()).or_default();
            *sum = sum.saturating_add(nanos);
        }
        profile.functions.retain(|_, sampled| sampled.nanos > 0.0);
        profile.disturbed_ns = self.disturbed.iter().sum();
        profile
    }
}
