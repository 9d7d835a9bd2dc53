//! The three ways into a job, and what the kernel side records.

use std::collections::HashMap;
use std::time::Duration;

use weft_proto::{Kind, State};
use weft_tests::*;

fn hybrid() -> Cmd {
    let program = Workload::new("recording/hybrid.c").mpi(Mpi::OpenMpi).openmp(OpenMp::Gnu).opencl();
    Mpi::OpenMpi.run(2, program.cmd()).env("OMP_WAIT_POLICY", "passive")
}

fn critical() -> Cmd {
    Workload::new("recording/critical.c").openmp(OpenMp::Gnu).cmd()
}

fn assert_hybrid(report: &Report, job: &Output, lane: Lane) {
    report.assert_calls(job, 2);
    report.assert_lane(job, lane);
    assert_eq!(report["quality"]["lost_events"], 0);
    let kernels = report.rows("device_commands").iter().filter(|row| row["kind"] == "kernel");
    assert_eq!(kernels.map(|row| row.int("count")).sum::<u64>(), 80);
    assert_eq!(report.rows("regions").iter().map(|row| row.int("instances")).sum::<u64>(), 80);
    assert_eq!(report.messages(), job.messages());
}

fn a_launched_job_has_its_own_counts(lane: Lane) {
    let lab = Lab::new();
    let run = lab.record(lane, hybrid());
    let report = run.report();
    assert_hybrid(&report, run.output(), lane);
    report.assert_complete();
}

fn a_call_takes_at_most_five_bytes(lane: Lane) {
    const CALLS: u64 = 100_000;
    let lab = Lab::new();
    let flood = Workload::new("recording/flood.c").openmp(OpenMp::Gnu).cmd();
    let run = lab.record(lane, flood.arg(CALLS.to_string()));
    let report = run.report();
    assert_eq!(report.count("uretprobe"), 0, "weft's own system calls are not the program's");
    let (kept, size) = (report.count("GOMP_barrier"), run.path.metadata().unwrap().len());
    println!("{:.2} bytes a call", size as f64 / kept as f64);
    assert!(size <= 5 * kept, "{size} bytes for {kept} calls");
}

on_both_lanes! {
    a_launched_job_has_its_own_counts,
    a_call_takes_at_most_five_bytes,
}

#[test]
fn an_attached_job_has_its_own_counts() {
    let lab = Lab::new();
    let mut job = lab.start(hybrid().env("GATES", "start"));
    job.wait_at_gate("start", 2);
    let mut run = lab.attach(job.pid(), &["--budget", "off"]);
    lab.open_gate("start");
    let output = job.wait().ok();
    run.finish().ok();
    assert_hybrid(&run.report(), &output, Lane::Uprobe);
}

#[test]
fn the_whole_system_includes_a_job_with_its_own_counts() {
    let lab = Lab::new();
    let mut job = lab.start(hybrid().env("GATES", "start"));
    job.wait_at_gate("start", 2);
    let mut run = lab.watch(&["--all", "--budget", "off"]);
    lab.open_gate("start");
    let output = job.wait().ok();
    run.stop();
    assert_hybrid(&run.report(), &output, Lane::Uprobe);
}

#[test]
fn attach_and_all_pick_up_a_later_process_with_a_new_library() {
    for all in [false, true] {
        let lab = Lab::new();
        let runtime = lab.run(Cmd::shell("cp $(gcc -print-file-name=libgomp.so.1) .; pwd")).ok().stdout;
        let later = critical().env("GATES", "start").env("LD_LIBRARY_PATH", runtime.trim());
        let mut parent = lab.start(Cmd::shell("read go; \"$@\"; true").arg("sh").wrap(later));
        let flags = ["--budget", "off"];
        let mut run =
            if all { lab.watch(&["--all", flags[0], flags[1]]) } else { lab.attach(parent.pid(), &flags) };
        parent.send("\n");
        parent.wait_at_gate("start", 1);
        // Nothing pauses a process that weft did not launch, so it gets as long as attaching may take.
        std::thread::sleep(Duration::from_secs(1));
        lab.open_gate("start");
        let output = parent.wait().ok();
        run.stop();
        run.report().assert_calls(&output, 1);
    }
}

#[test]
fn attaching_and_leaving_change_nothing() {
    let lab = Lab::new();
    let mut job = lab.start(hybrid().env("GATES", "start end"));
    job.wait_at_gate("start", 2);
    let mut other = lab.start(critical().args(["plain", "7"]).env("GATES", "start end"));
    other.wait_at_gate("start", 1);
    let pids = format!("{},{}", job.pid(), other.pid());

    let mut run = lab.watch(&["--pid", &pids]);
    lab.open_gate("start");
    job.wait_at_gate("end", 2);
    other.wait_at_gate("end", 1);
    run.stop();

    lab.open_gate("end");
    assert_eq!(job.wait().ok().facts("calls").len(), 2);
    let output = other.wait();
    assert_eq!((output.code, output.stderr.as_str()), (7, ""));
    assert_eq!(output.fact("calls")["calls"]["GOMP_critical_start"], 60);
}

