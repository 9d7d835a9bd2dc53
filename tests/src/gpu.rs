//! Runs `gpu/kernels.c` on a GPU, or on the double of one.

use std::path::{Path, PathBuf};

use crate::{Cmd, Cuda, Workload};

/// What CUDA's driver and CUPTI are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gpu {
    /// The machine's driver, with the CUPTI that `CUDA_HOME` has.
    Real,
    /// `gpu/double`, which is built against NVIDIA's headers.
    Double,
}

fn linked(workload: Workload, libraries: &[&PathBuf]) -> Workload {
    let libraries = libraries.iter().map(|library| library.display().to_string());
    workload.flags(Cuda::LATEST.include_flags()).flags(["-Wl,--no-as-needed"]).flags(libraries)
}

fn double(source: &str, name: &str, needs: &[&PathBuf]) -> PathBuf {
    let library = Workload::new(Path::new("gpu/double").join(source)).library(name);
    linked(library.flags([format!("-Wl,-soname,{name}")]), needs).build()
}

impl Gpu {
    /// The program that does what `mode` says. On the double, `claim` and `nccl` are modes too.
    pub fn kernels(self, mode: &str) -> Cmd {
        let driver = double("driver.c", "libcuda.so.1", &[]);
        let program = Workload::new("gpu/kernels.c");
        if self == Self::Real {
            return linked(program, &[&driver]).cmd().arg(mode);
        }
        let cupti = double("cupti.c", "libcupti.so.13", &[&driver]);
        let nccl = double("nccl.c", "libnccl.so.2", &[&driver]);
        let program = match mode {
            "claim" => linked(program.flags(["-DCLAIMS_CUPTI"]), &[&driver, &cupti]),
            "nccl" => linked(program.flags(["-DUSES_NCCL"]), &[&driver, &nccl]),
            _ => linked(program, &[&driver]),
        };
        let folders = std::env::join_paths([&driver, &cupti, &nccl].map(|it| it.with_file_name("")));
        let program = program.cmd().arg(mode).env("CUDA_HOME", "/nonexistent");
        program.env("LD_LIBRARY_PATH", folders.expect("paths without colons"))
    }
}
