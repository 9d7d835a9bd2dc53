//! Holds each call until the device has said what it led to, and then writes the two together.
//!
//! Only a correlation id ties them, and a call does not tell its stream. So its `Enqueue` goes to a stream of its own,
//! at a time inside the call.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use weft_apis::cuda::CudaOp;
use weft_gpu_bridge::cuda::record::{Command, Effect, Work};
use weft_proto::*;

use super::streams::{Streams, Written};
use crate::output::Output;

/// How long a launch is held for its kernel, and any other call for its effect once all before it have run.
const LAUNCH_PATIENCE_NS: Nanos = 60_000_000_000;
const PATIENCE_NS: Nanos = 1_000_000_000;
const MAX_HELD: usize = 1 << 18;
/// How far before its exit a call's events go. That keeps them inside it, however its times are rounded.
const MARGIN_NS: Nanos = 500;
/// A copy of pageable memory of this size keeps its call until most of it is done.
const STAGED_BYTES: u64 = 64 << 10;
/// No thread of Linux has an id this large.
const FIRST_MADE_UP_TID: u32 = 1 << 30;

/// A call that has succeeded.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct HostCall {
    pub thread: ThreadId,
    pub op: CudaOp,
    pub correlation: u32,
    pub entry: Nanos,
    /// Later than its entry.
    pub exit: Nanos,
}

/// What is known of a kernel besides its run.
#[derive(Clone, Copy, Default)]
pub struct Kernel {
    /// Its name.
    pub name: NameId,
    /// As in [`Kind::DeviceCollective`], if it communicates.
    pub group: Option<CommId>,
}

enum Held {
    Call(HostCall),
    /// The effects of this correlation id, unless a call claims them.
    Unclaimed(u32),
}

#[derive(Default)]
struct Effects {
    all: Vec<(Effect, Kernel)>,
    /// When the last of its commands ended.
    end: Nanos,
    is_claimed: bool,
}

/// One process's calls and commands.
pub struct Correlator {
    process: ProcessId,
    api: Api,
    /// By the time of their events, and then in the order of their arrival.
    held: BTreeMap<(Nanos, u64), Held>,
    arrivals: u64,
    effects: FxHashMap<u32, Effects>,
    /// The latest end of a command that has arrived, and of one that has been written.
    latest_end: Nanos,
    written_end: Nanos,
    /// No event may come before this any more.
    released: Nanos,
    /// How many captures of graphs are open. A captured launch runs nothing.
    captures: u32,
    /// The launches that nothing came of.
    unseen: u64,
    streams: Streams,
    threads: FxHashMap<ThreadId, Stream>,
    /// The stream of the thread that stands for all launches which were not seen.
    stand_in: Option<Stream>,
}

impl Correlator {
    /// For the `process`, whose calls are of `api`.
    pub fn new(process: ProcessId, api: Api) -> Self {
        let (held, arrivals, effects, latest_end, written_end, released, captures, unseen, threads, stand_in) =
            Default::default();
        let streams = Streams::new(process);
        Self {
            process,
            api,
            held,
            arrivals,
            effects,
            latest_end,
            written_end,
            released,
            captures,
            unseen,
            streams,
            threads,
            stand_in,
        }
    }

    /// Names the device `number`, before its first command is written.
    pub fn name_device(&mut self, number: u32, name: &str) {
        self.streams.name_device(number, name);
    }

    fn hold(&mut self, time: Nanos, held: Held) {
        self.arrivals += 1;
        self.held.insert((time, self.arrivals), held);
    }

    /// Takes a call, whose `Enter` and `Exit` are the caller's to write.
    pub fn call(&mut self, call: HostCall) {
        if call.op != CudaOp::Other {
            self.effects.entry(call.correlation).or_default().is_claimed = true;
            let margin = (call.exit.saturating_sub(call.entry) / 2).clamp(1, MARGIN_NS);
            self.hold(call.exit.saturating_sub(margin), Held::Call(call));
        }
    }

