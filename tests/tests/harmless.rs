//! Programs that tracers tend to break must behave as they do untraced.

use weft_proto::Outcome;
use weft_tests::*;

fn critical() -> Workload {
    Workload::new("recording/critical.c").openmp(OpenMp::Gnu)
}

fn escapes(how: &str) -> Cmd {
    Mpi::OpenMpi.run(1, Workload::new("recording/escapes.cpp").mpi(Mpi::OpenMpi).cmd().arg(how))
}

/// Every call is counted, and the ones after an escape are neither inside it nor stretched by it.
fn assert_escapes(run: &Recording, job: &Output, how: &str) {
    run.report().assert_calls(job, 1);
    let calls = calls_in(&run.trace());
    assert!(calls.iter().filter(|call| call.name == "MPI_Barrier").all(|call| call.depth == 0), "{how}");
    let mut sends = calls.iter().filter(|call| call.name == "MPI_Send");
    assert!(sends.all(|call| call.outcome != Outcome::Returned), "{how}: a return that never happened");
}

fn allocators_and_sanitizers_start(lane: Lane) {
    let lab = Lab::new();
    for job in [
        critical().cmd().env("LD_PRELOAD", "libjemalloc.so.2"),
        critical().flags(["-Wl,--no-as-needed", "-l:libjemalloc.so.2"]).cmd(),
        critical().flags(["-fsanitize=address"]).cmd().env("ASAN_OPTIONS", "exitcode=42"),
        // TSan cannot see libgomp's own synchronisation, and needs a layout that wide ASLR can break.
        Cmd::new("setarch")
            .arg("-R")
            .wrap(critical().flags(["-fsanitize=thread"]).cmd().env("TSAN_OPTIONS", "report_bugs=0")),
    ] {
        let run = lab.record(lane, job);
        run.report().assert_calls(run.output(), 1);
    }
}

fn loader_variables_are_added_to(lane: Lane) {
    let lab = Lab::new();
    let job = Cmd::shell("grep -c libjemalloc /proc/self/maps; echo $ASAN_OPTIONS");
    let run = lab.record(lane, job.env("LD_PRELOAD", "libjemalloc.so.2").env("ASAN_OPTIONS", "exitcode=42"));
    assert!(run.output().stdout.contains("exitcode=42"), "{}", run.output());
}

fn exceptions_longjmp_and_fibres_pass_through_calls(lane: Lane) {
    let lab = Lab::new();
    for how in ["throw", "longjmp", "fibre"] {
        let run = lab.record(lane, escapes(how));
        assert_escapes(&run, run.output(), how);
    }
}

fn a_seccomp_allow_list_is_survived(lane: Lane) {
    let lab = Lab::new();
    let run = lab.record(lane, critical().cmd().arg("seccomp"));
    run.report().assert_calls(run.output(), 1);
}

fn a_forked_child_is_recorded(lane: Lane) {
    let lab = Lab::new();
    let run = lab.record(lane, critical().cmd().arg("fork"));
    run.report().assert_calls(run.output(), 2);
}

fn an_overflowing_ring_counts_what_it_loses(lane: Lane) {
    let made: u64 = 300_000;
    let lab = Lab::new();
    let flood = Workload::new("recording/flood.c").openmp(OpenMp::Gnu).cmd().arg(made.to_string());
    // A ring is a file, so this keeps it small.
    let flood = Cmd::new("prlimit").arg("--fsize=500000").wrap(flood);
    let flags = [&lane.flags()[..], &["--syscalls", "off"]].concat();
    let mut run = lab.launch(&flags, flood.env("GATES", "start middle"));
    run.recorder.wait_at_gate("start", 1);
    run.recorder.signal(libc::SIGSTOP);
    lab.open_gate("start");
    run.recorder.wait_at_gate("middle", 1);
    run.recorder.signal(libc::SIGCONT);
    lab.open_gate("middle");
    run.finish().ok();

    let report = run.report();
    let calls = calls_in(&run.trace());
    // A call is two records.
    let records = |call: &Call| if call.outcome == Outcome::Returned { 2 } else { 1 };
    let kept: u64 = calls.iter().filter(|call| call.name == "GOMP_barrier").map(records).sum();
    let lost = report["quality"].int("lost_events");
    println!("made {}, kept {kept}, lost {lost}", 2 * made);
    assert!(kept < 2 * made && report["quality"]["complete"] == false, "the ring did not overflow");
    // Uprobes share the kernel's ring with the scheduler's and interrupts' records, which are lost with them.
    let others = if lane == Lane::Inline { 0 } else { lost / 10 };
    assert!((2 * made..=2 * made + others).contains(&(kept + lost)));
    let waits = report.rows("waits").iter().map(|row| row.int("total_ns"));
    assert_eq!(waits.sum::<u64>(), 0, "a lone thread waits for nobody: {:#}", report["findings"]);
}

on_both_lanes! {
    allocators_and_sanitizers_start,
    loader_variables_are_added_to,
    exceptions_longjmp_and_fibres_pass_through_calls,
    a_seccomp_allow_list_is_survived,
    a_forked_child_is_recorded,
    an_overflowing_ring_counts_what_it_loses,
}

#[test]
fn attaching_survives_escapes_and_seccomp() {
    let lab = Lab::new();
    let attach = |job: Cmd| {
        let mut job = lab.start(job.env("GATES", "start"));
        job.wait_at_gate("start", 1);
        let mut run = lab.attach(job.pid(), &["--budget", "off"]);
        lab.open_gate("start");
        let output = job.wait().ok();
        lab.close_gate("start");
        run.finish().ok();
        (run, output)
    };
    for how in ["throw", "fibre"] {
        let (run, output) = attach(escapes(how));
        assert_escapes(&run, &output, how);
    }
    let (run, output) = attach(critical().cmd().arg("seccomp"));
    run.report().assert_calls(&output, 1);
}

#[test]
fn a_child_forked_while_attached_is_recorded() {
    let lab = Lab::new();
    let mut job = lab.start(critical().cmd().arg("fork").env("GATES", "start forked"));
    job.wait_at_gate("start", 1);
    let mut run = lab.attach(job.pid(), &["--budget", "off"]);
    lab.open_gate("start");
    job.wait_at_gate("forked", 2);
    // Nothing pauses the child while it gets probes of its own. The report names that gap.
    std::thread::sleep(std::time::Duration::from_secs(1));
    lab.open_gate("forked");
    let output = job.wait().ok();
    run.finish().ok();
    run.report().assert_calls(&output, 2);
}
