//! A list of records that moves to a temporary file when it grows large.

use std::io;

use weft_proto::varint::{Decoder, Encoder};

use crate::store::{Extent, Store};

const BLOCK_BYTES: usize = 64 << 10;

/// Records in blocks that each decode alone, so that they can be read in either order.
#[derive(Default)]
pub(crate) struct Spill {
    open: Encoder,
    blocks: Vec<Extent>,
    store: Store,
}

impl Spill {
    /// Where to write the next record.
    #[inline]
    pub fn record(&mut self) -> &mut Encoder {
        if self.open.bytes().len() >= BLOCK_BYTES {
            self.end_block();
        }
        &mut self.open
    }

    fn end_block(&mut self) {
        self.blocks.push(self.store.append(self.open.bytes()));
        self.open.clear();
    }

    pub fn close(&mut self) -> io::Result<()> {
        self.end_block();
        self.store.check()
    }

    pub fn block_count(&self) -> u64 {
        self.blocks.len() as u64
    }

    /// Calls `record` until it has read everything, and `block_done` after each block.
    #[inline]
    pub fn forwards(&self, mut record: impl FnMut(&mut Decoder), block_done: impl Fn()) -> io::Result<()> {
        let mut input = Decoder::default();
        for &block in &self.blocks {
            self.store.read(block, input.refill());
            while !input.is_done() {
                record(&mut input);
            }
            block_done();
        }
        self.store.check()
    }

    /// The records that `decode` makes, last first.
    pub fn backwards<T>(&self, decode: impl Fn(&mut Decoder) -> T) -> impl Iterator<Item = io::Result<T>> {
        let mut input = Decoder::default();
        self.blocks.iter().rev().flat_map(move |&block| {
            self.store.read(block, input.refill());
            let records =
                Vec::from_iter(std::iter::from_fn(|| (!input.is_done()).then(|| decode(&mut input))));
            records.into_iter().rev().map(Ok).chain(self.store.check().err().map(Err))
        })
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
            let out = spill.record();
            out.put(number);
            out.put_time(time);
        }
        spill.close().unwrap();
        let mut expected = (0..count).map(record);
        let check = |input: &mut Decoder| assert_eq!(Some((input.number(), input.time())), expected.next());
        spill.forwards(check, || {}).unwrap();
        assert_eq!(expected.next(), None);
        let backwards = spill.backwards(|input| (input.number(), input.time())).map(Result::unwrap);
        assert!(backwards.eq((0..count).rev().map(record)));
    }
}
