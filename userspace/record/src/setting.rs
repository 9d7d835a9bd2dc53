//! The run's setting: the host, and what a launcher's variables say of a process.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};

use weft_proto::schema;

use crate::procfs;

/// The only variables that a trace holds. A `*` stands for any ending.
pub const VARIABLES: &[&str] = &[
    "OMP_*",
    "GOMP_*",
    "KMP_*",
    "MALLOC_*",
    "GLIBC_TUNABLES",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "OMPI_COMM_WORLD_*",
    "OMPI_MCA_btl*",
    "OMPI_MCA_coll*",
    "OMPI_MCA_hwloc*",
    "OMPI_MCA_io*",
    "OMPI_MCA_mpi_*",
    "OMPI_MCA_mtl*",
    "OMPI_MCA_osc*",
    "OMPI_MCA_pml*",
    "OMPI_MCA_rmaps*",
    "PMIX_NAMESPACE",
    "PMIX_RANK",
    "PMI_RANK",
    "PMI_SIZE",
    "MPICH_*",
    "MPIR_CVAR_*",
    "I_MPI_*",
    "MV2_*",
    "UCX_*",
    "FI_PROVIDER",
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPU_BIND",
    "SLURM_JOB_ID",
    "SLURM_LOCALID",
    "SLURM_NNODES",
    "SLURM_NTASKS",
    "SLURM_PROCID",
    "SLURM_STEP_ID",
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "PBS_JOBID",
    "LSB_JOBID",
    "LOADEDMODULES",
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "POCL_*",
];

/// A tuning variable with one of these in its name may be a credential.
const SECRET_WORDS: [&str; 5] = ["KEY", "TOKEN", "SECRET", "PASSW", "AUTH"];

/// `torchrun` may be one task of a Slurm step, with several ranks.
const RANKS: [&str; 7] = [
    "OMPI_COMM_WORLD_RANK",
    "PMIX_RANK",
    "PMI_RANK",
    "MV2_COMM_WORLD_RANK",
    "PALS_RANKID",
    "RANK",
    "SLURM_PROCID",
];
const SIZES: [&str; 6] = [
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_NTASKS",
];

/// The variables of `environment` that a trace may hold.
pub fn allowed(environment: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let listed = |name: &str| {
        VARIABLES.iter().any(|it| it.strip_suffix('*').map_or(name == *it, |start| name.starts_with(start)))
    };
    let secret = |name: &str| SECRET_WORDS.iter().any(|word| name.to_uppercase().contains(word));
    let kept = environment.iter().filter(|(name, _)| listed(name) && !secret(name)).take(512);
    kept.map(|(name, value)| (name.chars().take(256).collect(), value.chars().take(4096).collect())).collect()
}

/// A process's place in its MPI job, as its launcher gave it.
pub fn placement(pid: u32, environment: &BTreeMap<String, String>) -> weft_decode::Placement {
    let find = |names: &[&'static str]| {
        names.iter().find_map(|&name| Some((name, environment.get(name)?.parse::<u32>().ok()?)))
    };
    let hydra = weft_cluster::hydra_run(pid, environment);
    // Hydra's ranks keep the variables of any launcher around it.
    let by_hydra = |name| find(&[name]).filter(|_| hydra.is_some());
    let torchrun = weft_cluster::torchrun_name(environment);
    let by_torchrun = |name| find(&[name]).filter(|_| torchrun.is_some());
    let rank = by_torchrun("RANK").or(by_hydra("PMI_RANK")).or(find(&RANKS));
    let size = by_torchrun("WORLD_SIZE").or(by_hydra("PMI_SIZE")).or(find(&SIZES));
    let step = || {
        let step =
            format!("slurm-{}.{}", environment.get("SLURM_JOB_ID")?, environment.get("SLURM_STEP_ID")?);
        rank.map(|_| step)
    };
    let job = torchrun.or(hydra).or_else(|| environment.get("PMIX_NAMESPACE").cloned()).or_else(step);
    let job = job.unwrap_or_else(|| format!("pid-{}", rank.map_or(pid, |(name, _)| launcher(pid, name))));
    let size = size.map(|(_, size)| size).filter(|size| *size as usize <= schema::RankRun::MAX_RANKS);
    let by_hydra = environment.get("PMI_SPAWNED").is_some_and(|value| value == "1");
    // Hydra gives a spawned job the run's name, and a proxy of its own.
    let job = if by_hydra { format!("{job}+{}", launcher(pid, "PMI_SPAWNED")) } else { job };
    let spawned = by_hydra || environment.contains_key("OMPI_PARENT_PORT");
    weft_decode::Placement { rank: rank.map(|(_, rank)| rank), size, job, spawned }
}

/// The nearest ancestor that does not itself have the rank `variable`.
fn launcher(pid: u32, variable: &str) -> u32 {
    let mut ancestors =
        std::iter::successors(Some(pid), |&pid| Some(procfs::Stat::read(pid, pid)?.parent)).skip(1).take(64);
    ancestors.find(|&pid| !procfs::environment(pid).contains_key(variable)).unwrap_or(0)
}

#[cfg(target_arch = "x86_64")]
fn vector_bits() -> u32 {
    match (is_x86_feature_detected!("avx512f"), is_x86_feature_detected!("avx")) {
        (true, _) => 512,
        (_, true) => 256,
        _ => 128,
    }
}

/// That of NEON. Arithmetic in SVE is not classified.
#[cfg(target_arch = "aarch64")]
fn vector_bits() -> u32 {
    128
}

/// This machine.
pub fn host() -> schema::Host {
    let (system, cpus) = (rustix::system::uname(), procfs::online_cpus());
    let lines =
        std::fs::File::open("/proc/cpuinfo").into_iter().flat_map(|file| BufReader::new(file).lines());
    let model = lines
        .map_while(Result::ok)
        .find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1.into()));
    schema::Host {
        id: 1,
        name: system.nodename().to_string_lossy().into(),
        kernel: system.release().to_string_lossy().into(),
        architecture: system.machine().to_string_lossy().into(),
        cpu_model: model.unwrap_or_default(),
        cpu_nodes: crate::numa::cpu_nodes(&cpus),
        cpus,
        vector_bits: vector_bits(),
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_variables_that_are_no_secrets_are_kept() {
        let names = [
            "OMP_NUM_THREADS",
            "HOME",
            "AWS_SECRET",
            "UCX_TLS",
            "UCX_IB_AUTH_KEY",
            "OMPI_MCA_orte_precondition_transports",
        ];
        let environment = names.map(|name| (name.to_owned(), "1".to_owned())).into();
        assert_eq!(allowed(&environment).into_keys().collect::<Vec<_>>(), ["OMP_NUM_THREADS", "UCX_TLS"]);
    }
}
