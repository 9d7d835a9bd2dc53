//! Jobs that go wrong.

use std::time::Duration;

use serde_json::json;
use weft_tests::*;

use crate::serial;

const SOURCE: &str = "advice/endings.c";

fn job(mpi: Mpi, mode: &str) -> Cmd {
    mpi.run(2, Workload::new(SOURCE).mpi(mpi).cmd().arg(mode))
}

/// The recorder's closing lines, the text and the page all start with how `run` ended, which is of this `kind`.
#[track_caller]
fn assert_told(lab: &Lab, run: &Recording, kind: &str, words: &str) -> Report {
    let (report, text) = (run.report(), run.text());
    let sentence = report["ending"].text("text");
    assert!(report["ending"]["kind"] == kind && sentence.contains(words), "{text}");
    let flat = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(flat.starts_with(&format!("weft report: {sentence}")), "{text}");
    assert!(run.output().stderr.contains(sentence), "{}", run.output());
    let page = lab.run(Cmd::weft(["report", "--format", "html"]).arg(&run.path)).ok().stdout;
    assert!(page.find("class=\"ending\"").expect("an ending") < page.find("class=\"tiles\"").unwrap());
    report
}

/// Rank 1 dies after 0.15 s of balanced work, and its launcher kills rank 0.
fn death(mode: &str, kind: &str, words: &str, marker: Option<&str>) {
    let lab = Lab::new();
    for mpi in Mpi::DEBIAN {
        let mut run = lab.launch(&[], job(mpi, mode));
        run.finish();
        let report = assert_told(&lab, &run, kind, words);
        assert_eq!(report["ending"]["ranks"], json!([1]));
        marker.into_iter().for_each(|marker| assert_at(&report["ending"]["site"], SOURCE, marker));
        assert_eq!(report["quality"]["complete"], kind != "crashed");
        assert!(report.rows("findings").iter().all(|it| it["kind"] != "low_efficiency"), "{}", run.text());
    }
}

#[test]
fn a_crash_has_its_rank_its_signal_and_its_line() {
    death("crash", "crashed", "Rank 1 crashed with signal 11 (SIGSEGV)", Some("the crash"));
}

#[test]
fn an_abort_has_its_rank_and_its_line() {
    death("mpi_abort", "aborted", "Rank 1 called MPI_Abort", Some("the call of MPI_Abort"));
    death("abort", "aborted", "Rank 1 aborted with signal 6", Some("the call of abort"));
}

#[test]
fn an_exit_has_its_status() {
    death("exit", "failed", "Rank 1 exited with status 7", None);
}

#[test]
fn an_exit_with_the_status_of_a_signal_is_no_crash() {
    let lab = Lab::new();
    for (script, kind, words) in
        [("exit 139", "failed", "exited with status 139"), ("kill -SEGV $$", "crashed", "signal 11")]
    {
        let mut run = lab.launch(&[], Cmd::shell(script));
        run.finish();
        assert_told(&lab, &run, kind, words);
    }
}

#[test]
fn a_plain_program_that_aborts_is_told_from_its_script() {
    let lab = Lab::new();
    let mut run = lab
        .launch(&[], Cmd::new("sh").args(["-c", "/bin/false; \"$@\"; exit 1", "sh"]).wrap(serial("abort")));
    run.finish();
    let report = assert_told(&lab, &run, "aborted", "serial (pid");
    assert_at(&report["ending"]["site"], "advice/serial.cpp", "the call of abort");
    let finished = lab.record_with(&[], Cmd::new("sh").args(["-c", "/bin/false; /bin/true"]));
    assert_eq!(finished.report()["ending"]["kind"], "finished");
    assert!(finished.text().contains("too short to judge"), "{}", finished.text());
}

/// Ends `mode` as a batch system would, once it has hung for a second.
fn killed<'a>(lab: &'a Lab, lane: Lane, mode: &str) -> Recording<'a> {
    let mut run = lab.launch(&lane.flags(), job(Mpi::OpenMpi, mode));
    run.recorder.wait_at_gate("wrong", 2);
    std::thread::sleep(Duration::from_secs(1));
    run.recorder.signal(libc::SIGTERM);
    run.finish();
    run
}

on_both_lanes! {
    fn a_deadlock_says_who_waits_for_whom(lane) {
        let lab = Lab::new();
        let run = killed(&lab, lane, "deadlock");
        let report = assert_told(&lab, &run, "hung", "rank 0 waits in MPI_Recv at main (endings.c:");
        let ending = &report["ending"];
        assert!(ending.text("text").contains("for rank 1; rank 1 waits") && ending.text("text").ends_with("for rank 0."));
        assert_at(&ending["site"], SOURCE, "the deadlock");
        assert_eq!((&ending["ranks"], &report["quality"]["unmatched_messages"]), (&json!([0, 1]), &json!(2)));
        // None of the hang is analysed, so no gain can come from it.
        assert!(report.int("analysed_ns") + 1_000_000_000 < report.int("duration_ns"), "{}", run.text());
    }
}

#[test]
fn a_rank_that_polls_in_vain_is_stuck_too() {
    let lab = Lab::new();
    let run = killed(&lab, Lane::Inline, "poll");
    let report = assert_told(&lab, &run, "hung", "rank 0 waits in MPI_Barrier");
    assert!(report["ending"].text("text").contains("for rank 1; rank 1 waits in MPI_Test"), "{}", run.text());
}
