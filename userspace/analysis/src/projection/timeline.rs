//! Writes a projected run as a trace, for whatever can show one.

use rustc_hash::FxHashMap;
use weft_proto::*;

use crate::replay::Timeline;

/// One host's file.
struct File {
    writer: Writer<FileSink<Vec<u8>>>,
    streams: FxHashMap<(StreamKind, u32), Stream>,
}

impl File {
    fn new(trace: &Trace, host: HostId, scenario: &str) -> Self {
        let all = trace.definitions();
        // The scheduler and the sampler saw the measured run, and say nothing of this one.
        let (switches, wakes, interrupts, sample_period_ns) = (false, false, false, 0);
        let start_ns = trace.span().0;
        let setting = schema::Host {
            start_ns,
            switches,
            wakes,
            interrupts,
            sample_period_ns,
            ..all.hosts[host].clone()
        };
        let mut writer = Writer::new(FileSink::new(Vec::new()), setting);
        macro_rules! shared {
            ($($table:ident),*) => { $(all.$table.iter().for_each(|(_, row)| writer.define(row.to_owned()));)* };
        }
        shared!(modules, frames, stacks, functions, names, communicators);
        let is_here = |id: ProcessId| {
            all.processes[id].host_id() == host && all.processes[id].traced && trace.selects(id)
        };
        for (_, process) in all.processes.iter().filter(|(id, _)| is_here(*id)) {
            let name = format!("{} (projected)", process.name);
            writer.define(schema::Process { host: 1, name, ..process.clone() });
        }
        let threads = all.threads.iter().filter(|(_, thread)| is_here(thread.process_id()));
        threads.for_each(|(_, thread)| writer.define(thread.clone()));
        let queues = all.queues.iter().filter(|(_, queue)| is_here(queue.process_id()));
        queues.for_each(|(_, queue)| writer.define(queue.clone()));
        writer.define(schema::Notice { process: 0, text: format!("Projected, not measured: {scenario}.") });
        Self { writer, streams: FxHashMap::default() }
    }

    fn push(&mut self, (kind, id): (StreamKind, u32), process: ProcessId, time: Nanos, event: Kind) {
        let stream = *self.streams.entry((kind, id)).or_insert_with(|| self.writer.open(kind, id, process));
        self.writer.push(stream, time, event);
    }
}

/// `trace`'s calls and commands, at the times that `timeline` gives them.
pub(super) fn retime(trace: &Trace, timeline: &Timeline, scenario: &str, end: Nanos) -> Result<Trace, Error> {
    let all = trace.definitions();
    let mut files: Vec<_> =
        trace.files().iter().map(|file| (file.host, File::new(trace, file.host, scenario))).collect();
    let places: FxHashMap<_, _> = files.iter().enumerate().map(|(place, (host, _))| (*host, place)).collect();
    let mut enqueued = FxHashMap::default();
    let mut last = end;
    for Event { time: measured, host, thread, mut kind } in trace.events() {
        let Some((_, file)) = places.get(&host).map(|&place| &mut files[place]) else { continue };
        if let Kind::Executed { queue, command, timing, fit, start, .. } = kind {
            let process = all.queues[queue].process_id();
            let run = timeline.command(process, command, all.device_to_trace(host, fit, start));
            let Some(((start, end), queued)) = run.zip(enqueued.remove(&(process, command))) else {
                continue;
            };
            // Of equal times a queue's comes first, which would put it before its own enqueue.
            let time = end.max(Nanos::saturating_add(queued, 1));
            let [queued, submit, start, end] = [start.min(queued), start, start, end].map(DeviceTime);
            let kind =
                Kind::Executed { queue, command, timing, fit: FitId::NONE, queued, submit, start, end };
            file.push((StreamKind::Queue, queue.0), process, time, kind);
            last = last.max(time);
            continue;
        }
        if !thread.is_some() {
            continue;
        }
        let (process, time) = (all.process_of(thread), timeline.time(thread, measured));
        match &mut kind {
            Kind::Sample { .. }
            | Kind::Slept { .. }
            | Kind::Blocked { .. }
            | Kind::Woken { .. }
            | Kind::KernelStack { .. }
            | Kind::Faults { .. }
            | Kind::Counter { .. }
            | Kind::Resident { .. }
            | Kind::Allocated { .. } => continue,
            Kind::Enqueue { command, .. } => drop(enqueued.insert((process, *command), time)),
            Kind::Range { span_ns, .. } => {
                *span_ns = time.saturating_sub(timeline.time(thread, measured.saturating_sub(*span_ns)))
            }
            Kind::Polls { span_ns, busy_ns, .. } => {
                *span_ns = time.saturating_sub(timeline.time(thread, measured.saturating_sub(*span_ns)));
                *busy_ns = (*busy_ns).min(*span_ns);
            }
            _ => {}
        }
        file.push((StreamKind::Calls, thread.0), process, time, kind);
        last = last.max(time);
    }
    let finish =
        |(_, file): (HostId, File)| file.writer.finish(last).map(FileSink::into_inner).unwrap_or_default();
    Trace::from_bytes(files.into_iter().map(finish))
}
