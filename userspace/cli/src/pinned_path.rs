//! Keeps other users from steering root's writes, by a symbolic link or by moving a folder after it was checked.
//!
//! Root walks the path itself, one open folder at a time, and then names the file from the last of them.

use std::ffi::OsString;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::Errno;

/// As many as the kernel follows.
const MOST_LINKS: usize = 40;

/// A path whose folder cannot be swapped. For any user but root, it is the path as it was given.
pub struct PinnedPath {
    path: PathBuf,
    /// What opening it must add, in case it has become a link since.
    flags: i32,
    held: Option<OwnedFd>,
}

fn step(
    folder: impl rustix::fd::AsFd,
    name: impl rustix::path::Arg,
    flags: OFlags,
) -> Result<OwnedFd, Errno> {
    fs::openat(folder, name, OFlags::PATH | OFlags::CLOEXEC | flags, Mode::empty())
}

/// The parts of `path`, last first.
fn parts(path: &Path) -> impl Iterator<Item = OsString> {
    path.components().rev().map(|part| part.as_os_str().into())
}

fn own_name(held: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", held.as_raw_fd()).into()
}

impl PinnedPath {
    /// `path`, which need not exist, in a folder that does.
    pub fn new(path: &Path) -> io::Result<Self> {
        Self::walk(path, false)
    }

    /// The inside of the folder `path`, which is made if need be.
    pub fn folder(path: &Path) -> io::Result<Self> {
        if !rustix::process::geteuid().is_root() {
            std::fs::create_dir_all(path)?;
        }
        Self::walk(path, true)
    }

    fn walk(path: &Path, is_folder: bool) -> io::Result<Self> {
        if !rustix::process::geteuid().is_root() {
            return Ok(Self { path: path.into(), flags: 0, held: None });
        }
        let (mut folder, mut left) = (step(fs::CWD, ".", OFlags::empty())?, Vec::from_iter(parts(path)));
        let (mut walked, mut links) = (PathBuf::new(), 0);
        while let Some(name) = left.pop() {
            let is_file = left.is_empty() && !is_folder;
            let found = match step(&folder, &name, OFlags::NOFOLLOW) {
                Err(Errno::NOENT) if is_folder => {
                    match fs::mkdirat(&folder, &name, Mode::from_raw_mode(0o777)) {
                        Ok(()) | Err(Errno::EXIST) => Some(step(&folder, &name, OFlags::NOFOLLOW)?),
                        Err(error) => return Err(error.into()),
                    }
                }
                Err(Errno::NOENT) if is_file => None,
                found => Some(found?),
            };
            let about = found.as_ref().map(fs::fstat).transpose()?;
            let link = about.filter(|about| FileType::from_raw_mode(about.st_mode) == FileType::Symlink);
            match (found, link) {
                (_, Some(link)) if link.st_uid != 0 => {
                    let shown = walked.join(name);
                    return Err(io::Error::other(format!(
                        "{} is another user's symbolic link",
                        shown.display()
                    )));
                }
                // The links in /proc lead to open files, which their text does not name.
                (_, Some(_)) if fs::fstatfs(&folder)?.f_type == fs::PROC_SUPER_MAGIC => {
                    folder = step(&folder, &name, OFlags::empty())?
                }
                (Some(link), Some(_)) if links < MOST_LINKS => {
                    links += 1;
                    let target = OsString::from_vec(fs::readlinkat(&link, "", Vec::new())?.into_bytes());
                    left.extend(parts(target.as_ref()));
                    continue;
                }
                (_, Some(_)) => return Err(Errno::LOOP.into()),
                (Some(found), None) if !is_file => folder = found,
                _ => return Ok(Self::at(folder, walked, Some(name))),
            }
            walked.push(name);
        }
        Ok(Self::at(folder, walked, None))
    }

    fn at(held: OwnedFd, walked: PathBuf, name: Option<OsString>) -> Self {
        let mut path =
            Some(own_name(&held)).filter(|path| path.exists()).unwrap_or(Path::new(".").join(walked));
        let flags = if name.is_some() { libc::O_NOFOLLOW } else { 0 };
        path.extend(name);
        Self { path, flags, held: Some(held) }
    }

    /// A name for it that holds while this lives. It is fit for calls that follow no link at a path's end.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The same, with any link at its end resolved, so that replacing the file keeps the link.
    pub fn target(&self) -> PathBuf {
        let is_resolved = self.held.is_some();
        self.path.canonicalize().ok().filter(|_| !is_resolved).unwrap_or(self.path.clone())
    }

    /// Opens it.
    pub fn open(&self, options: &mut OpenOptions) -> io::Result<File> {
        options.custom_flags(self.flags).open(&self.path)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{lchown, symlink};

    use super::*;

    fn create(pinned: &PinnedPath) -> io::Result<File> {
        pinned.open(File::options().write(true).create(true))
    }

    #[test]
    fn what_is_swapped_after_the_walk_is_not_followed() {
        assert!(rustix::process::geteuid().is_root(), "this test needs root");
        let scratch = tempfile::tempdir().unwrap();
        let path = |name: &str| scratch.path().join(name);
        ["theirs", "vault"].iter().for_each(|name| std::fs::create_dir(path(name)).unwrap());
        let [first, second] =
            ["theirs/first", "theirs/second"].map(|name| PinnedPath::new(&path(name)).unwrap());

        symlink(path("vault/second"), path("theirs/second")).unwrap();
        std::fs::rename(path("theirs"), path("moved")).unwrap();
        symlink(path("vault"), path("theirs")).unwrap();
        create(&first).unwrap();
        assert!(path("moved/first").exists() && create(&second).is_err());
        assert_eq!(path("vault").read_dir().unwrap().count(), 0);

        create(&PinnedPath::new(&path("theirs/own")).unwrap()).unwrap();
        assert!(path("vault/own").exists(), "root's own links are followed");
        lchown(path("theirs"), Some(1), None).unwrap();
        assert!(
            PinnedPath::new(&path("theirs/own")).is_err() && PinnedPath::folder(&path("theirs/new")).is_err()
        );
    }
}
