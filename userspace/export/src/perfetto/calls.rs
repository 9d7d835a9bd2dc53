//! Each thread's library calls, OpenMP work and tasks, as nested slices.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use weft_proto::{Entry, Event, FrameId, Kind, Level, Nanos, Nested, OpenCalls, Outcome, ThreadId};

use super::Canvas;
use super::details::Details;
use super::messages::Messages;
use super::packets::{Arrow, Label, Strings, Track};
use super::tracks::Row;
use crate::labels;

/// Perfetto drops slices that nest deeper than 255.
const MAX_DEPTH: usize = 200;

struct Open {
    level: Level,
    label: Label,
    start: Nanos,
    site: Option<u64>,
    start_seen: bool,
    /// The arrows that leave it, until its beginning is written. They are known only from the events
    /// inside it, and Perfetto needs them on the beginning.
    unwritten: Option<Vec<Arrow>>,
    /// The arrows that end at it, with the times at which they start.
    incoming: Vec<(Arrow, Nanos)>,
    details: Details,
}

impl Nested for Open {
    fn level(&self) -> Option<Level> {
        Some(self.level)
    }
}

struct Thread {
    track: Track,
    stack: OpenCalls<Open>,
    /// The last time at which a slice began or ended.
    last: Nanos,
    /// Since when nothing is missing, if a loss or the selection may have hidden the start of a call.
    whole_since: Option<Nanos>,
}

#[derive(Default)]
pub(super) struct Calls {
    threads: BTreeMap<ThreadId, Thread>,
    labels: FxHashMap<(Level, FrameId), Label>,
    sites: FxHashMap<FrameId, u64>,
    messages: Messages,
    arrows: u64,
}

impl Calls {
    pub fn new(messages: Messages) -> Self {
        Self { arrows: messages.last_id(), messages, ..Default::default() }
    }

    fn thread(&mut self, canvas: &mut Canvas, id: ThreadId) -> &mut Thread {
        self.threads.entry(id).or_insert_with(|| Thread {
            track: canvas.thread(id).track,
            stack: OpenCalls::default(),
            last: canvas.span.0,
            whole_since: canvas.trace.selection().from.map(|_| canvas.span.0),
        })
    }

    pub fn event(&mut self, canvas: &mut Canvas, event: &Event) {
        if !event.thread.is_some() {
            return;
        }
        match event.kind {
            Kind::Enter { function, site, entry, .. } => {
                self.open(canvas, event, Level::Call(function), site, entry != Entry::AlreadyOpen);
            }
            Kind::WorkBegin { body, .. } => self.open(canvas, event, Level::Work, body, true),
            Kind::TaskBegin { body } => self.open(canvas, event, Level::Task, body, true),
            Kind::Exit { function, result, outcome } => {
                self.close(canvas, event, Level::Call(function), result, outcome);
            }
            Kind::WorkEnd { .. } => self.close(canvas, event, Level::Work, 0, Outcome::Returned),
            Kind::TaskEnd { .. } => self.close(canvas, event, Level::Task, 0, Outcome::Returned),
            Kind::Polls { function, count, busy_ns, span_ns, .. }
                if canvas.definitions.is_counted(&event.kind) =>
            {
                let name = format!("{} (counted calls)", canvas.definitions.functions[function].name);
                let (label, span) = (canvas.packets.label("counted", &name), (event.time, event.time));
                let track = self.thread(canvas, event.thread).room(canvas, event.thread, span);
                canvas.packets.number("count", count).number("wait_ns", busy_ns).number("span_ns", span_ns);
                canvas.packets.instant(track, event.time, label);
            }
            Kind::Polls { function, site, count, busy_ns, span_ns } => {
                let function = &canvas.definitions.functions[function];
                let label = canvas.packets.label("polls", &labels::polls(function));
                let span = (canvas.before(event.time, span_ns), event.time);
                let site = self.site(canvas, site);
                let track = self.thread(canvas, event.thread).room(canvas, event.thread, span);
                canvas.packets.number("count", count).number("busy_ns", busy_ns);
                if let Some(site) = site {
                    canvas.packets.interned_text("site", site);
                }
                canvas.packets.slice(track, span, label);
            }
            Kind::Range { function, span_ns } => {
                let label = self.label(canvas, Level::Call(function), FrameId::NONE);
                let span = (canvas.before(event.time, span_ns), event.time);
                let track = self.thread(canvas, event.thread).room(canvas, event.thread, span);
                match span_ns {
                    0 => canvas.packets.instant(track, event.time, label),
                    _ => canvas.packets.slice(track, span, label),
                }
            }
            Kind::Lost { span_ns, .. } => {
                let thread = self.thread(canvas, event.thread);
                thread.unwind(canvas, 0, canvas.before(event.time, span_ns), Outcome::Unseen);
                thread.whole_since = Some(event.time);
            }
            Kind::ThreadEnd {} => {
                if let Some(mut thread) = self.threads.remove(&event.thread) {
                    thread.unwind(canvas, 0, event.time, Outcome::StillOpen);
                }
            }
            detail => {
                if let Some(open) = self.thread(canvas, event.thread).stack.last_mut() {
                    open.details.add(detail);
                }
            }
        }
    }

