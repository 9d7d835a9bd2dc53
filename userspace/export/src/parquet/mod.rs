//! The model's results as Parquet tables, partitioned by host, for DuckDB, pandas and Spark.

mod store;
mod tables;

use std::collections::BTreeMap;
use std::path::Path;

use rustc_hash::FxHashMap;
use weft_model::{
    Call, Command, Counted, Message, Model, Observer, Origin, Polls, Region, Sample, Sched, Slice, Wait,
};
use weft_proto::{Definitions, FrameId, HostId, Kind, Nanos, ProcessId, StackId, ThreadId, Trace};

use self::store::{Cell, Store, Table};
use crate::{Error, Written, labels};

/// Writes the selected part of `trace` into the empty folder `folder`.
pub fn write(trace: &Trace, folder: &Path) -> Result<Written, Error> {
    let definitions = trace.definitions();
    let hosts = (0..definitions.hosts.bound() as u32).map(|id| definitions.hosts[HostId(id)].name.as_str());
    let (places, stacks, states, regions) = Default::default();
    let store = Store::new(folder.into(), hosts);
    let mut rows = Rows { definitions, store, origin: trace.whole_span().0, places, stacks, states, regions };
    let mut model = Model::for_trace(trace);
    for event in trace.events() {
        model.push(&event, definitions, &mut rows);
        if let Kind::Lost { count, span_ns } = event.kind {
            let span = (event.time.saturating_sub(span_ns).max(rows.origin), event.time);
            let who = if event.thread.is_some() { rows.who(event.thread) } else { [Cell::NULL; 3] };
            rows.gap(event.host, who, span, "lost", Some(count).filter(|&count| count > 0), "");
        }
        if let Kind::Range { function, span_ns } = event.kind {
            let time = event.time.saturating_sub(span_ns);
            let origin = Origin { thread: event.thread, time, function, ..Default::default() };
            rows.calls(origin, [span_ns, 1, 0, 0], [Cell::NULL, Cell::int(false), Cell::int(false)], false);
        }
        rows.store.error.take().map_or(Ok(()), Err)?;
    }
    model.finish(trace.span().1, definitions, &mut rows);
    std::mem::take(&mut rows.states).into_iter().for_each(|(thread, state)| rows.state(thread, state));
    rows.describe(trace);
    rows.store.finish(tables::ALL, trace.files().first().map_or(0, |file| file.host.index()))?;
    Ok(Written::default())
}

struct Rows<'a> {
    definitions: &'a Definitions,
    store: Store,
    /// The time that the tables call 0.
    origin: Nanos,
    places: FxHashMap<FrameId, [Cell; 3]>,
    stacks: FxHashMap<StackId, Cell>,
    /// Each thread's scheduler state so far, and its span. The model also cuts its slices at every call.
    states: BTreeMap<ThreadId, (Sched, Nanos, Nanos)>,
    regions: u64,
}

