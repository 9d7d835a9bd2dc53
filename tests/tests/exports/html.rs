//! The HTML report in Chromium: its figures are the JSON report's, and its controls work by mouse and by keyboard.

use std::path::Path;

use serde_json::{Value, json};
use weft_analysis::names::kernel_name;
use weft_analysis::units::{count, duration};
use weft_proto::schema::{Queue, RankRun};
use weft_proto::*;
use weft_tests::browser::browse;
use weft_tests::{
    Cmd, Fields, Lab, Lane, Mpi, OpenMp, Report, Workload, assert_close, root, workload_source,
};

use crate::save;

const NAME: &str = "</title></style></svg><script>alert(1)</script><img src=/x>\"'&amp;";
const TICK: Nanos = 10_000_000;

/// A ring with a reduction in each step. One rank computes longest, 617 of 1,000, and every name is markup.
pub fn job(count: u32) -> Builder {
    let mut b = Builder::default();
    (b.host.name, b.host.command, b.host.sample_period_ns) = (NAME.into(), vec![NAME.into()], TICK);
    let (ranks, comm) = b.world(count);
    b.definitions.processes.iter_mut().for_each(|process| process.name = NAME.into());
    let [main, hot] = [b.frame("main", NAME, 88), b.frame(NAME, NAME, 12)];
    let (stack, name) = (b.stack(&[main, hot]), b.name(NAME));
    let exchange = b.function(Api::Mpi, "MPI_Sendrecv", Role::PointToPoint);
    let (reduce, launch) = (
        b.function(Api::Mpi, "MPI_Allreduce", Role::Collective),
        b.function(Api::Opencl, NAME, Role::Enqueue),
    );
    let (request, tag, bytes) = (RequestId::NONE, 0, Bytes(4096));
    for (rank, &thread) in RankRun::unpack(&b.definitions.communicators[0].members.clone()).zip(&ranks) {
        let queue = b.define(|id| Queue { id, process: id, device_name: NAME.into(), ..Default::default() });
        let [next, previous] = [1, count - 1].map(|hop| WorldRank(((rank + hop) % count) as i32));
        for step in 0..2 {
            let (start, work) =
                (step * 10 * TICK, if rank == 617 % count { 8 } else { 2 + u64::from(rank) / 400 });
            let inside = [
                Kind::Send { comm, peer: next, tag, bytes, request },
                Kind::Post { comm, peer: previous, tag, request },
                Kind::Received { request, peer: previous, tag, bytes },
            ];
            b.call(thread, exchange, main, start..start + TICK / 2, &inside);
            let (command, kind, memory) = (CommandId(step as u32 + 1), CommandKind::Kernel, Memory::Unknown);
            let enqueue =
                Kind::Enqueue { queue, command, kind, name, bytes: Bytes(0), memory, blocking: false };
            b.call(thread, launch, main, start + TICK - 10..start + TICK, &[enqueue]);
            let [from, end] = [1, work].map(|time| DeviceTime(start + time * TICK));
            let (timing, fit) = (Timing::Device, FitId::NONE);
            b.event(
                end.0,
                ThreadId::NONE,
                Kind::Executed { queue, command, timing, fit, queued: from, submit: from, start: from, end },
            );
            (1..=work).for_each(|tick| {
                b.event(start + tick * TICK + 5, thread, Kind::Sample { stack, cpu: 0, in_kernel: false })
            });
            let (pattern, root) = (Pattern::AllToAll, WorldRank::ANY);
            let sum = Kind::Collective { comm, pattern, root, sent: bytes, received: bytes, request };
            b.call(thread, reduce, main, start + (work + 1) * TICK..start + 10 * TICK, &[sum]);
        }
    }
    b
}

/// What the function `tour` of tour.cjs sees in the page of `trace`.
fn visit(lab: &Lab, trace: &Path, flags: &[&str], tour: &str) -> Value {
    let page = lab.fresh_path("html");
    lab.run(Cmd::weft(["report", "-o"]).arg(&page).arg(trace).args(flags)).ok();
    let module = json!(root().join("tests/tests/exports/tour.cjs"));
    lab.run(browse(&page, &format!("return require({module}).{tour}(user);"))).ok().json()
}

