//! Moves running processes to the inline lane.

mod arch;
mod copies;
mod freeze;
mod image;
mod survey;
mod trampolines;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Acquire;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Uid};
use weft_decode::Code;
use weft_proto::{Nanos, ProcessId};
use weft_wire::handshake::Settings;
use weft_wire::layout;
use weft_wire::raw::Record;

use self::trampolines::{Stage, Trampolines};
use crate::probes::ProbeManager;
use crate::recording::Recording;
use crate::sources::Sources;
use crate::sources::rendezvous::Rendezvous;
use crate::table::{Process, ProcessTable};
use crate::{Error, Options, Probes, Selection, Target, clock, launch, preload, procfs};

const SECOND: Nanos = 1_000_000_000;
/// How long a process has to reach a safe point while uprobes record it, and when nothing else can.
const PATIENCE: Nanos = 10 * SECOND;
const PATIENCE_WITHOUT_UPROBES: Nanos = 600 * SECOND;
/// How long uprobes stay once the library is in, for the calls that had already passed its wrappers.
const HANDOVER: Nanos = SECOND / 5;

/// Why a process does not get the library.
#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("--inject works only on x86-64")]
    Processor,
    #[error("its runtime is linked statically")]
    Static,
    #[error("it does not run on one shared glibc")]
    Libc,
    #[error("it is under a seccomp filter, which could kill it for loading a library")]
    Seccomp,
    #[error("it cannot see {}, as happens in a container", .0.display())]
    Hidden(PathBuf),
    #[error("one run of weft injects into the processes of only one user")]
    OtherUser,
    #[error("it imports no traced function, so it has no safe point")]
    NoSafePoint,
    #[error("its libraries have no spare bytes for the code that loads the library")]
    NoRoom,
    #[error("another version of weft has been injected into it")]
    OtherVersion,
    #[error("another recorder is injecting into it")]
    OtherRecorder,
    #[error("another recorder has its inline library, or it cannot reach this one's socket")]
    Declined,
    #[error("process {0} is debugging it")]
    Debugged(u32),
    #[error("its threads did not stop in time")]
    Restless,
    #[error("it unloaded a library or changed its user meanwhile")]
    Changed,
    #[error("it called no traced function in {:.1} s", *.0 as f64 / 1e9)]
    TimedOut(Nanos),
    #[error("it could not load the library ({0})")]
    Loader(String),
    #[error("the system refused ({0}; `weft doctor` checks ptrace)")]
    System(#[from] io::Error),
}

struct Attempt {
    pid: u32,
    process: ProcessId,
    trampolines: Trampolines,
    since: Nanos,
    deadline: Nanos,
    /// A module whose calls may miss the wrappers.
    dlsym_caller: Option<String>,
}

/// What the processes need to find the recorder.
struct Endpoint {
    library: PathBuf,
    socket: PathBuf,
    user: u32,
    _folder: tempfile::TempDir,
}

#[derive(Default)]
pub struct Injector {
    endpoint: Option<Endpoint>,
    attempts: Vec<Attempt>,
    /// The processes that have the library and still have their uprobes, and until when.
    handovers: Vec<(u32, Nanos)>,
}

