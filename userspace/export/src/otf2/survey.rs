//! What must be known before the first event is written.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use weft_model::{Command, Message, Model, Observer, Point};
use weft_proto::*;

/// A received message's sender, tag and size.
pub(super) type Status = (WorldRank, i32, Bytes);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Run {
    pub start: Nanos,
    pub end: Nanos,
    pub kind: CommandKind,
    pub name: NameId,
    /// The function that enqueued it.
    pub function: FunctionId,
}

#[derive(Default)]
pub(super) struct Survey {
    /// The processes that made calls and are no launchers, ranks first and in order, each with those of its threads that did.
    pub processes: Vec<(ProcessId, Vec<ThreadId>)>,
    /// The threads of each distinct team, its master first.
    pub teams: Vec<Vec<ThreadId>>,
    /// Each instance of a region's place in `teams`.
    pub instances: FxHashMap<(ProcessId, TeamId), u32>,
    pub commands: BTreeMap<QueueId, Vec<Run>>,
    pub untimed: u64,
    /// The sender, tag and size that the model inferred, by the call that posted the receive.
    pub inferred: FxHashMap<(ThreadId, Nanos), Vec<Status>>,
    /// The processes that have completed a receive whose status was not seen.
    vague: FxHashSet<ProcessId>,
    team_places: FxHashMap<Vec<ThreadId>, u32>,
}

impl Survey {
    pub fn of(trace: &Trace) -> Self {
        let definitions = trace.definitions();
        let (mut survey, mut model) = (Self::default(), Model::for_trace(trace));
        let mut called = vec![false; definitions.threads.bound()];
        let mut forming = FxHashMap::<_, Vec<ThreadId>>::default();
        for event in trace.events() {
            let process = definitions.process_of(event.thread);
            match event.kind {
                _ if definitions.is_counted_syscall(&event.kind) => {}
                Kind::Enter { .. } | Kind::Polls { .. } | Kind::TaskBegin { .. } => {
                    called[event.thread.index()] = true
                }
                Kind::Fork { team, .. } => _ = forming.insert((process, team), vec![event.thread]),
                Kind::WorkBegin { team, .. } => {
                    called[event.thread.index()] = true;
                    forming.entry((process, team)).and_modify(|members| members.push(event.thread));
                }
                Kind::Received { peer, tag, bytes, .. } if !is_whole(peer, tag, bytes) => {
                    _ = survey.vague.insert(process)
                }
                _ => {}
            }
            model.push(&event, definitions, &mut survey);
        }
        model.finish(trace.span().1, definitions, &mut survey);
        called[0] = false;

        let mut forming: Vec<_> = forming.into_iter().collect();
        forming.sort_unstable();
        for (instance, mut members) in forming {
            let master = members[0];
            members.retain(|thread| called[thread.index()]);
            members.sort_unstable_by_key(|&thread| (thread != master, thread));
            members.dedup();
            let place = *survey.team_places.entry(members).or_insert_with_key(|members| {
                survey.teams.push(members.clone());
                survey.teams.len() as u32 - 1
            });
            survey.instances.insert(instance, place);
        }
        let (mut processes, launchers) = (BTreeMap::<_, Vec<_>>::new(), survey.launchers(definitions));
        let is_kept = |id: ThreadId| called[id.index()] && !launchers.contains(&definitions.process_of(id));
        for (id, thread) in definitions.threads.iter().filter(|(id, _)| is_kept(*id)) {
            let process = &definitions.processes[thread.process_id()];
            let threads = processes
                .entry((process.rank.is_none(), &process.job, process.rank, thread.process_id()))
                .or_default();
            threads.insert(if thread.tid == process.pid { 0 } else { threads.len() }, id);
        }
        survey.processes = processes.into_iter().map(|((.., process), threads)| (process, threads)).collect();
        survey
    }

    /// The ancestors of ranks that do no parallel work. `mpirun` calls OpenCL only to list the devices.
    fn launchers(&self, definitions: &Definitions) -> FxHashSet<ProcessId> {
        let (processes, mut ancestors) = (&definitions.processes, FxHashSet::default());
        for (_, rank) in processes.iter().filter(|(_, process)| process.rank.is_some()) {
            let mut parent = ProcessId(rank.parent);
            while parent.is_some() && processes[parent].rank.is_none() && ancestors.insert(parent) {
                parent = ProcessId(processes[parent].parent);
            }
        }
        let with_commands = self.commands.keys().map(|&queue| definitions.queues[queue].process_id());
        let with_teams = self.instances.keys().map(|(process, _)| *process);
        with_commands.chain(with_teams).for_each(|process| _ = ancestors.remove(&process));
        ancestors
    }
}

/// Whether a receive's own event says all that OTF2 needs.
pub(super) fn is_whole(peer: WorldRank, tag: i32, bytes: Bytes) -> bool {
    peer.known().is_some() && tag != ANY_TAG && bytes.known().is_some()
}

impl Observer for Survey {
    fn message(&mut self, message: &Message, definitions: &Definitions) {
        let Some(Point { thread, time }) = message.post.map(|post| post.point()) else { return };
        if self.vague.contains(&definitions.process_of(thread))
            && is_whole(message.from, message.tag, message.bytes)
        {
            self.inferred.entry((thread, time)).or_default().push((message.from, message.tag, message.bytes));
        }
    }

    fn command(&mut self, command: &Command, _: &Definitions) {
        match command.run.filter(|run| run.timing != Timing::Bound) {
            Some(run) => {
                let (kind, name, function) = (command.kind, command.name, command.origin.function);
                let run = Run { start: run.start, end: run.end, kind, name, function };
                self.commands.entry(command.queue).or_default().push(run);
            }
            None => self.untimed += 1,
        }
    }
}
