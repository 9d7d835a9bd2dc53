//! Machines that deny perf events, BPF or uprobes, or that set low limits.

use std::path::{Path, PathBuf};

use weft_proto::{Kind, Trace};

use super::*;

/// A copy of weft with the capabilities that the manual gives it.
fn weft_with_capabilities(lab: &Lab) -> PathBuf {
    let copy = lab.path("weft-capable");
    lab.run(Cmd::new("install").arg(weft_binary()).arg(&copy)).ok();
    lab.run(Cmd::new("setcap").arg("cap_bpf,cap_perfmon=ep").arg(&copy)).ok();
    copy
}

/// Has `weft` launch the team, whose calls must all be recorded. Returns what was said, and the trace.
#[track_caller]
fn launch(lab: &Lab, weft: &Cmd) -> (String, PathBuf) {
    let (path, program) = (lab.fresh_path("weft"), lab.share(team().build()));
    let run = lab.run(weft.clone().args(["record", "-o"]).arg(&path).arg("--").arg(program)).ok();
    let report = lab.report(&path, &[]);
    assert_eq!(report.count("GOMP_parallel"), REGIONS, "{run}");
    assert!(report["quality"].rows("unrecorded").is_empty(), "{run}");
    (run.stderr, path)
}

/// Has `weft` attach to `job`, a team, for all its regions. Returns what was said, and the trace.
#[track_caller]
fn attach(lab: &Lab, weft: &Cmd, flags: &[&str], job: Cmd) -> (String, PathBuf) {
    let mut job = lab.start(job.env("GATES", "start end").env("OMP_WAIT_POLICY", "passive"));
    let (pid, path) = (job.wait_at_gate("start", 1)[0].to_string(), lab.fresh_path("weft"));
    let mut recorder = lab.start(weft.clone().args(["record", "--pid", &pid, "-o"]).arg(&path).args(flags));
    recorder.wait_for("recording until");
    lab.open_gate("start");
    job.wait_at_gate("end", 1);
    recorder.signal(libc::SIGINT);
    let said = recorder.wait().ok().stderr;
    lab.open_gate("end");
    job.wait().ok();
    ["start", "end"].into_iter().for_each(|gate| lab.close_gate(gate));
    (said, path)
}

/// Whether the trace has samples, switches and system calls.
fn kernel_events(path: &Path) -> [bool; 3] {
    let trace = Trace::open(&[path]).unwrap();
    let has = |wanted: fn(Kind) -> bool| trace.events().any(|event| wanted(event.kind));
    [
        has(|kind| matches!(kind, Kind::Sample { .. })),
        has(|kind| matches!(kind, Kind::Switch { .. })),
        has(|kind| matches!(kind, Kind::SyscallEnter { .. })),
    ]
}

/// The line that `weft doctor` gives for `check`.
#[track_caller]
fn verdict(lab: &Lab, weft: &Cmd, check: &str) -> String {
    let output = lab.run(weft.clone().arg("doctor")).ok();
    let line = output.stdout.lines().find(|line| line.get(8..).is_some_and(|rest| rest.starts_with(check)));
    line.unwrap_or_else(|| panic!("{output}")).into()
}

/// Above level 2, a user gets no perf event whatever the limits are.
fn is_paranoid() -> bool {
    let level = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap();
    level.trim().parse::<i32>().unwrap() > 2
}

#[test]
fn without_perf_events_the_rest_is_recorded() {
    let lab = Lab::new();
    let denied = |weft: PathBuf| refusing("perf").wrap(as_user(&lab, NOBODY)).arg(weft);
    let (capable, plain) = (denied(weft_with_capabilities(&lab)), denied(lab.share(weft_binary())));
    for (weft, has_bpf) in [(&capable, true), (&plain, false)] {
        let (said, path) = launch(&lab, weft);
        let cause = if is_paranoid() { "perf_event_paranoid" } else { "perf_event_open is refused" };
        assert!(said.contains("stack samples") && said.contains(cause), "{said}");
        assert_eq!(kernel_events(&path), [false, has_bpf, has_bpf]);
        assert!(verdict(&lab, weft, "perf events").contains(cause));
    }
}

#[test]
fn doctor_and_record_agree_on_classic_uprobes_with_capabilities() {
    let lab = Lab::new();
    let weft = Cmd::new(weft_with_capabilities(&lab)).env("WEFT_UPROBES", "classic").unprivileged();
    let (said, path) = attach(&lab, &weft, &["--budget", "off"], team().cmd().unprivileged());
    let (report, verdict) = (lab.report(path, &[]), verdict(&lab, &weft, "uprobes"));
    if verdict.starts_with("ok") {
        assert_eq!(report.count("GOMP_parallel"), REGIONS, "{said}");
    } else {
        let cause = if is_paranoid() { "perf_event_paranoid" } else { "CAP_SYS_ADMIN" };
        assert!(
            verdict.contains(cause) && said.contains(cause) && said.contains("--inject"),
            "{verdict}\n{said}"
        );
        assert_eq!(report["quality"]["complete"], false);
    }
}

