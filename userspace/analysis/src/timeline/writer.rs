//! Encodes the timelines of a shard's threads.

use rustc_hash::FxHashMap;
use weft_model::*;
use weft_proto::*;

use super::{LONG_SLICE_PERIODS, Strand, Timeline, record};
use crate::diagnosis::activity::Activity;
use crate::diagnosis::delays::may_synchronise;
use crate::diagnosis::profile::sample_period;
use crate::diagnosis::usage::{ends_run, starts_run};
use crate::store::Store;

/// Small, because a replay holds a block of every thread.
const BLOCK_BYTES: usize = 4000;

/// What decides a slice's strand, packed so that two are compared without a branch.
#[derive(Clone, Copy)]
struct Look([u64; 3]);

impl Look {
    /// That of no slice.
    const NONE: Self = Self([u64::MAX; 3]);

    /// `==` would go through memory.
    #[inline(always)]
    fn is(&self, Self([first, second, third]): Self) -> bool {
        (self.0[0] ^ first) | (self.0[1] ^ second) | (self.0[2] ^ third) == 0
    }

    #[inline(always)]
    fn of(slice: &Slice) -> Self {
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let (scope, ids) = match slice.scope {
            Scope::Code { after, within } => (0, pair(after.0, within.0)),
            Scope::Call(function) => (1, function.0.into()),
            Scope::Pool => (2, 0),
            Scope::Unknown => (3, 0),
        };
        let sched = match slice.sched {
            Sched::Unknown | Sched::Running => 0,
            Sched::Interrupted(name) => pair(1, name.0),
            Sched::Runnable(holder) => pair(2, holder.0),
            Sched::Asleep | Sched::Stalled => 3,
        };
        Self([ids, sched, pair(scope << 1 | u32::from(slice.paused), slice.syscall.0)])
    }
}

#[derive(Default)]
struct Open {
    block: Vec<u8>,
    /// Where the last slice ended.
    end: Nanos,
    /// Where that slice's code is in `block`, if it is the last record there.
    last_at: Option<usize>,
    /// Twice the last strand of the program's own code, plus 1 if another slice has followed that.
    context: usize,
    /// For each context, the look and the strand of the slice that came next last time. Programs loop, so this mostly
    /// spares a look-up.
    followers: Vec<(Look, u32)>,
    timeline: Timeline,
    indices: FxHashMap<(Activity, Scope, bool), u32>,
    /// Its process has left `MPI_Finalize`.
    has_finalised: bool,
    /// The samples in the next slice.
    samples: Vec<StackId>,
    pooled: FxHashMap<(u32, StackId), u64>,
    calls: FlatMap<(FunctionId, StackId), Nanos>,
}

impl Open {
    #[cold]
    fn new() -> Box<Self> {
        Box::default()
    }

    #[inline(never)]
    fn find_strand(&mut self, slice: Slice, definitions: &Definitions) -> u32 {
        let (Slice { thread, scope, paused, .. }, activity) = (slice, Activity::of(&slice, definitions));
        let look = Look::of(&slice);
        self.timeline.span.get_or_insert((slice.from, slice.to));
        let strand = *self.indices.entry((activity, scope, paused)).or_insert_with(|| {
            let strand = self.timeline.strands.len() as u32;
            let function = if let Scope::Call(id) = scope { Some(&definitions.functions[id]) } else { None };
            self.timeline.works |= function.is_some_and(|function| function.role() != Role::Other);
            let is_outside = self.has_finalised || function.is_some_and(|it| starts_run(it) || ends_run(it));
            self.timeline.strands.push(Strand { thread, activity, scope, paused, is_outside, total_ns: 0 });
            self.followers.extend([(look, strand); 2]);
            strand
        });
        self.followers[self.context] = (look, strand);
        strand
    }

    #[inline(never)]
    fn put_long(&mut self, tag: u32, value: u32, time: Nanos) {
        self.last_at = (tag == record::LONG_SLICE).then_some(self.block.len() + record::VALUE_OFFSET);
        record::put_long(&mut self.block, tag, value, time);
    }

    /// Gives the samples so far to a slice of `strand`, unless that `is_long`.
    #[cold]
    fn pool_samples(&mut self, strand: u32, is_long: bool) {
        for stack in self.samples.drain(..).filter(|_| !is_long) {
            *self.pooled.entry((strand, stack)).or_default() += 1;
        }
    }

    #[cold]
    fn end_block(&mut self, store: &Store) {
        self.timeline.blocks.push(store.append(&self.block));
        self.block.clear();
        self.last_at = None;
    }
}

