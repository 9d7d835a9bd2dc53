//! The recording's main loop. Each round polls every source, and hands each record to the part that it concerns.

pub mod counting;
mod coverage;
mod dispatch;
mod start;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use weft_cluster::RankListener;
use weft_decode::Progress;
use weft_proto::{Nanos, Stream, nanos};
use weft_wire::buffer::ABANDONED;

use crate::arrivals::Arrivals;
use crate::budget::{Budget, Parts};
use crate::control::Control;
use crate::injection::Injector;
use crate::outlet::Inlet;
use crate::pacing::{Pace, Pacer, SETTLED};
use crate::probes::ProbeManager;
use crate::recording::Recording;
use crate::sources::Sources;
use crate::sources::kernel::Kernel;
use crate::table::buffers::Shards;
use crate::table::{Ended, Ending, ProcessTable};
use crate::writer::TraceWriter;
use crate::{Options, Outcome, Target, clock, privileges, procfs};

/// This many traced threads for each CPU are a crowd.
const CROWD: usize = 24;
/// How often the perf maps of running processes are read.
const PERF_MAP_PERIOD_NS: Nanos = 5_000_000_000;

/// The parts of a running recorder.
pub struct Session {
    options: Options,
    recording: Recording,
    table: ProcessTable,
    /// The uprobes go before the programs that they run.
    probes: ProbeManager,
    control: Control,
    sources: Sources,
    budget: Budget,
    injector: Injector,
    arrivals: Arrivals,
    shards: Shards,
    pacer: Pacer,
    writer: TraceWriter,
    /// Where the kernel's losses are written.
    host_stream: Stream,
    last_round: Nanos,
    /// Whether there is a process whose stacks may be read, or one can start at any moment.
    has_subject: bool,
    next_perf_maps: Nanos,
    notices_told: usize,
}

impl Session {
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The notices since the last time.
    pub fn new_notices(&mut self) -> Vec<String> {
        let notices = &self.recording.out.notices;
        notices[std::mem::replace(&mut self.notices_told, notices.len())..].to_vec()
    }

    pub fn run(mut self, inlet: Inlet, stop: &AtomicBool) -> Outcome {
        let length = self.options.duration.map_or(Nanos::MAX, nanos);
        let deadline = self.recording.host.start_ns.saturating_add(length);
        let mut is_writing = TraceWriter::hand_over(&mut self.recording, &inlet, true);
        while is_writing {
            let is_flush = clock::now() >= self.writer.next_flush() || self.table.has_many_retired();
            let fill = self.round(if is_flush { Progress::Flush } else { Progress::Closed });
            if self.table.has_many_retired() {
                // Readers hold all the threads that end between two flushes.
                self.pacer.note_change(self.last_round);
            }
            self.steer(fill);
            if is_flush {
                self.flush();
            }
            is_writing = TraceWriter::hand_over(&mut self.recording, &inlet, is_flush);
            let now = clock::now();
            if stop.load(Ordering::Relaxed) || now >= deadline {
                break;
            }
            if self.has_target_ended() {
                self.note_survivors();
                break;
            }
            let left = Duration::from_nanos(deadline.min(self.writer.next_flush()).saturating_sub(now));
            let pause = self.pause(fill);
            if pause == SETTLED && !self.is_crowded() {
                privileges::rest(|| self.control.wait(pause.min(left)));
            } else {
                self.control.wait(pause.min(left));
            }
        }
        self.finish(&inlet)
    }

    fn has_target_ended(&self) -> bool {
        match (&self.options.door, &self.options.target) {
            (Some(door), _) => door.is_over(),
            (_, Target::Launch(launched)) => {
                self.control.has_command_ended() || !self.table.contains(launched.pid)
            }
            (_, Target::Pids(_) | Target::Job(_)) => self.table.processes.is_empty(),
            (_, Target::All) => false,
        }
    }

    fn pause(&self, fill: f32) -> Duration {
        let pace = match self.options.target {
            Target::Launch(_) if self.recording.host.probe_cost_ns == 0 => Pace::Launched,
            Target::All if !self.has_subject => Pace::Anonymous,
            Target::All => Pace::System,
            _ => Pace::Attached,
        };
        let soonest = self.sources.rendezvous.as_ref().and_then(|rendezvous| rendezvous.patience());
        self.pacer.pause(pace, self.last_round, fill).min(soonest.unwrap_or(Duration::MAX))
    }

    /// Takes in all that has happened. Returns how full the kernel's fullest buffer was.
    fn round(&mut self, progress: Progress) -> f32 {
        let cutoff = self.recording.read_clock();
        let (queue, status) = self.sources.poll(cutoff);
        self.table.modules.begin_round();
        for (ids, record) in queue.records() {
            self.dispatch(ids, &record);
        }
        tracing::trace!(records = queue.len(), ?status, "round");
        self.sources.recycle(queue);
        if status.lost_events > 0 {
            tracing::warn!(status.lost_events, "the kernel's buffers overflowed");
            self.recording.out.lose(self.host_stream, self.last_round, cutoff, status.lost_events);
        }
        if status.lost_samples > 0 {
            tracing::warn!(status.lost_samples, "stacks were dropped");
            self.recording.host.lost_samples += status.lost_samples;
        }
        if status.lost_mappings {
            self.table.pids().into_iter().for_each(|pid| self.table.read_mappings(&mut self.recording, pid));
        }
        self.last_round = cutoff;
        self.shards.drain(&mut self.recording, self.table.all_mut(), progress);
        status.fill
    }

