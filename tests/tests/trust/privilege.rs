//! The guards on weft's own files and sockets, tried on those in the test's folder.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, lchown, symlink};
use std::path::{Path, PathBuf};

use super::unprivileged::weft_with;
use super::*;

/// A second user, who is in the first one's group.
const OTHER: u32 = NOBODY - 1;

fn as_user(uid: u32, command: Cmd) -> Cmd {
    let ids = ["--reuid", &uid.to_string(), "--regid", &NOBODY.to_string(), "--clear-groups"];
    Cmd::new("setpriv").args(ids).wrap(command)
}

/// Whether `uid` may write to `path`, which is what connecting to a socket takes.
fn may_write(lab: &Lab, uid: u32, path: &Path) -> bool {
    lab.run(as_user(uid, Cmd::new("test").arg("-w").arg(path))).code == 0
}

/// A folder that every user may write to, as they may to /tmp.
fn open_folder(lab: &Lab, name: &str, mode: u32) -> PathBuf {
    let folder = lab.path(name);
    fs::create_dir(&folder).unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(mode)).unwrap();
    folder
}

#[track_caller]
fn assert_socket_is_for(lab: &Lab, temporary: &Path, uid: u32) {
    let folders = fs::read_dir(temporary).unwrap().map(|entry| entry.unwrap().path().join("recorder"));
    let [socket] = &folders.filter(|path| path.exists()).collect::<Vec<_>>()[..] else {
        panic!("no one socket")
    };
    for user in [NOBODY, OTHER] {
        assert_eq!(may_write(lab, user, socket), user == uid, "user {user}");
    }
    assert!(!may_write(lab, OTHER, socket.parent().unwrap()));
}

#[test]
fn only_the_jobs_user_reaches_the_socket_and_only_the_recorders_reads_the_trace() {
    let lab = Lab::new();
    let temporary = open_folder(&lab, "t", 0o1777);
    // With no umask to help.
    let careless = |weft| Cmd::shell("umask 0; exec \"$@\"").arg("sh").wrap(weft).env("TMPDIR", &temporary);
    let assert_private = |run: &Recording, uid| {
        let file = run.path.metadata().unwrap();
        assert_eq!((file.uid(), file.mode() & 0o7777), (uid, 0o600));
        assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0, "the socket's folder is left behind");
    };
    for (uid, job) in [(0, puppet()), (NOBODY, puppet().unprivileged())] {
        let mut run = lab.start_recorder(&[], |weft| careless(weft.arg("--").wrap(job)));
        run.recorder.ask("barriers 1");
        assert_socket_is_for(&lab, &temporary, uid);
        run.finish().ok();
        assert_private(&run, uid);
    }

    let mut job = start(&lab, puppet().unprivileged());
    let mut run = attach_as(&lab, &job, &INJECT, careless);
    job.ask("barriers 1");
    assert_socket_is_for(&lab, &temporary, NOBODY);
    run.stop();
    assert_eq!(lane_of(&run.trace(), job.pid()), weft_proto::Lane::Inline);
    assert_private(&run, 0);
}

#[test]
fn root_follows_no_users_link() {
    let lab = Lab::new();
    let vault = open_folder(&lab, "vault", 0o700);
    let theirs = open_folder(&lab, "theirs", 0o755);
    chown(&theirs, Some(NOBODY), None).unwrap();
    fs::write(vault.join("empty"), "").unwrap();
    for (name, target) in
        [("new", vault.join("new")), ("empty", vault.join("empty")), ("folder", vault.clone())]
    {
        symlink(target, theirs.join(name)).unwrap();
        lchown(theirs.join(name), Some(NOBODY), None).unwrap();
    }
    // Root's own link does not make the user's link behind it safe.
    symlink(theirs.join("folder"), lab.path("roots")).unwrap();
    let sudo = |weft: Cmd| {
        let ids = [format!("SUDO_UID={NOBODY}"), format!("SUDO_GID={NOBODY}"), "SUDO_USER=nobody".into()];
        Cmd::new("env").args(ids).wrap(weft)
    };
    for output in [
        "theirs/new",
        "theirs/empty",
        "theirs/folder/new",
        "theirs/folder/",
        "theirs/folder/deeper/",
        "roots/new",
    ] {
        let weft = Cmd::weft(["record", "-o", output, "--", "true"]);
        for command in [weft.clone(), sudo(weft)] {
            let said = lab.run(command);
            assert!(said.code != 0 && said.stderr.contains("cannot write"), "{said}");
            assert_eq!(
                (fs::read_dir(&vault).unwrap().count(), vault.join("empty").metadata().unwrap().len()),
                (1, 0)
            );
        }
    }
    lab.run(Cmd::weft(["record", "--", "true"])).ok();
    let writers: [&[&str]; 4] = [
        &["report", "run.weft", "-o"],
        &["export", "run.weft", "-o"],
        &["export", "run.weft", "--format", "parquet", "-o"],
        &["man"],
    ];
    for (writer, output) in
        writers.iter().flat_map(|it| ["theirs/new", "roots/new"].map(|output| (it, output)))
    {
        let said = lab.run(Cmd::weft(*writer).arg(output));
        assert!(said.code != 0 && said.stderr.contains("another user's symbolic link"), "{said}");
    }
    let said = lab.run(Cmd::weft(["tune", "-o", "roots/plan.toml", "--", "true"]));
    assert!(said.code != 0 && said.stderr.contains("another user's symbolic link"), "{said}");
    assert_eq!(fs::read_dir(&vault).unwrap().count(), 1);
}

