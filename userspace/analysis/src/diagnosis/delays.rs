//! Traces each wait to its root causes, by delay costs.
//!
//! A wait is shared out over what its causing thread did for longer than the waiter since the two last
//! synchronised, and over that thread's own waits. The published method passes those shares backwards
//! through the trace. The sums are the same if each wait instead carries its causes forwards, which takes
//! one pass, works while the program runs, and keeps each finding's causes apart.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use weft_model::*;
use weft_proto::*;

use super::activity::{Activity, ActivityKey, add_to};
use super::devices::collectives::Collectives;
use super::devices::idling::Idling;
use super::folded::{add_pair, rekey};
use super::history::{Doing, History, Shares, Span};
use super::system::sleeps::Sleeps;

const RECENT_COMMANDS: usize = 4096;
/// The histories of more threads than this do not fit the cache, unless they are kept short.
const MANY_THREADS: usize = 64;

/// A root cause.
pub(crate) struct Delay {
    pub thread: ThreadId,
    pub activity: Activity,
    /// How much less of it would have spared the direct waits, counting a delay once however many waited.
    pub excess_ns: f64,
}

/// What tells waits apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct WaitPlace {
    pub kind: WaitKind,
    pub function: FunctionId,
    pub site: FrameId,
    pub stack: StackId,
}

/// The waits at one place.
#[derive(Default)]
pub(crate) struct Tally {
    /// How often and how long each waited.
    pub by_thread: FlatMap<ThreadId, (u64, Nanos)>,
    /// By index into [`Delays::causes`].
    pub costs: FlatMap<u32, f64>,
}

impl Tally {
    /// How often and how long the threads waited that are `wanted`.
    pub fn sums(&self, wanted: impl Fn(ThreadId) -> bool) -> (u64, Nanos) {
        let mut sums = (0, 0);
        self.by_thread
            .iter()
            .filter(|(thread, _)| wanted(*thread))
            .for_each(|(_, more)| add_pair(&mut sums, *more));
        sums
    }
}

/// What one thread has done lately, and whom it has met.
#[derive(Default)]
pub(crate) struct Track {
    history: History,
    /// What it did before this is no part of the analysed run.
    floor: Nanos,
    /// The id and time of its last MPI collectives that synchronise, then of its last team barriers.
    collectives: [[(u64, Nanos); 4]; 2],
    /// The last collective that all parties were in.
    met_everyone: Nanos,
    /// It has waited, been waited for, or been in a collective.
    is_party: bool,
    /// When it was last called to a region.
    forked: Nanos,
    /// The last moment at which it kept another waiting, and the longest wait for it.
    blamed: (Nanos, Nanos),
    /// When it last waited for each thread.
    waited_for: FlatMap<ThreadId, Nanos>,
    /// Indices into [`Delays::causes`].
    causes: FlatMap<ActivityKey, u32>,
}

#[derive(Default)]
pub(crate) struct Delays {
    tracks: Vec<Track>,
    parties: usize,
    commands: FxHashMap<ProcessId, VecDeque<(Run, Activity)>>,
    pub causes: Vec<Delay>,
    pub tallies: FlatMap<WaitPlace, Tally>,
    /// How often a stack was sampled on a late thread, and on those that waited for it, while it fell behind.
    pub contrast: FxHashMap<(ThreadId, StackId), (u64, u64)>,
    pub sleeps: Sleeps,
    pub idling: Idling,
    pub device_collectives: Collectives,
    differences: Vec<(ActivityKey, i64)>,
    shares: Vec<(u32, f64)>,
    later: Vec<Span>,
}

/// Whether another thread may have awaited a call with this role.
#[inline]
pub(crate) fn may_synchronise(role: Role) -> bool {
    !matches!(role, Role::Other | Role::Poll | Role::WorkShare)
}

impl Track {
    #[inline(always)]
    pub fn slice(&mut self, from: Nanos, to: Nanos, activity: ActivityKey, paused: bool) {
        if paused { self.floor = to } else { self.history.add_slice(from, to, activity) }
    }

