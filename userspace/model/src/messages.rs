//! Matches sends to receives.
//!
//! Per communicator, source, destination and tag, the n-th receive to be posted takes the n-th send.
//! A wildcard receive joins that order once its status says where it belongs.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use rustc_hash::{FxHashMap, FxHashSet};
use weft_proto::{ANY_TAG, Bytes, CommId, Definitions, Nanos, RequestId, WorldRank};

use crate::ended::InUse;
use crate::grown;
use crate::line::{Line, Ticket};
use crate::output::*;
use crate::ranks::{Ranks, Slot};

/// From this size on, every common MPI holds a message back until its receive is posted.
pub const RENDEZVOUS_BYTES: u64 = 64 << 10;

/// With more unmatched ends than this, the counterparts are not coming.
const MAX_PENDING: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Envelope {
    pub comm: CommId,
    pub source: WorldRank,
    pub tag: i32,
}

impl Envelope {
    fn is_exact(self) -> bool {
        self.source.known().is_some() && self.tag != ANY_TAG && self.comm.is_some()
    }

    fn admits(self, other: Self) -> bool {
        (self.comm == other.comm || !self.comm.is_some())
            && (self.source == other.source || self.source.known().is_none())
            && (self.tag == other.tag || self.tag == ANY_TAG)
    }
}

struct Send {
    order: u64,
    sender: Slot,
    origin: Origin,
    bytes: Bytes,
    paused: bool,
    /// It was cancelled and then freed, so only a receive can show that it took place.
    may_be_cancelled: bool,
}

/// A send whose sender has not finished with it.
struct Outgoing {
    peer: WorldRank,
    receiver: Slot,
    envelope: Envelope,
    bytes: u64,
    post: Option<Point>,
    held: Ticket,
}

#[derive(Clone, Copy)]
pub(crate) struct Post {
    order: u64,
    envelope: Envelope,
    origin: Option<Origin>,
    /// Its request was freed, so it takes a message and no call shows that.
    is_freed: bool,
}

/// The end of a receive.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub origin: Origin,
    pub time: Nanos,
    pub peer: WorldRank,
    pub tag: i32,
    pub bytes: Bytes,
    pub ticket: Ticket,
    pub paused: bool,
}

#[derive(Default)]
struct Channel {
    sends: VecDeque<Send>,
    receives: VecDeque<(Post, Option<Arrival>)>,
    arrived: usize,
}

/// A started operation.
#[derive(Clone, Copy)]
pub(crate) enum Request {
    Send(u64),
    Receive(Post),
}

#[derive(Default)]
struct Mailbox {
    /// Only those that hold something, since some programs use a new tag for each message.
    channels: FxHashMap<Envelope, Channel>,
    wildcards: Vec<Post>,
    /// Channels whose matching awaits an older wildcard.
    blocked: Vec<Envelope>,
    outgoing: FxHashMap<u64, Outgoing>,
    requests: FxHashMap<RequestId, Request>,
    /// The send that was last freed: its id, its receiver, its envelope and its place in the order.
    freed_send: Option<(RequestId, Slot, Envelope, u64)>,
}

/// What every step of the matching needs.
pub(crate) struct Context<'a> {
    pub ranks: &'a mut Ranks,
    pub line: &'a mut Line,
    pub definitions: &'a Definitions,
}

#[derive(Default)]
pub(crate) struct Messages {
    mailboxes: Vec<Mailbox>,
    spare: Vec<Channel>,
    order: u64,
    pending: usize,
}

pub(crate) fn unreceived(
    to: WorldRank,
    envelope: Envelope,
    origin: Origin,
    bytes: Bytes,
    paused: bool,
) -> Message {
    let Envelope { comm, source: from, tag } = envelope;
    Message { from, to, comm, tag, bytes, send: Some(origin), post: None, receive: None, received: 0, paused }
}

pub(crate) fn unsent(to: WorldRank, envelope: Envelope, post: Option<Origin>, arrival: &Arrival) -> Message {
    let (Envelope { comm, source: from, tag }, Arrival { bytes, paused, time: received, .. }) =
        (envelope, *arrival);
    Message { from, to, comm, tag, bytes, send: None, post, receive: Some(arrival.origin), received, paused }
}

fn need(kind: WaitKind, met: Point, bytes: u64) -> Need {
    Need { kind, met, source: Source::Thread, bytes }
}

