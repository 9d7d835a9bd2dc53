//! Checks what can be checked, opens every source of events, and takes in the processes that are running.

use std::os::fd::AsFd;

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use weft_cluster::{RankListener, batch};
use weft_proto::{Mode, ProcessId, StreamKind};
use weft_wire::layout::{STACKS, TRACED};

use super::Session;
use crate::arrivals::{self, Arrivals, may_record};
use crate::budget::Budget;
use crate::control::Control;
use crate::injection::Injector;
use crate::pacing::Pacer;
use crate::probes::{ProbeManager, Uprobes};
use crate::recording::Recording;
use crate::sources::kernel::{self, Kernel, Lack};
use crate::sources::perf::{self, Perf};
use crate::sources::rendezvous::Rendezvous;
use crate::sources::{Pause, Sources};
use crate::table::buffers::Shards;
use crate::table::{Details, ProcessTable};
use crate::writer::TraceWriter;
use crate::{Error, Options, Probes, Target, clock, launch, privileges, procfs, setting};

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
            Target::All if privileges::only_user().is_some() => {
                return Err(Error::AllNeedsRoot);
            }
            _ => {}
        }
        let details = Details::of(&options)?;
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
            detailed: details.kernel_names(),
            counts_floods: !details.is_everyone() && options.budget.is_some(),
            cpus: host.cpus.iter().max().map_or(1, |last| last + 1),
        };
        let (kernel, no_bpf) = match (Kernel::load(&wanted), need_for_bpf(&options)) {
            (Ok(kernel), _) => (Some(kernel), None),
            (Err((why, fix)), Some(what)) => return Err(Error::NeedsBpf { what, why, fix }),
            (Err(reason), None) => (None, Some(reason)),
        };
        let no_uprobes =
            kernel.as_ref().and_then(|kernel| kernel.uprobes.clone().err()).filter(|_| may_probe);
        if let Some((why, fix)) =
            no_uprobes.clone().filter(|_| options.probes == Probes::Uprobe || own_functions)
        {
            let what = if own_functions { "--function" } else { "--probes uprobe" };
            return Err(Error::NeedsBpf { what, why, fix });
        }
        let kind = kernel.as_ref().and_then(|kernel| kernel.uprobes.clone().ok());
        let uprobes = kind.filter(|_| may_probe).map(Uprobes::new);
        let perf = match &kernel {
            Some(kernel) => Perf::system_wide(&host.cpus, options.rate, kernel.sample_filter()),
            None => Ok(Perf::for_own_threads(&host.cpus, options.rate)),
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
        host.recorder_pid = std::process::id();
        tracing::info!(has_bpf = kernel.is_some(), pauses, "the kernel's sources are open");
        let (cpus, mut recording) = (host.cpus.len(), Recording::new(host, &options.functions));
        options.calls.describe(&mut recording.out);
        let perf = perf.inspect_err(|refusal| arrivals::note_no_perf(&mut recording, true, refusal)).ok();
        let rendezvous =
            launched.as_ref().map(|it| Rendezvous::listen(&it.socket, &options.calls)).transpose()?;
        let (command, flags) =
            (launched.map(|launched| launched.pid), kernel.as_ref().map(|it| it.flags().clone()));
        let exit = command
            .filter(|_| options.door.is_none())
            .and_then(|pid| pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok());
        let mut session = Self {
            table: ProcessTable::new(flags, details, command),
            probes: ProbeManager::new(uprobes, &options, pauses),
            control: Control::new(exit).map_err(Error::system("start the event loop"))?,
            sources: Sources::new(kernel, perf, rendezvous),
            budget: Budget::new(&options, cpus),
            injector: Injector::default(),
            arrivals: Arrivals::default(),
            shards: Shards::new(cpus),
            pacer: Pacer::default(),
            writer: TraceWriter::new(options.defer_symbols, options.progress.clone())
                .map_err(Error::system("start a thread"))?,
            host_stream: recording.out.writer.open(StreamKind::Host, 0, ProcessId::NONE),
            last_round: recording.host.start_ns,
            next_perf_maps: 0,
            notices_told: 0,
            recording,
            has_subject: false,
            options,
        };
        session.has_subject = session.table.details.names_any();
        session.open_counters();
        session.sources.pause_sampling(Pause::NoSubject, !session.has_subject);
        session.attach()?;
        session.note_what_is_missing(no_bpf, no_uprobes);
        Ok(session)
    }

    fn attach(&mut self) -> Result<(), Error> {
        let Self { options, recording, table, sources, probes, .. } = self;
        match &options.target {
            Target::Launch(launched) => {
                arrivals::follow(recording, sources, launched.pid);
                table.adopt_held(recording, launched.pid);
                probes.probe_static_runtimes(recording, table, sources, &launched.command);
            }
            Target::Pids(pids) => arrivals::adopt_trees(recording, table, sources, pids),
            Target::Job(id) => {
                let pids: Vec<_> = batch::find(id, may_record).into_iter().map(|(pid, _)| pid).collect();
                arrivals::adopt_trees(recording, table, sources, &pids);
            }
            Target::All => {
                procfs::pids().into_iter().for_each(|pid| table.adopt(recording, pid, true));
                probes.probe_installed_runtimes(recording, table, sources);
            }
        }
        if options.inject {
            self.injector.begin(options, recording, table, sources, probes)?;
        }
        probes.choose_lanes(recording, table, sources);
        probes.has_begun = true;
        let mut watch = || {
            let door = options.door.as_ref().map(RankListener::alarm).transpose()?;
            self.control.watch(sources.alarms().into_iter().chain(door.as_ref().map(AsFd::as_fd)).collect())
        };
        watch().map_err(Error::system("start the event loop"))?;
        // What the buffers could not hold so far is from before the recording.
        sources.skip_losses();
        let (start, is_sampled) = (recording.read_clock(), sources.perf.is_some());
        (recording.host.start_ns, self.last_round) = (start, start);
        recording.earlier_busy_ns = matches!(options.target, Target::All).then(procfs::busy_time).flatten();
        recording.host.switches = sources.sees_processes();
        recording.host.sample_period_ns = if is_sampled { perf::period(options.rate) } else { 0 };
        self.pacer.note_change(start);
        self.writer.begin(recording);
        table.pids().into_iter().for_each(|pid| table.adopt_threads(recording, pid, start));
        tracing::info!(processes = table.processes.len(), "recording");
        Ok(())
    }

    /// Says what the kernel does not give, in one line for each cause, and how to get it.
    fn note_what_is_missing(&mut self, no_bpf: Option<Lack>, no_uprobes: Option<Lack>) {
        let lacks_calls = self.sources.rendezvous.is_none() && !self.options.inject;
        let inject = match self.options.target {
            Target::Pids(_) if lacks_calls => " Or add --inject, which records library calls without that.",
            _ => "",
        };
        let calls = if lacks_calls { "library calls, " } else { "" };
        let bpf = no_bpf.map(|(why, fix)| {
            format!("No {calls}system calls, wake-ups or who took the CPU: they need BPF, and {why}. {fix}{inject}")
        });
        let uprobes = no_uprobes.filter(|_| lacks_calls);
        let uprobes = uprobes
            .map(|(why, fix)| format!("No library calls: they need uprobes, and {why}. {fix}{inject}"));
        let stacks = self.sources.perf.as_ref().and_then(Perf::shortfall);
        let stacks = stacks.map(|(what, fix)| format!("The buffers are small, so {what}. {fix}"));
        for text in [bpf, uprobes, stacks].into_iter().flatten() {
            self.recording.out.notice(ProcessId::NONE, text);
        }
    }
}
