//! The events of each CPU: switches, wake-ups and interrupts.

use weft_proto::{Channel, Kind, Nanos, State, ThreadId};
use weft_wire::layout;
use weft_wire::raw::{self, Record};

use super::CostAccount;
use super::ProcessTable;
use super::bystanders::Task;
use super::process::Syscall;
use crate::recording::Recording;
use crate::sources::queue;

const SOFTIRQS: [&str; 10] =
    ["HI", "TIMER", "NET_TX", "NET_RX", "BLOCK", "IRQ_POLL", "TASKLET", "SCHED", "HRTIMER", "RCU"];

fn state(code: u8) -> State {
    match code {
        layout::STATE_RUNNABLE => State::Runnable,
        layout::STATE_UNINTERRUPTIBLE => State::Uninterruptible,
        layout::STATE_DEAD => State::Dead,
        _ => State::Sleeping,
    }
}

/// The id of any thread, traced or not. None for the idle task.
fn identify(table: &mut ProcessTable, recording: &mut Recording, task: &Task, time: Nanos) -> ThreadId {
    if task.tid == 0 {
        return ThreadId::NONE;
    }
    if let Some(id) =
        table.bystanders.find(task).filter(|_| !task.traced || table.bystanders.is_leaving(task.tid))
    {
        return id;
    }
    // The recorder traces itself for a moment, to measure a probe's cost.
    if task.traced && !table.contains(task.pid) && task.pid != recording.host.recorder_pid {
        table.adopt(recording, task.pid, false);
    }
    let out = &mut recording.out;
    let Some(thread) = table.thread(out, (task.pid, task.tid), time) else {
        return table.bystanders.find(task).unwrap_or_else(|| table.bystanders.add(out, *task));
    };
    if std::mem::replace(&mut thread.raw_name, task.name) != task.name && thread.about.name != task.name() {
        thread.about.name = task.name();
        out.writer.define(thread.about.clone());
    }
    thread.id()
}

/// With `syscalls_hidden`, this is the only sign of the system call that a thread sleeps in.
pub fn switched(table: &mut ProcessTable, recording: &mut Recording, record: &Record, syscalls_hidden: bool) {
    let (time, cpu, state) = (record.time, record.head.cpu.into(), state(record.head.extra));
    let (leaving, coming) = (Task::parse(record.body), Task::parse(record.rest(4)));
    let [prev, next] = [leaving, coming].map(|task| identify(table, recording, &task, time));
    let out = &mut recording.out;
    out.on_cpu(cpu, time, Kind::Switch { cpu, prev, state, next });
    if state == State::Dead {
        table.bystanders.forget(&leaving);
    } else if let Some(thread) = table.thread(out, (leaving.pid, leaving.tid), time) {
        thread.count_faults(out, time, (record.word(8), record.word(9)));
        (thread.is_asleep, thread.left_cpu) = (state != State::Runnable, Some(time));
        if let Some(number) =
            record.head.function.checked_sub(1).filter(|_| syscalls_hidden && thread.syscall.is_none())
        {
            let function = out.syscall(number);
            thread.syscall = Some(Syscall { function, ends_on_waking: true });
            thread.emit(out, time, Kind::SyscallEnter { function });
        }
        table.blocked(recording, (leaving.pid, leaving.tid), record);
    }
    if let Some(thread) = table.get_mut(coming.pid).and_then(|process| process.threads.get_mut(&coming.tid)) {
        thread.resume(&mut recording.out, time);
    }
}

/// One side of a switch, which is all that perf events show.
pub fn half_switched(
    table: &mut ProcessTable,
    Recording { out, .. }: &mut Recording,
    ids: (u32, u32),
    record: &Record,
) {
    let Some(id) = table.thread(out, ids, record.time).map(|thread| thread.id()) else { return };
    let (cpu, none) = (record.head.cpu.into(), ThreadId::NONE);
    let kind = match record.head.kind {
        queue::SWITCH_IN => Kind::Switch { cpu, prev: none, state: State::Unknown, next: id },
        _ => Kind::Switch { cpu, prev: id, state: state(record.head.extra), next: none },
    };
    out.on_cpu(cpu, record.time, kind);
}

