//! Programs with one cause each, and the action that they get.

use weft_tests::*;

use crate::{own_actions, serial};

fn planted(cause: &str) {
    let (lab, remedy) = (Lab::new(), Remedy::of(cause));
    let run = remedy.record(&lab, false);
    let (report, text) = (run.report(), run.text());
    let first = *own_actions(&report).first().expect(&text);
    assert!(first["kind"] == remedy.kind && first.text("text").contains(remedy.words), "{text}");
    let [low, gain, high] = ["low_ns", "gain_ns", "high_ns"].map(|key| first.int(key));
    assert!(0 < low && low <= gain && gain <= high && high <= report.int("analysed_ns"), "{first}");
    assert!(!first.rows("findings").is_empty(), "{text}");
    let places =
        ["What to do", &format!("({})", remedy.kind), "Findings"].map(|part| text.find(part).expect(&text));
    assert!(places.is_sorted(), "{text}");

    // The machine can unbalance the mended program a little, but cannot bring its cause back.
    let mended = remedy.record(&lab, true);
    let report = mended.report();
    let alike = own_actions(&report).into_iter().filter(|action| action["kind"] == remedy.kind);
    assert!(alike.map(|action| action.int("gain_ns")).all(|ns| ns < gain / 3), "{}", mended.text());
}

macro_rules! causes {
    ($($cause:ident),*) => {$(
        #[test]
        fn $cause() {
            planted(stringify!($cause));
        }
    )*};
}

causes!(
    imbalance,
    triangle,
    binding,
    oversubscription,
    churn,
    late_receive,
    small_messages,
    serial_code,
    lock,
    blocking_transfers,
    neighbour
);

#[test]
fn a_projection_balances_as_the_action_does() {
    let lab = Lab::new();
    let run = Remedy::of("imbalance").record(&lab, false);
    let project =
        |flags: &[&str]| lab.run(Cmd::weft(["project", "--format", "json"]).arg(&run.path).args(flags));
    let gain = |flags: &[&str]| {
        let found = project(flags).ok().json();
        found.float("measured_ns") - found.float("projected_ns")
    };
    let report = run.report();
    assert_close("all the work", gain(&["--balance"]), own_actions(&report)[0].float("gain_ns"), 0.01);
    assert!(gain(&["--balance", "forces"]) < gain(&["--balance"]) / 2.0);
    assert!(project(&["--balance", "froces"]).stderr.contains("\"froces\""));

    let forces = report.rows("functions").iter().find(|row| row["name"] == "forces").unwrap();
    assert_eq!(forces.int("min_ns") + forces.int("max_ns"), forces.int("self_ns"));
    assert_eq!(forces.int("mean_ns"), forces.int("self_ns") / 2);
    let size =
        serde_json::json!([{"min_bytes": 65536, "max_bytes": 131071, "count": 80, "bytes": 80 * 65536}]);
    assert_eq!(report["message_sizes"], size);
}

#[test]
fn a_kernel_in_a_header_is_hot_code_with_its_line() {
    let lab = Lab::new();
    let run = lab.record_with(&[], serial("kernel"));
    let report = run.report();
    let first = own_actions(&report)[0];
    assert!(first["kind"] == "optimise" && first.text("function").starts_with("smooth"), "{}", run.text());
    assert!(first["site"].text("file").ends_with("kernel.hpp"), "{first}");
    assert_at(&first["path"][1], "advice/serial.cpp", "sum = smooth");
    assert!(report["critical_path"]["profile"][0].text("function").starts_with("smooth"), "{}", run.text());
    assert!(!run.text().contains("smooth<double>"), "{}", run.text());
}

#[test]
fn a_first_touch_is_not_churn() {
    let lab = Lab::new();
    let run = lab.record_with(&[], serial("touch"));
    let report = run.report();
    let faults = report.rows("findings").iter().find(|it| it["kind"] == "page_faults").expect("page faults");
    assert!(
        faults.text("title").contains("first touch") && faults["site"].text("function").starts_with("touch")
    );
    // The process has had a few more, before its `exec`.
    assert_close("the faults", faults.float("count"), report["processes"][0].float("minor_faults"), 0.01);
    assert!(report.rows("actions").iter().all(|action| action["kind"] != "allocation"), "{}", run.text());
}

#[test]
fn jobs_in_a_row_are_each_analysed() {
    let lab = Lab::new();
    let program = Workload::new("advice/meetings.c").mpi(Mpi::OpenMpi).cmd().arg("wrapper");
    let job = Mpi::OpenMpi.run(2, program);
    let run = lab.record_with(&[], Cmd::new("sh").args(["-c", "\"$@\"; \"$@\"; \"$@\"", "sh"]).wrap(job));
    let report = run.report();
    let jobs = report.rows("jobs");
    assert_eq!(jobs.len(), 3, "{}", run.text());
    assert_eq!(report.int("analysed_ns"), jobs.iter().map(|job| job.int("analysed_ns")).sum::<u64>());
    for (index, job) in jobs.iter().enumerate() {
        assert!(
            job["name"] == "meetings" && job.rows("pids").len() == 2 && job["ending"]["kind"] == "finished"
        );
        let finding =
            report.rows("findings").iter().find(|it| it["job"] == index && it["kind"] == "wait_at_barrier");
        assert!(finding.expect("a wait").int("gain_ns") < job.int("analysed_ns"), "{}", run.text());
        assert!(
            report.rows("actions").iter().any(|it| it["job"] == index && it["kind"] == "balance"),
            "{}",
            run.text()
        );
    }
}

#[test]
fn the_tables_are_of_the_working_threads_and_the_analysed_time() {
    let lab = Lab::new();
    let run = Remedy::of("imbalance").record(&lab, true);
    let report = run.report();
    let profile = report["critical_path"].rows("profile");
    assert!(
        profile.iter().all(|it| it["function"] != "MPI_Init" && it["function"] != "MPI_Finalize"),
        "{profile:?}"
    );
    let (rank, duration) = (report.rank(0), report.int("duration_ns"));
    assert!(rank.int("helpers_blocked_ns") > duration / 2);
    assert!(rank.int("blocked_ns") - rank.int("helpers_blocked_ns") < duration / 2);
    let syscalls = || report.rows("calls").iter().filter(|row| row["api"] == "syscall");
    assert!(
        syscalls()
            .all(|row| row["bytes"].is_null() && row.int("total_ns") - row.int("helpers_ns") < duration / 2)
    );
    assert!(syscalls().any(|row| row.int("helpers_ns") > duration / 2));
}
