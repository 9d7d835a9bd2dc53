//! Sleeps and their causes, against what the programs measure.

use serde_json::Value;
use weft_tests::*;

use crate::{rows_of, sleeper};

const SOURCE: &str = "system/planted.c";

/// The findings that the machine's other programs have no part in.
fn own_findings(seen: &Seen) -> Vec<&Value> {
    let is_own = |cause: &Value| cause["process"] == "weft-sleeper";
    let is_by_others = |it: &&Value| match it.text("kind") {
        "noisy_neighbour" | "cpu_starved" => !it.rows("causes").first().is_some_and(is_own),
        kind => kind == "interrupts",
    };
    seen.findings.iter().filter(|it| !is_by_others(it)).collect()
}

/// A program's own measure of a wait has the time that it then took to get its CPU from another.
fn assert_cost(what: &str, finding: &Value, seen: &Seen) {
    let runnable_ns: f64 = seen.pids.iter().map(|&pid| seen.report.process(pid).float("runnable_ns")).sum();
    let (cost_ns, waited_ns) = (finding.float("cost_ns"), seen.waited_ns);
    let least_ns = if what.starts_with("starvation") { waited_ns / 2.0 } else { waited_ns - runnable_ns };
    let most_ns = if what.starts_with("starvation") { runnable_ns } else { waited_ns };
    assert!(
        (0.9 * least_ns..=1.1 * most_ns).contains(&cost_ns),
        "{what}: waited {waited_ns}, found {finding}"
    );
}

fn check(cause: &str) {
    let (lab, sleeper) = (Lab::new(), sleeper(cause));
    for way in Way::ALL {
        let (what, seen) = (format!("{cause}, {way:?}"), sleeper.see(&lab, way, false));
        let first = *own_findings(&seen).first().unwrap_or_else(|| panic!("{what} has no finding"));
        assert!(sleeper.kinds.contains(&first.text("kind")), "{what}: {first}");
        assert_cost(&what, first, &seen);
        let holder = first.rows("causes").iter().find(|it| it["kind"] == "compute").map(|it| &it["function"]);
        match (cause, way) {
            ("starvation", _) => {}
            (_, Way::Anonymous) => {
                assert!(first["site"].is_null() && first["file"].is_null(), "{what}: {first}");
                assert!(seen.report["quality"]["notes"].to_string().contains("--detail"), "{what}");
            }
            ("gil", _) => assert_eq!(holder.unwrap(), "crunch", "{what}: {first}"),
            ("fsync", _) => {
                assert_at(&first["site"], SOURCE, "fsync waits");
                assert!(
                    first.text("file").ends_with("/journal.dat") && first["call"] == "fsync",
                    "{what}: {first}"
                );
            }
            _ => {
                assert_at(&first["site"], SOURCE, &format!("{} waits", cause.replace("tcp", "server")));
                assert_eq!(holder.unwrap(), "slow_part", "{what}: {first}");
            }
        }
    }
    for way in [Way::Launched, Way::Anonymous] {
        let twin = sleeper.see(&lab, way, true);
        // Another program can make one stage slow, or put both on one CPU.
        let is_disturbed = |it: &&Value| {
            let taken = it.rows("causes").iter().filter(|cause| cause["kind"] == "preempted");
            cause != "starvation"
                && taken.map(|cause| cause.float("cost_ns")).sum::<f64>() > it.float("cost_ns") / 4.0
        };
        let found = Vec::from_iter(own_findings(&twin).into_iter().filter(|it| !is_disturbed(it)));
        assert!(found.is_empty(), "healthy {cause}, {way:?}: {found:#?}");
    }
}

macro_rules! causes {
    ($($test:ident: $cause:literal,)*) => {$(
        #[test]
        fn $test() {
            check($cause)
        }
    )*};
}

causes! {
    a_contended_mutex_comes_first: "mutex",
    a_contended_read_write_lock_comes_first: "rwlock",
    a_slow_producer_comes_first: "producer",
    a_slow_consumer_comes_first: "consumer",
    a_slow_local_server_comes_first: "server",
    a_slow_server_on_loopback_comes_first: "tcp",
    a_slowly_filled_queue_comes_first: "queue",
    fsync_comes_first: "fsync",
    starvation_comes_first: "starvation",
    the_gil_comes_first: "gil",
}

#[test]
fn an_idle_pool_is_no_finding() {
    let lab = Lab::new();
    for way in [Way::Launched, Way::Attached, Way::Anonymous] {
        let seen = Sleeper { cause: "pool", kinds: &[] }.see(&lab, way, false);
        assert!(seen.waited_ns > 1e9, "{}", seen.waited_ns);
        assert!(
            !seen.findings.iter().any(|it| it.text("kind").ends_with("_wait")),
            "{way:?}: {:#?}",
            seen.findings
        );
    }
}

