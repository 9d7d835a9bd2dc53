//! Each wait state, and the matching that it rests on.

use weft_proto::*;

use crate::sketch::{Sketch, received};

#[test]
fn late_sender_lasts_until_the_send_starts() {
    let mut run = Sketch::new(2);
    run.recv(1, 0, 0, 100..420);
    run.send(0, 1, 0, 400..410);
    assert_eq!(run.waits(), ["late_sender 300"]);
    let report = run.report();
    assert_eq!(report.waits[0].site.as_ref().unwrap().to_string(), "solve (solver.c:88)");
    let row = &report.messages[0];
    assert_eq!((row.from, row.to, row.count, row.bytes, report.quality.unmatched_messages), (0, 1, 1, 8, 0));
}

#[test]
fn a_multi_wait_takes_the_maximum() {
    let mut run = Sketch::new(3);
    run.mpi(0, "MPI_Startall", Role::Start, 10..20, &[run.posts(1, 0, 1), run.posts(2, 0, 2)]);
    run.mpi(0, "MPI_Waitall", Role::Wait, 100..520, &[received(1, 0, 1), received(2, 0, 2)]);
    run.send(1, 0, 0, 500..510);
    run.send(2, 0, 0, 300..310);
    assert_eq!(run.waits(), ["late_sender 400"]);
}

#[test]
fn wrong_order_needs_an_older_message() {
    let mut run = Sketch::new(2);
    run.send(0, 1, 1, 50..60);
    run.send(0, 1, 2, 400..410);
    run.recv(1, 0, 2, 100..420);
    run.recv(1, 0, 1, 430..440);
    assert_eq!(run.waits(), ["wrong_order 300"]);
}

#[test]
fn late_receiver_needs_the_post_before_the_exit() {
    let mut run = Sketch::new(2);
    run.send(0, 1, 0, 100..420);
    run.recv(1, 0, 0, 400..430);
    run.send(0, 1, 0, 500..510);
    run.recv(1, 0, 0, 600..610);
    assert_eq!(run.waits(), ["late_receiver 300"]);
}

#[test]
fn a_wildcard_post_counts_once_its_status_comes() {
    let mut run = Sketch::new(2);
    run.send(0, 1, 7, 100..420);
    run.mpi(1, "MPI_Irecv", Role::Start, 400..405, &[run.posts(-1, ANY_TAG, 1)]);
    run.mpi(1, "MPI_Wait", Role::Wait, 900..910, &[received(0, 7, 1)]);
    assert_eq!(run.waits(), ["late_receiver 300"]);
}

#[test]
fn receives_match_in_posting_order_however_they_complete() {
    for first_source in [0, -1] {
        let mut run = Sketch::new(2);
        run.mpi(1, "MPI_Startall", Role::Start, 10..20, &[run.posts(first_source, 0, 1), run.posts(0, 0, 2)]);
        run.send(0, 1, 0, 200..210);
        run.send(0, 1, 0, 400..410);
        run.mpi(1, "MPI_Wait", Role::Wait, 100..420, &[received(0, 0, 2)]);
        run.mpi(1, "MPI_Wait", Role::Wait, 430..440, &[received(0, 0, 1)]);
        assert_eq!(run.report().waits[0].total_ns, 300);
    }
}

#[test]
fn a_cancelled_receive_takes_no_message() {
    let mut run = Sketch::new(2);
    run.mpi(1, "MPI_Irecv", Role::Start, 10..20, &[run.posts(0, 0, 1)]);
    run.mpi(1, "MPI_Wait", Role::Wait, 30..40, &[Kind::Dropped { request: RequestId(1), cancelled: true }]);
    run.recv(1, 0, 0, 100..420);
    run.send(0, 1, 0, 400..410);
    assert_eq!(run.waits(), ["late_sender 300"]);
}

