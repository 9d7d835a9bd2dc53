//! What the backend tells the recorder. An importer makes the same of another profiler's events.

use serde::{Deserialize, Serialize};

/// What a command does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Work {
    /// `name` is the number of a [`Record::Name`]. Sizes that are not known are 0.
    Kernel {
        name: u32,
        grid: [u32; 3],
        block: [u32; 3],
    },
    /// From the host to the device.
    Write {
        is_pageable: Option<bool>,
    },
    /// From the device to the host.
    Read {
        is_pageable: Option<bool>,
    },
    /// Any other copy.
    Copy,
    Fill,
}

/// A command that has run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Command {
    pub device: u32,
    pub stream: u32,
    /// On the host's clock, in nanoseconds.
    pub start: u64,
    pub end: u64,
    pub work: Work,
    pub bytes: Option<u64>,
}

/// What a call or a stream waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Awaited {
    Stream(u32),
    /// The event of this id, as it was last recorded.
    Event(u32),
    /// The event that the call of this correlation id recorded on this stream.
    Recorded {
        correlation: u32,
        stream: u32,
    },
}

/// What a call has led to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Effect {
    Ran(Command),
    RecordedEvent {
        event: u32,
        stream: u32,
    },
    /// The call itself has waited.
    Waited(Awaited),
    /// The next command of `stream` waits.
    HeldStream {
        stream: u32,
        awaited: Awaited,
    },
}

/// One record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Record<'a> {
    /// Tracing has begun.
    Started,
    /// It has ended, or could not begin, for this reason.
    Stopped(&'a str),
    /// A call of this row of the API tables is about to succeed, after this many ticks.
    Call {
        function: u16,
        correlation: u32,
        ticks: u64,
    },
    /// The call of this correlation id has had an effect.
    Effect {
        correlation: u32,
        effect: Effect,
    },
    /// A kernel's name, as its compiler mangled it.
    Name {
        number: u32,
        text: &'a str,
    },
    Device {
        number: u32,
        name: &'a str,
    },
    /// This many effects are missing, from about the last `span_ns`.
    Dropped {
        count: u64,
        span_ns: u64,
    },
}

impl<'a> Record<'a> {
    /// The longest text in a record.
    pub const MAX_TEXT_BYTES: usize = 4000;

    /// Writes it to the start of `room`, and returns its length, unless it does not fit.
    pub fn encode(&self, room: &mut [u8]) -> Option<usize> {
        postcard::to_slice(self, room).ok().map(|used| used.len())
    }

    /// The record that `bytes` start with.
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}
