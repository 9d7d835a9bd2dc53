//! Processes that leave the recording's reach, or its clock.

use super::*;

#[test]
fn a_daemon_that_outlives_the_command_is_named() {
    let lab = Lab::new();
    let (weft, program) = (lab.share(weft_binary()), lab.share(team().build()));
    let script =
        format!("setsid -f {} >daemon; until grep -q gate daemon; do sleep 0.01; done", program.display());
    let nobody = || as_user(&lab, NOBODY);
    for setting in [Cmd::new("env"), nobody(), refusing("perf").wrap(nobody())] {
        let (path, job) = (lab.fresh_path("weft"), Cmd::shell(&script).env("GATES", "start"));
        let run = lab.run(setting.arg(&weft).args(["record", "-o"]).arg(&path).arg("--").wrap(job));
        let daemon = lab.run(Cmd::shell("cat daemon; rm daemon")).fact("gate").int("pid");
        // SAFETY: it takes no pointer.
        unsafe { libc::kill(daemon as i32, libc::SIGKILL) };
        assert!(run.code == 0 && run.stderr.contains("outlived"), "{run}");
        assert!(run.stderr.contains("some calls missing") && !run.stderr.contains("nothing lost"), "{run}");
        lab.report(path, &[]).assert_unrecorded(daemon, "outlived the command");
    }
}

fn one_weft_inside_another_records_each_call_or_says_where_it_went(lane: Lane) {
    let lab = Lab::new();
    let inner = Cmd::weft(["record", "-o", "inner.weft", "--"]).wrap(team().cmd());
    let outer = lab.record(lane, inner).report();
    let inner = lab.report(lab.path("inner.weft"), &[]);
    inner.assert_complete();
    assert_eq!(inner.count("GOMP_parallel"), REGIONS);
    let weft = outer.rows("processes").iter().find(|row| row["name"] == "weft").unwrap();
    outer.assert_unrecorded(weft.int("pid"), "another weft");
}

fn a_time_namespace_shifts_nothing(lane: Lane) {
    let lab = Lab::new();
    let shifted = |seconds: &str| Cmd::new("unshare").args(["--time", "--monotonic", seconds, "--fork"]);
    for (outside, inside) in [(shifted("1"), Cmd::new("env")), (Cmd::new("env"), shifted("86400"))] {
        let job = inside.wrap(team().cmd());
        let mut run = lab.start_recorder(&lane.flags(), |weft| outside.wrap(weft).arg("--").wrap(job));
        let (output, report) = (run.finish().ok(), run.report());
        report.assert_complete();
        assert_eq!(report.count("GOMP_parallel"), REGIONS);
        // The samples have the kernel's clock, and the calls have the program's.
        let trace = run.trace();
        let calls = calls_in(&trace);
        let is_sample = |kind| matches!(kind, weft_proto::Kind::Sample { .. });
        let mut samples = trace.events().filter(|event| is_sample(event.kind));
        let inside_a_call = |time| calls.iter().any(|call| (call.enter..call.exit).contains(&time));
        assert!(samples.any(|sample| inside_a_call(sample.time)), "{output}");
    }
}

on_both_lanes! {
    one_weft_inside_another_records_each_call_or_says_where_it_went,
    a_time_namespace_shifts_nothing,
}
