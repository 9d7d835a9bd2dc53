//! A launched job gets each signal as often as it would without weft, whoever sends it and to whom.

use std::fs;

use libc::*;
use weft_tests::*;

/// Where a signal is sent.
#[derive(Clone, Copy, Debug)]
enum To {
    Weft,
    Group,
    /// One process after the other, as Slurm and systemd do.
    EveryProcess,
    /// Those of the job's processes whose command line has this text, as `pkill -f` would pick them.
    Matching(&'static str),
}

fn job(manner: &str) -> Cmd {
    Workload::new("harm/signals.c").openmp(OpenMp::Gnu).cmd().arg(manner)
}

fn kill(pid: i32, signal: i32) {
    // SAFETY: it takes no pointer.
    unsafe { libc::kill(pid, signal) };
}

fn send(weft: &Running, to: To, signal: i32) {
    let pid = weft.pid() as i32;
    let all = || [pid].into_iter().chain(weft.descendants().into_iter().map(|it| it as i32));
    let command_line = |pid| fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let targets = match to {
        To::Weft => vec![pid],
        To::Group => vec![-pid],
        To::EveryProcess => all().collect(),
        To::Matching(text) => all().filter(|&pid| command_line(pid).contains(text)).collect(),
    };
    targets.into_iter().for_each(|target| kill(target, signal));
}

fn wait_for_signal(weft: &Running, signal: i32) {
    weft.wait_for(&format!("\"signal\": {signal}}}"));
}

/// Ends the job, and returns the signals that it got before. weft passes signals on in order, so a second copy of
/// any would come before this one.
fn finish(run: &mut Recording) -> Vec<i32> {
    run.recorder.signal(SIGRTMIN() + 1);
    let output = run.finish();
    assert_eq!(output.code, 7, "{output}");
    let mut signals: Vec<_> = output.facts("signal").iter().map(|fact| fact.int("signal") as i32).collect();
    assert_eq!(signals.pop(), Some(SIGRTMIN() + 1));
    signals.sort_unstable();
    signals
}

fn assert_each_arrives_once(lab: &Lab, weft: impl FnOnce(Cmd) -> Cmd, to: To, mut signals: Vec<i32>) {
    let mut run = lab.start_recorder(&[], weft);
    run.recorder.wait_at_gate("ready", 1);
    signals.iter().for_each(|&signal| send(&run.recorder, to, signal));
    signals.iter().for_each(|&signal| wait_for_signal(&run.recorder, signal));
    signals.sort_unstable();
    assert_eq!(finish(&mut run), signals, "sent to {to:?}");
    let report = run.report();
    report.assert_complete();
    assert_eq!(report.count("GOMP_parallel"), signals.len() as u64 + 1);
}

#[test]
fn every_signal_arrives_once_and_the_recording_goes_on() {
    let lab = Lab::new();
    let terminating = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGABRT];
    let others = [SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGPIPE, SIGURG, SIGWINCH, SIGTSTP, SIGRTMIN()];
    for manner in ["", "own-group"] {
        for to in [To::Weft, To::Group, To::EveryProcess] {
            let signals = [&terminating[..], &others].concat();
            assert_each_arrives_once(&lab, |weft| weft.arg("--").wrap(job(manner)), to, signals);
        }
    }
}

#[test]
fn a_signal_sent_by_name_arrives_once() {
    let lab = Lab::new();
    for to in [To::Matching("weft\0record"), To::Matching("own-group")] {
        assert_each_arrives_once(&lab, |weft| weft.arg("--").wrap(job("own-group")), to, vec![SIGTERM]);
    }
}

#[test]
fn a_recorder_under_sudo_outlasts_the_jobs_signals() {
    let lab = Lab::new();
    let job = Cmd::new(lab.share(Workload::new("harm/signals.c").openmp(OpenMp::Gnu).build()));
    let launch = |flags: &[&str]| {
        let path = lab.fresh_path("weft");
        let weft = Cmd::new(lab.share(weft_binary())).args(["record", "--sudo", "-o"]).arg(&path);
        let weft = lab.start(as_sudoer(&lab, weft.args(flags).arg("--").wrap(&job)));
        weft.wait_at_gate("ready", 1);
        (weft, path)
    };
    let (mut weft, path) = launch(&[]);
    for signal in [SIGINT, SIGUSR1, SIGTERM, SIGXCPU] {
        send(&weft, To::Group, signal);
        wait_for_signal(&weft, signal);
    }
    weft.signal(SIGRTMIN() + 1);
    let output = weft.wait();
    assert_eq!((output.code, output.facts("signal").len()), (7, 5), "{output}");
    assert_eq!(lab.report(path, &[]).count("GOMP_parallel"), 5);

    let (mut weft, _) = launch(&["--flight", "100ms"]);
    weft.signal(SIGUSR1);
    weft.wait_for("on SIGUSR1");
    weft.signal(SIGRTMIN() + 1);
    assert_eq!(weft.wait().facts("signal").len(), 1);
}

