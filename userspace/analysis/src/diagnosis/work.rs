//! How long each thread spent on each activity in the analysed run, which is what an action can change.

use weft_model::{FlatMap, grown};
use weft_proto::{Folding, Nanos, ThreadId};

use super::activity::{Activity, ActivityKey};
use super::tallies::add;
use crate::timeline::Timelines;

#[derive(Default)]
pub(crate) struct Work(Vec<FlatMap<ActivityKey, Nanos>>);

impl Work {
    pub fn of(timelines: &Timelines) -> Self {
        let mut work = Self::default();
        for strand in timelines.strands.iter().filter(|strand| strand.is_analysed()) {
            work.add(strand.thread, strand.activity.key(), strand.total_ns);
        }
        work
    }

    #[inline]
    pub fn add(&mut self, thread: ThreadId, activity: ActivityKey, ns: Nanos) {
        add(grown(&mut self.0, thread.index()).entry(activity), ns);
    }

    /// Forgets what the threads that are `chosen` did so far.
    pub fn restart(&mut self, chosen: impl Fn(ThreadId) -> bool) {
        let threads = (0..).map(ThreadId).zip(&mut self.0);
        threads.filter(|(id, _)| chosen(*id)).for_each(|(_, sums)| *sums = FlatMap::default());
    }

    pub fn fold(&mut self, folding: &Folding) {
        for (id, aggregate) in &folding.threads {
            let sums = std::mem::take(grown(&mut self.0, id.index()));
            grown(&mut self.0, aggregate.index()).absorb(sums, Some, add);
        }
        self.0.iter_mut().for_each(|sums| sums.rekey(|key| Some(key.activity().folded(folding).key()), add));
    }

    pub fn on(&self, thread: ThreadId, activity: Activity) -> f64 {
        self.0.get(thread.index()).and_then(|sums| sums.get(activity.key())).map_or(0.0, |&ns| ns as f64)
    }

    pub fn of_thread(&self, thread: ThreadId) -> impl Iterator<Item = (Activity, f64)> {
        let sums = self.0.get(thread.index()).into_iter().flat_map(FlatMap::iter);
        sums.map(|(key, &ns)| (key.activity(), ns as f64))
    }
}
