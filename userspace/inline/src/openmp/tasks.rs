//! The wrappers of the calls that make or wait for tasks, and of the tasks' own functions.

use weft_apis::{Arg, BODY};
use weft_wire::log::Mark;
use weft_wire::note::{Slice, Template};

use super::{BRIEF_US, MAX_TASK_DEPTH, regions};
use crate::arch::{Args, Next};
use crate::call::{Open, Wrapper, on_thread};
use crate::session::{microseconds, now};
use crate::slot::{Kind, Slot};

/// A task's function takes its data, or libomp's two arguments.
const TASK_ARGS: usize = 2;

/// It also serves the waits of ordered loops, which are as frequent and mostly as brief.
pub const CALL: Wrapper = Wrapper { enter: enter_call, leave: leave_call };

fn enter_call(open: &mut Open, args: Args) -> Next {
    let slot = open.slot;
    let recorded = on_thread(|thread| {
        let begun = thread.begin_tentatively(open, args);
        thread.log.publish();
        // A task that is made too deep to be logged may still run where it can be.
        if let Some(position) = slot.row.position(Arg::Body).filter(|_| !thread.only_counts(slot)) {
            let make = |real| Slot { args: TASK_ARGS, wrapper: TASK, ..Slot::new(Kind::Task, BODY, real) };
            regions::wrap_body(args, position, |slot| slot.kind == Kind::Task, make);
        }
        begun
    });
    open.proceed(recorded.is_some())
}

fn leave_call(open: &mut Open, _: Args, _: u64) {
    on_thread(|thread| thread.end_tentative(open, now()).then(|| thread.log.header().count(open.slot.id, 0)));
}

/// A run of brief tasks of one function is logged as one task, once tasks are hot.
const TASK: Wrapper = Wrapper { enter: enter_task, leave: leave_task };

fn enter_task(open: &mut Open, args: Args) -> Next {
    let body = open.slot.real as u64;
    let recorded = on_thread(|thread| {
        (thread.log.depth() < MAX_TASK_DEPTH && !thread.only_counts(open.slot)).then_some(())?;
        (open.sp, open.time) = (args.caller().sp, now());
        thread.prepare(open)?;
        let (log, openmp, slice) = (&mut thread.log, &mut thread.openmp, Slice::Task { body });
        openmp.warm(BODY, open.time);
        let follows = |(last, marks): &(u64, [Mark; 2])| {
            *last == body && open.time.saturating_sub(marks[1].time()) < microseconds(BRIEF_US) / 2
        };
        if !openmp
            .last_task
            .take()
            .filter(follows)
            .is_some_and(|(_, marks)| log.reopen(marks, open.sp, slice))
        {
            log.event(openmp.tasks.get(body), open.time, [], |_| Template::Task { body });
            log.opened(open.sp, slice);
        }
        log.publish();
        Some(())
    });
    open.proceed(recorded.is_some())
}

fn leave_task(open: &mut Open, _: Args, _: u64) {
    on_thread(|thread| {
        let time = now();
        thread.resume(open, time).then_some(())?;
        let before = thread.log.mark(time);
        thread.log.end(time, 0);
        thread.log.publish();
        let is_brief = thread.openmp.is_hot(BODY) && time.wrapping_sub(open.time) < microseconds(BRIEF_US);
        thread.openmp.last_task = is_brief.then(|| (open.slot.real as u64, [before, thread.log.mark(time)]));
        Some(())
    });
}
