//! What a trace has to project from: its device commands, and how well it saw the run.

use rustc_hash::{FxHashMap, FxHashSet};
use weft_model::{Command, Message, Observer, Scope, Slice};
use weft_proto::{CommandKind, Definitions, Memory, NameId, Nanos, ProcessId, Timing, Trace};

use super::{Change, Error};
use crate::link::{Copies, Direction};
use crate::units::{count, percent};

/// More of the run than this in gaps, or of the commands without times, and the answer would be a guess.
const MOST_UNSEEN: f64 = 0.1;
/// No link is this fast, so a mapping that is has moved nothing.
const BEYOND_ANY_LINK_GB_PER_S: f64 = 1000.0;

/// The way that a command's bytes cross the link, if they do.
pub(super) fn direction(kind: CommandKind) -> Option<Direction> {
    match kind {
        CommandKind::Write | CommandKind::Unmap => Some(Direction::H2d),
        CommandKind::Read | CommandKind::Map => Some(Direction::D2h),
        _ => None,
    }
}

/// Whether a faster device runs it faster.
pub(super) fn is_device_work(kind: CommandKind) -> bool {
    matches!(kind, CommandKind::Kernel | CommandKind::Copy | CommandKind::Fill)
}

pub(super) fn is_mapping(kind: CommandKind) -> bool {
    matches!(kind, CommandKind::Map | CommandKind::Unmap)
}

/// Commands of one class.
#[derive(Default)]
struct Coverage {
    all: u64,
    /// Without times, or without a size.
    unusable: u64,
}

impl Coverage {
    fn add(&mut self, usable: bool) {
        self.all += 1;
        self.unusable += u64::from(!usable);
    }

