//! Reads a chunk of events, whichever way they are encoded.

use prost::Message;

use crate::chunk::Chunk;
use crate::event::{Event, Kind};
use crate::ids::{HostId, Nanos, ThreadId};
use crate::remap::Remap;
use crate::schema::{EventBlocks, EventColumns};
use crate::{blocks, columns};

#[allow(clippy::large_enum_variant)]
pub(crate) enum Decoder {
    Columns(columns::Decoder),
    Blocks(blocks::Decoder),
}

impl Decoder {
    /// `None` if the chunk is damaged.
    pub fn of(chunk: &Chunk) -> Option<Self> {
        let (raw, header) = (chunk.unpack()?, &chunk.header);
        let blocks = EventBlocks::decode(&raw[..]).ok()?;
        Some(match blocks.blocks.is_empty() {
            true => {
                Self::Columns(columns::Decoder::new(EventColumns::decode(&raw[..]).ok()?, header.first_ns))
            }
            false => {
                let span = header.first_ns..=header.first_ns.saturating_add(header.span_ns);
                Self::Blocks(blocks::Decoder::new(blocks, span)?)
            }
        })
    }

    /// Writes the next events' times and kinds into `events`, and returns how many. If those are fewer, it has no more.
    pub fn fill(&mut self, events: &mut [Event], remap: &Remap) -> usize {
        match self {
            Self::Columns(decoder) => decoder.fill(events, remap),
            Self::Blocks(decoder) => decoder.fill(events, remap),
        }
    }

    /// Whether every event has been read. If not once it has no more, the chunk is inconsistent.
    pub fn is_done(&self) -> bool {
        match self {
            Self::Columns(decoder) => decoder.is_done(),
            Self::Blocks(decoder) => decoder.is_done(),
        }
    }
}

/// The time and the kind of each event that `fill` gives.
pub(crate) fn one_by_one(mut fill: impl FnMut(&mut [Event]) -> usize) -> impl Iterator<Item = (Nanos, Kind)> {
    let mut next = [Event { time: 0, host: HostId::NONE, thread: ThreadId::NONE, kind: Kind::ThreadEnd {} }];
    std::iter::from_fn(move || (fill(&mut next) > 0).then_some((next[0].time, next[0].kind))).fuse()
}