    /// Acts on what the last round has shown, and then lets the processes that wait for that go on.
    fn steer(&mut self, fill: f32) {
        let Self { recording, table, sources, probes, last_round: now, .. } = self;
        probes.choose_lanes(recording, table, sources);
        sources.rendezvous.iter_mut().for_each(|rendezvous| rendezvous.answer());
        self.budget.enforce(&mut Parts { recording, table, sources, probes }, *now, fill);
        self.injector.tend(recording, table, probes, *now);
        self.arrivals.take(&self.options, recording, table, sources, *now);
        table.read_memory(recording, *now);
        self.follow_subjects();
        self.brace_for_crowd();
    }

    fn is_crowded(&self) -> bool {
        let threads: usize = self.table.processes.values().map(|process| process.threads.len()).sum();
        threads >= CROWD * self.recording.host.cpus.len()
    }

    /// Among many runnable threads, the recorder can be kept waiting for longer than the rings last.
    fn brace_for_crowd(&mut self) {
        let is_crowded = self.is_crowded() && !matches!(self.options.target, Target::All);
        if is_crowded && self.sources.kernel.as_mut().is_some_and(Kernel::grow_rings) {
            // A ring that has no alarm is still read in each round.
            let _ = self.control.watch(self.sources.alarms());
        }
    }

    /// Has the recorder's other parts let go of the program images that have ended.
    fn release_ended(&mut self) {
        while let Some(Ended { mut process, time, ending }) = self.table.ended.pop() {
            tracing::debug!(
                pid = process.about.pid,
                name = process.about.name,
                ?ending,
                "a process has ended"
            );
            self.budget.release(&mut self.recording, &process, time);
            self.probes.release(&mut self.recording, &mut process, time, ending);
            process.publish(&mut self.recording.out, time);
            self.arrivals.note(&process);
            self.writer.requests.extend(process.name_generated(&mut self.recording.shared.code, true));
        }
    }

    /// Brings the file up to date.
    fn flush(&mut self) {
        if self.sources.kernel.is_none() || self.recording.out.lost > 0 {
            self.sweep();
        }
        if !self.sources.sees_mappings() {
            self.poll_processes();
        }
        self.table.publish(&mut self.recording, self.last_round);
        let ProcessTable { processes, modules, .. } = &mut self.table;
        if self.last_round >= self.next_perf_maps {
            self.next_perf_maps = self.last_round + PERF_MAP_PERIOD_NS;
            let code = &mut self.recording.shared.code;
            self.writer
                .requests
                .extend(processes.values_mut().filter_map(|it| it.name_generated(code, false)));
        }
        let used = processes.values().flat_map(|process| process.calls.sites.modules.iter().copied());
        modules.evict(&mut self.recording.shared.code, used.chain(self.probes.modules()));
        if self.options.terminating.is_some_and(|flag| flag.load(Ordering::Relaxed)) {
            self.writer.stop_deferring_symbols();
        }
        self.writer.flush(&mut self.recording, self.last_round, |out, time| {
            processes.values_mut().map(|process| process.calls.cuda.advance(out, time)).fold(time, Nanos::min)
        });
    }

    /// Ends the processes whose exits went unseen.
    fn sweep(&mut self) {
        let gone: Vec<_> = self.table.pids().into_iter().filter(|&pid| !procfs::is_alive(pid)).collect();
        if !gone.is_empty() {
            // Their last records are on their way.
            self.round(Progress::Flush);
        }
        gone.into_iter()
            .for_each(|pid| self.table.end(&mut self.recording, pid, self.last_round, Ending::Exit));
        self.release_ended();
    }

    fn finish(mut self, inlet: &Inlet) -> Outcome {
        self.round(Progress::Closed);
        self.table.all_mut().flat_map(|process| &process.buffers).for_each(|buffer| buffer.order(ABANDONED));
        self.round(Progress::Closed);
        let end = self.last_round;
        self.injector.end(&mut self.recording, &mut self.table, &self.probes, end);
        self.control.unwatch();
        (self.sources.perf, self.sources.rendezvous) = (None, None);
        self.close_counters();
        let known = self.options.door.as_ref().map_or(self.recording.host.exit_status, RankListener::status);
        let host = &mut self.recording.host;
        (host.exit_status, host.exited) = self
            .control
            .command_status()
            .map_or((known, host.exited), |(status, exited)| (Some(status), exited));
        let has_survivors = !self.table.pids().is_empty();
        for process in self.table.all_mut() {
            let since = |earlier| Some(procfs::cpu_time(process.about.pid)?.saturating_sub(earlier));
            process.about.cpu_ns = process.earlier_cpu_ns.and_then(since);
        }
        for pid in self.table.pids() {
            self.table.end(&mut self.recording, pid, end, Ending::Recording);
        }
        self.release_ended();
        self.probes.finish(&mut self.recording);
        self.table
            .details
            .unmet()
            .for_each(|text| self.recording.out.notice(weft_proto::ProcessId::NONE, text));
        // Freeing the kernel's rings takes about as long as a short job's symbols, so the two go on together.
        self.writer.name_frames(&mut self.recording);
        self.sources.kernel = None;
        let Recording { out, host, .. } = &self.recording;
        let outcome = Outcome {
            duration: Duration::from_nanos(end.saturating_sub(host.start_ns)),
            processes: self.table.count,
            ranks: self.arrivals.ranks,
            calls: out.calls,
            events: 0,
            lost: out.lost.saturating_add(host.lost_samples),
            has_unrecorded: out.has_unrecorded,
            is_thinned: self.budget.has_thinned(),
            has_failures: self.table.has_failures || host.exit_status.is_some_and(|status| status != 0),
            has_survivors,
            missed: self.arrivals.missed(&self.options),
            notices: self.new_notices(),
        };
        tracing::info!("the probes are out; finding source lines");
        Outcome { events: self.writer.finish(self.recording, inlet, end), ..outcome }
    }
}
