//! How a trace reaches the verbs that read it: by digests and through pipes, and with a progress bar.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use weft_tests::*;

/// Copies a golden recording to `run.weft`.
fn place(lab: &Lab, job: &str) -> PathBuf {
    fs::copy(root().join(format!("tests/golden/jobs-3/{job}.weft")), lab.path("run.weft")).unwrap();
    lab.path("run.weft")
}

fn report(lab: &Lab, flags: &[&str]) -> Output {
    lab.run(Cmd::weft(["report", "run.weft", "--format", "json"]).args(flags)).ok()
}

fn digest(lab: &Lab) -> Output {
    lab.run(Cmd::weft(["digest", "run.weft"]))
}

#[test]
fn a_digest_gives_the_report_of_the_events_without_reading_them() {
    for job in ["mpi", "openmp", "opencl"] {
        let lab = Lab::new();
        let path = place(&lab, job);
        let (whole, part) = (report(&lab, &[]), report(&lab, &["--from", "20ms"]));
        assert!(digest(&lab).ok().stderr.contains("wrote run.weft.digest"));
        assert!(digest(&lab).ok().stderr.contains("run.weft.digest is up to date"));
        assert_eq!(report(&lab, &["--from", "20ms"]).stdout, part.stdout, "{job}");

        // Damage inside a chunk of events shows only when that is read.
        let intact = fs::read(&path).unwrap();
        let is_inside_events = |bytes: &Vec<u8>| {
            let trace = weft_proto::Trace::from_bytes([bytes.clone()]).unwrap();
            let seems_whole = trace.files()[0].is_whole();
            seems_whole && trace.events().count() > 0 && !trace.files()[0].is_whole()
        };
        let damage = |at: usize| [&intact[..at], &[!intact[at]], &intact[at + 1..]].concat();
        let damaged = (intact.len() / 2..intact.len()).step_by(97).map(damage).find(is_inside_events);
        fs::write(&path, damaged.unwrap()).unwrap();
        let digested = report(&lab, &[]);
        assert_eq!((digested.stdout, digested.stderr), (whole.stdout, String::new()), "{job}");
    }
}

#[test]
fn a_digest_that_does_not_fit_is_named_and_not_used() {
    let lab = Lab::new();
    place(&lab, "openmp");
    digest(&lab).ok();
    let (path, foreign) = (lab.path("run.weft.digest"), fs::read(lab.path("run.weft.digest")).unwrap());
    fs::remove_file(&path).unwrap();
    place(&lab, "mpi");
    let expected = report(&lab, &[]).stdout;
    digest(&lab).ok();
    let own = fs::read(&path).unwrap();
    let flipped = |at: usize| [&own[..at], &[own[at] ^ 1], &own[at + 1..]].concat();
    for (bytes, cause) in [
        (foreign, "another recording"),
        (own[..own.len() / 2].to_vec(), "cut short or damaged"),
        (flipped(own.len() / 3), "cut short or damaged"),
        (flipped(own.len() - 32), "another version"),
        (Vec::new(), "cut short or damaged"),
    ] {
        fs::write(&path, bytes).unwrap();
        let run = report(&lab, &[]);
        assert!(run.stdout == expected && run.stderr.contains(cause), "{cause}: {}", run.stderr);
        assert!(digest(&lab).ok().stderr.contains("wrote"));
    }
    fs::write(&path, "my notes").unwrap();
    let refusal = digest(&lab);
    assert!(refusal.code == 1 && refusal.stderr.contains("not an earlier output"), "{refusal}");
    assert_eq!(fs::read_to_string(&path).unwrap(), "my notes");
}

#[test]
fn a_trace_is_read_through_a_pipe() {
    let lab = Lab::new();
    place(&lab, "mpi");
    let piped = |source: &str, verb: &str| {
        lab.run(Cmd::shell(&format!("{source} | '{}' {verb}", weft_binary().display())))
    };
    for input in ["-", "/dev/stdin"] {
        let run = piped("cat run.weft", &format!("report {input} --format json")).ok();
        assert_eq!(run.stdout, report(&lab, &[]).stdout);
    }
    piped("cat run.weft", "export - -o piped.pftrace").ok();
    for (source, cause) in [("yes", "is not a weft trace"), ("true", "is empty")] {
        let run = piped(source, "report -");
        assert!(run.code == 1 && run.stderr.contains(cause), "{run}");
    }
}

#[test]
fn slow_work_has_a_bar_that_is_gone_before_the_result() {
    let lab = Lab::new();
    let bytes = fs::read(place(&lab, "mpi")).unwrap();
    lab.run(Cmd::new("mkfifo").arg("slow")).ok();
    let script = format!("'{}' report slow -o report.txt; echo left with $?", weft_binary().display());
    let terminal = Terminal::start(&lab, &script);
    let mut pipe = fs::File::options().write(true).open(lab.path("slow")).unwrap();
    terminal.wait_for(&["Opening [", "0%"]);
    pipe.write_all(&bytes).unwrap();
    drop(pipe);
    assert_eq!(terminal.wait_for(&["left with"]).trim(), "left with 0");
}
