//! Where a verb's output goes. It appears whole or not at all, is private like the trace that it came from, and
//! replaces nothing but an earlier output of its kind.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, bail};

use crate::pinned_path::PinnedPath;

/// Lists a folder's format and then its files. Spark and DuckDB pass over a name with a leading dot.
const MANIFEST: &str = ".weft-export";

/// Runs `write` on the file `path`. `is_ours` tells from a file's first bytes whether it may be replaced.
pub fn file<T>(
    path: &Path,
    is_ours: fn(&[u8]) -> bool,
    write: impl FnOnce(&mut dyn Write) -> io::Result<T>,
) -> anyhow::Result<T> {
    let shown = path.display();
    let failed = || format!("cannot write {shown}");
    let buffered = |out: &mut dyn Write| {
        let mut out = BufWriter::new(out);
        write(&mut out).and_then(|result| out.flush().map(|()| result)).map_err(with_fix).with_context(failed)
    };
    if is_stdout(path) {
        return buffered(&mut io::stdout().lock());
    }
    let pinned = PinnedPath::new(path).map_err(with_fix).with_context(failed)?;
    let path = pinned.path();
    match path.metadata() {
        Ok(old) if old.is_dir() => {
            bail!("{shown} is a folder, and this format is one file.\nGive -o a file's name.")
        }
        Ok(old) if !old.is_file() => {
            return buffered(&mut open_special(&pinned).with_context(failed)?);
        }
        Ok(old) if old.len() > 0 && !is_ours(&head(path)) => bail!(
            "{shown} exists, and is not an earlier output of this kind.\nRemove it, or give -o another name."
        ),
        _ => {}
    }
    let mut staged = staging().tempfile_in(parent(path)).map_err(with_fix).with_context(failed)?;
    let result = buffered(staged.as_file_mut())?;
    staged.persist(path).map_err(|error| with_fix(error.error)).with_context(failed)?;
    Ok(result)
}

/// Runs `write` on an empty folder that then becomes `path`. An earlier one of this `format` is replaced
/// only if nothing was added to it.
pub fn folder<T>(
    path: &Path,
    format: &str,
    write: impl FnOnce(&Path) -> Result<T, weft_export::Error>,
) -> anyhow::Result<T> {
    let shown = path.display();
    let failed = || format!("cannot write {shown}");
    if is_stdout(path) || path.file_name().is_none() || path.exists() && !path.is_dir() {
        bail!(
            "this format is a folder of its own, which {shown} cannot become.\nGive -o a new folder's name."
        );
    }
    // A link to a folder stays, and what it points to is replaced.
    let pinned = PinnedPath::new(path).map_err(with_fix).with_context(failed)?;
    let target = pinned.target();
    let check = || {
        let manifest = fs::read_to_string(target.join(MANIFEST)).unwrap_or_default();
        let ours: BTreeSet<_> =
            manifest.lines().filter(|_| manifest.lines().next() == Some(format)).collect();
        // Without a manifest one entry settles it, and the folder may be huge.
        let foreign = match target.read_dir() {
            Ok(mut entries) if ours.is_empty() => entries.next().is_some(),
            Ok(_) => files_in(&target).with_context(failed)?.iter().any(|name| !ours.contains(name.as_str())),
            Err(_) => target.exists(),
        };
        if foreign {
            bail!(
                "{shown} holds files that are no part of an earlier {format} export.\nRemove it, or give -o another name."
            );
        }
        Ok(())
    };
    check()?;
    let private = Permissions::from_mode(0o700);
    let (_staging, staged) = private_folder(parent(&target)).map_err(with_fix).with_context(failed)?;
    let (new, old) = (staged.path().join("new"), staged.path().join("old"));
    fs::create_dir(&new).and_then(|()| fs::set_permissions(&new, private)).with_context(failed)?;
    let result = write(&new).with_context(failed)?;
    // A long export gives others time to add to the folder.
    check()?;
    let publish = || {
        let names = files_in(&new)?.join("\n");
        fs::write(new.join(MANIFEST), format!("{format}\n{MANIFEST}\n{names}\n"))?;
        if target.exists() {
            fs::rename(&target, old)?;
        }
        fs::rename(&new, &target)
    };
    publish().map_err(with_fix).with_context(failed)?;
    Ok(result)
}

/// Opens a device or a pipe.
fn open_special(pinned: &PinnedPath) -> io::Result<File> {
    let file = pinned.open(File::options().write(true))?;
    if file.metadata()?.is_file() { Err(io::Error::other("it was replaced just now")) } else { Ok(file) }
}

/// A new folder in `parent` that no other user can enter, and that lasts as long as the first result.
pub fn private_folder(parent: &Path) -> io::Result<(tempfile::TempDir, PinnedPath)> {
    let folder = staging().permissions(Permissions::from_mode(0o700)).tempdir_in(parent)?;
    let pinned = PinnedPath::folder(folder.path())?;
    // Its owner is compared with that of a new file, since NFS may give root's files to nobody.
    let own = tempfile::tempfile_in(pinned.path())?.metadata()?.uid();
    if pinned.path().metadata()?.uid() != own {
        return Err(io::Error::other("its folder was replaced just now"));
    }
    Ok((folder, pinned))
}

/// The paths within `folder` of everything but folders.
fn files_in(folder: &Path) -> io::Result<Vec<String>> {
    let mut files = Vec::new();
    for entry in folder.read_dir()? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type()?.is_dir() {
            files.extend(files_in(&entry.path())?.into_iter().map(|file| format!("{name}/{file}")));
        } else {
            files.push(name);
        }
    }
    Ok(files)
}

pub fn is_stdout(path: &Path) -> bool {
    path == Path::new("-") || path == Path::new("/dev/stdout")
}

fn staging() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".weft-export-");
    builder
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn head(path: &Path) -> Vec<u8> {
    let mut head = Vec::new();
    // A file that cannot be read cannot be shown to be weft's.
    let _ = File::open(path).and_then(|file| file.take(256).read_to_end(&mut head));
    head
}

fn with_fix(error: io::Error) -> io::Error {
    let fix = match error.kind() {
        io::ErrorKind::NotFound => {
            return io::Error::new(error.kind(), "there is no such folder\nMake its folder first.");
        }
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            "Free some space, or choose less with --from, --to or --ranks."
        }
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
            "Give -o a folder that you may write to."
        }
        _ => return error,
    };
    io::Error::new(error.kind(), format!("{}\n{fix}", error.kind()))
}
