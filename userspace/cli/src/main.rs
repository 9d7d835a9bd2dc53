//! The `weft` command. Each verb is a module with its arguments and a `run`.

mod compare;
mod digest;
mod doctor;
mod export;
mod graph;
mod import;
mod input;
mod link;
mod manual;
mod open;
mod pinned_path;
mod progress;
mod project;
mod record;
mod report;
mod run;
mod top;
mod tune;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Puts a parallel program's scheduling, system calls, MPI, OpenMP and device work on one timeline,
/// with no rebuild, and says what made it slow.
#[derive(Parser)]
#[command(name = "weft", version)]
struct Cli {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    Doctor(doctor::Args),
    Record(Box<record::Args>),
    Import(import::Args),
    Report(report::Args),
    Digest(digest::Args),
    Export(export::Args),
    Open(open::Args),
    Graph(graph::Args),
    Top(top::Args),
    Project(project::Args),
    Link(link::Args),
    Tune(tune::Args),
    Run(run::Args),
    Compare(compare::Args),
    Completions(manual::Completions),
    Man(manual::Man),
}

fn run(verb: Verb) -> anyhow::Result<ExitCode> {
    match verb {
        Verb::Doctor(args) => doctor::run(args),
        Verb::Record(args) => record::run(*args),
        Verb::Import(args) => import::run(args),
        Verb::Report(args) => report::run(args),
        Verb::Digest(args) => digest::run(args),
        Verb::Export(args) => export::run(args),
        Verb::Open(args) => open::run(args),
        Verb::Graph(args) => graph::run(args),
        Verb::Top(args) => top::run(args),
        Verb::Project(args) => project::run(args),
        Verb::Link(args) => link::run(args),
        Verb::Tune(args) => tune::run(args),
        Verb::Run(args) => run::run(args),
        Verb::Compare(args) => compare::run(args),
        Verb::Completions(args) => manual::completions(args),
        Verb::Man(args) => manual::man(args),
    }
}

fn main() -> ExitCode {
    match run(Cli::parse().verb) {
        Ok(status) => status,
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("weft: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// A reader such as `head` has seen enough, which is no failure.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let closed = |error: &std::io::Error| error.kind() == std::io::ErrorKind::BrokenPipe;
    error.chain().any(|cause| cause.downcast_ref().is_some_and(closed))
}
