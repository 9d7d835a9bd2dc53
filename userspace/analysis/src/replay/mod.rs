//! Replays a run with some of its durations changed.
//!
//! Each thread keeps the order and, unless the scenario changes them, the lengths of what it did. Every
//! wait is recomputed from what was awaited, so it can shrink, grow, or appear where there was none.

mod blocks;
mod clock;
mod critical;
mod engine;
mod factors;
mod idlers;
mod lanes;
mod log;
mod spill;
mod stretching;
#[cfg(test)]
mod tests;

use rustc_hash::FxHashMap;
use weft_model::{Dependency, SleepKind, WaitKind};
use weft_proto::*;

use crate::Error;
use crate::diagnosis::jobs::Jobs;
use crate::diagnosis::naming::Cost;
use crate::parallel;
use crate::timeline::Timelines;
pub(crate) use blocks::{Block, BlockObserver, BlockReader, BlockWriter};
use clock::Clock;
pub use critical::PathSegment;
use engine::Engine;
pub(crate) use factors::is_named;
pub(crate) use log::Log;

/// A network that delivers a message after its latency plus its bytes' time.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Network {
    pub latency_ns: f64,
    pub bytes_per_s: f64,
}

impl Network {
    /// Messages take no time, and neither do the calls that move them.
    pub const IDEAL: Self = Self { latency_ns: 0.0, bytes_per_s: f64::INFINITY };

    /// How long the data of `need` takes, if `ranks` take part.
    fn transfer_ns(&self, need: &Dependency, ranks: usize) -> f64 {
        let hops = if need.kind <= WaitKind::LateReceiver { 1 } else { ranks.next_power_of_two().ilog2() };
        f64::from(hops) * self.latency_ns + need.bytes as f64 * 1e9 / self.bytes_per_s
    }
}

/// A device command, as it was measured.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct DeviceCommand {
    pub process: ProcessId,
    pub queue: QueueId,
    pub kind: CommandKind,
    pub name: NameId,
    pub bytes: Bytes,
    pub memory: Memory,
    pub timing: Timing,
    pub start: Nanos,
    pub end: Nanos,
}

/// What to change. The default changes nothing.
#[derive(Clone, Default)]
pub struct Scenario<'a> {
    /// `None` keeps the measured transfer times.
    pub network: Option<Network>,
    /// Functions to leave out, with the computation that they call: sampled ones, those chosen with
    /// `--function`, library calls and system calls.
    pub without: Vec<String>,
    /// Gives each device command's new duration.
    pub command: Option<&'a (dyn Fn(&DeviceCommand) -> Nanos + Sync)>,
}

/// The changes of one replay, among several that share a pass.
#[derive(Clone, Default)]
pub(crate) struct WhatIf {
    /// Time to take from threads' activities in the analysed run, in proportion from each of their slices. Negative
    /// time is added.
    pub cuts: Vec<Cost>,
    pub has_ideal_network: bool,
    /// No thread waits in this way.
    pub without_wait: Option<WaitKind>,
    /// No thread sleeps in this way on the lock of this name.
    pub without_sleep: Option<(SleepKind, NameId)>,
}

impl WhatIf {
    pub fn is_empty(&self) -> bool {
        self.cuts.is_empty()
            && !self.has_ideal_network
            && self.without_wait.is_none()
            && self.without_sleep.is_none()
    }
}

/// When the processes that can end the run start and end: as measured, and in one replay.
pub(crate) struct Ends(Vec<(ProcessId, [(Nanos, Nanos); 2])>);

impl Ends {
    /// How much shorter the time is from the first start to the last end of the processes that are `wanted`.
    pub fn gain(&self, wanted: impl Fn(ProcessId) -> bool) -> Nanos {
        let [measured, replayed] = [0, 1].map(|run| {
            let spans = self.0.iter().filter(|(process, _)| wanted(*process)).map(|(_, spans)| spans[run]);
            spans.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).map_or(0, |(from, to)| to.saturating_sub(from))
        });
        measured.saturating_sub(replayed)
    }
}

impl Scenario<'_> {
    fn what_if(&self, cuts: &[Cost]) -> WhatIf {
        let has_ideal_network = self.network == Some(Network::IDEAL);
        WhatIf { cuts: cuts.into(), has_ideal_network, ..Default::default() }
    }
}