impl Messages {
    fn channel(&mut self, slot: Slot, envelope: Envelope) -> &mut Channel {
        let channels = &mut grown(&mut self.mailboxes, slot).channels;
        channels.entry(envelope).or_insert_with(|| self.spare.pop().unwrap_or_default())
    }

    fn next_order(&mut self, slot: Slot, context: &mut Context) -> u64 {
        let mailbox = grown(&mut self.mailboxes, slot);
        if self.pending.max(mailbox.requests.len()) > MAX_PENDING
            || mailbox.wildcards.len() > MAX_PENDING >> 6
        {
            (0..self.mailboxes.len()).for_each(|slot| self.gap(slot, context));
        }
        self.order += 1;
        self.order
    }

    pub fn remember(&mut self, slot: Slot, id: RequestId, request: Request) {
        grown(&mut self.mailboxes, slot).requests.insert(id, request);
    }

    pub fn recall(&mut self, slot: Slot, id: RequestId) -> Option<Request> {
        self.mailboxes.get_mut(slot)?.requests.remove(&id)
    }

    /// Starts a send. `message` describes it as if it were never received.
    pub fn send(&mut self, sender: Slot, message: Message, context: &mut Context) -> Option<Request> {
        let Message { comm, from: source, to: peer, tag, bytes, paused, .. } = message;
        let envelope = Envelope { comm, source, tag };
        let Some(receiver) = context.ranks.peer(sender, peer).filter(|_| envelope.is_exact()) else {
            context.ranks.all[sender].uncertain |= peer.known().is_none() || !envelope.is_exact();
            context.line.message(message);
            return None;
        };
        let order = self.next_order(sender, context);
        let outgoing =
            Outgoing { peer, receiver, envelope, bytes: bytes.known().unwrap_or(0), post: None, held: None };
        self.mailboxes[sender].outgoing.insert(order, outgoing);
        self.pending += 1;
        let channel = self.channel(receiver, envelope);
        channel.sends.push_back(Send {
            order,
            sender,
            origin: message.send?,
            bytes,
            paused,
            may_be_cancelled: false,
        });
        if channel.arrived > 0 {
            self.settle(receiver, envelope, context);
        }
        Some(Request::Send(order))
    }

    pub fn post(&mut self, slot: Slot, envelope: Envelope, origin: Origin, context: &mut Context) -> Request {
        let post =
            Post { order: self.next_order(slot, context), envelope, origin: Some(origin), is_freed: false };
        if envelope.is_exact() {
            self.pending += 1;
            self.channel(slot, envelope).receives.push_back((post, None));
        } else {
            self.mailboxes[slot].wildcards.push(post);
        }
        Request::Receive(post)
    }

    /// Ends a send, in the call of `ticket`.
    pub fn complete(&mut self, sender: Slot, order: u64, ticket: Ticket, line: &mut Line) {
        let Some(mut outgoing) = self.mailboxes[sender].outgoing.remove(&order) else { return };
        let mailbox = &self.mailboxes[outgoing.receiver];
        if outgoing.post.is_none() && ticket.is_some() {
            let Some(channel) = mailbox.channels.get(&outgoing.envelope) else { return };
            let Ok(index) = channel.sends.binary_search_by_key(&order, |send| send.order) else { return };
            let mut rivals = mailbox.wildcards.iter().filter(|post| post.envelope.admits(outgoing.envelope));
            let post = channel.receives.get(index).map(|(post, _)| post);
            if rivals.any(|rival| post.is_none_or(|post| rival.order < post.order)) {
                line.hold(ticket);
                outgoing.held = ticket;
                self.mailboxes[sender].outgoing.insert(order, outgoing);
                return;
            }
            outgoing.post = post.and_then(|post| post.origin).map(|origin| origin.point());
        }
        Self::await_post(&outgoing, ticket, line);
    }

    fn await_post(outgoing: &Outgoing, ticket: Ticket, line: &mut Line) {
        if let (Some(post), Some(draft)) = (outgoing.post, line.draft(ticket))
            && post.time <= draft.to
        {
            draft.needs.push(need(WaitKind::LateReceiver, post, outgoing.bytes));
        }
    }

