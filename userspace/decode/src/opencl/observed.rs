//! Follows a process's commands from its calls alone, where it has no layer.
//!
//! A command is bound by its enqueue and by the return of the call that waited for it. If the program
//! keeps its event, it may yet ask for the device's times, so the command is held back until it cannot.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use weft_apis::opencl::{self, ClOp, Size};
use weft_gpu_bridge::record::{Work, WorkSize};
use weft_proto::{CommandId, Kind, NameId, Nanos, ThreadId};

use super::devices::{Devices, Ended, Queue};
use super::enqueue_events;
use crate::calls::{Call, Context, Returned};
use crate::output::Output;

const QUEUE_PROPERTIES: u64 = 0x1093;
const OUT_OF_ORDER: u64 = 1;
const EVENT_EXECUTION_STATUS: u32 = 0x11D3;
const PROFILING_QUEUED: u32 = 0x1280;
const MAP_READ: u64 = 1;
const MAP_WRITE_INVALIDATE_REGION: u64 = 4;
/// Of commands, and of each kind of handle.
const MOST_REMEMBERED: usize = 1 << 16;
/// A command held back for less than this is dated to the wait that ended it.
const BACKDATING_NS: Nanos = 20_000_000;

struct KnownQueue {
    queue: Queue,
    /// Its device, or if that was not seen, itself.
    clock: u64,
    /// Taken to be false for a queue that was made before the recording.
    out_of_order: bool,
    unfinished: BTreeSet<CommandId>,
}

struct Command {
    queue: Queue,
    queue_handle: u64,
    clock: u64,
    call: (Nanos, Nanos),
    waits_for: Vec<CommandId>,
    ended: Option<Nanos>,
    /// The program's references to its event.
    references: u32,
    /// What the program has read of its device times.
    times: [u64; 4],
}

#[derive(Default)]
pub struct Observed {
    last_command: CommandId,
    unnamed_kernels: u32,
    queues: FxHashMap<u64, KnownQueue>,
    kernels: FxHashMap<u64, NameId>,
    events: FxHashMap<u64, CommandId>,
    /// What unmapping each address will move.
    mappings: FxHashMap<u64, Option<u64>>,
    /// The command of each thread's open enqueue call.
    entering: FxHashMap<ThreadId, CommandId>,
    commands: BTreeMap<CommandId, Command>,
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word))
}

fn sides(bytes: &[u8]) -> [u64; 3] {
    std::array::from_fn(|i| words(bytes).nth(i).unwrap_or(0))
}

fn remember<T>(map: &mut FxHashMap<u64, T>, handle: u64, value: T) {
    if map.len() >= 2 * MOST_REMEMBERED {
        map.clear();
    }
    map.insert(handle, value);
}

impl Observed {
    fn queue(&mut self, devices: &mut Devices, cx: &mut Context, handle: u64) -> &mut KnownQueue {
        self.queues.entry(handle).or_insert_with(|| KnownQueue {
            queue: devices.add_queue(cx.out, cx.streams.process),
            clock: handle,
            out_of_order: false,
            unfinished: BTreeSet::new(),
        })
    }

    /// Kernels whose names were not seen are still told apart.
    fn kernel_name(&mut self, out: &mut Output, kernel: u64) -> NameId {
        self.kernels.get(&kernel).copied().unwrap_or_else(|| {
            self.unnamed_kernels += 1;
            let name = out.name(&format!("[unnamed kernel {}]", self.unnamed_kernels));
            remember(&mut self.kernels, kernel, name);
            name
        })
    }

    fn waits_for(&self, call: &Call) -> Vec<CommandId> {
        let list = opencl::wait_list(call.row.args).map_or(&[][..], |position| call.memory(position));
        words(list).filter_map(|event| self.events.get(&event).copied()).collect()
    }

    fn describe(&mut self, out: &mut Output, mut work: Work, size: Size, call: &Call) -> (Work, NameId) {
        let at = |position: u8| call.at(position.into());
        match size {
            Size::Nothing => {}
            Size::Untold => work.bytes = None,
            Size::Bytes(position) => work.bytes = Some(at(position)),
            Size::Region(position) => {
                let volume = sides(call.memory(position.into())).into_iter().try_fold(1, u64::checked_mul);
                work.bytes = volume.filter(|bytes| *bytes > 0);
            }
            Size::Mapping { flags, .. } if at(flags) & MAP_WRITE_INVALIDATE_REGION != 0 => {}
            Size::Mapping { bytes, .. } => work.bytes = bytes.map(at),
            Size::Mapped(position) => work.bytes = self.mappings.remove(&at(position)).flatten(),
            Size::Range => {
                work.size = Some(WorkSize { global: sides(call.memory(4)), local: sides(call.memory(5)) })
            }
            Size::Task => work.size = Some(WorkSize { global: [1, 0, 0], local: [1, 0, 0] }),
        }
        (work, if work.size.is_some() { self.kernel_name(out, call.at(1)) } else { NameId::NONE })
    }

