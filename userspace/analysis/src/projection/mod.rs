//! Answers "what if": replays a run with another link, device or network, without a function, or with its work balanced.

mod balance;
mod durations;
mod study;
mod survey;
mod timeline;

use std::sync::atomic::{AtomicU64, Ordering};

use serde::Serialize;
use weft_proto::{Api, CommandKind, Nanos, Trace};

use self::balance::Balance;
use self::durations::{Case, Durations, Links};
pub use self::study::{Application, Score, Study};
use self::survey::Survey;
use crate::diagnosis::naming::Cost;
use crate::link::{Direction, Link};
use crate::replay::{DeviceCommand, Network, Outcome, Recording, Scenario};
use crate::units;

/// The share of any gain or loss that is doubted for what a replay leaves out: caches, clocks and
/// contention for CPUs.
const REPLAY_DOUBT: f64 = 0.05;
/// The share of its gain that balancing may miss, since work comes in pieces and moving it costs time.
const BALANCE_DOUBT: f64 = 0.25;

/// Why a run cannot be projected.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error(
        "it has no events for all or part of the run.\n\
         Record without --no-trace and with a larger --max-size, or choose a part that has events with --to."
    )]
    NoEvents,
    #[error(
        "a thread's calls were lost or thinned for {0} of the run, so what it waited for is not known.\n\
         Record it with `weft record -- CMD`, --inject or --budget off, or choose a whole part with --from and --to."
    )]
    Gaps(String),
    #[error(
        "{unusable} of its {all} {what} have no measured time, or no size.\n\
         Record it with `weft record -- CMD`, which times every command."
    )]
    PoorTiming { what: &'static str, unusable: u64, all: u64 },
    #[error(
        "it uses {0}, whose device work is not traced.\n\
         Only traced work can be moved to another link or device: leave out --link and --device-speedup."
    )]
    UntracedApi(String),
    #[error(
        "it has no device commands.\n\
         Leave out --link and --device-speedup, or record a program that uses OpenCL or CUDA."
    )]
    NoDeviceWork,
    #[error(
        "no time was recorded in a function or kernel called {0:?}.\n\
         Spell it as `weft report` does. A function too short to be sampled needs `weft record --function`."
    )]
    NoSuchFunction(String),
    #[error(transparent)]
    Replay(#[from] crate::Error),
    #[error(transparent)]
    Timeline(#[from] weft_proto::Error),
}

/// What to change. The default changes nothing.
#[derive(Clone, Default)]
pub struct Change {
    /// The link for copies between the host and the device.
    pub link: Option<Link>,
    /// The link that the run had. Without it, that is fitted to the run's copies.
    pub source: Option<Link>,
    /// How many times faster the device works.
    pub device_speedup: Option<f64>,
    /// The network for MPI.
    pub network: Option<Network>,
    /// Functions and kernels to leave out.
    pub without: Vec<String>,
}

impl Change {
    /// Each of its parts alone, with a name.
    fn parts(&self) -> Vec<(String, Self)> {
        let none = Self::default;
        let link = self.link.iter().map(|link| {
            (link.name.clone(), Self { link: Some(link.clone()), source: self.source.clone(), ..none() })
        });
        let device = self
            .device_speedup
            .map(|factor| (format!("device ×{factor}"), Self { device_speedup: Some(factor), ..none() }));
        let network = self.network.map(|network| {
            let (latency, rate) =
                (units::duration(network.latency_ns as u64), units::bytes(network.bytes_per_s as u64));
            let name = if network == Network::IDEAL {
                "ideal network".into()
            } else {
                format!("network {latency} {rate}/s")
            };
            (name, Self { network: Some(network), ..none() })
        });
        let without = self
            .without
            .iter()
            .map(|name| (format!("without {name}"), Self { without: vec![name.clone()], ..none() }));
        link.chain(device).chain(network).chain(without).collect()
    }
}

/// Time of one kind, before and after.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Part {
    pub name: String,
    pub measured_ns: Nanos,
    pub projected_ns: Nanos,
}

