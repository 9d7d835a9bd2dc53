//! Follows a recording, and takes snapshots of it.

use std::collections::BTreeMap;

use weft_analysis::graph::{Online, Place};
use weft_analysis::names::plain_name;
use weft_analysis::summary::{ProcessRow, Report};
use weft_model::{Peer, Sched, Status};
use weft_proto::schema::ChunkKind;
use weft_proto::{
    Api, Chunk, Definitions, Entry, Event, FrameId, Kind, Lane, Nanos, Outcome, ProcessId, Role, StackId,
    ThreadId,
};

use super::snapshot::{Action, Call, Finding, Hot, Process, Rate, Shares, Snapshot, hottest};
use super::stack;

/// How many incomplete stacks in a row it takes to believe that a thread has left its call.
const MAX_BROKEN_STACKS: u64 = 8;
/// A file is listed if it takes one part in this many of the interval.
const HOT_FILE_PARTS: u64 = 1000;

/// What the events have said of a thread, beyond what the model keeps.
#[derive(Clone, Default)]
struct Seen {
    /// When it last entered or left a traced call.
    last_call: Option<Nanos>,
    stack: StackId,
    stack_time: Nanos,
    /// The runtime that its stacks have been in, with the caller, and since when without a break.
    place: Option<(Api, FrameId)>,
    place_since: Nanos,
    /// How many stacks in a row were cut short, and disagreed with `place`.
    broken_stacks: u64,
    /// This interval's sampled time: in its own code, MPI, OpenMP and OpenCL.
    samples: [u64; 4],
}

fn column(place: Option<(Api, FrameId)>) -> usize {
    match place {
        Some((Api::Mpi | Api::Gloo, _)) => 1,
        Some((Api::Openmp, _)) => 2,
        Some((api, _)) if api.drives_devices() => 3,
        _ => 0,
    }
}

/// The state of the threads at one watermark.
#[derive(Default)]
struct Moment {
    time: Nanos,
    statuses: Vec<Status>,
    threads: BTreeMap<ThreadId, Seen>,
    report: Report,
    /// The iterations so far of each loop, by the path to its first call, and which is the main one.
    loops: Vec<(Vec<Place>, usize, f64)>,
    main_loop: Option<(usize, String)>,
}

/// A live model of a job.
#[derive(Default)]
pub struct Watch {
    online: Online,
    threads: BTreeMap<ThreadId, Seen>,
    before: Moment,
    latest: Moment,
}

impl Watch {
    /// Takes the recording's next chunk. Says whether that moved its time on.
    pub fn push(&mut self, chunk: Chunk) -> bool {
        let is_watermark = chunk.header.kind() == ChunkKind::Watermark;
        self.online.push_with(chunk, |event, definitions| see(&mut self.threads, event, definitions));
        for thread in self.online.folded_threads() {
            self.threads.remove(thread);
            self.latest.statuses.retain(|status| status.thread != *thread);
        }
        is_watermark
    }

    /// The time since the last [`Self::mark`], or since the start.
    pub fn unmarked_ns(&self) -> Nanos {
        self.online.now() - self.latest.time.max(self.online.start())
    }

    /// Ends an interval here.
    pub fn mark(&mut self) {
        let graph = self.online.graph();
        let loops = graph.loops.iter().map(|cycle| {
            let iterations = cycle.count as f64 / graph.groups[cycle.group].members as f64;
            (graph.nodes[cycle.nodes[0]].path.clone(), cycle.depth, iterations)
        });
        let function =
            |site: &Option<Place>| site.as_ref().map(|site| plain_name(&site.function)).unwrap_or_default();
        let moment = Moment {
            time: self.online.now(),
            statuses: self.online.status(),
            threads: self.threads.clone(),
            report: self.online.report(),
            loops: loops.collect(),
            main_loop: graph.main_loop().map(|cycle| (cycle.id, function(&cycle.site))),
        };
        self.before = std::mem::replace(&mut self.latest, moment);
        self.threads.values_mut().for_each(|seen| seen.samples = [0; 4]);
    }

