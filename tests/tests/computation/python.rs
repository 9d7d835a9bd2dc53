//! Python frames, in calls and in samples.

use std::path::Path;

use serde_json::{Value, json};
use weft_proto::{Kind, StackId, Trace};
use weft_tests::*;

use crate::function;

const DEBIAN: &str = "/usr/bin/python3";
const PATHS: &str = "computation/paths.py";

fn paths(python: &Path) -> Cmd {
    let library = Workload::new("computation/calls.c")
        .mpi(Mpi::Mpich)
        .openmp(OpenMp::Gnu)
        .opencl()
        .library("libcalls.so");
    Mpi::Mpich.local(Cmd::new(python).arg(workload_source(PATHS)).arg(library.build()))
}

fn python_frames(trace: &Trace, stack: StackId) -> Value {
    let frames = trace.definitions().frames_of(stack).map(|id| &trace.definitions().frames[id]);
    frames
        .filter(|it| it.is_python())
        .flat_map(|it| &it.locations)
        .map(|at| json!([at.function, at.file, at.line]))
        .collect()
}

/// Each call of each API has the path that the program has printed.
fn assert_paths(run: &Recording, program: &Output) {
    let (trace, printed) = (run.trace(), program.facts("path"));
    let calls = calls_in(&trace);
    for name in ["MPI_Barrier", "GOMP_parallel", "clFinish"] {
        let own = Vec::from_iter(calls.iter().filter(|call| call.name == name));
        assert!(own.len() == printed.len() && own.len() == 16, "{} of {name}", own.len());
        for (call, fact) in own.iter().zip(&printed) {
            assert_eq!(python_frames(&trace, call.stack), fact["path"], "{name}");
        }
        let names = Vec::from_iter(own.iter().flat_map(|call| stack_names(&trace, call.stack)));
        let between =
            names.iter().skip_while(|name| *name != "call_back").take_while(|name| *name != "<module>");
        assert!(names[0] == "use_apis" && between.into_iter().any(|name| name == "<lambda>"), "{names:?}");
    }
}

fn assert_samples(run: &Recording) {
    let (report, trace) = (run.report(), run.trace());
    assert_close("the slow function", function(&report, "slow").float("self_ns"), 5e8, 0.25);
    assert_at(&report["lines"][0], PATHS, "the hot line");
    assert!(run.text().contains("# the hot line"), "{}", run.text());
    let sleep = json!([["<module>", workload_source(PATHS), lines_with(PATHS, "the sleep")[0]]]);
    let is_sleep = |kind| matches!(kind, Kind::Slept { stack, .. } if python_frames(&trace, stack) == sleep);
    assert!(trace.events().any(|event| is_sleep(event.kind)));
}

fn check(python: &Path) {
    let lab = Lab::new();
    for lane in [Lane::Inline, Lane::Uprobe] {
        println!("{}, {}", python.display(), lane.name());
        let run = lab.record(lane, paths(python));
        assert_paths(&run, run.output());
        assert_samples(&run);
    }
    for flags in [&["--budget", "off"][..], &["--inject"]] {
        println!("{}, attached with {flags:?}", python.display());
        let mut job = lab.start(paths(python).env("GATES", "start"));
        let mut run = lab.attach(job.wait_at_gate("start", 1)[0], flags);
        lab.open_gate("start");
        let output = job.wait().ok();
        run.finish().ok();
        lab.close_gate("start");
        assert_paths(&run, &output);
        assert_samples(&run);
    }
}

#[test]
fn paths_equal_the_tracebacks() {
    check(Path::new(DEBIAN));
}

#[test]
#[ignore = "needs the optional tier: cargo xtask test --conda"]
fn so_they_do_in_each_version() {
    PYTHONS[1..].iter().for_each(|version| check(&python_of(version)));
}

#[test]
#[ignore = "needs the optional tier: cargo xtask test --conda"]
fn an_unknown_version_gets_native_frames_and_a_note() {
    let lab = Lab::new();
    let run =
        lab.record_with(&[], Cmd::new(python_of(PYTHONS[0])).args(["-c", "for i in range(10**7): pass"]));
    assert!(function(&run.report(), "_PyEval_EvalFrameDefault").int("self_ns") > 0);
    assert!(run.text().contains("gets native frames only"), "{}", run.text());
}

#[test]
fn without_root_the_calls_have_python_frames_and_a_note_says_that_samples_have_none() {
    let lab = Lab::new();
    let mut run =
        lab.start_recorder(&[], |weft| weft.arg("--").wrap(paths(Path::new(DEBIAN))).unprivileged());
    run.finish().ok();
    assert_paths(&run, run.output());
    assert!(run.output().stderr.contains("Samples have no Python frames"), "{}", run.output().stderr);
}

#[test]
fn a_forked_child_keeps_its_interpreter_and_another_program_does_not() {
    let lab = Lab::new();
    let script = "import os, time\ndef child():\n while time.process_time() < 0.3: sum(range(10**5))\n\
                  if os.fork() == 0: child(); os.execlp('awk', 'awk', 'BEGIN { while (i++ < 1e7); }')\nos.wait()";
    let run = lab.record_with(&[], Cmd::new(DEBIAN).args(["-c", script]));
    assert_close("the child", function(&run.report(), "child").float("total_ns"), 3e8, 0.3);
    let trace = run.trace();
    let in_awk = samples_of(&trace, "awk");
    assert!(!in_awk.is_empty() && in_awk.iter().all(|&stack| python_frames(&trace, stack) == json!([])));
}

#[test]
fn functions_of_one_name_stay_apart() {
    let lab = Lab::new();
    let run = |name, seconds| {
        format!("class {name}:\n def run():\n  while time.process_time() < {seconds}: sum(range(10**5))\n")
    };
    let script = format!("import time\n{}{}A.run(); B.run()", run("A", 0.8), run("B", 1.3));
    let report = lab.record_with(&[], Cmd::new(DEBIAN).args(["-c", &script])).report();
    let hot = Vec::from_iter(report.rows("actions").iter().filter(|it| it["kind"] == "optimise"));
    assert_eq!(Vec::from_iter(hot.iter().map(|it| it["site"].int("line"))), [4, 7]);
    assert_close("half of the first", hot[0].float("gain_ns"), 4e8, 0.25);
}

on_both_lanes! {
    fn a_late_rank_has_its_python_line_and_so_has_the_wait(lane) {
        const SOURCE: &str = "computation/late_rank.py";
        let lab = Lab::new();
        let run = lab.record(lane, Mpi::OpenMpi.run(2, Cmd::new(DEBIAN).arg(workload_source(SOURCE))));
        let report = run.report();
        let wait = report.rows("findings").iter().find(|it| it["kind"] == "wait_at_barrier").unwrap();
        assert_at(&wait["site"], SOURCE, "the late call");
        assert_at(&wait["causes"][0]["site"], SOURCE, "the slow line");
        assert_eq!(report["actions"][0]["function"], "slow_python_loop", "{}", run.text());
    }
}
