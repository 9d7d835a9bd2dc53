//! Drains the inline library's rings. A process's threads are merged in time order, because a request or a
//! region that one of them starts may be finished by another.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use weft_ebpf_probes::layout;
use weft_ebpf_probes::raw::{Head, Record};
use weft_ebpf_probes::ring::{Corrupt, FOLDS};
use weft_proto::{Lane, Nanos, State};

use super::Session;
use crate::calls::{Context, Shared};
use crate::clock::Clock;
use crate::output::Output;
use crate::procfs;
use crate::rendezvous::Ring;
use crate::tasks::Process;

/// Records are copied out this many words at a time, so that they are decoded from the cache.
const BATCH_WORDS: usize = 8 << 10;

/// How far to drain.
#[derive(Clone, Copy)]
pub enum Until {
    Time(Nanos),
    /// This thread has exited at this time, and its ring is done with.
    ThreadEnd(u32, Nanos),
    /// All the rings are done with.
    ProcessEnd(Nanos),
}

impl Ring {
    /// The next record's time on the lane's clock.
    #[inline]
    fn peek(&mut self) -> Result<Option<u64>, Corrupt> {
        if self.decoded >= self.words.len() {
            self.decoded = 0;
            self.consumer.take(&mut self.words, BATCH_WORDS)?;
        }
        Ok(self.repeats.time(&self.words[self.decoded..]))
    }
}

struct Drain<'a> {
    out: &'a mut Output,
    shared: &'a mut Shared,
    clock: &'a Clock,
}

