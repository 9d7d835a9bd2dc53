//! A thread's recent past, for comparing it with another's when one has waited for the other.

use std::collections::VecDeque;

use weft_proto::{Nanos, StackId};

use super::activity::{ActivityKey, add_to};

const MAX_SPANS: usize = 256;
const MAX_SAMPLES: usize = 2048;

/// The largest root causes of one wait, as shares of it. Unused entries come last, and have no share.
pub(crate) type Shares = [(u32, f32); 4];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Doing {
    Active(ActivityKey),
    /// An index into [`History::waits`].
    Waiting(usize),
}

#[derive(Clone, Copy)]
pub(crate) struct Span {
    from: Nanos,
    to: Nanos,
    doing: Doing,
}

#[derive(Default)]
pub(crate) struct History {
    /// Those before `first` are forgotten.
    spans: Vec<Span>,
    first: usize,
    pub waits: Vec<Shares>,
    samples: VecDeque<(Nanos, StackId)>,
    /// The end of its last sync interval, or call that another may have awaited. Spans before it keep their places.
    pub met: Nanos,
    /// Nothing is kept of the time before this.
    pub forgotten: Nanos,
}

impl History {
    /// The thread has spent a slice on `activity`.
    #[inline(always)]
    pub fn add_slice(&mut self, from: Nanos, to: Nanos, activity: ActivityKey) {
        if self.spans.len() == self.spans.capacity() {
            self.compact();
        }
        self.push(from, to, Doing::Active(activity));
    }

    #[inline(always)]
    fn push(&mut self, mut from: Nanos, to: Nanos, doing: Doing) {
        if let Some([.., last]) = self.spans.get_mut(self.first..) {
            from = from.max(last.to);
            if (last.doing, last.to) == (doing, from) {
                return last.to = to.max(from);
            }
        }
        if from < to {
            if self.spans.len() >= self.first + MAX_SPANS {
                self.make_room();
            }
            self.spans.push(Span { from, to, doing });
        }
    }

    /// A long stretch with no sync interval keeps its sums, and loses the order within it.
    #[inline(never)]
    fn make_room(&mut self) {
        if self.spans[self.first + MAX_SPANS / 2].from < self.met {
            return self.forget(MAX_SPANS / 16 + 1);
        }
        let start = self.first + self.spans[self.first..].partition_point(|span| span.from < self.met);
        let (mut from, mut sums) = (self.spans[start].from, Vec::new());
        let newest = self.spans.split_off(self.first + MAX_SPANS * 7 / 8);
        for span in self.spans.drain(start..) {
            add_to(&mut sums, span.doing, span.to - span.from);
        }
        let mut sizes: Vec<Nanos> = sums.iter().map(|(_, ns)| *ns).collect();
        sizes.sort_unstable();
        let least = sizes.iter().rev().nth(MAX_SPANS / 4).copied().unwrap_or(0);
        for (doing, ns) in sums.into_iter().filter(|(_, ns)| *ns > least) {
            self.spans.push(Span { from, to: from + ns, doing });
            from += ns;
        }
        self.spans.extend(newest);
    }

    /// Drops the spans that end by `time`.
    pub fn forget_before(&mut self, time: Nanos) {
        self.forget(self.spans[self.first..].iter().take_while(|span| span.to <= time).count());
    }

    fn forget(&mut self, count: usize) {
        if count > 0 {
            self.first += count;
            self.forgotten = self.spans[self.first - 1].to;
        }
    }

    /// Reuses the room of the forgotten spans, and of the waits that are older than all that are left.
    #[inline(never)]
    fn compact(&mut self) {
        self.spans.drain(..std::mem::take(&mut self.first));
        let index = |span: &Span| if let Doing::Waiting(index) = span.doing { Some(index) } else { None };
        let unused = self.spans.iter().filter_map(index).min().unwrap_or(self.waits.len());
        self.waits.drain(..unused);
        for span in &mut self.spans {
            if let Doing::Waiting(index) = &mut span.doing {
                *index -= unused;
            }
        }
        self.spans.reserve_exact(self.spans.len() + 4);
        self.waits.reserve_exact(self.waits.len() + 2);
    }

