//! Replays the log with some durations changed. One pass can make several replays, each in a [lane](Lanes) of its own.

use rustc_hash::FxHashMap;
use weft_model::*;
use weft_proto::*;

use super::clock::Clock;
use super::lanes::Lanes;
use super::log::{Record, SleepRecord, SyncRecord};
use super::stretching::{Clocks, Thread};
use super::{
    Detail, DeviceCommand, Ends, Network, Outcome, ProcessTime, Recording, Scenario, Timeline, WhatIf,
};
use crate::diagnosis::activity::Activity;
use crate::timeline::{Cursors, Life};

/// How many collectives and commands a later sync interval can still name.
const RECENT: usize = 1 << 18;

pub(super) struct Engine<'a, const N: usize> {
    recording: &'a Recording<'a>,
    scenario: &'a Scenario<'a>,
    detail: Detail,
    clocks: Clocks<'a, N>,
    cursors: Cursors<'a>,
    /// 1 where messages take their measured time, and 0 on another network.
    measured_transfers: Lanes<N>,
    /// By [`WaitKind`]: before any time where no thread waits in that way, and otherwise 0.
    unneeded: [Lanes<N>; WaitKind::ALL.len()],
    /// Each lane's [`WhatIf::without_sleep`].
    spared_sleeps: [Option<(u8, NameId)>; N],
    /// A network on which they take time.
    network: Option<Network>,
    /// The threads that are yet to start, and the time of the first.
    births: &'a [(Nanos, ThreadId, ThreadId)],
    next_birth: Nanos,
    /// The measured and projected start of each thread that has started.
    starts: FxHashMap<ThreadId, (Nanos, Lanes<N>)>,
    /// The projected last arrival and size of each recent collective.
    collectives: Vec<(Lanes<N>, usize)>,
    collective_count: u64,
    /// The serial, measured end and projected end of each recent command.
    commands: Vec<Option<(u64, Nanos, Lanes<N>)>>,
    device_time: FxHashMap<ProcessId, (Nanos, Nanos)>,
    timeline: Timeline,
}

impl<'a, const N: usize> Engine<'a, N> {
    pub fn new(
        recording: &'a Recording,
        scenario: &'a Scenario,
        lanes: [&WhatIf; N],
        detail: Detail,
    ) -> Self {
        let clocks = Clocks::new(recording, scenario, lanes, detail);
        let changes = |life: &Life| clocks.factors.strands[life.strands.clone()].iter().any(|it| it.changes);
        let cursors = Cursors::new(&recording.timelines, |life| detail != Detail::Length || changes(life));
        Self {
            recording,
            scenario,
            detail,
            clocks,
            cursors,
            measured_transfers: Lanes(
                lanes.map(|it| f64::from(scenario.network.is_none() && !it.has_ideal_network)),
            ),
            unneeded: std::array::from_fn(|kind| {
                let is_unneeded = |lane: &WhatIf| lane.without_wait == Some(WaitKind::ALL[kind]);
                Lanes(lanes.map(|lane| if is_unneeded(lane) { f64::NEG_INFINITY } else { 0.0 }))
            }),
            spared_sleeps: lanes.map(|lane| lane.without_sleep.map(|(kind, object)| (kind as u8, object))),
            network: scenario.network.filter(|network| *network != Network::IDEAL),
            births: &recording.births,
            next_birth: 0,
            starts: FxHashMap::default(),
            collectives: Vec::new(),
            collective_count: 0,
            commands: Vec::new(),
            device_time: FxHashMap::default(),
            timeline: Timeline { start: recording.span.0, ..Default::default() },
        }
    }

    /// A new thread starts as far ahead or behind as the one that it follows.
    #[cold]
    fn start_threads(&mut self, now: Nanos) {
        while let [(time, id, parent), ref later @ ..] = *self.births
            && time <= now
        {
            self.births = later;
            self.clocks.read_timeline(&mut self.cursors, parent, time);
            let projected = self.clocks.threads[parent.index()].clock.at(time);
            self.clocks.threads[id.index()] = Thread { clock: Clock::new(time, projected), born: time };
            self.starts.insert(id, (time, projected));
        }
        self.next_birth = self.births.first().map_or(Nanos::MAX, |birth| birth.0);
    }

    /// The thread `id`, whose clock is stretched by its slices up to `time`.
    #[inline(always)]
    fn thread(&mut self, id: ThreadId, time: Nanos) -> &mut Thread<N> {
        if self.next_birth <= time {
            self.start_threads(time);
        }
        if self.cursors.is_due(id, time) {
            self.clocks.read_timeline(&mut self.cursors, id, time);
        }
        &mut self.clocks.threads[id.index()]
    }