    /// Takes what the call `correlation` has led to. It may come before that call.
    pub fn effect(&mut self, correlation: u32, effect: Effect, kernel: Kernel) {
        let (start, end) = match effect {
            Effect::Ran(command) => (command.start, command.end),
            _ => (self.released, self.latest_end.max(self.released)),
        };
        self.latest_end = self.latest_end.max(end);
        let effects = self.effects.entry(correlation).or_default();
        effects.all.push((effect, kernel));
        effects.end = effects.end.max(end);
        if !effects.is_claimed && effects.all.len() == 1 {
            self.hold(start.max(self.released), Held::Unclaimed(correlation));
        }
    }

    fn has_effect(&self, call: &HostCall) -> bool {
        self.effects.get(&call.correlation).is_some_and(|effects| !effects.all.is_empty())
    }

    /// Whether no more is to be learned of `held` at `now`. The device's records are in up to `reported`.
    fn is_ready(&self, held: &Held, now: Nanos, reported: Nanos) -> bool {
        let end_of = |correlation| self.effects.get(correlation).map_or(0, |effects| effects.end);
        let call = match held {
            Held::Call(call) => call,
            Held::Unclaimed(correlation) => {
                let is_unclaimed = self.effects.get(correlation).is_some_and(|effects| !effects.is_claimed);
                return !is_unclaimed || now.saturating_sub(end_of(correlation)) > PATIENCE_NS;
            }
        };
        let is_quiet_since = |time: Nanos| reported.saturating_sub(time) > PATIENCE_NS;
        let is_ready = match (call.op, self.has_effect(call)) {
            (CudaOp::Graph, true) => is_quiet_since(end_of(&call.correlation)),
            (_, true)
            | (CudaOp::BeginCapture | CudaOp::EndCapture | CudaOp::WaitForDevice | CudaOp::Free, _) => true,
            (CudaOp::Launch | CudaOp::Graph, false) if self.captures == 0 => false,
            (_, false) => is_quiet_since(call.exit.max(self.written_end)),
        };
        is_ready || now.saturating_sub(call.exit) > LAUNCH_PATIENCE_NS
    }

    /// Writes what is settled, given that all calls which ended by `now` are in. Returns the time before which no event
    /// is still to come.
    pub fn advance(&mut self, out: &mut Output, now: Nanos) -> Nanos {
        let awaits_kernel = |held: &Held| matches!(held, Held::Call(call) if call.op == CudaOp::Launch && !self.has_effect(call));
        // A kernel that is still running can hold back the records of all that ran before it.
        let mut recent = self
            .held
            .iter()
            .rev()
            .take_while(|((time, _), _)| *time >= self.latest_end.saturating_sub(PATIENCE_NS));
        let reported = if recent.any(|(_, held)| awaits_kernel(held)) { self.latest_end } else { now };
        let now_settled = now.saturating_sub(MARGIN_NS);
        while let Some((&(time, _), held)) = self.held.first_key_value()
            && (time < now_settled && self.is_ready(held, now, reported) || self.held.len() > MAX_HELD)
        {
            self.write_first(out);
        }
        let first = self.held.first_key_value().map_or(now_settled, |((time, _), _)| now_settled.min(*time));
        self.released = self.released.max(first);
        self.released
    }

    /// Writes all that is left at the time `end`.
    pub fn finish(&mut self, out: &mut Output, end: Nanos) {
        while !self.held.is_empty() {
            self.write_first(out);
        }
        if let count @ 1.. = std::mem::take(&mut self.unseen) {
            let text = format!(
                "The device's work is missing for {count} of its launches: it had not run when tracing ended, or its records were lost."
            );
            out.notice(self.process, text);
        }
        self.stand_in.into_iter().for_each(|stream| out.writer.push(stream, end, Kind::ThreadEnd {}));
        let threads = self.threads.drain().map(|(_, stream)| stream);
        threads.chain(self.stand_in.take()).for_each(|stream| out.writer.close(stream));
        self.streams.close(out);
    }

    fn write_first(&mut self, out: &mut Output) {
        let Some(((time, _), held)) = self.held.pop_first() else { return };
        match held {
            Held::Call(call) => {
                let effects = self.effects.remove(&call.correlation).unwrap_or_default();
                self.write_call(out, time, call, effects.all);
            }
            Held::Unclaimed(correlation)
                if self.effects.get(&correlation).is_some_and(|it| !it.is_claimed) =>
            {
                let effects = self.effects.remove(&correlation).unwrap_or_default();
                self.write_unclaimed(out, time, &effects.all);
            }
            Held::Unclaimed(_) => {}
        }
    }

