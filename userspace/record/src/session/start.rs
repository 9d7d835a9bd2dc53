//! Checks what can be checked, opens every source of events, and takes in the processes that are running.

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use weft_ebpf_probes::layout::{STACKS, TRACED};
use weft_proto::{Mode, ProcessId, StreamKind};

use super::Session;
use crate::clock::{self, Clock};
use crate::cluster::batch;
use crate::kernel::{self, Kernel};
use crate::output::Output;
use crate::perf::{self, Perf};
use crate::probes::Uprobes;
use crate::rendezvous::Rendezvous;
use crate::{Error, Options, Probes, Target, launch, privileges, procfs, setting, symbolise};

/// The processes that `pids` name, if this user may record them. A thread's id stands for its process.
fn check_pids(pids: &[u32]) -> Result<Vec<u32>, Error> {
    let check = |&given: &u32| {
        let pid = procfs::status(given, given, "Tgid")
            .and_then(|pid| pid.parse().ok())
            .filter(|&pid| procfs::is_alive(pid));
        let pid = pid.ok_or(Error::NoProcess(given))?;
        if may_record(pid) { Ok(pid) } else { Err(Error::NotOwner(given)) }
    };
    pids.iter().map(check).collect()
}

pub(super) fn may_record(pid: u32) -> bool {
    privileges::only_user().is_none_or(|uid| procfs::owner(pid) == Some(uid))
}

/// The part of `options` that cannot do without BPF.
fn need_for_bpf(options: &Options) -> Option<&'static str> {
    match options {
        Options { target: Target::All, .. } => Some("--all"),
        Options { probes: Probes::Uprobe, .. } => Some("--probes uprobe"),
        Options { functions, .. } => (!functions.is_empty()).then_some("--function"),
    }
}

impl Session {
    pub fn start(mut options: Options) -> Result<Self, Error> {
        match &mut options.target {
            Target::Pids(pids) => *pids = check_pids(pids)?,
            Target::Job(id) => {
                options.job = Some(batch::describe(id, may_record).ok_or_else(|| Error::NoJob(id.clone()))?);
            }
            Target::All if privileges::may_trace() && privileges::only_user().is_some() => {
                return Err(Error::AllNeedsRoot);
            }
            _ => {}
        }
        privileges::make_room();
        let mut host = setting::host();
        options.job.iter().for_each(|job| job.describe(&mut host));
        let launched = match &options.target {
            Target::Launch(launched) => Some(launched.clone()),
            _ => None,
        };
        let own_functions = !options.functions.is_empty();
        let pauses =
            launched.as_ref().is_some_and(|it| launch::pauses(&it.command, options.probes, own_functions));
        let may_probe = options.probes != Probes::Inline || own_functions;
        let wanted = kernel::Wanted {
            syscalls: options.syscalls,
            uprobes_now: may_probe && (pauses || launched.is_none()),
            default_flags: match options.target {
                Target::All if options.all_stacks => TRACED | STACKS,
                Target::All => TRACED,
                _ => 0,
            },
            cpus: host.cpus.iter().max().map_or(1, |last| last + 1),
        };
        let (kernel, no_bpf) = match (Kernel::load(&wanted), need_for_bpf(&options)) {
            (Ok(kernel), _) => (Some(kernel), None),
            (Err((why, fix)), Some(what)) => return Err(Error::NeedsBpf { what, why, fix }),
            (Err(reason), None) => (None, Some(reason)),
        };
        let uprobes = kernel
            .as_ref()
            .and_then(|kernel| kernel.features.uprobes)
            .filter(|_| may_probe)
            .map(Uprobes::new);
        if uprobes.is_none() && (options.probes == Probes::Uprobe || !options.functions.is_empty()) {
            let (why, fix) = (
                "this kernel has no uprobes with BPF cookies".into(),
                "Use Linux 5.15 or later, or --probes inline.",
            );
            return Err(Error::NeedsBpf { what: need_for_bpf(&options).unwrap_or("this"), why, fix });
        }
        let perf = match &kernel {
            Some(kernel) => Perf::system_wide(&host.cpus, options.rate, kernel.sample_filter())
                .map_err(Error::system("open perf events"))?,
            None => Perf::for_own_threads(&host.cpus, options.rate),
        };
        host.set_mode(match options.target {
            Target::Launch(_) => Mode::Launch,
            Target::Pids(_) | Target::Job(_) => Mode::Attach,
            Target::All => Mode::All,
        });
        host.command = launched.iter().flat_map(|launched| launched.command.clone()).collect();
        host.start_ns = clock::now();
        (host.wakes, host.syscalls) = (kernel.is_some(), kernel.is_some() && options.syscalls);
        host.interrupts = kernel.as_ref().is_some_and(|kernel| kernel.interrupts);
        let mut out = Output::new(host.clone(), &options.functions);
        let mut session = Self {
            host_stream: out.writer.open(StreamKind::Host, 0, ProcessId::NONE),
            cpu_streams: Vec::new(),
            clock: Clock::new(),
            shared: Default::default(),
            processes: Default::default(),
            bystanders: Default::default(),
            uprobes,
            kernel,
            perf: Some(perf),
            rendezvous: launched.as_ref().map(|launched| Rendezvous::listen(&launched.socket)).transpose()?,
            pauses,
            command: launched.filter(|_| options.door.is_none()).and_then(|launched| {
                pidfd_open(Pid::from_raw(launched.pid as i32)?, PidfdFlags::empty()).ok()
            }),
            command_ended: false,
            thinner: Default::default(),
            arrivals: Default::default(),
            injection: Default::default(),
            has_begun: false,
            symbols: Some(symbolise::Worker::start().map_err(Error::system("start a thread"))?),
            queues: Default::default(),
            messages: Default::default(),
            message_count: 0,
            waiting: Vec::new(),
            last_round: host.start_ns,
            last_stir: host.start_ns,
            last_wall_clock: 0,
            missing_functions: options.functions.clone(),
            notices_told: 0,
            outcome: Default::default(),
            host,
            out,
            options,
        };
        session.attach()?;
        if let Some((why, fix)) = no_bpf {
            session.note_missing_bpf(&why, fix);
        }
        Ok(session)
    }

