//! A track for each device queue, with an arrow from every enqueue to its command.

use rustc_hash::FxHashMap;
use weft_proto::{CommId, CommandId, Event, Kind, Nanos, ProcessId, QueueId, ThreadId, Timing};

use super::packets::Arrow;
use super::tracks::Row;
use super::{Canvas, details};
use crate::labels;

type Key = (ProcessId, CommandId);

/// A command that has been enqueued and has not yet run.
struct Pending {
    enqueue: Kind,
    arrow: (Arrow, Nanos),
    sizes: Option<[[u64; 3]; 2]>,
    group: CommId,
}

#[derive(Default)]
pub(super) struct Devices {
    pending: FxHashMap<Key, Pending>,
    latest: FxHashMap<ThreadId, Key>,
}

fn key(canvas: &Canvas, queue: QueueId, command: CommandId) -> Key {
    (canvas.definitions.queues[queue].process_id(), command)
}

impl Devices {
    pub fn enqueue(&mut self, canvas: &Canvas, event: &Event, arrow: (Arrow, Nanos)) {
        let Kind::Enqueue { queue, command, .. } = event.kind else { return };
        self.latest.insert(event.thread, key(canvas, queue, command));
        let pending = Pending { enqueue: event.kind, arrow, sizes: None, group: CommId::NONE };
        self.pending.insert(key(canvas, queue, command), pending);
    }

    pub fn event(&mut self, canvas: &mut Canvas, event: &Event) {
        match (event.kind, self.latest.get(&event.thread).and_then(|key| self.pending.get_mut(key))) {
            (Kind::WorkSize { global_x, global_y, global_z, local_x, local_y, local_z }, Some(pending)) => {
                pending.sizes =
                    Some([[global_x, global_y, global_z], [local_x, local_y, local_z].map(u64::from)])
            }
            (Kind::DeviceCollective { comm }, Some(pending)) => pending.group = comm,
            _ => self.executed(canvas, event),
        }
    }

    fn executed(&mut self, canvas: &mut Canvas, event: &Event) {
        let Kind::Executed { queue, command, timing, fit, queued, submit, start, end } = event.kind else {
            return;
        };
        let definitions = canvas.definitions;
        let [queued, submit, start, end] =
            [queued, submit, start, end].map(|time| definitions.device_to_trace(event.host, fit, time));
        let pending = self.pending.remove(&key(canvas, queue, command));
        let cut = canvas.trace.selection().from.is_some() && start < canvas.span.0;
        if cut && end < canvas.span.0 {
            return;
        }
        let from = if cut { canvas.span.0 } else { start };
        let span = (from, end.max(from));
        let track = canvas
            .lane(if timing == Timing::Bound { Row::QueueBounds(queue) } else { Row::Queue(queue) }, span);

        let packets = &mut canvas.packets;
        packets.text("timing", timing.name());
        if timing == Timing::Device {
            packets.number("queued_for_ns", submit.saturating_sub(queued));
            packets.number("submitted_for_ns", start.saturating_sub(submit));
        }
        if fit.is_some() {
            packets.number("clock_error_ns", definitions.fits[fit].error_ns);
        }
        let mut label = packets.label("device", "command (enqueue not seen)");
        let mut arrow = None;
        if let Some(Pending {
            enqueue: Kind::Enqueue { kind, name, bytes, memory, .. },
            sizes,
            group,
            arrow: source,
        }) = pending
        {
            label = packets.label("device", labels::command(definitions, kind, name));
            details::transfer(packets.text("kind", kind.name()), bytes, memory);
            for (name, size) in ["global_size", "local_size"].into_iter().zip(sizes.unwrap_or_default()) {
                let used: Vec<_> = size.iter().filter(|&&extent| extent > 0).map(u64::to_string).collect();
                if !used.is_empty() {
                    packets.text(name, &used.join(" × "));
                }
            }
            if group.is_some() {
                packets.text("communicator", &labels::communicator(definitions, group));
            }
            arrow = Some(source);
        }
        if cut {
            canvas.begin_unseen(track, span.0, label);
        } else {
            canvas.packets.begin(track, span.0, label);
        }
        canvas.packets.end_arrows(track, span, arrow.as_slice(), "command ends");
        canvas.packets.end(track, span.1);
    }
}
