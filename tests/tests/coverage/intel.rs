//! Intel MPI and Intel's OpenCL driver.

use std::collections::BTreeMap;
use std::path::PathBuf;

use weft_proto::Outcome;
use weft_tests::*;

use crate::has_finding;

const ROUND_TRIPS: &str = "coverage/round_trips.c";

fn round_trips() -> Cmd {
    Workload::new(ROUND_TRIPS).opencl().cmd()
}

fn opencl_driver() -> PathBuf {
    optional_dir("intel-opencl").join("lib/intel-ocl-cpu/libintelocl.so")
}

fn on_intel_driver(job: Cmd) -> Cmd {
    job.env("OCL_ICD_VENDORS", opencl_driver())
}

#[track_caller]
fn assert_reads_wait(report: &Report) {
    report.assert_complete();
    assert!(!has_finding(report, "duplicate_runtimes"));
    let waits = report.rows("waits");
    assert!(waits.iter().any(|row| row["call"] == "clEnqueueReadBuffer"), "{waits:#?}");
}

fn ilp64_calls_have_the_users_lines(lane: Lane) {
    let lab = Lab::new();
    let source = "coverage/ilp64.f90";
    let program =
        Workload::new(source).mpi(Mpi::Intel).flags(["-O0", "-fdefault-integer-8", "-w", "-lmpi_ilp64"]);
    let run = lab.record(lane, Mpi::Intel.run(2, program.cmd()));
    let (report, calls) = (run.report(), calls_in(&run.trace()));
    report.assert_complete();
    assert_eq!(report.messages(), BTreeMap::from([((0, 1), (1, 8))]));
    assert_eq!(calls.len(), 8, "{calls:?}");
    for call in calls {
        assert_eq!(call.site, Some(("ilp64.f90".into(), lines_with(source, &call.name)[0])), "{}", call.name);
    }
}

fn the_opencl_driver_is_recorded_as_pocl_is(lane: Lane) {
    let lab = Lab::new();
    let [on_pocl, on_intel] = [round_trips(), on_intel_driver(round_trips())].map(|job| {
        let run = lab.record(lane, job);
        let report = run.report();
        assert_reads_wait(&report);
        let has_driver =
            run.trace().definitions().modules.iter().any(|(_, it)| it.path.contains("libintelocl"));
        (report.counts(run.output().fact("steps").int("pid"), "opencl"), has_driver)
    });
    assert_eq!(on_intel, (on_pocl.0, true));
    assert_eq!(on_intel.0["clEnqueueNDRangeKernel"], 10);
}

on_both_lanes! {
    #[ignore = "needs the optional tier: cargo xtask test --conda"]
    ilp64_calls_have_the_users_lines,
    #[ignore = "needs the optional tier: cargo xtask test --conda"]
    the_opencl_driver_is_recorded_as_pocl_is,
}

#[test]
#[ignore = "needs the optional tier: cargo xtask test --conda"]
fn attached_calls_to_the_opencl_driver_count_once_and_have_their_ends() {
    let lab = Lab::new();
    let mut job = lab.start(on_intel_driver(round_trips()).env("GATES", "start"));
    job.wait_at_gate("start", 1);
    let mut run = lab.attach(job.pid(), &["--budget", "off"]);
    lab.open_gate("start");
    job.wait().ok();
    run.finish().ok();
    let calls = calls_in(&run.trace());
    assert!(calls.len() == 30 && calls.iter().all(|call| call.outcome == Outcome::Returned), "{calls:?}");
    assert_reads_wait(&run.report());
}

#[test]
#[ignore = "needs the optional tier: cargo xtask test --conda"]
fn a_program_that_links_the_opencl_driver_itself_is_named() {
    let lab = Lab::new();
    let (driver, folder) = (opencl_driver(), opencl_driver().with_file_name(""));
    let libraries = format!("-Wl,-rpath,{}:{}", folder.display(), optional_dir("intel-opencl/lib").display());
    let flags = [driver.display().to_string(), libraries, "-Wl,--allow-shlib-undefined".into()];
    let run = lab.record_with(&[], Workload::new(ROUND_TRIPS).flags(flags).cmd());
    run.report().assert_unrecorded(run.output().fact("steps").int("pid"), "with no loader");
}

#[test]
#[ignore = "needs the optional tier: cargo xtask test --conda"]
fn messages_match_between_nodes_that_ssh_reaches() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab.path(""), 2);
    // It takes the place of ssh, and runs its command on the node.
    let on = |node| cluster.on(node, Cmd::new("sh").arg("-c"));
    let script = format!(
        "#!/bin/sh\nwhile [ \"${{1#-}}\" != \"$1\" ]; do shift; done\nnode=$1; shift\n\
         case $node in node1) exec {} \"$*\";; node2) exec {} \"$*\";; esac\n",
        on("node1"),
        on("node2")
    );
    std::fs::write(lab.path("ssh.txt"), script).unwrap();
    lab.run(Cmd::new("install").args(["ssh.txt", "ssh"])).ok();
    let launcher = Mpi::Intel.launcher(2).args(["-hosts", "node1,node2", "-ppn", "1", "-bootstrap", "ssh"]);
    let launcher = launcher.arg("-bootstrap-exec").arg(lab.path("ssh")).env("I_MPI_HYDRA_IFACE", "eth0");
    let launcher = launcher.env("I_MPI_FABRICS", "ofi").env("FI_PROVIDER", "tcp").env("FI_TCP_IFACE", "eth0");
    let rank = Cmd::weft(["record", "--budget", "off", "-o", "trace/", "--"]);
    let rank = rank.wrap(Workload::new("relay.c").mpi(Mpi::Intel).cmd().arg("5"));
    let run = lab.run(cluster.on_head(launcher.wrap(rank))).ok();
    let report = lab.report(lab.path("trace"), &[]);
    report.assert_complete();
    assert!(lab.path("trace/node1.weft").exists() && lab.path("trace/node2.weft").exists());
    assert_eq!(report.messages(), run.messages());
}
