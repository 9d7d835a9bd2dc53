//! Replays that share a pass, and that forget their past, on recordings of real jobs.

use super::*;

fn golden(job: &str) -> Trace {
    Trace::open(&[format!("{}/../../tests/golden/jobs-3/{job}.weft", env!("CARGO_MANIFEST_DIR"))]).unwrap()
}

#[test]
fn each_lane_gains_what_it_would_alone() {
    for job in ["mpi", "openmp", "opencl"] {
        let trace = golden(job);
        let recording = Recording::of(&trace).unwrap();
        let strands = &recording.timelines.strands;
        let every = |nth: usize, share: f64| -> Vec<Cost> {
            strands
                .iter()
                .step_by(nth)
                .map(|it| (it.thread, it.activity, it.total_ns as f64 * share))
                .collect()
        };
        let cuts = [every(1, 0.3), Vec::new(), every(2, 1.0), every(3, 0.7), Vec::new()];
        let mut changes = cuts.map(|cuts| WhatIf { cuts, ..Default::default() });
        changes[4].has_ideal_network = true;
        changes[3].without_wait = Some(WaitKind::OmpBarrier);
        let gains = |changes: &[&WhatIf]| {
            Vec::from_iter(recording.ends(changes).unwrap().iter().map(|ends| ends.gain(|_| true)))
        };
        let (together, alone) = (gains(&changes.each_ref()), changes.map(|change| gains(&[&change])[0]));
        assert!(together == alone && together[0] > 0 && together[1] == 0, "{job}: {together:?}, {alone:?}");
    }
}

#[test]
fn a_clock_forgets_only_what_lies_before_its_horizon() {
    let at_half_speed = |time: Nanos| lanes::Lanes([time as f64 / 2.0]);
    let mut clock = Clock::new(0, at_half_speed(0));
    for time in (10..10_000).step_by(10) {
        let horizon = Nanos::saturating_sub(time, 996);
        clock.extend(time, at_half_speed(time), clock::Retention { horizon, most_knots: 1000 });
        assert!(clock.at(horizon) == at_half_speed(horizon), "at {time}");
    }
    assert!(clock.at(100) != at_half_speed(100));
}
