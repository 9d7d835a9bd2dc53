//! Makes a report of the sums and the delays. An [`Analyser`] gathers both from a live model, in one pass.

use weft_model::*;
use weft_proto::*;

use super::activity::{Activity, ratio};
use super::delays::{Delays, may_synchronise};
use super::efficiency::efficiency;
use super::eviction::Plan;
use super::findings::{Evidence, Rules};
use super::naming::{Cost, Namer};
use super::profile::Paths;
use super::rows::Tables;
use super::sums::Sums;
use super::usage::{ThreadUsage, Worker, starts_run};
use crate::summary::{Quality, Report};

/// The sums behind a [`Report`]. Their size follows the program's structure, not its run time.
///
/// Give it each event through [`Self::event`], and make it the observer of a model of the same events.
#[derive(Default)]
pub struct Analyser {
    pub(crate) sums: Sums,
    delays: Delays,
}

impl Observer for Analyser {
    #[inline]
    fn call(&mut self, call: &Call, definitions: &Definitions) {
        self.sums.call(call, definitions);
        let function = &definitions.functions[call.origin.function];
        if may_synchronise(function.role()) {
            self.delays.track(call.origin.thread).synced(call.exit);
        }
        if starts_run(function) {
            self.delays.track(call.origin.thread).restart(call.exit);
        }
    }

    fn counted(&mut self, counted: &Counted, definitions: &Definitions) {
        self.sums.counted(counted, definitions);
    }

    fn polls(&mut self, polls: &Polls, definitions: &Definitions) {
        self.sums.polls(polls, definitions);
    }

    #[inline]
    fn message(&mut self, message: &Message, definitions: &Definitions) {
        self.sums.message(message, definitions);
    }

    fn collective(&mut self, collective: &Collective, _: &Definitions) {
        self.delays.collective(collective);
    }

    fn region(&mut self, region: &Region, definitions: &Definitions) {
        self.sums.region(region, definitions);
    }

    fn command(&mut self, command: &Command, definitions: &Definitions) {
        self.delays.command(command, definitions);
        self.sums.command(command, definitions);
    }

    #[inline]
    fn meeting(&mut self, sync: &SyncInterval, _: &Definitions) {
        self.delays.meeting(sync);
    }

    #[inline]
    fn wait(&mut self, wait: &Wait, definitions: &Definitions) {
        if let Some(wait) = self.sums.usage.wait(wait, definitions) {
            self.delays.wait(&wait, definitions);
        }
    }

    #[inline]
    fn slice(&mut self, slice: &Slice, definitions: &Definitions) {
        self.sums.slice(slice, definitions);
        self.delays.track(slice.thread).slice(
            slice.from,
            slice.to,
            Activity::of(slice, definitions).key(),
            slice.paused,
        );
    }

    fn sample(&mut self, sample: &Sample, definitions: &Definitions) {
        self.sums.sample(sample, definitions);
        if !sample.paused && matches!(sample.scope, Scope::Code { .. }) {
            self.delays.track(sample.thread).sample(sample.time, sample.stack);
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
}

impl Analyser {
    /// Takes what the model does not pass on.
    #[inline]
    pub fn event(&mut self, event: &Event, definitions: &Definitions) {
        if Sums::wants(&event.kind) {
            self.sums.event(event, definitions);
        }
    }

    /// Frees the recent past of a thread that can cause no further wait.
    pub(crate) fn forget_history(&mut self, thread: ThreadId) {
        self.delays.track(thread).forget_history();
    }

    /// Moves the sums of the threads and processes that `plan` folds to their aggregates.
    pub(crate) fn fold(&mut self, plan: &Plan, definitions: &Definitions) {
        self.sums.fold(plan, definitions);
        self.delays.fold(&plan.folding);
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
        let setting = Setting { definitions, span, rules, unmatched_collectives, trace: None };
        let mut namer = Namer::new(&self.sums, &self.delays, Paths::new(definitions));
        report(&self.sums, &self.delays, &setting, &mut namer).0
    }
}

/// The report, and for each finding what removing its causes would take from whom.
pub(crate) fn report(
    sums: &Sums,
    delays: &Delays,
    setting: &Setting,
    namer: &mut Namer,
) -> (Report, Vec<Vec<Cost>>) {
    let Setting { definitions, span, unmatched_collectives, .. } = *setting;
    let selects = |process| setting.trace.is_none_or(|trace| trace.selects(process));
    let (tables, mut workers) = (Tables::new(sums, definitions, span), sums.usage.workers());
    let run_ns = |workers: &[Worker]| workers.iter().map(|worker| worker.elapsed_ns).max();
    let ((messages, unmatched_messages), (functions, call_tree)) =
        (tables.messages(selects), sums.profile.tables(&mut namer.paths));
    let mut quality = Quality {
        lost_events: sums.lost_events,
        unmatched_messages,
        unmatched_collectives,
        ..Default::default()
    };
    quality.assess(span, definitions);
    quality.assess_overhead(&sums.usage, definitions);
    quality.notes.extend(sums.folded.notes());
    setting.trace.into_iter().for_each(|trace| quality.assess_files(trace));
    let analysed_ns = run_ns(&workers).unwrap_or(span.1 - span.0);
    let mut report = Report {
        schema: 1,
        duration_ns: span.1 - span.0,
        analysed_ns,
        command: definitions.hosts.iter().next().map(|(_, host)| host.command.clone()).unwrap_or_default(),
        quality,
        efficiency: efficiency(&sums.usage, &workers, analysed_ns, definitions),
        processes: tables.processes(&workers, selects),
        calls: tables.calls(),
        messages,
        regions: tables.regions(),
        device_commands: tables.commands(),
        devices: tables.devices(),
        functions,
        call_tree,
        noise: sums.noise.rows(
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
        let active = |thread: &ThreadUsage| thread.on_cpu_ns + thread.runnable_ns;
        let most = sums.usage.threads.iter().map(active).max().unwrap_or(0);
        workers = sums.usage.group(|_, thread| active(thread) >= most / 4);
    }
    let cuts =
        Evidence::new(sums, delays, &workers, &report, definitions).judge(&mut report, setting.rules, namer);
    (report, cuts)
}
