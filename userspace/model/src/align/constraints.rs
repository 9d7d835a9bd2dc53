//! Finds the events of one file that constrain its clock against another host's.
//!
//! A channel's n-th receive to end cannot end before its n-th send begins. That stays true when receives go
//! unseen, but not sends, so a process's sends and collectives count only as long as its record is whole.

use rustc_hash::FxHashMap;
use weft_proto::varint::{Encoder, Input, Output};
use weft_proto::*;

/// A step of a rank's that must precede or follow a step on another host.
#[derive(Clone, Copy)]
pub(super) enum Constraint {
    /// A send to another host begins, or a receive from one ends.
    Message { process: ProcessId, comm: CommId, peer: u32, tag: i32, sends: bool, time: Nanos },
    /// A member has left the collective `number`. `entry` is there if others need it, and `exit` if it needs them.
    Collective { process: ProcessId, comm: CommId, number: u64, entry: Option<Nanos>, exit: Option<Nanos> },
}

impl Constraint {
    fn write(self, out: &mut Output) {
        match self {
            Self::Message { process, comm, peer, tag, sends, time } => {
                [sends.into(), process.0, comm.0, peer].into_iter().for_each(|field| out.put(field));
                out.put_signed(tag);
                out.put_time(time);
            }
            Self::Collective { process, comm, number, entry, exit } => {
                let head = 4 | u32::from(entry.is_some()) | u32::from(exit.is_some()) << 1;
                [head, process.0, comm.0].into_iter().for_each(|field| out.put(field));
                out.put(number);
                entry.into_iter().chain(exit).for_each(|time| out.put_time(time));
            }
        }
    }

    /// Reads what [`ClockConstraints::take_block`] gave for a file alone.
    pub fn read(input: &mut Input, ids: &Translation, shift: &ClockShift) -> Self {
        let (head, process, comm) = (input.number(), ids.id(input.id()), ids.id(input.id()));
        if head & 4 == 0 {
            let (peer, tag) = (input.id(), input.signed() as i32);
            return Self::Message {
                process,
                comm,
                peer,
                tag,
                sends: head == 1,
                time: shift.apply(input.time()),
            };
        }
        let number = input.number();
        let [entry, exit] = [1, 2].map(|bit| (head & bit != 0).then(|| shift.apply(input.time())));
        Self::Collective { process, comm, number, entry, exit }
    }

