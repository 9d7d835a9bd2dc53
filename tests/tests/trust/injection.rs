//! `--pid --inject`.

use std::time::Duration;

use weft_proto::{Lane as Recorded, Timing};

use super::*;

fn has_library(job: &Running) -> bool {
    std::fs::read_to_string(format!("/proc/{}/maps", job.pid())).unwrap().contains("libweft-inline")
}

#[test]
fn a_running_job_gets_the_inline_lane() {
    for mpi in Mpi::DEBIAN {
        let lab = Lab::new();
        let program = Workload::new("recording/hybrid.c").mpi(mpi).openmp(OpenMp::Gnu).opencl();
        let mut job =
            lab.start(mpi.run(2, program.cmd()).env("OMP_WAIT_POLICY", "passive").env("GATES", "start"));
        let ranks = job.wait_at_gate("start", 2);
        let mut run = lab.attach(job.pid(), &INJECT);
        lab.open_gate("start");
        job.wait().ok();
        let said = run.finish().ok();

        let trace = run.trace();
        assert!(ranks.iter().all(|&pid| lane_of(&trace, pid) == Recorded::Inline), "{said}");
        for name in ["clEnqueueNDRangeKernel", "MPI_Send", "MPI_Wait", "GOMP_parallel"] {
            assert_eq!(count(&trace, name), 80, "{name}");
        }
        assert_eq!((count(&trace, "GOMP_barrier"), count(&trace, "MPI_Barrier")), (160, 20));
        assert_eq!(timings(&trace).len(), 160);
        assert_eq!(trace.definitions().thinnings, []);
    }
}

#[test]
fn idle_ranks_are_said_to_lack_the_library_and_their_launcher_is_not() {
    let (lab, mpi) = (Lab::new(), Mpi::OpenMpi);
    let program = Workload::new("recording/hybrid.c").mpi(mpi).openmp(OpenMp::Gnu).opencl();
    let mut job =
        lab.start(mpi.run(2, program.cmd()).env("OMP_WAIT_POLICY", "passive").env("GATES", "start"));
    let ranks = job.wait_at_gate("start", 2);
    let said = lab.attach(job.pid(), &INJECT).stop();
    let is_named = |pid| said.stderr.contains(&format!("(pid {pid}) was not injected"));
    assert_eq!([ranks[0], ranks[1], job.pid()].map(is_named), [true, true, false], "{said}");
    lab.open_gate("start");
    job.wait().ok();
}

fn timings(trace: &Trace) -> Vec<Timing> {
    let timing = |kind| if let Kind::Executed { timing, .. } = kind { Some(timing) } else { None };
    trace.events().filter_map(|event| timing(event.kind)).collect()
}

#[test]
fn device_commands_get_callback_times() {
    let lab = Lab::new();
    let mut job = lab.start(Workload::new("trust/kernels.c").opencl().cmd().env("GATES", "start"));
    job.wait_at_gate("start", 1);
    let mut run = lab.attach(job.pid(), &INJECT);
    lab.open_gate("start");
    job.wait().ok();
    run.finish().ok();
    assert_eq!(timings(&run.trace()), [Timing::Callback; 6]);
}

#[test]
fn it_leaves_no_patch_and_attaches_again_however_the_program_is_linked() {
    let linkings: [(OpenMp, &[&str]); 3] = [
        (OpenMp::Gnu, &["-Wl,-z,lazy"]),
        (OpenMp::Gnu, &["-fno-plt", "-Wl,-z,now,-z,relro,-z,noseparate-code"]),
        (OpenMp::Llvm, &[]),
    ];
    for (runtime, flags) in linkings {
        let lab = Lab::new();
        let program = Workload::new("trust/puppet.c").openmp(runtime).flags(flags.iter().copied());
        let mut job = start(&lab, program.cmd().env("OMP_WAIT_POLICY", "passive"));
        let fork = if runtime == OpenMp::Gnu { "GOMP_parallel" } else { "__kmpc_fork_call" };
        for _ in 0..2 {
            let mut run = lab.attach(job.pid(), &INJECT);
            job.ask("regions 50");
            assert_eq!(job.value("untouched 0"), 0);
            let said = run.stop();
            let trace = run.trace();
            assert_eq!((lane_of(&trace, job.pid()), count(&trace, fork)), (Recorded::Inline, 50), "{said}");
            assert_left_untouched(&mut job);
        }
        job.wait().ok();
    }
}

#[test]
fn calls_that_race_with_the_injection_count_once() {
    let lab = Lab::new();
    let mut job = start(&lab, puppet());
    // Binds the function, which the threads would otherwise race to do.
    job.ask("barriers 1");
    let mut run = lab.attach(job.pid(), &INJECT);
    let made = job.value("race 4000");
    run.stop();
    let trace = run.trace();
    assert_eq!((lane_of(&trace, job.pid()), count(&trace, "GOMP_barrier")), (Recorded::Inline, made));
    job.wait().ok();
}

#[test]
fn it_never_happens_without_the_flag() {
    let lab = Lab::new();
    let mut job = start(&lab, puppet());
    let mut run = lab.attach(job.pid(), &["--budget", "off"]);
    job.ask("barriers 10");
    run.stop();
    assert_eq!(lane_of(&run.trace(), job.pid()), Recorded::Uprobe);
    assert!(!has_library(&job));
}