    /// A call that [`may_synchronise`] has ended.
    #[inline]
    pub fn synced(&mut self, time: Nanos) {
        self.history.met = time;
    }

    /// The analysed run begins.
    pub fn restart(&mut self, time: Nanos) {
        self.floor = time;
    }

    pub fn forget_history(&mut self) {
        self.history.clear();
    }

    /// It was sampled in its own code.
    pub fn sample(&mut self, time: Nanos, stack: StackId) {
        self.history.sample(time, stack);
    }
}

impl Delays {
    #[inline]
    pub fn track(&mut self, thread: ThreadId) -> &mut Track {
        grown(&mut self.tracks, thread.index())
    }

    #[inline]
    fn party(&mut self, thread: ThreadId) -> &mut Track {
        let track = grown(&mut self.tracks, thread.index());
        self.parties += usize::from(thread.is_some() && !std::mem::replace(&mut track.is_party, true));
        track
    }

    pub fn collective(&mut self, collective: &Collective) {
        if matches!(collective.pattern, Pattern::Barrier | Pattern::AllToAll) {
            let time = collective.members.iter().map(|member| member.time).max().unwrap_or(0);
            let members = collective.members.len();
            let is_everyone = members >= MANY_THREADS && members >= self.parties;
            for member in &collective.members {
                let track = self.party(member.thread);
                let recent = &mut track.collectives[usize::from(!collective.comm.is_some())];
                if is_everyone {
                    // No wait is traced back past a moment at which all had met. This one's are yet to come.
                    track.history.forget_before(std::mem::replace(&mut track.met_everyone, time));
                }
                *recent = [(collective.id, time), recent[0], recent[1], recent[2]];
            }
        }
    }

    #[inline]
    pub fn meeting(&mut self, meeting: &SyncInterval) {
        let track = self.track(meeting.thread);
        track.history.met = meeting.to;
        if let [Dependency { kind: WaitKind::OmpIdle, met, .. }] = meeting.needs {
            track.forked = met.time;
        }
    }

    pub fn command(&mut self, command: &Command, definitions: &Definitions) {
        if let Some(run) = command.run {
            let recent = self.commands.entry(definitions.process_of(command.origin.thread)).or_default();
            recent.drain(..recent.len().saturating_sub(RECENT_COMMANDS));
            let at =
                recent.iter().rposition(|(other, _)| other.end <= run.end).map_or(0, |before| before + 1);
            recent.insert(at, (run, Activity::Device(command.kind, command.name)));
        }
        let (thread, floor) = (command.origin.thread, self.track(command.origin.thread).floor);
        for gap in self.idling.gaps_before(command, floor, definitions).into_iter().flatten() {
            if gap.from < gap.enqueued {
                self.share_out(thread, gap.from, gap.enqueued);
            } else {
                self.shares = vec![(self.cause(thread, Activity::Library(gap.place.function).key()), 1.0)];
            }
            let causes = self.shares.iter().map(|&(id, share)| (&self.causes[id as usize], share));
            let costs = causes.map(|(cause, share)| (cause.thread, cause.activity, share * gap.ns as f64));
            self.idling.add(&gap, costs.clone());
            self.device_collectives.idled(definitions.process_of(thread), costs);
        }
        self.device_collectives.command(command, definitions);
    }

    #[inline(always)]
    fn cause(&mut self, thread: ThreadId, activity: ActivityKey) -> u32 {
        let known = &mut grown(&mut self.tracks, thread.index()).causes;
        known.get(activity).copied().unwrap_or_else(|| {
            std::hint::cold_path();
            self.causes.push(Delay { thread, activity: activity.activity(), excess_ns: 0.0 });
            *known.entry(activity) = self.causes.len() as u32 - 1;
            self.causes.len() as u32 - 1
        })
    }