pub(crate) struct TimelineWriter<'a> {
    store: &'a Store,
    threads: Vec<Option<Box<Open>>>,
}

impl<'a> TimelineWriter<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self { store, threads: Vec::new() }
    }

    /// The timeline of `thread`, with room for a record.
    #[inline(always)]
    fn open(&mut self, thread: ThreadId) -> &mut Open {
        let open = grown(&mut self.threads, thread.index()).get_or_insert_with(Open::new);
        if open.block.len() >= BLOCK_BYTES {
            open.end_block(self.store);
        }
        open
    }

    /// Gives the later slices of a process's threads new strands, as the analysed run begins or `has_ended`.
    #[cold]
    fn change_phase(&mut self, process: ProcessId, has_ended: bool, definitions: &Definitions) {
        let own =
            (0..).zip(&mut self.threads).filter(|(id, _)| definitions.process_of(ThreadId(*id)) == process);
        for open in own.filter_map(|(_, open)| open.as_mut()) {
            open.has_finalised = has_ended;
            open.indices.clear();
            open.followers.fill((Look::NONE, 0));
            open.timeline.strands.iter_mut().for_each(|strand| strand.is_outside |= !has_ended);
        }
    }

    pub fn finish(self) -> Vec<Timeline> {
        let close = |(thread, open): (u32, Option<Box<Open>>)| {
            let mut open = open?;
            open.end_block(self.store);
            let Open { mut timeline, pooled, calls, end, .. } = *open;
            timeline.calls = calls.iter().map(|((function, stack), &ns)| (function, stack, ns)).collect();
            (timeline.thread, timeline.span) =
                (ThreadId(thread), timeline.span.map(|(start, _)| (start, end)));
            timeline.pooled =
                pooled.into_iter().map(|((strand, stack), count)| (strand, stack, count)).collect();
            Some(timeline)
        };
        (0..).zip(self.threads).filter_map(close).collect()
    }
}

impl Observer for TimelineWriter<'_> {
    #[inline(always)]
    fn slice(&mut self, slice: &Slice, definitions: &Definitions) {
        let Slice { thread, from, to, .. } = *slice;
        let (open, length) = (self.open(thread), to - from);
        let strand = match open.followers.get(open.context) {
            Some((expected, strand)) if expected.is(Look::of(slice)) => *strand,
            _ => open.find_strand(*slice, definitions),
        };
        if !open.samples.is_empty() {
            open.pool_samples(strand, length / LONG_SLICE_PERIODS >= sample_period(thread, definitions));
        }
        if from != open.end {
            open.put_long(record::JUMP, 0, from);
        }
        let tag = record::FIRST_SHORT_SLICE + 2 * strand;
        if tag < 1 << record::TAG_BITS && length < 1 << (32 - record::TAG_BITS) {
            open.last_at = Some(open.block.len());
            open.block.extend_from_slice(&((length as u32) << record::TAG_BITS | tag).to_le_bytes());
        } else {
            open.put_long(record::LONG_SLICE, 2 * strand, to);
        }
        let is_code = matches!(slice.scope, Scope::Code { .. });
        (open.end, open.context) = (to, if is_code { 2 * strand as usize } else { open.context | 1 });
        open.timeline.strands[strand as usize].total_ns += length;
    }

    fn sample(&mut self, sample: &Sample, _: &Definitions) {
        let open = self.open(sample.thread);
        let is_own_code = !sample.paused && matches!(sample.scope, Scope::Code { .. });
        open.samples.push(sample.stack);
        open.put_long(record::SAMPLE, sample.stack.0 << 1 | u32::from(is_own_code), sample.time);
    }

    #[inline(always)]
    fn call(&mut self, call: &Call, definitions: &Definitions) {
        let function = &definitions.functions[call.origin.function];
        if call.origin.stack.is_some() && function.api().is_runtime() {
            let ns = self.open(call.origin.thread).calls.entry((call.origin.function, call.origin.stack));
            *ns = ns.saturating_add(call.exit - call.origin.time);
        }
        if may_synchronise(function.role()) {
            let open = self.open(call.origin.thread);
            match open.last_at.filter(|_| call.exit == open.end) {
                Some(at) => open.block[at] |= record::ENDS_SYNCED,
                None => open.put_long(record::SYNCED, 0, call.exit),
            }
            if starts_run(function) {
                open.put_long(record::INITIALISED, 0, call.exit);
            }
            if starts_run(function) || ends_run(function) {
                self.change_phase(
                    definitions.process_of(call.origin.thread),
                    ends_run(function),
                    definitions,
                );
            }
        }
    }
}