    /// Ends a receive, whose posting may not have been seen.
    pub fn receive(&mut self, slot: Slot, post: Option<Post>, arrival: Arrival, context: &mut Context) {
        let unseen = Envelope { comm: CommId::NONE, source: WorldRank::UNKNOWN, tag: ANY_TAG };
        let post = post.unwrap_or(Post { order: 0, envelope: unseen, origin: None, is_freed: false });
        let mut envelope = post.envelope;
        let was_wild = !envelope.is_exact();
        if was_wild {
            let mailbox = grown(&mut self.mailboxes, slot);
            mailbox.wildcards.retain(|other| other.order != post.order);
            envelope.source = if arrival.peer.known().is_some() { arrival.peer } else { envelope.source };
            envelope.tag = if arrival.tag == ANY_TAG { envelope.tag } else { arrival.tag };
        }
        if let Some(envelope) = self.infer(slot, envelope, context) {
            let channel = self.channel(slot, envelope);
            let index = channel.receives.partition_point(|(other, _)| other.order < post.order);
            channel.arrived += 1;
            match channel.receives.get_mut(index) {
                Some((other, end @ None)) if other.order == post.order => *end = Some(arrival),
                _ => {
                    channel.receives.insert(index, (post, Some(arrival)));
                    self.pending += 1;
                }
            }
            context.line.hold(arrival.ticket);
            self.settle(slot, envelope, context);
        } else {
            context.line.message(unsent(context.ranks.all[slot].world, envelope, post.origin, &arrival));
        }
        if was_wild {
            self.unblock(slot, context);
        }
    }

    fn unblock(&mut self, slot: Slot, context: &mut Context) {
        for envelope in std::mem::take(&mut self.mailboxes[slot].blocked) {
            self.settle(slot, envelope, context);
        }
    }

    /// Completes an envelope that the trace has only in part, where one sender alone fits it.
    fn infer(&mut self, slot: Slot, envelope: Envelope, context: &mut Context) -> Option<Envelope> {
        if envelope.is_exact() {
            return Some(envelope);
        }
        let channels = self.mailboxes[slot].channels.iter();
        let fitting: Vec<_> = channels
            .filter(|(other, channel)| envelope.admits(**other) && !channel.sends.is_empty())
            .map(|(other, _)| *other)
            .collect();
        if let [only] = fitting[..] {
            return Some(only);
        }
        // One of these sends is gone, and keeping it would shift every later match.
        context.ranks.all[slot].uncertain = true;
        for envelope in fitting {
            let sends = std::mem::take(&mut self.channel(slot, envelope).sends);
            self.abandon(slot, envelope, Channel { sends, ..Default::default() }, context);
            self.settle(slot, envelope, context);
        }
        None
    }

    /// Matches each ended receive of a channel whose send is certain.
    fn settle(&mut self, slot: Slot, envelope: Envelope, context: &mut Context) {
        let sender = context.ranks.peer(slot, envelope.source);
        let ranks = &context.ranks.all;
        let (to, line) = (&ranks[slot], &mut *context.line);
        let certain = sender.is_some_and(|sender| !ranks[sender].uncertain && !to.uncertain);
        // Two clocks can put a send after its receive. Where nothing is missing, the order alone decides.
        let tolerance = match sender.map(|sender| ranks[sender].host) {
            Some(host) if host != to.host && certain => Nanos::MAX,
            _ => 0,
        };
        let mut index = 0;
        loop {
            let mailbox = &mut self.mailboxes[slot];
            let Entry::Occupied(mut entry) = mailbox.channels.entry(envelope) else { return };
            let channel = entry.get_mut();
            if channel.arrived == 0 {
                if channel.sends.is_empty() && channel.receives.is_empty() {
                    self.spare.push(entry.remove());
                }
                return;
            }
            let mut ended = channel.receives.range(index..).enumerate();
            let Some((skipped, post, arrival)) = ended.find_map(|(i, (post, end))| Some((i, *post, (*end)?)))
            else {
                return;
            };
            index += skipped;
            if mailbox
                .wildcards
                .iter()
                .any(|rival| rival.order < post.order && rival.envelope.admits(envelope))
            {
                if !mailbox.blocked.contains(&envelope) {
                    mailbox.blocked.push(envelope);
                }
                return;
            }
            let fits = |send: &Send| {
                let sizes = send.bytes.known().zip(arrival.bytes.known());
                send.origin.time <= arrival.time.saturating_add(tolerance)
                    && (certain || sizes.is_none_or(|(sent, received)| sent == received))
            };
            let send = match channel.sends.get(index) {
                None if certain => return,
                Some(send) if fits(send) => channel.sends.remove(index),
                _ => None,
            };
            channel.receives.remove(index);
            channel.arrived -= 1;
            self.pending -= 1 + usize::from(send.is_some());
            line.release(arrival.ticket);
            let mut message = unsent(to.world, envelope, post.origin, &arrival);
            if let Some(send) = send {
                message.bytes = arrival.bytes.known().or(send.bytes.known()).into();
                (message.send, message.paused) = (Some(send.origin), send.paused);
                let bytes = message.bytes.known().unwrap_or(0);
                line.need(arrival.ticket, need(WaitKind::LateSender, send.origin.point(), bytes));
                let posted = post.origin.map(|origin| origin.point());
                if let Some(posted) = posted.filter(|_| bytes >= RENDEZVOUS_BYTES) {
                    line.need(arrival.ticket, need(WaitKind::LateSender, posted, bytes));
                }
                self.tell_sender(&send, posted, line);
            }
            line.message(message);
        }
    }

