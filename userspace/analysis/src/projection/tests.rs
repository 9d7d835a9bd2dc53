use weft_proto::*;

use super::{Change, Error, Link, Part, Projection, Projector, Study};

const MS: Nanos = 1_000_000;

/// A host that sends 10 MB in 10 ms, runs a 30 ms kernel on another queue, and waits for both.
/// If `serial`, the kernel waits for the copy. The host computes for 1 ms before and after.
fn run(serial: bool, timing: Timing) -> Builder {
    let mut trace = Builder::default();
    let thread = trace.process("app", None);
    let process = trace.process_of(thread).0;
    let queues: [QueueId; 2] =
        [0, 1].map(|index| trace.define(|id| schema::Queue { id, process, index, ..Default::default() }));
    let enqueue = trace.function(Api::Opencl, "clEnqueue", Role::Enqueue);
    let wait = trace.function(Api::Opencl, "clWaitForEvents", Role::DeviceWait);
    let (copy, kernel, solve) = (CommandId(1), CommandId(2), trace.name("solve"));
    let kernel_start = if serial { 11 * MS } else { MS };
    let end = kernel_start + 30 * MS;
    trace.event(0, thread, Kind::ThreadBegin { state: State::Running, cpu: 0 });
    for (queue, command, kind, name, bytes, span) in [
        (queues[0], copy, CommandKind::Write, NameId::NONE, 10_000_000, MS..11 * MS),
        (queues[1], kernel, CommandKind::Kernel, solve, 0, kernel_start..end),
    ] {
        let mut inside = vec![Kind::Enqueue {
            queue,
            command,
            kind,
            name,
            bytes: Bytes(bytes),
            memory: Memory::Pinned,
            blocking: false,
        }];
        inside.extend((serial && command == kernel).then_some(Kind::Depends { command: copy }));
        trace.call(thread, enqueue, FrameId::NONE, MS..MS, &inside);
        let [queued, submit, start, ended] = [MS, MS, span.start, span.end].map(DeviceTime);
        trace.event(
            end,
            ThreadId::NONE,
            Kind::Executed { queue, command, timing, fit: FitId::NONE, queued, submit, start, end: ended },
        );
    }
    trace.call(
        thread,
        wait,
        FrameId::NONE,
        MS..end,
        &[copy, kernel].map(|command| Kind::Depends { command }),
    );
    trace.event(end + MS, thread, Kind::ThreadEnd {});
    trace
}

fn link(gb_per_s: f64) -> Change {
    Change {
        link: Some(Link::embedded(&format!("name = 'new'\ngb_per_s = {gb_per_s}"))),
        ..Change::default()
    }
}

fn project(run: &Builder, change: &Change) -> Result<Projection, Error> {
    Projector::new(&run.build())?.project(change)
}

/// To the nearest 10 µs, which hides the assumed latency.
fn projected_ms(run: &Builder, change: &Change) -> f64 {
    (project(run, change).unwrap().projected_ns as f64 / 1e4).round() / 100.0
}

#[test]
fn nothing_changed_gives_the_measured_time_with_no_doubt() {
    let it = project(&run(true, Timing::Device), &Change::default()).unwrap();
    assert_eq!([it.measured_ns, it.projected_ns, it.low_ns, it.high_ns], [42 * MS; 4]);
}

#[test]
fn a_copy_on_the_critical_path_gains_and_a_hidden_one_does_not() {
    assert_eq!(projected_ms(&run(true, Timing::Device), &link(10.0)), 33.0);
    assert_eq!(projected_ms(&run(false, Timing::Device), &link(10.0)), 32.0);
}

#[test]
fn a_slow_enough_link_brings_a_hidden_copy_out() {
    assert_eq!(projected_ms(&run(false, Timing::Device), &link(0.5)), 32.0);
    let it = project(&run(false, Timing::Device), &link(0.2)).unwrap();
    assert!(it.projected_ns.abs_diff(52 * MS) < 10_000, "{it:?}");
    assert!(it.low_ns.abs_diff(46 * MS) < 10_000 && it.high_ns.abs_diff(58 * MS) < 10_000, "{it:?}");
    assert_eq!(it.bottleneck.unwrap().name, "waiting for the device, mostly its copies");
}