#[test]
fn a_locks_holder_is_the_critical_path_and_the_action() {
    let lab = Lab::new();
    let run = lab.record_with(&[], sleeper("mutex").cmd(false));
    let (report, waited_ns) = (run.report(), run.output().fact("waited").float("waited"));
    let action = report.rows("actions").iter().find(|it| it["kind"] == "lock").unwrap();
    assert!(action["function"] == "slow_part" && action.text("text").contains("table_lock"), "{action}");
    assert!(action["replayed"] == true && action.float("gain_ns") <= waited_ns, "{action}");

    // Each thread holds the lock for 75 times 4 ms, which only a path through both can have.
    let on_path =
        report["critical_path"].rows("profile").iter().find(|it| it["function"] == "slow_part").unwrap();
    assert_close("the lock's time on the path", on_path.float("cost_ns"), 600e6, 0.15);
    let project = Cmd::weft(["project", "--format", "json", "--without", "slow_part"]).arg(&run.path);
    let projection = lab.run(project).ok().json();
    let gain_ns = projection.float("measured_ns") - projection.float("projected_ns");
    assert!(gain_ns > 0.75 * 600e6 && gain_ns < report.float("duration_ns"), "{projection}");

    let threads = rows_of(&report, "threads", run.output().fact("waited").int("pid"));
    assert_eq!(threads.iter().filter(|it| it.float("on_cpu_ns") > 300e6).count(), 2, "{threads:#?}");
}

#[test]
fn a_thread_that_waits_with_timeouts_holds_no_gain_back() {
    let lab = Lab::new();
    let report = lab.record_with(&[], Workload::new("system/heartbeat.c").cmd()).report();
    let action = report.rows("actions").iter().find(|it| it["function"] == "crunch");
    let action = action.unwrap_or_else(|| panic!("{}", report["actions"]));
    assert_close("the gain of halving 630 ms", action.float("gain_ns"), 315e6, 0.15);
}

#[test]
fn a_chain_of_pipes_leads_to_its_slowest_stage() {
    let lab = Lab::new();
    let run = lab.record_with(&[], Cmd::shell("seq 1500000 | cat | gzip -9 >/dev/null"));
    let report = run.report();
    let pid = |name: &str| &report.rows("processes").iter().find(|it| it["name"] == name).unwrap()["pid"];
    let of_seq = report.rows("findings").iter().find(|it| it.text("title").starts_with("seq")).unwrap();
    assert!(of_seq["kind"] == "pipe_wait" && of_seq.text("title").contains("for cat"), "{of_seq}");
    assert_eq!(&of_seq["causes"][0]["pid"], pid("gzip"), "{of_seq}");
    let action = report.rows("actions").iter().find(|it| it["kind"] == "pipe").unwrap();
    assert!(action.text("text").starts_with("gzip"), "{action}");
    assert!(!run.text().contains("storage"));
}

#[test]
fn sleeps_and_samples_have_the_kernels_frames() {
    let lab = Lab::new();
    let report = lab.record_with(&[], sleeper("fsync").cmd(false)).report();
    for tree in ["off_cpu_tree", "call_tree"] {
        let nodes = report.rows(tree);
        let callers = |node| {
            std::iter::successors(Some(node), |it: &&Value| Some(&nodes[it["parent"].as_u64()? as usize]))
        };
        let in_kernel =
            nodes.iter().filter(|it| it["in_kernel"] == true && it.text("function").contains("fsync"));
        let longest =
            in_kernel.max_by_key(|it| it.int("total_ns")).unwrap_or_else(|| panic!("{tree}: {nodes:#?}"));
        assert!(callers(longest).any(|it| it["function"] == "commit"), "{tree}: {nodes:#?}");
        assert!(!nodes.iter().any(|it| it.text("function").starts_with("bpf_") && tree == "off_cpu_tree"));
    }
}

#[test]
fn top_says_what_holds_a_plain_process_up() {
    let lab = Lab::new();
    let endless = Cmd::shell(r#"while :; do "$@"; done"#).arg("sh").wrap(sleeper("fsync").cmd(false));
    let program = lab.start(endless);
    let top = Cmd::weft(["top", "--once", "--format", "json", "--pid", &program.pid().to_string()]);
    let snapshot = lab.run(top).ok().json();
    assert!(snapshot["efficiency"].is_null(), "{snapshot}");
    assert!(snapshot["finding"].text("text").contains("fsync of journal.dat"), "{snapshot}");
    assert!(snapshot.rows("files")[0].text("name").ends_with("/journal.dat"), "{snapshot}");
    let computes = |process: &Value| process["time"].float("compute") > 0.9;
    assert!(!snapshot.rows("processes").iter().any(computes), "{snapshot}");
}
