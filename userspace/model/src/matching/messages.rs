//! Matches sends to receives.
//!
//! Per communicator, source, destination and tag, the n-th receive to be posted takes the n-th send.
//! A wildcard receive joins that order once its status says where it belongs.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;
use weft_proto::{ANY_TAG, Bytes, CommId, Definitions, Nanos, RequestId, WorldRank};

use super::channels::Channel;
use super::mailbox::{Arrival, Envelope, Mailbox, Outgoing, Post, Request, Send, Unposted};
use super::ranks::{Ranks, Slot};
use crate::grown;
use crate::in_use::InUse;
use crate::mpi_event::RENDEZVOUS_BYTES;
use crate::output::*;
use crate::reorder::{ReorderBuffer, SyncId};

/// With more unmatched ends than this, the counterparts are not coming.
const MAX_PENDING: usize = 1 << 20;

/// What every step of the matching needs.
pub(crate) struct Context<'a> {
    pub ranks: &'a mut Ranks,
    pub buffer: &'a mut ReorderBuffer,
    pub definitions: &'a Definitions,
}

#[derive(Default)]
pub(crate) struct Messages {
    mailboxes: Vec<Mailbox>,
    order: u64,
    pending: usize,
}

#[inline(always)]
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

#[inline(always)]
pub(crate) fn unsent(to: WorldRank, envelope: Envelope, post: Option<Origin>, arrival: &Arrival) -> Message {
    let (Envelope { comm, source: from, tag }, Arrival { bytes, paused, time: received, .. }) =
        (envelope, *arrival);
    Message { from, to, comm, tag, bytes, send: None, post, receive: Some(arrival.origin), received, paused }
}

#[inline(always)]
fn take<T>(queue: &mut VecDeque<T>, index: usize) -> Option<T> {
    if index == 0 { queue.pop_front() } else { queue.remove(index) }
}

impl Messages {
    #[inline(always)]
    fn channel(&mut self, slot: Slot, envelope: Envelope) -> &mut Channel {
        grown(&mut self.mailboxes, slot).channels.open(envelope)
    }

    #[inline(always)]
    fn next_order(&mut self, slot: Slot, context: &mut Context) -> u64 {
        let mailbox = grown(&mut self.mailboxes, slot);
        if self.pending.max(mailbox.requests.overflow()).max(mailbox.wildcards.count()) > MAX_PENDING {
            std::hint::cold_path();
            (0..self.mailboxes.len()).for_each(|slot| self.gap(slot, context));
        }
        self.order += 1;
        self.order
    }

    /// Where to keep the request `id`.
    #[inline(always)]
    pub fn request(&mut self, slot: Slot, id: RequestId) -> &mut Request {
        self.mailboxes[slot].requests.entry(id)
    }

    #[inline(always)]
    pub fn recall(&mut self, slot: Slot, id: RequestId) -> Option<Request> {
        self.mailboxes.get_mut(slot).filter(|_| id.is_some())?.requests.remove(id)
    }

    /// Starts a send. `message` describes it as if it were never received.
    #[inline(always)]
    pub fn send(&mut self, sender: Slot, message: Message, context: &mut Context) -> Option<Outgoing> {
        let Message { comm, from: source, to: peer, tag, bytes, paused, .. } = message;
        let envelope = Envelope { comm, source, tag };
        let Some(receiver) = context.ranks.peer(sender, peer).filter(|_| envelope.is_exact()) else {
            context.ranks.all[sender].uncertain |= peer.known().is_none() || !envelope.is_exact();
            context.buffer.message(message);
            return None;
        };
        let order = self.next_order(sender, context);
        self.pending += 1;
        let Mailbox { channels, unreceived, wildcards, .. } = grown(&mut self.mailboxes, receiver);
        let channel = channels.open(envelope);
        let receive =
            channel.receives.get(channel.sends.len()).filter(|it| !wildcards.has_rival(envelope, it.0.order));
        let post = receive.and_then(|(post, _)| post.origin).map(|origin| origin.point());
        let (origin, was_unposted) = (message.send?, post.is_none());
        let send = Send { order, sender, origin, bytes, paused, may_be_cancelled: false, was_unposted };
        unreceived.push(&send);
        channel.sends.push_back(send);
        let (has_arrivals, bytes) = (!channel.arrived.is_empty(), bytes.known().unwrap_or(0));
        if was_unposted {
            let unposted = self.mailboxes[sender].unposted.new_entry(order);
            (unposted.bytes, unposted.post, unposted.held) = (bytes, None, None);
        }
        if has_arrivals {
            self.settle(receiver, envelope, context);
        }
        Some(Outgoing { order, receiver, envelope, bytes, post })
    }

