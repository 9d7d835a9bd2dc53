//! The device's times for a series of one queue's commands, as one record. A wait ends many commands at once, and
//! this way they take a third of the room, and one look at the clock's fit.

/// The first byte of such a record. No [`crate::record::Record`] starts with it.
const TAG: u64 = 0x80;
const HEAD_WORDS: usize = 5;
const MOST_COMMANDS: usize = 96;

/// A command that has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timed {
    /// The layer's number for it.
    pub command: u64,
    /// The host's ticks before and after its enqueue call.
    pub call: (u64, u64),
    /// Queued, submitted, started and ended, on the device's clock.
    pub times: [u64; 4],
}

/// A record that is being filled. Its head has the first command's number, ticks and queued time, and every command
/// has four words of 32-bit distances from those.
#[derive(Default)]
pub(crate) struct Packer {
    words: Vec<u64>,
}

impl Packer {
    /// Gives false, and adds nothing, if it is full or the command is too far from its first, or out of order.
    #[inline(always)]
    pub fn add(&mut self, queue: u32, device: u64, Timed { command, call, times }: Timed) -> bool {
        let own = [TAG | u64::from(queue) << 32, device, command, call.0, times[0]];
        let [_, _, first, ticks, origin] = self.words.first_chunk().copied().unwrap_or(own);
        let [queued, submit, start, end] = times.map(|time| time.wrapping_sub(origin));
        let (number, before, after) =
            (command.wrapping_sub(first), call.0.wrapping_sub(ticks), call.1.wrapping_sub(ticks));
        let fits = (number | before | after | queued | submit | start | end) >> 32 == 0
            && self.words.len() < HEAD_WORDS + 4 * MOST_COMMANDS;
        if fits {
            if self.words.is_empty() {
                self.words.extend(own);
            }
            self.words.extend([number, before | after << 32, queued | submit << 32, start | end << 32]);
        }
        fits
    }

    /// Gives the record to `write`, if it has any command, and is then empty.
    pub fn flush(&mut self, write: impl FnOnce(&[u64])) {
        if !self.words.is_empty() {
            write(&self.words);
            self.words.clear();
        }
    }
}

/// Such a record, to read.
#[derive(Clone, Copy)]
pub struct Series<'a> {
    /// The layer's number for the queue.
    pub queue: u32,
    /// The handle of its device.
    pub device: u64,
    origins: [u64; 3],
    commands: &'a [[u64; 4]],
}

impl<'a> Series<'a> {
    /// `None` for any other record.
    pub fn decode(words: &'a [u64]) -> Option<Self> {
        let (&[head, device, origins @ ..], rest) = words.split_first_chunk::<HEAD_WORDS>()?;
        let (commands, []) = rest.as_chunks() else { return None };
        (head as u8 == TAG as u8).then_some(Self { queue: (head >> 32) as u32, device, origins, commands })
    }

    /// Its commands, in the order in which they were seen to have ended.
    #[inline]
    pub fn commands(self) -> impl ExactSizeIterator<Item = Timed> + Clone + 'a {
        let [first, ticks, origin] = self.origins;
        let pair = |from: u64, word: u64| [word & 0xffff_ffff, word >> 32].map(|it| from.wrapping_add(it));
        self.commands.iter().map(move |&[number, call, waiting, running]| {
            let ([queued, submit], [start, end]) = (pair(origin, waiting), pair(origin, running));
            let (command, call) = (first.wrapping_add(number), pair(ticks, call).into());
            Timed { command, call, times: [queued, submit, start, end] }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Record;

    #[test]
    fn a_series_reads_back_and_refuses_what_it_cannot_hold() {
        let at = |n: u64| Timed {
            command: 7 + n,
            call: (900 + n, 950 + n),
            times: [0, 1, 2, 3].map(|it| (1 << 50) + n + it),
        };
        let mut packer = Packer::default();
        assert!(!packer.add(3, 77, Timed { times: [5, 0, 6, 7], ..at(0) }));
        assert!(packer.add(3, 77, at(1)) && !packer.add(3, 77, at(0)) && !packer.add(3, 77, at(1 << 32)));
        let added = (2..1000).take_while(|&n| packer.add(3, 77, at(n))).count();
        let mut words = Vec::new();
        packer.flush(|all| words = all.to_vec());
        let series = Series::decode(&words).unwrap();
        assert_eq!((series.queue, series.device, added + 1), (3, 77, MOST_COMMANDS));
        assert!(series.commands().eq((1..=MOST_COMMANDS as u64).map(at)));
        assert!(Record::decode(&words).is_none() && Series::decode(&words[..words.len() - 1]).is_none());
        Record::Depends(&[1; 8]).encode(|words| assert!(Series::decode(words).is_none()));
    }
}