#[test]
fn changes_combine_and_each_is_also_shown_alone() {
    let change = Change { device_speedup: Some(10.0), ..link(10.0) };
    assert_eq!(projected_ms(&run(false, Timing::Device), &change), 5.0);
    let it = project(&run(false, Timing::Device), &change).unwrap();
    let alone: Vec<_> = it.changes.iter().map(|part| (&part.name[..], part.projected_ns)).collect();
    assert_eq!(alone, [("new", 32 * MS), ("device ×10", 12 * MS)]);
    assert_eq!(it.device[0], Part { name: "kernels".into(), measured_ns: 30 * MS, projected_ns: 3 * MS });
}

#[test]
fn a_given_source_keeps_a_copys_distance_from_its_model() {
    let change = Change { source: link(2.0).link, ..link(10.0) };
    assert_eq!(projected_ms(&run(true, Timing::Device), &change), 34.0);
}

#[test]
fn a_kernel_can_be_left_out_and_an_unknown_name_is_refused() {
    let without = |name: &str| Change { without: vec![name.into()], ..Change::default() };
    assert_eq!(projected_ms(&run(true, Timing::Device), &without("solve")), 12.0);
    assert!(matches!(project(&run(true, Timing::Device), &without("slove")), Err(Error::NoSuchFunction(_))));
}

#[test]
fn poor_or_missing_device_times_are_refused() {
    let poor = project(&run(true, Timing::Bound), &link(10.0));
    assert!(matches!(poor, Err(Error::PoorTiming { unusable: 1, all: 1, .. })), "{poor:?}");
    let poor =
        project(&run(true, Timing::Bound), &Change { without: vec!["solve".into()], ..Change::default() });
    assert!(matches!(poor, Err(Error::PoorTiming { unusable: 2, all: 2, .. })), "{poor:?}");

    let mut plain = Builder::default();
    let thread = plain.process("app", None);
    plain.event(0, thread, Kind::ThreadBegin { state: State::Running, cpu: 0 });
    plain.event(MS, thread, Kind::ThreadEnd {});
    assert!(matches!(project(&plain, &link(10.0)), Err(Error::NoDeviceWork)));
    plain.definitions.processes[0].untraced_apis.push("CUDA".into());
    assert!(matches!(project(&plain, &link(10.0)), Err(Error::UntracedApi(api)) if api == "CUDA"));
    assert!(matches!(project(&Builder::default(), &Change::default()), Err(Error::NoEvents)));
}

#[test]
fn a_run_that_is_largely_a_gap_is_refused() {
    let mut run = run(true, Timing::Device);
    let thinning = schema::Thinning { host: 1, from_ns: 1, to_ns: 30 * MS, ..Default::default() };
    run.definitions.thinnings.push(thinning);
    let refused = project(&run, &Change::default());
    assert!(matches!(refused, Err(Error::Gaps(_))), "{refused:?}");
}

#[test]
fn the_projected_timeline_is_a_trace_of_the_projected_length() {
    let trace = run(true, Timing::Device).build();
    let change = Change { device_speedup: Some(3.0), ..Change::default() };
    let timeline = Projector::new(&trace).unwrap().timeline(&change).unwrap();
    let it = Projector::new(&timeline).unwrap().project(&Change::default()).unwrap();
    assert_eq!((it.measured_ns, it.projected_ns, it.device[0].measured_ns), (22 * MS, 22 * MS, 10 * MS));
    assert_eq!(timeline.definitions().processes[ProcessId(1)].name, "app (projected)");
}

#[test]
fn one_pageable_copy_does_not_show_the_link() {
    let (mut cold, pinned) = (Builder::default(), run(true, Timing::Device));
    let trace = pinned.build();
    assert!(Projector::new(&trace).unwrap().can_fit_link());
    (cold.host, cold.definitions) = (pinned.host, pinned.definitions);
    for mut event in trace.events() {
        if let Kind::Enqueue { memory, .. } = &mut event.kind {
            *memory = Memory::Pageable;
        }
        cold.event(event.time, event.thread, event.kind);
    }
    assert!(!Projector::new(&cold.build()).unwrap().can_fit_link());
    let it = project(&cold, &link(10.0)).unwrap();
    assert!(it.projected_ns < it.measured_ns && it.measured_ns <= it.high_ns, "{it:?}");
}

#[test]
fn weights_are_shares_of_time() {
    let mut study = Study::default();
    for (weight, projected_ns) in [(3.0, 21 * MS), (1.0, 42 * MS)] {
        let it = project(&run(true, Timing::Device), &Change::default()).unwrap();
        study.add("app", weight, vec![Projection { projected_ns, ..it }]);
    }
    assert_eq!(study.scores()[0].speedup, 1.6);
}
