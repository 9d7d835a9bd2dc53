//! The inline library in programs that cannot use it, and in a home folder that many nodes share.

use std::collections::BTreeSet;
use std::env::consts::ARCH;
use std::fs;
use std::path::Path;

use super::*;

/// Records `job` on each lane. It must run without a word on its stderr, and be named because of `cause`.
#[track_caller]
fn assert_unharmed_and_named(lab: &Lab, job: &Cmd, cause: &str) {
    let quiet = Cmd::shell("exec \"$@\" 2>stderr").arg("sh").wrap(job);
    fs::create_dir(lab.path("sockets")).unwrap();
    for lane in ["inline", "auto", "uprobe"] {
        let launch = |weft: Cmd| weft.env("TMPDIR", lab.path("sockets")).arg("--").wrap(&quiet);
        let mut run = lab.start_recorder(&["--probes", lane, "--budget", "off"], launch);
        let pid = run.finish().ok().fact("cpu_ns").int("pid");
        assert_eq!(fs::read_to_string(lab.path("stderr")).unwrap(), "");
        let report = run.report();
        if lane == "inline" {
            report.assert_unrecorded(pid, cause);
        } else if report.count("GOMP_parallel") != REGIONS {
            // Uprobes race with a program that does not wait for them.
            let quality = &report["quality"];
            assert!(
                quality["complete"] == false && quality["notes"].to_string().contains("team"),
                "{quality:#}"
            );
        }
    }
}

#[test]
fn a_musl_program_runs_and_is_named() {
    let lab = Lab::new();
    let musl = format!("-specs=/usr/lib/{ARCH}-linux-musl/musl-gcc.specs");
    let runtime = Workload::new("harm/serial_gomp.c").library("libgomp.so").flags([&musl]).build();
    let folder = runtime.parent().unwrap().display();
    let program = team().flags([musl, format!("-L{folder}"), format!("-Wl,-rpath,{folder}")]);
    assert_unharmed_and_named(&lab, &program.cmd(), "musl");
}

fn glibc_path() -> String {
    format!("/lib/{ARCH}-linux-gnu/libc.so.6")
}

/// Copies a file of glibc's into `folder`, with each C string of `renames` replaced by one of the same length.
fn copy_renaming(file: &Path, folder: &Path, renames: &[(String, String)]) {
    let mut bytes = fs::read(file).unwrap();
    for (old, new) in renames {
        let old = [old.as_bytes(), b"\0"].concat();
        let places: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(&old)).collect();
        places.into_iter().for_each(|at| bytes[at..at + new.len()].copy_from_slice(new.as_bytes()));
    }
    fs::write(folder.join(file.file_name().unwrap()), bytes).unwrap();
}

#[test]
fn a_program_on_an_older_glibc_runs_and_is_named() {
    let lab = Lab::new();
    // This machine's glibc, made to look like 2.17: it lacks a version and a function that the library is built for.
    let version = lab.run(Cmd::shell("getconf GNU_LIBC_VERSION | cut -d' ' -f2")).ok().stdout;
    let renames = [(version.trim(), "2.17"), ("_dl_find_object", "_dl_lose_object")];
    let renames = renames.map(|(old, new)| (old.to_owned(), new.to_owned()));
    let old = lab.path("old");
    fs::create_dir(&old).unwrap();
    copy_renaming(glibc_path().as_ref(), &old, &renames);
    let job = Cmd::new("env").arg(format!("LD_LIBRARY_PATH={}", old.display())).wrap(team().cmd());
    assert_unharmed_and_named(&lab, &job, "glibc is older");
}

#[test]
fn the_library_asks_no_loader_for_a_version_or_a_symbol() {
    let lab = Lab::new();
    let script = "readelf -W --dynamic --dyn-syms ${LD_PRELOAD##*:}";
    let tables = lab.record_with(&[], Cmd::shell(script)).output().stdout.clone();
    let imports: Vec<_> =
        tables.lines().filter(|line| line.contains(" UND ") && !line.contains("LOCAL")).collect();
    assert!(imports.len() > 10 && imports.iter().all(|line| line.contains(" WEAK ")), "{tables}");
    assert!(["(VERNEED)", "(RELR)", "ld-linux"].iter().all(|need| !tables.contains(need)), "{tables}");

    // An import with no version binds to the oldest. The library allows for that in these functions only.
    let glibc = lab.run(Cmd::new("readelf").args(["-W", "--dyn-syms", &glibc_path()])).ok().stdout;
    let has_two_versions = |name: &&str| {
        let versions = glibc.lines().filter(|line| line.contains(&format!(" {name}@")));
        BTreeSet::from_iter(versions.map(|line| line.split_whitespace().nth(1))).len() > 1
    };
    let names = imports.iter().filter_map(|line| line.split_whitespace().nth(7)?.split('@').next());
    let mut changed = BTreeSet::from_iter(names.filter(has_two_versions));
    changed.retain(|name| !["memcpy", "realpath"].contains(name));
    assert!(changed.is_empty(), "{changed:?}");
}

