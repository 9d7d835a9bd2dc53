//! A list of records that moves to a temporary file when it grows large.

use std::io;

use weft_proto::varint::{Decoder, Encoder, Input};

use crate::store::{Extent, Store};

/// Small, because a replay keeps its threads' pasts for the length of a block.
pub(super) const BLOCK_BYTES: usize = 8 << 10;

/// Records in blocks that each decode alone, so that they can be read in either order.
#[derive(Default)]
pub(crate) struct Spill {
    open: Encoder,
    blocks: Vec<Extent>,
    store: Store,
}

impl Spill {
    /// Where to write the next record.
    #[inline(always)]
    pub fn record(&mut self) -> &mut Encoder {
        if self.open.length() >= BLOCK_BYTES {
            self.end_block();
        }
        &mut self.open
    }

    /// Adds records that were encoded elsewhere.
    pub fn push_block(&mut self, block: &[u8]) {
        self.blocks.push(self.store.append(block));
    }

    #[cold]
    fn end_block(&mut self) {
        self.blocks.push(self.store.append(self.open.bytes()));
        self.open.clear();
    }

    pub fn close(&mut self) -> io::Result<()> {
        self.end_block();
        self.store.check()
    }

    pub fn block_count(&self) -> usize {
        self.blocks.len()
    }

    /// Gives `read` each block, with its index.
    #[inline(always)]
    pub fn forwards(&self, mut read: impl FnMut(usize, &mut Decoder)) -> io::Result<()> {
        let mut block = Decoder::default();
        for (index, &extent) in self.blocks.iter().enumerate() {
            block.load(|bytes| self.store.read(extent, bytes));
            read(index, &mut block);
        }
        self.store.check()
    }

    /// Gives `each` the records that `decode` makes, last first.
    #[inline(always)]
    pub fn backwards<T>(&self, decode: impl Fn(&mut Input) -> T, mut each: impl FnMut(&T)) -> io::Result<()> {
        let (mut block, mut records) = (Decoder::default(), Vec::new());
        for &extent in self.blocks.iter().rev() {
            block.load(|bytes| self.store.read(extent, bytes));
            records.clear();
            while !block.is_done() {
                records.push(decode(&mut block.input()));
            }
            for record in records.iter().rev() {
                each(record);
            }
        }
        self.store.check()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::MEMORY_BYTES;

    #[test]
    fn records_come_back_in_both_orders_from_memory_and_disk() {
        // Each takes at least 11 bytes.
        let (mut spill, count) = (Spill::default(), MEMORY_BYTES as u64 / 10);
        let record = |i: u64| (u64::MAX - i, i * 1000 + i % 3 * 5000);
        for (number, time) in (0..count).map(record) {
            let mut out = spill.record().output();
            out.put(number);
            out.put_time(time);
        }
        spill.close().unwrap();
        let (mut expected, decode) =
            ((0..count).map(record), |input: &mut Input| (input.number(), input.time()));
        let check = |_, block: &mut Decoder| {
            while !block.is_done() {
                assert_eq!(Some(decode(&mut block.input())), expected.next());
            }
        };
        spill.forwards(check).unwrap();
        assert_eq!(expected.next(), None);
        let mut expected = (0..count).rev().map(record);
        spill.backwards(decode, |&found| assert_eq!(Some(found), expected.next())).unwrap();
        assert_eq!(expected.next(), None);
    }
}
