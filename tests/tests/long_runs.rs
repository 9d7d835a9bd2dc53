//! The recorder's memory, under jobs that keep making and ending things.

use std::time::Duration;

use weft_tests::*;

/// `--no-trace` and `--flight` must both cope with ten times `count` of `kind`, one in each `period`.
fn check(kind: &str, count: u64, period: Duration, function: &str) {
    let program = Workload::new("cost/churn.c").mpi(Mpi::OpenMpi).openmp(OpenMp::Gnu).cmd();
    let ranks = if kind == "communicators" { 2 } else { 1 };
    for flags in [&["--no-trace"][..], &["--flight", "300ms"]] {
        let [short, long] = [count, 10 * count].map(|count| {
            let job = program.clone().args([kind, &count.to_string(), &period.as_micros().to_string()]);
            let job = if ranks > 1 { Mpi::OpenMpi.run(ranks, job) } else { job };
            let lab = Lab::new();
            let mut run = lab.launch(flags, job.env("GATES", "end"));
            run.recorder.wait_at_gate("end", ranks as usize);
            let (made, has_model) = (count * u64::from(ranks), flags == ["--no-trace"]);
            if has_model {
                // Until then, the short run's peak is that of a model which has yet to do anything.
                wait_until("a checkpoint has every call", || {
                    let output = lab.run(Cmd::weft(["report", "--format", "json"]).arg(&run.path));
                    output.code == 0 && Report(output.json()).count(function) == made
                });
            }
            let peak = peak_memory(run.recorder.pid()) / 1024;
            lab.open_gate("end");
            run.finish().ok();
            let calls = run.report().count(function);
            assert!(if has_model { calls == made } else { calls <= made }, "{calls} of {made}");
            peak
        });
        println!("{kind}, {flags:?}: {short} KiB for {count}, and {long} KiB for ten times as many");
        assert!(long < short + short / 5, "{kind}, {flags:?}: {short} KiB became {long} KiB");
    }
}

#[test]
fn ended_communicators_take_no_memory() {
    check("communicators", 5000, Duration::from_micros(80), "MPI_Sendrecv");
}

#[test]
fn ended_threads_take_no_memory() {
    check("threads", 500, Duration::from_micros(1000), "omp_set_lock");
}

#[test]
fn ended_processes_take_no_memory() {
    check("processes", 200, Duration::from_micros(2500), "omp_set_lock");
}