    #[inline(always)]
    pub fn post(&mut self, slot: Slot, envelope: Envelope, origin: Origin, context: &mut Context) -> Post {
        let post =
            Post { order: self.next_order(slot, context), envelope, origin: Some(origin), is_freed: false };
        if envelope.is_exact() {
            self.pending += 1;
            self.channel(slot, envelope).receives.push_back((post, None));
        } else {
            self.mailboxes[slot].wildcards.push(post);
        }
        post
    }

    /// Ends a send, in the call of `sync`.
    #[inline(always)]
    pub fn complete(&mut self, sender: Slot, send: &Outgoing, sync: SyncId, buffer: &mut ReorderBuffer) {
        match send.post {
            // Its receive came first, so only a send that is held back for that needs it.
            Some(_) if send.bytes < RENDEZVOUS_BYTES => {}
            Some(_) => Self::await_post(send.post, send.bytes, sync, buffer),
            None => self.complete_unposted(sender, send, sync, buffer),
        }
    }

    #[inline(always)]
    fn complete_unposted(&mut self, sender: Slot, send: &Outgoing, sync: SyncId, buffer: &mut ReorderBuffer) {
        let Outgoing { order, receiver, envelope, bytes, .. } = *send;
        let Some(Unposted { mut post, .. }) = self.mailboxes[sender].unposted.remove(order) else { return };
        if post.is_none() && sync.is_some() {
            let mailbox = &self.mailboxes[receiver];
            let Some(channel) = mailbox.channels.get(envelope) else { return };
            let Some(index) = channel.place_of_send(order) else { return };
            let receive = channel.receives.get(index).map(|(post, _)| post);
            if mailbox.wildcards.has_rival(envelope, receive.map_or(u64::MAX, |post| post.order)) {
                buffer.hold(sync);
                *self.mailboxes[sender].unposted.new_entry(order) = Unposted { bytes, post, held: sync };
                return;
            }
            post = receive.and_then(|post| post.origin).map(|origin| origin.point());
        }
        Self::await_post(post, bytes, sync, buffer);
    }

    #[inline(always)]
    fn await_post(post: Option<Point>, bytes: u64, sync: SyncId, buffer: &mut ReorderBuffer) {
        if let Some(post) = post
            && let Some(pending) = buffer.pending(sync).filter(|pending| post.time <= pending.to)
        {
            pending.needs.push(Dependency::on_thread(WaitKind::LateReceiver, post, bytes));
        }
    }

    /// Ends a receive, whose posting may not have been seen.
    #[inline(always)]
    pub fn receive(&mut self, slot: Slot, post: Option<&Post>, arrival: Arrival, context: &mut Context) {
        if post.and_then(|post| self.receive_in_order(slot, post, &arrival, context)).is_none() {
            self.queue_arrival(slot, post.copied(), arrival, context);
        }
    }

    /// Matches a receive at once, if it and its send are the first of their channel and nothing is in doubt.
    #[inline(always)]
    fn receive_in_order(
        &mut self,
        slot: Slot,
        post: &Post,
        arrival: &Arrival,
        context: &mut Context,
    ) -> Option<()> {
        let mailbox = self.mailboxes.get_mut(slot).filter(|mailbox| mailbox.wildcards.count() == 0)?;
        let channel = mailbox.channels.get_mut(post.envelope).filter(|channel| channel.arrived.is_empty())?;
        channel.receives.front().filter(|(first, _)| first.order == post.order)?;
        let send = channel.sends.pop_front_if(|send| send.fits(arrival, 0, false))?;
        channel.receives.pop_front();
        mailbox.channels.tidy(post.envelope);
        self.pending -= 2;
        let message = unsent(context.ranks.all[slot].world, post.envelope, post.origin, arrival);
        self.pair(slot, &send, message, arrival.sync, context.buffer);
        Some(())
    }

