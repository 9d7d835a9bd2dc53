//! Adds up what needs no cause: calls, messages, time, samples and device commands.

use serde::{Deserialize, Serialize};
use weft_model::*;
use weft_proto::*;

use super::computation::counters::Counters;
use super::computation::memory::Memory;
use super::devices::Devices;
use super::ending::stops::Stops;
use super::eviction::Plan;
use super::folded::FoldCounts;
use super::noise::Noise;
use super::profile::{Profile, sample_period};
use super::system::files::Files;
use super::tallies::{Tallies, add};
use super::usage::{Usage, starts_run};

/// Their size follows the program's structure, not its run time.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Sums {
    pub usage: Usage,
    pub tallies: Tallies,
    pub devices: Devices,
    pub profile: Profile,
    pub counters: Counters,
    pub memory: Memory,
    pub files: Files,
    pub noise: Noise,
    pub stops: Stops,
    pub lost_events: u64,
    pub unexplained_waits: u64,
    #[serde(skip)]
    pub folded: FoldCounts,
}

/// Waits go to [`Usage::wait`], whose answer the tracing of their causes needs.
impl Observer for Sums {
    #[inline(always)]
    fn call(&mut self, call: &Call, definitions: &Definitions) {
        self.usage.call(call, definitions);
        if !call.paused {
            self.tallies.call(call, definitions);
        }
        if starts_run(&definitions.functions[call.origin.function]) {
            self.files.begin_run(definitions.process_of(call.origin.thread), definitions);
        }
        if call.partial {
            self.stops.call(call, definitions);
        }
    }

    fn counted(&mut self, counted: &Counted, definitions: &Definitions) {
        if !counted.paused {
            self.usage.counted(counted, definitions);
            self.tallies.counted(counted, definitions);
        }
    }

    fn polls(&mut self, polls: &Polls, definitions: &Definitions) {
        self.usage.polls(polls, definitions);
        self.stops.polls(polls, self.usage.thread(polls.origin.thread, definitions).library_calls);
        if !polls.paused {
            self.tallies.polls(polls, definitions);
        }
    }

    #[inline]
    fn message(&mut self, message: &Message, definitions: &Definitions) {
        self.tallies.message(message, definitions);
    }

    fn region(&mut self, region: &Region, definitions: &Definitions) {
        region.members.iter().for_each(|member| self.usage.thread(member.thread, definitions).works = true);
        if !region.paused {
            self.tallies.region(region, definitions);
        }
    }

    fn command(&mut self, command: &Command, definitions: &Definitions) {
        if !command.paused {
            self.devices.command(command, definitions);
        }
    }

    #[inline(always)]
    fn slice(&mut self, slice: &Slice, definitions: &Definitions) {
        self.usage.slice(slice, definitions);
    }

    fn sample(&mut self, sample: &Sample, definitions: &Definitions) {
        self.stops.sample(sample);
        self.profile.sample(sample, definitions);
    }

    fn sleep(&mut self, sleep: &Sleep, definitions: &Definitions) {
        if !sleep.paused {
            self.usage.sleep(sleep, definitions);
            self.profile.sleep(sleep);
            self.files.sleep(sleep, self.usage.has_ended(sleep.origin.thread, definitions));
        }
    }

    fn access(&mut self, access: &FileAccess, definitions: &Definitions) {
        if !access.paused {
            self.files.access(access, self.usage.has_ended(access.origin.thread, definitions));
        }
    }

    fn counter(&mut self, counter: &CounterSample, _: &Definitions) {
        if !counter.sample.paused {
            self.counters.sample(counter);
        }
    }

    fn unexplained(&mut self, _: &Origin, _: &Definitions) {
        self.unexplained_waits += 1;
    }
}

impl Sums {
    /// Whether a thread had enough page faults to explain `samples` in the kernel. The way into and out of
    /// a system call looks the same.
    pub fn faults_explain(&self, thread: ThreadId, samples: u64, definitions: &Definitions) -> bool {
        const SLOW_FAULT_NS: Nanos = 5_000;
        // A fault of a huge page, or one that a virtual machine's host has to serve.
        const SLOWEST_FAULT_NS: Nanos = 1_000_000;
        // Past this many system calls, the budget may have left some out.
        const FEW_CALLS: u64 = 10_000;
        let Some(usage) = self.usage.threads.get(thread.index()) else { return false };
        let sampled_ns = samples.saturating_mul(sample_period(thread, definitions));
        let calls = usage.syscalls.iter().fold(0, |sum: u64, (_, (count, _))| sum.saturating_add(*count));
        let is_not_calls = calls < FEW_CALLS && calls * SLOW_FAULT_NS < sampled_ns;
        let each_ns = if is_not_calls { SLOWEST_FAULT_NS } else { SLOW_FAULT_NS };
        usage.minor_faults.max(usage.major_faults).saturating_mul(each_ns) >= sampled_ns
    }

    /// Whether [`Self::event`] does anything with such an event.
    #[inline]
    pub fn wants(kind: &Kind) -> bool {
        use Kind::*;
        matches!(
            kind,
            Switch { .. }
                | Wake { .. }
                | Interrupt { .. }
                | Faults { .. }
                | Lost { .. }
                | SyscallEnter { .. }
                | ThreadEnd {}
                | Slept { .. }
                | Blocked { .. }
                | KernelStack { .. }
                | Sample { .. }
                | Resident { .. }
                | Allocated { .. }
                | Range { .. }
        )
    }

    /// Takes an event that it [wants](Self::wants), which the model does not pass on.
    pub fn event(&mut self, event: &Event, definitions: &Definitions) {
        match event.kind {
            Kind::Lost { count, .. } => add(&mut self.lost_events, count),
            Kind::Range { function, span_ns } => {
                self.tallies.range(event.thread, function, span_ns, definitions)
            }
            _ => {}
        }
        self.usage.event(event, definitions);
        self.noise.event(event, definitions);
        self.profile.event(event);
        self.memory.event(event, definitions);
    }

    /// Adds the sums of one shard of a file, which has its own ids and clock.
    pub fn absorb(&mut self, shard: Self, ids: &Translation, shift: &ClockShift, definitions: &Definitions) {
        self.usage.absorb(shard.usage, ids, shift, definitions);
        self.tallies.absorb(shard.tallies, ids);
        self.devices.absorb(shard.devices, ids, shift);
        self.profile.absorb(shard.profile, ids);
        self.counters.absorb(shard.counters, ids);
        self.memory.absorb(shard.memory, ids, shift);
        self.files.absorb(shard.files, ids);
        self.noise.absorb(shard.noise, ids);
        self.stops.absorb(shard.stops, ids, shift);
        add(&mut self.lost_events, shard.lost_events);
        add(&mut self.unexplained_waits, shard.unexplained_waits);
    }

    /// Moves the sums of the threads and processes that `plan` folds to their aggregates.
    pub fn fold(&mut self, plan: &Plan, definitions: &Definitions) {
        self.usage.fold(plan, definitions);
        self.tallies.fold(&plan.folding);
        self.devices.fold(&plan.folding);
        self.profile.fold(&plan.folding);
        self.counters.fold(&plan.folding);
        self.memory.fold(&plan.folding);
        self.files.fold(&plan.folding);
        self.noise.fold(&plan.folding);
        self.stops.fold(&plan.folding);
        self.folded.threads += plan.counts.threads;
        self.folded.processes += plan.counts.processes;
        self.folded.bystanders += plan.counts.bystanders;
    }
}
