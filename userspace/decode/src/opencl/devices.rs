//! One process's queues and device clocks, and the writing of its finished commands.

use rustc_hash::FxHashMap;
use weft_gpu_bridge::clock::{DeviceClock, Fit, Observation, Update};
use weft_proto::{
    CommandId, DeviceTime, FitId, Kind, Nanos, ProcessId, QueueId, Stream, StreamKind, Timing, schema,
};

use crate::output::Output;

/// A program that makes a queue for each command must not keep a stream open for each.
const MOST_OPEN_STREAMS: usize = 256;
const MOST_DEVICES: usize = 4096;

/// A queue, as far as its commands need it.
#[derive(Clone, Copy)]
pub struct Queue {
    pub id: QueueId,
    process: ProcessId,
    index: u32,
}

/// A command that has ended, with the host's times of it.
#[derive(Clone, Copy)]
pub struct Ended {
    pub queue: Queue,
    pub command: CommandId,
    /// Before and after its enqueue call.
    pub call: (Nanos, Nanos),
    /// When the host knew that it had ended.
    pub learned: Nanos,
    /// The time of its event.
    pub time: Nanos,
}

#[derive(Default)]
struct Clock {
    clock: DeviceClock,
    fit: FitId,
}

#[derive(Default)]
pub struct Devices {
    /// Their handles, by number.
    devices: Vec<u64>,
    queues: u32,
    clocks: FxHashMap<u64, Clock>,
    streams: FxHashMap<QueueId, Stream>,
}

fn define_fit(out: &mut Output, id: FitId, Fit { device_ns, host_ns, drift, error_ns }: Fit) {
    out.writer.define(schema::ClockFit { id: id.0, host: 1, device_ns, host_ns, drift, error_ns });
}

impl Devices {
    /// A new queue of which nothing is known yet.
    pub fn add_queue(&mut self, out: &mut Output, process: ProcessId) -> Queue {
        let index = self.queues;
        self.queues = index.wrapping_add(1);
        let id = out.define(|id| schema::Queue { id, process: process.0, index, ..Default::default() });
        Queue { id, process, index }
    }

    pub fn describe(&mut self, out: &mut Output, queue: Queue, handle: u64, name: &str, out_of_order: bool) {
        let device = self.devices.iter().position(|known| *known == handle).unwrap_or(self.devices.len());
        if device == self.devices.len() && device < MOST_DEVICES {
            self.devices.push(handle);
        }
        let (id, process, index, device) = (queue.id.0, queue.process.0, queue.index, device as u32);
        out.writer.define(schema::Queue {
            id,
            process,
            index,
            device,
            device_name: name.into(),
            out_of_order,
        });
    }

    /// Writes a command with its queued, submit, start and end times on the clock that `key` stands for.
    /// A queued time of 0 is one that is not known.
    pub fn timed(
        &mut self,
        out: &mut Output,
        ended: Ended,
        key: u64,
        [queued, submit, start, end]: [u64; 4],
    ) {
        let (before, mut after) = ended.call;
        let queued = if (1..=start).contains(&queued) {
            queued
        } else {
            after = ended.learned;
            start
        };
        if start > end || (self.clocks.len() >= MOST_DEVICES && !self.clocks.contains_key(&key)) {
            return self.bound(out, ended);
        }
        let clock = self.clocks.entry(key).or_default();
        match clock.clock.observe(&Observation { before, after, learned: ended.learned, queued, end }) {
            Update::Impossible => return self.bound(out, ended),
            Update::Holds => {}
            Update::Revised(fit) => define_fit(out, clock.fit, fit),
            Update::Started { closed, fit } => {
                closed.into_iter().for_each(|closed| define_fit(out, clock.fit, closed));
                clock.fit = out.new_id();
                define_fit(out, clock.fit, fit);
            }
        }
        let fit = clock.fit;
        self.write(out, ended, Timing::Device, fit, [queued, submit.clamp(queued, start), start, end]);
    }

    /// Writes a command whose start and end the host saw.
    pub fn called_back(&mut self, out: &mut Output, ended: Ended, start: Nanos) {
        let (queued, end) = (ended.call.0.min(ended.learned), ended.learned);
        self.write(
            out,
            ended,
            Timing::Callback,
            FitId::NONE,
            [queued, queued, start.clamp(queued, end), end],
        );
    }

    /// Writes a command of which only the limits are known.
    pub fn bound(&mut self, out: &mut Output, ended: Ended) {
        let queued = ended.call.0.min(ended.learned);
        self.write(out, ended, Timing::Bound, FitId::NONE, [queued, queued, queued, ended.learned]);
    }

    fn write(&mut self, out: &mut Output, ended: Ended, timing: Timing, fit: FitId, times: [u64; 4]) {
        let (Queue { id: queue, process, .. }, command) = (ended.queue, ended.command);
        if self.streams.len() >= MOST_OPEN_STREAMS && !self.streams.contains_key(&queue) {
            self.close_streams(out);
        }
        let stream = *self
            .streams
            .entry(queue)
            .or_insert_with(|| out.writer.open(StreamKind::Queue, queue.0, process));
        let [queued, submit, start, end] = times.map(DeviceTime);
        out.writer.push(
            stream,
            ended.time,
            Kind::Executed { queue, command, timing, fit, queued, submit, start, end },
        );
    }

    fn close_streams(&mut self, out: &mut Output) {
        self.streams.drain().for_each(|(_, stream)| out.writer.close(stream));
    }

    /// Writes each clock's last and best fit.
    pub fn close(mut self, out: &mut Output) {
        for clock in self.clocks.values() {
            clock.clock.fit().into_iter().for_each(|fit| define_fit(out, clock.fit, fit));
        }
        self.close_streams(out);
    }
}