/// A run, as it would be after a [`Change`].
#[derive(Clone, Debug, Serialize)]
pub struct Projection {
    /// Names the change.
    pub scenario: String,
    /// The run's length.
    pub measured_ns: Nanos,
    /// Its length after the change.
    pub projected_ns: Nanos,
    /// The same, with every assumption at its most favourable.
    pub low_ns: Nanos,
    /// And at its least.
    pub high_ns: Nanos,
    /// Its length when replayed with nothing changed, which checks the replay.
    pub replayed_ns: Nanos,
    /// The run's length with each part of the change alone.
    pub changes: Vec<Part>,
    /// The time of the main thread of the process that ends last, by what it does.
    pub host: Vec<Part>,
    /// That process's rank.
    pub rank: Option<u32>,
    /// The time of all device commands, by kind.
    pub device: Vec<Part>,
    /// What takes the most of `host` after the change.
    pub bottleneck: Option<Part>,
    /// The link that the run was taken to have.
    pub source_link: Option<Link>,
    /// What the reader should know before trusting it.
    pub notes: Vec<String>,
}

const DEVICE_PARTS: [&str; 4] =
    ["kernels", "copies to the device", "copies from the device", "other commands"];

fn device_part(command: &DeviceCommand) -> usize {
    match survey::direction(command.kind).filter(|_| command.bytes.0 != 0) {
        _ if command.kind == CommandKind::Kernel => 0,
        Some(Direction::H2d) => 1,
        Some(_) => 2,
        None => 3,
    }
}

fn parts(rows: impl IntoIterator<Item = (&'static str, Nanos, Nanos)>) -> Vec<Part> {
    let rows = rows.into_iter().filter(|(_, measured, projected)| *measured > 0 || *projected > 0);
    rows.map(|(name, measured_ns, projected_ns)| Part { name: name.into(), measured_ns, projected_ns })
        .collect()
}

/// A trace, ready to be projected.
pub struct Projector<'a> {
    trace: &'a Trace,
    survey: Survey,
    recording: Recording<'a>,
    unchanged: Outcome,
    notes: Vec<String>,
    balance: Option<Balance>,
}

impl<'a> Projector<'a> {
    /// Reads the selected part of `trace`, unless it is too poor to project from.
    pub fn new(trace: &'a Trace) -> Result<Self, Error> {
        let survey = Survey::of(trace);
        let notes = survey.check_trace(trace)?;
        let recording = Recording::of(trace)?;
        let unchanged = recording.replay(&Scenario::default())?;
        Ok(Self { trace, survey, recording, unchanged, notes, balance: None })
    }

    /// Adds to every change that the work is shared evenly: all of it, or that in `function`.
    pub fn balanced(mut self, function: Option<&str>) -> Result<Self, Error> {
        let balance = Balance::of(self.trace, function)?;
        if balance.cuts.is_empty() {
            self.notes.push("The run has no ranks or OpenMP threads that wait for each other, so balancing changes nothing.".into());
        }
        Ok(Self { balance: Some(balance), ..self })
    }

    /// Whether the run's own link can be fitted to its copies. A size that is copied only once may show page faults,
    /// and not the link.
    pub fn can_fit_link(&self) -> bool {
        self.survey.copies().unrepeated_share() <= 0.5
    }

    fn cuts(&self) -> &[Cost] {
        self.balance.as_ref().map_or(&[], |balance| &balance.cuts)
    }

    fn source(&self, change: &Change, staging_share: f64) -> Link {
        let fitted = || self.survey.copies().fit_with("fitted to its copies", "", staging_share);
        change.source.clone().unwrap_or_else(fitted)
    }

    fn durations(&self, change: &Change) -> Durations {
        let names = &self.trace.definitions().names;
        let kernels = self.survey.timed_kernels.iter().copied();
        Durations {
            links: change.link.as_ref().map(|link| Links::new(link, |share| self.source(change, share))),
            speedup: change.device_speedup,
            removed_kernels: kernels.filter(|id| change.without.contains(&names[*id].text)).collect(),
        }
    }