/// Lets `user` alone, besides root, connect to the socket in `folder`. Only root can, or needs to.
fn admit(user: u32, folder: &Path, socket: &str) -> io::Result<()> {
    let folder =
        rustix::fs::open(folder, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    // From here on, nobody else can swap the socket for something of root's.
    rustix::fs::fchown(&folder, Some(Uid::ROOT), None)?;
    rustix::fs::fchmod(&folder, Mode::RWXU)?;
    let found = rustix::fs::statat(&folder, socket, AtFlags::SYMLINK_NOFOLLOW)?;
    if FileType::from_raw_mode(found.st_mode) != FileType::Socket || found.st_nlink != 1 {
        return Err(io::ErrorKind::InvalidData.into());
    }
    rustix::fs::chmodat(&folder, socket, Mode::RUSR | Mode::WUSR, AtFlags::empty())?;
    rustix::fs::chownat(&folder, socket, Some(Uid::from_raw(user)), None, AtFlags::SYMLINK_NOFOLLOW)?;
    Ok(rustix::fs::fchmod(&folder, Mode::RWXU | Mode::XGRP | Mode::XOTH)?)
}

/// Whether a uprobe's record is of a call that a wrapper has recorded, or of what that call jumped to.
pub fn is_wrapped(process: &Process, code: &Code, tid: u32, record: &Record) -> bool {
    let caller = || process.calls.sites.space.locate(record.word(1).wrapping_sub(1));
    process.calls.is_handing_over
        && matches!(record.head.kind, layout::ENTER | layout::BINDING)
        && usize::from(record.head.function) < weft_apis::functions().len()
        && match caller() {
            Some((index, _)) => code.module(index).is_inline_library && !process.buffers.is_empty(),
            None => process.buffers.iter().any(|buffer| buffer.header().tid.load(Acquire) == tid),
        }
}

impl Endpoint {
    /// Listens for the processes of `user`.
    fn open(user: u32, calls: &Selection) -> Result<(Self, Rendezvous), Error> {
        const NAME: &str = "recorder";
        let (library, folder) = (preload::library()?, launch::private_folder()?);
        let socket = folder.path().join(NAME);
        let rendezvous = Rendezvous::listen(&socket, calls)?;
        if rustix::process::geteuid().is_root() {
            admit(user, folder.path(), NAME)
                .map_err(|cause| Error::Socket { path: socket.clone(), cause })?;
        }
        Ok((Self { library, socket, user, _folder: folder }, rendezvous))
    }

    /// Arms the trampolines in `process`, which belongs to `user` and has `patience` to reach one.
    fn attempt(
        &self,
        process: &mut Process,
        code: &Code,
        user: u32,
        patience: Nanos,
    ) -> Result<Attempt, Refusal> {
        let pid = process.about.pid;
        if ![0, self.user].contains(&user) {
            return Err(Refusal::OtherUser);
        }
        let (plan, mappings) = survey::plan(process, code)?;
        [&self.library, &self.socket].into_iter().try_for_each(|path| survey::check_view(pid, path))?;
        let dlsym_caller = copies::holder(process, code);
        let settings =
            Settings { calls: true, pause: false, ticks: clock::ticks_are_usable(), injected: true };
        let settings = settings.encode(&self.socket.to_string_lossy());
        let check = || {
            survey::check_seccomp(pid)?;
            survey::check_mappings(pid, &mappings)?;
            (survey::user_of(pid) == Some(user)).then_some(()).ok_or(Refusal::Changed)
        };
        let (mut trampolines, since) = (Trampolines::new(pid, plan), clock::now());
        let deadline = since + patience;
        trampolines.arm(
            (&self.library.to_string_lossy(), &settings),
            clock::as_seen_by(pid, deadline),
            check,
        )?;
        process.calls.is_handing_over = true;
        Ok(Attempt { pid, process: process.id(), trampolines, since, deadline, dlsym_caller })
    }
}

fn give_up(process: &mut Process) {
    (process.calls.is_handing_over, process.has_inline_library) = (false, false);
}

fn leave_alone(recording: &mut Recording, probes: &ProbeManager, process: &mut Process, refusal: &Refusal) {
    let rest = match probes.covers(process) {
        true => "Uprobes record its calls instead.",
        false => "Its library calls are not recorded; launch it with `weft record --`, or add --sudo.",
    };
    give_up(process);
    let (name, pid) = (&process.about.name, process.about.pid);
    if procfs::is_alive(pid) {
        recording.out.notice(process.id(), format!("{name} (pid {pid}) was not injected: {refusal}. {rest}"));
    }
}

impl Injector {
    /// Called once the processes are adopted, before their lanes are chosen.
    pub fn begin(
        &mut self,
        options: &Options,
        recording: &mut Recording,
        table: &mut ProcessTable,
        sources: &mut Sources,
        probes: &mut ProbeManager,
    ) -> Result<(), Error> {
        if options.probes == Probes::Uprobe || !matches!(options.target, Target::Pids(_)) {
            recording.out.notice(
                ProcessId::NONE,
                "--inject does nothing with --probes uprobe, or without --pid.".into(),
            );
            return Ok(());
        }
        // A process waits for the recorder once it has loaded the library, so the slow work comes first.
        probes.choose_lanes(recording, table, sources);
        let has_runtime = |process: &Process| {
            process.loaded.iter().any(|it| !recording.shared.code.module(it.module).apis.is_empty())
                || options.calls.traces_cuda_in(&recording.shared.code, process)
        };
        let chosen = table.processes.iter().filter(|(_, process)| has_runtime(process));
        let mut chosen: Vec<_> = chosen.filter_map(|(&pid, _)| Some((pid, survey::user_of(pid)?))).collect();
        chosen.sort_unstable();
        if chosen.is_empty() {
            let text = "Nothing was injected: none of the processes has loaded MPI, OpenMP or OpenCL yet. \
                For CUDA, add --calls default,cuda.";
            recording.out.notice(ProcessId::NONE, text.into());
            return Ok(());
        }
        let user = chosen.iter().map(|(_, user)| *user).find(|user| *user != 0).unwrap_or(0);
        let (endpoint, rendezvous) = Endpoint::open(user, &options.calls)?;
        (sources.rendezvous, table.has_rendezvous) = (Some(rendezvous), true);
        for (pid, user) in chosen {
            let Some(process) = table.get_mut(pid) else { continue };
            let patience = if probes.covers(process) { PATIENCE } else { PATIENCE_WITHOUT_UPROBES };
            match endpoint.attempt(process, &recording.shared.code, user, patience) {
                Ok(attempt) => self.attempts.push(attempt),
                Err(refusal) => leave_alone(recording, probes, process, &refusal),
            }
        }
        self.endpoint = Some(endpoint);
        Ok(())
    }

    /// Called after the round at `now`.
    pub fn tend(
        &mut self,
        recording: &mut Recording,
        table: &mut ProcessTable,
        probes: &mut ProbeManager,
        now: Nanos,
    ) {
        self.review(recording, table, probes, now, false);
        for (pid, _) in self.handovers.extract_if(.., |(_, end)| *end <= now) {
            if let Some(process) = table.get_mut(pid).filter(|process| process.calls.is_handing_over) {
                process.calls.is_handing_over = false;
                probes.leave_to_inline_library(recording, process);
            }
        }
    }

    /// Called when the recording has ended, before the processes are let go.
    pub fn end(
        &mut self,
        recording: &mut Recording,
        table: &mut ProcessTable,
        probes: &ProbeManager,
        now: Nanos,
    ) {
        self.review(recording, table, probes, now, true);
    }

    fn review(
        &mut self,
        recording: &mut Recording,
        table: &mut ProcessTable,
        probes: &ProbeManager,
        now: Nanos,
        is_last_time: bool,
    ) {
        for attempt in std::mem::take(&mut self.attempts) {
            let Some(process) = table.get_mut(attempt.pid).filter(|it| it.id() == attempt.process) else {
                continue;
            };
            if !process.calls.inline_apis.is_empty() {
                tracing::info!(attempt.pid, "the inline library is in");
                process.gaps.iter_mut().filter(|(.., end)| *end == 0).for_each(|(.., end)| *end = now);
                if let Some(path) = attempt.dlsym_caller {
                    let reason = format!(
                        "{path} uses `dlsym`, and calls through the addresses that it got before the injection are not seen; attach without --inject"
                    );
                    process.note_missing_calls(&mut recording.out, 0, reason);
                }
                self.handovers.push((attempt.pid, now + HANDOVER));
                continue;
            }
            let is_due = is_last_time || now >= attempt.deadline;
            let stage = match attempt.trampolines.stage() {
                Some(Stage::Armed) if !is_due => Some(Stage::Loading),
                Some(Stage::Armed | Stage::Idle | Stage::Declined | Stage::Failed) => {
                    attempt.trampolines.disarm()
                }
                stage => stage,
            };
            let refusal = match stage {
                Some(Stage::Armed | Stage::Idle) => Refusal::TimedOut(now.saturating_sub(attempt.since)),
                Some(Stage::Declined) => Refusal::Declined,
                Some(Stage::Failed) => Refusal::Loader(attempt.trampolines.error()),
                Some(Stage::Loading | Stage::Attached) => {
                    self.attempts.push(attempt);
                    continue;
                }
                None => continue,
            };
            // A launcher loads OpenCL to find its node's devices, and never calls it again.
            let is_idle_launcher = matches!(refusal, Refusal::TimedOut(_)) && table.is_launcher(attempt.pid);
            let Some(process) = table.get_mut(attempt.pid) else { continue };
            if is_idle_launcher && (is_last_time || probes.covers(process)) {
                give_up(process);
            } else {
                leave_alone(recording, probes, process, &refusal);
            }
        }
    }
}
