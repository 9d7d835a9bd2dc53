//! Each kind of uprobe, and both lanes. `cargo xtask vm` runs these tests on older kernels too.

use weft_proto::Kind;
use weft_tests::{Cmd, Fields, Lab, Lane, Mpi, OpenMp, Report, Workload, on_both_lanes};

fn job() -> Cmd {
    let program = Workload::new("kernels.c").mpi(Mpi::Mpich).openmp(OpenMp::Gnu).cmd();
    Mpi::Mpich.run(2, program).env("OMP_WAIT_POLICY", "passive")
}

fn assert_counts(report: &Report) {
    let counts = ["MPI_Sendrecv", "GOMP_parallel", "GOMP_critical_start"].map(|name| report.count(name));
    assert_eq!(counts, [40, 40, 80]);
    let messages =
        report.rows("messages").iter().map(|row| ["from", "to", "count", "bytes"].map(|key| row.int(key)));
    assert_eq!(messages.collect::<Vec<_>>(), [[0, 1, 20, 80], [1, 0, 20, 80]]);
    assert!(report.rank(0).int("on_cpu_ns") > 0);
}

on_both_lanes! {
    fn a_launched_job_is_counted(lane) {
        let lab = Lab::new();
        let report = lab.record(lane, job()).report();
        assert_counts(&report);
        assert_eq!(report.count("MPI_Init"), 2);
    }
}

/// Attaches for the job's main part. Returns what weft said, and the report.
fn attach(lab: &Lab, flags: &[&str], uprobes: &str) -> (String, Report) {
    let mut job = lab.start(job().env("GATES", "start end"));
    job.wait_at_gate("start", 2);
    let pid = job.pid().to_string();
    let flags = [&["--pid", &pid, "--budget", "off"], flags].concat();
    let mut recording = lab.start_recorder(&flags, |weft| weft.env("WEFT_UPROBES", uprobes));
    recording.recorder.wait_for("recording until");
    lab.open_gate("start");
    job.wait_at_gate("end", 2);
    let said = recording.stop().stderr;
    lab.open_gate("end");
    job.wait().ok();
    (said, recording.report())
}

/// Attaches with uprobes of at most this kind. A kernel that lacks the kind uses its best.
fn attach_with(kind: &str) {
    assert_counts(&attach(&Lab::new(), &[], kind).1);
}

#[test]
fn samples_have_python_frames() {
    let lab = Lab::new();
    let script = "import time\ndef busy():\n while time.process_time() < 3: sum(range(10**5))\nbusy()";
    let report =
        lab.record_with(&["--budget", "off"], Cmd::new("/usr/bin/python3").args(["-c", script])).report();
    assert!(
        report["lines"][0]["function"] == "busy" && report["lines"][0]["line"] == 3,
        "{:#}",
        report["lines"]
    );
    assert!(report["processes"][0].int("peak_resident_bytes") > 1 << 20);
}

#[test]
fn a_thread_that_leaves_its_memorys_node_is_found() {
    let lab = Lab::new();
    let program =
        Workload::new("computation/memory.c").openmp(OpenMp::Gnu).cmd().arg("move").env("GATES", "moved");
    let mut run = lab.launch(&["--budget", "off"], Cmd::new("taskset").args(["-c", "0"]).wrap(program));
    let pid = run.recorder.wait_at_gate("moved", 1)[0];
    lab.run(Cmd::new("taskset").args(["-pc", "1", &pid.to_string()])).ok();
    lab.open_gate("moved");
    run.finish().ok();
    let nodes = run.trace().definitions().hosts.iter().next().unwrap().1.cpu_nodes.clone();
    let is_apart = nodes.first() != nodes.get(1);
    println!("{}", run.text());
    assert_eq!(run.report().rows("findings").iter().any(|it| it["kind"] == "remote_memory"), is_apart);
}

#[test]
fn the_kernels_own_events_are_recorded() {
    let lab = Lab::new();
    let trace = lab.record(Lane::Inline, job()).trace();
    let has = |wanted: fn(Kind) -> bool| trace.events().any(|event| wanted(event.kind));
    assert!(has(|kind| matches!(kind, Kind::Switch { .. })));
    assert!(has(|kind| matches!(kind, Kind::Wake { .. })));
    assert!(has(|kind| matches!(kind, Kind::SyscallEnter { .. })));
    assert!(has(|kind| matches!(kind, Kind::Sample { .. })));
}

#[test]
fn sleeps_have_their_causes_and_files_their_bytes() {
    let lab = Lab::new();
    for (cause, kind) in [("mutex", "lock_contention"), ("producer", "pipe_wait"), ("server", "socket_wait")]
    {
        let program = Workload::new("system/planted.c").cmd().arg(cause);
        let report = lab.record_with(&["--budget", "off"], program).report();
        let finding = report.rows("findings").iter().find(|it| it["kind"] == kind);
        assert!(finding.is_some_and(|it| it["site"].is_object()), "{cause}: {:#}", report["findings"]);
    }
    let report =
        lab.record_with(&["--budget", "off"], Workload::new("system/files.c").cmd().arg("odd")).report();
    let renamed = report.rows("files").iter().find(|it| it.text("path").ends_with("/renamed.dat"));
    assert_eq!(renamed.map(|it| [it.int("read_bytes"), it.int("written_bytes")]), Some([12, 4]));
}

#[test]
fn the_whole_system_is_recorded() {
    let lab = Lab::new();
    let mut run = lab.watch(&["--all", "--detail", "dd"]);
    lab.run(Cmd::new("dd").args(["if=/dev/zero", "of=zeros", "count=3"])).ok();
    run.stop();
    let report = lab.report(&run.path, &["--comm", "dd"]);
    let zeros = report.rows("files").iter().find(|it| it.text("path").ends_with("/zeros"));
    assert_eq!(zeros.map(|it| it.int("written_bytes")), Some(3 * 512));
}

#[test]
fn an_attach_counts_calls_or_says_why_not_as_doctor_does() {
    let lab = Lab::new();
    let doctor = lab.run(Cmd::weft(["doctor"])).ok().stdout;
    let (said, report) = attach(&lab, &[], "session");
    if doctor.contains("no BPF cookies") {
        assert!(said.contains("no BPF cookies") && said.contains("--inject"), "{said}");
        assert_eq!(report["quality"]["complete"], false);
    } else {
        assert_counts(&report);
    }
}

#[test]
fn an_injected_job_is_counted() {
    assert_counts(&attach(&Lab::new(), &["--inject"], "session").1);
}

#[test]
fn session_probes_count_and_leave() {
    attach_with("session");
}

#[test]
fn multi_probes_count_and_leave() {
    attach_with("multi");
}

#[test]
fn classic_probes_count_and_leave() {
    attach_with("classic");
}
