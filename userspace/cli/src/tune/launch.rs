//! Runs the program once, and measures it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use rustix::process::{Pid, Signal, kill_process_group};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use weft_report::fit;
use weft_steer::{Orders, tally};
use weft_tune::{Measurement, Rapl};

use super::regions;

/// How often a run is looked in on.
const TICK: Duration = Duration::from_millis(200);
/// The time that a launcher gets to end its ranks.
const GRACE: Duration = Duration::from_secs(3);

pub struct Launcher<'a> {
    command: &'a [OsString],
    check: Option<&'a str>,
    rapl: Option<Rapl>,
    scratch: tempfile::TempDir,
    /// Our standard input and where it starts, if it is a file, which every run can read again.
    input: Option<(File, u64)>,
    signal: Arc<AtomicUsize>,
}

/// The processor time of every child that has been waited for, with its descendants.
fn children_core_seconds() -> f64 {
    // SAFETY: all zeros is a valid `rusage`, which the call only writes to.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    [usage.ru_utime, usage.ru_stime].iter().map(|time| time.tv_sec as f64 + time.tv_usec as f64 / 1e6).sum()
}

/// The last few lines of a file that are not blank, indented, each after a line break.
fn last_lines(path: &Path) -> String {
    let mut bytes = Vec::new();
    let _ = File::open(path).and_then(|mut file| {
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(4096)))?;
        file.read_to_end(&mut bytes)
    });
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    lines[lines.len().saturating_sub(10)..].iter().map(|line| format!("\n  | {}", fit(line, 200))).collect()
}

impl<'a> Launcher<'a> {
    pub fn new(command: &'a [OsString], check: Option<&'a str>, rapl: Option<Rapl>) -> anyhow::Result<Self> {
        let scratch = tempfile::Builder::new().prefix("weft-tune-").tempdir();
        let scratch = scratch.context("cannot make a temporary folder; set TMPDIR to a writable one")?;
        let input = std::io::stdin().as_fd().try_clone_to_owned().ok().map(File::from);
        let input = input.filter(|file| file.metadata().is_ok_and(|file| file.is_file()));
        let input = input.and_then(|mut file| file.stream_position().ok().map(|start| (file, start)));
        let signal = Arc::new(AtomicUsize::new(0));
        for number in [SIGINT, SIGTERM, SIGHUP] {
            // Under nohup, a closed terminal must not end the search.
            if number != SIGHUP || !is_ignored(number) {
                signal_hook::flag::register_usize(number, signal.clone(), number as usize)?;
            }
        }
        Ok(Self { command, check, rapl, scratch, input, signal })
    }

    /// The signal that asked weft to stop, if one has.
    pub fn interrupted(&self) -> Option<u8> {
        Some(self.signal.load(Ordering::Relaxed) as u8).filter(|&signal| signal != 0)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    fn energy(&mut self) -> anyhow::Result<f64> {
        let joules =
            self.rapl.as_mut().map(Rapl::joules).transpose().context("cannot read the energy counters")?;
        Ok(joules.unwrap_or_else(children_core_seconds))
    }

    /// Runs `command` to its end. Gives how long it took, and its status unless `patience` ran out.
    fn finish(
        &mut self,
        mut command: Command,
        patience: Option<Duration>,
    ) -> anyhow::Result<(Duration, Option<ExitStatus>)> {
        let start = Instant::now();
        // A group of its own lets weft end a script together with what it started.
        let child = command.process_group(0).spawn();
        let mut child = child.map_err(|error| crate::run::cannot_start(command.get_program(), &error))?;
        let group = Pid::from_child(&child);
        let (sender, ended) = mpsc::channel();
        std::thread::spawn(move || sender.send((child.wait(), start.elapsed())));
        let stop = loop {
            if let Ok((status, took)) = ended.recv_timeout(TICK) {
                if self.interrupted().is_none() {
                    return Ok((took, Some(status?)));
                }
                bail!("interrupted");
            }
            // Reading the energy counters this often sees each time that one wraps.
            let energy = self.energy();
            if energy.is_err()
                || self.interrupted().is_some()
                || patience.is_some_and(|most| start.elapsed() > most)
            {
                break energy;
            }
        };
        let _ = kill_process_group(group, Signal::TERM);
        let _ = ended.recv_timeout(GRACE);
        let _ = kill_process_group(group, Signal::KILL);
        let _ = ended.recv();
        stop?;
        if self.interrupted().is_some() {
            bail!("interrupted");
        }
        Ok((start.elapsed(), None))
    }

    /// Runs the program under `orders`, on at most `threads` threads. The inner error says how it failed.
    pub fn measure(
        &mut self,
        orders: &Orders,
        threads: Option<u32>,
        patience: Option<Duration>,
    ) -> anyhow::Result<Result<Measurement, String>> {
        let (tallies, output, errors) = (self.file("tallies"), self.file("stdout"), self.file("stderr"));
        let _ = fs::remove_dir_all(&tallies);
        fs::create_dir(&tallies)?;
        let input = match &mut self.input {
            Some((file, start)) => file.seek(SeekFrom::Start(*start)).and_then(|_| file.try_clone())?.into(),
            None => Stdio::null(),
        };
        let mut command = crate::run::on_threads(self.command, threads);
        crate::run::steer(&mut command, orders)?;
        command
            .env(tally::VARIABLE, &tallies)
            .stdin(input)
            .stdout(File::create(&output)?)
            .stderr(File::create(&errors)?);

        let before = self.energy()?;
        let (took, status) = self.finish(command, patience)?;
        let energy = self.energy()? - before;
        let rejected = match status {
            None => Some(format!("it hung, and was ended after {} s", took.as_secs())),
            Some(status) if status.success() => self.check(&output)?,
            Some(status) => {
                let said = Some(last_lines(&errors)).filter(|lines| !lines.is_empty());
                return Ok(Err(format!("({status}){}", said.unwrap_or_else(|| last_lines(&output)))));
            }
        };
        let (regions, output) =
            (regions::read_tallies(&tallies)?, weft_steer::content_id(File::open(&output)?)?);
        Ok(Ok(Measurement { seconds: took.as_secs_f64(), energy, regions, output, rejected }))
    }

    /// Why the user's check rejects the run that printed `output`, if it does.
    fn check(&mut self, output: &Path) -> anyhow::Result<Option<String>> {
        let Some(check) = self.check else { return Ok(None) };
        let log = File::create(self.file("check"))?;
        let mut command = Command::new("/bin/sh");
        command.args(["-c", check]).env("WEFT_OUTPUT", output);
        command.stdin(File::open(output)?).stdout(log.try_clone()?).stderr(log);
        let status = self.finish(command, None)?.1.filter(|status| !status.success());
        Ok(status.map(|status| format!("the check failed ({status})")))
    }

    /// The end of what the last check printed.
    pub fn check_output(&self) -> String {
        last_lines(&self.file("check"))
    }
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only writes to it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
