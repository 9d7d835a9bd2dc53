//! Chooses a trace's processes by pid, command or batch job.

use crate::definitions::Definitions;
use crate::schema::Process;

/// The kernel keeps this much of a program's name.
pub const PROGRAM_NAME_BYTES: usize = 15;

/// Some processes: those that have any of these. The default stands for all.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct ProcessChoice {
    pub pids: Vec<u32>,
    /// Programs' names, without their folders.
    pub commands: Vec<String>,
    /// A batch job's id, such as `123`.
    pub jobs: Vec<String>,
}

impl ProcessChoice {
    /// Whether it has `process`.
    pub fn has(&self, process: &Process, definitions: &Definitions) -> bool {
        let is_command =
            |name: &String| name.as_bytes()[..name.len().min(PROGRAM_NAME_BYTES)] == *process.name.as_bytes();
        let is_job = |id: &String| {
            let recorded_in = definitions.hosts[process.host_id()].job.split_once('-').map(|(_, id)| id);
            let is_it = |own: &str| {
                own.strip_prefix(id.as_str()).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
            };
            process.batch_job().or(recorded_in).is_some_and(is_it)
        };
        *self == Self::default()
            || process.traced
                && (self.pids.contains(&process.pid)
                    || self.commands.iter().any(is_command)
                    || self.jobs.iter().any(is_job))
    }
}

impl Process {
    /// The id of its batch job, from its variables or else from its control group.
    pub fn batch_job(&self) -> Option<&str> {
        let given =
            ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"].into_iter().find_map(|name| self.variables.get(name));
        let in_group = || {
            let (_, rest) =
                ["/job_", "/jobid/", "/job."].into_iter().find_map(|mark| self.cgroup.split_once(mark))?;
            rest.split(['/', '.']).next().filter(|id| id.starts_with(|first: char| first.is_ascii_digit()))
        };
        given.map(String::as_str).or_else(in_group)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_job_is_found_in_its_control_group() {
        for (cgroup, job) in [
            ("/system.slice/slurmstepd.scope/job_123/step_0/user/task_0", Some("123")),
            ("/slurm/uid_1000/job_77/step_batch", Some("77")),
            ("/pbs_jobs.service/jobid/45.server", Some("45")),
            ("/lsf/cluster/job.9.1234.1700000000", Some("9")),
            ("/system.slice/job_runner.service", None),
        ] {
            assert_eq!(Process { cgroup: cgroup.into(), ..Default::default() }.batch_job(), job, "{cgroup}");
        }
    }
}
