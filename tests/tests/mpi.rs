//! Who sent what to whom, for every MPI and every binding. The ignored tests are `cargo xtask test --conda`.

use std::collections::BTreeMap;

use weft_model::{Message, Observer};
use weft_proto::{Definitions, Entry, Outcome};
use weft_tests::*;

/// The parts of the workload whose calls determine every message.
const PLAIN: &str = "blocking requests persistent probes datatypes communicators threads collectives windows_and_files repeats";

fn messages(mpi: Mpi, parts: &str) -> Cmd {
    mpi.run(4, Workload::new("recording/messages.c").mpi(mpi).cmd().args(parts.split(' ')))
}

fn check_messages(lab: &Lab, lane: Lane, mpi: Mpi) {
    println!("{mpi:?}");
    let parts = if lane == Lane::Inline { format!("{PLAIN} hidden") } else { PLAIN.into() };
    let run = lab.record(lane, messages(mpi, &parts));
    let report = run.report();
    report.assert_calls(run.output(), 4);
    report.assert_lane(run.output(), lane);
    assert_eq!(report.messages(), run.output().messages());
    report.assert_complete();
    assert_eq!(report["quality"]["unmatched_collectives"], 0);
    assert!(report.rows("messages").iter().all(|row| row["unknown_sizes"] == 0));
    for (name, bytes) in
        [("MPI_Put", 100), ("MPI_Get", 40), ("MPI_File_write_at_all", 1000), ("MPI_Bcast", 400)]
    {
        let row = report.rows("calls").iter().find(|row| row["name"] == name && row["rank"] == 1).unwrap();
        assert!(row["bytes"] == bytes && row.int("total_ns") > 0, "{row:#}");
    }
}

/// What bindings.F90 and bindings.py both do.
fn assert_exchanges(report: &Report) {
    report.assert_complete();
    assert_eq!(report.messages(), BTreeMap::from([((0, 1), (5, 120)), ((1, 0), (5, 160))]));
    for name in ["MPI_Irecv", "MPI_Send", "MPI_Wait", "MPI_Allreduce"] {
        assert_eq!(report.count(name), 10, "{name}");
    }
    assert_eq!(report.count("MPI_Init") + report.count("MPI_Init_thread"), 2);
}

fn fortran(mpi: Mpi, binding: u32) -> Workload {
    let flags = [&format!("-DBINDING={binding}"), "-fallow-argument-mismatch", "-w", "-fno-inline"];
    Workload::new("recording/bindings.F90").mpi(mpi).flags(flags)
}

fn check_fortran(lab: &Lab, lane: Lane, mpi: Mpi, binding: u32) {
    println!("{mpi:?}, binding {binding}");
    let run = lab.record(lane, mpi.run(2, fortran(mpi, binding).cmd()));
    assert_exchanges(&run.report());
    let calls = calls_in(&run.trace());
    assert_eq!(calls.len(), 2 * 24, "{:?}", calls.iter().map(|call| &call.name).collect::<Vec<_>>());
    // gfortran gives some calls a neighbouring statement's line, so the reference is its own line table.
    let listing = lab.run(Cmd::new("objdump").arg("-dl").arg(fortran(mpi, binding).build())).ok().stdout;
    for call in calls {
        let (before, _) = listing
            .split_once("<MAIN__>:")
            .and_then(|(_, code)| code.split_once(&format!("<{}_", call.name.to_lowercase())))
            .unwrap();
        let line = before
            .rsplit("bindings.F90:")
            .next()
            .unwrap()
            .split_whitespace()
            .next()
            .unwrap()
            .parse()
            .unwrap();
        assert_eq!(call.site, Some(("bindings.F90".into(), line)), "{}", call.name);
    }
}

fn open_mpi_messages_match(lane: Lane) {
    check_messages(&Lab::new(), lane, Mpi::OpenMpi);
}

fn mpich_messages_match(lane: Lane) {
    check_messages(&Lab::new(), lane, Mpi::Mpich);
}

fn fortran_calls_count_once_at_the_users_line(lane: Lane) {
    let lab = Lab::new();
    for mpi in Mpi::DEBIAN {
        (1..=3).for_each(|binding| check_fortran(&lab, lane, mpi, binding));
    }
}

fn mpi4py_is_counted_from_its_first_call(lane: Lane) {
    let lab = Lab::new();
    let python = Cmd::new("/usr/bin/python3").arg(workload_source("recording/bindings.py"));
    assert_exchanges(&lab.record(lane, Mpi::OpenMpi.run(2, python)).report());
}

