//! Finds the user's part of a call path: what lies between the start-up code and the libraries that it calls.

use weft_proto::schema::Location;
use weft_proto::{Api, Definitions, FrameId, ModuleId, StackId};

use crate::summary::Site;

/// The most places that a path has.
pub(crate) const MAX_PLACES: usize = 16;

/// By how their files' names start: libraries whose functions are never the answer to "which of mine?".
const SYSTEM_LIBRARIES: &[&str] = &[
    "libc.",
    "libc-",
    "libm.",
    "libm-",
    "libmvec",
    "ld-",
    "[vdso]",
    weft_proto::schema::Module::KERNEL,
    "linux-vdso",
    "libpthread",
    "librt",
    "libstdc++",
    "libgcc_s",
    "libgfortran",
    "libopen-pal",
    "libweft",
    "libpython3.",
    "python3.",
    "libcuda",
    "libcupti",
];

/// Libraries that communicate for their callers. Their own computation is worth naming, but their calls are not.
const COMMUNICATING_LIBRARIES: &[&str] = &[
    "libhdf5",
    "libnetcdf",
    "libpnetcdf",
    "libadios",
    "libpetsc",
    "libslepc",
    "libHYPRE",
    "libfftw",
    "libscalapack",
    "libblacs",
    "libmkl",
    "libboost_mpi",
    "libcaf_",
    "libpython",
    "libtorch",
    "libc10",
    "libnccl",
    "libcublas",
    "libcudnn",
    "libcufft",
];

/// The same for Python's packages.
const PYTHON_PACKAGES: &[&str] = &[
    "numpy", "scipy", "pandas", "mpi4py", "h5py", "petsc4py", "pyopencl", "torch", "jax", "jaxlib", "cupy",
    "numba",
];

/// Whether the file at `path` is of Python's standard library, or of one of those packages.
fn is_python_library(path: &str) -> bool {
    match path.rsplit_once("-packages/") {
        Some((_, inside)) => {
            inside.split(['/', '.']).next().is_some_and(|package| PYTHON_PACKAGES.contains(&package))
        }
        None => {
            path.starts_with("<frozen ") || path.contains("/lib/python3.") || path.contains("/lib64/python3.")
        }
    }
}

/// Whether code from `file` in the module `id` is the system's or a runtime's.
pub(crate) fn is_system(id: ModuleId, file: &str, definitions: &Definitions) -> bool {
    let module = &definitions.modules[id];
    module.runtime() != Api::Unknown
        || SYSTEM_LIBRARIES.iter().any(|prefix| module.file_name().starts_with(prefix))
        || file.starts_with("/usr/include/")
        || is_python_library(&module.path)
}

/// Whether `at`, in the module `id`, belongs on the user's call path.
pub(crate) fn is_users(id: ModuleId, at: &Location, definitions: &Definitions) -> bool {
    let module = definitions.modules[id].file_name();
    !["", "_start"].contains(&at.function.as_str())
        && !is_system(id, &at.file, definitions)
        && !COMMUNICATING_LIBRARIES.iter().any(|prefix| module.starts_with(prefix))
}

/// The user's places on `stack`, innermost first. If it has none, that is `site` alone.
pub(crate) fn user_path(site: FrameId, stack: StackId, definitions: &Definitions) -> Vec<Site> {
    let frames = definitions.frames_of(stack).chain((!stack.is_some()).then_some(site));
    let locations = frames
        .map(|id| &definitions.frames[id])
        .flat_map(|frame| frame.locations.iter().filter(|at| is_users(frame.module_id(), at, definitions)));
    let places = Vec::from_iter(locations.map(Site::at));
    // A library that is linked in seldom has source lines, where the program has.
    let first = places.iter().position(|place| place.line.is_some()).unwrap_or(0);
    let path = Vec::from_iter(places.into_iter().skip(first).take(MAX_PLACES));
    if path.is_empty() { Vec::from_iter(Site::of(site, definitions)) } else { path }
}

/// The place of a parallel region's pragma, from its outlined function `body` and the `call` that runs it.
pub(crate) fn region_site(body: FrameId, call: Option<Site>, definitions: &Definitions) -> Option<Site> {
    // Compilers put the body's first instruction on the pragma's line, and the call anywhere near it.
    let Some(pragma) = definitions.frames[body].locations.last().filter(|at| at.line != 0) else {
        return call;
    };
    // GCC can tail-call the runtime, and then the call site is in the caller's caller.
    let function = match (pragma.function.split_once("._omp_fn."), call) {
        (Some((outer, _)), _) => outer.to_owned(),
        (None, Some(call)) => call.function,
        (None, None) => pragma.function.clone(),
    };
    Some(Site { function, file: Some(pragma.file.clone()), line: Some(pragma.line) })
}
