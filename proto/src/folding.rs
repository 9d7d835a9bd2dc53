//! Replaces ended threads and processes by aggregates, in the definitions of a running recording.

use rustc_hash::FxHashMap;

use crate::definitions::Definitions;
use crate::ids::{ProcessId, ThreadId};
use crate::schema::Thinning;

/// Ended threads and processes, each with the aggregate that takes over its totals.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Folding {
    pub threads: FxHashMap<ThreadId, ThreadId>,
    pub processes: FxHashMap<ProcessId, ProcessId>,
}

impl Folding {
    /// The thread that stands for `id` afterwards.
    pub fn thread(&self, id: ThreadId) -> ThreadId {
        self.threads.get(&id).copied().unwrap_or(id)
    }

    /// The process that stands for `id` afterwards.
    pub fn process(&self, id: ProcessId) -> ProcessId {
        self.processes.get(&id).copied().unwrap_or(id)
    }

    /// Removes the folded definitions, and makes those that name them name their aggregates.
    pub(crate) fn apply(&self, definitions: &mut Definitions) {
        self.threads.keys().for_each(|id| _ = definitions.threads.remove(id.0));
        if self.processes.is_empty() {
            return;
        }
        for (id, aggregate) in &self.processes {
            let folded = definitions.processes.remove(id.0);
            let apis = &mut definitions.processes.rows[aggregate.index()].untraced_apis;
            apis.extend(folded.untraced_apis);
            apis.sort();
            apis.dedup();
        }
        let rename = |process: &mut u32| *process = self.process(ProcessId(*process)).0;
        definitions.processes.rows.iter_mut().for_each(|process| rename(&mut process.parent));
        definitions.queues.rows.iter_mut().for_each(|queue| rename(&mut queue.process));
        definitions.notices.iter_mut().for_each(|notice| rename(&mut notice.process));
        definitions.unrecorded.iter_mut().for_each(|thread| rename(&mut thread.process));
        self.merge_thinnings(&mut definitions.thinnings);
    }

    /// An aggregate gets one span for each kind of thinning, with the sum of the estimated calls.
    fn merge_thinnings(&self, thinnings: &mut Vec<Thinning>) {
        let is_folded = |thinning: &mut Thinning| self.processes.contains_key(&thinning.process_id());
        for mut thinning in thinnings.extract_if(.., is_folded).collect::<Vec<_>>() {
            thinning.process = self.process(thinning.process_id()).0;
            let Some(merged) = thinnings.iter_mut().find(|other| is_alike(other, &thinning)) else {
                thinnings.push(thinning);
                continue;
            };
            let is_open = merged.to_ns == 0 || thinning.to_ns == 0;
            merged.from_ns = merged.from_ns.min(thinning.from_ns);
            merged.to_ns = if is_open { 0 } else { merged.to_ns.max(thinning.to_ns) };
            for (sum, calls) in merged.estimated_calls.iter_mut().zip(thinning.estimated_calls) {
                *sum = sum.saturating_add(calls);
            }
        }
    }
}

fn is_alike(a: &Thinning, b: &Thinning) -> bool {
    (a.process, a.sampled, a.estimated_calls.len()) == (b.process, b.sampled, b.estimated_calls.len())
        && (&a.functions, &a.name, &a.reason) == (&b.functions, &b.name, &b.reason)
}
