//! Creates the trace file: private, the user's own, and never at the cost of a file that was there.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use weft_host::user::as_invoker;

use crate::pinned_path::PinnedPath;

pub struct Destination {
    path: PathBuf,
    pinned: PinnedPath,
    /// The ending that was added to the trace that had this name.
    earlier: Option<String>,
    is_new: bool,
}

/// Creates `path`, which must not exist, with the invoking user's rights.
pub fn create_new(path: &Path) -> io::Result<File> {
    as_invoker(|| create(&PinnedPath::new(path)?))
}

/// What this host's file is called in a job's folder, without its ending.
pub fn node_file_stem() -> String {
    rustix::system::uname().nodename().to_string_lossy().replace('/', "_")
}

fn create(pinned: &PinnedPath) -> io::Result<File> {
    pinned.open(OpenOptions::new().read(true).write(true).create_new(true).mode(0o600))
}

/// Creates the folder `path`, unless it exists.
pub fn create_folder(path: &Path) -> io::Result<()> {
    PinnedPath::folder(path).map(drop)
}

impl Destination {
    /// Opens `output`, or this host's file in it if it is a folder.
    pub fn create(output: &Path) -> Result<(Self, File)> {
        as_invoker(|| Self::open(output)).map_err(|cause| {
            anyhow!("cannot write {}: {cause}.\nChoose another place with -o.", output.display())
        })
    }

    fn open(output: &Path) -> io::Result<(Self, File)> {
        let mut path = output.to_owned();
        if output.as_os_str().as_encoded_bytes().ends_with(b"/") || output.is_dir() {
            create_folder(output)?;
            path.push(format!("{}.weft", node_file_stem()));
        }
        let (pinned, mut earlier) = (PinnedPath::new(&path)?, None);
        let can_be_written_to = |file: Metadata| {
            let is_ours = file.nlink() == 1 && file.uid() == rustix::process::geteuid().as_raw();
            !file.is_file() || (is_ours && file.len() == 0)
        };
        match pinned.path().metadata() {
            Ok(existing) if can_be_written_to(existing.clone()) => {
                let file = pinned.open(OpenOptions::new().read(existing.is_file()).write(true))?;
                if !can_be_written_to(file.metadata()?) {
                    return Err(io::Error::other("it was replaced just now"));
                }
                if file.metadata()?.is_file() {
                    file.set_permissions(Permissions::from_mode(0o600))?;
                }
                return Ok((Self { path, pinned, earlier, is_new: false }, file));
            }
            Ok(_) => {
                let mut start = Vec::new();
                let existing = pinned.open(OpenOptions::new().read(true))?;
                existing.take(weft_proto::MAGIC.len() as u64).read_to_end(&mut start)?;
                if !weft_proto::MAGIC.starts_with(&start) {
                    return Err(io::Error::other("it exists, and is not a weft trace"));
                }
                let moved = |ending: &String| pinned.path().with_added_extension(ending);
                let mut endings = (1..).map(|n| if n == 1 { "old".into() } else { format!("old.{n}") });
                earlier = endings.find(|ending| moved(ending).symlink_metadata().is_err());
                earlier.iter().try_for_each(|ending| fs::rename(pinned.path(), moved(ending)))?;
            }
            Err(_) => {}
        }
        let file = create(&pinned)?;
        Ok((Self { path, pinned, earlier, is_new: true }, file))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Says where the trace that had this name went.
    pub fn note_on_earlier(&self) -> Option<String> {
        // Behind a link of root's own, it is the link's target that was moved.
        let is_link = self.path.is_symlink();
        let path = self.path.canonicalize().ok().filter(|_| is_link).unwrap_or(self.path.clone());
        Some(format!(
            "the earlier trace is now {}. weft never deletes one, so remove those that you no longer need.",
            path.with_added_extension(self.earlier.as_ref()?).display()
        ))
    }

    /// Leaves things as they were, after a recording failed to start.
    pub fn undo(&self) {
        let path = self.pinned.path();
        // If this fails too, the first error is still the one to tell.
        let _ = as_invoker(|| match &self.earlier {
            Some(ending) => fs::rename(path.with_added_extension(ending), path),
            None if self.is_new => fs::remove_file(path),
            None => Ok(()),
        });
    }
}
