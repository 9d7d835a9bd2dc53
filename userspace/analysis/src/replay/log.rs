//! Writes a run's matched synchronisation points as a compact log, and reads them back.

use std::io;

use rustc_hash::FxHashMap;
use weft_model::*;
use weft_proto::varint::Decoder;
use weft_proto::*;

use super::DeviceCommand;
use super::spill::Spill;
use crate::diagnosis::activity::Activity;

const SYNC: u64 = 0;
const COLLECTIVE: u64 = 1;
const COMMAND: u64 = 2;

pub(super) enum Record<'a> {
    Sync(SyncInterval<'a>),
    Collective(&'a [Point]),
    Command { serial: u64, id: CommandId, enqueued: Point, after: &'a [u64], run: Option<DeviceCommand> },
}

#[derive(Default)]
pub(crate) struct Log {
    pub(super) records: Spill,
    /// Each wait's end, thread and causing thread.
    pub(super) jumps: Spill,
    pub(super) device_ns: FxHashMap<(ProcessId, Activity), Nanos>,
}

impl Observer for Log {
    #[inline]
    fn meeting(&mut self, meeting: &SyncInterval, _: &Definitions) {
        let out = self.records.record();
        out.put(SYNC);
        out.put(meeting.thread.0);
        out.put_time(meeting.to);
        out.put(meeting.to.saturating_sub(meeting.from));
        // A need that was met only after the thread went on was no need.
        let needs = meeting.needs.iter().filter(|need| need.met.time <= meeting.to);
        out.put((needs.clone().count() as u64) << 1 | u64::from(meeting.paused));
        for need in needs {
            let (source, id) = match need.source {
                Source::Thread => (0, need.met.thread.0.into()),
                Source::Collective(id) => (1, id),
                Source::Command(serial) => (2, serial),
            };
            [(need.kind as u64) << 2 | source, id, meeting.to - need.met.time, need.bytes]
                .into_iter()
                .for_each(|value| out.put(value));
        }
    }

    #[inline]
    fn wait(&mut self, wait: &Wait, _: &Definitions) {
        if wait.cause.is_some() && wait.cause != wait.origin.thread && wait.from < wait.to {
            let out = self.jumps.record();
            out.put_time(wait.to);
            out.put(wait.origin.thread.0);
            out.put(wait.cause.0);
        }
    }

    fn collective(&mut self, collective: &Collective, _: &Definitions) {
        let out = self.records.record();
        out.put(COLLECTIVE);
        out.put(collective.members.len() as u64);
        for member in &collective.members {
            out.put(member.thread.0);
            out.put_time(member.time);
        }
    }

    fn command(&mut self, command: &Command, definitions: &Definitions) {
        let out = self.records.record();
        let head = [
            COMMAND,
            command.serial,
            command.id.0.into(),
            command.origin.thread.0.into(),
            command.after.len() as u64,
        ];
        head.into_iter()
            .chain(command.after.iter().map(|older| command.serial - older))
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
            let key =
                (definitions.process_of(command.origin.thread), Activity::Device(command.kind, command.name));
            crate::diagnosis::tallies::add(self.device_ns.entry(key).or_default(), run.end - run.start);
        }
    }
}

impl Log {
    pub(super) fn close(&mut self) -> io::Result<()> {
        self.records.close().and(self.jumps.close())
    }

    #[inline]
    pub(super) fn read(
        &self,
        definitions: &Definitions,
        progress: &Progress,
        mut each: impl FnMut(&Record),
    ) -> io::Result<()> {
        let (mut needs, mut members, mut after) = (Vec::new(), Vec::new(), Vec::new());
        let decode = |input: &mut Decoder| {
            let record = match input.number() {
                SYNC => {
                    let (thread, to) = (input.id(), input.time());
                    let (from, count) = (to - input.number(), input.number());
                    needs.clear();
                    needs.extend((0..count >> 1).map(|_| {
                        let (tag, id, time, bytes) =
                            (input.number(), input.number(), to - input.number(), input.number());
                        let (source, thread) = match tag & 3 {
                            0 => (Source::Thread, ThreadId(id as u32)),
                            1 => (Source::Collective(id), ThreadId::NONE),
                            _ => (Source::Command(id), ThreadId::NONE),
                        };
                        Dependency {
                            kind: WaitKind::ALL[tag as usize >> 2],
                            met: Point { time, thread },
                            source,
                            bytes,
                        }
                    }));
                    Record::Sync(SyncInterval { thread, from, to, needs: &needs, paused: count & 1 == 1 })
                }
                COLLECTIVE => {
                    members.clear();
                    members.extend(
                        (0..input.number()).map(|_| Point { thread: input.id(), time: input.time() }),
                    );
                    Record::Collective(&members)
                }
                _ => {
                    let (serial, id, thread) = (input.number(), input.id(), input.id());
                    after.clear();
                    after.extend((0..input.number()).map(|_| serial - input.number()));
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
                    Record::Command { serial, id, enqueued, after: &after, run }
                }
            };
            each(&record);
        };
        self.records.forwards(decode, || progress.advance(1))
    }
}
