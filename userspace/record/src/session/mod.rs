//! The recording's main loop. Each round collects from every source, and decodes it all in time order.

mod arrivals;
mod injection;
mod lanes;
mod lifecycle;
mod rings;
mod scheduler;
mod start;
mod thinning;
mod threads;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, Timespec};
use weft_ebpf_probes::layout;
use weft_ebpf_probes::raw::{Head, Record};
use weft_proto::{Chunk, Nanos, Sink, Stream, schema};

use crate::calls::Shared;
use crate::clock::{self, Clock};
use crate::cluster::Door;
use crate::kernel::Kernel;
use crate::output::Output;
use crate::perf::Perf;
use crate::probes::Uprobes;
use crate::queue::{self, Queue};
use crate::rendezvous::{Message, Rendezvous};
use crate::tasks::{Bystanders, Process};
use crate::{Error, Options, Outcome, Target, procfs, symbolise};

const MILLISECOND: Nanos = 1_000_000;
/// How often the file is brought up to date.
const FLUSH_PERIOD: Nanos = 500 * MILLISECOND;
/// How long a record may take to reach the recorder, and still be merged in order.
const WATERMARK_LAG: Nanos = 250 * MILLISECOND;
/// Reading debug files takes a CPU from the job, for longer than a short job can hide.
const SYMBOL_DELAY: Nanos = 20_000 * MILLISECOND;
/// A round starts with cold caches, which costs the job more than its work does. So quiet ones are rare.
const CALM_PAUSE: Nanos = 30 * MILLISECOND;
const WALL_CLOCK_PERIOD: Nanos = 10_000 * MILLISECOND;

pub struct Session {
    options: Options,
    host: schema::Host,
    out: Output,
    clock: Clock,
    shared: Shared,
    processes: FxHashMap<u32, Box<Process>>,
    bystanders: Bystanders,
    /// The uprobes go before the programs that they run.
    uprobes: Option<Uprobes>,
    kernel: Option<Kernel>,
    perf: Option<Perf>,
    rendezvous: Option<Rendezvous>,
    /// Whether launched programs wait for their probes whenever they load code.
    pauses: bool,
    /// Becomes readable when the launched command exits.
    command: Option<OwnedFd>,
    command_ended: bool,
    thinner: thinning::Thinner,
    arrivals: arrivals::Arrivals,
    injection: injection::Injection,
    /// False while the first probes are being placed.
    has_begun: bool,
    symbols: Option<symbolise::Worker>,
    queues: [Queue; 2],
    /// The messages in the queue, by number.
    messages: FxHashMap<u64, Message>,
    message_count: u64,
    /// The messages whose senders wait until the round's probes are in place.
    waiting: Vec<Message>,
    host_stream: Stream,
    cpu_streams: Vec<Option<Stream>>,
    last_round: Nanos,
    /// When a ring was last filling.
    last_stir: Nanos,
    last_wall_clock: Nanos,
    /// The user's functions that no module has had yet.
    missing_functions: Vec<String>,
    notices_told: usize,
    outcome: Outcome,
}

impl Session {
    /// The notices since the last time.
    pub fn new_notices(&mut self) -> Vec<String> {
        let told = std::mem::replace(&mut self.notices_told, self.out.notices.len());
        self.out.notices[told..].to_vec()
    }

    pub fn run(mut self, sink: &mut dyn Sink, stop: &AtomicBool) -> Result<Outcome, Error> {
        let length = self
            .options
            .duration
            .map_or(Nanos::MAX, |duration| duration.as_nanos().try_into().unwrap_or(Nanos::MAX));
        let deadline = self.host.start_ns.saturating_add(length);
        let mut next_flush = self.host.start_ns + FLUSH_PERIOD;
        let mut written = self.hand_over(sink);
        while written.is_ok() {
            let fill = self.round(Nanos::MAX);
            self.tend_injection();
            self.take_arrivals();
            let now = clock::now();
            if now >= next_flush {
                next_flush = now + FLUSH_PERIOD;
                self.flush();
            }
            written = self.hand_over(sink);
            if stop.load(Ordering::Relaxed) || now >= deadline || self.target_ended() {
                break;
            }
            self.sleep(fill, deadline - now);
        }
        self.finish(sink, written)
    }

