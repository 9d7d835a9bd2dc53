//! Drives the graph, from a file or from a recording while it is made.

use prost::Message;
use weft_model::{Model, Observer, Status};
use weft_proto::schema::{Checkpoint, ChunkKind, End};
use weft_proto::{Chunk, Definitions, Event, Live, Nanos, ThreadId};

use super::merge::merge;
use super::tracker::Tracker;
use super::{CHECKPOINT, Graph};
use crate::diagnosis::eviction::{Eviction, evict_communicators};
use crate::summary::{CallNode, Report};
use crate::{Analyser, Rules};

/// How often the model releases what it holds. This follows the events' times and not their arrival, so
/// that a file gives the same graph as the recording that wrote it.
const TICK_NS: Nanos = 100_000_000;
/// A checkpoint's report keeps this many functions, and the call paths with at least this share of the
/// samples. A long run samples ever more of them.
const FUNCTIONS_KEPT: usize = 20;
const CALL_TREE_SHARE: u64 = 100;
/// It keeps this many threads, files and calls on files.
const ROWS_KEPT: usize = 100;

pub(super) struct Driver {
    model: Model,
    pub tracker: Tracker,
    next_tick: Nanos,
}

impl Driver {
    pub fn new(model: Model, start: Nanos) -> Self {
        Self { model, tracker: Tracker::default(), next_tick: start }
    }

    #[inline]
    pub fn push(&mut self, event: &Event, definitions: &Definitions, also: &mut impl Observer) {
        self.advance(event.time, definitions, also);
        self.tracker.push(event, definitions);
        self.model.push(event, definitions, &mut (&mut self.tracker, also));
    }

    #[inline]
    fn advance(&mut self, now: Nanos, definitions: &Definitions, also: &mut impl Observer) {
        if now >= self.next_tick {
            let tick = now - (now - self.next_tick) % TICK_NS;
            self.next_tick = tick.saturating_add(TICK_NS);
            self.model.advance(tick, definitions, &mut (&mut self.tracker, also));
        }
    }

    pub fn finish(&mut self, end: Nanos, definitions: &Definitions, also: &mut impl Observer) {
        self.model.finish(end, definitions, &mut (&mut self.tracker, also));
    }
}

/// The graph and the report of a recording, kept up to date in bounded memory as its chunks come.
pub struct Online {
    live: Live,
    driver: Driver,
    analyser: Analyser,
    rules: Rules,
    eviction: Eviction,
    folded_threads: Vec<ThreadId>,
    start: Option<Nanos>,
    now: Nanos,
}

impl Default for Online {
    fn default() -> Self {
        let (live, analyser, rules, eviction, folded_threads) = Default::default();
        Self {
            live,
            driver: Driver::new(Model::live(0), 0),
            analyser,
            rules,
            eviction,
            folded_threads,
            start: None,
            now: 0,
        }
    }
}

impl Online {
    /// Takes the recording's next chunk.
    pub fn push(&mut self, chunk: Chunk) {
        self.push_with(chunk, |_, _| {});
    }

    /// The same, and shows `watch` each event that this releases.
    pub fn push_with(&mut self, chunk: Chunk, mut watch: impl FnMut(&Event, &Definitions)) {
        let end = (chunk.header.kind() == ChunkKind::End).then(|| chunk.message::<End>().unwrap_or_default());
        let is_definition = matches!(chunk.header.kind(), ChunkKind::Start | ChunkKind::Definitions);
        let is_watermark = chunk.header.kind() == ChunkKind::Watermark;
        self.folded_threads.clear();
        self.live.push(chunk);
        if self.start.is_none() {
            // The host is defined anew once the recorder has attached.
            if is_definition {
                return;
            }
            let Some((_, host)) = self.live.definitions().hosts.iter().next() else { return };
            (self.start, self.now) = (Some(host.start_ns), host.start_ns);
            self.driver = Driver::new(Model::live(self.now), self.now);
        }
        while let Some(event) = self.live.next_event() {
            // A file's reader leaves these out too.
            if event.time >= self.start() {
                let definitions = self.live.definitions();
                self.now = self.now.max(event.time);
                self.analyser.event(&event, definitions);
                self.driver.push(&event, definitions, &mut self.analyser);
                watch(&event, definitions);
            }
        }
        self.now = self.now.max(end.map_or(self.live.watermark(), |end| end.end_ns));
        match end {
            Some(_) => self.driver.finish(self.now, self.live.definitions(), &mut self.analyser),
            None => self.driver.advance(self.now, self.live.definitions(), &mut self.analyser),
        }
        if is_watermark || end.is_some() {
            self.evict();
        }
    }

