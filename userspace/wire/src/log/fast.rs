//! The log's fast path: a call's entry or exit in one step, when that takes no note, no new block and no other slice's end.

use super::{Cell, END, Log, MAX_DEPTH, Mark, ONE_CALL, RECORD_BYTES};

/// Takes the events of what a call has finished. They have the time of its exit.
pub struct Finished {
    at: Mark,
    limit: *mut u8,
}

impl Finished {
    /// Writes an event of the template that `cell` stands for. `None`, with nothing written, if the block lacks that
    /// template or is full.
    #[inline(always)]
    pub fn try_event<const N: usize>(&mut self, cell: &mut Cell<N>, fields: [u64; N]) -> Option<()> {
        const { assert!(10 * (N + 2) < RECORD_BYTES[0]) };
        (cell.block == self.at.block && self.at.codes < self.limit).then_some(())?;
        // SAFETY: the room for one record holds this and the exit.
        unsafe {
            self.at.put_code(cell.code, false);
            self.at.put_fields(cell, fields);
        }
        Some(())
    }
}

impl Log {
    /// Whether the block has room for a record at `time`, and that is later than its last.
    #[inline(always)]
    fn has_room_later(&self, time: u64) -> bool {
        time > self.at.last && self.has_room(time)
    }

    /// Writes and publishes the entry of a call of `function` from `site`, with the event of what it starts. `None` if
    /// nothing has been written.
    #[inline(always)]
    pub fn try_begin_call<const N: usize>(
        &mut self,
        site: &Cell<0>,
        function: u16,
        sp: u64,
        time: u64,
        event: Option<(&mut Cell<N>, [u64; N])>,
    ) -> Option<()> {
        const { assert!(10 * (N + 2) < RECORD_BYTES[0]) };
        let is_plain = site.block == self.at.block
            && event.as_ref().is_none_or(|(cell, _)| cell.block == self.at.block)
            && self.has_room_later(time)
            && self.leaf.0 == 0
            && self.open.last().is_none_or(|open| open.sp > sp && self.open.len() < MAX_DEPTH);
        is_plain.then_some(())?;
        self.leaf = (sp, function);
        // SAFETY: the room for one record holds both, of which only the first has a time.
        unsafe {
            self.at.put_time(time);
            self.at.put_code(site.code, true);
            if let Some((cell, fields)) = event {
                self.at.put_code(cell.code, false);
                self.at.put_fields(cell, fields);
            }
        }
        self.at.tally = self.at.tally.wrapping_add(ONE_CALL);
        self.publish();
        Some(())
    }

    /// Writes and publishes the events of `finish`, and then the successful end of the call that
    /// [`Self::try_begin_call`] began at `sp`. `None` if the call is still open. If `finish` is what gave up, the events
    /// that it has written stay.
    #[inline(always)]
    pub fn try_end_call(
        &mut self,
        sp: u64,
        time: u64,
        finish: impl FnOnce(&mut Finished) -> Option<()>,
    ) -> Option<()> {
        (self.leaf.0 == sp && self.has_room_later(time)).then_some(())?;
        let (first, mut finished) = (self.at.codes, Finished { at: self.at, limit: self.codes_limit });
        let (done, Finished { mut at, .. }) = (finish(&mut finished), finished);
        // SAFETY: there was room for a record, and each event has left room for the end.
        unsafe {
            if done.is_some() {
                self.leaf.0 = 0;
                at.put_code(END, false);
            } else if at.codes == first {
                return None;
            }
            // Whichever record came first takes the time.
            *first |= 1;
            at.put_time(time);
        }
        self.at = at;
        self.publish();
        done
    }
}
