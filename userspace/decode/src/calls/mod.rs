//! Decodes the raw records of the calls that uprobes saw into events.

mod communicators;
mod constructors;
mod context;
mod datatypes;
mod mpi;
mod openmp;
mod requests;
mod sites;
mod windows;

use weft_apis::{Api, BODY, Function, OmpOp, Op};
use weft_proto::{Entry, FrameId, Kind, Nanos, Outcome, RequestId, StackId, TeamId};
use weft_wire::layout;
use weft_wire::raw::Record;

pub use self::communicators::Comm;
pub use self::context::{Call, Context, Returned, ints};
pub use self::mpi::{Mpi, Placement};
use self::sites::Site;
pub use self::sites::Sites;
use crate::code::Code;
use crate::opencl;
use crate::output::Output;
use crate::python::{CodeObjects, Position, RawFrames};

/// No program nests calls this deeply, so more is a sign of garbage.
const MAX_OPEN_CALLS: usize = 4096;
/// Python frames belong to a stack that follows them within this time.
const PYTHON_FRESH_NS: Nanos = 10 * layout::PYTHON_LEAD_NS;

/// What the decoders of all processes share.
#[derive(Default)]
pub struct Shared {
    /// Their modules, frames and paths.
    pub code: Code,
    communicators: communicators::Registry,
    pending: constructors::PendingCommCreates,
}

impl Shared {
    /// Forgets the communicators that no process uses any more, and returns their ids.
    pub fn take_ended_communicators(&mut self) -> Vec<u32> {
        self.communicators.take_ended()
    }
}

#[derive(Clone, Copy)]
enum Slice {
    Call { requests: [RequestId; 2], team: TeamId },
    Work(TeamId, FrameId),
    Task(FrameId),
}

#[derive(Clone, Copy)]
struct Open {
    function: u16,
    slice: Slice,
    sp: u64,
    return_address: u64,
    time: Nanos,
    stack: StackId,
    /// Where its arguments and blocks start among the thread's words, and how many arguments it has.
    words_at: usize,
    args: usize,
    /// It has entered an interposer or a loader.
    passes_on: bool,
    /// The stack pointer with which the call returns. The OpenCL layer makes that of its call to the driver deeper.
    exit_sp: u64,
}

/// What has taken a stack.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StackOrigin {
    /// The timer, in the thread's own code.
    Timer,
    /// A counter for which the kernel copies no Python frames.
    Counter,
    /// A page fault, or the timer during one.
    Fault,
    /// Anything else in the kernel.
    Kernel,
}

/// One thread's open calls.
#[derive(Default)]
pub struct ThreadCalls {
    open: Vec<Open>,
    /// The stack pointer and the path of the call that returned last.
    returned: (u64, StackId),
    words: Vec<u64>,
    /// The Fortran call that is on its way to its C function: function, stack pointer, return address.
    binding: Option<(u16, u64, u64)>,
    /// The path that has just been unwound.
    fresh_path: StackId,
    /// Its Python frames, for its next call and for its next stack.
    python: [RawFrames; 2],
    /// A thread count for libomp's next region.
    pushed_threads: u32,
    /// Whether any call has been seen, or looked for on its stack.
    pub has_history: bool,
}

/// One process's calls.
#[derive(Default)]
pub struct ProcessCalls {
    /// Its code.
    pub sites: Sites,
    /// Its MPI objects.
    pub mpi: Mpi,
    /// Its teams.
    pub openmp: openmp::OpenMp,
    /// Its devices and commands.
    pub opencl: opencl::Decoder,
    /// The same for CUDA.
    pub cuda: crate::cuda::Decoder,
    /// Its ranges, by the inline library's numbers.
    pub(crate) ranges: rustc_hash::FxHashMap<u16, weft_proto::FunctionId>,
    /// The Python code that the kernel has seen it run.
    pub python: CodeObjects,
    /// The APIs that the inline library records, so that their uprobes must not count too.
    pub inline_apis: Vec<Api>,
    /// Whether any call came by uprobes.
    pub used_uprobes: bool,
    /// The library is being injected, so uprobes still take the calls that miss its wrappers.
    pub is_handing_over: bool,
}

fn row(function: u16) -> Option<&'static Function> {
    weft_apis::functions().get(usize::from(function))
}

