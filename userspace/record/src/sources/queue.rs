//! Puts the kernel's records from all CPUs and sources into time order.
//!
//! Each is a word of pid << 32 | tid, then a raw record. The kinds below exist only inside the recorder.

use weft_proto::Nanos;
use weft_wire::raw::{Head, Record};

/// Code was mapped: start, end, file offset, device, inode, then the path.
pub const MAP: u8 = 64;
/// The inline library sent the message with this number.
pub const MESSAGE: u8 = 65;
/// The thread went on a CPU. Without BPF, that is all that is known of a switch.
pub const SWITCH_IN: u8 = 66;
/// It left its CPU, in the state `extra`.
pub const SWITCH_OUT: u8 = 67;
/// The process's memory has been replaced, and the mappings that follow are its next program's.
pub const EXEC_BEGINS: u8 = 68;
/// A stack's reason: the thread was sampled in its own code.
pub const STACK_OF_SAMPLE: u8 = 64;
/// It was sampled in the kernel.
pub const STACK_OF_KERNEL_SAMPLE: u8 = 65;
/// The counter `function` has sampled it, and the span is the count.
pub const STACK_OF_COUNT: u8 = 66;

#[derive(Default)]
pub struct Queue {
    words: Vec<u64>,
    /// Each record's time and place.
    index: Vec<(Nanos, usize)>,
}

impl Queue {
    /// Adds a record whose body is `words`, then `bytes`.
    #[inline]
    pub fn push(&mut self, ids: u64, head: Head, time: Nanos, words: &[u64], bytes: &[u8]) {
        self.index.push((time, self.words.len()));
        let length = 2 + words.len() + bytes.len().div_ceil(8);
        self.words.extend([ids, Head { words: length as u16, ..head }.pack(), time]);
        self.words.extend_from_slice(words);
        let (whole, rest) = bytes.as_chunks();
        self.words.extend(whole.iter().map(|word| u64::from_ne_bytes(*word)));
        if !rest.is_empty() {
            self.words.push(rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)));
        }
    }

    /// Sorts the records, and moves those after `cutoff` to `later`.
    pub fn split_at(&mut self, cutoff: Nanos, later: &mut Self) {
        self.index.sort_by_key(|(time, _)| *time);
        let kept = self.index.partition_point(|(time, _)| *time <= cutoff);
        self.records()
            .skip(kept)
            .for_each(|(ids, record)| later.push(ids, record.head, record.time, record.body, &[]));
        self.index.truncate(kept);
    }

    /// Each record, with the word that names its thread.
    pub fn records(&self) -> impl Iterator<Item = (u64, Record<'_>)> {
        let record = |&(_, place): &(_, usize)| (self.words[place], Record::parse(&self.words[place + 1..]));
        self.index.iter().map(record).map(|(ids, record)| (ids, record.unwrap_or_default()))
    }

    pub fn len(&self) -> usize {
        self.index.len()
    }

    pub fn clear(&mut self) {
        self.words.clear();
        self.index.clear();
    }
}

/// The word that names a thread.
pub fn ids(pid: u32, tid: u32) -> u64 {
    u64::from(pid) << 32 | u64::from(tid)
}

/// The pid and tid in such a word.
pub fn split(ids: u64) -> (u32, u32) {
    ((ids >> 32) as u32, ids as u32)
}
