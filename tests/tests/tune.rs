//! `weft tune` and `weft run --plan`, on real OpenMP runtimes.

use std::fs;

use weft_tests::*;

const TUNED: &str = "plain=1 fragile=1 clause=3 if=1\n";
const UNTUNED: &str = "plain=4 fragile=4 clause=3 if=1\n";

fn teams(runtime: OpenMp) -> Workload {
    Workload::new("tune_teams.c").openmp(runtime)
}

/// More threads than cores must not spin, or they would disturb the times.
fn with_four_threads(program: Cmd) -> Cmd {
    program.env("OMP_NUM_THREADS", "4").env("OMP_WAIT_POLICY", "passive")
}

fn tune(flags: &[&str], job: impl Into<Cmd>) -> Cmd {
    Cmd::weft(["tune"]).args(flags).arg("--").wrap(job)
}

fn planned(job: impl Into<Cmd>) -> Cmd {
    Cmd::weft(["run", "--plan", "plan.toml", "--"]).wrap(job)
}

fn plan(lab: &Lab) -> String {
    fs::read_to_string(lab.path("plan.toml")).unwrap()
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{parts:?} is not all in:\n{text}");
}

#[track_caller]
fn assert_fails(lab: &Lab, command: Cmd, parts: &[&str]) {
    let output = lab.run(command);
    assert_eq!((output.code, &*output.stdout), (1, ""), "{}", output.stderr);
    assert_has(&output.stderr, parts);
}

#[test]
fn the_plan_shrinks_only_the_contended_region_and_keeps_the_output() {
    let program = Workload::new("tune_contended.c").openmp(OpenMp::Gnu).cmd();
    let lab = Lab::new();
    let job = program.env("OMP_NUM_THREADS", "2").env("OMP_PROC_BIND", "spread");
    let tuned = lab.run(tune(&[], &job)).ok().stdout;
    assert_has(&tuned, &["The plan saves"]);
    let changed = Vec::from_iter(tuned.lines().filter(|line| line.contains("2 → 1")));
    assert!(matches!(changed[..], [row] if row.starts_with("count._omp_fn.0")), "{tuned}");
    assert_eq!(lab.run(planned(&job)).ok().stdout, lab.run(&job).ok().stdout);
}

#[test]
fn a_program_that_scales_is_left_alone() {
    let program = Workload::new("tune_contended.c").openmp(OpenMp::Gnu).cmd().arg("scalable");
    let lab = Lab::new();
    let job = program.env("OMP_NUM_THREADS", "2").env("OMP_PROC_BIND", "spread");
    assert_has(
        &lab.run(tune(&[], job)).ok().stdout,
        &["nothing to gain", "mix._omp_fn.0 (tune_contended.c:"],
    );
    let plan = plan(&lab);
    assert_eq!(
        plan.lines().filter(|line| line.starts_with("threads")).collect::<Vec<_>>(),
        ["threads = \"default\""]
    );
}

#[test]
fn the_plan_is_no_slower_than_a_plain_count_when_the_loss_is_between_regions() {
    let program = Workload::new("tune_between.c").openmp(OpenMp::Gnu);
    let lab = Lab::new();
    for mode in ["handoff", "buffers"] {
        let job = program.cmd().arg(mode).env("OMP_NUM_THREADS", "2").env("OMP_WAIT_POLICY", "passive");
        let tuned = lab.run(tune(&[], &job)).ok().stdout;
        assert_eq!(lab.run(planned(&job)).ok().stdout, "1 1\n", "{tuned}");
        if mode == "buffers" {
            assert_has(&tuned, &["It sets OMP_NUM_THREADS=1", "2 → 1"]);
            assert_has(&plan(&lab), &["version = 2\nthreads = 1\n"]);
        }
    }
}

#[test]
fn a_plan_applies_to_both_runtimes_without_root_and_under_mpirun() {
    let programs = [teams(OpenMp::Gnu).cmd(), teams(OpenMp::Llvm).named("llvm").cmd()];
    let lab = Lab::new();
    for program in programs {
        let job = with_four_threads(program);
        let tuned = lab.run(tune(&[], &job).unprivileged()).ok();
        assert_has(&tuned.stdout, &["4 → 1", "the program sets its thread count"]);
        assert_has(&tuned.stderr, &["run 1 ", "something else under the plan", "calls omp_get_max_threads"]);
        assert_eq!(lab.run(planned(&job).unprivileged()).ok().stdout, TUNED);
        for mpi in [Mpi::OpenMpi, Mpi::Mpich] {
            for command in [planned(mpi.run(2, &job)), mpi.run(2, planned(&job))] {
                assert_eq!(lab.run(command).ok().stdout, TUNED.repeat(2));
            }
        }
        // Neither a clause nor the default's limit gives way to a plan.
        let edited =
            plan(&lab).replace("threads = 1", "threads = 9").replace("threads = \"default\"", "threads = 2");
        fs::write(lab.path("plan.toml"), edited.replace('\n', " # edited\r\n")).unwrap();
        assert_eq!(lab.run(planned(&job)).ok().stdout, UNTUNED);
        fs::remove_file(lab.path("plan.toml")).unwrap();
    }
}

