//! One row for each API, with the names by which its runtimes are known. No other file lists them.

use crate::Api;

/// What weft knows of an API, apart from its functions.
#[non_exhaustive]
pub struct Descriptor {
    /// Its name in messages.
    pub name: &'static str,
    /// How the file names of its runtimes start. That is only a hint at where to look: their symbols decide.
    pub libraries: &'static [&'static str],
    /// How the symbols start that a program imports to call it, in any language.
    pub imports: &'static [&'static str],
    /// How the names of its runtimes' own functions and helper libraries start.
    pub internals: &'static [&'static str],
    /// The hue and saturation of its colour in charts.
    pub colour: (u32, u32),
}

impl Api {
    /// Its row.
    pub const fn descriptor(self) -> &'static Descriptor {
        match self {
            Self::Mpi => &Descriptor {
                name: "MPI",
                libraries: &["libmpi"],
                imports: &["MPI", "PMPI", "mpi", "pmpi"],
                internals: &["MPI", "PMPI_", "ompi_", "opal_", "mca_", "libopen-"],
                colour: (25, 78),
            },
            Self::OpenMp => &Descriptor {
                name: "OpenMP",
                libraries: &["libgomp", "libomp", "libiomp"],
                imports: &["GOMP_", "omp_", "__kmpc_"],
                internals: &["GOMP_", "gomp_", "__kmp"],
                colour: (262, 52),
            },
            Self::OpenCl => &Descriptor {
                name: "OpenCL",
                libraries: &["libOpenCL"],
                imports: &["cl"],
                internals: &["clEnqueue", "clFinish", "clBuild", "clWait", "pocl", "POcl", "libpocl"],
                colour: (209, 66),
            },
            Self::Gloo => &Descriptor {
                name: "gloo",
                libraries: &[],
                imports: &["_ZN4c10d"],
                internals: &["gloo::", "c10d::"],
                colour: (25, 78),
            },
            Self::Nccl => &Descriptor {
                name: "NCCL",
                libraries: &["libnccl", "librccl"],
                imports: &["nccl"],
                internals: &["nccl"],
                colour: (25, 78),
            },
            Self::Nvtx => {
                &Descriptor { name: "NVTX", libraries: &[], imports: &[], internals: &[], colour: (209, 66) }
            }
            Self::Cuda => &Descriptor {
                name: "CUDA",
                libraries: &["libcuda.", "libcudart", "libcupti"],
                imports: &["cu"],
                internals: &["cuda", "cuLaunch", "cuMem", "cuStream", "cuCtx", "cupti"],
                colour: (209, 66),
            },
        }
    }

    /// The API whose runtime the library `file_name` may be.
    pub fn of_library(file_name: &str) -> Option<Self> {
        Self::EVERY.into_iter().find(|api| starts_with_any(file_name, api.descriptor().libraries))
    }

    /// The API whose runtime seems to hold `name`, which is a function's or a library's.
    pub fn of_frame(name: &str) -> Option<Self> {
        let by_internals =
            || Self::EVERY.into_iter().find(|api| starts_with_any(name, api.descriptor().internals));
        Self::of_library(name).or_else(by_internals)
    }
}

fn starts_with_any(name: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}
