//! Each kind of uprobe, and both lanes. `cargo xtask vm` runs these tests on older kernels too.

use weft_tests::{Cmd, Fields, Lab, Mpi, OpenMp, Report, Workload, on_both_lanes};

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

/// Attaches with uprobes of at most this kind. A kernel that lacks the kind uses its best.
fn attach_with(kind: &str) {
    let lab = Lab::new();
    let mut job = lab.start(job().env("GATES", "start end"));
    job.wait_at_gate("start", 2);
    let pid = job.pid().to_string();
    let mut recording =
        lab.start_recorder(&["--pid", &pid, "--budget", "off"], |weft| weft.env("WEFT_UPROBES", kind));
    recording.recorder.wait_for("recording");
    lab.open_gate("start");
    job.wait_at_gate("end", 2);
    recording.stop().ok();
    lab.open_gate("end");
    job.wait().ok();
    assert_counts(&recording.report());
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