#[test]
fn the_flight_recorder_keeps_only_a_sigusr1_that_is_sent_to_weft_alone() {
    let lab = Lab::new();
    for (to, expected) in [(To::Weft, &[][..]), (To::Group, &[SIGUSR1])] {
        let mut run = lab.launch(&["--flight", "100ms"], job(""));
        run.recorder.wait_at_gate("ready", 1);
        send(&run.recorder, to, SIGUSR1);
        run.recorder.wait_for("on SIGUSR1");
        assert_eq!(finish(&mut run), expected);
    }
}

#[test]
fn timeout_signals_weft_and_its_group_and_the_job_gets_one() {
    let lab = Lab::new();
    let timeout = Cmd::new("timeout").args(["--preserve-status", "1h"]);
    let mut run = lab.start_recorder(&[], |weft| timeout.wrap(weft).arg("--").wrap(job("")));
    let weft = parent_of(run.recorder.wait_at_gate("ready", 1)[0]);
    // This is how its timer tells it that the time is up.
    run.recorder.signal(SIGALRM);
    wait_for_signal(&run.recorder, SIGCONT);
    kill(weft, SIGRTMIN() + 1);
    let output = run.finish();
    let signals: Vec<_> = output.facts("signal").iter().map(|fact| fact.int("signal") as i32).collect();
    assert_eq!((output.code, signals), (7, vec![SIGTERM, SIGCONT, SIGRTMIN() + 1]), "{output}");
}

#[test]
fn mpirun_ends_its_ranks_when_its_group_is_terminated() {
    let lab = Lab::new();
    for mpi in Mpi::DEBIAN {
        let job = mpi.run(2, Workload::new("relay.c").mpi(mpi).cmd().arg("1")).env("GATES", "end");
        let mut run = lab.launch(&[], job);
        let ranks = run.recorder.wait_at_gate("end", 2);
        send(&run.recorder, To::Group, SIGTERM);
        let output = run.finish();
        let trace = run.trace();
        let status = trace.definitions().hosts.iter().next().unwrap().1.exit_status;
        assert!(trace.files()[0].is_whole() && status == Some(output.code), "{status:?} {output}");
        wait_until("the ranks have gone", || {
            ranks.iter().all(|&rank| matches!(state_of(rank), None | Some('Z')))
        });
    }
}

#[test]
fn signals_after_the_ranks_end_leave_weft_with_its_status() {
    let lab = Lab::new();
    let mut run = lab.start(Mpi::Mpich.run(1, Cmd::weft(["record", "-o", "ranks/", "--"]).wrap(job(""))));
    let rank = run.wait_at_gate("ready", 1)[0];
    let weft = parent_of(rank);
    let read = |pid: u32, file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let recorder = run.descendants().into_iter().find(|&pid| read(pid, "cmdline").contains("--node="));
    let recorder = recorder.unwrap() as i32;
    // weft waits for the stopped recorder, and its relay's thread ends at the next signal.
    kill(recorder, SIGSTOP);
    kill(rank as i32, SIGRTMIN() + 1);
    wait_until("the rank has gone", || state_of(rank).is_none());
    kill(weft, SIGUSR2);
    wait_until("the relay has ended", || read(weft as u32, "status").contains("Threads:\t1\n"));
    kill(weft, SIGUSR2);
    kill(recorder, SIGCONT);
    assert_eq!(run.wait().code, 7);
}

fn stat_field(pid: u32, index: usize) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(") ")?.1.split(' ').nth(index)?.into())
}

fn state_of(pid: u32) -> Option<char> {
    stat_field(pid, 0)?.chars().next()
}

fn parent_of(pid: u32) -> i32 {
    stat_field(pid, 1).unwrap().parse().unwrap()
}

#[test]
fn a_terminal_interrupts_suspends_and_resumes_the_job() {
    let lab = Lab::new();
    let mut terminal =
        lab.start(Cmd::new("script").args(["-qec", "bash --norc -i", "/dev/null"]).env("HISTFILE", ""));
    terminal.send(&format!("{}\n", Cmd::weft(["record", "--"]).wrap(job("stoppable"))));
    let pid = terminal.wait_at_gate("ready", 1)[0];
    terminal.send("\x03");
    wait_for_signal(&terminal, SIGINT);
    terminal.send("\x1a");
    terminal.wait_for("Stopped");
    assert_eq!(state_of(pid), Some('T'));
    terminal.send("fg; exit\n");
    wait_for_signal(&terminal, SIGCONT);
    kill(parent_of(pid), SIGRTMIN() + 1);
    wait_until("the shell exits", || !terminal.is_running());
    let output = terminal.wait();
    assert_eq!((output.code, output.facts("signal").len()), (7, 3), "{output}");
    assert_eq!(lab.report(lab.path("run.weft"), &[]).count("GOMP_parallel"), 3);
}

#[test]
fn a_job_that_dies_of_a_signal_takes_weft_with_it_and_leaves_nothing() {
    let lab = Lab::new();
    for signal in [SIGTERM, SIGUSR2] {
        let mut run = lab.launch(&[], Cmd::shell("echo ready; exec sleep 600"));
        run.recorder.wait_for("ready");
        run.recorder.signal(signal);
        assert_eq!(run.finish().code, 128 + signal);
        assert!(run.trace().files()[0].is_whole() && run.recorder.descendants().is_empty());
    }
}