#[test]
fn probes_and_poll_loops_wait_too() {
    let mut run = Sketch::new(2);
    run.mpi(
        1,
        "MPI_Probe",
        Role::Probe,
        100..405,
        &[Kind::Probed { comm: run.world, peer: WorldRank(0), tag: 0 }],
    );
    run.send(0, 1, 0, 400..410);
    run.recv(1, 0, 0, 410..420);
    run.mpi(1, "MPI_Irecv", Role::Start, 990..1000, &[run.posts(0, 0, 1)]);
    let function = run.trace.function(Api::Mpi, "MPI_Test", Role::Poll);
    run.trace.event(
        9000,
        run.ranks[1],
        Kind::Polls { function, site: FrameId::NONE, count: 80, busy_ns: 5000, span_ns: 8000 },
    );
    run.mpi(1, "MPI_Test", Role::Poll, 9020..9100, &[received(0, 0, 1)]);
    run.send(0, 1, 0, 8900..8910);
    assert_eq!(run.waits(), [format!("late_sender {}", 300 + 7900)]);
    assert_eq!(run.report().calls.iter().find(|row| row.name == "MPI_Test").unwrap().count, 81);
}

#[test]
fn each_collective_pattern_has_its_rule() {
    let cases = [
        (Pattern::Barrier, [100..510, 300..510, 500..510], "wait_at_barrier 600"),
        (Pattern::AllToAll, [100..510, 300..510, 500..510], "wait_at_nxn 600"),
        (Pattern::AllToOne, [100..510, 300..310, 500..505], "early_reduce 400"),
        (Pattern::OneToAll, [300..305, 100..310, 500..510], "late_broadcast 200"),
        (Pattern::Scan, [300..305, 100..310, 50..510], "early_scan 450"),
    ];
    for (pattern, spans, expected) in cases {
        let mut run = Sketch::new(3);
        run.collective(pattern, &spans);
        assert_eq!(run.waits(), [expected]);
    }
}

#[test]
fn a_non_blocking_collective_waits_in_its_wait() {
    let mut run = Sketch::new(2);
    for (rank, start) in [(0, 100), (1, 500)] {
        run.mpi(rank, "MPI_Iallreduce", Role::Start, start..start + 5, &[run.joins(Pattern::AllToAll, 1)]);
        run.mpi(rank, "MPI_Wait", Role::Wait, start + 50..600, &[Kind::Completed { request: RequestId(1) }]);
    }
    assert_eq!(run.waits(), ["wait_at_nxn 350"]);
}

#[test]
fn start_up_and_shut_down_are_no_part_of_the_run() {
    let mut run = Sketch::new(2);
    for (rank, done) in [(0, 1600), (1, 2000)] {
        run.mpi(rank, "MPI_Init", Role::Init, 10..1000, &[]);
        run.mpi(rank, "MPI_Finalize", Role::Finalize, done..5000, &[]);
    }
    assert_eq!(run.waits(), ["wait_at_finalize 400"]);
    let report = run.report();
    assert_eq!(
        (report.duration_ns, report.analysed_ns, report.efficiency.load_balance),
        (5000, 1000, Some(0.8))
    );
}

#[test]
fn openmp_threads_wait_at_barriers_and_between_regions() {
    let mut run = Sketch::new(1);
    let (master, worker) = (run.ranks[0], run.trace.thread(run.ranks[0]));
    run.region(100..510, &[(master, 105..500), (worker, 110..200)]);
    run.region(800..1001, &[(master, 805..1000), (worker, 810..1000)]);
    assert_eq!(run.waits(), ["omp_barrier 300", "omp_idle 401"]);
    let region = &run.report().regions[0];
    assert_eq!((region.instances, region.threads, region.total_ns, region.wait_ns), (2, 2, 611, 300));
    assert_eq!(region.per_thread.iter().map(|thread| thread.work_ns).collect::<Vec<_>>(), [590, 280]);
}

