//! The findings that are no wait state.

use weft_proto::*;

use crate::sketch::Sketch;

#[track_caller]
fn cost(run: &Sketch, kind: &str) -> Option<Nanos> {
    run.report().findings.iter().find(|finding| finding.kind == kind).map(|finding| finding.cost_ns)
}

#[test]
fn ranks_on_one_cpu_are_pinned_or_too_many() {
    let mut run = Sketch::new(2);
    run.off_cpu(0, State::Runnable, run.ranks[1], 100..500);
    run.collective(Pattern::Barrier, &[1000..1001, 1000..1001]);
    assert_eq!((cost(&run, "oversubscription"), cost(&run, "shared_core")), (Some(400), None));
    run.trace.definitions.processes.iter_mut().for_each(|process| process.binding = vec![0]);
    assert_eq!((cost(&run, "oversubscription"), cost(&run, "shared_core")), (None, Some(400)));
}

#[test]
fn a_ranks_own_child_is_no_neighbour() {
    const MS: Nanos = 1_000_000;
    let mut run = Sketch::new(1);
    let loader = run.bystander("loader");
    run.off_cpu(0, State::Runnable, loader, 100 * MS..500 * MS);
    run.collective(Pattern::Barrier, std::slice::from_ref(&(1000 * MS..1001 * MS)));
    let verdict = |run: &Sketch| {
        let costs = ["noisy_neighbour", "oversubscription"].map(|kind| cost(run, kind));
        (costs, run.report().actions[0].kind.clone())
    };
    assert_eq!(verdict(&run), ([Some(400 * MS), None], "neighbour".into()));
    let rank = run.trace.definitions.processes[0].id;
    run.trace.definitions.processes.last_mut().unwrap().parent = rank;
    assert_eq!(verdict(&run), ([None, Some(400 * MS)], "threads".into()));
}

#[test]
fn a_thread_that_keeps_moving_is_found() {
    let mut run = Sketch::new(1);
    let (own, idle) = (run.ranks[0], ThreadId::NONE);
    for step in 0..30u32 {
        let (time, cpu) = (u64::from(step) * 100 + 50, step % 2);
        run.trace.event(time, idle, Kind::Switch { cpu, prev: own, state: State::Runnable, next: idle });
        run.trace.event(
            time + 10,
            idle,
            Kind::Switch { cpu: 1 - cpu, prev: idle, state: State::Runnable, next: own },
        );
    }
    assert_eq!((cost(&run, "migrations"), run.report().processes[0].migrations), (Some(290), Some(29)));
}

#[test]
fn two_openmp_runtimes_are_a_finding() {
    let mut run = Sketch::new(1);
    run.collective(Pattern::Barrier, std::slice::from_ref(&(1000..1001)));
    for path in ["/lib/libgomp.so.1", "/wheel/libgomp-1a2b.so"] {
        let runtime = Api::Openmp.into();
        let module: ModuleId = run.trace.define(|id| schema::Module {
            id,
            path: path.into(),
            runtime,
            defines_api: true,
            ..Default::default()
        });
        run.trace.definitions.processes[0].modules.push(module.0);
    }
    assert!(run.report().findings[0].title.ends_with("libgomp.so.1, libgomp-1a2b.so"));
}

#[test]
fn a_device_used_in_lock_step_has_three_faults() {
    let mut run = Sketch::new(1);
    let queue = run.queue(0);
    for at in (0..5).map(|step| step * 10_000_000) {
        let [written, launched, ended] = [2_000_000, 2_000_001, 6_000_000].map(|ns| at + ns);
        run.command(0, queue, (CommandKind::Write, 1 << 20), at..launched, at..written);
        run.command(0, queue, (CommandKind::Kernel, 0), launched..launched, launched..ended);
        run.mpi(0, "clFinish", Role::DeviceWait, launched..ended, &[Kind::AwaitQueue { queue }]);
    }
    let costs = ["blocking_transfers", "no_overlap", "device_idle"].map(|kind| cost(&run, kind));
    assert_eq!(costs, [10_000_000, 10_000_000, 16_000_000].map(Some));
}

#[test]
fn tiny_transfers_and_repeated_builds_are_found() {
    let mut run = Sketch::new(1);
    let queue = run.queue(0);
    for at in (0..100).map(|step| step * 100) {
        run.command(0, queue, (CommandKind::Write, 64), at..at + 10, at + 10..at + 15);
        run.mpi(0, "clBuildProgram", Role::Build, at + 20..at + 60, &[]);
    }
    assert_eq!(["tiny_transfers", "repeated_builds"].map(|kind| cost(&run, kind)), [1500, 3960].map(Some));
}

