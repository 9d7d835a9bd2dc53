//! Encodes the timelines of a shard's threads.

use rustc_hash::FxHashMap;
use weft_model::*;
use weft_proto::varint::Encoder;
use weft_proto::*;

use super::{LONG_SLICE_PERIODS, Strand, Timeline, tag};
use crate::diagnosis::activity::Activity;
use crate::diagnosis::delays::may_synchronise;
use crate::diagnosis::profile::sample_period;
use crate::diagnosis::usage::starts_run;
use crate::store::Store;

/// Small, because a replay holds a block of every thread.
const BLOCK_BYTES: usize = 4000;

/// What decides a slice's strand.
type Look = (Scope, Sched, FunctionId, bool);

#[derive(Default)]
struct Open {
    out: Encoder,
    /// Where the last slice ended, and its strand.
    end: Nanos,
    last: usize,
    /// Where that slice is in `out`, if it is the last record there.
    last_at: Option<usize>,
    /// For each strand, the look and the strand of the slice that followed it last time. Programs loop, so this mostly
    /// spares a look-up.
    followers: Vec<(Look, u32)>,
    timeline: Timeline,
    indices: FxHashMap<(Activity, Scope, bool), u32>,
    /// The samples in the next slice.
    samples: Vec<StackId>,
    pooled: FxHashMap<(u32, StackId), u64>,
}

impl Open {
    #[inline(never)]
    fn find_strand(&mut self, slice: &Slice, look: Look, definitions: &Definitions) -> u32 {
        let (Slice { thread, scope, paused, .. }, activity) = (*slice, Activity::of(slice, definitions));
        let strand = *self.indices.entry((activity, scope, paused)).or_insert_with(|| {
            let strand = self.timeline.strands.len() as u32;
            self.timeline.works |=
                matches!(scope, Scope::Call(function) if definitions.functions[function].role() != Role::Other);
            self.timeline.strands.push(Strand { thread, activity, scope, paused, total_ns: 0 });
            self.followers.push((look, strand));
            strand
        });
        self.followers[self.last] = (look, strand);
        strand
    }

    #[inline]
    fn put_timed(&mut self, tag: u64, time: Nanos) {
        self.last_at = None;
        self.out.put(tag);
        self.out.put_signed(time.wrapping_sub(self.end) as i64);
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
        let open = grown(&mut self.threads, thread.index()).get_or_insert_default();
        if open.out.bytes().len() >= BLOCK_BYTES {
            open.timeline.blocks.push(self.store.append(open.out.bytes()));
            open.out.clear();
            open.last_at = None;
        }
        open
    }

    pub fn finish(self) -> Vec<Timeline> {
        let close = |(thread, open): (u32, Option<Box<Open>>)| {
            let Open { out, mut timeline, pooled, .. } = *open?;
            timeline.thread = ThreadId(thread);
            timeline.blocks.push(self.store.append(out.bytes()));
            timeline.pooled =
                pooled.into_iter().map(|((strand, stack), count)| (strand, stack, count)).collect();
            Some(timeline)
        };
        (0..).zip(self.threads).filter_map(close).collect()
    }
}

impl Observer for TimelineWriter<'_> {
    #[inline]
    fn slice(&mut self, slice: &Slice, definitions: &Definitions) {
        let Slice { thread, from, to, .. } = *slice;
        let (open, look) = (self.open(thread), (slice.scope, slice.sched, slice.syscall, slice.paused));
        let strand = match open.followers.get(open.last) {
            Some(&(expected, strand)) if expected == look => strand,
            _ => open.find_strand(slice, look, definitions),
        };
        if !open.samples.is_empty() {
            if (to - from) / LONG_SLICE_PERIODS < sample_period(thread, definitions) {
                open.samples.iter().for_each(|&stack| *open.pooled.entry((strand, stack)).or_default() += 1);
            }
            open.samples.clear();
        }
        if from != open.end {
            open.put_timed(tag::JUMP, from);
        }
        open.last_at = Some(open.out.bytes().len());
        open.out.put(tag::FIRST_STRAND + 2 * u64::from(strand));
        open.out.put(to - from);
        (open.end, open.last) = (to, strand as usize);
        open.timeline.strands[open.last].total_ns += to - from;
        open.timeline.span = Some((open.timeline.span.map_or(from, |span| span.0), to));
    }

    fn sample(&mut self, sample: &Sample, _: &Definitions) {
        let open = self.open(sample.thread);
        let is_own_code = !sample.paused && matches!(sample.scope, Scope::Code { .. });
        open.samples.push(sample.stack);
        open.put_timed(tag::SAMPLE, sample.time);
        open.out.put(u64::from(sample.stack.0) << 1 | u64::from(is_own_code));
    }

    #[inline]
    fn call(&mut self, call: &Call, definitions: &Definitions) {
        let function = &definitions.functions[call.origin.function];
        if may_synchronise(function.role()) {
            let open = self.open(call.origin.thread);
            match open.last_at.filter(|_| call.exit == open.end) {
                Some(at) => open.out.set_low_bits(at, tag::ENDS_SYNCED),
                None => open.put_timed(tag::SYNCED, call.exit),
            }
            if starts_run(function) {
                open.put_timed(tag::INITIALISED, call.exit);
            }
        }
    }
}