    #[inline(always)]
    fn projected(&mut self, point: Point) -> Lanes<N> {
        self.thread(point.thread, point.time).clock.at(point.time)
    }

    #[inline(always)]
    pub fn step(&mut self, record: Record) {
        match record {
            Record::Horizon(_) if self.detail == Detail::Timeline => {}
            Record::Horizon(horizon) => self.clocks.retention.horizon = horizon,
            Record::Sync(sync) => self.sync(sync),
            Record::Sleep(sleep) => self.sleep(sleep),
            Record::Collective(members) => {
                let mut latest = Lanes::EARLIEST;
                for &member in members {
                    latest = latest.max(self.projected(member));
                }
                match self.collectives.get_mut(self.collective_count as usize % RECENT) {
                    Some(old) => *old = (latest, members.len()),
                    None => self.collectives.push((latest, members.len())),
                }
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
            .for_each(|id| _ = self.thread(ThreadId(id), Nanos::MAX));
    }

    fn end_of(&self, serial: u64) -> Option<(Nanos, Lanes<N>)> {
        let (own, measured, projected) = (*self.commands.get(serial as usize % RECENT)?)?;
        (own == serial).then_some((measured, projected))
    }

    #[inline(always)]
    fn sync(&mut self, SyncRecord { thread: id, from, to, needs, paused }: SyncRecord) {
        self.thread(id, to);
        let (mut first_kind, mut measured) = (None, from);
        let (mut met, mut delivered) = (Lanes::EARLIEST, Lanes::EARLIEST);
        for need in needs {
            // A need that was met only after the thread went on was no need.
            if need.met.time > to {
                continue;
            }
            let (time, size) = match need.source {
                Source::Thread => (self.projected(need.met), self.recording.enders.len()),
                Source::Collective(id) if self.collective_count.wrapping_sub(id + 1) < RECENT as u64 => {
                    self.collectives[id as usize % RECENT]
                }
                _ => (self.end_of_command(id, &need), 0),
            };
            first_kind.get_or_insert(need.kind);
            (measured, met) =
                (measured.max(need.met.time), met.max(time + self.unneeded[need.kind as usize]));
            if let Some(network) = &self.network {
                delivered = delivered.max(time + Lanes::splat(network.transfer_ns(&need, size)));
            }
        }
        let Some(kind) = first_kind else { return };
        let Thread { clock, born } = &mut self.clocks.threads[id.index()];
        let left = clock.rewind(to);
        let passed = clock.rewind(measured);
        let entered = clock.rewind(from);
        let start = if kind == WaitKind::OmpIdle && *born > from { entered.min(met) } else { entered };
        *born = from.min(*born);
        let ready = start.max(met);
        let end = match kind.api() == Api::Mpi && kind != WaitKind::WaitAtFinalize && !paused {
            true => (ready + (left - passed) * self.measured_transfers).max(delivered),
            false => ready + (left - passed),
        };
        clock.pin(from, start, self.clocks.retention);
        clock.extend(measured, ready, self.clocks.retention);
        if to > measured || self.network.is_some() {
            clock.extend(to, end, self.clocks.retention);
        }
        if let Some(totals) = self.clocks.totals.get_mut(id.index()) {
            totals.waits[kind.api()] += (ready - start).0[0];
            // The slices that the interval covers are already counted, but for a worker's last.
            totals.time[kind.api()] += ((end - start) - (left - entered)).0[0];
        }
    }

    /// A thread that need not sleep any more is spared the time that waking it took, too.
    #[inline(never)]
    fn sleep(&mut self, SleepRecord { thread: id, from, woken, to, kind, object }: SleepRecord) {
        self.thread(id, to);
        if !woken.thread.is_some() || from >= woken.time {
            return;
        }
        let (met, retention) = (self.projected(woken), self.clocks.retention);
        let clock = &mut self.clocks.threads[id.index()].clock;
        let (left, passed, entered) = (clock.rewind(to), clock.rewind(woken.time), clock.rewind(from));
        let (mut ready, mut end) = (entered, entered);
        for lane in (0..N).filter(|&lane| self.spared_sleeps[lane] != Some((kind, object))) {
            if met.0[lane] > entered.0[lane] {
                (ready.0[lane], end.0[lane]) = (met.0[lane], met.0[lane] + left.0[lane] - passed.0[lane]);
            }
        }
        clock.pin(from, entered, retention);
        clock.extend(woken.time, ready, retention);
        clock.extend(to, end, retention);
        if let Some(totals) = self.clocks.totals.get_mut(id.index()) {
            totals.time[Api::Unknown] += (end - left).0[0];
        }
    }

    /// When the command ends that `thread` needs. For a need that is no longer known, the thread's own time stands in.
    #[inline(never)]
    fn end_of_command(&self, thread: ThreadId, need: &Dependency) -> Lanes<N> {
        let own_time = || self.clocks.threads[thread.index()].clock.at(need.met.time);
        let Source::Command(serial) = need.source else { return own_time() };
        self.end_of(serial).map_or_else(own_time, |(_, projected)| projected)
    }

    #[inline(never)]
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
            let factors =
                self.clocks.factors.device_factors.get(&(run.process, Activity::Device(run.kind, run.name)));
            let lengths = match (self.scenario.command, factors, Lanes::between(run.start, run.end)) {
                (Some(duration), ..) => Lanes::splat(duration(&run) as f64),
                (None, Some(factors), length) => length * factors.max(Lanes::splat(0.0)),
                (None, None, length) => length,
            };
            let start = ready.1 + Lanes::between(ready.0, run.start);
            ends = (run.end, start + lengths);
            let ((kernel, transfer), ns) =
                (self.device_time.entry(run.process).or_default(), lengths.0[0] as Nanos);
            *kernel = kernel.saturating_add(if run.kind == CommandKind::Kernel { ns } else { 0 });
            *transfer = transfer.saturating_add(
                if crate::diagnosis::devices::is_transfer(run.kind) || run.kind == CommandKind::Copy {
                    ns
                } else {
                    0
                },
            );
            if self.detail == Detail::Timeline {
                let [start, end] = [start, ends.1].map(|time| self.timeline.on_trace(time.0[0]));
                self.timeline.commands.entry((run.process, id)).or_default().push([run.start, start, end]);
            }
        }
        *grown(&mut self.commands, serial as usize % RECENT) = Some((serial, ends.0, ends.1));
    }

