//! Calls and bytes by file, against strace's.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;
use weft_tests::*;

use crate::rows_of;

const SOURCE: &str = "system/files.c";

/// The bytes that were read and written, by path.
type Bytes = BTreeMap<String, [u64; 2]>;

fn program(mode: &str) -> Cmd {
    Workload::new(SOURCE).cmd().arg(mode)
}

/// Temporary files get new names in each run, so only their endings count.
fn add(bytes: &mut Bytes, path: &str, moved: [u64; 2]) {
    let name = Path::new(path).file_name().unwrap_or_default().to_string_lossy();
    let is_temporary = name.starts_with("cc") && name.find('.') == Some(8);
    let sums = bytes.entry(if is_temporary { &name[8..] } else { path }.into()).or_default();
    *sums = [sums[0] + moved[0], sums[1] + moved[1]];
}

fn by_strace(lab: &Lab, job: &Cmd) -> Bytes {
    let calls = "trace=read,write,pread64,pwrite64,readv,writev,preadv,pwritev";
    let (log, mut bytes) = (lab.fresh_path("strace"), Bytes::new());
    std::fs::create_dir(&log).unwrap();
    lab.run(Cmd::new("strace").args(["-ff", "-y", "-s0", "-e", calls, "-o"]).arg(log.join("of")).wrap(job))
        .ok();
    for file in std::fs::read_dir(log).unwrap() {
        for line in std::fs::read_to_string(file.unwrap().path()).unwrap().lines() {
            let Some((call, path)) =
                line.split_once('<').and_then(|(call, rest)| Some((call, rest.split_once('>')?.0)))
            else {
                continue;
            };
            let moved = line.rsplit_once("= ").unwrap().1.parse().unwrap_or(0);
            add(&mut bytes, path, if call.contains("read") { [moved, 0] } else { [0, moved] });
        }
    }
    bytes
}

/// Asserts that weft and strace agree on the files that are `wanted`, of which there are at least `least`.
fn assert_as_strace(lab: &Lab, job: &Cmd, wanted: impl Fn(&str) -> bool, least: usize) -> Report {
    let (report, mut found) = (lab.record_with(&["--budget", "off"], job).report(), Bytes::new());
    for row in report.rows("files") {
        add(&mut found, row.text("path"), [row.int("read_bytes"), row.int("written_bytes")]);
    }
    let [found, expected] = [found, by_strace(lab, job)].map(|mut bytes| {
        bytes.retain(|path, moved| wanted(path) && *moved != [0, 0]);
        bytes
    });
    assert!(expected.len() >= least, "{expected:?}");
    assert_eq!(found, expected);
    report
}

/// Not the loader's reads, which weft's own library adds to, nor those of the kernel's files and of the harness's log.
fn is_data(path: &str) -> bool {
    path.starts_with(['/', '.'])
        && ![".so", "/proc/", "/sys/", "/dev/", ".log"].iter().any(|part| path.contains(part))
}

#[test]
fn tars_bytes_are_straces() {
    let lab = Lab::new();
    assert_as_strace(
        &lab,
        &Cmd::new("tar").args(["-cf", "headers.tar", "-C", "/usr/include", "linux"]),
        is_data,
        500,
    );
}

#[test]
fn a_compilers_bytes_are_straces() {
    let lab = Lab::new();
    let compile = Cmd::new("gcc").args(["-O2", "-c", "-o", "files.o"]).arg(workload_source(SOURCE));
    assert_as_strace(&lab, &compile, is_data, 50);
}

#[test]
fn mpi_io_is_tied_to_its_file_with_straces_bytes() {
    let lab = Lab::new();
    let job = Mpi::Mpich.run(2, Workload::new("system/mpi_io.c").mpi(Mpi::Mpich).cmd());
    let report = assert_as_strace(&lab, &job, |path| path.ends_with("/field.dat"), 1);
    let rows =
        Vec::from_iter(report.rows("files").iter().filter(|row| row.text("path").ends_with("/field.dat")));
    assert_eq!(rows.iter().map(|row| row.int("written_bytes")).sum::<u64>(), 1_000_000);
    for row in rows {
        assert!(row["rank"].is_u64() && row.rows("mpi_io").contains(&"MPI_File_read_at".into()), "{row}");
        assert_eq!(row["outside_ns"], 0);
    }
    let is_library = |row: &&Value| row["rank"].is_u64() && row.text("path").contains("/libmpich");
    let library = report.rows("files").iter().find(is_library).unwrap();
    assert!(library.int("outside_ns") > 0, "{library}");
}

fn file<'a>(report: &'a Report, name: &str) -> &'a Value {
    let row = report.rows("files").iter().find(|row| row.text("path").ends_with(name));
    row.unwrap_or_else(|| panic!("no {name} in {}", report["files"]))
}

