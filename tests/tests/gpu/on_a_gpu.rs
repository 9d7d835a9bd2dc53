//! What `cargo xtask gpu-check` runs.

use std::time::Duration;

use weft_tests::*;

use crate::live::{self, CUDA};
use crate::total;

fn training() -> Cmd {
    let python = std::env::var_os("WEFT_TORCH").expect("`cargo xtask gpu-check` sets WEFT_TORCH");
    Cmd::new(python).arg(workload_source("gpu/train.py")).timeout(Duration::from_secs(300))
}

fn kernels(report: &Report) -> u64 {
    report.rows("device_commands").iter().filter(|it| it["kind"] == "kernel").map(|it| it.int("count")).sum()
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_take_the_time_between_their_events() {
    live::check_kernel_times(Gpu::Real);
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_runs_its_kernels_at_each_launch() {
    live::check_graphs(Gpu::Real);
}

#[test]
#[ignore = "needs a GPU"]
fn an_injection_leaves_nothing_running() {
    live::check_injection(Gpu::Real);
}

#[test]
#[ignore = "needs a GPU"]
fn pytorch_steps_have_their_kernels_and_copies() {
    let lab = Lab::new();
    let report = lab.record_with(&CUDA, training()).report();
    report.assert_complete();
    assert_eq!(total(&report, "ranges", "step", "count"), 20);
    assert!(kernels(&report) >= 20 * 6, "{:#}", report["device_commands"]);
    assert!(
        total(&report, "device_commands", "cudaMemcpyAsync", "bytes") >= 20 << 20,
        "{:#}",
        report["device_commands"]
    );
}

#[test]
#[ignore = "needs a GPU"]
fn the_pytorch_profiler_sees_the_same_kernels_under_weft() {
    let lab = Lab::new();
    lab.run(training().arg("alone.json")).ok();
    let report = lab.record_with(&CUDA, training().arg("traced.json")).report();
    assert!(kernels(&report) > 0 && report["quality"].to_string().contains("use CUPTI itself"));
    let [alone, traced] = ["alone.json", "traced.json"].map(|profile| {
        let trace = lab.fresh_path("weft");
        lab.run(Cmd::weft(["import", profile, "-o"]).arg(&trace)).ok();
        kernels(&lab.report(trace, &[]))
    });
    assert!(alone > 0 && traced == alone, "{traced} kernels, and {alone} without weft");
}
