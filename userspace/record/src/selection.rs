//! Which library calls are recorded: `--calls` and `--skip`.

use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use weft_apis::{Api, BODY, Function, MpiOp, OmpOp, Op};
use weft_decode::Output;
use weft_proto::schema;
use weft_wire::handshake::SKIPPED_SUFFIX;

use crate::{Error, user};

/// The library calls to record. The default is all of them.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// The APIs that are left out whole.
    apis: Vec<Api>,
    /// The other functions that are, by their indices in the API tables.
    functions: Vec<u16>,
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
    /// The calls of the APIs named in `calls` (`mpi`, `openmp`, `opencl` or `none`; with no name, all), less the
    /// functions in `skip`. Case does not matter, and a name that ends in `*` stands for all that begin like it.
    pub fn new(calls: &[String], skip: &[String]) -> Result<Self, BadSelection> {
        let is = |name: &String, api: Api| name.trim().eq_ignore_ascii_case(api.name());
        let is_known =
            |name: &&String| name.trim() == "none" || Api::ALL.into_iter().any(|api| is(name, api));
        if let Some(name) = calls.iter().find(|name| !is_known(name)) {
            return Err(BadSelection(format!(
                "--calls has no API `{name}`.\nGive any of mpi, openmp and opencl, with commas between them, or none."
            )));
        }
        let apis =
            Api::ALL.into_iter().filter(|&api| !calls.is_empty() && !calls.iter().any(|name| is(name, api)));
        let mut selection = Self { apis: apis.collect(), functions: Vec::new() };
        for pattern in skip {
            selection.functions.extend(Self::matching(pattern.trim())?);
        }
        selection
            .functions
            .retain(|&id| !selection.apis.contains(&weft_apis::functions()[usize::from(id)].api()));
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
    pub(crate) fn has_api(&self, api: Api) -> bool {
        !self.apis.contains(&api)
    }

    /// Whether the function `id` of the API tables is left out.
    pub(crate) fn skips(&self, id: u16) -> bool {
        self.functions.binary_search(&id).is_ok()
            || weft_apis::functions().get(usize::from(id)).is_some_and(|row| !self.has_api(row.api()))
    }

    /// Leaves the list where the inline library looks for it, beside `socket`.
    pub(crate) fn write_beside(&self, socket: &Path) -> Result<(), Error> {
        let skipped: Vec<_> =
            rows().filter(|(id, _)| self.skips(*id)).flat_map(|(id, _)| id.to_le_bytes()).collect();
        let mut path = socket.to_owned();
        path.as_mut_os_string().push(SKIPPED_SUFFIX);
        let write = || {
            let mut file = std::fs::File::options().write(true).create_new(true).mode(0o600).open(&path)?;
            file.set_permissions(PermissionsExt::from_mode(0o644)).and_then(|()| file.write_all(&skipped))
        };
        if skipped.is_empty() {
            Ok(())
        } else {
            user::as_invoker(write).map_err(|cause| Error::Socket { path, cause })
        }
    }

    /// Says in the trace what it leaves out.
    pub(crate) fn describe(&self, out: &mut Output) {
        let left_out = |flag| format!("left out by {flag}, so their time counts as the program's own");
        for api in &self.apis {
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
        Ok(rows().filter(|(id, _)| selection.skips(*id)).map(|(_, row)| row.name.as_str()).collect())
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
        assert!(skipped(&["cuda"], &[]).unwrap_err().contains("no API `cuda`"));
    }
}
