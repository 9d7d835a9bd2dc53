//! The critical path, as one track below the summary rows. Each slice names the thread that the run waited for.

use std::io::{self, Write};

use rustc_hash::FxHashMap;
use weft_analysis::states::States;

use super::Canvas;
use super::tracks::Row;
use crate::labels;

/// Draws that of a parallel program. It returns a warning if it cannot.
pub(super) fn draw(
    canvas: &mut Canvas,
    states: Option<&States>,
    out: &mut impl Write,
) -> io::Result<Option<String>> {
    let (definitions, mut known) = (canvas.definitions, FxHashMap::default());
    let is_parallel = definitions.functions.iter().any(|(_, function)| function.api().is_runtime());
    let segments = match states.filter(|_| is_parallel).map(|states| states.recording().critical_path()) {
        Some(Ok(segments)) => segments,
        Some(Err(error)) => return Ok(Some(format!("the critical path is left out: {error}"))),
        None => return Ok(None),
    };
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
    Ok(None)
}
