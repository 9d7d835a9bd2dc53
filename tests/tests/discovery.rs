//! Finding the code to trace, wherever and whenever a process loads it.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use weft_proto::Kind;
use weft_tests::*;

fn critical() -> Workload {
    Workload::new("recording/critical.c").openmp(OpenMp::Gnu)
}

fn host() -> Cmd {
    Workload::new("recording/host.c").cmd()
}

fn libgomp(lab: &Lab) -> PathBuf {
    lab.run(Cmd::new("gcc").arg("-print-file-name=libgomp.so.1")).ok().stdout.trim().into()
}

/// Copies a file with libgomp's name replaced inside it, as wheel builders do.
fn copy_renamed(lab: &Lab, from: PathBuf, to: &str) -> PathBuf {
    let (old, new) = (b"libgomp.so.1\0", b"libzz-1a2.so\0");
    let mut bytes = fs::read(from).unwrap();
    while let Some(at) = bytes.windows(old.len()).position(|window| window == old) {
        bytes[at..at + old.len()].copy_from_slice(new);
    }
    fs::write(lab.path(to), bytes).unwrap();
    lab.path(to)
}

fn the_first_call_of_a_late_library_is_counted(lane: Lane) {
    let lab = Lab::new();
    for flags in [&[][..], &["-fno-plt", "-Wl,-z,now,-z,relro"]] {
        let plugin = critical().library("plugin.so").flags(flags.iter().copied());
        let run = lab.record(lane, host().arg(plugin.build()));
        run.report().assert_calls(run.output(), 1);
    }
}

fn a_renamed_runtime_is_recognised_and_a_second_one_is_a_finding(lane: Lane) {
    let lab = Lab::new();
    copy_renamed(&lab, libgomp(&lab), "libzz-1a2.so");
    let plugin = copy_renamed(&lab, critical().library("plugin.so").build(), "plugin.so");
    for duplicates in [false, true] {
        let job = host().args(duplicates.then_some("libgomp.so.1")).arg(&plugin);
        let run = lab.record(lane, job.env("LD_LIBRARY_PATH", lab.path("")));
        let report = run.report();
        report.assert_calls(run.output(), 1);
        let kinds: Vec<_> = report.rows("findings").iter().map(|row| row.text("kind")).collect();
        assert_eq!(kinds.contains(&"duplicate_runtimes"), duplicates, "{kinds:?}");
    }
}

fn ids_agree_across_pid_namespaces(lane: Lane) {
    let lab = Lab::new();
    let namespace = || Cmd::new("unshare").args(["--pid", "--fork", "--mount-proc"]);
    let job = Workload::new("recording/spinning.c").openmp(OpenMp::Gnu).cmd();
    let target_inside = lab.record(lane, namespace().wrap(&job));
    let mut both_inside =
        lab.start_recorder(&lane.flags(), |weft| namespace().wrap(weft).arg("--").wrap(&job));
    both_inside.finish().ok();
    for (run, inside) in [(target_inside, false), (both_inside, true)] {
        let trace = run.trace();
        let threads_with = |wanted: fn(&Kind) -> bool| {
            let events = trace.events().filter(|event| wanted(&event.kind));
            events.map(|event| event.thread).collect::<std::collections::BTreeSet<_>>()
        };
        let callers = threads_with(|kind| matches!(kind, Kind::Enter { .. }));
        assert_eq!(callers.len(), 2);
        assert!(callers.is_subset(&threads_with(|kind| matches!(kind, Kind::Sample { .. }))));
        assert!(callers.is_subset(&threads_with(|kind| matches!(kind, Kind::SyscallEnter { .. }))));
        let report = run.report();
        let process = report.process(report.rows("regions")[0].int("pid"));
        // After a switch that the kernel did not report, a thread that runs seems to wait for its CPU.
        let unseen = unseen_time(&trace);
        let unseen: u64 =
            callers.iter().map(|&thread| unseen[&trace.definitions().threads[thread].tid.into()]).sum();
        assert!(process.int("on_cpu_ns") + unseen > 450_000_000 && process["threads"] == 2, "{process:#}");
        assert!(!inside || process.int("pid") < 100, "{process:#}");
    }
}

fn short_processes_leave_nothing_behind(lane: Lane) {
    let lab = Lab::new();
    let script = "while read n; do for i in $(seq $n); do \"$0\" brief; done; echo done $n; done";
    let job = Cmd::shell(script).arg(critical().build()).env("OMP_WAIT_POLICY", "passive");
    let mut run = lab.launch(&lane.flags(), job);
    let folder = PathBuf::from(format!("/proc/{}", run.recorder.pid()));
    let usage = || {
        let status = fs::read_to_string(folder.join("status")).unwrap();
        let memory = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        let kib: usize = memory.trim_end_matches("kB").trim().parse().unwrap();
        // Rings and libraries. The rest is memory, much of it thread stacks that glibc keeps for reuse.
        let maps = fs::read_to_string(folder.join("maps")).unwrap();
        let mappings = maps.lines().filter(|line| line.contains('/')).count();
        (fs::read_dir(folder.join("fd")).unwrap().count(), mappings, kib)
    };
    // The recorder lets go of a process, and reads symbols, a little later and on other threads.
    let mut settled_after = |count: u32| {
        run.recorder.send(&format!("{count}\n"));
        run.recorder.wait_for(&format!("done {count}\n"));
        let mut last = (0, 0, 0);
        wait_until("the recorder settles", || {
            std::thread::sleep(Duration::from_millis(600));
            let (before, now) = (std::mem::replace(&mut last, usage()), last);
            (before.0, before.1) == (now.0, now.1) && before.2.abs_diff(now.2) < 512
        });
        last
    };
    let (before, after) = (settled_after(100), settled_after(300));
    println!("descriptors, mappings and KiB: {before:?}, then {after:?}");
    assert!(after.0 <= before.0 + 2 && after.1 <= before.1 + 4 && after.2 <= before.2 + 8192);
    run.finish().ok();
    assert_eq!(run.report().count("GOMP_parallel"), 400);
}

