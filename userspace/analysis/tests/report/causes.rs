//! Root causes, the critical path, efficiency and the replay.

use weft_analysis::critical_path;
use weft_analysis::replay::{DeviceCommand, Network, Recording, Scenario};
use weft_proto::*;

use crate::sketch::Sketch;

/// Rank 0 has 300 ns more work than rank 1, in a helper that both use.
fn extra_work() -> Sketch {
    let mut run = Sketch::new(2);
    run.runs(run.ranks[0], &["main", "smooth", "add"], 0..600);
    run.runs(run.ranks[1], &["main", "smooth", "add"], 0..600);
    run.runs(run.ranks[0], &["main", "rebuild_tables", "add"], 600..900);
    run.send(0, 1, 0, 900..950);
    run.recv(1, 0, 0, 600..1000);
    run
}

#[test]
fn the_cause_is_what_only_the_late_rank_does() {
    assert_eq!(
        extra_work().causes("late_sender"),
        ["300 rank 0 spends longer in rebuild_tables (solver.c:7)"]
    );
    let finding = &extra_work().report().findings[0];
    assert_eq!(finding.title, "rank 1 waits 30% of the run for a late sender");
    assert_eq!((finding.gain_ns, finding.causes[0].rank), (Some(300), Some(0)));
}

#[test]
fn a_crowded_history_keeps_its_sums() {
    let mut run = Sketch::new(2);
    let (hog, function) = (run.bystander("hog"), run.trace.function(Api::Syscall, "getpid", Role::Other));
    for step in 0..3 {
        let at = step * 100_000;
        for (index, time) in (at + 10..at + 20_000).step_by(20).enumerate() {
            if index % 10 == 0 {
                let brief = run.bystander("brief");
                run.off_cpu(0, State::Runnable, brief, time..time + 1);
            }
            run.trace.event(time + 5, run.ranks[0], Kind::SyscallEnter { function });
            run.trace.event(time + 6, run.ranks[0], Kind::SyscallExit { function, result: 0 });
        }
        run.off_cpu(0, State::Runnable, hog, at + 20_000..at + 100_000);
        run.send(0, 1, 0, at + 100_000..at + 100_000);
        run.recv(1, 0, 0, at + 20_000..at + 100_000);
    }
    let top =
        &run.report().findings.into_iter().find(|finding| finding.kind == "late_sender").unwrap().causes[0];
    assert!(top.process.as_deref() == Some("hog") && top.cost_ns > 235_000, "{top:?}");
}

#[test]
fn page_faults_are_not_blamed_on_the_code() {
    let mut run = Sketch::new(2);
    let frame = run.trace.frame("fill", "solver.c", 7);
    let stack = run.trace.stack(&[frame]);
    (1..50).for_each(|tick| {
        run.trace.event(tick * 10, run.ranks[0], Kind::Sample { stack, cpu: 0, in_kernel: true })
    });
    run.collective(Pattern::Barrier, &[500..501, 0..501]);
    assert_eq!(run.causes("wait_at_barrier"), ["500 rank 0 spends longer in fill (solver.c:7)"]);
    run.trace.event(500, run.ranks[0], Kind::Faults { minor: 9, major: 0 });
    assert_eq!(run.causes("wait_at_barrier"), ["500 rank 0 takes page faults in fill (solver.c:7)"]);
    assert!(
        run.report().findings.iter().any(|finding| (&*finding.kind, finding.cost_ns) == ("page_faults", 500))
    );
}

#[test]
fn efficiency_multiplies_out() {
    let efficiency = extra_work().report().efficiency;
    let figures =
        [efficiency.parallel, efficiency.load_balance, efficiency.communication, efficiency.transfer];
    // Rank 0 is outside MPI for the last 50 ns too, which an ideal network cannot take away.
    assert_eq!(figures.map(|share| (share.unwrap() * 1000.0).round()), [775.0, 816.0, 950.0, 950.0]);
}

#[test]
fn costs_pass_along_a_chain() {
    let mut run = Sketch::new(3);
    run.runs(run.ranks[0], &["first"], 0..300);
    run.send(0, 1, 0, 300..300);
    run.recv(1, 0, 0, 0..300);
    run.runs(run.ranks[1], &["second"], 300..400);
    run.send(1, 2, 0, 400..400);
    run.recv(2, 1, 0, 0..401);
    let expected =
        ["600 rank 0 spends longer in first (solver.c:7)", "100 rank 1 spends longer in second (solver.c:7)"];
    assert_eq!(run.causes("late_sender"), expected);
    let path = critical_path(&run.trace.build()).unwrap();
    let path: Vec<_> = path.iter().map(|segment| (segment.thread, segment.from..segment.to)).collect();
    assert_eq!(path, [(run.ranks[0], 0..300), (run.ranks[1], 300..400), (run.ranks[2], 400..401)]);
    assert_eq!(run.report().critical_path.profile[0].function.as_deref(), Some("first"));
}

