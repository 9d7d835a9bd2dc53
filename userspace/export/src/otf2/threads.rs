//! Each thread's regions. OTF2 has no open-ended region, so one that loses its end is closed where the
//! record stops, and one that lost its beginning is left out.

use rustc_hash::FxHashMap;
use weft_proto::{Event, FunctionId, Kind, Level, Nanos, Nested, OpenCalls, ThreadId, Trace};

use super::catalogue::{Catalogue, Region, paradigm};
use super::library::{Archive, Events};
use super::mpi::{Context, Requests};
use super::survey::Survey;
use crate::Error;

/// `OTF2_MeasurementMode`.
const ON: u8 = 1;
const OFF: u8 = 2;

struct Open {
    region: Region,
    entry: Nanos,
    team: Option<u32>,
    forked: bool,
}

impl Nested for Open {
    fn level(&self) -> Option<Level> {
        match self.region {
            Region::Call(function) => Some(Level::Call(function)),
            Region::Work(_) => Some(Level::Work),
            Region::Task(_) => Some(Level::Task),
            Region::Polls(_) | Region::Command(..) => None,
        }
    }
}

struct Thread<'a> {
    id: ThreadId,
    events: Events<'a>,
    stack: OpenCalls<Open>,
    /// What the innermost call has started, held until it is known not to have failed.
    held: Vec<(Nanos, Kind)>,
}

struct Shared<'a, 'b> {
    catalogue: &'a mut Catalogue<'b>,
    requests: Requests<'a>,
}

/// Writes the events of `batch`, and returns how many MPI records had to be left out.
pub(super) fn write(
    trace: &Trace,
    archive: &Archive,
    catalogue: &mut Catalogue,
    survey: &mut Survey,
    batch: &[ThreadId],
) -> Result<u64, Error> {
    let mut threads = FxHashMap::default();
    for &id in batch {
        let events = archive.events(catalogue.places[&id] as u64)?;
        threads.insert(id, Thread { id, events, stack: OpenCalls::default(), held: Vec::new() });
    }
    let shared = &mut Shared { catalogue, requests: Requests::new(trace.definitions(), survey) };
    for event in trace.events() {
        if let Some(thread) = threads.get_mut(&event.thread) {
            thread.event(shared, &event)?;
        }
    }
    for (id, mut thread) in threads {
        thread.unwind(shared, 0, trace.span().1)?;
        shared.catalogue.locations[shared.catalogue.places[&id]].1 = thread.events.count;
        archive.finish(thread.events)?;
    }
    Ok(shared.requests.left_out)
}

impl Thread<'_> {
    fn event(&mut self, shared: &mut Shared, event: &Event) -> Result<(), Error> {
        let time = event.time;
        let since = |span_ns| time.saturating_sub(span_ns).max(shared.catalogue.span.0);
        let team_of = |team| {
            let process = shared.requests.definitions.process_of(self.id);
            shared.requests.survey.instances.get(&(process, team)).copied()
        };
        match event.kind {
            Kind::Enter { function, .. } => self.enter(shared, time, Region::Call(function), None),
            Kind::WorkBegin { team, body } => self.enter(shared, time, Region::Work(body), team_of(team)),
            Kind::TaskBegin { body } => self.enter(shared, time, Region::Task(body), None),
            Kind::Exit { function, result, .. } => {
                if result != 0 {
                    self.held.clear();
                }
                self.leave(shared, time, Level::Call(function))
            }
            Kind::WorkEnd { .. } => self.leave(shared, time, Level::Work),
            Kind::TaskEnd { .. } => self.leave(shared, time, Level::Task),
            // OTF2 has no record for a count of calls.
            Kind::Polls { .. } if shared.requests.definitions.is_counted(&event.kind) => Ok(()),
            Kind::Polls { function, span_ns, .. } => {
                self.enter(shared, since(span_ns), Region::Polls(function), None)?;
                self.unwind(shared, self.stack.len() - 1, time)
            }
            Kind::Fork { team, .. } => match (team_of(team), self.stack.last_mut()) {
                (Some(team), Some(open)) if !open.forked => {
                    open.forked = true;
                    let size = shared.requests.survey.teams[team as usize].len();
                    self.events.ThreadFork(time, paradigm::OPENMP, size as u32)
                }
                _ => Ok(()),
            },
            Kind::Lost { span_ns, .. } => {
                let from = since(span_ns);
                self.unwind(shared, 0, from)?;
                self.events.MeasurementOnOff(from, OFF)?;
                self.events.MeasurementOnOff(time, ON)
            }
            Kind::ThreadEnd {} => self.unwind(shared, 0, time),
            Kind::Send { .. } | Kind::Post { .. } | Kind::Collective { .. } if !self.stack.is_empty() => {
                self.held.push((time, event.kind));
                Ok(())
            }
            Kind::Received { .. } | Kind::Completed { .. } | Kind::Dropped { .. }
                if !self.stack.is_empty() =>
            {
                self.held.push((time, event.kind));
                self.release(shared)
            }
            _ => Ok(()),
        }
    }

    fn release(&mut self, shared: &mut Shared) -> Result<(), Error> {
        let (function, entry) = match self.stack.last() {
            Some(&Open { region: Region::Call(function), entry, .. }) => (function, entry),
            _ => (FunctionId::NONE, 0),
        };
        self.held.drain(..).try_for_each(|(time, kind)| {
            let call = Context {
                thread: self.id,
                function,
                entry,
                events: &mut self.events,
                catalogue: shared.catalogue,
            };
            shared.requests.event(call, time, kind)
        })
    }

    fn enter(
        &mut self,
        shared: &mut Shared,
        time: Nanos,
        region: Region,
        team: Option<u32>,
    ) -> Result<(), Error> {
        self.release(shared)?;
        team.map_or(Ok(()), |team| self.events.ThreadTeamBegin(time, team))?;
        self.stack.push(Open { region, entry: time, team, forked: false });
        self.events.Enter(time, shared.catalogue.region(region))
    }

    fn leave(&mut self, shared: &mut Shared, time: Nanos, level: Level) -> Result<(), Error> {
        let depth = self.stack.depth_of(level);
        depth.map_or(Ok(()), |depth| self.unwind(shared, depth, time))
    }

    /// Leaves every open region but the outermost `depth`.
    fn unwind(&mut self, shared: &mut Shared, depth: usize, time: Nanos) -> Result<(), Error> {
        self.release(shared)?;
        while let Some(open) = self.stack.pop_inside(depth) {
            if let Region::Call(function) = open.region
                && shared.requests.definitions.functions[function].role() == weft_proto::Role::Collective
            {
                shared.requests.leave(self.id, &mut self.events, time)?;
            }
            if open.forked {
                self.events.ThreadJoin(time, paradigm::OPENMP)?;
            }
            self.events.Leave(time, shared.catalogue.region(open.region))?;
            open.team.map_or(Ok(()), |team| self.events.ThreadTeamEnd(time, team))?;
        }
        Ok(())
    }
}
