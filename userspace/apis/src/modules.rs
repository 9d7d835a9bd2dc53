//! Tells what a module is from its symbols. File names do not count, because wheels rename libraries and programs
//! link them statically.

use crate::{Api, Spelling};

/// Real MPI libraries define one of these. I/O profilers such as Darshan define `PMPI_Init`, and none of them.
const MPI_MARKERS: [&str; 3] = ["PMPI_Comm_rank", "ompi_mpi_comm_world", "MPIR_Err_create_code"];
const INTERCEPTED: [&str; 7] =
    ["MPI_Init", "MPI_Finalize", "MPI_Send", "MPI_Isend", "MPI_Allreduce", "MPI_Barrier", "MPI_File_open"];

impl Api {
    /// Whether a module that `defines` these symbols is a runtime of this API.
    pub fn is_defined_by(self, defines: impl Fn(&str) -> bool) -> bool {
        match self {
            Self::Mpi => defines("PMPI_Init") && MPI_MARKERS.into_iter().any(defines),
            Self::OpenMp => defines("GOMP_parallel") || defines("__kmpc_fork_call"),
            // A driver behind the loader would repeat each call.
            Self::OpenCl => defines("clEnqueueNDRangeKernel") && !is_opencl_driver(defines),
            Self::Gloo => defines(crate::gloo::MARKER),
            Self::Nccl => defines("ncclAllReduce") && defines("ncclGroupEnd"),
            // It is all in headers.
            Self::Nvtx => false,
            Self::Cuda => defines("cuInit"),
        }
    }
}

/// Whether a module that `defines` these symbols is an OpenCL driver that programs could also link directly.
pub fn is_opencl_driver(defines: impl Fn(&str) -> bool) -> bool {
    // Intel's CPU driver does not export the entry point of drivers. No loader exports a vendor's extension.
    defines("clEnqueueNDRangeKernel")
        && ["clIcdGetPlatformIDsKHR", "clEnqueueReadGlobalVariableINTEL", "clHostMemAllocINTEL"]
            .into_iter()
            .any(defines)
}

/// Whether a module that `defines` these symbols holds MPI's Fortran bindings.
pub fn is_fortran_binding(defines: impl Fn(&str) -> bool) -> bool {
    ["pmpi_init_", "pmpi_init_f08_", "pmpir_init_f08_"].into_iter().any(defines)
}

/// Whether a library that `defines` these symbols and `imports` those intercepts MPI functions and passes them on,
/// as PMPI tools and Intel MPI's ILP64 layer do.
pub fn is_mpi_interposer<'a>(defines: impl Fn(&str) -> bool, imports: impl FnOnce() -> Vec<&'a str>) -> bool {
    let in_fortran = || ["mpi_init_", "mpi_finalize_", "mpi_send_"].into_iter().any(&defines);
    let intercepts = INTERCEPTED.into_iter().any(&defines) || in_fortran() && !is_fortran_binding(&defines);
    if !intercepts || Api::Mpi.is_defined_by(&defines) {
        return false;
    }
    let imports = imports();
    // A serial stand-in for MPI passes nothing on, and a layer that opens an MPI of its own has another ABI.
    let passes_on = imports.iter().any(|name| name.starts_with("PMPI_") || name.starts_with("pmpi_"))
        || imports.contains(&"dlsym") && !imports.contains(&"dlopen");
    // A library that also communicates by the usual names holds some of the program.
    let mut communicating = crate::functions().iter().filter(|row| row.communicates());
    let is_imported = |name: String| imports.contains(&&*name);
    passes_on
        && !communicating
            .any(|row| Spelling::USUAL.symbols(row).take(1).chain([row.name.clone()]).any(is_imported))
}

/// Whether the library at `path` is a part of Open MPI that calls MPI itself.
pub fn is_mpi_plug_in(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or_default();
    ["mca_", "libmca_", "libopen-pal", "libopen-rte"].iter().any(|start| name.starts_with(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_library_that_intercepts_and_passes_on_is_an_interposer() {
        let is_one = |defined: &str, imported: &'static str| {
            is_mpi_interposer(
                |name| defined.split(' ').any(|it| it == name),
                || imported.split(' ').collect(),
            )
        };
        assert!(is_one("MPI_Send", "PMPI_Send MPI_Wtime"));
        assert!(is_one("MPI_Init PMPI_Init", "dlsym"));
        assert!(is_one("mpi_init_", "pmpi_init_"));
        assert!(!is_one("MPI_Init PMPI_Init PMPI_Comm_rank", "dlsym"));
        assert!(!is_one("mpi_init_ pmpi_init_", "PMPI_Init"));
        assert!(!is_one("MPI_Init MPI_Send", "memcpy"));
        assert!(!is_one("MPI_Init MPI_Send", "dlopen dlsym"));
        assert!(!is_one("MPI_Init", "PMPI_Init MPI_Allreduce"));
        assert!(!is_one("MPI_Init", "PMPI_Init mpi_bcast_"));
    }
}