#[test]
fn the_kernel_side_agrees_with_the_kernels_own_account() {
    let lab = Lab::new();
    let run = lab.record_with(&[], Workload::new("recording/threads.c").cmd());
    let (trace, said) = (run.trace(), run.output());
    let definitions = trace.definitions();
    let tid = |thread| u64::from(definitions.threads[thread].tid);
    let (sleeper, waker) = (said.fact("sleeper").int("sleeper"), said.fact("waker").int("waker"));

    let (mut since, mut on_cpu) = (HashMap::new(), HashMap::<u64, u64>::new());
    let (mut woken, mut failures, mut sleeps) = (false, Vec::new(), Vec::new());
    for event in trace.events() {
        match event.kind {
            Kind::ThreadBegin { state: State::Running, .. } => drop(since.insert(event.thread, event.time)),
            Kind::Switch { prev, next, .. } => {
                *on_cpu.entry(tid(prev)).or_default() += since.remove(&prev).map_or(0, |at| event.time - at);
                since.insert(next, event.time);
            }
            Kind::ThreadEnd {} => {
                let ran = since.remove(&event.thread).map_or(0, |at| event.time - at);
                *on_cpu.entry(tid(event.thread)).or_default() += ran;
            }
            Kind::Wake { waker: by, thread, .. } => woken |= (tid(by), tid(thread)) == (waker, sleeper),
            Kind::SyscallExit { function, result } if definitions.functions[function].name == "fchdir" => {
                failures.push(result);
            }
            Kind::Slept { stack, .. } if tid(event.thread) == sleeper => {
                sleeps.push(stack_names(&trace, stack))
            }
            _ => {}
        }
    }
    assert_eq!(said.facts("cpu_ns").len(), 3);
    let unseen = unseen_time(&trace);
    // A thread ran for some part of the time in which the kernel hid its switch.
    let assert_time = |what, seen: f64, unseen: u64, charged: f64| {
        assert_close(what, seen + (charged - seen).clamp(0.0, unseen as f64), charged, 0.03);
    };
    for thread in said.facts("cpu_ns") {
        let tid = thread.int("tid");
        assert_time("a thread's CPU time", on_cpu[&tid] as f64, unseen[&tid], thread.float("cpu_ns"));
    }
    assert!(woken, "no wake-up of {sleeper} by {waker}");
    assert_eq!(failures, [-i64::from(libc::EBADF); 17]);
    assert!(sleeps.iter().any(|names| names.windows(2).any(|pair| pair == ["doze", "main"])), "{sleeps:?}");

    let (report, whole) = (run.report(), said.fact("process_cpu_ns"));
    let process = report.process(whole.int("pid"));
    let unseen = said.facts("cpu_ns").iter().map(|thread| unseen[&thread.int("tid")]).sum();
    assert_time("the process's CPU time", process.float("on_cpu_ns"), unseen, whole.float("process_cpu_ns"));
    assert_eq!(report.counts(whole.int("pid"), "syscall")["fchdir"], 17);
}

#[test]
fn system_calls_can_be_left_out() {
    let lab = Lab::new();
    let run = lab.record_with(&["--syscalls", "off"], critical());
    let report = run.report();
    report.assert_calls(run.output(), 1);
    assert!(report.rows("calls").iter().all(|row| row["api"] != "syscall"));
}

#[test]
fn the_file_holds_the_setting_and_no_other_variable() {
    let lab = Lab::new();
    let job =
        critical().env("OMP_SCHEDULE", "guided").env("LOADEDMODULES", "gcc/12").env("API_TOKEN", "hunter2");
    let cpu = lab.run(Cmd::shell("grep Cpus_allowed_list /proc/self/status | grep -o '[0-9]*$'")).ok().stdout;
    let run = lab.record_with(&[], Cmd::new("taskset").args(["-c", cpu.trim()]).wrap(job));
    let trace = run.trace();
    let definitions = trace.definitions();
    assert!(!format!("{definitions:?}").contains("hunter2"));

    let (_, host) = definitions.hosts.iter().next().unwrap();
    let uname = lab.run(Cmd::new("uname").arg("-nr")).ok().stdout;
    assert_eq!(format!("{} {}\n", host.name, host.kernel), uname);
    assert!(host.cpus.len() >= std::thread::available_parallelism().unwrap().get());

    let (_, process) = definitions.processes.iter().find(|(_, process)| process.name == "critical").unwrap();
    assert_eq!(process.binding, [cpu.trim().parse::<u32>().unwrap()]);
    assert_eq!(
        [&process.variables["OMP_SCHEDULE"], &process.variables["LOADEDMODULES"]],
        ["guided", "gcc/12"]
    );
    let mut modules = process.modules.iter().map(|&id| &definitions.modules[weft_proto::ModuleId(id)]);
    let runtime = modules.find(|module| module.path.contains("libgomp")).unwrap();
    let build_id: String = runtime.build_id.iter().map(|byte| format!("{byte:02x}")).collect();
    let notes = lab.run(Cmd::new("readelf").args(["-n", &runtime.path])).ok().stdout;
    assert!(notes.contains(&format!("Build ID: {build_id}\n")), "{build_id} against {notes}");
}