    fn check(&self, what: &'static str, notes: &mut Vec<String>) -> Result<(), Error> {
        let Self { all, unusable } = *self;
        if unusable as f64 > MOST_UNSEEN * all as f64 {
            return Err(Error::PoorTiming { what, unusable, all });
        }
        if all == 0 {
            notes.push(format!("The run has no {what}."));
        } else if unusable > 0 {
            notes.push(format!(
                "{} of {} {what} lack times or sizes, and are left as they were.",
                count(unusable),
                count(all)
            ));
        }
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Survey {
    reads_and_writes: Copies,
    mappings: Copies,
    has_reads_or_writes: bool,
    copies: Coverage,
    device_work: Coverage,
    /// Unusable here means bound: such a time includes whatever the host did until it waited.
    commands: Coverage,
    unknown_memory: u64,
    pub timed_kernels: FxHashSet<NameId>,
    with_commands: FxHashSet<ProcessId>,
    communicates: bool,
    thread_ns: Nanos,
    unseen_ns: FxHashMap<weft_proto::ThreadId, Nanos>,
}

impl Observer for Survey {
    fn command(&mut self, command: &Command, definitions: &Definitions) {
        self.with_commands.insert(definitions.queues[command.queue].process_id());
        let run = command.run.filter(|run| run.timing != Timing::Bound);
        let ns = run.map(|run| run.end.saturating_sub(run.start));
        self.commands.add(ns.is_some() || command.run.is_none());
        if is_device_work(command.kind) {
            self.device_work.add(ns.is_some());
        }
        if command.name.is_some() && ns.is_some() {
            self.timed_kernels.insert(command.name);
        }
        let Some(direction) = direction(command.kind).filter(|_| command.bytes.0 != 0) else { return };
        let copy = ns.zip(command.bytes.known());
        self.copies.add(copy.is_some());
        self.unknown_memory += u64::from(command.memory == Memory::Unknown);
        let Some((ns, bytes)) = copy else { return };
        let pinned = command.memory == Memory::Pinned;
        if !is_mapping(command.kind) {
            self.has_reads_or_writes = true;
            self.reads_and_writes.add(direction, pinned, bytes, ns as f64);
        } else if !moved_nothing(bytes, ns) {
            self.mappings.add(direction, pinned, bytes, ns as f64);
        }
    }

    fn message(&mut self, _: &Message, _: &Definitions) {
        self.communicates = true;
    }

    fn collective(&mut self, collective: &weft_model::Collective, _: &Definitions) {
        self.communicates |= collective.comm.is_some();
    }

    fn slice(&mut self, slice: &Slice, _: &Definitions) {
        let ns = slice.to.saturating_sub(slice.from);
        self.thread_ns = self.thread_ns.saturating_add(ns);
        if slice.scope == Scope::Unknown {
            let unseen = self.unseen_ns.entry(slice.thread).or_default();
            *unseen = unseen.saturating_add(ns);
        }
    }
}

/// Whether a map or unmap was too quick to have been a copy.
pub(super) fn moved_nothing(bytes: u64, ns: Nanos) -> bool {
    bytes as f64 > BEYOND_ANY_LINK_GB_PER_S * ns as f64
}

impl Survey {
    pub fn of(trace: &Trace) -> Self {
        let mut survey = Self::default();
        weft_model::read(trace, &mut survey);
        survey
    }

    /// The copies to fit the source link to. Mappings often move nothing, so they count only when alone.
    pub fn copies(&self) -> &Copies {
        if self.has_reads_or_writes { &self.reads_and_writes } else { &self.mappings }
    }

    /// Refuses a trace that no change can be projected from, and otherwise gives its caveats.
    pub fn check_trace(&self, trace: &Trace) -> Result<Vec<String>, Error> {
        let (files, (from, to)) = (trace.files(), trace.span());
        let has_ended = |file: &weft_proto::FileInfo| {
            let until = file.ending.map_or(0, |ending| ending.events_until_ns);
            until != 0 && trace.definitions().shift(file.host).apply(until) < to
        };
        if self.thread_ns == 0 || files.iter().any(has_ended) {
            return Err(Error::NoEvents);
        }
        let unseen = self.unseen_ns.values().max().map_or(0.0, |ns| *ns as f64 / (to - from).max(1) as f64);
        if unseen > MOST_UNSEEN {
            return Err(Error::Gaps(percent(unseen.min(1.0))));
        }
        let mut notes = Vec::new();
        let lost = files.iter().fold(0u64, |sum, file| sum.saturating_add(file.lost_events));
        if lost > 0 || unseen > 0.0 || !trace.definitions().thinnings.is_empty() {
            notes.push(
                "Some events were lost or thinned. Waits inside those gaps keep their measured lengths."
                    .into(),
            );
        }
        if !files.iter().all(|file| file.is_whole()) || !trace.unreadable().is_empty() {
            notes.push("The trace is cut short or damaged, so this covers only what could be read.".into());
        }
        if !trace.selection().ranks.is_empty() {
            notes.push("Waits for ranks outside --ranks keep their measured lengths.".into());
        } else if !trace.selects_all_processes() {
            notes.push("Waits for the processes that are not selected keep their measured lengths.".into());
        }
        Ok(notes)
    }

    /// The same for one change.
    pub fn check_change(&self, trace: &Trace, change: &Change, notes: &mut Vec<String>) -> Result<(), Error> {
        let changes_device = change.link.is_some() || change.device_speedup.is_some();
        let selected = || trace.definitions().processes.iter().filter(|(id, _)| trace.selects(*id));
        let untraced = || selected().filter_map(|(id, process)| Some((id, process.untraced_apis.first()?)));
        // An OpenCL driver may load CUDA or HIP itself, so only a process with no commands is conclusive.
        if let Some((_, api)) = untraced().find(|(id, _)| changes_device && !self.with_commands.contains(id))
        {
            return Err(Error::UntracedApi(api.escape_debug().to_string()));
        }
        if let Some((_, api)) = untraced().next() {
            notes.push(format!("Work done through {api} is not traced, and keeps its measured length."));
        }
        if changes_device && self.with_commands.is_empty() {
            return Err(Error::NoDeviceWork);
        }
        if change.link.is_some() {
            self.copies.check("host-device copies", notes)?;
            if self.unknown_memory > 0 {
                notes.push(format!(
                    "{} copies are taken to be of pageable memory: the trace does not say.",
                    count(self.unknown_memory)
                ));
            }
        }
        if change.device_speedup.is_some() {
            self.device_work.check("kernels", notes)?;
        }
        if self.commands.unusable > 0 && (change.network.is_some() || !change.without.is_empty()) {
            self.commands.check("device commands", notes)?;
        }
        if change.network.is_some() && !self.communicates {
            notes.push("The run has no MPI communication, so the network changes nothing.".into());
        }
        Ok(())
    }
}
