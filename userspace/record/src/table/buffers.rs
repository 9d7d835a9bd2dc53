//! Drains the buffers of the threads that have the inline library. On a large node, several shards share that work,
//! each with whole processes.

use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use memmap2::MmapRaw;
use rustix::fs::{SealFlags, fcntl_get_seals, fstat};
use weft_decode::{Blocks, Context, Drain, Output, Progress, Shared, Spent, TickClock};
use weft_proto::{Lane, Nanos, Outcome, State, schema};
use weft_wire::buffer::{self, ABANDONED, Corrupt, HEADER_BYTES, Header, Memory, Reader, SLOT_BYTES, SLOTS};
use weft_wire::handshake::{SPARE_RINGS, Unrecorded};

use super::Process;
use crate::procfs;
use crate::recording::Recording;

/// One shard serves about this many busy CPUs.
const CPUS_PER_SHARD: usize = 16;
/// A shard's thread is worth starting for this many blocks.
const BLOCKS_PER_SHARD: usize = 16;

/// One thread's buffer.
pub struct Buffer {
    blocks: Blocks,
    /// The thread's id in the recorder's namespace, once it has one.
    pub tid: Option<u32>,
    /// How many threads it has reported as unrecorded.
    unrecorded: u32,
    _memory: MmapRaw,
}

impl Buffer {
    /// Maps `file`, unless its owner could shrink it under the recorder, or its size is wrong.
    pub fn map(file: &OwnedFd, time: Nanos) -> Option<Self> {
        fcntl_get_seals(file).ok().filter(|seals| seals.contains(SealFlags::SHRINK))?;
        let size = usize::try_from(fstat(file).ok()?.st_size).ok()?;
        let slots =
            Some(size.checked_sub(HEADER_BYTES)? / SLOT_BYTES).filter(|slots| SLOTS.contains(slots))?;
        let mapping = memmap2::MmapOptions::new().len(buffer::size(slots)).map_raw(file).ok()?;
        // SAFETY: the mapping has this size, is sealed against shrinking, and is dropped after its reader.
        let memory = unsafe { Memory::new(NonNull::new(mapping.as_mut_ptr())?, slots) };
        Some(Self {
            blocks: Blocks::new(Reader::new(memory), time),
            tid: None,
            unrecorded: 0,
            _memory: mapping,
        })
    }

    pub fn header(&self) -> &Header {
        self.blocks.reader().header()
    }

    /// Tells the thread what to record, or that the recorder has left.
    pub fn order(&self, control: u32) {
        self.header().orders().control.store(control, Relaxed);
    }
}

/// How far to drain a process.
#[derive(Clone, Copy)]
pub enum Until {
    /// Each buffer as far as this.
    Each(Progress),
    /// This thread has exited at this time, and its buffer is done with.
    ThreadEnd(u32, Nanos),
}

type Trace<'a> = Mutex<(&'a mut Output, &'a mut Shared)>;

fn with_output<T>(trace: &Trace, work: impl FnOnce(&mut Output) -> T) -> T {
    work(trace.lock().unwrap_or_else(std::sync::PoisonError::into_inner).0)
}

impl Process {
    /// The id in the recorder's namespace of the thread that calls itself `own_tid`.
    fn translate(&mut self, own_tid: u32) -> u32 {
        let pid = self.about.pid;
        match *self.in_inner_namespace.get_or_insert_with(|| procfs::is_in_inner_namespace(pid)) {
            // A thread that has gone cannot be looked up, but may be the only one.
            true => procfs::translate_tid(pid, own_tid)
                .or(self.threads.keys().copied().find(|_| self.threads.len() == 1))
                .unwrap_or(own_tid),
            false => own_tid,
        }
    }

