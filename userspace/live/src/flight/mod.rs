//! `--flight`: keeps the recent past in memory, and decides when to write it.

mod dump;
mod under_way;
mod window;

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use weft_analysis::names::safe;
use weft_analysis::units;
use weft_proto::schema::{ChunkKind, DefinitionSet, End, Ended};
use weft_proto::{Chunk, Nanos, Role, Sink, StreamKind};

use self::dump::Dump;
use self::under_way::{Call, UnderWay, stream_of};
use self::window::{Window, last_time};
use crate::Hooks;
use crate::background::Stage;
use crate::catalog::Catalog;

/// A job that keeps stalling must not fill the disk.
const MAX_TRIGGERED: usize = 10;
/// How many earlier dumps stay open for the symbols that are found later.
const MAX_AWAITING_SYMBOLS: usize = 32;
const ON_REQUEST: &str = "on SIGUSR1";

/// What a flight recorder keeps, and when it writes that.
#[derive(Clone, Copy)]
pub struct Limits {
    /// How much of the past.
    pub window: Nanos,
    /// A call that lasts longer than this causes a dump.
    pub trigger: Option<Nanos>,
    /// The most memory for events.
    pub bytes: u64,
}

impl Limits {
    /// The memory for events, unless `--max-size` says otherwise.
    pub const DEFAULT_BYTES: u64 = 128_000_000;
}

/// A dump that still takes new events, so that it shows how its stall ended.
struct Growing {
    dump: Dump,
    /// It stays open until the watermark passes this, which moves while a stall lasts...
    until: Nanos,
    /// ...but not past this.
    limit: Nanos,
}

pub struct Flight {
    limits: Limits,
    path: PathBuf,
    /// The output, until the first dump takes it.
    file: Option<File>,
    hooks: Hooks,
    /// What has not ended. The window holds the rest.
    catalog: Catalog,
    /// Ends that the watermark has not passed.
    announced: Vec<Ended>,
    window: Window,
    /// The latest time of any event or watermark.
    latest: Nanos,
    present: UnderWay,
    /// The open calls that have already triggered.
    stalled: Vec<Call>,
    /// The first call to trigger since the last watermark.
    fresh_stall: Option<Call>,
    triggered: usize,
    growing: Option<Growing>,
    finished: VecDeque<Dump>,
    dumps: usize,
    summary: Vec<String>,
}

impl Flight {
    pub fn new(file: File, path: &Path, limits: Limits, hooks: Hooks) -> Self {
        Self {
            limits,
            path: path.into(),
            file: Some(file),
            hooks,
            catalog: Catalog::default(),
            announced: Vec::new(),
            window: Window::default(),
            latest: 0,
            present: UnderWay::default(),
            stalled: Vec::new(),
            fresh_stall: None,
            triggered: 0,
            growing: None,
            finished: VecDeque::new(),
            dumps: 0,
            summary: Vec::new(),
        }
    }

    fn define(&mut self, mut set: DefinitionSet) -> io::Result<()> {
        self.announced.append(&mut set.ended);
        self.finished.iter_mut().try_for_each(|dump| dump.add_symbols(&set.frames))?;
        if let Some(growing) = &mut self.growing {
            let (dump, mut set) = (&mut growing.dump, set.clone());
            let from = dump.ending.events_from_ns;
            set.hosts.iter_mut().for_each(|host| host.start_ns = host.start_ns.max(from));
            set.processes.iter_mut().for_each(|process| process.joined_late |= from != 0);
            dump.has_frames(&set.frames);
            dump.extend(&Chunk::of(ChunkKind::Definitions, &set))?;
        }
        let is_first = self.catalog.hosts.is_empty();
        self.catalog.absorb(set);
        if is_first && let Some(file) = &self.file {
            let note = "The flight recorder has written nothing: it is still running, or it was killed.";
            Dump::write(file.try_clone()?, &Window::default(), &self.catalog, note)?;
        }
        Ok(())
    }

    /// Start-up, compiling and a region's work are long by nature.
    fn is_stall(catalog: &Catalog, trigger: Nanos, call: Call, now: Nanos) -> bool {
        now.saturating_sub(call.entered) > trigger
            && (catalog.functions.get(&call.function.0)).is_some_and(|function| {
                function.api() != weft_proto::Api::Range
                    && !matches!(function.role(), Role::Init | Role::Build | Role::Parallel)
            })
    }

    fn watch(&mut self, chunk: &Chunk) {
        let has_calls = matches!(chunk.header.stream(), StreamKind::Calls | StreamKind::Layer);
        let Some(trigger) = self.limits.trigger.filter(|_| has_calls) else { return };
        self.present.follow(stream_of(&chunk.header), chunk.events(), |call, exit| {
            if Self::is_stall(&self.catalog, trigger, call, exit) && !self.stalled.contains(&call) {
                self.fresh_stall.get_or_insert(call);
            }
        });
    }

    /// Why a dump is due at the watermark `now`, if one is.
    fn reason(&mut self, now: Nanos) -> Option<String> {
        let trigger = self.limits.trigger.unwrap_or(Nanos::MAX);
        let stalled = self.present.calls().filter(|&call| Self::is_stall(&self.catalog, trigger, call, now));
        let earlier = std::mem::replace(&mut self.stalled, stalled.collect());
        let stall =
            self.fresh_stall.take().or(self.stalled.iter().find(|call| !earlier.contains(call)).copied());
        if self.hooks.dump_request.swap(false, Ordering::Relaxed) {
            return Some(ON_REQUEST.into());
        }
        let call = stall.filter(|_| self.growing.is_none())?;
        self.triggered += 1;
        if self.triggered == MAX_TRIGGERED + 1 {
            self.report(format!(
                "--trigger fired more than {MAX_TRIGGERED} times, and later stalls are not written."
            ));
        }
        let function = self.catalog.functions.get(&call.function.0)?;
        let process = self.catalog.processes.get(&call.process.0)?;
        let who = process.rank.map_or(format!("pid {}", process.pid), |rank| format!("rank {rank}"));
        (self.triggered <= MAX_TRIGGERED).then(|| {
            format!("because {} lasted over {} in {who}", safe(&function.name), units::duration(trigger))
        })
    }

