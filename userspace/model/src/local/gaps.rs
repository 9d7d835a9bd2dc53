//! Tracks gaps, the spans in which events were lost or thinned, so that no result rests on one.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use weft_proto::schema::Thinning;
use weft_proto::*;

use super::{Local, Peers};
use crate::output::{Sched, Scope};

/// A bit for each runtime's API.
fn all_runtimes() -> u32 {
    Api::all().filter(|api| api.is_runtime()).fold(0, |bits, api| bits | 1 << api as u32)
}

/// One bit for each API whose waits a thinning hides.
fn hidden_apis(thinning: &Thinning, definitions: &Definitions) -> u32 {
    let functions = thinning.functions.iter().map(|&id| &definitions.functions[FunctionId(id)]);
    // Unseen locks hide their own waits, but leave those at barriers and for messages as they are.
    let harmless = |role| {
        use Role::*;
        matches!(role, Other | Poll | WorkShare | TaskCreate | LockAcquire | LockRelease)
    };
    let bits =
        functions.filter(|function| !harmless(function.role())).map(|function| 1 << function.api() as u32);
    if thinning.functions.is_empty() {
        all_runtimes()
    } else {
        bits.fold(0, |all, bit| all | bit) & all_runtimes()
    }
}

/// Whether a thinning drops calls that can wait, so that its span is not analysed.
pub fn hides_waits(thinning: &Thinning, definitions: &Definitions) -> bool {
    hidden_apis(thinning, definitions) != 0
}

/// The start or end of a gap.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Edge {
    time: Nanos,
    ends: bool,
    host: HostId,
    /// None for all of the host's.
    process: ProcessId,
    apis: u32,
    /// The kernel's records were lost: scheduler events, and the calls that uprobes saw.
    kernel: bool,
}

#[derive(Default)]
pub(crate) struct Gaps {
    edges: BinaryHeap<Reverse<Edge>>,
    thinnings: usize,
    /// The processes that each open gap hides calls of.
    open: Vec<(Edge, Vec<ProcessId>)>,
}

impl Gaps {
    fn add(&mut self, from: Edge, to: Option<Nanos>) {
        self.edges.push(Reverse(from));
        self.edges.extend(to.map(|to| Reverse(Edge { time: to.max(from.time), ends: true, ..from })));
    }

    /// A `Lost` event follows its gap, so the gap can be kept clear only if it is announced.
    pub fn announce(&mut self, event: &Event, span: Nanos, definitions: &Definitions) {
        let (time, process) = (event.time.saturating_sub(span), definitions.process_of(event.thread));
        let kernel = !event.thread.is_some();
        self.add(
            Edge { time, ends: false, host: event.host, process, apis: all_runtimes(), kernel },
            Some(event.time),
        );
    }

    /// The processes that have a gap still to open or close.
    pub fn awaited_processes(&self) -> impl Iterator<Item = ProcessId> {
        self.edges.iter().map(|edge| edge.0.process)
    }

    pub fn fold(&mut self, folding: &Folding, definitions: &Definitions) {
        let is_kept = |process: &ProcessId| !folding.processes.contains_key(process);
        self.open.retain(|(edge, _)| is_kept(&edge.process));
        self.open.iter_mut().for_each(|(_, processes)| processes.retain(is_kept));
        self.thinnings = definitions.thinnings.len();
    }

    #[inline]
    pub fn is_due(&self, now: Nanos, definitions: &Definitions) -> bool {
        self.thinnings != definitions.thinnings.len()
            || self.edges.peek().is_some_and(|edge| edge.0.time <= now)
    }

    /// Whether any gap is open, or opens by `time`.
    #[inline]
    pub fn is_near(&self, time: Nanos, definitions: &Definitions) -> bool {
        !self.open.is_empty() || self.is_due(time, definitions)
    }
}

fn kernel_traced(host: HostId, definitions: &Definitions) -> impl Iterator<Item = (ProcessId, bool)> {
    let processes =
        definitions.processes.iter().filter(move |(_, process)| process.host_id() == host && process.traced);
    processes.map(|(id, process)| (id, process.lane() == Lane::Uprobe))
}

