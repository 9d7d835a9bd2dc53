//! Perfetto's packets: one sequence, with interned strings, compressed in batches.
//! Field numbers here and in the other modules are those of `perfetto_trace.proto`.

use std::io::{self, Write};

use rustc_hash::FxHashMap;
use weft_proto::Nanos;

use super::deflate::Deflater;
use crate::wire::Wire;

const BATCH_BYTES: usize = 256 << 10;

/// Fields of `TracePacket`.
pub(super) mod packet {
    pub const FTRACE_EVENTS: u32 = 1;
    pub const TIMESTAMP: u32 = 8;
    pub const SEQUENCE_ID: u32 = 10;
    pub const TRACK_EVENT: u32 = 11;
    pub const INTERNED_DATA: u32 = 12;
    pub const SEQUENCE_FLAGS: u32 = 13;
    pub const SYSTEM_INFO: u32 = 45;
    pub const COMPRESSED: u32 = 50;
    pub const DEFAULTS: u32 = 59;
    pub const TRACK_DESCRIPTOR: u32 = 60;
    pub const PERF_SAMPLE: u32 = 66;
}

/// Fields of `TrackEvent`.
mod event {
    pub const CATEGORY: u32 = 3;
    pub const ANNOTATION: u32 = 4;
    pub const TYPE: u32 = 9;
    pub const NAME: u32 = 10;
    pub const TRACK: u32 = 11;
    pub const COUNTER_VALUE: u32 = 30;
    pub const FLOW: u32 = 47;
    pub const TERMINATING_FLOW: u32 = 48;
}

/// The tables of strings in `InternedData`, by field.
#[derive(Clone, Copy)]
pub(super) enum Strings {
    Categories = 1,
    Names = 2,
    ArgumentNames = 3,
    Functions = 5,
    BuildIds = 16,
    Paths = 17,
    ArgumentValues = 29,
}

/// A track's uuid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Track(pub u64);

/// A flow's id.
#[derive(Clone, Copy, Debug)]
pub(super) struct Arrow(pub u64);

/// A slice's category and name, interned.
#[derive(Clone, Copy)]
pub(super) struct Label(u64, u64);

/// The first packet of every export, which names its writer.
pub(super) fn signature() -> Vec<u8> {
    let mut wire = Wire::default();
    wire.message(1, |packet| packet.message(packet::SYSTEM_INFO, |info| info.text(4, "weft")));
    wire.bytes
}

pub(super) struct Packets {
    batch: Wire,
    /// Definitions that the next packet on the sequence carries.
    pub interned: Wire,
    /// Arguments and arrows that the next track event carries.
    extras: Wire,
    strings: [FxHashMap<Box<str>, u64>; Strings::ArgumentValues as usize + 1],
    deflater: Deflater,
    pub raw_bytes: u64,
}

impl Packets {
    pub fn new() -> Self {
        let (batch, interned, extras, strings, deflater, raw_bytes) = Default::default();
        let mut packets = Self { batch, interned, extras, strings, deflater, raw_bytes };
        packets.packet(|packet| {
            packet.uint(packet::SEQUENCE_ID, 1u32).uint(packet::SEQUENCE_FLAGS, 1u32);
            // Samples are of the software CPU clock.
            packet.message(packet::DEFAULTS, |defaults| {
                defaults.message(12, |samples| samples.message(1, |timebase| timebase.uint(4, 1u32)))
            })
        });
        packets
    }

    /// Writes a packet that needs no interned data.
    pub fn packet(&mut self, fill: impl FnOnce(&mut Wire) -> &mut Wire) {
        self.batch.message(1, fill);
    }

    /// Writes a packet whose `field` may refer to interned data.
    pub fn timed(&mut self, time: Nanos, field: u32, fill: impl FnOnce(&mut Wire) -> &mut Wire) {
        self.batch.message(1, |packet| {
            packet
                .uint(packet::TIMESTAMP, time)
                .uint(packet::SEQUENCE_ID, 1u32)
                .uint(packet::SEQUENCE_FLAGS, 2u32);
            if !self.interned.bytes.is_empty() {
                packet.text(packet::INTERNED_DATA, &self.interned.bytes);
                self.interned.bytes.clear();
            }
            packet.message(field, fill)
        });
    }

    pub fn intern(&mut self, table: Strings, text: &str) -> u64 {
        let known = &mut self.strings[table as usize];
        if let Some(&id) = known.get(text) {
            return id;
        }
        let id = known.len() as u64 + 1;
        known.insert(text.into(), id);
        self.interned.message(table as u32, |entry| entry.uint(1, id).text(2, text));
        id
    }

