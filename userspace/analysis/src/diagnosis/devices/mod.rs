//! Adds up device commands, and the time in which each device was busy.

mod busy;
pub(crate) mod collectives;
pub(crate) mod idling;
mod rows;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use weft_model::{Command, Run};
use weft_proto::*;

use self::busy::Busy;
use super::folded::rekey;
use super::tallies::add;

/// From this size on, CUDA holds the host until it has staged a copy of pageable memory.
const STAGED_BYTES: u64 = 64 << 10;
/// A transfer below this size costs its latency rather than its bytes.
pub(crate) const TINY_TRANSFER_BYTES: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct CommandKey {
    pub process: ProcessId,
    pub kind: CommandKind,
    pub name: NameId,
    pub function: FunctionId,
    pub site: FrameId,
    pub stack: StackId,
    pub blocking: bool,
    pub is_staged: bool,
    pub communicates: bool,
    pub timing: Option<Timing>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct CommandTally {
    pub count: u64,
    pub bytes: u64,
    pub device_ns: Nanos,
}

pub(crate) fn is_transfer(kind: CommandKind) -> bool {
    matches!(
        kind,
        CommandKind::Write | CommandKind::Read | CommandKind::Map | CommandKind::Unmap | CommandKind::Migrate
    )
}

/// Whether `command` is a large copy of pageable memory, which a driver moves through a buffer of its own.
fn is_staged(command: &Command, definitions: &Definitions) -> bool {
    let is_large = command.bytes.known().is_some_and(|bytes| bytes >= STAGED_BYTES);
    is_large && command.memory == Memory::Pageable && {
        // OpenCL on a CPU has only one kind of memory.
        let device = definitions.queues[command.queue].device_name.to_lowercase();
        !["pthread", "cpu", "processor"].iter().any(|word| device.contains(word))
    }
}

/// When `command` kept its device busy, if it did and that was measured.
fn busy_run(command: &Command) -> Option<Run> {
    let works = !matches!(command.kind, CommandKind::Marker | CommandKind::Barrier);
    command.run.filter(|run| run.timing != Timing::Bound && works)
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct DeviceUse {
    pub queue: QueueId,
    pub thread: ThreadId,
    pub busy: Busy,
    /// With any kernel, with one that computes, and with one that communicates.
    kernels: Busy,
    pub computing: Busy,
    communicating: Busy,
    pub kernel_ns: Nanos,
    pub transfer_ns: Nanos,
}

impl DeviceUse {
    fn unions(&mut self) -> [&mut Busy; 4] {
        [&mut self.busy, &mut self.kernels, &mut self.computing, &mut self.communicating]
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Devices {
    pub commands: FxHashMap<CommandKey, CommandTally>,
    /// By process and its number for the device. Only commands with measured times count here.
    pub devices: FxHashMap<(ProcessId, u32), DeviceUse>,
}

impl Devices {
    /// Adds those of a shard, whose processes no other has.
    pub fn absorb(&mut self, shard: Self, ids: &Translation, shift: &ClockShift) {
        for (key, tally) in shard.commands {
            let (process, name) = (ids.id(key.process), ids.id(key.name));
            let (function, site, stack) = (ids.id(key.function), ids.id(key.site), ids.id(key.stack));
            self.commands.insert(CommandKey { process, name, function, site, stack, ..key }, tally);
        }
        for ((process, number), mut device) in shard.devices {
            (device.queue, device.thread) = (ids.id(device.queue), ids.id(device.thread));
            device.unions().into_iter().for_each(|union| *union = union.shifted(shift));
            self.devices.insert((ids.id(process), number), device);
        }
    }

    pub fn fold(&mut self, folding: &Folding) {
        let rename = |key: CommandKey| CommandKey { process: folding.process(key.process), ..key };
        rekey(&mut self.commands, rename, |sum, more| {
            add(&mut sum.count, more.count);
            add(&mut sum.bytes, more.bytes);
            add(&mut sum.device_ns, more.device_ns);
        });
        let rename = |(process, device)| (folding.process(process), device);
        rekey(&mut self.devices, rename, |sum, mut more| {
            (sum.queue, sum.thread) = (more.queue, more.thread);
            sum.unions().into_iter().zip(more.unions()).for_each(|(union, more)| union.merge(more));
            add(&mut sum.kernel_ns, more.kernel_ns);
            add(&mut sum.transfer_ns, more.transfer_ns);
        });
        self.devices.values_mut().for_each(|device| device.thread = folding.thread(device.thread));
    }

    pub fn command(&mut self, command: &Command, definitions: &Definitions) {
        let Command { kind, name, origin, blocking, queue, run, .. } = *command;
        let (process, timing) = (definitions.process_of(origin.thread), run.map(|run| run.timing));
        let key = CommandKey {
            process,
            kind,
            name,
            function: origin.function,
            site: origin.site,
            stack: origin.stack,
            blocking,
            is_staged: is_staged(command, definitions),
            communicates: command.group.is_some(),
            timing,
        };
        let (tally, ns) = (self.commands.entry(key).or_default(), run.map_or(0, |run| run.end - run.start));
        tally.count += 1;
        tally.bytes = tally.bytes.saturating_add(command.bytes.known().unwrap_or(0));
        tally.device_ns = tally.device_ns.saturating_add(ns);
        let Some(Run { start, end, .. }) = busy_run(command) else { return };
        let new = || DeviceUse { queue, thread: origin.thread, ..Default::default() };
        let device = self.devices.entry((process, definitions.queues[queue].device)).or_insert_with(new);
        device.busy.add(start, end);
        if kind == CommandKind::Kernel {
            device.kernels.add(start, end);
            if key.communicates { &mut device.communicating } else { &mut device.computing }.add(start, end);
            add(&mut device.kernel_ns, ns);
        } else if is_transfer(kind) {
            add(&mut device.transfer_ns, ns);
        }
    }
}