/// The nanoseconds of a cell such as `1.25 ms`. An empty one is 0.
fn nanoseconds(cell: &Value) -> f64 {
    let Some((number, unit)) = cell.as_str().unwrap().split_once(' ') else { return 0.0 };
    number.parse::<f64>().unwrap()
        * 1000f64.powi(["ns", "µs", "ms", "s"].iter().position(|it| *it == unit).unwrap() as i32)
}

/// The cells of the row that starts with `name`, in the table of `view` that starts with `headers`.
#[track_caller]
fn row<'a>(page: &'a Value, view: &str, headers: &str, name: &str) -> &'a Value {
    let rows = page["views"][view].rows(headers);
    rows.iter()
        .find(|row| row[0].as_str().unwrap().starts_with(name))
        .unwrap_or_else(|| panic!("{name} in {rows:?}"))
}

fn sum(rows: &[Value], key: &str, wanted: impl Fn(&Value) -> bool) -> u64 {
    rows.iter().filter(|row| wanted(row)).map(|row| row[key].as_u64().unwrap_or(0)).sum()
}

/// Tours the page of `trace`, and asserts that each view has the figures of the JSON report.
fn assert_views(lab: &Lab, trace: &Path) -> (Value, Report) {
    let (page, report) = (visit(lab, trace, &[], "everyView"), lab.report(trace, &[]));
    assert_eq!(page["faults"], json!([]));
    assert_eq!(page.rows("first")[..3], ["Summary", "What to do", "Timeline"]);
    assert_eq!(page["tiles"][0], format!("{}recorded", duration(report.int("duration_ns"))));
    for (shown, rows, key) in
        [(&page["actions"], "actions", "text"), (&page["views"]["Findings"]["findings"], "findings", "title")]
    {
        let shown =
            Vec::from_iter(shown.as_array().unwrap().iter().map(|it| it.as_str().unwrap().to_lowercase()));
        assert_eq!(shown.len(), report.rows(rows).len());
        shown
            .iter()
            .zip(report.rows(rows))
            .for_each(|(text, row)| assert!(text.ends_with(&row.text(key).to_lowercase()), "{text}"));
    }

    // The profile and the call tree come from the timeline, which is made apart from the report.
    let waits = report.rows("waits");
    for call in waits.iter().take(3).map(|wait| wait.text("call")).filter(|call| call.starts_with("MPI_")) {
        let shown = nanoseconds(&row(&page, "Overview", "Function, Own time", call)[4]);
        assert_close(call, shown, sum(waits, "total_ns", |wait| wait["call"] == call) as f64, 0.01);
    }
    let waiting = |view: &str, headers, column: usize| {
        page["views"][view].rows(headers).iter().map(move |row| nanoseconds(&row[column]))
    };
    let most = waiting("Call tree", "Function, Time", 5).fold(0.0, f64::max);
    assert!(most <= 1.01 * waiting("Overview", "Function, Own time", 4).sum::<f64>());

    let sampled = sum(report.rows("call_tree"), "total_ns", |node| node["parent"].is_null());
    assert!(
        page.rows("flames")
            .contains(&json!(["On a CPU, whole run", format!("{} in all", duration(sampled))])),
        "{}",
        page["flames"]
    );
    let functions = page["views"]["Flame graph"].rows("Function, Module").iter().map(|row| &row[2]);
    let expected = report.rows("functions").iter().map(|row| json!(duration(row.int("self_ns"))));
    assert_eq!(Vec::from_iter(functions.cloned()), Vec::from_iter(expected));
    for line in report.rows("lines").iter().take(3) {
        let place = format!("{}:{} ", line.text("file").rsplit('/').next().unwrap(), line["line"]);
        assert_eq!(row(&page, "Source", "Hot line, Time", &place)[1], duration(line.int("self_ns")));
    }
    let place = |wait: &Value| json!([wait["site"]["file"], wait["site"]["line"]]);
    if let Some(longest) = waits.iter().find(|wait| wait["site"]["line"].is_u64()) {
        let ns = sum(waits, "total_ns", |wait| place(wait) == place(longest));
        let (lines, line) = (page["views"]["Source"].rows("lines"), longest["site"]["line"].to_string());
        assert!(
            lines.iter().any(|it| it[3] == line && it[1] == duration(ns)),
            "{ns} ns at {line}: {lines:?}"
        );
    }
    if let Some(name) =
        report.rows("calls").iter().find(|row| row["api"] == "mpi").map(|row| row.text("name"))
    {
        let [calls, ns] =
            ["count", "total_ns"].map(|key| sum(report.rows("calls"), key, |row| row["name"] == name));
        let cells = row(&page, "Calls", "Function, Count", name);
        assert_eq!([&cells[1], &cells[2]], [&count(calls), &duration(ns)]);
    }
    for pair in report.rows("messages").iter().take(3) {
        let name = format!("rank {} to rank {}", pair["from"], pair["to"]);
        assert_eq!(row(&page, "Messages", "Pair, Messages", &name)[1], count(pair.int("count")));
    }
    if let Some(name) =
        report.rows("device_commands").iter().find(|row| row["kind"] == "kernel").map(|row| row.text("name"))
    {
        let ns = sum(report.rows("device_commands"), "device_ns", |row| row["name"] == name);
        assert_eq!(row(&page, "Devices", "Command, Kind", &kernel_name(name))[3], duration(ns));
    }
    for process in
        report.rows("processes").iter().filter(|row| !row["rank"].is_null() && !row["on_cpu_ns"].is_null())
    {
        let cells = row(&page, "Processes", "Process, Host", &format!("rank {} ", process["rank"]));
        assert_eq!(cells[3], duration(process.int("on_cpu_ns")));
    }
    (page, report)
}

