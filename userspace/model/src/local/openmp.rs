//! Follows OpenMP teams through their regions, barriers, locks and tasks.

use rustc_hash::FxHashMap;
use weft_proto::*;

use super::threads::{Frame, Shape, Thread};
use super::{Local, Peers};
use crate::in_use::InUse;
use crate::output::*;
use crate::reorder::PendingSync;
use crate::small_map::SmallMap;

/// Programs with a lock for each element have more than are worth keeping.
const MAX_LOCKS: usize = 1 << 16;

struct Team {
    region: Region,
    /// For each member, its start plus its time at barriers and locks: what its work is counted from.
    bases: Vec<Nanos>,
}

/// The open teams. An ended one leaves its room to the next.
#[derive(Default)]
struct Teams {
    places: SmallMap<(ProcessId, TeamId), usize>,
    all: Vec<Team>,
    free: Vec<usize>,
}

impl Teams {
    #[inline(always)]
    fn get(&self, process: ProcessId, id: TeamId) -> Option<&Team> {
        self.all.get(*self.places.get((process, id))?)
    }

    #[inline(always)]
    fn get_mut(&mut self, process: ProcessId, id: TeamId) -> Option<&mut Team> {
        self.all.get_mut(*self.places.get((process, id))?)
    }

    /// Opens a team for `region`, which has no members yet.
    #[inline(always)]
    fn open(&mut self, process: ProcessId, id: TeamId, region: Region) {
        self.free.extend(self.places.remove((process, id)));
        let place = self.free.pop().unwrap_or(self.all.len());
        *self.places.new_entry((process, id)) = place;
        let Some(team) = self.all.get_mut(place) else {
            return self.all.push(Team { region, bases: Vec::new() });
        };
        team.region = Region { members: std::mem::take(&mut team.region.members), ..region };
        team.region.members.clear();
        team.bases.clear();
    }

    /// Closes a team, and returns where it stays until the next is opened.
    #[inline(always)]
    fn close(&mut self, process: ProcessId, id: TeamId) -> Option<usize> {
        Some(*self.free.push_mut(self.places.remove((process, id))?))
    }
}

/// A member's stay at a barrier.
#[derive(Clone, Copy)]
struct Stay {
    seat: usize,
    /// Its call, at the time at which it last ended a task or else entered.
    arrival: Origin,
    /// When it entered, and its time before its arrival less those tasks.
    earlier: (Nanos, Nanos),
}

impl Stay {
    #[inline(always)]
    fn of(frame: &Frame, call: &Origin) -> Self {
        let arrival = Origin { thread: frame.origin.thread, time: frame.resumed, ..*call };
        Self {
            seat: frame.seat.map_or(0, |(_, seat)| seat),
            arrival,
            earlier: (frame.origin.time, frame.earlier_ns),
        }
    }
}

#[derive(Default)]
pub(crate) struct OpenMp {
    teams: Teams,
    /// Scratch space.
    stays: Vec<Stay>,
    /// Each lock's last release, and its holder if it has been taken since.
    locks: FxHashMap<(ProcessId, u64), (Point, ThreadId)>,
}

impl OpenMp {
    /// The path of the call that started an open team.
    pub fn fork_path(&self, process: ProcessId, team: TeamId) -> StackId {
        self.teams.get(process, team).map_or(StackId::NONE, |team| team.region.origin.stack)
    }

    pub fn holder(&self, process: ProcessId, lock: u64) -> Option<ThreadId> {
        self.locks.get(&(process, lock)).map(|(_, holder)| *holder).filter(|holder| holder.is_some())
    }

    fn lock(&mut self, process: ProcessId, lock: u64) -> &mut (Point, ThreadId) {
        if self.locks.len() > MAX_LOCKS {
            self.locks.clear();
        }
        self.locks.entry((process, lock)).or_default()
    }

    pub fn release(&mut self, process: ProcessId, lock: u64, at: Point) {
        *self.lock(process, lock) = (at, ThreadId::NONE);
    }

