//! A reorder buffer: holds results until the peer's matching event arrives.
//!
//! A call can end before the trace says what it depended on: a wildcard receive names its sender only later, and a
//! device reports its times when asked. Its sync interval is then held, with every result behind it.

use std::collections::{BTreeMap, VecDeque};

use weft_proto::{Definitions, Nanos};

use crate::in_use::InUse;
use crate::mpi_event::{MpiEvent, RENDEZVOUS_BYTES};
use crate::output::*;

/// An interval that is held for longer, or with more behind it, goes out with what is known.
pub(crate) const MAX_HOLD_NS: Nanos = 1_000_000_000;
const MAX_ITEMS: usize = 1 << 18;

/// Names a [`PendingSync`]. `None` stands for a call that can have no waits.
pub(crate) type SyncId = Option<u64>;

/// A sync interval that may still gain dependencies.
#[derive(Default)]
pub(crate) struct PendingSync {
    pub origin: Origin,
    pub from: Nanos,
    pub to: Nanos,
    /// Broken stretches of waiting came before `from`: the first one's start, and their sum.
    pub earlier: (Nanos, Nanos),
    pub paused: bool,
    pub needs: Vec<Dependency>,
    pub holds: u32,
    /// The bytes of its call, if that is not in the buffer, and is to be given once more should it have waited.
    pub call_bytes: Option<u64>,
}

impl PendingSync {
    /// Calls `found` with each wait. Waiting for messages comes first, so that a call which also
    /// completes sends is blamed on a late receiver only for the rest.
    #[inline(always)]
    fn waits(&self, mut found: impl FnMut(Wait)) {
        if self.earlier.1 == 0 && self.needs.iter().all(|need| need.met.time <= self.from) {
            return;
        }
        let mut reached = None;
        let receives = self.needs.iter().filter(|need| need.kind <= WaitKind::WrongOrder);
        for need in [latest(receives), latest(self.needs.iter())].into_iter().flatten() {
            let to = need.met.time.min(self.to);
            let from = reached.unwrap_or(0).max(self.from).min(to);
            let (since, broken) = self.earlier;
            let before = |time: Nanos| match time {
                _ if broken == 0 || time <= since => 0,
                _ if time >= self.from => broken,
                _ => (u128::from(broken) * u128::from(time - since) / u128::from(self.from - since)) as Nanos,
            };
            let ns = to - from + before(to).saturating_sub(reached.map_or(0, before));
            if ns > 0 {
                let Dependency { kind, source, met, .. } = *need;
                found(Wait { kind, origin: self.origin, from, to, ns, cause: met.thread, source });
            }
            reached = Some(to);
        }
    }

    /// A small send needs no receiver. It is taken to have needed one only where nothing else explains the wait.
    #[inline(always)]
    fn drop_coincidences(&mut self) {
        let small = |need: &Dependency| need.kind == WaitKind::LateReceiver && need.bytes < RENDEZVOUS_BYTES;
        if self.needs.iter().any(small) {
            let others = latest(self.needs.iter().filter(|need| !small(need)));
            let explained = others.map_or(0, |need| need.met.time).max(self.from);
            self.needs.retain(|need| !small(need) || need.met.time > explained);
        }
    }
}

#[inline(always)]
fn latest<'a>(needs: impl Iterator<Item = &'a Dependency>) -> Option<&'a Dependency> {
    needs.max_by_key(|need| need.met.time)
}

pub(crate) enum Item {
    Sync(PendingSync),
    /// Only where no matcher is at hand.
    Mpi(MpiEvent),
    /// One that is already in order.
    Command(Box<Command>),
    Call(Call),
    Polls(Polls),
    Counted(Counted),
    Collective(Collective),
    Region(Region),
    Slice(Slice),
    Sample(Sample),
}