#[test]
fn the_library_lies_only_where_no_other_user_can_replace_it() {
    let lab = Lab::new();
    // The shared folders that it falls back on are the test's own here.
    let fallback = open_folder(&lab, "fallback", 0o1777);
    let weft = lab.share(weft_binary());
    let library = |cache: &Path| {
        let script = "mount --bind fallback /var/tmp; exec \"$@\"";
        let job = Cmd::new(&weft).args(["record", "-o"]).arg(lab.fresh_path("weft")).args([
            "--",
            "printenv",
            "LD_PRELOAD",
        ]);
        let namespace = Cmd::new("unshare").args(["--mount", "sh", "-ec", script, "sh"]);
        let said = lab.run(namespace.wrap(as_user(NOBODY, job)).env("XDG_CACHE_HOME", cache)).ok();
        PathBuf::from(said.stdout.trim())
    };
    let own = open_folder(&lab, "own", 0o755);
    chown(&own, Some(NOBODY), None).unwrap();
    let path = library(&own);
    assert!(path.starts_with(&own) && !path.ancestors().take(3).any(|path| may_write(&lab, OTHER, path)));

    let genuine = fs::read(&path).unwrap();
    fs::write(&path, "not the library").unwrap();
    assert!(library(&own) == path && fs::read(&path).unwrap() == genuine);

    let writable = open_folder(&lab, "writable", 0o777);
    let squatted = open_folder(&lab, "squatted", 0o1777);
    chown(open_folder(&lab, "squatted/weft", 0o777), Some(OTHER), None).unwrap();
    for cache in [writable, squatted] {
        let path = library(&cache);
        assert!(fallback.join(path.strip_prefix("/var/tmp").unwrap()).is_file(), "{path:?}");
    }
}

#[test]
fn capabilities_do_not_reach_another_users_process() {
    let lab = Lab::new();
    let weft = weft_with(&lab, "cap_bpf,cap_perfmon,cap_sys_ptrace");
    let program = lab.share(puppet_program().build());
    let mut job = start(&lab, as_user(OTHER, Cmd::new(program)));
    let pid = job.pid().to_string();
    for (flags, cause) in [
        (&["--pid", &pid][..], "belongs to another user"),
        (&["--pid", &pid, "--inject"], "belongs to another user"),
        (&["--all"], "other users' processes"),
    ] {
        let said = lab.run(Cmd::new(&weft).args(["record", "--duration", "1s"]).args(flags).unprivileged());
        assert!(said.code != 0 && said.stderr.contains(cause) && !lab.path("run.weft").exists(), "{said}");
    }
    assert_eq!(job.value("untouched 0"), 1);
}

#[test]
fn the_manual_lists_exactly_the_variables_that_a_trace_may_hold() {
    let between = |file: &str, start: &str, end: &str, quote: char| -> Vec<String> {
        let text = fs::read_to_string(root().join(file)).unwrap();
        let list = text.split_once(start).and_then(|(_, rest)| rest.split_once(end)).expect(start).0;
        list.split(quote).skip(1).step_by(2).map(String::from).collect()
    };
    let listed = between("userspace/record/src/setting.rs", "pub const VARIABLES", "];", '"');
    assert!(listed.len() > 10);
    assert_eq!(between("docs/security.md", "any ending:\n\n", "\n\n", '`'), listed);
}
