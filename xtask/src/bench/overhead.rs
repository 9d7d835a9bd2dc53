//! What recording costs a job, beside what the other tracers cost it. weft runs with its defaults, on the
//! same cores as the job.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use weft_proto::{Api, Kind, Trace};
use weft_tests::{Cmd, Fields, Lab, Mpi, OpenMp, Output, Workload};

use super::measure::Samples;
use super::{Bench, Variant};

const PATIENCE: Duration = Duration::from_secs(600);
const INLINE: &[&str] = &[];
const UPROBE: &[&str] = &["--probes", "uprobe"];
const EVERY_UPROBE: &[&str] = &["--probes", "uprobe", "--budget", "off"];

/// A finished recording.
struct Recorded {
    output: Output,
    trace: Trace,
    file: std::path::PathBuf,
}

impl Recorded {
    fn new(lab: &Lab, flags: &[&str], job: &Cmd) -> Result<Self> {
        let file = lab.fresh_path("weft");
        let record = Cmd::weft(["record", "-o"]).arg(&file).args(flags).arg("--").wrap(job);
        let output = lab.run(record.timeout(PATIENCE)).ok();
        let trace = Trace::open(&[&file])?;
        if let lost @ 1.. = trace.files()[0].lost_events {
            println!(
                "weft {} LOST {lost} events in the next comparison, so its figure is too low",
                flags.join(" ")
            );
        }
        Ok(Self { output, trace, file })
    }

    /// How many events it has, and how many MPI calls.
    fn counts(&self) -> (f64, f64) {
        let is_mpi = |function| self.trace.definitions().functions[function].api() == Api::Mpi;
        self.trace.events().fold((0.0, 0.0), |(events, calls), event| match event.kind {
            Kind::Enter { function, .. } if is_mpi(function) => (events + 1.0, calls + 1.0),
            Kind::Polls { count, .. } => (events + 1.0, calls + count as f64),
            _ => (events + 1.0, calls),
        })
    }

    fn bytes_a_call(&self) -> f64 {
        self.trace.files()[0].size as f64 / self.counts().1
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.file);
    }
}

fn own_figure(output: &Output) -> f64 {
    output.facts("ns")[0].float("ns")
}

fn seconds(output: &Output) -> f64 {
    output.elapsed.as_secs_f64()
}

fn untraced<'a>(lab: &'a Lab, name: &str, job: Cmd, figure: fn(&Output) -> f64) -> Variant<'a> {
    Variant::new(name, move || Ok(figure(&lab.run(job.clone().timeout(PATIENCE)).ok())))
}

fn weft<'a>(
    lab: &'a Lab,
    name: &str,
    flags: &'a [&str],
    job: Cmd,
    figure: fn(&Output) -> f64,
) -> Variant<'a> {
    Variant::new(name, move || Ok(figure(&Recorded::new(lab, flags, &job)?.output)))
}

fn perf(job: &Cmd) -> Cmd {
    Cmd::new("perf")
        .args("record -q -N -B -e cpu-clock -F 199 --call-graph dwarf -o perf.data --".split(' '))
        .wrap(job)
}

