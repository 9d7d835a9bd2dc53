//! Opens the counters that were asked for, and says which of them the machine lacks or had to share.

use weft_proto::ProcessId;

use super::Session;
use crate::recording::Recording;
use crate::sources::perf::{Counter, CounterSource, Refusal};
use crate::sources::{Pause, Source, Sources};
use crate::{Options, Target};

/// Below this share of the time, the user is told that a counter's figures are scaled.
const WHOLE: f64 = 0.98;

/// Opens those of `options` that are not open, and that of page faults if it is `wanted`.
fn open(options: &Options, recording: &mut Recording, sources: &mut Sources, wanted: bool) {
    // Without BPF, each thread that is already running would take a descriptor for each CPU.
    let is_cheap = sources.kernel.is_some() || matches!(options.target, Target::Launch(_));
    let unasked =
        (wanted && is_cheap && options.rate > 0 && sources.perf.is_some()).then(Counter::page_faults);
    let mut refused = Vec::new();
    for counter in options.counters.iter().chain(&unasked) {
        if recording.counters.iter().any(|name| name == counter.name()) {
            continue;
        }
        let filter = sources
            .kernel
            .as_ref()
            .map(|it| if counter.is_page_faults() { it.sample_filter() } else { it.counter_filter() });
        let rate = if options.rate > 0 { options.rate } else { Options::RATE };
        let opened = CounterSource::open(
            counter.clone(),
            recording.counters.len() as u16,
            &recording.host.cpus,
            rate,
            filter,
        );
        recording.counters.push(counter.name().into());
        match opened {
            Ok(source) => sources.counters.push(source),
            Err(refusal) if options.counters.contains(counter) => refused.push((counter.name(), refusal)),
            Err(_) => {}
        }
    }
    for alike in refused.chunk_by(|a, b| a.1.explain() == b.1.explain()) {
        note_missing(recording, &Vec::from_iter(alike.iter().map(|it| it.0)).join(", "), &alike[0].1);
    }
}

/// Says that the recording goes on without the counters `names`.
pub(crate) fn note_missing(recording: &mut Recording, names: &str, refusal: &Refusal) {
    let (cause, fix) = refusal.explain();
    recording.out.notice(ProcessId::NONE, format!("No counts of {names}: {cause}. {fix}"));
}

impl Session {
    pub(super) fn open_counters(&mut self) {
        open(&self.options, &mut self.recording, &mut self.sources, self.has_subject);
    }

    /// Samples cost every process, so they are taken only while there is one that they may be kept of.
    pub(super) fn follow_subjects(&mut self) {
        let has_subject =
            self.table.details.names_any() || self.table.processes.values().any(|it| it.is_detailed);
        self.budget.set_subject(has_subject);
        if std::mem::replace(&mut self.has_subject, has_subject) != has_subject {
            let open = self.sources.counters.len();
            self.open_counters();
            // A buffer that has no alarm is still read in each round.
            let _ =
                self.control.watch(self.sources.counters[open..].iter().flat_map(Source::alarms).collect());
            self.sources.pause_sampling(Pause::NoSubject, !has_subject);
        }
    }

    pub(super) fn close_counters(&mut self) {
        for source in
            std::mem::take(&mut self.sources.counters).iter().filter(|it| it.share_counted() < WHOLE)
        {
            let (name, percent) = (source.counter.name(), 100.0 * source.share_counted());
            let text = format!(
                "{name} had the hardware for {percent:.0}% of the time, so its counts are scaled. Name fewer counters to avoid that."
            );
            self.recording.out.notice(ProcessId::NONE, text);
        }
    }
}
