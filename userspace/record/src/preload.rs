//! Puts the inline library where programs can load it, and names the variables that make them.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{StatVfsMountFlags, statvfs};
use weft_decode::INLINE_LIBRARY_PREFIX;
use weft_wire::handshake::{self, Settings};

use crate::Error;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libweft_inline.so"));

/// The N of the oldest glibc 2.N on which the library does anything.
pub(crate) const GLIBC_MINOR: &str = env!("WEFT_GLIBC_MINOR");

/// The library's path. It stays there, because a job's descendants may outlive the recorder.
pub fn library() -> Result<PathBuf, Error> {
    let uid = rustix::process::geteuid().as_raw();
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    // A home folder is usually shared by a cluster's nodes. Root's is closed to the users that a job may become.
    let own = match uid {
        0 => Some("/var/cache".into()),
        _ => variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache"))),
    };
    let shared = ["/var/tmp", "/tmp", "/dev/shm"].map(|folder| Path::new(folder).join(format!("weft-{uid}")));
    let folders: Vec<_> = own.map(|cache| cache.join("weft")).into_iter().chain(shared).collect();
    let extract = |folder: &PathBuf| match uid {
        0 => extract(folder, uid).ok(),
        _ => crate::user::as_invoker(|| extract(folder, uid)).ok(),
    };
    folders.iter().find_map(extract).ok_or_else(|| {
        Error::NoLibraryFolder(
            folders.iter().map(|folder| folder.display().to_string()).collect::<Vec<_>>().join(", "),
        )
    })
}

fn extract(folder: &Path, uid: u32) -> io::Result<PathBuf> {
    if DirBuilder::new().recursive(true).mode(0o755).create(folder.parent().unwrap_or(folder)).is_ok()
        && fs::create_dir(folder).is_ok()
    {
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    let private =
        |path: &Path| fs::symlink_metadata(path).is_ok_and(|it| it.uid() == uid && it.mode() & 0o022 == 0);
    // Whoever can write to a folder above can swap this one, unless that folder is sticky.
    let steady = |path: &Path| {
        fs::metadata(path).is_ok_and(|it| {
            [0, uid].contains(&it.uid()) && (it.mode() & 0o022 == 0 || it.mode() & 0o1000 != 0)
        })
    };
    let real = folder.canonicalize()?;
    // The loader splits its variables at these characters, and expands the last.
    let splits = real.to_str().is_none_or(|path| path.contains([' ', ':', '$']));
    if splits
        || !private(folder)
        || !real.ancestors().all(steady)
        || statvfs(&real)?.f_flag.contains(StatVfsMountFlags::NOEXEC)
    {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let mut hash = DefaultHasher::new();
    hash.write(LIBRARY);
    let path = real.join(format!("{INLINE_LIBRARY_PREFIX}{:016x}.so", hash.finish()));
    let is_right = || private(&path) && fs::read(&path).is_ok_and(|bytes| bytes == LIBRARY);
    if !is_right() {
        let mut file = tempfile::NamedTempFile::new_in(&real)?;
        file.write_all(LIBRARY)?;
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        // Other nodes may be doing the same, and have mapped theirs. On NFS, replacing that would kill their programs.
        // So this links the file, which the server refuses if the name is taken, whatever this node has cached.
        file.as_file().sync_all()?;
        if fs::hard_link(&file, &path).is_err() && !is_right() {
            file.persist(&path)?;
        }
    }
    Ok(path)
}

/// The variables that load the library, added to this process's own values. With no `recorder`, it only
/// applies a plan.
pub fn variables(recorder: Option<(Settings, &Path)>) -> Result<Vec<(OsString, OsString)>, Error> {
    let library = library()?;
    let appended = |name: &str, value: &std::ffi::OsStr| {
        let mut list = std::env::var_os(name).unwrap_or_default();
        if !list.is_empty() {
            list.push(":");
        }
        list.push(value);
        (name.into(), list)
    };
    // Inside another weft's job, that one's library would record each call a second time.
    let inherited = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    let is_foreign = |entry: &&[u8]| {
        let name = entry.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
        !entry.is_empty() && !name.starts_with(INLINE_LIBRARY_PREFIX.as_bytes())
    };
    let others = inherited.as_bytes().split(|byte| b": ".contains(byte)).filter(is_foreign);
    let preloads = Vec::from_iter(others.chain([library.as_os_str().as_bytes()])).join(&b':');
    // ASan refuses to start unless it is the first library, or is told not to check.
    let mut variables = vec![
        ("LD_PRELOAD".into(), OsString::from_vec(preloads)),
        appended("ASAN_OPTIONS", "verify_asan_link_order=0".as_ref()),
    ];
    if let Some((settings, socket)) = recorder {
        variables.push((handshake::VARIABLE.into(), settings.encode(&socket.to_string_lossy()).into()));
        if !settings.calls {
            variables.push(appended("OPENCL_LAYERS", library.as_os_str()));
        } else {
            variables.extend(tool_variable("NVTX_INJECTION64_PATH", &library));
        }
    }
    Ok(variables)
}

/// The variable `name`, by which NVIDIA's libraries load one tool, set to the `library` unless another tool has it.
pub(crate) fn tool_variable(name: &str, library: &Path) -> Option<(OsString, OsString)> {
    let is_foreign =
        |path: OsString| !path.is_empty() && !path.to_string_lossy().contains(INLINE_LIBRARY_PREFIX);
    (!std::env::var_os(name).is_some_and(is_foreign)).then(|| (name.into(), library.into()))
}
