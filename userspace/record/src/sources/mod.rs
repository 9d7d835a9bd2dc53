//! Where the kernel's records and the inline library's messages come from, merged into time order.

pub mod kernel;
pub mod perf;
pub mod queue;
pub mod rendezvous;

use std::os::fd::BorrowedFd;

use weft_proto::Nanos;

use self::kernel::Kernel;
use self::perf::{CounterSource, Perf};
use self::queue::Queue;
use self::rendezvous::Rendezvous;

/// What a source says of itself when it is polled.
#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    /// How full its fullest buffer was, from 0 to 1.
    pub fill: f32,
    /// Records that were dropped, and that others depend on.
    pub lost_events: u64,
    /// Stacks that were dropped.
    pub lost_samples: u64,
    /// With them may have gone the news that code was mapped.
    pub lost_mappings: bool,
}

/// A reason to take no samples.
#[derive(Clone, Copy)]
pub enum Pause {
    Budget,
    /// No process's stacks may be read.
    NoSubject,
}

/// Something that the recorder drains.
pub trait Source {
    /// Moves what has arrived to `queue`.
    fn poll(&mut self, queue: &mut Queue) -> Status;
    /// Descriptors that signal when it should be polled without delay.
    fn alarms(&self) -> Vec<BorrowedFd<'_>>;
}

/// The sources of one recording. Each is missing where the privileges or the target rule it out.
#[derive(Default)]
pub struct Sources {
    pub kernel: Option<Kernel>,
    pub perf: Option<Perf>,
    pub counters: Vec<CounterSource>,
    pub rendezvous: Option<Rendezvous>,
    /// Why samples are not being taken.
    sampling_pauses: [bool; 2],
    /// The records that are newer than the last round, and an empty queue.
    queues: [Queue; 2],
}

impl Sources {
    pub fn new(kernel: Option<Kernel>, perf: Option<Perf>, rendezvous: Option<Rendezvous>) -> Self {
        Self { kernel, perf, rendezvous, ..Self::default() }
    }

    /// Whether perf events tell of all the code that is loaded.
    pub fn sees_mappings(&self) -> bool {
        self.perf.as_ref().is_some_and(|perf| !perf.is_partial)
    }

    /// Whether the kernel tells of every fork, exec and exit.
    pub fn sees_processes(&self) -> bool {
        self.kernel.is_some() || self.sees_mappings()
    }

    fn each(&mut self) -> impl Iterator<Item = &mut dyn Source> {
        let rendezvous = self.rendezvous.iter_mut().map(|it| it as &mut dyn Source);
        rendezvous
            .chain(self.kernel.iter_mut().map(|it| it as _))
            .chain(self.perf.iter_mut().map(|it| it as _))
            .chain(self.counters.iter_mut().map(|it| it as _))
    }

    /// Stops the samples of the timer and of the counters while any reason holds.
    pub fn pause_sampling(&mut self, reason: Pause, holds: bool) {
        if std::mem::replace(&mut self.sampling_pauses[reason as usize], holds) != holds {
            let all = self.perf.iter().chain(self.counters.iter().map(|it| &it.perf));
            all.for_each(|perf| perf.set_sampling(!self.sampling_pauses.contains(&true)));
        }
    }

    /// Every source's alarms.
    pub fn alarms(&mut self) -> Vec<BorrowedFd<'_>> {
        self.each().flat_map(|source| (source as &dyn Source).alarms()).collect()
    }

    /// Polls every source. Returns the records up to `cutoff`, which go back by [`Self::recycle`].
    pub fn poll(&mut self, cutoff: Nanos) -> (Queue, Status) {
        let ([mut now, mut later], mut all) = (std::mem::take(&mut self.queues), Status::default());
        for source in self.each() {
            let Status { fill, lost_events, lost_samples, lost_mappings } = source.poll(&mut now);
            all.fill = all.fill.max(fill);
            all.lost_events += lost_events;
            all.lost_samples += lost_samples;
            all.lost_mappings |= lost_mappings;
        }
        now.split_at(cutoff, &mut later);
        self.queues[0] = later;
        (now, all)
    }

    /// Empties the kernel's rings into the next round, and does not count what they have dropped so far.
    pub fn skip_losses(&mut self) {
        self.kernel.iter_mut().for_each(|kernel| _ = kernel.poll(&mut self.queues[0]));
    }

    /// Takes back a queue, for its memory.
    pub fn recycle(&mut self, mut queue: Queue) {
        queue.clear();
        self.queues[1] = queue;
    }
}
