//! Jobs that strain the recorder: nothing is lost, what does not wait is counted, and weft owns up to its cost.

use std::collections::BTreeMap;
use std::io::Read;
use std::time::Duration;

use weft_proto::Kind;
use weft_tests::*;

fn messages(mpi: Mpi, ranks: u32, mode: &str, count: u64) -> Cmd {
    mpi.run(ranks, Workload::new("cost/messages.c").mpi(mpi).cmd().args([mode, &count.to_string()]))
}

fn threads(runtime: OpenMp, mode: &str, count: u64) -> Cmd {
    let program = Workload::new("cost/threads.c").openmp(runtime).cmd();
    program.args([mode, &count.to_string()]).env("OMP_WAIT_POLICY", "passive")
}

fn limited(limit: &str, job: Cmd) -> Cmd {
    Cmd::shell(&format!(r#"ulimit {limit} && exec "$@""#)).arg("sh").wrap(job)
}

/// The report of a run in which no record of any kind was lost. The budget may have thinned some.
#[track_caller]
fn lossless(lab: &Lab, run: &Recording) -> Report {
    let slow = Cmd::weft(["report", "--format", "json"]).arg(&run.path).timeout(Duration::from_secs(300));
    let report = Report(lab.run(slow).ok().json());
    let quality = &report["quality"];
    let losses = ["lost_events", "lost_samples", "unmatched_messages"].map(|key| quality.int(key));
    assert!(losses == [0; 3] && quality.rows("unrecorded").is_empty(), "{quality:#}");
    report
}

fn sum(report: &Report, table: &str, (key, value): (&str, &str), figure: &str) -> u64 {
    report.rows(table).iter().filter(|row| row[key] == value).map(|row| row.int(figure)).sum()
}

fn file_size(run: &Recording) -> u64 {
    run.path.metadata().unwrap().len()
}

#[test]
fn a_halo_exchange_at_full_speed_is_whole_and_small() {
    for mpi in Mpi::DEBIAN {
        let (lab, steps) = (Lab::new(), 200_000);
        let run = lab.record_with(&[], messages(mpi, 2, "halo", steps));
        let report = lossless(&lab, &run);
        let counts = ["MPI_Irecv", "MPI_Isend", "MPI_Waitall"].map(|name| report.count(name));
        assert_eq!(counts, [4 * steps, 4 * steps, 2 * steps]);
        let sent = (2 * steps, 128 * steps);
        assert_eq!(report.messages(), [((0, 1), sent), ((1, 0), sent)].into());
        assert!(file_size(&run) < 4 * 10 * steps, "{} bytes", file_size(&run));
    }
}

#[test]
fn sends_with_one_handle_each_end_in_their_own_wait() {
    for mpi in Mpi::DEBIAN {
        let (lab, steps) = (Lab::new(), 200_000);
        let trace = lab.record_with(&[], messages(mpi, 2, "in_turn", steps)).trace();
        let (mut calls, mut completions) = (BTreeMap::new(), BTreeMap::new());
        for event in trace.events() {
            match event.kind {
                Kind::Enter { function, .. } => {
                    calls.insert(event.thread, trace.definitions().functions[function].name.as_str());
                }
                Kind::Completed { .. } => *completions.entry(calls[&event.thread]).or_default() += 1,
                _ => {}
            }
        }
        assert_eq!(completions, [("MPI_Wait", steps), ("MPI_Waitall", steps)].into());
    }
}

#[test]
fn thousands_of_open_requests_are_exact() {
    for (mode, count, waitany) in [("waitany", 5000, 20_000), ("wildcards", 10_000, 0)] {
        let lab = Lab::new();
        let report = lossless(&lab, &lab.record_with(&[], messages(Mpi::OpenMpi, 2, mode, count)));
        assert_eq!((report.count("MPI_Isend"), report.count("MPI_Waitany")), (2 * count, waitany));
        assert_eq!(report.messages(), [((0, 1), (count, 4 * count)), ((1, 0), (count, 4 * count))].into());
    }
}

#[test]
fn asking_for_a_status_is_a_poll_and_its_wait_is_found() {
    let lab = Lab::new();
    let run = lab.record_with(&[], messages(Mpi::OpenMpi, 2, "status", 500));
    let (report, truth) = (lossless(&lab, &run), run.output().fact("polls"));
    assert_eq!(report.count("MPI_Request_get_status"), truth.int("polls"));
    let waited = sum(&report, "waits", ("kind", "late_sender"), "total_ns");
    assert_close("the wait", waited as f64, truth.float("waited"), 0.3);
    assert!(file_size(&run) < 500_000, "{} bytes", file_size(&run));
}

#[test]
fn a_full_node_loses_nothing_with_any_number_of_shards() {
    for (ranks, steps, shards) in [(128, 50, "1"), (8, 5000, "4")] {
        let lab = Lab::new();
        let job = messages(Mpi::OpenMpi, ranks, "halo", steps).timeout(Duration::from_secs(300));
        // 64 ranks on a CPU can keep the recorder from it for seconds, and a buffer of samples must last that long.
        let mut run =
            lab.start_recorder(&["--rate", "19"], |weft| weft.env("WEFT_SHARDS", shards).arg("--").wrap(job));
        run.finish().ok();
        let report = lossless(&lab, &run);
        assert_eq!(report.count("MPI_Waitall"), u64::from(ranks) * steps);
        assert_eq!(
            Vec::from_iter(report.messages().into_values()),
            vec![(steps, 64 * steps); 2 * ranks as usize]
        );
    }
}

#[test]
fn a_thousand_threads_lose_nothing() {
    let lab = Lab::new();
    let report = lossless(&lab, &lab.record_with(&[], threads(OpenMp::Gnu, "team", 1000)));
    assert_eq!(report.count("GOMP_barrier"), 5000);
}

#[test]
fn calls_that_do_not_wait_are_counted_exactly() {
    let count = 1_000_000;
    let cases = [
        (OpenMp::Gnu, "locks", "omp_set_lock", 2 * count),
        (OpenMp::Gnu, "locks", "omp_unset_lock", 2 * count),
        (OpenMp::Llvm, "locks", "omp_set_lock", 2 * count),
        (OpenMp::Gnu, "chunks", "GOMP_loop_nonmonotonic_dynamic_next", count),
        (OpenMp::Gnu, "tasks", "GOMP_task", count),
    ];
    for (runtime, mode, function, made) in cases {
        let lab = Lab::new();
        let run = lab.record_with(&[], threads(runtime, mode, count));
        let report = lossless(&lab, &run);
        assert_eq!(report.count(function), made, "{function}");
        let counted = sum(&report, "calls", ("name", function), "counted");
        assert!(
            counted > made / 2 && file_size(&run) < 4 * made,
            "{function}: {counted}, {}",
            file_size(&run)
        );
        assert!(run.text().contains("counted and not timed"), "{}", run.text());
        for format in ["perfetto", "otf2", "parquet"] {
            assert!(run.export(format).exists());
        }
    }
}

#[test]
fn a_real_wait_among_counted_locks_is_timed_and_explained() {
    for runtime in OpenMp::BOTH {
        let lab = Lab::new();
        let run = lab.record_with(&[], threads(runtime, "one_wait", 500_000));
        let report = lossless(&lab, &run);
        assert_eq!(report.count("omp_set_lock"), 1_000_002);
        let found = report.rows("findings").iter().find(|it| it["kind"] == "omp_contention");
        let found = found.unwrap_or_else(|| panic!("{}", run.text()));
        assert_close("the wait", found.float("cost_ns"), run.output().fact("waited").float("waited"), 0.1);
        assert!(found["causes"].to_string().contains("hold_long"), "{found:#}");
    }
}

#[test]
fn no_call_is_dropped_for_a_stack() {
    let lab = Lab::new();
    let report = lossless(&lab, &lab.record_with(&[], threads(OpenMp::Gnu, "paths", 6000)));
    assert_eq!(report.count("GOMP_barrier"), 6000);
}

#[test]
fn the_callers_of_a_wrapper_keep_their_own_paths() {
    let lab = Lab::new();
    let run =
        lab.record_with(&[], Mpi::OpenMpi.run(2, Workload::new("cost/wrapped.c").mpi(Mpi::OpenMpi).cmd()));
    let (trace, mut callers) = (run.trace(), BTreeMap::<_, Vec<_>>::new());
    for call in calls_in(&trace).into_iter().filter(|call| call.name == "MPI_Barrier") {
        callers.entry(call.thread).or_default().push(stack_names(&trace, call.stack)[..3].join(" < "));
    }
    let step = ["set_up", "solve", "write_out"].map(|caller| format!("synchronise < {caller} < main"));
    assert_eq!(Vec::from_iter(callers.into_values()), vec![[&step[..]; 3].concat(); 2]);
}

#[test]
fn recording_takes_no_room_from_the_programs_allocator() {
    let lab = Lab::new();
    let job = limited("-v 2000000", threads(OpenMp::Gnu, "allocate", 1000));
    assert_eq!(lossless(&lab, &lab.record_with(&[], job)).count("GOMP_barrier"), 80);
}

#[test]
fn a_thread_is_recorded_or_named() {
    let team = |count| threads(OpenMp::Gnu, "team", count);
    let cases = [
        (threads(OpenMp::Gnu, "no_descriptors", 4), 4, "ulimit -n"),
        (limited("-f 60", team(4)), 4, "ulimit -f"),
        (limited("-v 400000", team(256).env("OMP_STACKSIZE", "1M")), 256, "ulimit -v"),
    ];
    for (job, count, remedy) in cases {
        let lab = Lab::new();
        let report = lab.record_with(&[], job).report();
        let (quality, missing) = (&report["quality"], count - report.count("GOMP_barrier") / 5);
        let named = quality.rows("unrecorded");
        let is_all_named = named.len() as u64 == missing || named.iter().any(|it| it["thread"].is_null());
        assert!(is_all_named && (missing == 0 || quality["complete"] == false), "{missing}: {quality:#}");
        assert!(named.iter().all(|thread| thread.text("reason").contains(remedy)), "{quality:#}");
    }
}

#[test]
fn a_flood_of_system_calls_is_thinned_and_the_rest_still_diagnosed() {
    let lab = Lab::new();
    let run = lab.record_with(&[], threads(OpenMp::Gnu, "system_calls", 1500));
    let (report, made) = (run.report(), run.output().fact("made").int("made"));
    let row = report.rows("calls").iter().find(|row| row["name"] == "getppid").expect("a row");
    assert!(row["lower_bound"] == true && (1..made).contains(&row.int("count")), "{row} of {made}");
    assert_eq!(report["quality"]["thinned"][0]["name"], "System calls");
    assert!(report.rows("findings").iter().any(|it| it["kind"] == "omp_contention"), "{}", run.text());
}

#[test]
fn futex_calls_that_do_nothing_are_counted_and_one_that_sleeps_is_logged() {
    let (lab, count) = (Lab::new(), 20_000);
    let run = lab.record_with(&[], threads(OpenMp::Gnu, "futexes", count));
    let (report, slept) = (lossless(&lab, &run), run.output().fact("slept").float("slept"));
    let [all, counted, time] =
        ["count", "counted", "total_ns"].map(|figure| sum(&report, "calls", ("name", "futex"), figure));
    assert!(all == count + 1 && (count * 9 / 10..=count).contains(&counted), "{counted} of {all}");
    assert_close("the sleep", time as f64, slept, 0.05);
}

#[test]
fn calls_and_skip_choose_what_is_traced() {
    for lane in Lane::BOTH {
        let lab = Lab::new();
        let record = |flags: &[&str]| {
            lab.record_with(&[&lane.flags(), flags].concat(), threads(OpenMp::Gnu, "one_wait", 10)).report()
        };
        let skipped = record(&["--skip", "OMP_set_lock, omp_unset*"]);
        assert_eq!(["omp_set_lock", "omp_unset_lock", "GOMP_barrier"].map(|it| skipped.count(it)), [0, 0, 2]);
        assert!(skipped["quality"]["thinned"].to_string().contains("omp_set_lock"));
        let without = record(&["--calls", "mpi"]);
        assert!(without.rows("calls").iter().all(|row| row["api"] == "syscall"), "{}", without["calls"]);
        assert!(without["quality"]["notes"].to_string().contains("--calls"));
    }
    let lab = Lab::new();
    for (flag, name, cause) in [("--skip", "MPI_Sned", "no function"), ("--calls", "hip", "no API")] {
        let refused = lab.run(Cmd::weft(["record", flag, name, "--", "true"]));
        assert!(refused.code != 0 && refused.stderr.contains(cause), "{refused}");
    }
}

fn weft_is_overhead_and_no_neighbour(lane: Lane) {
    let lab = Lab::new();
    let job = messages(Mpi::OpenMpi, 2, "halo", if lane == Lane::Inline { 200_000 } else { 5000 });
    let run = lab.record(lane, job);
    let report = run.report();
    let quality = &report["quality"];
    assert!(quality.int("recorder_cpu_ns") > 0, "{quality:#}");
    assert!((0.005..1.0).contains(&quality.float("estimated_overhead")), "{quality:#}");
    assert!(run.text().contains("Recording cost an estimated"), "{}", run.text());
    let recorder = format!("(pid {})", run.recorder.pid());
    for found in report.rows("findings").iter().filter(|it| it["kind"] == "noisy_neighbour") {
        assert!(!found["causes"].to_string().contains(&recorder), "{found:#}");
    }
}
on_both_lanes!(weft_is_overhead_and_no_neighbour);

#[test]
fn injection_into_a_busy_job_loses_nothing() {
    let lab = Lab::new();
    let mut job = lab.start(threads(OpenMp::Gnu, "busy", 1000).env("GATES", "start"));
    job.wait_at_gate("start", 1);
    lab.open_gate("start");
    let mut run = lab.attach(job.pid(), &["--inject", "--duration", "1s"]);
    run.finish().ok();
    std::fs::write(lab.path("stop"), "").unwrap();
    let made = job.wait().ok().fact("made").int("made");
    let report = lossless(&lab, &run);
    assert_eq!(report.process(job.pid().into())["probes"], "inline");
    assert!((1000..=made).contains(&report.count("GOMP_parallel")));
}

#[test]
fn a_stalled_file_does_not_stop_the_draining() {
    let (lab, steps) = (Lab::new(), 1_000_000);
    let pipe = lab.path("stalled");
    lab.run(Cmd::new("mkfifo").arg(&pipe)).ok();
    let record =
        Cmd::weft(["record", "-o"]).arg(&pipe).arg("--").wrap(messages(Mpi::OpenMpi, 1, "halo", steps));
    let mut recorder = lab.start(record);
    let (mut reader, mut bytes) = (std::fs::File::open(&pipe).unwrap(), Vec::new());
    recorder.wait_for("memory");
    reader.read_to_end(&mut bytes).unwrap();
    recorder.wait().ok();
    std::fs::write(lab.path("whole.weft"), bytes).unwrap();
    let report = lab.report(lab.path("whole.weft"), &[]);
    assert_eq!((report.count("MPI_Waitall"), report["quality"].int("lost_events")), (steps, 0));
}

#[test]
fn the_verbose_log_tells_of_the_recording() {
    let lab = Lab::new();
    let said =
        |flags| lab.record_with(flags, Cmd::new("true")).output().stderr.contains("a process has ended");
    assert_eq!([said(&["--verbose"]), said(&[])], [true, false]);
}