    /// The last interval that was marked, with the names that are known by now.
    pub fn snapshot(&self) -> Snapshot {
        let (definitions, report) = (self.online.definitions(), &self.latest.report);
        let mut by_process: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for status in &self.latest.statuses {
            by_process.entry(definitions.process_of(status.thread)).or_default().push(status);
        }
        let is_parallel = |id: &ProcessId| {
            let process = &definitions.processes[*id];
            process.rank.is_some()
                || by_process[id].iter().any(|status| self.seen(status.thread).last_call.is_some())
        };
        // Launchers and shells are left out where there is something better to show.
        let mut shown: Vec<_> = by_process.keys().copied().filter(is_parallel).collect();
        if shown.is_empty() {
            shown.extend(by_process.keys().copied().filter(|id| has_runtime(*id, definitions)));
        }
        if shown.is_empty() {
            let is_judged =
                |pid| !definitions.is_whole_system() || report.jobs.iter().any(|job| job.pids.contains(pid));
            shown.extend(by_process.keys().filter(|id| is_judged(&definitions.processes[**id].pid)));
        }
        let finding = report.findings.first().map(|finding| Finding {
            kind: finding.kind.clone(),
            text: match finding.causes.first() {
                Some(cause) => format!("{}, because {}", finding.title, cause.text),
                None => finding.title.clone(),
            },
            cost_ns: finding.cost_ns,
        });
        let action = report.actions.first().map(|action| {
            let run_ns =
                report.jobs.get(action.job as usize).map_or(report.analysed_ns, |job| job.analysed_ns);
            Action {
                kind: action.kind.clone(),
                text: action.text.clone(),
                gain: action.gain_ns as f64 / run_ns.max(1) as f64,
            }
        });
        let mut snapshot = Snapshot {
            schema: 1,
            watched_ns: self.latest.time.saturating_sub(self.online.start()),
            interval_ns: self.interval(),
            processes: shown.iter().map(|id| self.process(*id, &by_process[id])).collect(),
            main_loop: self.rate(),
            calls: self.growth(|report| {
                let calls = report.calls.iter().filter(|row| row.api != "syscall");
                hottest(calls.map(|row| Hot {
                    name: row.name.clone(),
                    count: row.count,
                    total_ns: row.total_ns,
                }))
            }),
            kernels: self.growth(|report| {
                let timed = report.device_commands.iter().filter(|row| row.kind == "kernel").map(|row| Hot {
                    name: if row.timing == "bound" {
                        format!("{} (at most)", row.name)
                    } else {
                        row.name.clone()
                    },
                    count: row.count,
                    total_ns: row.device_ns.unwrap_or(0),
                });
                hottest(timed)
            }),
            files: self.growth(|report| {
                hottest(report.files.iter().map(|row| Hot {
                    name: row.path.clone(),
                    count: row.calls(),
                    total_ns: row.total_ns,
                }))
            }),
            action,
            finding,
            notes: Vec::new(),
        };
        snapshot.files.retain(|file| file.total_ns >= self.interval() / HOT_FILE_PARTS);
        snapshot.sort();
        definitions.notices.iter().for_each(|notice| snapshot.note(notice.text.clone()));
        if !report.quality.thinned.is_empty() {
            snapshot
                .note("Some calls are not traced, to spare the job, so counts and rates may be low.".into());
        }
        if report.quality.lost_events > 0 {
            snapshot.note(format!("{} events were lost.", report.quality.lost_events));
        }
        snapshot
    }

    fn interval(&self) -> Nanos {
        self.latest.time.saturating_sub(self.before.time.max(self.online.start())).max(1)
    }

    fn seen(&self, thread: ThreadId) -> Seen {
        self.latest.threads.get(&thread).cloned().unwrap_or_default()
    }

    fn growth(&self, totals: impl Fn(&Report) -> Vec<Hot>) -> Vec<Hot> {
        let before =
            BTreeMap::from_iter(totals(&self.before.report).into_iter().map(|row| (row.name.clone(), row)));
        hottest(totals(&self.latest.report).into_iter().map(|row| {
            let old = before.get(&row.name).cloned().unwrap_or_default();
            Hot {
                count: row.count.saturating_sub(old.count),
                total_ns: row.total_ns.saturating_sub(old.total_ns),
                ..row
            }
        }))
    }

    fn rate(&self) -> Option<Rate> {
        let (id, function) = self.latest.main_loop.clone()?;
        let (path, depth, iterations) = &self.latest.loops[id];
        let (iterations, span) = match self.before.loops.iter().find(|old| (&old.0, old.1) == (path, *depth))
        {
            Some(old) if old.2 <= *iterations => (iterations - old.2, self.interval()),
            _ => (*iterations, self.latest.time.saturating_sub(self.online.start()).max(1)),
        };
        Some(Rate { function, iterations_per_s: iterations * 1e9 / span as f64 })
    }

