//! Hand-written traces in Perfetto's own trace processor, to the nanosecond.

use weft_proto::*;
use weft_tests::browser::{fetch_perfetto, open_in_perfetto};
use weft_tests::{Fields, Lab, perfetto_query};

use crate::scene::scene;
use crate::{export, lines, save};

const ARROWS: &str = "select a.name, a.ts, b.name, b.ts from flow
    join slice a on a.id = slice_out join slice b on b.id = slice_in order by a.ts";
const SCHEDULE: &str = "select cpu, ts, dur, tid, end_state from sched join thread using (utid)
    where tid != 0 order by cpu, ts";

fn slices_of(tid: u32, times: &str) -> String {
    format!(
        "select s.name, ts, dur, depth from slice s join thread_track t on t.id = track_id
         join thread using (utid) where tid = {tid} and ts {times} order by ts, t.id, depth"
    )
}

fn arguments(times: &str) -> String {
    format!(
        "select s.name, (select group_concat(substr(key, 7) || '=' || display_value, ' ')
           from (select * from args where arg_set_id = s.arg_set_id and key glob 'debug.*' order by key))
         from slice s where ts in ({times}) and category not glob 'summary:*' order by ts, s.name"
    )
}

#[test]
fn every_kind_of_event_has_its_track() {
    let lab = Lab::new();
    let [processes, zero, worker, one, arguments, others, schedule, states, arrows, samples, faults] = perfetto_query(
        &export(&lab, &[scene()], "perfetto", &[]),
        [
            "select pid, name from process where pid != 0 order by pid",
            &slices_of(100, "between 6000 and 8000"),
            &slices_of(101, "> 0"),
            &slices_of(200, "not between 4060 and 5999"),
            &arguments("1000, 3200, 3300, 4000, 4050, 4500, 6000, 9300, 11200"),
            "select t.name, s.name, ts, dur from slice s join track t on t.id = track_id
             where category in ('device', 'gap', 'irq') order by ts",
            SCHEDULE,
            "select ts, dur, state, (select tid from thread where utid = waker_utid) from thread_state
             where utid = (select utid from thread where tid = 200) and ts between 6100 and 7700 order by ts",
            ARROWS,
            "select ts, tid, (select group_concat(f.name, ';') from (
               select frame_id, depth from experimental_ancestor_stack_profile_callsite(callsite_id)
               union all select frame_id, depth from stack_profile_callsite where id = callsite_id order by depth)
               join stack_profile_frame f on f.id = frame_id)
             from perf_sample join thread using (utid) order by ts",
            "select name, cast(value as int) from counter join process_counter_track t on t.id = track_id order by name",
        ],
    )
    .map(lines);
    assert_eq!(processes, ["100 rank 0 app", "200 rank 1 app", "300 stranger"]);
    assert_eq!(
        zero,
        ["GOMP_parallel 6000 2000 0", "work main._omp_fn.0 6100 900 1", "GOMP_critical_start 6600 100 2"]
    );
    assert_eq!(worker, ["work main._omp_fn.0 6200 1700 0", "task leaf 6300 200 1"]);
    assert_eq!(
        one,
        [
            "MPI_Init 200 200 0",
            "MPI_Pcontrol 400 10 0",
            "MPI_Recv 1000 2100 0",
            "message arrives 3100 0 1",
            "MPI_Irecv 3200 10 0",
            "MPI_Irecv 3220 10 0",
            "MPI_Test (failed polls) 3300 500 0",
            "MPI_Waitall 4050 150 0",
            "read 6000 1600 0",
            "long sleep 7450 0 1",
            "MPI_File_write 9000 100 0",
            "MPI_Finalize 10500 500 0",
            "cleanup 11200 800 0",
            "start not seen 11200 0 1",
            "still open 12000 0 0",
        ]
    );
    assert_eq!(
        arguments,
        [
            "MPI_Recv bytes=800 communicator=MPI_COMM_WORLD from=0 site=main (app.c:10) tag=7",
            "MPI_Irecv communicator=communicator 2 from=any site=main (app.c:10)",
            "MPI_Test (failed polls) busy_ns=300 count=40 site=main (app.c:10)",
            "MPI_Isend bytes=64 communicator=communicator 2 site=main (app.c:10) tag=8 to=1",
            "MPI_Waitall bytes=64 from=0 request=cancelled site=main (app.c:10) tag=8",
            "MPI_Allreduce communicator=MPI_COMM_WORLD received_bytes=8 sent_bytes=8 site=main (app.c:10)",
            "GOMP_parallel num_threads=2 region=main._omp_fn.0 (app.c:30) site=main (app.c:10)",
            "read result=-4",
            "saxpy clock_error_ns=5 global_size=1024 × 2 kind=kernel local_size=64 × 1 queued_for_ns=20 \
             submitted_for_ns=220 timing=device",
            "cleanup end=still open site=main (app.c:10) start=not seen",
            "start not seen",
        ]
    );
    assert_eq!(
        others,
        [
            "not recorded a made-up run 0 0",
            "CPU 0 timer 1950 50",
            "device 0 queue 0 gpu write 9080 320",
            "device 0 queue 0 gpu saxpy 9300 500",
            "device 0 queue 0 gpu read 9850 50",
            "not recorded lost events 11050 100",
            "not recorded thinned: MPI_Test 11300 100",
        ]
    );
    assert_eq!(
        schedule,
        [
            "0 100 11400 100 X",
            "1 100 6000 200 S",
            "1 6100 900 101 R",
            "1 7000 400 300 S",
            "1 7400 300 200 R",
            "1 7700 250 101 S",
            "1 7950 4050 200 S",
        ]
    );
    assert_eq!(states, ["6100 700 S", "6800 600 R 100", "7400 300 Running", "7700 250 R"]);
    assert_eq!(
        arrows,
        [
            "MPI_Send 3000 message arrives 3100",
            "MPI_Isend 4000 MPI_Waitall 4050",
            "MPI_Send 4250 MPI_Recv 4320",
            "clEnqueueWriteBuffer 9000 write 9080",
            "clEnqueueNDRangeKernel 9050 saxpy 9300",
            "clEnqueueReadBuffer 9100 read 9850",
        ]
    );
    assert_eq!(samples, ["1500 100 main;solve;dot", "2500 100 main;solve;dot", "8500 200 main;[kernel]"]);
    assert_eq!(faults, ["major page faults 1", "minor page faults 12"]);
}

