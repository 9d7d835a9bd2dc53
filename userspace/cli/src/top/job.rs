//! `weft top --job`: srun starts one `weft top` on each of the job's nodes, and their snapshots are merged.

use std::collections::BTreeMap;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, bail};
use weft_live::top::Snapshot;
use weft_record::Target;
use weft_report::safe;

/// srun mixes the nodes' lines once they pass a kilobyte, so a snapshot travels in pieces of this many letters.
const PIECE_LETTERS: usize = 150;

/// Prints this node's part of `job`, for [`gather`].
pub fn answer(
    job: &str,
    watch: impl FnOnce(Target) -> anyhow::Result<Option<Snapshot>>,
) -> anyhow::Result<ExitCode> {
    let node = std::env::var("SLURMD_NODENAME").context("--this-node works only under srun")?;
    let mut snapshot = Snapshot::default();
    match watch(Target::Job(job.into())) {
        Ok(Some(watched)) => snapshot = watched,
        Ok(None) => snapshot.note(format!("The job ended on {node}.")),
        Err(error) => snapshot.note(format!("{node} could not be watched: {error:#}")),
    }
    let letters: Vec<_> = snapshot.to_json().chars().collect();
    for piece in letters.chunks(PIECE_LETTERS) {
        super::viewer::print(&(serde_json::to_string(&(&node, String::from_iter(piece)))? + "\n"))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs a Slurm command, and gives its output, its complaints and whether it succeeded.
fn slurm(command: &mut Command) -> anyhow::Result<(String, String, bool)> {
    let program = command.get_program().display().to_string();
    let output = command.stdin(Stdio::null()).output().map_err(|error| {
        anyhow::anyhow!("cannot run {program}: {error}.\n--job needs Slurm's commands; without Slurm, use --pid on each node.")
    })?;
    let [out, errors] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text).trim().to_string());
    Ok((out, safe(&errors.replace('\n', "; ")), output.status.success()))
}

/// The number that srun knows `job` by, which for an array task is not its name, and its nodes.
fn locate(job: &str) -> anyhow::Result<(String, Vec<String>)> {
    let job = job.split('.').next().unwrap_or(job);
    let (list, errors, _) =
        slurm(Command::new("squeue").args(["-h", "-t", "running", "-o", "%A %N", "-j", job]))?;
    let Some((number, list)) = list.lines().next().and_then(|line| line.split_once(' ')) else {
        let errors = if errors.is_empty() { errors } else { format!(" ({errors})") };
        bail!("job {job} is not running{errors}.\n`squeue --me` lists your jobs.");
    };
    let (names, errors, succeeded) = slurm(Command::new("scontrol").args(["show", "hostnames", list]))?;
    anyhow::ensure!(
        succeeded,
        "cannot list the nodes of job {job}: {errors}.\nCheck that scontrol works here."
    );
    Ok((number.into(), names.lines().map(String::from).collect()))
}

/// One snapshot of all of `job`.
pub fn gather(job: &str, interval: Duration) -> anyhow::Result<Snapshot> {
    let (number, nodes) = locate(job)?;
    let mut srun = Command::new("srun");
    // Inside another allocation, these would describe the wrong job.
    let inherited = std::env::vars_os().map(|(name, _)| name);
    for name in inherited.filter(|name| {
        name.as_encoded_bytes().starts_with(b"SLURM_") && !name.as_encoded_bytes().starts_with(b"SLURM_CONF")
    }) {
        srun.env_remove(name);
    }
    let count = nodes.len();
    srun.args([format!("--jobid={number}"), format!("--nodes={count}"), format!("--ntasks={count}")])
        .args([
            "--overlap",
            "--ntasks-per-node=1",
            "--mpi=none",
            "--cpu-bind=none",
            "--kill-on-bad-exit=0",
            "--immediate=30",
        ])
        .arg(std::env::current_exe().context("cannot find weft's own file")?)
        .args([
            "top",
            "--once",
            "--this-node",
            &format!("--job={job}"),
            &format!("--interval={}", interval.as_secs_f64()),
        ]);
    let (out, errors, _) = slurm(&mut srun)?;

    let mut answers: BTreeMap<String, String> = BTreeMap::new();
    for (node, piece) in out.lines().filter_map(|line| serde_json::from_str::<(String, String)>(line).ok()) {
        answers.entry(node).or_default().push_str(&piece);
    }
    let (mut snapshots, mut silent) = (Vec::new(), Vec::new());
    for node in nodes {
        match answers.get(&node).and_then(|json| serde_json::from_str(json).ok()) {
            Some(snapshot) => snapshots.push(snapshot),
            None => silent.push(node),
        }
    }
    anyhow::ensure!(
        !snapshots.is_empty(),
        "no node of job {job} answered: {errors}\nThe job must be yours, and its nodes must see weft at the same path as here."
    );
    let mut merged = Snapshot::merge(snapshots);
    if !silent.is_empty() {
        merged.note(format!("No answer came from {}, whose ranks are missing: {errors}", silent.join(", ")));
    }
    Ok(merged)
}
