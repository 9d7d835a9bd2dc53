//! What the report tells its reader first: how the run ended, and what to do about it.

mod actions;
mod endings;
mod waits;

use serde_json::Value;
use weft_tests::*;

fn serial(mode: &str) -> Cmd {
    Workload::new("advice/serial.cpp").cmd().arg(mode)
}

/// The actions that the machine's other programs have no part in.
fn own_actions(report: &Report) -> Vec<&Value> {
    let is_own = |action: &&Value| action["kind"] != "neighbour" || action.text("text").contains("hog");
    report.rows("actions").iter().filter(is_own).collect()
}
