//! `--sudo`. The command stays this process's child, with its environment, groups and limits. A second weft
//! runs under sudo to record it, and the two talk over that one's standard input.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use weft_record::{Launched, Target};

use super::Args;
use super::signals::{self, OnTermination, Relay};

/// This very command line, under sudo or not, with `extra` after the verb.
pub fn again(under_sudo: bool, extra: Option<String>) -> Result<Command> {
    let weft = std::env::current_exe().context("cannot find weft's own file")?;
    let mut command = Command::new(if under_sudo { "sudo".as_ref() } else { weft.as_os_str() });
    if under_sudo {
        command.arg("--").arg(weft);
    }
    let mut args = std::env::args_os().skip(1);
    command.args(args.next()).args(extra).args(args);
    Ok(command)
}

fn cannot_run(cause: std::io::Error) -> anyhow::Error {
    anyhow!(
        "cannot run sudo: {cause}.\nLeave --sudo out, or see `weft doctor` for the capabilities that do the same."
    )
}

/// Becomes the same command under sudo.
pub fn replace_self() -> Result<ExitCode> {
    Err(cannot_run(again(true, None)?.exec()))
}

/// Has `launched` recorded by root, and calls `release` once that recorder is ready.
pub fn record(launched: &Launched, relay: &Relay, release: impl FnOnce() -> Result<()>) -> Result<()> {
    let (mut line, theirs) = UnixStream::pair()?;
    let mut sudo = again(true, Some(format!("--serve={}:{}", launched.pid, launched.socket.display())))?;
    signals::shield(&mut sudo);
    let mut recorder = sudo.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn().map_err(cannot_run)?;
    drop(sudo);
    if line.read_exact(&mut [0]).is_err() {
        recorder.wait()?;
        bail!(
            "the recorder did not start under sudo, so the command was not run.\nMend the cause above, or leave --sudo out."
        );
    }
    let released = release();
    line.set_read_timeout(Some(Duration::from_millis(50)))?;
    while released.is_ok()
        && !signals::STOP.load(Ordering::Relaxed)
        && !matches!(line.read(&mut [0]), Ok(0))
        && recorder.try_wait()?.is_none()
    {
        if relay.take_dump_request() {
            // If the recorder has gone, the next read shows it.
            let _ = line.write_all(&[1]);
        }
    }
    drop(line);
    let status = recorder.wait()?;
    released?;
    if status.success() { Ok(()) } else { Err(anyhow!("the recorder under sudo failed ({status})")) }
}

/// The side under sudo.
pub fn serve(args: &Args, held: &str) -> Result<ExitCode> {
    let Some((pid, socket)) = super::parse_held(held).filter(|_| rustix::process::getuid().is_root()) else {
        bail!("--serve is for weft's own use under sudo.\nUse `weft record --sudo`.");
    };
    signals::install(OnTermination::GoOn);
    let mut line = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let command = args.command.iter().map(|arg| arg.to_string_lossy().into_owned()).collect();
    super::record(args, args.options(Target::Launch(Launched { pid, command, socket }))?, || {
        line.write_all(&[1])?;
        // Each byte asks for a flight dump. The line closes when the other side stops or dies.
        std::thread::spawn(move || {
            while line.read_exact(&mut [0]).is_ok() {
                let _ = signal_hook::low_level::raise(libc::SIGUSR1);
            }
            signals::STOP.store(true, Ordering::Relaxed);
        });
        Ok(())
    })?;
    Ok(ExitCode::SUCCESS)
}
