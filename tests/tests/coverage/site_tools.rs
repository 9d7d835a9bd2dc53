//! What a site puts around a job: preloaded tools, and other launchers' variables.

use weft_tests::*;

use crate::has_finding;

const SOURCE: &str = "coverage/exchange.c";

fn exchange(mpi: Mpi) -> Workload {
    Workload::new(SOURCE).mpi(mpi)
}

fn io_tool() -> String {
    Workload::new("coverage/io_tool.c").library("libiotool.so").build().display().to_string()
}

/// Asserts that the report has the program's own calls, lines and messages, and nothing else.
#[track_caller]
fn assert_as_written(run: &Recording) {
    let report = run.report();
    report.assert_calls(run.output(), 2);
    report.assert_complete();
    assert_eq!(report.messages(), run.output().messages());
    assert!(!has_finding(&report, "duplicate_runtimes"));
    assert!(report.rows("waits").iter().any(|row| row["call"] == "MPI_Recv"), "{:#}", report["waits"]);
    for call in calls_in(&run.trace()) {
        let (file, line) = call.site.clone().unwrap_or_default();
        assert!(file == "exchange.c" && lines_with(SOURCE, &call.name).contains(&line), "{call:?}");
    }
}

fn an_io_profiler_is_not_taken_for_the_mpi(lane: Lane) {
    let lab = Lab::new();
    let linked = Mpi::OpenMpi.run(2, exchange(Mpi::OpenMpi).flags([io_tool()]).cmd());
    let preloaded = Mpi::DEBIAN.map(|mpi| mpi.run(2, exchange(mpi).cmd()).env("LD_PRELOAD", io_tool()));
    for job in preloaded.into_iter().chain([linked]) {
        let run = lab.record(lane, job);
        assert_eq!(run.output().facts("tool").len(), 2);
        assert_as_written(&run);
    }
}

fn a_pmpi_tools_calls_and_lines_are_not_the_programs(lane: Lane) {
    let lab = Lab::new();
    for mpi in Mpi::DEBIAN {
        let tool = Workload::new("coverage/pmpi_tool.c").mpi(mpi).library("libpmpitool.so").build();
        let run = lab.record(lane, mpi.run(2, exchange(mpi).cmd()).env("LD_PRELOAD", tool));
        assert_eq!(Vec::from_iter(run.output().facts("tool").iter().map(|it| it.int("transfers"))), [20, 20]);
        assert_as_written(&run);
    }
}

fn an_inherited_rank_yields_to_the_mpis_own(lane: Lane) {
    let lab = Lab::new();
    let job = Mpi::Mpich.run(2, exchange(Mpi::Mpich).cmd().arg("duplicate")).env("PMIX_RANK", "0");
    assert_as_written(&lab.record(lane, job));
    // Here the launcher's own variable is wrong, so only the MPI can say.
    let program = exchange(Mpi::OpenMpi).cmd().arg("duplicate");
    let job = Mpi::OpenMpi.run(2, Cmd::new("env").arg("OMPI_COMM_WORLD_RANK=0").wrap(program));
    assert_as_written(&lab.record(lane, job));
}

on_both_lanes! {
    an_io_profiler_is_not_taken_for_the_mpi,
    a_pmpi_tools_calls_and_lines_are_not_the_programs,
    an_inherited_rank_yields_to_the_mpis_own,
}

#[test]
fn ranks_whose_preload_is_replaced_are_recorded_or_get_the_true_reason() {
    let lab = Lab::new();
    let (tool, program) = (lab.share(io_tool()), exchange(Mpi::OpenMpi).cmd());
    let job = Mpi::OpenMpi.launcher(2).args(["-x", &format!("LD_PRELOAD={}", tool.display())]).wrap(program);
    for is_root in [true, false] {
        let run = lab.record_with(
            &["--budget", "off"],
            if is_root { job.clone() } else { job.clone().unprivileged() },
        );
        let report = run.report();
        for account in run.output().facts("calls") {
            let pid = account.int("pid");
            let has_every_call = serde_json::json!(report.counts(pid, "mpi")) == account["calls"];
            if !(is_root && has_every_call) {
                report.assert_unrecorded(pid, "mpirun -x LD_PRELOAD");
            }
        }
    }
    // This is the fix that the reason gives.
    let job = Mpi::OpenMpi.run(2, exchange(Mpi::OpenMpi).cmd()).env("LD_PRELOAD", tool);
    assert_as_written(&lab.record_with(&[], job.unprivileged()));
}
