//! One process's CUDA streams as queues, and the commands that its events and waits refer to.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;
use weft_apis::cuda::CudaOp;
use weft_gpu_bridge::cuda::record::{Awaited, Command, Work};
use weft_proto::*;

use super::correlator::{HostCall, Kernel, is_blocking};
use crate::output::Output;

const RECENT_COMMANDS: usize = 2048;
const MAX_EVENTS: usize = 1 << 16;
const MAX_DEVICES: usize = 4096;
/// A program that makes a stream for each command must not have each kept.
const MAX_STREAMS: usize = 1024;
const MAX_HOLDS: usize = 64;
/// How far a device's times may be off the host's.
const CLOCK_SLACK_NS: Nanos = 50_000;
/// A call that takes less has waited for nothing, and a command that starts this soon after another ends has waited for it.
const PROMPT_NS: Nanos = 20_000;

/// Where a call's events go.
#[derive(Clone, Copy)]
pub(super) struct Written {
    pub stream: Stream,
    pub time: Nanos,
}

#[derive(Clone, Copy)]
struct Recent {
    id: CommandId,
    enqueued: Nanos,
    end: Nanos,
}

struct Queue {
    id: QueueId,
    stream: Stream,
    recent: VecDeque<Recent>,
    /// The value of [`Streams::unknown_holds`] at its last command.
    unknown_holds: u64,
}

impl Queue {
    /// Its commands that were enqueued by `time`, last first.
    fn before(&self, time: Nanos) -> impl Iterator<Item = Recent> {
        self.recent.iter().rev().copied().skip_while(move |command| command.enqueued > time)
    }
}

pub(super) struct Streams {
    process: ProcessId,
    device_names: FxHashMap<u32, String>,
    /// By stream and device.
    queues: BTreeMap<(u32, u32), Queue>,
    queue_count: u32,
    last_command: CommandId,
    /// The stream and the time at which each event was last recorded, and the time of each call that recorded one.
    events: FxHashMap<u32, (u32, Nanos)>,
    recordings: FxHashMap<u32, Nanos>,
    /// What the next command of each stream waits for.
    holds: FxHashMap<u32, Vec<CommandId>>,
    /// How often a stream was made to wait, and it is not known which or for what.
    unknown_holds: u64,
}

impl Streams {
    pub fn new(process: ProcessId) -> Self {
        let (device_names, queues, queue_count, last_command, events, recordings, holds, unknown_holds) =
            Default::default();
        Self {
            process,
            device_names,
            queues,
            queue_count,
            last_command,
            events,
            recordings,
            holds,
            unknown_holds,
        }
    }

    pub fn name_device(&mut self, number: u32, name: &str) {
        if self.device_names.len() < MAX_DEVICES {
            self.device_names.insert(number, name.into());
        }
    }

    /// `recorded` is the event and its stream.
    pub fn record_event(&mut self, call: &HostCall, recorded: Option<(u32, u32)>) {
        if self.events.len() + self.recordings.len() >= MAX_EVENTS {
            (self.events, self.recordings) = Default::default();
        }
        match recorded {
            Some((event, stream)) => _ = self.events.insert(event, (stream, call.entry)),
            None => _ = self.recordings.insert(call.correlation, call.entry),
        }
    }

    /// The commands that `awaited` stands for at `time`, if that is known.
    fn commands_of(&self, awaited: Awaited, time: Nanos) -> Option<Vec<Recent>> {
        let (stream, time) = match awaited {
            Awaited::Stream(stream) => (stream, time),
            Awaited::Event(event) => *self.events.get(&event)?,
            Awaited::Recorded { correlation, stream } => (stream, *self.recordings.get(&correlation)?),
        };
        let queues = self.queues.range((stream, 0)..=(stream, u32::MAX));
        Some(queues.filter_map(|(_, queue)| queue.before(time).next()).collect())
    }

    /// Of all streams' commands that were enqueued by `enqueued` and had ended by `ended`, the last to end.
    fn last_to_end(&self, enqueued: Nanos, ended: Nanos) -> Option<Recent> {
        let last_of = |queue: &Queue| queue.before(enqueued).find(|command| command.end <= ended);
        self.queues.values().filter_map(last_of).max_by_key(|command| command.end)
    }

    /// A stream is made to wait.
    pub fn hold(&mut self, hold: Option<(u32, Awaited)>) {
        match hold.and_then(|(stream, awaited)| Some((stream, self.commands_of(awaited, Nanos::MAX)?))) {
            Some((stream, commands)) if self.holds.len() <= MAX_STREAMS => {
                let holds = self.holds.entry(stream).or_default();
                holds.extend(commands.iter().map(|command| command.id));
                holds.drain(..holds.len().saturating_sub(MAX_HOLDS));
            }
            _ => self.unknown_holds += 1,
        }
    }

