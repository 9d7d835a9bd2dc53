//! Ranks what took time from each CPU of a whole-system trace.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use weft_proto::*;

use super::folded::{rekey, renamed};
use super::tallies::add;
use crate::summary::NoiseRow;

const ROWS_PER_CPU: usize = 20;
const INTERVALS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
enum Taker {
    Process(ProcessId),
    Interrupt(NameId, bool),
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Taken {
    count: u64,
    total_ns: Nanos,
    longest_ns: Nanos,
}

impl Taken {
    fn add(&mut self, other: Self) {
        (self.count, self.longest_ns) = (self.count + other.count, self.longest_ns.max(other.longest_ns));
        add(&mut self.total_ns, other.total_ns);
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Rhythm {
    last: Option<Nanos>,
    intervals: VecDeque<Nanos>,
}

impl Rhythm {
    fn beat(&mut self, time: Nanos) {
        self.intervals.drain(..self.intervals.len().saturating_sub(INTERVALS));
        self.intervals.extend(self.last.replace(time).map(|last| time.saturating_sub(last)));
    }

    /// The mean of the intervals near the median, if most are.
    fn period(&self) -> Option<Nanos> {
        let mut sorted: Vec<_> = self.intervals.iter().copied().collect();
        sorted.sort_unstable();
        let median = *sorted.get(sorted.len() / 2)?;
        let near: Vec<_> = sorted.iter().filter(|interval| interval.abs_diff(median) <= median / 5).collect();
        (near.len() >= 4 && near.len() * 5 >= sorted.len() * 3)
            .then(|| near.iter().copied().sum::<Nanos>() / near.len() as u64)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Noise {
    /// Each CPU's holder, since when it has had the CPU, and what interrupts have taken meanwhile.
    #[serde(skip)]
    held: FxHashMap<(HostId, u32), (ThreadId, Nanos, Nanos)>,
    /// The CPUs' time whose holder is in doubt, since a switch was hidden or lost.
    pub unseen_ns: Nanos,
    taken: FxHashMap<(HostId, u32, Taker), Taken>,
    /// A process keeps its rhythm as it moves between CPUs, so its CPU here is none.
    rhythms: FxHashMap<(HostId, Option<u32>, Taker), Rhythm>,
}

impl Noise {
    pub fn event(&mut self, event: &Event, definitions: &Definitions) {
        let (host, time) = (event.host, event.time);
        let once = |ns| Taken { count: 1, total_ns: ns, longest_ns: ns };
        match event.kind {
            _ if definitions.hosts[host].mode() != Mode::All => {}
            Kind::Switch { cpu, prev, next, .. } => match self.held.insert((host, cpu), (next, time, 0)) {
                Some((holder, since, _)) if holder != prev => {
                    add(&mut self.unseen_ns, time.saturating_sub(since))
                }
                Some((_, since, interrupts)) if prev.is_some() => {
                    let taken = self
                        .taken
                        .entry((host, cpu, Taker::Process(definitions.process_of(prev))))
                        .or_default();
                    taken.add(once(time.saturating_sub(since).saturating_sub(interrupts)));
                }
                _ => {}
            },
            Kind::Wake { thread, .. } => self
                .rhythms
                .entry((host, None, Taker::Process(definitions.process_of(thread))))
                .or_default()
                .beat(time),
            Kind::Interrupt { cpu, name, soft, span_ns } => {
                self.held.entry((host, cpu)).and_modify(|held| add(&mut held.2, span_ns));
                self.taken.entry((host, cpu, Taker::Interrupt(name, soft))).or_default().add(once(span_ns));
                self.rhythms
                    .entry((host, Some(cpu), Taker::Interrupt(name, soft)))
                    .or_default()
                    .beat(time.saturating_sub(span_ns));
            }
            Kind::Lost { span_ns, .. } if !event.thread.is_some() => {
                add(&mut self.unseen_ns, span_ns.saturating_mul(definitions.hosts[host].cpus.len() as u64));
                self.held.retain(|(other, _), _| *other != host)
            }
            _ => {}
        }
    }

    /// Adds that of a shard. Only one shard of a host has any.
    pub fn absorb(&mut self, shard: Self, ids: &Translation) {
        let rename = |taker| match taker {
            Taker::Process(process) => Taker::Process(ids.id(process)),
            Taker::Interrupt(name, soft) => Taker::Interrupt(ids.id(name), soft),
        };
        add(&mut self.unseen_ns, shard.unseen_ns);
        self.taken.extend(renamed(shard.taken, |(host, cpu, taker)| (ids.id(host), cpu, rename(taker))));
        self.rhythms.extend(renamed(shard.rhythms, |(host, cpu, taker)| (ids.id(host), cpu, rename(taker))));
    }

    pub fn fold(&mut self, folding: &Folding) {
        let rename = |taker| match taker {
            Taker::Process(process) => Taker::Process(folding.process(process)),
            interrupt => interrupt,
        };
        rekey(&mut self.taken, |(host, cpu, taker)| (host, cpu, rename(taker)), Taken::add);
        self.held.values_mut().for_each(|held| held.0 = folding.thread(held.0));
        self.rhythms.retain(|&(.., taker), _| rename(taker) == taker);
    }

    /// The parallel program's own processes are no noise, and the recorder is overhead.
    pub fn rows(&self, is_program: impl Fn(ProcessId) -> bool, definitions: &Definitions) -> Vec<NoiseRow> {
        let mut found: BTreeMap<_, (Taken, Option<Nanos>)> = BTreeMap::new();
        for (&(host, cpu, taker), &taken) in &self.taken {
            let (kind, name, pid, rhythm) = match taker {
                Taker::Process(id) if is_program(id) || definitions.is_recorder(id) => continue,
                Taker::Process(id) => {
                    let process = &definitions.processes[id];
                    if !process.kernel_thread && !matches!(process.cgroup.as_str(), "" | "/") {
                        found.entry((host, cpu, "cgroup", &process.cgroup, None)).or_default().0.add(taken);
                    }
                    (
                        if process.kernel_thread { "kernel_thread" } else { "process" },
                        &process.name,
                        Some(process.pid),
                        None,
                    )
                }
                Taker::Interrupt(name, soft) => (
                    if soft { "softirq" } else { "interrupt" },
                    &definitions.names[name].text,
                    None,
                    Some(cpu),
                ),
            };
            let row = found.entry((host, cpu, kind, name, pid)).or_default();
            row.0.add(taken);
            row.1 = row.1.max(self.rhythms.get(&(host, rhythm, taker)).and_then(Rhythm::period));
        }
        let rows = found.into_iter().map(
            |((host, cpu, kind, name, pid), (Taken { count, total_ns, longest_ns }, period_ns))| {
                let (host, kind, name) = (definitions.hosts[host].name.clone(), kind.into(), name.clone());
                NoiseRow { host, cpu, kind, name, pid, count, total_ns, longest_ns, period_ns }
            },
        );
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by_key(|row| (row.host.clone(), row.cpu, Reverse(row.total_ns)));
        let per_cpu = rows.chunk_by(|a, b| (&a.host, a.cpu) == (&b.host, b.cpu));
        per_cpu.flat_map(|rows| rows.iter().take(ROWS_PER_CPU).cloned()).collect()
    }
}