on_both_lanes! {
    the_first_call_of_a_late_library_is_counted,
    a_renamed_runtime_is_recognised_and_a_second_one_is_a_finding,
    ids_agree_across_pid_namespaces,
    short_processes_leave_nothing_behind,
}

#[test]
fn a_static_program_falls_back_to_uprobes_and_nothing_counts_twice() {
    let lab = Lab::new();
    let both =
        Cmd::shell("\"$0\"; \"$1\"").arg(critical().flags(["-static"]).build()).arg(critical().build());
    let run = lab.record_with(&["--budget", "off"], both);
    let report = run.report();
    report.assert_calls(run.output(), 2);
    let accounts = run.output().facts("calls");
    let lanes: Vec<_> = accounts.iter().map(|it| report.process(it.int("pid")).text("probes")).collect();
    assert_eq!(lanes, ["uprobe", "inline"]);
}

#[test]
fn a_library_loaded_while_attached_is_counted_or_its_gap_reported() {
    let lab = Lab::new();
    let mut job = lab.start(host().arg(critical().library("plugin.so").build()).env("GATES", "start again"));
    job.wait_at_gate("start", 1);
    let mut run = lab.attach(job.pid(), &["--budget", "off"]);
    lab.open_gate("start");
    job.wait_at_gate("again", 1);
    std::thread::sleep(Duration::from_secs(1));
    lab.open_gate("again");
    job.wait().ok();
    run.finish().ok();
    let report = run.report();
    let (seen, quality) = (report.count("GOMP_parallel"), &report["quality"]);
    assert!((30..=60).contains(&seen), "{seen}");
    assert!(
        seen == 60 || (quality["complete"] == false && !quality.rows("thinned").is_empty()),
        "{quality:#}"
    );
}

#[test]
fn a_library_is_probed_through_the_processs_own_mapping() {
    let lab = Lab::new();
    let runtime = libgomp(&lab);
    fs::create_dir(lab.path("my libs")).unwrap();
    let install = "cp \"$0\" 'my libs/libgomp.so.1'; LD_LIBRARY_PATH=\"$PWD/my libs\" exec \"$1\"";
    let replace = "rm 'my libs/libgomp.so.1'; cp /bin/true 'my libs/libgomp.so.1'";
    let hidden = format!("mount -t tmpfs none 'my libs'; {install}");
    for (start, afterwards) in [
        (Cmd::shell(install), replace),
        (Cmd::new("unshare").arg("--mount").wrap(Cmd::shell(&hidden)), "true"),
    ] {
        let mut job = lab.start(start.arg(&runtime).arg(critical().build()).env("GATES", "start"));
        job.wait_at_gate("start", 1);
        lab.run(Cmd::shell(afterwards)).ok();
        let mut run = lab.attach(job.pid(), &["--budget", "off"]);
        lab.open_gate("start");
        let output = job.wait().ok();
        lab.close_gate("start");
        run.finish().ok();
        run.report().assert_calls(&output, 1);
    }
}

#[test]
fn untraced_device_apis_are_named() {
    let lab = Lab::new();
    let drivers = [
        ("CUDA", "libcuda.so.1", "cuInit"),
        ("HIP", "libamdhip64.so.6", "hipMalloc"),
        ("Level Zero", "libze_loader.so.1", "zeInit"),
    ];
    let libraries = drivers.map(|(_, file, init)| {
        Workload::new("recording/foreign_gpu.c")
            .library(file)
            .flags([format!("-DINIT_FUNCTION={init}")])
            .build()
    });
    let run = lab.record_with(&[], host().args(libraries));
    let text = run.text().split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(run.report()["quality"].rows("untraced_apis"), drivers.map(|driver| driver.0));
    assert!(drivers.iter().all(|driver| text.contains(driver.0)) && text.contains("not traced"), "{text}");
}

#[test]
fn cuda_is_not_named_when_only_the_opencl_driver_has_loaded_it() {
    let lab = Lab::new();
    let libraries = [("libnvidia-opencl.so.1", "clInit"), ("libcuda.so.1", "cuInit")].map(|(file, init)| {
        Workload::new("recording/foreign_gpu.c")
            .library(file)
            .flags([format!("-DINIT_FUNCTION={init}")])
            .build()
    });
    let run = lab.record_with(&[], host().args(libraries));
    assert!(run.report()["quality"].rows("untraced_apis").is_empty() && !run.text().contains("CUDA"));
}
