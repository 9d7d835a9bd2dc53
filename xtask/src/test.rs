//! Every test, with what it needs: packages, a fresh `weft`, and root.

use anyhow::{Result, ensure};
use weft_tests::{Cuda, Mpi, PYTHONS, optional_dir};

use crate::setup::{self, Need};
use crate::shell::{self, cargo, command};
use crate::wheels;

/// Runs every test. They load BPF programs, so they run through sudo unless you are root.
#[derive(clap::Args)]
pub struct Args {
    /// Runs the optional tier instead: Open MPI 5, MPICH 5, the MPI-5 ABI, Intel MPI, Intel's OpenCL driver,
    /// Apptainer, PyTorch and each Python. Needs micromamba.
    #[arg(long)]
    conda: bool,
    /// Passed to `cargo test`, as in `cargo xtask test --test mpi fortran`.
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    cargo_args: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    setup::prepare(Need::Test)?;
    wheels::install(&Cuda::ALL)?;
    let mut test = cargo();
    test.args(["test", "--workspace", "--locked", "--no-fail-fast"]);
    if !shell::is_root() {
        ensure!(shell::can_sudo(), "the tests load BPF programs, and sudo did not work\nrun them as root");
        // Only the test programs are elevated, not the build. sudo would otherwise replace PATH.
        let path = format!("PATH={}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
        let runner = serde_json::json!(["sudo", "--preserve-env", "env", path]);
        test.args(["--config", &format!("target.'cfg(unix)'.runner={runner}")]);
        // The demo, which runs as this user, shares the cache.
        std::fs::create_dir_all(weft_tests::target_dir().join("workloads"))?;
    }
    test.args(&args.cargo_args);
    if args.conda {
        install_conda_tier()?;
        install_intel_mpi()?;
        // MPICH 5 spins on `sched_yield`, faster than any but the optimised recorder can follow with no budget.
        test.env("WEFT", shell::build_release()?);
        let suites = ["mpi", "coverage", "environments", "computation", "gpu"];
        test.args(suites.into_iter().flat_map(|suite| ["--test", suite]));
        test.args(["--", "--ignored", "--skip", "on_a_gpu"]);
    }
    // `cargo test` builds no binary for another package's tests. With these targets, the features are the same.
    shell::run(cargo().args(["build", "--workspace", "--locked", "--bins", "--tests"]))?;
    shell::run(&mut test)
}

fn install_conda_tier() -> Result<()> {
    let mpis = [Mpi::OpenMpi5, Mpi::Mpich5].into_iter().filter_map(Mpi::conda);
    let others = [
        ("intel-opencl-rt", optional_dir("intel-opencl")),
        ("apptainer", optional_dir("apptainer")),
        ("pytorch-cpu=*=cpu_generic*", optional_dir("pytorch")),
    ];
    let pythons =
        PYTHONS.map(|version| (format!("python={version}"), optional_dir(&format!("python-{version}"))));
    for (package, prefix) in
        mpis.chain(others).map(|(package, prefix)| (package.into(), prefix)).chain(pythons)
    {
        if !prefix.join("lib").exists() {
            ensure!(
                shell::is_installed("micromamba"),
                "micromamba is not in PATH\ninstall it from conda-forge"
            );
            let create = ["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"];
            shell::run(command("micromamba").args(create).arg("--prefix").arg(prefix).arg(package))?;
        }
    }
    Ok(())
}

fn install_intel_mpi() -> Result<()> {
    let Some(prefix) = Mpi::Intel.prefix().filter(|_| !Mpi::Intel.tool("mpicc").exists()) else {
        return Ok(());
    };
    let install = ["-m", "pip", "install", "--quiet", "impi-rt", "impi-devel"];
    shell::run(command("python3").args(["-m", "venv"]).arg(&prefix))?;
    shell::run(command(prefix.join("bin/python")).args(install))
}