    /// Starts an arrow from the call that `event` is in, and returns it with the time at which it starts.
    pub fn start_arrow(&mut self, canvas: &mut Canvas, event: &Event) -> (Arrow, Nanos) {
        self.arrows += 1;
        let arrow = Arrow(self.arrows);
        let thread = self.thread(canvas, event.thread);
        if let Some(Open { level: Level::Call(_), unwritten: Some(arrows), start, .. }) =
            thread.stack.last_mut()
        {
            arrows.push(arrow);
            return (arrow, *start);
        }
        // The call was not traced, or is already written.
        thread.write_beginning(canvas);
        thread.last = thread.last.max(event.time);
        let label = canvas.packets.label("weft", "started here");
        canvas.packets.start_arrow(arrow);
        canvas.packets.instant(thread.track, thread.last, label);
        (arrow, thread.last)
    }

    pub fn finish(self, canvas: &mut Canvas) {
        for (id, mut thread) in self.threads {
            thread.unwind(canvas, 0, canvas.end_of_thread(id), Outcome::StillOpen);
        }
    }

    fn site(&mut self, canvas: &mut Canvas, frame: FrameId) -> Option<u64> {
        let intern =
            || canvas.packets.intern(Strings::ArgumentValues, &labels::site(canvas.definitions, frame));
        frame.is_some().then(|| *self.sites.entry(frame).or_insert_with(intern))
    }

    fn label(&mut self, canvas: &mut Canvas, level: Level, body: FrameId) -> Label {
        let body = if let Level::Call(_) = level { FrameId::NONE } else { body };
        let definitions = canvas.definitions;
        *self.labels.entry((level, body)).or_insert_with(|| match level {
            Level::Call(id) => {
                canvas.packets.label(definitions.functions[id].api().name(), &definitions.functions[id].name)
            }
            Level::Work => canvas.packets.label("work", &format!("work {}", definitions.frame_name(body))),
            _ => canvas.packets.label("task", &format!("task {}", definitions.frame_name(body))),
        })
    }

    fn open(&mut self, canvas: &mut Canvas, event: &Event, level: Level, frame: FrameId, start_seen: bool) {
        let (label, site) = (self.label(canvas, level, frame), self.site(canvas, frame));
        let (outgoing, incoming) = match level {
            Level::Call(function) => self.messages.at(event.thread, event.time, function),
            _ => Default::default(),
        };
        let thread = self.thread(canvas, event.thread);
        if thread.stack.len() >= MAX_DEPTH {
            thread.unwind(canvas, 0, event.time, Outcome::Unseen);
        }
        thread.write_beginning(canvas);
        thread.last = thread.last.max(event.time);
        let (start, unwritten) = (thread.last, Some(outgoing));
        thread.stack.push(Open {
            level,
            label,
            start,
            site,
            start_seen,
            unwritten,
            incoming,
            details: Details::default(),
        });
    }

    fn close(&mut self, canvas: &mut Canvas, event: &Event, level: Level, result: i32, outcome: Outcome) {
        let thread = self.thread(canvas, event.thread);
        if let Some(depth) = thread.stack.depth_of(level) {
            thread.unwind(canvas, depth + 1, event.time, Outcome::Unseen);
            thread.stack[depth].details.result = result;
            return thread.unwind(canvas, depth, event.time, outcome);
        }
        // It began before the selection, or its entry was lost. Only the part known to be in it is drawn.
        let start = thread.whole_since.filter(|_| thread.stack.is_empty()).unwrap_or(event.time);
        let span = (start.min(event.time), event.time);
        let track = thread.room(canvas, event.thread, span);
        let label = self.label(canvas, level, FrameId::NONE);
        canvas.begin_unseen(track, span.0, label);
        canvas.end_as(track, span.1, outcome);
    }
}

impl Thread {
    fn write_beginning(&mut self, canvas: &mut Canvas) {
        let Some(open) = self.stack.last_mut() else { return };
        let Some(arrows) = open.unwritten.take() else { return };
        arrows.into_iter().for_each(|arrow| canvas.packets.start_arrow(arrow));
        if let Some(site) = open.site {
            canvas.packets.interned_text("site", site);
        }
        if open.start_seen {
            canvas.packets.begin(self.track, open.start, open.label);
        } else {
            canvas.begin_unseen(self.track, open.start, open.label);
        }
    }

    /// Ends every open slice but the outermost `depth`.
    fn unwind(&mut self, canvas: &mut Canvas, depth: usize, time: Nanos, outcome: Outcome) {
        self.write_beginning(canvas);
        self.last = self.last.max(time);
        while let Some(open) = self.stack.pop_inside(depth) {
            canvas.packets.end_arrows(self.track, (open.start, self.last), &open.incoming, "message arrives");
            open.details.describe(canvas);
            canvas.end_as(self.track, self.last, outcome);
        }
    }

    /// A track for a slice that is known only once it has ended: the thread's own, if it fits there.
    fn room(&mut self, canvas: &mut Canvas, id: ThreadId, span: (Nanos, Nanos)) -> Track {
        if span.0 < self.last {
            return canvas.lane(Row::Overlaps(id), span);
        }
        self.write_beginning(canvas);
        self.last = span.1;
        self.track
    }
}
