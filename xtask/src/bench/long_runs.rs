//! What `--no-trace` and `--flight` cost, and whether that grows with the run.

use anyhow::Result;
use weft_tests::{Lab, Mpi, OpenMp, Workload, peak_memory};

use super::{Bench, Variant};

pub fn run(bench: &Bench) -> Result<()> {
    let lab = Lab::new();
    let steps = if bench.quick { 200 } else { 1500 };
    let program = Workload::new("shapes.c").mpi(Mpi::OpenMpi).cmd();
    let job = |steps: u64| Mpi::OpenMpi.run(2, program.clone().args(["steps", &steps.to_string()]));

    let file_size =
        |steps| Ok(lab.record_with(&["--no-trace"], job(steps)).path.metadata()?.len() as f64 / 1e3);
    let variants =
        [steps, 10 * steps].map(|steps| Variant::new(format!("{steps} steps"), move || file_size(steps)));
    bench.compare("--no-trace: the file's size", "kB", variants.into())?;

    let churn = Workload::new("cost/churn.c").mpi(Mpi::OpenMpi).openmp(OpenMp::Gnu).cmd();
    let kinds =
        [("communicators", 2, 20_000, "20"), ("threads", 0, 2000, "250"), ("processes", 0, 500, "1000")];
    for flags in [&["--no-trace"][..], &["--flight", "300ms"]] {
        for (kind, ranks, count, microseconds) in kinds {
            let peak = |count: u64| {
                let job = churn.clone().args([kind, &count.to_string(), microseconds]);
                let job = if ranks > 0 { Mpi::OpenMpi.run(ranks, job) } else { job };
                let mut run = lab.launch(flags, job.env("GATES", "end"));
                run.recorder.wait_at_gate("end", ranks.max(1) as usize);
                // The events of the last half second have yet to reach the model.
                std::thread::sleep(std::time::Duration::from_secs(1));
                let peak = peak_memory(run.recorder.pid());
                lab.open_gate("end");
                run.finish().ok();
                lab.close_gate("end");
                Ok(peak as f64 / 1e6)
            };
            let count = if bench.quick { count / 10 } else { count };
            let variants =
                [count, 10 * count].map(|count| Variant::new(format!("{count} {kind}"), move || peak(count)));
            bench.compare(
                &format!("{}: the recorder's peak memory", flags.join(" ")),
                "MB",
                variants.into(),
            )?;
        }
    }
    Ok(())
}
