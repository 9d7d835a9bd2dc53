//! Compiles the programs of `tests/workloads` on first use, and keeps them in the build folder.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::{Cmd, Mpi, target_dir, workload_source};

/// An OpenMP runtime, with its compiler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenMp {
    /// GCC and libgomp.
    Gnu,
    /// Clang and libomp.
    Llvm,
}

impl OpenMp {
    /// Every runtime.
    pub const BOTH: [Self; 2] = [Self::Gnu, Self::Llvm];
}

/// A C, C++ or Fortran program, by its extension. It is built with `-O2 -g` and no frame pointers.
#[derive(Clone, Debug)]
#[must_use]
pub struct Workload {
    source: PathBuf,
    name: String,
    mpi: Option<Mpi>,
    clang: bool,
    flags: Vec<String>,
}

impl Workload {
    /// `source` is relative to `tests/workloads`.
    pub fn new(source: impl AsRef<Path>) -> Self {
        let source = workload_source(source);
        let name = source.file_stem().expect("a file name").to_string_lossy().into();
        Self { source, name, mpi: None, clang: false, flags: Vec::new() }
    }

    /// Builds it with that MPI's compiler wrapper.
    pub fn mpi(mut self, mpi: Mpi) -> Self {
        self.mpi = Some(mpi);
        self
    }

    /// Builds it for that OpenMP runtime.
    pub fn openmp(mut self, runtime: OpenMp) -> Self {
        self.clang = runtime == OpenMp::Llvm;
        self.flags(["-fopenmp"])
    }

    /// Links it with the OpenCL loader.
    pub fn opencl(self) -> Self {
        self.flags(["-DCL_TARGET_OPENCL_VERSION=300", "-lOpenCL"])
    }

    /// Makes it a shared library called `name`.
    pub fn library(self, name: &str) -> Self {
        self.named(name).flags(["-shared", "-fPIC"])
    }

    /// Names the file, and so the process. The default is the source's stem.
    pub fn named(mut self, name: &str) -> Self {
        self.name = name.into();
        self
    }

    /// Adds flags. They follow the source, so they can be libraries, and they override the defaults.
    pub fn flags<S: Into<String>>(mut self, flags: impl IntoIterator<Item = S>) -> Self {
        self.flags.extend(flags.into_iter().map(Into::into));
        self
    }

    /// Builds it, and returns the command that runs it.
    #[track_caller]
    pub fn cmd(&self) -> Cmd {
        Cmd::new(self.build())
    }

    /// Builds it, and returns its path.
    #[track_caller]
    pub fn build(&self) -> PathBuf {
        let compile = self.compiler().args(["-O2", "-g", "-fomit-frame-pointer", "-pthread", "-I"]);
        let compile = compile.arg(workload_source("")).arg(&self.source).args(&self.flags);
        let compile = compile.args(["-lm", "-o", &self.name]);

        let mut hasher = DefaultHasher::new();
        (&compile.argv, &compile.env).hash(&mut hasher);
        for input in self.inputs() {
            fs::read(&input).unwrap_or_else(|error| panic!("{}: {error}", input.display())).hash(&mut hasher);
        }
        let cache = target_dir().join("workloads");
        let folder = cache.join(format!("{:016x}", hasher.finish()));
        if !folder.exists() {
            // Built aside and renamed, so that a parallel test never sees half a file.
            fs::create_dir_all(&cache).expect("the workload cache");
            let staging = TempDir::new_in(&cache).expect("a writable workload cache");
            let output = compile.to_std().current_dir(&staging).output();
            let output =
                output.unwrap_or_else(|error| panic!("`{compile}`: {error}\nrun `cargo xtask setup`"));
            assert!(output.status.success(), "`{compile}`\n{}", String::from_utf8_lossy(&output.stderr));
            let open = std::os::unix::fs::PermissionsExt::from_mode(0o755);
            let moved = fs::set_permissions(&staging, open).and_then(|()| fs::rename(&staging, &folder));
            assert!(folder.exists(), "{}: {moved:?}", folder.display());
        }
        folder.join(&self.name)
    }

    fn compiler(&self) -> Cmd {
        let (wrapper, variable, gnu, llvm) = match self.source.extension().and_then(|it| it.to_str()) {
            Some("c") => ("mpicc", "CC", "gcc", "clang"),
            Some("cpp" | "cc") => ("mpicxx", "CXX", "g++", "clang++"),
            Some("f90" | "F90") => ("mpifort", "FC", "gfortran", "gfortran"),
            _ => panic!("{} is not C, C++ or Fortran", self.source.display()),
        };
        let compiler = if self.clang { llvm } else { gnu };
        self.mpi.map_or_else(|| Cmd::new(compiler), |mpi| mpi.compiler(wrapper, variable, compiler))
    }

    /// The source, and what it includes in quotes, directly or not.
    fn inputs(&self) -> Vec<PathBuf> {
        let mut inputs = vec![self.source.clone()];
        let mut next = 0;
        while let Some(file) = inputs.get(next).cloned() {
            next += 1;
            let text = fs::read_to_string(&file).unwrap_or_default();
            for name in text.lines().filter_map(|line| line.strip_prefix("#include \"")?.split('"').next()) {
                let places = [file.with_file_name(name), workload_source(name)];
                let found = places.into_iter().find_map(|place| place.canonicalize().ok());
                inputs.extend(found.filter(|path| !inputs.contains(path)));
            }
        }
        inputs
    }
}
