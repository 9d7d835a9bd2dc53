//! What the report tells its reader first: how the run ended, and what to do about it.

mod actions;
mod endings;
mod waits;

use serde_json::Value;
use weft_tests::*;

/// Asserts that `site` is the line of the workload `source` that contains `marker`.
#[track_caller]
fn assert_at(site: &Value, source: &str, marker: &str) {
    let text = std::fs::read_to_string(workload_source(source)).unwrap();
    let line = text.lines().position(|line| line.contains(marker)).unwrap() + 1;
    assert!(site["line"] == line && site.text("file").ends_with(source), "{site} is not {source}:{line}");
}

fn serial(mode: &str) -> Cmd {
    Workload::new("advice/serial.cpp").cmd().arg(mode)
}

/// The actions that the machine's other programs have no part in.
fn own_actions(report: &Report) -> Vec<&Value> {
    let is_own = |action: &&Value| action["kind"] != "neighbour" || action.text("text").contains("hog");
    report.rows("actions").iter().filter(is_own).collect()
}