    pub fn fold(&mut self, folding: &Folding) {
        for &id in folding.threads.keys() {
            self.parties -= usize::from(std::mem::take(self.track(id)).is_party);
        }
        // Causes that now have one thread and activity become one, which renumbers them all.
        self.tracks.iter_mut().for_each(|track| track.causes = FlatMap::default());
        let causes = std::mem::take(&mut self.causes);
        let renumber = |delay: Delay| {
            let id = self.cause(folding.thread(delay.thread), delay.activity.folded(folding).key());
            self.causes[id as usize].excess_ns += delay.excess_ns;
            id
        };
        let numbers: Vec<_> = causes.into_iter().map(renumber).collect();
        for track in &mut self.tracks {
            let living = |other| (!folding.threads.contains_key(&other)).then_some(other);
            track.waited_for.rekey(living, |kept, time| *kept = time);
            track.history.activities_mut().for_each(|key| *key = key.activity().folded(folding).key());
            let used = track.history.waits.iter_mut().flatten().filter(|(_, share)| *share > 0.0);
            used.for_each(|(id, _)| *id = numbers[*id as usize]);
        }
        for tally in self.tallies.values_mut() {
            tally.by_thread.rekey(|thread| Some(folding.thread(thread)), add_pair);
            tally.costs.rekey(|id| Some(numbers[id as usize]), |sum, cost| *sum += cost);
        }
        self.sleeps.fold(folding, &numbers);
        self.idling.fold(folding);
        self.device_collectives.fold(folding);
        rekey(&mut self.contrast, |(thread, stack)| (folding.thread(thread), stack), add_pair);
        self.commands.retain(|process, _| !folding.processes.contains_key(process));
    }

    pub fn wait(&mut self, wait: &Wait, definitions: &Definitions) {
        let waiter = wait.origin.thread;
        self.party(waiter);
        self.party(wait.cause);
        self.shares.clear();
        if wait.kind == WaitKind::DeviceWait {
            self.idling.wait(wait, definitions);
            self.blame_device(wait, definitions);
        } else {
            self.blame_thread(wait);
        }
        let Origin { function, site, stack, .. } = wait.origin;
        let tally = self.tallies.entry(WaitPlace { kind: wait.kind, function, site, stack });
        add_pair(tally.by_thread.entry(waiter), (1, wait.ns));
        for &(id, share) in &self.shares {
            *tally.costs.entry(id) += share * wait.ns as i64 as f64;
        }
        if wait.kind != WaitKind::DeviceWait {
            let kept = largest(&mut self.shares);
            self.tracks[waiter.index()].history.add_wait(wait.from, wait.to, kept, &mut self.later);
        }
    }

    /// A sleep is shared out over all that its waker did meanwhile, and over the causes of that one's own waits.
    pub fn sleep(&mut self, sleep: &Sleep) {
        let (waiter, from, Point { time: to, thread: waker }) =
            (sleep.origin.thread, sleep.origin.time, sleep.woken);
        for track in [waiter, waker].map(ThreadId::index) {
            // Its latest spans tell more than the sums of all, unless its waits go back to a call's.
            let track = grown(&mut self.tracks, track);
            track.history.met = if track.is_party { track.history.met } else { to };
        }
        let is_known = self.share_out(waker, from, to);
        self.sleeps.add(sleep, &self.shares);
        if is_known {
            let kept = largest(&mut self.shares);
            self.tracks[waiter.index()].history.add_wait(from, to, kept, &mut self.later);
        }
    }

    /// Sets `shares` to those of all that the thread `awaited` did from `from` to `to`. Returns whether that is known.
    fn share_out(&mut self, awaited: ThreadId, from: Nanos, to: Nanos) -> bool {
        let (theirs, mut whole) = (&self.tracks[awaited.index()].history, 0.0);
        self.shares.clear();
        self.differences.clear();
        theirs.between(from, to, |doing, ns| {
            whole += ns as f64;
            match doing {
                Doing::Active(activity) => add_to(&mut self.differences, activity, ns),
                Doing::Waiting(index) => {
                    let shares = theirs.waits[index].iter().take_while(|(_, share)| *share > 0.0);
                    shares
                        .for_each(|&(id, share)| add_to(&mut self.shares, id, f64::from(share) * ns as f64));
                }
            }
        });
        theirs
            .samples_between(from, to)
            .for_each(|stack| *self.sleeps.awaited.entry((awaited, stack)).or_default() += 1);
        if whole == 0.0 {
            self.shares = vec![(self.cause(awaited, Activity::Unknown.key()), 1.0)];
            return false;
        }
        for index in 0..self.differences.len() {
            let (activity, ns) = self.differences[index];
            let id = self.cause(awaited, activity);
            add_to(&mut self.shares, id, ns as f64);
        }
        self.shares.iter_mut().for_each(|(_, share)| *share /= whole);
        true
    }