fn eztrace(ranks: u32, program: &Cmd) -> Cmd {
    // It will not write over an earlier trace.
    let job =
        Mpi::OpenMpi.run(ranks, Cmd::new("eztrace").args(["-t", "openmpi", "-o", "eztrace"]).wrap(program));
    Cmd::shell(r#"rm -rf eztrace; mkdir eztrace; exec "$@""#).arg("sh").wrap(job)
}

fn folder_bytes(path: &Path) -> u64 {
    match path.read_dir() {
        Ok(entries) => entries.flatten().map(|entry| folder_bytes(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |file| file.len()),
    }
}

fn print_added(samples: &[Samples], peer: &str) {
    let [ours, theirs] = [1, 2].map(|index| samples[index].with(&samples[0], |traced, plain| traced - plain));
    println!("  added ns: weft {ours}, {peer} {theirs}; weft / {peer} {}", ours.with(&theirs, |a, b| a / b));
}

pub fn mpi(bench: &Bench) -> Result<()> {
    let lab = Lab::new();
    let rounds: u32 = if bench.quick { 100_000 } else { 1_000_000 };
    let program =
        |rounds: u32| Workload::new("bench/messages.c").mpi(Mpi::OpenMpi).cmd().arg(rounds.to_string());
    for (ranks, title) in [(2, "Ping-pong, 2 ranks"), (1, "Messages to itself, 1 rank")] {
        let job = Mpi::OpenMpi.run(ranks, program(rounds));
        let variants = vec![
            untraced(&lab, "untraced", job.clone(), own_figure),
            weft(&lab, "weft, inline", INLINE, job.clone(), own_figure),
            untraced(&lab, "EZTrace", eztrace(ranks, &program(rounds)), own_figure),
            weft(
                &lab,
                "weft, every uprobe",
                EVERY_UPROBE,
                Mpi::OpenMpi.run(ranks, program(rounds / 20)),
                own_figure,
            ),
            untraced(&lab, "perf record", perf(&job), own_figure),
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
        untraced(&lab, "untraced", job.clone(), own_figure),
        weft(&lab, "weft, inline", INLINE, job.clone(), own_figure),
        weft(&lab, "weft, --syscalls off", &["--syscalls", "off"], job.clone(), own_figure),
        weft(&lab, "weft, uprobes", UPROBE, job.clone(), own_figure),
        untraced(&lab, "perf record", perf(&job), own_figure),
    ];
    bench.compare("Empty region, 2 threads", "ns", variants).map(drop)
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
        untraced(&lab, "untraced", job.clone(), own_figure),
        weft(&lab, "weft, inline", INLINE, job.clone(), own_figure),
        untraced(&lab, "LTTng-UST", home(Cmd::shell(session).arg("sh").wrap(preloaded)), own_figure),
        weft(&lab, "weft, --syscalls off", &["--syscalls", "off"], job.clone(), own_figure),
    ];
    print_added(&bench.compare("Kernel launch with device times", "ns", variants)?, "LTTng-UST");
    Ok(())
}

pub fn lammps(bench: &Bench) -> Result<()> {
    let lab = Lab::new();
    let example = std::fs::read_to_string("/usr/share/lammps/examples/melt/in.melt")?;
    for steps in [250, 5000].into_iter().take(if bench.quick { 1 } else { 2 }) {
        let script = example
            .lines()
            .map(|line| if line.starts_with("run") { format!("run {steps}\n") } else { format!("{line}\n") });
        std::fs::write(lab.path("in.melt"), script.collect::<String>())?;
        let program = Cmd::new("lmp").args("-in in.melt -log none -screen none".split(' '));
        let job = Mpi::OpenMpi.run(2, &program);
        let variants = vec![
            untraced(&lab, "untraced", job.clone(), seconds),
            weft(&lab, "weft, inline", INLINE, job.clone(), seconds),
            weft(&lab, "weft, uprobes", UPROBE, job.clone(), seconds),
            untraced(&lab, "EZTrace", eztrace(2, &program), seconds),
            untraced(&lab, "perf record", perf(&job), seconds),
        ];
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
            untraced(&lab, "untraced", job.clone(), seconds),
            weft(&lab, "weft, inline", INLINE, job.clone(), seconds),
            weft(&lab, "weft, uprobes", UPROBE, job.clone(), seconds),
            untraced(&lab, "EZTrace", eztrace(2, &Cmd::new("hpcc")), seconds),
            untraced(&lab, "perf record", perf(&job), seconds),
        ];
        bench.compare(&format!("hpcc, 2 ranks, N = {size}, the whole command"), "s", variants)?;
        // The default budget drops only hpcc's polls. A tenth of it has the other calls estimated too.
        let tight = ["--probes", "uprobe", "--budget", "0.5%"];
        let [default, tight] = [counted_over_made(&lab, UPROBE)?, counted_over_made(&lab, &tight)?];
        println!("  calls other than polls, reported / made: {default:.3}; with --budget 0.5%, {tight:.3}");
    }
    Ok(())
}

/// A process's CPU seconds and peak megabytes, from the text of its `schedstat` and `status`.
fn usage(text: &str) -> Option<(f64, f64)> {
    let number = |line: &str| line.split_whitespace().next()?.parse::<f64>().ok();
    let peak = text.lines().find_map(|line| number(line.strip_prefix("VmHWM:")?));
    Some((text.lines().find_map(number)? / 1e9, peak? * 1024.0 / 1e6))
}

pub fn recorder(bench: &Bench) -> Result<()> {
    let lab = Lab::new();
    let peaks = RefCell::new(Vec::new());
    let busy = |rounds: u32| {
        let (lab, peaks) = (&lab, &peaks);
        let job = Mpi::OpenMpi
            .run(2, Workload::new("bench/messages.c").mpi(Mpi::OpenMpi).cmd().arg(rounds.to_string()));
        let job = Cmd::shell(r#""$@" >/dev/null && cat /proc/$PPID/schedstat /proc/$PPID/status"#)
            .arg("sh")
            .wrap(job);
        Variant::new(format!("{} million calls", f64::from(rounds) * 4e-6), move || {
            let recorded = Recorded::new(lab, INLINE, &job)?;
            let (cpu, peak) = usage(&recorded.output.stdout).context("the recorder's usage is unreadable")?;
            peaks.borrow_mut().push((rounds, peak));
            Ok(recorded.counts().0 / cpu / 1e6)
        })
    };
    let lengths = if bench.quick { [100_000, 1_000_000] } else { [1_000_000, 10_000_000] };
    bench.compare(
        "Draining a ping-pong, start-up included",
        "million events a CPU second",
        lengths.map(busy).into(),
    )?;
    for length in lengths {
        let peaks = Samples(
            peaks.borrow().iter().filter(|(rounds, _)| *rounds == length).map(|(_, peak)| *peak).collect(),
        );
        println!("  peak MB at {} million calls: {peaks}", f64::from(length) * 4e-6);
    }
    let idle = Variant::new("--all", || {
        let mut recording = lab.watch(&["--all"]);
        let cpu = || {
            let read = |file| std::fs::read_to_string(format!("/proc/{}/{file}", recording.recorder.pid()));
            usage(&(read("schedstat")? + &read("status")?))
                .map(|(cpu, _)| cpu)
                .context("the recorder's usage is unreadable")
        };
        let (before, span) = (cpu()?, Duration::from_secs(if bench.quick { 1 } else { 4 }));
        std::thread::sleep(span);
        let share = (cpu()? - before) / span.as_secs_f64();
        recording.stop().ok();
        Ok(share * 100.0)
    });
    bench.compare("An idle machine", "% of a core", vec![idle]).map(drop)
}
