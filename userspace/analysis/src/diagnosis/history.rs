//! A thread's recent past, for comparing it with another's when one has waited for the other.

use std::collections::VecDeque;

use weft_proto::{Nanos, StackId};

use super::activity::{ActivityKey, add_to};

const MAX_SPANS: usize = 256;
const MAX_SAMPLES: usize = 2048;

/// The largest root causes of one wait, as shares of it. Unused entries have no share.
pub(crate) type Shares = [(u32, f32); 4];

#[derive(Clone, Copy)]
pub(crate) enum Doing {
    Active(ActivityKey),
    Waiting(Shares),
}

#[derive(Clone, Copy)]
struct Span {
    from: Nanos,
    to: Nanos,
    doing: Doing,
}

#[derive(Default)]
pub(crate) struct History {
    spans: VecDeque<Span>,
    samples: VecDeque<(Nanos, StackId)>,
    /// The end of its last meeting, or call that another may have awaited. Spans before it keep their places.
    pub met: Nanos,
    /// Nothing is kept of the time before this.
    pub forgotten: Nanos,
}

impl History {
    #[inline(always)]
    pub fn push(&mut self, from: Nanos, to: Nanos, doing: Doing) {
        let last = self.spans.back_mut();
        let from = last.as_ref().map_or(from, |last| from.max(last.to));
        match (last, doing) {
            _ if to <= from => {}
            (Some(Span { to: end, doing: Doing::Active(last), .. }), Doing::Active(next))
                if *last == next && *end == from =>
            {
                *end = to
            }
            _ => {
                if self.spans.len() >= MAX_SPANS {
                    self.make_room();
                }
                self.spans.push_back(Span { from, to, doing });
            }
        }
    }

    /// A long stretch with no meeting keeps its sums, and loses the order within it.
    #[inline(never)]
    fn make_room(&mut self) {
        if self.spans[MAX_SPANS / 2].from >= self.met {
            let (first, end) = (self.spans.partition_point(|span| span.from < self.met), MAX_SPANS * 7 / 8);
            let (mut from, mut sums) = (self.spans[first].from, Vec::new());
            let newest = self.spans.split_off(end);
            for span in self.spans.drain(first..) {
                if let Doing::Active(activity) = span.doing {
                    add_to(&mut sums, activity, span.to - span.from);
                }
            }
            let mut sizes: Vec<Nanos> = sums.iter().map(|(_, ns)| *ns).collect();
            sizes.sort_unstable();
            let least = sizes.iter().rev().nth(MAX_SPANS / 4).copied().unwrap_or(0);
            for (activity, ns) in sums.into_iter().filter(|(_, ns)| *ns > least) {
                self.spans.push_back(Span { from, to: from + ns, doing: Doing::Active(activity) });
                from += ns;
            }
            self.spans.extend(newest);
        } else {
            // Several at once, since the oldest have long left the cache.
            self.forget(MAX_SPANS / 16 + 1);
        }
    }

    /// Drops the spans that end by `time`.
    pub fn forget_before(&mut self, time: Nanos) {
        let count = self.spans.iter().take_while(|span| span.to <= time).count();
        self.forget(count);
    }

    fn forget(&mut self, count: usize) {
        if let Some(last) = self.spans.get(count.wrapping_sub(1)) {
            self.forgotten = last.to;
            self.spans.drain(..count);
        }
    }

    /// Frees the room of what it has dropped, and of its samples.
    pub fn shrink(&mut self) {
        self.spans.shrink_to_fit();
        self.samples = VecDeque::new();
    }

    /// Replaces what the thread seemed to do from `from` to `to` by what `fill` pushes.
    #[inline(always)]
    pub fn rewrite(
        &mut self,
        from: Nanos,
        to: Nanos,
        later: &mut Vec<(Nanos, Nanos, Doing)>,
        fill: impl FnOnce(&mut Self),
    ) {
        while let Some(span) = self.spans.back_mut().filter(|span| span.to > from) {
            if span.to > to {
                later.push((span.from.max(to), span.to, span.doing));
            }
            if span.from < from {
                span.to = from;
            } else {
                self.spans.pop_back();
            }
        }
        while self.samples.pop_back_if(|(time, _)| (from..=to).contains(time)).is_some() {}
        fill(self);
        while let Some((from, to, doing)) = later.pop() {
            self.push(from, to, doing);
        }
    }

    /// What it did from `from` to `to`, and for how long, latest first.
    #[inline]
    pub fn between(&self, from: Nanos, to: Nanos) -> impl Iterator<Item = (&Doing, Nanos)> {
        let spans = self.spans.iter().rev().take_while(move |span| span.to > from);
        spans
            .filter(move |span| span.from < to && from < to)
            .map(move |span| (&span.doing, span.to.min(to) - span.from.max(from)))
    }

    /// All that it is known to have done, for renaming what that refers to.
    pub fn doings_mut(&mut self) -> impl Iterator<Item = &mut Doing> {
        self.spans.iter_mut().map(|span| &mut span.doing)
    }

    pub fn sample(&mut self, time: Nanos, stack: StackId) {
        self.samples.drain(..self.samples.len().saturating_sub(MAX_SAMPLES));
        self.samples.push_back((time, stack));
    }

    #[inline]
    pub fn samples_between(&self, from: Nanos, to: Nanos) -> impl Iterator<Item = StackId> {
        let samples = self.samples.iter().rev().take_while(move |(time, _)| *time > from);
        samples.filter(move |(time, _)| *time <= to).map(|(_, stack)| *stack)
    }
}