    fn tell_sender(&mut self, send: &Send, post: Option<Point>, line: &mut Line) {
        if let Entry::Occupied(mut outgoing) = self.mailboxes[send.sender].outgoing.entry(send.order) {
            outgoing.get_mut().post = post;
            if outgoing.get().held.is_some() {
                let outgoing = outgoing.remove();
                Self::await_post(&outgoing, outgoing.held, line);
                line.release(outgoing.held);
            }
        }
    }

    /// A probe that began at `since` has found a message, which no older receive can have claimed.
    pub fn probe(&mut self, slot: Slot, envelope: Envelope, since: Nanos, ticket: Ticket, line: &mut Line) {
        let Some(channel) = grown(&mut self.mailboxes, slot).channels.get(&envelope) else { return };
        let claimed =
            channel.receives.partition_point(|(post, _)| post.origin.is_none_or(|at| at.time < since));
        if let Some(send) = channel.sends.get(claimed) {
            line.need(ticket, need(WaitKind::LateSender, send.origin.point(), 0));
        }
    }

    /// Renames the call's waits for messages that are younger than one which the rank has yet to receive.
    pub fn mark_wrong_order(&self, slot: Slot, ticket: Ticket, line: &mut Line) {
        let Some(draft) = line.draft(ticket) else { return };
        for need in draft.needs.iter_mut().filter(|need| need.kind == WaitKind::LateSender) {
            let mut oldest =
                self.mailboxes[slot].channels.values().filter_map(|channel| channel.sends.front());
            if need.met.time > draft.from && oldest.any(|send| send.origin.time < need.met.time) {
                need.kind = WaitKind::WrongOrder;
            }
        }
    }

    /// Forgets an operation. One that `never_happened` was cancelled or refused, and moved no message.
    pub fn forget(&mut self, slot: Slot, request: Request, never_happened: bool, context: &mut Context) {
        match request {
            Request::Send(order) => {
                let Some(outgoing) = self.mailboxes[slot].outgoing.remove(&order) else { return };
                let sends = &mut self.channel(outgoing.receiver, outgoing.envelope).sends;
                if let (true, Ok(index)) =
                    (never_happened, sends.binary_search_by_key(&order, |send| send.order))
                {
                    sends.remove(index);
                    self.pending -= 1;
                }
                self.settle(outgoing.receiver, outgoing.envelope, context);
            }
            Request::Receive(post) if !post.envelope.is_exact() => {
                self.mailboxes[slot].wildcards.retain(|other| other.order != post.order);
                context.ranks.all[slot].uncertain |= !never_happened;
                self.unblock(slot, context);
            }
            Request::Receive(post) => {
                let receives = &mut self.channel(slot, post.envelope).receives;
                match receives.binary_search_by_key(&post.order, |(other, _)| other.order) {
                    // A freed receive still takes its message, so it keeps its place in the order.
                    Ok(index) if !never_happened => receives[index].0.is_freed = true,
                    Ok(index) => {
                        receives.remove(index);
                        self.pending -= 1;
                    }
                    Err(_) => {}
                }
                self.settle(slot, post.envelope, context);
            }
        }
    }

