//! What an executable or library is to weft: a runtime, a part of one, or the program's own code.

use std::collections::BTreeSet;
use std::fs::File;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;
use weft_apis::{Abi, Api, Spelling};
use weft_symbols::{Elf, Symbol};

use crate::interpreter::{Interpreter, Role};

/// How the inline library's file name begins.
pub const INLINE_LIBRARY_PREFIX: &str = "libweft-inline-";
/// Device APIs that are not traced, each with a symbol that only its runtime exports.
const UNTRACED: [(&str, &str); 4] =
    [("CUDA", "cuInit"), ("CUDA", "cudaMalloc"), ("HIP", "hipMalloc"), ("Level Zero", "zeInit")];
/// A program that imports one of these may leave a call other than by returning from it, on its own stack.
const LEAVES_CALLS: [&str; 14] = [
    "MPI_Comm_create_errhandler",
    "MPI_File_create_errhandler",
    "MPI_Win_create_errhandler",
    "MPI_Errhandler_create",
    "MPI_Session_create_errhandler",
    "_ZN3MPI23ERRORS_THROW_EXCEPTIONSE",
    "ompi_mpi_errors_throw_exceptions",
    "swapcontext",
    "setcontext",
    "jump_fcontext",
    "ABT_init",
    "qthread_initialize",
    "seccomp_load",
    "_cgo_topofstack",
];

/// A function of an API, in a module.
#[allow(missing_docs)]
pub struct Entry {
    pub address: u64,
    pub size: u64,
    pub function: u16,
    pub is_binding: bool,
}

/// An executable or a library.
pub struct Module {
    /// Its file.
    pub elf: Arc<Elf>,
    /// The APIs that it is a runtime of.
    pub apis: Vec<Api>,
    /// Its ABI, if it is an MPI library.
    pub abi: Abi,
    /// Whether it holds MPI's Fortran bindings.
    pub is_binding: bool,
    /// Whether it is a library that stands between the program and MPI, such as a PMPI tool.
    pub is_interposer: bool,
    /// Whether it is an OpenCL driver that a program could call with no loader.
    pub is_opencl_driver: bool,
    /// Whether it is CUDA's driver or runtime, or CUPTI.
    pub is_cuda_library: bool,
    /// Whether it is weft's own.
    pub is_inline_library: bool,
    /// The device API that it is a runtime of, if weft does not trace that.
    pub untraced_api: Option<&'static str>,
    /// The API that it is a runtime, binding, plug-in, interposer or driver of. A program with a runtime linked in is none.
    pub part_of: Option<Api>,
    /// The Python interpreter that it holds.
    pub interpreter: Option<Interpreter>,
    /// Whether it is the C library, or the `python` program of an interpreter that is a library.
    starts_python: bool,
    /// Kept open so that probes go on this very file, wherever it now is.
    file: Option<File>,
    entries: OnceLock<Vec<Entry>>,
    leaves_calls: OnceLock<bool>,
    untraced_constructs: OnceLock<Vec<&'static str>>,
}

