//! Replays the log once, with some durations changed.

use rustc_hash::FxHashMap;
use weft_model::*;
use weft_proto::*;

use super::clock::Clock;
use super::factors::{Factor, Factors};
use super::log::Record;
use super::{DeviceCommand, Outcome, ProcessTime, Recording, Scenario, Timeline};
use crate::diagnosis::activity::{Activity, ratio};
use crate::diagnosis::naming::Cost;
use crate::diagnosis::profile::sample_period;
use crate::timeline::{Cursors, LONG_SLICE_PERIODS, Life, Step};

/// The knots that all clocks together may keep. A dependency older than these takes the oldest one's shift.
const KNOTS: usize = 1 << 20;
/// How many collectives and commands a later sync interval can still name.
const RECENT: usize = 1 << 18;

#[derive(Clone, Default)]
struct Thread {
    clock: Clock,
    /// The samples for its next slice, and how many of them are in a removed function.
    samples: (u64, u64),
    /// What `without` left of its last slice on a CPU.
    last_factor: Option<f64>,
    /// Projected time, by API.
    time: PerApi<i64>,
    waits: PerApi<Nanos>,
}

/// What a replay has to give.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Detail {
    /// Only the run's length, so the timeline of a thread that nothing changes is not read.
    Length,
    /// Each process's time by API.
    Times,
    /// Every event's time.
    Timeline,
}

/// Stretches the threads' clocks by their slices.
struct Clocks<'a> {
    recording: &'a Recording<'a>,
    factors: Factors<'a>,
    /// The scenario leaves functions out, which samples find.
    is_sampling: bool,
    detail: Detail,
    threads: Vec<Thread>,
    kept_knots: usize,
    removed_ns: Nanos,
}

impl Clocks<'_> {
    #[inline(always)]
    fn step(&mut self, id: ThreadId, step: Step) {
        match step {
            Step::Slice { strand, from, to, .. } => self.slice(id, strand, from, to),
            Step::Sample { stack, .. } if self.is_sampling => {
                let hit = u64::from(self.factors.is_removed(stack));
                let samples = &mut self.threads[id.index()].samples;
                *samples = (samples.0 + 1, samples.1 + hit);
            }
            _ => {}
        }
    }

    #[inline(always)]
    fn slice(&mut self, id: ThreadId, strand: usize, from: Nanos, to: Nanos) {
        let Factor { mut factor, removes, api } = self.factors.strands[strand];
        if self.is_sampling {
            factor = self.sampled_factor(id, strand, to - from);
        } else if factor == 1.0 && self.detail == Detail::Length {
            return;
        }
        let thread = &mut self.threads[id.index()];
        let from = from.max(thread.clock.last()).min(to);
        let mut ns = to - from;
        if factor != 1.0 && ns > 0 {
            let start = thread.clock.at(from);
            // Times are far below 2^63, and signed conversions take one instruction.
            ns = if factor == 0.0 { 0 } else { ((ns as i64 as f64 * factor + 0.5) as i64 as Nanos).min(ns) };
            thread.clock.extend(from, start, self.kept_knots);
            thread.clock.extend(to, start.saturating_add(ns), self.kept_knots);
            self.removed_ns = self.removed_ns.saturating_add(if removes { to - from - ns } else { 0 });
        }
        thread.time[api] = thread.time[api].saturating_add_unsigned(ns);
    }

    /// The factor of a slice of `length`. A long one is judged by its own samples.
    fn sampled_factor(&mut self, id: ThreadId, strand: usize, length: Nanos) -> f64 {
        let (Factor { mut factor, removes, .. }, thread) =
            (self.factors.strands[strand], &mut self.threads[id.index()]);
        let (samples, hits) = std::mem::take(&mut thread.samples);
        let long = length / LONG_SLICE_PERIODS >= sample_period(id, self.recording.definitions);
        if removes && long && samples > 0 && (factor > 0.0 || !self.factors.is_exact(strand)) {
            factor = 1.0 - ratio(hits, samples);
        }
        // Time off the CPU has no samples, and goes the way of the work that it interrupted.
        match self.recording.timelines.strands[strand].activity {
            Activity::Preempted(_) | Activity::Interrupt(_) => {
                factor = factor.min(thread.last_factor.unwrap_or(1.0))
            }
            _ => thread.last_factor = removes.then_some(factor),
        }
        factor
    }
}

pub(super) struct Engine<'a> {
    recording: &'a Recording<'a>,
    scenario: &'a Scenario<'a>,
    clocks: Clocks<'a>,
    cursors: Cursors<'a>,
    /// The threads that are yet to start.
    births: &'a [(Nanos, ThreadId, ThreadId)],
    /// The projected last arrival and size of each recent collective.
    collectives: Vec<(Nanos, usize)>,
    collective_count: u64,
    /// The serial, measured end and projected end of each recent command.
    commands: Vec<(u64, Nanos, Nanos)>,
    device_time: FxHashMap<ProcessId, (Nanos, Nanos)>,
    timeline: Option<Timeline>,
}

