//! Says why calls of a process are missing, and how to get them.

use weft_apis::Api;
use weft_decode::Code;
use weft_proto::Lane;
use weft_wire::handshake;

use crate::preload;
use crate::table::Process;

const USE_UPROBES: &str = "`weft record --sudo --probes uprobe` records it";

/// An API that a launched process has loaded, if the inline library should have reported from it and never did.
pub fn unreported_api(code: &Code, process: &Process, is_wanted: impl Fn(Api) -> bool) -> Option<Api> {
    let has_uprobes = process.about.lane() == Lane::Uprobe || process.calls.used_uprobes;
    // Uprobes account for their own gaps, unless they were left waiting for the library.
    if process.has_reported || (has_uprobes && !process.has_inline_library) {
        return None;
    }
    let modules = process.loaded.iter().map(|loaded| code.module(loaded.module));
    let mut apis = modules.filter(|module| !module.has_static_runtime()).flat_map(|module| &module.apis);
    apis.find(|&&api| is_wanted(api)).copied()
}

/// Whether a launcher has made `process` a rank of a PyTorch job.
pub fn is_pytorch_rank(code: &Code, process: &Process) -> bool {
    let has_gloo = || process.loaded.iter().any(|loaded| code.module(loaded.module).defines(Api::Gloo));
    !process.is_fork && process.about.variables.contains_key("RANK") && has_gloo()
}

/// Why the inline library has not wrapped `api` in a launched process.
pub fn why_not_wrapped(code: &Code, process: &Process, api: Api) -> String {
    let modules = || process.loaded.iter().map(|loaded| code.module(loaded.module));
    if modules().any(|module| module.has_static_runtime() && module.apis.contains(&api)) {
        format!("its runtime is linked statically; {USE_UPROBES}")
    } else if modules().any(|module| module.elf.exports("__dls3")) {
        "its C library is musl, and weft's library needs glibc; record it with --pid".into()
    } else if !process.has_inline_library {
        "weft's library was not loaded: LD_PRELOAD was changed, as by `mpirun -x LD_PRELOAD=...` or `env -i`, or a \
         container hides the library; set LD_PRELOAD before `weft record`, or put `weft record` directly before the \
         program"
            .into()
    } else if process.has_reported {
        format!("it loaded its runtime unseen, as happens with `-pg`, `dlmopen` or seccomp; {USE_UPROBES}")
    } else {
        format!(
            "weft's library never reported from it: {} was removed or changed, a container hides the recorder's \
             socket, its glibc is older than 2.{}, it was built with `-pg`, or another weft records it; {USE_UPROBES}",
            handshake::VARIABLE,
            preload::GLIBC_MINOR
        )
    }
}

/// What the modules of a process that has ended show to be missing, whichever lane it had.
pub fn in_modules(code: &Code, process: &Process, is_wanted: impl Fn(Api) -> bool) -> Vec<String> {
    let modules = || process.loaded.iter().map(|loaded| code.module(loaded.module));
    let has = |api| modules().any(|module| module.apis.contains(&api));
    let mut reasons = Vec::new();
    if has(Api::OpenMp) && is_wanted(Api::OpenMp) {
        for module in modules() {
            let path = module.elf.path();
            let constructs = module.untraced_constructs().iter();
            reasons.extend(constructs.map(|it| format!("{path} has {it}, which weft does not trace")));
        }
    }
    if !has(Api::OpenCl) && is_wanted(Api::OpenCl) {
        reasons.extend(modules().filter(|module| module.is_opencl_driver).map(|driver| {
            format!("it uses the OpenCL driver {} with no loader; link it with -lOpenCL", driver.elf.path())
        }));
    }
    // Uprobes leave an API to the inline library once that has wrapped one runtime of it.
    let is_inline = |api: &Api| process.calls.inline_apis.contains(api) && is_wanted(*api);
    let unscanned = process.unscanned.iter().map(|&index| code.module(index));
    let unwrapped = modules().filter(|module| module.has_static_runtime()).chain(unscanned);
    for module in unwrapped.filter(|module| module.apis.iter().any(is_inline)) {
        let path = module.elf.path();
        reasons.push(format!("weft could not wrap its second runtime, in {path}; use `--probes uprobe`"));
    }
    let loaders = modules().filter(|module| module.part_of.is_some() && module.apis.contains(&Api::OpenCl));
    for loader in loaders.skip(1).filter(|_| process.has_inline_library && is_wanted(Api::OpenCl)) {
        let path = loader.elf.path();
        reasons.push(format!(
            "the commands of its second OpenCL loader, {path}, are not seen; make it use one loader"
        ));
    }
    reasons.dedup();
    reasons
}
