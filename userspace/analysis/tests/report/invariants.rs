//! What must hold for any trace, on seeded random ones.

use fastrand::Rng;
use weft_analysis::replay::{Network, Recording, Scenario};
use weft_analysis::{Analyser, Rules, analyse, critical_path};
use weft_proto::*;

use crate::sketch::Sketch;

/// A run that could have happened: messages, collectives, regions and kernels, with work between them.
fn program(random: &mut Rng) -> Sketch {
    let count = random.usize(2..7);
    let (mut run, mut now) = (Sketch::new(count as u32), vec![0; count]);
    let helpers: Vec<_> =
        (0..count).map(|rank| (run.trace.thread(run.ranks[rank]), run.queue(rank))).collect();
    for _ in 0..random.usize(1..60) {
        let (rank, work) = (random.usize(..count), random.u64(1..300));
        run.runs(run.ranks[rank], &["main", ["f", "g"][random.usize(..2)]], now[rank]..now[rank] + work);
        now[rank] += work;
        let (at, other) = (now[rank], (rank + random.usize(1..count)) % count);
        match random.u8(..6) {
            0 => {
                let last = *now.iter().max().unwrap();
                let spans: Vec<_> = now.iter().map(|&entry| entry..last + random.u64(1..9)).collect();
                run.collective(Pattern::ALL[random.usize(1..Pattern::ALL.len())], &spans);
                now = spans.iter().map(|span| span.end + 1).collect();
            }
            1 => {
                let ends = [random.u64(3..200), random.u64(3..200)].map(|ns| at + ns);
                run.region(
                    at..ends[0].max(ends[1]) + 1,
                    &[(run.ranks[rank], at + 1..ends[0]), (helpers[rank].0, at + 2..ends[1])],
                );
                now[rank] = ends[0].max(ends[1]) + 2;
            }
            2 => {
                run.command(
                    rank,
                    helpers[rank].1,
                    (CommandKind::Kernel, 0),
                    at..at + work + 3,
                    at + 1..at + work + 1,
                );
                now[rank] += work + 4;
            }
            _ => {
                let met = at.max(now[other]) + random.u64(1..9);
                let sent = if random.bool() { met } else { at + 1 };
                run.send(rank, other as i32, 0, at..sent);
                run.recv(other, rank as i32, 0, now[other]..met);
                (now[rank], now[other]) = (sent + 1, met + 1);
            }
        }
    }
    run
}

#[track_caller]
fn check_bounds(trace: &Trace, seed: u64) -> weft_analysis::summary::Report {
    let report = analyse(trace, &Rules::default()).unwrap();
    for finding in &report.findings {
        let caused: Nanos = finding.causes.iter().map(|cause| cause.cost_ns).sum();
        assert!(
            caused <= finding.cost_ns && finding.gain_ns <= Some(report.analysed_ns),
            "seed {seed}: {finding:#?}"
        );
    }
    for action in &report.actions {
        let bounds = [0, action.low_ns, action.gain_ns, action.high_ns, report.analysed_ns];
        assert!(bounds.is_sorted() && action.low_ns > 0, "seed {seed}: {action:#?}");
    }
    assert!(report.actions.is_sorted_by_key(|action| std::cmp::Reverse(action.gain_ns)), "seed {seed}");
    let on_path: Nanos = report.critical_path.profile.iter().map(|cause| cause.cost_ns).sum();
    let rounding = report.critical_path.profile.len() as Nanos;
    assert!(on_path <= report.analysed_ns + rounding, "seed {seed}: {:#?}", report.critical_path);
    let product = |parts: &[Option<f64>]| parts.iter().flatten().product::<f64>();
    let it = &report.efficiency;
    assert!(
        (product(&[it.load_balance, it.communication, it.thread]) - product(&[it.parallel])).abs() < 1e-9
            && (product(&[it.serialisation, it.transfer]) - product(&[it.communication])).abs() < 1e-9,
        "seed {seed}: {it:?}"
    );
    let shares = serde_json::to_value(&report.efficiency).unwrap();
    assert!(
        shares
            .as_object()
            .unwrap()
            .values()
            .filter_map(|share| share.as_f64())
            .all(|share| (0.0..=1.0).contains(&share)),
        "seed {seed}: {shares}"
    );
    report
}

#[test]
fn costs_stay_within_waits_and_the_path_spans_the_run() {
    for seed in 0..300 {
        let trace = program(&mut Rng::with_seed(seed)).trace.build();
        let (report, path) = (check_bounds(&trace, seed), critical_path(&trace).unwrap());
        assert_eq!(
            (report.quality.unmatched_messages, report.quality.unmatched_collectives),
            (0, 0),
            "seed {seed}"
        );
        assert_eq!(report.critical_path.length_ns, report.duration_ns, "seed {seed}");
        assert!(path.windows(2).all(|pair| pair[0].to == pair[1].from), "seed {seed}");
        let recording = Recording::of(&trace).unwrap();
        assert_eq!(
            recording.replay(&Scenario::default()).unwrap().projected_ns,
            report.duration_ns,
            "seed {seed}"
        );
        let faster = Scenario { network: Some(Network::IDEAL), without: vec!["f".into()], command: None };
        assert!(recording.replay(&faster).unwrap().projected_ns <= report.duration_ns, "seed {seed}");
        let timeline = recording.timeline(&faster).unwrap();
        let mut last = std::collections::BTreeMap::new();
        for event in trace.events().filter(|event| event.thread.is_some()) {
            let time = timeline.time(event.thread, event.time);
            assert!(last.insert(event.thread, time) <= Some(time), "seed {seed}: {event:?} runs backwards");
        }
    }
}