    fn write_call(&mut self, out: &mut Output, time: Nanos, call: HostCall, effects: Vec<(Effect, Kernel)>) {
        let open = || out.writer.open(StreamKind::Commands, call.thread.0, self.process);
        let at = Written { stream: *self.threads.entry(call.thread).or_insert_with(open), time };
        let (mut awaited, mut recorded, mut hold) = (None, None, None);
        for (effect, _) in &effects {
            match *effect {
                Effect::Ran(_) => {}
                Effect::RecordedEvent { event, stream } => recorded = Some((event, stream)),
                Effect::Waited(it) => awaited = Some(it),
                Effect::HeldStream { stream, awaited } => hold = Some((stream, awaited)),
            }
        }
        let commands = commands_in(&effects);
        match call.op {
            CudaOp::BeginCapture => self.captures += 1,
            CudaOp::EndCapture => self.captures = self.captures.saturating_sub(1),
            CudaOp::Launch | CudaOp::Graph => {
                self.unseen += u64::from(commands.is_empty() && self.captures == 0)
            }
            CudaOp::RecordEvent => self.streams.record_event(&call, recorded),
            CudaOp::StreamWait => self.streams.hold(hold),
            CudaOp::Wait | CudaOp::WaitForDevice | CudaOp::Free => self.streams.wait(out, at, &call, awaited),
            CudaOp::Other | CudaOp::Transfer | CudaOp::BlockingTransfer => {}
        }
        for (command, kernel) in commands {
            self.written_end = self.written_end.max(command.end);
            self.streams.enqueue(out, at, Some(&call), &command, kernel);
        }
    }

    /// Puts commands whose launches were not seen into a call that stands for those.
    fn write_unclaimed(&mut self, out: &mut Output, time: Nanos, effects: &[(Effect, Kernel)]) {
        for (command, kernel) in commands_in(effects) {
            let stream = *self.stand_in.get_or_insert_with(|| {
                let (process, name) = (self.process.0, "[unseen launches]".into());
                let tid = FIRST_MADE_UP_TID + process;
                let thread: ThreadId =
                    out.define(|id| schema::Thread { id, process, tid, name, ..Default::default() });
                let stream = out.writer.open(StreamKind::Calls, thread.0, self.process);
                out.writer.push(stream, time, Kind::ThreadBegin { state: State::Sleeping, cpu: 0 });
                stream
            });
            let function = out.named_function(self.api, "[unseen launch]", Role::Other);
            let (site, stack, entry) = (FrameId::NONE, StackId::NONE, Entry::PathInferred);
            out.writer.push(stream, time, Kind::Enter { function, site, stack, entry });
            self.written_end = self.written_end.max(command.end);
            self.streams.enqueue(out, Written { stream, time }, None, &command, kernel);
            out.writer.push(stream, time, Kind::Exit { function, result: 0, outcome: Outcome::Returned });
        }
    }
}

/// In the order of their starts.
fn commands_in(effects: &[(Effect, Kernel)]) -> Vec<(Command, Kernel)> {
    let ran =
        |&(effect, kernel)| if let Effect::Ran(command) = effect { Some((command, kernel)) } else { None };
    let mut commands = Vec::from_iter(effects.iter().filter_map(ran));
    commands.sort_by_key(|(command, _)| command.start);
    commands
}

/// Whether `call` waited for its own `command`. Even an asynchronous one does if the memory is pageable.
pub(super) fn is_blocking(call: &HostCall, command: &Command) -> bool {
    let is_staged = command.bytes >= Some(STAGED_BYTES) && command.start < call.exit;
    match (call.op, command.work) {
        (CudaOp::Graph, _) | (_, Work::Kernel { .. }) => false,
        (_, Work::Read { is_pageable: Some(true) }) => true,
        (_, Work::Write { is_pageable: Some(true) }) if is_staged => true,
        (op, _) => op == CudaOp::BlockingTransfer && command.end <= call.exit,
    }
}
