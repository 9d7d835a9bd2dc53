//! Moves sums to other keys: from ended threads to their aggregates, or from one file's ids to a trace's.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use crate::units;

/// Moves each entry whose key `rename` changes to its new key, where `merge` adds it to what is there.
pub(crate) fn rekey<K: Copy + Eq + Hash, V: Default>(
    map: &mut FxHashMap<K, V>,
    rename: impl Fn(K) -> K,
    mut merge: impl FnMut(&mut V, V),
) {
    for (key, value) in map.extract_if(|&key, _| rename(key) != key).collect::<Vec<_>>() {
        merge(map.entry(rename(key)).or_default(), value);
    }
}

/// Adds each entry of `more` to the one with its key in `sums`.
pub(crate) fn merge_maps<K: Eq + Hash, V: Default>(
    sums: &mut FxHashMap<K, V>,
    more: FxHashMap<K, V>,
    merge: impl Fn(&mut V, V),
) {
    more.into_iter().for_each(|(key, value)| merge(sums.entry(key).or_default(), value));
}

/// `map` with each key renamed. No two keys get one name.
pub(crate) fn renamed<K: Eq + Hash, V>(map: FxHashMap<K, V>, rename: impl Fn(K) -> K) -> FxHashMap<K, V> {
    map.into_iter().map(|(key, value)| (rename(key), value)).collect()
}

pub(crate) fn add_pair(sums: &mut (u64, u64), more: (u64, u64)) {
    *sums = (sums.0.saturating_add(more.0), sums.1.saturating_add(more.1));
}

/// How many threads and processes have lost their own rows.
#[derive(Clone, Copy, Default)]
pub(crate) struct FoldCounts {
    /// Without those that went with their processes.
    pub threads: u64,
    pub processes: u64,
    /// Processes that only took a CPU.
    pub bystanders: u64,
}

impl FoldCounts {
    /// What the report says about them.
    pub fn notes(self) -> impl Iterator<Item = String> {
        let notes = [
            (self.threads, "ended threads are merged into one for each process, with tid 0"),
            (self.processes, "ended processes are merged by name, rank and exit status, in rows with pid 0"),
            (self.bystanders, "ended processes of other programs are merged by name"),
        ];
        let applying = notes.into_iter().filter(|(count, _)| *count > 0);
        applying.map(|(count, text)| format!("{} {text}. Totals include them.", units::count(count)))
    }
}
