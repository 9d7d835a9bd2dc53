//! Looks up what a thread's notes name: functions, call paths, communicators and queues.

use std::sync::Arc;

use weft_apis::{MpiOp, Op};
use weft_gpu_bridge::record::Record;
use weft_proto::*;
use weft_wire::mpi::{Group, MAX_RANKS, Members};
use weft_wire::note::{self, CommOrigin, GLOO_COMM, Note, PATHS, Slice};
use weft_wire::raw;

use crate::calls::{Comm, Context, ProcessCalls, Shared};
use crate::python::{CodeObjects, Position, RawFrames};

/// What one thread has numbered.
#[derive(Default)]
pub struct Notes {
    /// Each path's site and stack.
    paths: Vec<(FrameId, StackId, Entry)>,
    comms: Vec<Option<Arc<Comm>>>,
    python_code: CodeObjects,
    /// Those of the next path.
    python_frames: RawFrames,
    /// The members of the next communicator.
    members: Vec<u32>,
    /// The last time of the OpenCL layer, in ticks and converted. All the commands that a wait ended share one.
    layer_time: Option<(u64, Nanos)>,
}

/// What a note is looked up in.
pub struct Scope<'a, 'b> {
    pub process: &'a mut ProcessCalls,
    pub shared: &'a mut Shared,
    pub cx: &'a mut Context<'b>,
}

impl Scope<'_, '_> {
    fn frame(&mut self, address: u64) -> FrameId {
        self.shared.code.frame(self.cx.out, &self.process.sites.space, address)
    }

    /// The id of a function that the thread has called.
    pub fn called(&mut self, function: u16) -> FunctionId {
        let Some(row) = weft_apis::functions().get(usize::from(function)) else {
            return self.process.ranges.get(&function).copied().unwrap_or_default();
        };
        let mpi = &mut self.process.mpi;
        match row.op {
            Op::Mpi(op) => {
                mpi.is_used = true;
                mpi.saw_init |= op == MpiOp::Init;
                mpi.has_error_handler |= op == MpiOp::ErrorHandler;
            }
            Op::Gloo(_) | Op::Nccl => {
                if let Some(job) = mpi.job_of_siblings.take().filter(|_| mpi.placement.rank.is_none()) {
                    mpi.placement.job = job;
                }
                mpi.is_used = true;
                self.process.note_inline(row.api());
            }
            _ => {}
        }
        self.cx.out.function(function)
    }

    /// The event that began `slice`.
    fn opening(&mut self, slice: Slice) -> Kind {
        match slice {
            Slice::Call { function } => {
                let (site, stack, entry) = (FrameId::NONE, StackId::NONE, Entry::AlreadyOpen);
                Kind::Enter { function: self.called(function), site, stack, entry }
            }
            Slice::Work { team, body } => Kind::WorkBegin { team: TeamId(team), body: self.frame(body) },
            Slice::Task { body } => Kind::TaskBegin { body: self.frame(body) },
        }
    }
}

fn store<T: Clone>(table: &mut Vec<T>, number: usize, unset: T, value: T) {
    table.resize(table.len().max(number + 1), unset);
    table[number] = value;
}

impl Notes {
    const NO_PATH: (FrameId, StackId, Entry) = (FrameId::NONE, StackId::NONE, Entry::PathInferred);

    /// Takes a note of the block whose `layout` is being built. A loss is the caller's to write.
    pub fn take(&mut self, scope: &mut Scope, layout: &mut BlockLayout, note: Note) {
        match note {
            Note::Template(template) => layout.templates.push(self.template(scope, template)),
            Note::Open(slice) => layout.open.push(scope.opening(slice)),
            Note::Path { number, whole, addresses } => {
                // CUPTI calls back from deep inside the call that it reports.
                let is_in_cuda = |address: &&u64| {
                    let place = scope.process.sites.space.locate(address.wrapping_sub(1));
                    place.is_some_and(|(index, _)| scope.shared.code.module(index).is_cuda_library)
                };
                let addresses = &addresses[addresses.iter().take_while(is_in_cuda).count()..];
                let calls = addresses.iter().map(|address| address.wrapping_sub(1));
                let site = calls.clone().next().map_or(FrameId::NONE, |address| scope.frame(address));
                let (code, frames) = (&mut scope.shared.code, std::mem::take(&mut self.python_frames));
                let python = self.python_code.stack(code, scope.cx.out, &frames, Position::Line);
                let stack =
                    code.path(scope.cx.out, &code.locate(&scope.process.sites.space, calls, whole), &python);
                store(
                    &mut self.paths,
                    usize::from(number) % PATHS,
                    Self::NO_PATH,
                    (site, stack, Entry::PathUnwound),
                );
            }
            Note::PythonFrames { whole, frames } => {
                self.python_frames =
                    RawFrames { words: frames.into(), is_whole: whole, ..RawFrames::default() }
            }
            Note::PythonCode { record } => self.python_code.learn(record),
            Note::Members { runs } => {
                let room = MAX_RANKS.saturating_sub(self.members.len());
                self.members.extend(runs.iter().flat_map(|run| Group::ranks_in(*run)).take(room));
            }
            Note::Comm { number, origin, lineage, size } => {
                let ranks = std::mem::take(&mut self.members);
                let group = |ranks: &[u32]| Group::of(ranks.iter().copied().map(Some));
                let members =
                    match ranks.split_at_checked(size as usize).filter(|_| origin != CommOrigin::Unknown) {
                        Some((local, remote)) => Members {
                            local: group(local),
                            remote: (!remote.is_empty()).then(|| group(remote)),
                        },
                        None => Members::default(),
                    };
                let comm = Comm { members, origin, lineage, ..Comm::default() };
                let comm = scope.process.mpi.define(scope.shared, scope.cx.out, comm);
                store(&mut self.comms, number.min(GLOO_COMM).into(), None, Some(comm));
            }
            Note::World { rank, size } => {
                scope.process.mpi.learn(scope.shared, scope.cx.out, Some(rank), Some(size))
            }
            Note::Lost { .. } => *self = Self::default(),
            Note::Layer { time, record } => {
                let (clock, known) = (scope.cx.clock, self.layer_time.filter(|last| last.0 == time));
                let convert = || (time, clock.time(time.min(clock.now())));
                let (_, time) = *self.layer_time.insert(known.unwrap_or_else(convert));
                scope.process.opencl.layer(scope.cx, time, record);
            }
            Note::RangeName { function, text } => {
                let id = scope.cx.out.named_function(Api::Range, &raw::text(text), Role::Other);
                scope.process.ranges.insert(function, id);
                scope.process.note_inline(weft_apis::Api::Nvtx);
            }
            Note::Cuda { time, record } => {
                let (clock, process) = (scope.cx.clock, &mut *scope.process);
                process.cuda.record(scope.cx, clock.time(time.min(clock.now())), raw::as_bytes(record));
                process.mpi.is_used |= process.cuda.has_collectives;
                process.note_inline(weft_apis::Api::Cuda);
            }
        }
    }

