//! Follows each thread's scheduler state, and who holds the CPU that it waits for.

use weft_proto::{Definitions, HostId, NameId, Nanos, State, ThreadId};

use super::threads::Thread;
use super::{Local, Peers};
use crate::output::{Point, Sched};

#[derive(Default)]
pub(crate) struct Cpu {
    pub holder: ThreadId,
    waiting: Vec<ThreadId>,
}

impl<P: Peers> Local<P> {
    pub(crate) fn leave_cpu(&mut self, id: ThreadId) {
        let thread = &mut self.threads[id.index()];
        if let (Some(cpu), Sched::Runnable(_)) = (thread.cpu.take(), thread.sched) {
            self.cpus.entry((thread.host, cpu)).or_default().waiting.retain(|&other| other != id);
        }
    }

    /// Moves a thread into `state`. If its last state was not known, this change shows that it was `was`.
    pub(crate) fn schedule(&mut self, id: ThreadId, time: Nanos, was: Sched, state: State, cpu: Option<u32>) {
        let thread = &mut self.threads[id.index()];
        if thread.sched == Sched::Unknown {
            thread.sched = was;
        }
        self.cut_slice(id, time);
        self.leave_cpu(id);
        let thread = &mut self.threads[id.index()];
        thread.cpu = cpu;
        let cpu = cpu.map(|cpu| self.cpus.entry((thread.host, cpu)).or_default());
        thread.sched = match (state, cpu) {
            (State::Running, cpu) => {
                cpu.into_iter().for_each(|cpu| cpu.holder = id);
                Sched::Running
            }
            (State::Runnable, Some(cpu)) => {
                cpu.waiting.push(id);
                Sched::Runnable(if cpu.holder == id { ThreadId::NONE } else { cpu.holder })
            }
            (State::Runnable, None) => Sched::Runnable(ThreadId::NONE),
            (State::Sleeping, _) => Sched::Asleep,
            (State::Uninterruptible, _) => Sched::Stalled,
            (State::Unknown | State::Dead, _) => Sched::Unknown,
        };
    }

    /// If another thread than `holder` was thought to have the CPU, the kernel has hidden when that one left it.
    fn lose_holder(&mut self, time: Nanos, at: (HostId, u32), holder: ThreadId) {
        let Some(id) = self.cpus.get(&at).map(|cpu| cpu.holder).filter(|id| *id != holder) else { return };
        let is_running = |it: &&mut Thread| (it.sched, it.cpu) == (Sched::Running, Some(at.1));
        if let Some(thread) = self.threads.get_mut(id.index()).filter(is_running) {
            (thread.sched, thread.cpu) = (Sched::Unknown, None);
            self.cut_slice(id, time);
        }
    }

    /// The thread `id` is first seen on a CPU. Its holder has left, unless that is the program which `id` has replaced.
    pub(crate) fn displace_holder(
        &mut self,
        time: Nanos,
        at: (HostId, u32),
        id: ThreadId,
        definitions: &Definitions,
    ) {
        let pid = |id| definitions.processes[definitions.process_of(id)].pid;
        if self.cpus.get(&at).is_some_and(|cpu| pid(cpu.holder) != pid(id)) {
            self.lose_holder(time, at, id);
        }
    }

    pub(crate) fn switch(
        &mut self,
        time: Nanos,
        at: (HostId, u32),
        prev: ThreadId,
        state: State,
        next: ThreadId,
        definitions: &Definitions,
    ) {
        if definitions.hosts[at.0].wakes {
            self.lose_holder(time, at, prev);
            // It may have left another CPU unseen, and then has not run there since.
            let elsewhere = self.threads.get(next.index()).and_then(|it| it.cpu).filter(|cpu| *cpu != at.1);
            if let Some(cpu) =
                elsewhere.filter(|cpu| self.cpus.get(&(at.0, *cpu)).is_some_and(|it| it.holder == next))
            {
                self.lose_holder(time, (at.0, cpu), ThreadId::NONE);
            }
        }
        if self.admit(next, time, false, definitions) {
            let was =
                if definitions.hosts[at.0].wakes { Sched::Runnable(ThreadId::NONE) } else { Sched::Unknown };
            self.schedule(next, time, was, State::Running, Some(at.1));
            self.resume(next, time, !prev.is_some(), definitions);
            let pid = |id| definitions.processes[definitions.process_of(id)].pid;
            let is_exec =
                definitions.process_of(prev) != definitions.process_of(next) && pid(prev) == pid(next);
            if state == State::Dead && is_exec {
                self.start(next, Point { time, thread: prev });
            }
        }
        let cpu = self.cpus.entry(at).or_default();
        cpu.holder = next;
        let waiting = std::mem::take(&mut cpu.waiting);
        for &id in &waiting {
            self.cut_slice(id, time);
            self.threads[id.index()].sched = Sched::Runnable(next);
        }
        self.cpus.entry(at).or_default().waiting = waiting;
        if prev != next && self.admit(prev, time, false, definitions) {
            self.schedule(prev, time, Sched::Running, state, Some(at.1));
            if state == State::Dead {
                self.end_thread(prev, time, definitions);
            }
        }
    }

    pub(crate) fn wake(&mut self, time: Nanos, id: ThreadId, cpu: u32, definitions: &Definitions) {
        // A thread can be woken before it has left its CPU.
        if self.admit(id, time, false, definitions) && self.threads[id.index()].sched != Sched::Running {
            self.schedule(id, time, Sched::Asleep, State::Runnable, Some(cpu));
        }
    }

    pub(crate) fn interrupt(&mut self, time: Nanos, at: (HostId, u32), name: NameId, span: Nanos) {
        let Some(id) = self.cpus.get(&at).map(|cpu| cpu.holder) else { return };
        if let Some(thread) = self.threads.get(id.index())
            && (thread.sched, thread.cpu) == (Sched::Running, Some(at.1))
        {
            let scope = thread.scope();
            self.cut_slice(id, time.saturating_sub(span));
            self.cut_as(id, time, scope, Sched::Interrupted(name));
        }
    }
}
