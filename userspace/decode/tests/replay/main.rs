//! Feeds the decoders what threads and uprobes wrote, and reads the result back as a trace.

mod blocks;
mod uprobes;

use weft_decode::{Output, ProcessCalls, Shared, ThreadStreams, TickClock};
use weft_proto::schema::{Host, Process, Thread};
use weft_proto::{MAGIC, Nanos, ProcessId, ThreadId, Trace};

/// Later than any captured time.
const END: Nanos = 1 << 50;

/// The recorder's side of one process of two threads. A tick is a nanosecond.
struct Replay {
    out: Output,
    shared: Shared,
    process: ProcessCalls,
    streams: [ThreadStreams; 2],
    clock: TickClock,
}

impl Replay {
    fn new() -> Self {
        let (mut out, mut clock) = (Output::new(Host::default(), &[]), TickClock::new((0, 0)));
        clock.update((END, END));
        out.writer.define(Process { id: 1, host: 1, pid: 1, traced: true, ..Default::default() });
        (1..=2).for_each(|id| out.writer.define(Thread { id, process: 1, tid: id, ..Default::default() }));
        let streams = [1, 2].map(|id| ThreadStreams::new(ThreadId(id), ProcessId(1)));
        Self { out, shared: Shared::default(), process: ProcessCalls::default(), streams, clock }
    }

    fn finish(self) -> Trace {
        let mut bytes = MAGIC.to_vec();
        self.out.writer.finish(END).unwrap().iter().for_each(|chunk| chunk.frame(&mut bytes));
        Trace::from_bytes([bytes]).unwrap()
    }
}

/// The index of a function in the API tables.
fn function(name: &str) -> u16 {
    weft_apis::functions().iter().position(|row| row.name == name).unwrap() as u16
}
