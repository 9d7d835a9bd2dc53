//! A reorder buffer: holds results until the peer's matching event arrives.
//!
//! A call can end before the trace says what it depended on: a wildcard receive names its sender only later, and a
//! device reports its times when asked. Its sync interval is then held, with every result behind it.

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroU64;

use weft_proto::{CommId, Definitions, Nanos, Pattern, WorldRank};

use crate::in_use::InUse;
use crate::matching::FIRST_FOREIGN;
use crate::mpi_event::MpiEvent;
use crate::output::*;
pub(crate) use crate::pending::PendingSync;
use crate::system::{FileAccess, Sleep};

/// An interval that is held for longer, or with more behind it, goes out with what is known.
pub(crate) const MAX_HOLD_NS: Nanos = 1_000_000_000;
const MAX_ITEMS: usize = 1 << 18;

/// Names a [`PendingSync`]. `None` stands for a call that can have no waits.
pub(crate) type SyncId = Option<NonZeroU64>;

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
    Counter(CounterSample),
    Sleep(Box<Sleep>),
    Access(FileAccess),
}

const NO_COLLECTIVE: Item =
    Item::Collective(Collective { id: 0, comm: CommId::NONE, pattern: Pattern::Other, members: Vec::new() });

/// Takes what is needed to find waits later, or on another thread.
#[allow(unused_variables)]
pub trait SyncObserver {
    /// An interval has all its dependencies.
    fn sync(&mut self, sync: &PendingSync) {}
    /// As [`Observer::collective`].
    fn collective(&mut self, collective: &Collective) {}
    /// As [`Observer::command`].
    fn command(&mut self, command: &Command) {}
    /// As [`Observer::sleep`], if that [is for a thread](Sleep::is_for_thread).
    fn sleep(&mut self, sleep: &Sleep) {}
}

/// Also takes the MPI events, for a matcher that runs later.
pub(crate) trait MpiObserver: SyncObserver {
    fn mpi(&mut self, _: &MpiEvent) {}
}

impl SyncObserver for () {}

impl MpiObserver for () {}

#[derive(Default)]
pub(crate) struct ReorderBuffer {
    items: VecDeque<Item>,
    /// The last item is kept here if it is an interval, since that mostly goes out at once.
    newest: PendingSync,
    newest_id: SyncId,
    /// The position of the first item.
    delivered: u64,
    messages: Vec<Message>,
    /// By serial, each with the position of its enqueue. They overtake the intervals that await them.
    commands: BTreeMap<u64, (u64, Command)>,
    collectives: u64,
    spare_needs: Vec<Vec<Dependency>>,
    spare_members: Vec<Origin>,
    /// The last interval's origin and waits, for the call that follows it.
    waited: (Origin, Nanos),
}

impl ReorderBuffer {
    #[inline(always)]
    pub fn push(&mut self, item: Item) {
        self.queue_newest();
        self.items.push_back(item);
    }

    #[inline(always)]
    fn queue_newest(&mut self) {
        if self.newest_id.is_some() {
            self.move_newest();
        }
    }

    #[inline(never)]
    fn move_newest(&mut self) {
        let needs = self.spare_needs.pop().unwrap_or_default();
        self.items.push_back(Item::Sync(std::mem::replace(
            &mut self.newest,
            PendingSync { needs, ..Default::default() },
        )));
        self.newest_id = None;
    }