    /// What taking the lock needed.
    pub fn acquire(&mut self, process: ProcessId, lock: u64, thread: ThreadId) -> Option<Dependency> {
        let (released, holder) = self.lock(process, lock);
        *holder = thread;
        (released.thread.is_some() && released.thread != thread)
            .then(|| Dependency::on_thread(WaitKind::OmpContention, *released, 0))
    }

    /// Adds the threads of the open regions of each process that `is_running`.
    pub fn mark(&self, is_running: impl Fn(ProcessId) -> bool, used: &mut InUse) {
        let open = self.teams.places.iter().filter(|((process, _), _)| is_running(*process));
        used.threads.extend(open.flat_map(|(_, &place)| self.teams.all[place].region.threads()));
    }

    pub fn fold(&mut self, folding: &Folding) {
        let is_folded = |(process, _): &(ProcessId, TeamId)| folding.processes.contains_key(process);
        let Teams { places, free, .. } = &mut self.teams;
        free.extend(places.iter().filter(|(key, _)| is_folded(key)).map(|(_, place)| place));
        places.retain(|key| !is_folded(key));
        self.locks.retain(|(process, _), (released, holder)| {
            (released.thread, *holder) = (folding.thread(released.thread), folding.thread(*holder));
            !folding.processes.contains_key(process)
        });
    }

    /// Books a call at a barrier or lock to the thread's part in its region.
    pub fn book(&mut self, process: ProcessId, frame: &Frame, exit: Nanos, need: Option<Dependency>) {
        let Some((team, seat)) = frame.seat else { return };
        let Some(team) = self.teams.get_mut(process, team) else { return };
        let Some((base, member)) = team.bases.get_mut(seat).zip(team.region.members.get_mut(seat)) else {
            return;
        };
        *base += frame.earlier_ns + exit.saturating_sub(frame.resumed);
        let waited =
            need.map_or(0, |need| frame.earlier_ns + need.met.time.min(exit).saturating_sub(frame.resumed));
        *(if frame.role == Role::LockAcquire { &mut member.lock_ns } else { &mut member.barrier_ns }) +=
            waited;
    }
}

impl<P: Peers> Local<P> {
    pub(crate) fn fork(&mut self, id: ThreadId, team: TeamId, body: FrameId, requested: u32) {
        let thread = &mut self.threads[id.index()];
        let (process, nested) =
            (thread.process, thread.frames.iter().any(|frame| frame.shape == Shape::Work));
        let Some(call) = thread.call_mut().filter(|call| !call.forked.is_some() && team.is_some()) else {
            return;
        };
        call.forked = team;
        let (origin, paused) = (call.origin, call.paused);
        let region = Region { origin, body, end: 0, requested, nested, members: Vec::new(), paused };
        self.openmp.teams.open(process, team, region);
    }

    pub(crate) fn begin_work(
        &mut self,
        id: ThreadId,
        time: Nanos,
        team_id: TeamId,
        body: FrameId,
        definitions: &Definitions,
    ) {
        self.cut_slice(id, time);
        let thread = &mut self.threads[id.index()];
        thread.frames.pop_if(|frame| frame.shape == Shape::Closing);
        let process = &mut self.processes[thread.process.index()];
        let team = self.openmp.teams.get_mut(thread.process, team_id);
        let forked = team.as_ref().map(|team| (team.region.origin, team.region.nested));
        let seat = team.map(|team| {
            team.region.members.push(Member { thread: id, ..Default::default() });
            team.bases.push(time);
            (team_id, team.bases.len() - 1)
        });
        let is_main = || definitions.threads[id].tid == definitions.processes[thread.process].pid;
        let serves =
            forked.map_or_else(|| thread.frames.is_empty() && !is_main(), |(fork, _)| fork.thread != id);
        let mut idle = thread.idle.take().map(|(since, _)| since);
        if serves && !thread.worker {
            (thread.worker, process.workers) = (true, process.workers + 1);
            // A pool's threads are made at first need, and their cores were idle until then.
            if process.workers > process.most_workers && forked.is_some_and(|(_, nested)| !nested) {
                idle = process.begun;
            }
            process.most_workers = process.most_workers.max(process.workers);
        }
        if let Some((fork, _)) = forked.filter(|_| serves && !process.has_gap_in(Api::Openmp)) {
            let from = idle.unwrap_or(fork.time).min(time);
            let origin = Origin { thread: id, ..fork };
            let sync = self.buffer.open(&PendingSync {
                origin,
                from,
                to: time,
                paused: process.paused,
                ..Default::default()
            });
            self.buffer.depend(sync, Dependency::on_thread(WaitKind::OmpIdle, fork.point(), 0));
        }
        thread.after = body;
        let origin = Origin { thread: id, time, site: body, ..Default::default() };
        self.push_frame(Frame { shape: Shape::Work, origin, ..Default::default() }, definitions).seat = seat;
    }