impl ProcessCalls {
    /// Decodes one of `thread`'s records, whose time is `time`.
    #[inline]
    pub fn decode(
        &mut self,
        shared: &mut Shared,
        thread: &mut ThreadCalls,
        cx: &mut Context,
        time: Nanos,
        record: &Record,
    ) {
        let function = record.head.function;
        match record.head.kind {
            layout::ENTER => self.enter(shared, thread, cx, time, record),
            layout::EXIT => self.exit(shared, thread, cx, time, record),
            layout::BINDING => {
                let (sp, return_address) = (record.word(0), record.word(1));
                if !self.sites.find(&mut shared.code, cx.out, return_address, sp).in_binding {
                    thread.binding = Some((function, sp, return_address));
                }
            }
            layout::STACK => {
                thread.fresh_path =
                    self.sites.learn_path(&mut shared.code, cx.out, record, thread.probed_returns())
            }
            _ => {}
        }
    }

    /// Unwinds a `STACK` record that is no call's.
    pub fn stack_of(
        &mut self,
        code: &mut Code,
        out: &mut Output,
        thread: &ThreadCalls,
        record: &Record,
        origin: StackOrigin,
    ) -> StackId {
        let mut native = self.sites.unwind(code, record, false, thread.probed_returns());
        if origin == StackOrigin::Fault {
            native.blame_own_instruction();
        }
        let frames = &thread.python[usize::from(layout::PYTHON_OF_STACK)];
        let has_python =
            origin != StackOrigin::Counter && record.time.saturating_sub(frames.time) < PYTHON_FRESH_NS;
        let python = has_python.then(|| self.python.stack(code, out, frames, Position::Offset));
        let stack = code.path(out, &native, &python.unwrap_or_default());
        if origin == StackOrigin::Timer {
            code.note_sample(&self.sites.space, record.word(0));
        }
        stack
    }

    /// The inline library has shown that it records `api`.
    pub fn note_inline(&mut self, api: Api) {
        if !self.inline_apis.contains(&api) {
            self.inline_apis.push(api);
        }
    }

    /// Calls have gone unseen, so any handle may have been freed and used again.
    pub fn forget_handles(&mut self) {
        self.mpi.requests.forget_active();
        self.opencl.lost();
    }

