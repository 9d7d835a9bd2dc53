//! Writes the times of the commands that one look has found to have ended.

use std::sync::atomic::Ordering;

use super::backlog::Pending;
use super::driver::{self, Handle};
use super::queues::Queue;
use super::{HOST, WRITES_SERIES, emit, now};
use crate::record::{Record, Times};
use crate::series::{Packer, Timed};

#[derive(Default)]
pub(super) struct Results {
    /// The latest reading of the clock, by which every command so far had ended.
    time: u64,
    series: Packer,
    /// The events that have been read, to which the layer still has its reference.
    pub read: Vec<Handle>,
}

impl Results {
    /// Reads the clock. That serves for all the commands that a wait vouches for.
    pub fn stamp(&mut self) {
        self.time = now();
    }

    /// A series is of one queue, so [`Self::flush`] must come before another's commands.
    #[inline(always)]
    pub fn add(&mut self, queue: &Queue, &Pending { command, call, .. }: &Pending, times: Times) {
        let (queue, device) = (queue.id, queue.device as u64);
        let packed = |results: &mut Self| match times {
            Times::Device(times) if WRITES_SERIES.load(Ordering::Relaxed) => {
                results.series.add(queue, device, Timed { command, call, times })
            }
            _ => false,
        };
        if !packed(self) {
            self.flush();
            if !packed(self) {
                emit(
                    self.time,
                    Record::Executed { queue, command, device, before: call.0, after: call.1, times },
                );
            }
        }
    }

    pub fn release_events(&mut self) {
        // SAFETY: each is listed once for each reference that the layer has.
        self.read.drain(..).for_each(|event| _ = unsafe { driver::clReleaseEvent(event) });
    }

    pub fn flush(&mut self) {
        self.series.flush(|words| _ = HOST.get().map(|host| (host.write)(self.time, words)));
    }
}
