//! `weft record` as a command: what it passes through, how it ends, its errors, and sudo.

use std::fs;
use std::os::unix::fs::MetadataExt;

use weft_tests::*;

fn critical() -> Workload {
    Workload::new("recording/critical.c").openmp(OpenMp::Gnu)
}

fn input_output_and_status_are_the_commands_own(lane: Lane) {
    let lab = Lab::new();
    let script =
        "cat; echo oops >&2; ls /proc/self/fd; grep -E '^Sig(Ign|Blk)' /proc/self/status; ulimit -a; exit 3";
    let mut plain = lab.start(Cmd::shell(script));
    plain.send("hello\n");
    let mut run = lab.launch(&lane.flags(), Cmd::shell(script));
    run.recorder.send("hello\n");
    let (plain, traced) = (plain.wait(), run.finish());
    // The inline lane may hold descriptors of its own, far above the ones that a program expects to get.
    let low = |text: &str| -> Vec<String> {
        text.lines().filter(|line| !line.parse().is_ok_and(|fd: u32| fd > 100)).map(String::from).collect()
    };
    assert_eq!((traced.code, low(&traced.stdout)), (3, low(&plain.stdout)));
    assert!(traced.stderr.contains("oops\n") && traced.stderr.contains(".weft"), "{traced}");

    assert_eq!(lab.launch(&lane.flags(), Cmd::shell("kill -SEGV $$")).finish().code, 128 + libc::SIGSEGV);
}

on_both_lanes! {
    input_output_and_status_are_the_commands_own,
}

#[test]
fn a_signal_or_the_duration_ends_the_recording_cleanly() {
    let lab = Lab::new();
    let mut target = lab.start(critical().cmd().env("GATES", "start"));
    target.wait_at_gate("start", 1);
    for signal in [Some(libc::SIGINT), Some(libc::SIGTERM), None] {
        let mut run = lab.attach(target.pid(), if signal.is_some() { &[] } else { &["--duration", "200ms"] });
        signal.inspect(|&signal| run.recorder.signal(signal));
        run.finish().ok();
        assert!(run.trace().files()[0].is_whole() && target.is_running());
    }
    lab.open_gate("start");
    target.wait().ok();

    let mut run = lab.launch(&[], critical().cmd().env("GATES", "end"));
    run.recorder.wait_at_gate("end", 1);
    run.recorder.signal(libc::SIGTERM);
    let output = run.finish();
    run.report().assert_calls(&output, 1);
    assert!(run.trace().files()[0].is_whole());
}

/// The command must fail, name `cause`, go on to a fix, and leave no file behind.
#[track_caller]
fn assert_refused(lab: &Lab, command: Cmd, cause: &str) {
    let output = lab.run(command);
    assert!(output.code != 0 && output.stdout.is_empty(), "{output}");
    let mut rest = output.stderr.lines().skip_while(|line| !line.contains(cause));
    assert!(rest.nth(1).is_some() && !output.stderr.contains("panicked"), "{output}");
    assert!(!lab.path("run.weft").exists() && !lab.path("started").exists(), "{output}");
}

#[test]
fn errors_give_a_cause_and_a_fix_before_anything_starts() {
    let lab = Lab::new();
    let record = |args: &[&str]| Cmd::weft(["record"]).args(args);
    fs::write(lab.path("notes.txt"), "precious").unwrap();
    fs::create_dir(lab.path("locked")).unwrap();

    assert_refused(&lab, record(&["--", "no-such-program"]), "no-such-program");
    assert_refused(&lab, record(&["--", "./notes.txt"]), "notes.txt");
    assert_refused(&lab, record(&["--pid", "4194304"]), "4194304");
    assert_refused(&lab, record(&["-o", "absent/run.weft", "--", "touch", "started"]), "absent");
    assert_refused(
        &lab,
        record(&["-o", "locked/run.weft", "--", "touch", "started"]).unprivileged(),
        "locked",
    );
    assert_refused(&lab, record(&["-o", "notes.txt", "--", "touch", "started"]), "notes.txt");
    assert_eq!(fs::read_to_string(lab.path("notes.txt")).unwrap(), "precious");

    assert_refused(&lab, record(&["--all"]).unprivileged(), "");
    let denied = lab.run(record(&["--probes", "uprobe", "--", "touch", "started"]).unprivileged());
    assert!(
        denied.code != 0 && denied.stderr.contains("--sudo") && !lab.path("started").exists(),
        "{denied}"
    );

    let hide_btf = "mount -t tmpfs none /sys/kernel/btf && exec \"$@\"";
    let without_btf = Cmd::new("unshare").args(["--mount", "sh", "-c", hide_btf, "sh"]);
    assert_refused(&lab, without_btf.wrap(record(&["--all", "--duration", "1s"])), "BTF");
}

fn run_as_sudoer(lab: &Lab, command: Cmd) -> Output {
    lab.run(as_sudoer(lab, command)).ok()
}

#[test]
fn sudo_flag_elevates_only_the_recorder() {
    let lab = Lab::new();
    let (weft, program) = (lab.share(weft_binary()), lab.share(critical().build()));
    let describe = "id; ulimit -Sn; ulimit -Hn; umask; pwd; grep CapEff /proc/self/status
                    echo $PATH $LD_LIBRARY_PATH $MPI_HOME $HOME ${SUDO_USER:-}";
    let plain = run_as_sudoer(&lab, Cmd::shell(describe));
    assert!(plain.stdout.contains("4242") && plain.stdout.contains("777\n888\n"), "{plain}");
    for lane in Lane::BOTH {
        let job = Cmd::shell(&format!("{describe}; {}", program.display()));
        let traced = run_as_sudoer(
            &lab,
            Cmd::new(&weft).args(["record", "--sudo"]).args(lane.flags()).arg("--").wrap(job),
        );
        assert!(traced.stdout.starts_with(&plain.stdout), "{plain}{traced}");

        let file = lab.path("run.weft").metadata().unwrap();
        assert_eq!((file.uid(), file.mode() & 0o777), (NOBODY, 0o600));
        let report = lab.report(lab.path("run.weft"), &[]);
        report.assert_calls(&traced, 1);
        report.assert_lane(&traced, lane);
        assert!(report.rows("calls").iter().any(|row| row["api"] == "syscall"), "the recorder had no BPF");
        fs::remove_file(lab.path("run.weft")).unwrap();
    }
}

#[test]
fn under_plain_sudo_the_command_runs_as_the_caller_with_a_warning() {
    let lab = Lab::new();
    let weft = lab.share(weft_binary());
    let output = run_as_sudoer(&lab, Cmd::new("sudo").arg(weft).args(["record", "--", "id", "-u"]));
    assert_eq!(output.stdout, format!("{NOBODY}\n"));
    assert!(output.stderr.contains("environment") && output.stderr.contains("--sudo"), "{output}");
    assert_eq!(lab.path("run.weft").metadata().unwrap().uid(), NOBODY);
}

#[test]
fn recording_again_to_one_name_keeps_every_earlier_trace() {
    let lab = Lab::new();
    let names = ["run.weft.old", "run.weft.old.2", "run.weft.old.3", "run.weft"];
    let record = |word: &&str| lab.run(Cmd::weft(["record", "--", "true", word])).ok().stderr;
    let said: Vec<_> = names.iter().map(record).collect();
    for name in names {
        let trace = weft_proto::Trace::open(&[lab.path(name)]).unwrap();
        assert_eq!(trace.definitions().hosts.iter().next().unwrap().1.command, ["true", name]);
    }
    assert!(said[3].contains("run.weft.old.3") && said[3].contains("never deletes"), "{}", said[3]);
}