#[test]
fn small_messages_are_found() {
    let mut run = Sketch::new(2);
    for at in (0..1000).map(|step| step * 100) {
        run.send(0, 1, 0, at..at + 20);
        run.recv(1, 0, 0, at + 30..at + 60);
    }
    assert_eq!(cost(&run, "small_messages"), Some(50_000));
}

#[test]
fn a_busy_master_is_the_bottleneck() {
    let mut run = Sketch::new(3);
    for (at, worker) in (0..10).map(|step| (step * 100, 1 + step as usize % 2)) {
        run.send(worker, 0, 0, at..at + 1);
        run.recv(worker, 0, 0, at + 1..at + 192);
        run.recv(0, worker as i32, 0, at + 95..at + 96);
        run.send(0, worker as i32, 0, at + 191..at + 192);
    }
    assert_eq!(cost(&run, "master_bottleneck"), Some(1900));
}

#[test]
fn a_pipeline_takes_time_to_fill() {
    let mut run = Sketch::new(3);
    for (item, stage) in (0..4).flat_map(|item| [(item, 0), (item, 1)]) {
        let at = (item + stage as u64 + 1) * 100;
        run.send(stage, stage as i32 + 1, 0, at - 2..at - 1);
        run.recv(stage + 1, stage as i32, 0, if item == 0 { 0 } else { at - 1 }..at);
    }
    assert_eq!(cost(&run, "pipeline_fill"), Some(98 + 198));
}

#[test]
fn noise_has_a_period_and_a_longest_gap() {
    let mut run = Sketch::new(1);
    run.trace.host.set_mode(Mode::All);
    let daemon = run.trace.process("daemon", None);
    run.trace.definitions.processes[1].cgroup = "/system.slice".into();
    for at in (1..=8).map(|beat| beat * 1000) {
        run.trace.event(
            at,
            ThreadId::NONE,
            Kind::Wake { cpu: 0, waker: ThreadId::NONE, thread: daemon, target_cpu: 0 },
        );
        run.off_cpu(0, State::Runnable, daemon, at..at + at / 100);
    }
    let noise = run.report().noise;
    let row = |kind: &str, name: &str| {
        noise
            .iter()
            .find(|row| row.kind == kind && row.name == name)
            .map(|row| (row.total_ns, row.longest_ns, row.period_ns))
    };
    assert_eq!(
        [row("process", "daemon"), row("cgroup", "/system.slice")],
        [Some((360, 80, Some(1000))), Some((360, 80, None))]
    );
}

#[test]
fn small_reads_count_only_between_the_start_and_the_end_of_mpi() {
    const MS: Nanos = 1_000_000;
    for (reads_from, expected) in [(0, None), (300 * MS, Some(200 * MS)), (600 * MS, None)] {
        let mut run = Sketch::new(1);
        run.mpi(0, "MPI_Init", Role::Init, 0..300 * MS, &[]);
        run.mpi(0, "MPI_Finalize", Role::Finalize, 600 * MS..900 * MS, &[]);
        let (function, file) =
            (run.trace.function(Api::Syscall, "read", Role::Other), run.trace.name("/config"));
        for start in (1..=2000).map(|number| reads_from + number * MS / 8) {
            let read = Kind::Accessed { access: Access::Read, file, stack: StackId::NONE, bytes: 64 };
            run.trace.event(start, run.ranks[0], Kind::SyscallEnter { function });
            run.trace.event(start + MS / 10, run.ranks[0], read);
            run.trace.event(start + MS / 10, run.ranks[0], Kind::SyscallExit { function, result: 64 });
        }
        assert_eq!(cost(&run, "small_io"), expected, "from {reads_from} ns");
    }
}

#[test]
fn of_two_threads_that_start_on_one_cpu_only_the_later_runs_there() {
    let mut run = Sketch::new(1);
    let other = run.trace.process("other", None);
    run.trace.event(0, other, Kind::ThreadBegin { state: State::Running, cpu: 0 });
    run.trace.event(
        1000,
        ThreadId::NONE,
        Kind::Switch { cpu: 0, prev: other, state: State::Sleeping, next: run.ranks[0] },
    );
    run.mpi(0, "MPI_Wtime", Role::Other, 1400..1500, &[]);
    assert_eq!(run.report().processes.iter().filter_map(|row| row.on_cpu_ns).sum::<Nanos>(), 1500);
}
