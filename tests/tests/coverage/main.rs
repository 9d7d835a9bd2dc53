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