    pub fn enter(&mut self, devices: &mut Devices, cx: &mut Context, op: ClOp, call: &Call) {
        match op {
            ClOp::Finish => {
                let queue = self.queue(devices, cx, call.at(0)).queue.id;
                cx.emit(call.time, Kind::AwaitQueue { queue });
            }
            ClOp::Enqueue(action, size, flag) => {
                let queue = self.queue(devices, cx, call.at(0)).queue.id;
                let command = self.last_command.advance();
                let (work, name) = self.describe(cx.out, Work::of(action), size, call);
                let (enqueue, size) = enqueue_events(queue, command, work, name, blocks(call, flag));
                [enqueue].into_iter().chain(size).for_each(|kind| cx.emit(call.time, kind));
                self.entering.insert(cx.streams.thread, command);
            }
            ClOp::WaitForEvents => {}
            _ => return,
        }
        self.waits_for(call).into_iter().for_each(|command| cx.emit(call.time, Kind::Depends { command }));
    }

    pub fn succeeded(
        &mut self,
        devices: &mut Devices,
        cx: &mut Context,
        op: ClOp,
        call: &Call,
        end: &Returned,
    ) {
        let subject = self.events.get(&call.at(0)).copied().unwrap_or_default();
        let mut ended = Vec::new();
        match op {
            ClOp::CreateQueue => self.created_queue(devices, cx, call, end.result),
            ClOp::CreateKernel | ClOp::CloneKernel => {
                let text = call.memory(1).split(|byte| *byte == 0).next().filter(|text| !text.is_empty());
                let name = text.map(|text| cx.out.kernel_name(text));
                match name.or_else(|| self.kernels.get(&call.at(0)).copied()) {
                    Some(name) => remember(&mut self.kernels, end.result, name),
                    None => drop(self.kernels.remove(&end.result)),
                }
            }
            ClOp::CreateKernels => words(end.memory(2)).for_each(|kernel| _ = self.kernels.remove(&kernel)),
            ClOp::CreateUserEvent => drop(self.events.remove(&end.result)),
            ClOp::Enqueue(_, size, flag) => {
                let command = self.enqueued(devices, cx, size, call, end);
                ended.extend(command.filter(|_| blocks(call, flag)));
            }
            ClOp::Finish => {
                let unfinished = self.queues.get(&call.at(0)).into_iter().flat_map(|queue| &queue.unfinished);
                ended.extend(
                    unfinished.filter(|id| self.commands.get(id).is_some_and(|it| it.call.1 <= call.time)),
                );
            }
            ClOp::WaitForEvents => ended = self.waits_for(call),
            ClOp::EventInfo if call.at(1) as u32 == EVENT_EXECUTION_STATUS && end.memory(3) == [0; 4] => {
                ended.push(subject)
            }
            ClOp::ProfilingInfo => {
                let which = (call.at(1) as u32).wrapping_sub(PROFILING_QUEUED) as usize;
                let slot = self.commands.get_mut(&subject).and_then(|command| command.times.get_mut(which));
                if let Some((slot, time)) = slot.zip(words(end.memory(3)).next()) {
                    *slot = time;
                    ended.extend((which == 3 && time != 0).then_some(subject));
                    self.write_if_settled(devices, cx.out, subject, end.time);
                }
            }
            ClOp::RetainEvent | ClOp::ReleaseEvent => {
                if let Some(command) = self.commands.get_mut(&subject) {
                    let change = if op == ClOp::RetainEvent { 1 } else { -1 };
                    command.references = command.references.saturating_add_signed(change);
                    self.write_if_settled(devices, cx.out, subject, end.time);
                }
            }
            _ => {}
        }
        self.end(devices, cx.out, ended, end.time);
    }