/// What a replay has to give.
#[derive(Clone, Copy, PartialEq)]
enum Detail {
    /// Only the run's length, so the timeline of a thread that nothing changes is not read. The scenario leaves no
    /// function out.
    Length,
    /// Each process's time by API.
    Times,
    /// Every event's time.
    Timeline,
}

/// The result of a replay.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    /// The length of the selected part of the trace.
    pub measured_ns: Nanos,
    /// Its replayed length.
    pub projected_ns: Nanos,
    /// The time that `without` matched, over all threads.
    pub removed_ns: Nanos,
    /// The processes that can end the run. Launchers are not among them.
    pub processes: Vec<ProcessTime>,
}

/// The projected time of a process's main thread, and of its devices. Each API's time includes its waits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct ProcessTime {
    pub process: ProcessId,
    /// When it ends, on the trace's clock.
    pub end: Nanos,
    pub compute_ns: Nanos,
    pub mpi_ns: Nanos,
    pub mpi_wait_ns: Nanos,
    pub openmp_ns: Nanos,
    pub openmp_wait_ns: Nanos,
    pub opencl_ns: Nanos,
    pub device_wait_ns: Nanos,
    pub kernel_ns: Nanos,
    pub transfer_ns: Nanos,
}

/// The projected time of every event. Unlike a plain replay, it takes memory in proportion to the trace.
#[derive(Default)]
pub struct Timeline {
    /// The start of the run, from which the clocks count.
    start: Nanos,
    clocks: Vec<Clock<1>>,
    /// Measured start, projected start and projected end. An id can be used more than once.
    commands: FxHashMap<(ProcessId, CommandId), Vec<[Nanos; 3]>>,
}

impl Timeline {
    fn on_trace(&self, projected: f64) -> Nanos {
        self.start.saturating_add_signed(projected.round() as i64)
    }

    /// When `thread` reaches what it was measured to reach at `measured`. It never falls as `measured` rises.
    pub fn time(&self, thread: ThreadId, measured: Nanos) -> Nanos {
        self.clocks.get(thread.index()).map_or(measured, |clock| self.on_trace(clock.at(measured).0[0]))
    }

    /// The projected start and end of the command that was measured to start at `start`.
    pub fn command(&self, process: ProcessId, id: CommandId, start: Nanos) -> Option<(Nanos, Nanos)> {
        let nearest = self.commands.get(&(process, id))?.iter().min_by_key(|run| run[0].abs_diff(start));
        nearest.map(|run| (run[1], run[2]))
    }
}

/// A run's dependency graph, ready to be replayed any number of times. A large one lies in a temporary file.
pub struct Recording<'a> {
    definitions: &'a Definitions,
    span: (Nanos, Nanos),
    log: Log,
    timelines: Timelines,
    progress: &'a Progress,
    /// The threads whose ends make the run's, with their measured ends.
    enders: Vec<(ThreadId, Nanos)>,
    /// The same for the other programs of a whole system.
    other_enders: Vec<(ThreadId, Nanos)>,
    /// Each thread's start, in order: its time, the thread, and the thread that its start follows.
    births: Vec<(Nanos, ThreadId, ThreadId)>,
}

impl<'a> Recording<'a> {
    pub(crate) fn timelines(&self) -> &Timelines {
        &self.timelines
    }