#[test]
fn tasks_at_a_barrier_are_work() {
    let mut run = Sketch::new(1);
    let (master, worker, body) = (run.ranks[0], run.trace.thread(run.ranks[0]), FrameId::NONE);
    run.region(0..900, &[(master, 0..900), (worker, 1..900)]);
    run.call(master, "GOMP_barrier", Role::TeamBarrier, 500..510, &[]);
    run.call(worker, "GOMP_barrier", Role::TeamBarrier, 100..515, &[]);
    run.trace.event(200, worker, Kind::TaskBegin { body });
    run.trace.event(350, worker, Kind::TaskEnd { body });
    run.call(master, "GOMP_taskwait", Role::TaskWait, 600..810, &[]);
    run.trace.event(550, worker, Kind::TaskBegin { body });
    run.trace.event(800, worker, Kind::TaskEnd { body });
    assert_eq!(run.waits(), ["omp_barrier 250", "omp_task_wait 200"]);
}

#[test]
fn a_lock_is_awaited_until_its_release() {
    let mut run = Sketch::new(1);
    let (holder, other, lock) = (run.ranks[0], run.trace.thread(run.ranks[0]), [Kind::Lock { lock: 9 }]);
    run.call(holder, "omp_set_lock", Role::LockAcquire, 50..60, &lock);
    run.call(other, "omp_set_lock", Role::LockAcquire, 100..420, &lock);
    run.call(holder, "omp_unset_lock", Role::LockRelease, 400..410, &lock);
    assert_eq!(run.waits(), ["omp_contention 300"]);
}

#[test]
fn the_host_waits_until_the_command_ends() {
    let mut run = Sketch::new(1);
    let queue = run.queue(0);
    run.command(0, queue, (CommandKind::Kernel, 0), 10..20, 30..400);
    run.mpi(0, "clFinish", Role::DeviceWait, 100..420, &[Kind::AwaitQueue { queue }]);
    assert_eq!(run.waits(), ["device_wait 300"]);
    assert_eq!(run.causes("device_wait"), ["300 rank 0 waits for its device, in stencil"]);
    let report = run.report();
    assert_eq!((report.device_commands[0].device_ns, report.devices[0].busy_ns), (Some(370), 370));
}

#[test]
fn a_hung_thread_says_for_whom_it_waits() {
    struct Deaf;
    impl weft_model::Observer for Deaf {}
    let mut run = Sketch::new(3);
    run.recv(0, 1, 0, 100..1000);
    run.mpi(1, "MPI_Barrier", Role::Collective, 100..1000, &[run.joins(Pattern::Barrier, 0)]);
    let (trace, mut model) = (run.trace.build(), weft_model::Model::live(0));
    trace
        .events()
        .take_while(|event| event.time < 500)
        .for_each(|event| model.push(&event, trace.definitions(), &mut Deaf));
    let awaited: Vec<_> =
        model.status(trace.definitions()).into_iter().map(|status| status.waits_for).collect();
    let rank = |rank| weft_model::Peer::Rank(WorldRank(rank));
    assert_eq!(awaited, [vec![rank(1)], vec![rank(0), rank(2)], vec![]]);
}

#[test]
fn thousands_of_receives_posted_ahead_all_match() {
    const AHEAD: u32 = 20_000;
    // Each with its own tag, all with one tag, and all with any source. They are completed last first.
    for (source, has_own_tag) in [(0, true), (0, false), (-1, false)] {
        let (mut run, tag) = (Sketch::new(2), |request: u32| if has_own_tag { request as i32 } else { 1 });
        let posts: Vec<_> = (1..=AHEAD).map(|request| run.posts(source, tag(request), request)).collect();
        run.mpi(1, "MPI_Startall", Role::Start, 10..20, &posts);
        run.recv(1, 0, 0, 100..420);
        run.send(0, 1, 0, 400..410);
        for request in 1..=AHEAD {
            let at = 1000 + 10 * u64::from(request);
            run.send(0, 1, tag(request), at..at + 5);
        }
        let ends: Vec<_> = (1..=AHEAD).rev().map(|request| received(0, tag(request), request)).collect();
        run.mpi(1, "MPI_Waitall", Role::Wait, 900_000..900_100, &ends);
        let report = run.report();
        assert_eq!((report.messages[0].count, report.quality.unmatched_messages), (u64::from(AHEAD) + 1, 0));
        assert_eq!(run.waits(), ["late_sender 300"]);
    }
}