fn two_mpis_at_once_stay_apart(lane: Lane) {
    let lab = Lab::new();
    let [first, second] = Mpi::DEBIAN.map(|mpi| messages(mpi, "blocking"));
    let both = Cmd::shell(&format!("{first} > first & {second} > second; wait $!; cat first second"));
    let run = lab.record(lane, Mpi::OpenMpi.local(Mpi::Mpich.local(both)));
    let report = run.report();
    report.assert_calls(run.output(), 8);
    report.assert_complete();
    let row = |row: &serde_json::Value| ["from", "to", "count", "bytes"].map(|key| row.int(key));
    let [mut seen, mut sent] =
        [report.rows("messages"), &run.output().facts("to")].map(|rows| Vec::from_iter(rows.iter().map(row)));
    seen.sort_unstable();
    sent.sort_unstable();
    assert_eq!(seen, sent);
}

fn an_unknown_mpi_gets_calls_and_times(lane: Lane) {
    let lab = Lab::new();
    let source = || Workload::new("recording/strange_mpi.c");
    let library = source().library("libstrange.so").flags(["-DLIBRARY"]).build();
    let run = lab.record(lane, source().flags([library.to_str().unwrap()]).cmd());
    let (report, account) = (run.report(), run.output().fact("calls"));
    assert_eq!(serde_json::json!(report.counts(account.int("pid"), "mpi")), account["calls"]);
    let barrier = report.rows("calls").iter().find(|row| row["name"] == "MPI_Barrier").unwrap();
    assert!(barrier.int("total_ns") >= 50_000_000, "{barrier:#}");
    assert!(report.rows("messages").is_empty(), "{:#}", report["messages"]);
}

fn phases_and_functions_are_the_programs_own(lane: Lane) {
    let lab = Lab::new();
    let job = Mpi::OpenMpi.run(2, Workload::new("recording/phases.cpp").mpi(Mpi::OpenMpi).cmd());
    let run = lab.record_with(&[&lane.flags()[..], &["--function", "Grid::relax"]].concat(), job);
    let (report, ranks) = (run.report(), run.output().facts("relaxing"));
    assert_eq!(ranks.len(), 2);
    for rank in &ranks {
        let mut rows = report.rows("calls").iter().filter(|row| row["pid"] == rank["pid"]);
        let row = rows.find(|row| row.text("name").ends_with("Grid::relax")).unwrap();
        assert_eq!(row["count"], 10);
        assert_close("time in the function", row.float("total_ns"), rank.float("relaxing"), 0.05);
    }
    let times = |key| ranks.iter().map(move |rank| rank.int(key));
    let marked = times("end").max().unwrap() - times("start").min().unwrap();
    assert_close("the analysed time", report.float("analysed_ns"), marked as f64, 0.05);
    assert!(report.rows("waits").iter().all(|row| row["call"] != "MPI_Bcast"), "{:#}", report["waits"]);

    let flags = [&lane.flags()[..], &["--function", "OCEAN::Stir", "--function", "no_such_one"]].concat();
    let run = lab.record_with(&flags, Mpi::OpenMpi.run(2, fortran(Mpi::OpenMpi, 2).cmd()));
    let report = run.report();
    let stirs =
        report.rows("calls").iter().filter(|row| row.text("name").eq_ignore_ascii_case("ocean::stir"));
    assert_eq!(stirs.map(|row| row.int("count")).sum::<u64>(), 10);
    assert!(run.output().stderr.contains("no_such_one"), "{}", run.output());
}

fn version_5_and_the_standard_abi_match(lane: Lane) {
    let lab = Lab::new();
    for mpi in [Mpi::OpenMpi5, Mpi::Mpich5, Mpi::Abi] {
        check_messages(&lab, lane, mpi);
    }
    // Fortran module files suit only the compiler that made them, which leaves mpif.h.
    for mpi in [Mpi::OpenMpi5, Mpi::Mpich5] {
        check_fortran(&lab, lane, mpi, 1);
    }
}

fn freed_and_cancelled_requests_leave_nothing_unmatched(lane: Lane) {
    let lab = Lab::new();
    for mpi in Mpi::DEBIAN {
        let report =
            lab.record(lane, mpi.run(2, Workload::new("coverage/abandoned.c").mpi(mpi).cmd())).report();
        report.assert_complete();
        assert_eq!([report.messages()[&(0, 1)], report.messages()[&(1, 0)]], [(1, 4); 2]);
    }
}

