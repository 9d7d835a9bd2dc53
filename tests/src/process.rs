//! A started command: its output so far, its end, and the removal of whatever it leaves behind.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, io};

use serde_json::Value;

use crate::{Cmd, NOBODY};

/// Polls `condition`, and panics with `what` if it is still false after half a minute.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// What a finished command left.
#[derive(Clone, Debug)]
pub struct Output {
    /// Its command line.
    pub command: String,
    /// Its exit status, or 128 plus its signal.
    pub code: i32,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
    /// From its start until it was seen to have ended.
    pub elapsed: Duration,
}

impl Output {
    /// Panics unless the command succeeded.
    #[track_caller]
    pub fn ok(self) -> Self {
        assert!(self.code == 0, "{self}");
        self
    }

    /// Standard output, as one JSON value.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("not JSON ({error}): {self}"))
    }

    /// What a workload said about itself with `SAY`: the lines that are JSON objects and have `key`.
    pub fn facts(&self, key: &str) -> Vec<Value> {
        facts(&self.stdout, key)
    }

    /// The only such line.
    #[track_caller]
    pub fn fact(&self, key: &str) -> Value {
        let mut facts = self.facts(key);
        assert!(facts.len() == 1, "{} lines have {key}: {self}", facts.len());
        facts.remove(0)
    }
}

impl fmt::Display for Output {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "`{}` gave status {}\n{}", self.command, self.code, tails(&self.stdout, &self.stderr))
    }
}

fn facts(stdout: &str, key: &str) -> Vec<Value> {
    let objects =
        stdout.lines().filter_map(|line| serde_json::from_str::<Value>(&line[line.find('{')?..]).ok());
    objects.filter(|object| object.get(key).is_some()).collect()
}

fn tails(stdout: &str, stderr: &str) -> String {
    let tail = |text: &str| text[text.floor_char_boundary(text.len().saturating_sub(3000))..].to_owned();
    format!("--- stdout\n{}--- stderr\n{}", tail(stdout), tail(stderr))
}

/// A command in a session of its own. Dropping it kills that session and all descendants.
pub struct Running {
    /// Not reaped until the drop, so that no stranger can get its id meanwhile.
    child: Child,
    command: String,
    logs: PathBuf,
    started: Instant,
    timeout: Duration,
}

impl Running {
    #[track_caller]
    pub(crate) fn start(cmd: &Cmd, folder: &Path, logs: PathBuf) -> Self {
        // Files, not pipes: a pipe fills up, and stays open while any orphan holds it.
        let log = |extension| File::create(logs.with_extension(extension)).expect("a log file");
        let mut command = cmd.to_std();
        command.current_dir(folder).stdin(Stdio::piped()).stdout(log("out")).stderr(log("err"));
        if cmd.unprivileged {
            command.uid(NOBODY).gid(NOBODY);
        }
        // SAFETY: both calls are async-signal-safe and take no pointer.
        unsafe {
            command.pre_exec(|| {
                libc::setsid();
                // Its own session is out of Ctrl-C's reach, so it follows the test's thread instead.
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGTERM);
                Ok(())
            })
        };
        let started = Instant::now();
        match command.spawn() {
            Ok(child) => Self { child, command: cmd.to_string(), logs, started, timeout: cmd.timeout },
            Err(error) => {
                panic!("cannot start `{cmd}`: {error}\n`cargo xtask setup` installs what tests need")
            }
        }
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The ids of its living descendants, and of the orphans in its session.
    pub fn descendants(&self) -> Vec<u32> {
        let stat = |entry: io::Result<fs::DirEntry>| {
            let text = fs::read(entry.ok()?.path().join("stat")).ok()?;
            let text = String::from_utf8_lossy(&text);
            let pid: u32 = text.split(' ').next()?.parse().ok()?;
            let fields: Vec<_> = text.rsplit_once(") ")?.1.split(' ').collect();
            let (parent, session): (u32, u32) = (fields.get(1)?.parse().ok()?, fields.get(3)?.parse().ok()?);
            (fields[0] != "Z").then_some((pid, parent, session))
        };
        let mut others: Vec<_> = fs::read_dir("/proc").expect("/proc").filter_map(stat).collect();
        others.retain(|&(pid, ..)| pid != self.pid());
        let mut found = vec![self.pid()];
        while let Some(at) = others.iter().position(|it| found.contains(&it.1) || it.2 == self.pid()) {
            found.push(others.swap_remove(at).0);
        }
        found.split_off(1)
    }

    /// Sends it a signal, such as `libc::SIGINT`.
    pub fn signal(&self, signal: i32) {
        kill(self.pid(), signal);
    }

