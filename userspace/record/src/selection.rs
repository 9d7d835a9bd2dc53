//! Which library calls are recorded: `--calls` and `--skip`.

use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use weft_apis::{Api, BODY, Function, MpiOp, OmpOp, Op};
use weft_decode::{Code, Output};
use weft_proto::schema;
use weft_wire::handshake::{CUDA_SUFFIX, SKIPPED_SUFFIX};

use crate::table::Process;
use crate::{Error, user};

/// The library calls to record. The default is all of them but CUDA's.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// The APIs that are left out whole.
    apis: Vec<Api>,
    /// The other functions that are, by their indices in the API tables.
    functions: Vec<u16>,
    has_cuda: bool,
}

/// Why some names choose no calls. It gives the cause, then the fix.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadSelection(String);

fn rows() -> impl Iterator<Item = (u16, &'static Function)> {
    (0..).zip(weft_apis::functions())
}

/// Whether the calls that remain could not be followed without it.
fn is_needed(row: &Function) -> bool {
    use weft_apis::opencl::ClOp;
    row.is_structural()
        || matches!(row.op, Op::Gloo(_) | Op::Nvtx)
        || matches!(row.op, Op::Cuda(op) if op != weft_apis::cuda::CudaOp::Other)
        || matches!(row.op, Op::OpenMp(OmpOp::Body | OmpOp::Parallel | OmpOp::ForkCall))
        || matches!(row.op, Op::OpenCl(op) if !matches!(op, ClOp::Plain | ClOp::Create | ClOp::Silent | ClOp::Build))
}

/// Whether the messages that remain could be matched wrongly without it.
fn carries_messages(row: &Function) -> bool {
    use MpiOp::*;
    match row.op {
        Op::Mpi(Transfer | MatchedRecv | Start | Wait | Test | Cancel) => true,
        Op::Mpi(Probe | Iprobe) => row.position(weft_apis::Arg::NewHandle).is_some(),
        _ => false,
    }
}

impl Selection {
    /// The calls of the APIs named in `calls`, less the functions in `skip`. `default`, or no name, stands for all but
    /// `cuda`, and `none` for none. Case does not matter, and a name that ends in `*` stands for all that begin like it.
    pub fn new(calls: &[String], skip: &[String]) -> Result<Self, BadSelection> {
        let is = |name: &String, word: &str| name.trim().eq_ignore_ascii_case(word);
        let words = || Api::EVERY.map(Api::name).into_iter().chain(["default", "none"]);
        if let Some(name) = calls.iter().find(|name| !words().any(|word| is(name, word))) {
            return Err(BadSelection(format!(
                "--calls has no API `{name}`.\n\
                 Give any of mpi, openmp, opencl, gloo, nccl, nvtx and cuda, with commas between them, or none. \
                 `default` stands for all but cuda."
            )));
        }
        let has = |word| calls.iter().any(|name| is(name, word));
        let is_default = calls.is_empty() || has("default");
        let apis = Api::EVERY.into_iter().filter(|&api| api != Api::Cuda && !is_default && !has(api.name()));
        let mut selection =
            Self { apis: apis.collect(), functions: Vec::new(), has_cuda: has(Api::Cuda.name()) };
        for pattern in skip {
            selection.functions.extend(Self::matching(pattern.trim())?);
        }
        let is_recorded = |&id: &u16| selection.has_api(weft_apis::functions()[usize::from(id)].api());
        selection.functions = selection.functions.iter().copied().filter(is_recorded).collect();
        selection.functions.sort_unstable();
        selection.functions.dedup();
        Ok(selection)
    }

    fn matching(pattern: &str) -> Result<Vec<u16>, BadSelection> {
        let wanted = pattern.to_ascii_lowercase();
        let matches = |(id, row): &(u16, &Function)| {
            let name = row.name.to_ascii_lowercase();
            let is_same = name == wanted || name.strip_suffix("_c") == Some(&wanted);
            *id != BODY && wanted.strip_suffix('*').map_or(is_same, |start| name.starts_with(start))
        };
        let (needed, free): (Vec<_>, Vec<_>) = rows().filter(matches).partition(|(_, row)| is_needed(row));
        match (needed.first(), free.is_empty()) {
            (_, false) => Ok(free.into_iter().map(|(id, _)| id).collect()),
            (Some((_, row)), _) => Err(BadSelection(format!(
                "--skip cannot leave out `{pattern}`: the other {} calls could not be followed without it.\n\
                 Use --calls to leave out the whole API.",
                row.api().name()
            ))),
            (None, _) => Err(BadSelection(format!(
                "--skip `{pattern}` is no function that weft traces.\n\
                 Spell it as `weft report` does, such as MPI_Comm_rank, or end it with * as in 'omp_*'."
            ))),
        }
    }

    /// Whether any call of `api` is recorded.
    pub fn has_api(&self, api: Api) -> bool {
        if api == Api::Cuda { self.has_cuda } else { !self.apis.contains(&api) }
    }