    fn attach(&mut self) -> Result<(), Error> {
        match self.options.target.clone() {
            Target::Launch(launched) => {
                self.follow(launched.pid);
                self.adopt(launched.pid, false);
                self.probe_static_runtimes(&launched.command);
            }
            Target::Pids(pids) => self.adopt_trees(&pids),
            Target::Job(id) => {
                self.adopt_trees(
                    &batch::find(&id, may_record).into_iter().map(|(pid, _)| pid).collect::<Vec<_>>(),
                );
            }
            Target::All => {
                procfs::pids().into_iter().for_each(|pid| self.adopt(pid, true));
                // Processes that return probes could crash are marked first.
                self.mark_fragile_processes();
                self.probe_installed_runtimes();
            }
        }
        if self.options.inject {
            self.begin_injection()?;
        }
        self.choose_lanes();
        self.has_begun = true;
        self.host.start_ns = clock::now();
        self.last_round = self.host.start_ns;
        self.host.switches = self.perf.is_some();
        self.host.sample_period_ns = if self.perf.is_some() { perf::period(self.options.rate) } else { 0 };
        self.out.writer.define(self.host.clone());
        self.note_wall_clock();
        for pid in self.processes.keys().copied().collect::<Vec<_>>() {
            self.adopt_threads(pid, self.host.start_ns);
        }
        Ok(())
    }

    /// Takes in `roots` and their descendants. A child that was forked before its parent was followed shows up
    /// on the next pass.
    fn adopt_trees(&mut self, roots: &[u32]) {
        for _ in 0..4 {
            let mut new = procfs::with_descendants(roots);
            new.retain(|&pid| !self.processes.contains_key(&pid) && may_record(pid) && procfs::is_alive(pid));
            if new.is_empty() {
                break;
            }
            new.iter().for_each(|&pid| self.follow(pid));
            new.iter().for_each(|&pid| self.adopt(pid, true));
        }
    }

    /// Has the kernel report on `pid`, and on all that it starts.
    pub(super) fn follow(&mut self, pid: u32) {
        if let Some(kernel) = &self.kernel {
            if !kernel.mark(pid, TRACED | STACKS) {
                self.out
                    .notice(ProcessId::NONE, format!("Process {pid} is not recorded: too many are already."));
            }
        } else if let Some(perf) = &mut self.perf {
            // A thread may exit between the listing and here.
            let refused = |error: &std::io::Error| error.raw_os_error() != Some(libc::ESRCH);
            if procfs::tids(pid)
                .into_iter()
                .filter_map(|tid| perf.follow(tid).err())
                .any(|error| refused(&error))
            {
                self.perf = None;
            }
        }
    }

    /// Says in one line what is missing without BPF, and how to get it.
    fn note_missing_bpf(&mut self, why: &str, fix: &str) {
        let calls = if self.rendezvous.is_some() || self.options.inject { "" } else { "library calls, " };
        let rest = match self.perf {
            Some(_) => "system calls, wake-ups or who took the CPU",
            None => "system calls, scheduling or stack samples (kernel.perf_event_paranoid is above 2)",
        };
        self.out.notice(ProcessId::NONE, format!("No {calls}{rest}: they need BPF, and {why}. {fix}"));
    }
}
