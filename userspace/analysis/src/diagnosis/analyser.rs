//! Gathers the sums and the delays from a live model, in one pass.

use weft_model::*;
use weft_proto::*;

use super::activity::Activity;
use super::delays::{Delays, may_synchronise};
use super::draft::Sources;
use super::eviction::Plan;
use super::findings::Rules;
use super::naming::Namer;
use super::sums::Sums;
use super::usage::starts_run;
use super::work::Work;
use crate::summary::Report;

/// The sums behind a [`Report`]. Their size follows the program's structure, not its run time.
///
/// Give it each event through [`Self::event`], and make it the observer of a model of the same events.
#[derive(Default)]
pub struct Analyser {
    pub(crate) sums: Sums,
    delays: Delays,
    work: Work,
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
            let process = definitions.process_of(call.origin.thread);
            self.work.restart(|thread| definitions.process_of(thread) == process);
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
        let Slice { thread, from, to, paused, .. } = *slice;
        let activity = Activity::of(slice, definitions).key();
        self.delays.track(thread).slice(from, to, activity, paused);
        if !paused && self.sums.usage.phase(definitions.process_of(thread)).ended.is_none() {
            self.work.add(thread, activity, to - from);
        }
    }

    fn sleep(&mut self, sleep: &Sleep, definitions: &Definitions) {
        self.sums.sleep(sleep, definitions);
        if sleep.is_for_thread() && self.sums.usage.is_analysed(sleep, definitions) {
            self.delays.sleep(sleep);
        }
    }

    fn access(&mut self, access: &FileAccess, definitions: &Definitions) {
        self.sums.access(access, definitions);
    }

    fn unexplained(&mut self, origin: &Origin, definitions: &Definitions) {
        self.sums.unexplained(origin, definitions);
    }

    fn counter(&mut self, counter: &CounterSample, definitions: &Definitions) {
        self.sums.counter(counter, definitions);
    }

    fn sample(&mut self, sample: &Sample, definitions: &Definitions) {
        self.sums.sample(sample, definitions);
        if !sample.paused && matches!(sample.scope, Scope::Code { .. }) {
            self.delays.track(sample.thread).sample(sample.time, sample.stack);
        }
    }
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
        self.work.fold(&plan.folding);
    }

    /// The report of the events from `from` to `now`. It lacks what takes a replay: findings' gains, the critical
    /// path, and the split of communication efficiency. Its actions' gains are estimates.
    pub fn snapshot(
        &self,
        model: &Model,
        definitions: &Definitions,
        from: Nanos,
        now: Nanos,
        rules: &Rules,
    ) -> Report {
        let (Self { sums, delays, work }, span) = (self, (from, now.max(from)));
        let unmatched = &Unmatched { collectives: model.unmatched_collectives(), open: Vec::new() };
        let sources = Sources { sums, delays, work, unmatched, definitions, span, trace: None };
        sources.draft(rules, &mut Namer::new(sums, delays, definitions)).finish(std::iter::repeat(None))
    }
}
