//! The machine's account under `--all`, and choosing processes from it.

use weft_tests::*;

use crate::sleeper;

#[test]
fn the_cpus_time_adds_up_and_processes_can_be_chosen() {
    let lab = Lab::new();
    let mut run = lab.watch(&["--all", "--detail", "weft-sleeper"]);
    let in_job = sleeper("mutex").cmd(false).env("SLURM_JOB_ID", "4711");
    let [first, second] =
        [in_job, sleeper("queue").cmd(false)].map(|it| lab.run(it).ok().fact("waited").int("pid"));
    run.stop();

    let report = run.report();
    let machine = &report["machine"];
    let parts: u64 = ["busy_ns", "idle_ns", "unseen_ns"].map(|key| machine.int(key)).iter().sum();
    assert_eq!(parts, machine.int("cpus") * report.int("duration_ns"), "{machine}");
    let on_cpu: u64 = report.rows("processes").iter().map(|row| row.int("on_cpu_ns")).sum();
    assert_eq!(on_cpu, machine.int("busy_ns"));
    assert!(machine.float("kernel_busy_ns") > 1.2e9, "{machine}");
    let group = |by: &str, name: &str| {
        machine.rows("groups").iter().find(|it| it["by"] == by && it["name"] == name).unwrap()
    };
    assert_eq!(group("batch_job", "4711").rows("pids"), [first]);
    let kinds = group("command", "weft-sleeper").rows("findings").iter();
    let kinds = Vec::from_iter(
        kinds.map(|index| report.rows("findings")[index.as_u64().unwrap() as usize].text("kind")),
    );
    assert!(kinds.contains(&"lock_contention"), "{kinds:?}");

    let pids = |flags: &[&str]| {
        let mut pids =
            Vec::from_iter(lab.report(&run.path, flags).rows("processes").iter().map(|row| row.int("pid")));
        pids.sort_by_key(|&pid| pid != first);
        pids
    };
    assert_eq!(pids(&["--pid", &second.to_string()]), [second]);
    assert_eq!(pids(&["--job", "4711"]), [first]);
    assert_eq!(pids(&["--comm", "weft-sleeper"]), [first, second]);
    let alone = lab.report(&run.path, &["--pid", &second.to_string()]);
    assert!(
        alone["machine"].is_null() && alone.rows("findings").iter().any(|it| it["kind"] == "condition_wait")
    );

    for verb in [&["export", "-o", "chosen.pftrace"][..], &["graph"], &["project", "--without", "slow_part"]]
    {
        lab.run(Cmd::weft(verb).args(["--job", "4711"]).arg(&run.path)).ok();
        let refusal = lab.run(Cmd::weft(verb).args(["--comm", "no-such-program"]).arg(&run.path));
        assert!(
            refusal.code != 0 && refusal.stderr.contains("select none of this trace's"),
            "{}",
            refusal.stderr
        );
    }
}

#[test]
fn a_flood_of_system_calls_is_counted_exactly_unless_the_budget_is_off() {
    let lab = Lab::new();
    for (flags, is_counted) in [(&["--all"][..], true), (&["--all", "--budget", "off"], false)] {
        let mut run = lab.watch(flags);
        let mut copy = lab.start(Cmd::new("dd").args([
            "if=/dev/zero",
            "of=/dev/null",
            "bs=1",
            "count=10000",
            "status=none",
        ]));
        let pid = copy.pid();
        copy.wait().ok();
        run.stop();
        let report = run.report();
        let writes =
            report.rows("calls").iter().find(|it| it["pid"] == pid && it["name"] == "write").unwrap();
        assert_eq!((writes.int("count"), writes.int("counted") > 5000), (10_000, is_counted), "{writes}");
    }
}
