//! Gathers a model's results, and makes a report of them at any moment.

use weft_model::*;
use weft_proto::*;

use crate::activity::ratio;
use crate::delays::Delays;
use crate::devices::Devices;
use crate::efficiency::efficiency;
use crate::eviction::Plan;
use crate::findings::{Evidence, Rules};
use crate::folded::FoldCounts;
use crate::naming::{Cost, Namer};
use crate::noise::Noise;
use crate::profile::{Paths, Profile};
use crate::rows::Tables;
use crate::summary::{Quality, Report};
use crate::tallies::{Tallies, add};
use crate::usage::Usage;

/// The sums behind a [`Report`]. Their size follows the program's structure, not its run time.
///
/// Give it each event through [`Self::event`], and make it the observer of a model of the same events.
#[derive(Default)]
pub struct Analyser {
    pub(crate) usage: Usage,
    pub(crate) tallies: Tallies,
    pub(crate) devices: Devices,
    pub(crate) delays: Delays,
    pub(crate) profile: Profile,
    noise: Noise,
    lost_events: u64,
    folded: FoldCounts,
}

impl Observer for Analyser {
    #[inline]
    fn call(&mut self, call: &Call, definitions: &Definitions) {
        self.delays.call(call, definitions);
        if self.usage.call(call, definitions) {
            self.delays.restart(call.origin.thread, call.exit);
        }
        if !call.paused {
            self.tallies.call(call, definitions);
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
        if !polls.paused {
            self.tallies.polls(polls, definitions);
        }
    }

    #[inline]
    fn message(&mut self, message: &Message, definitions: &Definitions) {
        if !message.paused {
            self.tallies.message(message, definitions);
        }
    }

    fn collective(&mut self, collective: &Collective, _: &Definitions) {
        self.delays.collective(collective);
    }

    fn region(&mut self, region: &Region, definitions: &Definitions) {
        region.members.iter().for_each(|member| self.usage.thread(member.thread, definitions).works = true);
        if !region.paused {
            self.tallies.region(region, definitions);
        }
    }

    fn command(&mut self, command: &Command, definitions: &Definitions) {
        self.delays.command(command, definitions);
        if !command.paused {
            let host_ns =
                self.usage.thread(command.origin.thread, definitions).analysed.time[Api::Unknown as usize];
            self.devices.command(command, host_ns, definitions);
        }
    }

    #[inline]
    fn meeting(&mut self, meeting: &Meeting, _: &Definitions) {
        self.delays.meeting(meeting);
    }

    #[inline]
    fn wait(&mut self, wait: &Wait, definitions: &Definitions) {
        if let Some(wait) = self.usage.wait(wait, definitions) {
            self.delays.wait(&wait, definitions);
        }
    }

    #[inline]
    fn slice(&mut self, slice: &Slice, definitions: &Definitions) {
        self.usage.slice(slice, definitions);
        self.delays.slice(slice, definitions);
    }

    fn sample(&mut self, sample: &Sample, _: &Definitions) {
        if !sample.paused {
            self.profile.sample(sample);
            self.delays.sample(sample);
        }
    }
}

/// What a report needs besides the sums.
pub(crate) struct Setting<'a> {
    pub definitions: &'a Definitions,
    pub span: (Nanos, Nanos),
    pub rules: &'a Rules,
    pub unmatched_collectives: u64,
    pub trace: Option<&'a Trace>,
    /// What an ideal network would save.
    pub network_ns: Option<Nanos>,
}

impl Analyser {
    /// Whether a thread had enough page faults to explain `samples` in the kernel. The way into and out of
    /// a system call looks the same.
    pub(crate) fn faults_explain(&self, thread: ThreadId, samples: u64, definitions: &Definitions) -> bool {
        const SLOW_FAULT_NS: Nanos = 5_000;
        let faults = self
            .usage
            .threads
            .get(thread.index())
            .map_or(0, |thread| thread.minor_faults.max(thread.major_faults));
        faults.saturating_mul(SLOW_FAULT_NS)
            >= samples.saturating_mul(crate::profile::sample_period(thread, definitions))
    }

