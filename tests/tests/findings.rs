//! Real programs with one planted fault each, and their balanced twins.

use std::collections::BTreeMap;

use serde_json::Value;
use weft_tests::{Cmd, Fields, Lab, Lane, Mpi, OpenMp, Recording, Workload, assert_close};

fn mpi_program() -> Workload {
    Workload::new("planted_mpi.c").mpi(Mpi::OpenMpi).flags(["-pthread"])
}

fn on_ranks(ranks: u32, program: Cmd) -> Cmd {
    Mpi::OpenMpi.launcher(ranks).args(["--bind-to", "none"]).wrap(program)
}

fn job(mode: &str, twin: bool) -> Cmd {
    let arguments = [mode].into_iter().chain(twin.then_some("twin"));
    match mode {
        "kernel" => {
            on_ranks(2, Workload::new("planted_cl.c").mpi(Mpi::OpenMpi).opencl().cmd().args(arguments))
        }
        "chain" if !twin => on_ranks(3, mpi_program().cmd().args(arguments)),
        _ if mode.starts_with("omp") => Workload::new("planted_omp.c")
            .openmp(OpenMp::Gnu)
            .cmd()
            .args(arguments)
            .env("OMP_PROC_BIND", "true"),
        _ => on_ranks(2, mpi_program().cmd().args(arguments)),
    }
}

/// By the program's own clock: how long the second waited for the first, and either for the other.
fn own_account(run: &Recording) -> (f64, f64) {
    let mut steps: BTreeMap<u64, [f64; 2]> = BTreeMap::new();
    for fact in run.output().facts("arrived") {
        steps.entry(fact.int("step")).or_default()[fact.int("who").min(1) as usize] =
            fact.int("arrived") as f64;
    }
    assert!(!steps.is_empty());
    let gaps = steps.values().map(|[first, second]| first - second);
    (gaps.clone().map(|gap| gap.max(0.0)).sum(), gaps.map(f64::abs).sum())
}

/// Before an OpenMP program's first step and after its last: serial time that its own clock cannot see.
fn outside_steps(run: &Recording) -> f64 {
    let trace = run.trace();
    let definitions = trace.definitions();
    let ours = |thread| definitions.processes[definitions.process_of(thread)].name.starts_with("planted");
    let times = Vec::from_iter(trace.events().filter(|event| ours(event.thread)).map(|event| event.time));
    let own = run.output().fact("started");
    (own.int("started").saturating_sub(times[0]) + times[times.len() - 1].saturating_sub(own.int("ended")))
        as f64
}

/// By the kernel's account in the program: how long its threads waited for a CPU.
fn own_delay(run: &Recording) -> f64 {
    run.output().facts("delayed").iter().map(|fact| fact.float("delayed")).sum()
}

/// The first finding's first cause has this kind and name.
#[track_caller]
fn assert_names(run: &Recording, kind: &str, name: &str) -> Value {
    let top = run.report()["findings"][0].clone();
    let cause = &top["causes"][0];
    let named = cause["kind"] == kind
        && (cause["function"] == name || cause["process"] == name)
        && cause["rank"] != 1;
    assert!(named && top["gain_ns"].as_u64() > Some(0), "expected {kind} {name}:\n{}", run.text());
    top
}

/// No finding passes 5% of the run, beyond what the twin itself measured that the machine did to it.
fn assert_twin_is_quiet(lab: &Lab, mode: &str) {
    let run = lab.record(Lane::Inline, job(mode, true));
    let (report, (_, uneven)) = (run.report(), own_account(&run));
    // In this twin the two marks are not at one place.
    let uneven = if mode == "omp_contention" { 0.0 } else { uneven };
    let allowed = 0.05 * report.float("duration_ns") + uneven + own_delay(&run);
    for finding in report.rows("findings") {
        let serial = if finding["kind"] == "omp_idle" { outside_steps(&run) } else { 0.0 };
        assert!(finding.float("cost_ns") <= allowed + serial, "{allowed} + {serial} ns:\n{}", run.text());
    }
}

fn wait_state(kind: &str, lane: Lane) {
    let lab = Lab::new();
    let run = lab.record(lane, job(kind, false));
    let report = run.report();
    // A rank that runs ahead while the other is kept from its CPU turns a late sender into a wrong order.
    let alike = |row: &&Value| row["kind"] == kind || kind == "late_sender" && row["kind"] == "wrong_order";
    let waited: u64 = report.rows("waits").iter().filter(alike).map(|row| row.int("total_ns")).sum();
    let (one_way, both_ways) = own_account(&run);
    let one_way = one_way + if kind == "omp_idle" { outside_steps(&run) } else { 0.0 };
    let mutual = ["wait_at_nxn", "wait_at_barrier", "wait_at_finalize", "omp_barrier"].contains(&kind);
    let own = if mutual { both_ways } else { one_way };
    // A worker stays idle after the fork until it gets its CPU.
    let woken_late = if kind == "omp_idle" { own_delay(&run) } else { 0.0 };
    assert_close(kind, waited as f64, (waited as f64).clamp(own, own + woken_late), 0.05);
    let top = assert_names(&run, "compute", "rebuild_tables");
    assert!(top["site"]["line"].is_u64() && top["site"].text("file").contains("planted"), "{top}");
    if lane == Lane::Inline {
        assert_twin_is_quiet(&lab, kind);
    }
}