/// Asserts that the first action leads to `function` in the call tree and the flame graph, and to a line with `text`.
fn assert_evidence(page: &Value, function: &str, text: &str) {
    let evidence = &page["evidence"];
    assert_eq!(evidence["call tree"], json!(["Call tree", function]));
    let ends = |link: &str| [0, 1].map(|index| evidence[link][index].as_str().unwrap_or_default());
    assert!(matches!(ends("flame graph"), ["Flame graph", frame] if frame.ends_with(function)), "{evidence}");
    assert!(matches!(ends("source"), ["Source", line] if line.contains(text)), "{evidence}");
}

#[test]
fn a_thousand_ranks_have_the_reports_figures_and_names_stay_text() {
    let lab = Lab::new();
    let (page, _) = assert_views(&lab, &save(&lab, &[job(1000)]));
    assert_eq!(page.text("title"), format!("weft report: {NAME}"));
    assert_eq!(page["evidence"]["call tree"], json!(["Call tree", NAME]));
}

#[test]
fn every_control_works_by_mouse_and_by_keyboard() {
    let lab = Lab::new();
    let seen = visit(&lab, &save(&lab, &[job(1000)]), &[], "everyControl");
    // Each of the two steps has 5 ms of exchange, computation, a wait until 90 ms, and 10 ms of reduction.
    let [reduce, exchange] = ["MPI_Allreduce", "MPI_Sendrecv"];
    let main = |twist| json!([format!("{twist}main"), "200 s", "100%", "", "", "104 s", "104 ms"]);
    let expected = json!({
        "legend": ["computation 33%", "waiting 52%", "transfer 15%", "device 0.0%"],
        "light": "85 176 140",
        "dark": "63 160 131",
        "onlyWaiting": ["17 21 26", "249 115 22"],
        "zoomed": "297 512",
        "tip": ["100% wait_at_nxn: MPI_Allreduce"],
        "thinRow": { "tips": 1, "clicked": ["rank 617"] },
        "lateRank": {
            "who": ["rank 617; rank 617, device 0"],
            "profile": [[NAME, "170 ms", ""], [reduce, "20.0 ms", ""], [exchange, "10.0 ms", ""]],
        },
        "tree": [
            main('▾'),
            [reduce, "124 s", "62%", "", "124 s", "104 s", ""],
            [NAME, "66.1 s", "33%", "", "66.1 s", "", "104 ms"],
            [exchange, "10.0 s", "5.0%", "", "10.0 s", "", ""],
        ],
        "spread": {
            "extremes": ["Without waits: least 50.0 ms (rank 0), mean 66.1 ms, most 170 ms (rank 617)"],
            "tallest": "rank 617: 170 ms",
        },
        "shut": [main('▸')],
        "shutRows": 1,
        "searched": ["main", reduce],
        "matched": ["Matches: 134 s (67%)", reduce, "MPI…recv"],
        "flame": ["main", reduce, "124 s (62%) in MPI_Allreduce"],
        "sorted": ["rank 999 to rank 0", "rank 998 to rank 999"],
        "filtered": ["rank 617 to rank 618", "rank 616 to rank 617"],
    });
    expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&seen[key], value, "{key}"));

    // From 116 ms on, the ranks compute for 22 s in all. From 25 to 125 ms, rank 1 waits for 60 ms.
    let (dragged, keys) = (&seen["dragged"], &seen["keys"]);
    assert_eq!(
        [&dragged["range"][0], &keys["who"][0], &keys["sight"]],
        ["--from 0.1160s --to 0.2000s", "rank 1", "64 320"]
    );
    assert_close("a range's computation", nanoseconds(&dragged["profile"][1][1]), 22e9, 0.01);
    assert_close("a rank's wait in a range", nanoseconds(&keys["profile"][0][2]), 60e6, 0.02);
}

