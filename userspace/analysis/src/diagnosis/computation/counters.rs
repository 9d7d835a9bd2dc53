//! Adds up the samples of counters: by function and region, and page faults by call path.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use weft_model::CounterSample;
use weft_proto::*;

use crate::diagnosis::folded::{rekey, renamed};
use crate::diagnosis::paths::Paths;
use crate::diagnosis::tallies::add;
use crate::summary::{Counts, FaultRow, Site};

const MAX_FAULT_PATHS: usize = 100;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Counters {
    /// By thread, counter, stack and the body of the region.
    counts: FxHashMap<(ThreadId, NameId, StackId, FrameId), u64>,
}

impl Counters {
    pub fn sample(&mut self, CounterSample { sample, counter, count }: &CounterSample) {
        add(self.counts.entry((sample.thread, *counter, sample.stack, sample.region)).or_default(), *count);
    }

    /// Adds those of a shard, whose threads no other has.
    pub fn absorb(&mut self, shard: Self, ids: &Translation) {
        let rename =
            |(thread, name, stack, body)| (ids.id(thread), ids.id(name), ids.id(stack), ids.id(body));
        self.counts.extend(renamed(shard.counts, rename));
    }

    pub fn fold(&mut self, folding: &Folding) {
        rekey(
            &mut self.counts,
            |(thread, name, stack, body)| (folding.thread(thread), name, stack, body),
            add,
        );
    }

    /// The counts by what `key` makes of a thread, a stack and a region. It is called in a fixed order.
    pub fn by<K: Ord>(
        &self,
        definitions: &Definitions,
        mut key: impl FnMut(ThreadId, StackId, FrameId) -> K,
    ) -> BTreeMap<K, Counts> {
        let mut sums: BTreeMap<K, Counts> = BTreeMap::new();
        for (&(thread, name, stack, body), &count) in BTreeMap::from_iter(&self.counts) {
            let counts = &mut sums.entry(key(thread, stack, body)).or_default().0;
            add(counts.entry(definitions.names[name].text.clone()).or_default(), count);
        }
        sums
    }

    pub fn totals(&self, definitions: &Definitions) -> Counts {
        let mut totals = Counts::default();
        self.by(definitions, |thread, _, _| thread).values().for_each(|counts| totals.add(counts));
        totals
    }

    /// The page faults by the program's own call path, most first.
    pub fn page_faults(&self, paths: &mut Paths) -> Vec<FaultRow> {
        let definitions = paths.definitions;
        let path_of = |_, stack, _| paths.own_path(stack);
        let row = |(path, counts): (Vec<Site>, Counts)| {
            let count = *counts.0.get(PAGE_FAULTS)?;
            Some(FaultRow { site: path.first().cloned(), path, count })
        };
        let mut rows = Vec::from_iter(self.by(definitions, path_of).into_iter().filter_map(row));
        rows.sort_by_key(|row| Reverse(row.count));
        rows.truncate(MAX_FAULT_PATHS);
        rows
    }
}
