//! Live CUDA, on the double. `on_a_gpu` runs the checks that take a [`Gpu`] on a real one.

use std::fs;

use weft_tests::*;

use crate::{finding, total};

pub const CUDA: [&str; 4] = ["--calls", "default,cuda", "--budget", "off"];

pub fn check_kernel_times(gpu: Gpu) {
    let lab = Lab::new();
    let run = lab.record_with(&CUDA, gpu.kernels("timed"));
    let (report, own) = (run.report(), run.output().fact("events_ns"));
    report.assert_complete();
    let command = |name, figure| total(&report, "device_commands", name, figure);
    assert_eq!(
        [command("first", "count"), command("second", "count"), report.count("cuLaunchKernel")],
        [50, 2, 52]
    );
    assert_eq!([command("cuMemcpyHtoD", "bytes"), command("cuMemcpyDtoH", "bytes")], [4 << 20; 2]);
    assert_close("the kernels", command("first", "device_ns") as f64, own.float("events_ns"), 0.01);
    let waits = report.rows("waits").iter().filter(|it| it.text("call").ends_with("Synchronize"));
    assert_close("the waits", waits.map(|it| it.float("total_ns")).sum(), own.float("waited"), 0.1);
    let [slices] =
        perfetto_query(&run.export("perfetto"), ["select count(*) from slice where name = 'first'"]);
    assert_eq!(slices, [["50"]]);
    assert!(
        run.text().contains("timed (kernels.c:") || run.text().contains("timed kernels.c:"),
        "{}",
        run.text()
    );
}

pub fn check_graphs(gpu: Gpu) {
    let lab = Lab::new();
    let report = lab.record_with(&CUDA, gpu.kernels("graphs")).report();
    report.assert_complete();
    assert_eq!(["first", "second"].map(|name| total(&report, "device_commands", name, "count")), [20, 10]);
    assert_eq!(report.count("cuGraphLaunch"), 10);
}

fn has_flusher(pid: u32) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    threads.any(|thread| fs::read_to_string(thread.path().join("comm")).is_ok_and(|it| it == "weft-cupti\n"))
}

/// Returns what the program printed.
pub fn check_injection(gpu: Gpu) -> Output {
    let lab = Lab::new();
    let mut job = lab.start(gpu.kernels("endless"));
    job.wait_at_gate("end", 1);
    for round in 1..=2 {
        let mut run = lab.attach(job.pid(), &[&CUDA[..], &["--inject", "--duration", "1s"]].concat());
        run.finish().ok();
        let kernels = total(&run.report(), "device_commands", "first", "count");
        assert!(kernels > 50, "{kernels} kernels in recording {round}\n{}", run.text());
        wait_until("weft's thread has ended", || !has_flusher(job.pid()));
        if gpu == Gpu::Double {
            wait_until("CUPTI is finalised", || job.stdout().matches("finalized").count() == round);
        }
    }
    lab.open_gate("end");
    job.wait().ok()
}

#[test]
fn kernels_take_the_time_between_their_events() {
    check_kernel_times(Gpu::Double);
}

#[test]
fn a_graph_runs_its_kernels_at_each_launch() {
    check_graphs(Gpu::Double);
}

#[test]
fn an_injection_leaves_nothing_running() {
    assert_eq!(check_injection(Gpu::Double).facts("finalized").len(), 2);
}

#[test]
fn late_buffers_lose_nothing() {
    let lab = Lab::new();
    let report = lab.record_with(&CUDA, Gpu::Double.kernels("steps").env("DOUBLE_LATE_MS", "5000")).report();
    report.assert_complete();
    assert_eq!(total(&report, "device_commands", "first", "device_ns"), 200 * 5_000_000);
    assert_close("the waits", report.rows("waits")[0].float("total_ns"), 1e9, 0.1);
}

#[test]
fn a_flood_of_launches_is_whole_or_says_what_it_lost() {
    let lab = Lab::new();
    let report = lab.record_with(&CUDA, Gpu::Double.kernels("launches")).report();
    let kernels = total(&report, "device_commands", "second", "count");
    assert!(kernels > 0 && kernels + report["quality"].int("lost_events") >= 100_000, "{kernels}");
}

#[test]
fn dropped_records_are_counted() {
    let lab = Lab::new();
    let report = lab.record_with(&CUDA, Gpu::Double.kernels("steps").env("DOUBLE_DROP", "1")).report();
    assert_eq!(total(&report, "device_commands", "first", "count"), 180);
    assert_eq!((report["quality"].int("lost_events"), &report["quality"]["complete"]), (20, &false.into()));
    assert!(report.rows("findings").iter().all(|it| it["kind"] != "device_idle"), "{:#}", report["findings"]);
}

#[test]
fn a_refused_subscription_is_told_and_does_no_harm() {
    let lab = Lab::new();
    let run = lab.record_with(&CUDA, Gpu::Double.kernels("timed").env("DOUBLE_REFUSE", "1"));
    assert!(
        run.output().fact("events_ns").float("events_ns") > 0.0
            && run.report().rows("device_commands").is_empty()
    );
    assert!(run.report()["quality"].to_string().contains("another tool is using CUPTI"), "{}", run.text());
}

#[test]
fn weft_steps_aside_for_a_program_that_uses_cupti() {
    let lab = Lab::new();
    let run = lab.record_with(&CUDA, Gpu::Double.kernels("claim"));
    assert_eq!(run.output().fact("own_callbacks").int("own_callbacks"), 2 * 30);
    assert_eq!(total(&run.report(), "device_commands", "first", "count"), 20);
    assert!(run.report()["quality"].to_string().contains("use CUPTI itself"), "{}", run.text());
}

#[test]
fn cupti_is_left_alone_unless_cuda_is_named() {
    let lab = Lab::new();
    let run = lab.record_with(&[], Gpu::Double.kernels("timed"));
    let report = run.report();
    assert!(report.rows("device_commands").is_empty() && report["quality"]["untraced_apis"][0] == "CUDA");
    assert!(report["quality"].to_string().contains("--calls default,cuda"), "{}", run.text());
}

#[test]
fn an_all_reduce_waits_for_the_rank_that_loads_slowly() {
    let lab = Lab::new();
    let ranks =
        Cmd::shell(r#"export WORLD_SIZE=2; RANK=1 "$@" > /dev/null & RANK=0 "$@"; wait $!"#).arg("sh");
    let run = lab.record_with(&CUDA, ranks.wrap(Gpu::Double.kernels("nccl")));
    let (report, waited) = (run.report(), run.output().fact("waited").float("waited"));
    assert_eq!(
        [report.count("ncclAllReduce"), total(&report, "calls", "ncclAllReduce", "bytes")],
        [60, 60 * 4000]
    );
    let first = report.rows("collectives").iter().find(|it| it["rank"] == 0).unwrap();
    assert_close("the wait", first.float("wait_ns"), waited, 0.1);
    let cause = &finding(&report, "collective_wait").rows("causes")[0];
    assert!(cause["rank"] == 1 && cause["path"].to_string().contains("load_batch"), "{}", run.text());
    assert!(report.rows("actions")[0]["kind"] == "straggler" && !run.text().contains("efficiency 100%"));
}
