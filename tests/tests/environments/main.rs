//! Containers, other C libraries and restricted machines: the job runs as it would untraced, and weft names what it
//! could not record.

mod containers;
mod escapes;
mod restrictions;

use weft_tests::*;

/// How many regions `harm/team.c` runs after its gate.
const REGIONS: u64 = 20;

fn team() -> Workload {
    Workload::new("harm/team.c").openmp(OpenMp::Gnu)
}

/// Runs `script`, and then the wrapped command, in a mount namespace of their own.
fn after_mounting(script: &str) -> Cmd {
    Cmd::new("unshare").args(["--mount", "sh", "-ec", &format!("{script}; exec \"$@\""), "sh"])
}

/// Runs the wrapped command with the system call `perf` or `bpf` refused.
fn refusing(call: &str) -> Cmd {
    Workload::new("harm/refuse.c").cmd().arg(call)
}

/// Runs the wrapped command as `uid`, who can use the lab's folder.
fn as_user(lab: &Lab, uid: u32) -> Cmd {
    let ids = [format!("--reuid={uid}"), format!("--regid={NOBODY}"), "--clear-groups".into()];
    Cmd::new("setpriv").args(ids).env("HOME", lab.path("")).env_remove("XDG_CACHE_HOME")
}
