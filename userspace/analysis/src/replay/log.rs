//! Writes a run's matched synchronisation points as a compact log, and reads them back.

use std::io;

use rustc_hash::FxHashMap;
use weft_model::*;
use weft_proto::varint::{Decoder, Encoder};
use weft_proto::*;

use super::DeviceCommand;
use super::spill::Spill;
use crate::diagnosis::activity::Activity;

// A record's first number has its kind in two bits, a sync interval's `paused` in the next, and then how many needs,
// members or earlier commands end the record.
const SYNC: u64 = 0;
const COLLECTIVE: u64 = 1;
const COMMAND: u64 = 2;

pub(super) enum Record<'a> {
    /// No later record names a time before this.
    Horizon(Nanos),
    Sync(SyncInterval<'a>),
    Collective(&'a [Point]),
    Command {
        serial: u64,
        id: CommandId,
        enqueued: Point,
        after: &'a [u64],
        run: Option<DeviceCommand>,
    },
}

#[derive(Default)]
pub(crate) struct Log {
    pub(super) records: Spill,
    /// For each block of those, the earliest time that it names, or once the log is closed, that it or a later one does.
    horizons: Vec<Nanos>,
    /// How many of the records are collectives. A need names one by its distance from that count.
    collectives: u64,
    /// Each wait's end, thread and causing thread.
    pub(super) jumps: Spill,
    pub(super) device_ns: FxHashMap<(ProcessId, Activity), Nanos>,
}

impl Observer for Log {
    #[inline(always)]
    fn meeting(&mut self, meeting: &SyncInterval, _: &Definitions) {
        // A need that was met only after the thread went on was no need.
        let needs = || meeting.needs.iter().filter(|need| need.met.time <= meeting.to);
        let (count, earliest) = needs()
            .fold((0, meeting.from), |(count, earliest), need| (count + 1, need.met.time.min(earliest)));
        let (collectives, block) = (self.collectives, self.record(earliest));
        let mut out = block.output();
        out.put(SYNC | u64::from(meeting.paused) << 2 | count << 3);
        out.put(meeting.thread.0);
        out.put_time(meeting.to);
        out.put(meeting.to.saturating_sub(meeting.from));
        drop(out);
        for need in needs() {
            let (source, id) = match need.source {
                Source::Thread => (0, need.met.thread.0.into()),
                Source::Collective(id) => (1, collectives.wrapping_sub(id)),
                Source::Command(serial) => (2, serial),
            };
            let mut out = block.output();
            out.put((need.kind as u64) << 2 | source);
            out.put(id);
            out.put(meeting.to - need.met.time);
            out.put(need.bytes);
        }
    }

    #[inline(always)]
    fn wait(&mut self, wait: &Wait, _: &Definitions) {
        if wait.cause.is_some() && wait.cause != wait.origin.thread && wait.from < wait.to {
            let mut out = self.jumps.record().output();
            out.put_time(wait.to);
            out.put(wait.origin.thread.0);
            out.put(wait.cause.0);
        }
    }

    fn collective(&mut self, collective: &Collective, _: &Definitions) {
        self.collectives += 1;
        let block =
            self.record(collective.members.iter().map(|member| member.time).min().unwrap_or(Nanos::MAX));
        block.output().put(COLLECTIVE | (collective.members.len() as u64) << 3);
        for member in &collective.members {
            let mut out = block.output();
            out.put(member.thread.0);
            out.put_time(member.time);
        }
    }

    fn command(&mut self, command: &Command, definitions: &Definitions) {
        if let Some(run) = command.run {
            let key =
                (definitions.process_of(command.origin.thread), Activity::Device(command.kind, command.name));
            crate::diagnosis::tallies::add(self.device_ns.entry(key).or_default(), run.end - run.start);
        }
        let block = self.record(command.origin.time);
        let mut out = block.output();
        let head = COMMAND | (command.after.len() as u64) << 3;
        [head, command.serial, command.id.0.into(), command.origin.thread.0.into()]
            .into_iter()
            .for_each(|value| out.put(value));
        out.put_time(command.origin.time);
        out.put(command.run.map_or(0, |run| run.timing as u64 + 1));
        if let Some(run) = command.run {
            let fields = [
                command.queue.0.into(),
                command.kind as u64,
                command.name.0.into(),
                command.bytes.0,
                command.memory as u64,
            ];
            fields.into_iter().for_each(|value| out.put(value));
            [run.start, run.end].into_iter().for_each(|time| out.put_time(time));
        }
        drop(out);
        command.after.iter().for_each(|older| block.output().put(command.serial - older));
    }
}

impl Log {
    /// Where to write a record that names no time before `earliest`.
    #[inline(always)]
    fn record(&mut self, earliest: Nanos) -> &mut Encoder {
        let (index, block) = self.records.indexed_record();
        match self.horizons.get_mut(index) {
            Some(horizon) => *horizon = earliest.min(*horizon),
            None => self.horizons.push(earliest),
        }
        block
    }

    pub(super) fn close(&mut self) -> io::Result<()> {
        let mut earliest = Nanos::MAX;
        for horizon in self.horizons.iter_mut().rev() {
            earliest = earliest.min(*horizon);
            *horizon = earliest;
        }
        self.records.close().and(self.jumps.close())
    }

    /// Gives `each` every record.
    #[inline(always)]
    pub(super) fn read(
        &self,
        definitions: &Definitions,
        progress: &Progress,
        mut each: impl FnMut(Record),
    ) -> io::Result<()> {
        let (mut needs, mut members, mut after, mut collectives) = (Vec::new(), Vec::new(), Vec::new(), 0);
        self.records.forwards(|index, block| {
            each(Record::Horizon(self.horizons.get(index).copied().unwrap_or(Nanos::MAX)));
            while !block.is_done() {
                let mut input = block.input();
                let head = input.number();
                match head & 3 {
                    SYNC => {
                        let (thread, to) = (input.id(), input.time());
                        let (from, paused) = (to - input.number(), head & 4 != 0);
                        drop(input);
                        needs.clear();
                        for _ in 0..head >> 3 {
                            needs.push(read_need(block, to, collectives));
                        }
                        each(Record::Sync(SyncInterval { thread, from, to, needs: &needs, paused }));
                    }
                    COLLECTIVE => {
                        drop(input);
                        members.clear();
                        for _ in 0..head >> 3 {
                            let mut input = block.input();
                            members.push(Point { thread: input.id(), time: input.time() });
                        }
                        collectives += 1;
                        each(Record::Collective(&members));
                    }
                    _ => {
                        drop(input);
                        each(read_command(block, head >> 3, &mut after, definitions));
                    }
                }
            }
            progress.advance(1);
        })
    }
}

/// A need of an interval that ends at `to`. The log has had `collectives` so far.
#[inline(always)]
fn read_need(block: &mut Decoder, to: Nanos, collectives: u64) -> Dependency {
    let mut input = block.input();
    let (tag, id, time, bytes) = (input.number(), input.number(), to - input.number(), input.number());
    let (source, thread) = match tag & 3 {
        0 => (Source::Thread, ThreadId(id as u32)),
        1 => (Source::Collective(collectives.wrapping_sub(id)), ThreadId::NONE),
        _ => (Source::Command(id), ThreadId::NONE),
    };
    Dependency { kind: WaitKind::ALL[tag as usize >> 2], met: Point { time, thread }, source, bytes }
}

/// A command that comes after `count` others.
#[inline(never)]
fn read_command<'a>(
    block: &mut Decoder,
    count: u64,
    after: &'a mut Vec<u64>,
    definitions: &Definitions,
) -> Record<'a> {
    let mut input = block.input();
    let (serial, id, thread) = (input.number(), input.id(), input.id());
    let enqueued = Point { thread, time: input.time() };
    let run = input.number().checked_sub(1).map(|timing| DeviceCommand {
        process: definitions.process_of(thread),
        timing: Timing::ALL[timing as usize],
        queue: input.id(),
        kind: CommandKind::ALL[input.number() as usize],
        name: input.id(),
        bytes: Bytes(input.number()),
        memory: Memory::ALL[input.number() as usize],
        start: input.time(),
        end: input.time(),
    });
    drop(input);
    after.clear();
    after.extend((0..count).map(|_| serial - block.input().number()));
    Record::Command { serial, id, enqueued, after, run }
}