pub fn woken(table: &mut ProcessTable, recording: &mut Recording, record: &Record) {
    let (time, cpu) = (record.time, record.head.cpu.into());
    // The thread that an interrupt happened to stop is not the waker.
    let waker = match record.head.extra {
        layout::BY_INTERRUPT => ThreadId::NONE,
        _ => identify(table, recording, &Task::parse(record.body), time),
    };
    let task = Task::parse(record.rest(4));
    let (thread, out) = (identify(table, recording, &task, time), &mut recording.out);
    out.on_cpu(cpu, time, Kind::Wake { cpu, waker, thread, target_cpu: record.word(8) as u32 });
    let Some(thread) = table.get_mut(task.pid).and_then(|process| process.threads.get_mut(&task.tid)) else {
        return;
    };
    thread.wake(out, time);
    let by = match record.head.extra {
        layout::BY_PIPE_WRITER => Channel::PipeWriter,
        layout::BY_PIPE_READER => Channel::PipeReader,
        layout::BY_SERVER => Channel::Server,
        layout::BY_CLIENT => Channel::Client,
        layout::BY_PEER => Channel::Peer,
        layout::BY_EXIT => Channel::Exit,
        _ => return,
    };
    thread.emit(out, time, Kind::Woken { by });
}

pub fn interrupted(
    table: &mut ProcessTable,
    Recording { out, .. }: &mut Recording,
    budget: &mut impl CostAccount,
    ids: (u32, u32),
    record: &Record,
) {
    let (time, cpu, soft) = (record.time, record.head.cpu.into(), record.head.extra == layout::IRQ_SOFT);
    let name = match record.head.extra {
        layout::IRQ_SOFT => out.name(SOFTIRQS.get(usize::from(record.head.function)).unwrap_or(&"softirq")),
        layout::IRQ_TIMER => out.name("local timer"),
        layout::IRQ_CALL => out.name("call from another CPU"),
        _ => out.name(&raw::text(record.rest(3))),
    };
    out.on_cpu(cpu, time, Kind::Interrupt { cpu, name, soft, span_ns: record.word(0) });
    if let Some(thread) = table.thread(out, ids, time) {
        thread.seen_running(out, record);
        thread.count_faults(out, time, (record.word(1), record.word(2)));
        if !soft && record.head.function != 0 {
            budget.charge_sample(thread, record.word(0));
        }
    }
}

#[cfg(test)]
mod tests {
    use weft_proto::{MAGIC, Trace, schema};
    use weft_wire::raw::Head;

    use super::*;
    use crate::table::on_syscall;

    #[test]
    fn a_switch_that_the_kernel_hid_is_put_at_the_threads_next_record() {
        let pid = std::process::id();
        let (mut table, mut recording) =
            (ProcessTable::default(), Recording::new(schema::Host::default(), &[]));
        let mut budget = crate::budget::Budget::new(&crate::Options::new(crate::Target::All), 1);
        table.adopt_unannounced(&mut recording, pid, 0);
        let (ours, agent) = ([queue::ids(pid, pid), 2, 0, 0], [queue::ids(u32::MAX, u32::MAX), 0, 0, 0]);
        let (leaves, returns) = ([ours, agent].concat(), [agent, ours].concat());
        let records: [(_, _, &[u64]); _] = [
            (layout::SWITCH, 10, &leaves),
            (layout::SYSCALL_ENTER, 20, &[]),
            (layout::SYSCALL_EXIT, 21, &[]),
            (layout::SWITCH, 30, &leaves),
            (layout::INTERRUPT, 40, &[]),
            (layout::SWITCH, 50, &leaves),
            (layout::SWITCH, 60, &returns),
            (layout::INTERRUPT, 70, &[]),
        ];
        for (kind, time, body) in records {
            let record = &Record { head: Head::new(kind, layout::STATE_RUNNABLE, 0), time, body };
            match kind {
                layout::SWITCH => switched(&mut table, &mut recording, record, false),
                layout::INTERRUPT => interrupted(&mut table, &mut recording, &mut budget, (pid, pid), record),
                _ => on_syscall(
                    &mut table,
                    &mut recording,
                    &mut budget,
                    (pid, pid),
                    record,
                    Default::default(),
                ),
            }
        }
        let id = table.thread(&mut recording.out, (pid, pid), 80).unwrap().id();
        let mut bytes = MAGIC.to_vec();
        recording.out.writer.finish(80).unwrap().iter().for_each(|chunk| chunk.frame(&mut bytes));
        let trace = Trace::from_bytes([bytes]).unwrap();
        let resumed =
            trace.events().filter(|event| matches!(event.kind, Kind::Switch { next, .. } if next == id));
        assert_eq!(Vec::from_iter(resumed.map(|event| event.time)), [20, 40, 60]);
    }
}
