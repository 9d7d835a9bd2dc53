//! Decodes the blocks in which a traced thread has encoded its own events. The program could write anything
//! there, so every length and index is checked.

use std::ops::RangeInclusive;

use crate::columns::{MAX_TIME, take_varint};
use crate::event::{Kind, MAX_FIELDS, Outcome};
use crate::ids::{Field, Nanos};
use crate::remap::Remap;
use crate::schema::{Block, EventBlocks};

const END: u64 = 0;
const END_WITH: u64 = 1;
const FIRST_TEMPLATE: u64 = 2;
const MAX_OPEN: usize = 1024;
const MAX_TEMPLATES: usize = 1 << 16;

/// A template, with the fields of its last record.
#[derive(Clone, Copy)]
struct Slot {
    kind: u8,
    varying: u8,
    durations: u8,
    fields: [u64; MAX_FIELDS],
}

/// Converts rising ticks by the readings around them.
struct Clock {
    readings: Vec<(u64, Nanos)>,
    /// The reading that the present stretch starts from, and where the next stretch begins.
    from: (u64, Nanos),
    until: u64,
    /// Nanoseconds a tick, times 2^32.
    rate: u64,
}

impl Clock {
    #[inline(always)]
    fn time(&mut self, ticks: u64) -> Nanos {
        if ticks >= self.until || ticks < self.from.0 {
            self.seek(ticks);
        }
        self.from.1.saturating_add(self.span(ticks.saturating_sub(self.from.0)))
    }

    #[inline(always)]
    fn span(&self, ticks: u64) -> Nanos {
        ((u128::from(ticks) * u128::from(self.rate)) >> 32).min(MAX_TIME.into()) as Nanos
    }

    #[cold]
    fn seek(&mut self, ticks: u64) {
        let last = self.readings.len() - 1;
        let after = self.readings.partition_point(|reading| reading.0 <= ticks).clamp(1, last);
        let (from, to) = (self.readings[after - 1], self.readings[after]);
        let rate = (u128::from(to.1 - from.1) << 32) / u128::from(to.0 - from.0).max(1);
        (self.from, self.rate) = (from, rate.try_into().unwrap_or(u64::MAX));
        self.until = if after == last { u64::MAX } else { to.0 };
    }
}

/// Yields a chunk's events one by one.
pub(crate) struct Decoder {
    codes: Vec<u8>,
    times: Vec<u8>,
    next_code: usize,
    next_time: usize,
    /// Where the present block's codes and times end.
    ends: (usize, usize),
    ticks: u64,
    time: Nanos,
    last: Nanos,
    clock: Clock,
    templates: Vec<Slot>,
    slots: Vec<Slot>,
    /// The event that would end each open slice.
    pub open: Vec<Kind>,
    blocks: std::vec::IntoIter<Block>,
    is_done: bool,
}

impl Kind {
    /// The event that ends the slice which this one begins, if it begins one.
    #[inline(always)]
    pub fn ending(self, outcome: Outcome) -> Option<Self> {
        match self {
            Self::Enter { function, .. } => Some(Self::Exit { function, result: 0, outcome }),
            Self::WorkBegin { team, .. } => Some(Self::WorkEnd { team }),
            Self::TaskBegin { body } => Some(Self::TaskEnd { body }),
            _ => None,
        }
    }
}

