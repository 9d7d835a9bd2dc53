//! What a tuned plan gains over any single thread count.

use anyhow::Result;
use weft_tests::{Cmd, Lab, OpenMp, Workload};

use super::Bench;
use super::tracers::{plain, seconds};

pub fn run(bench: &Bench) -> Result<()> {
    let lab = Lab::new();
    let program = Workload::new("tune_contended.c").openmp(OpenMp::Gnu).cmd().env("OMP_PROC_BIND", "spread");
    let with = |threads: &str| program.clone().env("OMP_NUM_THREADS", threads);
    lab.run(Cmd::weft(["tune", "--"]).wrap(with("2"))).ok();
    let variants = vec![
        plain(&lab, "the plan", Cmd::weft(["run", "--plan", "plan.toml", "--"]).wrap(with("2")), seconds),
        plain(&lab, "one thread", with("1"), seconds),
        plain(&lab, "two threads", with("2"), seconds),
    ];
    bench.compare("A contended region and one that scales", "s", variants).map(drop)
}
