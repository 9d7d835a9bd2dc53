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
mod summary;
mod tracks;

use std::io::{self, Write};

use rustc_hash::FxHashMap;
use weft_analysis::states::States;
use weft_proto::{CommId, Definitions, Kind, Nanos, Trace};

use self::messages::Messages;
use self::packets::Packets;
use self::summary::Summary;
pub use self::tracks::SUMMARY;
use self::tracks::Tracks;
use crate::Written;

/// Past this many bytes before compression, Perfetto's UI is slow to load and nears the memory that a browser gives it.
const BROWSER_LIMIT: u64 = 150_000_000;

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

impl<'a> Canvas<'a> {
    fn new(trace: &'a Trace) -> Self {
        let definitions = trace.definitions();
        let (packets, tracks) = (Packets::new(), Tracks::new(definitions));
        Self { trace, definitions, span: trace.span(), packets, tracks, communicators: FxHashMap::default() }
    }

    /// The time `span_ns` before `time`, or the start of the selection.
    fn before(&self, time: Nanos, span_ns: Nanos) -> Nanos {
        time.saturating_sub(span_ns).max(self.span.0).min(time)
    }
}

/// Writes the selected part of `trace`. If that is too large for a browser, it writes the summary rows alone.
pub fn write(trace: &Trace, out: impl Write) -> io::Result<Written> {
    write_within(trace, out, Some(BROWSER_LIMIT))
}

/// The same with every event, however many there are.
pub fn write_full(trace: &Trace, out: impl Write) -> io::Result<Written> {
    write_within(trace, out, None)
}

fn write_within(trace: &Trace, mut out: impl Write, limit: Option<u64>) -> io::Result<Written> {
    let (mut messages, mut warnings) = (Messages::default(), Vec::new());
    let analysed = States::of(trace, |message| messages.add(message))
        .and_then(|states| Ok((Summary::of(&states)?, states)));
    let (summary, states) = match analysed {
        Ok((summary, states)) => (summary, Some(states)),
        Err(error) => {
            messages = Messages::default();
            warnings
                .push(format!("the summary rows, the arrows and the critical path are left out: {error}"));
            (Summary::default(), None)
        }
    };
    messages.sort();
    out.write_all(&packets::signature())?;
    // Until it is known to fit, the timeline is held back.
    let mut held = Vec::new();
    let mut sink: &mut dyn Write = if limit.is_some() { &mut held } else { &mut out };
    let canvas = &mut Canvas::new(trace);
    summary::draw(canvas, &summary, &mut sink)?;
    match draw_events(canvas, messages, limit.unwrap_or(u64::MAX), &mut sink)? {
        Ok(lacks) => {
            warnings.extend(lacks.into_iter().chain(path::draw(canvas, states.as_ref(), &mut sink)?));
            canvas.packets.drain(&mut sink)?;
            out.write_all(&held)?;
        }
        Err(fitting) => warnings.push(write_summary(trace, &summary, fitting, &mut out)?),
    }
    out.flush()?;
    Ok(Written { warnings })
}

/// Writes the `summary` and the gaps alone, and returns the notice that says so. The events of `fitting` would fit.
fn write_summary(
    trace: &Trace,
    summary: &Summary,
    fitting: (Nanos, Nanos),
    out: &mut impl Write,
) -> io::Result<String> {
    let canvas = &mut Canvas::new(trace);
    let notice = summary::draw_notice(canvas, fitting);
    summary::draw(canvas, summary, out)?;
    for event in trace.losses() {
        if let Kind::Lost { count, span_ns } = event.kind {
            gaps::loss(canvas, &event, count, span_ns);
        }
    }
    gaps::recording(canvas);
    canvas.packets.drain(out).map(|()| notice)
}

/// Draws every event, and returns warnings of what the tracks lack. Past `limit` bytes it gives up, and returns a range
/// of time that would fit.
fn draw_events(
    canvas: &mut Canvas,
    messages: Messages,
    limit: u64,
    out: &mut impl Write,
) -> io::Result<Result<Vec<String>, (Nanos, Nanos)>> {
    let (trace, definitions, lacks_arrows) = (canvas.trace, canvas.definitions, messages.warning());
    // A run's start is seldom as dense as the rest, so the range is taken from later on.
    let mut dense_from = canvas.span.0;
    let mut calls = calls::Calls::new(messages);
    let mut devices = devices::Devices::default();
    let mut kernel = kernel::Kernel::default();
    let mut samples = samples::Samples::default();
    let mut kernel_stacks = FxHashMap::default();
    let mut sched = sched::Sched::new(definitions);
    for event in trace.events() {
        match canvas.packets.raw_bytes {
            bytes if bytes > limit => return Ok(Err((dense_from, event.time))),
            bytes if bytes < limit / 5 * 2 => dense_from = event.time,
            _ => {}
        }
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
        canvas.packets.drain_batch(out)?;
    }
    calls.finish(canvas);
    kernel.finish(canvas);
    sched.finish(canvas);
    gaps::recording(canvas);
    Ok(Ok(lacks_arrows.into_iter().chain(sched.warning()).collect()))
}

#[cfg(test)]
mod tests {
    use weft_proto::{Api, Builder, FrameId, Role, Selection};

    use super::*;

    #[test]
    fn a_timeline_that_is_too_large_keeps_its_summary_and_names_a_range_that_fits() {
        let mut b = Builder::default();
        let (thread, solve) = (b.process("app", None), b.function(Api::User, "solve", Role::Other));
        // A quiet second, and then a call every microsecond.
        b.call(thread, solve, FrameId::NONE, 0..10, &[]);
        (1_000_000..1_200_000)
            .for_each(|us| b.call(thread, solve, FrameId::NONE, us * 1000..us * 1000 + 1000, &[]));
        let (mut trace, mut small) = (b.build(), Vec::new());
        let warnings = write_within(&trace, &mut small, Some(4_000_000)).unwrap().warnings;
        assert!(is_export(&small) && small.len() < 1000, "{} bytes", small.len());
        let words = Vec::from_iter(warnings[0].split([' ', ',']));
        let time = |flag: &str| {
            let seconds =
                words[words.iter().position(|word| *word == flag).unwrap() + 1].trim_end_matches('s');
            Some((seconds.parse::<f64>().unwrap() * 1e9) as Nanos)
        };
        assert!(time("--from") > Some(1_000_000_000), "{warnings:?}");
        trace.select(Selection { from: time("--from"), to: time("--to"), ranks: Vec::new() }).unwrap();
        let mut part = Vec::new();
        assert_eq!(write_within(&trace, &mut part, Some(4_000_000)).unwrap().warnings, [""; 0]);
        assert!(part.len() > 50_000, "{} bytes", part.len());
    }
}
