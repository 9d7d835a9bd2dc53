//! Decodes the records that the inline library sends as a number, having sent them whole before.
//!
//! Most calls leave nothing behind in the decoder, so the same call makes the same events each time. Those
//! are kept from one decoding, and then only written again.

use weft_apis::{Arg, BODY, Function, MpiOp, OmpOp, Op};
use weft_ebpf_probes::layout::{ENTER, EXIT, MAX_NUMBERED_WORDS, NUMBERS};
use weft_ebpf_probes::raw::{Head, Record, Repeat};
use weft_proto::{Entry, Kind, Outcome, Phrase, StreamKind};

use super::{Context, ProcessCalls, Shared, ThreadCalls};

#[derive(Default)]
struct Numbered {
    head: Head,
    body: Vec<u64>,
    /// Tells it from the other records that have had its number.
    serial: u64,
    /// On an exit, what is known of its whole call.
    call: Known,
}

#[derive(Default)]
struct Known {
    /// The serial of its entry, or 0.
    entry: u64,
    /// [`ProcessCalls::changes`] when it was decoded.
    changes: u64,
    /// Its stack pointer. For a call that must be decoded each time, the highest that there is.
    sp: u64,
    phrases: [Phrase; 2],
}

/// One ring's numbered records.
#[derive(Default)]
pub struct Repeats {
    numbered: Vec<Option<Box<Numbered>>>,
    last_serial: u64,
    /// The time of the last of them.
    numbered_at: u64,
}

/// Whether decoding a call changes nothing that a later one depends on, or only does so the first time.
fn leaves_nothing(row: &Function) -> bool {
    use MpiOp::*;
    let makes = |arg| row.position(arg).is_some();
    match row.op {
        Op::Mpi(Plain | Rank | Size | Transfer | Probe | Collective(_) | OneSided | File) => {
            !makes(Arg::NewRequest) && !makes(Arg::NewHandle)
        }
        Op::OpenMp(
            OmpOp::Barrier | OmpOp::Acquire(_) | OmpOp::Release(_) | OmpOp::TaskWait | OmpOp::Share,
        ) => true,
        Op::OpenCl(_) => true,
        Op::Mpi(_) | Op::OpenMp(_) => false,
    }
}

impl Repeats {
    /// The time on the lane's clock of the record that `words` starts with.
    #[inline(always)]
    pub fn time(&self, words: &[u64]) -> Option<u64> {
        match Repeat::parse(*words.first()?) {
            Some(repeat) => Some(repeat.time(self.numbered_at)),
            None => words.get(1).copied(),
        }
    }

    /// The length of the record that `words` starts with, and that record or the one that it repeats.
    #[inline(always)]
    pub fn parse<'a>(&'a mut self, words: &'a [u64]) -> Option<(usize, Record<'a>)> {
        if let Some(repeat) = Repeat::parse(*words.first()?) {
            return Some((1, self.expand(repeat)?.0));
        }
        let record = Record::parse(words)?;
        if (1..=NUMBERS).contains(&record.head.cpu.into()) && matches!(record.head.kind, ENTER | EXIT) {
            self.keep(&record);
        }
        Some((record.head.words.into(), record))
    }

    #[inline(always)]
    fn expand(&self, repeat: Repeat) -> Option<(Record<'_>, u64)> {
        let known = self.numbered.get(repeat.number())?.as_ref()?;
        Some((
            Record { head: known.head, time: repeat.time(self.numbered_at), body: &known.body },
            known.serial,
        ))
    }

    fn keep(&mut self, record: &Record) {
        self.numbered.resize_with(NUMBERS, || None);
        let known = self.numbered[usize::from(record.head.cpu) - 1].get_or_insert_default();
        (self.last_serial, self.numbered_at) = (self.last_serial + 1, record.time);
        (known.head, known.serial, known.call.entry) = (record.head, self.last_serial, 0);
        known.body.clear();
        known.body.extend(record.body.iter().take(MAX_NUMBERED_WORDS));
    }

    /// Writes the repeated calls that `words` starts with, as far as they end by `limit` on the lane's clock.
    /// Returns how many words that was.
    #[inline(always)]
    pub fn replay(
        &mut self,
        calls: &mut ProcessCalls,
        shared: &mut Shared,
        thread: &mut ThreadCalls,
        cx: &mut Context,
        words: &[u64],
        limit: u64,
    ) -> usize {
        let mut done = 0;
        // A call that is no deeper than the open one ends it, or is part of it.
        let outer_sp = thread.open.last().map_or(u64::MAX, |open| open.sp);
        let changes = calls.changes();
        let mut stream = None;
        for &[entry, exit] in words.as_chunks().0 {
            let (Some(entry), Some(exit)) = (Repeat::parse(entry), Repeat::parse(exit)) else { break };
            let [entered, left] = [entry, exit].map(|repeat| repeat.time(self.numbered_at));
            let Some(Some(first)) = self.numbered.get(entry.number()).filter(|_| left <= limit) else {
                break;
            };
            let serial = first.serial;
            let Some(Some(last)) = self.numbered.get_mut(exit.number()) else { break };
            let call = &mut last.call;
            if (call.entry, call.changes) != (serial, changes) {
                return done + self.learn(calls, shared, thread, cx, [entry, exit]).map_or(0, |()| 2);
            }
            if call.sp >= outer_sp {
                break;
            }
            let stream = *stream.get_or_insert_with(|| cx.streams.get(cx.out, StreamKind::Calls));
            cx.out.writer.say(stream, cx.clock.time(entered), &mut call.phrases[0]);
            cx.out.writer.say(stream, cx.clock.time(left), &mut call.phrases[1]);
            cx.out.calls = cx.out.calls.saturating_add(1);
            done += 2;
        }
        done
    }

    /// Decodes two records, and keeps their events. Does nothing unless they are one call that can be replayed.
    #[inline(never)]
    fn learn(
        &mut self,
        calls: &mut ProcessCalls,
        shared: &mut Shared,
        thread: &mut ThreadCalls,
        cx: &mut Context,
        repeats: [Repeat; 2],
    ) -> Option<()> {
        let ((entry, serial), (exit, _)) = (self.expand(repeats[0])?, self.expand(repeats[1])?);
        let (function, sp) = (entry.head.function, entry.word(0));
        let is_one_call = (entry.head.kind, exit.head.kind, exit.head.function, exit.word(0))
            == (ENTER, EXIT, function, sp);
        let can_replay = is_one_call
            && function != BODY
            && super::row(function).is_some_and(leaves_nothing)
            && !calls.sites.find(&mut shared.code, cx.out, entry.word(1), sp).in_wrapper;
        let mut known = Known { entry: serial, changes: calls.changes(), sp: u64::MAX, ..Known::default() };
        if can_replay {
            thread.open.last().is_none_or(|open| open.sp > sp).then_some(())?;
            let [first, last] = [entry, exit].map(|record| {
                cx.streams.overheard = Some(Vec::new());
                calls.decode(shared, thread, cx, cx.clock.time(record.time), &record);
                cx.streams.overheard.take().unwrap_or_default()
            });
            match (first.first(), last.last()) {
                (
                    Some(Kind::Enter { entry: Entry::PathInferred, .. }),
                    Some(Kind::Exit { outcome: Outcome::Returned, .. }),
                ) => {
                    (known.sp, known.phrases) = (sp, [first, last].map(|kinds| Phrase::new(&kinds)));
                }
                _ => known.entry = 0,
            }
        }
        self.numbered[repeats[1].number()].as_mut()?.call = known;
        can_replay.then_some(())
    }
}