/// `run` at a millionth of its speed, which makes it long enough for actions.
fn slowed(run: Builder) -> Trace {
    const FACTOR: u64 = 1_000_000;
    let (mut slow, trace) = (Builder::default(), run.build());
    (slow.host, slow.definitions) = (run.host, run.definitions);
    slow.host.sample_period_ns *= FACTOR;
    for mut event in trace.events() {
        if let Kind::Executed { queued, submit, start, end, .. } = &mut event.kind {
            [queued, submit, start, end].into_iter().for_each(|time| time.0 *= FACTOR);
        }
        slow.event(event.time * FACTOR, event.thread, event.kind);
    }
    slow.build()
}

#[test]
fn no_gain_exceeds_the_time_analysed() {
    let reports = (0..300).map(|seed| check_bounds(&slowed(program(&mut Rng::with_seed(seed)).trace), seed));
    let kinds = std::collections::BTreeSet::from_iter(reports.flat_map(|it| it.actions).map(|it| it.kind));
    assert!(["balance", "optimise", "overlap"].iter().all(|kind| kinds.contains(*kind)), "{kinds:?}");
}

#[test]
fn two_steps_find_what_one_pass_does() {
    for seed in 0..300 {
        let (trace, rules) = (program(&mut Rng::with_seed(seed)).trace.build(), Rules::default());
        let (definitions, (from, to)) = (trace.definitions(), trace.span());
        let (mut model, mut analyser) = (weft_model::Model::for_trace(&trace), Analyser::default());
        for event in trace.events() {
            analyser.event(&event, definitions);
            model.push(&event, definitions, &mut analyser);
        }
        model.finish(to, definitions, &mut analyser);
        let one_pass = analyser.snapshot(&model, definitions, from, to, &rules);
        let [one_pass, two_steps] =
            [one_pass, analyse(&trace, &rules).unwrap()].map(|it| serde_json::json!(it));
        for table in
            ["calls", "messages", "waits", "regions", "device_commands", "devices", "processes", "functions"]
        {
            assert_eq!(two_steps[table], one_pass[table], "seed {seed}: {table}");
        }
    }
}

#[test]
fn events_that_make_no_sense_cause_no_panic() {
    for seed in 0..400 {
        let mut random = Rng::with_seed(seed);
        let sound = program(&mut random).trace;
        let (mut broken, trace) = (Builder::default(), sound.build());
        (broken.host, broken.definitions) = (sound.host, sound.definitions);
        let (end, threads) = (trace.span().1 + 1, broken.definitions.threads.len() as u32);
        for event in trace.events() {
            let (stranger, span_ns) =
                (ThreadId(random.u32(1..=threads)), [random.u64(..end), u64::MAX][random.usize(..2)]);
            let (function, site) = (FunctionId(random.u32(..6)), FrameId::NONE);
            let odd = [
                Kind::Lost { count: span_ns, span_ns },
                Kind::ThreadEnd {},
                Kind::ThreadBegin { state: State::Runnable, cpu: 0 },
                Kind::Control { level: random.i32(0..2) },
                Kind::Polls { function, site, count: span_ns, busy_ns: random.u64(..end), span_ns },
                Kind::Switch {
                    cpu: 0,
                    prev: event.thread,
                    state: State::ALL[random.usize(..6)],
                    next: stranger,
                },
                Kind::Interrupt { cpu: 0, name: NameId::NONE, soft: true, span_ns },
                Kind::TaskBegin { body: site },
                Kind::TaskEnd { body: site },
                Kind::Dropped { request: RequestId(random.u32(..2)), cancelled: random.bool() },
            ];
            match random.u8(..40) {
                0 => {}
                1 => broken.event(event.time, stranger, event.kind),
                2 => broken.event(
                    random.u64(..end) << [0, 48][usize::from(seed % 8 == 0)].min(62 - end.ilog2() - 1),
                    event.thread,
                    event.kind,
                ),
                3 => {
                    [event.kind; 2].into_iter().for_each(|kind| broken.event(event.time, event.thread, kind))
                }
                4 => broken.event(
                    event.time,
                    [stranger, ThreadId::NONE][usize::from(random.u8(..8) == 0)],
                    odd[random.usize(..odd.len())],
                ),
                _ => broken.event(event.time, event.thread, event.kind),
            }
        }
        let trace = broken.build();
        let report = analyse(&trace, &Rules::default()).unwrap();
        assert!(report.critical_path.length_ns <= report.duration_ns, "seed {seed}");
    }
}