impl<'a> Engine<'a> {
    pub fn new(recording: &'a Recording, scenario: &'a Scenario, cuts: &[Cost], detail: Detail) -> Self {
        let (factors, is_sampling) = (Factors::new(recording, scenario, cuts), !scenario.without.is_empty());
        let changes = |life: &Life| factors.strands[life.strands.clone()].iter().any(|it| it.factor != 1.0);
        let cursors = Cursors::new(&recording.timelines, |life| {
            detail != Detail::Length || is_sampling || changes(life)
        });
        let kept_knots = match detail {
            Detail::Timeline => usize::MAX,
            _ => (KNOTS / recording.enders.len().max(16)).max(64).next_power_of_two() / 2,
        };
        let threads = vec![Thread::default(); recording.definitions.threads.bound()];
        Self {
            recording,
            scenario,
            clocks: Clocks { recording, factors, is_sampling, detail, threads, kept_knots, removed_ns: 0 },
            cursors,
            births: &recording.births,
            collectives: Vec::new(),
            collective_count: 0,
            commands: Vec::new(),
            device_time: FxHashMap::default(),
            timeline: (detail == Detail::Timeline).then(Timeline::default),
        }
    }

    #[inline(never)]
    fn read_timeline(&mut self, id: ThreadId, time: Nanos) {
        self.cursors.advance(
            id,
            time,
            #[inline(always)]
            |step| self.clocks.step(id, step),
        );
    }

    /// A new thread starts as far ahead or behind as the one that it follows.
    #[cold]
    fn start_threads(&mut self, now: Nanos) {
        while let [(time, id, parent), ref later @ ..] = *self.births
            && time <= now
        {
            self.births = later;
            self.read_timeline(parent, time);
            let projected = self.clocks.threads[parent.index()].clock.at(time);
            self.clocks.threads[id.index()].clock.restart(time, projected);
        }
    }

    /// The clock of the thread `id`, stretched by its slices up to `time`.
    #[inline(always)]
    fn clock(&mut self, id: ThreadId, time: Nanos) -> &mut Clock {
        if self.births.first().is_some_and(|birth| birth.0 <= time) {
            self.start_threads(time);
        }
        if self.cursors.is_due(id, time) {
            self.read_timeline(id, time);
        }
        &mut self.clocks.threads[id.index()].clock
    }

    #[inline(always)]
    fn projected(&mut self, point: Point) -> Nanos {
        self.clock(point.thread, point.time).at(point.time)
    }

    #[inline(always)]
    pub fn step(&mut self, record: &Record) {
        match *record {
            Record::Sync(ref sync) => self.sync(sync),
            Record::Collective(members) => {
                let latest = members.iter().map(|&member| self.projected(member)).max();
                *grown(&mut self.collectives, self.collective_count as usize % RECENT) =
                    (latest.unwrap_or(0), members.len());
                self.collective_count += 1;
            }
            Record::Command { serial, id, enqueued, after, run } => {
                self.command(serial, id, enqueued, after, run)
            }
        }
    }

    /// Takes in what the threads did after their last synchronisation.
    pub fn finish(&mut self) {
        (0..self.recording.timelines.lives.len() as u32)
            .for_each(|id| _ = self.clock(ThreadId(id), Nanos::MAX));
    }

    fn end_of(&self, serial: u64) -> Option<(Nanos, Nanos)> {
        self.commands
            .get(serial as usize % RECENT)
            .filter(|entry| entry.0 == serial)
            .map(|entry| (entry.1, entry.2))
    }

