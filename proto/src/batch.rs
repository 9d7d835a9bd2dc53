//! Gathers the blocks that one thread has encoded into a chunk, without looking inside them.

use std::cell::RefCell;
use std::ops::RangeInclusive;

use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};
use rustc_hash::FxHashMap;
use zstd::bulk::Compressor;
use zstd::zstd_safe::{CParameter, ParamSwitch};

use crate::chunk::{Chunk, is_dense, may_unpack};
use crate::event::{Kind, MAX_FIELDS, Outcome, Store};
use crate::ids::Nanos;
use crate::remap::Remap;
use crate::schema::{self, ChunkHeader, EventBlocks};

/// The field numbers of `EventBlocks`' codes and times.
const COLUMNS: [u32; 2] = [12, 13];

/// An event of which each record gives only the fields that vary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Template {
    kind: u8,
    varying: u8,
    durations: u8,
    fields: [u64; MAX_FIELDS],
}

impl Store for Template {
    fn store<const N: usize>(&mut self, code: u8, fields: [u64; N]) {
        self.kind = code;
        self.fields[..N].copy_from_slice(&fields);
    }
}

impl Template {
    /// `event`, in which the fields at the positions `varying` are left to the records.
    pub fn new(event: Kind, varying: &[usize]) -> Self {
        let mut template = Self::default();
        event.store(&mut template);
        for position in varying.iter().map(|position| position % MAX_FIELDS) {
            (template.varying, template.fields[position]) = (template.varying | 1 << position, 0);
        }
        template
    }

    /// The same, with the fields at `positions` given in ticks.
    pub fn with_durations(self, positions: &[usize]) -> Self {
        Self {
            durations: positions.iter().fold(0, |mask, position| mask | 1 << (position % MAX_FIELDS)),
            ..self
        }
    }

    fn message(&self) -> schema::Template {
        let used = self.fields.iter().rposition(|field| *field != 0).map_or(0, |last| last + 1);
        schema::Template {
            kind: self.kind.into(),
            fields: self.fields[..used].into(),
            varying: self.varying.into(),
            durations: self.durations.into(),
        }
    }
}

/// What a block's records refer to.
#[derive(Clone, Debug, Default)]
pub struct BlockLayout {
    /// The tick from which its first record counts.
    pub start: u64,
    /// Its templates, in the order of their codes.
    pub templates: Vec<Template>,
    /// The events that began the slices in which it starts, outermost first.
    pub open: Vec<Kind>,
}

/// Consecutive blocks of one thread.
#[derive(Default)]
pub struct Batch {
    message: EventBlocks,
    indices: FxHashMap<Template, u32>,
    ticks: Option<RangeInclusive<u64>>,
    events: u64,
}

/// A [`Batch`] that is ready for [`crate::Writer::push_batch`].
pub struct PackedBatch {
    pub(crate) chunk: Chunk,
    pub(crate) events: u64,
}

