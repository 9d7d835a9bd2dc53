//! What the kernel reports of one thread: its system calls and its stacks.

use weft_decode::{Context, Output, Progress, StackOrigin};
use weft_proto::{Kind, Lane, Nanos, State, StreamKind};
use weft_wire::layout::{self, STACK_BYTES};
use weft_wire::raw::{Head, Record};

use super::CostAccount;
use super::buffers::Until;
use super::process::{CountedSyscalls, Syscall};
use super::{ProcessTable, Thread};
use crate::procfs;
use crate::recording::Recording;
use crate::sources::kernel::{KernelSymbols, SyscallCosts};
use crate::sources::queue::{self, Queue};

impl ProcessTable {
    /// A thread of a traced process, which is added if its start was not seen.
    pub fn thread(&mut self, out: &mut Output, (pid, tid): (u32, u32), time: Nanos) -> Option<&mut Thread> {
        let process = self.processes.get_mut(&pid)?;
        if !process.threads.contains_key(&tid) {
            let stat = procfs::Stat::read(pid, tid)
                .filter(|stat| stat.state != State::Dead && !self.bystanders.is_leaving(tid))?;
            process.add_thread(out, tid, stat.name, time, (State::Unknown, 0)).faults = stat.faults;
        }
        process.threads.get_mut(&tid)
    }

    /// Adds the threads that an adopted process has at `time`, with where each is sleeping.
    pub fn adopt_threads(&mut self, recording: &mut Recording, pid: u32, time: Nanos) {
        let own_cpu = rustix::thread::sched_getcpu() as u32;
        let mut stacks = Queue::default();
        let Some(process) = self.processes.get_mut(&pid) else { return };
        process.earlier_cpu_ns = if process.was_running { procfs::cpu_time(pid) } else { None };
        let (was_running, reads_stacks) = (process.was_running, process.was_running && process.is_detailed);
        for (tid, stat) in
            procfs::tids(pid).into_iter().filter_map(|tid| Some((tid, procfs::Stat::read(pid, tid)?)))
        {
            // The kernel shows a thread that waits for a CPU as running. On this CPU weft runs, and on another at most one.
            let waits = stat.state == State::Running
                && (stat.cpu == own_cpu && pid != std::process::id()
                    || self.adopted_on.insert(stat.cpu, time) == Some(time));
            let state = if waits { State::Runnable } else { stat.state };
            if state == State::Dead {
                continue;
            }
            let thread = process.add_thread(&mut recording.out, tid, stat.name, time, (state, stat.cpu));
            (thread.faults, thread.calls.has_history) = (stat.faults, !was_running);
            if let Some((sp, ip)) = reads_stacks.then(|| procfs::sleep_point(pid, tid)).flatten() {
                let stack = procfs::memory(pid, sp, STACK_BYTES);
                let head = Head::new(layout::STACK, layout::STACK_OF_SLEEP, 0);
                stacks.push(queue::ids(pid, tid), head, time, &[ip, sp, 0, 0, 0, stack.len() as u64], &stack);
            }
        }
        stacks
            .records()
            .for_each(|(ids, record)| on_stack(self, recording, queue::split(ids), &record, false));
    }
}

/// The entry or the exit of a system call.
pub fn on_syscall(
    table: &mut ProcessTable,
    Recording { out, .. }: &mut Recording,
    budget: &mut impl CostAccount,
    (pid, tid): (u32, u32),
    record: &Record,
    costs: SyscallCosts,
) {
    let (time, is_hidden) = (record.time, budget.hides_syscalls(record.time));
    table.thread(out, (pid, tid), time);
    let Some(process) = table.processes.get_mut(&pid) else { return };
    let Some(thread) = process.threads.get_mut(&tid) else { return };
    thread.seen_running(out, record);
    if record.head.kind == layout::SYSCALL_EXIT {
        let uses_file = record.head.extra != layout::CALL_OTHER && thread.syscall.is_some();
        budget.count_syscall(thread, uses_file);
        if uses_file {
            budget.charge_syscall(thread, costs.file_ns);
            table.files.accessed(out, thread, record, process.is_detailed);
        }
        return thread.end_syscall(out, time, record.word(0) as i64);
    }
    budget.charge_syscall(thread, costs.logged_ns);
    if !is_hidden {
        let function = out.syscall(record.head.function);
        thread.syscall = Some(Syscall { function, ends_on_waking: false });
        thread.emit(out, time, Kind::SyscallEnter { function });
    }
}

/// System calls that the kernel has counted, each of which has cost its thread `cost_ns`.
pub fn on_counted_syscalls(
    table: &mut ProcessTable,
    Recording { out, .. }: &mut Recording,
    budget: &mut impl CostAccount,
    ids: (u32, u32),
    record: &Record,
    cost_ns: Nanos,
) {
    let Some(thread) = table.thread(out, ids, record.time) else { return };
    for &word in record.body.iter().filter(|word| **word != 0) {
        let (count, function) = (word >> 16, out.syscall(word as u16));
        budget.charge_syscall(thread, cost_ns.saturating_mul(count));
        match thread.counted.iter_mut().find(|it| it.function == function) {
            _ if budget.hides_syscalls(record.time) => {}
            Some(known) => known.count += count,
            None => thread.counted.push(CountedSyscalls { function, count, since: record.time }),
        }
    }
}