    pub(crate) fn end_work(&mut self, id: ThreadId, time: Nanos, definitions: &Definitions) {
        self.cut_slice(id, time);
        let Some(depth) = self.threads[id.index()].frames.depth_of(Level::Work) else { return };
        self.abandon_frames(id, depth + 1, time, definitions);
        let Thread { frames, process, .. } = &mut self.threads[id.index()];
        let is_open = |frame: &Frame| {
            frame.seat.is_some_and(|(team, _)| self.openmp.teams.get(*process, team).is_some())
        };
        match frames.last_mut().filter(|frame| is_open(frame)) {
            Some(frame) => {
                (frame.shape, frame.origin.time, frame.resumed, frame.earlier_ns) =
                    (Shape::Closing, time, time, 0)
            }
            None => frames.truncate(depth),
        }
    }

    pub(crate) fn begin_task(&mut self, id: ThreadId, time: Nanos, body: FrameId, definitions: &Definitions) {
        self.cut_slice(id, time);
        let thread = &mut self.threads[id.index()];
        if let Some(outer) = thread.frames.last_mut() {
            outer.earlier_ns += time.saturating_sub(outer.resumed);
        }
        thread.after = body;
        let origin = Origin { thread: id, time, site: body, ..Default::default() };
        self.push_frame(Frame { shape: Shape::Task, origin, ..Default::default() }, definitions);
    }

    pub(crate) fn end_task(&mut self, id: ThreadId, time: Nanos, definitions: &Definitions) {
        self.cut_slice(id, time);
        if self.pop_frame(id, time, Level::Task, definitions).is_some() {
            self.threads[id.index()].frames.last_mut().into_iter().for_each(|outer| outer.resumed = time);
            self.process_mut(id).last_task_end = Point { time, thread: id };
        }
    }

    /// The threads that share the innermost team of `frame`.
    pub(crate) fn team_of(&self, process: ProcessId, frame: &Frame) -> Vec<ThreadId> {
        match frame.seat.and_then(|(team, _)| self.openmp.teams.get(process, team)) {
            Some(team) => team.region.members.iter().map(|member| member.thread).collect(),
            None => self.threads_of(process),
        }
    }

    /// The last arrival at the barrier that `frame` leaves. When the first thread leaves, all are there.
    /// A thread that runs a task has not yet arrived.
    pub(crate) fn leave_barrier(&mut self, process: ProcessId, frame: &Frame) -> Dependency {
        let own = &mut self.threads[frame.origin.thread.index()];
        if let Some((_, need)) = own.released.take_if(|(depth, _)| *depth == own.frames.len()) {
            return need;
        }
        let team = |frame: &Frame| frame.seat.map(|(team, _)| team);
        let is_inside = |other: &Thread| {
            let is_released = other.released.is_some_and(|(depth, _)| depth + 1 == other.frames.len());
            !is_released
                && other
                    .frames
                    .last()
                    .is_some_and(|it| it.role == Role::TeamBarrier && team(it) == team(frame))
        };
        let OpenMp { teams, stays, .. } = &mut self.openmp;
        stays.clear();
        let mut visit = |id: ThreadId| {
            let other = &self.threads[id.index()];
            let inside = other.frames.last().filter(|_| id != frame.origin.thread && is_inside(other));
            stays.extend(inside.map(|frame| Stay::of(frame, &frame.origin)));
        };
        match team(frame).and_then(|team| teams.get(process, team)) {
            Some(team) => team.region.members.iter().for_each(|member| visit(member.thread)),
            None => self.processes[process.index()].threads.iter().for_each(|&id| visit(id)),
        }
        let others = stays.len();
        stays.push(Stay::of(frame, &frame.origin));
        let need = self.gather();
        for stay in &self.openmp.stays[..others] {
            let other = &mut self.threads[stay.arrival.thread.index()];
            other.released = Some((other.frames.len() - 1, need));
        }
        need
    }

