//! `weft compare`, on recordings of real programs.

use std::path::Path;

use serde_json::{Value, json};
use weft_tests::*;

fn steps(extra_ms: u32) -> Cmd {
    Workload::new("compare_steps.c").openmp(OpenMp::Gnu).flags([format!("-DEXTRA={extra_ms}")]).cmd()
}

/// The run's time includes the start of the process, which the program cannot time, and in which it waits for the
/// recorder. So both outrank the machine's other work from the start.
fn record<'a>(lab: &'a Lab, program: &Cmd, threads: &str) -> Recording<'a> {
    let job = program.clone().env("OMP_NUM_THREADS", threads);
    let urgent = |weft: Cmd| Cmd::new("chrt").args(["--rr", "2"]).wrap(weft.arg("--").wrap(job));
    let mut recording = lab.start_recorder(&Lane::Inline.flags(), urgent);
    recording.finish().ok();
    recording
}

/// A time by the program's own clock.
fn own(run: &Recording, part: &str) -> f64 {
    run.output().fact(part).float(part)
}

/// How far the machine moved time into or out of the parallel phase, whose work is the same in both runs.
fn shift(before: &Recording, after: &Recording) -> f64 {
    (own(after, "parallel") - own(before, "parallel")).abs()
}

/// Every row of `list` moved by no more than the program's own clock allows.
#[track_caller]
fn assert_within(found: &Value, list: &str, shift: f64) {
    for row in found["difference"].rows(list) {
        assert!((row.float("after_ns") - row.float("before_ns")).abs() <= 2.0 * shift, "{shift} ns: {found}");
    }
}

fn compare(lab: &Lab, files: &[&Path], flags: &[&str]) -> Output {
    lab.run(Cmd::weft(["compare"]).args(files).args(flags))
}

#[test]
fn finds_a_planted_regression_in_a_rebuild_and_is_quiet_on_a_repeat() {
    let (old, new) = (steps(0), steps(10));
    let lab = Lab::new();
    let runs = [&old, &old, &new].map(|program| record(&lab, program, "1"));
    let [first, again, slower] = runs.each_ref().map(|run| &*run.path);
    let gate = ["--fail-above", "5%", "--format", "json"];

    let repeat = compare(&lab, &[first, again], &gate).ok().json();
    assert_eq!(repeat["setting"], json!([]), "{repeat}");
    assert!(["unchanged", "disturbed"].contains(&repeat["difference"].text("verdict")), "{repeat}");
    for list in ["functions", "calls", "regions", "kernels", "findings"] {
        assert_within(&repeat, list, shift(&runs[0], &runs[1]));
    }

    let failed = compare(&lab, &[first, slower], &gate);
    let found = failed.json();
    assert_eq!(failed.code, 1, "{found}");
    let change = own(&runs[2], "whole") / own(&runs[0], "whole") - 1.0;
    assert_close("the change", found["difference"].float("change"), change, 0.25);
    let function = &found["difference"]["functions"][0];
    assert_eq!(
        (&function["name"], &function["callers"][0]),
        (&json!("spin_on"), &json!("assemble")),
        "{found}"
    );
    // The region matches across builds.
    assert_within(&found, "regions", shift(&runs[0], &runs[2]));
    assert!(found.rows("setting").iter().any(|row| row["name"] == "program"), "{found}");

    let text = compare(&lab, &[first, slower], &["--fail-above", "20%"]).ok().stdout;
    let places = ["Setting", "Slower", "assemble"].map(|part| text.find(part).expect(&text));
    assert!(places.is_sorted(), "{text}");

    // A run that was cut short only seems fast.
    let bytes = std::fs::read(slower).unwrap();
    std::fs::write(slower, &bytes[..bytes.len() - 1]).unwrap();
    assert!(compare(&lab, &[first, slower], &["--fail-above", "20%"]).stderr.contains("not a whole"));
}

#[test]
fn a_series_over_threads_shows_speedup_and_the_serial_code() {
    let program = steps(0);
    let lab = Lab::new();
    let [two, one] = ["2", "1"].map(|threads| record(&lab, &program, threads));
    let files = [&*two.path, &*one.path, &*one.path];
    let found = compare(&lab, &files, &["--format", "json"]).ok().json();
    assert_eq!(found["groups"], json!(["1 thread", "2 threads"]));
    assert!(
        found.rows("setting").contains(&json!({"name": "variable OMP_NUM_THREADS", "values": ["1", "2"]}))
    );
    let (scaling, last) = (&found["scaling"], &found["scaling"]["points"][1]);
    assert_close("the speed-up", last.float("speedup"), own(&one, "whole") / own(&two, "whole"), 0.05);
    assert_eq!(scaling["growing"], "serial_code", "{found}");
    assert!(scaling["regions"][0].text("name").starts_with("relax._omp_fn.0"), "{found}");

    compare(&lab, &files, &["--format", "html", "-o", "out.html"]).ok();
    assert_eq!(std::fs::read_to_string(lab.path("out.html")).unwrap().matches("<svg").count(), 4);
    let refused = compare(&lab, &files, &["-o", &one.path.to_string_lossy()]);
    assert!(refused.code == 1 && weft_proto::Trace::open(&[&one.path]).is_ok());
}
