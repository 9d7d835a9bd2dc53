//! What recording costs a job, beside what the other tracers cost it.

use std::collections::BTreeSet;

use anyhow::Result;
use weft_tests::{Cmd, Fields, Lab, Mpi, OpenMp, PYTHONS, Workload, python_of, workload_source};

use super::Bench;
use super::tracers::*;

const EVERY_UPROBE: &[&str] = &["--probes", "uprobe", "--budget", "off"];

pub fn halo(bench: &Bench) -> Result<()> {
    let lab = Lab::new();
    let program = |steps: u32, microseconds: &str| {
        let steps = if bench.quick { steps / 10 } else { steps };
        Workload::new("bench/halo.c").mpi(Mpi::OpenMpi).cmd().arg(steps.to_string()).arg(microseconds)
    };
    let compare = |title, unit, program: Cmd, figure| {
        let job = Mpi::OpenMpi.run(2, &program);
        let variants = vec![
            plain(&lab, "untraced", job.clone(), figure),
            weft(&lab, "weft", INLINE, job, figure),
            eztrace(&lab, 2, &program, figure),
        ];
        bench.compare(title, unit, variants).map(|samples| print_added(&samples, "EZTrace"))
    };
    compare("Non-blocking halo exchange, 2 ranks", "ns a call", program(300_000, "0"), own_figure)?;
    compare("The same, for the whole command", "s", program(1_000_000, "0"), seconds)?;
    let ours = Recorded::new(&lab, INLINE, &Mpi::OpenMpi.run(2, program(1_000_000, "0")))?;
    let theirs = folder_bytes(&lab.path("eztrace")) as f64 / ours.calls();
    println!("  bytes a call: weft {:.2}, EZTrace {theirs:.1}", ours.bytes_a_call());
    let step: Figure = |output| own_figure(output) * 6e-3;
    compare("The same, with 100 µs of computation a step", "µs a step", program(20_000, "100"), step)
}

pub fn mpi(bench: &Bench) -> Result<()> {
    let lab = Lab::new();
    let rounds: u32 = if bench.quick { 100_000 } else { 1_000_000 };
    let program =
        |rounds: u32| Workload::new("bench/messages.c").mpi(Mpi::OpenMpi).cmd().arg(rounds.to_string());
    for (ranks, title) in [(2, "Ping-pong, 2 ranks"), (1, "Messages to itself, 1 rank")] {
        let job = Mpi::OpenMpi.run(ranks, program(rounds));
        let variants = vec![
            plain(&lab, "untraced", job.clone(), own_figure),
            weft(&lab, "weft, inline", INLINE, job.clone(), own_figure),
            eztrace(&lab, ranks, &program(rounds), own_figure),
            weft(
                &lab,
                "weft, every uprobe",
                EVERY_UPROBE,
                Mpi::OpenMpi.run(ranks, program(rounds / 20)),
                own_figure,
            ),
            plain(&lab, "perf record", perf(&job), own_figure),
        ];
        print_added(&bench.compare(title, "ns a call", variants)?, "EZTrace");
        let ours = Recorded::new(&lab, INLINE, &job)?.bytes_a_call();
        let theirs = folder_bytes(&lab.path("eztrace")) as f64 / f64::from(2 * rounds * ranks);
        println!("  bytes a call: weft {ours:.2}, EZTrace {theirs:.1}; weft / EZTrace {:.3}", ours / theirs);
    }
    Ok(())
}

pub fn openmp(bench: &Bench) -> Result<()> {
    let lab = Lab::new();
    let rounds = if bench.quick { "100000" } else { "1000000" };
    let job =
        Workload::new("bench/regions.c").openmp(OpenMp::Gnu).cmd().arg(rounds).env("OMP_PROC_BIND", "true");
    let variants = vec![
        plain(&lab, "untraced", job.clone(), own_figure),
        weft(&lab, "weft, inline", INLINE, job.clone(), own_figure),
        weft(&lab, "weft, uprobes", UPROBE, job.clone(), own_figure),
        plain(&lab, "perf record", perf(&job), own_figure),
    ];
    bench.compare("Empty region, 2 threads", "ns", variants)?;
    let sweeps = if bench.quick { "30" } else { "300" };
    let job =
        Workload::new("bench/locks.c").openmp(OpenMp::Gnu).cmd().arg(sweeps).env("OMP_PROC_BIND", "true");
    let variants =
        vec![plain(&lab, "untraced", job.clone(), own_figure), weft(&lab, "weft", INLINE, job, own_figure)];
    bench.compare("An update under an uncontended lock, 2 threads", "ns", variants).map(drop)
}

