//! The private folder in which a node's ranks find their recorder, or agree on who starts it.

use std::fs::{self, DirBuilder, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use weft_host::Error;
use weft_host::user::{Invoker, as_invoker};

use crate::job::{Job, host_name};

/// Not `TMPDIR`, which may differ between ranks or be on a network file system.
const PARENTS: [&str; 3] = ["/tmp", "/dev/shm", "/var/tmp"];
/// How many names to try in each. They can be foreseen, so another user may have taken some.
const NAMES: u32 = 8;

/// The user whose job it is.
pub(crate) fn job_user() -> u32 {
    let invoker = Invoker::find().and_then(|_| std::env::var("SUDO_UID").ok()?.parse().ok());
    invoker.unwrap_or(rustix::process::getuid().as_raw())
}

/// A folder that only the job's user can enter.
#[derive(Clone, Debug)]
pub struct RendezvousDir(PathBuf);

impl RendezvousDir {
    /// The one for the ranks of `job` that write to `output`.
    pub fn find(job: &Job, output: &Path) -> Result<Self, Error> {
        let mut hash = DefaultHasher::new();
        (host_name(), &job.name, std::path::absolute(output).ok()).hash(&mut hash);
        let stem = format!("weft-node-{}-{:016x}", job_user(), hash.finish());
        let name = |parent, number| Self(Path::new(parent).join(format!("{stem}-{number}")));
        let mut candidates =
            PARENTS.iter().flat_map(|parent| (0..NAMES).map(move |number| name(parent, number)));
        let found = candidates.find(|rendezvous| as_invoker(|| rendezvous.open()).is_ok());
        found.ok_or(Error::NoMeeting)
    }

    /// The one at `path`, which a rank has found.
    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Where the inline library reports.
    pub fn socket(&self) -> PathBuf {
        self.0.join("recorder")
    }

    fn listener_socket(&self) -> PathBuf {
        self.0.join("door")
    }

    /// Makes the folder if need be, and checks that it is the user's alone.
    fn open(&self) -> io::Result<File> {
        loop {
            match DirBuilder::new().mode(0o700).create(&self.0) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
            let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
            let folder = match File::options().read(true).custom_flags(flags).open(&self.0) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                folder => folder?,
            };
            let about = folder.metadata()?;
            let is_private = about.uid() == job_user() && about.mode() & 0o077 == 0;
            return if is_private { Ok(folder) } else { Err(ErrorKind::PermissionDenied.into()) };
        }
    }

    /// Runs `work` while nobody else changes the folder.
    fn locked<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        as_invoker(|| {
            loop {
                let folder = self.open()?;
                folder.lock()?;
                // The lock's last holder may have removed the folder.
                let inode = folder.metadata()?.ino();
                if fs::symlink_metadata(&self.0).is_ok_and(|now| now.ino() == inode) {
                    return work();
                }
            }
        })
    }

    fn remove_sockets(&self) {
        for socket in [self.socket(), self.listener_socket()] {
            // Usually there is none, and one that stays shows when its name is next used.
            let _ = fs::remove_file(socket);
        }
    }

    /// Connects to the recorder. If there is none, the caller must start one on the listener that comes back.
    pub(crate) fn connect(&self) -> Result<(UnixStream, Option<UnixListener>), Error> {
        let connect = || match UnixStream::connect(self.listener_socket()) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                self.remove_sockets();
                let listener = UnixListener::bind(self.listener_socket())?;
                Ok((UnixStream::connect(self.listener_socket())?, Some(listener)))
            }
            stream => Ok((stream?, None)),
        };
        self.locked(connect).map_err(|cause| Error::Socket { path: self.listener_socket(), cause })
    }

    /// Removes the folder, unless a recorder is listening in it.
    pub fn tidy(&self) {
        // An empty folder that stays does no harm.
        let _ = self.locked(|| {
            if UnixStream::connect(self.listener_socket()).is_err() {
                self.remove_sockets();
            }
            fs::remove_dir(&self.0)
        });
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_folder_that_others_can_enter_or_a_link_is_not_used() {
        let parent = tempfile::tempdir().unwrap();
        let at = |name| RendezvousDir::at(parent.path().join(name));
        std::os::unix::fs::chown(parent.path(), Some(job_user()), None).unwrap();
        assert!(at("own").connect().unwrap().1.is_some());
        std::os::unix::fs::symlink(at("own").path(), at("link").path()).unwrap();
        assert!(at("link").connect().is_err());
        fs::set_permissions(at("own").path(), PermissionsExt::from_mode(0o750)).unwrap();
        assert!(at("own").connect().is_err());
    }
}
