//! Hands each of the kernel's records, and each message of the inline library, to the part that it concerns.

use weft_apis::Api;
use weft_decode::{Context, Progress};
use weft_proto::{Lane, Nanos};
use weft_wire::handshake::{self, SPARE_RINGS, Unrecorded};
use weft_wire::layout;
use weft_wire::raw::Record;

use super::Session;
use crate::budget::Cost;
use crate::probes::Class;
use crate::sources::kernel::Kernel;
use crate::sources::queue;
use crate::table::buffers::{Buffer, Until};
use crate::{injection, table};

impl Session {
    pub(super) fn dispatch(&mut self, ids: u64, record: &Record) {
        let ((pid, tid), Self { recording, table, budget, sources, last_round, .. }) =
            (queue::split(ids), &mut *self);
        let syscall_costs = || sources.kernel.as_ref().map(Kernel::syscall_costs).unwrap_or_default();
        // What changes the set of processes counts even if it happened while probes were being placed.
        let time = record.time.max(recording.host.start_ns);
        match record.head.kind {
            layout::FORK => table.forked(recording, pid, time, record),
            layout::EXEC => table.executed(recording, time, record),
            layout::TASK_EXIT => table.exited(recording, time, record),
            queue::EXEC_BEGINS => table.exec_begins(pid),
            queue::MAP => table.mapped(recording, pid, time, record),
            queue::MESSAGE => self.take_message(record.word(0)),
            layout::STACK if record.head.extra == layout::STACK_OF_CALL => {
                self.on_uprobe(pid, tid, time, record)
            }
            layout::PYTHON_CODE => table.learn_python_code(pid, record.body),
            layout::FILE_PATH => table.files.learn(record),
            _ if record.time < recording.host.start_ns => {}
            layout::KERNEL_STACK => {
                if let Some(kernel) = &sources.kernel {
                    table::on_kernel_stack(table, recording, (pid, tid), record, &kernel.symbols)
                }
            }
            layout::PYTHON_FRAMES => {
                let thread = table.thread(&mut recording.out, (pid, tid), time);
                thread.into_iter().for_each(|thread| thread.calls.add_python_frames(record))
            }
            layout::SWITCH => table::switched(table, recording, record, budget.hides(Cost::Syscalls, time)),
            layout::WAKE => table::woken(table, recording, record),
            layout::INTERRUPT => table::interrupted(table, recording, budget, (pid, tid), record),
            queue::SWITCH_IN | queue::SWITCH_OUT if !recording.host.switches => {}
            queue::SWITCH_IN | queue::SWITCH_OUT => {
                table::half_switched(table, recording, (pid, tid), record)
            }
            layout::SYSCALL_ENTER | layout::SYSCALL_EXIT => {
                // An entry that was held back can have missed its round.
                let record = &Record { time: time.max(*last_round), ..*record };
                table::on_syscall(table, recording, budget, (pid, tid), record, syscall_costs())
            }
            layout::SYSCALLS_COUNTED => table::on_counted_syscalls(
                table,
                recording,
                budget,
                (pid, tid),
                record,
                syscall_costs().counted_ns,
            ),
            layout::STACK => {
                table::on_stack(table, recording, (pid, tid), record, budget.hides(Cost::Syscalls, time))
            }
            _ => self.on_uprobe(pid, tid, time, record),
        }
        if matches!(record.head.kind, layout::FORK | layout::EXEC) && self.table.contains(pid) {
            self.pacer.note_change(time);
        }
        self.release_ended();
    }

    fn on_uprobe(&mut self, pid: u32, tid: u32, time: Nanos, record: &Record) {
        let Self { recording, table, budget, .. } = self;
        table.thread(&mut recording.out, (pid, tid), time);
        let Some(process) = table.get_mut(pid) else { return };
        if injection::is_wrapped(process, &recording.shared.code, tid, record) {
            return;
        }
        // If the layer tells of this call's command, the call must not.
        if Class::of(record.head.function).api == Some(Api::OpenCl) && !process.calls.opencl.has_layer() {
            process.drain(recording, Until::Each(Progress::Notes));
        }
        let Some(thread) = process.threads.get_mut(&tid) else { return };
        if record.head.kind != layout::STACK {
            tracing::trace!(tid, time, ?record.head, ?record.body, "a uprobe's record");
        }
        if budget.admit(thread, record, recording.host.probe_cost_ns + thread.calls.python_cost_ns()) {
            let (out, clock) = (&mut recording.out, &recording.clock);
            let cx = &mut Context { out, streams: &mut thread.streams, clock, lane: Lane::Uprobe };
            process.calls.decode(&mut recording.shared, &mut thread.calls, cx, time, record);
        }
    }

    fn take_message(&mut self, number: u64) {
        let Self { recording, table, sources, .. } = self;
        let Some(message) = sources.rendezvous.as_mut().and_then(|it| it.take(number)) else { return };
        let pid = message.pid;
        // With no kernel source, a message is the only sign of a process. Only the job's user can send one.
        if !sources.sees_mappings() {
            table.adopt_unannounced(recording, pid, message.time);
            table.read_name(pid);
        }
        let Some(process) = table.get_mut(pid) else { return };
        process.has_reported = true;
        match message.kind & 0xff {
            handshake::RING => {
                match message.attached.as_ref().and_then(|file| Buffer::map(file, message.time)) {
                    Some(buffer) => process.buffers.push_mut(buffer).order(self.budget.control()),
                    None => process.note_unrecorded(&mut recording.out, None, 0),
                }
            }
            handshake::UNRECORDED => {
                let (reason, tid) = Unrecorded::unpack(message.kind >> 8).unzip();
                process.note_unrecorded(&mut recording.out, reason, tid.unwrap_or(0));
            }
            handshake::NESTED => {
                let reason = "it is another weft, and its command's calls go to that one's trace";
                process.note_missing_calls(&mut recording.out, 0, reason.into());
            }
            handshake::SANDBOXED => {
                let name = &process.about.name;
                let text = format!(
                    "{name} uses seccomp. From then on, the calls of its forked children, of libraries that it loads and of more than {SPARE_RINGS} new threads are not recorded; --probes uprobe gets them."
                );
                recording.out.notice(process.id(), text);
            }
            handshake::LOADED => {
                tracing::debug!(pid, "the inline library has wrapped new code");
                table.read_setting(pid);
                if !sources.sees_mappings() || recording.out.lost > 0 || recording.host.lost_samples > 0 {
                    table.read_mappings(recording, pid);
                }
                table
                    .get_mut(pid)
                    .into_iter()
                    .for_each(|it| self.probes.leave_to_inline_library(recording, it));
                if let Some(rendezvous) = &mut sources.rendezvous {
                    rendezvous.keep_waiting(message);
                }
            }
            _ => {}
        }
    }
}