    /// Writes what `call` has waited for. Where no record says, that is the last command to end during it.
    pub fn wait(&self, out: &mut Output, at: Written, call: &HostCall, awaited: Option<Awaited>) {
        let had_ended = |command: &Recent| command.end <= call.exit + CLOCK_SLACK_NS;
        let last_of_each =
            || self.queues.values().filter_map(|queue| queue.before(call.entry).next()).collect();
        let inferred = || {
            let last = self.last_to_end(call.entry, call.exit);
            Vec::from_iter(last.filter(|command| command.end > call.entry + PROMPT_NS))
        };
        let commands = match call.op {
            CudaOp::WaitForDevice => last_of_each(),
            _ => awaited.and_then(|awaited| self.commands_of(awaited, call.entry)).unwrap_or_else(inferred),
        };
        for command in commands.into_iter().filter(had_ended) {
            out.writer.push(at.stream, at.time, Kind::Depends { command: command.id });
        }
    }

    /// The command of another stream that `command` seems to have been held for, since it was `ready`.
    fn inferred_hold(&self, command: &Command, entry: Nanos, ready: Nanos) -> Option<CommandId> {
        let last = self.last_to_end(entry, command.start)?;
        (last.end > ready + PROMPT_NS && command.start - last.end < PROMPT_NS).then_some(last.id)
    }

    /// The command of another stream that a graph's `node` seems to have followed. No record has a graph's edges.
    fn inferred_edge(&self, node: &Command, ready: Nanos) -> Option<CommandId> {
        let last = self.last_to_end(Nanos::MAX, node.start)?;
        (last.end > ready && last.id != self.last_command).then_some(last.id)
    }

    fn queue(&mut self, out: &mut Output, Command { stream, device, .. }: Command) -> &mut Queue {
        if self.queues.len() >= MAX_STREAMS && !self.queues.contains_key(&(stream, device)) {
            self.close(out);
        }
        self.queues.entry((stream, device)).or_insert_with(|| {
            let (process, index) = (self.process.0, self.queue_count);
            let device_name =
                self.device_names.get(&device).cloned().unwrap_or_else(|| format!("GPU {device}"));
            let id: QueueId = out.define(|id| schema::Queue {
                id,
                process,
                index,
                device,
                device_name,
                out_of_order: false,
            });
            self.queue_count = index.wrapping_add(1);
            let stream = out.writer.open(StreamKind::Queue, id.0, self.process);
            Queue { id, stream, recent: VecDeque::new(), unknown_holds: 0 }
        })
    }

    /// Writes the enqueue of `command` by `call`, if that was seen, and its run.
    pub fn enqueue(
        &mut self,
        out: &mut Output,
        at: Written,
        call: Option<&HostCall>,
        command: &Command,
        kernel: Kernel,
    ) {
        let entry = call.map_or(at.time, |call| call.entry);
        let blocking = call.is_some_and(|call| is_blocking(call, command));
        let (id, unknown_holds) = (self.last_command.advance(), self.unknown_holds);
        let own = self.queue(out, *command);
        let (queue, stream, ready) =
            (own.id, own.stream, own.recent.back().map_or(entry, |last| last.end.max(entry)));
        let may_be_held = std::mem::replace(&mut own.unknown_holds, unknown_holds) != unknown_holds;
        own.recent.drain(..own.recent.len().saturating_sub(RECENT_COMMANDS));
        own.recent.push_back(Recent { id, enqueued: at.time, end: command.end });

        let (kind, is_pageable) = match command.work {
            Work::Kernel { .. } => (CommandKind::Kernel, None),
            Work::Write { is_pageable } => (CommandKind::Write, is_pageable),
            Work::Read { is_pageable } => (CommandKind::Read, is_pageable),
            Work::Copy => (CommandKind::Copy, None),
            Work::Fill => (CommandKind::Fill, None),
        };
        let memory =
            is_pageable.map_or(Memory::Unknown, |it| if it { Memory::Pageable } else { Memory::Pinned });
        let (name, bytes) = (kernel.name, command.bytes.into());
        let mut push = |kind| out.writer.push(at.stream, at.time, kind);
        push(Kind::Enqueue { queue, command: id, kind, name, bytes, memory, blocking });
        if let Work::Kernel { grid: grid @ [(1..), ..], block, .. } = command.work {
            let [global_x, global_y, global_z] =
                [0, 1, 2].map(|side| u64::from(grid[side]) * u64::from(block[side]));
            let [local_x, local_y, local_z] = block;
            push(Kind::WorkSize { global_x, global_y, global_z, local_x, local_y, local_z });
        }
        kernel.group.into_iter().for_each(|comm| push(Kind::DeviceCollective { comm }));
        let inferred = match call.map(|call| call.op) {
            Some(CudaOp::Graph) => self.inferred_edge(command, ready),
            _ => may_be_held.then(|| self.inferred_hold(command, entry, ready)).flatten(),
        };
        for command in self.holds.remove(&command.stream).into_iter().flatten().chain(inferred) {
            push(Kind::Depends { command });
        }

        let [queued, start, end] = [entry.min(command.start), command.start, command.end].map(DeviceTime);
        let (timing, fit) = (Timing::Device, FitId::NONE);
        // Of equal times a queue's comes first, which would put it before its own enqueue.
        let time = command.end.max(at.time + 1);
        out.writer.push(
            stream,
            time,
            Kind::Executed { queue, command: id, timing, fit, queued, submit: queued, start, end },
        );
    }

    pub fn close(&mut self, out: &mut Output) {
        std::mem::take(&mut self.queues).into_values().for_each(|queue| out.writer.close(queue.stream));
    }
}
