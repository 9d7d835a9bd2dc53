//! The trace that is being written, which every part of the recorder adds to.

use weft_decode::{KernelFrames, Output, Shared, TickClock};
use weft_proto::schema;

use crate::clock;

pub struct Recording {
    pub host: schema::Host,
    pub out: Output,
    pub shared: Shared,
    pub kernel_frames: KernelFrames,
    pub clock: TickClock,
    /// The names of the counters, by the numbers that their samples carry.
    pub counters: Vec<String>,
    /// When the first Python process began. A script that has changed since may not be the one that runs.
    pub python_since: Option<std::time::SystemTime>,
    /// In a recording of the whole system, how long the CPUs had been busy as it began.
    pub earlier_busy_ns: Option<weft_proto::Nanos>,
    uses_ticks: bool,
}

impl Recording {
    pub fn new(host: schema::Host, user_functions: &[String]) -> Self {
        let (out, uses_ticks) = (Output::new(host.clone(), user_functions), clock::ticks_are_usable());
        Self {
            host,
            out,
            shared: Shared::default(),
            kernel_frames: KernelFrames::default(),
            clock: TickClock::new(clock::reading(uses_ticks)),
            counters: Vec::new(),
            python_since: None,
            earlier_busy_ns: None,
            uses_ticks,
        }
    }

    /// Reads both clocks, and returns the time.
    pub fn read_clock(&mut self) -> weft_proto::Nanos {
        let reading = clock::reading(self.uses_ticks);
        self.clock.update(reading);
        reading.1
    }

    /// Writes the host's definition again.
    pub fn publish_host(&mut self) {
        self.out.writer.define(self.host.clone());
    }
}
