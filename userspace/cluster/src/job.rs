//! The job that a process is a rank of, from its launcher's variables.

use std::collections::BTreeMap;

use weft_host::procfs;
use weft_proto::schema;

use crate::hostlist;

pub(crate) type Variables = BTreeMap<String, String>;

/// Slurm numbers its own steps, such as the batch script's, from here.
const SLURM_SPECIAL_STEPS: u32 = 0xffff_fff0;

/// A launcher's run, as one of its ranks sees it. A count that the launcher did not give is 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Job {
    /// The same on every node.
    pub name: String,
    /// The world rank.
    pub rank: u32,
    /// Its index among this node's ranks.
    pub local_rank: u32,
    /// The launcher's process on this node, if it is known.
    pub launcher: Option<u32>,
    size: u32,
    pub(crate) local_size: u32,
    nodes: u32,
    hosts: Vec<String>,
    /// Slurm's name for this node.
    node: String,
}

/// A process above a rank.
struct Ancestor {
    pid: u32,
    command: Vec<String>,
}

impl Ancestor {
    fn is(&self, names: &[&str]) -> bool {
        let program = self.command.first().and_then(|path| path.split(' ').next()?.rsplit('/').next());
        program.is_some_and(|program| names.iter().any(|name| program.starts_with(name)))
    }

    fn option(&self, names: &[&str]) -> Option<&str> {
        let is_named = |word: &str| word.starts_with('-') && names.contains(&word.trim_start_matches('-'));
        self.command.windows(2).find(|pair| is_named(&pair[0])).map(|pair| pair[1].as_str())
    }
}

/// The ancestors of `pid`, nearest first.
pub(crate) fn ancestor_pids(pid: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(pid), |&pid| Some(procfs::Stat::read(pid, pid)?.parent)).skip(1).take(64)
}

fn ancestors(pid: u32) -> Vec<Ancestor> {
    ancestor_pids(pid).map(|pid| Ancestor { pid, command: procfs::command(pid) }).collect()
}

/// Intel's Hydra names its run in a variable. MPICH's does not, but tells every proxy the one address to report to.
fn hydra_name(variables: &Variables, ancestors: &[Ancestor]) -> Option<String> {
    let proxy = ancestors.iter().find(|it| it.is(&["hydra_pmi_proxy"]))?;
    if let Some(id) = variables.get("I_MPI_HYDRA_UUID") {
        return Some(format!("hydra-{id}"));
    }
    Some(format!("hydra-{}.{}", proxy.option(&["control-port"])?, proxy.option(&["pgid"]).unwrap_or("0")))
}

/// The name of the Hydra run that started `pid`, if one did.
pub fn hydra_run(pid: u32, variables: &Variables) -> Option<String> {
    variables.get("MPI_LOCALNRANKS").and_then(|_| hydra_name(variables, &ancestors(pid)))
}

/// The name of the `torchrun` job that a process with these variables is in, if it is in one.
pub fn torchrun_name(variables: &Variables) -> Option<String> {
    variables.get("TORCHELASTIC_RUN_ID")?;
    Some(format!("torchrun-{}:{}", variables.get("MASTER_ADDR")?, variables.get("MASTER_PORT")?))
}

fn slurm_hosts(variables: &Variables, list: &str) -> Vec<String> {
    variables.get(list).and_then(|list| hostlist::expand(list)).unwrap_or_default()
}