    /// Forgets the request `id`, if it is a message's. A send that is dropped as freed and then again as cancelled may
    /// be either.
    pub fn drop_request(
        &mut self,
        slot: Slot,
        id: RequestId,
        cancelled: bool,
        context: &mut Context,
    ) -> bool {
        let Some(request) = self.recall(slot, id) else {
            return cancelled && self.doubt_freed_send(slot, id).is_some();
        };
        if let (Request::Send(order), mailbox) = (request, &mut self.mailboxes[slot]) {
            mailbox.freed_send = mailbox.outgoing.get(&order).map(|it| (id, it.receiver, it.envelope, order));
        }
        self.forget(slot, request, cancelled, context);
        true
    }

    fn doubt_freed_send(&mut self, slot: Slot, id: RequestId) -> Option<()> {
        let (_, receiver, envelope, order) =
            self.mailboxes.get_mut(slot)?.freed_send.take_if(|it| it.0 == id)?;
        let sends = &mut self.mailboxes.get_mut(receiver)?.channels.get_mut(&envelope)?.sends;
        let index = sends.binary_search_by_key(&order, |send| send.order).ok()?;
        sends[index].may_be_cancelled = true;
        Some(())
    }

    fn abandon(&mut self, slot: Slot, envelope: Envelope, channel: Channel, context: &mut Context) {
        let to = context.ranks.all[slot].world;
        self.pending -= channel.sends.len() + channel.receives.len();
        for (index, send) in channel.sends.into_iter().enumerate() {
            self.tell_sender(&send, None, context.line);
            let post =
                channel.receives.get(index).and_then(|(post, _)| post.origin.filter(|_| post.is_freed));
            if send.may_be_cancelled && post.is_none() {
                continue;
            }
            context
                .line
                .message(Message { post, ..unreceived(to, envelope, send.origin, send.bytes, send.paused) });
        }
        for (post, arrival) in channel.receives {
            if let Some(arrival) = arrival {
                context.line.release(arrival.ticket);
                context.line.message(unsent(to, envelope, post.origin, &arrival));
            }
        }
    }

    /// Gives up all that is on its way to a rank, which may have received it unseen.
    pub fn gap(&mut self, slot: Slot, context: &mut Context) {
        context.ranks.all[slot].uncertain = true;
        let mailbox = std::mem::take(grown(&mut self.mailboxes, slot));
        mailbox.outgoing.values().for_each(|outgoing| context.line.release(outgoing.held));
        for (envelope, channel) in mailbox.channels {
            self.abandon(slot, envelope, channel, context);
        }
    }

    /// Gives up all that is on its way on `communicators`.
    pub fn abandon_communicators(&mut self, communicators: &FxHashSet<CommId>, context: &mut Context) {
        for slot in 0..self.mailboxes.len() {
            let mailbox = &mut self.mailboxes[slot];
            mailbox.wildcards.retain(|post| !communicators.contains(&post.envelope.comm));
            let channels = mailbox.channels.extract_if(|envelope, _| communicators.contains(&envelope.comm));
            for (envelope, channel) in channels.collect::<Vec<_>>() {
                self.abandon(slot, envelope, channel, context);
            }
        }
    }

    /// Adds the ids that the unmatched sends and receives name.
    pub fn mark(&self, used: &mut InUse) {
        for mailbox in &self.mailboxes {
            let receives = || mailbox.channels.values().flat_map(|channel| &channel.receives);
            let posts = receives().map(|(post, _)| post).chain(&mailbox.wildcards);
            used.threads.extend(posts.filter_map(|post| Some(post.origin?.thread)));
            used.threads.extend(receives().filter_map(|(_, arrival)| Some(arrival.as_ref()?.origin.thread)));
            let sends = mailbox.channels.values().flat_map(|channel| &channel.sends);
            used.threads.extend(sends.map(|send| send.origin.thread));
            used.threads.extend(mailbox.outgoing.values().filter_map(|outgoing| Some(outgoing.post?.thread)));
            used.communicators.extend(mailbox.channels.keys().map(|envelope| envelope.comm));
            used.communicators.extend(mailbox.wildcards.iter().map(|post| post.envelope.comm));
        }
    }

    /// Whom an operation awaits.
    pub fn peer(&self, slot: Slot, request: &Request) -> Option<WorldRank> {
        match request {
            Request::Send(order) => self.mailboxes[slot].outgoing.get(order).map(|outgoing| outgoing.peer),
            Request::Receive(post) => Some(post.envelope.source),
        }
    }

    pub fn requests(&self, slot: Slot) -> impl Iterator<Item = &Request> {
        self.mailboxes.get(slot).into_iter().flat_map(|mailbox| mailbox.requests.values())
    }
}