    /// Whether a result that is given now would overtake none.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        !self.has_queue() && self.newest_id.is_none()
    }

    #[inline(always)]
    fn has_queue(&self) -> bool {
        self.items.len() | self.commands.len() != 0
    }

    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.delivered + self.items.len() as u64 + u64::from(self.newest_id.is_some())
    }

    /// The sum of the waits of the call `origin`, if its interval was the last to go out.
    #[inline(always)]
    pub fn take_wait(&mut self, origin: &Origin) -> Option<Nanos> {
        (self.waited.1 > 0 && self.waited.0 == *origin).then(|| std::mem::take(&mut self.waited.1))
    }

    #[inline(always)]
    pub fn message(&mut self, mut message: Message) {
        // Between jobs, world ranks mean nothing.
        if message.from.0.max(message.to.0) >= FIRST_FOREIGN {
            (message.from, message.to) = (WorldRank::UNKNOWN, WorldRank::UNKNOWN);
        }
        self.messages.push(message);
    }

    pub fn command(&mut self, enqueued_at: u64, command: Command) {
        self.commands.insert(command.serial, (enqueued_at, command));
    }

    /// Adds a collective, and returns what its members' dependencies call it.
    pub fn collective(
        &mut self,
        comm: CommId,
        pattern: Pattern,
        arrivals: impl Iterator<Item = Origin>,
    ) -> Source {
        self.queue_newest();
        let id = self.collectives;
        self.collectives += 1;
        // It is filled in its place, since a copy would have to wait for the writes of its fields.
        if let Item::Collective(new) = self.items.push_back_mut(NO_COLLECTIVE) {
            (new.id, new.comm, new.pattern) = (id, comm, pattern);
            std::mem::swap(&mut new.members, &mut self.spare_members);
            new.members.clear();
            new.members.extend(arrivals);
        }
        Source::Collective(id)
    }

    #[inline(always)]
    pub fn open(&mut self, like: &PendingSync) -> SyncId {
        self.queue_newest();
        let PendingSync { origin, from, to, earlier, paused, call_bytes, .. } = *like;
        let own = &mut self.newest;
        (own.origin, own.from, own.to, own.earlier) = (origin, from, to, earlier);
        (own.paused, own.call_bytes, own.holds) = (paused, call_bytes, 0);
        own.needs.clear();
        self.newest_id = Some(NonZeroU64::MIN.saturating_add(self.delivered + self.items.len() as u64));
        self.newest_id
    }

    #[inline(always)]
    pub fn pending(&mut self, sync: SyncId) -> Option<&mut PendingSync> {
        if Some(sync?) == self.newest_id {
            return Some(&mut self.newest);
        }
        self.queued(sync?.get() - 1)
    }

    #[inline(never)]
    fn queued(&mut self, position: u64) -> Option<&mut PendingSync> {
        match self.items.get_mut(position.checked_sub(self.delivered)? as usize) {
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
        threads.extend(self.newest_id.iter().flat_map(|_| self.newest.threads()));
        for item in &self.items {
            match item {
                Item::Sync(pending) => threads.extend(pending.threads()),
                Item::Call(Call { origin, .. })
                | Item::Polls(Polls { origin, .. })
                | Item::Access(FileAccess { origin, .. })
                | Item::Counted(Counted { origin, .. }) => {
                    threads.insert(origin.thread);
                }
                Item::Collective(collective) => {
                    used.communicators.insert(collective.comm);
                    threads.extend(collective.members.iter().map(|member| member.thread));
                }
                Item::Mpi(MpiEvent { origin, .. }) => _ = threads.insert(origin.thread),
                Item::Command(command) => _ = threads.insert(command.origin.thread),
                Item::Sleep(sleep) => threads.extend([sleep.origin.thread, sleep.woken.thread]),
                Item::Region(region) => threads.extend(region.threads()),
                Item::Slice(Slice { thread, sched: Sched::Runnable(holder), .. }) => {
                    threads.extend([*thread, *holder]);
                }
                Item::Slice(Slice { thread, .. })
                | Item::Sample(Sample { thread, .. })
                | Item::Counter(CounterSample { sample: Sample { thread, .. }, .. }) => {
                    threads.insert(*thread);
                }
            }
        }
        let ends = self.messages.iter().flat_map(|message| [message.send, message.post, message.receive]);
        threads.extend(ends.flatten().map(|origin| origin.thread));
        threads.extend(self.commands.values().map(|(_, command)| command.origin.thread));
    }

    /// Gives `observer` all that need not be held at the time `now`.
    #[inline(always)]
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
        log: &mut impl MpiObserver,
    ) {
        if !self.messages.is_empty() {
            for message in &self.messages {
                observer.message(message, definitions);
            }
            self.messages.clear();
        }
        if self.has_queue() {
            self.deliver_queue(now, definitions, observer, log);
        }
        if self.newest_id.is_some() {
            if self.newest.holds > 0 || !self.items.is_empty() {
                self.move_newest();
                return self.deliver_queue(now, definitions, observer, log);
            }
            if !self.newest.needs.is_empty() {
                self.deliver_newest(definitions, observer, log);
            }
            (self.newest_id, self.delivered) = (None, self.delivered + 1);
            if !self.commands.is_empty() {
                self.deliver_queue(now, definitions, observer, log);
            }
        }
    }

    /// Returns the sum of its waits.
    #[inline(always)]
    fn give(
        sync: &mut PendingSync,
        definitions: &Definitions,
        observer: &mut impl Observer,
        log: &mut impl MpiObserver,
    ) -> Nanos {
        sync.drop_coincidences();
        if sync.needs.is_empty() {
            return 0;
        }
        log.sync(sync);
        sync.give(definitions, observer)
    }

    #[inline(never)]
    fn deliver_newest(
        &mut self,
        definitions: &Definitions,
        observer: &mut impl Observer,
        log: &mut impl MpiObserver,
    ) {
        self.waited.1 = Self::give(&mut self.newest, definitions, observer, log);
        self.waited.0 = self.newest.origin;
    }

    #[inline(never)]
    fn deliver_queue(
        &mut self,
        now: Nanos,
        definitions: &Definitions,
        observer: &mut impl Observer,
        log: &mut impl MpiObserver,
    ) {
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
                    if pending.holds > 0 {
                        if !crowded && now.saturating_sub(pending.to) < MAX_HOLD_NS {
                            return;
                        }
                        observer.unexplained(&pending.origin, definitions);
                    }
                    self.waited = (pending.origin, Self::give(pending, definitions, observer, log));
                    self.spare_needs.push(std::mem::take(&mut pending.needs));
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
                    log.collective(collective);
                    self.spare_members = std::mem::take(&mut collective.members);
                }
                Some(Item::Mpi(event)) => log.mpi(event),
                Some(Item::Command(command)) => {
                    observer.command(command, definitions);
                    log.command(command);
                }
                Some(Item::Region(region)) => observer.region(region, definitions),
                Some(Item::Sample(sample)) => observer.sample(sample, definitions),
                Some(Item::Counter(counter)) => observer.counter(counter, definitions),
                Some(Item::Sleep(sleep)) => {
                    observer.sleep(sleep, definitions);
                    if sleep.is_for_thread() {
                        log.sleep(sleep);
                    }
                }
                Some(Item::Access(access)) => observer.access(access, definitions),
            }
            self.items.pop_front();
            self.delivered += 1;
        }
    }
}