    /// Waiting for a device is work that two ranks can be compared on, so it enters the history as such.
    #[inline(never)]
    fn blame_device(&mut self, wait: &Wait, definitions: &Definitions) {
        let waiter = wait.origin.thread;
        let recent = self.commands.get(&definitions.process_of(waiter)).into_iter().flatten().rev();
        let (mut pieces, mut reached) = (Vec::new(), wait.to);
        let running = recent.take_while(|(run, _)| run.end > wait.from);
        for (run, activity) in running.clone() {
            let (from, to) = (run.start.max(wait.from), run.end.min(reached));
            if from < to {
                let is_rival =
                    |(other, its): &(Run, Activity)| its != activity && other.start < to && other.end > from;
                let is_unsure = run.timing == Timing::Bound && running.clone().any(is_rival);
                let activity = if is_unsure { Activity::AnyCommand } else { *activity };
                pieces.extend([(to, reached, Activity::Library(wait.origin.function)), (from, to, activity)]);
                reached = from;
            }
        }
        pieces.push((wait.from, reached, Activity::Library(wait.origin.function)));
        pieces.retain(|(from, to, _)| from < to);
        for &(from, to, activity) in &pieces {
            let id = self.cause(waiter, activity.key());
            add_to(&mut self.shares, id, (to - from) as f64 / (wait.to - wait.from) as f64);
        }
        let pieces = pieces.iter().rev().map(|&(_, to, activity)| (to, Doing::Active(activity.key())));
        self.tracks[waiter.index()].history.rewrite(wait.from, &Vec::from_iter(pieces), &mut self.later);
    }

    /// When the two threads of a wait last synchronised.
    fn synchronised(&self, wait: &Wait) -> Nanos {
        let (waiter, late) = (&self.tracks[wait.origin.thread.index()], &self.tracks[wait.cause.index()]);
        let team = usize::from(wait.kind.api() == Api::Openmp);
        let common = waiter.collectives[team]
            .iter()
            .find(|entry| entry.1 < wait.to && late.collectives[team].iter().any(|other| other == *entry));
        let mut latest = 0;
        let mut consider = |time: Nanos| latest = latest.max(if time < wait.to { time } else { 0 });
        consider(common.map_or(0, |entry| entry.1));
        consider(waiter.waited_for.get(wait.cause).copied().unwrap_or(0));
        consider(late.waited_for.get(wait.origin.thread).copied().unwrap_or(0));
        match wait.kind {
            WaitKind::OmpIdle => consider(wait.from),
            _ if team == 1 => [waiter.forked, late.forked].into_iter().for_each(&mut consider),
            _ => {}
        }
        // A rank that is the last to leave `MPI_Init` is late for that reason.
        consider(waiter.floor.min(late.floor));
        consider(waiter.history.forgotten);
        consider(late.history.forgotten);
        latest
    }