    fn process(&self, id: ProcessId, statuses: &[&Status]) -> Process {
        let definitions = self.online.definitions();
        let process = &definitions.processes[id];
        let [old, new] = [&self.before, &self.latest].map(|moment| {
            moment.report.processes.iter().find(|row| row.pid == process.pid).cloned().unwrap_or_default()
        });
        let cores = |of: fn(&ProcessRow) -> Option<Nanos>| {
            Some(of(&new)?.saturating_sub(of(&old).unwrap_or(0)) as f64 / self.interval() as f64)
        };
        // The thread that speaks for the process is one in MPI, or else its main thread.
        let views = statuses.iter().map(|status| (status, self.view(status)));
        let speaker = views.max_by_key(|(status, (call, callers))| {
            let is_main = definitions.threads[status.thread].tid == process.pid;
            let has_called = is_main || self.seen(status.thread).last_call.is_some();
            let in_mpi = call.as_ref().is_some_and(|call| call.name.starts_with("MPI_"));
            (in_mpi, has_called, is_main, !callers.is_empty())
        });
        let Some((status, (call, callers))) = speaker else { return Process::default() };
        let is_traced = process.lane() != Lane::None && self.seen(status.thread).last_call.is_some();
        let is_unseen = call.as_ref().is_some_and(|call| call.from_stack);
        let measured = measured_shares(&old, &new).filter(|_| is_traced && !is_unseen);
        let (on_cpu, runnable) = (cores(|row| row.on_cpu_ns), cores(|row| row.runnable_ns));
        let (storage, held_up) = (cores(|row| row.storage_ns), cores(|row| row.held_up_ns));
        let is_plain = process.lane() == Lane::None && !has_runtime(id, definitions);
        // Threads that are idle count only until they fill one thread's time.
        let wanted = [on_cpu, runnable, storage, held_up].into_iter().flatten().sum::<f64>().max(1.0);
        let plain = on_cpu.filter(|_| is_plain).map(|on_cpu| on_cpu / wanted);
        let plain = plain.map(|compute| Shares { compute, off_cpu: 1.0 - compute, ..Default::default() });
        Process {
            host: definitions.hosts[process.host_id()].name.clone(),
            pid: process.pid,
            rank: process.rank,
            world_size: process.world_size,
            name: process.name.clone(),
            time: plain.or(measured).or_else(|| self.estimated_shares(status.thread)),
            on_cpu,
            runnable,
            storage,
            held_up,
            is_plain,
            state: state(status, definitions),
            call,
            stack: stack::functions(&callers, definitions),
        }
    }

    /// A thread's samples, or for one that has slept throughout, where it sleeps.
    fn estimated_shares(&self, thread: ThreadId) -> Option<Shares> {
        let mut seen = self.seen(thread);
        if seen.samples == [0; 4] && seen.stack.is_some() {
            seen.samples[column(seen.place)] = 1;
        }
        shares(seen.samples, true)
    }

    /// The call that a thread is in, and the frames that led there.
    fn view(&self, status: &Status) -> (Option<Call>, Vec<FrameId>) {
        let (definitions, seen) = (self.online.definitions(), self.seen(status.thread));
        let sampled = stack::cut(seen.stack, definitions);
        let is_container = |function: &weft_proto::schema::Function| {
            function.api().is_phase() || function.role() == Role::Parallel
        };
        let traced = status.call.filter(|_| seen.last_call.is_some());
        if let Some(origin) = traced.filter(|origin| !is_container(&definitions.functions[origin.function])) {
            let mut call = Call {
                name: definitions.functions[origin.function].name.clone(),
                site: stack::site(origin.site, definitions),
                for_ns: self.latest.time.saturating_sub(origin.time),
                ..Default::default()
            };
            for peer in &status.waits_for {
                match *peer {
                    Peer::Rank(rank) => match rank.known() {
                        Some(rank) => call.waits_for.push(rank),
                        None if rank == weft_proto::WorldRank::ANY => call.also_for.push("any rank".into()),
                        None => {}
                    },
                    Peer::Thread(thread) => {
                        call.also_for.push(format!("thread {}", definitions.threads[thread].tid))
                    }
                    Peer::Queue(queue) => {
                        call.also_for.push(format!("device queue {}", definitions.queues[queue].index))
                    }
                }
            }
            call.waits_for.sort_unstable();
            call.waits_for.dedup();
            let callers: Vec<_> =
                definitions.frames_of(origin.stack).filter(|frame| frame.is_some()).collect();
            let is_sample_better = seen.stack_time >= origin.time && sampled.callers.len() > callers.len();
            return (Some(call), if is_sample_better { sampled.callers } else { callers });
        }
        let is_current = seen.last_call.is_none_or(|time| time < seen.stack_time);
        let call = sampled.call.filter(|_| is_current).map(|(_, frame)| Call {
            name: stack::call_name(frame, definitions),
            site: sampled.callers.first().map(|frame| stack::site(*frame, definitions)).unwrap_or_default(),
            for_ns: self.latest.time.saturating_sub(seen.place_since.max(seen.last_call.unwrap_or(0))),
            from_stack: true,
            ..Default::default()
        });
        (call, sampled.callers)
    }
}

