//! Events that a program makes again and again. A chunk holds them in full once, and then refers to them by a byte.

use crate::event::Kind;

/// The kind that announces a phrase. Its one field is how many of the next events make it up.
pub(crate) const ANNOUNCEMENT: u8 = 0;
/// The kind that stands for a chunk's first phrase. Those after it stand for the others.
pub(crate) const FIRST_PHRASE: u8 = 64;
pub(crate) const MAX_PHRASES: u8 = 64;
pub(crate) const MAX_PHRASE_EVENTS: usize = 8;

/// Events with one time, which [`crate::Writer::write_phrase`] writes several times as fast as one by one.
#[derive(Clone, Debug, Default)]
pub struct Phrase {
    pub(crate) kinds: Box<[Kind]>,
    /// The serial of the chunk in which it has `code`, or 0.
    pub(crate) chunk: u64,
    pub(crate) code: u8,
}

impl Phrase {
    /// The phrase of `kinds`.
    pub fn new(kinds: &[Kind]) -> Self {
        Self { kinds: kinds.into(), ..Self::default() }
    }

    /// A chunk's header counts its losses, so they are always written in full.
    pub(crate) fn can_be_named(&self) -> bool {
        (1..=MAX_PHRASE_EVENTS).contains(&self.kinds.len())
            && !self.kinds.iter().any(|kind| matches!(kind, Kind::Lost { .. }))
    }
}