impl Module {
    /// Classifies `elf`, which was read from `file`.
    pub fn new(elf: Elf, file: Option<File>) -> Self {
        let name = elf.path().rsplit('/').next().unwrap_or_default();
        // A runtime that is linked into a program is in its full symbol table alone.
        let linked_in: Vec<_> = match elf.is_executable() {
            true => elf.symbols().map(|symbol| symbol.name).filter(|name| is_api_name(name)).collect(),
            false => Vec::new(),
        };
        let defines = |name: &str| elf.exports(name) || linked_in.contains(&name);
        let apis: Vec<_> = Api::ALL.into_iter().filter(|api| api.is_defined_by(defines)).collect();
        let is_binding = weft_apis::is_fortran_binding(defines);
        let is_interposer =
            !is_program(&elf) && weft_apis::is_mpi_interposer(defines, || elf.imports().collect());
        let is_mpi_part = is_binding || is_interposer || weft_apis::is_mpi_plug_in(name);
        let is_opencl_driver = weft_apis::is_opencl_driver(defines);
        let helps = is_mpi_part.then_some(Api::Mpi).or(is_opencl_driver.then_some(Api::OpenCl));
        let part_of = apis.first().copied().or(helps);
        Self {
            abi: if apis.contains(&Api::Mpi) { Abi::detect(elf.path(), defines) } else { Abi::Unknown },
            is_cuda_library: Api::of_library(name) == Some(Api::Cuda),
            is_inline_library: name.starts_with(INLINE_LIBRARY_PREFIX),
            untraced_api: UNTRACED.iter().find(|(_, symbol)| defines(symbol)).map(|(api, _)| *api),
            part_of: part_of.filter(|_| !is_program(&elf)),
            // A library's descriptor is needed only for its own probes.
            file: file.filter(|_| !apis.is_empty() || is_binding || is_interposer || is_opencl_driver),
            interpreter: Interpreter::of(&elf),
            starts_python: ["libc.so", "libc-2.", "libpthread", "python"]
                .iter()
                .any(|start| name.starts_with(start)),
            is_opencl_driver,
            is_interposer,
            apis,
            is_binding,
            entries: OnceLock::new(),
            leaves_calls: OnceLock::new(),
            untraced_constructs: OnceLock::new(),
            elf: Arc::new(elf),
        }
    }

    /// Whether it is a program, and no library.
    pub fn is_program(&self) -> bool {
        is_program(&self.elf)
    }

    /// Whether it is a runtime of `api`, which may be one that only the inline library traces.
    pub fn defines(&self, api: Api) -> bool {
        api.is_defined_by(|name| self.elf.exports(name))
    }

    pub(crate) fn role_at(&self, address: u64) -> Role {
        let other = if self.starts_python { Role::StartUp } else { Role::Other };
        self.interpreter.as_ref().map_or(other, |interpreter| interpreter.role_at(address))
    }

    /// The API whose functions it defines without being a runtime of it: as an interposer, or as a driver.
    pub fn forwarded_api(&self) -> Option<Api> {
        self.part_of.filter(|_| self.is_interposer || self.is_opencl_driver)
    }

    /// Whether it is a program with a runtime linked into it.
    pub fn has_static_runtime(&self) -> bool {
        !self.apis.is_empty() && self.part_of.is_none()
    }

    /// The open file of a runtime, of bindings, of an interposer or of a driver.
    pub fn file(&self) -> Option<&File> {
        self.file.as_ref()
    }

    /// The API functions that it defines, by address, each address once.
    pub fn entries(&self) -> &[Entry] {
        self.entries.get_or_init(|| {
            let has_bindings = self.is_binding || self.is_interposer;
            if self.apis.is_empty() && !has_bindings && !self.is_opencl_driver {
                return Vec::new();
            }
            let spellings = match (has_bindings, self.part_of) {
                (false, _) => Vec::new(),
                (true, Some(_)) => Spelling::used_by(|name| self.elf.exports(name)),
                // A program has only the bindings that it calls.
                (true, None) => Spelling::ALL.into(),
            };
            let mut wanted = FxHashMap::default();
            for (function, row) in (0..).zip(weft_apis::functions()) {
                if self.apis.contains(&row.api()) || self.forwarded_api() == Some(row.api()) {
                    wanted.extend(row.symbols().into_iter().map(|name| (name, (function, false))));
                }
                let in_fortran = spellings.iter().flat_map(|spelling| spelling.symbols(row));
                wanted.extend(in_fortran.map(|name| (name, (function, true))));
            }
            let entry = |symbol: Symbol| {
                let &(function, is_binding) = wanted.get(symbol.name).filter(|_| symbol.function)?;
                Some(Entry { address: symbol.address, size: symbol.size, function, is_binding })
            };
            let mut entries: Vec<_> = self.elf.symbols().filter_map(entry).collect();
            entries.sort_by_key(|entry| (entry.address, entry.function));
            entries.dedup_by_key(|entry| entry.address);
            entries
        })
    }

