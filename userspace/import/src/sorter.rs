//! Sorts the items of all profiles by time, through a temporary file.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::error::Error;
use crate::items::Item;

const RUN_ITEMS: usize = 1 << 18;
/// The merge holds a block of every run.
const BLOCK_ITEMS: usize = 256;

/// Some sorted items of one profile.
#[derive(Default)]
struct Run {
    profile: usize,
    base_ns: i64,
    /// The part of the file that is yet to be read. Each block there follows its length.
    unread: Range<u64>,
    /// The rest of the block that is being merged, last first.
    items: Vec<Item>,
}

impl Run {
    /// Reads the next block if the last is used up, and returns the next item.
    fn peek(&mut self, file: &File) -> io::Result<Option<&Item>> {
        if self.items.is_empty() && !self.unread.is_empty() {
            let mut length = [0; 4];
            file.read_exact_at(&mut length, self.unread.start)?;
            let mut block = vec![0; u32::from_le_bytes(length) as usize];
            file.read_exact_at(&mut block, self.unread.start + 4)?;
            self.unread.start += 4 + block.len() as u64;
            self.items = postcard::from_bytes(&block).map_err(io::Error::other)?;
            self.items.reverse();
            self.items
                .iter_mut()
                .for_each(|it| (it.start, it.end) = (it.start + self.base_ns, it.end + self.base_ns));
        }
        Ok(self.items.last())
    }
}

pub struct Sorter {
    file: File,
    size: u64,
    count: u64,
    pending: Vec<Item>,
    runs: Vec<Run>,
    /// How many of those are of earlier profiles.
    ended: usize,
}

impl Sorter {
    pub fn new() -> Result<Self, Error> {
        let (size, count, pending, runs, ended) = Default::default();
        Ok(Self { file: tempfile::tempfile().map_err(Error::Temporary)?, size, count, pending, runs, ended })
    }

    pub fn len(&self) -> u64 {
        self.count
    }

    pub fn push(&mut self, item: Item) -> Result<(), Error> {
        self.pending.push(item);
        self.count += 1;
        if self.pending.len() < RUN_ITEMS { Ok(()) } else { self.spill().map_err(Error::Temporary) }
    }

    fn spill(&mut self) -> io::Result<()> {
        let start = self.size;
        self.pending.sort_by_key(Item::order);
        for items in self.pending.chunks(BLOCK_ITEMS) {
            let block = postcard::to_stdvec(items).map_err(io::Error::other)?;
            self.file.write_all(&[&(block.len() as u32).to_le_bytes()[..], &block].concat())?;
            self.size += 4 + block.len() as u64;
        }
        self.pending.clear();
        self.runs.push(Run { unread: start..self.size, ..Run::default() });
        Ok(())
    }

    /// The items since the last call are those of the `profile`, whose times count from `base_ns`.
    pub fn end_file(&mut self, profile: usize, base_ns: i64) -> Result<(), Error> {
        self.spill().map_err(Error::Temporary)?;
        let first = std::mem::replace(&mut self.ended, self.runs.len());
        self.runs[first..].iter_mut().for_each(|run| (run.profile, run.base_ns) = (profile, base_ns));
        Ok(())
    }

    /// All items in order, each with its profile.
    pub fn merged(self) -> impl Iterator<Item = Result<(usize, Item), Error>> {
        let Self { file, mut runs, .. } = self;
        let (mut heads, mut taken) = (BinaryHeap::new(), Vec::from_iter(0..runs.len()));
        let mut next = move || {
            for index in taken.drain(..) {
                heads.extend(runs[index].peek(&file)?.map(|item| Reverse((item.order(), index))));
            }
            let Some(Reverse((_, index))) = heads.pop() else { return Ok(None) };
            taken.push(index);
            Ok(runs[index].items.pop().map(|item| (runs[index].profile, item)))
        };
        std::iter::from_fn(move || next().map_err(Error::Temporary).transpose())
    }
}
