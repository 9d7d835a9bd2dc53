//! Reads a chunk of events, whichever way they are encoded.

use prost::Message;

use crate::chunk::Chunk;
use crate::event::{Event, Kind};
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

    pub fn next(&mut self, remap: &Remap) -> Option<(Nanos, Kind)> {
        let mut kind = Kind::ThreadEnd {};
        let time = match self {
            Self::Columns(decoder) => decoder.read(&mut kind, remap),
            Self::Blocks(decoder) => decoder.read(&mut kind, remap),
        };
        Some((time?, kind))
    }

    /// Appends the events that follow `next` and come before `until` to `batch`, until that has `length`. Returns
    /// whether there is another, which is then in `next`. Times never fall.
    #[inline(never)]
    pub fn fill(
        &mut self,
        batch: &mut Vec<Event>,
        length: usize,
        until: Nanos,
        next: &mut Event,
        remap: &Remap,
    ) -> bool {
        match self {
            Self::Columns(decoder) => fill(
                batch,
                length,
                until,
                next,
                #[inline(always)]
                |kind| decoder.read(kind, remap),
            ),
            Self::Blocks(decoder) => fill(
                batch,
                length,
                until,
                next,
                #[inline(always)]
                |kind| decoder.read(kind, remap),
            ),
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

/// Each event is decoded in its place in the batch, since a copy would have to wait for the writes of its fields.
#[inline(always)]
fn fill(
    batch: &mut Vec<Event>,
    length: usize,
    until: Nanos,
    next: &mut Event,
    mut read: impl FnMut(&mut Kind) -> Option<Nanos>,
) -> bool {
    let Event { mut time, host, thread, .. } = *next;
    let has_more = loop {
        let is_full = batch.len() >= length;
        let event = batch.push_mut(Event { time, host, thread, kind: Kind::ThreadEnd {} });
        let Some(stored) = read(&mut event.kind) else { break false };
        time = time.max(stored);
        event.time = time;
        if time >= until || is_full {
            break true;
        }
    };
    *next = batch.pop().unwrap_or(*next);
    has_more
}