    fn target_ended(&self) -> bool {
        if let Some(door) = &self.options.door {
            return door.is_over();
        }
        match &self.options.target {
            Target::Launch(launched) => self.command_ended || !self.processes.contains_key(&launched.pid),
            Target::Pids(_) | Target::Job(_) => self.processes.is_empty(),
            Target::All => false,
        }
    }

    /// Whether a launched job has settled down: nothing awaits probes, and every buffer lasts a long pause.
    fn is_calm(&self) -> bool {
        self.last_round.saturating_sub(self.last_stir) > 4 * CALM_PAUSE
            && matches!(self.options.target, Target::Launch(_))
            && self.host.probe_cost_ns == 0
            && self.perf.as_ref().is_none_or(|perf| perf.lasts(4 * CALM_PAUSE))
    }

    /// Waits for a message or the command's end, but only as long as rings that were this `fill` allow.
    fn sleep(&mut self, fill: f32, at_most: Nanos) {
        let has_rings = self.processes.values().any(|process| !process.rings.is_empty());
        if fill >= 0.02 || !self.messages.is_empty() {
            self.last_stir = self.last_round;
        }
        let pause = match fill {
            _ if !self.messages.is_empty() => 0,
            0.25.. => 0,
            0.05.. => 2 * MILLISECOND,
            0.02.. if has_rings => 5 * MILLISECOND,
            ..0.001 if matches!(self.options.target, Target::All) && !has_rings => 25 * MILLISECOND,
            _ if self.is_calm() => CALM_PAUSE,
            _ => 10 * MILLISECOND,
        };
        let sockets = self.rendezvous.iter().flat_map(Rendezvous::descriptors);
        let descriptors = self.command.iter().map(AsFd::as_fd).chain(sockets);
        let mut watched: Vec<_> = descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // A signal only makes the round come sooner.
        let _ = rustix::event::poll(
            &mut watched,
            Some(&Timespec { tv_sec: 0, tv_nsec: pause.min(at_most) as _ }),
        );
        self.command_ended = self.command.is_some() && !watched[0].revents().is_empty();
    }

    /// Decodes all that happened before now, or before `end`. Returns how full the fullest ring was.
    fn round(&mut self, end: Nanos) -> f32 {
        self.clock.update();
        let cutoff = clock::now().min(end);
        let [mut now, mut later] = std::mem::take(&mut self.queues);
        for message in self.rendezvous.iter_mut().flat_map(Rendezvous::receive) {
            self.message_count += 1;
            now.push(
                queue::ids(message.pid, 0),
                Head::new(queue::MESSAGE, 0, 0),
                message.time,
                &[self.message_count],
                &[],
            );
            self.messages.insert(self.message_count, message);
        }
        let (lost, kernel_fill) = self.kernel.as_mut().map_or((0, 0.0), |kernel| kernel.collect(&mut now));
        let lost = lost + self.perf.as_mut().map_or(0, |perf| perf.collect(&mut now));
        now.drain(cutoff, &mut later, |ids, record| self.dispatch(ids, &record));
        self.queues = [later, now];
        if lost > 0 {
            self.out.lose(self.host_stream, self.last_round, cutoff, lost);
        }
        self.last_round = cutoff;
        let fill = self.drain_all_rings(cutoff);
        if end == Nanos::MAX {
            self.choose_lanes();
            self.keep_to_budget();
        }
        self.waiting.clear();
        fill.max(kernel_fill)
    }

    fn dispatch(&mut self, ids: u64, record: &Record) {
        let (pid, tid) = queue::split(ids);
        // What changes the set of processes counts even if it happened while probes were being placed.
        let time = record.time.max(self.host.start_ns);
        match record.head.kind {
            layout::FORK => self.forked(pid, time, record),
            layout::EXEC => self.executed(time, record),
            layout::TASK_EXIT => self.exited(time, record),
            queue::EXEC_BEGINS => self.exec_begins(pid),
            queue::MAP => self.mapped(pid, time, record),
            queue::MESSAGE => self.take_message(record.word(0)),
            layout::STACK if record.head.extra == layout::STACK_OF_CALL => {
                self.on_thread(pid, tid, time, record)
            }
            _ if record.time < self.host.start_ns => {}
            layout::SWITCH => self.switched(record),
            layout::WAKE => self.woken(record),
            layout::INTERRUPT => self.interrupted(pid, tid, record),
            queue::SWITCH_IN | queue::SWITCH_OUT => self.half_switched(pid, tid, record),
            _ => self.on_thread(pid, tid, time, record),
        }
    }