    fn advance(&mut self, now: Nanos) -> io::Result<()> {
        let reason = self.reason(now);
        let is_stalled = !self.stalled.is_empty();
        if let Some(growing) = &mut self.growing {
            growing.dump.commit()?;
            let is_over = !is_stalled && now > growing.until || now > growing.limit;
            if is_stalled {
                growing.until = self.latest;
            }
            if is_over || reason.is_some() {
                self.finished.extend(self.growing.take().map(|growing| growing.dump));
                self.finished.drain(..self.finished.len().saturating_sub(MAX_AWAITING_SYMBOLS));
            }
        }
        if let Some(reason) = reason {
            if reason == ON_REQUEST {
                self.trim(now.saturating_sub(self.limits.window));
            }
            let (until, limit) = (self.latest, self.latest.saturating_add(self.limits.window));
            self.growing = self.dump(&reason, now)?.map(|dump| Growing { dump, until, limit });
        }
        self.retire(now);
        // Otherwise trimming comes last, so that a stall which has only just been noticed keeps all that led to it.
        self.trim(now.saturating_sub(self.limits.window));
        Ok(())
    }

    /// Moves the definitions that ended before the watermark `now` to the window, which drops them in turn.
    fn retire(&mut self, now: Nanos) {
        let due = self.announced.extract_if(.., |ended| ended.time_ns < now).reduce(|mut all, more| {
            all.time_ns = all.time_ns.max(more.time_ns);
            all.communicators.extend(more.communicators);
            all.threads.extend(more.threads);
            all.processes.extend(more.processes);
            all
        });
        let Some(ended) = due else { return };
        self.present.forget_threads(&ended.threads.iter().copied().collect());
        self.window.push_ended(&self.catalog.remove(&ended), ended.time_ns);
    }

    fn trim(&mut self, horizon: Nanos) {
        let processes = self.window.trim(horizon, self.limits.bytes);
        if !processes.is_empty() {
            self.catalog.forget_processes(&processes);
        }
    }

    fn dump(&mut self, reason: &str, now: Nanos) -> io::Result<Option<Dump>> {
        self.dumps += 1;
        let mut path = self.path.clone();
        let file = match self.file.take() {
            Some(file) => Ok(file),
            None => {
                path.as_mut_os_string().push(format!(".{}", self.dumps));
                (self.hooks.create)(&path)
            }
        };
        let path = safe(&path.to_string_lossy());
        let file = match file {
            Ok(file) => file,
            Err(error) => {
                self.report(format!("cannot create {path} for the flight recording {reason}: {error}"));
                return Ok(None);
            }
        };
        let start = self.catalog.start();
        let (age, span) = (now.saturating_sub(start), now.saturating_sub(self.window.from.max(start)));
        let mut when = format!("written {} into the run, {reason}", units::duration(age));
        if span < self.limits.window.min(age) {
            when += &format!(
                "; it is short because only {} may be held (--max-size)",
                units::bytes(self.limits.bytes)
            );
        }
        let dump =
            Dump::write(file, &self.window, &self.catalog, &format!("This is a flight recording, {when}."))?;
        self.report(format!("{path} holds the last {}, {when}.", units::duration(span)));
        Ok(Some(dump))
    }

    fn report(&mut self, line: String) {
        if self.latest != Nanos::MAX {
            (self.hooks.announce)(&line);
        }
        self.summary.push(line);
    }

    fn end(&mut self, end: End) -> io::Result<()> {
        let reason = self.reason(end.end_ns);
        // From here on, dumps are reported in the closing summary.
        self.latest = Nanos::MAX;
        let dump = match self.growing.take() {
            Some(growing) => Some(growing.dump),
            None => {
                if reason.is_none() {
                    self.trim(end.end_ns.saturating_sub(self.limits.window));
                }
                self.dump(reason.as_deref().unwrap_or("at its end"), end.end_ns)?
            }
        };
        let Some(mut dump) = dump else { return Ok(()) };
        dump.ending.end_ns = dump.ending.end_ns.max(end.end_ns);
        dump.commit()
    }
}

impl Sink for Flight {
    fn accept(&mut self, chunk: Chunk) -> io::Result<()> {
        match chunk.header.kind() {
            ChunkKind::Definitions => self.define(chunk.message().unwrap_or_default()),
            ChunkKind::End => self.end(chunk.message().unwrap_or_default()),
            kind @ (ChunkKind::Events | ChunkKind::Watermark) => {
                let time = last_time(&chunk);
                self.latest = self.latest.max(time);
                self.growing.iter_mut().try_for_each(|growing| growing.dump.extend(&chunk))?;
                self.watch(&chunk);
                self.window.push(chunk);
                self.trim(0);
                if kind == ChunkKind::Watermark { self.advance(time) } else { Ok(()) }
            }
            _ => Ok(()),
        }
    }
}

impl Stage for Flight {
    fn summary(&self) -> Vec<String> {
        self.summary.clone()
    }
}
