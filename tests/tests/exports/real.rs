//! Recordings of real programs: each export must agree with the report, and OTF2 with EZTrace too.

use std::collections::BTreeMap;
use std::path::Path;

use weft_tests::{Cmd, Fields, Lab, Lane, Mpi, OpenMp, Recording, Report, Workload, perfetto_query};

use crate::lines;
use crate::otf2::{Record, records, validated};
use crate::parquet::duckdb;

/// Asserts that Perfetto has the report's counts and durations, and an arrow for each message and command.
fn assert_timeline(recording: &Recording, report: &Report) {
    let [calls, commands, arrows, waits] = perfetto_query(
        &recording.export("perfetto"),
        [
            "select case category when 'polls' then 'mpi'
                 when 'counted' then iif(s.name glob 'futex *', 'syscall', 'openmp') else category end,
               replace(replace(s.name, ' (failed polls)', ''), ' (counted calls)', ''), pid,
               sum(iif(category in ('polls', 'counted'), extract_arg(s.arg_set_id, 'debug.count'), 1)),
               sum(case category when 'polls' then extract_arg(s.arg_set_id, 'debug.busy_ns')
                 when 'counted' then extract_arg(s.arg_set_id, 'debug.wait_ns') else dur end)
             from slice s join thread_track t on t.id = track_id join thread using (utid) join process using (upid)
             where category in ('mpi', 'openmp', 'opencl', 'syscall', 'polls', 'counted') group by 1, 2, 3",
            "select extract_arg(arg_set_id, 'debug.kind'), count(*), sum(dur) from slice
             where category = 'device' group by 1 order by 1",
            "select count(*) from flow",
            "select name, sum(dur) from slice where category = 'summary: waiting' and name not glob 'omp_*'
               and name not glob '*_wait' and name != 'lock_contention' group by 1 order by 1",
        ],
    );
    let call = |row: &serde_json::Value| {
        format!(
            "{} {} {} {} {}",
            row.text("api"),
            row.text("name"),
            row["pid"],
            row["count"],
            row["total_ns"]
        )
    };
    let (calls, expected): (Vec<_>, Vec<_>) = (lines(calls), report.rows("calls").iter().map(call).collect());
    let only = |these: &[String], others: &[String]| {
        these.iter().filter(|line| !others.contains(line)).cloned().collect::<Vec<_>>()
    };
    assert_eq!(
        (only(&calls, &expected), only(&expected, &calls)),
        (vec![], vec![]),
        "Perfetto's, then the report's"
    );

    let mut kinds = BTreeMap::<_, (u64, u64)>::new();
    for row in report.rows("device_commands") {
        let (count, time) = kinds.entry(row.text("kind")).or_default();
        (*count, *time) = (*count + row.int("count"), *time + row.int("device_ns"));
    }
    assert_eq!(
        lines(commands),
        kinds.iter().map(|(kind, (count, time))| format!("{kind} {count} {time}")).collect::<Vec<_>>()
    );
    let sources = report.messages().values().chain(kinds.values()).map(|(count, _)| count).sum::<u64>();
    assert_eq!(lines(arrows), [sources.to_string()]);

    let mut in_mpi = BTreeMap::<_, u64>::new();
    for wait in report.rows("waits").iter().filter(|wait| wait.text("call").starts_with("MPI_")) {
        *in_mpi.entry(wait.text("kind")).or_default() += wait.int("total_ns");
    }
    for (kind, ns) in in_mpi.into_iter().filter(|(_, ns)| *ns > 1_000_000) {
        let shown = waits.iter().find(|row| row[0] == kind).map_or(0.0, |row| row[1].parse().unwrap());
        weft_tests::assert_close(kind, shown, ns as f64, 0.02);
    }
}

/// Asserts that the totals over the tables in `folder` are the report's.
fn assert_totals(lab: &Lab, folder: &Path, report: &Report) {
    let checks = [
        ("calls", "api name pid count total_ns", "api, name, pid, sum(count), sum(duration_ns)", "calls"),
        ("messages", "from to count bytes", "from_rank, to_rank, count(*), sum(bytes)", "messages"),
        (
            "device_commands",
            "kind name pid count bytes device_ns",
            "kind, name, pid, count(*), coalesce(sum(bytes), 0), sum(duration_ns)",
            "device_commands",
        ),
        (
            "regions",
            "name pid instances work_ns",
            "function, pid, count(distinct instance), sum(work_ns)",
            "regions",
        ),
    ];
    let queries = checks.map(|(.., sums, table)| {
        format!("select {sums} from '{table}/*/*.parquet' where not paused group by all")
    });
    for ((key, fields, ..), mut rows) in
        checks.into_iter().zip(duckdb(lab, folder, &queries.each_ref().map(String::as_str)))
    {
        let line = |row: &serde_json::Value| {
            fields
                .split(' ')
                .map(|field| row[field].to_string().replace('"', ""))
                .collect::<Vec<_>>()
                .join(" ")
        };
        let mut expected: Vec<_> = report.rows(key).iter().map(line).collect();
        rows.sort();
        expected.sort();
        assert_eq!(rows, expected, "{key}");
    }
}