    /// Brings the file up to date.
    fn flush(&mut self) {
        if self.kernel.is_none() || self.out.lost > 0 {
            self.sweep();
        }
        for process in self.processes.values_mut() {
            if process.is_detailed && !process.calls.sites.modules.is_empty() && process.about.lane != 0 {
                process.threads.values_mut().take(1024).for_each(|thread| thread.refresh(&mut self.out));
            }
            process.publish(&mut self.out);
        }
        if self.last_round.saturating_sub(self.last_wall_clock) >= WALL_CLOCK_PERIOD {
            self.note_wall_clock();
        }
        if !self.options.defer_symbols || self.last_round.saturating_sub(self.host.start_ns) > SYMBOL_DELAY {
            self.name_frames();
        }
        // The writer's own sink is a vector, which cannot fail.
        let _ = self.out.writer.flush(self.last_round.saturating_sub(WATERMARK_LAG));
    }

    fn name_frames(&mut self) {
        if let Some(worker) = &self.symbols {
            let named = worker.exchange(std::mem::take(&mut self.shared.code.unnamed));
            named.for_each(|frame| self.out.writer.define(frame));
        }
    }

    fn note_wall_clock(&mut self) {
        let (realtime_ns, monotonic_ns) = clock::wall_clock();
        self.last_wall_clock = monotonic_ns;
        self.out.writer.define(schema::WallClock { host: 1, monotonic_ns, realtime_ns });
    }

    /// Ends the processes whose exits went unseen.
    fn sweep(&mut self) {
        let gone: Vec<_> = self.processes.keys().copied().filter(|&pid| !procfs::is_alive(pid)).collect();
        if !gone.is_empty() {
            // Their last records are on their way.
            self.round(Nanos::MAX);
        }
        for pid in gone {
            self.end_process(pid, self.last_round, lifecycle::Ending::Exit);
        }
    }

    fn hand_over(&mut self, sink: &mut dyn Sink) -> std::io::Result<()> {
        deliver(std::mem::take(self.out.writer.sink_mut()), sink)
    }

    fn finish(mut self, sink: &mut dyn Sink, written: std::io::Result<()>) -> Result<Outcome, Error> {
        let end = clock::now();
        self.round(end);
        self.end_injection();
        self.uprobes.iter_mut().for_each(Uprobes::remove_all);
        self.kernel.iter_mut().for_each(Kernel::detach);
        (self.perf, self.rendezvous) = (None, None);
        self.messages.clear();
        self.note_exit_status();
        for pid in self.processes.keys().copied().collect::<Vec<_>>() {
            self.end_process(pid, end, lifecycle::Ending::Recording);
        }
        self.note_missing_functions();
        self.note_wall_clock();
        self.out.writer.define(self.host.clone());
        // Symbols take a while, and the events should be safe by then.
        let _ = self.out.writer.flush(end.saturating_sub(WATERMARK_LAG));
        written.and_then(|()| self.hand_over(sink)).map_err(Error::Write)?;
        self.name_frames();
        self.symbols
            .take()
            .into_iter()
            .flat_map(symbolise::Worker::finish)
            .for_each(|frame| self.out.writer.define(frame));
        let outcome = Outcome {
            duration: Duration::from_nanos(end - self.host.start_ns),
            calls: self.out.calls,
            events: self.out.writer.events_written(),
            lost: self.out.lost,
            notices: self.new_notices(),
            missed: self.missed_ranks(),
            ..self.outcome
        };
        self.out.writer.finish(end).and_then(|chunks| deliver(chunks, sink)).map_err(Error::Write)?;
        Ok(outcome)
    }

    /// Looks at the launched command's status, and leaves it for its parent to collect.
    fn note_exit_status(&mut self) {
        use rustix::process::{WaitId, WaitIdOptions, waitid};
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status =
            self.command.as_ref().and_then(|command| waitid(WaitId::PidFd(command.as_fd()), options).ok()?);
        let status = status.and_then(|status| {
            status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal))
        });
        self.host.exit_status =
            status.or(self.options.door.as_ref().map_or(self.host.exit_status, Door::status));
    }
}

fn deliver(chunks: Vec<Chunk>, sink: &mut dyn Sink) -> std::io::Result<()> {
    chunks.into_iter().try_for_each(|chunk| sink.accept(chunk))
}
