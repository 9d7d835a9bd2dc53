//! Finds what one-sided epochs and window locks wait for.
//!
//! A rank's next epoch with a peer cannot end before the peer has answered its last. So each step needs the peer's
//! latest answer, and nothing has to be counted.

use rustc_hash::FxHashMap;
use weft_proto::{CommId, WorldRank, step};

use crate::in_use::InUse;
use crate::output::{Dependency, Point, WaitKind};

/// One step of a rank on a window.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub window: CommId,
    pub rank: WorldRank,
    pub peer: WorldRank,
    /// One of [`step`].
    pub tag: i32,
    /// The entry of its call.
    pub entry: Point,
}

/// What has happened in one rank's part of a window.
#[derive(Default)]
struct Member {
    /// The peers of its open access and exposure epochs, and the calls that have named them.
    targets: (Point, Vec<WorldRank>),
    origins: (Point, Vec<WorldRank>),
    /// When each peer last posted to it, and last completed its access to it.
    posts: FxHashMap<WorldRank, Point>,
    completions: FxHashMap<WorldRank, Point>,
    /// Whether each peer's lock on it is exclusive.
    locks: FxHashMap<WorldRank, bool>,
    /// The last unlock that has begun, and the last that has ended: of any lock, and of an exclusive one.
    unlocking: [Point; 2],
    unlocked: [Point; 2],
}

#[derive(Default)]
pub(crate) struct Windows(FxHashMap<(CommId, WorldRank), Member>);

fn join((call, peers): &mut (Point, Vec<WorldRank>), step: &Step) {
    if std::mem::replace(call, step.entry) != step.entry {
        peers.clear();
    }
    peers.push(step.peer);
}

fn note_unlock(last: &mut [Point; 2], entry: Point, is_exclusive: bool) {
    last.iter_mut().take(1 + usize::from(is_exclusive)).for_each(|last| *last = entry);
}

impl Windows {
    fn member(&mut self, window: CommId, rank: WorldRank) -> &mut Member {
        self.0.entry((window, rank)).or_default()
    }

    /// Notes what `step` tells its peers.
    pub fn begin(&mut self, step: &Step) {
        let Step { window, rank, peer, entry, .. } = *step;
        match step.tag {
            step::POST => {
                join(&mut self.member(window, rank).origins, step);
                self.member(window, peer).posts.insert(rank, entry);
            }
            step::START => join(&mut self.member(window, rank).targets, step),
            step::COMPLETE => {
                for target in self.member(window, rank).targets.1.clone() {
                    self.member(window, target).completions.insert(rank, entry);
                }
            }
            step::LOCK_EXCLUSIVE | step::LOCK_SHARED => {
                self.member(window, peer).locks.insert(rank, step.tag == step::LOCK_EXCLUSIVE);
            }
            step::UNLOCK => {
                let target = self.member(window, peer);
                note_unlock(&mut target.unlocking, entry, target.locks.get(&rank) == Some(&true));
            }
            _ => {}
        }
    }

    /// Gives `depend` what the call of `step` has needed, now that it has ended.
    pub fn end(&mut self, step: &Step, mut depend: impl FnMut(Dependency)) {
        let Step { window, rank, peer, entry, .. } = *step;
        // No kind of wait is its own, so the report names these by their calls.
        let mut need = |met: Option<&Point>| {
            if let Some(&met) = met.filter(|met| met.thread.is_some() && met.thread != entry.thread) {
                depend(Dependency::on_thread(WaitKind::LateBroadcast, met, 0));
            }
        };
        let is_lock = matches!(step.tag, step::LOCK_EXCLUSIVE | step::LOCK_SHARED | step::UNLOCK);
        let member = self.member(window, if is_lock { peer } else { rank });
        match step.tag {
            // An MPI may put off waiting for a post, or taking a lock, until the epoch ends.
            step::START => need(member.posts.get(&peer)),
            step::COMPLETE => member.targets.1.iter().for_each(|target| need(member.posts.get(target))),
            step::WAIT => member.origins.1.iter().for_each(|origin| need(member.completions.get(origin))),
            step::LOCK_EXCLUSIVE | step::LOCK_SHARED => need(
                Some(&member.unlocking[usize::from(step.tag == step::LOCK_SHARED)])
                    .filter(|it| it.time > entry.time),
            ),
            step::UNLOCK => {
                let is_exclusive = member.locks.remove(&rank) == Some(true);
                need(Some(&member.unlocked[usize::from(!is_exclusive)]).filter(|it| it.time > entry.time));
                note_unlock(&mut member.unlocked, entry, is_exclusive);
            }
            _ => {}
        }
    }

    pub fn remove(&mut self, window: CommId) {
        self.0.retain(|key, _| key.0 != window);
    }

    /// Adds the threads that a later step may still need.
    pub fn mark(&self, used: &mut InUse) {
        for Member { posts, completions, unlocking, unlocked, .. } in self.0.values() {
            let points = posts.values().chain(completions.values()).chain(unlocking).chain(unlocked);
            used.threads.extend(points.map(|point| point.thread));
        }
    }
}
