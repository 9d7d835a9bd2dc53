//! Shows what the trace does not know: lost events, thinned spans, cut files and open-ended slices.

use weft_proto::{Event, HostId, Nanos, Outcome, ProcessId, ThreadId};

use super::Canvas;
use super::packets::{Label, Track};
use super::tracks::Row;
use crate::spans;

impl Canvas<'_> {
    /// Begins a slice that was already running, with a marker that says so.
    pub fn begin_unseen(&mut self, track: Track, time: Nanos, label: Label) {
        self.packets.text("start", "not seen").begin(track, time, label);
        let marker = self.packets.label("weft", "start not seen");
        self.packets.instant(track, time, marker);
    }

    /// Ends a slice, with a marker unless it simply returned.
    pub fn end_as(&mut self, track: Track, time: Nanos, outcome: Outcome) {
        if outcome == Outcome::Returned {
            return self.packets.end(track, time);
        }
        self.packets.text("end", outcome.name()).end(track, time);
        let marker = self.packets.label("weft", outcome.name());
        self.packets.instant(track, time, marker);
    }

    pub fn end_of_host(&self, host: HostId) -> Nanos {
        spans::end_of_host(self.trace, host)
    }

    pub fn end_of_thread(&self, thread: ThreadId) -> Nanos {
        self.end_of_host(self.definitions.processes[self.definitions.process_of(thread)].host_id())
    }

    /// Draws a gap of `process`, or with none, of its whole host.
    fn gap(&mut self, (host, process): (HostId, ProcessId), (from, to): (Nanos, Nanos), name: &str) {
        let span = (from.max(self.span.0), to.min(self.span.1).max(from).max(self.span.0));
        let track = self.lane(if process.is_some() { Row::Gaps(process) } else { Row::HostGaps(host) }, span);
        let label = self.packets.label("gap", name);
        self.packets.slice(track, span, label);
    }
}

pub(super) fn loss(canvas: &mut Canvas, event: &Event, count: u64, span_ns: Nanos) {
    let thread = &canvas.definitions.threads[event.thread];
    canvas.packets.known("count", Some(count).filter(|&count| count > 0));
    if event.thread.is_some() {
        canvas.packets.number("tid", thread.tid);
    }
    canvas.gap(
        (event.host, thread.process_id()),
        (canvas.before(event.time, span_ns), event.time),
        "lost events",
    );
}

/// Draws each host's recording with its setting, and the gaps that no event tells of.
pub(super) fn recording(canvas: &mut Canvas) {
    let (trace, definitions) = (canvas.trace, canvas.definitions);
    for file in trace.files() {
        let (host, shift) = (&definitions.hosts[file.host], definitions.shift(file.host));
        let (start, end) = (shift.apply(file.start).max(canvas.span.0), canvas.end_of_host(file.host));
        if start <= end {
            let track = canvas.lane(Row::Recording(file.host), (start, end));
            let packets = &mut canvas.packets;
            packets.text("host", &host.name).text("kernel", &host.kernel).text("cpu", &host.cpu_model);
            packets.number("lost_events", file.lost_events).number("damaged_chunks", file.damaged_chunks());
            if trace.files().len() > 1 {
                packets.known("clock_error_ns", shift.error_ns);
            }
            let name = if host.command.is_empty() { "recording".into() } else { host.command.join(" ") };
            let label = packets.label("weft", &name);
            packets.slice(track, (start, end), label);
        }
        let reason = match file.ending {
            None => "the file is cut short",
            Some(ending) if ending.events_until_ns != 0 => "past --max-size",
            Some(_) => continue,
        };
        if end < canvas.span.1 || canvas.span.1 == trace.whole_span().1 {
            canvas.gap((file.host, ProcessId::NONE), (end, canvas.span.1), reason);
        }
    }
    for (thinning, host, span) in spans::thinned(trace) {
        canvas.packets.text("reason", thinning.reason);
        canvas.gap((host, thinning.process), span, &format!("thinned: {}", thinning.name));
    }
    let first_host = trace.files().first().map_or(HostId::NONE, |file| file.host);
    for thread in definitions.unrecorded.iter().filter(|it| trace.selects(ProcessId(it.process))) {
        let (process, start) = (ProcessId(thread.process), canvas.span.0);
        canvas.packets.text("reason", &thread.reason);
        canvas.gap((definitions.processes[process].host_id(), process), (start, start), "unrecorded thread");
    }
    for notice in
        definitions.notices.iter().filter(|notice| notice.process == 0 || trace.selects(notice.process_id()))
    {
        canvas.gap((first_host, notice.process_id()), (canvas.span.0, canvas.span.0), &notice.text);
    }
}