/// Takes what an [`Observer`] does not see, for a matcher that runs later.
#[allow(unused_variables)]
pub(crate) trait SyncObserver {
    fn mpi(&mut self, event: &MpiEvent) {}
    fn sync(&mut self, sync: &PendingSync) {}
    fn team_barrier(&mut self, barrier: &Collective) {}
    fn command(&mut self, command: &Command) {}
}

impl SyncObserver for () {}

#[derive(Default)]
pub(crate) struct ReorderBuffer {
    items: VecDeque<Item>,
    /// The position of the first item.
    delivered: u64,
    messages: Vec<Message>,
    /// By serial, each with the position of its enqueue. They overtake the intervals that await them.
    commands: BTreeMap<u64, (u64, Command)>,
    collectives: u64,
    spare: Vec<Vec<Dependency>>,
    /// The last interval's origin and waits, for the call that follows it.
    waited: (Origin, Nanos),
}

impl ReorderBuffer {
    #[inline(always)]
    pub fn push(&mut self, item: Item) {
        self.items.push_back(item);
    }

    /// Whether a result that is given now would overtake none.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.items.is_empty() && self.commands.is_empty()
    }

    pub fn position(&self) -> u64 {
        self.delivered + self.items.len() as u64
    }

    #[inline(always)]
    pub fn message(&mut self, message: Message) {
        self.messages.push(message);
    }

    pub fn command(&mut self, enqueued_at: u64, command: Command) {
        self.commands.insert(command.serial, (enqueued_at, command));
    }

    /// Adds a collective, and returns what its members' dependencies call it.
    pub fn collective(
        &mut self,
        comm: weft_proto::CommId,
        pattern: weft_proto::Pattern,
        members: Vec<Origin>,
    ) -> Source {
        let id = self.collectives;
        self.collectives += 1;
        self.push(Item::Collective(Collective { id, comm, pattern, members }));
        Source::Collective(id)
    }

    #[inline(always)]
    pub fn open(&mut self, like: &PendingSync) -> SyncId {
        // It is filled in its place, since a copy would have to wait for the writes of its fields.
        let sync = self.position();
        if let Item::Sync(pending) = self.items.push_back_mut(Item::Sync(PendingSync::default())) {
            *pending = PendingSync { needs: self.spare.pop().unwrap_or_default(), ..*like };
        }
        Some(sync)
    }

    #[inline(always)]
    pub fn pending(&mut self, sync: SyncId) -> Option<&mut PendingSync> {
        match self.items.get_mut(sync?.checked_sub(self.delivered)? as usize) {
            Some(Item::Sync(pending)) => Some(pending),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn depend(&mut self, sync: SyncId, need: Dependency) {
        if let Some(pending) = self.pending(sync) {
            pending.needs.push(need);
        }
    }

    #[inline(always)]
    pub fn hold(&mut self, sync: SyncId) {
        if let Some(pending) = self.pending(sync) {
            pending.holds += 1;
        }
    }

    #[inline(always)]
    pub fn release(&mut self, sync: SyncId) {
        if let Some(pending) = self.pending(sync) {
            pending.holds = pending.holds.saturating_sub(1);
        }
    }

    /// Adds the ids that the undelivered results name.
    pub fn mark(&self, used: &mut InUse) {
        let threads = &mut used.threads;
        for item in &self.items {
            match item {
                Item::Sync(pending) => {
                    threads.insert(pending.origin.thread);
                    threads.extend(pending.needs.iter().map(|need| need.met.thread));
                }
                Item::Call(Call { origin, .. })
                | Item::Polls(Polls { origin, .. })
                | Item::Counted(Counted { origin, .. }) => {
                    threads.insert(origin.thread);
                }
                Item::Collective(collective) => {
                    used.communicators.insert(collective.comm);
                    threads.extend(collective.members.iter().map(|member| member.thread));
                }
                Item::Mpi(MpiEvent { origin, .. }) => _ = threads.insert(origin.thread),
                Item::Command(command) => _ = threads.insert(command.origin.thread),
                Item::Region(region) => threads.extend(region.threads()),
                Item::Slice(Slice { thread, sched: Sched::Runnable(holder), .. }) => {
                    threads.extend([*thread, *holder]);
                }
                Item::Slice(Slice { thread, .. }) | Item::Sample(Sample { thread, .. }) => {
                    threads.insert(*thread);
                }
            }
        }
        let ends = self.messages.iter().flat_map(|message| [message.send, message.post, message.receive]);
        threads.extend(ends.flatten().map(|origin| origin.thread));
        threads.extend(self.commands.values().map(|(_, command)| command.origin.thread));
    }

    /// Gives `observer` all that need not be held at the time `now`.
    #[inline]
    pub fn deliver(&mut self, now: Nanos, definitions: &Definitions, observer: &mut impl Observer) {
        self.deliver_with(now, definitions, observer, &mut ());
    }

    /// The same, and gives `log` what a later matcher needs.
    #[inline(always)]
    pub fn deliver_with(
        &mut self,
        now: Nanos,
        definitions: &Definitions,
        observer: &mut impl Observer,
        log: &mut impl SyncObserver,
    ) {
        if !(self.is_empty() && self.messages.is_empty()) {
            self.deliver_some(now, definitions, observer, log);
        }
    }

    #[inline(never)]
    fn deliver_some(
        &mut self,
        now: Nanos,
        definitions: &Definitions,
        observer: &mut impl Observer,
        log: &mut impl SyncObserver,
    ) {
        if !self.messages.is_empty() {
            self.messages.iter().for_each(|message| observer.message(message, definitions));
            self.messages.clear();
        }
        loop {
            while !self.commands.is_empty()
                && let Some(first) = self.commands.first_entry()
                && first.get().0 <= self.delivered
            {
                let command = first.remove().1;
                observer.command(&command, definitions);
                log.command(&command);
            }
            let crowded = self.items.len() > MAX_ITEMS;
            match self.items.front_mut() {
                None => return,
                Some(Item::Slice(slice)) => observer.slice(slice, definitions),
                Some(Item::Sync(pending)) => {
                    if pending.holds > 0 && !crowded && now.saturating_sub(pending.to) < MAX_HOLD_NS {
                        return;
                    }
                    pending.drop_coincidences();
                    let PendingSync { origin, from, to, paused, .. } = *pending;
                    let mut waited = 0;
                    if !pending.needs.is_empty() {
                        let interval =
                            SyncInterval { thread: origin.thread, from, to, needs: &pending.needs, paused };
                        observer.meeting(&interval, definitions);
                        log.sync(pending);
                    }
                    if !paused {
                        pending.waits(|wait| {
                            waited += wait.ns;
                            observer.wait(&wait, definitions);
                        });
                    }
                    if let (Some(bytes), wait_ns @ 1..) = (pending.call_bytes, waited) {
                        let (exit, depth, failed, partial) = (to, 0, false, false);
                        observer.call(
                            &Call { origin, exit, depth, bytes, wait_ns, failed, partial, paused },
                            definitions,
                        );
                    }
                    self.waited = (origin, waited);
                    pending.needs.clear();
                    self.spare.push(std::mem::take(&mut pending.needs));
                }
                Some(Item::Call(call)) => {
                    if self.waited.0 == call.origin {
                        call.wait_ns = std::mem::take(&mut self.waited.1);
                    }
                    observer.call(call, definitions);
                }
                Some(Item::Polls(polls)) => observer.polls(polls, definitions),
                Some(Item::Counted(counted)) => observer.counted(counted, definitions),
                Some(Item::Collective(collective)) => {
                    observer.collective(collective, definitions);
                    log.team_barrier(collective);
                }
                Some(Item::Mpi(event)) => log.mpi(event),
                Some(Item::Command(command)) => observer.command(command, definitions),
                Some(Item::Region(region)) => observer.region(region, definitions),
                Some(Item::Sample(sample)) => observer.sample(sample, definitions),
            }
            self.items.pop_front();
            self.delivered += 1;
        }
    }
}