impl Decoder {
    /// Times are held within `span`. `None` if the clock's readings are missing, or there are too many templates.
    pub fn new(packed: EventBlocks, span: RangeInclusive<Nanos>) -> Option<Self> {
        let mut sum = (0u64, 0u64);
        let add = |(&ticks, &ns)| {
            sum = (sum.0.checked_add(ticks)?, sum.1.checked_add(ns)?);
            Some(sum)
        };
        let readings: Vec<_> =
            packed.clock_ticks.iter().zip(&packed.clock_ns).map(add).collect::<Option<_>>()?;
        (readings.len() >= 2 && *span.end() <= MAX_TIME && packed.templates.len() <= MAX_TEMPLATES)
            .then_some(())?;
        let templates = packed.templates.iter().map(|template| {
            let fields = std::array::from_fn(|index| template.fields.get(index).copied().unwrap_or(0));
            let (kind, varying) = (template.kind.try_into().unwrap_or(0), template.varying.try_into().ok()?);
            Some(Slot { kind, varying, durations: template.durations as u8, fields })
        });
        Some(Self {
            templates: templates.collect::<Option<_>>()?,
            codes: packed.codes,
            times: packed.times,
            next_code: 0,
            next_time: 0,
            ends: (0, 0),
            ticks: 0,
            time: *span.start(),
            last: *span.end(),
            clock: Clock { readings, from: (0, 0), until: 0, rate: 0 },
            slots: Vec::new(),
            open: Vec::new(),
            blocks: packed.blocks.into_iter(),
            is_done: false,
        })
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    #[inline]
    pub fn warm(&self) -> u64 {
        let ahead =
            self.codes.get(self.next_code).unwrap_or(&0) ^ self.times.get(self.next_time).unwrap_or(&0);
        self.slots.iter().take(8).fold(ahead.into(), |sum, slot| sum ^ slot.fields[0] ^ u64::from(slot.kind))
    }

    #[cold]
    fn next_block(&mut self, remap: &Remap) -> Option<()> {
        ((self.next_code, self.next_time) == self.ends).then_some(())?;
        let Some(block) = self.blocks.next() else {
            self.is_done = true;
            return None;
        };
        (block.open.len() <= MAX_OPEN && block.templates.len() <= MAX_TEMPLATES).then_some(())?;
        self.ends = (self.ends.0 + block.code_bytes as usize, self.ends.1 + block.time_bytes as usize);
        let slot = |index: &u32| self.templates.get(*index as usize).copied();
        self.slots = block.templates.iter().map(slot).collect::<Option<_>>()?;
        let ending = |slot: Slot| Kind::load(slot.kind, &slot.fields, remap)?.ending(Outcome::Returned);
        self.open = block.open.iter().map(|index| ending(slot(index)?)).collect::<Option<_>>()?;
        self.advance_to(block.start);
        Some(())
    }

    #[inline(always)]
    fn advance_to(&mut self, ticks: u64) {
        self.ticks = ticks;
        self.time = self.clock.time(ticks).min(self.last).max(self.time);
    }

    #[inline(always)]
    fn signed(&mut self) -> Option<u64> {
        take_varint(&self.codes, &mut self.next_code).map(unzigzag)
    }

    #[inline(always)]
    pub fn next(&mut self, remap: &Remap) -> Option<(Nanos, Kind)> {
        loop {
            while self.next_code >= self.ends.0 {
                self.next_block(remap)?;
            }
            let head = take_varint(&self.codes, &mut self.next_code)?;
            if head & 1 != 0 {
                let delta = take_varint(&self.times, &mut self.next_time)?;
                self.advance_to(self.ticks.checked_add(delta)?);
            }
            let slot = match head >> 1 {
                END => return Some((self.time, self.open.pop()?)),
                END_WITH => {
                    let (code, stored) = (self.signed()?, take_varint(&self.codes, &mut self.next_code)?);
                    let mut kind = self.open.pop()?;
                    if let Kind::Exit { result, outcome, .. } = &mut kind {
                        (*result, *outcome) = (code as i32, Field::load(stored, remap));
                    }
                    return Some((self.time, kind));
                }
                code => self.slots.get_mut((code - FIRST_TEMPLATE) as usize)?,
            };
            let mut varying = slot.varying;
            while varying != 0 {
                let field = &mut slot.fields[varying.trailing_zeros() as usize % MAX_FIELDS];
                *field = field.wrapping_add(unzigzag(take_varint(&self.codes, &mut self.next_code)?));
                varying &= varying - 1;
            }
            let kind = match slot.durations {
                0 => Kind::load(slot.kind, &slot.fields, remap),
                durations => {
                    let field = |index: usize| match durations >> index & 1 {
                        0 => slot.fields[index],
                        _ => self.clock.span(slot.fields[index]).min(self.time),
                    };
                    Kind::load(slot.kind, &std::array::from_fn(field), remap)
                }
            };
            let Some(kind) = kind else { continue };
            if let Some(ending) = kind.ending(Outcome::Returned) {
                (self.open.len() < MAX_OPEN).then_some(())?;
                self.open.push(ending);
            }
            return Some((self.time, kind));
        }
    }
}

#[inline(always)]
fn unzigzag(value: u64) -> u64 {
    (value >> 1) ^ (value & 1).wrapping_neg()
}
