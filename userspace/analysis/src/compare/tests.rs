//! Compares hand-written traces.

use weft_proto::schema::Module;
use weft_proto::*;

use super::*;

const MS: Nanos = 1_000_000;

fn read(builder: &Builder) -> Run {
    let trace = builder.build();
    Run::new("run", &trace, crate::analyse(&trace, &crate::Rules::default()).unwrap())
}

/// One thread that spends each phase's milliseconds in `spin`, called by that phase's function.
fn serial(phases: &[(&str, u64)]) -> Builder {
    let mut builder = Builder::default();
    builder.host.sample_period_ns = MS;
    let thread = builder.process("app", None);
    builder.event(0, thread, Kind::ThreadBegin { state: State::Running, cpu: 0 });
    let mut now = 0;
    for &(function, length) in phases {
        let frames = ["main", function, "spin"].map(|name| builder.frame(name, "app.c", 1));
        let stack = builder.stack(&frames);
        for _ in 0..length {
            now += MS;
            builder.event(now - 1, thread, Kind::Sample { stack, cpu: 0, in_kernel: false });
        }
    }
    builder.event(now, thread, Kind::ThreadEnd {});
    builder
}

fn difference(builders: &[Builder], before: Option<usize>) -> Difference {
    compare(builders.iter().map(read).collect(), Options { before, ..Default::default() }).difference.unwrap()
}

#[test]
fn a_regression_is_traced_to_the_caller_of_a_shared_helper() {
    let found = difference(&[500, 600].map(|solve| serial(&[("setup", 500), ("solve", solve)])), None);
    assert_eq!((found.verdict, found.before_ns, found.after_ns), (Verdict::Slower, 1000 * MS, 1100 * MS));
    let [change] = &found.functions[..] else { panic!("{found:?}") };
    assert_eq!((&*change.name, change.after_ns - change.before_ns, change.certain), ("spin", 100 * MS, true));
    assert_eq!(change.callers, ["solve", "main"]);
    assert!(found.is_slower_than(0.05) && !found.is_slower_than(0.11));
}

#[test]
fn a_small_move_is_no_change_and_scattered_repeats_do_not_tell() {
    let runs = |times: &[u64]| times.iter().map(|&time| serial(&[("solve", time)])).collect::<Vec<_>>();
    let found = difference(&runs(&[1000, 1020]), None);
    assert_eq!((found.verdict, found.functions.len()), (Verdict::Unchanged, 0));
    let found = difference(&runs(&[900, 1000, 1100, 1000, 1100, 1200]), Some(3));
    assert_eq!((found.verdict, found.functions.len()), (Verdict::Disturbed, 0));
    for times in [[300, 360, 530, 730], [300, 700, 300, 700]] {
        let found = difference(&runs(&times), Some(2));
        assert!(found.verdict != Verdict::Unchanged && !found.is_within(0.05), "{found:?}");
    }
    assert!(difference(&runs(&[1000, 1010, 1020, 1030]), Some(2)).is_within(0.05));
    assert_eq!(difference(&runs(&[990, 1000, 1010, 1100]), None).verdict, Verdict::Slower);
}

#[test]
fn time_that_another_program_took_is_no_regression() {
    let run = |stolen: u64, is_own: bool| {
        let mut builder = serial(&[("solve", 1000 + stolen)]);
        (builder.host.switches, builder.host.wakes) = (true, true);
        let (app, other) = (ThreadId(1), builder.process("other", None));
        builder.definitions.processes[1].traced = is_own;
        for (time, prev, next) in [(100, app, other), (100 + stolen, other, app)] {
            builder.event(
                time * MS,
                ThreadId::NONE,
                Kind::Switch { cpu: 0, prev, state: State::Runnable, next },
            );
        }
        builder
    };
    let found = difference(&[run(0, false), run(200, false)], None);
    assert_eq!((found.verdict, found.disturbance_ns), (Verdict::Disturbed, 200 * MS as i64));
    assert!(!found.is_slower_than(0.05));
    assert!(difference(&[run(0, true), run(200, true)], None).is_slower_than(0.05));
}

