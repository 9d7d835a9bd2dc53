//! Goes through the states of one thread or device, in time order.

use rustc_hash::FxHashMap;
use weft_proto::{Nanos, StackId, ThreadId};

use super::States;
use super::intervals::{Interval, Track};
use super::state::State;
use crate::diagnosis::activity::Activity;
use crate::timeline::Step;

const NO_WAIT: Interval = (Nanos::MAX, Nanos::MAX, 0);

/// The states of one track, numbered as they are first met.
struct Numbering {
    states: Vec<State>,
    numbers: FxHashMap<State, usize>,
}

impl Numbering {
    fn of(&mut self, activity: Activity, stack: StackId) -> usize {
        let is_sampled = matches!(activity, Activity::Compute { .. } | Activity::Unknown);
        let state = State::Active { activity, stack: if is_sampled { stack } else { StackId::NONE } };
        *self.numbers.entry(state).or_insert_with(|| {
            self.states.push(state);
            self.states.len() - 1
        })
    }
}

impl States<'_> {
    /// Gives `each` intervals that do not overlap, each with its track's states so far. It returns all those states.
    pub(super) fn walk(&self, track: Track, mut each: impl FnMut(Interval, &[State])) -> Vec<State> {
        let (first, last) = self.trace.span();
        let mut reached = first;
        let mut clipped = |(from, to, state): Interval, states: &[State]| {
            let (from, to) = (from.max(reached), to.min(last));
            if from < to {
                reached = to;
                each((from, to, state), states);
            }
        };
        let (states, intervals) = self.intervals.read(track);
        match track {
            Track::Thread(thread) => self.walk_thread(thread, states, intervals, clipped),
            Track::Device(..) => {
                // Where the commands of several queues overlap, the one that began first is shown.
                let mut commands = Vec::from_iter(intervals);
                commands.sort_unstable();
                commands.into_iter().for_each(|command| clipped(command, &states));
                states
            }
        }
    }

    /// The first sample in each of a thread's strands, or none.
    fn first_samples(&self, thread: ThreadId) -> Vec<StackId> {
        let timelines = self.recording.timelines();
        let strands = &timelines.lives[thread.index()].strands;
        let (mut firsts, mut sample) = (vec![StackId::NONE; strands.len()], None);
        timelines.steps(thread, |step| match step {
            Step::Sample { stack, .. } => _ = sample.get_or_insert(stack),
            Step::Slice { strand, .. } => {
                if let Some(stack) = sample.take().filter(|_| !firsts[strand - strands.start].is_some()) {
                    firsts[strand - strands.start] = stack;
                }
            }
            Step::Synced(_) | Step::Initialised(_) => {}
        });
        firsts
    }

    fn walk_thread(
        &self,
        thread: ThreadId,
        states: Vec<State>,
        mut waits: impl Iterator<Item = Interval>,
        mut each: impl FnMut(Interval, &[State]),
    ) -> Vec<State> {
        let timelines = self.recording.timelines();
        let Some(life) = timelines.lives.get(thread.index()) else { return states };
        let strands = &timelines.strands[life.strands.clone()];
        let mut numbering = Numbering { states, numbers: FxHashMap::default() };
        // For each strand, its state as of its latest sample.
        let firsts = strands.iter().zip(self.first_samples(thread));
        let mut latest = Vec::from_iter(firsts.map(|(strand, stack)| numbering.of(strand.activity, stack)));
        let mut wait = waits.next().unwrap_or(NO_WAIT);
        let mut under_waits = |(mut from, to, state): Interval, strand, states: &[State]| {
            while from < to {
                while wait.1 <= from {
                    wait = waits.next().unwrap_or(NO_WAIT);
                }
                let end = if wait.0 <= from { wait.1 } else { wait.0 };
                let state = if wait.0 <= from && states[wait.2].covers(strand) { wait.2 } else { state };
                each((from, end.min(to), state), states);
                from = end;
            }
        };
        let mut samples = Vec::new();
        timelines.steps(thread, |step| match step {
            Step::Sample { time, stack, .. } => samples.push((time, stack)),
            Step::Slice { strand, mut from, to, .. } => {
                let strand = strand - life.strands.start;
                for (time, stack) in samples.drain(..) {
                    let time = time.min(to).max(from);
                    latest[strand] = numbering.of(strands[strand].activity, stack);
                    under_waits((from, time, latest[strand]), &strands[strand], &numbering.states);
                    from = time;
                }
                under_waits((from, to, latest[strand]), &strands[strand], &numbering.states);
            }
            Step::Synced(_) | Step::Initialised(_) => {}
        });
        numbering.states
    }
}