    #[inline(never)]
    fn queue_arrival(&mut self, slot: Slot, post: Option<Post>, arrival: Arrival, context: &mut Context) {
        let post =
            post.unwrap_or(Post { order: 0, envelope: Envelope::default(), origin: None, is_freed: false });
        let mut envelope = post.envelope;
        let mut was_oldest_wildcard = false;
        if !envelope.is_exact() {
            was_oldest_wildcard = grown(&mut self.mailboxes, slot).wildcards.remove(&post);
            envelope.source = if arrival.peer.known().is_some() { arrival.peer } else { envelope.source };
            envelope.tag = if arrival.tag == ANY_TAG { envelope.tag } else { arrival.tag };
        }
        let exact = if envelope.is_exact() { Some(envelope) } else { self.infer(slot, envelope, context) };
        if let Some(envelope) = exact {
            let channel = self.channel(slot, envelope);
            let index = channel.place_of(post.order);
            match channel.arrived.back() {
                Some(&last) if last > post.order => channel
                    .arrived
                    .insert(channel.arrived.partition_point(|&order| order < post.order), post.order),
                _ => channel.arrived.push_back(post.order),
            }
            match channel.receives.get_mut(index) {
                Some((other, end @ None)) if other.order == post.order => *end = Some(arrival),
                _ => {
                    channel.receives.insert(index, (post, Some(arrival)));
                    self.pending += 1;
                }
            }
            context.buffer.hold(arrival.sync);
            self.settle(slot, envelope, context);
        } else {
            context.buffer.message(unsent(context.ranks.all[slot].world, envelope, post.origin, &arrival));
        }
        if was_oldest_wildcard {
            self.unblock(slot, context);
        }
    }

    fn unblock(&mut self, slot: Slot, context: &mut Context) {
        for envelope in std::mem::take(&mut self.mailboxes[slot].blocked) {
            self.settle(slot, envelope, context);
        }
    }

    /// Completes an envelope that the trace has only in part, where one sender alone fits it.
    #[cold]
    fn infer(&mut self, slot: Slot, envelope: Envelope, context: &mut Context) -> Option<Envelope> {
        let channels = self.mailboxes[slot].channels.iter();
        let fitting: Vec<_> = channels
            .filter(|(other, channel)| envelope.admits(*other) && !channel.sends.is_empty())
            .map(|(other, _)| other)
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
        let (to, buffer) = (&ranks[slot], &mut *context.buffer);
        let certain = sender.is_some_and(|sender| !ranks[sender].uncertain && !to.uncertain);
        // Two clocks can put a send after its receive. Where nothing is missing, the order alone decides.
        let tolerance = match sender.map(|sender| ranks[sender].host) {
            Some(host) if host != to.host && certain => Nanos::MAX,
            _ => 0,
        };
        loop {
            let mailbox = &mut self.mailboxes[slot];
            let Some(channel) = mailbox.channels.get_mut(envelope) else { return };
            let Some(&order) = channel.arrived.front() else { break };
            let index = channel.place_of(order);
            let Some(&(post, Some(arrival))) = channel.receives.get(index) else { return };
            if mailbox.wildcards.has_rival(envelope, post.order) {
                mailbox.blocked.insert(envelope);
                return;
            }
            let send = match channel.sends.get(index) {
                None if certain => return,
                Some(send) if send.fits(&arrival, tolerance, certain) => take(&mut channel.sends, index),
                _ => None,
            };
            take(&mut channel.receives, index);
            channel.arrived.pop_front();
            let is_last = channel.arrived.is_empty();
            self.pending -= 1 + usize::from(send.is_some());
            buffer.release(arrival.sync);
            let message = unsent(to.world, envelope, post.origin, &arrival);
            match send {
                Some(send) => self.pair(slot, &send, message, arrival.sync, buffer),
                None => buffer.message(message),
            }
            if is_last {
                break;
            }
        }
        self.mailboxes[slot].channels.tidy(envelope);
    }

