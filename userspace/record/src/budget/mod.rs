//! One budget for every source of cost: charges each thread, carries out the ledger's orders, and writes down what
//! they left out.

mod ledger;
mod load;

use std::ops::Range;

use rustc_hash::FxHashMap;
use weft_apis::Api;
use weft_decode::Context;
use weft_proto::{Lane, Nanos, Outcome, ProcessId, schema};
use weft_wire::buffer::budget_bit;
use weft_wire::layout;
use weft_wire::raw::Record;

pub use self::ledger::Cost;
use self::ledger::{Ledger, Order};
use self::load::Load;
use crate::probes::{Class, Group, ProbeManager};
use crate::recording::Recording;
use crate::sources::{Pause, Sources};
use crate::table::{CostAccount, Process, ProcessTable, Thread};
use crate::{Options, clock};

/// The account of the whole machine. Where threads outnumber CPUs, no one of them shows what all of them cost.
const MACHINE: u32 = 0;
/// Unless the user sets a budget, system calls get this share of a busy machine while no process's details are read.
const ANONYMOUS_SHARE: f64 = 0.0025;
/// The APIs whose wrappers can do with counting. The OpenCL layer has to see every call.
const COUNTABLE: [Api; 2] = [Api::Mpi, Api::OpenMp];
/// The recorder is woken at a quarter. If it finds a buffer this full, it is falling behind.
const CROWDED: f32 = 0.3;
/// This many system calls in a round take room that the scheduler's events may need.
const FLOOD: u64 = 2000;

/// What the budget acts on.
pub struct Parts<'a> {
    pub recording: &'a mut Recording,
    pub table: &'a mut ProcessTable,
    pub sources: &'a mut Sources,
    pub probes: &'a mut ProbeManager,
}

pub struct Budget {
    ledger: Option<Ledger>,
    share: f64,
    is_users_choice: bool,
    /// No process's details are read, and the user set no budget.
    is_anonymous: bool,
    load: Load,
    cpus: f64,
    user_functions: usize,
    /// How many system calls this round has had.
    syscalls: u64,
    /// Each source's present or last gap. Its records from then do not count: probes go and come a little at a time.
    gaps: FxHashMap<Cost, Range<Nanos>>,
}

impl CostAccount for Budget {
    fn hides_syscalls(&self, time: Nanos) -> bool {
        self.hides(Cost::Syscalls, time)
    }

    fn charge_syscall(&mut self, thread: &mut Thread, ns: Nanos) {
        self.charge(thread, Cost::Syscalls, ns);
    }

    fn count_syscall(&mut self, thread: &Thread, uses_file: bool) {
        let is_tight = self.is_tight();
        if let Some(ledger) = &mut self.ledger {
            ledger.count_syscall(thread.about.tid, uses_file);
            // Files that have no names are not worth a longer advance.
            ledger.count_syscall(MACHINE, uses_file && !is_tight);
            self.syscalls += 1;
        }
    }

    fn charge_sample(&mut self, thread: &mut Thread, ns: Nanos) {
        self.charge(thread, Cost::Samples, ns);
    }
}

impl Budget {
    pub fn new(options: &Options, cpus: usize) -> Self {
        Self {
            ledger: options.budget.map(|share| Ledger::new(share, options.budget_wrappers, clock::now())),
            share: options.budget.unwrap_or(0.0),
            is_users_choice: options.budget_wrappers,
            is_anonymous: false,
            load: Load::default(),
            cpus: cpus.max(1) as f64,
            user_functions: options.functions.len(),
            syscalls: 0,
            gaps: FxHashMap::default(),
        }
    }

    /// Charges `thread` for what it has been cost.
    pub fn charge(&mut self, thread: &mut Thread, cost: Cost, ns: Nanos) {
        thread.overhead_ns = thread.overhead_ns.saturating_add(ns);
        let weight = self.share / self.machine_share();
        if let Some(ledger) = &mut self.ledger {
            ledger.charge(thread.about.tid, cost, ns as f64);
            if cost == Cost::Syscalls {
                ledger.charge(MACHINE, cost, ns as f64 * weight / self.cpus);
            }
        }
    }

    /// Whether the machine's account has only [`ANONYMOUS_SHARE`].
    fn is_tight(&self) -> bool {
        self.is_anonymous && self.load.is_busy
    }

    fn machine_share(&self) -> f64 {
        if self.is_tight() { ANONYMOUS_SHARE } else { self.share }
    }

