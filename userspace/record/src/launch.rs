//! Starts a command, and holds it before its first instruction until the recorder is ready.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Pid, WaitOptions, waitpid};
use weft_wire::handshake::Settings;

use crate::user::{self, Invoker};
use crate::{Error, Launched, Probes, Selection, clock, preload};

/// A forked process that will run the command once it is released, and exits if this is dropped first.
pub struct Held {
    launched: Launched,
    gate: Option<UnixStream>,
    _folder: Option<tempfile::TempDir>,
}

/// The file that a shell would run for `program`.
pub(crate) fn find_program(program: &std::ffi::OsStr) -> Option<PathBuf> {
    if program.as_encoded_bytes().contains(&b'/') {
        return Some(program.into());
    }
    let runnable =
        |path: &PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    let folders = std::env::var_os("PATH").unwrap_or("/usr/bin:/bin".into());
    std::env::split_paths(&folders).map(|folder| folder.join(program)).find(runnable)
}

/// The programs on a command line that have a runtime linked into them, which no library can wrap.
pub(crate) fn static_runtimes(command: &[impl AsRef<std::ffi::OsStr>]) -> Vec<PathBuf> {
    let is_static = |path: &PathBuf| {
        crate::modules::open(path, &path.to_string_lossy()).is_some_and(|it| it.has_static_runtime())
    };
    command.iter().take(64).filter_map(|arg| find_program(arg.as_ref())).filter(is_static).collect()
}

/// Whether the command's processes wait for the recorder's uprobes whenever they load code.
pub(crate) fn pauses(command: &[impl AsRef<std::ffi::OsStr>], probes: Probes, own_functions: bool) -> bool {
    probes == Probes::Uprobe
        || own_functions
        || (probes == Probes::Auto && !static_runtimes(command).is_empty())
}

/// The variables that connect `command` to the recorder at `socket`.
pub fn environment(
    command: &[OsString],
    probes: Probes,
    own_functions: bool,
    socket: &Path,
) -> Result<Vec<(OsString, OsString)>, Error> {
    let pause = pauses(command, probes, own_functions);
    let settings = Settings {
        calls: probes != Probes::Uprobe,
        pause,
        ticks: clock::ticks_are_usable(),
        injected: false,
    };
    preload::variables(Some((settings, socket)))
}

/// Fails unless the command's program exists and may be run.
pub fn check_program(command: &[OsString]) -> Result<(), Error> {
    let program = command.first().cloned().unwrap_or_default();
    let name = program.to_string_lossy().into_owned();
    let path = find_program(&program).ok_or_else(|| Error::NoProgram(name.clone()))?;
    let runnable = || match path.is_dir() {
        true => Err(io::ErrorKind::IsADirectory.into()),
        false => Ok(rustix::fs::access(&path, rustix::fs::Access::EXEC_OK)?),
    };
    user::as_invoker(runnable).map_err(|cause| Error::CannotRun { program: name, cause })
}

