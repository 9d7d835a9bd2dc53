//! Finds this node's processes of a running batch job.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use weft_host::procfs;

use crate::job::{Job, Variables, ancestor_pids};

const START_TIMEOUT: Duration = Duration::from_secs(5);

/// The name of the job that `id` stands for, if a process with these variables belongs to it.
fn membership(id: &str, variables: &Variables) -> Option<String> {
    let get = |name: &str| variables.get(name).map(String::as_str);
    let (job, step) = id.split_once('.').map_or((id, None), |(job, step)| (job, Some(step)));
    let is_job = match job.split_once('_') {
        Some((array, task)) => {
            get("SLURM_ARRAY_JOB_ID") == Some(array) && get("SLURM_ARRAY_TASK_ID") == Some(task)
        }
        None => get("SLURM_JOB_ID") == Some(job),
    };
    if is_job && step.is_none_or(|step| get("SLURM_STEP_ID") == Some(step)) {
        return Some(format!("slurm-{id}"));
    }
    // PBS appends its server's name to the number.
    let is_pbs = get("PBS_JOBID").is_some_and(|full| full == id || full.split('.').next() == Some(id));
    (is_pbs || get("LSB_JOBID") == Some(id)).then(|| format!("batch-{id}"))
}

/// Whether `command` is a weft that watches a job, or a launcher of one.
fn watches(command: &[String], weft: &str) -> bool {
    let mut rest = command.iter().skip_while(|word| word.rsplit('/').next() != Some(weft));
    rest.any(|word| word == "--job" || word.starts_with("--job="))
}

/// The device and inode behind one of a process's links in `/proc`.
fn identity(pid: u32, link: &str) -> Option<(u64, u64)> {
    std::fs::metadata(format!("/proc/{pid}/{link}")).ok().map(|it| (it.dev(), it.ino()))
}

/// Whether `pid` is on another node of this same machine. One sign alone would not do: a rank's container may have
/// its own host name, and a launcher may copy the first node's variables.
fn is_elsewhere(pid: u32, variables: &Variables) -> bool {
    let names = std::env::var("SLURMD_NODENAME").ok().zip(variables.get("SLURMD_NODENAME"));
    names.is_some_and(|(own, its)| own != *its)
        && identity(pid, "ns/uts") != identity(std::process::id(), "ns/uts")
}

/// The processes of the job `id` among those that are `wanted`, oldest first, and what they say of the job.
///
/// It leaves out copies of weft, and whatever waits for a watcher: a recording that waited for the batch script
/// which started it would never end.
pub fn find(id: &str, wanted: impl Fn(u32) -> bool) -> Vec<(u32, Job)> {
    let program = |pid| identity(pid, "exe");
    let own = std::process::id();
    let (weft, path) = (program(own), std::env::current_exe().unwrap_or_default());
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let member = |pid: u32| {
        let variables = procfs::environment(pid);
        let job = membership(id, &variables).filter(|_| !is_elsewhere(pid, &variables))?;
        Some((pid, Job::batch(job, &variables, id.contains('.'))))
    };
    let mut found: Vec<_> =
        procfs::pids().into_iter().filter(|&pid| wanted(pid)).filter_map(member).collect();
    let watchers = found.iter().map(|(pid, _)| *pid).filter(|&pid| watches(&procfs::command(pid), &name));
    let waiting: BTreeSet<_> =
        watchers.chain([own]).flat_map(|pid| ancestor_pids(pid).chain([pid])).collect();
    found.retain(|(pid, _)| !waiting.contains(pid) && program(*pid) != weft);
    found.sort_by_cached_key(|(pid, _)| procfs::Stat::read(*pid, *pid).map(|stat| stat.birth_ticks));
    found
}

/// What the job `id` is, if this node has a process of it. From inside the job, a step that is just starting is waited for.
pub fn describe(id: &str, wanted: impl Fn(u32) -> bool) -> Option<Job> {
    let is_inside = std::env::var("SLURM_JOB_ID").is_ok_and(|own| id.split('.').next() == Some(&own));
    let deadline = Instant::now() + if is_inside { START_TIMEOUT } else { Duration::ZERO };
    loop {
        match find(id, &wanted).into_iter().next() {
            None if Instant::now() < deadline => std::thread::sleep(START_TIMEOUT / 20),
            first => return first.map(|(_, job)| job),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_names_a_job_a_step_or_an_array_task() {
        let slurm = [
            ("SLURM_JOB_ID", "125"),
            ("SLURM_STEP_ID", "0"),
            ("SLURM_ARRAY_JOB_ID", "120"),
            ("SLURM_ARRAY_TASK_ID", "5"),
        ];
        let variables = slurm.map(|(name, value)| (name.into(), value.into())).into();
        let matches = |id: &&str| membership(id, &variables).is_some();
        let ids = ["125", "12", "125.0", "125.1", "120_5", "120_5.0", "120_4", "120", ""];
        assert_eq!(ids.into_iter().filter(matches).collect::<Vec<_>>(), ["125", "125.0", "120_5", "120_5.0"]);
        let pbs = [("PBS_JOBID".into(), "88.server".into())].into();
        assert_eq!(["88", "88.server", "8"].map(|id| membership(id, &pbs).is_some()), [true, true, false]);
    }
}
