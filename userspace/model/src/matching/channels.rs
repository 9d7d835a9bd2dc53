//! The unmatched sends and receives of one rank, by envelope.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::mailbox::{Arrival, Envelope, Post, Send};

const IN_LINE: usize = 8;
const MAX_SPARE: usize = 32;

/// Those of one envelope, each in order.
pub(crate) struct Channel {
    pub sends: VecDeque<Send>,
    pub receives: VecDeque<(Post, Option<Arrival>)>,
    /// The orders of the receives that have ended, rising.
    pub arrived: VecDeque<u64>,
}

impl Default for Channel {
    /// Most never hold more than one message.
    fn default() -> Self {
        let (sends, receives) = (VecDeque::with_capacity(1), VecDeque::with_capacity(1));
        Self { sends, receives, arrived: VecDeque::new() }
    }
}

impl Channel {
    /// Where the receive with `order` is, or belongs.
    #[inline(always)]
    pub fn place_of(&self, order: u64) -> usize {
        match self.receives.front() {
            Some((first, _)) if first.order == order => 0,
            _ => self.receives.partition_point(|(post, _)| post.order < order),
        }
    }

    /// Where the send with `order` is.
    #[inline(always)]
    pub fn place_of_send(&self, order: u64) -> Option<usize> {
        match self.sends.back() {
            Some(last) if last.order == order => Some(self.sends.len() - 1),
            _ => self.sends.binary_search_by_key(&order, |send| send.order).ok(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.sends.is_empty() && self.receives.is_empty()
    }
}

/// The first few are searched in line. Some programs use a new tag for each message, so an empty one of those takes the
/// next new envelope.
#[derive(Default)]
pub(crate) struct Channels {
    first: Vec<(Envelope, Channel)>,
    rest: Option<Box<Further>>,
}

#[derive(Default)]
struct Further {
    open: FxHashMap<Envelope, Channel>,
    spare: Vec<Channel>,
}

impl Channels {
    #[inline(always)]
    fn place(&self, envelope: Envelope) -> Option<usize> {
        self.first.iter().position(|(other, _)| *other == envelope)
    }

    #[inline(always)]
    pub fn get(&self, envelope: Envelope) -> Option<&Channel> {
        self.place(envelope)
            .map(|place| &self.first[place].1)
            .or_else(|| self.rest.as_ref()?.open.get(&envelope))
    }

    #[inline(always)]
    pub fn get_mut(&mut self, envelope: Envelope) -> Option<&mut Channel> {
        match self.place(envelope) {
            Some(place) => Some(&mut self.first[place].1),
            None => self.rest.as_mut()?.open.get_mut(&envelope),
        }
    }

    /// The channel of `envelope`, which is made if there is none.
    #[inline(always)]
    pub fn open(&mut self, envelope: Envelope) -> &mut Channel {
        let is_further = || self.rest.as_ref().is_some_and(|rest| rest.open.contains_key(&envelope));
        let reused = || self.first.iter().position(|(_, it)| it.is_empty()).filter(|_| !is_further());
        let Some(place) = self.place(envelope).or_else(reused) else { return self.open_further(envelope) };
        let (own, channel) = &mut self.first[place];
        *own = envelope;
        channel
    }

    #[inline(never)]
    fn open_further(&mut self, envelope: Envelope) -> &mut Channel {
        if self.first.len() < IN_LINE {
            self.first.reserve_exact(1);
            return &mut self.first.push_mut((envelope, Channel::default())).1;
        }
        let Further { open, spare } = &mut **self.rest.get_or_insert_default();
        open.entry(envelope).or_insert_with(|| spare.pop().unwrap_or_default())
    }

    /// Drops the channel of `envelope` if it is empty.
    #[inline(always)]
    pub fn tidy(&mut self, envelope: Envelope) {
        if let Some(Further { open, spare }) = self.rest.as_deref_mut()
            && let Entry::Occupied(entry) = open.entry(envelope)
            && entry.get().is_empty()
        {
            spare.truncate(MAX_SPARE);
            spare.push(entry.remove());
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Envelope, &Channel)> {
        let first = self.first.iter().map(|(envelope, channel)| (*envelope, channel));
        first.chain(
            self.rest.iter().flat_map(|rest| &rest.open).map(|(envelope, channel)| (*envelope, channel)),
        )
    }

    /// Takes out those that are `wanted` and hold something.
    pub fn extract(&mut self, wanted: impl Fn(Envelope) -> bool) -> Vec<(Envelope, Channel)> {
        let first = self.first.iter_mut().filter(|(envelope, it)| wanted(*envelope) && !it.is_empty());
        let first = first.map(|(envelope, channel)| (*envelope, std::mem::take(channel)));
        first
            .chain(
                self.rest.iter_mut().flat_map(|rest| rest.open.extract_if(|envelope, _| wanted(*envelope))),
            )
            .collect()
    }
}