macro_rules! wait_states {
    ($($kind:ident),*) => {$(
        #[test]
        fn $kind() {
            wait_state(stringify!($kind), Lane::Inline);
        }
    )*};
}

wait_states!(
    late_sender,
    wrong_order,
    late_receiver,
    early_reduce,
    late_broadcast,
    wait_at_nxn,
    wait_at_barrier,
    early_scan,
    wait_at_finalize,
    omp_barrier,
    omp_idle,
    omp_contention,
    omp_task_wait
);

#[test]
fn uprobes_give_the_same_answer() {
    wait_state("late_sender", Lane::Uprobe);
}

fn planted(mode: &str, kind: &str, name: &str) {
    let lab = Lab::new();
    assert_names(&lab.record(Lane::Inline, job(mode, false)), kind, name);
    assert_twin_is_quiet(&lab, mode);
}

#[test]
fn a_chain_leads_to_its_first_rank() {
    // Ranks that outnumber the cores yield without end, and recording that can keep rank 0 from its CPU for longer than
    // the planted delay.
    let (lab, flags) = (Lab::new(), [&Lane::Inline.flags()[..], &["--syscalls", "off"]].concat());
    assert_names(&lab.record_with(&flags, job("chain", false)), "compute", "rebuild_tables");
    assert_twin_is_quiet(&lab, "chain");
}

#[test]
fn slow_input_is_named() {
    // The read is from a pipe, whose writer sleeps.
    planted("io", "blocked", "clock_nanosleep");
}

#[test]
fn a_sleep_is_named() {
    planted("sleep", "blocked", "clock_nanosleep");
}

#[test]
fn a_slow_kernel_is_named() {
    planted("kernel", "device", "crawl");
}

#[test]
fn a_cpu_hog_is_named() {
    let lab = Lab::new();
    let hog = lab.start(Mpi::OpenMpi.local(mpi_program().named("hog").cmd().arg("hog")));
    hog.wait_for("ready");
    assert_names(&lab.record(Lane::Inline, job("shared", false)), "preempted", "hog");
    drop(hog);
    assert_twin_is_quiet(&lab, "shared");
}

#[test]
fn a_periodic_daemon_is_ranked_with_its_period() {
    let lab = Lab::new();
    let daemon = lab.start(mpi_program().named("daemon").cmd().arg("daemon"));
    daemon.wait_for("ready");
    let mut run = lab.watch(&["--all", "--duration", "1s"]);
    run.finish().ok();
    let report = run.report();
    let row = report
        .rows("noise")
        .iter()
        .find(|row| row["pid"] == daemon.pid())
        .unwrap_or_else(|| panic!("{}", run.text()));
    assert_close("period", row.float("period_ns"), 20e6, 0.05);
    assert_close("share of its CPU", row.float("total_ns") / report.float("duration_ns"), 0.1, 0.5);
    assert!(row.int("longest_ns") >= 1_000_000, "{row}");
}

#[test]
fn the_command_guards_its_files() {
    let lab = Lab::new();
    let mut trace = weft_proto::Builder::default();
    let thread = trace.process("evil\x1b[2J", None);
    trace.event(1000, thread, weft_proto::Kind::ThreadEnd {});
    std::fs::write(lab.path("run.weft"), trace.to_bytes()).unwrap();
    std::fs::write(lab.path("bad.toml"), "[[rule]]\nkind = 'io_stall'\ncondition = 'cots > 1'\n").unwrap();
    let report = |flags: &[&str]| lab.run(Cmd::weft(["report", "run.weft"]).args(flags));
    assert!(report(&[]).ok().stdout.contains("evil\\u{1b}[2J"));
    for name in ["out.txt", "out.json", "out.html", "out.txt", "out.json", "out.html"] {
        report(&["-o", name]).ok();
    }
    for (flags, cause) in [
        (["-o", "run.weft"], "exists"),
        (["--rules", "bad.toml"], "line 3"),
        (["--rules", "none.toml"], "cannot read"),
    ] {
        let output = report(&flags);
        assert!(output.code == 1 && output.stderr.contains(cause), "{output}");
    }
}