#[test]
fn a_cut_marks_the_slices_that_it_crosses() {
    let lab = Lab::new();
    let cut = export(&lab, &[scene()], "perfetto", &["--from", "6650ns", "--to", "9020ns", "--ranks", "0"]);
    let [zero, one] = perfetto_query(&cut, [&slices_of(100, "> 0"), &slices_of(200, "> 0")]).map(lines);
    assert_eq!(
        zero.iter().filter(|line| !line.starts_with("start not seen 6650")).collect::<Vec<_>>(),
        [
            "GOMP_critical_start 6650 50 0",
            "work [unknown] 6650 350 0",
            "GOMP_parallel 6650 1350 0",
            "clEnqueueWriteBuffer 9000 20 0",
            "still open 9020 0 0",
        ]
    );
    assert_eq!(zero.len(), 8);
    assert_eq!(one, [""; 0]);
}

#[test]
fn cpu_time_that_was_not_recorded_stays_blank_and_an_exec_keeps_its_tracks() {
    let mut b = Builder::default();
    let [shell, app, first, second] = ["sh", "app", "first", "second"].map(|name| b.process(name, None));
    (b.definitions.processes[1].pid, b.definitions.threads[1].tid) = (100, 100);
    b.definitions.processes[2..].iter_mut().for_each(|process| process.traced = false);
    let none = ThreadId::NONE;
    b.event(10, shell, Kind::ThreadBegin { state: State::Running, cpu: 3 });
    b.event(20, shell, Kind::ThreadEnd {});
    b.event(20, app, Kind::ThreadBegin { state: State::Running, cpu: 3 });
    b.event(100, none, Kind::Switch { cpu: 3, prev: app, state: State::Uninterruptible, next: first });
    b.event(500, none, Kind::Wake { cpu: 2, waker: none, thread: app, target_cpu: 3 });
    b.event(600, none, Kind::Switch { cpu: 3, prev: second, state: State::Runnable, next: app });
    b.event(700, app, Kind::ThreadEnd {});
    b.event(705, none, Kind::Switch { cpu: 3, prev: none, state: State::Dead, next: none });
    let lab = Lab::new();
    let queries = [SCHEDULE, "select name from process where pid = 100"];
    let [schedule, names] = perfetto_query(&export(&lab, &[b], "perfetto", &[]), queries).map(lines);
    assert_eq!(schedule, ["3 10 90 100 D", "3 500 100 400 S", "3 600 100 100 X"]);
    assert_eq!(names, ["app"]);
}

