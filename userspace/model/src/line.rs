//! Keeps results in order while one of them awaits a peer's side of the story.
//!
//! A call can end before the trace says what it depended on: a wildcard receive names its sender only
//! later, and a device reports its times when asked. Such a meeting is held, with all behind it.

use std::collections::{BTreeMap, VecDeque};

use weft_proto::{Definitions, Nanos};

use crate::ended::InUse;
use crate::messages::RENDEZVOUS_BYTES;
use crate::output::*;

/// A meeting that is held for longer, or with more behind it, goes out with what is known.
pub(crate) const MAX_HOLD_NS: Nanos = 1_000_000_000;
const MAX_ITEMS: usize = 1 << 18;

/// Names a meeting that has not gone out. `None` stands for a call that can have no waits.
pub(crate) type Ticket = Option<u64>;

/// A meeting that may still gain needs.
#[derive(Default)]
pub(crate) struct Draft {
    pub origin: Origin,
    pub from: Nanos,
    pub to: Nanos,
    /// Broken stretches of waiting came before `from`: the first one's start, and their sum.
    pub earlier: (Nanos, Nanos),
    pub paused: bool,
    pub needs: Vec<Need>,
    pub holds: u32,
}

impl Draft {
    /// Calls `found` with each wait. Waiting for messages comes first, so that a call which also
    /// completes sends is blamed on a late receiver only for the rest.
    fn waits(&self, mut found: impl FnMut(Wait)) {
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
                let Need { kind, source, met, .. } = *need;
                found(Wait { kind, origin: self.origin, from, to, ns, cause: met.thread, source });
            }
            reached = Some(to);
        }
    }

    /// A small send needs no receiver. It is taken to have needed one only where nothing else explains the wait.
    fn drop_coincidences(&mut self) {
        let small = |need: &Need| need.kind == WaitKind::LateReceiver && need.bytes < RENDEZVOUS_BYTES;
        if self.needs.iter().any(small) {
            let others = latest(self.needs.iter().filter(|need| !small(need)));
            let explained = others.map_or(0, |need| need.met.time).max(self.from);
            self.needs.retain(|need| !small(need) || need.met.time > explained);
        }
    }
}

fn latest<'a>(needs: impl Iterator<Item = &'a Need>) -> Option<&'a Need> {
    needs.max_by_key(|need| need.met.time)
}

pub(crate) enum Item {
    Meeting(Draft),
    Call(Call),
    Polls(Polls),
    Counted(Counted),
    Collective(Collective),
    Region(Region),
    Slice(Slice),
    Sample(Sample),
}

#[derive(Default)]
pub(crate) struct Line {
    items: VecDeque<Item>,
    /// The position of the first item.
    delivered: u64,
    messages: Vec<Message>,
    /// By serial, each with the position of its enqueue. They overtake the meetings that await them.
    commands: BTreeMap<u64, (u64, Command)>,
    collectives: u64,
    spare: Vec<Vec<Need>>,
    /// The last meeting's origin and waits, for the call that follows it.
    waited: (Origin, Nanos),
}

impl Line {
    #[inline]
    pub fn push(&mut self, item: Item) {
        self.items.push_back(item);
    }

    pub fn position(&self) -> u64 {
        self.delivered + self.items.len() as u64
    }

    pub fn message(&mut self, message: Message) {
        self.messages.push(message);
    }

    pub fn command(&mut self, enqueued_at: u64, command: Command) {
        self.commands.insert(command.serial, (enqueued_at, command));
    }

    /// Adds a collective, and returns what its members' needs call it.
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

    pub fn open(&mut self, draft: Draft) -> Ticket {
        let (ticket, needs) = (self.position(), self.spare.pop().unwrap_or_default());
        self.push(Item::Meeting(Draft { needs, ..draft }));
        Some(ticket)
    }

    pub fn draft(&mut self, ticket: Ticket) -> Option<&mut Draft> {
        match self.items.get_mut(ticket?.checked_sub(self.delivered)? as usize) {
            Some(Item::Meeting(draft)) => Some(draft),
            _ => None,
        }
    }

    pub fn need(&mut self, ticket: Ticket, need: Need) {
        if let Some(draft) = self.draft(ticket) {
            draft.needs.push(need);
        }
    }

    pub fn hold(&mut self, ticket: Ticket) {
        if let Some(draft) = self.draft(ticket) {
            draft.holds += 1;
        }
    }

    pub fn release(&mut self, ticket: Ticket) {
        if let Some(draft) = self.draft(ticket) {
            draft.holds = draft.holds.saturating_sub(1);
        }
    }

    /// Adds the ids that the undelivered results name.
    pub fn mark(&self, used: &mut InUse) {
        let threads = &mut used.threads;
        for item in &self.items {
            match item {
                Item::Meeting(draft) => {
                    threads.insert(draft.origin.thread);
                    threads.extend(draft.needs.iter().map(|need| need.met.thread));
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
        if !self.messages.is_empty() {
            self.messages.drain(..).for_each(|message| observer.message(&message, definitions));
        }
        loop {
            while let Some(first) = self.commands.first_entry()
                && first.get().0 <= self.delivered
            {
                observer.command(&first.remove().1, definitions);
            }
            let crowded = self.items.len() > MAX_ITEMS;
            match self.items.front_mut() {
                None => return,
                Some(Item::Slice(slice)) => observer.slice(slice, definitions),
                Some(Item::Meeting(draft)) => {
                    if draft.holds > 0 && !crowded && now.saturating_sub(draft.to) < MAX_HOLD_NS {
                        return;
                    }
                    draft.drop_coincidences();
                    let Draft { origin, from, to, paused, .. } = *draft;
                    let mut waited = 0;
                    if !draft.needs.is_empty() {
                        let meeting =
                            Meeting { thread: origin.thread, from, to, needs: &draft.needs, paused };
                        observer.meeting(&meeting, definitions);
                    }
                    if !paused {
                        draft.waits(|wait| {
                            waited += wait.ns;
                            observer.wait(&wait, definitions);
                        });
                    }
                    self.waited = (origin, waited);
                    draft.needs.clear();
                    self.spare.push(std::mem::take(&mut draft.needs));
                }
                Some(Item::Call(call)) => {
                    if self.waited.0 == call.origin {
                        call.wait_ns = std::mem::take(&mut self.waited.1);
                    }
                    observer.call(call, definitions);
                }
                Some(Item::Polls(polls)) => observer.polls(polls, definitions),
                Some(Item::Counted(counted)) => observer.counted(counted, definitions),
                Some(Item::Collective(collective)) => observer.collective(collective, definitions),
                Some(Item::Region(region)) => observer.region(region, definitions),
                Some(Item::Sample(sample)) => observer.sample(sample, definitions),
            }
            self.items.pop_front();
            self.delivered += 1;
        }
    }
}