#[test]
fn the_scheduler_splits_a_delay() {
    let mut run = Sketch::new(2);
    let (hog, function) = (run.bystander("backup"), run.trace.function(Api::Syscall, "fsync", Role::Other));
    run.off_cpu(0, State::Runnable, hog, 100..400);
    run.trace.event(500, run.ranks[0], Kind::SyscallEnter { function });
    run.off_cpu(0, State::Uninterruptible, ThreadId::NONE, 500..700);
    run.trace.event(700, run.ranks[0], Kind::SyscallExit { function, result: 0 });
    let name = run.trace.name("eth0");
    run.trace.event(900, ThreadId::NONE, Kind::Interrupt { cpu: 0, name, soft: false, span_ns: 100 });
    run.collective(Pattern::Barrier, &[1000..1001, 400..1001]);
    let expected = [
        "300 process backup takes the CPU of rank 0",
        "200 rank 0 is blocked in fsync",
        "100 the interrupt eth0 takes the CPU of rank 0",
    ];
    assert_eq!(run.causes("wait_at_barrier"), expected);
    assert_eq!(run.causes("noisy_neighbour"), expected[..1]);
    assert_eq!(run.causes("io_stall"), expected[1..2]);
    let row = &run.report().processes[0];
    assert_eq!([row.on_cpu_ns, row.runnable_ns, row.blocked_ns], [501, 300, 200].map(Some));
    run.trace.host.wakes = false;
    assert_eq!(run.report().processes[0].runnable_ns, None);
}

fn kernels(ends: [Nanos; 2]) -> Sketch {
    let mut run = Sketch::new(2);
    for (rank, end) in ends.into_iter().enumerate() {
        let queue = run.queue(rank);
        run.command(rank, queue, (CommandKind::Kernel, 0), 100..100, 100..end);
        run.mpi(rank, "clFinish", Role::DeviceWait, 100..end, &[Kind::AwaitQueue { queue }]);
    }
    run.collective(Pattern::Barrier, &ends.map(|end| end..1000));
    run
}

#[test]
fn a_cause_can_lie_on_the_device() {
    assert_eq!(
        kernels([1000, 600]).causes("wait_at_barrier"),
        ["400 rank 0 waits for its device, in stencil"]
    );
    assert!(kernels([1000, 600]).report().findings.iter().all(|finding| finding.gain_ns == Some(400)));
    assert_eq!(kernels([1000, 1000]).report().findings, []);
}

#[test]
fn a_replay_recomputes_every_wait() {
    let projected = |run: Sketch, scenario| {
        Recording::of(&run.trace.build()).unwrap().replay(&scenario).unwrap().projected_ns
    };
    let without = |name: &str| Scenario { without: vec![name.into()], ..Default::default() };
    assert_eq!(projected(extra_work(), Scenario::default()), 1000);
    assert_eq!(projected(extra_work(), without("rebuild_tables")), 700);
    assert_eq!(projected(extra_work(), without("smooth")), 400);
    assert_eq!(projected(extra_work(), without("rebuild")), 1000);
    let network = Some(Network { latency_ns: 500.0, bytes_per_s: 1e9 });
    assert_eq!(projected(extra_work(), Scenario { network, ..Default::default() }), 900 + 500 + 8);
    // A wait that was not there appears: the rank that was early becomes the late one.
    let slower =
        |command: &DeviceCommand| if command.end == 600 { 2000 } else { command.end - command.start };
    assert_eq!(
        projected(kernels([1000, 600]), Scenario { command: Some(&slower), ..Default::default() }),
        2100
    );
}

#[test]
fn a_replay_moves_a_whole_team() {
    let mut run = Sketch::new(1);
    let (master, worker) = (run.ranks[0], run.trace.thread(run.ranks[0]));
    run.runs(master, &["read_input"], 0..500);
    run.trace.event(505, worker, Kind::ThreadBegin { state: State::Running, cpu: 1 });
    run.region(500..1000, &[(master, 500..700), (worker, 510..990)]);
    let (trace, scenario) =
        (run.trace.build(), Scenario { without: vec!["read_input".into()], ..Default::default() });
    let timeline = Recording::of(&trace).unwrap().timeline(&scenario).unwrap();
    assert_eq!([timeline.time(worker, 990), timeline.time(master, 1000)], [490, 500]);
    assert_eq!(run.causes("omp_idle")[0], "500 rank 0 spends longer in read_input (solver.c:7)");
}