pub fn opencl(bench: &Bench) -> Result<()> {
    let lab = Lab::new();
    let job =
        Workload::new("bench/enqueues.c").opencl().cmd().arg(if bench.quick { "20000" } else { "200000" });
    let include = format!("-I{}", weft_tests::root().join("tests/workloads").display());
    let wrapper = Workload::new("bench/lttng_wrapper.c").opencl().library("libwrapper.so");
    let wrapper = wrapper.flags([&include, "-Wl,--no-as-needed", "-llttng-ust"]).build();
    let home = |command: Cmd| command.env("LTTNG_HOME", lab.path(""));
    // If the system's daemon is running, this one exits and that one serves.
    let _daemon = lab.start(home(Cmd::new("lttng-sessiond").arg("--no-kernel")));
    let session = r#"for try in 1 2 3 4 5; do lttng -n create weft-bench -o lttng && break; sleep 1; done
        lttng enable-channel -u --subbuf-size 4M main && lttng enable-event -u -c main 'weft_bench:*' && lttng start &&
        "$@"; status=$?; lttng destroy weft-bench; test "$(du -sk lttng | cut -f1)" -gt 100 && rm -r lttng && exit $status"#;
    let preloaded = Cmd::new("env").arg(format!("LD_PRELOAD={}", wrapper.display())).wrap(&job);
    let variants = vec![
        plain(&lab, "untraced", job.clone(), own_figure),
        weft(&lab, "weft, inline", INLINE, job.clone(), own_figure),
        plain(&lab, "LTTng-UST", home(Cmd::shell(session).arg("sh").wrap(preloaded)), own_figure),
    ];
    print_added(&bench.compare("Kernel launch with device times", "ns", variants)?, "LTTng-UST");
    Ok(())
}

/// With Debian's Python, and with each that the optional test tier has installed.
pub fn python(bench: &Bench) -> Result<()> {
    let lab = Lab::new();
    let library = Workload::new("bench/from_python.c").mpi(Mpi::OpenMpi).library("libfrom_python.so").build();
    let rounds = if bench.quick { 100_000 } else { 1_000_000 };
    let others =
        PYTHONS[1..].iter().map(|version| (*version, python_of(version))).filter(|(_, path)| path.exists());
    for (name, python) in [("from Debian", "/usr/bin/python3".into())].into_iter().chain(others) {
        let job = |rounds: u32, is_native: bool| {
            let script = Cmd::new(&python).arg(workload_source("bench/from_python.py")).arg(&library);
            Mpi::OpenMpi.run(1, script.args([rounds, is_native.into()].map(|number| number.to_string())))
        };
        for (lane, flags, rounds) in [("inline", INLINE, rounds), ("every uprobe", EVERY_UPROBE, rounds / 50)]
        {
            let variants = vec![
                weft(&lab, "no Python frames", flags, job(rounds, true), own_figure),
                weft(&lab, "30 frames", flags, job(rounds, false), own_figure),
            ];
            let samples = bench.compare(&format!("Python {name}, {lane}"), "ns a call", variants)?;
            println!("  the frames add {}", samples[1].with(&samples[0], |deep, native| deep - native));
        }
    }
    Ok(())
}