fn has_runtime(process: ProcessId, definitions: &Definitions) -> bool {
    definitions.processes[process]
        .modules
        .iter()
        .any(|&module| definitions.modules[module.into()].defines_api)
}

#[inline]
fn see(threads: &mut BTreeMap<ThreadId, Seen>, event: &Event, definitions: &Definitions) {
    match event.kind {
        // The recorder reads these from stacks too, but keeps them open for any call of the same library.
        Kind::Enter { entry: Entry::AlreadyOpen, .. } | Kind::Exit { outcome: Outcome::Unseen, .. } => {}
        _ if definitions.is_counted_syscall(&event.kind) => {}
        Kind::Enter { .. } | Kind::Exit { .. } | Kind::Polls { .. } => {
            threads.entry(event.thread).or_default().last_call = Some(event.time)
        }
        Kind::Sample { stack, .. } | Kind::Slept { stack, .. } if stack.is_some() => {
            let (seen, cut) = (threads.entry(event.thread).or_default(), stack::cut(stack, definitions));
            let place = cut.call.map(|(api, _)| (api, cut.callers.first().copied().unwrap_or_default()));
            // A stack that broke off may lack the call, so a few of those do not count as leaving it.
            let is_broken = definitions.frames_of(stack).last() == Some(FrameId::NONE);
            seen.broken_stacks = if is_broken && place != seen.place { seen.broken_stacks + 1 } else { 0 };
            if seen.place.is_some() && (1..=MAX_BROKEN_STACKS).contains(&seen.broken_stacks) {
                return;
            }
            seen.samples[column(place)] += match event.kind {
                Kind::Slept { span_ns, .. } => span_ns,
                _ => definitions.hosts[event.host].sample_period_ns,
            };
            if place != seen.place || !seen.stack.is_some() {
                seen.place_since = event.time;
            }
            (seen.stack, seen.stack_time, seen.place) = (stack, event.time, place);
        }
        // A plain process may never run or sleep for long enough to have any other stack.
        Kind::Blocked { stack, .. }
            if stack.is_some() && !has_runtime(definitions.process_of(event.thread), definitions) =>
        {
            threads.entry(event.thread).or_default().stack = stack
        }
        Kind::ThreadEnd {} => drop(threads.remove(&event.thread)),
        _ => {}
    }
}

fn shares(times: [u64; 4], estimated: bool) -> Option<Shares> {
    let total: f64 = times.iter().map(|&ns| ns as f64).sum();
    let [compute, mpi, openmp, opencl] = times.map(|ns| ns as f64 / total);
    (total > 0.0).then_some(Shares { compute, mpi, openmp, opencl, off_cpu: 0.0, estimated })
}

fn measured_shares(old: &ProcessRow, new: &ProcessRow) -> Option<Shares> {
    let [old, new] = [old, new].map(|row| {
        let time = row.time.clone().unwrap_or_default();
        let opencl = time.opencl_ns + time.device_wait_ns;
        [time.useful_ns, time.mpi_ns + time.mpi_wait_ns, time.openmp_ns + time.openmp_wait_ns, opencl]
    });
    shares(std::array::from_fn(|part| new[part].saturating_sub(old[part])), false)
}

fn state(status: &Status, definitions: &Definitions) -> String {
    let state = match status.sched {
        Sched::Unknown => return String::new(),
        Sched::Running | Sched::Interrupted(_) => return "running".into(),
        Sched::Runnable(_) => return "runnable".into(),
        Sched::Asleep => "asleep",
        Sched::Stalled => "stalled",
    };
    match definitions.functions[status.syscall].name.as_str() {
        "" => state.into(),
        syscall => format!("{state} in {syscall}"),
    }
}
