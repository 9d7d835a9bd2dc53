//! Shares independent jobs among the cores.

use std::num::NonZero;
use std::sync::Mutex;
use std::thread;

pub(crate) fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

pub(crate) fn joined<T>(thread: thread::ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The result of `work` for each number below `count`, from at most `threads` threads.
pub(crate) fn map<T: Send>(count: usize, threads: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let waiting = Mutex::new(0..count);
    let take_turns =
        || Vec::from_iter(std::iter::from_fn(|| waiting.lock().ok()?.next()).map(|job| (job, work(job))));
    let mut results = thread::scope(|scope| {
        // If a thread cannot start, the others do its share.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, take_turns).ok();
        let others: Vec<_> = (1..threads.min(count)).filter_map(spawn).collect();
        let mut results = take_turns();
        results.extend(others.into_iter().flat_map(joined));
        results
    });
    results.sort_unstable_by_key(|(job, _)| *job);
    results.into_iter().map(|(_, result)| result).collect()
}
