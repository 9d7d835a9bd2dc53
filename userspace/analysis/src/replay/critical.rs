//! The critical path: back from the thread that ends last, jumping at each wait to its cause.

use std::io;

use weft_proto::varint::Input;
use weft_proto::{Nanos, ThreadId};

use super::Recording;
use super::spill::Spill;
use crate::diagnosis::activity::Activity;
use crate::diagnosis::naming::Cost;
use crate::timeline::Cursors;

/// A span in which one thread was on the critical path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct PathSegment {
    pub thread: ThreadId,
    pub from: Nanos,
    pub to: Nanos,
}

fn decode_segment(input: &mut Input) -> PathSegment {
    let (thread, from) = (input.id(), input.time());
    PathSegment { thread, from, to: from + input.number() }
}

impl Recording<'_> {
    /// The critical path, in time order. It is as long as the selected part of the trace.
    pub fn critical_path(&self) -> Result<Vec<PathSegment>, crate::Error> {
        let mut segments = Vec::new();
        self.path()?.backwards(decode_segment, |segment| segments.push(*segment))?;
        Ok(segments)
    }

    /// The path's segments, last first.
    fn path(&self) -> io::Result<Spill> {
        let mut segments = Spill::default();
        let mut emit = |thread: ThreadId, from, to| {
            if from < to {
                let mut out = segments.record().output();
                out.put(thread.0);
                out.put_time(from);
                out.put(to - from);
            }
        };
        if let Some(&(mut thread, _)) = self.enders.iter().max_by_key(|(id, end)| (*end, *id)) {
            let mut time = self.span.1;
            let decode = |input: &mut Input| (input.time(), input.id::<ThreadId>(), input.id());
            self.log.jumps.backwards(decode, |&(at, waiter, cause)| {
                if waiter == thread && (self.span.0..=time).contains(&at) {
                    emit(thread, at, time);
                    (thread, time) = (cause, at);
                }
            })?;
            emit(thread, self.span.0, time);
        }
        segments.close()?;
        Ok(segments)
    }

    /// The path's length, and what its threads did on it in the analysed run.
    pub(crate) fn path_profile(&self) -> io::Result<(Nanos, Vec<Cost>)> {
        let (path, timelines) = (self.path()?, &self.timelines);
        let (mut cursors, mut length) = (Cursors::new(timelines, |_| true), 0);
        let mut on_path = vec![0; timelines.strands.len()];
        path.backwards(decode_segment, |&PathSegment { thread, from: start, to: end }| {
            // The slice that the segment ends in stays for the thread's next segment.
            cursors.slices_through(
                thread,
                end,
                #[inline(always)]
                |strand, from, to| {
                    on_path[strand] += end.min(to).saturating_sub(start.max(from));
                },
            );
            length += end - start;
        })?;
        timelines.check()?;
        let strands = timelines.strands.iter().zip(on_path).filter(|(it, ns)| *ns > 0 && it.is_analysed());
        let costs = strands.filter(|(strand, _)| strand.activity != Activity::Unknown);
        Ok((length, costs.map(|(strand, ns)| (strand.thread, strand.activity, ns as f64)).collect()))
    }
}