    fn blame_thread(&mut self, wait: &Wait) {
        let (waiter, late) = (wait.origin.thread, wait.cause);
        let since = self.synchronised(wait);
        if wait.source == Source::Thread || wait.kind == WaitKind::EarlyReduce {
            *self.tracks[waiter.index()].waited_for.entry(late) = wait.to;
        }
        let (ours, theirs) = (&self.tracks[waiter.index()].history, &self.tracks[late.index()].history);
        let (mut whole, mut nets) = (0, [0; ActivityKey::CLASSES]);
        self.differences.clear();
        theirs.between(
            since,
            wait.to,
            #[inline(always)]
            |doing, ns| match doing {
                Doing::Active(activity) => {
                    nets[activity.class()] += ns;
                    add_to(&mut self.differences, activity, ns);
                }
                Doing::Waiting(index) => {
                    whole += ns;
                    for &(id, share) in theirs.waits[index].iter().take_while(|(_, share)| *share > 0.0) {
                        add_to(&mut self.shares, id, f64::from(share) * ns as f64);
                    }
                }
            },
        );
        let mut is_hidden = nets[Activity::Unknown.key().class()] > 0;
        if waiter != late {
            ours.between(
                since,
                wait.from,
                #[inline(always)]
                |doing, ns| {
                    if let Doing::Active(activity) = doing {
                        nets[activity.class()] -= ns;
                        is_hidden |= activity == Activity::Unknown.key();
                        if let Some((_, excess)) = self.differences.iter_mut().find(|it| it.0 == activity) {
                            *excess -= ns;
                        }
                    }
                },
            );
        }
        // A class that took longer shares its excess among those of its activities that did.
        let mut longer = [0; ActivityKey::CLASSES];
        for &(activity, ns) in self.differences.iter().filter(|(_, ns)| *ns > 0) {
            let class = activity.class();
            whole += if longer[class] == 0 { nets[class].max(0) } else { 0 };
            longer[class] += ns;
        }
        if whole == 0 || is_hidden {
            self.shares.clear();
            let unknown = self.cause(late, Activity::Unknown.key());
            return self.shares.push((unknown, 1.0));
        }
        if theirs.has_sample_after(since) || ours.has_sample_after(since) {
            self.contrast_samples(wait, since);
        }
        let whole = whole as f64;
        let blamed = &mut self.tracks[late.index()].blamed;
        let counted = if blamed.0 == wait.to { blamed.1 } else { 0 };
        *blamed = (wait.to, counted.max(wait.ns));
        let fresh = (wait.ns.saturating_sub(counted) as i64 as f64 / whole).min(1.0);
        for index in 0..self.differences.len() {
            let (activity, ns) = self.differences[index];
            let (net, longer) = (nets[activity.class()], longer[activity.class()]);
            if ns > 0 && net > 0 {
                let (id, delay) = (self.cause(late, activity), net as f64 * ns as f64 / longer as f64);
                self.causes[id as usize].excess_ns += delay * fresh;
                add_to(&mut self.shares, id, delay);
            }
        }
        self.shares.iter_mut().for_each(|(_, share)| *share /= whole);
    }

    #[inline(never)]
    fn contrast_samples(&mut self, wait: &Wait, since: Nanos) {
        let (late, contrast) = (wait.cause, &mut self.contrast);
        let (ours, theirs) =
            (&self.tracks[wait.origin.thread.index()].history, &self.tracks[late.index()].history);
        theirs
            .samples_between(since, wait.to)
            .for_each(|stack| contrast.entry((late, stack)).or_default().0 += 1);
        ours.samples_between(since, wait.from)
            .for_each(|stack| contrast.entry((late, stack)).or_default().1 += 1);
    }
}

/// The largest of `shares`, which may lose the others.
#[inline(always)]
fn largest(shares: &mut Vec<(u32, f64)>) -> Shares {
    let mut kept = Shares::default();
    if shares.len() > 4 * kept.len() {
        shares.select_nth_unstable_by(kept.len(), |a, b| b.1.total_cmp(&a.1));
        shares.truncate(kept.len());
    }
    while shares.len() > kept.len() {
        let lesser =
            |least: (usize, f64), (place, &(_, share))| if share <= least.1 { (place, share) } else { least };
        shares.swap_remove(shares.iter().enumerate().fold((0, f64::MAX), lesser).0);
    }
    // Rounding down keeps the costs that are passed on below the waits.
    let rounded = shares.iter().map(|&(id, share)| (id, (share * (1.0 - 1e-7)) as f32));
    kept.iter_mut().zip(rounded.filter(|(_, share)| *share > 0.0)).for_each(|(kept, share)| *kept = share);
    kept
}