    /// When a thread that was measured to end at `end` does, in each lane.
    fn projected_end(&self, &(id, end): &(ThreadId, Nanos)) -> [Nanos; N] {
        self.clocks.threads[id.index()].clock.at(end).0.map(|time| self.timeline.on_trace(time))
    }

    /// Those of each lane.
    pub fn ends(&self) -> [Ends; N] {
        std::array::from_fn(|lane| {
            let spans = self.recording.enders.iter().chain(&self.recording.other_enders).filter_map(
                |ender @ &(id, end)| {
                    let (start, projected) = self.starts.get(&id)?;
                    let replayed =
                        (self.timeline.on_trace(projected.0[lane]), self.projected_end(ender)[lane]);
                    Some((self.recording.definitions.process_of(id), [(*start, end), replayed]))
                },
            );
            Ends(spans.collect())
        })
    }
}

fn whole(ns: f64) -> Nanos {
    ns.round() as Nanos
}

impl Engine<'_, 1> {
    pub fn outcome(&self) -> Outcome {
        let recording = self.recording;
        let mut processes: Vec<_> = recording
            .enders
            .iter()
            .map(|ender| {
                let (totals, process) =
                    (&self.clocks.totals[ender.0.index()], recording.definitions.process_of(ender.0));
                let (time, wait) = (|api: Api| whole(totals.time[api]), |api: Api| whole(totals.waits[api]));
                let (kernel_ns, transfer_ns) = self.device_time.get(&process).copied().unwrap_or_default();
                ProcessTime {
                    process,
                    end: self.projected_end(ender)[0],
                    compute_ns: time(Api::Unknown),
                    mpi_ns: time(Api::Mpi),
                    mpi_wait_ns: wait(Api::Mpi),
                    openmp_ns: time(Api::Openmp),
                    openmp_wait_ns: wait(Api::Openmp),
                    opencl_ns: whole(totals.time.of_devices().sum()),
                    device_wait_ns: whole(totals.waits.of_devices().sum()),
                    kernel_ns,
                    transfer_ns,
                }
            })
            .collect();
        processes.sort_by_key(|time| (time.process, std::cmp::Reverse(time.end)));
        processes.dedup_by_key(|time| time.process);
        let measured_ns = recording.span.1 - recording.span.0;
        let measured_end = recording.enders.iter().map(|(_, end)| *end).max().unwrap_or(0);
        let projected_end = processes.iter().map(|process| process.end).max().unwrap_or(0);
        let projected_ns = measured_ns.saturating_add(projected_end).saturating_sub(measured_end);
        Outcome { measured_ns, projected_ns, removed_ns: whole(self.clocks.removed_ns), processes }
    }

    pub fn into_timeline(self) -> Timeline {
        Timeline {
            clocks: self.clocks.threads.into_iter().map(|thread| thread.clock).collect(),
            ..self.timeline
        }
    }
}