#[test]
fn the_setting_shows_what_differs_but_not_job_ids() {
    let run = |version: u8, bind: Option<&str>| {
        let mut builder = serial(&[("solve", 10)]);
        let path = format!("/lib/libmpi.so.{version}");
        let mpi: ModuleId =
            builder.define(|id| Module { id, path, build_id: vec![version], ..Default::default() });
        let process = &mut builder.definitions.processes[0];
        (process.modules, process.binding) = (vec![1, mpi.0], (0..=version.into()).collect());
        process.variables.insert("SLURM_JOB_ID".into(), version.to_string());
        process.variables.extend(bind.map(|bind| ("OMP_PROC_BIND".into(), bind.into())));
        read(&builder)
    };
    let setting = compare(vec![run(1, None), run(3, Some("close"))], Options::default()).setting;
    let rows: Vec<_> =
        setting.iter().map(|row| (&*row.name, row.values[0].as_deref(), row.values[1].as_deref())).collect();
    assert_eq!(
        rows,
        [
            ("library libmpi", Some("libmpi.so.1 (build 01)"), Some("libmpi.so.3 (build 03)")),
            ("variable OMP_PROC_BIND", None, Some("close")),
            ("binding", Some("0-1"), Some("0-3")),
        ]
    );
}

/// 100 ms of serial code between two regions, of which the second shares out 800 ms.
fn amdahl(threads: u64) -> Run {
    let mut builder = Builder::default();
    let main = builder.process("app", None);
    let team: Vec<_> = [main].into_iter().chain((1..threads).map(|_| builder.thread(main))).collect();
    let parallel = builder.function(Api::Openmp, "GOMP_parallel", Role::Parallel);
    let end = (100 + 800 / threads) * MS;
    for (id, span) in [(TeamId(1), 0..0), (TeamId(2), 100 * MS..end)] {
        let body = builder.frame(&format!("main._omp_fn.{}", id.0), "app.c", id.0);
        let entry = Entry::PathUnwound;
        builder.event(
            span.start,
            main,
            Kind::Enter { function: parallel, site: body, stack: StackId::NONE, entry },
        );
        builder.event(span.start, main, Kind::Fork { team: id, body, requested: 0 });
        // The join comes a moment after the workers end, so that readers cannot take it first.
        for &thread in &team {
            builder.event(span.start + 1, thread, Kind::WorkBegin { team: id, body });
            builder.event(span.end + 2, thread, Kind::WorkEnd { team: id });
        }
        builder.event(
            span.end + 3,
            main,
            Kind::Exit { function: parallel, result: 0, outcome: Outcome::Returned },
        );
    }
    read(&builder)
}

#[test]
fn a_series_follows_amdahls_law_and_blames_serial_code() {
    let comparison = compare([4, 1, 8, 2].map(amdahl).into(), Options::default());
    assert_eq!(comparison.groups, ["1 thread", "2 threads", "4 threads", "8 threads"]);
    assert_eq!(comparison.difference, None);
    let scaling = comparison.scaling.unwrap();
    let near = |value: f64, wanted: f64| (value / wanted - 1.0).abs() < 1e-4;
    for (point, speedup) in scaling.points.iter().zip([1.0, 1.8, 3.0, 4.5]) {
        assert!(near(point.speedup, speedup) && near(point.computation_scaling.unwrap(), 1.0), "{point:?}");
        assert!(near(point.global_efficiency.unwrap(), speedup / point.ideal_speedup), "{point:?}");
    }
    assert_eq!(scaling.growing.as_deref(), Some("serial_code"));
    assert!(near(scaling.points[3].overheads.unwrap().serial_code, 700.0 / 1600.0));
    assert_eq!(scaling.regions[0].name, "main._omp_fn.2 (app.c:2)");
    assert!(near(scaling.regions[0].fit.unwrap().parallel, 800e6));
}

#[test]
fn uneven_ranks_are_imbalance() {
    let run = |work: &[u64]| {
        let mut builder = Builder::default();
        let (ranks, comm) = builder.world(work.len() as u32);
        let barrier = builder.function(Api::Mpi, "MPI_Barrier", Role::Collective);
        let (pattern, root, none) = (Pattern::Barrier, WorldRank::ANY, Bytes(0));
        let inside =
            [Kind::Collective { comm, pattern, root, sent: none, received: none, request: RequestId::NONE }];
        for (&rank, own) in ranks.iter().zip(work) {
            builder.call(rank, barrier, FrameId::NONE, 0..1, &inside);
            builder.call(rank, barrier, FrameId::NONE, own * MS..work[0] * MS + 1, &inside);
        }
        read(&builder)
    };
    let comparison = compare(vec![run(&[1000]), run(&[750, 250])], Options::default());
    assert_eq!(comparison.difference.unwrap().verdict, Verdict::Faster);
    let scaling = comparison.scaling.unwrap();
    assert_eq!((&*scaling.points[1].size, scaling.growing.as_deref()), ("2 ranks", Some("imbalance")));
    assert!((scaling.points[1].overheads.unwrap().imbalance - 1.0 / 3.0).abs() < 1e-4);
}