    /// Writes to its standard input.
    pub fn send(&mut self, text: &str) {
        self.child.stdin.as_mut().expect("open input").write_all(text.as_bytes()).expect("a reader of stdin");
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        self.log("out")
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        self.log("err")
    }

    fn log(&self, extension: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.logs.with_extension(extension)).expect("a log file")).into()
    }

    /// Waits until `text` is on its standard output or error.
    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        self.poll(text, || (self.stdout().contains(text) || self.stderr().contains(text)).then_some(()));
    }

    /// Waits until `count` processes stand at the workload's `gate(name)`, and returns their ids.
    #[track_caller]
    pub fn wait_at_gate(&self, name: &str, count: usize) -> Vec<u32> {
        self.poll(&format!("{count} at gate {name}"), || {
            let arrived = facts(&self.stdout(), "gate").into_iter().filter(|fact| fact["gate"] == name);
            let pids: Vec<_> = arrived.filter_map(|fact| Some(fact["pid"].as_u64()? as u32)).collect();
            (pids.len() >= count).then_some(pids)
        })
    }

    #[track_caller]
    fn poll<T>(&self, what: &str, check: impl Fn() -> Option<T>) -> T {
        loop {
            let gone = self.ends_within(Duration::from_millis(5)).is_some() && self.descendants().is_empty();
            match check() {
                Some(found) => return found,
                None if gone => self.fail(&format!("ended before \"{what}\"")),
                None if self.started.elapsed() > self.timeout => {
                    self.fail(&format!("never got to \"{what}\""))
                }
                None => {}
            }
        }
    }

    /// Whether it has not ended yet.
    pub fn is_running(&self) -> bool {
        self.ends_within(Duration::ZERO).is_none()
    }

    /// Closes its input and waits for its end. What it started lives on until the drop.
    #[track_caller]
    pub fn wait(&mut self) -> Output {
        self.child.stdin = None;
        let Some(code) = self.ends_within(self.timeout.saturating_sub(self.started.elapsed())) else {
            self.fail(&format!("did not end in {:?}", self.timeout))
        };
        let elapsed = self.started.elapsed();
        Output { command: self.command.clone(), code, stdout: self.stdout(), stderr: self.stderr(), elapsed }
    }

    fn ends_within(&self, limit: Duration) -> Option<i32> {
        let deadline = Instant::now() + limit;
        // SAFETY: the descriptor is new and ours, and the kernel writes only to the two locals.
        unsafe {
            let raw = libc::syscall(libc::SYS_pidfd_open, self.pid(), 0);
            assert!(raw >= 0, "pidfd_open: {}", io::Error::last_os_error());
            let handle = OwnedFd::from_raw_fd(raw as i32);
            let mut wanted = libc::pollfd { fd: handle.as_raw_fd(), events: libc::POLLIN, revents: 0 };
            let left = || deadline.saturating_duration_since(Instant::now()).as_millis() as i32;
            while libc::poll(&mut wanted, 1, left()) < 0 {}
            let mut info: libc::siginfo_t = std::mem::zeroed();
            libc::waitid(libc::P_PID, self.pid(), &mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT);
            let base = if info.si_code == libc::CLD_EXITED { 0 } else { 128 };
            (info.si_pid() != 0).then(|| base + info.si_status())
        }
    }

    #[track_caller]
    fn fail(&self, problem: &str) -> ! {
        panic!("`{}` {problem}\n{}", self.command, tails(&self.stdout(), &self.stderr()))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Stopped first, so that it starts nothing new and its children keep their parent.
        self.signal(libc::SIGSTOP);
        for _ in 0..100 {
            let left = self.descendants();
            if left.is_empty() {
                break;
            }
            left.into_iter().for_each(|pid| kill(pid, libc::SIGKILL));
            std::thread::sleep(Duration::from_millis(5));
        }
        self.signal(libc::SIGKILL);
        let _ = self.child.wait();
    }
}

fn kill(pid: u32, signal: i32) {
    // SAFETY: it takes no pointer.
    unsafe { libc::kill(pid as i32, signal) };
}

/// The most bytes that a running process has had resident.
pub fn peak_memory(pid: u32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).expect("the process's status");
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).expect("its peak memory");
    line.trim_end_matches("kB").trim().parse::<u64>().expect("a number") * 1024
}

/// The CPU time of a running process's present threads.
pub fn cpu_time(pid: u32) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).expect("the process's threads").flatten();
    let accounts = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
    Duration::from_nanos(accounts.filter_map(|text| text.split(' ').next()?.parse::<u64>().ok()).sum())
}
