//! Why a recording cannot start or go on. Each message gives the cause, then the fix.

use std::io;
use std::path::PathBuf;

/// A failure of the recorder.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("{what} needs BPF, and {why}.\n{fix}")]
    NeedsBpf { what: &'static str, why: String, fix: &'static str },
    #[error(
        "there is no process {0}.\nFind the pid with `pgrep -a NAME`; a launcher's pid gives all its ranks."
    )]
    NoProcess(u32),
    #[error(
        "this node has no process of job {0} that you may record.\nCheck the id with `squeue`, and run weft on the job's nodes: srun --jobid {0} --overlap --ntasks-per-node=1 weft ..."
    )]
    NoJob(String),
    #[error(
        "cannot make a private folder for this node's ranks in /tmp, /dev/shm or /var/tmp.\nCheck that one of them is writable and has room."
    )]
    NoMeeting,
    #[error("the rank was not run, because its node's recorder failed: {0}")]
    NoRecorder(String),
    #[error("process {0} belongs to another user.\nRecord it as that user, or add --sudo.")]
    NotOwner(u32),
    #[error("--all would record other users' processes, which only root may do.\nAdd --sudo.")]
    AllNeedsRoot,
    #[error("cannot find the program `{0}`.\nGive its path, such as ./{0}, or add its folder to PATH.")]
    NoProgram(String),
    #[error(
        "cannot run `{program}`: {cause}.\nCheck the path, and that it is an executable file that you may run."
    )]
    CannotRun { program: String, cause: io::Error },
    #[error(
        "found no folder for the inline library that is yours alone and allows programs to run (tried {0}).\nSet XDG_CACHE_HOME to such a folder, with no space or colon in its path."
    )]
    NoLibraryFolder(String),
    #[error(
        "cannot listen at {path}: {cause}.\nCheck that the temporary folder is writable and has room, or set TMPDIR to one that is."
    )]
    Socket { path: PathBuf, cause: io::Error },
    #[error(
        "cannot write the trace: {0}.\nWhat was written so far can be read. Free some space, or choose another place with -o."
    )]
    Write(io::Error),
    #[error("cannot {what}: {cause}.\nRun `weft doctor` to see what this machine allows.")]
    System { what: &'static str, cause: io::Error },
}

impl Error {
    /// Makes a [`Self::System`] of a failure to do `what`.
    pub fn system<E: Into<io::Error>>(what: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System { what, cause: cause.into() }
    }
}
