//! Runs a job under weft and under its peers. weft has its defaults, and the same cores as the job.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use weft_proto::{Api, Kind, Trace};
use weft_tests::{Cmd, Fields, Lab, Mpi, Output};

use super::Variant;
use super::measure::Samples;

pub const PATIENCE: Duration = Duration::from_secs(600);
pub const INLINE: &[&str] = &[];
pub const UPROBE: &[&str] = &["--probes", "uprobe"];

/// A finished recording.
pub struct Recorded {
    pub output: Output,
    pub trace: Trace,
    pub file: PathBuf,
}

impl Recorded {
    /// With the defaults, a loss is an error: it would make the figure too low.
    pub fn new(lab: &Lab, flags: &[&str], job: &Cmd) -> Result<Self> {
        let file = lab.fresh_path("weft");
        let record = Cmd::weft(["record", "-o"]).arg(&file).args(flags).arg("--").wrap(job);
        let output = lab.run(record.timeout(PATIENCE)).ok();
        let trace = Trace::open(&[&file])?;
        let (lost, unrecorded) = (trace.files()[0].lost_events, trace.definitions().unrecorded.len());
        ensure!(
            !flags.is_empty() || (lost, unrecorded) == (0, 0),
            "weft lost {lost} events and {unrecorded} threads"
        );
        if lost > 0 {
            println!(
                "weft {} lost {lost} events in the next comparison, so its figure is too low",
                flags.join(" ")
            );
        }
        Ok(Self { output, trace, file })
    }

    /// How many MPI calls it has.
    pub fn calls(&self) -> f64 {
        let is_mpi = |function| self.trace.definitions().functions[function].api() == Api::Mpi;
        let calls = self.trace.events().map(|event| match event.kind {
            Kind::Enter { function, .. } if is_mpi(function) => 1,
            Kind::Polls { function, count, .. } if is_mpi(function) => count,
            _ => 0,
        });
        calls.sum::<u64>() as f64
    }

    pub fn bytes_a_call(&self) -> f64 {
        self.trace.files()[0].size as f64 / self.calls()
    }

    /// The CPU time of all the recorder's threads.
    pub fn recorder_cpu_ns(&self) -> f64 {
        self.trace.definitions().hosts.iter().map(|(_, host)| host.recorder_cpu_ns as f64).sum()
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.file);
    }
}

/// Takes a figure from a run.
pub type Figure = fn(&Output) -> f64;

/// What the workload measured.
pub fn own_figure(output: &Output) -> f64 {
    output.facts("ns")[0].float("ns")
}

/// The time of the whole command.
pub fn seconds(output: &Output) -> f64 {
    output.elapsed.as_secs_f64()
}

pub fn plain<'a>(lab: &'a Lab, name: &str, job: Cmd, figure: Figure) -> Variant<'a> {
    Variant::new(name, move || Ok(figure(&lab.run(job.clone().timeout(PATIENCE)).ok())))
}

pub fn weft<'a>(lab: &'a Lab, name: &str, flags: &'a [&str], job: Cmd, figure: Figure) -> Variant<'a> {
    Variant::new(name, move || Ok(figure(&Recorded::new(lab, flags, &job)?.output)))
}

pub fn perf(job: &Cmd) -> Cmd {
    Cmd::new("perf")
        .args("record -q -N -B -e cpu-clock -F 199 --call-graph dwarf -o perf.data --".split(' '))
        .wrap(job)
}

/// EZTrace will not write over an earlier trace. Removing that is no part of its time.
pub fn eztrace<'a>(lab: &'a Lab, ranks: u32, program: &Cmd, figure: Figure) -> Variant<'a> {
    let traced = Cmd::new("eztrace").args(["-t", "openmpi", "-o", "eztrace"]).wrap(program);
    let job = Mpi::OpenMpi.run(ranks, traced).timeout(PATIENCE);
    Variant::new("EZTrace", move || {
        let _ = std::fs::remove_dir_all(lab.path("eztrace"));
        std::fs::create_dir(lab.path("eztrace"))?;
        Ok(figure(&lab.run(&job).ok()))
    })
}

pub fn folder_bytes(path: &Path) -> u64 {
    match path.read_dir() {
        Ok(entries) => entries.flatten().map(|entry| folder_bytes(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |file| file.len()),
    }
}

/// Prints what weft and a peer add. `samples` are the untraced run's, weft's and the peer's.
pub fn print_added(samples: &[Samples], peer: &str) {
    for (name, pick) in [("best", Samples::best as fn(&Samples) -> f64), ("median", Samples::median)] {
        let [ours, theirs] = [1, 2].map(|index| pick(&samples[index]) - pick(&samples[0]));
        println!("  added, {name}: weft {ours:.3}, {peer} {theirs:.3}; weft / {peer} {:.3}", ours / theirs);
    }
}
