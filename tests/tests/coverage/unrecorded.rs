//! Each way in which calls can escape: they are recorded, or `quality.unrecorded` has the process and the reason.

use weft_tests::*;

fn critical() -> Workload {
    Workload::new("recording/critical.c").openmp(OpenMp::Gnu)
}

fn lookup() -> Cmd {
    Workload::new("coverage/lookup.c").openmp(OpenMp::Gnu).cmd()
}

fn loops() -> Workload {
    Workload::new("coverage/loops.c").openmp(OpenMp::Gnu)
}

fn ordered_and_doacross_loops_are_counted(lane: Lane) {
    let lab = Lab::new();
    let run = lab.record(lane, loops().cmd().env("OMP_WAIT_POLICY", "passive"));
    let report = run.report();
    report.assert_calls(run.output(), 1);
    report.assert_complete();
}

fn an_untraced_construct_is_named(lane: Lane) {
    let lab = Lab::new();
    let run = lab.record(lane, loops().flags(["-DTEAMS"]).cmd().env("OMP_WAIT_POLICY", "passive"));
    run.report().assert_unrecorded(run.output().fact("calls").int("pid"), "`teams` regions");
}

fn a_launched_program_is_recorded_through_dlsym(lane: Lane) {
    let lab = Lab::new();
    let report = lab.record(lane, lookup()).report();
    report.assert_complete();
    assert_eq!((report.count("GOMP_barrier"), report.count("GOMP_taskwait")), (51, 50));
}

on_both_lanes! {
    ordered_and_doacross_loops_are_counted,
    an_untraced_construct_is_named,
    a_launched_program_is_recorded_through_dlsym,
}

#[test]
fn an_address_from_dlsym_is_recorded_by_uprobes_and_named_after_an_injection() {
    for injects in [false, true] {
        let lab = Lab::new();
        let mut job = lab.start(lookup().env("GATES", "start end"));
        job.wait_at_gate("start", 1);
        let flags = ["--inject", "--budget", "off"];
        let mut run = lab.attach(job.pid(), &flags[usize::from(!injects)..]);
        lab.open_gate("start");
        job.wait_at_gate("end", 1);
        run.stop();
        lab.open_gate("end");
        job.wait().ok();
        let report = run.report();
        assert_eq!(report.count("GOMP_barrier"), 50);
        if injects {
            report.assert_unrecorded(job.pid().into(), "attach without --inject");
        } else {
            report.assert_complete();
            assert_eq!(report.count("GOMP_taskwait"), 50);
        }
    }
}

#[test]
fn a_program_that_the_library_cannot_reach_is_named_with_the_cause() {
    let lab = Lab::new();
    let without = |variable: &str| Cmd::new("env").args(["-u", variable]).wrap(critical().cmd());
    let profiled_host =
        Workload::new("recording/host.c").flags(["-pg", "-rdynamic", "-fno-omit-frame-pointer"]).cmd();
    for (job, cause) in [
        (critical().named("static").flags(["-static"]).cmd(), "linked statically"),
        (without("LD_PRELOAD"), "LD_PRELOAD was changed"),
        (without("WEFT_RECORDER"), "WEFT_RECORDER"),
        (profiled_host.arg(critical().library("plugin.so").build()), "`-pg`"),
    ] {
        let run = lab.record_with(&[], job.unprivileged());
        run.report().assert_unrecorded(run.output().fact("calls").int("pid"), cause);
    }
}

#[test]
fn a_child_that_is_forked_under_seccomp_is_named() {
    let lab = Lab::new();
    let run = lab.record(Lane::Inline, critical().cmd().arg("seccomp fork"));
    let parent =
        run.output().facts("calls").iter().find(|it| it["calls"]["GOMP_parallel"] == 15).unwrap().int("pid");
    run.report().assert_unrecorded(parent, "forked under seccomp");
}

#[test]
fn a_runtime_in_another_namespace_is_named() {
    let lab = Lab::new();
    let run = lab.record_with(&[], lookup().arg("libgomp.so.1"));
    run.report().assert_unrecorded(run.output().fact("rounds").int("pid"), "second runtime");
}

#[test]
fn a_fortran_call_that_a_tool_replaces_is_counted_and_named() {
    let lab = Lab::new();
    let mpi = Mpi::OpenMpi;
    let tool = Workload::new("coverage/fortran_tool.c").mpi(mpi).library("libfortrantool.so").build();
    let program = Workload::new("recording/bindings.F90").mpi(mpi).flags(["-DBINDING=2"]).cmd();
    let report = lab.record(Lane::Inline, mpi.run(2, program).env("LD_PRELOAD", tool)).report();
    assert_eq!(report.count("MPI_Send"), 10);
    (0..2).for_each(|rank| report.assert_unrecorded(report.rank(rank).int("pid"), "Fortran wrapper"));
}

#[test]
fn listing_a_programs_libraries_misses_no_call() {
    let lab = Lab::new();
    for lane in Lane::BOTH {
        lab.record(lane, Cmd::new("ldd").arg(critical().build())).report().assert_complete();
    }
}
