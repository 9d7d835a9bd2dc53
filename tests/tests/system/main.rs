//! Programs that use no traced API, and the machine that they share.

mod files;
mod machine;
mod sleeps;

use serde_json::Value;
use weft_tests::*;

fn sleeper(cause: &str) -> Sleeper {
    Sleeper::ALL.into_iter().find(|it| it.cause == cause).unwrap()
}

/// The rows of `table` that are of the process `pid`.
fn rows_of<'a>(report: &'a Report, table: &str, pid: u64) -> Vec<&'a Value> {
    report.rows(table).iter().filter(|row| row["pid"] == pid).collect()
}
