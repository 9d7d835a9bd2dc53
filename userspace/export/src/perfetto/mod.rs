//! The timeline, as a Perfetto trace. Each module draws one kind of track from the event stream.
//!
//! Perfetto sorts what it loads by time and keeps the file's order for equal times. So a slice may be
//! written long after it began, provided that each track's own packets are in order.

mod calls;
mod deflate;
mod details;
mod devices;
mod gaps;
mod kernel;
mod messages;
mod packets;
mod path;
mod samples;
mod sched;
mod tracks;

use std::io::{self, Write};

use rustc_hash::FxHashMap;
use weft_analysis::PathSegment;
use weft_analysis::replay::Recording;
use weft_proto::{CommId, Definitions, Kind, Nanos, Trace};

use self::messages::Messages;
use self::packets::Packets;
use self::tracks::Tracks;
use crate::Written;

/// Past this many bytes before compression, a browser may run out of memory.
const BROWSER_LIMIT: u64 = 500_000_000;

/// Whether a file that starts with `head` came from [`write()`].
pub fn is_export(head: &[u8]) -> bool {
    head.starts_with(&packets::signature())
}

/// What every track is drawn on.
struct Canvas<'a> {
    trace: &'a Trace,
    definitions: &'a Definitions,
    /// The first and last time of the selection.
    span: (Nanos, Nanos),
    packets: Packets,
    tracks: Tracks,
    /// Their names, interned.
    communicators: FxHashMap<CommId, u64>,
}

impl Canvas<'_> {
    /// The time `span_ns` before `time`, or the start of the selection.
    fn before(&self, time: Nanos, span_ns: Nanos) -> Nanos {
        time.saturating_sub(span_ns).max(self.span.0).min(time)
    }
}

/// The messages and the critical path of a parallel program.
fn analyse(trace: &Trace) -> Result<(Messages, Vec<PathSegment>), weft_analysis::Error> {
    let mut messages = Messages::default();
    if !trace.definitions().functions.iter().any(|(_, function)| function.api().is_runtime()) {
        return Ok((messages, Vec::new()));
    }
    let path = Recording::with_messages(trace, |message| messages.add(message))?.critical_path()?;
    messages.sort();
    Ok((messages, path))
}

/// Writes the selected part of `trace`.
pub fn write(trace: &Trace, mut out: impl Write) -> io::Result<Written> {
    let definitions = trace.definitions();
    let (packets, tracks) = (Packets::new(), Tracks::new(definitions));
    let canvas = &mut Canvas {
        trace,
        definitions,
        span: trace.span(),
        packets,
        tracks,
        communicators: FxHashMap::default(),
    };
    let mut warnings = Vec::new();
    let (messages, path) = analyse(trace).unwrap_or_else(|error| {
        warnings.push(format!("the arrows of messages and the critical path are left out: {error}"));
        Default::default()
    });
    warnings.extend(messages.warning());
    let mut calls = calls::Calls::new(messages);
    let mut devices = devices::Devices::default();
    let mut kernel = kernel::Kernel::default();
    let mut samples = samples::Samples::default();
    let mut kernel_stacks = FxHashMap::default();
    let mut sched = sched::Sched::new(definitions);
    out.write_all(&packets::signature())?;
    for event in trace.events() {
        match event.kind {
            Kind::Switch { .. } | Kind::Wake { .. } | Kind::ThreadBegin { .. } => sched.event(canvas, &event),
            Kind::ThreadEnd {} => {
                sched.event(canvas, &event);
                kernel.event(canvas, &event);
                calls.event(canvas, &event);
            }
            Kind::Interrupt { .. }
            | Kind::SyscallEnter { .. }
            | Kind::Accessed { .. }
            | Kind::SyscallExit { .. }
            | Kind::Faults { .. }
            | Kind::Counter { .. }
            | Kind::Resident { .. }
            | Kind::Allocated { .. }
            | Kind::Slept { .. } => kernel.event(canvas, &event),
            Kind::KernelStack { stack } => _ = kernel_stacks.insert(event.thread, stack),
            Kind::Sample { stack, cpu, in_kernel } => {
                let cpu = sched.number(event.host, cpu).unwrap_or(0);
                let kernel = kernel_stacks.remove(&event.thread).unwrap_or_default();
                samples.sample(canvas, &event, stack, cpu, in_kernel.then_some(kernel));
            }
            Kind::Lost { count, span_ns } => {
                gaps::loss(canvas, &event, count, span_ns);
                calls.event(canvas, &event);
            }
            Kind::Enqueue { .. } => {
                calls.event(canvas, &event);
                let arrow = calls.start_arrow(canvas, &event);
                devices.enqueue(canvas, &event, arrow);
            }
            Kind::WorkSize { .. } | Kind::DeviceCollective { .. } | Kind::Executed { .. } => {
                devices.event(canvas, &event)
            }
            _ => calls.event(canvas, &event),
        }
        canvas.packets.drain_batch(&mut out)?;
    }
    calls.finish(canvas);
    kernel.finish(canvas);
    sched.finish(canvas);
    gaps::recording(canvas);
    path::draw(canvas, &path, &mut out)?;
    canvas.packets.drain(&mut out)?;
    out.flush()?;
    warnings.extend(size_warning(canvas.packets.raw_bytes).into_iter().chain(sched.warning()));
    Ok(Written { warnings })
}

fn size_warning(raw_bytes: u64) -> Option<String> {
    (raw_bytes > BROWSER_LIMIT).then(|| {
        format!(
            "this timeline unpacks to {} MB, and past {} MB a browser may run out of memory.\n\
             Cut it by time with --from and --to, or by rank with --ranks.",
            raw_bytes / 1_000_000,
            BROWSER_LIMIT / 1_000_000
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeline_too_large_for_a_browser_names_the_flags_that_cut_it() {
        assert_eq!(size_warning(500_000_000), None);
        let warning = size_warning(730_000_000).unwrap();
        assert!(["730 MB", "--from", "--to", "--ranks"].iter().all(|word| warning.contains(word)));
    }
}