fn intel_mpi_messages_match(lane: Lane) {
    let lab = Lab::new();
    check_messages(&lab, lane, Mpi::Intel);
    check_fortran(&lab, lane, Mpi::Intel, 1);
}

on_both_lanes! {
    open_mpi_messages_match,
    mpich_messages_match,
    fortran_calls_count_once_at_the_users_line,
    mpi4py_is_counted_from_its_first_call,
    two_mpis_at_once_stay_apart,
    an_unknown_mpi_gets_calls_and_times,
    freed_and_cancelled_requests_leave_nothing_unmatched,
    phases_and_functions_are_the_programs_own,
    #[ignore = "needs conda-forge's MPIs: cargo xtask test --conda"]
    version_5_and_the_standard_abi_match,
    #[ignore = "needs Intel MPI: cargo xtask test --conda"]
    intel_mpi_messages_match,
}

#[test]
fn what_uprobes_cannot_see_is_unknown_and_never_wrong() {
    let lab = Lab::new();
    let run = lab.record(Lane::Uprobe, messages(Mpi::OpenMpi, "hidden"));
    let (report, sent) = (run.report(), run.output().messages());
    report.assert_calls(run.output(), 4);
    let mut placed = 0;
    for row in report.rows("messages") {
        let (count, bytes) = sent.get(&(row.int("from"), row.int("to"))).copied().unwrap_or_default();
        assert!(row.int("count") <= count && row.int("bytes") <= bytes, "{row:#} against {sent:?}");
        assert!(
            row.int("count") < count || row.int("bytes") == bytes || row.int("unknown_sizes") > 0,
            "{row:#}"
        );
        placed += row.int("count");
    }
    let all: u64 = sent.values().map(|pair| pair.0).sum();
    assert!(
        placed > 0 && placed + report["quality"].int("unmatched_messages") >= all,
        "{:#}",
        report["quality"]
    );
}

#[derive(Default)]
struct Messages(Vec<Message>);

impl Observer for Messages {
    fn message(&mut self, message: &Message, _: &Definitions) {
        self.0.push(*message);
    }
}

#[test]
fn attached_mid_run_nothing_is_paired_wrongly_and_open_calls_are_marked() {
    let lab = Lab::new();
    for mpi in Mpi::DEBIAN {
        let program = Workload::new("recording/midrun.c").mpi(mpi).cmd();
        let mut job = lab.start(mpi.run(2, program).env("GATES", "start end"));
        job.wait_at_gate("start", 2);
        let mut run = lab.attach(job.pid(), &["--budget", "off"]);
        // Only samples can show that rank 1 is inside a call.
        std::thread::sleep(std::time::Duration::from_millis(300));
        lab.open_gate("start");
        job.wait_at_gate("end", 2);
        std::thread::sleep(std::time::Duration::from_millis(100));
        run.stop();
        lab.open_gate("end");
        let output = job.wait().ok();
        ["start", "end"].into_iter().for_each(|gate| lab.close_gate(gate));

        let (trace, mut seen) = (run.trace(), Messages::default());
        weft_model::read(&trace, &mut seen);
        let arrivals = output.facts("received");
        for message in seen.0.iter().filter(|message| message.receive.is_some()) {
            let Some(send) = message.send else { continue };
            assert!(send.time <= message.received && message.from != message.to, "{mpi:?}: {message:?}");
            if (message.from.0, message.tag) == (0, 1) {
                let arrival = arrivals.iter().find(|arrival| arrival.int("at") >= message.received).unwrap();
                assert_eq!(message.bytes.0, 4 * arrival.int("received"), "{mpi:?}: {message:?}");
            }
        }
        let report = run.report();
        assert_eq!(report.rank(1)["pid"], arrivals[0]["pid"]);
        assert!(report.messages()[&(0, 1)].0 >= 20, "{:#}", report["messages"]);
        assert!(report.messages().keys().all(|(from, to)| from != to), "{:#}", report["messages"]);

        let definitions = trace.definitions();
        let mut calls = calls_in(&trace);
        calls.retain(|call| definitions.processes[definitions.process_of(call.thread)].rank == Some(1));
        let (first, last) = (&calls[0], &calls[calls.len() - 1]);
        assert_eq!((first.name.as_str(), first.entry), ("MPI_Recv", Entry::AlreadyOpen), "{mpi:?}");
        assert_eq!((last.name.as_str(), last.outcome), ("MPI_Recv", Outcome::StillOpen), "{mpi:?}");
    }
}