    pub(crate) fn new(
        mut log: Log,
        timelines: Timelines,
        jobs: &Jobs,
        trace: &'a Trace,
    ) -> Result<Self, Error> {
        log.close()?;
        let definitions = trace.definitions();
        let lives = timelines
            .lives
            .iter()
            .enumerate()
            .filter_map(|(id, life)| Some((life.span?, ThreadId(id as u32), life)));
        let mut lives: Vec<_> = lives.collect();
        lives.sort_by_key(|(span, id, _)| (span.0, *id));
        // Only a process's first working thread can end the run: helpers sleep until they are told to go.
        let (mut leaders, mut parents, mut enders) = (FxHashMap::default(), FxHashMap::default(), Vec::new());
        let (mut last_ended, mut previous_step) = ((0, ThreadId::NONE), ThreadId::NONE);
        for &((from, to), id, _) in lives.iter().filter(|(_, _, life)| life.works) {
            if *leaders.entry(definitions.process_of(id)).or_insert(id) == id {
                // Programs that a script runs one after the other each start when the last has ended.
                previous_step = if from >= last_ended.0 { last_ended.1 } else { previous_step };
                last_ended = last_ended.max((to, id));
                parents.insert(id, previous_step);
                enders.push((id, to));
            }
        }
        // In a plain program, any thread that is busy can.
        let (mut other_enders, has_parallel_job) = (Vec::new(), !enders.is_empty());
        for (index, job) in jobs.all.iter().enumerate().filter(|(_, job)| job.is_plain) {
            let threads = job.workers.iter().flat_map(|worker| &worker.threads);
            let ends = threads.filter_map(|&id| Some((id, timelines.lives.get(id.index())?.span?.1)));
            if index == jobs.largest && !has_parallel_job { &mut enders } else { &mut other_enders }
                .extend(ends);
        }
        let birth = |&((time, _), id, _): &((Nanos, Nanos), ThreadId, _)| {
            let parent = parents
                .get(&id)
                .or(log.creators.get(&id))
                .or_else(|| leaders.get(&definitions.process_of(id)));
            (time, id, parent.copied().unwrap_or_default())
        };
        let births = lives.iter().map(birth).collect();
        Ok(Self {
            definitions,
            span: trace.span(),
            log,
            timelines,
            progress: trace.progress(),
            enders,
            other_enders,
            births,
        })
    }

    /// Starts a stage of the trace's progress that takes `count` replays.
    fn begin_replays(&self, stage: &'static str, count: usize) {
        self.progress.begin(stage, (self.log.records.block_count() * count) as u64);
    }

    fn run<'b, const N: usize>(&'b self, mut engine: Engine<'b, N>) -> Result<Engine<'b, N>, Error> {
        self.log.read(
            self.definitions,
            self.progress,
            #[inline(always)]
            |record| engine.step(record),
        )?;
        engine.finish();
        self.timelines.check()?;
        Ok(engine)
    }

    /// The run's length under `scenario`.
    pub fn replay(&self, scenario: &Scenario) -> Result<Outcome, Error> {
        self.replay_with(scenario, &[])
    }

    /// The same, with the [`WhatIf::cuts`] on top.
    pub(crate) fn replay_with(&self, scenario: &Scenario, cuts: &[Cost]) -> Result<Outcome, Error> {
        self.begin_replays("Replaying", 1);
        Ok(self.run(Engine::new(self, scenario, [&scenario.what_if(cuts)], Detail::Times))?.outcome())
    }

    /// Every event's time under `scenario`.
    pub fn timeline(&self, scenario: &Scenario) -> Result<Timeline, Error> {
        self.timeline_with(scenario, &[])
    }

    /// The same, with the [`WhatIf::cuts`] on top.
    pub(crate) fn timeline_with(&self, scenario: &Scenario, cuts: &[Cost]) -> Result<Timeline, Error> {
        self.begin_replays("Replaying", 1);
        let engine = Engine::new(self, scenario, [&scenario.what_if(cuts)], Detail::Timeline);
        Ok(self.run(engine)?.into_timeline())
    }

    /// Replays the run with each of `changes`.
    pub(crate) fn ends(&self, changes: &[&WhatIf]) -> Result<Vec<Ends>, Error> {
        if changes.len() <= 4 * parallel::cores() {
            self.ends_in_lanes::<4>(changes)
        } else {
            self.ends_in_lanes::<8>(changes)
        }
    }

    fn ends_in_lanes<const N: usize>(&self, changes: &[&WhatIf]) -> Result<Vec<Ends>, Error> {
        let (passes, scenario, nothing) =
            (Vec::from_iter(changes.chunks(N)), Scenario::default(), WhatIf::default());
        self.begin_replays("Replaying", passes.len());
        let ends = parallel::map(passes.len(), parallel::cores(), |pass| {
            let lanes = std::array::from_fn::<_, N, _>(|lane| *passes[pass].get(lane).unwrap_or(&&nothing));
            Ok(self.run(Engine::new(self, &scenario, lanes, Detail::Length))?.ends())
        });
        let ends = ends.into_iter().collect::<Result<Vec<_>, Error>>()?;
        Ok(ends.into_iter().flatten().take(changes.len()).collect())
    }
}