    /// Notes that the calls of the thread which calls itself `own_tid` are missing.
    pub fn note_unrecorded(&mut self, out: &mut Output, reason: Option<Unrecorded>, own_tid: u32) {
        let reason = match reason {
            Some(Unrecorded::Descriptors) => {
                "the process had no file descriptor to spare; raise `ulimit -n`".into()
            }
            Some(Unrecorded::FileSize) => {
                "its file size limit is below that of a buffer; raise `ulimit -f`".into()
            }
            Some(Unrecorded::Memory) => "the process had no memory to spare; raise `ulimit -v`".into(),
            Some(Unrecorded::Sandbox) => {
                format!("under seccomp, only {SPARE_RINGS} new threads get a buffer")
            }
            Some(Unrecorded::Socket) => "it could not reach the recorder's socket".into(),
            Some(Unrecorded::Wrappers) => "it has more functions, regions and tasks than weft has wrappers for".into(),
            Some(Unrecorded::ReadOnly) => "the system forbids changing a runtime's symbols; use `--probes uprobe`".into(),
            Some(Unrecorded::Bypassed) => {
                "a Fortran wrapper communicated without calling the C function of its name, so those calls are \
                 only counted; run without that tool".into()
            }
            Some(Unrecorded::SandboxedChild) => "a child that it forked under seccomp got no buffer; use `--probes uprobe`".into(),
            None => "its buffer could not be made or mapped".into(),
        };
        let tid = if own_tid == 0 { 0 } else { self.translate(own_tid) };
        self.note_missing_calls(out, tid, reason);
    }

    /// Lists the thread `tid`, or with 0 the process, among those whose calls are missing.
    pub fn note_missing_calls(&self, out: &mut Output, tid: u32, reason: String) {
        let (name, pid) = (&self.about.name, self.about.pid);
        let which = if tid == 0 { "" } else { "some threads of " };
        out.tell(format!("Library calls of {which}{name} (pid {pid}) are missing: {reason}."));
        out.has_unrecorded = true;
        out.writer.define(schema::Unrecorded { process: self.about.id, tid, reason });
    }

    /// Takes the word that other threads have left in `buffer`.
    fn read_mailbox(&mut self, buffer: &mut Buffer, trace: &Trace) {
        let count = buffer.header().unrecorded_count.load(Acquire).min(buffer::UNRECORDED as u32 + 1);
        let taken = buffer.unrecorded;
        buffer.unrecorded = count.max(taken);
        for index in taken..count {
            let entry = buffer
                .header()
                .unrecorded
                .get(index as usize)
                .and_then(|it| Unrecorded::unpack(it.load(Relaxed)));
            with_output(trace, |out| {
                self.note_unrecorded(out, entry.map(|it| it.0), entry.map_or(0, |it| it.1))
            });
        }
    }

    /// Finds the buffer's thread, if it has one yet.
    fn resolve(&mut self, buffer: &mut Buffer, trace: &Trace, clock: &TickClock) -> Option<u32> {
        if let Some(tid) = buffer.tid.filter(|tid| self.threads.contains_key(tid)) {
            return Some(tid);
        }
        let own_tid = Some(buffer.header().tid.load(Acquire)).filter(|tid| *tid != 0)?;
        let first = buffer.blocks.reader().block().ok().flatten().map_or(u64::MAX, |block| block.start);
        let (tid, time) = (*buffer.tid.insert(self.translate(own_tid)), clock.time(first.min(clock.now())));
        with_output(trace, |out| {
            if !self.threads.contains_key(&tid) {
                self.add_thread(out, tid, self.about.name.clone(), time, (State::Unknown, 0));
            }
            let thread = self.threads.get_mut(&tid)?;
            thread.calls.has_history = true;
            if thread.calls.is_in_earlier_call() {
                let cx = &mut Context { out, streams: &mut thread.streams, clock, lane: Lane::Uprobe };
                self.calls.close_down_to(0, &mut thread.calls, cx, time, Outcome::Unseen);
            }
            Some(tid)
        })
    }

