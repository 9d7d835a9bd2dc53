//! Follows device commands from their enqueue to their times, and gives each after those that it needed.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};
use weft_proto::{CommId, CommandId, CommandKind, Definitions, Folding, Nanos, ProcessId, QueueId, ThreadId};

use crate::output::*;
use crate::reorder::{MAX_HOLD_NS, ReorderBuffer, SyncId};

/// Commands that are kept once given, since a call can wait for one that ended long ago.
const REMEMBERED: usize = 1 << 13;
const MAX_OPEN: usize = 1 << 18;
/// The most commands of an out-of-order queue that a marker or `clFinish` is tied to.
const MAX_UNORDERED: usize = 256;

struct Entry {
    key: (ProcessId, CommandId),
    queue: QueueId,
    /// `None` once given.
    command: Option<Command>,
    position: u64,
    /// Nothing more will be learned of it.
    settled: bool,
    end: Option<Nanos>,
    /// It awaits its whole queue, unless a wait list follows.
    implied: bool,
    successors: Vec<u64>,
    held: Vec<SyncId>,
}

#[derive(Default)]
struct Queue {
    /// What the next command must follow.
    fence: Option<u64>,
    /// What an out-of-order queue has taken since.
    unordered: VecDeque<u64>,
}

#[derive(Default)]
pub(crate) struct Devices {
    entries: VecDeque<Entry>,
    /// How many commands came before the first entry.
    forgotten: u64,
    serials: FxHashMap<(ProcessId, CommandId), u64>,
    queues: FxHashMap<QueueId, Queue>,
    /// Commands that have run, and since when each awaits word of an older one.
    stuck: VecDeque<(Nanos, u64)>,
}

impl Devices {
    fn entry(&mut self, serial: u64) -> Option<&mut Entry> {
        self.entries.get_mut(serial.checked_sub(self.forgotten + 1)? as usize)
    }

    pub fn serial(&self, process: ProcessId, id: CommandId) -> Option<u64> {
        self.serials.get(&(process, id)).copied()
    }

    /// The queue of a command that has not been seen to end.
    pub fn pending_on(&self, serial: u64) -> Option<QueueId> {
        let entry = self.entries.get(serial.checked_sub(self.forgotten + 1)? as usize)?;
        (!entry.settled).then_some(entry.queue)
    }

    pub fn enqueue(
        &mut self,
        process: ProcessId,
        mut command: Command,
        definitions: &Definitions,
        buffer: &mut ReorderBuffer,
    ) -> u64 {
        if self.entries.len() >= MAX_OPEN {
            self.force(self.forgotten + 1, buffer);
        }
        while self.entries.len() >= REMEMBERED
            && let Some(entry) = self.entries.pop_front_if(|entry| entry.command.is_none())
        {
            self.forgotten += 1;
            if self.serials.get(&entry.key) == Some(&self.forgotten) {
                self.serials.remove(&entry.key);
            }
        }
        let serial = self.forgotten + self.entries.len() as u64 + 1;
        let (queue, in_order) =
            (self.queues.entry(command.queue).or_default(), !definitions.queues[command.queue].out_of_order);
        let implied = !in_order && matches!(command.kind, CommandKind::Marker | CommandKind::Barrier);
        command.serial = serial;
        command.after.extend(queue.fence.iter().chain(queue.unordered.iter().filter(|_| implied)));
        if in_order || command.kind == CommandKind::Barrier {
            queue.fence = Some(serial);
        } else {
            queue.unordered.drain(..queue.unordered.len().saturating_sub(MAX_UNORDERED));
            queue.unordered.push_back(serial);
        }
        let key = (process, command.id);
        self.serials.insert(key, serial);
        self.entries.push_back(Entry {
            key,
            queue: command.queue,
            command: Some(command),
            position: buffer.position(),
            settled: false,
            end: None,
            implied,
            successors: Vec::new(),
            held: Vec::new(),
        });
        serial
    }

    /// Adds `other` to the wait list of `serial`.
    pub fn depend(&mut self, serial: u64, other: u64) {
        let Some(queue) = self.entry(serial).map(|entry| entry.queue) else { return };
        let unordered = self.queues[&queue].unordered.clone();
        if let Some(Entry { command: Some(command), implied, .. }) =
            self.entry(serial).filter(|_| other < serial)
        {
            if std::mem::take(implied) {
                command.after.retain(|older| !unordered.contains(older));
            }
            command.after.push(other);
        }
    }

