//! GPU jobs: imported profiles, idle devices, NVTX, PyTorch's collectives and live CUDA.

mod cupti;
mod idle;
mod import;
mod live;
mod nvtx;
mod on_a_gpu;
mod profile;
mod pytorch;

use serde_json::Value;
use weft_tests::*;

/// The sum of a figure over the rows of `table` that have this name.
fn total(report: &Report, table: &str, name: &str, figure: &str) -> u64 {
    report.rows(table).iter().filter(|row| row["name"] == name).map(|row| row.int(figure)).sum()
}

#[track_caller]
fn finding<'a>(report: &'a Report, kind: &str) -> &'a Value {
    let found = report.rows("findings").iter().find(|it| it["kind"] == kind);
    found.unwrap_or_else(|| panic!("no {kind} in {:#}", report["findings"]))
}