    fn created_queue(&mut self, devices: &mut Devices, cx: &mut Context, call: &Call, handle: u64) {
        let flags = if call.row.reads.is_empty() {
            call.at(2)
        } else {
            let mut pairs = call.memory(2).chunks_exact(16).map(sides).take_while(|pair| pair[0] != 0);
            pairs.find(|pair| pair[0] == QUEUE_PROPERTIES).map_or(0, |pair| pair[1])
        };
        self.queues.remove(&handle);
        let known = self.queue(devices, cx, handle);
        (known.clock, known.out_of_order) = (call.at(1), flags & OUT_OF_ORDER != 0);
        devices.describe(cx.out, known.queue, known.clock, "", known.out_of_order);
    }

    fn enqueued(
        &mut self,
        devices: &mut Devices,
        cx: &mut Context,
        size: Size,
        call: &Call,
        end: &Returned,
    ) -> Option<CommandId> {
        let id = self.entering.remove(&cx.streams.thread)?;
        if let Size::Mapping { flags, bytes, address } = size {
            let at = |position: u8| call.at(position.into());
            let sent_back = if at(flags) == MAP_READ { Some(0) } else { bytes.map(at) };
            remember(&mut self.mappings, address.map_or(end.result, at), sent_back);
        }
        let waits_for = self.waits_for(call);
        let place = call.row.args.iter().position(|arg| *arg == opencl::EVENT);
        let event = place.and_then(|position| words(end.memory(position)).next());
        event.into_iter().for_each(|event| remember(&mut self.events, event, id));
        let known = self.queue(devices, cx, call.at(0));
        known.unfinished.insert(id);
        let command = Command {
            queue: known.queue,
            queue_handle: call.at(0),
            clock: known.clock,
            call: (call.time, end.time),
            waits_for,
            ended: None,
            references: event.is_some().into(),
            times: [0; 4],
        };
        self.commands.insert(id, command);
        if self.commands.len() > MOST_REMEMBERED {
            let oldest = *self.commands.keys().next()?;
            self.write(devices, cx.out, oldest, end.time);
        }
        Some(id)
    }

    /// Notes that `commands` had ended by `time`, and so had all that they waited for.
    fn end(&mut self, devices: &mut Devices, out: &mut Output, mut commands: Vec<CommandId>, time: Nanos) {
        let mut ended = Vec::new();
        while let Some(id) = commands.pop() {
            let Some(command) = self.commands.get_mut(&id).filter(|it| it.ended.is_none()) else { continue };
            command.ended = Some(time);
            ended.push(id);
            commands.append(&mut command.waits_for);
            if let Some(known) = self.queues.get_mut(&command.queue_handle) {
                known.unfinished.remove(&id);
                commands.extend(known.unfinished.range(..id).next_back().filter(|_| !known.out_of_order));
            }
        }
        ended.sort_unstable();
        ended.into_iter().for_each(|id| self.write_if_settled(devices, out, id, time));
    }

    fn write_if_settled(&mut self, devices: &mut Devices, out: &mut Output, id: CommandId, now: Nanos) {
        let settled = |it: &Command| it.ended.is_some() && (it.references == 0 || !it.times.contains(&0));
        if self.commands.get(&id).is_some_and(settled) {
            self.write(devices, out, id, now);
        }
    }

    /// Forgets a command, and writes it if it was seen to end.
    fn write(&mut self, devices: &mut Devices, out: &mut Output, id: CommandId, now: Nanos) {
        let Some(command) = self.commands.remove(&id) else { return };
        let Some(learned) = command.ended else {
            self.queues.get_mut(&command.queue_handle).map(|known| known.unfinished.remove(&id));
            return;
        };
        let time = if now.saturating_sub(learned) < BACKDATING_NS { learned } else { now };
        let ended = Ended { queue: command.queue, command: id, call: command.call, learned, time };
        match command.times {
            [_, _, start, end] if start != 0 && end != 0 => {
                devices.timed(out, ended, command.clock, command.times)
            }
            _ => devices.bound(out, ended),
        }
    }

    /// A lost call may have put another object at any address.
    pub fn forget_handles(&mut self) {
        self.kernels.clear();
        self.events.clear();
        self.mappings.clear();
        self.entering.clear();
    }

    pub fn flush(&mut self, devices: &mut Devices, out: &mut Output, now: Nanos) {
        while let Some(&id) = self.commands.keys().next() {
            self.write(devices, out, id, now);
        }
    }
}

fn blocks(call: &Call, flag: Option<u8>) -> bool {
    flag.is_some_and(|position| call.at(position.into()) as u32 != 0)
}
