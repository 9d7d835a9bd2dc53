//! Set-up, tests, benchmarks and packaging: one module a verb.

mod bench;
mod cluster;
mod demo;
mod dist;
mod gpu_check;
mod lint;
mod setup;
mod shell;
mod test;
mod vm;
mod wheels;

use std::process::ExitCode;

use clap::Parser;

/// Tasks for working on weft. Each first installs the system packages that it needs.
#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Verb {
    Demo(demo::Args),
    Dist(dist::Args),
    Test(test::Args),
    Lint(lint::Args),
    Bench(bench::Args),
    Cluster(cluster::Args),
    Vm(vm::Args),
    GpuCheck(gpu_check::Args),
    Setup(setup::Args),
}

fn main() -> ExitCode {
    let result = match Verb::parse() {
        Verb::Demo(args) => demo::run(args),
        Verb::Dist(args) => dist::run(args),
        Verb::Test(args) => test::run(args),
        Verb::Lint(args) => lint::run(args),
        Verb::Bench(args) => bench::run(args),
        Verb::Cluster(args) => cluster::run(args),
        Verb::Vm(args) => vm::run(args),
        Verb::GpuCheck(args) => gpu_check::run(args),
        Verb::Setup(args) => setup::run(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
