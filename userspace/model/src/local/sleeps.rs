//! Follows each sleep from what it is on to the thread that ends it.

use weft_proto::*;

use super::{Local, Peers};
use crate::output::*;
use crate::reorder::Item;
use crate::system::{FileAccess, Sleep, SleepKind};

/// A thread that waits for the GIL wakes every few milliseconds to ask for it, and sleeps again within this time.
const RETRY_NS: Nanos = 1_000_000;

pub(crate) struct OpenSleep {
    pub sleep: Sleep,
    on: Blocker,
    is_uninterruptible: bool,
    /// When its present stretch began, until that ends.
    since: Option<Nanos>,
}

impl OpenSleep {
    fn end_stretch(&mut self, time: Nanos) {
        if let Some(since) = self.since.take() {
            (self.sleep.woken.time, self.sleep.ns) =
                (time.max(since), self.sleep.ns + time.saturating_sub(since));
        }
    }
}

impl<P: Peers> Local<P> {
    /// The thread has just left its CPU.
    pub(crate) fn block(
        &mut self,
        id: ThreadId,
        time: Nanos,
        on: Blocker,
        named: (NameId, StackId, StackId),
    ) {
        if let Some(open) = &mut self.threads[id.index()].sleep
            && (on, open.on, open.since) == (Blocker::Gil, Blocker::Gil, None)
            && time.saturating_sub(open.sleep.resumed) < RETRY_NS
        {
            return open.since = Some(time);
        }
        self.end_sleep(id, time);
        if on == Blocker::Gil {
            self.hand_gil_over(id, time);
        }
        let (paused, (object, stack, kernel)) = (self.process_mut(id).paused, named);
        let has_gap = self.process_mut(id).has_gap();
        let thread = &mut self.threads[id.index()];
        let function = thread.syscall.map_or(FunctionId::NONE, |call| call.function);
        let origin = Origin { thread: id, time, function, site: FrameId::NONE, stack };
        let is_uninterruptible = thread.sched == Sched::Stalled;
        let sleep = Sleep {
            object,
            kernel,
            paused,
            in_library: has_gap || !matches!(thread.scope(), Scope::Code { .. }),
            ..Sleep::new(origin, SleepKind::of(on, is_uninterruptible, Channel::Other))
        };
        thread.sleep = Some(Box::new(OpenSleep { sleep, on, is_uninterruptible, since: Some(time) }));
    }

    /// The thread `id`, which need not be one of this model's, is woken.
    pub(crate) fn note_waker(&mut self, id: ThreadId, woken: Point, definitions: &Definitions) {
        let process = definitions.process_of(woken.thread);
        let is_program = !definitions.processes[process].kernel_thread && !definitions.is_recorder(process);
        let waker = if is_program { woken.thread } else { ThreadId::NONE };
        let mut releases_lock = false;
        if let Some(thread) = self.threads.get_mut(id.index()).filter(|it| it.since.is_some()) {
            if let Some(open) = thread.sleep.as_mut().filter(|open| open.since.is_some()) {
                open.end_stretch(woken.time);
                open.sleep.woken.thread = waker;
                releases_lock = open.on == Blocker::Lock;
            } else if std::mem::take(&mut thread.is_new) {
                self.start(id, Point { thread: waker, ..woken });
            }
        }
        // What it did up to here is what the other has waited for.
        if self
            .threads
            .get(waker.index())
            .is_some_and(|it| matches!(it.scope(), Scope::Code { .. }) && it.since.is_some())
        {
            self.cut_slice(waker, woken.time);
            if releases_lock && !self.process_mut(waker).has_called {
                self.threads[waker.index()].after = FrameId::NONE;
            }
        }
    }

    /// The thread `id` has been created, or has got its program, by the thread at `creator`.
    pub(crate) fn start(&mut self, id: ThreadId, creator: Point) {
        let origin = Origin { thread: id, time: creator.time, ..Default::default() };
        self.buffer
            .push(Item::Sleep(Box::new(Sleep { woken: creator, ..Sleep::new(origin, SleepKind::Start) })));
    }

    pub(crate) fn note_channel(&mut self, id: ThreadId, channel: Channel) {
        if let Some(open) = self.threads[id.index()].sleep.as_mut().filter(|open| open.since.is_none()) {
            open.sleep.kind = SleepKind::of(open.on, open.is_uninterruptible, channel);
        }
    }

    /// The thread has a CPU again, which `was_idle`.
    pub(crate) fn resume(&mut self, id: ThreadId, time: Nanos, was_idle: bool, definitions: &Definitions) {
        let has_called = self.process_mut(id).has_called;
        let thread = &mut self.threads[id.index()];
        thread.is_new = false;
        // One whose timeout has woken it may be running, and have been preempted.
        let Some(open) =
            thread.sleep.as_mut().filter(|it| it.since.is_some() || it.sleep.resumed < it.sleep.woken.time)
        else {
            return;
        };
        open.end_stretch(time);
        open.sleep.wake_ns += if was_idle { time.saturating_sub(open.sleep.woken.time) } else { 0 };
        open.sleep.resumed = time;
        // The code that holds the lock is then told from the rest, as the code after a library's call is.
        if open.on == Blocker::Lock && !has_called {
            thread.after = definitions.stacks[open.sleep.origin.stack].frame_id();
        }
        if open.on != Blocker::Gil || open.sleep.woken.thread.is_some() {
            self.end_sleep(id, time);
        } else {
            self.process_mut(id).asks_for_gil = id;
        }
    }

    /// The thread `holder` has let go of the GIL, and waits for it now. One that has just asked for it gets it without
    /// another sleep, and so without a wake-up.
    fn hand_gil_over(&mut self, holder: ThreadId, time: Nanos) {
        let id = std::mem::take(&mut self.process_mut(holder).asks_for_gil);
        let has_asked = |it: &&mut Box<OpenSleep>| {
            (it.on, it.since) == (Blocker::Gil, None) && time.saturating_sub(it.sleep.resumed) < RETRY_NS
        };
        if let Some(open) =
            self.threads.get_mut(id.index()).and_then(|it| it.sleep.as_mut()).filter(has_asked)
        {
            open.sleep.woken = Point { time, thread: holder };
            self.end_sleep(id, time);
        }
    }

    /// Gives the thread's open sleep, if it has one.
    pub(crate) fn end_sleep(&mut self, id: ThreadId, time: Nanos) {
        if let Some(mut open) = self.threads[id.index()].sleep.take() {
            open.end_stretch(time);
            let resumed = open.sleep.resumed.max(open.sleep.woken.time);
            self.buffer.push(Item::Sleep(Box::new(Sleep { resumed, ..open.sleep })));
        }
    }

    /// The thread's system call has used a file.
    pub(crate) fn access(&mut self, at: Origin, access: Access, file: NameId, bytes: u64) {
        let paused = self.process_mut(at.thread).paused;
        let thread = &mut self.threads[at.thread.index()];
        let Some(call) = thread.syscall else { return };
        let ns = at.time.saturating_sub(call.time.max(std::mem::replace(&mut thread.last_access, at.time)));
        let library = if let Scope::Call(function) = thread.scope() { function } else { FunctionId::NONE };
        let origin = Origin { stack: at.stack, ..call };
        self.buffer.push(Item::Access(FileAccess { origin, ns, access, file, bytes, library, paused }));
    }
}
