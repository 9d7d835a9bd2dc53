//! Benchmarks, by topic. A topic is a module with a `run` function and a row in [`TOPICS`].

mod advice;
mod analysis;
mod long_runs;
pub mod measure;
mod overhead;
mod recorder;
mod ring;
mod startup;
mod system;
mod tracers;
mod tune;
mod viewers;

use anyhow::{Result, bail};
pub use measure::{Bench, Variant};

use crate::setup::{self, Need};
use crate::shell;

type Topic = (&'static str, fn(&Bench) -> Result<()>);

const TOPICS: &[Topic] = &[
    ("startup", startup::run),
    ("halo", overhead::halo),
    ("mpi", overhead::mpi),
    ("openmp", overhead::openmp),
    ("opencl", overhead::opencl),
    ("python", overhead::python),
    ("lmp", overhead::lammps),
    ("hpcc", overhead::hpcc),
    ("jobs", overhead::jobs),
    ("recorder", recorder::run),
    ("scale", recorder::scale),
    ("long-runs", long_runs::run),
    ("analysis", analysis::run),
    ("page", viewers::page),
    ("perfetto", viewers::perfetto),
    ("advice", advice::run),
    ("sleeps", system::sleeps),
    ("all", system::all),
    ("tune", tune::run),
];

/// Runs benchmarks with the optimised build, and prints the best figures and the medians.
#[derive(clap::Args)]
pub struct Args {
    /// The topics to run. The default is all of them.
    #[arg(value_parser = clap::builder::PossibleValuesParser::new(TOPICS.iter().map(|topic| topic.0)))]
    topics: Vec<String>,
    /// How often each variant runs.
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Uses small inputs, to check that the benchmarks work. The figures mean little.
    #[arg(long)]
    quick: bool,
    /// A shell command of your own, for the topic `jobs`. It runs in an empty folder. Can be repeated.
    #[arg(long = "job", value_name = "COMMAND")]
    jobs: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    setup::prepare(Need::Bench)?;
    shell::build_release()?;
    let bench = Bench { rounds: args.rounds, quick: args.quick, jobs: args.jobs };
    let mut failed = Vec::new();
    for &(name, topic) in TOPICS {
        if args.topics.is_empty() || args.topics.iter().any(|wanted| wanted == name) {
            println!("\n# {name}");
            failed.extend(topic(&bench).err().map(|error| format!("{name}: {error:#}")));
        }
    }
    if !failed.is_empty() {
        bail!(failed.join("\n"));
    }
    Ok(())
}