/// Both hosts use the same pid and CPU, and the second one's clock is a second ahead.
#[test]
fn arrows_cross_hosts() {
    let host = |rank: u32, start: Nanos| {
        let mut b = Builder::default();
        (b.host.name, b.host.cpus, b.host.start_ns) = (format!("node{rank}"), vec![0, 1], start);
        b.definitions.wall_clocks.push(schema::WallClock {
            host: 1,
            monotonic_ns: start,
            realtime_ns: 1 << 60,
        });
        let (thread, comm) = (b.process("app", Some(rank)), b.communicator(&[0, 1]));
        let function = b.function(Api::Mpi, "MPI_Sendrecv", Role::PointToPoint);
        let (peer, tag, bytes, request) = (WorldRank(1 - rank as i32), 0, Bytes(8), RequestId::NONE);
        let inside = [
            Kind::Send { comm, peer, tag, bytes, request },
            Kind::Post { comm, peer, tag, request },
            Kind::Received { request, peer, tag, bytes },
        ];
        b.event(start + 10, thread, Kind::ThreadBegin { state: State::Running, cpu: 1 });
        b.call(thread, function, FrameId::NONE, start + 100 + 400 * u64::from(rank)..start + 900, &inside);
        b
    };
    let lab = Lab::new();
    let path = export(&lab, &[host(0, 0), host(1, 1_000_000_000)], "perfetto", &[]);
    let [processes, schedule, arrows] = perfetto_query(
        &path,
        ["select pid, name from process where pid != 0 order by pid", SCHEDULE, ARROWS],
    )
    .map(lines);
    assert_eq!(processes, ["100 rank 0 app on node0", "10000100 rank 1 app on node1"]);
    assert_eq!(schedule, ["1 10 890 100 S", "11 10 890 10000100 S"]);
    assert_eq!(arrows, ["MPI_Sendrecv 100 MPI_Sendrecv 500", "MPI_Sendrecv 500 message arrives 900"]);
}

#[test]
fn the_critical_path_follows_the_late_sender() {
    let mut b = Builder::default();
    let (ranks, comm) = b.world(2);
    let [send, receive, other] =
        [("MPI_Send", Role::PointToPoint), ("MPI_Recv", Role::PointToPoint), ("MPI_Wtime", Role::Other)]
            .map(|(name, role)| b.function(Api::Mpi, name, role));
    let (site, tag, bytes, request, peer) = (FrameId::NONE, 0, Bytes(8), RequestId::NONE, WorldRank(0));
    ranks.iter().for_each(|&rank| b.call(rank, other, site, 0..10, &[]));
    b.call(ranks[0], send, site, 700..710, &[Kind::Send { comm, peer: WorldRank(1), tag, bytes, request }]);
    b.event(720, ranks[0], Kind::ThreadEnd {});
    let inside = [Kind::Post { comm, peer, tag, request }, Kind::Received { request, peer, tag, bytes }];
    b.call(ranks[1], receive, site, 100..750, &inside);
    b.call(ranks[1], other, site, 990..1000, &[]);
    let lab = Lab::new();
    let query =
        "select s.name, ts, dur from slice s join track t on t.id = track_id where t.name = 'critical path'";
    let [path] = perfetto_query(&export(&lab, &[b], "perfetto", &[]), [query]).map(lines);
    assert_eq!(path, ["rank 0 app 0 700", "rank 1 app 700 300"]);
}

#[test]
fn the_real_ui_opens_on_a_summary_row_for_each_rank_above_the_processes() {
    let lab = Lab::new();
    lab.run(fetch_perfetto()).ok();
    // With more processes than this, the UI would put a group that sorts after their names below them.
    let shown =
        lab.run(open_in_perfetto(&save(&lab, &[crate::html::job(60)]), &lab.path("ui.png"))).ok().json();
    assert_eq!(
        shown["groups"].as_array().unwrap().iter().find(|group| group[1] == true).unwrap()[0],
        "Summary"
    );
    let place = |start: &str| {
        shown.rows("groups").iter().position(|group| group[0].as_str().unwrap().starts_with(start))
    };
    assert!(place("Summary") < place("rank "), "{shown}");
    let rows = (0..60).flat_map(|rank| [format!("rank {rank}"), format!("rank {rank}, device 0")]);
    assert_eq!(shown.rows("rows")[..121], Vec::from_iter(rows.chain(["critical path".into()])));
    assert_eq!([shown["slices"].int("mpi"), shown["slices"].int("summary: waiting")], [240, 118]);
}
