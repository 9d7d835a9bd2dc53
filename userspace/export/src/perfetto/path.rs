//! The critical path, as one track above the processes. Each slice names the thread that the run waited for.

use std::io::{self, Write};

use rustc_hash::FxHashMap;
use weft_analysis::PathSegment;

use super::Canvas;
use super::tracks::Row;
use crate::labels;

pub(super) fn draw(canvas: &mut Canvas, segments: &[PathSegment], out: &mut impl Write) -> io::Result<()> {
    let (definitions, mut known) = (canvas.definitions, FxHashMap::default());
    for segment in segments.iter().filter(|segment| segment.from < segment.to) {
        let label = *known.entry(segment.thread).or_insert_with(|| {
            let thread = &definitions.threads[segment.thread];
            let mut name = labels::process(definitions, thread.process_id());
            if thread.tid != definitions.processes[thread.process_id()].pid {
                name = format!("{name}, thread {}", thread.tid);
            }
            canvas.packets.label("critical_path", &name)
        });
        let span = (segment.from, segment.to);
        let track = canvas.lane(Row::CriticalPath, span);
        canvas.packets.slice(track, span, label);
        canvas.packets.drain_batch(out)?;
    }
    Ok(())
}