thread_local! {
    /// For the codes, which repeat; for the times, in which looking for matches is wasted; and one that only frames.
    static COMPRESSORS: RefCell<Option<[Compressor<'static>; 3]>> = RefCell::new(compressors().ok());
}

fn compressors() -> std::io::Result<[Compressor<'static>; 3]> {
    let mut times = Compressor::new(-1000)?;
    times.set_parameter(CParameter::LiteralCompressionMode(ParamSwitch::Enable))?;
    Ok([Compressor::new(1)?, times, Compressor::new(-1000)?])
}

impl Batch {
    /// Adds a block of `events` events, the last at the tick `last`. `copy` appends its codes and its times.
    pub fn push(
        &mut self,
        layout: &BlockLayout,
        last: u64,
        events: u32,
        copy: impl FnOnce(&mut Vec<u8>, &mut Vec<u8>),
    ) {
        let EventBlocks { templates, blocks, codes, times, .. } = &mut self.message;
        let before = (codes.len(), times.len());
        copy(codes, times);
        if codes.len() == before.0 {
            return times.truncate(before.1);
        }
        let mut index = |template: Template| {
            *self.indices.entry(template).or_insert_with(|| {
                templates.push(template.message());
                templates.len() as u32 - 1
            })
        };
        blocks.push(schema::Block {
            start: layout.start,
            templates: layout.templates.iter().copied().map(&mut index).collect(),
            open: layout.open.iter().map(|event| index(Template::new(*event, &[]))).collect(),
            code_bytes: (codes.len() - before.0) as u32,
            time_bytes: (times.len() - before.1) as u32,
        });
        let (first, earlier) = self.ticks.take().map_or((layout.start, 0), RangeInclusive::into_inner);
        self.ticks = Some(first..=last.max(earlier).max(first));
        self.events += u64::from(events);
    }

    /// About how many bytes it holds.
    pub fn size(&self) -> usize {
        self.message.codes.len() + self.message.times.len() + 16 * self.indices.len()
    }

    /// The ticks that it covers. `None` if it is empty.
    pub fn ticks(&self) -> Option<RangeInclusive<u64>> {
        self.ticks.clone()
    }

    fn set_clock(&mut self, readings: &[(u64, Nanos)]) {
        let before = std::iter::once(&(0, 0)).chain(readings);
        let steps = readings.iter().zip(before).map(|(now, before)| (now.0 - before.0, now.1 - before.1));
        (self.message.clock_ticks, self.message.clock_ns) = steps.unzip();
    }

    /// Compresses the blocks, and is then empty. They cover `span`, and `readings` are rising pairs of ticks and
    /// nanoseconds around them.
    pub fn pack(&mut self, readings: &[(u64, Nanos)], span: RangeInclusive<Nanos>) -> PackedBatch {
        self.set_clock(readings);
        let mut columns = [&mut self.message.codes, &mut self.message.times].map(std::mem::take);
        // Frames of zstd and fields of protobuf can both be joined, so each column is compressed where it lies.
        let mut leads = [std::mem::take(&mut self.message).encode_to_vec(), Vec::new()];
        for ((lead, column), field) in leads.iter_mut().zip(&columns).zip(COLUMNS) {
            encode_key(field, WireType::LengthDelimited, lead);
            encode_varint(column.len() as u64, lead);
        }
        let is_dense = is_dense(columns[1].len(), span.end().saturating_sub(*span.start()));
        let parts =
            [(0, &leads[0]), (0, &columns[0]), (0, &leads[1]), (1 + usize::from(is_dense), &columns[1])];
        let raw_size = parts.iter().map(|(_, part)| part.len()).sum();
        let compressed = COMPRESSORS.with_borrow_mut(|compressors| {
            let compressors = compressors.as_mut()?;
            let frames = parts.iter().map(|(which, part)| compressors[*which].compress(part).ok());
            Some(frames.collect::<Option<Vec<_>>>()?.concat())
        });
        let (body, raw_size) = match compressed {
            Some(body) if body.len() < raw_size && may_unpack(body.len(), raw_size) => {
                (body, raw_size as u32)
            }
            _ => (parts.map(|(_, part)| &part[..]).concat(), 0),
        };
        let (first_ns, span_ns) = (*span.start(), span.end().saturating_sub(*span.start()));
        let header = ChunkHeader {
            first_ns,
            span_ns,
            raw_size,
            body_crc: crc32fast::hash(&body),
            ..Default::default()
        };
        columns.iter_mut().for_each(Vec::clear);
        [self.message.codes, self.message.times] = columns;
        self.indices.clear();
        self.ticks = None;
        PackedBatch { chunk: Chunk { header, body }, events: std::mem::take(&mut self.events) }
    }

    /// Decodes the blocks as far as they make sense. Returns their events, and the events that would end what is
    /// then still open, outermost first, with `outcome`.
    pub fn decode(
        mut self,
        readings: &[(u64, Nanos)],
        span: RangeInclusive<Nanos>,
        outcome: Outcome,
    ) -> (Vec<(Nanos, Kind)>, Vec<Kind>) {
        self.set_clock(readings);
        let Some(mut decoder) = crate::blocks::Decoder::new(self.message, span) else {
            return Default::default();
        };
        let remap = Remap::identity();
        let events = crate::decoder::one_by_one(|events| decoder.fill(events, &remap)).collect();
        (events, decoder.open.into_iter().map(|ending| ending.event(outcome)).collect())
    }
}