/// The kernel's part of the stack that follows.
pub fn on_kernel_stack(
    table: &mut ProcessTable,
    Recording { out, shared, kernel_frames, .. }: &mut Recording,
    ids: (u32, u32),
    record: &Record,
    symbols: &KernelSymbols,
) {
    let Some(thread) = table.thread(out, ids, record.time) else { return };
    let stack =
        kernel_frames.stack(&mut shared.code, out, record.body, |address| symbols.function_at(address));
    thread.sites.add_kernel_stack(stack, record.time);
}

/// A handler that reports a fault raises its signal again within this time.
const HANDLER_NS: Nanos = 2_000_000_000;

/// A sample, or the stack of a site, an allocation or a signal. With `syscalls_hidden`, being in the kernel says nothing of page faults.
pub fn on_stack(
    table: &mut ProcessTable,
    recording: &mut Recording,
    (pid, tid): (u32, u32),
    record: &Record,
    syscalls_hidden: bool,
) {
    let time = record.time;
    let Some(has_history) = table.thread(&mut recording.out, (pid, tid), time).map(|it| it.calls.has_history)
    else {
        return;
    };
    // During an exec, the stack and the modules are of different programs.
    let Some(process) = table.get_mut(pid).filter(|it| it.is_detailed && it.next_image.is_none()) else {
        return;
    };
    // A call that is in a buffer must not be taken for one that began before the recording.
    if !has_history {
        process.drain(recording, Until::Each(Progress::Closed));
    }
    let (Some(thread), calls) = (process.threads.get_mut(&tid), &mut process.calls) else { return };
    let Recording { out, shared, clock, host, counters, .. } = recording;
    let counter = counters
        .get(usize::from(record.head.function))
        .filter(|_| record.head.extra == queue::STACK_OF_COUNT);
    let origin = match counter {
        Some(name) if name != weft_proto::PAGE_FAULTS => StackOrigin::Counter,
        Some(_) => StackOrigin::Fault,
        _ if record.head.extra == queue::STACK_OF_SAMPLE => StackOrigin::Timer,
        _ if record.head.extra == queue::STACK_OF_KERNEL_SAMPLE
            && !syscalls_hidden
            && host.syscalls
            && thread.syscall.is_none() =>
        {
            StackOrigin::Fault
        }
        _ => StackOrigin::Kernel,
    };
    let mut stack = calls.stack_of(&mut shared.code, out, &thread.calls, record, origin);
    if let Some(name) = counter {
        let kind = Kind::Counter { counter: out.name(name), stack, count: record.word(4) };
        return thread.streams.push(out, StreamKind::Samples, time, kind);
    }
    if record.head.extra == layout::STACK_OF_SIGNAL {
        let (about, is_fault) = (&mut process.about, record.word(4) != 0);
        if is_fault || time.saturating_sub(about.signal_ns) > HANDLER_NS {
            (about.signal_stack, about.signal_ns) = (stack.0, time);
        }
        return;
    }
    if calls.sites.space.locate_code(record.word(0)).is_some() {
        let cx = &mut Context { out, streams: &mut thread.streams, clock, lane: Lane::Uprobe };
        calls.reconcile(shared, &mut thread.calls, cx, (stack, record.word(1)), host.start_ns, time);
    } else if calls.inline_apis.is_empty() {
        // The kernel runs a probed instruction, and a probed return, from a page of its own.
        let is_in_kernel = record.head.extra == queue::STACK_OF_KERNEL_SAMPLE;
        let (returning, open) = (thread.calls.returning_path(record.word(1)), thread.calls.open_path());
        stack = returning.filter(|_| is_in_kernel).or(open).or(returning).unwrap_or(stack);
    }
    let kind = match record.head.extra {
        layout::STACK_OF_SITE => return thread.sites.learn(record.word(4), stack, time),
        layout::STACK_OF_SLEEP => Kind::Slept { stack, span_ns: record.word(4) },
        layout::STACK_OF_ALLOCATION => Kind::Allocated { stack, bytes: record.word(4) },
        reason => {
            let kernel = thread.sites.take_kernel_stack(time);
            if kernel.is_some() && reason == queue::STACK_OF_KERNEL_SAMPLE {
                thread.streams.push(out, StreamKind::Samples, time, Kind::KernelStack { stack: kernel });
            }
            let in_kernel = reason == queue::STACK_OF_KERNEL_SAMPLE && !syscalls_hidden;
            Kind::Sample { stack, cpu: record.head.cpu.into(), in_kernel }
        }
    };
    thread.streams.push(out, StreamKind::Samples, time, kind);
}
