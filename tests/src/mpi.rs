//! The MPI implementations under test, and how to keep their jobs on this machine.

use std::path::PathBuf;

use crate::{Cmd, optional_dir};

/// An installation of MPI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mpi {
    /// Debian's Open MPI.
    OpenMpi,
    /// Debian's MPICH.
    Mpich,
    /// conda-forge's Open MPI 5, which `cargo xtask test --conda` installs.
    OpenMpi5,
    /// conda-forge's MPICH 5, likewise.
    Mpich5,
    /// The MPI-5 standard ABI, as that MPICH builds it. C only.
    Abi,
    /// Intel MPI from PyPI, which that tier installs too.
    Intel,
}

const OPEN_MPI: &[(&str, &str)] = &[
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_oob_tcp_if_include", "lo"),
    ("PRTE_MCA_if_include", "lo"),
    // Shared memory only. Naming the components also spares a second of probing for network cards.
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl", "self,vader"),
    ("OMPI_MCA_osc", "^ucx"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    ("PRTE_MCA_hwloc_default_binding_policy", "none"),
];

const MPICH: &[(&str, &str)] =
    &[("HYDRA_LAUNCHER", "fork"), ("HYDRA_IFACE", "lo"), ("UCX_TLS", "self,sm"), ("FI_TCP_IFACE", "lo")];

const INTEL: &[(&str, &str)] = &[
    ("I_MPI_FABRICS", "shm"),
    ("I_MPI_HYDRA_BOOTSTRAP", "fork"),
    ("I_MPI_HYDRA_IFACE", "lo"),
    ("I_MPI_PIN", "0"),
];

impl Mpi {
    /// The two that every run of the tests has.
    pub const DEBIAN: [Self; 2] = [Self::OpenMpi, Self::Mpich];

    /// `mpirun -n RANKS PROGRAM`.
    pub fn run(self, ranks: u32, program: impl Into<Cmd>) -> Cmd {
        self.launcher(ranks).wrap(program)
    }

    /// `mpirun -n RANKS`, to add options to before [`Cmd::wrap`].
    pub fn launcher(self, ranks: u32) -> Cmd {
        self.local(Cmd::new(self.tool("mpirun")).args(["-n", &ranks.to_string()]))
    }

    /// Gives `command` the variables that keep MPI on this machine, for a rank that has no launcher.
    pub fn local(self, command: impl Into<Cmd>) -> Cmd {
        let mut command = command.into();
        let own = match self {
            Self::OpenMpi | Self::OpenMpi5 => OPEN_MPI,
            Self::Mpich | Self::Mpich5 | Self::Abi => MPICH,
            Self::Intel => INTEL,
        };
        // hwloc would connect to X displays, and load every OpenCL driver into every rank.
        let variables = own.iter().chain(&[("HWLOC_COMPONENTS", "-gl,-opencl")]);
        command.env.splice(..0, variables.map(|&(name, value)| (name.into(), Some(value.into()))));
        self.with_root(command)
    }

    /// Its compiler `wrapper` around `compiler`, which the variables for `language` select.
    pub fn compiler(self, wrapper: &str, language: &str, compiler: &str) -> Cmd {
        let mut command = self.with_root(Cmd::new(self.tool(wrapper)));
        if let Some(prefix) = self.prefix() {
            // conda-forge's MPICH wrapper writes no run path of its own.
            command = command.env("LD_RUN_PATH", prefix.join("lib"));
        }
        if self == Self::Intel {
            // Its Fortran library has no run path by which to find the C one.
            command = command.arg("-Wl,--no-as-needed");
        }
        command.env(format!("OMPI_{language}"), compiler).env(format!("MPICH_{language}"), compiler)
    }

    /// Intel's scripts find their programs and files only through the variables.
    fn with_root(self, command: Cmd) -> Cmd {
        let Some(prefix) = self.prefix().filter(|_| self == Self::Intel) else { return command };
        let path = format!("{}/bin:{}", prefix.display(), std::env::var("PATH").unwrap_or_default());
        command.env("I_MPI_ROOT", prefix).env("PATH", path)
    }

    /// The folder that the optional tier installs it in.
    pub fn prefix(self) -> Option<PathBuf> {
        match self {
            Self::OpenMpi | Self::Mpich => None,
            Self::OpenMpi5 => Some(optional_dir("openmpi")),
            Self::Mpich5 | Self::Abi => Some(optional_dir("mpich")),
            Self::Intel => Some(optional_dir("intel-mpi")),
        }
    }

    /// The conda-forge package that has it, and the folder to install that in.
    pub fn conda(self) -> Option<(&'static str, PathBuf)> {
        match self {
            Self::OpenMpi | Self::Mpich | Self::Intel => None,
            Self::OpenMpi5 => Some("openmpi=5").zip(self.prefix()),
            Self::Mpich5 | Self::Abi => Some("mpich=5").zip(self.prefix()),
        }
    }

    /// One of its programs, such as `mpicc`.
    pub fn tool(self, name: &str) -> PathBuf {
        let Some(prefix) = self.prefix() else {
            return format!("{name}.{}", if self == Self::OpenMpi { "openmpi" } else { "mpich" }).into();
        };
        prefix.join("bin").join(match (self, name) {
            (Self::Abi, "mpicc") => "mpicc_abi",
            (Self::Intel, "mpifort") => "mpif90",
            _ => name,
        })
    }
}