    /// Says whether there is a process whose details are read. Its system calls return at once.
    pub fn set_subject(&mut self, has_subject: bool) {
        let was_anonymous = std::mem::replace(&mut self.is_anonymous, !has_subject && !self.is_users_choice);
        if let Some(ledger) = self.ledger.as_mut().filter(|_| was_anonymous && has_subject) {
            ledger.forgive_syscalls(MACHINE);
        }
    }

    /// Whether `cost` was away at `time`.
    pub fn hides(&self, cost: Cost, time: Nanos) -> bool {
        self.gaps.get(&cost).is_some_and(|gap| gap.contains(&time))
    }

    /// Charges a uprobe's record to its thread, at `probe_ns` a call. Returns whether to decode it.
    pub fn admit(&mut self, thread: &mut Thread, record: &Record, probe_ns: Nanos) -> bool {
        let cost = Cost::Uprobes(Class::of(record.head.function));
        match record.head.kind {
            layout::STACK => return true,
            layout::ENTER => self.charge(thread, cost, probe_ns),
            layout::BINDING => self.charge(thread, cost, probe_ns / 2),
            _ => {}
        }
        !self.hides(cost, record.time)
    }

    /// What a thread's buffer is to be told now.
    pub fn control(&self) -> u32 {
        if self.hides(Cost::Wrappers, Nanos::MAX - 1) { COUNTABLE.map(budget_bit).iter().sum() } else { 0 }
    }

    /// Settles the accounts up to the round at `now`, in which the kernel's fullest buffer was `fill`.
    pub fn enforce(&mut self, parts: &mut Parts, now: Nanos, fill: f32) {
        for process in parts.table.all_mut().filter(|process| !process.buffers.is_empty()) {
            for thread in process.threads.values_mut().filter(|thread| thread.unbilled > 0) {
                let spent = std::mem::take(&mut thread.unbilled);
                self.charge(thread, Cost::Wrappers, spent);
            }
        }
        let Some(ledger) = &mut self.ledger else { return };
        if self.is_anonymous {
            self.load.update(now, self.cpus);
        }
        let mut orders = ledger.settle(now);
        if std::mem::take(&mut self.syscalls) > FLOOD && fill > CROWDED {
            orders.extend(ledger.shed(Cost::Syscalls, now));
        }
        for order in orders {
            tracing::info!(?order, "keeping to the budget");
            match order {
                Order::Drop(cost) | Order::Suspend(cost) if self.hides(cost, now) => {}
                Order::Drop(cost) | Order::Suspend(cost) => self.suspend(parts, cost, now),
                Order::Resume(cost) => self.resume(parts, cost),
            }
        }
    }

    fn suspend(&mut self, parts: &mut Parts, cost: Cost, now: Nanos) {
        self.gaps.insert(cost, now..Nanos::MAX);
        match cost {
            Cost::Uprobes(class) => {
                parts.probes.suspend(class);
                let probed = parts.table.all_mut().filter(|process| process.calls.used_uprobes);
                probed.for_each(|process| cut_calls(parts.recording, process, class, now));
                if class.group == Group::Poll {
                    self.write_thinning(parts.recording, cost, ProcessId::NONE, now..0);
                }
            }
            Cost::Wrappers => self.tell_buffers(parts.table),
            Cost::Syscalls => {
                parts.sources.kernel.iter_mut().for_each(|kernel| kernel.detach_syscalls());
                let threads = parts.table.all_mut().flat_map(|process| process.threads.values_mut());
                threads.for_each(|thread| thread.lose_sight_of_syscall(&mut parts.recording.out, now));
                // Now, so that a file that is cut says so too.
                self.write_omission(parts.recording, cost, now..0);
            }
            Cost::Samples => {
                parts.sources.pause_sampling(Pause::Budget, true);
                self.write_omission(parts.recording, cost, now..0);
            }
        }
    }

    fn resume(&mut self, parts: &mut Parts, cost: Cost) {
        match cost {
            Cost::Uprobes(class) => parts.probes.resume(parts.sources, class),
            Cost::Syscalls
                if parts.sources.kernel.as_mut().is_none_or(|kernel| kernel.attach_syscalls().is_err()) =>
            {
                return;
            }
            Cost::Samples => parts.sources.pause_sampling(Pause::Budget, false),
            Cost::Syscalls | Cost::Wrappers => {}
        }
        let Some(gap) = self.gaps.get_mut(&cost) else { return };
        gap.end = clock::now();
        let gap = gap.clone();
        match cost {
            Cost::Syscalls | Cost::Samples => self.write_omission(parts.recording, cost, gap),
            _ => {
                self.tell_buffers(parts.table);
                for process in parts.table.all_mut().filter(|process| is_thinned(process, cost)) {
                    // A thread may be a little behind in taking its order.
                    self.write_thinning(parts.recording, cost, process.id(), gap.start..clock::now());
                }
            }
        }
    }