/// The number of messages sent and their bytes, by the sender's place among the senders, the receiver and the
/// tag. Those of `MPI_Sendrecv` are left out, since EZTrace 2.0 records that call but not its messages.
fn sends(records: &[Record]) -> BTreeMap<(usize, u64, u64), (u64, u64)> {
    let (mut regions, mut found) = (BTreeMap::new(), Vec::new());
    for record in records {
        match record.name.as_str() {
            "ENTER" => _ = regions.insert(record.location, record.get("Region")),
            "MPI_SEND" | "MPI_ISEND" if regions[&record.location] != "MPI_Sendrecv" => found.push(record),
            _ => {}
        }
    }
    let sends = || found.iter();
    let senders: std::collections::BTreeSet<_> = sends().map(|record| record.location).collect();
    let mut totals = BTreeMap::<_, (u64, u64)>::new();
    for send in sends() {
        let [to, tag, bytes] = ["Receiver", "Tag", "Length"].map(|key| send.get(key).parse().unwrap());
        let total = totals.entry((senders.range(..send.location).count(), to, tag)).or_default();
        *total = (total.0 + 1, total.1 + bytes);
    }
    totals
}

#[test]
fn lammps_exports_agree_with_its_report_and_with_eztrace() {
    let lab = Lab::new();
    let lmp = Cmd::new("lmp")
        .args(["-in", "/usr/share/lammps/examples/melt/in.melt", "-log", "none"])
        .env("OMP_NUM_THREADS", "1");
    let recording = lab.record(Lane::Inline, Mpi::OpenMpi.run(2, &lmp));
    let report = recording.report();
    report.assert_complete();
    assert!(report.count("MPI_Send") > 1000);
    assert_timeline(&recording, &report);
    assert_totals(&lab, &recording.export("parquet"), &report);

    let ours = validated(&lab, &recording.export("otf2"));
    lab.run(Mpi::OpenMpi.run(2, Cmd::new("eztrace").args(["-t", "openmpi"]).wrap(lmp))).ok();
    let theirs = records(&lab, &lab.path("lmp_trace/eztrace_log.otf2"));
    assert_eq!(sends(&ours), sends(&theirs));
    let exchanges = theirs.iter().filter(|it| it.name == "ENTER" && it.get("Region") == "MPI_Sendrecv");
    assert_eq!(exchanges.count() as u64, report.count("MPI_Sendrecv"));
    let received = ours.iter().filter(|record| ["MPI_RECV", "MPI_IRECV"].contains(&record.name.as_str()));
    let total = report.messages().values().fold((0, 0), |total, pair| (total.0 + pair.0, total.1 + pair.1));
    assert_eq!(
        received.fold((0, 0), |total, it| (total.0 + 1, total.1 + it.get("Length").parse::<u64>().unwrap())),
        total
    );
}

#[test]
fn clpeak_exports_agree_with_its_report() {
    let lab = Lab::new();
    let clpeak = Cmd::new("clpeak").arg("--kernel-latency").timeout(std::time::Duration::from_secs(300));
    let recording = lab.record(Lane::Inline, clpeak);
    let report = recording.report();
    assert!(report.count("clEnqueueNDRangeKernel") > 1000);
    assert_timeline(&recording, &report);
    assert_totals(&lab, &recording.export("parquet"), &report);
}

weft_tests::on_both_lanes! {
    fn a_hybrid_programs_exports_agree_with_its_report(lane) {
        let lab = Lab::new();
        let program = Workload::new("exports.c").mpi(Mpi::OpenMpi).openmp(OpenMp::Gnu).cmd();
        let recording = lab.record(lane, Mpi::OpenMpi.run(2, program).env("OMP_WAIT_POLICY", "passive"));
        let report = recording.report();
        assert_timeline(&recording, &report);
        assert_totals(&lab, &recording.export("parquet"), &report);

        let records = validated(&lab, &recording.export("otf2"));
        let named = |name: &'static str| records.iter().filter(move |record| record.name == name);
        let counts = ["THREAD_FORK", "MPI_SEND", "MPI_IRECV", "NON_BLOCKING_COLLECTIVE_COMPLETE"];
        assert_eq!(counts.map(|name| named(name).count()), [20; 4]);
        for receive in named("MPI_IRECV") {
            assert_eq!(receive.get("Length").parse(), receive.get("Tag").parse().map(|step: u64| 4 * step));
        }
    }
}