#[test]
fn a_second_recording_with_little_locked_memory_gets_smaller_buffers() {
    let lab = Lab::new();
    // The kernel's allowance is per user, so this one has no other process.
    let user = as_user(&lab, 3_000_000 + std::process::id());
    // `ulimit -l 64` on two CPUs.
    let cpus: u32 = lab.run(Cmd::shell("getconf _NPROCESSORS_ONLN")).ok().stdout.trim().parse().unwrap();
    let limit = Cmd::new("prlimit").arg(format!("--memlock={}", cpus << 15));
    let weft = limit.wrap(user).arg(lab.share(weft_binary()));
    let mut first = lab.start(weft.clone().args(["record", "--"]).wrap(Cmd::shell("echo ready; cat")));
    first.wait_for("ready");
    let (said, path) = launch(&lab, &weft);
    assert_eq!(said.contains("perf_event_paranoid"), is_paranoid(), "{said}");
    assert_eq!(said.contains("`ulimit -l`"), !is_paranoid(), "{said}");
    assert_eq!(kernel_events(&path), [!is_paranoid(), !is_paranoid(), false]);
    first.wait().ok();
}

#[test]
fn too_few_descriptors_leave_some_threads_sampled_and_are_named() {
    let lab = Lab::new();
    let cpus: u32 = lab.run(Cmd::shell("getconf _NPROCESSORS_ONLN")).ok().stdout.trim().parse().unwrap();
    let limit = Cmd::new("prlimit").arg(format!("--nofile={}", 60 + 8 * cpus));
    let weft = limit.wrap(Cmd::new(weft_binary())).unprivileged();
    let (said, path) = attach(&lab, &weft, &["--inject"], team().cmd().arg("100").unprivileged());
    assert_eq!(said.contains("perf_event_paranoid"), is_paranoid(), "{said}");
    assert_eq!(said.contains("`ulimit -Hn`"), !is_paranoid(), "{said}");
    assert_eq!(kernel_events(&path), [!is_paranoid(), false, false]);
    let report = lab.report(path, &[]);
    assert_eq!((report.count("GOMP_parallel"), &report["quality"]["complete"]), (REGIONS, &false.into()));
}

#[test]
fn without_privileges_doctor_and_record_offer_only_what_works() {
    let lab = Lab::new();
    let weft = Cmd::new(weft_binary()).unprivileged();
    for check in ["BPF", "uprobes", "--all"] {
        assert!(verdict(&lab, &weft, check).starts_with("missing"), "{check}");
    }
    let capable = Cmd::new(weft_with_capabilities(&lab)).unprivileged();
    assert!(verdict(&lab, &capable, "BPF").starts_with("ok"));
    assert!(verdict(&lab, &capable, "--all").starts_with("missing"));
    let refusal = lab.run(weft.clone().args(["record", "--all"]));
    assert!(
        refusal.code != 0 && refusal.stderr.contains("--sudo") && !refusal.stderr.contains("capabilit"),
        "{refusal}"
    );
    let (said, _) = attach(&lab, &weft, &[], team().cmd().unprivileged());
    assert!(said.contains("--inject"), "{said}");
}

#[test]
fn without_bpf_or_btf_calls_samples_and_switches_are_recorded() {
    let lab = Lab::new();
    let without_btf = after_mounting("mount -t tmpfs none /sys/kernel/btf");
    for (setting, cause) in [(refusing("bpf"), "refused"), (without_btf, "BTF")] {
        let weft = setting.arg(weft_binary());
        let (said, path) = launch(&lab, &weft);
        assert!(said.contains("they need BPF") && said.contains(cause), "{said}");
        assert_eq!(kernel_events(&path), [true, true, false]);
        assert!(
            verdict(&lab, &weft, "BPF").contains(cause)
                && verdict(&lab, &weft, "uprobes").starts_with("missing")
        );
    }
}

#[test]
fn without_uprobes_the_inline_lane_and_the_kernels_events_are_recorded() {
    let lab = Lab::new();
    let weft = after_mounting("mount -t tmpfs none /sys/bus/event_source/devices").arg(weft_binary());
    assert_eq!(kernel_events(&launch(&lab, &weft).1), [true; 3]);
    let refusal = lab.run(weft.clone().args(["record", "--probes", "uprobe", "--", "true"]));
    assert!(refusal.code != 0 && refusal.stderr.contains("CONFIG_UPROBE_EVENTS"), "{refusal}");

    let (said, path) = attach(&lab, &weft, &[], team().cmd());
    assert!(said.contains("no uprobe events") && said.contains("--inject"), "{said}");
    assert_eq!(lab.report(path, &[])["quality"]["complete"], false);
    let (said, path) = attach(&lab, &weft, &["--inject"], team().cmd());
    assert_eq!(lab.report(path, &[]).count("GOMP_parallel"), REGIONS, "{said}");
}
