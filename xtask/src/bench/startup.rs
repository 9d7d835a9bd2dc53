//! What a recording costs however short the job is.

use anyhow::Result;
use weft_tests::{Cmd, Lab, Mpi, Workload};

use super::Bench;
use super::measure::Samples;
use super::tracers::*;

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
    Ok(())
}