#[test]
fn a_container_that_hides_the_library_gets_no_loader_error() {
    let lab = Lab::new();
    let container = after_mounting("library=${LD_PRELOAD##*:}; mount -t tmpfs none ${library%/*}");
    assert_unharmed_and_named(&lab, &container.wrap(team().cmd()), "hides the library");
}

/// `launcher(is_bound)` runs a command in a container that has the library's folder, or not.
fn assert_library_is_carried_in(lab: &Lab, launcher: impl Fn(bool) -> Cmd) {
    // A shell is the container's first program, and the team its second.
    let look = Cmd::shell(r#"ls -l /proc/$$/fd >descriptors; echo "$LD_PRELOAD" >preloaded; exec "$@""#);
    let job = |is_bound| launcher(is_bound).wrap(look.clone().arg("sh").wrap(team().cmd()));
    let read = |file| fs::read_to_string(lab.path(file)).unwrap();
    assert_unharmed_and_named(lab, &job(false), "hides the library");
    assert!(!(read("descriptors") + &read("preloaded")).contains("weft-inline"));
    assert_eq!(lab.record(Lane::Inline, job(true)).report().count("GOMP_parallel"), REGIONS);
    assert!(Path::new(read("preloaded").trim()).is_file() && !read("descriptors").contains("weft-inline"));
}

#[test]
fn a_launcher_that_execs_as_apptainer_does_gets_no_loader_error() {
    let launcher = Workload::new("harm/raw_launcher.c").named("apptainer");
    let hiding = |is_bound| launcher.cmd().arg(if is_bound { "/mnt" } else { "/var/cache" });
    assert_library_is_carried_in(&Lab::new(), hiding);
}

#[test]
#[ignore = "needs the optional tier: cargo xtask test --conda"]
fn apptainer_gets_no_loader_error() {
    let lab = Lab::new();
    let image = "mkdir -p image/etc image/tmp image/var/tmp; ln -s usr/bin usr/lib usr/lib64 image";
    lab.run(Cmd::shell(image)).ok();
    assert_library_is_carried_in(&lab, |is_bound| {
        let apptainer =
            Cmd::new("unshare").arg("--map-root-user").arg(optional_dir("apptainer/bin/apptainer"));
        let binds = format!("/usr,{}{}", target_dir().display(), if is_bound { ",/var/cache" } else { "" });
        apptainer.args(["--silent", "exec", "--userns", "--bind", &binds, "image"])
    });
}

#[test]
fn a_container_that_hides_the_socket_is_named() {
    let lab = Lab::new();
    let container = after_mounting("mount -t tmpfs none $TMPDIR");
    assert_unharmed_and_named(&lab, &container.wrap(team().cmd()), "socket");
}

#[test]
fn a_library_that_another_node_has_just_unpacked_is_not_replaced() {
    let lab = Lab::new();
    let inode = |output: &str| {
        Cmd::weft(["record", "-o", output, "--"])
            .wrap(Cmd::shell("stat -c %i ${LD_PRELOAD##*:}"))
            .unprivileged()
    };
    // The slow node is stopped once it has found no library and written its own copy.
    let stop = Cmd::new("strace").args(["-f", "-e", "trace=fsync", "-e", "inject=fsync:signal=STOP:when=1"]);
    let mut slow = lab.start(stop.wrap(inode("slow.weft")));
    slow.wait_for("stopped by SIGSTOP");
    let first = lab.run(inode("fast.weft")).ok().stdout;
    // SAFETY: it takes no pointer.
    unsafe { libc::kill(-(slow.pid() as i32), libc::SIGCONT) };
    assert_eq!(slow.wait().ok().stdout, first);

    let files: Vec<_> = fs::read_dir(lab.path(".cache/weft")).unwrap().map(|it| it.unwrap().path()).collect();
    let [library] = &files[..] else { panic!("{files:?}") };
    let right = fs::read(library).unwrap();
    fs::write(library, "damaged").unwrap();
    lab.run(inode("again.weft")).ok();
    assert!(fs::read(library).unwrap() == right);
}
