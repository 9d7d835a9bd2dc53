//! The checks that need a GPU.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use weft_tests::{Cuda, Fields, Gpu, Lab, target_dir, use_weft};

use crate::setup::{self, Need};
use crate::shell::{self, cargo, command};
use crate::wheels;

/// Checks live CUDA on this machine's NVIDIA GPU, and measures what tracing adds to a launch. Run it as root.
#[derive(clap::Args)]
pub struct Args {
    /// A Python whose PyTorch is built for CUDA. By default, PyPI's is installed in the build folder.
    #[arg(long)]
    python: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    ensure!(
        Path::new("/dev/nvidiactl").exists(),
        "this machine has no NVIDIA driver (/dev/nvidiactl is missing)\n\
         run this on a machine with a GPU; `cargo xtask test --test gpu` needs none"
    );
    setup::prepare(Need::Build)?;
    wheels::install(&[Cuda::LATEST])?;
    let python = args.python.map_or_else(install_pytorch, Ok)?;
    let weft = shell::build_release()?;
    let mut test = cargo();
    test.args(["test", "--locked", "-p", "weft-tests", "--test", "gpu", "--", "--ignored", "on_a_gpu"]);
    shell::run(test.env("WEFT", &weft).env("WEFT_TORCH", python).env("CUDA_HOME", toolkit()))?;
    use_weft(weft);
    print_launch_cost();
    Ok(())
}

/// Where CUPTI is for a program that brings none: the user's toolkit, or else the wheels.
fn toolkit() -> PathBuf {
    std::env::var_os("CUDA_HOME").map_or_else(|| Cuda::LATEST.folder().join("nvidia/cu13"), PathBuf::from)
}

fn install_pytorch() -> Result<PathBuf> {
    let folder = target_dir().join("nvidia/pytorch");
    shell::run(command("python3").args(["-m", "venv"]).arg(&folder))?;
    shell::run(command(folder.join("bin/pip")).args(["install", "--quiet", "torch", "numpy"]))?;
    Ok(folder.join("bin/python"))
}

fn print_launch_cost() {
    const ROUNDS: usize = 5;
    let (lab, job) = (Lab::new(), Gpu::Real.kernels("launches").env("CUDA_HOME", toolkit()));
    let mut best = [f64::MAX; 2];
    for _ in 0..ROUNDS {
        let plain = lab.run(&job).ok();
        let traced = lab.record_with(&["--calls", "default,cuda"], &job);
        for (best, output) in best.iter_mut().zip([&plain, traced.output()]) {
            *best = best.min(output.fact("launch_ns").float("launch_ns"));
        }
    }
    let [plain, traced] = best;
    println!(
        "A launch, best of {ROUNDS}: {plain:.0} ns untraced, {traced:.0} ns traced ({:.2}×)",
        traced / plain
    );
}
