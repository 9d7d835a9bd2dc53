//! Adds threads' times to others': those of a shard to the trace's, and those of ended threads to their aggregates.

use rustc_hash::FxHashMap;
use weft_model::grown;
use weft_proto::{ClockShift, Definitions, Nanos, ProcessId, ThreadId, Translation};

use super::{Analysed, Phase, ThreadUsage, Usage, most_at_once};
use crate::diagnosis::eviction::Plan;
use crate::diagnosis::folded::{add_pair, merge_maps, rekey, renamed};
use crate::diagnosis::tallies::add;

impl Usage {
    /// Adds that of a shard. A thread's moves between CPUs are all in its host's first shard.
    pub fn absorb(&mut self, shard: Self, ids: &Translation, shift: &ClockShift, definitions: &Definitions) {
        for (id, mut thread) in (0..).map(ThreadId).zip(shard.threads).filter(|(_, it)| it.process.is_some())
        {
            thread.life = thread.life.map(|(from, to)| (shift.apply(from), shift.apply(to)));
            thread.analysed = thread.analysed.translated(ids);
            thread.syscalls.rekey(|syscall| Some(ids.id(syscall)), add_pair);
            self.thread(ids.id(id), definitions).merge(thread);
        }
        for (id, Phase { begun, ended }) in (0..).map(ProcessId).zip(shard.phases) {
            if begun != 0 || ended.is_some() {
                let (begun, ended) =
                    (if begun == 0 { 0 } else { shift.apply(begun) }, ended.map(|at| shift.apply(at)));
                *grown(&mut self.phases, ids.id(id).index()) = Phase { begun, ended };
            }
        }
    }

    pub fn fold(&mut self, plan: &Plan, definitions: &Definitions) {
        let folding = &plan.folding;
        for ((process, _), (aggregate, at_once)) in self.concurrency(plan) {
            let most = &mut self.thread(aggregate, definitions).aggregate.get_or_insert_default().at_once;
            if !folding.processes.contains_key(&process) {
                *most = at_once;
            } else if !plan.superseded.contains(&process) {
                *most = most.saturating_add(at_once);
            }
        }
        let mut longest: FxHashMap<_, Nanos> = FxHashMap::default();
        for (id, &aggregate) in &folding.threads {
            let Some(thread) = self.threads.get(id.index()) else { continue };
            let ns = longest.entry((thread.process, aggregate)).or_default();
            *ns = thread.analysed.figures().elapsed_ns.max(*ns);
        }
        for ((_, aggregate), ns) in
            longest.into_iter().filter(|(key, _)| folding.processes.contains_key(&key.0))
        {
            add(&mut self.thread(aggregate, definitions).aggregate.get_or_insert_default().processes_ns, ns);
        }
        for (id, &aggregate) in &folding.threads {
            let thread = std::mem::take(grown(&mut self.threads, id.index()));
            // A thread that runs an exec goes on in the next program, where it is counted.
            let is_counted = thread.life.is_some() && !plan.superseded.contains(&thread.process);
            let sums = self.thread(aggregate, definitions);
            sums.aggregate.get_or_insert_default().threads += if is_counted { thread.count() } else { 0 };
            sums.analysed.folded.get_or_insert_default().merge(&thread.analysed.figures());
            sums.merge(thread);
        }
        for Analysed { preempted, .. } in self.threads.iter_mut().map(|it| &mut it.analysed) {
            rekey(preempted, |holder| folding.thread(holder), add_pair);
        }
        folding.processes.keys().for_each(|id| *grown(&mut self.phases, id.index()) = Phase::default());
        let rename = |(waiter, cause)| Some((folding.process(waiter), folding.process(cause)));
        self.message_waits.rekey(rename, add);
    }

    /// For the working threads of each process that `plan` touches, and for its others: their aggregate, and
    /// the most that were alive at once. Folding loses the lives that this follows from.
    fn concurrency(&self, plan: &Plan) -> FxHashMap<(ProcessId, bool), (ThreadId, u32)> {
        let class = |thread: &ThreadUsage| (thread.process, thread.works);
        let mut classes: FxHashMap<_, (ThreadId, Vec<_>)> = FxHashMap::default();
        for (id, &aggregate) in &plan.folding.threads {
            if let Some(thread) = self.threads.get(id.index()).filter(|thread| thread.life.is_some()) {
                classes.entry(class(thread)).or_default().0 = aggregate;
            }
        }
        for thread in &self.threads {
            classes.entry(class(thread)).and_modify(|(_, threads)| threads.push(thread));
        }
        let counted = classes.into_iter();
        counted.map(|(class, (id, threads))| (class, (id, most_at_once(threads.into_iter())))).collect()
    }
}

impl ThreadUsage {
    fn merge(&mut self, more: Self) {
        self.life = self.life.into_iter().chain(more.life).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        self.works |= more.works;
        add(&mut self.on_cpu_ns, more.on_cpu_ns);
        add(&mut self.runnable_ns, more.runnable_ns);
        add(&mut self.blocked_ns, more.blocked_ns);
        add(&mut self.storage_ns, more.storage_ns);
        add(&mut self.held_up_ns, more.held_up_ns);
        add(&mut self.unseen_ns, more.unseen_ns);
        add(&mut self.interrupt_ns, more.interrupt_ns);
        add(&mut self.minor_faults, more.minor_faults);
        add(&mut self.major_faults, more.major_faults);
        add(&mut self.library_calls, more.library_calls);
        add(&mut self.migrations, more.migrations);
        add(&mut self.migration_ns, more.migration_ns);
        self.syscalls.absorb(more.syscalls, Some, add_pair);
        self.analysed.merge(more.analysed);
    }
}

impl Analysed {
    fn translated(self, ids: &Translation) -> Self {
        Self {
            interrupt_ns: renamed(self.interrupt_ns, |name| ids.id(name)),
            preempted: renamed(self.preempted, |holder| ids.id(holder)),
            blocked: renamed(self.blocked, |syscall| ids.id(syscall)),
            on_storage: renamed(self.on_storage, |syscall| ids.id(syscall)),
            brief_waits: renamed(self.brief_waits, |function| ids.id(function)),
            ..self
        }
    }

    fn merge(&mut self, more: Self) {
        more.time.iter().for_each(|(api, ns)| add(&mut self.time[api], *ns));
        more.waits.iter().for_each(|(api, ns)| add(&mut self.waits[api], *ns));
        add(&mut self.hidden_ns, more.hidden_ns);
        merge_maps(&mut self.interrupt_ns, more.interrupt_ns, add);
        merge_maps(&mut self.preempted, more.preempted, add_pair);
        merge_maps(&mut self.on_storage, more.on_storage, add);
        merge_maps(&mut self.brief_waits, more.brief_waits, add);
        merge_maps(&mut self.blocked, more.blocked, |sums, (count, asleep_ns, stalled_ns)| {
            add(&mut sums.0, count);
            add(&mut sums.1, asleep_ns);
            add(&mut sums.2, stalled_ns);
        });
        more.first_receive_ns.into_iter().for_each(|ns| add(self.first_receive_ns.get_or_insert(0), ns));
    }
}