impl Rows<'_> {
    fn add(&mut self, table: &'static Table, thread: ThreadId, row: &[&[Cell]]) {
        let process = &self.definitions.processes[self.definitions.process_of(thread)];
        self.store.add(table, process.host_id().index(), row);
    }

    fn process(&self, id: ProcessId) -> [Cell; 3] {
        let process = &self.definitions.processes[id];
        [Cell::maybe(process.rank), Cell::maybe(id.is_some().then_some(process.pid)), Cell::NULL]
    }

    fn who(&self, thread: ThreadId) -> [Cell; 3] {
        let [rank, pid, _] = self.process(self.definitions.process_of(thread));
        [rank, pid, Cell::maybe(thread.is_some().then_some(self.definitions.threads[thread].tid))]
    }

    fn time(&self, time: Nanos) -> Cell {
        Cell::int(i128::from(time) - i128::from(self.origin))
    }

    fn when(&self, from: Nanos, to: Nanos) -> [Cell; 2] {
        [self.time(from), Cell::int(to.saturating_sub(from))]
    }

    fn place(&mut self, frame: FrameId) -> [Cell; 3] {
        *self.places.entry(frame).or_insert_with(|| {
            match weft_analysis::summary::Site::of(frame, self.definitions) {
                Some(site) => [
                    self.store.text(&site.function),
                    self.store.text(&site.file.unwrap_or_default()),
                    Cell::maybe(site.line),
                ],
                None => [Cell::NULL; 3],
            }
        })
    }

    fn calls(
        &mut self,
        origin: Origin,
        [duration, count, wait, bytes]: [u64; 4],
        flags: [Cell; 3],
        paused: bool,
    ) {
        let function = &self.definitions.functions[origin.function];
        let [api, name] = [function.api().name(), &function.name].map(|text| self.store.text(text));
        let what = [api, name, Cell::int(count), Cell::int(wait), Cell::int(bytes)];
        let (who, when, place) =
            (self.who(origin.thread), [self.time(origin.time), Cell::int(duration)], self.place(origin.site));
        self.add(&tables::CALLS, origin.thread, &[&who, &when, &what, &flags, &place, &[Cell::int(paused)]]);
    }

    fn state(&mut self, thread: ThreadId, (sched, from, to): (Sched, Nanos, Nanos)) {
        let definitions = self.definitions;
        let (state, holder) = match sched {
            Sched::Unknown => return,
            Sched::Running => ("running", ""),
            Sched::Interrupted(name) => ("interrupted", definitions.names[name].text.as_str()),
            Sched::Runnable(holder) => {
                ("runnable", definitions.processes[definitions.process_of(holder)].name.as_str())
            }
            Sched::Asleep => ("sleeping", ""),
            Sched::Stalled => ("uninterruptible", ""),
        };
        let what = [state, holder].map(|text| self.store.text(text));
        self.add(&tables::STATES, thread, &[&self.who(thread), &self.when(from, to), &what]);
    }

    fn gap(
        &mut self,
        host: HostId,
        who: [Cell; 3],
        span: (Nanos, Nanos),
        kind: &str,
        count: Option<u64>,
        reason: &str,
    ) {
        let what = [self.store.text(kind), Cell::maybe(count), self.store.text(reason)];
        self.store.add(&tables::GAPS, host.index(), &[&who, &self.when(span.0, span.1), &what]);
    }

    /// Adds the rows that come from definitions.
    fn describe(&mut self, trace: &Trace) {
        let (definitions, (start, end)) = (self.definitions, trace.span());
        // A process that ran several programs has one row, for the last.
        let selected =
            definitions.processes.iter().filter(|(id, process)| process.traced && trace.selects(*id));
        let last: BTreeMap<_, _> = selected.map(|(_, it)| ((it.host, it.pid, it.birth_ns), it)).collect();
        for process in last.into_values() {
            let texts = [&process.name, &process.command.join(" "), process.lane().name(), &process.job];
            let [name, command, probes, job] = texts.map(|text| self.store.text(text));
            let row = [Cell::maybe(process.rank), Cell::int(process.pid), name, command, probes, job];
            self.store.add(&tables::PROCESSES, process.host_id().index(), &[&row]);
        }
        for (thinning, host, span) in crate::spans::thinned(trace) {
            let reason = format!("{}: {}", thinning.name, thinning.reason);
            self.gap(host, self.process(thinning.process), span, "thinned", None, &reason);
        }
        for file in trace.files().iter().filter(|file| file.ending.is_none()) {
            let cut = definitions.shift(file.host).apply(file.end).max(start);
            self.gap(file.host, [Cell::NULL; 3], (cut, end), "cut", None, "the file is cut short");
        }
    }
}