    #[inline]
    fn sync(&mut self, sync: &SyncInterval) {
        let (&SyncInterval { thread: id, from, to, needs, paused }, kept) = (sync, self.clocks.kept_knots);
        let Some(kind) = needs.first().map(|need| need.kind) else { return };
        let network = self
            .scenario
            .network
            .filter(|_| kind.api() == Api::Mpi && kind != WaitKind::WaitAtFinalize && !paused);
        let own = self.clock(id, to);
        if own.first().is_none() {
            own.restart(to, to);
        }
        let unborn = kind == WaitKind::OmpIdle && own.first().is_some_and(|first| first > from);
        let (mut measured, mut met, mut delivered) = (from, 0, 0);
        for need in needs {
            let (known, size) = match need.source {
                Source::Thread => (Some(self.projected(need.met)), self.recording.enders.len()),
                Source::Collective(id) if self.collective_count.wrapping_sub(id + 1) < RECENT as u64 => {
                    let (latest, size) = self.collectives[id as usize % RECENT];
                    (Some(latest), size)
                }
                Source::Collective(_) => (None, 0),
                Source::Command(serial) => (self.end_of(serial).map(|(_, projected)| projected), 0),
            };
            let time = known.unwrap_or_else(|| self.clocks.threads[id.index()].clock.at(need.met.time));
            (measured, met) = (measured.max(need.met.time), met.max(time));
            if let Some(network) = network {
                let hops =
                    if need.kind <= WaitKind::LateReceiver { 1 } else { size.next_power_of_two().ilog2() };
                let moving =
                    f64::from(hops) * network.latency_ns + need.bytes as f64 * 1e9 / network.bytes_per_s;
                delivered = delivered.max(time.saturating_add(moving as Nanos));
            }
        }
        let own = &self.clocks.threads[id.index()].clock;
        let (entered, left) = (own.at(from), own.at(to));
        let start = if unborn { entered.min(met) } else { entered };
        let ready = start.max(met);
        let end = if network.is_some() {
            ready.max(delivered)
        } else {
            ready.saturating_add(left.saturating_sub(own.at(measured)))
        };
        let thread = &mut self.clocks.threads[id.index()];
        let api = kind.api();
        thread.waits[api] = thread.waits[api].saturating_add(ready - start);
        // The slices that the interval covers are already counted, but for a worker's last.
        thread.time[api] =
            thread.time[api].saturating_add((end - start).wrapping_sub(left.saturating_sub(entered)) as i64);
        if end != left || ready != thread.clock.at(measured) {
            thread.clock.restart(from, start);
            thread.clock.extend(measured, ready, kept);
            thread.clock.extend(to, end, kept);
        }
    }

    fn command(
        &mut self,
        serial: u64,
        id: CommandId,
        enqueued: Point,
        after: &[u64],
        run: Option<DeviceCommand>,
    ) {
        let own = (enqueued.time, self.projected(enqueued));
        let ready = after
            .iter()
            .filter_map(|&older| self.end_of(older))
            .fold(own, |a, b| (a.0.max(b.0), a.1.max(b.1)));
        let mut ends = ready;
        if let Some(run) = run {
            let factor =
                self.clocks.factors.device_factors.get(&(run.process, Activity::Device(run.kind, run.name)));
            let ns = match (self.scenario.command, factor) {
                (Some(duration), _) => duration(&run),
                (None, Some(factor)) => ((run.end - run.start) as f64 * factor.max(0.0)) as Nanos,
                (None, None) => run.end - run.start,
            };
            let start = ready.1.saturating_add(run.start).saturating_sub(ready.0);
            ends = (run.end, start.saturating_add(ns));
            let (kernel, transfer) = self.device_time.entry(run.process).or_default();
            *kernel = kernel.saturating_add(if run.kind == CommandKind::Kernel { ns } else { 0 });
            *transfer = transfer.saturating_add(
                if crate::diagnosis::devices::is_transfer(run.kind) || run.kind == CommandKind::Copy {
                    ns
                } else {
                    0
                },
            );
            if let Some(timeline) = &mut self.timeline {
                timeline.commands.entry((run.process, id)).or_default().push([run.start, start, ends.1]);
            }
        }
        *grown(&mut self.commands, serial as usize % RECENT) = (serial, ends.0, ends.1);
    }

    pub fn outcome(&self) -> Outcome {
        let (recording, measured_ns) = (self.recording, self.recording.span.1 - self.recording.span.0);
        let mut processes: Vec<_> = recording
            .enders
            .iter()
            .map(|&(id, end)| {
                let (thread, process) =
                    (&self.clocks.threads[id.index()], recording.definitions.process_of(id));
                let (time, wait) =
                    (|api: Api| thread.time[api].max(0) as Nanos, |api: Api| thread.waits[api]);
                let (kernel_ns, transfer_ns) = self.device_time.get(&process).copied().unwrap_or_default();
                ProcessTime {
                    process,
                    end: thread.clock.at(end),
                    compute_ns: time(Api::Unknown),
                    mpi_ns: time(Api::Mpi),
                    mpi_wait_ns: wait(Api::Mpi),
                    openmp_ns: time(Api::Openmp),
                    openmp_wait_ns: wait(Api::Openmp),
                    opencl_ns: time(Api::Opencl),
                    device_wait_ns: wait(Api::Opencl),
                    kernel_ns,
                    transfer_ns,
                }
            })
            .collect();
        processes.sort_by_key(|time| (time.process, std::cmp::Reverse(time.end)));
        processes.dedup_by_key(|time| time.process);
        let measured_end = recording.enders.iter().map(|(_, end)| *end).max().unwrap_or(0);
        let projected_end = processes.iter().map(|time| time.end).max().unwrap_or(0);
        let projected_ns = measured_ns.saturating_add(projected_end).saturating_sub(measured_end);
        Outcome { measured_ns, projected_ns, removed_ns: self.clocks.removed_ns, processes }
    }

    pub fn into_timeline(self) -> Timeline {
        let clocks = self.clocks.threads.into_iter().map(|thread| thread.clock).collect();
        Timeline { clocks, ..self.timeline.unwrap_or_default() }
    }
}
