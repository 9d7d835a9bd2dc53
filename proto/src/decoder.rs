//! Reads a chunk of events, whichever way they are encoded.

use prost::Message;

use crate::chunk::Chunk;
use crate::event::Kind;
use crate::ids::Nanos;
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

    #[inline(always)]
    pub fn next(&mut self, remap: &Remap) -> Option<(Nanos, Kind)> {
        match self {
            Self::Columns(decoder) => decoder.next(remap),
            Self::Blocks(decoder) => decoder.next(remap),
        }
    }

    /// Whether every event has been read. If not after `next` gave `None`, the chunk is inconsistent.
    pub fn is_done(&self) -> bool {
        match self {
            Self::Columns(decoder) => decoder.is_done(),
            Self::Blocks(decoder) => decoder.is_done(),
        }
    }

    /// Reads what the next events will need, so that the cache fetches it all at once.
    #[inline]
    pub fn warm(&self) -> u64 {
        match self {
            Self::Columns(decoder) => decoder.warm(),
            Self::Blocks(decoder) => decoder.warm(),
        }
    }
}
