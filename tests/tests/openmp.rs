//! What each thread did in each region, with GCC's runtime and LLVM's.

use serde_json::Value;
use weft_proto::Kind;
use weft_tests::*;

const SOURCE: &str = "recording/regions.c";

/// The region whose pragma is marked with `name`.
#[track_caller]
fn region<'a>(report: &'a Report, name: &str) -> &'a Value {
    let line = lines_with(SOURCE, &format!("// {name}"))[0];
    let here = |row: &&Value| row["site"]["line"] == line && row["site"].text("file").ends_with(SOURCE);
    let rows: Vec<_> = report.rows("regions").iter().filter(here).collect();
    let sites: Vec<_> = report.rows("regions").iter().map(|row| row["site"].to_string()).collect();
    assert!(rows.len() == 1, "{name} at line {line} among {sites:#?}");
    rows[0]
}

fn sum(region: &Value, key: &str) -> f64 {
    region.rows("per_thread").iter().map(|thread| thread.float(key)).sum()
}

fn assert_imbalance(region: &Value, said: &Output) {
    let threads = said.facts("work");
    let all_waits: f64 = threads.iter().map(|thread| thread.float("wait")).sum();
    assert_eq!(threads.len(), 2);
    for own in &threads {
        let seen = region.rows("per_thread").iter().find(|row| row["tid"] == own["tid"]).unwrap();
        assert_close("a thread's work", seen.float("work_ns"), own.float("work"), 0.05);
        // The slower thread hardly waits, so the margin is taken of both threads' waits.
        assert!(
            (seen.float("barrier_ns") - own.float("wait")).abs() <= 0.05 * all_waits,
            "{seen} against {own}"
        );
    }
    assert_close("barrier waits", region.float("wait_ns"), all_waits, 0.05);
}

fn check(lane: Lane, runtime: OpenMp) {
    let lab = Lab::new();
    let run = lab.record(lane, Workload::new(SOURCE).openmp(runtime).cmd());
    let (report, said) = (run.report(), run.output());
    report.assert_complete();
    assert_eq!(report.rows("regions").len(), 6);
    for (name, instances, threads) in [
        ("imbalanced", 8, 2),
        ("contended", 2, 2),
        ("tasking", 1, 2),
        ("scheduled", 1, 2),
        ("outer", 1, 2),
        ("inner", 2, 3),
    ] {
        let row = region(&report, name);
        assert_eq!((row.int("instances"), row.int("threads")), (instances, threads), "{name}");
        assert_eq!(row["nested"], name == "inner", "{name}");
    }
    assert_imbalance(region(&report, "imbalanced"), said);

    let lock_wait = said.fact("lock_wait").float("lock_wait");
    assert_close("lock waits", sum(region(&report, "contended"), "lock_ns"), lock_wait, 0.05);
    // The tasks run inside barriers, and are work all the same.
    let task_time = said.fact("task_time").float("task_time");
    assert_close("tasks", sum(region(&report, "tasking"), "work_ns"), task_time, 0.05);
    assert_eq!(run.trace().events().filter(|event| matches!(event.kind, Kind::TaskBegin { .. })).count(), 12);
}

fn libgomp_regions_match_the_programs_own_times(lane: Lane) {
    check(lane, OpenMp::Gnu);
}

fn libomp_regions_match_the_programs_own_times(lane: Lane) {
    check(lane, OpenMp::Llvm);
}

fn a_stripped_program_has_its_regions_or_says_what_it_missed(lane: Lane) {
    let lab = Lab::new();
    let run = lab.record(lane, Workload::new(SOURCE).openmp(OpenMp::Gnu).flags(["-s", "-DTAIL_CALL"]).cmd());
    let report = run.report();
    assert_eq!(report.rows("regions").len(), 6);
    assert!(report.rows("regions").iter().all(|row| row["site"]["line"].is_null()));
    if lane == Lane::Inline || report["quality"].rows("notes").is_empty() {
        let imbalanced = report.rows("regions").iter().find(|row| row["instances"] == 8).unwrap();
        assert_imbalance(imbalanced, run.output());
    }
}

on_both_lanes! {
    libgomp_regions_match_the_programs_own_times,
    libomp_regions_match_the_programs_own_times,
    a_stripped_program_has_its_regions_or_says_what_it_missed,
}

#[test]
fn teams_that_cannot_be_told_apart_are_said_to_be_guessed() {
    let lab = Lab::new();
    let twins = Workload::new("recording/twins.c").openmp(OpenMp::Gnu).cmd();
    let own_data = twins.clone().arg("own-data");
    for (lane, job, is_guess) in
        [(Lane::Uprobe, &twins, true), (Lane::Uprobe, &own_data, false), (Lane::Inline, &twins, false)]
    {
        let notes = lab.record(lane, job).report()["quality"]["notes"].to_string();
        assert_eq!(notes.contains("is a guess"), is_guess, "{notes}");
    }
}

#[test]
fn every_thread_of_a_libgomp_team_has_its_buffer_before_any_begins_its_share() {
    let lab = Lab::new();
    let run = lab.record(Lane::Inline, Workload::new("recording/pool.c").openmp(OpenMp::Gnu).cmd());
    let counts: Vec<_> = run.output().facts("buffers").iter().map(|fact| fact.float("buffers")).collect();
    assert_eq!(counts, [32.0; 32]);
    run.report().assert_complete();
}
