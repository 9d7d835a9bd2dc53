//! System calls, long sleeps, page faults, counters, resident sizes and interrupts.
//!
//! System calls have a track of their own under each thread: a signal handler or a loss can make them
//! cross the library calls, and on one track that would corrupt both.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use weft_proto::{Event, Kind, NameId, Nanos, Outcome, ProcessId, ThreadId};

use super::Canvas;
use super::tracks::Row;
use crate::labels;

/// How much of a sleep's stack its marker shows.
const SLEEP_FRAMES: usize = 24;

#[derive(Default)]
pub(super) struct Kernel {
    /// The threads that are in a system call.
    open: BTreeSet<ThreadId>,
    /// The files that those calls have used.
    files: FxHashMap<ThreadId, Vec<NameId>>,
    faults: FxHashMap<(ProcessId, &'static str), u64>,
    counts: FxHashMap<(ProcessId, NameId), u64>,
}

impl Kernel {
    pub fn event(&mut self, canvas: &mut Canvas, event: &Event) {
        let Event { time, thread, .. } = *event;
        match event.kind {
            Kind::SyscallEnter { function } => {
                self.abandon(canvas, thread, time, Outcome::Unseen);
                self.open.insert(thread);
                let track = canvas.row(Row::Syscalls(thread));
                let label = canvas.packets.label("syscall", &canvas.definitions.functions[function].name);
                canvas.packets.begin(track, time, label);
            }
            Kind::Accessed { file, .. } if file.is_some() => self.files.entry(thread).or_default().push(file),
            Kind::SyscallExit { function, result } => {
                let track = canvas.row(Row::Syscalls(thread));
                // A copy gives the file that it writes first.
                for (key, file) in
                    ["file", "from"].into_iter().zip(self.files.remove(&thread).unwrap_or_default())
                {
                    canvas.packets.text(key, &canvas.definitions.names[file].text);
                }
                canvas.packets.number("result", result);
                if self.open.remove(&thread) {
                    canvas.packets.end(track, time);
                } else {
                    // With no start there is no slice, and the report counts no call either.
                    let name = format!("{} returns", canvas.definitions.functions[function].name);
                    let label = canvas.packets.label("weft", &name);
                    canvas.packets.instant(track, time, label);
                }
            }
            Kind::ThreadEnd {} => self.abandon(canvas, thread, time, Outcome::StillOpen),
            Kind::Slept { stack, span_ns } => {
                let definitions = canvas.definitions;
                let frames = definitions.frames_of(stack).take(SLEEP_FRAMES);
                let frames: Vec<_> = frames.map(|frame| labels::site(definitions, frame)).collect();
                let (track, label) =
                    (canvas.row(Row::Syscalls(thread)), canvas.packets.label("sleep", "long sleep"));
                canvas.packets.number("slept_ns", span_ns).text("stack", &frames.join("\n"));
                canvas.packets.instant(track, time, label);
            }
            Kind::Faults { minor, major } => {
                let process = canvas.definitions.process_of(thread);
                for (name, count) in [("minor page faults", minor), ("major page faults", major)] {
                    if count > 0 {
                        let total = self.faults.entry((process, name)).or_default();
                        *total = total.saturating_add(count);
                        let track = canvas.row(Row::Faults(process, name));
                        canvas.packets.counter(track, time, *total);
                    }
                }
            }
            // The kernel's own totals of page faults have their tracks.
            Kind::Counter { counter, count, .. }
                if canvas.definitions.names[counter].text != weft_proto::PAGE_FAULTS =>
            {
                let process = canvas.definitions.process_of(thread);
                let total = self.counts.entry((process, counter)).or_default();
                *total = total.saturating_add(count);
                let track = canvas.row(Row::Counter(process, counter));
                canvas.packets.counter(track, time, *total);
            }
            Kind::Resident { bytes, .. } => {
                let track = canvas.row(Row::Resident(canvas.definitions.process_of(thread)));
                canvas.packets.counter(track, time, bytes);
            }
            Kind::Interrupt { cpu, name, soft, span_ns } => {
                let span = (canvas.before(time, span_ns), time);
                let track = canvas.lane(Row::Interrupts(event.host, cpu), span);
                let category = if soft { "softirq" } else { "irq" };
                let label = canvas.packets.label(category, &canvas.definitions.names[name].text);
                canvas.packets.slice(track, span, label);
            }
            _ => {}
        }
    }

    fn abandon(&mut self, canvas: &mut Canvas, thread: ThreadId, time: Nanos, outcome: Outcome) {
        if self.open.remove(&thread) {
            let track = canvas.row(Row::Syscalls(thread));
            canvas.end_as(track, time, outcome);
        }
    }

    pub fn finish(mut self, canvas: &mut Canvas) {
        while let Some(&thread) = self.open.first() {
            self.abandon(canvas, thread, canvas.end_of_thread(thread), Outcome::StillOpen);
        }
    }
}
