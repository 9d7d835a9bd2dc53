//! Waits in one-sided calls, neighbourhood collectives, MPI-IO, spawned jobs and OpenMP's handovers, and their paths.

use std::collections::BTreeMap;

use weft_tests::*;

use crate::own_actions;

const SOURCE: &str = "advice/meetings.c";

fn meetings(mpi: Mpi, ranks: u32, mode: &str) -> Cmd {
    mpi.run(ranks, Workload::new(SOURCE).mpi(mpi).cmd().arg(mode))
}

fn total(report: &Report, kind: &str) -> f64 {
    report.rows("waits").iter().filter(|row| row["kind"] == kind).map(|row| row.float("total_ns")).sum()
}

/// The waits of `kind` are as long as the program's own clock says, and `rebuild_tables` is their cause.
#[track_caller]
fn assert_waits(run: &Recording, kind: &str, what: &str) {
    let mut steps: BTreeMap<u64, [f64; 2]> = BTreeMap::new();
    for fact in run.output().facts("arrived") {
        steps.entry(fact.int("step")).or_default()[fact.int("who") as usize] = fact.float("arrived");
    }
    let own = steps.values().map(|[late, early]| (late - early).max(0.0)).sum();
    let report = run.report();
    let is_step = |call: &str| !["MPI_Win_allocate", "MPI_File_open"].contains(&call);
    let steps = report.rows("waits").iter().filter(|row| row["kind"] == kind && is_step(row.text("call")));
    let waited = steps.map(|row| row.float("total_ns")).sum();
    assert_close(what, waited, own, 0.08);
    let finding = report.rows("findings").iter().find(|it| it["kind"] == kind).unwrap();
    assert!(
        finding.rows("causes").iter().any(|cause| cause["function"] == "rebuild_tables"),
        "{}",
        run.text()
    );
    assert_eq!(report["quality"]["unexplained_waits"], 0, "{what}");
}

fn on_both_mpis(lane: Lane, modes: &[&str], kind: &str) {
    let lab = Lab::new();
    for (mpi, mode) in Mpi::DEBIAN.into_iter().flat_map(|mpi| modes.iter().map(move |mode| (mpi, mode))) {
        let run = lab.record(lane, meetings(mpi, 2, mode));
        assert_waits(&run, kind, &format!("{mpi:?} {mode}"));
        assert_eq!(run.report()["quality"]["unmatched_collectives"], 0, "{mpi:?} {mode}");
    }
}

on_both_lanes! {
    fn one_sided_synchronisation_waits(lane) {
        on_both_mpis(lane, &["fence", "post", "complete", "lock"], "rma_wait");
    }

    fn a_neighbourhood_collective_waits(lane) {
        on_both_mpis(lane, &["grid", "graph"], "late_neighbour");
    }

    fn collective_io_waits(lane) {
        on_both_mpis(lane, &["io"], "wait_at_io");
    }
}

#[test]
fn a_parent_waits_for_the_job_that_it_spawned() {
    let lab = Lab::new();
    let job = meetings(Mpi::OpenMpi, 1, "spawn")
        .env("OMPI_MCA_btl", "self,tcp")
        .env("OMPI_MCA_btl_tcp_if_include", "lo");
    let run = lab.record(Lane::Inline, job);
    assert_waits(&run, "late_sender", "spawn");
    let report = run.report();
    assert!(report.rows("jobs").len() == 1 && report["quality"]["unmatched_messages"] == 0, "{}", run.text());
    assert!(run.text().contains("because spawned rank 0"), "{}", run.text());
}

#[test]
fn doacross_copyprivate_and_tree_reductions_wait() {
    let lab = Lab::new();
    let modes =
        [("doacross", "omp_dependence"), ("copyprivate", "omp_barrier"), ("reduction", "omp_barrier")];
    for (runtime, (mode, kind)) in
        OpenMp::BOTH.into_iter().flat_map(|runtime| modes.map(|mode| (runtime, mode)))
    {
        let program = Workload::new("advice/handovers.c").openmp(runtime).cmd().arg(mode);
        let run = lab.record(Lane::Inline, program.env("OMP_WAIT_POLICY", "passive"));
        let report = run.report();
        let slept = report.rows("calls").iter().filter(|row| row["name"] == "clock_nanosleep");
        // Five threads wait while one sleeps, unless they start late.
        let most = 5.0 * slept.map(|row| row.float("total_ns")).sum::<f64>();
        assert!(total(&report, kind) > 0.7 * most, "{runtime:?} {mode}: {}", run.text());
        let finding = report.rows("findings").iter().find(|it| it["kind"] == kind).unwrap();
        assert_eq!(finding["causes"][0]["function"], "clock_nanosleep", "{runtime:?} {mode}: {}", run.text());
    }
}

#[test]
fn a_wait_in_a_wrapper_names_its_caller_and_the_main_loop_leaves_out_the_set_up() {
    let lab = Lab::new();
    let run = lab.record(Lane::Inline, meetings(Mpi::OpenMpi, 2, "wrapper"));
    let report = run.report();
    let finding = &report["findings"][0];
    let path = Vec::from_iter(finding.rows("path").iter().map(|site| site.text("function")));
    assert_eq!(path, ["sync_all", "solve", "main"], "{}", run.text());
    assert_at(&finding["path"][2], SOURCE, "   solve();");
    assert_eq!(report["waits"][0]["path"], finding["path"]);
    assert_eq!(own_actions(&report)[0]["function"], "rebuild_tables", "{}", run.text());

    let in_loop = lab.report(&run.path, &["--main-loop"]);
    assert_eq!((in_loop.count("MPI_Barrier"), report.count("MPI_Barrier")), (20, 22));
    assert!(in_loop.int("analysed_ns") + 200_000_000 < report.int("analysed_ns"));
    let plain = lab.record_with(&[], Cmd::new("true"));
    let refused = lab.run(Cmd::weft(["report", "--main-loop"]).arg(&plain.path));
    assert!(refused.code == 1 && refused.stderr.contains("no loop"), "{refused}");
}

#[test]
fn a_wait_inside_a_library_names_the_line_that_called_that() {
    let lab = Lab::new();
    let library = Workload::new("advice/library.c").mpi(Mpi::OpenMpi).library("libhdf5_sample.so").build();
    let flags = ["-DCALLER".into(), library.to_string_lossy().into_owned()];
    let program = Workload::new("advice/library.c").mpi(Mpi::OpenMpi).flags(flags).cmd();
    let report = lab.record(Lane::Inline, Mpi::OpenMpi.run(2, program)).report();
    assert_at(&report["waits"][0]["site"], "advice/library.c", "the user's call");
}