impl<P: Peers> Local<P> {
    /// Opens and closes the gaps up to `now`.
    #[cold]
    pub(crate) fn cross_edges(&mut self, now: Nanos, definitions: &Definitions) {
        for thinning in definitions.thinnings.iter().skip(self.gaps.thinnings) {
            let process = thinning.process_id();
            let host =
                if process.is_some() { definitions.processes[process].host_id() } else { thinning.host_id() };
            let (shift, apis) = (definitions.shift(host), hidden_apis(thinning, definitions));
            let edge =
                Edge { time: shift.apply(thinning.from_ns), ends: false, host, process, apis, kernel: false };
            let polls_mpi = |&id: &u32| {
                let function = &definitions.functions[FunctionId(id)];
                (function.api(), function.role()) == (Api::Mpi, Role::Poll)
            };
            if apis != 0 || thinning.functions.iter().any(polls_mpi) {
                self.gaps.add(edge, (thinning.to_ns != 0).then(|| shift.apply(thinning.to_ns)));
            }
        }
        self.gaps.thinnings = definitions.thinnings.len();
        while let Some(&Reverse(edge)) = self.gaps.edges.peek().filter(|edge| edge.0.time <= now) {
            self.gaps.edges.pop();
            self.cross(edge, definitions);
        }
    }

    fn cross(&mut self, edge: Edge, definitions: &Definitions) {
        let time = edge.time;
        if edge.kernel {
            for (process, _) in kernel_traced(edge.host, definitions) {
                self.threads_of(process).into_iter().for_each(|id| self.cut_slice(id, time));
            }
            let sched_gaps = crate::grown(&mut self.sched_gaps, edge.host.index());
            *sched_gaps = if edge.ends { sched_gaps.saturating_sub(1) } else { *sched_gaps + 1 };
        }
        let like = |(other, _): &(Edge, _)| Edge { time, ends: true, ..*other } == edge;
        let processes = match self.gaps.open.iter().position(like) {
            Some(index) => self.gaps.open.swap_remove(index).1,
            None if edge.ends => return,
            None if edge.process.is_some() => vec![edge.process],
            None => {
                let hit = kernel_traced(edge.host, definitions).filter(|&(_, probed)| probed || !edge.kernel);
                hit.map(|(id, _)| id).collect()
            }
        };
        for &id in &processes {
            for thread in self.threads_of(id).into_iter().filter(|_| edge.apis != 0) {
                self.cut_slice(thread, time);
                self.end_idle(thread, time);
                let thread = &mut self.threads[thread.index()];
                thread.frames.iter_mut().for_each(|frame| frame.partial = true);
                (thread.idle, thread.polling, thread.lost) = (None, None, true);
            }
            let process = crate::grown(&mut self.processes, id.index());
            process.begun = process.begun.filter(|_| edge.apis == 0);
            for api in Api::all().filter(|&api| edge.apis >> api as u32 & 1 == 1) {
                let gaps = &mut process.api_gaps[api];
                *gaps = if edge.ends { *gaps - 1 } else { *gaps + 1 };
            }
            process.gaps = process.api_gaps.iter().map(|(_, gaps)| gaps).sum();
            // Unseen polls complete requests, so they too leave the matching in doubt.
            if edge.apis == 0 || edge.apis >> Api::Mpi as u32 & 1 == 1 {
                self.lose_messages(id, definitions);
            }
        }
        if !edge.ends {
            self.gaps.open.push((edge, processes));
        }
    }

    /// Handles a `Lost` event, whether or not it was announced.
    pub(crate) fn lose(&mut self, event: &Event, span: Nanos, definitions: &Definitions) {
        if event.thread.is_some() {
            self.lose_calls(event.thread, event.time, span, definitions);
            return self.lose_messages(definitions.process_of(event.thread), definitions);
        }
        for (process, probed) in kernel_traced(event.host, definitions) {
            for id in self.threads_of(process) {
                self.cut_slice(id, event.time.saturating_sub(span));
                self.end_syscall(id, event.time.saturating_sub(span), true, false);
                self.leave_cpu(id);
                self.threads[id.index()].sched = Sched::Unknown;
                if probed {
                    self.lose_calls(id, event.time, span, definitions);
                }
                self.cut_slice(id, event.time);
            }
            if probed {
                self.lose_messages(process, definitions);
            }
        }
    }

    fn lose_calls(&mut self, id: ThreadId, time: Nanos, span: Nanos, definitions: &Definitions) {
        self.cut_slice(id, time.saturating_sub(span));
        self.cut_as(id, time, Scope::Unknown, self.threads[id.index()].sched);
        self.abandon_frames(id, 0, time.saturating_sub(span), definitions);
        let thread = &mut self.threads[id.index()];
        (thread.idle, thread.polling, thread.lost) = (None, None, true);
        self.process_mut(id).begun = None;
    }
}