impl Drain<'_> {
    /// Finds the ring's thread.
    fn resolve(&mut self, process: &mut Process, ring: &mut Ring, time: Nanos) -> u32 {
        let (pid, own_tid) = (process.about.pid, ring.consumer.header().tid.load(Acquire));
        let tid = *ring.tid.get_or_insert_with(|| {
            match *process.in_inner_namespace.get_or_insert_with(|| procfs::is_in_inner_namespace(pid)) {
                // A thread that has gone cannot be looked up, but may be the only one with no ring yet.
                true => procfs::translate_tid(pid, own_tid)
                    .or(process.threads.keys().copied().find(|_| process.threads.len() == 1))
                    .unwrap_or(own_tid),
                false => own_tid,
            }
        });
        if !process.threads.contains_key(&tid) {
            process.add_thread(self.out, tid, process.about.name.clone(), time, (State::Unknown, 0));
        }
        tid
    }

    /// Decodes the ring's records up to `limit` on the lane's clock, and returns the next one's time.
    #[inline]
    fn run(
        &mut self,
        process: &mut Process,
        ring: &mut Ring,
        first: u64,
        limit: u64,
    ) -> Result<Option<u64>, Corrupt> {
        let tid = match ring.tid.filter(|tid| process.threads.contains_key(tid)) {
            Some(tid) => tid,
            None => self.resolve(process, ring, self.clock.time(first)),
        };
        let thread = process.threads.get_mut(&tid).ok_or(Corrupt)?;
        let mut cx =
            Context { out: self.out, streams: &mut thread.streams, clock: self.clock, lane: Lane::Inline };
        while let Some(ticks) = ring.peek()? {
            if ticks > limit {
                return Ok(Some(ticks));
            }
            let (calls, words) = (&mut process.calls, &ring.words[ring.decoded..]);
            let replayed = ring.repeats.replay(calls, self.shared, &mut thread.calls, &mut cx, words, limit);
            ring.decoded += replayed;
            if replayed == 0 {
                let (length, record) = ring.repeats.parse(words).ok_or(Corrupt)?;
                ring.decoded += length;
                calls.decode(self.shared, &mut thread.calls, &mut cx, self.clock.time(ticks), &record);
            }
        }
        Ok(None)
    }

    /// Takes the polls and losses that the ring's thread had yet to write, and lets the ring go.
    fn retire(&mut self, process: &mut Process, mut ring: Ring, is_corrupt: bool, now: Nanos, until: Until) {
        let header = ring.consumer.header();
        // This ends the whole process's session, and a forked child may still be looking at a thread's ring.
        if is_corrupt || matches!(until, Until::ProcessEnd(_)) {
            header.abandoned.store(1, Relaxed);
        }
        let folds: Vec<_> = std::iter::from_fn(|| header.take_oldest_fold())
            .take(if is_corrupt { 0 } else { FOLDS })
            .collect();
        let (dropped, since) = match is_corrupt {
            true => (1, now),
            false => {
                (header.dropped.load(Relaxed), self.clock.time(header.dropped_since.load(Relaxed)).min(now))
            }
        };
        if folds.is_empty() && dropped == 0 {
            return;
        }
        let tid = self.resolve(process, &mut ring, now);
        let Some(thread) = process.threads.get_mut(&tid) else { return };
        let mut cx =
            Context { out: self.out, streams: &mut thread.streams, clock: self.clock, lane: Lane::Inline };
        for (function, ticks, body) in folds {
            let record = Record { head: Head::new(layout::POLLS, 0, function), time: ticks, body: &body };
            process.calls.decode(
                self.shared,
                &mut thread.calls,
                &mut cx,
                self.clock.time(ticks).min(now),
                &record,
            );
        }
        if dropped > 0 {
            process.calls.lose(&mut thread.calls, &mut cx, since, now, dropped);
        }
        if is_corrupt {
            self.out.notice(
                process.id(),
                format!("{} overwrote weft's ring, so its later calls are not recorded.", process.about.name),
            );
        }
    }

    fn process(&mut self, process: &mut Process, until: Until) -> f32 {
        let (Until::Time(time) | Until::ThreadEnd(_, time) | Until::ProcessEnd(time)) = until;
        let mut rings = std::mem::take(&mut process.rings);
        let (mut fullest, mut corrupt, mut closed) = (0f32, Vec::new(), Vec::new());
        let mut heap = BinaryHeap::new();
        for (index, ring) in rings.iter_mut().enumerate() {
            if ring.consumer.header().closed.load(Acquire) != 0 {
                closed.push(index);
            }
            match ring.consumer.begin().and_then(|fill| Ok((fill, ring.peek()?))) {
                Ok((fill, next)) => {
                    fullest = fullest.max(fill);
                    heap.extend(next.map(|ticks| Reverse((ticks, index))));
                }
                Err(Corrupt) => corrupt.push(index),
            }
        }
        let last = self.clock.ticks(time);
        while let Some(Reverse((first, index))) = heap.pop().filter(|Reverse((first, _))| *first <= last) {
            let limit = heap.peek().map_or(last, |Reverse((ticks, _))| last.min(*ticks));
            match self.run(process, &mut rings[index], first, limit) {
                Ok(next) => heap.extend(next.map(|ticks| Reverse((ticks, index)))),
                Err(Corrupt) => corrupt.push(index),
            }
        }
        for (index, mut ring) in rings.into_iter().enumerate() {
            let is_done = match until {
                Until::ProcessEnd(_) => true,
                Until::ThreadEnd(tid, _)
                    if ring.tid == Some(tid) || ring.consumer.header().tid.load(Acquire) == tid =>
                {
                    true
                }
                _ => closed.contains(&index) && ring.peek() == Ok(None),
            };
            match (is_done, corrupt.contains(&index)) {
                (false, false) => process.rings.push(ring),
                (_, is_corrupt) => self.retire(process, ring, is_corrupt, time, until),
            }
        }
        fullest
    }
}

impl Session {
    pub(super) fn drain_rings(&mut self, pid: u32, until: Until) {
        if let Some(process) = self.processes.get_mut(&pid).filter(|process| !process.rings.is_empty()) {
            Drain { out: &mut self.out, shared: &mut self.shared, clock: &self.clock }
                .process(process, until);
        }
    }

    /// Drains every ring up to `time`, and returns how full the fullest was.
    pub(super) fn drain_all_rings(&mut self, time: Nanos) -> f32 {
        let mut drain = Drain { out: &mut self.out, shared: &mut self.shared, clock: &self.clock };
        let processes = self.processes.values_mut().filter(|process| !process.rings.is_empty());
        processes.map(|process| drain.process(process, Until::Time(time))).fold(0.0, f32::max)
    }
}