    /// Forgets everything, and frees its room.
    pub fn clear(&mut self) {
        self.forget_before(Nanos::MAX);
        *self = Self { met: self.met, forgotten: self.forgotten, ..Self::default() };
    }

    /// Marks the time from `from` to `to` as a wait with these causes. `later` is scratch space.
    #[inline(always)]
    pub fn add_wait(&mut self, from: Nanos, to: Nanos, shares: Shares, later: &mut Vec<Span>) {
        if self.waits.len() == self.waits.capacity() {
            self.compact();
        }
        self.waits.push(shares);
        self.rewrite(from, &[(to, Doing::Waiting(self.waits.len() - 1))], later);
    }

    /// Replaces what the thread seemed to do from `from` on by `pieces`, each with its end.
    #[inline(always)]
    pub fn rewrite(&mut self, from: Nanos, pieces: &[(Nanos, Doing)], later: &mut Vec<Span>) {
        let Some(&(to, _)) = pieces.last() else { return };
        while let Some([.., span]) = self.spans.get_mut(self.first..)
            && span.to > from
        {
            if span.to > to {
                later.push(Span { from: span.from.max(to), ..*span });
            }
            if span.from < from {
                span.to = from;
            } else {
                self.spans.pop();
            }
        }
        while self.samples.pop_back_if(|(time, _)| (from..=to).contains(time)).is_some() {}
        for &(to, doing) in pieces {
            self.push(from, to, doing);
        }
        while let Some(Span { from, to, doing }) = later.pop() {
            self.push(from, to, doing);
        }
    }

    /// Gives `each` what it did from `from` to `to`, and for how long, latest first.
    #[inline(always)]
    pub fn between(&self, from: Nanos, to: Nanos, mut each: impl FnMut(Doing, i64)) {
        for span in self.spans[self.first..].iter().rev() {
            if span.to <= from {
                return;
            }
            let ns = span.to.min(to) as i64 - span.from.max(from) as i64;
            if ns > 0 {
                each(span.doing, ns);
            }
        }
    }

    /// Each activity that it is known to have had, for renaming what that refers to.
    pub fn activities_mut(&mut self) -> impl Iterator<Item = &mut ActivityKey> {
        self.spans
            .iter_mut()
            .filter_map(|span| if let Doing::Active(key) = &mut span.doing { Some(key) } else { None })
    }

    pub fn sample(&mut self, time: Nanos, stack: StackId) {
        self.samples.drain(..self.samples.len().saturating_sub(MAX_SAMPLES));
        self.samples.push_back((time, stack));
    }

    #[inline]
    pub fn has_sample_after(&self, time: Nanos) -> bool {
        self.samples.back().is_some_and(|last| last.0 > time)
    }

    pub fn samples_between(&self, from: Nanos, to: Nanos) -> impl Iterator<Item = StackId> {
        let samples = self.samples.iter().rev().take_while(move |(time, _)| *time > from);
        samples.filter(move |(time, _)| *time <= to).map(|(_, stack)| *stack)
    }
}

#[cfg(test)]
mod tests {
    use weft_proto::FunctionId;

    use super::super::activity::Activity;
    use super::*;

    #[test]
    fn a_long_stretch_keeps_its_long_sleeps() {
        let mut history = History::default();
        history.add_wait(0, 5000, [(7, 1.0), (0, 0.0), (0, 0.0), (0, 0.0)], &mut Vec::new());
        for time in 5000..6000 {
            history.add_slice(time, time + 1, Activity::Library(FunctionId(time as u32 % 2)).key());
        }
        let mut waits = Vec::new();
        history.between(0, 6000, |doing, ns| {
            if let Doing::Waiting(index) = doing {
                waits.push((history.waits[index][0].0, ns));
            }
        });
        assert_eq!(waits, [(7, 5000)]);
    }
}