    #[inline]
    fn enter(
        &mut self,
        shared: &mut Shared,
        thread: &mut ThreadCalls,
        cx: &mut Context,
        time: Nanos,
        record: &Record,
    ) {
        let (function, sp, return_address) = (record.head.function, record.word(0), record.word(1));
        let python = std::mem::take(&mut thread.python[usize::from(layout::PYTHON_OF_CALL)]);
        let row = row(function);
        let words = record.rest(2);
        let arguments = record.head.extra & !layout::PASSES_ON;
        let passes_on = record.head.extra & layout::PASSES_ON != 0;
        let Some((args, blocks)) = words.split_at_checked(arguments.into()) else { return };
        if !self.is_handing_over && row.is_some_and(|row| self.inline_apis.contains(&row.api())) {
            return;
        }
        let mut site = Site::default();
        let mut is_tail_call = false;
        if function != BODY {
            site = self.sites.find(&mut shared.code, cx.out, return_address, sp);
            if site.in_wrapper && !passes_on && row.is_some_and(|row| row.api() == Api::OpenCl) {
                // The layer calls a driver: to pass on the call that the loader has jumped to it with, or for itself.
                if let Some(outer) = thread.open.last_mut().filter(|outer| outer.function == function) {
                    outer.exit_sp = sp;
                }
                return;
            }
            let is_mapped = site.frame.is_some();
            let binding = thread.binding.take_if(|(bound, ..)| *bound == function);
            if let Some((_, sp, return_address)) = binding.filter(|_| site.in_binding) {
                site = self.sites.find(&mut shared.code, cx.out, return_address, sp);
            }
            // A function that ends by jumping to another hands it its own return address, or a probe's. Only an
            // interposer or a loader jumps to a function of its own name.
            let is_jump_from = |outer: &Open| match outer.function == function {
                true => {
                    outer.passes_on && (!passes_on || !is_mapped && outer.return_address != return_address)
                }
                false => outer.return_address == return_address || !site.frame.is_some(),
            };
            let outer =
                thread.open.last().filter(|outer| site.in_wrapper || outer.sp == sp && is_jump_from(outer));
            is_tail_call = outer.is_some();
            match outer {
                Some(Open { slice: Slice::Work(_, body) | Slice::Task(body), .. }) => {
                    let stack = shared.code.child(cx.out, site.stack, *body);
                    site = Site { frame: *body, stack, ..Site::default() }
                }
                Some(outer) if self::row(outer.function).is_none() => site = site.without_frame(),
                // The rest are the runtime's calls to itself.
                Some(_) => return,
                // Only a program starts regions. This is a tail call from an outlined function with no probe yet.
                None if site.inside.is_some()
                    && row.is_some_and(|row| row.op == Op::OpenMp(OmpOp::Parallel)) =>
                {
                    site = site.without_frame()
                }
                None if row.is_some_and(|row| site.inside == Some(row.api())) => return,
                None => {}
            }
        }
        // What lies deeper on the stack has been left by an exception or a longjmp.
        if !is_tail_call && thread.open.last().is_some_and(|open| open.sp <= sp) {
            let kept = thread.open.iter().rposition(|open| open.sp > sp).map_or(0, |index| index + 1);
            self.close_down_to(kept, thread, cx, time, Outcome::Unseen);
        }
        if thread.open.len() >= MAX_OPEN_CALLS {
            return;
        }
        thread.has_history = true;
        self.used_uprobes = true;
        let call = row.map(|row| Call { row, time, args, blocks });
        let slice = match &call {
            Some(call) if function == BODY => self.openmp.begin_body(&mut shared.code, &self.sites, cx, call),
            _ => {
                let id = cx.out.function(function);
                if !id.is_some() {
                    return;
                }
                let fresh = std::mem::take(&mut thread.fresh_path);
                let entry = if fresh.is_some() && fresh == site.stack {
                    Entry::PathUnwound
                } else {
                    Entry::PathInferred
                };
                if !python.words.is_empty() {
                    let python = self.python.stack(&mut shared.code, cx.out, &python, Position::Offset);
                    site.stack = self.sites.merge(&mut shared.code, cx.out, site, &python);
                }
                cx.out.calls = cx.out.calls.saturating_add(1);
                cx.emit(time, Kind::Enter { function: id, site: site.frame, stack: site.stack, entry });
                let (mut requests, mut team) = (Default::default(), TeamId::NONE);
                match call.as_ref().map(|call| (call.row.op, call)) {
                    Some((Op::Mpi(op), call)) => {
                        self.mpi.prepare(shared, cx.out, &self.sites);
                        requests = self.mpi.enter(shared, cx, op, call);
                    }
                    Some((Op::OpenMp(op), call)) => {
                        team = self.openmp.enter(
                            &mut shared.code,
                            &self.sites,
                            cx,
                            op,
                            call,
                            &mut thread.pushed_threads,
                        );
                    }
                    Some((Op::OpenCl(_), call)) => self.opencl.enter(cx, call),
                    _ => {}
                }
                Slice::Call { requests, team }
            }
        };
        let words_at = thread.words.len();
        thread.open.push(Open {
            function,
            slice,
            sp,
            return_address,
            time,
            stack: site.stack,
            words_at,
            args: args.len(),
            passes_on,
            exit_sp: sp,
        });
        thread.words.extend_from_slice(words);
    }

    #[inline]
    fn exit(
        &mut self,
        shared: &mut Shared,
        thread: &mut ThreadCalls,
        cx: &mut Context,
        time: Nanos,
        record: &Record,
    ) {
        let (function, sp) = (record.head.function, record.word(0));
        let Some(index) =
            thread.open.iter().rposition(|open| (open.function, open.exit_sp) == (function, sp))
        else {
            return;
        };
        if thread.open.len() > index + 1 {
            self.close_down_to(index + 1, thread, cx, time, Outcome::Unseen);
        }
        if record.head.extra & layout::TAIL_CALL != 0 {
            // The call goes on in another function. An outlined one has done its own work by then, and if the inline
            // library has that function, no later record would end this call.
            if function == BODY || !self.inline_apis.is_empty() {
                self.close(thread, cx, time, 0, Outcome::Unseen);
            }
            return;
        }
        let open = &thread.open[index];
        thread.returned = (sp, open.stack);
        let mut result = 0;
        if let (Some(row), Slice::Call { requests, .. }) = (row(function), open.slice) {
            let (args, blocks) = thread.words[open.words_at..].split_at(open.args);
            let call = Call { row, time: open.time, args, blocks };
            let returned = Returned { time, result: record.word(1), blocks: record.rest(2) };
            match row.op {
                Op::Mpi(op) => {
                    result = returned.result as i32;
                    if result == 0 {
                        self.mpi.exit(shared, cx, op, &call, &returned, requests);
                    }
                }
                Op::OpenMp(op) => openmp::exit(cx, op, &call, &returned),
                Op::OpenCl(_) => result = self.opencl.exit(cx, &call, &returned),
                Op::Gloo(_) | Op::Nccl | Op::Nvtx | Op::Cuda(_) => {}
            }
        }
        self.close(thread, cx, time, result, Outcome::Returned);
    }

