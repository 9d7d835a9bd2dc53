//! What each rank, thread and device was doing at each moment: computing, waiting, transferring and so on.
//!
//! The times come from the threads' timelines, with the matched waits laid over them. Computation is named by the
//! nearest stack sample in the same stretch of code, so its split among functions is an estimate.

mod intervals;
mod overview;
mod prune;
mod rows;
mod state;
mod summary;
#[cfg(test)]
mod tests;
mod tree;
mod walk;

use weft_model::Message;
use weft_proto::Trace;

pub(crate) use self::intervals::{IntervalLog, IntervalWriter};
pub use self::overview::{Node, Overview, OverviewRow};
pub use self::state::Category;
use self::state::{Reason, State};
pub use self::summary::{Span, SummaryRow};
pub use self::tree::WAITING_FOR_A_CPU;
use crate::diagnosis::ending::stuck_calls;
use crate::diagnosis::jobs::Jobs;
use crate::diagnosis::profile::Profile;
use crate::digest::Digests;
use crate::pipeline::{self, Goal, Matched};
use crate::replay::Recording;
use crate::{Error, units};

/// The states of a trace's working threads and of their devices.
pub struct States<'a> {
    trace: &'a Trace,
    recording: Recording<'a>,
    intervals: IntervalLog,
    profile: Profile,
    jobs: Jobs,
}

impl<'a> States<'a> {
    /// Reads the selected part of `trace`, whose clocks are aligned, and shows `on_message` every message.
    pub fn of(trace: &'a Trace, mut on_message: impl FnMut(&Message)) -> Result<Self, Error> {
        let (digests, mut intervals) = (Digests::of(trace, false, &mut |_, _| {})?, IntervalLog::default());
        let Matched { sums, timelines, log, .. } =
            pipeline::run(trace, digests, Goal::Replay(&mut on_message, Some(&mut intervals)))?;
        for (thread, call) in stuck_calls(&sums, trace.definitions()) {
            let state = State::Waiting {
                reason: Reason::Unfinished,
                function: call.function,
                stack: call.stack,
                is_broken: false,
            };
            intervals.add_to_thread(thread, (call.from, call.to), state);
        }
        let jobs = Jobs::of(&sums.usage, trace.span(), trace.definitions());
        let recording = Recording::new(log, timelines, &jobs, trace)?;
        Ok(Self { trace, recording, intervals, profile: sums.profile, jobs })
    }

    /// The same run's dependency graph.
    pub fn recording(&self) -> &Recording<'a> {
        &self.recording
    }

    /// What a reader of the states must know, as sentences.
    pub fn caveats(&self) -> Vec<String> {
        let (trace, mut caveats) = (self.trace, Vec::new());
        if trace.span() != trace.whole_span() {
            let [from, to, whole] = [trace.span().0, trace.span().1, trace.whole_span().1]
                .map(|time| units::duration(time.saturating_sub(trace.whole_span().0)));
            caveats.push(format!("This is the part from {from} to {to} of a recording of {whole}."));
        }
        if !trace.selects_all_processes() {
            caveats
                .push("Some processes are left out. A wait for a rank among them shows as transfer.".into());
        }
        caveats
    }

    /// Whether every block of the temporary files could be read.
    fn check(&self) -> Result<(), Error> {
        Ok(self.recording.timelines().check().and(self.intervals.check())?)
    }
}