#[test]
fn small_writes_and_storms_of_opens_are_found_within_the_budget() {
    let lab = Lab::new();
    for (mode, kind, name, marker) in [
        ("small", "small_io", "/small.log", "small writes"),
        ("storm", "metadata_storm", "/missing.conf", "// storm"),
    ] {
        let report = lab.record_with(&[], program(mode)).report();
        let finding = report.rows("findings").iter().find(|it| it["kind"] == kind);
        let finding = finding.unwrap_or_else(|| panic!("{mode}: {}", report["findings"]));
        assert!(finding.text("file").ends_with(name), "{finding}");
        assert_at(&finding["site"], SOURCE, marker);
        let is_thinned = !report["quality"].rows("thinned").is_empty();
        assert_eq!(file(&report, name)["lower_bound"], is_thinned);
        assert_eq!(finding.text("title").contains("an estimated"), is_thinned, "{finding}");
    }
}

#[test]
fn a_killed_job_keeps_its_figures() {
    let lab = Lab::new();
    let mut run = lab.launch(&[], program("killed"));
    assert_eq!(run.finish().code, 128 + libc::SIGKILL);
    let report = run.report();
    assert_eq!(
        ["writes", "written_bytes", "opens"].map(|key| file(&report, "/killed.log").int(key)),
        [100, 100, 1]
    );
}

#[test]
fn renamed_and_copied_files_have_their_bytes_and_names_stay_text() {
    let lab = Lab::new();
    let run = lab.record_with(&[], program("odd"));
    let report = run.report();
    let bytes = |name| ["read_bytes", "written_bytes"].map(|key| file(&report, name).int(key));
    assert_eq!(
        [bytes("/first.tmp"), bytes("/renamed.dat"), bytes("\u{fffd}.dat")],
        [[0, 3], [12, 4], [0, 12]]
    );
    let text = lab.run(Cmd::weft(["report", "--full"]).arg(&run.path)).ok().stdout;
    assert!(text.contains("[31m") && !text.contains('\x1b'), "{text}");
    let page = lab.run(Cmd::weft(["report", "--format", "html"]).arg(&run.path)).ok().stdout;
    assert!(page.contains("&lt;b&gt;") && !page.contains('\x1b'));
}

#[test]
fn a_page_fault_that_sleeps_is_a_page_fault() {
    let lab = Lab::new();
    let run = lab.record_with(&[], program("mapped").arg(target_dir().join("mapped.dat")));
    let (report, slept) = (run.report(), run.output().fact("slept").float("slept"));
    let faults = report.rows("file_calls").iter().find(|row| row["call"] == "page fault").unwrap();
    assert_at(&faults["site"], SOURCE, "major faults");
    assert_close("the faults", faults.float("count"), slept, 0.05);
    assert!(faults.text("file").ends_with("/mapped.dat"), "{faults}");
    assert_close("the file's", file(&report, "/mapped.dat").float("major_faults"), slept, 0.05);
}

#[test]
fn under_all_paths_are_read_only_of_the_processes_that_are_named() {
    let lab = Lab::new();
    let [named, other] =
        ["weft-named", "weft-other"].map(|name| Workload::new(SOURCE).named(name).cmd().arg("odd"));
    let mut run = lab.watch(&["--all", "--detail", "weft-named", "--detail", "weft-absent"]);
    let [named, other] = [named, other].map(|program| lab.run(program).ok().fact("mode").int("pid"));
    let said = run.stop().stderr;
    assert!(said.contains("No process was named weft-absent") && !said.contains("weft-named"), "{said}");
    let report = run.report();
    assert!(rows_of(&report, "files", named).iter().any(|row| row.text("path").ends_with("/renamed.dat")));
    assert!(rows_of(&report, "files", other).is_empty() && report.counts(other, "syscall")["write"] >= 7);
    let trace = run.trace();
    let definitions = trace.definitions();
    for event in trace
        .events()
        .filter(|it| definitions.processes[definitions.process_of(it.thread)].pid == other as u32)
    {
        use weft_proto::Kind::*;
        match event.kind {
            Accessed { file: name, stack, .. } | Blocked { object: name, stack, .. } => {
                assert!(!name.is_some() && !stack.is_some(), "{event:?}")
            }
            kind => assert!(!matches!(kind, Sample { .. } | Slept { .. } | KernelStack { .. }), "{event:?}"),
        }
    }
}

#[test]
fn the_timeline_has_each_calls_file_and_the_kernels_frames() {
    let lab = Lab::new();
    let run = lab.record_with(&[], crate::sleeper("fsync").cmd(false));
    let [files, frames] = perfetto_query(
        &run.export("perfetto"),
        [
            "select distinct extract_arg(arg_set_id, 'debug.file') glob '*/journal.dat' from slice where name = 'fsync'",
            "select count(*) > 0 from stack_profile_frame where name glob '*sys_fsync' or name = 'do_fsync'",
        ],
    );
    assert!(files == [["1"]] && frames == [["1"]], "{files:?}, {frames:?}");
}

#[test]
fn waiting_for_a_child_to_start_is_no_wait_for_storage() {
    let lab = Lab::new();
    let run = lab.record_with(&[], program("spawn"));
    let report = run.report();
    let parent = report.process(run.output().fact("mode").int("pid"));
    assert!(parent.int("blocked_ns") >= 290_000_000 && parent.int("storage_ns") < 150_000_000, "{parent}");
    assert!(!report.rows("findings").iter().any(|it| it["call"] == "clone"), "{}", report["findings"]);
}
