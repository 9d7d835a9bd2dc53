//! Real PyTorch jobs on gloo.

use std::time::Duration;

use weft_tests::*;

fn python() -> Cmd {
    let python = Cmd::new(optional_dir("pytorch").join("bin/python")).env("GLOO_SOCKET_IFNAME", "lo");
    python.timeout(Duration::from_secs(180))
}

fn assert_slow_loader_comes_first(run: &Recording) {
    let report = run.report();
    let action = &report.rows("actions")[0];
    assert!(action["function"] == "decode_images" && action.rows("ranks") == [1], "{}", run.text());
    // What the backward passes of rank 0 took beyond those of rank 1, which never waits.
    let facts = run.output().facts("backward_ns");
    let [early, late] =
        [0, 1].map(|rank| facts.iter().find(|it| it["rank"] == rank).unwrap().float("backward_ns"));
    let in_training =
        |it: &&serde_json::Value| it.rows("ranks").contains(&0.into()) && it["call"] == "DDP:all_reduce";
    let waited = report.rows("waits").iter().filter(in_training).map(|it| it.float("total_ns")).sum();
    assert_close("the wait", waited, early - late, 0.1);
    assert_close("the gain", action.float("gain_ns"), early - late, 0.25);
    assert_eq!(action["kind"], "straggler");
}

#[test]
#[ignore = "needs `cargo xtask test --conda`"]
fn a_slow_loader_comes_first() {
    let lab = Lab::new();
    let ranks =
        Cmd::shell(r#"export WORLD_SIZE=2 STORE=file://$PWD/store; RANK=1 "$@" & RANK=0 "$@"; wait $!"#);
    let job = ranks.arg("sh").wrap(python().arg(workload_source("gpu/ddp.py")).arg("0"));
    assert_slow_loader_comes_first(&lab.record_with(&[], job));
}

#[test]
#[ignore = "needs `cargo xtask test --conda`"]
fn under_torchrun_a_slow_loader_process_comes_first() {
    let lab = Lab::new();
    let torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"];
    // Its store listens on every address, so it gets a network of its own.
    let isolated =
        Cmd::new("unshare").arg("--net").wrap(Cmd::shell(r#"ip link set lo up; exec "$@""#).arg("sh"));
    let job = python().args(torchrun).arg(workload_source("gpu/ddp.py")).arg("1");
    let run = lab.record_with(&[], isolated.wrap(job));
    assert_slow_loader_comes_first(&run);
    assert!(run.text().contains("2 ranks"), "{}", run.text());
}
