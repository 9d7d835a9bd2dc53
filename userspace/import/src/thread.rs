//! Nests one thread's slices. The profiler times each kind apart, so their edges can cross.

use weft_apis::cuda::CudaOp;
use weft_decode::Output;
use weft_proto::*;

use crate::items::Layer;
use crate::names::{Callee, Catalogue};

/// A slice that overhangs the one around it by less is inside it: some profiles have whole microseconds.
const ROUNDING_NS: Nanos = 2_000;
/// Perfetto draws none deeper. Calls still nest beyond it.
const MAX_DEPTH: usize = 180;

#[derive(Clone, Copy)]
pub struct Slice {
    pub layer: Layer,
    pub callee: Callee,
    pub start: Nanos,
    pub end: Nanos,
    pub correlation: u32,
}

struct Open {
    slice: Slice,
    /// The path of what lies inside it, and the innermost place on that in the user's Python code, or else in any.
    stack: StackId,
    site: FrameId,
    is_in_python: bool,
}

pub struct Thread {
    pub id: ThreadId,
    stream: Stream,
    /// The time of its last event.
    time: Nanos,
    /// When it ends, unless it has.
    end: Option<Nanos>,
    open: Vec<Open>,
    /// The slices that do not nest, last to end first.
    crossing: Vec<Slice>,
}

impl Thread {
    pub fn new(about: schema::Thread, (start, end): (Nanos, Nanos), out: &mut Output) -> Self {
        let process = about.process_id();
        let id: ThreadId = out.define(|id| schema::Thread { id, ..about });
        let stream = out.writer.open(StreamKind::Calls, id.0, process);
        out.writer.push(stream, start, Kind::ThreadBegin { state: State::Unknown, cpu: 0 });
        Self { id, stream, time: start, end: Some(end), open: Vec::new(), crossing: Vec::new() }
    }

    fn push(&mut self, time: Nanos, kind: Kind, out: &mut Output) {
        self.time = self.time.max(time);
        out.writer.push(self.stream, self.time, kind);
    }

    /// Ends the slices that are over by `now`.
    fn close(&mut self, now: Nanos, out: &mut Output) {
        loop {
            let next_exit = self.open.last().map_or(Nanos::MAX, |open| open.slice.end);
            if let Some(Slice { callee, start, end, .. }) =
                self.crossing.pop_if(|it| it.end <= now.min(next_exit))
            {
                self.push(end, Kind::Range { function: callee.function, span_ns: end - start }, out);
            } else if let Some(Open { slice, .. }) = self.open.pop_if(|open| open.slice.end <= now) {
                self.push(
                    slice.end,
                    Kind::Exit { function: slice.callee.function, result: 0, outcome: Outcome::Returned },
                    out,
                );
            } else {
                return;
            }
        }
    }

    /// Takes the next slice, and returns its entry and exit unless it is no call of its own.
    pub fn begin(
        &mut self,
        mut slice: Slice,
        catalogue: &mut Catalogue,
        out: &mut Output,
    ) -> Option<(Nanos, Nanos)> {
        // A slice that was given a length may end just after the next one's start.
        self.close(slice.start + 1, out);
        slice.start = slice.start.max(self.time);
        slice.end = slice.end.max(slice.start + 1);
        let outer = self.open.last().map(|open| open.slice);
        let is_call = slice.layer == Layer::Call;
        if is_call && outer.is_some_and(|it| it.layer == Layer::Call && it.correlation == slice.correlation) {
            return None;
        }
        let crosses = outer.is_some_and(|outer| slice.end > outer.end + ROUNDING_NS);
        if !is_call && (crosses || self.open.len() >= MAX_DEPTH) {
            self.crossing.insert(self.crossing.partition_point(|other| other.end > slice.end), slice);
            return None;
        }
        self.open
            .iter_mut()
            .rev()
            .take_while(|it| it.slice.end < slice.end)
            .for_each(|it| it.slice.end = slice.end);

        let (mut stack, mut site, is_in_python) =
            self.open.last().map_or(Default::default(), |open| (open.stack, open.site, open.is_in_python));
        let (Callee { function, frame, op }, caller) = (slice.callee, site);
        // An operator that another one calls is a detail of that one.
        if !is_call
            && !outer.is_some_and(|outer| outer.layer == Layer::Operator && slice.layer == Layer::Operator)
        {
            stack = catalogue.child(out, stack, frame);
            site = if slice.layer == Layer::Python || !is_in_python { frame } else { site };
        }
        let own_site = if slice.layer == Layer::Python || is_in_python {
            site
        } else if is_call {
            caller
        } else {
            FrameId::NONE
        };
        self.push(
            slice.start,
            Kind::Enter { function, site: own_site, stack, entry: Entry::PathUnwound },
            out,
        );
        self.open.push(Open {
            slice,
            stack,
            site,
            is_in_python: is_in_python || slice.layer == Layer::Python,
        });
        (op != CudaOp::Other).then_some((slice.start, slice.end))
    }

    /// All slices that begin before `now` are in.
    pub fn advance(&mut self, now: Nanos, out: &mut Output) {
        self.close(now, out);
        if let Some(end) = self.end.take_if(|end| *end < now && self.open.is_empty()) {
            self.push(end, Kind::ThreadEnd {}, out);
        }
    }

    /// Returns the time of its end.
    pub fn finish(mut self, out: &mut Output) -> Nanos {
        self.advance(Nanos::MAX, out);
        self.time
    }
}