    pub fn time(&self) -> Option<Nanos> {
        match *self {
            Self::Message { time, .. } => Some(time),
            Self::Collective { entry, exit, .. } => exit.or(entry),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Rank {
    pub job: u32,
    pub rank: u32,
    pub file: usize,
    /// Until when it is known to have lost no event.
    whole_until: Nanos,
    uprobes: bool,
}

/// The collective that a thread is in.
struct Part {
    comm: CommId,
    number: u64,
    entry: Option<Nanos>,
    needs_others: bool,
}

struct Thread {
    process: ProcessId,
    call: FunctionId,
    part: Option<Part>,
}

/// Which file holds each rank.
pub struct RankFiles {
    ranks: Vec<Option<Rank>>,
    files: FxHashMap<(u32, u32), usize>,
}

impl RankFiles {
    /// Those of `trace`.
    pub fn of(trace: &Trace) -> Self {
        let ranks = ranks(trace);
        let files = ranks.iter().flatten().map(|rank| ((rank.job, rank.rank), rank.file)).collect();
        Self { ranks, files }
    }

    pub(super) fn rank(&self, process: ProcessId) -> Option<&Rank> {
        self.ranks.get(process.index())?.as_ref()
    }

    /// The index of the file that holds the rank `peer` of `job`.
    pub(super) fn file(&self, job: u32, peer: u32) -> Option<usize> {
        self.files.get(&(job, peer)).copied()
    }
}

/// What is needed of each process that is a rank.
fn ranks(trace: &Trace) -> Vec<Option<Rank>> {
    let definitions = trace.definitions();
    let files: FxHashMap<_, _> =
        trace.files().iter().enumerate().map(|(index, file)| (file.host, index)).collect();
    let mut jobs = FxHashMap::default();
    let mut ranks = vec![None; definitions.processes.bound()];
    for (id, process) in definitions.processes.iter() {
        let (Some(rank), Some(&file)) = (process.rank, files.get(&process.host_id())) else { continue };
        let count = jobs.len() as u32;
        let job = *jobs.entry(&process.job).or_insert(count);
        let late =
            process.joined_late || trace.files()[file].ending.is_some_and(|end| end.events_from_ns != 0);
        let whole_until = if late { 0 } else { Nanos::MAX };
        ranks[id.index()] =
            Some(Rank { job, rank, file, whole_until, uprobes: process.lane() == Lane::Uprobe });
    }
    let may_send = |&function: &u32| {
        let function = &definitions.functions[FunctionId(function)];
        function.api().passes_messages() && function.role() != Role::Poll
    };
    for thinning in
        definitions.thinnings.iter().filter(|it| it.functions.is_empty() || it.functions.iter().any(may_send))
    {
        let index = thinning.process_id().index();
        let hit = if index == 0 { &mut ranks[..] } else { &mut ranks[index..=index] };
        for rank in hit.iter_mut().flatten() {
            let host = trace.files()[rank.file].host;
            if index != 0 || host == thinning.host_id() {
                rank.whole_until = rank.whole_until.min(definitions.shift(host).apply(thinning.from_ns));
            }
        }
    }
    ranks
}

/// Follows the events of one file, or of some of its processes.
pub struct ClockConstraints<'a> {
    pub(super) found: Vec<Constraint>,
    definitions: &'a Definitions,
    rank_files: &'a RankFiles,
    ranks: FxHashMap<ProcessId, Rank>,
    threads: FxHashMap<ThreadId, Thread>,
    posted: FxHashMap<(ProcessId, RequestId, ThreadId), CommId>,
    sequences: FxHashMap<(ProcessId, CommId), u64>,
}

impl<'a> ClockConstraints<'a> {
    /// For the file with the index `file`.
    pub fn new(file: usize, rank_files: &'a RankFiles, definitions: &'a Definitions) -> Self {
        let own =
            |(id, rank): (u32, &Option<Rank>)| Some((ProcessId(id), rank.filter(|it| it.file == file)?));
        let ranks = (0..).zip(&rank_files.ranks).filter_map(own).collect();
        let (found, threads, posted, sequences) = Default::default();
        Self { found, definitions, rank_files, ranks, threads, posted, sequences }
    }

    /// Takes the next event.
    #[inline]
    pub fn push(&mut self, event: &Event) {
        self.event(event);
    }

    /// How many constraints it holds.
    #[inline]
    pub fn count(&self) -> usize {
        self.found.len()
    }

    /// Takes those out, as one block for [`super::align_by_logs`].
    pub fn take_block(&mut self) -> Encoder {
        let mut out = Encoder::default();
        self.found.drain(..).for_each(|constraint| constraint.write(&mut out.output()));
        out
    }

    #[inline]
    fn event(&mut self, event: &Event) -> Option<()> {
        let (definitions, time) = (self.definitions, event.time);
        if let (Kind::Lost { .. }, false) = (event.kind, event.thread.is_some()) {
            self.ranks.values_mut().filter(|rank| rank.uprobes).for_each(|rank| rank.whole_until = 0);
        }
        let new =
            || Thread { process: definitions.process_of(event.thread), call: FunctionId::NONE, part: None };
        let thread = self.threads.entry(event.thread).or_insert_with(new);
        match event.kind {
            Kind::Enter { function, .. } => thread.call = function,
            Kind::Exit { function, result, outcome } => {
                let Part { comm, number, entry, needs_others } =
                    thread.part.take_if(|_| function == thread.call)?;
                let exit = (result == 0 && outcome == Outcome::Returned && needs_others).then_some(time);
                self.found.push(Constraint::Collective {
                    process: thread.process,
                    comm,
                    number,
                    entry,
                    exit,
                });
            }
            Kind::Collective { comm, root, sent, received, .. } => {
                let me = self.ranks.get(&thread.process).filter(|me| time < me.whole_until)?;
                let sequence = self.sequences.entry((thread.process, comm)).or_default();
                *sequence += 1;
                let data = [sent, received].iter().any(|bytes| bytes.known() > Some(0));
                let name = &definitions.functions[thread.call].name;
                let (needed, needs_others) = needs(name, root.known() == Some(me.rank), data)?;
                let communicator = &definitions.communicators[comm];
                if comm.is_some() && !communicator.ambiguous && communicator.remote.is_empty() {
                    thread.part =
                        Some(Part { comm, number: *sequence, entry: needed.then_some(time), needs_others });
                }
            }
            _ => {
                let process = thread.process;
                self.message(event, process);
            }
        }
        Some(())
    }

    fn message(&mut self, event: &Event, process: ProcessId) -> Option<()> {
        let (me, time) = (self.ranks.get_mut(&process)?, event.time);
        // A blocking receive has no request, and several threads may be in one.
        let owner = |request: RequestId| {
            (process, request, if request.is_some() { ThreadId::NONE } else { event.thread })
        };
        let mut end = None;
        match event.kind {
            Kind::Lost { .. } => me.whole_until = 0,
            // A send to no known rank is missing from whichever channel it belongs to.
            Kind::Send { peer, tag, .. } if peer.known().is_none() || tag == ANY_TAG => me.whole_until = 0,
            Kind::Send { comm, peer, tag, .. } if time < me.whole_until => {
                end = Some((true, peer, comm, tag))
            }
            Kind::Post { comm, request, .. } => _ = self.posted.insert(owner(request), comm),
            Kind::Dropped { request, .. } => _ = self.posted.remove(&owner(request)),
            Kind::Received { request, peer, tag, .. } => {
                let comm = self.posted.remove(&owner(request)).filter(|_| tag != ANY_TAG);
                end = comm.map(|comm| (false, peer, comm, tag));
            }
            _ => {}
        }
        let (sends, peer, comm, tag) = end?;
        let peer = peer.known().filter(|&peer| self.rank_files.file(me.job, peer) != Some(me.file))?;
        self.found.push(Constraint::Message { process, comm, peer, tag, sends, time });
        Some(())
    }
}

/// Whether a collective's other members need this one's entry, and whether it needs theirs. Any other
/// collective, and these with no data, may return before the others arrive.
fn needs(function: &str, is_root: bool, has_data: bool) -> Option<(bool, bool)> {
    match function {
        "MPI_Barrier" => Some((true, true)),
        "MPI_Allreduce" | "MPI_Allgather" | "MPI_Alltoall" if has_data => Some((true, true)),
        "MPI_Bcast" if has_data => Some((is_root, !is_root)),
        "MPI_Reduce" | "MPI_Gather" if has_data => Some((!is_root, is_root)),
        _ => None,
    }
}