    pub fn set_group(&mut self, serial: u64, comm: CommId) {
        if let Some(Entry { command: Some(command), .. }) = self.entry(serial) {
            command.group = Some(comm);
        }
    }

    /// The commands that waiting for the whole queue waits for.
    pub fn drain(&mut self, queue: QueueId) -> impl Iterator<Item = u64> {
        let queue = self.queues.entry(queue).or_default();
        queue.fence.into_iter().chain(queue.unordered.drain(..))
    }

    /// Its enqueue failed, so it never existed.
    pub fn retract(&mut self, serial: u64, buffer: &mut ReorderBuffer) {
        let Some(command) = self.entry(serial).and_then(|entry| entry.command.take()) else { return };
        let queue = self.queues.entry(command.queue).or_default();
        if queue.fence == Some(serial) {
            queue.fence = command.after.first().copied();
        }
        self.give(serial, buffer);
    }

    pub fn executed(&mut self, serial: u64, run: Run, now: Nanos, buffer: &mut ReorderBuffer) {
        if let Some(Entry { command: Some(command), settled, end, .. }) = self.entry(serial) {
            (command.run, *end, *settled) = (Some(run), Some(run.end), true);
            self.give(serial, buffer);
            if self.entry(serial).is_some_and(|entry| entry.command.is_some()) {
                self.stuck.push_back((now, serial));
            }
        }
    }

    /// Gives a settled command if all before it have been given, and then those that it held back.
    fn give(&mut self, serial: u64, buffer: &mut ReorderBuffer) {
        let (mut next, mut ready) = (Some(serial), Vec::new());
        while let Some(serial) = next.take().or_else(|| ready.pop()) {
            let index = |serial: u64| serial.checked_sub(self.forgotten + 1).map(|index| index as usize);
            let Some(own) = index(serial) else { continue };
            let mut before = self.entries[own].command.iter().flat_map(|command| &command.after);
            if let Some(open) =
                before.find_map(|&older| index(older).filter(|&i| self.entries[i].command.is_some()))
            {
                self.entries[open].successors.push(serial);
                continue;
            }
            let entry = &mut self.entries[own];
            entry.settled = true;
            if let Some(command) = entry.command.take() {
                buffer.command(entry.position, command);
            }
            ready.append(&mut entry.successors);
            for sync in std::mem::take(&mut entry.held) {
                self.wait_for(serial, sync, buffer);
                buffer.release(sync);
            }
        }
    }

    /// Gives a command now, and with no times those before it that have none.
    fn force(&mut self, serial: u64, buffer: &mut ReorderBuffer) {
        let (mut found, mut next) = (std::collections::BTreeSet::new(), vec![serial]);
        while let Some(serial) = next.pop() {
            if let Some(command) = self.entry(serial).and_then(|entry| entry.command.as_ref())
                && found.insert(serial)
            {
                next.extend(&command.after);
            }
        }
        found.into_iter().for_each(|serial| self.give(serial, buffer));
    }

    pub fn wait_for(&mut self, serial: u64, sync: SyncId, buffer: &mut ReorderBuffer) {
        let Some(entry) = self.entry(serial) else { return };
        if entry.command.is_some() {
            buffer.hold(sync);
            entry.held.push(sync);
        } else if let Some(time) = entry.end {
            let met = Point { time, thread: ThreadId::NONE };
            buffer.depend(
                sync,
                Dependency { kind: WaitKind::DeviceWait, met, source: Source::Command(serial), bytes: 0 },
            );
        }
    }

    /// Stops awaiting the times of commands that are known to have run.
    pub fn expire(&mut self, now: Nanos, buffer: &mut ReorderBuffer) {
        while let Some((_, serial)) =
            self.stuck.pop_front_if(|(since, _)| now.saturating_sub(*since) > MAX_HOLD_NS / 2)
        {
            self.force(serial, buffer);
        }
    }

    /// A command whose times never came goes out under its thread's aggregate.
    pub fn fold(&mut self, folding: &Folding, definitions: &Definitions) {
        for command in self.entries.iter_mut().filter_map(|entry| entry.command.as_mut()) {
            command.origin.thread = folding.thread(command.origin.thread);
        }
        self.serials.retain(|(process, _), _| !folding.processes.contains_key(process));
        let aggregates: FxHashSet<_> = folding.processes.values().collect();
        self.queues.retain(|&queue, _| !aggregates.contains(&definitions.queues[queue].process_id()));
    }

    pub fn finish(&mut self, buffer: &mut ReorderBuffer) {
        (1..=self.entries.len() as u64).for_each(|index| self.give(self.forgotten + index, buffer));
    }
}