    /// Joins `send` to the receive that `unsent` describes, whose call has the interval `sync`.
    #[inline(always)]
    fn pair(&mut self, slot: Slot, send: &Send, unsent: Message, sync: SyncId, buffer: &mut ReorderBuffer) {
        self.mailboxes[slot].unreceived.remove(send.order);
        let (size, posted) = (unsent.bytes.known().or(send.bytes.known()), unsent.post.map(|it| it.point()));
        if let Some(pending) = buffer.pending(sync) {
            let bytes = size.unwrap_or(0);
            pending.needs.push(Dependency::on_thread(WaitKind::LateSender, send.origin.point(), bytes));
            if let Some(posted) = posted.filter(|_| bytes >= RENDEZVOUS_BYTES) {
                pending.needs.push(Dependency::on_thread(WaitKind::LateSender, posted, bytes));
            }
        }
        self.tell_sender(send, posted, buffer);
        buffer.message(Message {
            bytes: size.into(),
            send: Some(send.origin),
            paused: send.paused,
            ..unsent
        });
    }

    #[inline(always)]
    fn tell_sender(&mut self, send: &Send, post: Option<Point>, buffer: &mut ReorderBuffer) {
        if !send.was_unposted {
            return;
        }
        let all = &mut self.mailboxes[send.sender].unposted;
        let Some(unposted) = all.get_mut(send.order) else { return };
        unposted.post = post;
        if unposted.held.is_some() {
            Self::await_post(post, unposted.bytes, unposted.held, buffer);
            buffer.release(unposted.held);
            all.remove(send.order);
        }
    }

    /// A probe that began at `since` has found a message, which no older receive can have claimed.
    pub fn probe(
        &mut self,
        slot: Slot,
        envelope: Envelope,
        since: Nanos,
        sync: SyncId,
        buffer: &mut ReorderBuffer,
    ) {
        let Some(channel) = grown(&mut self.mailboxes, slot).channels.get(envelope) else { return };
        let claimed =
            channel.receives.partition_point(|(post, _)| post.origin.is_none_or(|at| at.time < since));
        if let Some(send) = channel.sends.get(claimed) {
            buffer.depend(sync, Dependency::on_thread(WaitKind::LateSender, send.origin.point(), 0));
        }
    }

    /// Renames the call's waits for messages that are younger than one which the rank has yet to receive.
    #[inline(always)]
    pub fn mark_wrong_order(&self, slot: Slot, sync: SyncId, buffer: &mut ReorderBuffer) {
        let Some((oldest, pending)) = self.mailboxes[slot].unreceived.oldest_time().zip(buffer.pending(sync))
        else {
            return;
        };
        for need in pending.needs.iter_mut().filter(|need| need.kind == WaitKind::LateSender) {
            if need.met.time > pending.from.max(oldest) {
                need.kind = WaitKind::WrongOrder;
            }
        }
    }