    /// Whether `process` has CUDA's driver, and that is to be traced.
    pub(crate) fn traces_cuda_in(&self, code: &Code, process: &Process) -> bool {
        let mut modules = process.loaded.iter().map(|loaded| code.module(loaded.module));
        self.has_cuda && modules.any(|module| module.is_cuda_library && module.defines(Api::Cuda))
    }

    /// Whether the function `id` of the API tables is left out.
    pub(crate) fn skips(&self, id: u16) -> bool {
        self.functions.binary_search(&id).is_ok()
            || weft_apis::functions().get(usize::from(id)).is_some_and(|row| !self.has_api(row.api()))
    }

    /// Leaves the list where the inline library looks for it, beside `socket`.
    pub(crate) fn write_beside(&self, socket: &Path) -> Result<(), Error> {
        let write = |suffix, bytes: &[u8]| {
            let mut path = socket.to_owned();
            path.as_mut_os_string().push(suffix);
            let create = || {
                let mut file =
                    std::fs::File::options().write(true).create_new(true).mode(0o600).open(&path)?;
                file.set_permissions(PermissionsExt::from_mode(0o644)).and_then(|()| file.write_all(bytes))
            };
            user::as_invoker(create).map_err(|cause| Error::Socket { path, cause })
        };
        let skipped = rows().filter(|(id, row)| self.skips(*id) && (self.has_cuda || row.api() != Api::Cuda));
        let skipped = Vec::from_iter(skipped.flat_map(|(id, _)| id.to_le_bytes()));
        if !skipped.is_empty() {
            write(SKIPPED_SUFFIX, &skipped)?;
        }
        if self.has_cuda { write(CUDA_SUFFIX, &[]) } else { Ok(()) }
    }

    /// Says in the trace what it leaves out.
    pub(crate) fn describe(&self, out: &mut Output) {
        let left_out = |flag| format!("left out by {flag}, so their time counts as the program's own");
        for api in self.apis.iter().filter(|api| Api::ALL.contains(api)) {
            let name = format!("{} calls", api.name());
            out.writer.define(schema::Omission {
                host: 1,
                name,
                reason: left_out("--calls"),
                ..Default::default()
            });
        }
        for &id in &self.functions {
            let (row, name) = (
                &weft_apis::functions()[usize::from(id)],
                weft_apis::functions()[usize::from(id)].name.clone(),
            );
            if carries_messages(row) {
                let reason = "left out by --skip, so no message is matched and no MPI wait is found".into();
                let functions = vec![out.function(id).0];
                out.writer.define(schema::Thinning {
                    host: 1,
                    functions,
                    name,
                    reason,
                    ..Default::default()
                });
            } else if !row.large {
                out.writer.define(schema::Omission {
                    host: 1,
                    name,
                    reason: left_out("--skip"),
                    ..Default::default()
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn skipped(calls: &[&str], skip: &[&str]) -> Result<Vec<&'static str>, String> {
        let owned = |names: &[&str]| Vec::from_iter(names.iter().map(|name| name.to_string()));
        let selection = Selection::new(&owned(calls), &owned(skip)).map_err(|error| error.to_string())?;
        let of_both_lanes = rows().filter(|(_, row)| Api::ALL.contains(&row.api()));
        Ok(of_both_lanes.filter(|(id, _)| selection.skips(*id)).map(|(_, row)| row.name.as_str()).collect())
    }

    #[test]
    fn names_and_patterns_choose_functions_and_spare_the_needed_ones() {
        assert_eq!(skipped(&[], &[" mpi_bcast"]).unwrap(), ["MPI_Bcast_c", "MPI_Bcast"]);
        let comms = skipped(&["MPI", "openmp", "opencl"], &["MPI_Comm_*"]).unwrap();
        assert!(comms.contains(&"MPI_Comm_rank") && !comms.contains(&"MPI_Comm_split"));
        assert!(
            skipped(&["openmp"], &[])
                .unwrap()
                .iter()
                .all(|name| name.starts_with("MPI_") || name.starts_with("cl"))
        );
        assert!(skipped(&[], &["MPI_Init"]).unwrap_err().contains("Use --calls"));
        assert!(skipped(&[], &["MPI_Sned"]).unwrap_err().contains("no function"));
        assert!(skipped(&["hip"], &[]).unwrap_err().contains("no API `hip`"));
    }

    #[test]
    fn cuda_is_traced_only_if_it_is_named() {
        let traced = |calls: &[&str]| {
            let selection =
                Selection::new(&Vec::from_iter(calls.iter().map(|it| it.to_string())), &[]).unwrap();
            [Api::Mpi, Api::Nvtx, Api::Cuda].map(|api| selection.has_api(api))
        };
        assert_eq!([traced(&[]), traced(&["default"])], [[true, true, false]; 2]);
        assert_eq!([traced(&["default", "CUDA"]), traced(&["cuda"])], [[true; 3], [false, false, true]]);
        assert!(!Selection::default().has_api(Api::Cuda));
    }
}
