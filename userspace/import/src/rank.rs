//! Writes one profile's items as a process, with its threads and device commands.

use std::collections::BTreeMap;

use weft_apis::cuda::{CudaOp, is_collective_kernel};
use weft_decode::Output;
use weft_decode::cuda::{Correlator, HostCall, Kernel};
use weft_gpu_bridge::cuda::record::{Command, Effect, Work};
use weft_proto::{Api, CommId, Nanos, ProcessId, schema};

use crate::START;
use crate::items::{Item, What};
use crate::names::Catalogue;
use crate::profile::Profile;
use crate::thread::{Slice, Thread};

pub struct Rank<'a> {
    profile: &'a Profile,
    /// The time from 1970 that is the trace's start.
    origin: i64,
    threads: BTreeMap<u32, Thread>,
    /// The caller of `backward` sleeps while this thread works for it, so the two are shown as one.
    autograd_thread: Option<u32>,
    groups: Vec<CommId>,
    correlator: Correlator,
    has_inferred_waits: bool,
}

impl<'a> Rank<'a> {
    pub fn new(profile: &'a Profile, origin: i64, catalogue: &mut Catalogue, out: &mut Output) -> Self {
        let on_trace = |time: i64| START + time.abs_diff(origin);
        let (pid, life) = (catalogue.unique_pid(profile.pid), profile.span());
        let name = if profile.program.is_empty() { "python" } else { &profile.program };
        let process: ProcessId = out.define(|id| schema::Process {
            id,
            host: 1,
            pid,
            birth_ns: on_trace(life.0),
            name: name.into(),
            traced: true,
            rank: profile.rank,
            world_size: profile.world_size,
            job: "imported".into(),
            ..Default::default()
        });
        let (autograd_thread, mut threads) = (profile.autograd_thread(), BTreeMap::new());
        for (&tid, about) in profile.threads.iter().filter(|(tid, _)| Some(**tid) != autograd_thread) {
            let Some((first, last)) = about.span else { continue };
            let (own_tid, life) = match tid == profile.pid {
                true => (pid, life),
                false => (catalogue.unique_pid(tid), (first + profile.base_ns, last + profile.base_ns)),
            };
            let name = if about.name.is_empty() { name } else { &about.name }.into();
            let about = schema::Thread { process: process.0, tid: own_tid, name, ..Default::default() };
            threads.insert(tid, Thread::new(about, (on_trace(life.0), on_trace(life.1)), out));
        }
        let mut correlator = Correlator::new(process, if profile.api_is_hip { Api::Hip } else { Api::Cuda });
        profile.devices.iter().for_each(|(number, name)| correlator.name_device(*number, name));
        let groups = profile.groups.iter().map(|group| {
            let ranks = if group.is_point_to_point { profile.rank.as_slice() } else { &group.ranks };
            catalogue.group(out, &group.name, ranks)
        });
        let groups = groups.collect();
        Self { profile, origin, threads, autograd_thread, groups, correlator, has_inferred_waits: false }
    }

    fn on_trace(&self, time: i64) -> Nanos {
        START + time.abs_diff(self.origin)
    }

    /// Takes the next item, and returns its time.
    pub fn take(&mut self, item: Item, catalogue: &mut Catalogue, out: &mut Output) -> Nanos {
        let (start, end, correlation) =
            (self.on_trace(item.start), self.on_trace(item.end), item.correlation);
        match item.what {
            What::Slice { tid, layer, name } => {
                let tid = if Some(tid) == self.autograd_thread { self.profile.pid } else { tid };
                let slice =
                    Slice { layer, callee: catalogue.callee(out, layer, name), start, end, correlation };
                if let Some(thread) = self.threads.get_mut(&tid)
                    && let Some((entry, exit)) = thread.begin(slice, catalogue, out)
                {
                    let op = slice.callee.op;
                    self.has_inferred_waits |=
                        !self.profile.has_waits && matches!(op, CudaOp::Wait | CudaOp::StreamWait);
                    self.correlator.call(HostCall { thread: thread.id, op, correlation, entry, exit });
                }
            }
            What::Effect { mut effect, group } => {
                let mut kernel = Kernel::default();
                if let Effect::Ran(command) = &mut effect {
                    *command = Command { start, end, ..*command };
                    if let Work::Kernel { name, .. } = command.work {
                        let (text, group) =
                            (catalogue.text(name), group.map(|index| self.groups[index as usize]));
                        let group = is_collective_kernel(text).then(|| group.unwrap_or_default());
                        kernel = Kernel { name: out.kernel_name(text.as_bytes()), group };
                    }
                }
                self.correlator.effect(correlation, effect, kernel);
            }
        }
        start
    }

    /// All items before `now` are in. Returns the time before which no event is still to come.
    pub fn advance(&mut self, now: Nanos, out: &mut Output) -> Nanos {
        self.threads.values_mut().for_each(|thread| thread.advance(now, out));
        self.correlator.advance(out, now)
    }

    /// Returns the time of its end.
    pub fn finish(mut self, out: &mut Output) -> Nanos {
        let end = self.on_trace(self.profile.span().1);
        let end = self.threads.into_values().map(|thread| thread.finish(out)).fold(end, Nanos::max) + 1;
        self.correlator.finish(out, end);
        if self.autograd_thread.is_some() {
            out.notice(
                ProcessId::NONE,
                "The autograd engine's work is shown on the thread that called backward.".into(),
            );
        }
        if self.has_inferred_waits {
            let text = "What each wait for a stream or an event was for is inferred from the times: the profile does not say.";
            out.notice(ProcessId::NONE, text.into());
        }
        if let count @ 1.. = self.profile.untimed {
            let (name, reason) =
                (format!("{count} events"), "their times in the profile cannot be true".into());
            out.writer.define(schema::Omission { host: 1, name, reason, ..Default::default() });
        }
        end
    }
}
