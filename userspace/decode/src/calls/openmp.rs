//! Under uprobes, ties each thread's outlined function to the region or task that it belongs to.

use rustc_hash::FxHashMap;
use weft_apis::{Arg, OmpOp};
use weft_proto::{FrameId, Kind, Nanos, TeamId, ThreadId};

use super::sites::Sites;
use super::{Call, Context, Returned, Slice};
use crate::code::Code;

const GUESSED: &str = "Several OpenMP teams ran one region at once with the same shared data, so which team each worker was in, and so its wait at their barrier, is a guess.";

/// A region that is running.
struct Region {
    team: TeamId,
    body: u64,
    data: u64,
    /// It is libomp's, so `data` is its first shared variable and its body's third argument.
    is_fork_call: bool,
    master: ThreadId,
    /// The threads that have begun their share.
    members: Vec<ThreadId>,
}

#[derive(Clone, Copy)]
struct Body {
    frame: FrameId,
    is_task: bool,
}

#[derive(Default)]
pub struct OpenMp {
    last_team: TeamId,
    has_guessed: bool,
    regions: Vec<Region>,
    spare_members: Vec<ThreadId>,
    bodies: FxHashMap<u64, Body>,
    /// The outlined functions that uprobes have just learned of, and when.
    pub new_bodies: Vec<(u64, Nanos)>,
}

impl OpenMp {
    #[inline]
    fn body(
        &mut self,
        code: &mut Code,
        sites: &Sites,
        cx: &mut Context,
        address: u64,
        time: Nanos,
    ) -> &mut Body {
        self.bodies.entry(address).or_insert_with(|| {
            self.new_bodies.push((address, time));
            Body { frame: code.frame(cx.out, &sites.space, address), is_task: false }
        })
    }

    /// Describes a call of the runtime. Returns the team that it starts.
    #[inline]
    pub(super) fn enter(
        &mut self,
        code: &mut Code,
        sites: &Sites,
        cx: &mut Context,
        op: OmpOp,
        call: &Call,
        pushed: &mut u32,
    ) -> TeamId {
        let threads = call.int(Arg::Threads).map(|threads| threads.max(0) as u32);
        match (op, call.get(Arg::Body)) {
            (OmpOp::Parallel | OmpOp::ForkCall, Some(address)) => {
                let (team, body) =
                    (self.last_team.advance(), self.body(code, sites, cx, address, call.time).frame);
                let (data, members) =
                    (call.get(Arg::Data).unwrap_or(0), std::mem::take(&mut self.spare_members));
                let (master, is_fork_call) = (cx.streams.thread, op == OmpOp::ForkCall);
                self.regions.push(Region { team, body: address, data, is_fork_call, master, members });
                cx.emit(
                    call.time,
                    Kind::Fork { team, body, requested: threads.unwrap_or(std::mem::take(pushed)) },
                );
                return team;
            }
            (OmpOp::Task, Some(address)) => self.body(code, sites, cx, address, call.time).is_task = true,
            (OmpOp::PushThreads, _) => *pushed = threads.unwrap_or(0),
            (OmpOp::Acquire(own) | OmpOp::Release(own), _) => {
                cx.emit(call.time, Kind::Lock { lock: call.get(Arg::Lock).unwrap_or(own.into()) })
            }
            _ => {}
        }
        TeamId::NONE
    }

    /// A thread enters an outlined function.
    #[inline]
    pub(super) fn begin_body(
        &mut self,
        code: &mut Code,
        sites: &Sites,
        cx: &mut Context,
        call: &Call,
    ) -> Slice {
        let (address, data, thread) = (call.at(0), call.at(1), cx.streams.thread);
        let Body { frame: body, is_task } = *self.body(code, sites, cx, address, call.time);
        if is_task {
            cx.emit(call.time, Kind::TaskBegin { body });
            return Slice::Task(body);
        }
        // Nested regions may run one function at once. Each usually has its own data; failing that, a
        // thread belongs to the region that it started, or else to the one with the fewest threads.
        let shared = call.at(2);
        let is_open = |region: &Region| region.body == address && !region.members.contains(&thread);
        let evidence = |region: &Region| {
            (region.master == thread, region.data == if region.is_fork_call { shared } else { data })
        };
        if self.regions.len() > 1 && !self.has_guessed {
            let open = || self.regions.iter().filter(|region| is_open(region)).map(evidence);
            let best = open().max().filter(|(is_master, _)| !is_master);
            self.has_guessed = open().filter(|evidence| Some(*evidence) == best).count() > 1;
            if self.has_guessed {
                cx.out.notice(cx.streams.process, GUESSED.into());
            }
        }
        let open = self.regions.iter_mut().filter(|region| is_open(region));
        let region = open.max_by_key(|region| (evidence(region), std::cmp::Reverse(region.members.len())));
        let team = region.map_or(TeamId::NONE, |region| {
            region.members.push(thread);
            region.team
        });
        cx.emit(call.time, Kind::WorkBegin { team, body });
        Slice::Work(team, body)
    }

    /// The region of `team` is over.
    pub fn join(&mut self, team: TeamId) {
        if let Some(index) = self.regions.iter().rposition(|region| region.team == team) {
            self.spare_members = self.regions.remove(index).members;
            self.spare_members.clear();
        }
    }
}

/// Describes the end of a call of the runtime.
#[inline]
pub fn exit(cx: &mut Context, op: OmpOp, call: &Call, returned: &Returned) {
    if let (OmpOp::TryLock, Some(lock), true) = (op, call.get(Arg::Lock), returned.result as i32 != 0) {
        cx.emit(returned.time, Kind::Lock { lock });
    }
}
