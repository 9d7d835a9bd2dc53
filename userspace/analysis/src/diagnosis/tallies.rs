//! Counts calls, messages and regions.

use std::hash::Hash;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use weft_model::*;
use weft_proto::*;

use super::devices::TINY_TRANSFER_BYTES;
use super::folded::{merge_maps, rekey, renamed};

/// A message below this size costs its latency rather than its bytes.
const SMALL_MESSAGE_BYTES: u64 = 1024;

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
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct RegionTally {
    pub site: FrameId,
    pub instances: u64,
    pub threads: u32,
    pub total_ns: Nanos,
    pub nested: bool,
    pub members: FxHashMap<ThreadId, Member>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Tallies {
    /// For each process.
    pub calls: Vec<FxHashMap<(FunctionId, FrameId), CallTally>>,
    /// By the process that saw them, the peer, and whether that process sent them. A matched message is
    /// counted at its sender.
    pub messages: FxHashMap<(ProcessId, WorldRank, bool), MessageTally>,
    pub regions: FxHashMap<(ProcessId, FrameId), RegionTally>,
}

pub(crate) fn add(sum: &mut u64, amount: u64) {
    *sum = sum.saturating_add(amount);
}

/// Changes the value of `key`, which is made if it is missing. Where it mostly is there, that is faster than `entry`.
#[inline(always)]
pub(crate) fn update<K: Hash + Eq, V: Default>(
    map: &mut FxHashMap<K, V>,
    key: K,
    change: impl FnOnce(&mut V),
) {
    change(match map.get_mut(&key) {
        Some(value) => value,
        None => {
            std::hint::cold_path();
            map.entry(key).or_default()
        }
    })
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
    }
}

impl RegionTally {
    fn merge(&mut self, more: Self) {
        self.site = more.site;
        self.threads = self.threads.max(more.threads);
        self.nested |= more.nested;
        add(&mut self.instances, more.instances);
        add(&mut self.total_ns, more.total_ns);
        merge_maps(&mut self.members, more.members, add_member);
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
    fn tally(&mut self, origin: &Origin, definitions: &Definitions, change: impl FnOnce(&mut CallTally)) {
        let calls = grown(&mut self.calls, definitions.process_of(origin.thread).index());
        update(calls, (origin.function, origin.site), change);
    }

    #[inline(always)]
    pub fn call(&mut self, call: &Call, definitions: &Definitions) {
        let (ns, is_small) = (call.exit - call.origin.time, is_small(call, definitions));
        self.tally(&call.origin, definitions, |tally| {
            add(&mut tally.count, 1);
            add(&mut tally.total_ns, ns);
            add(&mut tally.wait_ns, call.wait_ns);
            add(&mut tally.bytes, call.bytes);
            if is_small {
                tally.small += 1;
                add(&mut tally.small_ns, ns.saturating_sub(call.wait_ns));
            }
        });
    }

    /// Adds the waits of a call that was counted without them.
    #[inline(always)]
    pub fn add_wait(&mut self, call: &Call, definitions: &Definitions) {
        let small_wait_ns = if is_small(call, definitions) { call.wait_ns } else { 0 };
        self.tally(&call.origin, definitions, |tally| {
            add(&mut tally.wait_ns, call.wait_ns);
            tally.small_ns = tally.small_ns.saturating_sub(small_wait_ns);
        });
    }

    pub fn counted(&mut self, counted: &Counted, definitions: &Definitions) {
        self.tally(&counted.origin, definitions, |tally| {
            add(&mut tally.count, counted.count);
            add(&mut tally.counted, counted.count);
            add(&mut tally.total_ns, counted.wait_ns);
            add(&mut tally.wait_ns, counted.wait_ns);
        });
    }

    pub fn polls(&mut self, polls: &Polls, definitions: &Definitions) {
        self.tally(&polls.origin, definitions, |tally| {
            add(&mut tally.count, polls.count);
            add(&mut tally.total_ns, polls.busy_ns);
        });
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
        update(&mut self.messages, key, |tally| {
            tally.count += 1;
            add(&mut tally.bytes, message.bytes.known().unwrap_or(0));
            tally.unknown_sizes += u64::from(message.bytes.known().is_none());
            tally.unmatched += u64::from(!message.is_matched());
        });
    }

    pub fn region(&mut self, region: &Region, definitions: &Definitions) {
        let tally =
            self.regions.entry((definitions.process_of(region.origin.thread), region.body)).or_default();
        (tally.site, tally.instances) = (region.origin.site, tally.instances + 1);
        tally.threads = tally.threads.max(region.members.len() as u32);
        tally.nested |= region.nested;
        add(&mut tally.total_ns, region.end - region.origin.time);
        for member in &region.members {
            add_member(tally.members.entry(member.thread).or_default(), *member);
        }
    }

    /// Adds the calls and regions of a shard. It has no messages, which are counted once they are matched.
    pub fn absorb(&mut self, shard: Self, ids: &Translation) {
        for (process, calls) in (0..).map(ProcessId).zip(shard.calls).filter(|(_, calls)| !calls.is_empty()) {
            let calls = renamed(calls, |(function, site)| (ids.id(function), ids.id(site)));
            merge_maps(grown(&mut self.calls, ids.id(process).index()), calls, CallTally::merge);
        }
        for ((process, body), region) in shard.regions {
            let members = renamed(region.members, |thread| ids.id(thread));
            let region = RegionTally { site: ids.id(region.site), members, ..region };
            self.regions.insert((ids.id(process), ids.id(body)), region);
        }
    }

    pub fn fold(&mut self, folding: &Folding) {
        for (id, aggregate) in &folding.processes {
            let calls = std::mem::take(grown(&mut self.calls, id.index()));
            merge_maps(grown(&mut self.calls, aggregate.index()), calls, CallTally::merge);
        }
        let rename = |(process, peer, sent)| (folding.process(process), peer, sent);
        rekey(&mut self.messages, rename, MessageTally::merge);
        rekey(&mut self.regions, |(process, body)| (folding.process(process), body), RegionTally::merge);
        for region in self.regions.values_mut() {
            rekey(&mut region.members, |thread| folding.thread(thread), add_member);
        }
    }
}
