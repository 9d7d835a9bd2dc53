//! `weft top`, in a real terminal and without one, on jobs that move and jobs that hang.

use serde_json::{Value, json};
use weft_tests::*;

/// Starts a job, and waits until each rank has said `word`.
fn start(lab: &Lab, job: Cmd, word: &str, ranks: usize) -> Running {
    let job = lab.start(job);
    wait_until("the ranks to start", || job.stdout().matches(word).count() >= ranks);
    job
}

fn shapes(mpi: Mpi, ranks: u32, args: &[&str]) -> Cmd {
    mpi.run(ranks, Workload::new("shapes.c").mpi(mpi).cmd().args(args))
}

fn top(job: &Running, flags: &[&str]) -> Cmd {
    Cmd::weft(["top", "--pid", &job.pid().to_string()]).args(flags)
}

/// Runs `weft top` on `job`, and then says how it ended.
fn watch<'a>(lab: &'a Lab, job: &Running) -> Terminal<'a> {
    Terminal::start(lab, &format!("'{}' top --pid {}; echo left with $?", weft_binary().display(), job.pid()))
}

#[test]
fn a_terminal_shows_a_moving_job_which_then_runs_on() {
    let lab = Lab::new();
    let mut job = start(&lab, shapes(Mpi::OpenMpi, 2, &["steps", "1000000"]), "began", 2);
    let terminal = watch(&lab, &job);
    let screen = terminal.wait_for(&[
        "ranks 0-1",
        "efficiency",
        "iterations/s in",
        "HOTTEST CALLS",
        "MPI_Allreduce",
        "Top finding",
    ]);
    assert!(!screen.contains("Deadlock"));
    terminal.press("s");
    terminal.wait_for(&["BY STACK", "main > steps > step"]);
    terminal.press("q");
    assert!(!terminal.wait_for(&["left with 0"]).contains("BY STACK"));
    lab.open_gate("end");
    job.wait().ok();
}

#[test]
fn a_terminal_shows_who_waits_for_whom_in_a_deadlock() {
    let lab = Lab::new();
    // With more ranks than cores it would spin on sched_yield, which only an optimised weft keeps up with.
    let deadlock = shapes(Mpi::OpenMpi, 3, &["deadlock"]).env("OMPI_MCA_mpi_yield_when_idle", "0");
    let job = start(&lab, deadlock.env("GATES", "start"), "gate", 3);
    let terminal = watch(&lab, &job);
    terminal.wait_for(&["ranks 0-2"]);
    lab.open_gate("start");
    let cycle = "Deadlock: rank 0 waits for rank 1, which waits for rank 2, which waits for rank 0.";
    terminal.wait_for(&["Hung", cycle, "MPI_Recv"]);
    terminal.press("C-c");
    terminal.wait_for(&["left with 0"]);
}

#[test]
fn stacks_name_a_hang_that_began_before_the_attach() {
    let lab = Lab::new();
    let job = start(&lab, shapes(Mpi::Mpich, 2, &["deadlock"]), "began", 2);
    let shown = lab.run(top(&job, &["--once", "--interval", "2s"])).ok().stdout;
    assert!(shown.contains("ranks 0-1: in MPI_Recv at deadlock shapes.c:"), "{shown}");
    assert!(
        shown.contains("Probable deadlock: rank 0 waits for rank 1") && shown.contains("efficiency ~0%"),
        "{shown}"
    );
}

#[test]
fn the_owner_of_a_job_needs_no_root_to_find_its_odd_rank() {
    let lab = Lab::new();
    let program = lab.share(Workload::new("shapes.c").mpi(Mpi::OpenMpi).build());
    let job = start(&lab, Mpi::OpenMpi.run(3, Cmd::new(program).arg("straggler")).unprivileged(), "began", 3);
    let snapshot =
        lab.run(top(&job, &["--once", "--interval", "2s", "--format", "json"]).unprivileged()).ok().json();
    let calls: Vec<_> = snapshot.rows("processes").iter().map(|process| &process["call"]["name"]).collect();
    assert_eq!(calls, [&json!("MPI_Barrier"), &json!("MPI_Barrier"), &Value::Null], "{snapshot}");
    assert_eq!(snapshot["odd_ranks"], json!([2]), "{snapshot}");
    assert!(snapshot["processes"][2].rows("stack").contains(&json!("wait_for_input")), "{snapshot}");
}

#[test]
fn without_a_terminal_it_prints_lines() {
    let lab = Lab::new();
    let job = start(&lab, shapes(Mpi::OpenMpi, 2, &["steps", "1000000"]), "began", 2);
    let mut top = lab.start(top(&job, &["--interval", "500ms"]));
    wait_until("two lines", || top.stdout().matches("hottest call MPI_Allreduce").count() >= 2);
    lab.open_gate("end");
    let shown = top.wait().ok().stdout;
    assert!(!shown.contains('\x1b') && shown.contains("iterations/s"), "{shown}");
}

#[test]
fn one_snapshot_of_a_slurm_job_names_its_odd_rank_and_node() {
    let lab = Lab::new();
    let program = Workload::new("shapes.c").mpi(Mpi::OpenMpi).cmd().arg("straggler");
    let cluster = Cluster::start(&lab.path(""), 2);
    let srun = Cmd::new("srun").args(["-N2", "--ntasks-per-node=2", "--mpi=pmix"]).wrap(program);
    let _job = start(&lab, cluster.on_head(srun), "began", 4);
    let top = |job| lab.run(cluster.on_head(Cmd::weft(["top", "--job", job, "--once", "--interval", "2s"])));
    let shown = top("1").ok().stdout;
    assert!(
        shown.contains("ranks 0-3 on 2 hosts") && shown.contains("Odd: rank 3 on node2 is in"),
        "{shown}"
    );
    assert!(shown.contains("Held up: ranks 0-2, probably by rank 3"), "{shown}");
    assert!(top("99").stderr.contains("job 99 is not running"));
}