    /// Makes a barrier of the stays.
    #[inline(always)]
    fn gather(&mut self) -> Dependency {
        let arrivals = self.openmp.stays.iter().map(|stay| stay.arrival);
        let met = arrivals.clone().map(|arrival| arrival.point()).max().unwrap_or_default();
        let source = self.buffer.collective(CommId::NONE, Pattern::Barrier, arrivals);
        self.peers.flush(&mut self.buffer);
        Dependency { source, ..Dependency::on_thread(WaitKind::OmpBarrier, met, 0) }
    }

    /// Ends the region that `call` ran. `closing` is its own thread's stay at the closing barrier.
    pub(crate) fn join(&mut self, process: ProcessId, call: &Frame, closing: Option<&Frame>, time: Nanos) {
        let Some(place) = self.openmp.teams.close(process, call.forked) else { return };
        let (OpenMp { teams, stays, .. }, master) = (&mut self.openmp, call.origin.thread);
        stays.clear();
        for (seat, member) in teams.all[place].region.members.iter().enumerate() {
            let frames = &mut self.threads[member.thread.index()].frames;
            let last = if member.thread == master { closing } else { frames.last() };
            if let Some(frame) =
                last.filter(|it| it.shape == Shape::Closing && it.seat == Some((call.forked, seat)))
            {
                stays.push(Stay::of(frame, &call.origin));
                frames.truncate(frames.len() - usize::from(member.thread != master));
            }
        }
        let whole =
            !call.partial && !self.processes[process.index()].has_gap_in(Api::Openmp) && !stays.is_empty();
        let need = whole.then(|| self.gather());
        let Team { region, bases } = &mut self.openmp.teams.all[place];
        // The master comes last, so that its wait is next to its call.
        if let Some(own) = self.openmp.stays.iter().position(|stay| stay.arrival.thread == master) {
            (own + 1..self.openmp.stays.len()).for_each(|next| self.openmp.stays.swap(next - 1, next));
        }
        for &Stay { seat, arrival: Origin { thread, time: from, .. }, earlier } in &self.openmp.stays {
            let member = &mut region.members[seat];
            member.work_ns = from.saturating_sub(bases[seat] + earlier.1);
            let Some(need) = need else { continue };
            member.barrier_ns += earlier.1 + (need.met.time - from);
            let (origin, paused) = (Origin { thread, ..call.origin }, call.paused);
            let to = if thread == master { time.max(from) } else { need.met.time };
            let sync =
                self.buffer.open(&PendingSync { origin, from, to, earlier, paused, ..Default::default() });
            self.buffer.depend(sync, need);
            self.peers.flush(&mut self.buffer);
            if thread != master {
                self.threads[thread.index()].idle = Some((need.met.time, call.origin));
            }
        }
        region.end = time.max(region.origin.time);
        self.peers.region(region, &mut self.buffer);
    }

    /// Gives a worker's idle time so far, which no next region may come to end.
    pub(crate) fn end_idle(&mut self, id: ThreadId, to: Nanos) {
        let Some((from, fork)) = self.threads[id.index()].idle.filter(|(from, _)| *from < to) else { return };
        self.threads[id.index()].idle = Some((to, fork));
        self.cut_slice(id, to);
        self.cut_slice(fork.thread, to);
        let (origin, paused) = (Origin { thread: id, ..fork }, self.process_mut(id).paused);
        let sync = self.buffer.open(&PendingSync { origin, from, to, paused, ..Default::default() });
        self.buffer.depend(
            sync,
            Dependency::on_thread(WaitKind::OmpIdle, Point { time: to, thread: fork.thread }, 0),
        );
    }
}