    fn replay(
        &self,
        change: &Change,
        command: &(dyn Fn(&DeviceCommand) -> Nanos + Sync),
    ) -> Result<Outcome, Error> {
        Ok(self.recording.replay_with(&scenario(change, command), self.cuts())?)
    }

    /// The run's length with each part of `change` alone, and how far off sampling may have put the whole.
    fn each_alone(&self, change: &Change, notes: &mut Vec<String>) -> Result<(Vec<Part>, f64), Error> {
        let all = self.trace.definitions();
        let period = all.hosts.iter().map(|(_, host)| host.sample_period_ns).max().unwrap_or(0);
        let (mut changes, mut variance) = (Vec::new(), 0.0);
        for (name, part) in change.parts() {
            let durations = self.durations(&part);
            let Outcome { measured_ns, projected_ns, removed_ns, .. } =
                self.recording.replay(&scenario(&part, &|command| durations.of(command, Case::Expected)))?;
            if let Some(function) = part.without.first().filter(|_| durations.removed_kernels.is_empty()) {
                if removed_ns == 0 {
                    return Err(Error::NoSuchFunction(function.clone()));
                }
                if !all.functions.iter().any(|(_, traced)| traced.name == *function) {
                    // A count of n samples has a variance of about n.
                    variance += measured_ns.abs_diff(projected_ns) as f64 * period as f64;
                    notes.push(format!(
                        "{function} is known only from samples, which miss any time that it sleeps. \
                         `weft record --function` times it exactly."
                    ));
                }
            }
            changes.push(Part { name, measured_ns, projected_ns });
        }
        if let Some(Balance { name, cuts, .. }) = &self.balance {
            let Outcome { measured_ns, projected_ns, .. } =
                self.recording.replay_with(&Scenario::default(), cuts)?;
            changes.push(Part { name: name.clone(), measured_ns, projected_ns });
        }
        Ok((changes, variance.sqrt()))
    }

    fn name(&self, change: &Change) -> String {
        let balance = self.balance.as_ref().map(|balance| balance.name.clone());
        let names = Vec::from_iter(change.parts().into_iter().map(|(name, _)| name).chain(balance));
        if names.is_empty() { "nothing changed".into() } else { names.join(", ") }
    }

    /// The run under `change`.
    pub fn project(&self, change: &Change) -> Result<Projection, Error> {
        let mut notes = self.notes.clone();
        self.survey.check_change(self.trace, change, &mut notes)?;
        let (changes, sampling_error) = self.each_alone(change, &mut notes)?;
        let durations = self.durations(change);
        let totals: [[AtomicU64; 2]; DEVICE_PARTS.len()] = Default::default();
        let expected = self.replay(change, &|command| {
            let ns = durations.of(command, Case::Expected);
            let [measured, projected] = &totals[device_part(command)];
            if command.timing != weft_proto::Timing::Bound {
                measured.fetch_add(command.end.saturating_sub(command.start), Ordering::Relaxed);
                projected.fetch_add(ns, Ordering::Relaxed);
            }
            ns
        })?;
        let totals = DEVICE_PARTS.into_iter().zip(totals.map(|pair| pair.map(AtomicU64::into_inner)));
        let device = parts(totals.map(|(name, [measured, projected])| (name, measured, projected)));

        let Outcome { measured_ns, projected_ns, .. } = expected;
        let is_unfitted = change.link.is_some() && change.source.is_none() && !self.can_fit_link();
        notes.extend(
            is_unfitted
                .then(|| "Its copies are too few to show its link, so the change may gain nothing.".into()),
        );
        let extreme = |case| match change.link {
            Some(_) if is_unfitted && case == Case::Worst && projected_ns < measured_ns => Ok(measured_ns),
            Some(_) => self.replay(change, &|command| durations.of(command, case)).map(|it| it.projected_ns),
            None => Ok(projected_ns),
        };
        let replayed_ns = self.unchanged.projected_ns;
        let doubt = REPLAY_DOUBT * measured_ns.abs_diff(projected_ns) as f64 + sampling_error;
        let doubt = (doubt as Nanos).saturating_add(measured_ns.abs_diff(replayed_ns));
        let (rank, host) = self.host_parts(&expected, &device);
        let (beyond_ns, missed_ns) =
            self.balance.as_ref().zip(changes.last()).map_or((0.0, 0.0), |(balance, alone)| {
                let gain_ns = alone.measured_ns.saturating_sub(alone.projected_ns) as f64;
                (balance.beyond_ns + (balance.known_ns - gain_ns).max(0.0), BALANCE_DOUBT * gain_ns)
            });
        Ok(Projection {
            scenario: self.name(change),
            measured_ns,
            projected_ns,
            low_ns: extreme(Case::Best)?.min(projected_ns).saturating_sub(doubt + beyond_ns as Nanos),
            high_ns: extreme(Case::Worst)?.max(projected_ns).saturating_add(doubt + missed_ns as Nanos),
            replayed_ns,
            changes,
            bottleneck: host.iter().max_by_key(|part| part.projected_ns).cloned(),
            host,
            rank,
            device,
            source_link: change
                .link
                .as_ref()
                .map(|_| self.source(change, crate::link::Copies::STAGING_SHARE)),
            notes,
        })
    }