    #[inline(always)]
    fn close(
        &mut self,
        thread: &mut ThreadCalls,
        cx: &mut Context,
        time: Nanos,
        result: i32,
        outcome: Outcome,
    ) {
        let Some(open) = thread.open.pop() else { return };
        thread.words.truncate(open.words_at);
        match open.slice {
            Slice::Call { team, .. } => {
                if team.is_some() {
                    self.openmp.join(team);
                }
                let function = cx.out.function(open.function);
                cx.emit(time, Kind::Exit { function, result, outcome });
            }
            Slice::Work(team, _) => cx.emit(time, Kind::WorkEnd { team }),
            Slice::Task(body) => cx.emit(time, Kind::TaskEnd { body }),
        }
    }

    /// Ends the thread's open calls until `depth` are left.
    pub fn close_down_to(
        &mut self,
        depth: usize,
        thread: &mut ThreadCalls,
        cx: &mut Context,
        time: Nanos,
        outcome: Outcome,
    ) {
        while thread.open.len() > depth {
            self.close(thread, cx, time, 0, outcome);
        }
    }

    /// Takes what a stack that was just unwound, with the stack pointer `sp`, says of the thread's calls:
    /// that it is in one which began before the recording did at `start`, or has left one unseen.
    pub fn reconcile(
        &mut self,
        shared: &mut Shared,
        thread: &mut ThreadCalls,
        cx: &mut Context,
        seen: (StackId, u64),
        start: Nanos,
        time: Nanos,
    ) {
        let (stack, sp) = seen;
        match thread.open.last() {
            None if !std::mem::replace(&mut thread.has_history, true) => {
                if let Some((function, site)) = self.sites.call_on_last_stack(&mut shared.code, cx.out) {
                    let (id, slice) = (
                        cx.out.function(function),
                        Slice::Call { requests: Default::default(), team: TeamId::NONE },
                    );
                    cx.emit(start, Kind::Enter { function: id, site, stack, entry: Entry::AlreadyOpen });
                    thread.open.push(Open {
                        function,
                        slice,
                        sp: 0,
                        return_address: 0,
                        time: start,
                        stack,
                        words_at: 0,
                        args: 0,
                        passes_on: false,
                        exit_sp: 0,
                    });
                }
            }
            Some(Open { sp: 0, function, .. }) => {
                let is_still_inside =
                    self.sites.last_stack_touches(&shared.code, row(*function).map(Function::api));
                if !is_still_inside {
                    self.close(thread, cx, time, 0, Outcome::Unseen);
                }
            }
            // A return probe runs just above its call.
            Some(open) if sp > open.sp.saturating_add(256) => {
                self.close(thread, cx, time, 0, Outcome::Unseen)
            }
            _ => {}
        }
    }
}

impl ThreadCalls {
    /// Takes a `PYTHON_FRAMES` record.
    pub fn add_python_frames(&mut self, record: &Record) {
        self.python
            .get_mut(usize::from(record.head.function))
            .into_iter()
            .for_each(|frames| frames.add(record));
    }

    /// How long the kernel has taken to copy the Python frames of its next call.
    pub fn python_cost_ns(&self) -> Nanos {
        self.python[usize::from(layout::PYTHON_OF_CALL)].cost_ns
    }

    /// The places on the stack where return probes may have replaced a return address, with the true ones.
    pub fn probed_returns(&self) -> impl Iterator<Item = (u64, u64)> {
        // Innermost first, so that of the calls which share a place the first one's address is written last.
        self.open.iter().rev().filter(|open| open.sp != 0).map(|open| (open.sp, open.return_address))
    }

    /// How many open calls lie outside the outermost one of a `wanted` function.
    pub fn depth_of(&self, wanted: impl Fn(u16) -> bool) -> Option<usize> {
        self.open.iter().position(|open| wanted(open.function))
    }

    /// Whether it is taken to be in a call that began before the recording.
    pub fn is_in_earlier_call(&self) -> bool {
        self.open.first().is_some_and(|open| open.sp == 0)
    }

    /// The path of the innermost open call.
    pub fn open_path(&self) -> Option<StackId> {
        self.open.last().map(|open| open.stack).filter(|stack| stack.is_some())
    }

    /// The path of the last call, if a thread with the stack pointer `sp` may still be in its return probe.
    pub fn returning_path(&self, sp: u64) -> Option<StackId> {
        /// The probe's code saves three registers where the call had its frame.
        const PROBE_FRAME_BYTES: u64 = 24;
        let (own, path) = self.returned;
        (sp.abs_diff(own) <= PROBE_FRAME_BYTES && path.is_some()).then_some(path)
    }
}