    /// Whether [`Self::event`] does anything with such an event.
    #[inline]
    pub(crate) fn wants(kind: &Kind) -> bool {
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
        )
    }

    /// Takes what the model does not pass on.
    #[inline]
    pub fn event(&mut self, event: &Event, definitions: &Definitions) {
        if Self::wants(&event.kind) {
            if let Kind::Lost { count, .. } = event.kind {
                add(&mut self.lost_events, count);
            }
            self.usage.event(event, definitions);
            self.noise.event(event, definitions);
            self.profile.event(event);
        }
    }

    /// Moves the sums of the threads and processes that `plan` folds to their aggregates.
    pub(crate) fn fold(&mut self, plan: &Plan, definitions: &Definitions) {
        self.usage.fold(plan, definitions);
        self.tallies.fold(&plan.folding);
        self.devices.fold(&plan.folding);
        self.delays.fold(&plan.folding);
        self.profile.fold(&plan.folding);
        self.noise.fold(&plan.folding);
        self.folded.threads += plan.counts.threads;
        self.folded.processes += plan.counts.processes;
        self.folded.bystanders += plan.counts.bystanders;
    }

    /// The report of the events from `from` to `now`. It lacks what takes a replay: gains, the critical
    /// path, and the split of communication efficiency.
    pub fn snapshot(
        &self,
        model: &Model,
        definitions: &Definitions,
        from: Nanos,
        now: Nanos,
        rules: &Rules,
    ) -> Report {
        let (span, unmatched_collectives) = ((from, now.max(from)), model.unmatched_collectives());
        let setting =
            Setting { definitions, span, rules, unmatched_collectives, trace: None, network_ns: None };
        self.report(&setting, &mut Namer::new(self, Paths::new(definitions))).0
    }

    /// The report, and for each finding what removing its causes would take from whom.
    pub(crate) fn report(&self, setting: &Setting, namer: &mut Namer) -> (Report, Vec<Vec<Cost>>) {
        let Setting { definitions, span, unmatched_collectives, .. } = *setting;
        let selects = |process| setting.trace.is_none_or(|trace| trace.selects(process));
        let (tables, mut workers) = (Tables::new(self, definitions, span), self.usage.workers());
        let run_ns = |workers: &[crate::usage::Worker]| workers.iter().map(|worker| worker.elapsed_ns).max();
        let ((messages, unmatched_messages), (functions, call_tree)) =
            (tables.messages(selects), self.profile.tables(&mut namer.paths));
        let mut quality = Quality {
            lost_events: self.lost_events,
            unmatched_messages,
            unmatched_collectives,
            ..Default::default()
        };
        quality.assess(span, definitions);
        quality.assess_overhead(&self.usage, definitions);
        quality.notes.extend(self.folded.notes());
        setting.trace.into_iter().for_each(|trace| quality.assess_files(trace));
        let analysed_ns = run_ns(&workers).unwrap_or(span.1 - span.0);
        let mut report = Report {
            schema: 1,
            duration_ns: span.1 - span.0,
            analysed_ns,
            command: definitions
                .hosts
                .iter()
                .next()
                .map(|(_, host)| host.command.clone())
                .unwrap_or_default(),
            quality,
            efficiency: efficiency(&self.usage, &workers, analysed_ns, setting.network_ns, definitions),
            processes: tables.processes(&workers, selects),
            calls: tables.calls(),
            messages,
            regions: tables.regions(),
            device_commands: tables.commands(),
            devices: tables.devices(),
            functions,
            call_tree,
            noise: self.noise.rows(
                |process| workers.binary_search_by_key(&process, |worker| worker.process).is_ok(),
                definitions,
            ),
            ..Default::default()
        };
        report.quality.note_counted(&report.calls);
        if !report.devices.is_empty() && workers.iter().all(|worker| worker.hidden_ns == 0) {
            let shares = report.devices.iter().map(|device| ratio(device.busy_ns, analysed_ns).min(1.0));
            report.efficiency.device = Some(shares.sum::<f64>() / report.devices.len() as f64);
        }
        if workers.is_empty() && definitions.hosts.iter().all(|(_, host)| host.mode() != Mode::All) {
            // A program that uses none of the traced APIs can still lose time to the system.
            let active = |thread: &crate::usage::ThreadUsage| thread.on_cpu_ns + thread.runnable_ns;
            let most = self.usage.threads.iter().map(active).max().unwrap_or(0);
            workers = self.usage.group(|_, thread| active(thread) >= most / 4);
        }
        let cuts =
            Evidence::new(self, &workers, &report, definitions).judge(&mut report, setting.rules, namer);
        (report, cuts)
    }
}