/// A folder for the recorder's socket that only the job's user can enter.
pub(crate) fn private_folder() -> Result<tempfile::TempDir, Error> {
    // A socket's path has room for about 100 bytes.
    let parent = Some(std::env::temp_dir())
        .filter(|path| path.is_absolute() && path.as_os_str().len() < 70)
        .unwrap_or("/tmp".into());
    let make = |parent: &Path| {
        tempfile::Builder::new()
            .prefix("weft-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir_in(parent)
    };
    user::as_invoker(|| make(&parent).or_else(|_| make("/tmp".as_ref())))
        .map_err(|cause| Error::Socket { path: parent.clone(), cause })
}

impl Held {
    /// Forks for `command`. The caller must have only one thread.
    pub fn spawn(command: &[OsString], probes: Probes, own_functions: bool) -> Result<Self, Error> {
        Self::spawn_with(None, command, probes, own_functions, &Selection::default())
    }

    /// Likewise, for a recorder that listens at `socket`.
    pub fn spawn_for(
        socket: PathBuf,
        command: &[OsString],
        probes: Probes,
        own_functions: bool,
    ) -> Result<Self, Error> {
        Self::spawn_with(Some(socket), command, probes, own_functions, &Selection::default())
    }

    /// Either of those, for a recorder of these `calls`.
    pub fn spawn_with(
        socket: Option<PathBuf>,
        command: &[OsString],
        probes: Probes,
        own_functions: bool,
        calls: &Selection,
    ) -> Result<Self, Error> {
        let (socket, folder) = match socket {
            Some(socket) => (socket, None),
            None => private_folder().map(|folder| (folder.path().join("recorder"), Some(folder)))?,
        };
        check_program(command)?;
        crate::sources::rendezvous::tell_outer_recorder();
        let mut child = Command::new(&command[0]);
        child.args(&command[1..]).envs(environment(command, probes, own_functions, &socket)?);
        if calls.has_api(weft_apis::Api::Cuda) {
            child.envs(preload::tool_variable("CUDA_INJECTION64_PATH", &preload::library()?));
        }
        let invoker = Invoker::find();
        if let Some(invoker) = &invoker {
            child
                .envs([("USER", &invoker.name), ("LOGNAME", &invoker.name)])
                .envs(invoker.home().map(|home| ("HOME", home)));
        }
        let (mut gate, mut inside) = UnixStream::pair().map_err(Error::system("start the command"))?;
        // SAFETY: with one thread, the child may do all that the parent may.
        match unsafe { libc::fork() } {
            -1 => Err(Error::system("start the command")(io::Error::last_os_error())),
            0 => {
                drop(gate);
                // A binary with capabilities starts undumpable, and perf will not watch such a process.
                let ready = invoker.map_or(Ok(()), |invoker| invoker.become_them());
                let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::Dumpable);
                if inside.write_all(&[1]).is_ok() && inside.read_exact(&mut [0]).is_ok() {
                    let error = ready.err().unwrap_or_else(|| child.exec());
                    let _ = inside.write_all(&error.raw_os_error().unwrap_or(libc::EINVAL).to_ne_bytes());
                }
                // SAFETY: it ends the child without running the parent's destructors.
                unsafe { libc::_exit(127) }
            }
            pid => {
                // Until it says so, it may still be root's or undumpable.
                drop(inside);
                gate.read_exact(&mut [0]).map_err(Error::system("start the command"))?;
                let command = command.iter().map(|arg| arg.to_string_lossy().into_owned()).collect();
                Ok(Self {
                    launched: Launched { pid: pid as u32, command, socket },
                    gate: Some(gate),
                    _folder: folder,
                })
            }
        }
    }

    /// What the recorder needs to know.
    pub fn launched(&self) -> &Launched {
        &self.launched
    }

    /// Lets the command run.
    pub fn release(&mut self) -> Result<(), Error> {
        let Some(mut gate) = self.gate.take() else { return Ok(()) };
        let mut error = [0; 4];
        // A successful exec closes the other end with nothing written.
        if gate.write_all(&[1]).is_ok() && gate.read_exact(&mut error).is_ok() {
            let cause = io::Error::from_raw_os_error(i32::from_ne_bytes(error));
            return Err(Error::CannotRun { program: self.launched.command[0].clone(), cause });
        }
        Ok(())
    }

    /// Waits for the command to end.
    pub fn wait(mut self) -> Result<std::process::ExitStatus, Error> {
        self.gate = None;
        let status = rustix::io::retry_on_intr(|| {
            waitpid(Pid::from_raw(self.launched.pid as i32), WaitOptions::empty())
        });
        let status = status.map_err(Error::system("wait for the command"))?;
        Ok(std::os::unix::process::ExitStatusExt::from_raw(status.map_or(0, |(_, status)| status.as_raw())))
    }
}
