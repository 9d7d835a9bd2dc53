//! Why a device is idle, with each cause planted.

use serde_json::json;
use weft_tests::*;

use crate::finding;
use crate::profile::Profile;

/// The report of 100 steps of `period` µs. `step` is given each one's start.
fn report_of(period: u64, step: impl Fn(&mut Profile, u64)) -> Report {
    let (lab, mut profile) = (Lab::new(), Profile::default());
    (0..100).for_each(|index| step(&mut profile, index * period));
    lab.report(Profile::import(&lab, &[profile]), &[])
}

/// The kinds of the findings, but for the wait that any host of a busy device has.
fn idle_findings(report: &Report) -> Vec<&str> {
    report.rows("findings").iter().map(|it| it.text("kind")).filter(|kind| *kind != "device_wait").collect()
}

#[track_caller]
fn assert_reason(report: &Report, kind: &str, reason: &str, expected_us: u64) {
    assert_eq!(idle_findings(report), [kind]);
    let idle = report.rows("devices")[0]["idle_reasons"].float(reason);
    assert_close(reason, idle, expected_us as f64 * 1e3, 0.02);
}

#[test]
fn tiny_kernels_are_launch_bound() {
    let report = report_of(2000, |profile, start| {
        (start..start + 2000).step_by(20).for_each(|at| profile.kernel("add", at, 7, (at + 8, 2)));
    });
    assert_reason(&report, "launch_bound", "launch", 10_000 * 18);
    assert_eq!(report.rows("actions")[0]["kind"], "batch");
}

#[test]
fn the_hosts_work_is_named() {
    let report = report_of(10_000, |profile, start| {
        profile.host("python_function", "train.py(12): load_batch", (start, 8000));
        profile.kernel("gemm", start + 8000, 7, (start + 8010, 1900));
        profile.call("cudaStreamSynchronize", (start + 8010, 1905));
    });
    assert_reason(&report, "device_idle", "host", 99 * 8100);
    assert!(finding(&report, "device_idle").rows("causes")[0].text("text").contains("load_batch"));
}

#[test]
fn a_synchronisation_is_placed() {
    let report = report_of(2000, |profile, start| {
        profile.kernel("gemm", start, 7, (start + 10, 1400));
        profile.host("python_function", "train.py(30): log_loss", (start + 20, 1400));
        profile.call("cudaStreamSynchronize", (start + 25, 1390));
    });
    assert_reason(&report, "device_sync", "synchronisation", 99 * 600);
    assert_eq!(finding(&report, "device_sync")["site"]["function"], "log_loss");
}

#[test]
fn pageable_copies_are_found_and_pinned_ones_are_not() {
    let copies = |memory: &'static str| {
        report_of(3000, move |profile, start| {
            let (call, name) =
                (profile.call("cudaMemcpyAsync", (start, 1990)), format!("Memcpy HtoD ({memory} -> Device)"));
            profile.command("gpu_memcpy", &name, call, 7, (start + 1000, 1000), json!({"bytes": 1 << 23}));
            profile.kernel("gemm", start + 1991, 7, (start + 2000, 1000));
        })
    };
    assert_reason(&copies("Pageable"), "pageable_copies", "pageable", 99 * 1000);
    assert!(copies("Pinned").rows("findings").iter().all(|it| it["kind"] != "pageable_copies"));
}

#[test]
fn a_busy_device_is_not_called_idle() {
    let report = report_of(2000, |profile, start| {
        profile.kernel("gemm", start / 100, 7, (start + 10, 1998));
        if start == 99 * 2000 {
            profile.call("cudaDeviceSynchronize", (2000, start + 15));
        }
    });
    assert_eq!(idle_findings(&report), [""; 0]);
}

#[test]
fn a_collective_is_split_into_waiting_and_transfer() {
    let profiles = [(0, 0), (1, 6000)].map(|(rank, late)| {
        let mut profile = Profile { rank, ..Default::default() };
        for start in (0..50).map(|step| step * 10_000) {
            if late > 0 {
                profile.host("python_function", "data.py(7): load_batch", (start, late));
            }
            let at = start + late;
            profile.kernel("gemm", at, 7, (at + 10, 2000));
            profile.kernel("ncclDevKernel_AllReduce_Sum_f32", at + 10, 9, (at + 1010, 8980 - late));
            profile.call("cudaDeviceSynchronize", (at + 20, 9975 - late));
        }
        profile
    });
    let lab = Lab::new();
    let report = lab.report(Profile::import(&lab, &profiles), &[]);
    for (rank, wait_us, last) in [(0, 6000, 0), (1, 0, 50)] {
        let of_rank = |table| report.rows(table).iter().find(|it| it["rank"] == rank).unwrap();
        let figures = ["wait_ns", "transfer_ns", "last"].map(|key| of_rank("collectives").int(key));
        assert_eq!(figures, [50_000 * wait_us, 50_000 * 2980, last]);
        assert_eq!(of_rank("devices").int("overlap_ns"), 50_000 * 1000);
    }
    let action = &report.rows("actions")[0];
    assert!(action["function"] == "load_batch" && action.rows("ranks") == [1], "{:#}", report["actions"]);
}

#[test]
fn an_idle_opencl_device_opens_the_report() {
    let lab = Lab::new();
    let run = lab.record_with(&[], Workload::new("gpu/idle_cl.c").opencl().cmd());
    let (report, text) = (run.report(), run.text());
    let idle = report.rows("devices")[0]["idle_reasons"].float("host");
    assert_close("the idle time", idle, run.output().fact("preparing").float("preparing"), 0.1);
    assert!(finding(&report, "device_idle").rows("causes")[0]["function"] == "prepare_input", "{text}");
    let opening = text.split("\n\n").next().unwrap();
    assert!(opening.contains("The device is busy") && !opening.contains("efficiency"), "{text}");
}
