//! One process's queues and device clocks, and the writing of its finished commands.

use rustc_hash::FxHashMap;
use weft_gpu_bridge::clock::{DeviceClock, Fit, Observation, Update};
use weft_gpu_bridge::record::command_id;
use weft_gpu_bridge::series::{Series, Timed};
use weft_proto::{
    CommandId, DeviceTime, FitId, Kind, Nanos, ProcessId, QueueId, Stream, StreamKind, Timing, schema,
};

use crate::output::Output;

/// A program that makes a queue for each command must not keep a stream open for each.
const MOST_OPEN_STREAMS: usize = 256;
const MOST_DEVICES: usize = 4096;
/// A series of fewer commands than this is fitted as fast one by one.
const LONG_SERIES: usize = 8;
/// Over a longer span than this, the host's ticks may not keep to one rate.
const BRIEF_SERIES_NS: Nanos = 2_000_000;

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
    /// The drift of that fit.
    drift: f64,
}

impl Clock {
    /// Gives false if no fit explains the command.
    fn observe(&mut self, out: &mut Output, seen: &Observation) -> bool {
        let fit = match self.clock.observe(seen) {
            Update::Impossible => return false,
            Update::Holds => return true,
            Update::Revised(fit) => fit,
            Update::Started { closed, fit } => {
                closed.into_iter().for_each(|closed| define_fit(out, self.fit, closed));
                self.fit = out.new_id();
                fit
            }
        };
        self.drift = fit.drift;
        define_fit(out, self.fit, fit);
        true
    }

    /// Whether one fit explains a whole series. It is asked only about the three commands that leave it the least
    /// room: those queued soonest after their calls began and latest before they returned, and the last to end.
    fn observe_together(
        &mut self,
        out: &mut Output,
        series: Series,
        ended: impl Fn(Timed) -> Ended,
    ) -> Option<()> {
        let (first, last) = (series.commands().next()?, series.commands().last()?);
        let span = ended(last).call.1.checked_sub(ended(first).call.0).filter(|&ns| ns < BRIEF_SERIES_NS)?;
        let ticks = last.call.1.checked_sub(first.call.0).filter(|&ticks| ticks > 0)?;
        let rate = span as f64 / ticks as f64 / (1.0 + self.drift);
        let mut tightest = [(f64::NEG_INFINITY, first); 3];
        for timed @ Timed { call, times: [queued, _, start, end], .. } in series.commands() {
            ((1..=start).contains(&queued) && start <= end && call.1 <= last.call.1).then_some(())?;
            let since = |time: u64, origin: u64| f64::from(time.wrapping_sub(origin) as u32);
            let lead = |ticks| since(ticks, first.call.0) * rate - since(queued, first.times[0]);
            for (best, now) in
                tightest.iter_mut().zip([lead(call.0), -lead(call.1), since(end, first.times[0])])
            {
                if now > best.0 {
                    *best = (now, timed);
                }
            }
        }
        let fit = self.fit;
        let explains = |(_, timed): (f64, Timed)| {
            let (Ended { call: (before, after), learned, .. }, [queued, .., end]) =
                (ended(timed), timed.times);
            self.observe(out, &Observation { before, after, learned, queued, end }) && self.fit == fit
        };
        tightest.into_iter().all(explains).then_some(())
    }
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
        if !clock.observe(out, &Observation { before, after, learned: ended.learned, queued, end }) {
            return self.bound(out, ended);
        }
        let fit = clock.fit;
        self.write(out, ended, Timing::Device, fit, [queued, submit.clamp(queued, start), start, end]);
    }

    /// The same, for commands that the host learned of at one time. `ended` gives the host's times of one.
    pub fn timed_together(&mut self, out: &mut Output, series: Series, ended: impl Fn(Timed) -> Ended) {
        let clock = self.clocks.get_mut(&series.device).filter(|_| series.commands().len() >= LONG_SERIES);
        let fit = clock.and_then(|clock| clock.observe_together(out, series, &ended).map(|()| clock.fit));
        let Some((fit, first)) = fit.zip(series.commands().next()) else {
            return series
                .commands()
                .for_each(|timed| self.timed(out, ended(timed), series.device, timed.times));
        };
        let Ended { queue, time, .. } = ended(first);
        let (stream, queue, timing) = (self.stream(out, queue), queue.id, Timing::Device);
        for Timed { command, times: [queued, submit, start, end], .. } in series.commands() {
            let command = CommandId(command_id(command));
            let [queued, submit, start, end] =
                [queued, submit.clamp(queued, start), start, end].map(DeviceTime);
            out.writer.push(
                stream,
                time,
                Kind::Executed { queue, command, timing, fit, queued, submit, start, end },
            );
        }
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
        let (stream, queue, command) = (self.stream(out, ended.queue), ended.queue.id, ended.command);
        let [queued, submit, start, end] = times.map(DeviceTime);
        out.writer.push(
            stream,
            ended.time,
            Kind::Executed { queue, command, timing, fit, queued, submit, start, end },
        );
    }

    fn stream(&mut self, out: &mut Output, Queue { id, process, .. }: Queue) -> Stream {
        if self.streams.len() >= MOST_OPEN_STREAMS && !self.streams.contains_key(&id) {
            self.close_streams(out);
        }
        *self.streams.entry(id).or_insert_with(|| out.writer.open(StreamKind::Queue, id.0, process))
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