pub fn lammps(bench: &Bench) -> Result<()> {
    let lab = Lab::new();
    let example = std::fs::read_to_string("/usr/share/lammps/examples/melt/in.melt")?;
    for steps in [250, 16_000].into_iter().take(if bench.quick { 1 } else { 2 }) {
        let script = example
            .lines()
            .map(|line| if line.starts_with("run") { format!("run {steps}\n") } else { format!("{line}\n") });
        std::fs::write(lab.path("in.melt"), script.collect::<String>())?;
        let program = Cmd::new("lmp").args("-in in.melt -log none -screen none".split(' '));
        let job = Mpi::OpenMpi.run(2, &program);
        let mut variants = vec![
            plain(&lab, "untraced", job.clone(), seconds),
            weft(&lab, "weft, inline", INLINE, job.clone(), seconds),
            weft(&lab, "weft, uprobes", UPROBE, job.clone(), seconds),
            eztrace(&lab, 2, &program, seconds),
            plain(&lab, "perf record", perf(&job), seconds),
        ];
        // The peers differ in their fixed costs, which only the short run shows.
        variants.truncate(if steps > 250 { 2 } else { usize::MAX });
        bench.compare(&format!("lmp melt, 2 ranks, {steps} steps, the whole command"), "s", variants)?;
    }
    Ok(())
}

/// The report's count of hpcc's calls other than polls under the budget, over the true count of the same run.
/// Another run would not do: some of hpcc's loops go on for a fixed time.
fn counted_over_made(lab: &Lab, flags: &[&str]) -> Result<f64> {
    let counter = Workload::new("bench/count_calls.c").library("libcount.so").build();
    let preloaded = format!(r#"LD_PRELOAD="$LD_PRELOAD:{}" exec hpcc"#, counter.display());
    let recorded = Recorded::new(lab, flags, &Mpi::OpenMpi.run(2, Cmd::shell(&preloaded)))?;
    let (report, made) = (lab.report(&recorded.file, &[]), recorded.output.facts("counted"));
    let names: BTreeSet<_> = made.iter().map(|fact| fact.text("counted")).collect();
    let counted: u64 = names.iter().map(|name| report.count(name)).sum();
    Ok(counted as f64 / made.iter().map(|fact| fact.float("count")).sum::<f64>())
}

pub fn hpcc(bench: &Bench) -> Result<()> {
    let lab = Lab::new();
    let example = std::fs::read_to_string("/usr/share/doc/hpcc/examples/_hpccinf.txt")?;
    let job = Mpi::OpenMpi.run(2, Cmd::new("hpcc"));
    for size in [1000, 2000].into_iter().take(if bench.quick { 1 } else { 2 }) {
        let input = example.lines().map(|line| match line.rsplit(' ').next() {
            Some("Ps") => "1 Ps\n".into(),
            Some("Ns") => format!("{size} Ns\n"),
            _ => format!("{line}\n"),
        });
        std::fs::write(lab.path("hpccinf.txt"), input.collect::<String>())?;
        let variants = vec![
            plain(&lab, "untraced", job.clone(), seconds),
            weft(&lab, "weft, inline", INLINE, job.clone(), seconds),
            weft(&lab, "weft, uprobes", UPROBE, job.clone(), seconds),
            eztrace(&lab, 2, &Cmd::new("hpcc"), seconds),
            plain(&lab, "perf record", perf(&job), seconds),
        ];
        bench.compare(&format!("hpcc, 2 ranks, N = {size}, the whole command"), "s", variants)?;
        // The default budget drops only hpcc's polls. With a tenth of it, the other counts are lower bounds.
        let tight = ["--probes", "uprobe", "--budget", "0.5%"];
        let [default, tight] = [counted_over_made(&lab, UPROBE)?, counted_over_made(&lab, &tight)?];
        println!("  calls other than polls, reported / made: {default:.3}; with --budget 0.5%, {tight:.3}");
    }
    Ok(())
}

/// The commands of `--job`.
pub fn jobs(bench: &Bench) -> Result<()> {
    let lab = Lab::new();
    for line in &bench.jobs {
        let job = Mpi::OpenMpi.local(Cmd::shell(line));
        let variants =
            vec![plain(&lab, "untraced", job.clone(), seconds), weft(&lab, "weft", INLINE, job, seconds)];
        bench.compare(&format!("{line}, the whole command"), "s", variants)?;
    }
    Ok(())
}