#[test]
fn ranks_are_tuned_together_for_core_seconds_or_time() {
    let job = with_four_threads(teams(OpenMp::Gnu).cmd());
    let lab = Lab::new();
    let tuned = lab.run(tune(&[], Mpi::Mpich.run(2, &job))).ok().stdout;
    let row = tuned.lines().find(|line| line.starts_with("plain")).unwrap();
    assert_eq!(row.split_whitespace().skip(2).take(4).collect::<Vec<_>>(), ["1", "4", "→", "1"], "{tuned}");

    let tuned = lab
        .run(tune(&["--objective", "energy-delay", "--search", "firefly-forest", "--runs", "12"], &job))
        .ok();
    let measure =
        if tuned.stderr.contains("stand in for energy") { "core-seconds × time" } else { "energy × time" };
    assert_has(&tuned.stdout, &[measure]);
    assert!(tuned.stderr.contains("run 8/12") && !tuned.stderr.contains("run 13"), "{}", tuned.stderr);
}

#[test]
fn a_plan_for_another_build_or_with_a_typo_is_refused() {
    // Without a build id, the file's contents name the build.
    let [old, new] =
        ["-O2", "-O0"].map(|level| teams(OpenMp::Gnu).flags([level, "-Wl,--build-id=none"]).build());
    let lab = Lab::new();
    let job = with_four_threads(Cmd::new(&old));
    lab.run(tune(&[], &job)).ok();
    assert_eq!(lab.run(planned(&job)).ok().stdout, TUNED);
    assert_fails(&lab, planned(Cmd::new(&new)), &["another build of tune_teams"]);
    // Behind a shell, only the library can tell.
    let hidden = lab.run(planned(with_four_threads(Cmd::shell(&format!("'{}'; true", new.display()))))).ok();
    assert_eq!(hidden.stdout, UNTUNED);
    assert_has(&hidden.stderr, &["another build of \"tune_teams"]);

    let plan = plan(&lab);
    let line = plan.lines().position(|line| line == "threads = 1").unwrap();
    let address = plan.lines().nth(line - 1).unwrap();
    for (edited, line, cause) in [
        (plan.replace("threads = 1", "thraeds = 1"), line + 1, "unknown field `thraeds`"),
        (plan.replace(address, &format!("{address}0000")), line, "no function"),
        (plan.replace(address, &address.replace("0x", "")), line, &format!(" {address}")),
    ] {
        fs::write(lab.path("plan.toml"), edited).unwrap();
        assert_fails(&lab, planned(&job), &[&format!("line {line}"), cause]);
    }
    fs::write(lab.path("plan.toml"), plan).unwrap();
    assert_eq!(lab.run(planned(Cmd::shell("exit 7"))).code, 7);
}

#[test]
fn wrong_results_and_failures_keep_a_region_at_its_default() {
    let job = with_four_threads(teams(OpenMp::Gnu).cmd());
    let lab = Lab::new();
    let partly_tuned = "plain=1 fragile=4 clause=3 if=1\n";
    assert_has(
        &lab.run(tune(&["--check", "grep -q fragile=4"], &job)).ok().stdout,
        &["needs its whole team"],
    );
    assert_eq!(lab.run(planned(&job)).ok().stdout, partly_tuned);
    assert_fails(
        &lab,
        tune(&["--check", "echo no; false"], &job),
        &["check failed", "default threads", "| no"],
    );

    let job = job.env("NEEDS", "4");
    assert_fails(&lab, tune(&[], &job), &["fragile._omp_fn.0=2", "status: 99", "failed: needs", "--skip"]);
    lab.run(tune(&["--skip", "fragile"], &job)).ok();
    assert_eq!(lab.run(planned(&job)).ok().stdout, partly_tuned);
}

#[test]
fn an_interrupted_search_resumes_where_it_was() {
    let program = teams(OpenMp::Gnu).build();
    let lab = Lab::new();
    // Every run reads the same input, and the fifth hangs until it is interrupted.
    fs::write(lab.path("input"), "data\n").unwrap();
    let script = "read word; test $word = data; echo >> runs; \
                  if [ $(wc -l < runs) = 5 ]; then touch hung; sleep 100; fi; exec \"$0\"";
    let job = with_four_threads(Cmd::shell(script).arg(program));
    let command = Cmd::shell("exec \"$@\" < input").arg("sh").wrap(tune(&[], job));
    let mut first = lab.start(&command);
    wait_until("the fifth run", || lab.path("hung").exists());
    first.signal(libc::SIGINT);
    assert_eq!(first.wait().code, 130);

    let second = lab.run(&command).ok();
    assert!(second.stderr.starts_with("weft: resuming after run 4\nrun 5 "), "{}", second.stderr);
    assert_has(&second.stdout, &["The plan saves"]);
    assert!(!lab.path("plan.toml.progress").exists());
}

#[test]
fn what_cannot_be_tuned_gets_a_cause_and_loses_nothing() {
    let lab = Lab::new();
    assert_fails(&lab, tune(&[], Cmd::new("true")), &["no OpenMP parallel region"]);
    assert_fails(&lab, tune(&[], Cmd::new("./absent")), &["cannot start ./absent"]);
    assert!(!lab.path("plan.toml").exists() && !lab.path("plan.toml.progress").exists());
    fs::write(lab.path("plan.toml"), "[package]\n").unwrap();
    assert_fails(&lab, tune(&[], Cmd::new("true")), &["is not a plan"]);
    assert_eq!(plan(&lab), "[package]\n");
}