    /// Of the processes that end with the run, the one that waits least for other ranks holds it up.
    fn host_parts(&self, outcome: &Outcome, device: &[Part]) -> (Option<u32>, Vec<Part>) {
        let end = outcome.processes.iter().map(|process| process.end).max().unwrap_or(0);
        let last = outcome.processes.iter().filter(|process| end - process.end <= outcome.projected_ns / 10);
        let Some(after) = last.min_by_key(|process| (process.mpi_wait_ns, end - process.end)) else {
            return (None, Vec::new());
        };
        let before = self.unchanged.processes.iter().find(|it| it.process == after.process).unwrap_or(after);
        let device_wait = match device.iter().max_by_key(|part| part.projected_ns).map(|part| &part.name[..])
        {
            Some(name) if name == DEVICE_PARTS[0] => "waiting for the device, mostly its kernels",
            Some(name) if DEVICE_PARTS[1..3].contains(&name) => "waiting for the device, mostly its copies",
            _ => "waiting for the device",
        };
        let uses = |api| self.trace.definitions().functions.iter().any(|(_, function)| function.api() == api);
        let rank_calls = if uses(Api::Gloo) && !uses(Api::Mpi) { "gloo calls" } else { "MPI calls" };
        let device_calls = if uses(Api::Opencl) { "OpenCL calls" } else { "CUDA or HIP calls" };
        let [before, split] = [before, after].map(|it| {
            [
                ("the program's own code", it.compute_ns),
                (rank_calls, it.mpi_ns.saturating_sub(it.mpi_wait_ns)),
                ("waiting for other ranks", it.mpi_wait_ns),
                ("OpenMP calls", it.openmp_ns.saturating_sub(it.openmp_wait_ns)),
                ("waiting for other threads", it.openmp_wait_ns),
                (device_calls, it.opencl_ns.saturating_sub(it.device_wait_ns)),
                (device_wait, it.device_wait_ns),
            ]
        });
        let rows = before.into_iter().zip(split).map(|((name, before), (_, after))| (name, before, after));
        (self.trace.definitions().processes[after.process].rank, parts(rows))
    }

    /// The run under `change`, as a trace of its calls and commands.
    pub fn timeline(&self, change: &Change) -> Result<Trace, Error> {
        let durations = self.durations(change);
        let command = |command: &DeviceCommand| durations.of(command, Case::Expected);
        let times = self.recording.timeline_with(&scenario(change, &command), self.cuts())?;
        let end = self.trace.span().0.saturating_add(self.replay(change, &command)?.projected_ns);
        Ok(timeline::retime(self.trace, &times, &self.name(change), end)?)
    }
}

fn scenario<'a>(change: &Change, command: &'a (dyn Fn(&DeviceCommand) -> Nanos + Sync)) -> Scenario<'a> {
    Scenario { network: change.network, without: change.without.clone(), command: Some(command) }
}

#[cfg(test)]
mod tests;