#[test]
fn a_hybrid_jobs_page_leads_from_its_first_action_to_the_line() {
    let lab = Lab::new();
    let program = Workload::new("demo.c").mpi(Mpi::OpenMpi).openmp(OpenMp::Gnu).opencl().cmd();
    let job = Mpi::OpenMpi.run(2, program).env("OMP_NUM_THREADS", "2").env("OMP_WAIT_POLICY", "passive");
    let run = lab.record(Lane::Inline, job);
    let (page, report) = assert_views(&lab, &run.path);
    let site = &report["actions"][0]["site"];
    let source = std::fs::read_to_string(site.text("file")).unwrap();
    let line = source.lines().nth(site.int("line") as usize - 1).unwrap();
    assert_evidence(&page, "rebuild_tables", line);
    let idle = sum(report.rows("waits"), "total_ns", |wait| wait["kind"] == "omp_idle");
    let shown = nanoseconds(&row(&page, "Overview", "Function, Own time", "[idle OpenMP thread]")[4]);
    // The report also counts the time before a worker was created.
    assert!(shown > 0.5 * idle as f64 && shown < 1.01 * idle as f64, "{shown} of {idle}");

    let written =
        |flags: &[&str]| lab.run(Cmd::weft(["report", "--full"]).args(flags).arg(&run.path)).ok().stdout;
    let word = line.split([' ', '(', '[']).max_by_key(|word| word.len()).unwrap();
    for format in ["html", "text"] {
        let [with, without] = [&["--format", format][..], &["--format", format, "--no-source"]].map(written);
        assert!(with.contains(word) && !without.contains(word), "{word} in {format}");
    }
}

#[test]
fn a_python_jobs_page_leads_to_the_python_line() {
    let lab = Lab::new();
    let script = Cmd::new("/usr/bin/python3").arg(workload_source("computation/late_rank.py"));
    let run = lab.record(Lane::Inline, Mpi::OpenMpi.run(2, script));
    assert_evidence(&assert_views(&lab, &run.path).0, "slow_python_loop", "# the slow line");
}

#[test]
fn a_summary_without_events_has_a_page_without_a_timeline() {
    let lab = Lab::new();
    let run = lab.record_with(&["--no-trace"], Cmd::shell("head -c 100M /dev/zero | sha256sum"));
    let page = lab.path("summary.html");
    lab.run(Cmd::weft(["report", "-o"]).arg(&page).arg(&run.path)).ok();
    let script = "await user.click('nav a', 'Flame'); return [await user.texts('h2'), await user.texts('.flame button')];";
    let seen = lab.run(browse(&page, script)).ok().json();
    assert!(seen[0][0] == "Flame graph" && seen[1][0].is_string(), "{seen}");
}
