//! Why the computation is slow: its lines and what bounds them, its counters, its memory, and code that is not native.

mod bounds;
mod counters;
mod generated;
mod memory;
mod python;

use serde_json::Value;
use weft_tests::*;

const MEMORY: &str = "computation/memory.c";

fn memory(mode: &str) -> Cmd {
    Workload::new(MEMORY).openmp(OpenMp::Gnu).cmd().arg(mode)
}

fn function<'a>(report: &'a Report, name: &str) -> &'a Value {
    let found = report.rows("functions").iter().find(|row| row["name"] == name);
    found.unwrap_or_else(|| panic!("no {name} in {:#}", report["functions"]))
}