    /// Frees or folds what the recorder has announced as ended.
    fn evict(&mut self) {
        let Some(ended) = self.live.take_ended() else { return };
        let Driver { model, tracker, .. } = &mut self.driver;
        model.end_processes(&ended.processes, self.now, self.live.definitions());
        evict_communicators(&mut self.live, model);
        let used = model.in_use();
        let plan = self.eviction.plan(ended, &used, &self.analyser.sums.usage, &mut self.live);
        self.eviction.finished_threads(&used).for_each(|thread| self.analyser.forget_history(thread));
        if plan.folding.threads.is_empty() && plan.folding.processes.is_empty() {
            return;
        }
        tracker.fold(&plan.folding, self.live.definitions());
        self.analyser.fold(&plan, self.live.definitions());
        self.live.fold(&plan.folding);
        model.fold(&plan.folding, self.live.definitions());
        self.folded_threads.extend(plan.folding.threads.keys());
    }

    /// The ended threads that the last chunk removed from the definitions. New threads will get their ids.
    pub fn folded_threads(&self) -> &[ThreadId] {
        &self.folded_threads
    }

    /// When the recording began.
    pub fn start(&self) -> Nanos {
        self.start.unwrap_or(self.now)
    }

    /// The time that it has been followed to.
    pub fn now(&self) -> Nanos {
        self.now
    }

    /// The definitions so far.
    pub fn definitions(&self) -> &Definitions {
        self.live.definitions()
    }

    /// What each thread is doing now.
    pub fn status(&self) -> Vec<Status> {
        self.driver.model.status(self.definitions())
    }

    /// The graph so far.
    pub fn graph(&self) -> Graph {
        merge(&[self.state()], |_| true)
    }

    /// The report so far.
    pub fn report(&self) -> Report {
        self.analyser.snapshot(&self.driver.model, self.definitions(), self.start(), self.now, &self.rules)
    }

    /// The graph and the report so far, for a file that has no events to compute them from.
    pub fn checkpoints(&self) -> [Checkpoint; 2] {
        let mut report = self.report();
        prune(&mut report);
        let report = serde_json::to_vec(&report).unwrap_or_default();
        [(CHECKPOINT, self.state().encode_to_vec()), (crate::CHECKPOINT, report)]
            .map(|(name, state)| Checkpoint { name: name.into(), time_ns: self.now, state })
    }

    fn state(&self) -> super::state::State {
        self.driver.tracker.state(self.definitions(), self.now - self.start(), false)
    }
}

fn prune(report: &mut Report) {
    report.functions.truncate(FUNCTIONS_KEPT);
    report.threads.truncate(ROWS_KEPT);
    report.file_calls.truncate(ROWS_KEPT);
    if report.files.len() > ROWS_KEPT {
        report.quality.notes.push(format!(
            "The summary has the {ROWS_KEPT} files that took longest, of {}.",
            report.files.len()
        ));
        report.files.truncate(ROWS_KEPT);
    }
    [&mut report.call_tree, &mut report.off_cpu_tree].into_iter().for_each(prune_tree);
}

fn prune_tree(tree: &mut Vec<CallNode>) {
    let roots = tree.iter().filter(|node| node.parent.is_none());
    let least = roots.map(|node| node.total_ns).sum::<u64>() / CALL_TREE_SHARE;
    let mut new_index: Vec<Option<u32>> = Vec::new();
    for mut node in std::mem::take(tree) {
        let parent = node.parent.map(|parent| new_index.get(parent as usize).copied().flatten());
        let is_kept = node.total_ns >= least && parent != Some(None);
        new_index.push(is_kept.then_some(tree.len() as u32));
        if is_kept {
            node.parent = parent.flatten();
            tree.push(node);
        }
    }
}
