//! Resident sizes, page faults and allocations.

use weft_tests::*;

use crate::{MEMORY, memory};

const PAGE: f64 = 4096.0;

#[test]
fn faults_have_their_paths_and_the_size_its_course_and_its_peak() {
    let lab = Lab::new();
    let run = lab.record_with(&[], memory("grow"));
    let report = run.report();
    for (row, (marker, pages)) in
        report.rows("page_faults")[..2].iter().zip([("many faults", 60000.0), ("few faults", 20000.0)])
    {
        assert_at(&row["path"][1], MEMORY, marker);
        assert_close(marker, row.float("count"), pages, 0.06);
    }
    let process = &report["processes"][0];
    assert_close("the peak", process.float("peak_resident_bytes"), 80000.0 * PAGE, 0.02);
    let is_plateau = |it: &serde_json::Value| (it.float("bytes") / (20000.0 * PAGE) - 1.0).abs() < 0.05;
    assert!(process.rows("resident").iter().any(is_plateau), "{process:#}");
    let query =
        "select count(*) from counter join counter_track t on track_id = t.id where name = 'resident size'";
    let [track] = perfetto_query(&run.export("perfetto"), [query]);
    assert_eq!(track[0][0], process.rows("resident").len().to_string());
}

#[test]
fn churn_has_the_line_that_allocates() {
    let lab = Lab::new();
    let run = Remedy::of("churn").record(&lab, false);
    let report = run.report();
    let action = report.rows("actions").iter().find(|it| it["kind"] == "allocation").unwrap();
    assert_at(&action["site"], "advice/threads.c", "malloc(SCRATCH_BYTES)");
    assert!(action.text("text").contains("mostly at fill_scratch"), "{}", run.text());
}