impl Observer for Rows<'_> {
    fn call(&mut self, call: &Call, _: &Definitions) {
        let figures = [call.exit.saturating_sub(call.origin.time), 1, call.wait_ns, call.bytes];
        self.calls(
            call.origin,
            figures,
            [Cell::int(call.depth), Cell::int(call.failed), Cell::int(call.partial)],
            call.paused,
        );
    }

    fn counted(&mut self, counted: &Counted, _: &Definitions) {
        let flags = [Cell::NULL, Cell::int(false), Cell::int(true)];
        self.calls(
            counted.origin,
            [counted.wait_ns, counted.count, counted.wait_ns, 0],
            flags,
            counted.paused,
        );
    }

    fn polls(&mut self, polls: &Polls, _: &Definitions) {
        let flags = [Cell::NULL, Cell::int(false), Cell::int(false)];
        self.calls(polls.origin, [polls.busy_ns, polls.count, 0, 0], flags, polls.paused);
    }

    fn message(&mut self, message: &Message, definitions: &Definitions) {
        let Message { from, to, comm, tag, bytes, send, post, receive, received, paused } = *message;
        let communicator = self.store.text(&labels::communicator(definitions, comm));
        let tag = Cell::maybe(Some(tag).filter(|&tag| tag != weft_proto::ANY_TAG));
        let what = [
            Cell::maybe(from.known()),
            Cell::maybe(to.known()),
            communicator,
            tag,
            Cell::maybe(bytes.known()),
        ];
        let when = [
            send.map_or(Cell::NULL, |send| self.time(send.time)),
            receive.map_or(Cell::NULL, |_| self.time(received)),
            Cell::int(send.is_some() && receive.is_some()),
        ];
        let place = self.place(send.unwrap_or_default().site);
        let thread = send.or(receive).or(post).unwrap_or_default().thread;
        self.add(&tables::MESSAGES, thread, &[&what, &when, &place, &[Cell::int(paused)]]);
    }

    fn wait(&mut self, wait: &Wait, definitions: &Definitions) {
        let (origin, [cause_rank, _, cause_tid]) = (wait.origin, self.who(wait.cause));
        let [kind, call] = [wait.kind.name(), &definitions.functions[origin.function].name]
            .map(|text| self.store.text(text));
        let (who, when, place) =
            (self.who(origin.thread), [self.time(wait.from), Cell::int(wait.ns)], self.place(origin.site));
        self.add(&tables::WAITS, origin.thread, &[&who, &when, &[kind, call, cause_rank, cause_tid], &place]);
    }

    fn region(&mut self, region: &Region, _: &Definitions) {
        self.regions += 1;
        let (when, place) = (self.when(region.origin.time, region.end), self.place(region.body));
        for member in &region.members {
            let what = [self.regions, member.work_ns, member.barrier_ns, member.lock_ns].map(Cell::int);
            let who = self.who(member.thread);
            self.add(
                &tables::REGIONS,
                member.thread,
                &[&who, &when, &what, &place, &[Cell::int(region.paused)]],
            );
        }
    }

    fn command(&mut self, command: &Command, definitions: &Definitions) {
        let (origin, queue) = (command.origin, &definitions.queues[command.queue]);
        let when = command.run.map_or([Cell::NULL; 2], |run| self.when(run.start, run.end));
        let kernel = &definitions.names[command.name].text;
        let name = if kernel.is_empty() { &definitions.functions[origin.function].name } else { kernel };
        let timing = command.run.map_or("", |run| run.timing.name());
        let [kind, name, timing, device] =
            [command.kind.name(), name, timing, &queue.device_name].map(|text| self.store.text(text));
        let what = [kind, name, Cell::maybe(command.bytes.known()), timing, self.time(origin.time)];
        let (who, place, queue) =
            (self.who(origin.thread), self.place(origin.site), [device, Cell::int(queue.index)]);
        self.add(
            &tables::COMMANDS,
            origin.thread,
            &[&who, &when, &what, &queue, &place, &[Cell::int(command.paused)]],
        );
    }

    fn slice(&mut self, slice: &Slice, _: &Definitions) {
        let state = self.states.entry(slice.thread).or_insert((slice.sched, slice.from, slice.from));
        if (state.0, state.2) == (slice.sched, slice.from) {
            state.2 = slice.to;
        } else {
            let ended = std::mem::replace(state, (slice.sched, slice.from, slice.to));
            self.state(slice.thread, ended);
        }
    }

    fn sample(&mut self, sample: &Sample, definitions: &Definitions) {
        let stack = *self.stacks.entry(sample.stack).or_insert_with(|| {
            let locations =
                definitions.frames_of(sample.stack).flat_map(|frame| labels::locations(definitions, frame));
            let mut names: Vec<_> = locations.map(|location| location.function).collect();
            names.reverse();
            self.store.text(&names.join(";"))
        });
        let host = definitions.processes[definitions.process_of(sample.thread)].host_id();
        let when = [self.time(sample.time), Cell::int(definitions.hosts[host].sample_period_ns)];
        let (who, place) = (self.who(sample.thread), self.place(definitions.stacks[sample.stack].frame_id()));
        self.add(
            &tables::SAMPLES,
            sample.thread,
            &[&who, &when, &[stack], &place, &[Cell::int(sample.paused)]],
        );
    }
}
