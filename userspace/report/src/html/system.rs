//! The machine's account, and files.

use weft_analysis::summary::Report;

use super::Page;
use crate::system;

pub(super) fn machine(page: &mut Page, report: &Report) {
    if let Some(machine) = &report.machine {
        page.section("Machine").paragraph(&system::account(machine));
        system::groups(report).into_iter().for_each(|table| page.top_rows(table, "groups"));
    }
}

pub(super) fn files(page: &mut Page, report: &Report) {
    let files = system::files(report);
    if !files.rows.is_empty() {
        page.section("Files").top_rows(files, "files");
        page.top_rows(system::file_calls(report), "call paths");
    }
}
