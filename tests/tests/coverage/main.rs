//! Every call is recorded, or the report says why not. The ignored tests are `cargo xtask test --conda`.

mod every_call;
mod generator;
mod installed;
mod intel;
mod site_tools;
mod tables;
mod unrecorded;

use weft_tests::*;

/// The MPIs of the optional tier.
const OPTIONAL: [Mpi; 3] = [Mpi::OpenMpi5, Mpi::Mpich5, Mpi::Intel];

fn has_finding(report: &Report, kind: &str) -> bool {
    report.rows("findings").iter().any(|row| row["kind"] == kind)
}

/// Asserts that the report is not called complete, and lists `pid` with a reason that contains `words`.
#[track_caller]
fn assert_unrecorded(report: &Report, pid: u64, words: &str) {
    let quality = &report["quality"];
    let mut own = quality.rows("unrecorded").iter().filter(|row| row["pid"] == pid);
    assert!(own.any(|row| row.text("reason").contains(words)), "pid {pid}, {words}: {quality:#}");
    assert_eq!(quality["complete"], false);
}