    /// Returns whether the buffer is still in use.
    fn drain_buffer(&mut self, buffer: &mut Buffer, trace: &Trace, clock: &TickClock, until: Until) -> bool {
        if matches!((until, buffer.tid), (Until::ThreadEnd(ended, _), Some(tid)) if tid != ended) {
            return true;
        }
        let (now, is_closed) = (clock.time(clock.now()), buffer.header().closed.load(Acquire) != 0);
        let tid = self.resolve(buffer, trace, clock);
        let progress = match until {
            Until::ThreadEnd(ended, time) if tid == Some(ended) => Progress::End(time),
            Until::ThreadEnd(..) => return true,
            Until::Each(progress) => progress,
        };
        let has_ended = is_closed && buffer.blocks.has_caught_up(clock.now());
        let progress =
            if has_ended && !matches!(progress, Progress::End(_)) { Progress::End(now) } else { progress };
        self.read_mailbox(buffer, trace);
        if let Some(thread) = tid.and_then(|tid| self.threads.get_mut(&tid)) {
            let drain = &mut Drain { trace, process: &mut self.calls, streams: &mut thread.streams, clock };
            match buffer.blocks.drain(drain, progress) {
                Ok(Spent(spent)) => thread.unbilled += spent,
                Err(Corrupt) => {
                    buffer.order(ABANDONED);
                    let text = format!(
                        "{} overwrote weft's ring, so its later calls are not recorded.",
                        self.about.name
                    );
                    return with_output(trace, |out| {
                        Context { out, streams: &mut thread.streams, clock, lane: Lane::Inline }
                            .lose(now, now, 1);
                        out.notice(thread.streams.process, text);
                        false
                    });
                }
            }
        }
        !matches!(progress, Progress::End(_))
    }

    fn drain_with(&mut self, trace: &Trace, clock: &TickClock, until: Until) {
        let mut buffers = std::mem::take(&mut self.buffers);
        buffers.retain_mut(|buffer| self.drain_buffer(buffer, trace, clock, until));
        self.buffers = buffers;
    }

    /// Drains its buffers.
    pub fn drain(&mut self, Recording { out, shared, clock, .. }: &mut Recording, until: Until) {
        self.drain_with(&Mutex::new((out, shared)), clock, until);
    }

    fn waiting_blocks(&self) -> usize {
        self.buffers.iter().map(|buffer| buffer.blocks.reader().waiting().saturating_sub(1)).sum()
    }
}

/// The threads that drain buffers.
pub struct Shards(usize);

impl Shards {
    /// As many as a node of `cpus` calls for, or as `WEFT_SHARDS` says.
    pub fn new(cpus: usize) -> Self {
        let chosen = std::env::var("WEFT_SHARDS").ok().and_then(|count| count.parse().ok());
        Self(chosen.unwrap_or(cpus.div_ceil(CPUS_PER_SHARD)).max(1))
    }

    /// Drains every process's buffers.
    pub fn drain<'a>(
        &self,
        recording: &mut Recording,
        processes: impl Iterator<Item = &'a mut Process>,
        progress: Progress,
    ) {
        let processes: Vec<_> = processes.filter(|process| !process.buffers.is_empty()).collect();
        let blocks: usize = processes.iter().map(|process| process.waiting_blocks()).sum();
        let count = self.0.min(processes.len()).min(blocks / BLOCKS_PER_SHARD + 1);
        let (trace, clock) = (Mutex::new((&mut recording.out, &mut recording.shared)), &recording.clock);
        let processes = Mutex::new(processes);
        let shard = || {
            while let Some(process) = processes.lock().ok().and_then(|mut processes| processes.pop()) {
                process.drain_with(&trace, clock, Until::Each(progress));
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..count {
                tracing::trace!(blocks, "starting a shard");
                // If it cannot start, the others do its share.
                let _ = std::thread::Builder::new().name("weft-shard".into()).spawn_scoped(scope, shard);
            }
            shard();
        });
    }
}