    fn tell_buffers(&self, table: &mut ProcessTable) {
        table.all_mut().flat_map(|process| &process.buffers).for_each(|buffer| buffer.order(self.control()));
    }

    /// Writes what the gaps that are still open have left out of a process that ends at `end`.
    pub fn release(&self, recording: &mut Recording, process: &Process, end: Nanos) {
        for (&cost, gap) in self.gaps.iter().filter(|(_, gap)| gap.end == Nanos::MAX && gap.start < end) {
            if is_thinned(process, cost) {
                self.write_thinning(recording, cost, process.id(), gap.start..end);
            }
        }
    }

    /// Whether it has ever left anything out.
    pub fn has_thinned(&self) -> bool {
        !self.gaps.is_empty()
    }

    fn reason(&self, recording: &mut Recording, name: &str, what: &str, remedy: &str) -> String {
        let reason = format!("{what} to keep within the {}% budget", (self.machine_share() * 100.0) as f32);
        recording.out.tell(format!("{name} were {reason}. `--budget off` keeps {remedy}."));
        reason
    }

    fn write_omission(&self, recording: &mut Recording, cost: Cost, span: Range<Nanos>) {
        let (name, what, api) = match cost {
            Cost::Syscalls => {
                ("System calls", "left out at times, unless they slept,", weft_proto::Api::Syscall)
            }
            _ => ("Stack samples", "taken in windows", weft_proto::Api::Unknown),
        };
        let (reason, name, api) = (self.reason(recording, name, what, "them all"), name.into(), api.into());
        recording.out.writer.define(schema::Omission {
            host: 1,
            name,
            reason,
            api,
            from_ns: span.start,
            to_ns: span.end,
        });
    }

    fn write_thinning(&self, recording: &mut Recording, cost: Cost, process: ProcessId, span: Range<Nanos>) {
        let rows = weft_apis::functions();
        let is_member = |&id: &u16| match cost {
            Cost::Uprobes(class) => Class::of(id) == class,
            _ => rows
                .get(usize::from(id))
                .is_some_and(|row| COUNTABLE.contains(&row.api()) && !row.is_structural()),
        };
        let members = (0..(rows.len() + self.user_functions) as u16).filter(is_member);
        let functions = members.map(|id| recording.out.function(id).0).collect();
        let (name, what, remedy) = match cost {
            Cost::Uprobes(class) => {
                let what = if class.group == Group::Poll { "dropped" } else { "traced in windows" };
                (class.name(), what, "every call, and the inline lane makes them cheap")
            }
            _ => (
                "MPI and OpenMP calls".into(),
                "traced in windows, and only counted in between,",
                "every call",
            ),
        };
        let (reason, from_ns, to_ns) = (self.reason(recording, &name, what, remedy), span.start, span.end);
        let (host, process) = (1, process.0);
        let thinning =
            schema::Thinning { host, process, functions, from_ns, to_ns, name, reason, ..Default::default() };
        recording.out.writer.define(thinning);
    }
}

/// Whether the windows of `cost` are written for each process, and `process` is one of those.
fn is_thinned(process: &Process, cost: Cost) -> bool {
    match cost {
        Cost::Uprobes(class) => process.calls.used_uprobes && class.group != Group::Poll,
        Cost::Wrappers => process.calls.inline_apis.iter().any(|api| COUNTABLE.contains(api)),
        Cost::Syscalls | Cost::Samples => false,
    }
}

/// Ends the open calls of `class`, whose exits will not be seen.
fn cut_calls(Recording { out, clock, .. }: &mut Recording, process: &mut Process, class: Class, time: Nanos) {
    for thread in process.threads.values_mut() {
        if let Some(depth) = thread.calls.depth_of(|function| Class::of(function) == class) {
            let cx = &mut Context { out, streams: &mut thread.streams, clock, lane: Lane::Uprobe };
            process.calls.close_down_to(depth, &mut thread.calls, cx, time, Outcome::Unseen);
        }
    }
    if class.group == Group::Main {
        process.calls.forget_handles();
    }
}
