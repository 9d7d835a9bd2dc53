//! Writes ranges into the thread's log: those that nest as calls, and the others when they end.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use weft_wire::log::Log;
use weft_wire::note::{Note, Slice, Template};
use weft_wire::raw;

use super::names::{Name, PLACES};
use crate::call::on_thread;
use crate::cells::Cells;
use crate::session::now;
use crate::thread::Thread;

/// Deeper ranges are only counted as marks, so that one that is never popped leaves the log room for calls.
const MAX_DEPTH: usize = 64;
/// What NVTX returns for a level that no tool keeps.
const UNTRACKED: i32 = -2;
const NAME_BITS: u32 = 16;
const NO_PATH: u16 = u16::MAX;

/// The id and the start of the latest ranges that need not nest. An id is a serial number above a name.
static STARTED: [[AtomicU64; 2]; 1 << 14] = [const { [AtomicU64::new(0), AtomicU64::new(0)] }; 1 << 14];
static SERIAL: AtomicU64 = AtomicU64::new(1);

pub struct Local {
    /// The domain of each pushed range, and the stack pointer by which the log knows it.
    pushed: [(usize, u64); MAX_DEPTH],
    depth: usize,
    /// How many more are pushed.
    excess: usize,
    entries: Cells<0, 32>,
    spans: Cells<1, 4>,
    told: Told,
}

/// A bit for each name that the recorder has, and the log's losses as of those.
struct Told([u64; PLACES / 64 + 1], u32);

impl Default for Local {
    fn default() -> Self {
        let (depth, excess, entries, spans) = Default::default();
        Self { pushed: [(0, 0); MAX_DEPTH], depth, excess, entries, spans, told: Told([0; _], 0) }
    }
}

impl Told {
    fn tell(&mut self, log: &mut Log, name: Name, time: u64) {
        if self.1 != log.losses() {
            *self = Self([0; _], log.losses());
        }
        let (word, bit) = (&mut self.0[usize::from(name.0) / 64], 1 << (name.0 % 64));
        if *word & bit == 0 {
            *word |= bit;
            let (mut words, bytes) = ([0; 64], name.text().as_bytes());
            raw::as_bytes_mut(&mut words).iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
            log.note(
                time,
                Note::RangeName { function: name.function(), text: &words[..bytes.len().div_ceil(8)] },
            );
        }
    }
}

/// Writes a range that has ended, and began at `start` unless it has no length.
fn write_span(Thread { log, nvtx, polls, .. }: &mut Thread, name: Name, start: Option<u64>) {
    let (function, time) = (name.function(), now());
    polls.flush(log);
    log.event(nvtx.spans.get(function.into()), time, [time.saturating_sub(start.unwrap_or(time))], |log| {
        nvtx.told.tell(log, name, time);
        Template::Range { function }
    });
    log.publish();
}

pub fn mark(name: Name) {
    on_thread(|thread| {
        write_span(thread, name, None);
        Some(())
    });
}

pub fn start(name: Name) -> u64 {
    let serial = SERIAL.fetch_add(1, Relaxed);
    let (id, [own_id, start]) =
        (serial << NAME_BITS | u64::from(name.0), &STARTED[serial as usize % STARTED.len()]);
    start.store(now(), Relaxed);
    own_id.store(id, Release);
    id
}

pub fn end(id: u64) {
    let [own_id, start] = &STARTED[(id >> NAME_BITS) as usize % STARTED.len()];
    // Of one that too many others have outlived, only the end is known.
    let start = (own_id.load(Acquire) == id).then(|| start.load(Relaxed));
    on_thread(|thread| {
        (id != 0).then(|| write_span(thread, Name::of_handle(usize::from(id as u16) + 1), start))
    });
}

fn level(nvtx: &Local, domain: usize) -> i32 {
    (nvtx.pushed.iter().take(nvtx.depth).filter(|range| range.0 == domain).count() + nvtx.excess) as i32
}

/// Returns its level in `domain`.
pub fn push(domain: usize, name: Name) -> i32 {
    let push = |thread: &mut Thread| {
        let (function, time, level) = (name.function(), now(), level(&thread.nvtx, domain));
        thread.polls.flush(&mut thread.log);
        if thread.nvtx.depth == MAX_DEPTH || !thread.log.prepare(&raw const time as u64, time) {
            write_span(thread, name, None);
            thread.nvtx.excess += 1;
            return Some(level);
        }
        let Thread { log, nvtx, .. } = thread;
        let sp = log.outermost_sp();
        log.event(nvtx.entries.get(function.into()), time, [], |log| {
            nvtx.told.tell(log, name, time);
            Template::Enter { function, path: NO_PATH }
        });
        log.opened(sp, Slice::Call { function });
        log.publish();
        // Those that a call around them has ended may have had this stack pointer.
        nvtx.pushed.iter_mut().take(nvtx.depth).filter(|range| range.1 <= sp).for_each(|range| range.1 = 0);
        nvtx.pushed[nvtx.depth] = (domain, sp);
        nvtx.depth += 1;
        Some(level)
    };
    on_thread(push).unwrap_or(UNTRACKED)
}

/// Returns the level of the range that has ended.
pub fn pop(domain: usize) -> i32 {
    let pop = |Thread { log, nvtx, polls, .. }: &mut Thread| {
        if nvtx.excess > 0 {
            nvtx.excess -= 1;
            return Some(level(nvtx, domain));
        }
        let Some(index) = nvtx.pushed[..nvtx.depth].iter().rposition(|range| range.0 == domain) else {
            return Some(-1);
        };
        let (sp, time) = (nvtx.pushed[index].1, now());
        nvtx.pushed.copy_within(index + 1..nvtx.depth, index);
        nvtx.depth -= 1;
        polls.flush(log);
        if log.return_to(sp, time) {
            log.end(time, 0);
            log.publish();
        }
        Some(level(nvtx, domain))
    };
    on_thread(pop).unwrap_or(UNTRACKED)
}
