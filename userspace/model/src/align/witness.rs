//! Reads one file for the moments that bear on another host's clock.
//!
//! A channel's n-th receive to end cannot end before its n-th send begins. That stays true when receives go
//! unseen, but not sends, so a process's sends and collectives count only as long as its record is whole.

use rustc_hash::FxHashMap;
use weft_proto::*;

/// A job, a sender, a receiver, a communicator and a tag.
pub(super) type ChannelKey = (u32, u32, u32, CommId, i32);
/// A job, a communicator, and a collective's number on it.
pub(super) type CollectiveKey = (u32, CommId, u64);

pub(super) enum Fact {
    /// A send to another host begins, or a receive from one ends.
    End { channel: ChannelKey, sends: bool, time: Nanos },
    /// A member has left a collective. `entry` is there if others need it, and `exit` if it needs them.
    Part { key: CollectiveKey, entry: Option<Nanos>, exit: Option<Nanos> },
}

#[derive(Clone, Copy)]
struct Rank {
    job: u32,
    rank: u32,
    file: usize,
    /// Until when it is known to have lost no event.
    whole_until: Nanos,
    uprobes: bool,
}

/// The collective that a thread is in.
struct Part {
    key: CollectiveKey,
    entry: Option<Nanos>,
    needs_others: bool,
}

struct Thread {
    process: ProcessId,
    call: FunctionId,
    part: Option<Part>,
}

/// Where each rank is.
pub(super) struct Roster {
    ranks: Vec<Option<Rank>>,
    files: FxHashMap<(u32, u32), usize>,
}

impl Roster {
    pub fn of(trace: &Trace) -> Self {
        let ranks = ranks(trace);
        let files = ranks.iter().flatten().map(|rank| ((rank.job, rank.rank), rank.file)).collect();
        Self { ranks, files }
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
        function.api() == Api::Mpi && function.role() != Role::Poll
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

pub(super) struct Witness<'a> {
    events: Events<'a>,
    /// How far it has read. `None` at the file's end.
    pub reached: Option<Nanos>,
    pub facts: Vec<Fact>,
    definitions: &'a Definitions,
    roster: &'a Roster,
    ranks: FxHashMap<ProcessId, Rank>,
    threads: FxHashMap<ThreadId, Thread>,
    posted: FxHashMap<(ProcessId, RequestId, ThreadId), CommId>,
    sequences: FxHashMap<(ProcessId, CommId), u64>,
}

impl<'a> Witness<'a> {
    pub fn new(file: usize, events: Events<'a>, roster: &'a Roster, definitions: &'a Definitions) -> Self {
        let own =
            |(id, rank): (u32, &Option<Rank>)| Some((ProcessId(id), rank.filter(|it| it.file == file)?));
        let ranks = (0..).zip(&roster.ranks).filter_map(own).collect();
        let (facts, threads, posted, sequences) = Default::default();
        Self { events, reached: Some(0), facts, definitions, roster, ranks, threads, posted, sequences }
    }

    /// Reads `count` more events.
    pub fn read(&mut self, count: usize) {
        for _ in 0..count {
            let event = self.events.next();
            self.reached = event.map(|event| event.time);
            let Some(event) = event else { return };
            self.event(&event);
        }
    }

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
                let Part { key, entry, needs_others } = thread.part.take_if(|_| function == thread.call)?;
                let exit = (result == 0 && outcome == Outcome::Returned && needs_others).then_some(time);
                self.facts.push(Fact::Part { key, entry, exit });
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
                    let key = (me.job, comm, *sequence);
                    thread.part = Some(Part { key, entry: needed.then_some(time), needs_others });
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
        let is_remote =
            |peer: &u32| self.roster.files.get(&(me.job, *peer)).is_some_and(|&file| file != me.file);
        let peer = peer.known().filter(is_remote)?;
        let (from, to) = if sends { (me.rank, peer) } else { (peer, me.rank) };
        self.facts.push(Fact::End { channel: (me.job, from, to, comm, tag), sends, time });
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