    fn template(&self, scope: &mut Scope, template: note::Template) -> Template {
        use note::Template::*;
        let comm = |number: u16| {
            self.comms.get(usize::from(number)).and_then(Option::as_ref).map_or(CommId::NONE, |it| it.id)
        };
        let (peer, tag, bytes, request, team) = (WorldRank(0), 0, Bytes(0), RequestId::NONE, TeamId::NONE);
        let (event, varying): (_, &[usize]) = match template {
            Enter { function, path } => {
                let (site, stack, entry) =
                    self.paths.get(usize::from(path)).copied().unwrap_or(Self::NO_PATH);
                (Kind::Enter { function: scope.called(function), site, stack, entry }, &[])
            }
            Polls { function, site } => {
                let (function, site) = (scope.called(function), scope.frame(site.wrapping_sub(1)));
                let event = Kind::Polls { function, site, count: 0, busy_ns: 0, span_ns: 0 };
                return Template::new(event, &[2, 3, 4]).with_durations(&[3, 4]);
            }
            Range { function } => {
                let event = Kind::Range { function: scope.called(function), span_ns: 0 };
                return Template::new(event, &[1]).with_durations(&[1]);
            }
            Control => (Kind::Control { level: 0 }, &[0]),
            Send { comm: number } => {
                (Kind::Send { comm: comm(number), peer, tag, bytes, request }, &[1, 2, 3, 4])
            }
            Post { comm: number } => (Kind::Post { comm: comm(number), peer, tag, request }, &[1, 2, 3]),
            Probed { comm: number } => (Kind::Probed { comm: comm(number), peer, tag }, &[1, 2]),
            Collective { comm: number } => {
                let (comm, pattern) = (comm(number), Pattern::Other);
                (
                    Kind::Collective { comm, pattern, root: peer, sent: bytes, received: bytes, request },
                    &[1, 2, 3, 4, 5],
                )
            }
            Received => (Kind::Received { request, peer, tag, bytes }, &[0, 1, 2, 3]),
            Completed => (Kind::Completed { request }, &[0]),
            Dropped => (Kind::Dropped { request, cancelled: false }, &[0, 1]),
            Moved => (Kind::Moved { bytes }, &[0]),
            Fork { body } => (Kind::Fork { team, body: scope.frame(body), requested: 0 }, &[0, 2]),
            Work { body } => (Kind::WorkBegin { team, body: scope.frame(body) }, &[0]),
            Task { body } => (Kind::TaskBegin { body: scope.frame(body) }, &[]),
            Lock => (Kind::Lock { lock: 0 }, &[0]),
            Enqueue { record } => match Record::decode(record) {
                Some(Record::Enqueue { queue, work, blocking, name, .. }) => {
                    (scope.process.opencl.enqueue(scope.cx, queue, work, blocking, name), &[1, 4])
                }
                _ => return Template::default(),
            },
            WorkSize => {
                let (global_x, global_y, global_z, local_x, local_y, local_z) = Default::default();
                (
                    Kind::WorkSize { global_x, global_y, global_z, local_x, local_y, local_z },
                    &[0, 1, 2, 3, 4, 5],
                )
            }
            Depends => (Kind::Depends { command: CommandId::NONE }, &[0]),
            AwaitQueue { queue } => {
                (Kind::AwaitQueue { queue: scope.process.opencl.queue(scope.cx, queue) }, &[])
            }
        };
        Template::new(event, varying)
    }
}
