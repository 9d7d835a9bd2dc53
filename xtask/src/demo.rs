//! From a fresh checkout to a report and a timeline.

use std::fs;

use anyhow::Result;
use weft_tests::{Cmd, Mpi, OpenMp, Workload, target_dir};

use crate::setup::{self, Need};
use crate::shell;

/// Builds weft, records a hybrid MPI + OpenMP + OpenCL program, and prints its report.
#[derive(clap::Args)]
pub struct Args {
    /// How many MPI ranks to run.
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..))]
    ranks: u32,
}

pub fn run(args: Args) -> Result<()> {
    setup::prepare(Need::Demo)?;
    let weft = shell::build_release()?;
    let program = Workload::new("demo.c").mpi(Mpi::OpenMpi).openmp(OpenMp::Gnu).opencl().cmd();

    let cores = std::thread::available_parallelism()?.get() as u32;
    let threads = (cores / args.ranks).clamp(2, 4);
    let mut job = Mpi::OpenMpi.run(args.ranks, program);
    job = job.env("OMP_NUM_THREADS", threads.to_string()).env("POCL_MAX_PTHREAD_COUNT", threads.to_string());
    if cores < threads * args.ranks {
        job = job.env("OMP_WAIT_POLICY", "passive");
    }

    let folder = target_dir().join("demo");
    fs::create_dir_all(&folder)?;
    let [trace, page, timeline] = ["demo.weft", "demo.html", "demo.pftrace"].map(|name| folder.join(name));
    for old in [&trace, &page, &timeline].into_iter().filter(|path| path.exists()) {
        fs::remove_file(old)?;
    }
    let elevate = (!shell::is_root() && shell::can_sudo()).then_some("--sudo");
    let steps = [
        Cmd::weft(["record", "-o"]).arg(&trace).args(elevate).arg("--").wrap(job),
        Cmd::weft(["report"]).arg(&trace),
        Cmd::weft(["report", "-o"]).arg(&page).arg(&trace),
        Cmd::weft(["export", "--format", "perfetto", "-o"]).arg(&timeline).arg(&trace),
    ];
    for step in steps {
        eprintln!("\n$ {step}");
        shell::run(&mut step.to_std())?;
    }
    eprintln!("\nTo explore the report, open {} in a browser.", page.display());
    eprintln!("To see every call, open {} at https://ui.perfetto.dev, or run:", timeline.display());
    eprintln!("  {} open {}", weft.display(), trace.display());
    Ok(())
}