    /// The API function whose code holds `address`.
    pub fn entry_at(&self, address: u64) -> Option<&Entry> {
        let entries = self.entries();
        let entry = entries.get(entries.partition_point(|entry| entry.address <= address).checked_sub(1)?)?;
        (address - entry.address < entry.size).then_some(entry)
    }

    /// Whether its code may throw through an MPI call, or switch stacks inside a call.
    pub fn may_leave_calls(&self) -> bool {
        *self.leaves_calls.get_or_init(|| {
            let elf = &self.elf;
            let named = |name: &str| LEAVES_CALLS.contains(&name);
            self.part_of.is_none()
                && (elf.has_section(".gopclntab")
                    || elf.imports().any(named)
                    || (is_program(elf)
                        && elf
                            .symbols()
                            .any(|symbol| named(symbol.name) && !symbol.name.starts_with("MPI_"))))
        })
    }

    /// The OpenMP constructs in its code that weft does not trace.
    pub fn untraced_constructs(&self) -> &[&'static str] {
        self.untraced_constructs.get_or_init(|| {
            let imports = self.part_of.is_none().then(|| self.elf.imports()).into_iter().flatten();
            Vec::from_iter(BTreeSet::from_iter(imports.filter_map(weft_apis::untraced_construct)))
        })
    }

    /// The outlined OpenMP functions that its symbols name.
    pub fn outlined_functions(&self) -> Vec<Symbol<'_>> {
        let forks = |name: &str| name.starts_with("GOMP_parallel") || name == "__kmpc_fork_call";
        if self.part_of.is_some() || !(self.has_static_runtime() || self.elf.imports().any(forks)) {
            return Vec::new();
        }
        let outlined = |name: &str| {
            ["._omp_fn.", ".omp_outlined", ".omp_task_entry."].iter().any(|mark| name.contains(mark))
                && !["_debug__", ".cold", ".part."].iter().any(|mark| name.contains(mark))
        };
        self.elf.symbols().filter(|symbol| symbol.function && outlined(symbol.name)).collect()
    }
}

/// The device APIs that a process with these `modules` uses.
pub fn device_apis<'a>(modules: impl Iterator<Item = &'a Module> + Clone) -> Vec<&'static str> {
    let is_for_opencl = |module: &Module| module.elf.path().contains("libnvidia-opencl");
    let is_driver = |module: &Module| module.untraced_api == Some("CUDA") && module.defines(Api::Cuda);
    let calls_cuda = |module: &Module| {
        let imports = || module.elf.imports().any(|name| name == "cuInit");
        !is_driver(module)
            && !is_for_opencl(module)
            && (module.untraced_api == Some("CUDA") || module.elf.has_section(".nv_fatbin") || imports())
    };
    // The runtime does nothing without the driver, and NVIDIA's OpenCL loads that for itself.
    let uses_cuda = || {
        modules.clone().any(is_driver)
            && (!modules.clone().any(is_for_opencl) || modules.clone().any(calls_cuda))
    };
    let mut apis = Vec::new();
    for api in modules.clone().filter_map(|module| module.untraced_api) {
        if !apis.contains(&api) && (api != "CUDA" || uses_cuda()) {
            apis.push(api);
        }
    }
    apis
}

/// Some libraries can be run too, and have an interpreter. Only a program has no `.so` in its name.
fn is_program(elf: &Elf) -> bool {
    elf.is_executable() && !elf.path().rsplit('/').next().is_some_and(|name| name.contains(".so"))
}

fn is_api_name(name: &str) -> bool {
    [
        "PMPI_Init",
        "PMPI_Comm_rank",
        "pmpi_init",
        "MPIR_",
        "ompi_mpi_comm_world",
        "GOMP_parallel",
        "__kmpc_fork_call",
        "clEnqueueND",
        "clIcd",
        "cudaMalloc",
    ]
    .iter()
    .any(|start| name.starts_with(start))
}
