//! `--counters`. The kernel's own events take the path that the hardware's would.

use weft_tests::*;

use crate::{function, memory};

fn assert_counts(lab: &Lab, recorder: impl Fn(Cmd) -> Cmd) {
    let record = |counters, mode| {
        let job = memory(mode).env("OMP_WAIT_POLICY", "passive");
        let mut run =
            lab.start_recorder(&["--counters", counters], |weft| recorder(weft.arg("--").wrap(job)));
        run.finish().ok();
        run
    };
    let run = record("cpu-clock", "regions");
    let report = run.report();
    assert_close("the region", report["regions"][0]["counters"].float("cpu-clock"), 8e8, 0.2);
    assert!(run.text().contains("Counters by region") && !run.text().contains("scaled"), "{}", run.text());

    let run = record("minor-faults,cpu-clock", "grow");
    assert_close(
        "the faults",
        function(&run.report(), "touch")["counters"].float("minor-faults"),
        80000.0,
        0.05,
    );
    let query = "select sum(last) from (select max(value) as last from counter join counter_track t on track_id = t.id \
                 where name = 'minor-faults' group by t.id)";
    let [track] = perfetto_query(&run.export("perfetto"), [query]);
    assert_close(
        "their track",
        track[0][0].parse().unwrap(),
        run.report()["counters"].float("minor-faults"),
        1e-6,
    );
}

#[test]
fn functions_regions_and_tracks_have_their_counts() {
    assert_counts(&Lab::new(), |weft| weft);
}

#[test]
fn so_they_have_without_root() {
    assert_counts(&Lab::new(), Cmd::unprivileged);
}

#[test]
fn the_hardwares_counters_are_there_or_said_to_be_missing() {
    let lab = Lab::new();
    let run = lab.record_with(&["--counters"], memory("regions"));
    let (report, said) = (run.report(), &run.output().stderr);
    let is_missing =
        said.contains("No counts of cycles, instructions, cache-misses, branch-misses: this machine");
    assert!(is_missing != (report["counters"]["instructions"].as_u64() > Some(100_000_000)), "{said}");
    assert!(run.text().contains(if is_missing { "No counts of cycles" } else { "IPC" }), "{}", run.text());
    assert!(!report.rows("lines").is_empty());
}

#[test]
fn a_function_has_its_counts_with_no_timer() {
    let lab = Lab::new();
    let report = lab.record_with(&["--rate", "0", "--counters", "minor-faults"], memory("grow")).report();
    assert_close("the faults", function(&report, "touch")["counters"].float("minor-faults"), 80000.0, 0.05);
}

#[test]
fn an_unknown_counter_is_refused_with_the_known_ones() {
    let output = Lab::new().run(Cmd::weft(["record", "--counters", "cycle", "--", "true"]));
    assert!(
        output.code == 2 && output.stderr.contains("Choose from cycles, instructions"),
        "{}",
        output.stderr
    );
}
