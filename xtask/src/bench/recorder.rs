//! What the recorder itself uses, which sets how large a node it can serve.

use std::time::Duration;

use anyhow::{Context, Result};
use weft_tests::{Cmd, Fields, Lab, Mpi, Workload, cpu_time, peak_memory};

use super::tracers::{INLINE, PATIENCE, Recorded};
use super::{Bench, Variant};

pub fn run(bench: &Bench) -> Result<()> {
    let lab = Lab::new();
    let halo = Workload::new("bench/halo.c").mpi(Mpi::OpenMpi).cmd();
    let job = Mpi::OpenMpi.run(2, halo.args([if bench.quick { "100000" } else { "1000000" }, "0"]));
    let busy = Variant::new("weft", || {
        Recorded::new(&lab, INLINE, &job).map(|recorded| recorded.recorder_cpu_ns() / recorded.calls())
    });
    bench.compare("The recorder's CPU time, start-up and finishing included", "ns a call", vec![busy])?;

    let idle = Variant::new("--all", || {
        let mut recording = lab.watch(&["--all"]);
        let (pid, span) = (recording.recorder.pid(), Duration::from_secs(if bench.quick { 1 } else { 4 }));
        let before = cpu_time(pid);
        std::thread::sleep(span);
        let share = (cpu_time(pid) - before).div_duration_f64(span);
        recording.stop().ok();
        Ok(share * 100.0)
    });
    bench.compare("An idle machine", "% of a core", vec![idle]).map(drop)
}

/// The memory that recording adds to a full node: the ranks' and the recorder's together.
pub fn scale(bench: &Bench) -> Result<()> {
    let (lab, ranks) = (Lab::new(), if bench.quick { 16 } else { 128 });
    let program = Workload::new("cost/messages.c").mpi(Mpi::OpenMpi).cmd().args(["halo", "200"]);
    let job = Mpi::OpenMpi.run(ranks, program).timeout(PATIENCE);
    let of_ranks = |output: &weft_tests::Output| -> f64 {
        output.facts("memory").iter().map(|fact| fact.float("memory")).sum::<f64>() / 1e6
    };
    let variants = vec![
        Variant::new("untraced", || Ok(of_ranks(&lab.run(&job).ok()) / f64::from(ranks))),
        Variant::new("weft", || {
            let held = Cmd::shell(r#""$@" && echo over && read line"#).arg("sh").wrap(&job);
            let mut run = lab.launch(INLINE, held.timeout(PATIENCE));
            run.recorder.wait_for("over");
            let recorder = peak_memory(run.recorder.pid()) as f64 / 1e6;
            run.recorder.send("\n");
            let output = run.finish().ok();
            let quality = &run.report()["quality"];
            let is_whole = ["lost_events", "lost_samples"].map(|key| quality.int(key)) == [0, 0];
            (is_whole && quality.rows("unrecorded").is_empty()).then_some(()).context(quality.to_string())?;
            Ok((of_ranks(&output) + recorder) / f64::from(ranks))
        }),
    ];
    bench.compare(&format!("{ranks} ranks, with nothing lost"), "MB a rank", variants).map(drop)
}
