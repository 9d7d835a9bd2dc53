//! Counts calls, messages and regions.

use serde::{Deserialize, Serialize};
use weft_model::*;
use weft_proto::*;

use super::devices::TINY_TRANSFER_BYTES;
use super::folded::add_pair;

/// A message below this size costs its latency rather than its bytes.
const SMALL_MESSAGE_BYTES: u64 = 1024;
/// A message that is sent this soon after the last could have waited for it.
const BURST_NS: Nanos = 20_000;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct CallTally {
    pub count: u64,
    pub total_ns: Nanos,
    pub wait_ns: Nanos,
    pub bytes: u64,
    /// The calls that were not timed.
    pub counted: u64,
    /// The calls that moved little data, and their time less their waits for other threads.
    pub small: u64,
    pub small_ns: Nanos,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct MessageTally {
    pub count: u64,
    pub bytes: u64,
    pub unknown_sizes: u64,
    pub unmatched: u64,
    /// How many were small, and how many of those could have travelled with the one before.
    pub small: u64,
    pub repeats: u64,
    /// When the last was sent, and received.
    last: (Nanos, Nanos),
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct RegionTally {
    pub site: FrameId,
    pub instances: u64,
    pub threads: u32,
    pub total_ns: Nanos,
    pub nested: bool,
    pub members: FlatMap<ThreadId, Member>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Tallies {
    /// For each process.
    pub calls: Vec<FlatMap<(FunctionId, FrameId), CallTally>>,
    /// By the process that saw them, the peer, and whether that process sent them. A matched message is
    /// counted at its sender.
    pub messages: FlatMap<(ProcessId, WorldRank, bool), MessageTally>,
    /// By how many bits their size has: the count and the bytes of the messages that were seen to be sent.
    pub message_sizes: Vec<(u64, u64)>,
    pub regions: FlatMap<(ProcessId, FrameId), RegionTally>,
}

pub(crate) fn add(sum: &mut u64, amount: u64) {
    *sum = sum.saturating_add(amount);
}

fn add_member(sum: &mut Member, more: Member) {
    add(&mut sum.work_ns, more.work_ns);
    add(&mut sum.barrier_ns, more.barrier_ns);
    add(&mut sum.lock_ns, more.lock_ns);
}

impl CallTally {
    fn merge(&mut self, more: Self) {
        add(&mut self.count, more.count);
        add(&mut self.total_ns, more.total_ns);
        add(&mut self.wait_ns, more.wait_ns);
        add(&mut self.bytes, more.bytes);
        add(&mut self.counted, more.counted);
        add(&mut self.small, more.small);
        add(&mut self.small_ns, more.small_ns);
    }
}

impl MessageTally {
    fn merge(&mut self, more: Self) {
        add(&mut self.count, more.count);
        add(&mut self.bytes, more.bytes);
        add(&mut self.unknown_sizes, more.unknown_sizes);
        add(&mut self.unmatched, more.unmatched);
        add(&mut self.small, more.small);
        add(&mut self.repeats, more.repeats);
    }
}

impl RegionTally {
    fn merge(&mut self, more: Self) {
        self.site = more.site;
        self.threads = self.threads.max(more.threads);
        self.nested |= more.nested;
        add(&mut self.instances, more.instances);
        add(&mut self.total_ns, more.total_ns);
        self.members.absorb(more.members, Some, add_member);
    }
}

#[inline(always)]
fn is_small(call: &Call, definitions: &Definitions) -> bool {
    let is_little = match definitions.functions[call.origin.function].role() {
        Role::PointToPoint | Role::Start | Role::Wait => call.bytes < SMALL_MESSAGE_BYTES,
        Role::Enqueue => (1..TINY_TRANSFER_BYTES).contains(&call.bytes),
        _ => false,
    };
    is_little && !call.partial
}

impl Tallies {
    #[inline(always)]
    fn tally(&mut self, origin: &Origin, definitions: &Definitions) -> &mut CallTally {
        let calls = grown(&mut self.calls, definitions.process_of(origin.thread).index());
        calls.entry((origin.function, origin.site))
    }

    #[inline(always)]
    pub fn call(&mut self, call: &Call, definitions: &Definitions) {
        let (ns, is_small) = (call.exit - call.origin.time, is_small(call, definitions));
        let tally = self.tally(&call.origin, definitions);
        add(&mut tally.count, 1);
        add(&mut tally.total_ns, ns);
        add(&mut tally.wait_ns, call.wait_ns);
        add(&mut tally.bytes, call.bytes);
        if is_small {
            tally.small += 1;
            add(&mut tally.small_ns, ns.saturating_sub(call.wait_ns));
        }
    }

    /// Adds the waits of a call that was counted without them.
    #[inline(always)]
    pub fn add_wait(&mut self, call: &Call, definitions: &Definitions) {
        let small_wait_ns = if is_small(call, definitions) { call.wait_ns } else { 0 };
        let tally = self.tally(&call.origin, definitions);
        add(&mut tally.wait_ns, call.wait_ns);
        tally.small_ns = tally.small_ns.saturating_sub(small_wait_ns);
    }

    pub fn counted(&mut self, counted: &Counted, definitions: &Definitions) {
        let tally = self.tally(&counted.origin, definitions);
        add(&mut tally.count, counted.count);
        add(&mut tally.counted, counted.count);
        add(&mut tally.total_ns, counted.wait_ns);
        add(&mut tally.wait_ns, counted.wait_ns);
    }

    pub fn range(&mut self, thread: ThreadId, function: FunctionId, ns: Nanos, definitions: &Definitions) {
        let tally = self.tally(&Origin { thread, function, ..Default::default() }, definitions);
        add(&mut tally.count, 1);
        add(&mut tally.total_ns, ns);
    }

    pub fn polls(&mut self, polls: &Polls, definitions: &Definitions) {
        let tally = self.tally(&polls.origin, definitions);
        add(&mut tally.count, polls.count);
        add(&mut tally.total_ns, polls.busy_ns);
    }

    #[inline(always)]
    pub fn message(&mut self, message: &Message, definitions: &Definitions) {
        if message.paused {
            return;
        }
        let key = match (&message.send, &message.receive) {
            (Some(send), _) => (definitions.process_of(send.thread), message.to, true),
            (None, receive) => {
                (definitions.process_of(receive.map_or(ThreadId::NONE, |it| it.thread)), message.from, false)
            }
        };
        let tally = self.messages.entry(key);
        tally.count += 1;
        add(&mut tally.bytes, message.bytes.known().unwrap_or(0));
        tally.unknown_sizes += u64::from(message.bytes.known().is_none());
        tally.unmatched += u64::from(!message.is_matched());
        let Some((send, bytes)) = message.send.zip(message.bytes.known()) else { return };
        add_pair(grown(&mut self.message_sizes, (u64::BITS - bytes.leading_zeros()) as usize), (1, bytes));
        let (sent, received) = std::mem::replace(&mut tally.last, (send.time, message.received));
        if bytes >= SMALL_MESSAGE_BYTES {
            return;
        }
        tally.small += 1;
        if send.time < received {
            tally.repeats += u64::from(send.time.abs_diff(sent) < BURST_NS);
        } else if send.time.abs_diff(sent) < BURST_NS {
            // It may answer a reply to the last.
            let peer = definitions.process_of(message.receive.map_or(ThreadId::NONE, |it| it.thread));
            if self.messages.get((peer, message.from, true)).is_none_or(|replies| replies.last.1 < sent) {
                self.messages.entry(key).repeats += 1;
            }
        }
    }

    pub fn region(&mut self, region: &Region, definitions: &Definitions) {
        let tally = self.regions.entry((definitions.process_of(region.origin.thread), region.body));
        (tally.site, tally.instances) = (region.origin.site, tally.instances + 1);
        tally.threads = tally.threads.max(region.members.len() as u32);
        tally.nested |= region.nested;
        add(&mut tally.total_ns, region.end - region.origin.time);
        for member in &region.members {
            add_member(tally.members.entry(member.thread), *member);
        }
    }

    /// Adds the calls and regions of a shard. It has no messages, which are counted once they are matched.
    pub fn absorb(&mut self, mut shard: Self, ids: &Translation) {
        for (process, calls) in (0..).map(ProcessId).zip(shard.calls) {
            let rename = |(function, site)| Some((ids.id(function), ids.id(site)));
            grown(&mut self.calls, ids.id(process).index()).absorb(calls, rename, CallTally::merge);
        }
        for region in shard.regions.values_mut() {
            region.site = ids.id(region.site);
            region.members.rekey(|thread| Some(ids.id(thread)), add_member);
        }
        self.regions.absorb(
            shard.regions,
            |(process, body)| Some((ids.id(process), ids.id(body))),
            RegionTally::merge,
        );
    }

    pub fn fold(&mut self, folding: &Folding) {
        for (id, aggregate) in &folding.processes {
            let calls = std::mem::take(grown(&mut self.calls, id.index()));
            grown(&mut self.calls, aggregate.index()).absorb(calls, Some, CallTally::merge);
        }
        self.messages
            .rekey(|(process, peer, sent)| Some((folding.process(process), peer, sent)), MessageTally::merge);
        self.regions.rekey(|(process, body)| Some((folding.process(process), body)), RegionTally::merge);
        for region in self.regions.values_mut() {
            region.members.rekey(|thread| Some(folding.thread(thread)), add_member);
        }
    }
}
