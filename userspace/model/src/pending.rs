//! A sync interval with all that its waits follow from.

use weft_proto::{Definitions, Nanos, ThreadId};

use crate::mpi_event::RENDEZVOUS_BYTES;
use crate::output::*;

/// A sync interval that may still gain dependencies. The first fields are those of a [`SyncInterval`].
#[derive(Default)]
#[allow(missing_docs)]
pub struct PendingSync {
    pub origin: Origin,
    pub from: Nanos,
    pub to: Nanos,
    pub paused: bool,
    pub needs: Vec<Dependency>,
    /// Broken stretches of waiting came before `from`: the first one's start, and their sum.
    pub earlier: (Nanos, Nanos),
    /// The bytes of its call, if that has been given without its waits, and is to be given once more if it has any.
    pub call_bytes: Option<u64>,
    /// How many dependencies are still to come.
    pub(crate) holds: u32,
}

impl PendingSync {
    /// Calls `found` with each wait. Waiting for messages comes first, so that a call which also
    /// completes sends is blamed on a late receiver only for the rest.
    #[inline(always)]
    fn waits(&self, mut found: impl FnMut(Wait)) {
        let Some(last) = latest(self.needs.iter()) else { return };
        let mut reached = 0;
        if self.needs.len() > 1
            && let Some(receive) = latest(self.needs.iter().filter(|need| need.kind <= WaitKind::WrongOrder))
        {
            if let Some(wait) = self.wait_for(receive, 0) {
                found(wait);
            }
            reached = receive.met.time.min(self.to);
        }
        if let Some(wait) = self.wait_for(last, reached) {
            found(wait);
        }
    }

    /// The wait for `need`, from the time `reached` on.
    #[inline(always)]
    fn wait_for(&self, &Dependency { kind, source, met, .. }: &Dependency, reached: Nanos) -> Option<Wait> {
        let to = met.time.min(self.to);
        let from = reached.max(self.from).min(to);
        let broken = if self.earlier.1 == 0 {
            0
        } else {
            self.earlier_ns(to).saturating_sub(self.earlier_ns(reached))
        };
        let ns = to - from + broken;
        (ns > 0).then_some(Wait { kind, origin: self.origin, from, to, ns, cause: met.thread, source })
    }

    /// How much of the broken stretches lies before `time`.
    #[inline(never)]
    fn earlier_ns(&self, time: Nanos) -> Nanos {
        match self.earlier {
            (since, _) if time <= since => 0,
            (_, broken) if time >= self.from => broken,
            (since, broken) => {
                (u128::from(broken) * u128::from(time - since) / u128::from(self.from - since)) as Nanos
            }
        }
    }

    pub(crate) fn threads(&self) -> impl Iterator<Item = ThreadId> {
        self.needs.iter().map(|need| need.met.thread).chain([self.origin.thread])
    }

    /// A small send needs no receiver. It is taken to have needed one only where nothing else explains the wait.
    #[inline(always)]
    pub(crate) fn drop_coincidences(&mut self) {
        let small = |need: &Dependency| need.kind == WaitKind::LateReceiver && need.bytes < RENDEZVOUS_BYTES;
        if self.needs.iter().any(small) {
            let others = latest(self.needs.iter().filter(|need| !small(need)));
            let explained = others.map_or(0, |need| need.met.time).max(self.from);
            self.needs.retain(|need| !small(need) || need.met.time > explained);
        }
    }

    /// Gives the interval and its waits, and returns their sum.
    #[inline(always)]
    pub fn give(&self, definitions: &Definitions, observer: &mut impl Observer) -> Nanos {
        let Self { origin, from, to, paused, .. } = *self;
        let mut waited = 0;
        observer.meeting(
            &SyncInterval { thread: origin.thread, from, to, needs: &self.needs, paused },
            definitions,
        );
        if !paused {
            self.waits(
                #[inline(always)]
                |wait| {
                    waited += wait.ns;
                    observer.wait(&wait, definitions);
                },
            );
        }
        if let (Some(bytes), wait_ns @ 1..) = (self.call_bytes, waited) {
            let (exit, depth, failed, partial) = (to, 0, false, false);
            observer
                .call(&Call { origin, exit, depth, bytes, wait_ns, failed, partial, paused }, definitions);
        }
        waited
    }
}

/// `max_by_key` would be a call.
#[inline(always)]
fn latest<'a>(needs: impl Iterator<Item = &'a Dependency>) -> Option<&'a Dependency> {
    let mut latest: Option<&Dependency> = None;
    for need in needs {
        if latest.is_none_or(|latest| need.met.time >= latest.met.time) {
            latest = Some(need);
        }
    }
    latest
}