    pub fn label(&mut self, category: &str, name: &str) -> Label {
        Label(self.intern(Strings::Categories, category), self.intern(Strings::Names, name))
    }

    fn argument(&mut self, name: &str, field: u32, value: u64) -> &mut Self {
        let name = self.intern(Strings::ArgumentNames, name);
        self.extras.message(event::ANNOTATION, |argument| argument.uint(1, name).uint(field, value));
        self
    }

    /// Gives the next event a number as an argument.
    pub fn number(&mut self, name: &str, value: impl TryInto<i64>) -> &mut Self {
        self.argument(name, 4, value.try_into().unwrap_or(i64::MAX) as u64)
    }

    /// Gives the next event a number as an argument, or says that it is unknown.
    pub fn known(&mut self, name: &str, value: Option<impl TryInto<i64>>) -> &mut Self {
        match value {
            Some(value) => self.number(name, value),
            None => self.text(name, "unknown"),
        }
    }

    /// Gives the next event a string as an argument.
    pub fn text(&mut self, name: &str, value: &str) -> &mut Self {
        let value = self.intern(Strings::ArgumentValues, value);
        self.interned_text(name, value)
    }

    /// [`Self::text`], for one of the [`Strings::ArgumentValues`].
    pub fn interned_text(&mut self, name: &str, value: u64) -> &mut Self {
        self.argument(name, 17, value)
    }

    /// Starts `arrow` at the next event's slice.
    pub fn start_arrow(&mut self, arrow: Arrow) {
        self.extras.fixed(event::FLOW, arrow.0);
    }

    /// Ends arrows, given with their start times, in the slice over `from..to` that the next event ends.
    ///
    /// Perfetto points an arrow from the slice that began first, which would turn round that of a late
    /// sender. So such an arrow ends at a marker, called `marker`, at the end of the slice.
    pub fn end_arrows(
        &mut self,
        track: Track,
        (from, to): (Nanos, Nanos),
        arrows: &[(Arrow, Nanos)],
        marker: &str,
    ) {
        for late in [true, false] {
            let mut any = false;
            for (arrow, _) in arrows.iter().filter(|(_, start)| *start < to && (*start > from) == late) {
                self.extras.fixed(event::TERMINATING_FLOW, arrow.0);
                any = true;
            }
            if late && any {
                let label = self.label("arrow", marker);
                self.instant(track, to, label);
            }
        }
    }

    fn event(&mut self, track: Track, time: Nanos, kind: u32, label: Option<Label>) {
        let mut extras = std::mem::take(&mut self.extras);
        self.timed(time, packet::TRACK_EVENT, |event| {
            if let Some(Label(category, name)) = label {
                event.uint(event::CATEGORY, category).uint(event::NAME, name);
            }
            event.uint(event::TYPE, kind).uint(event::TRACK, track.0).append(&extras)
        });
        extras.bytes.clear();
        self.extras = extras;
    }

    pub fn begin(&mut self, track: Track, time: Nanos, label: Label) {
        self.event(track, time, 1, Some(label));
    }

    pub fn end(&mut self, track: Track, time: Nanos) {
        self.event(track, time, 2, None);
    }

    pub fn slice(&mut self, track: Track, (from, to): (Nanos, Nanos), label: Label) {
        self.begin(track, from, label);
        self.end(track, to);
    }

    pub fn instant(&mut self, track: Track, time: Nanos, label: Label) {
        self.event(track, time, 3, Some(label));
    }

    pub fn counter(&mut self, track: Track, time: Nanos, value: u64) {
        self.extras.uint(event::COUNTER_VALUE, value);
        self.event(track, time, 4, None);
    }

    /// Passes the packets so far on, if they make a batch.
    #[inline]
    pub fn drain_batch(&mut self, out: &mut impl Write) -> io::Result<()> {
        if self.batch.bytes.len() < BATCH_BYTES { Ok(()) } else { self.pass_on(false, out) }
    }

    /// Writes every packet so far.
    pub fn drain(&mut self, out: &mut impl Write) -> io::Result<()> {
        self.pass_on(true, out)
    }

    fn pass_on(&mut self, is_last: bool, out: &mut impl Write) -> io::Result<()> {
        self.raw_bytes += self.batch.bytes.len() as u64;
        self.deflater.start(std::mem::replace(
            &mut self.batch.bytes,
            Vec::with_capacity(BATCH_BYTES + BATCH_BYTES / 8),
        ))?;
        while let Some(packed) = self.deflater.take(is_last).transpose()? {
            out.write_all(
                &Wire::default().message(1, |packet| packet.text(packet::COMPRESSED, packed)).bytes,
            )?;
        }
        Ok(())
    }
}
