//! NVTX, through NVIDIA's own header and Python package.

use weft_tests::*;

use crate::total;

#[test]
fn ranges_of_c_are_slices_and_phases() {
    let lab = Lab::new();
    let run = lab.record_with(&[], Workload::new("gpu/ranges.c").flags(Cuda::LATEST.include_flags()).cmd());
    let (report, solving) = (run.report(), run.output().fact("solving").float("solving"));
    let counts = ["whole", "step", "réglage", "solve"].map(|name| total(&report, "ranges", name, "count"));
    assert_eq!(counts, [1, 10, 10, 10], "{:#}", report["ranges"]);
    assert_close("solve", total(&report, "ranges", "solve", "total_ns") as f64, solving, 0.02);
    assert!(!run.text().contains('\x1b'));

    let nested = "select count(*) from slice s join slice p on s.parent_id = p.id where s.name = 'solve' and p.name = 'step'";
    let others = "select count(*) from slice where name = 'whole' or name like '<b>done%'";
    assert_eq!(perfetto_query(&run.export("perfetto"), [nested, others]), [[["10"]], [["11"]]]);

    let project = Cmd::weft(["project", "--without", "solve", "--format", "json"]).arg(&run.path);
    let projection = lab.run(project).ok().json();
    assert_close(
        "the gain",
        projection.float("measured_ns") - projection.float("projected_ns"),
        solving,
        0.05,
    );
}

#[test]
fn ranges_of_python_have_their_times() {
    let lab = Lab::new();
    let job =
        Cmd::new("python3").arg(workload_source("gpu/ranges.py")).env("PYTHONPATH", Cuda::LATEST.folder());
    let run = lab.record_with(&[], job);
    let (report, loading) = (run.report(), run.output().fact("loading").float("loading"));
    assert_eq!(["step", "load"].map(|name| total(&report, "ranges", name, "count")), [10, 10]);
    assert_close("load", total(&report, "ranges", "load", "total_ns") as f64, loading, 0.05);
}
