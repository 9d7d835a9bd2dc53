//! What a recording costs however short the job is.

use std::time::Instant;

use anyhow::Result;
use weft_tests::{Cmd, Lab, Mpi, OpenMp, Workload};

use super::measure::Samples;
use super::tracers::*;
use super::{Bench, Variant};

pub fn run(bench: &Bench) -> Result<()> {
    let lab = Lab::new();
    let ranks = if bench.quick { 1 } else { 2 };
    let mpi = Mpi::OpenMpi.run(ranks, Workload::new("hello.c").mpi(Mpi::OpenMpi).cmd());
    for (title, job) in [("true", Cmd::new("true")), ("MPI_Init and MPI_Finalize", mpi)] {
        let variants = vec![
            plain(&lab, "untraced", job.clone(), seconds),
            weft(&lab, "weft, inline", INLINE, job.clone(), seconds),
            weft(&lab, "weft, uprobes", UPROBE, job, seconds),
        ];
        let samples = bench.compare(title, "s", variants)?;
        let added = |pick: fn(&Samples) -> f64| (pick(&samples[1]) - pick(&samples[0])) * 1e3;
        println!(
            "  added with the defaults: best {:.0} ms, median {:.0} ms",
            added(Samples::best),
            added(Samples::median)
        );
    }
    attaching(bench, &lab)
}

fn attaching(bench: &Bench, lab: &Lab) -> Result<()> {
    let program = Workload::new("recording/hybrid.c").mpi(Mpi::OpenMpi).openmp(OpenMp::Gnu).opencl();
    let job = lab.start(Mpi::OpenMpi.run(2, program.cmd()).env("GATES", "start").timeout(PATIENCE));
    job.wait_at_gate("start", 2);
    let visit = || {
        let asked = Instant::now();
        let mut run = lab.attach(job.pid(), &[]);
        let attached = Instant::now();
        run.stop();
        (attached - asked, attached.elapsed())
    };
    let variants = vec![
        Variant::new("attaching", || Ok(visit().0.as_secs_f64())),
        Variant::new("leaving", || Ok(visit().1.as_secs_f64())),
    ];
    bench.compare("A running job with MPI, OpenMP and OpenCL", "s", variants).map(drop)
}
