//! The recorder, the program or the machine fails, or is pushed hard.

use std::fs;
use std::time::{Duration, Instant};

use super::*;

/// Starts a puppet under the recorder.
fn launch<'a>(lab: &'a Lab, lane: Lane, flags: &[&str]) -> Recording<'a> {
    let mut run = lab.launch(&[&lane.flags(), flags].concat(), in_own_folder(lab, puppet()));
    run.recorder.ask("barriers 0");
    run
}

/// A burst can fill the kernel's rings faster than any reader empties them. The trace must then say so.
#[track_caller]
fn assert_kept_or_reported(run: &Recording, made: u64) {
    let trace = run.trace();
    let (kept, lost) = (count(&trace, "GOMP_barrier"), trace.files()[0].lost_events);
    println!("{made} made, {kept} kept, {lost} records lost");
    assert!(kept > 0 && kept <= made && kept + lost >= made, "{kept} of {made}: {}", run.output());
}

fn descriptors(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

fn a_killed_recorder_leaves_the_program_running_and_the_file_readable(lane: Lane) {
    let lab = Lab::new();
    let mut run = launch(&lab, lane, &[]);
    run.recorder.ask("regions 100");
    let path = run.path.clone();
    run.recorder.busy_during(1, |recorder| {
        wait_until("the calls are in the file", || {
            std::thread::sleep(Duration::from_millis(100));
            Trace::open(&[&path]).is_ok_and(|trace| count(&trace, "GOMP_parallel") > 100)
        });
        recorder.signal(libc::SIGKILL);
    });
    // More than any ring holds.
    assert_eq!(run.recorder.value("barriers 1100000"), 1_100_000);
    if lane == Lane::Uprobe {
        assert_left_untouched(&mut run.recorder);
    }
    assert_eq!(run.recorder.value("regions 100"), 100);

    let trace = run.trace();
    assert!(count(&trace, "GOMP_parallel") > 100 && trace.files()[0].ending.is_none());
    assert_eq!(trace.files()[0].damaged_chunks(), 0);
}

fn a_killed_recorders_file_has_all_but_its_last_second(lane: Lane) {
    let lab = Lab::new();
    let mut run = launch(&lab, lane, &[]);
    let mut ends = Vec::new();
    // It stops between two updates of the file, which come twice a second.
    while ends.len() < 45 {
        run.recorder.ask("barriers 1");
        ends.push(Instant::now());
        std::thread::sleep(Duration::from_millis(50));
    }
    let killed = Instant::now();
    run.recorder.signal(libc::SIGKILL);
    run.recorder.ask("barriers 0");
    let kept = count(&run.trace(), "GOMP_barrier") as usize;
    let missing = ends.get(kept).map_or(Duration::ZERO, |first| killed - *first);
    println!("the last {missing:?} are missing");
    assert!(missing < Duration::from_secs(1), "the last {missing:?} are missing");
}

fn a_crashing_program_keeps_its_signal_and_its_last_calls(lane: Lane) {
    for signal in [libc::SIGSEGV, libc::SIGKILL] {
        let lab = Lab::new();
        let mut run = lab.launch(&lane.flags(), Cmd::new("prlimit").arg("--core=0").wrap(puppet()));
        run.recorder.send(&format!("barriers 1000\nraise {signal}\n"));
        let said = run.finish();
        assert_eq!(said.code, 128 + signal, "{said}");
        let trace = run.trace();
        assert!(trace.files()[0].is_whole());
        assert_eq!(count(&trace, "GOMP_barrier"), 1000);
    }
}

fn a_full_disk_ends_the_recording_and_not_the_program(lane: Lane) {
    let lab = Lab::new();
    let script =
        "mkdir small; mount -t tmpfs -o size=64k none small; \"$@\" || echo status $? >&2; cp small/* .";
    let weft = Cmd::weft(["record", "-o", "small/cut.weft"]).args(lane.flags()).arg("--").wrap(puppet());
    let mut job = start(&lab, Cmd::new("unshare").args(["--mount", "sh", "-ec", script, "sh"]).wrap(weft));
    job.ask("barriers 100");
    let inside = format!("/proc/{}/cwd/small/cut.weft", job.pid());
    wait_until("the first calls are written", || {
        Trace::open(&[&inside]).is_ok_and(|trace| count(&trace, "GOMP_barrier") == 100)
    });
    job.busy_during(0, |job| job.wait_for("No space left on device"));
    assert_eq!(job.value("regions 100"), 100);
    let said = job.wait().ok();
    assert!(said.stderr.contains("-o") && said.stderr.contains("status 1"), "{said}");
    let trace = Trace::open(&[lab.path("cut.weft")]).unwrap();
    assert!(count(&trace, "GOMP_barrier") == 100 && !trace.files()[0].is_whole());
}

fn a_thousand_threads_are_recorded(lane: Lane) {
    let lab = Lab::new();
    let mut run = launch(&lab, lane, &["--syscalls", "off"]);
    let made = run.recorder.value("crowd 1000");
    run.finish().ok();
    assert_kept_or_reported(&run, made);
    // Each thread has a ring of its own in the inline lane, so that lane loses none.
    if lane == Lane::Inline {
        assert_eq!(count(&run.trace(), "GOMP_barrier"), made);
    }
}

fn a_fork_storm_is_recorded_and_leaves_nothing_open(lane: Lane) {
    // Under uprobes each child waits for its own probes.
    let children = if lane == Lane::Inline { 1000 } else { 100 };
    let lab = Lab::new();
    let mut run = launch(&lab, lane, &["--syscalls", "off"]);
    let before = descriptors(run.recorder.pid());
    run.recorder.ask(&format!("forks {children}"));
    wait_until("the recorder has let the children go", || descriptors(run.recorder.pid()) <= before + 2);
    run.finish().ok();
    assert_kept_or_reported(&run, children);
}

on_both_lanes! {
    a_killed_recorder_leaves_the_program_running_and_the_file_readable,
    a_killed_recorders_file_has_all_but_its_last_second,
    a_crashing_program_keeps_its_signal_and_its_last_calls,
    a_full_disk_ends_the_recording_and_not_the_program,
    a_thousand_threads_are_recorded,
    a_fork_storm_is_recorded_and_leaves_nothing_open,
}

#[test]
fn two_hundred_attachments_leave_the_program_as_it_was() {
    let lab = Lab::new();
    let puppet = puppet().timeout(Duration::from_secs(600));
    let mut job = start(&lab, puppet.unprivileged());
    let footprint = |job: &Running| {
        let maps = fs::read_to_string(format!("/proc/{}/maps", job.pid())).unwrap();
        (descriptors(job.pid()), maps.matches("memfd:").count(), maps.matches("libweft-inline").count())
    };
    let mut first = None;
    for cycle in 0..200 {
        // Most go without BPF, whose programs take far longer to load than all the rest.
        let (flags, recorder, lane): (&[&str], fn(Cmd) -> Cmd, _) = match cycle % 40 {
            9 => (&INJECT[1..], |weft| weft, weft_proto::Lane::Uprobe),
            19 => (&INJECT, |weft| weft, weft_proto::Lane::Inline),
            _ => (&INJECT, Cmd::unprivileged, weft_proto::Lane::Inline),
        };
        let mut run = attach_as(&lab, &job, flags, recorder);
        job.ask("barriers 20");
        let said = run.stop();
        let trace = run.trace();
        assert_eq!(
            (lane_of(&trace, job.pid()), count(&trace, "GOMP_barrier")),
            (lane, 20),
            "{cycle}: {said}"
        );
        assert_left_untouched(&mut job);
        // By then both users' copies of the library are loaded.
        if cycle >= 19 {
            assert_eq!(*first.get_or_insert(footprint(&job)), footprint(&job), "{cycle}");
        }
    }
    job.wait().ok();
}

#[test]
fn two_recorders_each_get_every_call() {
    for (first, second) in [(&INJECT[1..], &INJECT[1..]), (&INJECT[..], &INJECT[..])] {
        let lab = Lab::new();
        let mut job = start(&lab, puppet());
        let mut one = lab.attach(job.pid(), first);
        job.ask("barriers 1");
        let mut other = lab.attach(job.pid(), second);
        job.ask("barriers 100");
        one.stop();
        job.ask("barriers 10");
        let said = other.stop();
        assert_eq!(said.stderr.contains("another recorder"), second == INJECT, "{said}");
        assert_eq!((count(&one.trace(), "GOMP_barrier"), count(&other.trace(), "GOMP_barrier")), (101, 110));
        assert_left_untouched(&mut job);
        job.wait().ok();
    }
}

#[test]
fn an_existing_output_is_never_destroyed() {
    let lab = Lab::new();
    let record = |command: &str| lab.run(Cmd::weft(["record", "-o", "run.weft", "--", command]));
    let read = |name: &str| fs::read(lab.path(name)).unwrap();
    record("true").ok();
    let first = read("run.weft");
    assert!(record("true").ok().stderr.contains("run.weft.old"));
    let second = read("run.weft");
    assert_ne!(record("no-such-program").code, 0);
    assert_ne!(lab.run(Cmd::weft(["record", "--pid", "4194304"])).code, 0);
    assert!(read("run.weft") == second && read("run.weft.old") == first);
    record("true").ok();
    assert!(read("run.weft.old") == first && read("run.weft.old.2") == second);

    fs::write(lab.path("run.weft"), "notes").unwrap();
    assert!(record("true").code != 0 && read("run.weft") == b"notes");
}

#[test]
fn garbage_in_a_ring_never_breaks_the_recorder_or_its_file() {
    for (seed, mpi) in (1..=6).zip(Mpi::DEBIAN.into_iter().cycle()) {
        let lab = Lab::new();
        let program = Workload::new("trust/scribble.c").mpi(mpi).cmd().args([&seed.to_string(), "2000"]);
        let run = lab.record(Lane::Inline, mpi.run(1, program));
        assert!(run.output().stderr.contains("overwrote weft's ring"), "seed {seed}: {}", run.output());
        let trace = run.trace();
        let calls = trace.events().filter(|event| matches!(event.kind, Kind::Enter { .. })).count();
        // The recorder passes blocks on unread, so the reader finds the damage.
        let file = &trace.files()[0];
        assert!(
            calls > 3000 && file.ending.is_some() && file.skipped_bytes == 0,
            "seed {seed}: {calls}, {file:?}"
        );
        assert_eq!(run.report()["quality"]["complete"], false);
    }
}
