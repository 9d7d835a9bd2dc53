//! Generated code, and its names from a perf map.

use weft_tests::*;

use crate::function;

fn record<'a>(lab: &'a Lab, job: Cmd) -> Recording<'a> {
    let run = lab.record_with(&[], job);
    std::fs::remove_file(run.output().fact("map").text("map")).unwrap();
    run
}

#[test]
fn a_map_that_is_written_at_the_exit_names_the_frames() {
    let lab = Lab::new();
    let run = record(&lab, Workload::new("computation/generated.c").cmd());
    let report = run.report();
    let inner = function(&report, "count\x1b[2J down").float("self_ns");
    for caller in ["JS:*outer app.js:1", "main"] {
        assert_close(caller, function(&report, caller).float("total_ns"), inner, 0.1);
    }
    assert!(run.text().contains("count\\u{1b}[2J down") && !run.text().contains('\x1b'), "{}", run.text());
}

#[test]
fn another_users_map_is_not_read() {
    let lab = Lab::new();
    let run = record(&lab, Workload::new("computation/generated.c").cmd().arg(NOBODY.to_string()));
    assert_eq!(run.report()["functions"][0]["name"], "[generated code]");
    assert!(run.text().contains("no names without a perf map"), "{}", run.text());
}

#[test]
fn node_names_its_functions() {
    let lab = Lab::new();
    let script = "function hot(n) { let x = 0; for (let i = 0; i < n; i++) x = x * 0.5 + i; return x; }
        for (const end = Date.now() + 800; Date.now() < end; ) globalThis.x = hot(1e6);
        console.log(JSON.stringify({map: `/tmp/perf-${process.pid}.map`}));";
    let run = record(&lab, Cmd::new("node").args(["--perf-basic-prof", "--no-turbo-inlining", "-e", script]));
    assert!(run.report()["functions"][0].text("name").contains("hot"), "{}", run.text());
}