    /// Forgets an operation. One that `never_happened` was cancelled or refused, and moved no message.
    pub fn forget(&mut self, slot: Slot, request: Request, never_happened: bool, context: &mut Context) {
        match request {
            Request::Send(Outgoing { order, receiver, envelope, .. }) => {
                self.mailboxes[slot].unposted.remove(order);
                let channel = self.channel(receiver, envelope);
                if let Some(index) = channel.place_of_send(order).filter(|_| never_happened) {
                    channel.sends.remove(index);
                    self.mailboxes[receiver].unreceived.remove(order);
                    self.pending -= 1;
                }
                self.settle(receiver, envelope, context);
            }
            Request::Receive(post) if !post.envelope.is_exact() => {
                self.mailboxes[slot].wildcards.remove(&post);
                context.ranks.all[slot].uncertain |= !never_happened;
                self.unblock(slot, context);
            }
            Request::Receive(post) => {
                let receives = &mut self.channel(slot, post.envelope).receives;
                match receives.binary_search_by_key(&post.order, |(other, _)| other.order) {
                    Ok(index) if receives[index].1.is_some() => {}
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
        if let Request::Send(send) = request {
            self.mailboxes[slot].freed_send = Some(Box::new((id, send)));
        }
        self.forget(slot, request, cancelled, context);
        true
    }

    fn doubt_freed_send(&mut self, slot: Slot, id: RequestId) -> Option<()> {
        let (_, send) = *self.mailboxes.get_mut(slot)?.freed_send.take_if(|it| it.0 == id)?;
        let channel = self.mailboxes.get_mut(send.receiver)?.channels.get_mut(send.envelope)?;
        let index = channel.place_of_send(send.order)?;
        channel.sends[index].may_be_cancelled = true;
        Some(())
    }

    fn abandon(&mut self, slot: Slot, envelope: Envelope, channel: Channel, context: &mut Context) {
        let to = context.ranks.all[slot].world;
        self.pending -= channel.sends.len() + channel.receives.len();
        for (index, send) in channel.sends.into_iter().enumerate() {
            self.mailboxes[slot].unreceived.remove(send.order);
            self.tell_sender(&send, None, context.buffer);
            let post =
                channel.receives.get(index).and_then(|(post, _)| post.origin.filter(|_| post.is_freed));
            if send.may_be_cancelled && post.is_none() {
                continue;
            }
            context
                .buffer
                .message(Message { post, ..unreceived(to, envelope, send.origin, send.bytes, send.paused) });
        }
        for (post, arrival) in channel.receives {
            if let Some(arrival) = arrival {
                context.buffer.release(arrival.sync);
                context.buffer.message(unsent(to, envelope, post.origin, &arrival));
            }
        }
    }

    /// Gives up all that is on its way to a rank, which may have received it unseen.
    pub fn gap(&mut self, slot: Slot, context: &mut Context) {
        context.ranks.all[slot].uncertain = true;
        let mut mailbox = std::mem::take(grown(&mut self.mailboxes, slot));
        mailbox.unposted.values().for_each(|send| context.buffer.release(send.held));
        for (envelope, channel) in mailbox.channels.extract(|_| true) {
            self.abandon(slot, envelope, channel, context);
        }
    }

    /// Gives up all that is on its way on `communicators`.
    pub fn abandon_communicators(&mut self, communicators: &FxHashSet<CommId>, context: &mut Context) {
        for slot in 0..self.mailboxes.len() {
            let mailbox = &mut self.mailboxes[slot];
            mailbox.wildcards.remove_communicators(communicators);
            for (envelope, channel) in mailbox.channels.extract(|it| communicators.contains(&it.comm)) {
                self.abandon(slot, envelope, channel, context);
            }
        }
    }

    /// Each send with no receive and each receive with no send: its call, its peer, and whether it receives.
    pub fn open<'a>(&'a self, ranks: &'a Ranks) -> impl Iterator<Item = (Origin, WorldRank, bool)> + 'a {
        self.mailboxes.iter().zip(&ranks.all).flat_map(|(mailbox, rank)| {
            mailbox.channels.iter().flat_map(|(envelope, Channel { sends, receives, .. })| {
                let unsent = receives.iter().skip(sends.len()).filter(|(_, arrival)| arrival.is_none());
                let unsent = unsent.filter_map(move |(post, _)| Some((post.origin?, envelope.source, true)));
                sends.iter().skip(receives.len()).map(|send| (send.origin, rank.world, false)).chain(unsent)
            })
        })
    }

    /// Adds the ids that the unmatched sends and receives name.
    pub fn mark(&self, used: &mut InUse) {
        for mailbox in &self.mailboxes {
            let receives = || mailbox.channels.iter().flat_map(|(_, channel)| &channel.receives);
            let posts = receives().map(|(post, _)| post).chain(mailbox.wildcards.iter());
            used.threads.extend(posts.filter_map(|post| Some(post.origin?.thread)));
            used.threads.extend(receives().filter_map(|(_, arrival)| Some(arrival.as_ref()?.origin.thread)));
            let sends = mailbox.channels.iter().flat_map(|(_, channel)| &channel.sends);
            used.threads.extend(sends.map(|send| send.origin.thread));
            used.threads.extend(mailbox.unposted.values().filter_map(|send| Some(send.post?.thread)));
            used.threads.extend(mailbox.requests.values().filter_map(Request::poster));
            let open = mailbox.channels.iter().filter(|(_, channel)| !channel.is_empty());
            used.communicators.extend(open.map(|(envelope, _)| envelope.comm));
            used.communicators.extend(mailbox.wildcards.iter().map(|post| post.envelope.comm));
        }
    }

    pub fn requests(&self, slot: Slot) -> impl Iterator<Item = &Request> {
        self.mailboxes.get(slot).into_iter().flat_map(|mailbox| mailbox.requests.values())
    }
}
