//! Adds up device commands, and the time in which each device was busy.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use weft_model::Command;
use weft_proto::*;

use super::activity::ratio;
use super::folded::rekey;
use super::tallies::add;

const BINS: usize = 512;
const SHOWN_BINS: u64 = 120;
const PENDING_RUNS: usize = 1024;

/// A transfer below this size costs its latency rather than its bytes.
pub(crate) const TINY_TRANSFER_BYTES: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct CommandKey {
    pub process: ProcessId,
    pub kind: CommandKind,
    pub name: NameId,
    pub function: FunctionId,
    pub site: FrameId,
    pub blocking: bool,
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

/// The union of spans that come roughly in order, and its course over time.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Busy {
    pending: Vec<(Nanos, Nanos)>,
    pub total_ns: Nanos,
    pub first: Option<Nanos>,
    pub last: Nanos,
    /// Bins double in width as the run goes on.
    width_log: u32,
    bins: Vec<Nanos>,
}

impl Busy {
    fn add(&mut self, from: Nanos, to: Nanos) {
        self.pending.push((from, to));
        if self.pending.len() >= PENDING_RUNS {
            self.fold(PENDING_RUNS / 2);
        }
    }

    fn fold(&mut self, count: usize) {
        self.pending.sort_unstable();
        self.bins.resize(BINS, 0);
        for (from, to) in self.pending.drain(..count) {
            let (first, from) = (*self.first.get_or_insert(from), from.max(self.last));
            if from >= to {
                continue;
            }
            (self.total_ns, self.last) = (self.total_ns + (to - from), to);
            let (from, to) = (from - first, to - first);
            while to >> self.width_log >= BINS as u64 {
                self.bins = self.bins.chunks(2).map(|pair| pair[0] + pair[1]).chain([0; BINS / 2]).collect();
                self.width_log += 1;
            }
            for bin in from >> self.width_log..=to >> self.width_log {
                self.bins[bin as usize] +=
                    to.min((bin + 1) << self.width_log) - from.max(bin << self.width_log);
            }
        }
    }

    pub fn settled(&self) -> Self {
        let mut settled = self.clone();
        settled.fold(self.pending.len());
        settled
    }

    /// The same on the trace's clock. Only its start moves, so its bins stay as they are.
    fn shifted(&self, shift: &ClockShift) -> Self {
        let settled = self.settled();
        let Some(first) = settled.first else { return settled };
        let moved = shift.apply(first);
        Self { first: Some(moved), last: moved + settled.last.saturating_sub(first), ..settled }
    }

    /// Adds the busy time of another process. Time in which both were busy counts twice.
    fn merge(&mut self, other: &Self) {
        let parts = [self.settled(), other.settled()];
        let Some(first) = parts.iter().filter_map(|part| part.first).min() else { return };
        let last = parts[0].last.max(parts[1].last);
        let width_log = u64::BITS - (last.saturating_sub(first) / BINS as u64).leading_zeros();
        let mut bins = vec![0; BINS];
        for part in &parts {
            for (bin, &ns) in (0..).zip(&part.bins).filter(|(_, ns)| **ns > 0) {
                let start = part.first.unwrap_or(first) - first + (bin << part.width_log);
                add(&mut bins[(start >> width_log) as usize], ns);
            }
        }
        let total_ns = parts[0].total_ns.saturating_add(parts[1].total_ns);
        *self = Self { pending: Vec::new(), total_ns, first: Some(first), last, width_log, bins };
    }

    /// The busy share of each equal part of a span.
    pub fn course(&self, from: Nanos, to: Nanos) -> Vec<f32> {
        let before = |time: Nanos| {
            let offset = time.saturating_sub(self.first.unwrap_or(0));
            let (bin, width) =
                (((offset >> self.width_log) as usize).min(self.bins.len()), 1 << self.width_log);
            let part = self.bins.get(bin).map_or(0.0, |&ns| ns as f64 * ratio(offset % width, width));
            self.bins[..bin].iter().sum::<Nanos>() as f64 + part
        };
        let step = (to.saturating_sub(from) / SHOWN_BINS).max(1);
        let share = |i| (before(from + (i + 1) * step) - before(from + i * step)) / step as f64;
        (0..SHOWN_BINS).map(|i| (share(i).clamp(0.0, 1.0) * 100.0).round() as f32 / 100.0).collect()
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct DeviceUse {
    pub queue: QueueId,
    pub thread: ThreadId,
    pub busy: Busy,
    pub kernel_ns: Nanos,
    pub transfer_ns: Nanos,
    /// The enqueuing thread's time in its own code so far, at the first and at the last command.
    pub host_ns: (Nanos, Nanos),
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
            let (function, site) = (ids.id(key.function), ids.id(key.site));
            self.commands.insert(CommandKey { process, name, function, site, ..key }, tally);
        }
        for ((process, number), device) in shard.devices {
            let (queue, thread, busy) =
                (ids.id(device.queue), ids.id(device.thread), device.busy.shifted(shift));
            self.devices.insert((ids.id(process), number), DeviceUse { queue, thread, busy, ..device });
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
        rekey(&mut self.devices, rename, |sum, more| {
            (sum.queue, sum.thread) = (more.queue, more.thread);
            sum.busy.merge(&more.busy);
            add(&mut sum.kernel_ns, more.kernel_ns);
            add(&mut sum.transfer_ns, more.transfer_ns);
            add(&mut sum.host_ns.1, more.host_ns.1.saturating_sub(more.host_ns.0));
        });
        self.devices.values_mut().for_each(|device| device.thread = folding.thread(device.thread));
    }

    pub fn command(&mut self, command: &Command, host_ns: Nanos, definitions: &Definitions) {
        let Command { kind, name, origin, blocking, queue, run, .. } = *command;
        let (process, timing) = (definitions.process_of(origin.thread), run.map(|run| run.timing));
        let key = CommandKey {
            process,
            kind,
            name,
            function: origin.function,
            site: origin.site,
            blocking,
            timing,
        };
        let (tally, ns) = (self.commands.entry(key).or_default(), run.map_or(0, |run| run.end - run.start));
        tally.count += 1;
        tally.bytes = tally.bytes.saturating_add(command.bytes.known().unwrap_or(0));
        tally.device_ns = tally.device_ns.saturating_add(ns);
        let works = !matches!(kind, CommandKind::Marker | CommandKind::Barrier);
        let Some(run) = run.filter(|run| run.timing != Timing::Bound && works) else { return };
        let new =
            || DeviceUse { queue, thread: origin.thread, host_ns: (host_ns, host_ns), ..Default::default() };
        let device = self.devices.entry((process, definitions.queues[queue].device)).or_insert_with(new);
        device.busy.add(run.start, run.end);
        device.kernel_ns = device.kernel_ns.saturating_add(if kind == CommandKind::Kernel { ns } else { 0 });
        device.transfer_ns = device.transfer_ns.saturating_add(if is_transfer(kind) { ns } else { 0 });
        if device.thread == origin.thread {
            device.host_ns.1 = host_ns;
        }
    }
}