#[test]
fn it_times_out_harmlessly_and_uprobes_carry_on() {
    let lab = Lab::new();
    let mut job = start(&lab, puppet());
    let mut run = lab.attach(job.pid(), &INJECT);
    wait_until("the injection times out", || {
        std::thread::sleep(Duration::from_millis(200));
        Trace::open(&[&run.path]).is_ok_and(|trace| !trace.definitions().notices.is_empty())
    });
    job.ask("barriers 10");
    let said = run.stop();
    assert!(said.stderr.contains("was not injected: it called no traced function in"), "{said}");
    let trace = run.trace();
    assert_eq!((lane_of(&trace, job.pid()), count(&trace, "GOMP_barrier")), (Recorded::Uprobe, 10));
    assert_left_untouched(&mut job);
    assert!(!has_library(&job));
    job.wait().ok();
}

#[track_caller]
fn assert_left_alone(lab: &Lab, mut job: Running, reason: &str) {
    let mut run = lab.attach(job.pid(), &INJECT);
    job.ask("barriers 10");
    let said = run.stop();
    assert!(
        said.stderr.lines().any(|line| line.contains("was not injected") && line.contains(reason)),
        "{said}"
    );
    assert_eq!(count(&run.trace(), "GOMP_barrier"), 10, "{reason}");
    assert!(!has_library(&job));
    job.wait().ok();
}

#[test]
fn unsafe_processes_are_left_to_uprobes_with_the_reason() {
    let lab = Lab::new();
    let mut confined = start(&lab, puppet());
    confined.ask("confine 0");
    assert_left_alone(&lab, confined, "seccomp");

    assert_left_alone(&lab, start(&lab, puppet_program().flags(["-static"]).cmd()), "statically");

    // The C library of another maker is one that does not say it is GNU's.
    let disguise =
        "sed s/gnu_get_libc_version/any_get_libc_version/ $(gcc -print-file-name=libc.so.6) > libc.so.6";
    lab.run(Cmd::shell(disguise)).ok();
    assert_left_alone(&lab, start(&lab, puppet().env("LD_LIBRARY_PATH", lab.path(""))), "glibc");

    let hide = "mount -t tmpfs none /var/cache; exec \"$@\"";
    let contained = Cmd::new("unshare").args(["--mount", "sh", "-ec", hide, "sh"]).wrap(puppet());
    assert_left_alone(&lab, start(&lab, contained), "container");
}

#[test]
fn a_killed_recorder_leaves_a_program_that_runs_and_can_be_injected_again() {
    let lab = Lab::new();
    let kill = |mut run: Recording| {
        run.recorder.signal(libc::SIGKILL);
        run.finish();
    };
    for (is_root, cycles) in [(true, 2), (false, 30)] {
        let user = |command: Cmd| if is_root { command } else { command.unprivileged() };
        let recorder = |weft| user(in_own_folder(&lab, weft));
        let mut job = start(&lab, user(puppet()));

        // With its trampolines set, and nobody to report to.
        kill(attach_as(&lab, &job, &INJECT, recorder));
        assert_left_untouched(&mut job);

        // With the library in.
        let begun = std::time::Instant::now();
        let run = attach_as(&lab, &job, &INJECT, recorder);
        job.ask("regions 1");
        let start_up = begun.elapsed().min(Duration::from_secs(1));
        kill(run);

        // At moments spread over its start, which ends with the injection.
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..cycles {
            job.busy_during(0, |job| {
                let run = lab.start_recorder(&["--pid", &job.pid().to_string(), "--inject"], recorder);
                std::thread::sleep(start_up.mul_f64(0.3 + random.f64()));
                kill(run);
            });
        }

        let mut run = attach_as(&lab, &job, &INJECT, recorder);
        job.ask("regions 50");
        let said = run.stop();
        let trace = run.trace();
        assert_eq!(
            (lane_of(&trace, job.pid()), count(&trace, "GOMP_parallel")),
            (Recorded::Inline, 50),
            "{said}"
        );
        assert_left_untouched(&mut job);
        job.wait().ok();
    }
}

#[test]
fn a_kill_at_each_write_into_the_program_does_no_harm() {
    let lab = Lab::new();
    for write in 1.. {
        // A new one each time, since a second injection writes less.
        let mut job = start(&lab, puppet().unprivileged());
        job.ask("regions 1");
        let rule = format!("inject=pwrite64:signal=KILL:when={write}");
        let strace =
            Cmd::new("strace").args(["-fqq", "-o", "/dev/null", "-e", "trace=pwrite64", "-e", &rule]);
        let flags = ["--pid", &job.pid().to_string(), "--inject", "--duration", "1ms"];
        let said =
            lab.start_recorder(&flags, |weft| strace.wrap(in_own_folder(&lab, weft)).unprivileged()).finish();
        job.ask("regions 5\nbarriers 5");
        job.wait().ok();
        if said.code == 0 {
            return assert!(write > 8, "only {write} writes were seen: {said}");
        }
        assert_eq!(said.code, 128 + libc::SIGKILL, "{said}");
    }
}

#[test]
fn a_stalled_recorder_holds_the_program_up_once_and_counts_what_it_loses() {
    const MADE: u64 = 1_200_000;
    let lab = Lab::new();
    let mut job = start(&lab, puppet().unprivileged());
    let mut run = attach_as(&lab, &job, &INJECT, Cmd::unprivileged);
    run.recorder.signal(libc::SIGSTOP);
    job.ask(&format!("barriers {MADE}"));
    run.recorder.signal(libc::SIGCONT);
    job.wait().ok();
    run.finish().ok();
    let trace = run.trace();
    let (mut kept, mut lost) = (0, 0);
    for event in trace.events() {
        match event.kind {
            Kind::Enter { .. } | Kind::Exit { outcome: weft_proto::Outcome::Returned, .. } => kept += 1,
            Kind::Lost { count, .. } if event.thread.is_some() => lost += count,
            _ => {}
        }
    }
    assert!(lost > 0 && kept + lost == 2 * MADE, "{kept} kept, {lost} lost");
}