impl Job {
    /// The job that this process is a rank of.
    pub fn current() -> Option<Self> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect();
        Self::read(&variables, &ancestors(std::process::id()), &host_name())
    }

    /// The job that `pid` is a rank of. Its parent may be the weft that stands in for it.
    pub fn of(pid: u32) -> Option<Self> {
        let (variables, ancestors, host) = (procfs::environment(pid), ancestors(pid), host_name());
        Self::read(&variables, &ancestors, &host)
            .or_else(|| Self::read(&variables, ancestors.get(1..)?, &host))
    }

    /// A batch job, or one step of it, that has a process with these variables.
    pub(crate) fn batch(name: String, variables: &Variables, is_step: bool) -> Self {
        let hosts =
            slurm_hosts(variables, if is_step { "SLURM_STEP_NODELIST" } else { "SLURM_JOB_NODELIST" });
        let node = variables.get("SLURMD_NODENAME").cloned().unwrap_or_default();
        Self { name, nodes: hosts.len() as u32, hosts, node, ..Self::default() }
    }

    /// A rank inherits the variables of every launcher around it, so the innermost kinds come first.
    fn read(variables: &Variables, ancestors: &[Ancestor], host: &str) -> Option<Self> {
        let text = |name: &str| variables.get(name);
        let number = |name: &str| text(name)?.parse::<u32>().ok();
        let place = |[rank, size, local_rank, local_size]: [&str; 4]| {
            Some(Self {
                rank: number(rank)?,
                size: number(size).unwrap_or(0),
                local_rank: number(local_rank)?,
                local_size: number(local_size).unwrap_or(0),
                node: text("SLURMD_NODENAME").cloned().unwrap_or_default(),
                ..Self::default()
            })
        };
        let launcher = |names: &[&str]| ancestors.iter().find(|it| it.is(names));
        // Only the node where mpirun runs can see these, and only its own name shows that they are host names.
        let typed_hosts = || {
            let list =
                launcher(&["mpirun", "mpiexec", "orterun", "prterun"])?.option(&["H", "host", "hosts"])?;
            let mut hosts: Vec<_> = list.split(',').filter_map(|it| it.split(':').next()).collect();
            hosts.sort_unstable();
            hosts.dedup();
            let hosts: Vec<_> = hosts.into_iter().map(String::from).collect();
            own_name(&hosts, "", host).is_some().then_some(hosts)
        };
        let open_mpi = || {
            let job = place([
                "OMPI_COMM_WORLD_RANK",
                "OMPI_COMM_WORLD_SIZE",
                "OMPI_COMM_WORLD_LOCAL_RANK",
                "OMPI_COMM_WORLD_LOCAL_SIZE",
            ])?;
            let nodes = number("OMPI_MCA_orte_num_nodes").or(number("OMPI_MCA_num_nodes")).unwrap_or(0);
            // A run may use only some of the nodes that it was given.
            let given = [slurm_hosts(variables, "SLURM_JOB_NODELIST"), typed_hosts().unwrap_or_default()];
            Some(Self {
                name: format!("mpirun-{}", text("PMIX_NAMESPACE")?),
                launcher: launcher(&["orted", "prte", "orterun", "mpirun", "mpiexec"]).map(|it| it.pid),
                hosts: given.into_iter().find(|hosts| hosts.len() == nodes as usize).unwrap_or_default(),
                nodes,
                ..job
            })
        };
        let hydra = || {
            let job = place(["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"])?;
            let proxy = ancestors.iter().position(|it| it.is(&["hydra_pmi_proxy"]));
            let by_srun = proxy.and_then(|at| ancestors.get(at + 1)).is_some_and(|it| it.is(&["slurmstepd"]));
            let fills = |hosts: &Vec<_>| hosts.len() * job.local_size as usize == job.size as usize;
            let hosts = match by_srun {
                true => slurm_hosts(variables, "SLURM_STEP_NODELIST"),
                false => typed_hosts().filter(fills).unwrap_or_default(),
            };
            Some(Self {
                name: hydra_name(variables, ancestors).unwrap_or_else(|| format!("hydra-{}-ranks", job.size)),
                launcher: proxy.map(|at| ancestors[at].pid),
                nodes: hosts.len() as u32,
                hosts,
                ..job
            })
        };
        let slurm = || {
            let job = place(["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""])?;
            let step = number("SLURM_STEP_ID").filter(|step| *step < SLURM_SPECIAL_STEPS)?;
            let local_size =
                || hostlist::tasks_on(text("SLURM_STEP_TASKS_PER_NODE")?, number("SLURM_NODEID")?);
            Some(Self {
                name: format!("slurm-{}.{step}", text("SLURM_JOB_ID")?),
                launcher: launcher(&["slurmstepd"]).map(|it| it.pid),
                local_size: local_size().unwrap_or(0),
                nodes: number("SLURM_STEP_NUM_NODES").unwrap_or(0),
                hosts: slurm_hosts(variables, "SLURM_STEP_NODELIST"),
                ..job
            })
        };
        let torchrun = || {
            let job = place(["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"])?;
            let is_agent = |word: &String| word.ends_with("torchrun") || word == "torch.distributed.run";
            Some(Self {
                name: torchrun_name(variables)?,
                launcher: ancestors
                    .iter()
                    .find(|it| it.command.iter().take(3).any(is_agent))
                    .map(|it| it.pid),
                nodes: number("GROUP_WORLD_SIZE").unwrap_or(0),
                ..job
            })
        };
        let mut job = torchrun().or_else(open_mpi).or_else(hydra).or_else(slurm)?;
        if job.size > 0 && job.size == job.local_size && job.hosts.len() != 1 {
            (job.nodes, job.hosts) = (1, vec![host.into()]);
        }
        // The one task of `srun --pty bash` is a shell, and what is typed there is no rank.
        let is_child = ancestors.first().is_some_and(|parent| Some(parent.pid) == job.launcher);
        (job.size > 1 || is_child).then_some(job)
    }

    /// How many ranks it has.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// Whether some of its ranks run on other nodes.
    pub fn spans_nodes(&self) -> bool {
        self.nodes > 1 || (1..self.size).contains(&self.local_size)
    }

    /// Whether this is the job's first node, as far as one rank can tell.
    pub fn is_on_first_node(&self) -> bool {
        match own_name(&self.hosts, &self.node, &host_name()) {
            Some(own) => *own == self.hosts[0],
            None => self.rank == self.local_rank,
        }
    }

    /// Enters it in this node's description.
    pub fn describe(&self, host: &mut schema::Host) {
        // Readers look for each of the job's hosts among the files, so both must use the launcher's name.
        host.name = own_name(&self.hosts, &self.node, &host.name).unwrap_or(&host.name).clone();
        (host.job, host.job_nodes, host.job_hosts) = (self.name.clone(), self.nodes, self.hosts.clone());
    }
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// The entry of `hosts` for the machine that Slurm calls `node` and that calls itself `host`.
fn own_name<'a>(hosts: &'a [String], node: &str, host: &str) -> Option<&'a String> {
    let short = host.split('.').next().unwrap_or(host);
    [host, short, node].into_iter().find_map(|name| hosts.iter().find(|it| *it == name))
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=2 SLURM_PROCID=4 SLURM_LOCALID=1 SLURM_NODEID=1 \
        SLURM_STEP_NUM_TASKS=5 SLURM_STEP_TASKS_PER_NODE=3,2 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=n[1-2] \
        SLURM_JOB_NODELIST=n[1-3]";
    const HYDRA: &str = "PMI_RANK=1 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
    const PROXY: &str = "/bin/hydra_pmi_proxy --control-port head:4100 --pgid 0 --proxy-id 1";

    fn read(variables: &str, ancestors: &[&str]) -> Option<Job> {
        let pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        let ancestor = |(pid, line): (u32, &&str)| Ancestor {
            pid,
            command: line.split(' ').map(String::from).collect(),
        };
        let ancestors: Vec<_> = (10..).zip(ancestors).map(ancestor).collect();
        Job::read(
            &pairs.map(|(name, value)| (name.into(), value.into())).collect(),
            &ancestors,
            "n2.site.org",
        )
    }

    #[test]
    fn a_slurm_task_knows_its_step_and_its_node_by_slurms_name() {
        let job = read(STEP, &["sh wrapper", "slurmstepd: [7.2]"]).unwrap();
        assert_eq!((job.rank, job.local_size, job.launcher), (4, 2, Some(11)));
        let mut host = schema::Host { name: "n2.site.org".into(), ..Default::default() };
        job.describe(&mut host);
        assert_eq!((&*host.name, &*host.job, host.job_nodes), ("n2", "slurm-7.2", 2));
        assert_eq!(host.job_hosts, ["n1", "n2"]);
    }

    #[test]
    fn torchrun_comes_before_the_step_that_started_it() {
        let own = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 GROUP_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none \
            MASTER_ADDR=n1 MASTER_PORT=29500";
        let job = read(&format!("{STEP} {own}"), &["python /bin/torchrun", "slurmstepd: [7.2]"]).unwrap();
        assert_eq!((&*job.name, job.rank, job.nodes, job.launcher), ("torchrun-n1:29500", 5, 2, Some(10)));
    }

    #[test]
    fn batch_scripts_and_interactive_shells_are_no_ranks() {
        assert_eq!(read("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8", &["sh"]), None);
        assert_eq!(read(&format!("{STEP} SLURM_STEP_ID=4294967290"), &["bash"]), None);
        assert_eq!(read(&format!("{STEP} SLURM_STEP_NUM_TASKS=1"), &["bash", "slurmstepd: [7.2]"]), None);
    }

    #[test]
    fn mpirun_comes_before_the_step_around_it_and_claims_no_unused_node() {
        let own = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=0 \
            OMPI_COMM_WORLD_LOCAL_SIZE=1 OMPI_MCA_orte_num_nodes=2 PMIX_NAMESPACE=99";
        let job = read(&format!("{STEP} {own}"), &["orted", "slurmstepd: [7.2]"]).unwrap();
        assert_eq!((&*job.name, job.rank, job.nodes, job.hosts.len()), ("mpirun-99", 1, 2, 0));
    }

    #[test]
    fn hydra_has_one_name_everywhere_and_hosts_only_where_they_are_sure() {
        let hosts = |variables: &str, above| {
            let job = read(variables, &[PROXY, above]).unwrap();
            assert_eq!((&*job.name, job.spans_nodes()), ("hydra-head:4100.0", true));
            job.hosts.join(" ")
        };
        assert_eq!(hosts(&format!("{STEP} {HYDRA}"), "slurmstepd: [7.2]"), "n1 n2");
        assert_eq!(hosts(HYDRA, "mpiexec -hosts n2:2,n5:2 -n 4"), "n2 n5");
        assert_eq!(hosts(HYDRA, "mpiexec -hosts n2:2,n5:2,n6:2 -n 4"), "");
        assert_eq!(hosts(HYDRA, "mpiexec -hosts 10.0.0.2,10.0.0.5 -n 4"), "");
        assert_eq!(hosts(HYDRA, "sshd"), "");
    }
}
