//! Takes the layer's queues and command times. Each thread has its own buffer, so one may name a queue before another
//! has described it.

use rustc_hash::FxHashMap;
use weft_gpu_bridge::record::{Record, Times, command_id};
use weft_gpu_bridge::series::{Series, Timed};
use weft_proto::{CommandId, Nanos};

use super::devices::{Devices, Ended, Queue};
use crate::calls::Context;

/// A start that a callback missed lies within the enqueue call. It still counts as timed if that doubt is
/// below this many nanoseconds, or below one part in `DOUBT_PARTS` of the command.
const SMALL_DOUBT_NS: Nanos = 5_000;
const DOUBT_PARTS: Nanos = 20;

#[derive(Default)]
pub struct Layered {
    queues: FxHashMap<u32, Queue>,
}

impl Layered {
    pub fn queue(&mut self, devices: &mut Devices, cx: &mut Context, number: u32) -> Queue {
        *self.queues.entry(number).or_insert_with(|| devices.add_queue(cx.out, cx.streams.process))
    }

    /// Takes commands that had all ended by `time`.
    pub fn series(&mut self, devices: &mut Devices, cx: &mut Context, time: Nanos, series: Series) {
        let (queue, clock) = (self.queue(devices, cx, series.queue), cx.clock);
        let ended = |Timed { command, call, .. }| {
            let (command, call) = (CommandId(command_id(command)), (clock.time(call.0), clock.time(call.1)));
            Ended { queue, command, call, learned: time, time }
        };
        devices.timed_together(cx.out, series, ended);
    }

    pub fn record(&mut self, devices: &mut Devices, cx: &mut Context, time: Nanos, record: Record) {
        match record {
            Record::Queue { queue, device, out_of_order, name } => {
                let queue = self.queue(devices, cx, queue);
                devices.describe(cx.out, queue, device, &String::from_utf8_lossy(name), out_of_order);
            }
            Record::Enqueue { .. } | Record::Depends(_) | Record::AwaitQueue { .. } => {}
            Record::Executed { queue, command, device, before, after, times } => {
                let (queue, command) = (self.queue(devices, cx, queue), CommandId(command_id(command)));
                let call = (cx.clock.time(before), cx.clock.time(after));
                let ended = Ended { queue, command, call, learned: time, time };
                let by = |end| Ended { learned: cx.clock.time(end).min(time), ..ended };
                match times {
                    Times::Device(times) => devices.timed(cx.out, ended, device, times),
                    Times::EndedBy(end) => devices.bound(cx.out, by(end)),
                    Times::Callback { start, end, missed_start } => {
                        let (ended, start) = (by(end), cx.clock.time(start));
                        let doubt = if missed_start { start.saturating_sub(call.0) } else { 0 };
                        if doubt <= SMALL_DOUBT_NS.max(ended.learned.saturating_sub(start) / DOUBT_PARTS) {
                            devices.called_back(cx.out, ended, start);
                        } else {
                            devices.bound(cx.out, ended);
                        }
                    }
                }
            }
        }
    }
}
